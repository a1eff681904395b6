"""A handler may run on the very thread pool to which it gives its tasks."""

from absl.testing import absltest

from tests.support import backends

# Far more calls are ready at once than the pool has threads, and each wants several of them.
CROWDED = """
import faulthandler, jax, numpy as np, jax_gemm as jg
from tests.support import backends
faulthandler.dump_traceback_later(120, exit=True)
xs = [np.full((256, 256), i, "f") for i in range(24)]
program = jax.jit(lambda xs: [jg.matmul(x, x) for x in xs])
copies = [jax.device_put(xs, device) for device in jax.devices()]
for ys in [program(copy) for copy in copies * 5]:
    assert all((np.asarray(y) == 256 * i * i).all() for i, y in enumerate(ys))
print(backends.cpu_module.calls(backends.cpu_module.selected_isa()))
"""
# Here the four devices run one program, so their calls all start together.
SHARDED = """
import jax, numpy as np, jax_gemm as jg
mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:4])
@jax.jit
@jax.shard_map(mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
def many(x):
    return sum(jg.matmul(x + i, x, config=jg.Config(backend="cpu")) for i in range(16))
for _ in range(10):
    assert (np.asarray(many(np.ones((4 * 256, 256), np.float32))) == 256 * 136).all()
"""


class PoolTest(absltest.TestCase):
    def test_many_independent_calls_on_four_devices_do_not_stall(self):
        result = backends.run_python(
            CROWDED, JAX_PLATFORMS="cpu", XLA_FLAGS=backends.flags_for_devices(4)
        )
        self.assertEqual(result.stdout.strip(), str(24 * 4 * 5), result.stderr)

    def test_nor_do_those_of_one_sharded_program(self):
        result = backends.run_python(SHARDED)
        self.assertEqual(result.returncode, 0, result.stderr)
