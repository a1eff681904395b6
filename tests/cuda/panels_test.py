"""The panel kernels, and the routes that stand in for them, on every format of packed weights."""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from jax_gemm._src.operands.qarray import with_six_bits
from tests.cuda.cublaslt_test import launches
from tests.cuda.encoded_test import FEW, MANY, SLICES, TALL, RouteTest
from tests.support import oracle
from tests.support import quantized_oracle as exact
from tests.support.oracle import Random, assert_accurate
from tests.support.quantized_oracle import integers

SHORT_PANELS, TALL_PANELS = "16-row panel kernel", "64-row panel kernel"
ROW_COPY = "row copy kernel"


class Format(NamedTuple):
    element: str
    block: int  # With 0, each column has one.
    scale: str = "float32"
    outer: str | None = None  # The dtype of a second level, whose blocks are four times as long.
    has_zero_point: bool = False
    has_offset: bool = False
    activations: str | None = None


FORMATS = {
    "Q4_0": Format("int4", 32, "float16"),
    "Q8_0": Format("int8", 32, "float16"),
    "Q4_K": Format("uint4", 32, "uint8", "float16", has_offset=True),
    "Q6_K": Format("int6", 16, "int8", "float16"),
    "GPTQ": Format("uint4", 128, "float16", has_zero_point=True),
    "MXFP4": Format("float4_e2m1fn", 32, "float8_e8m0fnu"),
    "NVFP4": Format("float4_e2m1fn", 16, "float8_e4m3fn", "float32"),
    "fp8": Format("float8_e4m3fn", 128),
    "uint8": Format("uint8", 0, has_zero_point=True),
    "mode int4": Format("int4", 32, "bfloat16", activations="int8"),
    "mode int8": Format("int8", 0, has_zero_point=True, activations="int8"),
    "long int8 blocks": Format("int4", 0, activations="int8"),
    "odd int8 blocks": Format(
        "uint8", 48, has_zero_point=True, has_offset=True, activations="int8"
    ),
}


def spread(x, block, k):
    return np.repeat(x.astype(np.float32), block, -2)[..., :k, :]


def random_factor(random, form, shape, k):
    """A scale or an offset, and its value for each block."""
    if form.scale == "float8_e8m0fnu":
        stored = (2.0 ** random.generator.integers(-6, 0, shape)).astype(jnp.float8_e8m0fnu)
    elif form.scale.endswith("int8"):
        stored = integers(random, form.scale, *shape)
    else:
        stored = random(*shape, dtype=form.scale, scale=20 if form.outer else 0.02)
    if not form.outer:
        return stored, stored.astype(np.float32)
    outer = random(*shape[:-2], -(-k // (4 * form.block)), shape[-1], dtype=form.outer, scale=1e-3)
    factor = jg.QArray(stored, outer, block=(*[1] * (len(shape) - 2), 4, 1))
    return factor, stored.astype(np.float32) * spread(outer, 4, shape[-2])


def random_weights(form, *shape, seed=1):
    """Packed weights, and the float32 values that they stand for."""
    random, (*leading, k, n) = Random(seed), shape
    block = form.block or k
    params = (*leading, -(-k // block), n)
    if form.element == "int6":
        values = random.generator.integers(-32, 32, shape).astype(np.int8)
    elif "float" in form.element:
        values = random(*shape, scale=2).clip(-6, 6).astype(jnp.dtype(form.element))
    else:
        values = integers(random, form.element, *shape)
    zero_point = integers(random, form.element, *params) if form.has_zero_point else None
    scale, scales = random_factor(random, form, params, k)
    offset, offsets = random_factor(random, form, params, k) if form.has_offset else (None, None)
    meant = values.astype(np.float32) - (spread(zero_point, block, k) if form.has_zero_point else 0)
    meant = meant * spread(scales, block, k) + (spread(offsets, block, k) if form.has_offset else 0)
    q = jg.QArray(values, scale, zero_point, offset=offset, block=(*[1] * len(leading), block, 1))
    return with_six_bits(q) if form.element == "int6" else q, meant


@functools.cache
def packed_weights(name, *shape, gated=False):
    form = FORMATS.get(name, name)
    stored, meant = zip(
        *(random_weights(form, *shape, seed=i) for i in range(1, 2 + gated)), strict=True
    )
    join = jg.Gated if gated else lambda only: only
    return jg.pack(join(*stored), activations=form.activations), join(*meant)


@np.errstate(all="ignore")
def as_seen(name, x):
    """What x stands for once it is quantised, if it is."""
    form = FORMATS.get(name, name)
    if not form.activations:
        return x
    if not form.block and form.element.endswith("int8"):
        return exact.quantized_rows(x)
    pieces = []
    for first in range(0, x.shape[-1], form.block or x.shape[-1]):
        piece = x[..., first : first + (form.block or x.shape[-1])].astype(np.float32)
        scale = abs(piece).max(-1, keepdims=True) / np.float32(127)
        scale = np.where(scale == 0, np.float32(1), scale)
        pieces.append(oracle.wide(np.rint(piece / scale)) * scale)
    return np.concatenate(pieces, -1)


class PanelTest(RouteTest):
    def check(self, name, x, n, *, gated=False, config=None):
        w, meant = packed_weights(name, x.shape[-1], n, gated=gated)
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
        assert_accurate(y, oracle.matmul(as_seen(name, x), meant, bias, "silu", residual))

    def assert_launched(self, backend, *kernels):
        if not backend.startswith("cuda"):
            self.assertCountEqual(launches(self.record()), kernels)

    @parameterized.product(backend=("host-sm80", "cuda"), name=list(FORMATS))
    def test_every_format_in_both_tiles(self, backend, name):
        """K ends inside a block, and a NaN stays in its row."""
        self.use(backend)
        self.skip_routes("decoding 16-bit", "cuBLASLt slabs")
        index = list(FORMATS).index(name)
        for i, (m, kernel) in enumerate(((3, SHORT_PANELS), (11, SHORT_PANELS), (67, TALL_PANELS))):
            if backend != "cuda":
                self.order_threads(i == 1)
            dtype = oracle.DTYPES[(index + i) % 3]
            # More rows of float32 would be left to cuBLASLt.
            x = Random()(min(m, 27) if dtype == "float32" else m, 296, dtype=dtype)
            x[1, -1], x[2, :64] = np.nan, 0
            self.check(name, x, 40 - index % 2, gated=index % 3 == 0)
            copies = [ROW_COPY] if dtype == "float32" or FORMATS[name].activations else []
            is_integer = name == "mode int8" and kernel == TALL_PANELS
            self.assert_launched(backend, *([MANY] if is_integer else [*copies, kernel]))

    @parameterized.product(backend=("host-sm75", "cuda-sm75"), name=list(FORMATS))
    def test_every_format_without_tensor_cores(self, backend, name):
        self.use(backend)
        index = list(FORMATS).index(name)
        x = Random()(3, 296, dtype=oracle.DTYPES[index % 3])
        x[1, -1], x[2, :64] = np.nan, 0
        self.check(name, x, 40 - index % 2, gated=index % 3 == 0)
        self.assert_launched(backend, FEW)

    @parameterized.product(backend=("host-sm80", "cuda"), name=("Q4_K", "Q6_K", "MXFP4"))
    def test_many_rows_of_float32_go_to_cublaslt(self, backend, name):
        self.use(backend)
        index = list(FORMATS).index(name)
        self.check(name, Random()(40, 296), 40 - index % 2, gated=index % 3 == 0)
        self.assert_launched(backend, "copy kernel", "lt DEFAULT", "epilogue kernel")

    @parameterized.product(backend=("host-sm80", "cuda"), block=(4, 12, 40, 296))
    def test_int8_blocks_of_any_length_without_a_workspace(self, backend, block):
        self.use(backend)
        form, x = Format("int8", block, activations="int8"), Random()(3, 1101, dtype="bfloat16")
        x[1, 7] = np.inf
        self.check(form, x, 5, config=jg.Config("cuda", max_workspace=0))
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
            # Each goes round its ring of stages. A hint of one SM widens the tile.
            {"name": "Q4_0", "m": 1, "k": 5128, "n": 20, "sms": 1, "kernels": [SHORT_PANELS]},
            {"name": "Q4_K", "m": 2, "k": 1160, "n": 260, "sms": 1, "kernels": [SHORT_PANELS]},
            {"name": "Q6_K", "m": 20, "k": 712, "n": 20, "sms": 1, "kernels": [TALL_PANELS]},
            {
                "name": "Q8_0",
                "m": 2,
                "k": 1101,
                "n": 20,
                "sms": None,
                "kernels": [ROW_COPY, SHORT_PANELS, SLICES],
            },
            {
                "name": "mode int8",
                "m": 2,
                "k": 2101,
                "n": 20,
                "sms": None,
                "kernels": [ROW_COPY, SHORT_PANELS, SLICES],
            },
            {
                "name": "long int8 blocks",
                "m": 2,
                "k": 2101,
                "n": 20,
                "sms": None,
                "kernels": [ROW_COPY, SHORT_PANELS, SLICES],
            },
            {
                "name": "uint8",
                "m": 2,
                "k": 1104,
                "n": 20,
                "sms": None,
                "kernels": [SHORT_PANELS, SLICES],
            },
        ],
        backend=("host-sm90", "cuda"),
    )
    def test_deep_products(self, backend, name, m, k, n, sms, kernels):
        self.use(backend)
        self.check(
            name, Random()(m, k, dtype="bfloat16"), n, config=jg.Config("cuda", sm_count=sms)
        )
        self.assert_launched(backend, *kernels)

    @parameterized.product(
        [
            {"name": "MXFP4", "sizes": [2, 0, 19], "kernels": [SHORT_PANELS]},
            {"name": "mode int8", "sizes": [2, 0, 19], "kernels": [ROW_COPY, SHORT_PANELS]},
            {"name": "Q4_K", "sizes": [70, 0, 17], "kernels": [TALL_PANELS]},
        ],
        backend=("host-sm80", "cuda"),
    )
    def test_groups_are_isolated(self, backend, name, sizes, kernels):
        self.use(backend)
        x, bias = Random()(sum(sizes) + 5, 136, dtype="bfloat16"), Random().maybe_gated(True, 3, 24)
        x[sum(sizes) :] = x[sizes[0] - 1] = np.nan
        w, meant = packed_weights(name, 3, 136, 24, gated=True)
        y = self.ragged_dot(x, w, sizes, bias=bias, activation="silu")
        assert_accurate(y, oracle.ragged_dot(as_seen(name, x), meant, sizes, bias, "silu"))
        self.assert_launched(backend, *kernels)

    @parameterized.parameters("host-sm80", "cuda")
    def test_a_small_workspace_holds_a_window_of_rows(self, backend):
        self.use(backend)
        x, sizes = Random()(150, 64, dtype="bfloat16"), [75, 0, 65]
        w, meant = packed_weights("mode int4", 3, 64, 24)
        y = jg.ragged_dot(x, w, sizes, config=jg.Config("cuda", max_workspace=16_000))
        assert_accurate(y, oracle.ragged_dot(as_seen("mode int4", x), meant, sizes))
        if backend != "cuda":
            self.assertGreater(self.record()[TALL_PANELS], 1)

    @parameterized.product(backend=("host-sm80", "cuda"), name=("Q4_K", "mode int8"))
    def test_a_batch(self, backend, name):
        self.use(backend)
        x, (w, meant) = Random()(2, 3, 5, 136), packed_weights(name, 3, 136, 24)
        y = jax.vmap(self.matmul, (1, 0), 1)(x, w)
        assert_accurate(y, oracle.matmul(as_seen(name, x), meant))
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
        ("Q4_K", TALL_PANELS),
        ("mode int4", TALL_PANELS),
        ("fp8", TALL),
        ("mode int8", "cuBLASLt int8"),
    )
    def test_the_route_of_many_rows(self, name, expected):
        self.use("host-sm80", must_run=False)
        x = jax.ShapeDtypeStruct((8192, 256), jnp.bfloat16)
        (gemm,) = jg.explain(self.matmul, x, packed_weights(name, 256, 16)[0])
        self.assertIn(expected, gemm.kernel)
