"""What users have been able to store since release 0.2.0 still opens."""

import pickle

import jax
from absl.testing import parameterized

from tests.release import since_0_2
from tests.release.since_0_2 import any_model, programs, weights
from tests.release.stored import check_programs, read, restore
from tests.support import backends
from tests.support.required import import_or_skip

PYTREES = {"weights": weights, "any_model": any_model}


class StoredTest(backends.BackendTest):
    @parameterized.product(folder=since_0_2.FOLDERS, name=list(PYTREES))
    def test_a_pickled_pytree(self, folder, name):
        self.use("cpu")
        stored = read(folder / f"{name}.pickle.xz")
        self.assertEqual(stored["structure"], jax.tree.structure(stored["pytree"]))
        PYTREES[name].check(stored["structure"].unflatten(jax.tree.leaves(stored["pytree"])))

    @parameterized.product(folder=since_0_2.FOLDERS)
    def test_a_checkpoint_of_weights(self, folder):
        self.use("cpu")
        types = jax.eval_shape(weights.in_a_checkpoint)
        weights.check(restore(folder / "weights_checkpoint", types))

    @parameterized.product(folder=since_0_2.FOLDERS)
    def test_a_checkpoint_from_for_inference(self, folder):
        self.use("cpu")
        types = jax.eval_shape(any_model.params)
        target = {mode: any_model.converted(mode, types)[1] for mode in any_model.TOLERANCES}
        any_model.check(restore(folder / "any_model_checkpoint", target))

    @parameterized.product(folder=since_0_2.FOLDERS)
    def test_layers(self, folder):
        nnx = import_or_skip("flax.nnx")
        from tests.release.since_0_2 import layers

        self.use("cpu")
        stored = read(folder / "more_layers.pickle.xz")
        graph, types = nnx.split(nnx.eval_shape(layers.make))
        layers.check(nnx.clone(pickle.loads(stored["model"])))
        layers.check(nnx.merge(graph, pickle.loads(stored["state"])))
        layers.check(nnx.merge(graph, restore(folder / "more_layers_checkpoint", types)))

    @parameterized.product(folder=since_0_2.FOLDERS, backend=("cpu", "cuda"))
    def test_exported_programs(self, folder, backend):
        check_programs(self, backend, folder / "more_programs.pickle.xz", programs.programs)

    @parameterized.product(folder=since_0_2.FOLDERS)
    def test_the_programs_hold_the_attributes_that_were_new(self, folder):
        stored = read(folder / "more_programs.pickle.xz")
        for name, attribute in (
            ("moe", "indexed"),
            ("frozen", "b_steps_axis"),
            ("partial_block", "b_block"),
            ("two_levels", "b_outer_offset"),
            ("fp8_block", "a_scale = true"),
        ):
            self.assertIn(attribute, jax.export.deserialize(stored[name][0]).mlir_module(), name)
