"""The softmax before a product, with its scale, bias and mask, becomes part of the CPU call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.nn import softmax

import jax_gemm as jg
from tests.accelerate.joining_test import JoiningTest
from tests.support import backends, oracle

B, H, T, S = 3, 12, 5, 37
normal = oracle.Random()
X, V = 3 * normal(B, H, T, S), normal(B, H, S, 8)
BIAS, PADDING, CAUSAL = normal(T, S), normal(B, 1, 1, S) > -1, np.tri(T, S, 9, dtype=bool)


@np.errstate(all="ignore")
def exact(logits):
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def by_hand(x):
    powers = jnp.exp(x - x.max(-1)[..., None])
    return powers / powers.sum(-1, keepdims=True)


# Each makes logits of the scores, a bias and a mask, with NumPy or with JAX.
LOGITS = {
    "plain": lambda xp, x, bias, mask: x,
    "scaled": lambda xp, x, bias, mask: 0.25 * x,
    "divided": lambda xp, x, bias, mask: x / 3,
    "biased": lambda xp, x, bias, mask: bias + x * -0.5,
    "masked": lambda xp, x, bias, mask: xp.where(mask, x / 8, -xp.inf),
    "filled": lambda xp, x, bias, mask: xp.where(mask, 1.5, x + bias),
}

# These differ from a softmax of x's rows in one thing each. x and z are square.
LOOKALIKES = {
    "columns": lambda x, z: softmax(x, 0),
    "all elements": lambda x, z: softmax(x, (0, 1)),
    "the sums of rows for columns": lambda x, z: (e := jnp.exp(x - x.max(1)[:, None])) / e.sum(1),
    "the peaks of rows for columns": lambda x, z: (e := jnp.exp(x - x.max(1))) / e.sum(1)[:, None],
    "no peak": lambda x, z: jnp.exp(x) / jnp.exp(x).sum(1, keepdims=True),
    "another array's sum": lambda x, z: (
        jnp.exp(x - x.max(1)[:, None]) / jnp.exp(z - z.max(1)[:, None]).sum(1)[:, None]
    ),
    "masked only afterwards": lambda x, z: jnp.where(z[0] > 0, softmax(x), 0),
    "zeroed by another mask": lambda x, z: jnp.where(
        z[0] > 0, softmax(jnp.where(z[1] > 0, x, -jnp.inf)), 0
    ),
    "refilled with another number": lambda x, z: jnp.where(
        (mask := z[0] > 0), softmax(jnp.where(mask, x, -jnp.inf)), 0.5
    ),
    "transposed in between": lambda x, z: (
        (e := jnp.exp(x - x.max(1, keepdims=True))).T / e.sum(1, keepdims=True)
    ),
    "a factor afterwards": lambda x, z: softmax(x) * 2,
    "rounded": lambda x, z: softmax(x).astype(jnp.bfloat16).astype(x.dtype),
}


def attention(q, k, v, mask=CAUSAL):
    return softmax(jnp.where(mask, q @ k.mT / 4, -1e9)) @ v


class SoftmaxTest(JoiningTest):
    def run_fused(self, weights, x, v, *others):
        """Returns the weights and their product, after checking that XLA computes none of them."""

        def layer(x, v, *others):
            return (y := weights(x, *others)), y @ v

        compiled = self.compile(self.accelerate(layer), x, v, *others, calls=(1, 0))
        self.assertNotRegex(compiled.as_text(), r" (exponential|select|multiply|divide|add)\(")
        return compiled(x, v, *others)

    def assert_weights(self, found, logits):
        # Rounding a logit moves its exponential by as much, relatively.
        size = np.abs(np.where(np.isfinite(logits), logits, 0)).max(-1, keepdims=True)
        expected = exact(logits)
        oracle.assert_accurate(found, (expected, expected * (1 + size) + 1e-30), threshold=4)

    @parameterized.product(logits=tuple(LOGITS), function=(softmax, by_hand))
    def test_the_steps_before_it_are_taken_in(self, logits, function):
        self.use("cpu")
        for mask in (PADDING, CAUSAL):
            y, product = self.run_fused(
                lambda *args: function(LOGITS[logits](jnp, *args)), X, V, BIAS, mask
            )
            self.assert_weights(y, LOGITS[logits](np, oracle.wide(X), BIAS, mask))
            oracle.assert_close(product, oracle.wide(y) @ V)

    @parameterized.product(backend=backends.CPU, size=(2, 31, 32, 64, 67, 1101))
    def test_special_values_and_the_bits_of_a_row(self, backend, size):
        self.use(backend)
        x, mask = 9 * normal(2, 40_000 // size, size), np.ones((2, 1, size), bool)
        x[:, 0, 0], x[:, 1, -1], x[:, 2, 0], x[:, 3], x[:, 4] = (
            np.nan,
            np.nan,
            np.inf,
            -np.inf,
            1e30,
        )
        x[:, 5, 0], mask[0, 0, -1], mask[1] = -np.inf, False, False
        v = normal(size, 3)
        plain, few = (self.run_fused(softmax, part, v)[0] for part in (x, x[0, -2:]))
        self.assert_weights(plain, oracle.wide(x))
        oracle.assert_same_bits(plain[0, -2:], few)

        where, _ = self.run_fused(lambda x, mask: softmax(x, where=mask), x, v, mask)
        expected = np.where(mask, exact(np.where(mask, oracle.wide(x), -np.inf)), 0)
        np.testing.assert_allclose(where, expected, rtol=2e-5, atol=1e-30)

    def test_it_is_as_accurate_as_stock(self):
        self.use("cpu")
        x = 4 * normal(64, 3000)
        ours, stock = self.run_fused(softmax, x, normal(3000, 2))[0], jax.jit(softmax)(x)
        errors = [np.linalg.norm(y - exact(oracle.wide(x))) for y in (ours, stock)]
        self.assertLess(errors[0], max(errors[1], 2.0**-23 * np.linalg.norm(stock)))

    @parameterized.parameters(*LOOKALIKES)
    def test_a_lookalike_is_left(self, name):
        self.use("cpu", must_run=False)
        x = jax.ShapeDtypeStruct((32, 32), "float32")
        fast = self.accelerate(lambda x, z, w: LOOKALIKES[name](x, z) @ w)
        self.assertEqual([gemm.fused for gemm in jg.explain(fast, x, x, x)], [()])

    @parameterized.named_parameters(
        ("a_mask_for_each_row", lambda xp, x: xp.where(X[..., :1] > 0, x, 0)),
        ("a_whole_mask", lambda xp, x: xp.where(X > 0, x, -9)),
        ("a_whole_bias", lambda xp, x: x + X),
        ("a_computed_fill", lambda xp, x: xp.where(CAUSAL, x, BIAS)),
        ("a_capped_score", lambda xp, x: 5 * xp.tanh(x / 5)),
    )
    def test_other_steps_stay_before_the_call(self, logits):
        self.use("cpu")
        fast = self.accelerate(lambda x: softmax(logits(jnp, x)) @ V)
        self.assertEqual([gemm.fused for gemm in jg.explain(fast, X)], [("softmax",)])
        oracle.assert_close(jax.jit(fast)(X), exact(logits(np, oracle.wide(X))) @ V)

    def test_the_weights_may_be_the_second_factor(self):
        self.use("cpu")
        q, k, v = (normal(2, 16, 3, 8) for _ in range(3))
        fast = self.accelerate(functools.partial(jax.nn.dot_product_attention, is_causal=True))
        self.assertEqual(jg.explain(fast, q, k, v)[-1].fused, ("softmax",))
        self.assertNotIn(" multiply(", self.compile(fast, q, k, v, calls=(1, 1)).as_text())
        scores = np.einsum("bthd,bshd->bhts", oracle.wide(q), k) / 8**0.5
        weights = exact(np.where(np.tri(16, dtype=bool), scores, -np.inf))
        oracle.assert_close(jax.jit(fast)(q, k, v), np.einsum("bhts,bshd->bthd", weights, v))

    def test_unforced_masked_attention_holds_its_scores_once(self):
        self.use("cpu")
        q, k, v = (normal(8, 128, 32) for _ in range(3))
        mask = np.tri(128, dtype=bool)
        compiled = self.compile(jg.accelerate(attention), q, k, v, mask, calls=(1, 1))
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 1.1 * 8 * 128 * 128 * 4)
        weights = exact(np.where(mask, oracle.wide(q) @ k.mT / 4, -np.inf))
        oracle.assert_close(compiled(q, k, v, mask), weights @ v)

    @parameterized.parameters(True, False)
    def test_gradients_and_vmap(self, outside):
        self.use("cpu")
        args = normal(B, H, T, 8), normal(B, H, S, 8), V

        def transformed(fn):
            return jax.vmap(jax.grad(lambda *x: (fn(*x) ** 2).sum(), (0, 1, 2)))

        fast = transformed(self.accelerate(attention))
        fast = fast if outside else self.accelerate(transformed(attention))

        def loss(q, k, v):
            return ((exact(np.where(CAUSAL, q @ k.mT / 4, -np.inf)) @ v) ** 2).sum()

        found = sum(np.vdot(x, y) for x, y in zip(jax.jit(fast)(*args), args, strict=True))
        oracle.assert_close(found, oracle.derivative(loss, args, args), 1e-4)
