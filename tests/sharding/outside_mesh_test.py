"""Arrays that were made before `set_mesh` have no mesh in their types, and count as replicated."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.collectives import make_mesh
from tests.support.products import BY_ROW, products
from tests.support.required import import_or_skip


class OutsideMeshTest(backends.BackendTest):
    def check(self, name, specs, types="ee", jit=jax.jit):
        """The arguments that have no spec are made outside the mesh."""
        product = products()[name]
        args = jax.tree.map(jnp.asarray, product.args)
        with jax.set_mesh(make_mesh((2, 2), "dt", types)):
            args |= {x: jax.device_put(args[x], specs[x]) for x in specs if x in args}
            found = jit(functools.partial(product.step, self.config))(args, product.cotangent())
        product.assert_right(found)
        for argument in found[1].keys() - specs.keys():
            for gradient in jax.tree.leaves(found[1][argument]):
                self.assertTrue(gradient.sharding.is_fully_replicated, argument)

    def test_data_parallelism(self):
        self.use("cpu")
        w = jnp.ones((128, 16))
        with jax.set_mesh(make_mesh((4,), "d", "e")):
            x = jax.device_put(np.ones((32, 128), np.float32), P("d"))
            dw = jax.grad(lambda w: self.matmul(x, w).sum())(w)
        np.testing.assert_array_equal(dw, np.full(w.shape, 32))
        self.assertTrue(dw.sharding.is_fully_replicated)

    @parameterized.parameters((None,), (jnp.abs,))
    def test_a_bias_of_split_columns_that_has_another_use(self, activation):
        self.use("cpu")
        bias = jnp.ones(8)

        def loss(bias, x, w):
            def layer():
                return (self.matmul(x, w, bias, activation=activation) ** 2).sum()

            return jax.lax.cond(bias[0] > 0, layer, bias.sum) + (bias * bias).sum()

        with jax.set_mesh(make_mesh((2, 2), "dt", "ee")):
            x, w = jax.device_put((np.ones((8, 8), np.float32),) * 2, (P("d"), P(None, "t")))
            np.testing.assert_array_equal(
                jax.jit(jax.grad(loss))(bias, x, w), np.full(8, 8 * 18 + 2)
            )

    @parameterized.parameters(*products())
    def test_only_the_rows_are_on_the_mesh(self, name):
        self.use("cpu")
        self.check(name, dict.fromkeys(BY_ROW, P("d")))

    @parameterized.parameters(
        "matmul", "matmul with a function", "matmul_dact", "mlp", "gemm", "accelerate"
    )
    def test_only_a_weight_is_on_the_mesh(self, name):
        self.use("cpu")
        self.check(name, dict.fromkeys(("w", "w_in"), P("t") if "dact" in name else P(None, "t")))

    def test_only_the_tokens_are_on_the_mesh(self):
        self.use("cpu")
        self.check("moe", {"x": P("d")})

    @parameterized.product(name=("ragged_dot", "moe"), spec=(P("t"), P(None, None, "t")))
    def test_only_the_experts_are_on_the_mesh(self, name, spec):
        self.use("cpu")
        self.check(name, dict.fromkeys(("w", "w_in"), spec))

    @parameterized.product(
        (
            {"backend": "xla", "types": "ee", "jit": lambda fn: fn},
            {"backend": "cpu", "types": "ea", "jit": jax.jit},
        ),
        name=("mlp", "moe"),
    )
    def test_eagerly_and_on_mixed_axes(self, backend, types, jit, name):
        self.use(backend)
        self.check(name, dict.fromkeys(BY_ROW, P("d")), types, jit)

    @parameterized.parameters("Linear", "MLP", "MoE", "Dense")
    def test_a_layer_has_the_gradients_of_one_device(self, name):
        nnx = import_or_skip("flax.nnx")
        self.use("cpu")
        x = oracle.Random()(8, 4)
        if name == "Dense":
            layer = jg.linen.Dense(4, activation="gelu", config=self.config)
            params, apply = layer.init(jax.random.key(0), x), layer.apply
        else:
            sizes = {"Linear": (4, 4), "MLP": (4, 8), "MoE": (4, 8, 3)}[name]
            layer = getattr(jg.nnx, name)(*sizes, config=self.config, rngs=nnx.Rngs(0))
            graph, params = nnx.split(layer)
            apply = lambda params, x: nnx.merge(graph, params)(x)  # noqa: E731

        @jax.jit
        @jax.grad
        def step(params, x):
            return sum(jnp.sin(y).sum() for y in jax.tree.leaves(apply(params, x)))

        expected = jax.device_get(step(params, x))
        with jax.set_mesh(make_mesh((4,), "d", "e")):
            oracle.assert_close(step(params, jax.device_put(x, P("d"))), expected)
