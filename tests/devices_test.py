"""Programs that span several devices give the values of one."""

import functools

import jax
import numpy as np
from absl.testing import parameterized
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_gemm as jg
from tests import backends, oracle

# Those of x, w_in, b_in, w_out and b_out.
LAYOUTS = {
    "data": (P("d"), P(), P(), P(), P()),
    "tensor": (P(), P(None, "d"), P("d"), P("d"), P()),
}


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("d",), (axis_type,), devices=jax.devices("cpu"))


class DevicesTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        random = functools.partial(oracle.Random(), scale=0.5)
        self.args = (random(4, 2), random(2, 8), random(8), random(8, 2), random(2))
        self.expected = oracle.jacobian(lambda *a: np.sin(oracle.mlp(*a)).sum(), self.args)

    @parameterized.product(
        backend=("cpu", "xla"), axis_type=(AxisType.Auto, AxisType.Explicit), layout=tuple(LAYOUTS)
    )
    def test_sharded_gradients(self, backend, axis_type, layout):
        self.use(backend)
        mesh = mesh_of(axis_type)
        out = P("d") if axis_type == AxisType.Explicit else None
        args = jax.device_put(self.args, tuple(NamedSharding(mesh, p) for p in LAYOUTS[layout]))

        def two_calls(x, w_in, b_in, w_out, b_out, out_sharding):
            hidden = self.matmul(x, w_in, b_in, activation="gelu")
            return self.matmul(hidden, w_out, b_out, out_sharding=out_sharding)

        with jax.set_mesh(mesh):
            for fn in (self.mlp, two_calls):
                loss = lambda args, fn=fn: jax.numpy.sin(fn(*args, out_sharding=out)).sum()  # noqa: E731
                oracle.assert_close(self.run_natively(jax.grad(loss), args), self.expected)

    def test_out_sharding_and_the_bias_added_once(self):
        self.use("cpu")
        with jax.set_mesh(mesh_of(AxisType.Explicit)):
            x = jax.device_put(np.ones((4, 8), np.float32), P(None, "d"))
            w = jax.device_put(np.ones((8, 4), np.float32), P("d"))
            with self.assertRaisesRegex(Exception, "Contracting dimensions are sharded"):
                self.matmul(x, w)
            layer = functools.partial(self.matmul, bias=np.full(4, 10.0), out_sharding=P(None, "d"))
            for y, spec in (
                (layer(x, w), P(None, "d")),
                (jax.vmap(layer, (0, None))(x[None], w), P(None, None, "d")),
            ):
                self.assertEqual(y.sharding.spec, spec)
                np.testing.assert_array_equal(y, np.full(y.shape, 18))

    @parameterized.product(backend=("cpu", "xla"), out=(P("d", None), P(None, None)))
    def test_a_bias_may_be_sharded_unlike_the_result(self, backend, out):
        self.use(backend)
        x, w, bias = self.args[:3]
        with jax.set_mesh(mesh_of(AxisType.Explicit)):
            w, bias = jax.device_put((w, bias), (P(None, "d"), P("d")))
            for activation in (None, jax.nn.gelu, lambda z: jax.nn.gelu(z)):  # noqa: PLW0108
                layer = functools.partial(
                    self.matmul, x, w, activation=activation, out_sharding=out
                )
                y, dy = jax.jvp(layer, (bias,), (bias,))
                self.assertEqual([jax.typeof(a).sharding.spec for a in (y, dy)], [out, out])
                ((z, _),) = oracle.preactivations(x, w, bias)
                value, slope = oracle.value_and_slope(activation and "gelu", z)
                grad = jax.grad(lambda bias, layer=layer: layer(bias).sum())(bias)
                oracle.assert_close((y, dy, grad), (value, slope * np.asarray(bias), slope.sum(0)))

    def test_unreduced_results_are_refused(self):
        with jax.set_mesh(mesh_of(AxisType.Explicit)):
            x, w = self.args[:2]
            with self.assertRaisesRegex(ValueError, "unreduced"):
                jg.matmul(
                    jax.device_put(w, P(None, "d")),
                    jax.device_put(w.T, P("d")),
                    out_sharding=P(unreduced={"d"}),
                )
            x, w = jax.device_put(x, P("d")), jax.sharding.reshard(w, P(reduced={"d"}))
            with self.assertRaisesRegex(ValueError, "unreduced"):
                jax.jit(jax.grad(lambda w: jg.matmul(x, w).sum()))(w)

    @parameterized.parameters(False, True)
    def test_a_scan_inside_shard_map(self, check_vma):
        self.use("cpu")

        @jax.shard_map(
            mesh=mesh_of(AxisType.Auto),
            in_specs=LAYOUTS["data"],
            out_specs=P("d"),
            check_vma=check_vma,
        )
        def layer(x, *weights):
            return jax.lax.scan(lambda x, _: (self.mlp(x, *weights), None), x, length=1)[0]

        grad = jax.grad(lambda args: jax.numpy.sin(layer(*args)).sum())
        oracle.assert_close(self.run_natively(grad, self.args), self.expected)

    def test_handlers_that_fill_the_pool_do_not_wait_on_it(self):
        result = backends.run_python("""
import jax, numpy as np, jax_gemm as jg
mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
@jax.jit
@jax.shard_map(mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
def many(x):
    return sum(jg.matmul(x + i, x, config=jg.Config(backend="cpu")) for i in range(16))
for _ in range(10):
    assert (np.asarray(many(np.ones((4 * 256, 256), np.float32))) == 256 * 136).all()
""")
        self.assertEqual(result.returncode, 0, result.stderr)
