"""The 16-bit decoding kernels, and how the kernels for encoded products fill a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.cuda.cublaslt_test import launches
from tests.cuda.encoded_test import FEW, MANY, PANEL_ROUTES, SHORT, SLICES, TALL, RouteTest
from tests.ops.encoded_test import as_seen, forms, pack
from tests.support import oracle
from tests.support import quantized_oracle as exact
from tests.support.oracle import Random, assert_accurate, assert_same_bits
from tests.support.quantized_oracle import dequantize, integers

SMS = 132

# The host runs the threads forwards for the first, and backwards for the second.
BACKENDS = ("host-sm80", "host-sm90", "cuda")


def weights(kind, *shape, block=32, gated=False):
    random = Random(1)
    parts = [exact.random_weights(random, kind, *shape, block=block) for _ in range(1 + gated)]
    return jg.Gated(*parts) if gated else parts[0]


class DecodingTest(RouteTest):
    def use(self, backend, *, must_run=True):
        super().use(backend, must_run=must_run)
        self.skip_routes(*PANEL_ROUTES)

    def assert_launched(self, backend, *kernels):
        if backend != "cuda":
            self.assertCountEqual(launches(self.record()), kernels)


class HalfKernelTest(DecodingTest):
    @parameterized.product(
        backend=("host-sm80", "cuda"),
        dtype=("bfloat16", "float16"),
        element=("int4", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"),
    )
    def test_every_element_is_decoded_exactly(self, backend, dtype, element):
        """Each column has one value, and picks its own zero point, so that the extremes meet."""
        self.use(backend)
        if element.startswith("float8"):
            values, zero_point = np.arange(256, dtype="uint8").view(jnp.dtype(element)), None
        else:
            limits = jnp.iinfo(element)
            whole = np.resize(np.arange(limits.min, limits.max + 1), 256)
            values, zero_point = whole.astype(jnp.dtype(element)), whole[None, ::-1]
        w = jg.QArray(np.tile(values, (16, 1)), np.ones((1, 256), "float32"), zero_point)
        x = np.ones((1, 16), jnp.dtype(dtype))
        y = self.matmul(x, jg.pack(w), preferred_element_type="float32")
        np.testing.assert_array_equal(y, 16 * dequantize(w)[:1])
        self.assert_launched(backend, SHORT)

    @parameterized.product(
        [
            # K ends inside a stage, and in the long cases goes round the ring of stages.
            {"kind": "int4 blocks", "block": 32, "m": 3, "k": 608, "n": 23},
            {"kind": "int4 zero blocks", "block": 16, "m": 65, "k": 80, "n": 144},
            {"kind": "int8 blocks", "block": 96, "m": 130, "k": 288, "n": 32},
            {"kind": "uint8 zero blocks", "block": 48, "m": 16, "k": 336, "n": 80},
            {"kind": "uint8 zero", "block": 0, "m": 17, "k": 48, "n": 80},
            {"kind": "float8_e4m3fn blocks", "block": 64, "m": 64, "k": 128, "n": 16},
            {"kind": "float8_e5m2 tensor", "block": 0, "m": 9, "k": 16, "n": 144},
        ],
        backend=BACKENDS,
    )
    def test_each_layout_at_its_edges(self, backend, kind, block, m, k, n):
        self.use(backend)
        dtype, gated = "float16" if backend == "host-sm90" else "bfloat16", "uint8" in kind
        x, w = Random()(m, k, dtype=dtype), weights(kind, k, n, block=block, gated=gated)
        x[1, -1] = np.nan
        bias, config = Random().maybe_gated(gated, n), jg.Config("cuda", max_workspace=0)
        expected = oracle.matmul(x, dequantize(w), bias, "silu")
        layer = functools.partial(
            jg.matmul, activation="silu", preferred_element_type="float32", config=config
        )
        for stored, options in forms(kind, w):
            if n % 16 == 0 or options or isinstance(stored, jg.Packed):
                assert_accurate(layer(x, stored, bias, **options), expected)
        self.assert_launched(backend, SHORT if m <= 16 else TALL)

    @parameterized.product(
        [{"dtype": "bfloat16", "m": 5}, {"dtype": "float16", "m": 70}], backend=BACKENDS
    )
    def test_packed_floats(self, backend, dtype, m):
        self.use(backend)
        x, w = Random()(m, 264, dtype=dtype), weights(dtype, 264, 20)
        assert_accurate(self.matmul(x, jg.pack(w)), oracle.matmul(x, w), dtype)
        self.assert_launched(backend, SHORT if m <= 16 else TALL)

    @parameterized.product(
        [
            {"kind": "int4 zero blocks", "sizes": [133, 0, 17], "kernel": TALL},
            {"kind": "int8", "sizes": [2, 0, 19], "kernel": SHORT},
        ],
        backend=BACKENDS,
    )
    def test_groups_are_isolated(self, backend, kind, sizes, kernel):
        self.use(backend)
        x, w = Random()(sum(sizes) + 5, 96, dtype="bfloat16"), weights(kind, 3, 96, 24, gated=True)
        x[sum(sizes) :] = x[sizes[0] - 1] = np.nan
        bias = Random().maybe_gated(True, 3, 24)
        y = self.ragged_dot(x, jg.pack(w), sizes, bias=bias, activation="silu")
        assert_accurate(y, oracle.ragged_dot(x, dequantize(w), sizes, bias, "silu"))
        self.assert_launched(backend, kernel)

    @parameterized.parameters(
        ("int4 blocks", 32, 8192, TALL),
        ("int8 blocks", 16, 8192, TALL),
        ("float8_e4m3fn blocks", 128, 8192, TALL),
        ("int8", 0, 128, TALL),
        ("int8", 0, 129, "cuBLASLt bfloat16"),
        ("bfloat16", 0, 16, SHORT),
        ("int8 blocks", 8, 8192, "cuBLASLt float32"),
    )
    def test_the_choice_of_route(self, kind, block, m, expected):
        self.use("host-sm80", must_run=False)
        w = jax.eval_shape(jg.pack, weights(kind, 256, 16, block=block))
        (gemm,) = jg.explain(self.matmul, jax.ShapeDtypeStruct((m, 256), jnp.bfloat16), w)
        self.assertIn(expected, gemm.kernel)


class OffsetTest(DecodingTest):
    @parameterized.product(backend=("host-sm80", "cuda"), dtype=("bfloat16", "float32"))
    def test_a_route_that_adds_no_offsets_is_passed_over(self, backend, dtype):
        """The tensor-core kernel would take these products, but for their offsets."""
        self.use(backend)
        x, values = Random()(40, 96, dtype=dtype), integers(Random(1), "int8", 96, 32)
        scale, offset = Random(2)(3, 32, scale=0.01), Random(3)(3, 32)
        w = jg.pack(jg.QArray(values, scale, offset=offset))
        floats = values * oracle.wide(scale).repeat(32, 0) + offset.repeat(32, 0)
        config = jg.Config("cuda", max_workspace=0)
        y = jg.matmul(x, w, preferred_element_type="float32", config=config)
        assert_accurate(y, oracle.matmul(x, floats))


class SliceTest(DecodingTest):
    @parameterized.parameters(
        ("int8", "bfloat16", 1, 4096, 4096, SHORT, 128),
        ("int4", "bfloat16", 8, 14336, 4096, SHORT, 128),
        ("int4", "float16", 16, 4096, 1024, SHORT, 128),
        ("int8", "bfloat16", 1, 4096, 14336, SHORT, 128),
        ("int4", "bfloat16", 64, 4096, 4096, TALL, 128),
        ("int8", "float32", 1, 4096, 1024, FEW, 16),
        ("int8", "float32", 24, 4096, 4096, MANY, 128),
    )
    def test_a_decode_step_fills_one_wave(self, element, dtype, m, k, n, kernel, tile_cols):
        self.use("host-sm80", must_run=False)
        w = jax.eval_shape(lambda: jg.quantize(jnp.zeros((k, n)), element, block=32))
        layer = functools.partial(self.matmul, precision="default")
        (gemm,) = jg.explain(layer, jax.ShapeDtypeStruct((m, k), jnp.dtype(dtype)), w)
        (slices,) = re.findall(rf"{kernel} on (\d+) slices of K \+ {SLICES}", gemm.kernel)
        self.assertBetween(n // tile_cols * int(slices), SMS - 4, 2 * SMS)

    @parameterized.product(
        [
            {"kind": "int4 zero blocks", "dtype": "bfloat16", "m": 2, "k": 800, "kernel": SHORT},
            {"kind": "int8", "dtype": "float16", "m": 66, "k": 1168, "kernel": TALL},
            {"kind": "int8 blocks", "dtype": "float32", "m": 2, "k": 2080, "kernel": FEW},
            {"kind": "dynamic zero", "dtype": "bfloat16", "m": 2, "k": 2050, "kernel": FEW},
            {"kind": "dynamic", "dtype": "float32", "m": 17, "k": 530, "kernel": MANY},
        ],
        backend=BACKENDS,
    )
    def test_sums_with_a_workspace_and_without(self, backend, kind, dtype, m, k, kernel):
        self.use(backend)
        x, w = Random()(m, k, dtype=dtype), weights(kind, k, 19, gated=True)
        bias, residual = Random().maybe_gated(True, 19), Random(2)(m, 19)
        expected = oracle.matmul(as_seen(kind, x), dequantize(w), bias, "silu", residual)
        layer = functools.partial(
            jg.matmul, x, pack(kind, w), bias, activation="silu", residual=residual
        )
        y = layer(preferred_element_type="float32", config=self.config)
        assert_accurate(y, expected)
        self.assert_launched(backend, kernel, SLICES)
        if backend == "host-sm80":
            self.order_threads(True)
            assert_same_bits(layer(preferred_element_type="float32", config=self.config), y)
            self.record()
        else:
            config = jg.Config("cuda", max_workspace=0)
            assert_accurate(layer(preferred_element_type="float32", config=config), expected)
            self.assert_launched(backend, kernel)

    @parameterized.parameters((2**20, 4), (900, 3), (500, 1))
    def test_a_small_workspace_means_fewer_slices(self, max_workspace, slices):
        self.use("host-sm80")
        x, w = Random()(2, 1024, dtype="bfloat16"), weights("int8", 1024, 20)
        y = jg.matmul(x, jg.pack(w), config=jg.Config("cuda", max_workspace=max_workspace))
        assert_accurate(y, oracle.matmul(x, dequantize(w)))
        self.assertEqual(self.host.latest_blocks()[SHORT], slices)

    @parameterized.product(backend=("host-everything", "cuda"), m=(2, 17))
    def test_a_batch_of_integers_is_exact(self, backend, m):
        self.use(backend)
        a, b = integers(Random(), "uint8", 2, m, 2100), integers(Random(1), "int8", 2, 2100, 5)
        bias = integers(Random(), "int32", 5)
        y = self.integer_matmul(a, b, bias, a_zero_point=7, b_zero_point=b[0, 0])
        assert_same_bits(y, exact.integer_matmul(a, b, bias, 7, b[0, 0]))
        self.assert_launched(backend, FEW if m == 2 else MANY, SLICES)

    @parameterized.product(
        [
            {"kind": "int8", "k": 528, "kernel": SHORT},
            {"kind": "dynamic", "k": 2050, "kernel": FEW},
        ],
        backend=BACKENDS,
    )
    def test_groups(self, backend, kind, k, kernel):
        """The weights hold the second and third of four groups."""
        self.use(backend)
        x, w, bias = Random()(8, k, dtype="bfloat16"), weights(kind, 2, k, 20), Random()(2, 20)
        x[0] = x[6:] = np.nan
        sizes = [1, 3, 2, 1]
        y = self.ragged_dot(x, pack(kind, w), sizes, bias=bias, group_offset=1)
        expected = oracle.ragged_dot(as_seen(kind, x), dequantize(w), sizes, bias, offset=1)
        assert_accurate(y, expected)
        self.assert_launched(backend, kernel, SLICES)


class CopyTest(DecodingTest):
    def test_a_slab_of_long_columns_fills_the_gpu(self):
        """The slab has 72 panels."""
        self.use("host-sm80")
        self.stage("only_capture")
        w = jg.QArray(np.zeros((14336, 1152), "int8"), np.ones((1, 1152), "float32"))
        self.matmul(np.zeros((129, 14336), jnp.bfloat16), w).block_until_ready()
        self.assertGreaterEqual(self.host.latest_blocks()["copy kernel"], 4 * SMS)

    @parameterized.product(backend=BACKENDS, transpose_b=(False, True))
    def test_the_sums_of_segments_make_up_for_zero_points(self, backend, transpose_b):
        self.use(backend)
        a, b = integers(Random(), "uint8", 33, 1100), integers(Random(1), "int8", 1100, 20)
        stored = oracle.transposed(b) if transpose_b else b
        y = self.integer_matmul(
            a, stored, a_zero_point=7, b_zero_point=b[0], transpose_b=transpose_b
        )
        assert_same_bits(y, exact.integer_matmul(a, b, 0, 7, b[0]))
        self.assert_launched(backend, "copy kernel", "lt INT8", "epilogue kernel")
