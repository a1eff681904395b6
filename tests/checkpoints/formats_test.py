"""`jg.formats` against NumPy encoders: values, sizes and errors."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.checkpoints.encoders import FORMATS, assert_exact, layer

MATRIX = (32, 512)


def size_of(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def traced(stored):
    """The conversion as a function of the arrays that do not decide any shape, and those."""
    arrays = {k: x for k, x in stored.arrays.items() if not k.endswith(("g_idx", "shape"))}
    return lambda arrays: stored.convert(**arrays), arrays


class ValuesTest(parameterized.TestCase):
    @parameterized.parameters(*FORMATS)
    def test_is_exact(self, name):
        assert_exact(layer(name).convert(), layer(name).weights)

    @parameterized.parameters(*FORMATS)
    def test_packed_it_is_at_most_five_percent_larger_than_in_its_file(self, name):
        convert, arrays = traced(layer(name, (128, 512)))
        packed = jax.eval_shape(lambda x: jg.pack(convert(x), transpose_b=True), arrays)
        self.assertEqual(packed.shape, (128, 512))
        self.assertLessEqual(size_of(packed), 1.05 * size_of(arrays))

    @parameterized.parameters("gguf Q4_K", "gguf Q6_K", "gptq", "awq", "gpt-oss")
    def test_temporaries_take_less_than_a_byte_for_a_weight(self, name):
        convert, arrays = traced(layer(name))
        memory = jax.jit(convert).lower(arrays).compile().memory_analysis()
        self.assertLess(memory.temp_size_in_bytes, layer(name).weights.size)

    @parameterized.parameters(
        ("gptq", (16, 960), {}, {}),
        ("gptq", (16, 960), {}, {"g_idx": None, "group_size": 128}),
        ("gptq", (16, 960), {"group": 960}, {"g_idx": None, "group_size": -1}),
        ("awq", (16, 960), {}, {"group_size": 128}),
        ("compressed int4", (5, 203), {"symmetric": False}, {"group_size": 128}),
        ("compressed int4", (5, 203), {"group": 203}, {}),
        ("compressed int4", (2, 32, 512), {}, {"weight_shape": None, "num_bits": 4}),
        ("compressed fp8", (130, 200), {"tile": (128, 128)}, {"block_structure": [128, 128]}),
        ("block fp8", (130, 200), {}, {}),
    )
    def test_sizes_that_are_uneven_or_given(self, name, shape, options, changes):
        stored = layer(name, shape, **options)
        assert_exact(stored.convert(**changes), stored.weights)

    @parameterized.parameters(
        ("gptq", "g_idx", {}),
        ("compressed int4", "weight_g_idx", {}),
        ("compressed int8", "weight_g_idx", {"tile": (1, 32)}),
        ("compressed fp8", "weight_g_idx", {"tile": (1, 32)}),
    )
    def test_scattered_groups_are_sorted_on_request(self, name, key, options):
        stored = layer(name, (2, 8, 160), scattered=True, **options)
        with self.assertRaisesRegex(ValueError, "desc_act.*reorder=True"):
            stored.convert()
        order = np.argsort(stored.arrays[key], stable=True)[:, None]
        assert_exact(stored.convert(reorder=True), np.take_along_axis(stored.weights, order, -1))

    def test_arrays_go_in_the_checkpoint_s_order(self):
        for name in ("gptq", "awq", "gpt-oss", "block fp8", "compressed int8"):
            converter, arrays, options, weights = layer(name)
            assert_exact(getattr(jg.formats, converter)(*arrays.values(), **options), weights)

    def test_zero_points_of_symmetric_fp8_are_dropped(self):
        stored = layer("compressed fp8")
        zeros = np.zeros((2, 1), jnp.float8_e4m3fn)
        assert_exact(stored.convert(weight_zero_point=zeros), stored.weights)

    @parameterized.parameters("gguf Q4_K", "gptq", "gpt-oss")
    def test_experts_stay_sharded(self, name):
        convert, arrays = traced(layer(name))
        mesh = jax.make_mesh((2,), ("experts",), devices=jax.devices("cpu"))
        with jax.set_mesh(mesh):
            q = jax.jit(convert)(jax.device_put(arrays, jax.P("experts")))
            self.assertEqual({x.sharding.spec[0] for x in jax.tree.leaves(q)}, {"experts"})
            assert_exact(q, layer(name).weights)


class ErrorsTest(parameterized.TestCase):
    @parameterized.parameters(
        ("gguf Q4_0", {"kind": "Q5_0"}, "'Q5_0' is not one of.*gguf.dequantize"),
        ("gguf Q4_0", {"kind": 2}, "kind 2 is not one of"),
        ("gguf Q4_0", {"kind": "Q8_0"}, "288 bytes, but Q8_0 comes in blocks of 34"),
        ("gguf Q4_0", {"data": np.zeros(18, "u1")}, r"uint8\[18\] needs 2 axes"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ("gptq", {"qzeros": np.zeros((4, 3), "i4")}, "3 bits for each"),
        ("gptq", {"qzeros": np.zeros((4, 2), "i4")}, "2 bits for each"),
        ("gptq", {"qzeros": np.zeros((3, 4), "i4")}, r"qzeros.*shape \(4, 4\)"),
        ("gptq", {"qweight": np.zeros((128, 32), "i2")}, "pack_dtype=int16"),
        ("gptq", {"qweight": np.zeros((512, 4), "i4")}, "call from_awq"),
        ("gptq", {"g_idx": np.zeros(500, int)}, r"g_idx.*shape \(512,\)"),
        ("gptq", {"g_idx": np.arange(512) // 64}, "each of the 4 groups"),
        ("gptq", {"group_size": 64}, "must put 64 inputs"),
        ("gptq", {"g_idx": None, "group_size": 64}, "need 8 scales, but have 4"),
        ("gptq", {"g_idx": None, "group_size": 0}, "positive integer"),
        ("gptq", {"g_idx": None, "reorder": True}, "needs g_idx"),
        ("gptq", {"g_idx": None, "qweight": np.zeros((60, 32), "i4")}, "Pass group_size"),
        ("awq", {"qweight": np.zeros((64, 32), "i4")}, "call from_gptq"),
        ("awq", {"qweight": np.zeros((8, 512), "i2")}, "GEMV_FAST"),
        ("awq", {"qweight": np.zeros((4, 64), "i4")}, "GEMV layout"),
        ("awq", {"qzeros": np.zeros((4, 8), "i4")}, r"qzeros.*shape \(4, 4\)"),
        ("compressed int4", {"weight_shape": None}, "Pass num_bits, or weight_shape"),
        ("compressed int4", {"weight_shape": [32, 1024]}, "2 bits for a weight is not supported"),
        ("compressed int4", {"weight_shape": [31, 512]}, "does not fit"),
        ("compressed int4", {"num_bits": 8}, "does not fit.*num_bits=8"),
        ("compressed int4", {"weight_scale": np.ones(32, "f4")}, "weight_scale.*does not fit"),
        ("compressed int4", {"weight_zero_point": np.zeros((32, 4), "i4")}, r"shape \(4, 4\)"),
        ("compressed int4", {"weight_global_scale": np.ones(1, "f4")}, "only for NVFP4"),
        ("compressed fp8", {"weight_scale": np.ones((1, 3), "f4")}, "Pass block_structure"),
        ("compressed fp8", {"weight_zero_point": np.ones(1, "f4")}, "other than 0"),
        ("compressed nvfp4", {"weight_global_scale": None}, "needs its weight_global_scale"),
        ("compressed mxfp4", {"weight_packed": np.zeros((32, 384), "u1")}, "MXFP6"),
        ("gpt-oss", {"scales": np.zeros((32, 15), "u1")}, r"shape \(32, 15, 16\)"),
        ("gpt-oss", {"scales": np.full((32, 16), 255, "u1")}, "finite"),
        ("block fp8", {"weight_block_size": (128, 64)}, r"shape \(1, 8\)"),
        ("block fp8", {"weight_block_size": 128}, "two positive integers"),
        ("block fp8", {"weight": np.zeros(MATRIX, jnp.float8_e4m3fnuz)}, "e4m3fnuz.*not supported"),
    )
    def test_a_wrong_size_or_variant_is_named(self, name, changes, message):
        with self.assertRaisesRegex(ValueError, message):
            layer(name, MATRIX).convert(**changes)

    @parameterized.parameters(
        ("gguf Q4_0", {"data": np.zeros((1, 18), "f4")}, "must be uint8"),
        ("gptq", {"g_idx": np.zeros(512)}, "must hold integers"),
        ("block fp8", {"weight": np.zeros(MATRIX, "u1")}, r"\.view\(\)"),
        ("compressed int4", {"weight": np.zeros(MATRIX, "i1")}, "either weight or weight_packed"),
        ("compressed int4", {"weight_scale": None}, "weight_scale is missing"),
    )
    def test_a_wrong_dtype_or_argument_is_named(self, name, changes, message):
        with self.assertRaisesRegex(TypeError, message):
            layer(name, MATRIX).convert(**changes)

    def test_groups_cannot_be_traced(self):
        stored = layer("gptq", MATRIX)
        with self.assertRaisesRegex(TypeError, "g_idx cannot be traced"):
            jax.eval_shape(lambda g_idx: stored.convert(g_idx=g_idx), stored.arrays["g_idx"])
