"""QArray and pack with the formats of checkpoints: meaning, layout, size, and what they refuse."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.ops.formats_test import UNEVEN, packed, stack
from tests.support.oracle import Random, assert_same_bits, transposed
from tests.support.stored_formats import FORMATS, Weights, decode

# The bits that a weight takes in its file.
FILE_BITS = {
    "q4_0": 4.5,
    "q4_1": 5,
    "q8_0": 8.5,
    "q4_k": 4.5,
    "q6_k": 6.5625,
    "mxfp4": 4.25,
    "nvfp4": 4.5,
    "gptq": 4 + 20 / 128,
    "block_fp8": 8,
}


def by_name(w):
    return {path[0].name: leaf for path, leaf in jax.tree.leaves_with_path(w)}


def bits_per_weight(q):
    leaves = jax.tree.leaves(jax.eval_shape(jg.pack, q))
    return 8 * sum(x.size * x.dtype.itemsize for x in leaves) / q.values.size


class FormatsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))

    @parameterized.parameters(*FORMATS)
    def test_the_packed_layout_is_the_documented_one(self, name):
        """Stored weights depend on it."""
        (w, _), leaves = stack(name, UNEVEN), by_name(packed(name, UNEVEN)[0])
        np.testing.assert_array_equal(decode(leaves, w.recipe, *UNEVEN), w.floats)
        self.assertEqual(leaves["scale"].dtype.name, w.recipe.scale)
        self.assertIn("panels_v1" if name == "int4_columns" else "panels_v2", leaves)

    @parameterized.parameters("q4_k", "q6_k", "mxfp4", "nvfp4", "block_fp8", "short_blocks")
    def test_it_dequantises_and_unpacks_bit_for_bit(self, name):
        w, _ = stack(name, UNEVEN)
        jax.tree.map(assert_same_bits, packed(name, UNEVEN)[0].unpack(), w.qarray)
        found = jax.jit(jg.QArray.dequantize)(w.qarray)
        # XLA may fuse the offset into the product, which is exact in the formats of files.
        np.testing.assert_allclose(found, w.floats, rtol=0, atol=1e-7 * (name == "short_blocks"))

    def test_the_least_e8m0_scale_is_not_flushed(self):
        """It is subnormal in float32, but most of the weights that it scales are not."""
        values = np.array([[2], [-6]]).astype(jnp.float4_e2m1fn)
        q = jg.QArray(values, np.uint8(0).view(jnp.float8_e8m0fnu))
        for found in (q.dequantize(), jax.jit(lambda q: jg.pack(q).unpack().dequantize())(q)):
            assert_same_bits(found, np.float32([[2.0**-126], [-3 * 2.0**-126]]))

    def test_weights_stored_with_k_last(self):
        w = Weights("q4_k", 300, 20)
        q = jax.tree.map(np.transpose, jax.device_get(w.qarray))
        found = jg.pack(q, transpose_b=True)
        self.assertEqual((q.block, found.shape), ((1, 32), (20, 300)))
        np.testing.assert_array_equal(decode(by_name(found), w.recipe, 300, 20), w.floats)

    @parameterized.parameters(*FILE_BITS.items())
    def test_packed_it_is_at_most_a_twentieth_larger_than_its_file(self, name, bits):
        self.assertLessEqual(bits_per_weight(Weights(name, 1024, 16).qarray), 1.05 * bits)

    def test_zero_points_of_short_groups_are_bytes(self):
        q = jg.QArray(np.ones((64, 16), jnp.uint4), np.ones((2, 16), "float16"), 8)
        self.assertLessEqual(bits_per_weight(q), 1.05 * (4 + 20 / 32))

    def test_what_the_first_release_could_pack_keeps_its_leaves(self):
        """Its checkpoints hold float32 and int32, whatever the QArray was made of."""
        w = Weights("int4_columns", 64, 16)
        today = jg.pack(w.qarray)
        self.assertEqual(list(by_name(today)), ["panels_v1", "scale", "zero_point"])
        panels, scale, zero_point = jax.tree.leaves(today)
        leaves = panels, scale.astype("float32"), zero_point.astype("int32")
        restored = jax.tree.structure(today).unflatten(leaves)
        np.testing.assert_array_equal(restored.unpack().dequantize(), w.floats)

    def test_a_number_becomes_a_float32_scale_that_is_not_weak(self):
        q = jg.QArray(np.ones(2, "int8"), 0.5)
        self.assertEqual((q.values.astype(jnp.bfloat16) * q.scale).dtype, np.float32)

    def test_pickles_and_structures(self):
        q = stack("q4_k", UNEVEN)[0].qarray
        for w in (q, packed("q4_k", UNEVEN)[0]):
            leaves, structure = jax.tree.flatten(w)
            self.assertEqual(jax.tree.structure(pickle.loads(pickle.dumps(w))), structure)
            self.assertEqual(pickle.loads(pickle.dumps(structure)), structure)
            # Equinox partitions a pytree by putting None in the place of leaves.
            blank = jax.tree.map(lambda _: None, w)
            self.assertLen(structure.flatten_up_to(blank), len(leaves))

    def test_block_tells_stated_and_equal_blocks(self):
        values = np.ones((960, 6), "int8")
        q = jg.QArray(values, np.ones((8, 3)), block=(128, 2))
        self.assertEqual(q.block, (128, 2))
        self.assertEqual(jax.tree.map(lambda x: x[None], transposed(q)).block, (1, 2, 128))
        self.assertEqual(jg.QArray(values, np.ones((30, 1)), np.ones((2, 3), int)).block, (32, 2))

    def test_refuses_blocks_whose_transposition_would_not_show(self):
        values, scale = np.ones((10, 10), "int8"), np.arange(4.0).reshape(2, 2)
        for block in ((8, 5), (5, 8), (8, 6)):
            with self.assertRaisesRegex(ValueError, "2 blocks of different sizes"):
                jg.QArray(values, scale, block=block)
        alike = transposed(jg.QArray(values, scale, block=(8, 8)))
        np.testing.assert_array_equal(
            alike.dequantize(), scale.T.repeat([8, 2], 0).repeat([8, 2], 1)
        )

    def test_equal_blocks_that_could_be_a_power_of_two_warn_once(self):
        values, scale = np.ones((960, 4), "int8"), np.arange(8.0)[:, None]
        x = np.eye(960, dtype="float32")[120]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            q = jg.QArray(values, scale)
            for w in (q, jg.pack(q)):
                self.assertEqual(jg.matmul(x, w).tolist(), [1] * 4)
            jg.QArray(values, scale, block=(120, 4))
            jg.QArray(values, scale[:3])
            jg.quantize(np.ones((960, 4)), block=120)
        (warning,) = caught
        self.assertEqual(warning.filename, __file__)
        self.assertRegex(str(warning.message), r"block=\(120, 4\) or block=\(128, 4\)")


class QuantizeTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))

    @parameterized.parameters(("int4", 7), ("float4_e2m1fn", 6))
    def test_a_partial_block(self, dtype, most):
        w = Random()(70, 9)
        found = jg.quantize(w, dtype, block=32)
        scale = np.maximum.reduceat(abs(w), [0, 32, 64]) / np.float32(most)
        assert_same_bits(found.scale, scale)
        values = w / scale.repeat(32, 0)[:70]
        values = (np.rint(values) if dtype == "int4" else values).astype(jnp.dtype(dtype))
        np.testing.assert_array_equal(np.float32(found.values), np.float32(values))
        self.assertEqual((found.dtype, found.block), (values.dtype, (32, 1)))

    @parameterized.parameters(("int4", 0), ("uint4", 8))
    def test_asymmetric(self, dtype, shift):
        w, f = Random()(500, 20) + Random(1)(500, 1), np.float32
        found = jg.quantize(w, dtype, axis=-1, block=16, symmetric=False)
        lo, hi = (side(side.reduceat(w, [0, 16], 1), 0) for side in (np.minimum, np.maximum))
        s = f(15) / (hi - lo)
        p, q = lo * s, hi * s
        zero = np.rint(np.clip(np.where((p - 8) + (q + 7) > 0, -8 - p, 7 - q), -8, 7))
        values = np.rint(w * s.repeat(16, 1)[:, :20]) + zero.repeat(16, 1)[:, :20]
        assert_same_bits(found.scale, 1 / s)
        np.testing.assert_array_equal(found.zero_point, zero + shift)
        np.testing.assert_array_equal(f(found.values), np.clip(values, -8, 7) + shift)
        self.assertEqual(found.dtype.name, dtype)


B, X = np.ones((40, 4), "int8"), np.ones(40, "float32")
TWO = np.ones((2, 4), "float32")


def partial():
    return jg.QArray(B, TWO, offset=TWO, block=(32, 1))


def mapped(w, function):
    return jg.matmul(X, jax.tree.map(function, w))


def six_bits(change):
    return jg.pack(jax.tree.map(change, Weights("q6_k", 32, 4).qarray))


BAD = {
    "block_count": (lambda: jg.QArray(B, TWO, block=(16, 1)), ValueError, r"into 3 blocks.*\[2, 4"),
    "block_of_equal": (lambda: jg.QArray(B, TWO, block=(10, 1)), ValueError, "into 4 blocks"),
    "block_rank": (lambda: jg.QArray(B, TWO, block=32), ValueError, "for each axis"),
    "block_zero": (lambda: jg.QArray(B, TWO, block=(0, 1)), ValueError, "positive integer"),
    "no_block": (lambda: jg.QArray(B, np.ones((3, 4))), ValueError, "pass block="),
    "offset_shape": (lambda: jg.QArray(B, 1, offset=np.ones(4)), ValueError, "offset float32"),
    "offset_inf": (lambda: jg.QArray(B, 1, offset=np.inf), ValueError, "offset.*must be finite"),
    "offset_complex": (lambda: jg.QArray(B, 1, offset=1j), TypeError, "offset must be real"),
    "e8m0_nan": (
        lambda: jg.QArray(B, np.uint8(255).view(jnp.float8_e8m0fnu)),
        ValueError,
        "must be finite",
    ),
    "fp4_zero": (lambda: jg.QArray(B.astype(jnp.float4_e2m1fn), 1, 0), TypeError, "no zero point"),
    "inner_values": (lambda: jg.QArray(partial(), 1), TypeError, "but is a QArray"),
    "inner_zero": (lambda: jg.QArray(B, jg.QArray(B[:2], 1, 1)), TypeError, "plain scale"),
    "inner_int4": (lambda: jg.QArray(B, jg.QArray(B[:2].astype(jnp.int4), 1)), TypeError, "int8"),
    "sliced": (lambda: mapped(partial(), lambda x: x[: len(x) // 2]), ValueError, "partial block"),
    "packed_sliced": (
        lambda: mapped(jg.pack(partial()), lambda x: x[:, : x.shape[1] // 2]),
        ValueError,
        "no longer what pack made",
    ),
    "seven_bits": (
        lambda: six_bits(lambda x: x + 40 if len(x) == 32 else x),
        ValueError,
        "values of 6 bits",
    ),
    "fp4_activations": (
        lambda: jg.pack(jg.QArray(B.astype(jnp.float4_e2m1fn), 1), activations="int8"),
        ValueError,
        "quantised to integers",
    ),
    "unlike_blocks": (
        lambda: jg.pack(jg.Gated(partial(), jg.QArray(B, TWO, offset=TWO, block=(24, 1)))),
        ValueError,
        "quantised alike",
    ),
    "unlike_unpacked": (
        lambda: jg.matmul(X, jg.Gated(partial(), jg.QArray(B, TWO, offset=TWO, block=(20, 1)))),
        ValueError,
        "packed alike",
    ),
    "e8m0_gradient": (
        lambda: jax.grad(lambda s: jg.matmul(X, jg.QArray(B, s)).sum())(
            np.ones((1, 4), jnp.float8_e8m0fnu)
        ),
        TypeError,
        "no derivative",
    ),
}


class BadInputTest(parameterized.TestCase):
    @parameterized.named_parameters((name, *case) for name, case in BAD.items())
    def test_it_is_refused(self, call, error, message):
        self.assertRaisesRegex(error, message, call)
