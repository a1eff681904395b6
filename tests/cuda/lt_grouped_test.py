"""The route through cuBLASLt's grouped GEMM, on the host double and on a GPU that has it.

A process holds one cuBLASLt, and most of these tests need 13.8.1 or later. To run them beside an
older one, name a newer libcublasLt.so.13 in LD_PRELOAD, as .ci/run does.
"""

import functools
import re
import types
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jax_gemm as jg
from jax_gemm._src.backends import ffi, native
from tests.backends import handler_test
from tests.backends.handler_test import axes
from tests.cuda.cublaslt_test import launches
from tests.ops import moe_test, ragged_test
from tests.support import backends, oracle
from tests.support.oracle import Random, assert_accurate, assert_same_bits

FIRST_SOUND_VERSION = 130801
ROUTE = "cuBLASLt grouped"
TABLE, LT, FINISH = "group table kernel", "lt GROUPED", "grouped epilogue kernel"
MIB = 1 << 20

everywhere = parameterized.parameters("host", "cuda")
bf16 = functools.partial(Random().maybe_gated, dtype="bfloat16", scale=0.4)


class BlackwellTest(handler_test.CallingTest):
    step = ragged_test.RaggedTest.step

    def as_gpu(self, capability, refuse="nothing", backwards=False):
        """Makes the host double this GPU, both while lowering and while running."""
        self.host.configure(self.host.Refuse[refuse], backwards, capability)
        self.enter_context(mock.patch.object(ffi, "gpu_capability", lambda: capability))

    def start(self, where="host", *, needs_route=True, must_run=True):
        self.on_host = where == "host"
        if needs_route and self.on_host:
            self.require_library(backends.host_library())
        elif needs_route:
            if not 100 <= (ffi.gpu_capability() or 0) <= 110:
                self.skipTest("there is no GPU of sm_100 to sm_110")
            self.require_library(native.LIBRARIES["cuda"])
        self.use("host-sm80" if self.on_host else "cuda", must_run=must_run)
        if self.on_host:
            self.as_gpu(100)
        self.module, self.routes = native.LIBRARIES["cuda"].module, set()
        self.module.take_route_calls()

    def require_library(self, library):
        if library.module is None or library.module.cublas_version() < FIRST_SOUND_VERSION:
            self.unavailable("cublas-grouped", "this needs cuBLAS 13.8.1 or later")

    def assert_calls(self, direct=0, staged=0):
        """Every product since the last look took the route, in so many calls of cuBLASLt."""
        # A call that a GPU replays from a graph is not counted again.
        self.routes.update(self.module.take_route_calls())
        self.assertEqual(self.routes - {"operand sum"}, {ROUTE})
        if not self.on_host:
            return
        found = {name: n for name, n in launches(self.record()).items() if "sum" not in name}
        expected = {TABLE: direct + staged, LT: direct + staged, FINISH: staged}
        self.assertEqual(found, {name: n for name, n in expected.items() if n})

    def assert_takes_mma_sync(self, x, w, sizes, **hints):
        layer = functools.partial(jg.ragged_dot, config=jg.Config("cuda", **hints))
        assert_accurate(layer(x, w, sizes), oracle.ragged_dot(x, w, sizes))
        (name,) = launches(self.record())
        self.assertEndsWith(name, "tensor-core kernel")

    def lowered(self, sm_count, activation=None, **hints):
        """The bytes of workspace and the description. JAX lowers anew for each `sm_count`."""
        config = jg.Config("cuda", sm_count=sm_count, **hints)
        layer = functools.partial(jg.ragged_dot, activation=activation, config=config)
        args = bf16(False, 1024, 16), bf16(False, 4, 16, 64), np.array([1, 2, 3, 4])
        (size,) = re.findall(r"-> \(.*tensor<(\d+)xui8>", jax.jit(layer).lower(*args).as_text())[:1]
        (gemm,) = jg.explain(layer, *args)
        return int(size), gemm.kernel


class ProductTest(BlackwellTest):
    def check(self, m, k, n, sizes, dtype="bfloat16", **options):
        """The product and both gradients, which all go straight to their results."""
        random = functools.partial(Random(), dtype=dtype)
        sizes = np.asarray(sizes, np.int32)
        x, w, ct = random(m, k), random(len(sizes), k, n), random(m, n)
        expected = (oracle.ragged_dot(x, w, sizes), *oracle.ragged_gradients(x, w, sizes, ct))
        found = self.step(x, w, sizes, None, ct, **options)
        for result, pair in zip(found[:3], expected, strict=False):
            assert_accurate(result, pair, dtype)
            np.testing.assert_array_equal(result[pair[1] == 0], 0)
        self.assert_calls(direct=3)

    @parameterized.product(
        ({"dtype": "bfloat16", "transpose_b": False}, {"dtype": "float16", "transpose_b": True}),
        where=("host", "cuda"),
    )
    def test_values_and_gradients(self, where, dtype, transpose_b):
        self.start(where)
        self.check(290, 24, 136, [1, 0, 131, 7, 9, 0, 65], dtype, transpose_b=transpose_b)
        self.check(60, 264, 8, [0, 59, 1], dtype, transpose_b=transpose_b)

    @everywhere
    def test_traced_sizes_are_clamped(self, where):
        self.start(where)
        most = 2**31 - 1
        for sizes in ([3, -2, 30, 0], [30, 30, 30, 1], [1, most, most, most], [-most - 1, 0, 0, 0]):
            self.check(70, 8, 8, sizes)

    @parameterized.parameters(("host", False), ("host", True), ("cuda", False))
    def test_more_groups_than_threads(self, where, backwards):
        self.start(where)
        if self.on_host:
            self.as_gpu(103, backwards=backwards)
        self.ragged_dot = functools.partial(jg.ragged_dot, config=jg.Config("cuda", avg_m=20))
        sizes = np.zeros(800, np.int32)
        sizes[[0, 1, 255, 256, 257, 770, -1]] = 3, 70, 1, 2, 17, 1, 5
        self.check(sizes.sum() + 3, 8, 8, sizes)

    @parameterized.product(where=("host", "cuda"), gated=(False, True))
    def test_an_offset_and_nan_in_other_rows_and_experts(self, where, gated):
        self.start(where)
        sizes, activation = np.array([37, 21, 0, 3, 50, 4]), "silu" if gated else None
        x, w, ct = bf16(False, 130, 16), bf16(gated, 4, 16, 8), bf16(False, 130, 8)
        run = functools.partial(self.step, group_offset=1, activation=activation)
        clean = run(x, w, sizes, None, ct)
        assert_accurate(clean[0], oracle.ragged_dot(x, w, sizes, None, activation, offset=1))
        self.assert_calls(direct=4 if gated else 3, staged=int(gated))
        for rows in (x, ct):
            rows[:37] = rows[111:] = np.nan
        for part in jax.tree.leaves(w):
            part[1] = np.nan
        jax.tree.map(assert_same_bits, run(x, w, sizes, None, ct), clean)
        for found in jax.tree.leaves(clean):
            np.testing.assert_array_equal(found[np.r_[:37, 111:130] if len(found) == 130 else 1], 0)

    @parameterized.product(where=("host", "cuda"), gated=(False, True))
    def test_epilogues_round_once(self, where, gated):
        self.start(where)
        sizes = [30, 0, 33]
        for activation, n, dtype, transpose_b in (
            ("gelu", 1032, "bfloat16", False),
            (jg.Clamp(1, 2), 12, "float32", True),
        ):
            x, w, bias = bf16(False, 70, 24), bf16(gated, 3, 24, n), bf16(gated, 3, n, dtype=dtype)
            y = self.ragged_dot(
                x,
                oracle.transposed(w) if transpose_b else w,
                sizes,
                bias=bias,
                activation=activation,
                transpose_b=transpose_b,
                preferred_element_type=dtype,
            )
            assert_accurate(y, oracle.ragged_dot(x, w, sizes, bias, activation), dtype)
            np.testing.assert_array_equal(y[63:], 0)
            self.assert_calls(staged=1)

    @parameterized.product(
        ({"dtype": "float32", "direct": 1}, {"dtype": "float16", "direct": 0}),
        where=("host", "cuda"),
    )
    def test_a_result_of_another_dtype(self, where, dtype, direct):
        self.start(where)
        x, w, sizes = bf16(False, 40, 8), bf16(False, 2, 8, 16), [9, 20]
        y = self.ragged_dot(x, w, sizes, preferred_element_type=dtype)
        assert_accurate(y, oracle.ragged_dot(x, w, sizes), dtype)
        self.assert_calls(direct=direct, staged=1 - direct)

    @everywhere
    def test_a_gated_moe_layer_and_its_gradients(self, where):
        """Between them, its products use a bias and aux."""
        self.start(where)
        layer = moe_test.layer_of(gated=True, dtype="bfloat16")
        y = self.run_natively(lambda layer: self.moe(**layer), layer)
        oracle.assert_close(y, moe_test.expected_of(layer), 2**-6)
        self.assert_calls(staged=2)
        for name, gradient in moe_test.MoeTest.gradients(self, layer).items():
            direction = jax.tree.map(lambda g: np.sign(oracle.wide(g)), gradient)
            slope = oracle.derivative(
                lambda x, name=name: moe_test.expected_of({**layer, name: x}).sum(),
                [layer[name]],
                [direction],
            )
            oracle.assert_close(sum(abs(x).sum() for x in oracle.parts(gradient)), slope, 2**-6)
        self.assert_calls(direct=8, staged=2)


class StagesTest(BlackwellTest):
    def verdict(self):
        self.addCleanup(self.module.skip_routes, [])
        self.module.skip_routes([route for route in self.module.routes() if route != ROUTE])
        return self.module.known_answers()[ROUTE]

    @everywhere
    def test_known_answers(self, where):
        self.start(where, must_run=False)
        outcome, detail = self.verdict()
        self.assertEqual(outcome, "passed", detail)
        if self.on_host:
            self.assertContainsSubset((TABLE, LT, FINISH), self.record())

    @parameterized.parameters((TABLE, True), (FINISH, False))
    def test_known_answers_notice_a_broken_kernel(self, kernel, at_loading):
        self.start(must_run=False)
        self.addCleanup(self.host.break_kernel, "", False)
        self.host.break_kernel(kernel, at_loading)
        self.assertEqual(self.verdict()[0], "failed")

    def test_a_captured_step_follows_new_sizes(self):
        self.start()
        self.stage("replay")

        @jax.jit
        def step(x, w, bias, dy, sizes):
            (dw,) = jax.linear_transpose(lambda w: self.ragged_dot(x, w, sizes), w)(dy)
            return self.ragged_dot(x, w, sizes, bias=bias, activation="silu"), dw

        for sizes in ([30, 0, 42], [0, 72, 0], [1, 2, 3], [0, 0, 0]):
            x, w, bias, dy = (bf16(False, *s) for s in ((72, 16), (3, 16, 24), (3, 24), (72, 24)))
            y, dw = step(x, w, bias, dy, np.array(sizes))
            assert_accurate(y, oracle.ragged_dot(x, w, sizes, bias, "silu"))
            assert_accurate(dw, oracle.ragged_gradients(x, w, sizes, dy)[1])
        self.assertEqual(self.host.take_route_calls(), {ROUTE: 2})
        self.assertEqual(self.record()[LT], 8)


class PiecesTest(BlackwellTest):
    """The double takes any workspace. The real library may want more than these leave it."""

    def test_groups_that_cross_the_pieces_of_a_ragged_m(self):
        self.start()
        sizes = np.array([100, 156, 0, 1, 520, 0, 30])
        x, w, bias = bf16(False, 1000, 8), bf16(True, 6, 8, 16), bf16(True, 6, 16)
        config = jg.Config("cuda", max_workspace=56 << 10)
        y = jg.ragged_dot(x, w, sizes, bias=bias, activation="silu", group_offset=1, config=config)
        assert_accurate(y, oracle.ragged_dot(x, w, sizes, bias, "silu", offset=1))
        np.testing.assert_array_equal(y[np.r_[:100, 807:1000]], 0)
        self.assert_calls(staged=4)

    @parameterized.parameters((120, 1 << 20, 1), (120, 32 << 10, 3), (328, 28 << 10, 10))
    def test_a_ragged_k_with_an_epilogue(self, m, workspace, pieces):
        """Only a direct call of the handler has one. An empty group gets just its addends."""
        self.start()
        sizes = np.array([9, 0, 20, 1, 7], np.int32)
        a, b, bias = bf16(False, 40, m), bf16(False, 40, 16), bf16(False, 5, 16)
        residual = bf16(False, 5, m, 16)
        y, _ = self.call(
            workspace,
            operands=(a, b, bias, residual, sizes),
            results=(np.zeros((5, m, 16), a.dtype),),
            a_axes=axes(1, 0),
            out_axes=axes(3, 0, 2),
            bias_axes=axes(3, 2),
            residual_axes=axes(3, 0, 2),
            sizes_axes=axes(3),
            ragged_axis=np.int32(1),
        )
        for g, rows in enumerate(oracle.group_rows(sizes, 40)):
            assert_accurate(y[g], oracle.matmul(a[rows].T, b[rows], bias[g], None, residual[g]))
        self.assert_calls(staged=pieces)


class ChoiceTest(BlackwellTest):
    def setUp(self):
        super().setUp()
        self.operands = bf16(False, 96, 16), bf16(False, 3, 16, 24), np.array([50, 0, 40])

    @parameterized.parameters(
        ({}, (24, 32, 16, 0)),
        ({"avg_m": 45, "avg_n": 20, "avg_k": 9, "sm_count": 7}, (20, 45, 9, 7)),
        ({"avg_m": 10**9, "sm_count": 1000}, (24, 96, 16, 0)),
    )
    def test_the_heuristic_gets_the_hints_once(self, hints, expected):
        self.start()
        layer = functools.partial(jg.ragged_dot, config=jg.Config("cuda", **hints))
        for _ in range(2):
            assert_accurate(layer(*self.operands), oracle.ragged_dot(*self.operands))
        record = self.record()
        names = ("average rows", "average cols", "average depth", "sm_count")
        self.assertEqual(tuple(record[name] for name in names), expected)
        self.assertEqual((record["heuristic"], record[LT]), (1, 2))

    def test_the_gradient_of_the_weights_takes_avg_m_as_its_depth(self):
        self.start()
        x, w, sizes = self.operands
        config = jg.Config("cuda", avg_m=45)
        transposed = jax.linear_transpose(lambda w: jg.ragged_dot(x, w, sizes, config=config), w)
        jax.block_until_ready(jax.jit(transposed)(bf16(False, 96, 24)))
        record = self.record()
        self.assertEqual([record[f"average {x}"] for x in ("rows", "cols", "depth")], [24, 16, 45])

    def test_a_library_without_the_call_is_declined(self):
        self.start(needs_route=False, must_run=False)
        if self.host.cublas_version() >= 130200:
            self.skipTest("this cuBLAS has the grouped GEMM")
        for version in (0, FIRST_SOUND_VERSION):
            self.pretend_version(version)
            self.assert_declined_with_room_to_spare()
        self.assertLess(self.lowered(sm_count=201)[0], 1024)

    def assert_declined_with_room_to_spare(self):
        x, w, sizes = self.operands
        y, _ = self.call(
            MIB,
            {**handler_test.VALID, **handler_test.RAGGED_M},
            operands=(x, w, sizes.astype(np.int32)),
            results=(np.zeros((96, 24), x.dtype),),
        )
        assert_accurate(y, oracle.ragged_dot(x, w, sizes))
        (name,) = launches(self.record())
        self.assertEndsWith(name, "tensor-core kernel")

    @parameterized.parameters(130200, 130601, 130700, 130800)
    def test_a_version_with_a_known_fault_is_declined(self, version):
        self.start()
        self.pretend_version(version)
        self.assert_declined_with_room_to_spare()
        self.assertLess(self.lowered(sm_count=version)[0], 1024)

    @parameterized.parameters(80, 89, 120, 121)
    def test_another_gpu_neither_takes_it_nor_pays_for_it(self, capability):
        self.start()
        self.as_gpu(capability)
        self.assert_declined_with_room_to_spare()
        size, kernel = self.lowered(sm_count=300 + capability)
        self.assertLess(size, 1024)
        self.assertNotIn("cuBLASLt", kernel)

    @parameterized.parameters(90, None)
    def test_hopper_and_an_unknown_gpu_pay_nothing_for_it(self, capability):
        self.start(must_run=False)
        self.enter_context(mock.patch.object(ffi, "gpu_capability", lambda: capability))
        self.assertLess(self.lowered(sm_count=500 + (capability or 0))[0], 1024)

    def test_its_workspace_and_description(self):
        self.start(must_run=False)
        size, kernel = self.lowered(sm_count=202)
        self.assertBetween(size, 32 * MIB, 32 * MIB + 4096)
        self.assertIn("(on sm_100 to sm_110, cuBLASLt grouped)", kernel)
        staged_size, kernel = self.lowered(sm_count=202, activation="relu")
        self.assertEqual(staged_size - size, 1024 * 64 * 4)
        self.assertIn("(on sm_100 to sm_110, cuBLASLt grouped + epilogue kernel)", kernel)
        self.assertEqual(self.lowered(202, "relu", max_workspace=MIB // 8)[0], MIB // 8)
        # This is too little for a piece, so it asks for none.
        size, kernel = self.lowered(202, "relu", max_workspace=MIB // 16)
        self.assertLess(size, 1024)
        self.assertNotIn("cuBLASLt", kernel)

    @parameterized.parameters("everything", "late")
    def test_a_refusal_leaves_it_to_mma_sync(self, refuse):
        self.start()
        self.as_gpu(110, refuse)
        self.assert_takes_mma_sync(*self.operands)

    @parameterized.parameters({"avg_m": 8}, {"max_workspace": 1024})
    def test_tiny_groups_and_a_tiny_workspace_are_left_to_mma_sync(self, **hints):
        self.start()
        self.assert_takes_mma_sync(*self.operands, **hints)

    def test_a_batch_and_unaligned_lines_are_left_to_our_kernels(self):
        self.start()
        x, w, sizes = self.operands
        y = jax.vmap(self.ragged_dot, (None, None, 0))(x, w, np.stack([sizes, sizes[::-1]]))
        assert_accurate(y[1], oracle.ragged_dot(x, w, sizes[::-1]))
        x, w = x[:, :12].copy(), w[:, :12].copy()
        assert_accurate(self.ragged_dot(x, w, sizes), oracle.ragged_dot(x, w, sizes))
        self.assertNotIn(LT, self.record())


class CapabilityTest(absltest.TestCase):
    def test_it_is_that_of_the_first_gpu(self):
        gpus = [types.SimpleNamespace(compute_capability=x) for x in ("10.3", "9.0")]
        with mock.patch.object(jax, "devices", return_value=gpus):
            self.assertEqual(ffi.gpu_capability(), 103)

    def test_it_is_unknown_only_without_a_gpu(self):
        self.assertEqual(ffi.gpu_capability() is None, backends.gpu() is None)
