"""Our calls save, store and compute no more than a stock program's dots do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import ad_checkpoint, lax

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.oracle import Random

X, W, B, R = Random()(64, 32), Random(1)(32, 48, scale=0.2), Random(2)(48), Random(3)(64, 48)
Z = oracle.wide(X) @ oracle.wide(W) + oracle.wide(B)
POLICIES = jax.checkpoint_policies


def temporaries(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def fused(fn, *args):
    return [gemm.fused for gemm in jg.explain(fn, *args)]


class CheckpointTest(backends.BackendTest):
    def stacked(self, layer, policy):
        layer = jax.checkpoint(layer, policy=policy)
        return lambda ws, x: lax.scan(lambda x, w: (layer(x, *w), None), x, ws)[0].sum()

    @parameterized.parameters(
        *((jg.gemms_saveable, form) for form in ("accelerate", "matmul", "mlp", "gated")),
        (POLICIES.dots_saveable, "accelerate"),
        (POLICIES.dots_saveable, "accelerate inside"),
        (POLICIES.dots_with_no_batch_dims_saveable, "accelerate inside"),
    )
    def test_a_policy_saves_what_it_would_of_stock_dots(self, policy, form):
        self.use("cpu")

        def stock(x, up, down):
            hidden = jax.nn.gelu(x @ up)
            return x + (hidden * (x @ -up) if form == "gated" else hidden) @ down

        def ours(x, up, down):
            if form == "accelerate inside":
                return self.accelerate(stock)(x, up, down)
            if form == "matmul":
                return self.matmul(self.matmul(x, up, activation="gelu"), down, residual=x)
            w = jg.Gated(up, -up) if form == "gated" else up
            return self.mlp(x, w, None, down, None, residual=x)

        args = (
            (Random()(12, 16, 64, scale=0.1), Random(1)(12, 64, 16, scale=0.1)),
            Random(2)(256, 16),
        )
        wanted = self.stacked(stock, policy)
        found = self.accelerate(wanted) if form == "accelerate" else self.stacked(ours, policy)
        found, wanted = jax.grad(found), jax.grad(wanted)
        self.assertLessEqual(temporaries(found, *args), 1.1 * temporaries(wanted, *args))
        self.assertLen(jg.explain(found, *args), len(jg.explain(wanted, *args)) - (form == "gated"))
        with jax.enable_x64():
            exact = jax.tree.map(np.asarray, wanted(*jax.tree.map(oracle.wide, args)))
        oracle.assert_close(jax.jit(found)(*args), exact, 1e-4)

    def test_a_policy_that_offloads(self):
        self.use("cpu")
        policy = POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host")

        @functools.partial(jax.checkpoint, policy=policy)
        @self.accelerate
        def loss(x):
            return (jax.nn.relu(x @ W + B) ** 2).sum()

        self.assertLen(jg.explain(jax.grad(loss), X), 2)
        self.assertIn("<host>", str(jax.make_jaxpr(jax.grad(loss))(X)))
        oracle.assert_close(jax.jit(jax.grad(loss))(X), 2 * np.maximum(Z, 0) @ oracle.wide(W).T)

    def test_a_policy_of_names_still_recomputes_the_product(self):
        def loss(x):
            return ad_checkpoint.checkpoint_name(jnp.sin(jg.matmul(x, W)), "y").sum()

        loss = jax.checkpoint(loss, policy=POLICIES.save_only_these_names("y"))
        self.assertLen(jg.explain(jax.value_and_grad(loss), X), 3)


class DeadCodeTest(backends.BackendTest):
    def test_an_unread_pre_activation_is_not_stored(self):
        self.use("cpu")
        for fn in (
            lambda x: self.matmul_aux(x, W, B, activation="relu")[0],
            lambda x: jax.vjp(lambda x: self.matmul(x, W, B, activation="relu"), x)[0],
        ):
            self.assertEqual((fused(fn, X), temporaries(fn, X)), ([("bias", "relu")], 0))
            oracle.assert_close(jax.jit(fn)(X), np.maximum(Z, 0))

    def test_a_dead_residual_is_not_computed(self):
        self.use("cpu")

        def fn(x):
            def layer(b):
                return self.matmul(x, W, b, activation="relu", residual=self.matmul(-x, W))

            return jax.vjp(layer, B)[1](R)[0]

        self.assertEqual(fused(fn, X), [("bias",)])
        oracle.assert_close(jax.jit(fn)(X), ((Z > 0) * oracle.wide(R)).sum(0))

    def test_a_bias_gradient_alone_needs_no_product(self):
        self.use("cpu")

        def gradients(w, b):
            return jax.vjp(lambda w, b: self.matmul(X, w, b), w, b)[1](R)

        self.assertEqual(fused(gradients, W, B), [("dbias",)])
        self.assertEqual(fused(lambda *args: gradients(*args)[0], W, B), [()])
        self.assertEmpty(fused(lambda *args: gradients(*args)[1], W, B))
        dw, db = (jax.jit(lambda *args, i=i: gradients(*args)[i])(W, B) for i in (0, 1))
        oracle.assert_close((dw, db), (oracle.wide(X).T @ oracle.wide(R), oracle.wide(R).sum(0)))

    def test_the_bias_gradient_of_experts_alone(self):
        self.use("cpu")
        sizes, w, b = np.array([40, 20]), np.stack([W, -W]), np.stack([B, B])

        def db(w, b):
            return jax.vjp(lambda w, b: self.ragged_dot(X, w, sizes, bias=b), w, b)[1](R)[1]

        wanted = np.stack([oracle.wide(R[:40]).sum(0), oracle.wide(R[40:60]).sum(0)])
        oracle.assert_close(jax.jit(db)(w, b), wanted)

    def test_what_a_derivative_call_does_not_return_is_dropped(self):
        self.use("cpu")
        w_out = Random(4)(48, 8)

        def gradients(x, b):
            return jax.grad(
                lambda x, b: self.mlp(x, W, b, w_out, None, activation="relu").sum(), (0, 1)
            )(x, b)

        dz = (Z > 0) * oracle.wide(w_out).sum(1)
        self.assertIn(("relu", "dact"), fused(lambda *args: gradients(*args)[0], X, B))
        oracle.assert_close(jax.jit(lambda *args: gradients(*args)[1])(X, B), dz.sum(0))

    @parameterized.product(form=("matmul", "mlp", "accelerate"), rows=((), (4,)))
    def test_a_mean_of_per_example_gradients_stores_no_outer_products(self, form, rows):
        x, w = Random()(128, *rows, 512), Random(1)(512, 512, scale=0.05)
        eye = np.eye(512, dtype="f")

        def stock(w, x):
            return jax.nn.relu(x @ w).sum()

        ours = {
            "matmul": lambda w, x: jg.matmul(x, w, activation="relu").sum(),
            "mlp": lambda w, x: jg.mlp(x, w, None, eye, None, activation="relu").sum(),
            "accelerate": jg.accelerate(stock),
        }[form]

        def mean(loss):
            return lambda w, x: jax.vmap(jax.grad(loss), (None, 0))(w, x).mean(0)

        with jax.default_device(jax.devices("cpu")[0]):
            # Our mlp has a second layer, and so one more array of the size of x.
            limit = 1.1 * temporaries(mean(stock), w, x) + x.nbytes * (form == "mlp")
            self.assertLessEqual(temporaries(mean(ours), w, x), limit)
            found = jax.jit(mean(ours))(w, x)
        x = oracle.wide(x).reshape(-1, 512)
        oracle.assert_close(found, x.T @ (x @ oracle.wide(w) > 0) / 128)
