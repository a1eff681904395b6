"""A route without a record proves itself before its first use, and a slow fallback is announced."""

import contextlib
import functools
import pathlib
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from jax_gemm._src.backends import native
from tests.support import backends, oracle
from tests.support.oracle import Random, assert_accurate

SOURCES = pathlib.Path(__file__).parents[2] / "ffi/cuda"

# The first needs a later cuBLASLt than the suite's, so lt_grouped_test.py runs its samples. The
# second needs a later GPU, and recipes_test.py does.
TESTED_ELSEWHERE = ("cuBLASLt grouped", "cuBLASLt mxfp8")


@contextlib.contextmanager
def messages():
    """Collects our warnings, which reach Python only once a program's results have been awaited."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found.extend(str(x.message) for x in caught if str(x.message).startswith("jax_gemm"))


class KnownAnswerTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        random = functools.partial(Random(), dtype="bfloat16")
        self.x, self.w = random(136, 16), random(16, 24)

    def start(self, backend):
        self.use(backend)
        self.distrust_routes()
        self.host.take_route_calls()

    def break_kernel(self, name, fault):
        self.addCleanup(self.host.break_kernel, "", self.host.Breakage.does_nothing)
        self.host.break_kernel(name, self.host.Breakage[fault])

    def assert_right(self, x, activation=None):
        y = self.matmul(x, self.w, activation=activation)
        assert_accurate(y, oracle.matmul(x, self.w, None, activation))

    def test_every_route_passes_and_every_kernel_is_reached(self):
        self.use("host-sm90", must_run=False)
        verdicts = self.host.known_answers()
        self.assertCountEqual(verdicts, self.host.routes())
        others = {route: verdict for route, verdict in verdicts.items() if verdict[0] != "passed"}
        self.assertCountEqual(others, TESTED_ELSEWHERE, others)
        kernels = {
            name
            for source in SOURCES.rglob("*.cu")
            if source.stem not in ("lt_groups", "recipe")
            for name in re.findall(r'"([^"\n]* kernel)"', source.read_text("utf-8"))
        }
        self.assertIn("tiled kernel", kernels)
        self.assertContainsSubset(kernels, self.record())

    def test_no_route_fails_on_this_gpu(self):
        self.use("cuda", must_run=False)
        verdicts = native.LIBRARIES["cuda"].module.known_answers()
        self.assertEmpty({route: why for route, (how, why) in verdicts.items() if how == "failed"})
        self.assertEqual(verdicts["cuBLASLt fused"][0], "passed")

    def test_a_route_is_tested_once_on_each_device(self):
        self.start("host-nothing")
        first, second = jax.devices("cpu")[:2]
        for device, rows, is_tested in ((first, 8, True), (first, 9, False), (second, 9, True)):
            self.assert_right(jax.device_put(self.x[:rows], device))
            self.assertEqual(self.record()["lt DEFAULT"] > 1, is_tested)

    def test_a_route_on_record_is_not_tested(self):
        self.use("host-nothing")
        self.assert_right(self.x)
        self.assertEqual(self.record()["lt DEFAULT"], 1)

    @parameterized.parameters(
        ("does_nothing", r"element \d+ of out is -?nan and not"),
        ("fails_to_load", "no kernel image is available"),
    )
    def test_a_broken_kernel_warns_once_and_the_next_route_runs(self, fault, reason):
        self.start("host-sm90")
        self.break_kernel("128x128 wgmma kernel", fault)
        with messages() as found:
            self.assert_right(self.x, "silu")
            self.assert_right(jax.device_put(self.x, jax.devices("cpu")[1]), "silu")
        (message,) = found
        self.assertRegex(message, rf'route "wgmma" failed its test on GPU 0 \(sm_90, .*{reason}')
        self.assertEqual(self.host.take_route_calls(), {"cuBLASLt staged": 2})

    def test_one_wrong_element_from_cublaslt_is_noticed(self):
        self.start("host-nothing")
        self.addCleanup(self.host.break_cublaslt, False)
        self.host.break_cublaslt(True)
        with messages() as found:
            self.assert_right(self.x)
        self.assertRegex(found[0], '"cuBLASLt fused" failed .* element 0 of out')
        self.assertRegex(found[1], '"cuBLASLt staged" failed')
        self.assertEqual(self.host.take_route_calls(), {"tiled": 1})

    def test_when_every_route_fails_so_does_the_call(self):
        self.use("host-everything", must_run=False)
        self.distrust_routes()
        self.break_kernel("tiled kernel", "does_nothing")
        with (
            messages() as found,
            self.assertRaisesRegex(Exception, r'"tiled" failed its test on this GPU. Use Config'),
        ):
            jax.block_until_ready(self.matmul(self.x, self.w))
        self.assertLen(found, 1)

    def test_a_crash_is_an_error_that_blames_one_route(self):
        self.use("host-sm90", must_run=False)
        self.distrust_routes()
        self.break_kernel("128x128 wgmma kernel", "crashes")
        with (
            messages() as found,
            self.assertRaisesRegex(Exception, '"wgmma" failed its test .* can no longer use'),
        ):
            jax.block_until_ready(self.matmul(self.x, self.w, activation="silu"))
        self.assertEmpty(found)

    def test_a_failure_on_doubles_leaves_the_route_to_floats(self):
        self.start("host-nothing")
        self.enter_context(jax.enable_x64())
        self.addCleanup(self.host.break_cublaslt, False)
        self.host.break_cublaslt(True)
        with messages() as found:
            self.assert_right(self.x.astype("float64"))
        self.assertIn('in the sample "a float64 layer"', found[0])
        self.host.break_cublaslt(False)
        self.assert_right(self.x)
        self.assertEqual(self.host.take_route_calls(), {"wide tiled": 1, "cuBLASLt fused": 1})

    def test_without_memory_a_route_warns_and_is_tested_later(self):
        self.start("host-nothing")
        self.addCleanup(self.host.exhaust_memory, False)
        self.host.exhaust_memory(True)
        with messages() as found:
            self.assert_right(self.x)
        (message,) = found
        self.assertRegex(message, "runs untested, .* lower XLA_PYTHON_CLIENT_MEM_FRACTION")
        self.assertEqual(self.record()["lt DEFAULT"], 1)
        self.host.exhaust_memory(False)
        self.assert_right(self.x[:8])
        self.assertGreater(self.record()["lt DEFAULT"], 1)


class CliffTest(backends.BackendTest):
    """These products are only initialised, since they are too large for the host double to run."""

    def warnings_of(self, backend, product, *shapes, dtype="bfloat16"):
        self.use(backend)
        self.stage("only_initialize")
        self.host.trust_routes(True)
        with messages() as found:
            for device in jax.devices("cpu")[:2]:
                jax.block_until_ready(product(*(jnp.ones(s, dtype, device=device) for s in shapes)))
        return found

    def dense(self, x, w):
        return self.matmul(x, w)

    def grouped(self, x, w):
        return self.ragged_dot(x, w, np.array([512, 512]))

    def test_a_refusal_by_cublaslt(self):
        (message,) = self.warnings_of("host-everything", self.dense, (1024, 1024), (1024, 1024))
        self.assertIn("bfloat16[1024, 1024] by bfloat16[1024, 1024] runs without tensor", message)
        self.assertIn('"cuBLASLt fused" is refused by this GPU or its cuBLASLt', message)

    def test_groups_whose_lines_are_not_aligned(self):
        (message,) = self.warnings_of("host-sm80", self.grouped, (1024, 1025), (2, 1025, 1024))
        self.assertIn('"grouped tensor-core" does not suit its sizes', message)
        self.assertIn("pad K and N", message)

    def test_groups_on_a_gpu_that_no_faster_route_serves(self):
        (message,) = self.warnings_of("host-sm75", self.grouped, (1024, 1024), (2, 1024, 1024))
        self.assertIn("because no other route takes it", message)

    @parameterized.parameters((24, 1), (32, 0))
    def test_blocks_that_the_16_bit_kernel_cannot_take(self, block, count):
        def product(x):
            scale = np.ones((1056 // block, 1024), "float32")
            return self.matmul(x, jg.QArray(np.ones((1056, 1024), "int8"), scale))

        found = self.warnings_of("host-sm80", product, (1024, 1056))
        self.assertEqual(['"cuBLASLt widened slabs"' in x for x in found], [True] * count)

    @parameterized.parameters(
        ("host-nothing", "dense", (1024, 1024), (1024, 1024), "bfloat16"),
        ("host-everything", "dense", (1023, 1024), (1024, 1024), "bfloat16"),
        ("host-everything", "dense", (32, 8192), (8192, 4096), "bfloat16"),
        ("host-sm80", "grouped", (1024, 1024), (2, 1024, 1024), "bfloat16"),
        ("host-sm80", "grouped", (1024, 1024), (2, 1024, 1024), "float32"),
    )
    def test_silence(self, backend, product, x, w, dtype):
        self.assertEmpty(self.warnings_of(backend, getattr(self, product), x, w, dtype=dtype))
