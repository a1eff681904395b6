"""Across devices too, `explain` reports what lowering does."""

import contextlib
import functools
import re

import jax
import numpy as np
from absl.testing import parameterized
from jax import P

import jax_gemm as jg
from tests.support.collectives import make_mesh

PRODUCTS = {
    "layer": lambda x, w: jg.matmul(x, w, activation="relu"),
    "empty": lambda x, w: jg.matmul(x[:, :0], w[:0], activation="relu"),
    "alpha": lambda x, w: jg.gemm(x, w, alpha=2, activation="relu"),
    "grouped": lambda x, w: jg.ragged_dot(x, w[None], np.int32([3]), activation="relu"),
}


@contextlib.contextmanager
def old_partitioner():
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        yield
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


class ExplainTest(parameterized.TestCase):
    def check(self, fn, types):
        """Returns the one entry, once the compiled program has been seen to match it."""
        self.enter_context(jax.set_mesh(make_mesh((2, 2), "dt", types)))
        args = jax.device_put((np.ones((8, 4), "f"), np.ones((4, 6), "f")), (P("d"), P()))
        (entry,) = jg.explain(fn, *args, platform="cpu")
        calls = re.findall('"jax_gemm_cpu".*', jax.jit(fn).lower(*args).compile().as_text())
        self.assertLen(calls, int(entry.backend == "cpu"))
        for call in calls:
            self.assertEqual("activation = 1" in call, "relu" in entry.fused)
            self.assertEqual("alpha = true" in call, "alpha" in entry.fused)
        return entry

    @parameterized.product(name=tuple(PRODUCTS), types=("aa", "ee", "ea"))
    def test_on_a_mesh(self, name, types):
        entry = self.check(PRODUCTS[name], types)
        self.assertEqual(entry.backend, "xla" if name == "empty" else "cpu")

    @parameterized.product(name=tuple(PRODUCTS), manual=("d", "dt"))
    def test_in_a_shard_map(self, name, manual):
        mapped = functools.partial(jax.shard_map, in_specs=(P("d"), P()), out_specs=P("d"))
        entry = self.check(mapped(PRODUCTS[name], axis_names=set(manual)), "aa")
        is_native = manual == "dt" or name == "grouped"
        self.assertEqual(entry.backend, "cpu" if is_native else "xla")

    def test_with_the_flag_for_the_old_partitioner(self):
        if not hasattr(jax.config, "jax_use_shardy_partitioner"):
            self.skipTest("this JAX has no such flag")
        with old_partitioner():
            entry = self.check(PRODUCTS["layer"], "aa")
        is_ignored = jax.__version_info__ >= (0, 12, 1)
        self.assertEqual(entry.backend, "cpu" if is_ignored else "xla")
