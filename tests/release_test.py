"""Programs written against a release keep working, and what was stored with one still opens."""

import json
import lzma
import pickle

import jax
import pytest
from absl.testing import parameterized

from jax_gemm import _native
from tests import backends, oracle, release


class ReleaseTest(backends.BackendTest):
    def test_the_ffi_targets(self):
        targets = [library.target for library in _native.LIBRARIES.values()]
        self.assertEqual(targets, ["jax_gemm_cpu", "jax_gemm_cuda"])

    @parameterized.product(
        folder=release.FOLDERS, module=("jax_gemm", "jax_gemm.nnx", "jax_gemm.linen")
    )
    def test_the_interface_only_grows(self, folder, module):
        if module != "jax_gemm":
            pytest.importorskip("flax")
        found = release.interface(module)
        promised = json.loads((folder / "interface.json").read_text())
        mine = [x for x in promised if x.startswith(f"{module}.")]
        if module == "jax_gemm":
            mine = [x for x in mine if x.split(".")[1] not in ("nnx", "linen")]
        self.assertNotEmpty(mine)
        for name in mine:
            old, new = promised[name], found[name]
            positional = [x for x in old if "positional" in x]
            self.assertEqual(new[: len(positional)], positional, name)
            self.assertContainsSubset(old, new, name)
            self.assertEmpty([x for x in new if x not in old and "required" in x], name)

    @parameterized.product(folder=release.FOLDERS, backend=("cpu", "cuda"))
    def test_exported_programs(self, folder, backend):
        stored = pickle.loads(lzma.decompress((folder / "programs.pickle.xz").read_bytes()))
        try:
            jax.export.deserialize(stored.pop("stock")[0]).call(1.0)
        except Exception as error:
            self.skipTest(f"JAX no longer loads its own programs of that age: {error}")
        self.use(backend)
        expected = {name: result for name, (*_, result) in release.programs().items()}
        for name, (serialized, args) in stored.items():
            program = jax.export.deserialize(serialized)
            self.assertIn(f"@jax_gemm_{backend}", program.mlir_module())
            oracle.assert_close(program.call(*args), expected[name])

    @parameterized.product(folder=release.FOLDERS)
    def test_a_quantised_checkpoint(self, folder):
        nnx, ocp = map(pytest.importorskip, ("flax.nnx", "orbax.checkpoint"))
        from tests.release import model

        self.use("cpu")
        restored, x = nnx.eval_shape(model.make), release.numbers(3, 32) / 8
        here = jax.device_put(0).sharding
        like = jax.tree.map(lambda x: x.update(sharding=here), nnx.state(restored))
        state = ocp.StandardCheckpointer().restore(folder / "checkpoint", like)
        nnx.update(restored, state)
        for name in model.MODES:
            tolerance = {"int4_weights": 0.15}.get(name, 0.03 if "int8" in name else 2e-5)
            oracle.assert_close(restored[name](x), model.expected(x), tolerance)
