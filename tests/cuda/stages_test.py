"""The initialize stage prepares a call, and the execute stage can be captured in a graph.

The host double captures every call of the whole suite, and fails one whose execute stage allocates,
loads or waits. These tests cover what that alone does not show.
"""

import functools
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.sharding import PartitionSpec

import jax_gemm as jg
from jax_gemm._src.backends import native
from tests.backends.handler_test import VALID
from tests.cuda.cublaslt_test import launches
from tests.support import backends, oracle
from tests.support.oracle import Random, assert_accurate
from tests.support.quantized_oracle import dequantize

TUNED = jg.Config("cuda", autotune=True)
SIZES = ([30, 0, 42], [0, 72, 0], [1, 2, 3], [0, 0, 0])


class ReplayTest(backends.BackendTest):
    """A call is captured over garbage, and replayed with other operands each time."""

    def start(self, backend):
        self.use(backend)
        self.stage("replay")
        self.host.take_route_calls()

    def assert_captured_once(self, *routes):
        self.assertEqual(self.host.take_route_calls(), dict.fromkeys(routes, 1))

    @parameterized.parameters(
        ("host-nothing", "cuBLASLt staged"), ("host-everything", "tiled"), ("host-sm90", "wgmma")
    )
    def test_a_dense_layer(self, backend, route):
        self.start(backend)
        random = functools.partial(Random(), dtype="bfloat16")
        for _ in range(3):
            x, w, bias = random(136, 16), random(16, 24), random(24)
            assert_accurate(
                self.matmul(x, w, bias, activation="silu"), oracle.matmul(x, w, bias, "silu")
            )
        self.assert_captured_once(route)

    @parameterized.parameters(
        ("host-sm75", "grouped plain"), ("host-sm80", "grouped tensor-core"), ("host-sm90", "wgmma")
    )
    def test_new_group_sizes(self, backend, route):
        self.start(backend)
        random = functools.partial(Random(), dtype="bfloat16")
        for sizes in SIZES:
            x, w = random(72, 16), random(3, 16, 24)
            assert_accurate(self.ragged_dot(x, w, np.array(sizes)), oracle.ragged_dot(x, w, sizes))
        self.assert_captured_once(route)

    @parameterized.parameters("host-sm80", "host-sm90")
    def test_new_group_sizes_along_k(self, backend):
        """On sm_90 the graph must also reset the counter from which tiles are drawn."""
        self.start(backend)
        random = functools.partial(Random(), dtype="bfloat16")

        @jax.jit
        def weight_gradient(x, dy, sizes):
            w = jax.ShapeDtypeStruct((3, 16, 24), "bfloat16")
            return jax.linear_transpose(lambda w: self.ragged_dot(x, w, sizes), w)(dy)[0]

        for sizes in SIZES:
            x, dy, ends = random(72, 16), random(72, 24), np.cumsum(sizes)
            found = weight_gradient(x, dy, np.array(sizes))
            for dw, begin, end in zip(found, ends - sizes, ends, strict=True):
                assert_accurate(dw, oracle.matmul(x[begin:end].T, dy[begin:end]))
        self.assertEqual(list(self.host.take_route_calls().values()), [1])

    @parameterized.parameters(3, 40)
    def test_new_quantised_weights(self, rows):
        self.start("host-sm80")
        random = Random()
        for _ in range(3):
            x, q = random(rows, 64), jg.quantize(random(64, 24), "int8")
            assert_accurate(self.matmul(x, q), oracle.matmul(x, dequantize(q)))
        self.assertEqual(list(self.host.take_route_calls().values()), [1])

    def test_an_autotuned_update_in_place_with_new_scalars(self):
        self.start("host-nothing")
        update = jax.jit(
            lambda x, w, c, alpha: jg.gemm(x, w, c, alpha=alpha, config=TUNED), donate_argnums=2
        )
        random = Random()
        for alpha in (2.0, -0.5, 0.0):
            x, w, c = random(40, 16), random(16, 24), random(40, 24)
            assert_accurate(update(x, w, jnp.array(c), alpha), oracle.gemm(x, w, c, alpha=alpha))
        self.assertEqual(self.record()["timed"], 9)
        self.assert_captured_once("cuBLASLt staged")

    def test_an_empty_product_still_fills_its_graph(self):
        self.start("host-nothing")
        attributes = {name: v for name, v in VALID.items() if name not in ("operands", "results")}
        results = (jax.ShapeDtypeStruct((0, 4), "f"), jax.ShapeDtypeStruct((512,), np.uint8))
        # Without the side effect, XLA would drop the call.
        call = jax.ffi.ffi_call("jax_gemm_cuda", results, has_side_effect=True)
        y, _ = call(np.ones((0, 3), "f"), np.ones((3, 4), "f"), **attributes)
        self.assertEqual(jax.block_until_ready(y).shape, (0, 4))


class PreparingTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        random = Random()
        self.x, self.w, self.c = random(40, 16), random(16, 24), random(40, 24)

    @parameterized.parameters(False, True)
    def test_a_call_that_xla_has_not_initialised_prepares_beside_its_capture(self, autotune):
        self.use("host-nothing")
        self.stage("uninitialized")
        self.distrust_routes()
        y = jg.matmul(self.x, self.w, config=jg.Config("cuda", autotune=autotune))
        assert_accurate(y, oracle.matmul(self.x, self.w))
        self.assertEqual(self.record()["timed"], 9 * autotune)

    def test_a_late_refusal_takes_the_next_route_even_in_place(self):
        self.use("host-nothing")
        self.host.configure(self.host.Refuse.late, False, 80)
        update = jax.jit(self.gemm, donate_argnums=2)
        y = update(self.x, self.w, jnp.array(self.c))
        assert_accurate(y, oracle.gemm(self.x, self.w, self.c))
        self.assertEqual(launches(self.record()), {"tiled kernel": 1})

    def test_autotuning_times_the_candidates_once(self):
        self.use("host-nothing")
        self.stage("replay")
        for timed in (9, 0):
            assert_accurate(jg.matmul(self.x, self.w, config=TUNED), oracle.matmul(self.x, self.w))
            record = self.record()
            self.assertEqual((record["timed"], record["algorithm"]), (timed, 2))
            # The choice outlives the prepared call and its graph.
            self.host.skip_routes([])
            self.stage("replay")

    def test_without_free_memory_autotuning_takes_the_first_candidate(self):
        self.use("host-nothing")
        self.addCleanup(self.host.exhaust_memory, False)
        self.host.exhaust_memory(True)
        assert_accurate(jg.matmul(self.x, self.w, config=TUNED), oracle.matmul(self.x, self.w))
        record = self.record()
        self.assertEqual((record["timed"], record["algorithm"]), (0, 1))

    @parameterized.parameters((0, 2), (1, 3))
    def test_replicas_take_the_algorithm_of_the_first_to_tune(self, first, algorithm):
        """The double's even devices find algorithm 2 the fastest, and its odd ones 3."""
        self.use("host-nothing")
        self.stage("replay")
        layer = functools.partial(jg.matmul, config=TUNED)
        jax.block_until_ready(layer(*jax.device_put((self.x, self.w), jax.devices("cpu")[first])))
        self.record()
        mesh = jax.make_mesh((4,), ("replica",), devices=jax.devices("cpu")[:4])
        whole = PartitionSpec()
        replicated = jax.shard_map(layer, mesh=mesh, in_specs=(whole, whole), out_specs=whole)
        y = jax.block_until_ready(jax.jit(replicated)(self.x, self.w))
        assert_accurate(y, oracle.matmul(self.x, self.w))
        record = self.record()
        self.assertEqual((record["timed"], record[f"algorithm {algorithm}"]), (0, 4))

    @parameterized.parameters("bfloat16", "float32")
    def test_a_gpu_replays_a_program_with_new_operands_and_sizes(self, dtype):
        self.use("cuda")
        random = functools.partial(Random(), dtype=dtype)

        # XLA captures no run of fewer than five commands.
        @jax.jit
        def program(xs, w, sizes):
            return [(self.ragged_dot(x, w, sizes), jg.matmul(x, w[0], config=TUNED)) for x in xs]

        for sizes in SIZES * 2:
            xs, w = [random(72, 16) for _ in range(4)], random(3, 16, 24)
            for x, (grouped, dense) in zip(xs, program(xs, w, np.array(sizes)), strict=True):
                assert_accurate(grouped, oracle.ragged_dot(x, w, sizes))
                assert_accurate(dense, oracle.matmul(x, w[0]))


class RegistrationTest(backends.BackendTest):
    """The real library, which loads without a GPU."""

    def setUp(self):
        super().setUp()
        self.use("host-nothing", must_run=False)

    def registered(self, setting):
        """What loading the library gives to JAX."""
        self.enter_context(mock.patch.dict(os.environ, JAX_GEMM_COMMAND_BUFFERS=setting))
        with mock.patch.object(jax.ffi, "register_ffi_target") as register:
            native.load("cuda", "cuda", "cuda")
        return [call.args for call in register.call_args_list]

    @parameterized.parameters(("", 1), ("1", 1), ("0", 0))
    def test_the_execute_stage_says_whether_it_may_be_captured(self, setting, traits):
        targets = "jax_gemm_cuda", "jax_gemm_cuda_quantize"
        for name, (target, stages, platform) in zip(targets, self.registered(setting), strict=True):
            self.assertEqual((target, platform), (name, "CUDA"))
            self.assertCountEqual(stages, ("initialize", "execute"))
            self.assertEqual(self.host.traits_of(stages["execute"]), traits)

    @parameterized.parameters(
        ((0, 10, 2), "=true", False),
        ((0, 10, 2), "", False),
        ((0, 10, 2), "=false", True),
        ((0, 11, 0), "=true", True),
    )
    def test_there_is_no_initialize_stage_where_xla_could_abort_on_it(self, version, value, has_it):
        flags = f"--xla_gpu_enable_dynamic_slice_fusion{value}"
        self.enter_context(mock.patch.dict(os.environ, XLA_FLAGS=flags))
        self.enter_context(mock.patch.object(jax, "__version_info__", version))
        self.assertEqual({"initialize" in stages for _, stages, _ in self.registered("")}, {has_it})

    def test_another_setting_is_an_error(self):
        with self.assertRaisesRegex(ValueError, "JAX_GEMM_COMMAND_BUFFERS is 'off'. Set it to 0"):
            self.registered("off")
