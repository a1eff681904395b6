"""Sharded programs that leave the process: exported, cached, or run on several hosts."""

import functools
import json
import tempfile

import jax
import numpy as np
from absl.testing import parameterized
from jax import P

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.collectives import kinds, make_mesh

TENSOR_PARALLEL = (P("d"), P(None, "t"), P("t"), P("t"), P())


def mlp_arguments(rows):
    random = functools.partial(oracle.Random(), scale=0.5)
    return random(rows, 2), random(2, 8), random(8), random(8, 2), random(2)


class ExportTest(backends.BackendTest):
    def round_trip(self, fn, args, specs, symbolic):
        """Exports with the gradient, and optionally with any even number of rows."""
        mesh = jax.sharding.get_abstract_mesh()
        (rows,) = jax.export.symbolic_shape("2 * m") if symbolic else args[0].shape[:1]
        shapes = [(rows, *args[0].shape[1:]), *(x.shape for x in args[1:])]
        types = [
            jax.ShapeDtypeStruct(
                shape, x.dtype, sharding=None if mesh.empty else jax.NamedSharding(mesh, spec)
            )
            for shape, x, spec in zip(shapes, args, specs, strict=True)
        ]
        export = jax.export.export(
            jax.jit(fn), platforms=["cpu"], disabled_checks=jg.disabled_checks()
        )
        return jax.export.deserialize(export(*types).serialize(vjp_order=1))

    # JAX exports no callback, so XLA's dots serve auto axes. Nor does it run symbolic sizes on
    # explicit axes or in a shard_map.
    @parameterized.parameters(
        ("one device", True, True),
        ("explicit", False, True),
        ("shard_map", False, True),
        ("auto", True, False),
    )
    def test_mlp(self, mode, symbolic, is_native):
        self.use("cpu", must_run=is_native)
        layer = functools.partial(jg.mlp, out_sharding=P("d") if mode == "explicit" else None)
        specs = (P("d"), *[P()] * 4) if mode == "shard_map" else TENSOR_PARALLEL
        if mode == "shard_map":
            layer = jax.shard_map(layer, in_specs=specs, out_specs=P("d"))
        if mode != "one device":
            self.enter_context(
                jax.set_mesh(make_mesh((2, 2), "dt", "ee" if mode == "explicit" else "aa"))
            )
        loaded = self.round_trip(layer, mlp_arguments(6), specs, symbolic)
        self.assertEqual("jax_gemm_cpu" in loaded.mlir_module(), is_native)
        step = jax.jit(jax.value_and_grad(lambda args: loaded.call(*args).sum()))
        for rows in (2, 6) if symbolic else (6,):
            args = mlp_arguments(rows)
            placed = args if mode == "one device" else jax.device_put(args, specs)
            total = lambda *args: oracle.mlp(*args).sum()  # noqa: E731
            oracle.assert_close(step(placed), (total(*args), oracle.jacobian(total, args)))
        self.assertNotIn("all-gather", kinds(jax.jit(loaded.call).lower(*placed).compile()))

    @parameterized.parameters(("ee", False), ("aa", True))
    def test_experts(self, types, symbolic):
        self.use("cpu")
        self.enter_context(jax.set_mesh(make_mesh((2, 2), "dt", types)))
        x, w, specs = oracle.Random()(6, 2), oracle.Random()(4, 2, 2), (P("d"), P("t"))
        sizes = np.array([1, 0, 3, 1])

        def layer(x, w):
            x = jg.ragged_dot(x, w, sizes)
            return jg.moe(x, w, w, (x > 0) * 3, x)

        def reference(x, w):
            x = oracle.ragged_dot(x, w, sizes)[0]
            return oracle.moe(x, w, w, (x > 0) * 3, x).sum()

        loaded = self.round_trip(layer, (x, w), specs, symbolic)
        found = jax.grad(lambda args: loaded.call(*args).sum())(jax.device_put((x, w), specs))
        oracle.assert_close(found, oracle.jacobian(reference, (x, w)))


CACHED = """
import json, sys
import jax, numpy as np, jax_gemm as jg
from tests.support import backends
from tests.support.collectives import make_mesh
forced, hits = backends.BackendTest(), []
forced.setUp()
forced.use(sys.argv[3])
jax.monitoring.register_event_listener(lambda name, **_: hits.append("/cache_hits" in name))
mesh = make_mesh((4,), "d", sys.argv[1])
x = jax.device_put(np.full((4, 2), -1, "f"), jax.NamedSharding(mesh, jax.P("d")))
found = []
for activation in (None, "relu", jg.Clamp(-1, 0), jg.Clamp(-0.5, 0))[:: int(sys.argv[2])]:
    y = jax.jit(lambda x: forced.matmul(x, np.ones((2, 2), "f"), activation=activation))(x)
    found.append(np.asarray(y)[-1, -1].item())
assert forced.doCleanups(), "that back end did not run"
print(json.dumps([found[:: int(sys.argv[2])], sum(hits)]))
"""


class CacheTest(backends.BackendTest):
    @parameterized.parameters(
        ("cpu", "e", "0"),
        ("cpu", "a", "0"),
        ("cpu", "a", "1"),
        ("host-nothing", "a", "1"),
        ("xla", "a", "1"),
    )
    def test_one_epilogue_s_program_is_never_served_for_another(
        self, backend, types, strips_pointers
    ):
        self.use(backend, must_run=False)
        environment = {
            "JAX_COMPILATION_CACHE_DIR": self.enter_context(tempfile.TemporaryDirectory()),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": strips_pointers,
        }
        for order in ("1", "-1"):
            result = backends.run_python(CACHED, types, order, backend, **environment)
            self.assertEqual(result.returncode, 0, result.stderr)
            values, hits = json.loads(result.stdout)
            self.assertEqual(values, [-2, 0, -1, -0.5])
            if types == "e" or strips_pointers == "1":
                self.assertEqual(hits, 0 if order == "1" else 4)


HOST = """
import numpy as np, jax_gemm as jg
from tests.support import backends
from tests.support.collectives import make_mesh
from tests.sharding.stored_programs_test import SIZES, SPECS, two_host_arguments

config, found = jg.Config("cpu"), []
for types in ("aa", "ee"):
    mesh = make_mesh((2, 2), "dt", types)
    def place(x, spec):
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)
    def loss(args):
        y = jg.mlp(*args[:5], out_sharding=jax.P("d") if types == "ee" else None, config=config)
        return jg.ragged_dot(y, args[5], SIZES, activation="silu", config=config).sum()
    def step(args):
        return jax.tree.map(lambda x, g: x - 0.5 * g, args, jax.grad(loss)(args))
    with jax.set_mesh(mesh):
        args = tuple(map(place, two_host_arguments(), SPECS))
        updated = jax.jit(step, out_shardings=jax.P())(args)
    found.append([np.asarray(x).tolist() for x in updated])
assert jax.local_device_count() == 2
assert backends.cpu_module.calls(backends.cpu_module.selected_isa())
print(json.dumps(found))
"""
SIZES, SPECS = np.array([1, 2, 0, 1]), (*TENSOR_PARALLEL, P("d"))


def two_host_arguments():
    return (*mlp_arguments(4), oracle.Random(1)(4, 2, 3))


class HostsTest(parameterized.TestCase):
    def test_a_training_step_across_two_processes(self):
        def loss(*args):
            return oracle.ragged_dot(oracle.mlp(*args[:5]), args[5], SIZES, None, "silu")[0].sum()

        args = two_host_arguments()
        expected = jax.tree.map(lambda x, g: x - 0.5 * g, args, oracle.jacobian(loss, args))
        for found in backends.run_on_two_hosts(HOST):
            for updated in found:
                oracle.assert_close(list(map(np.array, updated)), expected)
