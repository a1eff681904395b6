"""Sharding does not change the scales of a recipe, so one oracle serves every layout."""

import functools

import jax
import numpy as np
from absl.testing import parameterized
from jax import P

from tests.ops.recipes_test import step, uneven
from tests.support import backends, oracle, recipe_oracle
from tests.support.collectives import collectives, make_mesh
from tests.support.oracle import assert_accurate
from tests.support.recipe_oracle import assert_rounded_alike

# The mesh axes that split the two axes of the tokens, K and N, and then K in the weights.
LAYOUTS = {
    "data and columns": ("d", None, None, "t", None),
    "sequence and K": (None, "d", "t", None, "t"),
    "fully sharded": ("d", "t", None, None, "d"),
}


class RecipeShardingTest(backends.BackendTest):
    def start(self, types):
        self.use("cpu")
        self.mesh, self.random = make_mesh((2, 2), "dt", types), oracle.Random()

    def sharding(self, *spec):
        return jax.NamedSharding(self.mesh, P(*spec))

    def out(self, *spec):
        explicit = self.mesh.explicit_axes
        return (
            {"out_sharding": P(*(x if x in explicit else None for x in spec))} if explicit else {}
        )

    def run_step(self, fn, *pairs):
        args = [jax.device_put(x, self.sharding(*spec)) for x, spec in pairs]
        with jax.set_mesh(self.mesh):
            self.compiled = jax.jit(functools.partial(step, fn)).lower(*args).compile()
            return self.compiled(*args)

    @parameterized.parameters(
        ("ee", "fp8", "sequence and K", 64),
        ("aa", "fp8", "fully sharded", 64),
        ("ee", "int8", "fully sharded", 64),
        ("aa", "int8", "sequence and K", 64),
        ("ea", "int8", "data and columns", 64),
        ("ee", "mxfp8", "sequence and K", 64),
        ("aa", "mxfp8", "data and columns", 64),
        ("ee", "mxfp8", "fully sharded", 10),
        ("ee", "fp8_block", "data and columns", 64),
        ("aa", "fp8_block", "sequence and K", 10),
        ("ae", "fp8_block", "fully sharded", 64),
    )
    def test_a_step_of_a_layer(self, types, recipe, layout, length):
        self.start(types)
        batch, sequence, k, n, k_of_w = LAYOUTS[layout]
        x, w, dy = (
            uneven(self.random, *shape) for shape in ((4, length, 64), (64, 192), (4, length, 192))
        )
        x[3] *= 100
        layer = functools.partial(self.matmul, recipe=recipe, **self.out(batch, sequence, n))
        pairs = (x, (batch, sequence, k)), (w, (k_of_w, n)), (dy, (batch, sequence, n))
        expected = recipe_oracle.matmul(x, w, recipe), *recipe_oracle.gradients(x, w, dy, recipe)
        for got, want in zip(self.run_step(layer, *pairs), expected, strict=True):
            assert_accurate(got, want)

    @parameterized.parameters(("ee", "fp8_block"), ("aa", "int8"), ("ee", "fp8"))
    def test_an_mlp_gathers_nothing(self, types, recipe):
        self.start(types)
        x, w_in, b_in = self.random(256, 16), self.random(16, 256, scale=0.2), self.random(256)
        w_out, dy = self.random(256, 8), self.random(256, 8)

        def block(x, w_in, b_in, w_out):
            return self.mlp(x, w_in, b_in, w_out, None, recipe=recipe, **self.out("d", None))

        pairs = (x, ("d",)), (w_in, (None, "t")), (b_in, ("t",)), (w_out, ("t",)), (dy, ("d",))
        expected = recipe_oracle.mlp(x, [w_in], [b_in], w_out, dy, recipe, "gelu")
        assert_rounded_alike(self.run_step(block, *pairs), expected)
        self.assertEqual({x.kind for x in collectives(self.compiled)}, {"all-reduce"})

    @parameterized.parameters(
        ("ee", "mxfp8", "d", "t"),
        ("aa", "int8", "d", "t"),
        ("ee", "int8", "d", None),
        ("aa", "mxfp8", "d", None),
    )
    def test_grouped_rows_and_experts(self, types, recipe, rows, experts):
        self.start(types)
        x, w, dy = (uneven(self.random, *shape) for shape in ((132, 8), (4, 8, 6), (132, 6)))
        sizes = np.array([5, 90, 0, 35])

        def layer(x, w):
            return self.ragged_dot(x, w, sizes, recipe=recipe, **self.out(rows, None))

        found = self.run_step(layer, (x, (rows,)), (w, (experts,)), (dy, (rows,)))
        for got, want in zip(found, recipe_oracle.ragged(x, w, sizes, dy, recipe), strict=True):
            assert_accurate(got, want)

    @parameterized.parameters(("ee", "fp8"), ("ee", "int8"), ("ee", "mxfp8"), ("aa", "fp8_block"))
    def test_moe_with_split_tokens_and_experts(self, types, recipe):
        self.start(types)
        x, dy = uneven(self.random, 400, 8), uneven(self.random, 400, 6)
        x[::37] *= 3000
        w_in, w_out = self.random(4, 8, 12, scale=0.01), self.random(4, 12, 6)
        ids = self.random.generator.integers(0, 4, (400, 1))

        def block(x, w_in, w_out):
            return self.moe(x, w_in, w_out, ids, np.ones(ids.shape), recipe=recipe)

        y, dx, *dws = self.run_step(
            block, (x, ("d",)), (w_in, ("t",)), (w_out, ("t",)), (dy, ("d",))
        )
        order, sizes = np.argsort(ids[:, 0], kind="stable"), np.bincount(ids[:, 0])
        *expected, _, dw_out = recipe_oracle.mlp(
            x[order], [w_in], [np.zeros((4, 12))], w_out, dy[order], recipe, "silu", sizes
        )
        assert_rounded_alike(
            [np.asarray(y)[order], np.asarray(dx)[order], *dws], [*expected, dw_out]
        )

    @parameterized.parameters("fp8", "mxfp8")
    def test_inside_shard_map_each_device_has_its_own_tensors(self, recipe):
        self.start("ee")
        x, w, dy = (uneven(self.random, *shape) for shape in ((2, 40, 8), (8, 6), (2, 40, 6)))
        x[1] *= 100
        layer = functools.partial(self.matmul, recipe=recipe)
        layer = jax.shard_map(layer, in_specs=(P("d"), P()), out_specs=P("d"))
        y, _, dw = self.run_step(layer, (x, ("d",)), (w, ()), (dy, ("d",)))
        for i in range(2):
            assert_accurate(np.asarray(y)[i], recipe_oracle.matmul(x[i], w, recipe))
        parts = [recipe_oracle.gradients(x[i], w, dy[i], recipe)[1] for i in range(2)]
        assert_accurate(dw, np.add(*parts))
