"""Calls that are already ours take in their epilogues, and gate and up become one call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.collectives import kinds, make_mesh
from tests.support.inference import weights
from tests.support.oracle import Random

F32, BF16 = np.float32, jnp.bfloat16
D, N = 32, 48
X, R = Random()(6, D), Random(1)(6, N)
# Every mode holds these exactly.
G, U = weights(D, N), weights(D, N, seed=1)
B, C = Random(2)(N), Random(3)(N)
ARGS = X, G, U, B, C, R
silu = jax.nn.silu


def dequantized(dtype):
    return lambda x, w: x @ ((w * 8).astype(dtype).astype(F32) / 8)


# The ways in which a product can get to be our call.
PRODUCTS = {
    "stock": jnp.matmul,
    "widened": lambda x, w: x @ w.astype(BF16).astype(F32),
    "int8": dequantized(np.int8),
    "fp8": dequantized(jnp.float8_e4m3fn),
    "ours": jg.matmul,
    "packed": lambda x, w: jg.matmul(x, jg.pack(jg.quantize(w))),
    "reshaped_input": lambda x, w: jg.matmul(x.reshape(3, 2, D).reshape(6, D), w),
}


def layer(x, g, u, b, c, r, dot=jnp.matmul):
    return r + (dot(x, u) + c) * silu(dot(x, g) + b)


def exact_layer(x, g, u, b, c, r):
    return oracle.matmul(x, jg.Gated(g, u), jg.Gated(b, c), "silu", r)


def up_used_twice(x, g, u, b, c, r):
    up = x @ u
    return silu(x @ g) * up - up


def skipped_multiplication(x, g, u, b, c, r):
    gate, up = silu(x @ g), x @ u
    with jax.named_scope("spared"):
        return gate * up


def grouped(x, g, u, b, c, r):
    sizes = jnp.array([2, 3], np.uint8)
    gate, up = (lax.ragged_dot(x, jnp.stack([w, -w]), sizes) for w in (g, u))
    return silu(gate) * up


WHOLE, BARE, APART = ("bias", "silu", "gated", "residual"), ("silu", "gated"), [("silu",), ()]
CASES = {
    "bare": (lambda x, g, u, b, c, r: jax.nn.gelu(x @ g) * (x @ u), [("gelu", "gated")]),
    "bias_of_gate": (lambda x, g, u, b, c, r: silu(x @ g + b) * (x @ u), [("bias", *BARE)]),
    "bias_of_up": (lambda x, g, u, b, c, r: silu(x @ g) * (x @ u + c), [("bias", *BARE)]),
    "whole_addends": (lambda x, g, u, b, c, r: silu(x @ g + r) * (x @ u + -r), [("bias", *BARE)]),
    "moved_alike": (
        lambda x, g, u, b, c, r: silu(x @ g).reshape(9, -1).T * (x @ u).reshape(9, -1).T,
        [BARE],
    ),
    "grouped": (grouped, [BARE]),
    "moved_apart": (
        lambda x, g, u, b, c, r: silu(x @ g).reshape(4, 72).T * (x @ u).reshape(72, 4),
        APART,
    ),
    "other_input": (lambda x, g, u, b, c, r: silu(x @ g) * (x[::-1] @ u), APART),
    "other_layout": (lambda x, g, u, b, c, r: silu(x @ g) * (x @ u.reshape(N, D).T), APART),
    "other_width": (lambda x, g, u, b, c, r: silu(x @ g[:, :1]) * (x @ u), APART),
    "other_dtype": (lambda x, g, u, b, c, r: silu(x @ g) * (x @ u.astype(BF16).astype(F32)), APART),
    "other_bias_axes": (
        lambda x, g, u, b, c, r: silu(x @ g + b) * (x @ u + r),
        [("bias", "silu"), ("residual",)],
    ),
    "two_activations": (lambda x, g, u, b, c, r: silu(x @ g) * silu(x @ u), [("silu",)] * 2),
    "added_to_the_gate": (
        lambda x, g, u, b, c, r: (silu(x @ g) + r) * (x @ u),
        [("silu", "residual"), ()],
    ),
    "up_used_twice": (up_used_twice, APART),
    "skipped": (skipped_multiplication, APART),
    "our_gated_call": (
        lambda x, g, u, b, c, r: silu(jg.matmul(x, jg.Gated(g, u)) + b),
        [("gated", "residual")],
    ),
    "our_layer": (
        lambda x, g, u, b, c, r: silu(jg.matmul(x, g, b)) + r + c,
        [("bias", "silu", "residual")],
    ),
    "our_aux": (
        lambda x, g, u, b, c, r: (lambda y, z: (y + r) * z)(
            *jg.matmul_aux(x, g, activation="silu")
        ),
        [("aux", "silu")],
    ),
    "our_integers": (
        lambda x, g, u, b, c, r: (
            jg.matmul(x.astype(np.int8), (8 * g).astype(np.int8)).astype(F32) + b
        ),
        [()],
    ),
}


def fused(fn, *args, **options):
    return [gemm.fused for gemm in jg.explain(fn, *args, **options)]


def temporaries(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def slope(fn, argnums=(0, 1, 2, 3, 4, 5)):
    return jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), argnums)


def assert_has_slope(gradients):
    """Along one direction, against differences of `exact_layer`."""
    directions = [Random(9 + i)(*x.shape) for i, x in enumerate(ARGS)]
    wanted = oracle.derivative(lambda *x: np.sin(exact_layer(*x)[0]).sum(), ARGS, tuple(directions))
    terms = [oracle.wide(x) * d for x, d in zip(gradients, directions, strict=True)]
    assert abs(sum(x.sum() for x in terms) - wanted) < 1e-6 * sum(abs(x).sum() for x in terms)


class ExtensionTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        self.use("cpu", must_run=False)

    @parameterized.parameters(*PRODUCTS)
    def test_a_gated_layer_is_one_call(self, product):
        fast = self.accelerate(functools.partial(layer, dot=PRODUCTS[product]))
        self.assertEqual(fused(fast, *ARGS), [WHOLE])
        oracle.assert_accurate(self.run_natively(fast, *ARGS), exact_layer(*ARGS))

    @parameterized.named_parameters((name, *case) for name, case in CASES.items())
    def test_what_is_fused(self, fn, expected):
        fast = self.accelerate(fn, skip="spared")
        self.assertCountEqual(fused(fast, *ARGS), expected)
        found, stock = jax.jit(lambda *args: (fast(*args), fn(*args)))(*ARGS)
        oracle.assert_close(found, oracle.wide(stock))

    @parameterized.parameters((None, 2e-5), ("int8", 0.03), ("int4", 0.03))
    def test_for_inference(self, mode, tolerance):
        def model(params, x):
            return layer(x, *params, B, C, R[0])

        fast, packed = jg.for_inference(model, (G, U), X, quantize=mode, config=self.config)
        # One row comes back from each call with an axis to drop.
        for x in (X, X[0]):
            (steps,) = fused(fast, packed, x)
            self.assertIn("gated", steps)
            expected = exact_layer(x, G, U, B, C, R[0])[0]
            oracle.assert_close(jax.jit(fast)(packed, x), expected, tolerance)

    def test_gradients_in_either_order(self):
        saved = jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable)
        for fast in (slope(self.accelerate(saved)), self.accelerate(slope(layer))):
            assert_has_slope(self.run_natively(fast, *ARGS))

    @parameterized.parameters((0, None, None), (None, 0, 0), (None, None, 0))
    def test_vmap_in_either_order(self, *axes):
        axes, fn = (*axes, None, None, None), functools.partial(layer, dot=PRODUCTS["widened"])
        other = [x if axis is None else -x for x, axis in zip(ARGS, axes, strict=True)]
        args = [x if x is y else np.stack([x, y]) for x, y in zip(ARGS, other, strict=True)]
        expected = np.stack([exact_layer(*ARGS), exact_layer(*other)], 1)
        for fast in (jax.vmap(self.accelerate(fn), axes), self.accelerate(jax.vmap(fn, axes))):
            oracle.assert_accurate(self.run_natively(fast, *args), expected)

    @parameterized.parameters(("aa", False), ("ee", False), ("ee", True))
    def test_split_rows_and_columns_need_no_collective(self, kind, manual):
        specs = P("d"), P(None, "t"), P(None, "t"), P("t"), P("t"), P("d", "t")
        fn = jax.shard_map(layer, in_specs=specs, out_specs=specs[-1]) if manual else layer
        with jax.set_mesh(make_mesh((2, 2), "dt", kind)):
            args, fast = jax.device_put(ARGS, specs), self.accelerate(fn)
            self.assertEqual(fused(fast, *args), [WHOLE])
            compiled = jax.jit(fast).lower(*args).compile()
            self.assertEmpty(kinds(compiled))
            oracle.assert_accurate(compiled(*args), exact_layer(*ARGS))
            assert_has_slope(jax.jit(slope(fast))(*args))

    def test_the_cotangents_of_two_roundings_are_added_in_float32(self):
        def fn(x, g, u):
            gate, up = (
                jnp.dot(x.astype(BF16)[None], w, preferred_element_type=F32) for w in (g, u)
            )
            return (jax.nn.relu(gate) * up).sum()

        # The cotangents are 256 and 1 / 256, whose sum bfloat16 does not hold.
        x, (g, u) = np.array([[1 + 2**-10, 1, 0]], F32), np.zeros((2, 3, 1), BF16)
        g[:, 0], u[:, 0] = (1, 0, 256), (0, 1, 1 / 256)
        fast = self.accelerate(fn)
        self.assertEqual(fused(fast, x, g, u), [("relu", "gated")])
        value, dx = jax.jit(jax.value_and_grad(fast))(x, g, u)
        self.assertEqual((value, dx.tolist()), (1, [[1, 1, 256 + 1 / 256]]))

    @parameterized.parameters(np.int32, np.bool_)
    def test_no_gradient_passes_a_cast_that_has_none(self, dtype):
        def fn(x):
            gate, up = (x.astype(dtype).astype(F32) @ w for w in (G, U))
            return (silu(gate) * up).sum()

        value, dx = jax.jit(jax.value_and_grad(self.accelerate(fn)))(3 * X)
        exact = (3 * X).astype(dtype).astype(F32)
        oracle.assert_close(value, oracle.matmul(exact, jg.Gated(G, U), None, "silu")[0].sum())
        np.testing.assert_array_equal(dx, 0)

    def test_a_recomputed_call_does_not_widen_frozen_weights(self):
        def fn(x, g, u):
            return (silu(x @ g.astype(F32)) * (x @ u.astype(F32))).sum()

        w = jax.ShapeDtypeStruct((D, 4096), BF16)
        fast = jax.grad(self.accelerate(jax.checkpoint(fn)))
        self.assertLess(temporaries(fast, X[:1], w, w), 4 * w.size)

    def test_calls_on_a_gpu_stay_as_they_are(self):
        fast = jg.accelerate(
            functools.partial(layer, dot=functools.partial(jg.matmul, config=jg.Config("cuda")))
        )
        calls = [x for x in jax.make_jaxpr(fast)(*ARGS).eqns if "spec" in x.params]
        self.assertEqual([x.params["spec"].fused for x in calls], [(), ()])
