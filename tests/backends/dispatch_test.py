"""A large program of our calls alone does not run on the caller's thread."""

import jax
import numpy as np
from absl.testing import parameterized
from jax import lax

import jax_gemm as jg
from tests.support import backends

X = np.full((256, 256), 2**-8, np.float32)
SIZES = np.array([100, 156], np.int32)

PROGRAMS = {
    "matmul": lambda x: jg.matmul(x, x),
    "gemm": lambda x: jg.gemm(x, x, alpha=np.float32(1)),
    "ragged_dot": lambda x: jg.ragged_dot(x, np.stack([X, X]), SIZES),
    "chain": lambda x: jg.matmul(jg.matmul(x, x), x),
    "loop": lambda x: lax.fori_loop(0, 3, lambda _, y: jg.matmul(y, x), x),
}


def operations(fn, x):
    """XLA runs a program on the caller's thread if this is under 1000."""
    return jax.jit(fn).lower(x).compile().cost_analysis().get("flops", 0)


class DispatchTest(backends.BackendTest):
    @parameterized.parameters(*PROGRAMS)
    def test_xla_takes_a_large_program_for_costly(self, name):
        self.use("cpu")
        self.assertGreater(operations(PROGRAMS[name], X), 1000)
        np.testing.assert_array_equal(jax.jit(PROGRAMS[name])(X), X)

    def test_on_a_mesh(self):
        self.use("cpu")
        for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
            with jax.set_mesh(jax.make_mesh((2,), ("i",), (kind,), devices=jax.devices("cpu")[:2])):
                x = jax.device_put(np.concatenate([X, X]), jax.P("i"))
                self.assertGreater(operations(lambda x: jg.matmul(x, X), x), 1000)
                np.testing.assert_array_equal(jax.jit(lambda x: jg.matmul(x, X))(x), 2**-8)

    def test_the_call_returns_before_the_work_ends(self):
        self.use("cpu")
        x = jax.device_put(X).block_until_ready()
        # Enough for about a second, which is thousands of times what a dispatch takes.
        long = jax.jit(lambda x: lax.fori_loop(0, 3000, lambda _, y: jg.matmul(y, x), x))
        y = long(x)
        self.assertFalse(y.is_ready())
        np.testing.assert_array_equal(y, X)

    def test_a_small_program_is_spared_the_hand_over(self):
        self.use("cpu")
        self.assertLess(operations(PROGRAMS["chain"], X[:32, :32]), 1000)
        np.testing.assert_array_equal(jax.jit(PROGRAMS["matmul"])(X[:32, :32]), 2**-11)

    def test_an_exported_program_has_only_the_calls_of_the_schema(self):
        self.use("cpu")
        export = jax.export.export(
            jax.jit(PROGRAMS["matmul"]), disabled_checks=jg.disabled_checks()
        )
        exported = export(X)
        self.assertNotIn("stablehlo.token", exported.mlir_module())
        np.testing.assert_array_equal(exported.call(X), X)
