"""quantize, QArray and pack by themselves, and what they refuse."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.support import quantized_oracle as exact
from tests.support.oracle import DTYPES, Random, assert_same_bits

QMAX = {"int8": 127, "int4": 7, "float8_e4m3fn": 448, "float8_e5m2": 57344}


class QuantizeTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))

    @parameterized.product(
        sharing=((-2, None), (None, None), ((0, 2), None), (1, 8)), dtype=tuple(QMAX)
    )
    def test_symmetric(self, dtype, sharing):
        (axis, block), w = sharing, Random()(3, 32, 200)
        w[1, :, 5] = 0
        found = jg.quantize(w, dtype, axis=axis, block=block)
        most = abs(w).reshape(3, 4, 8, 200).max(2) if block else abs(w).max(axis, keepdims=True)
        scale = np.where(most == 0, 1, most / np.float32(QMAX[dtype]))
        assert_same_bits(found.scale, scale)
        values = w / exact.spread(scale, w.shape)
        values = (np.rint(values) if "int" in dtype else values).astype(jnp.dtype(dtype))
        self.assertEqual((found.dtype, found.zero_point), (values.dtype, None))
        np.testing.assert_array_equal(np.float32(found.values), np.float32(values))
        assert_same_bits(found.dequantize(), exact.dequantize(found))

    @parameterized.parameters(("int8", 0), ("uint8", 128))
    def test_asymmetric(self, dtype, shift):
        x = Random()(5000, 6) + Random(1)(5000, 1)
        x[0], x[1], x[2], x[3] = 0, 1, -1, [0, 0, 0, 0, 0, 1e-37]
        found = jg.quantize(x, dtype, axis=-1, symmetric=False)
        values, scale, zero_point = exact.quantize_rows(x)
        assert_same_bits(found.values, (values + shift).astype(dtype))
        assert_same_bits(found.scale, scale)
        np.testing.assert_array_equal(found.zero_point, zero_point + shift)
        assert_same_bits(found.dequantize(), exact.dequantize(found))

    def test_the_vectors_of_xnnpack(self):
        for case in exact.vectors("xnnpack_qd8_vectors.json"):
            found = jg.quantize(np.float32(case["row"]), axis=-1, symmetric=False)
            self.assertEqual(
                (found.values.tolist(), found.scale.item(), found.zero_point.item()),
                (case["quantized"], case["scale"], case["zero_point"]),
            )


class PackTest(parameterized.TestCase):
    @parameterized.product(
        kind=(
            *DTYPES,
            "int8",
            "int8 zero tensor",
            "uint8 zero blocks",
            "int4 blocks",
            "float8_e4m3fn",
            "float8_e5m2",
        ),
        transpose_b=(False, True),
    )
    def test_it_unpacks_bit_for_bit(self, kind, transpose_b):
        random, k = Random(), 48 if "blocks" in kind else 45
        w = jg.Gated(
            *(exact.random_weights(random, kind, 2 - ("tensor" in kind), k, 19) for _ in "gu")
        )
        if kind in DTYPES:
            w.up[0, 0, :4] = np.nan, -np.inf, -0.0, 1e-40
        w = jax.tree.map(lambda x: x.swapaxes(1, 2), w) if transpose_b else w
        for given in (w, w.up):
            packed = jg.pack(given, transpose_b=transpose_b)
            self.assertEqual((packed.shape, packed.dtype), (w.up.shape, w.up.dtype))
            jax.tree.map(assert_same_bits, jax.jit(lambda x: x)(packed).unpack(), given)

    def test_version_1_of_the_format(self):
        """Stored weights depend on these words and on these names."""
        steps = np.arange(1, 6)[:, None] + np.zeros(17, int)
        steps[0, 16] = -2
        for w, first, last in (
            (steps.astype("int8"), [0x04030201, 5], [0x040302FE, 5]),
            (jg.QArray(steps.astype(jnp.int4), 1.0), [0x54321], [0x5432E]),
            (
                steps.astype(jnp.bfloat16),
                [0x40003F80, 0x40804040, 0x40A0],
                [0x4000C000, 0x40804040, 0x40A0],
            ),
        ):
            expected = np.zeros((2, len(first), 16), np.uint32)
            expected[0], expected[1, :, 0] = np.array(first)[:, None], last
            (path, panels), *_ = jax.tree.leaves_with_path(jg.pack(w))
            self.assertEqual(jax.tree_util.keystr(path), ".panels_v1")
            assert_same_bits(panels, expected)

    def test_the_parameters_lie_in_panels_too(self):
        scale = np.arange(1, 35, dtype="float32").reshape(2, 17)
        expected = np.zeros((2, 2, 16), "float32")
        expected[0], expected[1, :, 0] = scale[:, :16], scale[:, 16]
        assert_same_bits(jg.pack(jg.QArray(np.ones((8, 17), "int8"), scale)).scale, expected)

    def test_no_blocks_of_no_steps(self):
        w = jg.QArray(np.ones((0, 3), "int8"), np.ones((0, 3)))
        for stored in (w, jg.pack(w)):
            self.assertEqual(jg.matmul(np.ones(0), stored).tolist(), [0, 0, 0])

    def test_int8_takes_about_a_byte_each(self):
        w = jax.ShapeDtypeStruct((1001, 4001), "float32")
        packed = jax.eval_shape(lambda w: jg.pack(jg.quantize(w)), w)
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(packed))
        self.assertLess(size, 1.02 * w.size)


X, W = np.ones((3, 8), "float32"), np.ones((8, 4), "float32")
A, B = X.astype("int8"), W.astype("uint8")
NAN = np.where(W, np.nan, 0)
per_row = functools.partial(jg.quantize, axis=-1)

BAD_VALUES = {
    "scale_rank": (
        lambda: jg.QArray(B, np.ones(4)),
        r"scale float32\[4\].*uint8\[8, 4\].*same rank",
    ),
    "scale_blocks": (lambda: jg.QArray(B, np.ones((3, 4))), "equal blocks"),
    "zero_shape": (lambda: jg.QArray(B, 1, np.ones((1, 3), int)), r"zero_point int32\[1, 3\]"),
    "nan_scale": (lambda: jg.QArray(B, NAN), "must be finite"),
    "replaced_scale": (
        lambda: jg.matmul(
            X, jax.tree.map(lambda x: x[:, :3] if x.shape[0] == 1 else x, jg.quantize(W))
        ),
        "does not fit",
    ),
    "zero_range": (lambda: jg.QArray(B, 1, -1), r"zero_point.*\[0, 255\]"),
    "nan_weights": (lambda: jg.quantize(NAN), "NaN or inf"),
    "axis": (lambda: jg.quantize(W[0]), r"axis=-2.*float32\[4\]"),
    "block": (lambda: jg.quantize(W, block=0), "block=0 must be a positive"),
    "w_along_k": (lambda: jg.matmul(X, per_row(W)), "each of the 8 steps of K.*axis=-2"),
    "x_along_k": (lambda: jg.matmul(jg.quantize(X), W), "each of the 8 steps of K.*axis=-1"),
    "pack_along_k": (lambda: jg.pack(jg.quantize(W.T), transpose_b=True), "axis=-1"),
    "pack_vector": (lambda: jg.pack(W[0]), "must be a matrix"),
    "pack_blocks": (lambda: jg.pack(jg.quantize(W, "int4", block=4)), "multiples of 8"),
    "pack_floats": (lambda: jg.pack(W, activations="int8"), "quantize"),
    "pack_unlike": (lambda: jg.pack(jg.Gated(W, jg.quantize(W))), "quantised alike"),
    "unlike": (lambda: jg.matmul(X, jg.Gated(W, jg.pack(W))), "packed alike"),
    "packed_k": (lambda: jg.matmul(X, jg.pack(W.T)), "K=8.*K=4.*pack's transpose_b"),
    "packed_twice": (lambda: jg.matmul(W, jg.pack(W), transpose_b=True), "to pack"),
    "mapped_panels": (lambda: jax.vmap(jg.matmul, (None, 0))(X, jg.pack(W)), "leading axes"),
    "sliced_panels": (
        lambda: jg.matmul(X, jax.tree.map(lambda x: x[:0], jg.pack(W))),
        "whole panels",
    ),
    "narrowed_scale": (
        lambda: jg.matmul(
            X,
            jax.tree.map(
                lambda x: x.astype("float16") if x.dtype.kind == "f" else x, jg.pack(jg.quantize(W))
            ),
        ),
        "keep the dtypes",
    ),
    "wide_range": (lambda: jg.quantize(np.float32([[3e38], [-3e38]]), symmetric=False), "spans"),
    "a_zero": (lambda: jg.integer_matmul(A, B, a_zero_point=128), r"a_zero_point.*\[-128, 127\]"),
    "b_zero": (lambda: jg.integer_matmul(A, B, b_zero_point=[1, 2]), "each of its 4 columns"),
    "bias": (lambda: jg.integer_matmul(A, B, np.full(4, 2**31)), "bias.*must lie in"),
    "exponent": (lambda: jg.Requantize(1, 8), r"exponent.*\[-31, 7\]"),
    "multiplier": (lambda: jg.Requantize(2**31, 0), "multiplier"),
    "out_zero": (lambda: jg.Requantize(1, 0, 200), r"zero_point.*\[-128, 127\]"),
    "clamp": (lambda: jg.Requantize(1, 0, clamp=(5, 4)), "lo <= hi"),
    "large_scale": (lambda: jg.Requantize.from_scale(128), r"\[0, 128\)"),
    "nan_multiplier": (lambda: jg.Requantize.from_scale(np.nan), r"\[0, 128\)"),
}

BAD_TYPES = {
    "values": (lambda: jg.QArray(W, 1.0), "jax_gemm.quantize"),
    "fp8_zero": (lambda: jg.QArray(W.astype(jnp.float8_e5m2), 1.0, 0), "no zero point"),
    "float_zero": (lambda: jg.QArray(B, 1.0, 0.5), "must hold integers"),
    "dtype": (lambda: jg.quantize(W, "int16"), "must be one of"),
    "integers": (lambda: jg.quantize(B), "must hold floats"),
    "pair": (lambda: jg.quantize(jg.Gated(W, W)), "tree.map"),
    "pack_twice": (lambda: jg.pack(jg.pack(W)), "is Packed"),
    "activations": (lambda: jg.pack(W, activations="float16"), "activations must be"),
    "integer_x": (lambda: jg.matmul(A, jg.quantize(W)), "integer_matmul"),
    "packed_x": (lambda: jg.matmul(jg.pack(X), W), "x cannot be a Packed"),
    "gated_w_out": (lambda: jg.mlp(X, W, None, jg.pack(jg.Gated(W.T, W.T)), None), "Gated"),
    "float_a": (lambda: jg.integer_matmul(X, B), "use matmul"),
    "scaled_b": (lambda: jg.integer_matmul(A, jg.pack(jg.quantize(W))), "without a scale"),
    "float_bias": (lambda: jg.integer_matmul(A, B, W[0]), "must hold integers"),
    "out_dtype": (lambda: jg.Requantize(1, 0, dtype="int32"), "int16"),
    "traced_scale": (lambda: jax.jit(jg.Requantize.from_scale)(0.5), "concrete"),
    "through_pack": (
        lambda: jax.grad(lambda w: jg.matmul(X, jg.pack(w)).sum())(W),
        "no derivative",
    ),
    "through_quantize": (
        lambda: jax.grad(lambda w: jg.matmul(X, jg.quantize(w)).sum())(W),
        "no derivative",
    ),
    "of_fp8": (
        lambda: jax.grad(lambda w: jg.matmul(X, w).sum())(jg.quantize(W, "float8_e5m2")),
        "no derivative",
    ),
    "of_packed": (lambda: jax.grad(lambda w: jg.matmul(X, w).sum())(jg.pack(W)), "uint32"),
}


class BadInputTest(parameterized.TestCase):
    @parameterized.named_parameters((name, *case) for name, case in BAD_VALUES.items())
    def test_value(self, call, message):
        self.assertRaisesRegex(ValueError, message, call)

    @parameterized.named_parameters((name, *case) for name, case in BAD_TYPES.items())
    def test_type(self, call, message):
        self.assertRaisesRegex(TypeError, message, call)
