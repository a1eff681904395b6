"""Holds our CUDA kernels to their conflicts between banks of shared memory, by the host's count.

The wgmma kernel's tiles pass through ldmatrix and stmatrix, whose models fail on any conflict.
"""

import collections
import functools

import jax
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.cuda.encoded_test import FEW, MANY, PANEL_ROUTES, SHORT, TALL, RouteTest, in_blocks_of_32
from tests.cuda.grouped_test import PLAIN, SUM, tensor_core
from tests.cuda.panels_test import SHORT_PANELS, TALL_PANELS, packed_weights
from tests.ops.encoded_test import forms, pack
from tests.support.oracle import Random
from tests.support.quantized_oracle import integers


class BankTest(RouteTest):
    def count_on(self, backend: str, *, must_run: bool = True) -> None:
        self.use(backend, must_run=must_run)
        self.addCleanup(self.host.take_bank_record)
        self.addCleanup(self.host.count_banks, False)
        self.host.count_banks(True)

    def assert_conflicts(self, expected: int, sites: dict[str, dict[str, int]]) -> None:
        """`sites` says, for each kernel, at how many lines of each file it must be counted."""
        conflicts, lines = collections.Counter[str](), collections.defaultdict(set)
        for kernel, site, _, count in self.host.take_bank_record():
            conflicts[f"{kernel}, {site}"] += count
            lines[kernel].add(site)
        self.assertEqual(conflicts.total(), expected, dict(+conflicts))
        files = {
            kernel: dict(collections.Counter(site.partition(":")[0] for site in found))
            for kernel, found in lines.items()
        }
        self.assertEqual(files, sites)

    @parameterized.parameters(
        (4, 4, 32, 1, 0),
        (4, 0, 32, 1, 0),
        (4, 8, 32, 1, 1),
        (4, 8, 16, 1, 0),
        (4, 128, 32, 1, 31),
        (4, 132, 32, 1, 0),
        (2, 2, 32, 1, 0),
        (8, 8, 32, 2, 0),
        (8, 16, 32, 2, 2),
        (16, 16, 32, 4, 0),
        (16, 32, 32, 4, 4),
        (16, 48, 9, 2, 0),
    )
    def test_the_count(self, size: int, stride: int, lanes: int, phases: int, count: int) -> None:
        self.count_on("host-nothing", must_run=False)
        self.host.touch_shared([lane * stride for lane in range(lanes)], size)
        ((_, _, *found),) = self.host.take_bank_record()
        self.assertEqual(found, [phases, count])

    @parameterized.parameters("float32", "float64", "complex64", "complex128")
    def test_tiled_kernels(self, dtype: str) -> None:
        self.count_on("host-everything")
        self.enter_context(jax.enable_x64())
        # One operand is read along K, and the other across it.
        self.matmul(
            Random()(40, 20, dtype=dtype), Random()(20, 24, dtype=dtype)
        ).block_until_ready()
        kernel = "tiled kernel" if dtype == "float32" else "wide tiled kernel"
        self.assert_conflicts(0, {kernel: {"fma_tile.h": 3}})

    def test_the_plain_grouped_kernel_with_a_gate(self) -> None:
        self.count_on("host-sm75")
        x, w = Random()(40, 20), Random().maybe_gated(True, 1, 20, 24)
        self.ragged_dot(x, w, [40], activation="silu").block_until_ready()
        self.assert_conflicts(0, {PLAIN: {"fma_tile.h": 3}})

    @parameterized.product(
        [
            {"tile": 16, "rows": 16, "size": 128},
            {"tile": 64, "rows": 64, "size": 128},
            {"tile": 128, "rows": 100, "size": 256},
        ],
        dtype=("bfloat16", "float32"),
    )
    def test_tensor_core_kernels_in_every_layout(self, tile, rows, size, dtype) -> None:
        self.count_on("host-sm80")
        x, w = Random()(rows, size, dtype=dtype), Random()(1, size, size, dtype=dtype)
        config = jg.Config("cuda", sm_count=1)
        layer = functools.partial(
            jg.ragged_dot, group_sizes=np.array([rows]), precision="default", config=config
        )
        y, pull = jax.vjp(layer, x, w)
        jax.block_until_ready(pull(y))
        # The weight gradient has no tile of 16 rows.
        sites = {"staged_operand.h": 2 if dtype == "float32" else 1, "tensor_core_tile.h": 3}
        self.assert_conflicts(0, {tensor_core(x): sites for x in (tile, max(tile, 64))})

    # When the few-row kernel adds up its shares, a warp reads two rows, which meet in a bank. That
    # happens once a tile, so the count does not grow with K.
    @parameterized.parameters(
        (FEW, 8, 128, 16, 128), (FEW, 8, 1056, 16, 128), (MANY, 20, 160, 128, 0)
    )
    def test_decoding_kernels(self, kernel: str, m: int, k: int, n: int, expected: int) -> None:
        self.count_on("host-everything")
        self.skip_routes(*PANEL_ROUTES)
        x, w = Random()(m, k, dtype="bfloat16"), in_blocks_of_32("dynamic", k, n)
        self.matmul(x, pack("dynamic", w)).block_until_ready()
        self.assert_conflicts(expected, {kernel: {"encoded_tiles.h": 5, "encoded_rows.h": 1}})

    @parameterized.product(
        [{"kernel": SHORT, "m": 16}, {"kernel": TALL, "m": 72}],
        [
            {"kind": "bfloat16", "form": 0, "lines": 4},
            {"kind": "int4 zero blocks", "form": 0, "lines": 8},
            {"kind": "int8 blocks", "form": 0, "lines": 6},
            {"kind": "int8", "form": 1, "lines": 4},
            {"kind": "int8", "form": 2, "lines": 3},
        ],
    )
    def test_16_bit_decoding_kernels(self, kernel, m, kind, form, lines) -> None:
        self.count_on("host-sm80")
        self.skip_routes(*PANEL_ROUTES)
        w, options = list(forms(kind, in_blocks_of_32(kind, 64, 128)))[form]
        self.matmul(Random()(m, 64, dtype="bfloat16"), w, **options).block_until_ready()
        sites = {"half_stage.h": lines, "half_tile.h": 3 if kernel == SHORT else 2}
        self.assert_conflicts(0, {kernel: sites})

    @parameterized.parameters(
        (SHORT_PANELS, 16, "q4_1", (10, 6)),
        (SHORT_PANELS, 8, "q8_0", (9, 5)),
        (TALL_PANELS, 64, "q4_0 int8", (9, 7)),
    )
    def test_panel_kernels(self, kernel, m, kind, lines) -> None:
        self.count_on("host-sm80")
        w, _ = packed_weights(kind, 256, 128)
        self.matmul(Random()(m, 256, dtype="bfloat16"), w).block_until_ready()
        sites = dict(zip(("panel_stage.h", "panel_tile.h"), lines, strict=True))
        self.assert_conflicts(0, {kernel: sites})

    def test_the_copy_kernel(self) -> None:
        self.count_on("host-nothing")
        # One operand is read along K, and the other across it.
        a, b = integers(Random(), "uint8", 40, 48), integers(Random(1), "int8", 48, 32)
        self.integer_matmul(a, b).block_until_ready()
        self.assert_conflicts(0, {"copy kernel": {"encoded.cu": 2, "encoded_rows.h": 1}})

    def test_sums_of_columns(self) -> None:
        self.count_on("host-epilogues")
        x, w, bias = Random()(40, 16), Random()(16, 24), Random()(24)
        jax.block_until_ready(jax.grad(lambda b: self.mlp(x, w, b, w.T, None).sum())(bias))
        self.assert_conflicts(0, {k: {"runtime.h": 2} for k in ("epilogue kernel", "sum kernel")})

    @parameterized.parameters(24, 25)
    def test_sums_of_groups(self, n: int) -> None:
        self.count_on("host-sm75")
        x, w, bias = Random()(40, 20), Random()(1, 20, n), Random()(1, n)
        grad = jax.grad(lambda w, b: self.ragged_dot(x, w, [40], bias=b).sum(), (0, 1))
        jax.block_until_ready(grad(w, bias))
        self.assert_conflicts(0, {PLAIN: {"fma_tile.h": 3}, SUM: {"runtime.h": 2}})
