"""Which CUDA route takes a quantised or packed product, and that each is right at its edges."""

import functools

import jax
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from jax_gemm._src.backends import native
from tests.cuda.cublaslt_test import launches
from tests.ops.encoded_test import KINDS, as_seen, forms, pack, weights
from tests.support import backends, oracle
from tests.support import quantized_oracle as exact
from tests.support.oracle import Random, assert_accurate, assert_same_bits
from tests.support.quantized_oracle import dequantize, integers

FEW, MANY = "decoding few-row kernel", "decoding tensor-core kernel"
SHORT, TALL = "decoding 16x128 16-bit kernel", "decoding 128x128 16-bit kernel"
SLICES = "slice sum kernel"
# These would take packed weights from the kernels above. They have panels_test.py.
PANEL_ROUTES = ("panels, few rows", "panels, many rows")


def in_blocks_of_32(kind, *shape, seed=1):
    return exact.random_weights(Random(seed), kind, *shape, block=32)


class RouteTest(backends.BackendTest):
    def skip_routes(self, *routes):
        module = native.LIBRARIES["cuda"].module
        self.addCleanup(module.skip_routes, [])
        module.skip_routes(list(routes))


class EncodedRouteTest(RouteTest):
    @parameterized.parameters(
        (3, "int8", True, "", {"lt INT8": 1}),
        (40, "int8", True, "bias", {"lt INT8": 1, "epilogue kernel": 1}),
        (40, "int8", False, "", {"copy kernel": 1, "lt INT8": 1}),
        (40, "uint8", True, "", {"copy kernel": 2, "lt INT8": 1, "epilogue kernel": 1}),
        (20, "uint8", True, "", {MANY: 1}),
        (3, "int8", False, "", {FEW: 1}),
    )
    def test_integers(self, m, dtype, transpose_b, extras, expected):
        self.use("host-nothing")
        a, b = integers(Random(), dtype, m, 48), integers(Random(1), "int8", 48, 32)
        bias = integers(Random(), "int32", 32) if extras else None
        layer = functools.partial(self.integer_matmul, transpose_b=transpose_b)
        args = a, oracle.transposed(b) if transpose_b else b, bias
        assert_same_bits(layer(*args), exact.integer_matmul(a, b, bias if extras else 0))
        self.assertEqual(launches(self.record()), expected)
        (gemm,) = jg.explain(layer, *args)
        for name in expected:
            self.assertIn("cuBLASLt int8" if name == "lt INT8" else name, gemm.kernel)

    @parameterized.parameters((130001, 40, {MANY: 1}), (130002, 65537, {"lt INT8": 2}))
    def test_the_faults_of_cublaslt_s_int8_are_avoided(self, version, m, expected):
        self.use("host-nothing")
        self.pretend_version(version)
        a, b = integers(Random(), "int8", m, 16), integers(Random(1), "int8", 16, 16)
        assert_same_bits(self.integer_matmul(a, b, transpose_b=True), exact.integer_matmul(a, b.T))
        self.assertEqual(launches(self.record()), expected)

    @parameterized.parameters(("bfloat16", 0), ("float32", 1))
    def test_scaled_blocks_are_rounded_to_tf32_only_beside_float32(self, dtype, tf32):
        self.use("host-nothing")
        w = jg.quantize(Random()(64, 32), block=8)
        self.matmul(Random()(40, 64, dtype=dtype), w, precision="default").block_until_ready()
        record = self.record()
        self.assertEqual((record["lt DEFAULT"], record["tf32"]), (1, tf32))

    @parameterized.parameters(
        ("host-sm90", "e4m3fn", None, None, {"lt FP8": 1}),
        ("host-sm90", "e5m2", -1, -1, {"lt FP8": 1}),
        ("host-sm90", "e4m3fn", None, -1, {"lt FP8": 1, "epilogue kernel": 1}),
        ("host-sm89", "e4m3fn", None, None, {"lt FP8": 1}),
        ("host-sm89", "e4m3fn", -1, -1, {"lt FP8": 1, "epilogue kernel": 1}),
        ("host-sm80", "e5m2", -1, -1, {"copy kernel": 2, "lt DEFAULT": 1, "epilogue kernel": 1}),
    )
    def test_fp8(self, backend, dtype, x_axis, w_axis, expected):
        self.use(backend)
        x = jg.quantize(Random()(40, 48), f"float8_{dtype}", axis=x_axis)
        w = jg.quantize(Random(1)(32, 48), "float8_e4m3fn", axis=w_axis)
        for split, out in ((True, "float32"), (False, "bfloat16")):
            config = jg.Config("cuda", split_accumulator=split)
            y = jg.matmul(x, w, transpose_b=True, preferred_element_type=out, config=config)
            assert_accurate(y, oracle.matmul(dequantize(x), dequantize(w).T), out)
            record = self.record()
            self.assertEqual(launches(record), expected)
            self.assertEqual(record["fast_accumulation"], not split and "lt FP8" in expected)

    @parameterized.parameters("host-nothing", "cuda")
    def test_a_sum_that_may_wrap_around_is_not_left_to_cublaslt(self, backend):
        self.use(backend)
        b = np.full((16, 131088), -128, "int8")
        y = self.integer_matmul(b[:1], b, transpose_b=True)
        np.testing.assert_array_equal(y, np.full((1, 16), 131088 * 2**14 - 2**32))
        if backend != "cuda":
            self.assertEqual(launches(self.record()), {FEW: 1, SLICES: 1})

    def test_fp8_goes_on_without_the_scales_that_cublaslt_refuses(self):
        self.use("host-sm90")
        self.host.configure(self.host.Refuse.epilogues, False, 90)
        x = jg.quantize(Random()(32, 48), "float8_e4m3fn", axis=-1)
        y = self.matmul(x, x, transpose_b=True)
        assert_accurate(y, oracle.matmul(dequantize(x), dequantize(x).T))
        self.assertEqual(launches(self.record()), {"lt FP8": 1, "epilogue kernel": 1})

    @parameterized.product(backend=("host-everything", "cuda"), kind=KINDS)
    def test_the_tensor_core_tile_at_its_edges(self, backend, kind):
        self.use(backend)
        self.skip_routes("decoding 16-bit", *PANEL_ROUTES)
        layer = functools.partial(jg.matmul, config=jg.Config("cuda", max_workspace=0))
        for m, k, n, gated in ((17, 160, 129, False), (65, 31, 67, True)):
            k = k if "blocks" not in kind else k + k % 2  # noqa: PLW2901
            parts = [in_blocks_of_32(kind, k, n, seed=seed) for seed in range(1 + gated)]
            x = Random()(m, k, dtype="float16" if gated else "bfloat16")
            w = jg.Gated(*parts) if gated else parts[0]
            expected = oracle.matmul(as_seen(kind, x), dequantize(w))
            for stored, options in forms(kind, w):
                y = layer(x, stored, preferred_element_type="float32", **options)
                assert_accurate(y, expected)
        if backend != "cuda":
            self.assertEqual(set(launches(self.record())), {FEW if kind == "float32" else MANY})

    def test_float32_rows_are_rounded_only_if_the_precision_permits(self):
        self.use("host-everything")
        x, w = Random()(20, 64), weights("int8", 64, 16)
        expected = oracle.matmul(x, dequantize(w))
        assert_accurate(self.matmul(x, w), expected)
        self.assertEqual(launches(self.record()), {FEW: 1})
        assert_accurate(self.matmul(x, w, precision="default"), expected, threshold=2**12)
        self.assertEqual(launches(self.record()), {MANY: 1})

    @parameterized.product(
        backend=("host-nothing", "cuda"), kind=("bfloat16", "int4 zero blocks", "dynamic zero")
    )
    def test_slabs_stay_within_max_workspace(self, backend, kind):
        self.use(backend)
        x, w = Random()(150, 48, dtype="bfloat16"), weights(kind, 48, 140, gated=True)
        bias = Random().maybe_gated(True, 140)
        config = jg.Config("cuda", max_workspace=100_000)
        layer = functools.partial(jg.matmul, activation="silu", config=config)
        text = jax.jit(layer).lower(x, pack(kind, w), bias).as_text()
        self.assertLessEqual(int(text.split("xui8>")[0].rpartition("<")[2]), 100_000)
        expected = oracle.matmul(as_seen(kind, x), dequantize(w), bias, "silu")
        assert_accurate(layer(x, pack(kind, w), bias), expected)
        if backend != "cuda":
            self.assertGreater(self.record()["epilogue kernel"], 3)

    @parameterized.parameters("host-nothing", "cuda")
    def test_a_batch_of_large_products_goes_to_cublaslt(self, backend):
        self.use(backend)
        a, b = integers(Random(), "uint8", 2, 64, 4096), integers(Random(1), "int8", 2, 4096, 64)
        y = self.integer_matmul(a, b, a_zero_point=7, b_zero_point=b[0, 0])
        assert_same_bits(y, exact.integer_matmul(a, b, 0, 7, b[0, 0]))
        if backend != "cuda":
            self.assertEqual(self.record()["lt INT8"], 2)

    @parameterized.product(backwards=(False, True), kind=("int4 zero blocks", "dynamic"))
    def test_kernels_in_both_orders_of_threads(self, backwards, kind):
        self.use("host-nothing")
        self.skip_routes("decoding 16-bit", *PANEL_ROUTES)
        self.host.configure(self.host.Refuse.nothing, backwards, 80)
        w = in_blocks_of_32(kind, 1056, 20)
        for m in (9, 20, 40):
            x = Random()(m, 1056, dtype="bfloat16")
            x[1, 1000] = np.nan
            y = self.matmul(x, pack(kind, w))
            assert_accurate(y, oracle.matmul(as_seen(kind, x), dequantize(w)))
        self.assertContainsSubset((FEW, MANY, "copy kernel"), self.record())

    @parameterized.product(backend=("host-sm80", "cuda"), kind=("int8 blocks", "dynamic zero"))
    def test_large_groups(self, backend, kind):
        self.use(backend)
        self.skip_routes("decoding 16-bit", *PANEL_ROUTES)
        x, w = Random()(150, 64, dtype="bfloat16"), in_blocks_of_32(kind, 3, 64, 24)
        x[140:] = np.nan
        expected = oracle.ragged_dot(as_seen(kind, x), dequantize(w), [75, 0, 65])
        assert_accurate(self.ragged_dot(x, pack(kind, w), [75, 0, 65]), expected)
        if backend != "cuda":
            self.assertEqual(launches(self.record()), {MANY: 1})
