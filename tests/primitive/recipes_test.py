"""The recipes under JAX's transformations, and what their backward pass keeps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import jax_gemm as jg
from tests.ops.recipes_test import step, uneven
from tests.support import backends, oracle, recipe_oracle
from tests.support.oracle import assert_accurate, wide
from tests.support.recipe_oracle import RECIPES, assert_rounded_alike, rounded


def stacked(pairs):
    return [np.stack(part) for part in zip(*pairs, strict=True)]


class RecipeTransformTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        self.use("cpu")
        self.random = oracle.Random()

    def arrays(self, *shapes):
        return [uneven(self.random, *shape) for shape in shapes]

    @parameterized.parameters(*RECIPES)
    def test_a_tangent_is_multiplied_by_the_rounded_factors(self, recipe):
        x, w, dx, dw = self.arrays((9, 40), (40, 7), (9, 40), (40, 7))
        layer = functools.partial(self.matmul, recipe=recipe)
        y, dy = jax.jit(lambda *args: jax.jvp(layer, args[:2], args[2:]))(x, w, dx, dw)
        assert_accurate(y, recipe_oracle.matmul(x, w, recipe))
        factors = (
            np.hstack([dx, rounded(x, recipe, "x")]),
            np.vstack([rounded(w.T, recipe, "w").T, dw]),
        )
        assert_accurate(dy, oracle.matmul(*factors))

    @parameterized.parameters("int8", "mxfp8")
    def test_linearize_reads_x_as_the_backward_pass_keeps_it(self, recipe):
        x, w, dw = self.arrays((100, 8), (2, 8, 7), (2, 8, 7))
        layer = functools.partial(self.ragged_dot, x, group_sizes=[40, 55], recipe=recipe)
        found = jax.jit(lambda w, dws: jax.vmap(jax.linearize(layer, w)[1])(dws))(w, dw[None])
        kept = np.vstack(
            [rounded(x[a:b].T, recipe, "x").T for a, b in ((0, 40), (40, 95), (95, 100))]
        )
        assert_accurate(found[0], oracle.ragged_dot(kept, dw, [40, 55]))

    @parameterized.product(recipe=RECIPES, maps_w=(False, True))
    def test_each_example_of_a_vmap_has_its_own_scales(self, recipe, maps_w):
        x, w, dy = self.arrays((3, 70, 20), (3, 20, 9), (3, 70, 9))
        x[1] *= 1000
        w[1:] = 50 * w[1:] if maps_w else w[0]
        run = functools.partial(step, functools.partial(self.matmul, recipe=recipe))
        mapped = jax.vmap(run, (1, 2 if maps_w else None, 0))
        y, dx, dw = jax.jit(mapped)(x.swapaxes(0, 1), w.transpose(1, 2, 0) if maps_w else w[0], dy)
        assert_accurate(
            y, stacked(recipe_oracle.matmul(*a, recipe) for a in zip(x, w, strict=True))
        )
        expected = [recipe_oracle.gradients(*a, recipe) for a in zip(x, w, dy, strict=True)]
        assert_accurate(dx, stacked(part[0] for part in expected))
        assert_accurate(dw, stacked(part[1] for part in expected))

    @parameterized.parameters("int8", "fp8_block")
    def test_the_gradient_of_a_vmap_over_tokens_is_one_product(self, recipe):
        x, w_in, w_out, dy = self.random(140, 20), *self.arrays((20, 24), (24, 9), (140, 9))
        bias = self.random(24, scale=0.01)

        def block(x, w_in, bias, w_out):
            token = functools.partial(self.mlp, activation="gelu", recipe=recipe)
            return jax.vmap(lambda row: token(row, w_in, bias, w_out, None))(x)

        found = jax.jit(functools.partial(step, block))(x, w_in, bias, w_out, dy)
        assert_rounded_alike(found, recipe_oracle.mlp(x, [w_in], [bias], w_out, dy, recipe, "gelu"))

    @parameterized.parameters("fp8", "int8", "mxfp8")
    def test_vmap_over_the_sizes_of_groups(self, recipe):
        x, w, dy = self.arrays((2, 100, 8), (3, 8, 5), (2, 100, 5))
        sizes = np.array([[10, 50, 40], [70, 0, 25]])

        def run(x, sizes, dy):
            return step(lambda x, w: self.ragged_dot(x, w, sizes, recipe=recipe), x, w, dy)

        found = jax.jit(jax.vmap(run))(x, sizes, dy)
        for i in range(2):
            expected = recipe_oracle.ragged(x[i], w, sizes[i], dy[i], recipe)
            for got, want in zip(found, expected, strict=True):
                assert_accurate(got[i], want)

    def test_the_blocks_of_a_group_run_on_through_a_batch(self):
        """In the last example, every group's three rows straddle two blocks of 32."""
        x, w, dy = self.arrays((11, 12, 8), (4, 8, 5), (11, 12, 5))
        layer = jax.vmap(functools.partial(self.ragged_dot, recipe="mxfp8"), (0, None, 0))
        sizes = np.full((11, 4), 3)
        *_, dw = jax.jit(functools.partial(step, lambda x, w: layer(x, w, sizes)))(x, w, dy)

        def by_group(rows):
            return rows.reshape(11, 4, 3, -1).swapaxes(0, 1).reshape(132, -1)

        expected = recipe_oracle.ragged(by_group(x), w, sizes.sum(0), by_group(dy), "mxfp8")
        assert_accurate(dw, expected[2])

    @parameterized.parameters(
        ("fp8", "scan"), ("mxfp8", "checkpoint"), ("int8", "policy"), ("fp8_block", "eager")
    )
    def test_scan_and_checkpoint(self, recipe, how):
        x, ws, dy = self.random(140, 16), self.random(2, 16, 16, scale=0.3), self.random(140, 16)
        layer = functools.partial(self.matmul, activation="gelu", recipe=recipe)
        if how in ("checkpoint", "policy"):
            layer = jax.checkpoint(layer, policy=jg.gemms_saveable if how == "policy" else None)

        def model(x, ws):
            if how == "eager":
                return layer(layer(x, ws[0]), ws[1])
            return lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0]

        run = functools.partial(step, model)
        found = (run if how == "eager" else jax.jit(run))(x, ws, dy)
        inputs, slopes, dws = [x], [], []
        for w in ws:
            y, slope = oracle.value_and_slope(
                "gelu", recipe_oracle.matmul(inputs[-1], w, recipe)[0]
            )
            inputs, slopes = [*inputs, y], [*slopes, slope]
        for i in (1, 0):
            (dy, _), (dw, _) = recipe_oracle.gradients(inputs[i], ws[i], dy * slopes[i], recipe)
            dws.insert(0, dw)
        assert_rounded_alike(found, (inputs[-1], dy, np.stack(dws)))

    def test_a_penalty_on_the_gradient_of_x(self):
        x, w, dy, weight = self.arrays((40, 8), (8, 5), (40, 5), (40, 8))

        def penalty(w):
            dx = jax.vjp(lambda x: self.matmul(x, w, recipe="int8"), x)[1](dy)[0]
            return (dx * weight).sum()

        factors = rounded(weight.T, "int8", "x"), rounded(dy.T, "int8", "dy").T
        assert_accurate(jax.jit(jax.grad(penalty))(w), oracle.matmul(*factors))

    def test_the_gradient_of_the_weights_is_not_differentiated_again(self):
        x, w = self.arrays((40, 8), (8, 5))
        gradient = jax.grad(lambda w: (self.matmul(x, w, recipe="fp8") ** 2).sum())
        gradient(w)
        with self.assertRaisesRegex(TypeError, "second derivatives.*recipe=None"):
            jax.jvp(gradient, (w,), (w,))

    def test_linear_transpose_sums_the_bias_unquantised(self):
        x, w, dy = self.arrays((40, 8), (8, 5), (40, 5))
        layer = functools.partial(self.matmul, x, recipe="mxfp8")
        dw, dbias = jax.linear_transpose(layer, w, w[0])(dy)
        assert_accurate(dw, recipe_oracle.gradients(x, w, dy, "mxfp8")[1])
        assert_accurate(dbias, oracle.matmul(np.ones(40), wide(dy)))


class KeptTest(parameterized.TestCase):
    def kept_bytes(self, fn, *shapes):
        """What the backward pass keeps for each token, by the width of its dtypes."""
        types = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
        kept = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(fn, *args)[1], *types))
        large = [x for x in kept if x.size >= 4096 * 16]
        return {n: sum(x.size for x in large if x.dtype.itemsize == n) // 4096 for n in (1, 2)}

    @parameterized.parameters(*RECIPES)
    def test_x_and_the_hidden_layer_are_kept_once_and_in_8_bits(self, recipe):
        def block(x, gate, up, down):
            return jg.mlp(x, jg.Gated(gate, up), None, down, None, recipe=recipe)

        def two_blocks(x, *weights):
            return lax.scan(lambda x, _: (block(x, *weights), None), x, length=2)[0]

        shapes = (4, 1024, 32), (32, 48), (32, 48), (48, 32)
        self.assertEqual(self.kept_bytes(block, *shapes), {1: 32 + 48, 2: 2 * 48})
        self.assertEqual(self.kept_bytes(two_blocks, *shapes), {1: 2 * (32 + 48), 2: 4 * 48})

    @parameterized.parameters(*RECIPES)
    def test_grouped_rows_are_kept_in_8_bits(self, recipe):
        def layer(x, w):
            return jg.ragged_dot(x, w, [4000, 96], recipe=recipe)

        kept = self.kept_bytes(layer, (4096, 32), (2, 32, 48))
        self.assertEqual(kept[2], 0)
        self.assertBetween(kept[1], 32, 34)
