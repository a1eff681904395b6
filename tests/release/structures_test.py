"""People store a pytree as its leaves and its pickled structure."""

import lzma
import pickle

import jax
from absl.testing import parameterized

from tests import release


class StructuresTest(parameterized.TestCase):
    @parameterized.product(folder=release.FOLDERS)
    def test_a_pickled_structure_takes_its_leaves_again(self, folder):
        stored = pickle.loads(lzma.decompress((folder / "structures.pickle.xz").read_bytes()))
        programs = release.programs()
        self.assertNotEmpty(stored)
        for name, structure in stored.items():
            leaves, current = jax.tree.flatten(programs[name][1])
            # JAX would crash in unflatten if a class were now registered in another way.
            self.assertEqual(structure, current, name)
            self.assertEqual(jax.tree.structure(structure.unflatten(leaves)), current, name)
