"""The panel kernels, and the routes that stand in for them, on every format of packed weights."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from jax_gemm._src.operands.qarray import with_six_bits
from tests.cuda.cublaslt_test import launches
from tests.cuda.encoded_test import FEW, MANY, SLICES, TALL, RouteTest
from tests.ops import encoded_test, formats_test
from tests.support import oracle
from tests.support import quantized_oracle as exact
from tests.support.oracle import Random, assert_accurate
from tests.support.stored_formats import Weights, quantized_blocks

SHORT_PANELS, TALL_PANELS = "16-row panel kernel", "64-row panel kernel"
ROW_COPY = "row copy kernel"


# Those of formats_test.py, and two without blocks, the second of which quantises whole rows.
KINDS = (*formats_test.KINDS, "uint8 zero", "dynamic zero")


@functools.cache
def packed_weights(kind, *shape, gated=False):
    """Packed weights, and the float32 values that they stand for."""
    join, seeds = (jg.Gated, (1, 2)) if gated else (lambda only: only, (1,))
    if kind not in formats_test.KINDS:
        w = join(*(exact.random_weights(Random(seed), kind, *shape) for seed in seeds))
        return encoded_test.pack(kind, w), exact.dequantize(w)
    name, _, activations = kind.partition(" ")
    parts = [Weights(name, *shape, seed=seed) for seed in seeds]
    w = jg.pack(join(*(part.qarray for part in parts)), activations=activations or None)
    return w, join(*(part.floats for part in parts))


def as_seen(kind, x):
    return (formats_test if kind in formats_test.KINDS else encoded_test).as_seen(kind, x)


class PanelTest(RouteTest):
    def check(self, kind, x, n, *, gated=False, config=None):
        w, meant = packed_weights(kind, x.shape[-1], n, gated=gated)
        bias, residual = Random().maybe_gated(gated, n), Random(2)(*x.shape[:-1], n)
        y = jg.matmul(
            x,
            w,
            bias,
            activation="silu",
            residual=residual,
            preferred_element_type="float32",
            config=config or self.config,
        )
        assert_accurate(y, oracle.matmul(as_seen(kind, x), meant, bias, "silu", residual))

    def assert_launched(self, backend, *kernels):
        if not backend.startswith("cuda"):
            self.assertCountEqual(launches(self.record()), kernels)

    def check_format(self, kind, m, dtype):
        """K ends inside a block, and a NaN stays in its row."""
        index, x = KINDS.index(kind), Random()(m, 296, dtype=dtype)
        x[1, -1], x[2, :64] = np.nan, 0
        self.check(kind, x, 40 - index % 2, gated=index % 3 == 0)

    @parameterized.product(
        backend=("host-sm90", "cuda"), kind=[x for x in KINDS if "short_blocks" not in x]
    )
    def test_every_format_reaches_both_tiles(self, backend, kind):
        self.use(backend)
        self.skip_routes("decoding 16-bit")
        index = KINDS.index(kind)
        for i, (m, kernel) in enumerate((((3, 11)[index % 2], SHORT_PANELS), (27, TALL_PANELS))):
            dtype = oracle.DTYPES[(index + i) % 3]
            self.check_format(kind, m, dtype)
            is_copied = dtype == "float32" or kind.endswith(" int8") or "dynamic" in kind
            if "dynamic" in kind and kernel == TALL_PANELS:
                self.assert_launched(backend, MANY)
            else:
                self.assert_launched(backend, kernel, *[ROW_COPY] * is_copied)

    @parameterized.product(backend=("host-sm75", "cuda-sm75"), kind=KINDS)
    def test_every_format_without_tensor_cores(self, backend, kind):
        self.use(backend)
        self.check_format(kind, 3, oracle.DTYPES[KINDS.index(kind) % 3])
        self.assert_launched(backend, FEW)

    @parameterized.product(backend=("host-sm80", "cuda"), kind=("q4_k", "q6_k", "mxfp4"))
    def test_many_rows_of_float32_go_to_cublaslt(self, backend, kind):
        self.use(backend)
        self.check_format(kind, 40, "float32")
        self.assert_launched(backend, "copy kernel", "lt DEFAULT", "epilogue kernel")

    @parameterized.product(backend=("host-sm80", "cuda"), block=(4, 40, 296))
    def test_int8_blocks_of_any_length_without_a_workspace(self, backend, block):
        self.use(backend)
        x, values = Random()(3, 1101, dtype="bfloat16"), exact.integers(Random(), "int8", 1101, 5)
        x[1, 7] = np.inf
        w = jg.QArray(values, np.ones((-(-1101 // block), 5), "float32"), block=(block, 1))
        config = jg.Config("cuda", max_workspace=0)
        y = jg.matmul(
            x, jg.pack(w, activations="int8"), preferred_element_type="float32", config=config
        )
        assert_accurate(y, oracle.matmul(quantized_blocks(x, block), values))
        self.assert_launched(backend, FEW)

    @parameterized.product(
        backend=("host-sm80", "cuda"),
        dtype=("bfloat16", "float16"),
        element=("int4", "uint4", "int6", "int8", "uint8", "float4_e2m1fn", "float8_e4m3fn"),
    )
    def test_every_element_is_decoded_exactly(self, backend, dtype, element):
        """Each row of x picks one step, and the columns have every value at every step."""
        self.use(backend)
        codes, zero_point = (np.arange(16)[:, None] * 7 + np.arange(256)) % 256, None
        if "float" in element:
            values = (codes % 2 ** jnp.finfo(element).bits).astype("uint8").view(jnp.dtype(element))
        elif element == "int6":
            values = (codes % 64 - 32).astype("int8")
        else:
            values, zero_point = (
                codes.astype(jnp.dtype(element)),
                codes[:1, ::-1].astype(jnp.dtype(element)),
            )
        w = jg.QArray(values, np.ones((1, 256), "float32"), zero_point)
        meant = values.astype(float) - (0 if zero_point is None else zero_point.astype(float))
        w = jg.pack(with_six_bits(w) if element == "int6" else w)
        y = self.matmul(np.eye(16, dtype=jnp.dtype(dtype)), w, preferred_element_type="float32")
        np.testing.assert_array_equal(y, np.eye(16) @ meant)
        self.assert_launched(backend, SHORT_PANELS)

    @parameterized.parameters("host-sm80", "cuda")
    def test_a_float32_keeps_all_its_bits(self, backend):
        self.use(backend)
        x = Random()(4, 24) * np.float32([[1], [1e30], [1e-25], [1]])
        x[3, 5] = -np.inf
        w = jg.QArray(np.eye(24, dtype="int8"), np.ones((1, 24), "float32"))
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(self.matmul(x, jg.pack(w)), oracle.wide(x) @ np.eye(24))
        self.assert_launched(backend, ROW_COPY, SHORT_PANELS)

    @parameterized.product(
        [
            dict(zip(("kind", "m", "k", "n", "sms", "kernels"), case, strict=True))
            for case in (
                # These go round their rings of stages. A hint of one SM widens the tile.
                ("q4_0", 1, 5128, 20, 1, [SHORT_PANELS]),
                ("q4_k", 2, 1160, 260, 1, [SHORT_PANELS]),
                ("q6_k", 66, 712, 20, 1, [TALL_PANELS]),
                ("q8_0", 2, 1101, 20, None, [ROW_COPY, SHORT_PANELS, SLICES]),
                ("dynamic zero", 2, 2101, 20, None, [ROW_COPY, SHORT_PANELS, SLICES]),
                ("int4_columns int8", 2, 2101, 20, None, [ROW_COPY, SHORT_PANELS, SLICES]),
                ("uint8 zero", 2, 1104, 20, None, [SHORT_PANELS, SLICES]),
            )
        ],
        backend=("host-sm90", "cuda"),
    )
    def test_deep_products(self, backend, kind, m, k, n, sms, kernels):
        self.use(backend)
        self.check(
            kind, Random()(m, k, dtype="bfloat16"), n, config=jg.Config("cuda", sm_count=sms)
        )
        self.assert_launched(backend, *kernels)

    @parameterized.product(
        [
            {"kind": "mxfp4", "sizes": [2, 0, 19], "kernels": [SHORT_PANELS]},
            {"kind": "dynamic zero", "sizes": [2, 0, 19], "kernels": [ROW_COPY, SHORT_PANELS]},
            {"kind": "q4_k", "sizes": [70, 0, 17], "kernels": [TALL_PANELS]},
        ],
        backend=("host-sm80", "cuda"),
    )
    def test_groups_are_isolated(self, backend, kind, sizes, kernels):
        self.use(backend)
        x, bias = Random()(sum(sizes) + 5, 136, dtype="bfloat16"), Random().maybe_gated(True, 3, 24)
        x[sum(sizes) :] = x[sizes[0] - 1] = np.nan
        w, meant = packed_weights(kind, 3, 136, 24, gated=True)
        y = self.ragged_dot(x, w, sizes, bias=bias, activation="silu")
        assert_accurate(y, oracle.ragged_dot(as_seen(kind, x), meant, sizes, bias, "silu"))
        self.assert_launched(backend, *kernels)

    @parameterized.parameters("host-sm80", "cuda")
    def test_a_small_workspace_holds_a_window_of_rows(self, backend):
        self.use(backend)
        x, sizes = Random()(150, 64, dtype="bfloat16"), [75, 0, 65]
        w, meant = packed_weights("q4_0 int8", 3, 64, 24)
        y = jg.ragged_dot(x, w, sizes, config=jg.Config("cuda", max_workspace=16_000))
        assert_accurate(y, oracle.ragged_dot(as_seen("q4_0 int8", x), meant, sizes))
        if backend != "cuda":
            self.assertGreater(self.record()[TALL_PANELS], 1)

    @parameterized.product(backend=("host-sm80", "cuda"), kind=("q4_k", "dynamic zero"))
    def test_a_batch(self, backend, kind):
        self.use(backend)
        x, (w, meant) = Random()(2, 3, 5, 136), packed_weights(kind, 3, 136, 24)
        y = jax.vmap(self.matmul, (1, 0), 1)(x, w)
        assert_accurate(y, oracle.matmul(as_seen(kind, x), meant))
        self.assert_launched(backend, ROW_COPY, SHORT_PANELS)

    @parameterized.parameters(
        (1, 4096, 4096, 1), (1, 4096, 14336, 1), (1, 4096, 1024, 4), (16, 4096, 4096, 4)
    )
    def test_k_is_sliced_only_if_narrow_tiles_cannot_fill_the_gpu(self, m, k, n, slices):
        self.use("host-sm80", must_run=False)
        w = jax.eval_shape(lambda: jg.pack(jg.quantize(jnp.zeros((k, n)), "int4", block=32)))
        (gemm,) = jg.explain(self.matmul, jax.ShapeDtypeStruct((m, k), jnp.bfloat16), w)
        (found,) = re.findall(rf"^{SHORT_PANELS}(?: on (\d+) slices)?", gemm.kernel)
        self.assertEqual(int(found or 1), slices)

    @parameterized.parameters(
        ("q4_k", TALL_PANELS),
        ("q4_0 int8", TALL_PANELS),
        ("block_fp8", TALL),
        ("dynamic zero", "cuBLASLt int8"),
    )
    def test_the_route_of_many_rows(self, kind, expected):
        self.use("host-sm80", must_run=False)
        x = jax.ShapeDtypeStruct((8192, 256), jnp.bfloat16)
        (gemm,) = jg.explain(self.matmul, x, packed_weights(kind, 256, 16)[0])
        self.assertIn(expected, gemm.kernel)
