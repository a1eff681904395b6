"""What the tests of `for_inference` share: weights that every mode holds exactly, and a check."""

import jax
import numpy as np

import jax_gemm as jg


def weights(*shape, seed=0):
    """Each is 0 or ±1/8, so that quantising them loses nothing along any axis."""
    return np.random.default_rng([seed, *shape]).integers(-1, 2, shape).astype(np.float32) / 8


def inputs(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def is_packed(leaf):
    return isinstance(leaf, jg.pickled.PackedLeaf)


def packed_leaves(tree):
    return list(filter(is_packed, jax.tree.leaves(tree, is_packed)))


def bytes_of(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def assert_close(found, expected, tolerance=1e-5):
    """The tolerance is relative to each array's largest element."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), (x.shape, x.dtype, y.shape, y.dtype)
        wide = np.asarray(y, np.float64)
        most = np.abs(np.nan_to_num(wide)).max(initial=0)
        np.testing.assert_allclose(np.asarray(x, np.float64), wide, rtol=0, atol=tolerance * most)
