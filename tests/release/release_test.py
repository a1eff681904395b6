"""Programs written against a release keep working, and what was stored with one still opens."""

import dataclasses
import json
import pickle
import pkgutil

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import jax_gemm as jg
from jax_gemm._src.backends import native
from tests import release
from tests.release.stored import check_programs, read, restore
from tests.support import backends, oracle
from tests.support.required import import_or_skip

RELEASED_MODULES = [
    (folder, module)
    for folder in release.FOLDERS
    for module in release.MODULES
    if (folder.name, module) != ("v0.1.0", "jax_gemm.formats")
]


def unpickle(folder, name):
    return pickle.loads(read(folder / "objects.pickle.xz")[name])


# The stored models have a LoRA layer, and a kernel that for_inference has to copy.
@pytest.mark.filterwarnings("ignore:for_inference")
class ReleaseTest(backends.BackendTest):
    def test_the_ffi_targets(self):
        targets = [library.target for library in native.LIBRARIES.values()]
        self.assertEqual(targets, ["jax_gemm_cpu", "jax_gemm_cuda"])

    @parameterized.parameters(RELEASED_MODULES)
    def test_the_interface_only_grows(self, folder, module):
        if module in ("jax_gemm.nnx", "jax_gemm.linen"):
            import_or_skip("flax")
        found = release.interface(module)
        promised = json.loads((folder / "interface.json").read_text())
        mine = [x for x in promised if x.startswith(f"{module}.")]
        if module == "jax_gemm":
            mine = [x for x in mine if x.split(".")[1] not in ("nnx", "linen", "formats")]
        self.assertNotEmpty(mine)
        for name in mine:
            old, new = promised[name], found[name]
            positional = [x for x in old if "positional" in x]
            self.assertEqual(new[: len(positional)], positional, name)
            self.assertContainsSubset(old, new, name)
            added = [x for x in new if x not in old and " var_" not in x]
            self.assertEmpty([x for x in added if "required" in x], name)

    @parameterized.product(folder=release.FOLDERS, backend=("cpu", "cuda"))
    def test_exported_programs(self, folder, backend):
        check_programs(self, backend, folder / "programs.pickle.xz", release.programs)

    @parameterized.product(folder=release.FOLDERS)
    def test_a_quantised_checkpoint(self, folder):
        nnx = import_or_skip("flax.nnx")
        from tests.release import model

        self.use("cpu")
        restored, x = nnx.eval_shape(model.make), release.numbers(3, 32) / 8
        nnx.update(restored, restore(folder / "checkpoint", nnx.state(restored)))
        for name in model.MODES:
            tolerance = {"int4_weights": 0.15}.get(name, 0.03 if "int8" in name else 2e-5)
            oracle.assert_close(restored[name](x), model.expected(x), tolerance)

    @parameterized.product(folder=release.FOLDERS)
    def test_pickled_options(self, folder):
        self.use("cpu")
        stored = {name: unpickle(folder, name) for name in ("config", "hints", "clamp")}
        fields = dataclasses.astuple(stored["config"])[:8]
        self.assertEqual(fields, ("xla", 1, 2, 3, 4, False, 5, True))
        for name, value in stored.items():
            self.assertEqual(value, release.options()[name])
            self.assertEqual(hash(value), hash(release.options()[name]))
        x, w = release.numbers(5, 16) / 16, release.numbers(16, 20) / 32
        expected = np.clip(oracle.matmul(x, w)[0], -0.125, 0.25)
        for config in (stored["config"], stored["hints"]):
            y = jg.matmul(x, w, activation=stored["clamp"], config=config)
            oracle.assert_close(y, expected)

    @parameterized.parameters(RELEASED_MODULES)
    def test_pickled_functions_and_classes(self, folder, module):
        if module in ("jax_gemm.nnx", "jax_gemm.linen"):
            import_or_skip("flax")
        stored = read(folder / "names.pickle.xz")
        mine = [name for name in stored if name.rpartition(".")[0] == module]
        self.assertNotEmpty(mine)
        for name in mine:
            self.assertIs(pickle.loads(stored[name]), pkgutil.resolve_name(name), name)

    @parameterized.product(folder=release.FOLDERS)
    def test_a_pickled_explanation(self, folder):
        explanation = pickle.loads(read(folder / "names.pickle.xz")["explanation"])
        self.assertEqual([entry.backend for entry in explanation], ["xla"])
        self.assertIs(type(explanation), type(release.explanation()))

    @parameterized.product(folder=release.FOLDERS)
    def test_a_pickle_is_all_that_a_process_needs_to_import(self, folder):
        code = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])))"
        result = backends.run_python(code, read(folder / "objects.pickle.xz")["clamp"].hex())
        self.assertEqual(result.stdout.strip(), "Clamp(lo=-0.125, hi=0.25)", result.stderr)

    def assert_names_only_public_modules(self, value):
        stored = pickle.dumps(value)
        self.assertIn(b"jax_gemm", stored)
        self.assertNotIn(b"jax_gemm._", stored)
        self.assertIs(type(pickle.loads(stored)), type(value))

    def test_new_pickles_name_only_public_modules(self):
        operands = [args for _, args, _ in release.programs().values()]
        functions = [getattr(jg, name) for name in jg.__all__]
        for value in (operands, functions, release.options(), release.explanation()):
            self.assert_names_only_public_modules(value)

    def test_new_pickles_of_layers_name_only_public_modules(self):
        nnx = import_or_skip("flax.nnx")
        from tests.release import layers

        model = nnx.Dict(plain=layers.ours(), packed=jg.nnx.for_inference(layers.ours(), "int8"))
        for value in (model, nnx.state(model), release.members()):
            self.assert_names_only_public_modules(value)

    @parameterized.product(folder=release.FOLDERS)
    def test_flax_loads_its_own_pickles_of_that_age(self, folder):
        """If this fails too, a failure of `test_pickled_layers` comes from a change in Flax."""
        nnx = import_or_skip("flax.nnx")
        self.assertEqual(unpickle(folder, "stock")["lora"](np.ones(32, "float32")).shape, (32,))
        self.assertIsInstance(unpickle(folder, "stock_state"), nnx.State)

    @parameterized.product(folder=release.FOLDERS, name=("ours", "tied"))
    def test_pickled_layers(self, folder, name):
        nnx = import_or_skip("flax.nnx")
        from tests.release import layers

        self.use("cpu")
        model = unpickle(folder, name)
        updated = nnx.eval_shape(lambda: layers.in_every_mode(getattr(layers, name)))
        state = unpickle(folder, f"{name}_state")
        merged = nnx.merge(nnx.graphdef(updated), state)
        nnx.update(updated, state)
        # The clone shows that NNX can still take the unpickled model apart, as `nnx.jit` does.
        for restored in (nnx.clone(model), merged, updated):
            for mode in layers.MODES:
                getattr(layers, f"check_{name}")(restored[mode], mode)
        packed_today = jg.nnx.for_inference(model["unpacked"], "int8_weights")
        getattr(layers, f"check_{name}")(packed_today, "int8_weights")

    @parameterized.product(folder=release.FOLDERS)
    def test_a_checkpoint_with_tied_kernels_and_lora(self, folder):
        nnx = import_or_skip("flax.nnx")
        from tests.release import layers

        self.use("cpu")
        graph, like = nnx.split(nnx.eval_shape(lambda: layers.in_every_mode(layers.tied)))
        restored = nnx.merge(graph, restore(folder / "tied_checkpoint", like))
        for mode in layers.MODES:
            layers.check_tied(restored[mode], mode)
            # Version 0.1.0 stored a copy of the tied kernel, which is not read.
            own = set(map(id, jax.tree.leaves(nnx.state(restored[mode]["first"]))))
            tied = set(map(id, jax.tree.leaves(nnx.state(restored[mode]["second"]))))
            self.assertEqual(tied, own)
