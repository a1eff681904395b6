"""`accelerate` with a recipe: which products it quantises, and as which of x and w."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import jax_gemm as jg
from tests.ops.recipes_test import step, uneven
from tests.support import backends, oracle, recipe_oracle
from tests.support.oracle import assert_accurate
from tests.support.recipe_oracle import RECIPES, assert_rounded_alike


def recipes_in(fn, *args):
    return ["recipe" in entry.reason for entry in jg.explain(fn, *args)]


class AccelerateRecipeTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        self.use("cpu")
        self.random = oracle.Random()

    @parameterized.parameters(*RECIPES)
    def test_a_gated_block_however_small(self, recipe):
        def block(x, w_in, b_in, w_out):
            gate, up = (x @ w + b for w, b in zip(w_in, b_in, strict=True))
            return (jax.nn.silu(gate) * up) @ w_out

        random = self.random
        w_in, b_in = ([random(*shape, scale=0.3) for _ in range(2)] for shape in ((16, 24), (24,)))
        args = random(40, 16), w_in, b_in, random(24, 16), random(40, 16)
        found = jax.jit(functools.partial(step, jg.accelerate(block, recipe=recipe)))(*args)
        assert_rounded_alike(found, recipe_oracle.mlp(*args, recipe, "silu"))

    def test_weights_that_come_first_are_still_the_weights(self):
        x, w, dy = (uneven(self.random, *shape) for shape in ((140, 20), (20, 130), (140, 130)))
        model = jg.accelerate(lambda x, w: jax.vmap(lambda row: w.T @ -row)(x), recipe="fp8_block")
        y, dx, dw = jax.jit(functools.partial(step, model))(-x, w, dy)
        assert_accurate(y, recipe_oracle.matmul(x, w, "fp8_block"))
        for got, want in zip(
            (-dx, dw), recipe_oracle.gradients(x, w, dy, "fp8_block"), strict=True
        ):
            assert_accurate(got, want)
        kept = jax.tree.leaves(jax.eval_shape(lambda *a: jax.vjp(model, *a)[1], x, w))
        self.assertEqual([part.shape for part in kept if part.dtype.itemsize == 1], [(20, 256)])

    def test_a_ragged_dot_on_widened_weights(self):
        x, dy = uneven(self.random, 50, 16), uneven(self.random, 50, 16)
        w, sizes = uneven(self.random, 2, 16, 16, dtype="bfloat16"), np.array([10, 40])
        model = jg.accelerate(
            lambda x, w: lax.ragged_dot(x, w.astype(x.dtype), sizes), recipe="int8"
        )
        found = jax.jit(functools.partial(step, model))(x, w, dy)
        for got, want in zip(found, recipe_oracle.ragged(x, w, sizes, dy, "int8"), strict=True):
            assert_accurate(got, want)

    def test_only_layers_are_quantised(self):
        def model(x, w):
            q = (x @ w).reshape(2, 32, 32)
            scores = jnp.einsum("htd,hsd->hts", q, q)
            angles = jnp.einsum("t,f->tf", x[:, 0], w[0])
            with jax.named_scope("head"):
                logits = x @ w.T
            return scores, angles, logits, x @ w[:, :4], x.astype(int) @ w.astype(int)

        fast, x, w = (
            jg.accelerate(model, skip="head", recipe="fp8"),
            self.random(64, 32),
            self.random(32, 32),
        )
        self.assertEqual(recipes_in(fast, x, w), [True] + [False] * 5)
        assert_accurate(jax.jit(fast)(x, w)[2], oracle.matmul(x, w.T))

    def test_layers_with_one_input_keep_their_recipe(self):
        x, ws = self.random(1, 256), self.random(3, 256, 256)

        def model(x, ws):
            x *= lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
            return [self.matmul(x, ws[i], recipe="fp8") for i in range(3)]

        normalized = x / np.sqrt((oracle.wide(x) ** 2).mean())
        expected = [recipe_oracle.matmul(normalized, w, "fp8")[0] for w in ws]
        assert_rounded_alike(jax.jit(jg.accelerate(model))(x, ws), expected)
