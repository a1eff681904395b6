"""The layer beyond one process and a few devices."""

import json

import numpy as np
from absl.testing import absltest

from tests.support import backends, oracle
from tests.support.experts import Case, overflows

SCALING = """
import json
from benchmarks import scaling
print(json.dumps({
    name: [scaling.measure(count, 4096, dispatch=name, capacity_factor=1.25)[:2] for count in (8,
    32)] for name in ("gather", "all_to_all")
}))
"""

HOST = """
import functools
import numpy as np, jax_gemm as jg
from tests.support import backends
from tests.support.collectives import make_mesh
from tests.support.experts import Case, step

case, found = Case.drawn(), []
for types, options in json.loads(sys.argv[3]):
    mesh = make_mesh((4,), "e", types)
    def place(spec, parts):
        sharding = jax.NamedSharding(mesh, spec)
        on_mesh = lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
        return jax.tree.map(on_mesh, parts)
    run = functools.partial(step, functools.partial(jg.moe, config=jg.Config("cpu"), **options))
    with jax.set_mesh(mesh):
        args = {name: place(x, case.args[name]) for name, x in case.specs(jax.P("e"), "e").items()}
        results = jax.jit(run, out_shardings=jax.P())(args)
    found.append([np.asarray(x).tolist() for x in jax.tree.leaves(results)])
assert jax.local_device_count() == 2
assert backends.cpu_module.calls(backends.cpu_module.selected_isa())
print(json.dumps(found))
"""


class ScaleTest(absltest.TestCase):
    def test_with_a_capacity_all_to_all_stays_flat_where_gathering_grows(self):
        result = backends.run_python(
            SCALING, XLA_FLAGS=backends.flags_for_devices(32), JAX_PLATFORMS="cpu"
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        sizes = json.loads(result.stdout)
        growth = {name: np.divide(many, few) for name, (few, many) in sizes.items()}
        # A device keeps an eighth of its rows among 8 devices, and less among more.
        np.testing.assert_array_less(growth["all_to_all"], [1.15, 1.01])
        np.testing.assert_array_less([4, 1.5], growth["gather"])

    def test_values_and_gradients_across_two_processes(self):
        exchange, case = {"dispatch": "all_to_all"}, Case.drawn()
        runs = [("e", exchange), ("a", exchange), ("e", {"capacity_factor": 1.0})]
        ids = case.args["expert_ids"]
        bounded = case.but(expert_ids=np.where(overflows(ids, 8, 1, 4, 4), -1, ids))
        for found in backends.run_on_two_hosts(HOST, json.dumps(runs)):
            for leaves, meant in zip(found, (case, case, bounded), strict=True):
                oracle.assert_close(list(map(np.array, leaves)), meant.expected())
