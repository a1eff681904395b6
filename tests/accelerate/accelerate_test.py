"""accelerate keeps a function's meaning, and fuses just what that function computes."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import jax_gemm as jg
from jax_gemm._src.accelerate import accelerate
from jax_gemm._src.backends import native
from tests.support import backends, oracle
from tests.support.collectives import collectives
from tests.support.oracle import Random

X, W, B, R = Random()(32, 32), Random(1)(32, 32, scale=0.2), Random(2)(32), Random(3)(32, 32)
# A pre-activation of exactly 0, where look-alikes of relu differ in their derivatives.
X[0], B[0] = 0, 0
ARGS = tuple(map(np.asarray, (X, W, B, R)))


@jax.custom_jvp
def straight_through(z):
    return jnp.maximum(z, 0)


straight_through.defjvps(lambda dz, *_: dz)


def gelu_with(cubic):
    return lambda z: (
        z * (0.5 * (1.0 + jnp.tanh(np.float32(np.sqrt(2 / np.pi)) * (z + cubic * z**3))))
    )


def used_twice(x, w, b, r):
    z = x @ w + b
    return jax.nn.gelu(z) + z


def step_used_twice(x, w, b, r):
    z = x @ w
    gate = jax.nn.sigmoid(z)
    return z * gate + gate


def layer(x, w, b, r):
    return r + jax.nn.gelu(x @ w.T + b)


FUSED = ("bias", "gelu", "residual")
CASES = {
    "layer": (layer, [FUSED]),
    "relu": (lambda x, w, b, r: jax.nn.relu(b + x @ w), [("bias", "relu")]),
    "relu6": (lambda x, w, b, r: jax.nn.relu6(x @ w + r), [("bias", "clamp")]),
    "erf": (lambda x, w, b, r: jax.nn.gelu(x @ w, False), [("gelu_erf",)]),
    "silu": (lambda x, w, b, r: jax.nn.silu(x @ w) + b, [("silu", "residual")]),
    "by_hand": (lambda x, w, b, r: gelu_with(0.044715)(x @ w), [("gelu",)]),
    "residual": (lambda x, w, b, r: x @ w + r + b, [("residual",)]),
    "scalar": (lambda x, w, b, r: x @ w + 2, [("bias",)]),
    "broadcast": (lambda x, w, b, r: x @ w + jnp.broadcast_to(b, r.shape), [("bias",)]),
    "two_products": (lambda x, w, b, r: x @ w + r @ x, [("residual",), ()]),
    "einsum": (
        lambda x, w, b, r: jnp.einsum("abk,nk->nab", x.reshape(2, 16, 32), w) + b[:16],
        [("bias",)],
    ),
    "transposed_result": (
        lambda x, w, b, r: jax.nn.relu((x @ w + b).T) + r,
        [("bias", "relu", "residual")],
    ),
    "transposed_between": (lambda x, w, b, r: (x @ w).T @ w, [(), ()]),
    "other_constant": (lambda x, w, b, r: gelu_with(0.05)(x @ w + b), [("bias",)]),
    "used_twice": (used_twice, [("bias",)]),
    "step_used_twice": (step_used_twice, [()]),
    "returned_too": (lambda x, w, b, r: (lambda z: (z, jax.nn.relu(z + b)))(x @ w), [()]),
    "doubled": (lambda x, w, b, r: (lambda z: z + z)(x @ w), [()]),
    "bias_by_row": (lambda x, w, b, r: jax.nn.silu(x @ w + b[:, None]), [("bias", "silu")]),
    "widening_addend": (lambda x, w, b, r: x[:1] @ jnp.tile(w, 4) + jnp.tile(r, 4), [()]),
    "subtracted": (lambda x, w, b, r: x @ w - b, [()]),
    "maximum": (lambda x, w, b, r: jnp.maximum(x @ w, 0), [()]),
    "own_derivative": (lambda x, w, b, r: straight_through(x @ w), [()]),
    "stopped": (
        lambda x, w, b, r: (lambda z: z * lax.stop_gradient(jax.nn.sigmoid(z)))(x @ w),
        [()],
    ),
    "gate_of_another": (lambda x, w, b, r: (x @ w) * jax.nn.sigmoid(r), [()]),
    "two_activations": (lambda x, w, b, r: jax.nn.silu(jax.nn.relu(x @ w)), [("relu",)]),
    "jit": (jax.jit(layer), [FUSED]),
    "checkpoint": (jax.checkpoint(layer), [FUSED]),
    "scan": (lambda x, *rest: lax.scan(lambda x, _: (layer(x, *rest), 0), x, length=2)[0], [FUSED]),
    "cond": (
        lambda *args: lax.cond(args[2][1] < 9, layer, lambda x, w, *_: x @ w, *args),
        [(), FUSED],
    ),
}


def with_gradients(fn):
    def run(*args):
        y, pull = jax.vjp(fn, *args)
        return y, pull(jax.tree.map(jnp.cos, y))

    return run


class ComparingTest(backends.BackendTest):
    def assert_same(self, ours, theirs, *args, tolerance=2e-5):
        found, expected = (jax.jit(f)(*args) for f in (ours, theirs))
        self.assertEqual(*(jax.tree.map(jax.typeof, x) for x in (found, expected)))
        oracle.assert_close(found, jax.tree.map(oracle.wide, expected), tolerance)


class AccelerateTest(ComparingTest):
    @parameterized.named_parameters((name, *case) for name, case in CASES.items())
    def test_what_is_fused(self, fn, fused):
        self.use("cpu")
        fast = self.accelerate(fn)
        self.assertCountEqual([gemm.fused for gemm in jg.explain(fast, *ARGS)], fused)
        self.assert_same(with_gradients(fast), with_gradients(fn), *ARGS)

    @parameterized.product(backend=backends.ONE_OF_EACH, dtype=oracle.DTYPES)
    def test_a_layer_rounds_once_on_every_back_end(self, backend, dtype):
        self.use(backend)
        x, w, b, r = (a.astype(dtype) for a in ARGS)
        fast = self.accelerate(layer)
        oracle.assert_accurate(
            self.run_natively(fast, x, w, b, r), oracle.matmul(x, w.T, b, "gelu", r), dtype
        )

    @parameterized.parameters(
        ("cpu", (128, 128), (128, 128), "float32", True),
        ("cpu", (1, 512), (512, 512), "float32", True),
        ("cpu", (1, 64), (64, 64), "bfloat16", True),
        ("cpu", (8, 8), (8, 8), "float32", False),
        ("cpu", (4096, 1), (1, 4096), "float32", False),
        ("cpu", (4096, 16, 16), (4096, 16, 16), "float32", False),
        ("cuda", (2048, 64), (64, 2048), "bfloat16", True),
        ("cuda", (2048, 64), (64, 2048), "float32", False),
        ("tpu", (2048, 64), (64, 2048), "bfloat16", False),
    )
    def test_what_would_be_slower_is_left_alone(self, platform, x, w, dtype, is_rerouted):
        if platform == "cuda" and native.LIBRARIES["cuda"].module is None:
            self.skipTest("this build has no CUDA library")
        self.enter_context(mock.patch.object(accelerate, "default_platform", lambda: platform))
        fast = jg.accelerate(lambda x, w: jax.nn.silu(x @ w))
        types = (jax.ShapeDtypeStruct(shape, dtype) for shape in (x, w))
        (gemm,) = jg.explain(fast, *types, platform=platform)
        self.assertEqual(gemm.backend, platform if is_rerouted else "xla")

    def test_weights_are_neither_transposed_nor_widened(self):
        self.use("cpu")
        x, w = X[:1], Random()(2048, 32, dtype="bfloat16")
        fast = jax.jit(self.accelerate(lambda x, w: x @ w.T.astype(x.dtype)))
        self.assertEqual(fast.lower(x, w).compile().memory_analysis().temp_size_in_bytes, 0)
        oracle.assert_accurate(fast(x, w), oracle.matmul(x, w.T))
        self.assertEqual(jax.grad(lambda w: fast(x, w).sum())(w).dtype, w.dtype)

    @parameterized.parameters(
        ("dots_saveable", 3), ("dots_with_no_batch_dims_saveable", 3), ("nothing_saveable", 4)
    )
    def test_a_checkpoint_policy_saves_what_it_did(self, policy, calls):
        self.use("cpu")
        fn = jax.checkpoint(layer, policy=getattr(jax.checkpoint_policies, policy))
        self.assertLen(jg.explain(with_gradients(self.accelerate(fn)), *ARGS), calls)
        self.assert_same(with_gradients(self.accelerate(fn)), with_gradients(fn), *ARGS)

    def test_a_while_loop(self):
        self.use("cpu")

        def loop(x, *rest):
            return lax.while_loop(
                lambda s: s[0] < 2, lambda s: (s[0] + 1, layer(s[1], *rest)), (0, x)
            )

        self.assertEqual(jg.explain(self.accelerate(loop), *ARGS)[0].fused, FUSED)
        self.assert_same(self.accelerate(loop), loop, *ARGS)

    @parameterized.parameters(
        (lambda f: jax.grad(lambda *args: f(*args).sum(), (0, 1, 2, 3)),),
        (lambda f: lambda *args: jax.jvp(f, args, args),),
        (lambda f: lambda x, *rest: jax.vmap(f, (0, None, None, None))(jnp.stack([x, -x]), *rest),),
        (
            lambda f: (
                lambda x, w, b, r: jax.vmap(f, (None, 0, 0, None))(x, jnp.stack([w, x]), r[:2], r)
            ),
        ),
    )
    def test_a_transformation_in_either_order(self, transform):
        self.use("cpu")
        for fast in (transform(self.accelerate(layer)), self.accelerate(transform(layer))):
            self.run_natively(fast, *ARGS)
            self.assert_same(fast, transform(layer), *ARGS)

    @parameterized.product(kind=("Auto", "Explicit"), manual=(False, True))
    def test_sharding_in_either_order(self, kind, manual):
        self.use("cpu")
        types = (jax.sharding.AxisType[kind],) * 2
        mesh = jax.make_mesh((2, 2), ("rows", "cols"), types, devices=jax.devices("cpu")[:4])
        specs = jax.P("rows"), jax.P("cols"), jax.P("cols"), jax.P("rows", "cols")
        split = (
            functools.partial(jax.shard_map, in_specs=specs, out_specs=specs[3])
            if manual
            else jax.jit
        )
        with jax.set_mesh(mesh):
            args = jax.device_put(ARGS, specs)
            for fast in (split(self.accelerate(layer)), self.accelerate(split(layer))):
                self.assertEqual(jg.explain(fast, *args)[0].fused, FUSED)
                self.assertEmpty(collectives(jax.jit(fast).lower(*args).compile()))
                self.assert_same(with_gradients(fast), with_gradients(split(layer)), *args)

    def test_a_cast_to_varying_is_not_lost_in_an_activation(self):
        self.use("cpu")

        @functools.partial(jax.shard_map, in_specs=jax.P("i"), out_specs=jax.P("i"))
        def fn(scale):
            return jax.nn.silu(lax.pcast(jnp.dot(X, W), "i", to="varying")) * scale

        with jax.set_mesh(jax.make_mesh((2,), ("i",), devices=jax.devices("cpu")[:2])):
            self.assert_same(self.accelerate(fn), fn, jax.device_put(B[:2], jax.P("i")))

    def test_a_bias_is_added_once_when_k_is_split(self):
        self.use("cpu")

        def fn(x, w, b):
            return jax.nn.relu(jnp.matmul(x, w, out_sharding=jax.P("k")) + b)

        with jax.set_mesh(jax.make_mesh((4,), ("k",), devices=jax.devices("cpu")[:4])):
            args = jax.device_put((X, W, B), (jax.P(None, "k"), jax.P("k"), jax.P()))
            self.assert_same(with_gradients(self.accelerate(fn)), with_gradients(fn), *args)

    @parameterized.parameters("int32", "uint8")
    def test_ragged_dot(self, dtype):
        self.use("cpu")
        w, sizes = Random()(3, 32, 32), np.array([9, 0, 20], dtype)

        def fn(x, w):
            return jax.nn.gelu(lax.ragged_dot(x, w.mT, sizes)) + B

        self.assertEqual(jg.explain(self.accelerate(fn), X, w)[0].fused, ("gelu",))
        for fast in (with_gradients(self.accelerate(fn)), self.accelerate(with_gradients(fn))):
            self.assertLen(jg.explain(fast, X, w), 3)
            self.assert_same(fast, with_gradients(fn), X, w)

    def test_other_dtypes(self):
        self.use("cpu")
        for dtype, backend in (("int8", "cpu"), ("complex64", "cpu"), ("int32", "xla")):
            x = (X * 9).astype(dtype)
            fast = self.accelerate(lambda x: x @ x + x)
            self.assertEqual([gemm.backend for gemm in jg.explain(fast, x)], [backend])
            self.assert_same(fast, lambda x: x @ x + x, x)

    def test_any_arguments_and_results_pass_through(self):
        self.use("cpu")

        def fn(x, *, name, repeats):
            """Doc."""
            for _ in range(repeats):
                x = x @ W
            return {"y": x, "name": name, "repeats": repeats, "nothing": None}

        fast = self.accelerate(fn)
        found = fast(jnp.asarray(X), name="mine", repeats=2)
        oracle.assert_close(found.pop("y"), oracle.wide(X) @ W @ W)
        self.assertEqual(found, {"name": "mine", "repeats": 2, "nothing": None})
        self.assertEqual((fast.__name__, fast.__doc__), ("fn", "Doc."))
        self.assertRaisesRegex(TypeError, "function itself", jg.accelerate, X)

    def test_a_jitted_function_is_compiled_once(self):
        self.use("cpu")
        fast, args = self.accelerate(jax.jit(layer)), jax.device_put(ARGS)
        with jax.log_compiles(), self.assertLogs("jax", "WARNING") as logs:
            for _ in range(3):
                fast(*args).block_until_ready()
        self.assertLen([line for line in logs.output if "Compiling" in line], 1)

    def test_a_weak_result_stays_weak(self):
        weak = jnp.full((4, 4), 1.0)
        self.assertTrue(jg.accelerate(lambda x: x @ x, config=jg.Config("xla"))(weak).weak_type)
