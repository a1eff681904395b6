"""People store a pytree as its leaves and its pickled structure."""

import jax
from absl.testing import parameterized

from tests import release
from tests.release.stored import read


class StructuresTest(parameterized.TestCase):
    @parameterized.product(folder=release.FOLDERS)
    def test_a_pickled_structure_takes_its_leaves_again(self, folder):
        stored = read(folder / "structures.pickle.xz")
        programs = release.programs()
        self.assertNotEmpty(stored)
        for name, structure in stored.items():
            leaves, current = jax.tree.flatten(programs[name][1])
            # JAX would crash in unflatten if a class were now registered in another way.
            self.assertEqual(structure, current, name)
            self.assertEqual(jax.tree.structure(structure.unflatten(leaves)), current, name)
