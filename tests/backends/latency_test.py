"""Every CUDA call tells XLA's scheduler how long it takes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

import jax_gemm as jg
from tests.support import backends

SIDE = 4096


def array(*shape, dtype="bfloat16", **options):
    return jax.ShapeDtypeStruct(shape, dtype, **options)


X = array(SIDE, SIDE)


def calls_in(text):
    """The lines of our CUDA calls, in StableHLO or in HLO."""
    return re.findall(r'.*(?:custom_call @|custom_call_target=")jax_gemm_cuda.*', text)


def latencies(text):
    """XLA reads only a string of decimal digits."""
    return [int(re.search(r'latency_metadata ?= ?"(\d+)"', line)[1]) for line in calls_in(text)]


def lowered(function, *args):
    return jax.jit(function).lower(*args).as_text()


def roofline(operations=0, tera_operations=989, terabytes=3.35, moved=0):
    """By default for 16 bits on an H100."""
    return 3000 + (operations / tera_operations + moved / terabytes) / 750


class LatencyTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        self.use("host-nothing", must_run=False)

    def assert_takes(self, text, *expected):
        np.testing.assert_allclose(latencies(text), expected, rtol=0, atol=1, strict=False)
        self.assertLen(calls_in(text), len(expected))

    @parameterized.parameters(
        ("bfloat16", "default", 989),
        ("float32", "default", 495),
        ("float32", "highest", 67),
        ("complex64", "highest", 67 / 4),
    )
    def test_a_large_product_takes_the_time_of_its_arithmetic(self, dtype, precision, rate):
        x = array(SIDE, SIDE, dtype=dtype)
        text = lowered(functools.partial(self.matmul, precision=precision), x, x)
        self.assert_takes(text, roofline(2 * SIDE**3, rate))

    def test_one_row_takes_the_time_of_its_bytes(self):
        text = lowered(self.matmul, array(1, SIDE), X)
        self.assert_takes(text, roofline(moved=2 * SIDE**2 + 4 * SIDE))

    def test_a_gate_doubles_the_arithmetic(self):
        text = lowered(functools.partial(self.matmul, activation="silu"), X, jg.Gated(X, X))
        self.assert_takes(text, roofline(4 * SIDE**3))

    def test_each_row_meets_one_group_in_a_product_and_its_gradients(self):
        def step(x, w, sizes):
            y, pull = jax.vjp(lambda x, w: self.ragged_dot(x, w, sizes), x, w)
            return y, pull(x)

        text = lowered(step, X, array(4, SIDE, SIDE), array(4, dtype="int32"))
        self.assert_takes(text, *[roofline(2 * SIDE**3)] * 3)

    def test_two_rows_read_the_weights_of_two_groups(self):
        args = array(2, SIDE), array(64, SIDE, SIDE), array(64, dtype="int32")
        moved = 4 * SIDE**2 + 8 * SIDE + 4 * 64
        self.assert_takes(lowered(self.ragged_dot, *args), roofline(moved=moved))

    def test_a_hint_leaves_out_the_rows_of_no_group(self):
        layer = functools.partial(jg.ragged_dot, config=jg.Config("cuda", avg_m=SIDE // 4))
        text = lowered(layer, X, array(2, SIDE, SIDE), array(2, dtype="int32"))
        self.assert_takes(text, roofline(SIDE**3))

    def test_offsets_and_activations_in_blocks(self):
        def packed(values, scale):
            return jg.pack(jg.QArray(values, scale, offset=scale), activations=jnp.int8)

        w = jax.eval_shape(packed, array(8, SIDE, SIDE, dtype="uint4"), array(8, SIDE // 32, SIDE))
        sizes, moved = array(8, dtype="int32"), 5 / 8 * SIDE**2 + 4 * SIDE + 4 * 8
        self.assert_takes(lowered(self.ragged_dot, array(1, SIDE), w, sizes), roofline(moved=moved))
        self.assert_takes(lowered(self.ragged_dot, X, w, sizes), roofline(2 * SIDE**3))

    def test_quantised_operands(self):
        w = jax.eval_shape(jg.quantize, X)
        moved = SIDE**2 + 4 * SIDE + 4 * SIDE
        self.assert_takes(lowered(self.matmul, array(1, SIDE), w), roofline(moved=moved))
        self.assert_takes(lowered(self.matmul, X, w), roofline(2 * SIDE**3))
        self.assert_takes(
            lowered(self.matmul, X, jax.eval_shape(jg.pack, w)), roofline(2 * SIDE**3)
        )
        x = array(SIDE, SIDE, dtype="int8")
        self.assert_takes(lowered(self.integer_matmul, x, x), roofline(2 * SIDE**3, 1979))

    def test_a_view_counts_its_own_elements_and_not_its_buffer(self):
        def layer(buffer, w):
            return self.gemm(jg.view(buffer, (1, SIDE), (SIDE, 1)), w, alpha=2)

        text = lowered(layer, array(SIDE**2), X)
        self.assert_takes(text, roofline(moved=2 * SIDE**2 + 4 * SIDE))

    @parameterized.parameters(AxisType.Explicit, AxisType.Auto)
    def test_the_times_in_a_partitioned_program_add_up_to_that_of_a_shard(self, axis_type):
        def layer(x, w):
            with set_xla_metadata(colour="red"):
                return jnp.sin(self.matmul(x, w))

        mesh = jax.make_mesh((2,), ("rows",), (axis_type,), devices=jax.devices("cpu")[:2])
        x, w = (
            array(SIDE, SIDE, sharding=NamedSharding(mesh, p)) for p in (jax.P("rows"), jax.P())
        )
        text = jax.jit(layer).lower(x, w).compile().as_text()
        total = sum(map(int, re.findall(r'latency_metadata="(\d+)"', text)))
        self.assertAlmostEqual(total, roofline(SIDE**3), delta=2)
        self.assertGreaterEqual(2 * latencies(text)[0], total)
        self.assertIn('colour="red"', calls_in(text)[0])
        self.assertNotIn(" call(", text)

    def test_a_symbolic_size_counts_as_1024(self):
        x = array(*jax.export.symbolic_shape(f"rows, {SIDE}"))
        export = jax.export.export(jax.jit(self.matmul), disabled_checks=jg.disabled_checks())
        self.assert_takes(export(x, X).mlir_module(), roofline(2 * 1024 * SIDE**2))

    @parameterized.parameters(
        ("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA H100 PCIe", 756), ("A GPU of the future", 989)
    )
    def test_the_rates_are_those_of_the_gpu_at_hand(self, kind, rate):
        mesh = AbstractMesh((1,), ("x",), abstract_device=AbstractDevice(kind, None, "gpu"))
        with jax.sharding.use_abstract_mesh(mesh):
            text = jax.jit(self.matmul).trace(X, X).lower(lowering_platforms=("cpu",)).as_text()
        self.assert_takes(text, roofline(2 * SIDE**3, rate))

    def test_the_callers_metadata_stays(self):
        def layers(x):
            with set_xla_metadata(colour="red"):
                x = self.matmul(x, x)
            with set_xla_metadata(latency_metadata=7):
                return self.matmul(x, x)

        text = lowered(layers, X)
        self.assert_takes(text, roofline(2 * SIDE**3), 7)
        self.assertEqual(['colour = "red"' in line for line in calls_in(text)], [True, False])

    def test_nothing_but_a_cuda_call_gets_it(self):
        text = lowered(lambda x, w: jnp.sin(self.matmul(x, w)), X, array(SIDE, 8, dtype="float32"))
        self.assertEqual(text.count("latency_metadata"), 1)
        on_cpu = lowered(functools.partial(jg.matmul, config=jg.Config("cpu")), X, X)
        self.assertNotIn("latency_metadata", on_cpu)
