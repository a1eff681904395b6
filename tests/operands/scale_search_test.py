"""The quantisers of the modes "int4" and "int8_blocks"."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from jax_gemm._src.operands.scale_search import quantize_searched
from tests.support.oracle import Random, assert_same_bits, wide

SHAPE = (64, 256)


def restored(q, axis=-1):
    values = np.asarray(q.values).astype(np.float64)
    steps = np.arange(values.shape[axis]) // 32
    return values * np.take(np.asarray(q.scale).astype(np.float64), steps, axis)


def q4_0(w):
    """Each block's element of the greatest size goes to -8."""
    blocks = w.reshape(-1, 32)
    scale = np.take_along_axis(blocks, abs(blocks).argmax(-1, keepdims=True), -1) / -8
    return (np.clip(np.rint(blocks / scale), -8, 7) * scale).reshape(w.shape)


class ScaleSearchTest(parameterized.TestCase):
    @parameterized.parameters(1e-25, 1.0, 1e25)
    def test_loses_less_than_q4_0_and_does_not_shrink(self, size):
        w = Random()(*SHAPE, scale=size)
        q, w = quantize_searched(w, -1), wide(w)
        self.assertEqual(set(np.asarray(q.values).astype(int).flat), set(range(-8, 8)))
        self.assertLess(np.linalg.norm(restored(q) - w), 0.96 * np.linalg.norm(q4_0(w) - w))
        self.assertAlmostEqual((restored(q) * w).sum() / (w * w).sum(), 1, delta=5e-4)

    @parameterized.parameters(1e-33, 1.0, 1e37)
    def test_int8_loses_less_than_q8_0(self, size):
        w = Random()(*SHAPE, scale=size)
        q, blocks = quantize_searched(w, -1, dtype="int8"), wide(w).reshape(-1, 32)
        scale = abs(blocks).max(-1, keepdims=True) / 127
        q8_0 = np.linalg.norm(np.rint(blocks / scale) * scale - blocks)
        self.assertLess(np.linalg.norm(restored(q) - wide(w)), 0.94 * q8_0)

    def test_int8_keeps_zeros_and_blocks_that_it_can_hold(self):
        w = Random().generator.integers(-128, 128, SHAPE).astype(np.float32)
        w[:, ::32] = -128
        w *= np.resize(np.float32([0.25, -3, 0, 2.0**-125]), (len(w), 1))
        w[0], w[1] = 1, np.arange(w.shape[1]) == 5
        np.testing.assert_array_equal(restored(quantize_searched(w, -1, dtype="int8")), w)

    @parameterized.parameters(("int4", 4.5), ("int8", 8.5))
    def test_the_scales_take_half_a_bit(self, dtype, size):
        def pack(w):
            return jg.pack(quantize_searched(w, 0, dtype=dtype), activations="int8")

        w = jax.ShapeDtypeStruct(SHAPE, np.float32)
        packed = jax.eval_shape(pack, w)
        bits = sum(8 * x.size * x.dtype.itemsize for x in jax.tree.leaves(packed))
        self.assertEqual(bits, size * w.size)

    def test_keeps_zeros_and_blocks_that_int4_can_hold(self):
        w = Random().generator.integers(-8, 8, SHAPE).astype(np.float32)
        w[:, ::32] = -8
        w *= np.resize(np.float32([0.25, -3, 0]), (len(w), 1))
        w[0], w[1] = 1, np.arange(w.shape[1]) == 5
        np.testing.assert_array_equal(restored(quantize_searched(w, -1)), w)

    @parameterized.parameters("int4", "int8")
    def test_any_axis_and_a_partial_block(self, dtype):
        search = functools.partial(quantize_searched, dtype=dtype)
        w = np.zeros(SHAPE, np.float32)
        w[:, :41] = Random()(64, 41, dtype="bfloat16")
        expected = restored(search(w, -1))[:, :41].reshape(2, 32, 41).mT
        q = search(w[:, :41].reshape(2, 32, 41).mT.astype(jnp.bfloat16), 1)
        self.assertEqual(q.scale.shape, (2, 2, 32))
        np.testing.assert_array_equal(q.dequantize(), expected)

    @parameterized.product(bad=(np.nan, np.inf), dtype=("int4", "int8"))
    def test_weights_that_are_not_finite(self, bad, dtype):
        search = functools.partial(quantize_searched, axis=-1, dtype=dtype)
        w = np.ones(SHAPE, np.float32)
        w[3, 40] = bad
        with self.assertRaisesRegex(ValueError, "holds NaN or inf"):
            search(w)
        scale = jax.jit(search)(w).scale
        self.assertEqual(np.argwhere(np.isnan(scale)).tolist(), [[3, 1]])

    @parameterized.parameters((256, "k", "int4"), (96, None, "int4"), (256, "k", "int8"))
    def test_keeps_a_sharding_of_whole_blocks(self, k, kept, dtype):
        search = functools.partial(quantize_searched, axis=-1, dtype=dtype)
        w = Random()(64, k)
        with jax.set_mesh(jax.make_mesh((2, 2), ("n", "k"), devices=jax.devices("cpu"))):
            q = search(jax.device_put(w, jax.P("n", "k")))
        for ours, plain in zip(*map(jax.tree.leaves, (q, search(w))), strict=True):
            self.assertEqual(ours.sharding.spec, jax.P("n", kept))
            assert_same_bits(ours, plain)
