"""No rewrite rounds a value or a cotangent earlier than stock JAX, or changes a derivative."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.oracle import Random

A = Random()(256, 64)
# So close to A that the two cotangents of a shared operand all but cancel.
B = A + Random(1)(256, 64, scale=1e-3)
DIFFERENCE = oracle.wide(A) - oracle.wide(B)
GRADIENT = np.tile(DIFFERENCE.sum(0)[:, None], (1, 32))


def difference(w):
    return (A @ w).sum() - (B @ w).sum()


def widened(w):
    return w.astype(jnp.float32)


def scanned(w):
    return lax.scan(lambda total, w: (total + difference(widened(w)), None), 0.0, w[None])[0]


LOSSES = {
    "shared": lambda w: difference(widened(w)),
    "transposed_before": lambda w: difference(widened(w.T).T),
    "on_the_left": lambda w: (lambda w: (w @ A.T).sum() - (w @ B.T).sum())(widened(w).T),
    "beside_a_stock_use": lambda w: (lambda w: (A @ w).sum() - (B.sum(0) * w.T).sum())(widened(w)),
    "jit": jax.jit(lambda w: difference(widened(w))),
    "scan": scanned,
    "checkpoint": jax.checkpoint(lambda w: difference(widened(w))),
    "dots_saveable": jax.checkpoint(
        lambda w: difference(widened(w)), policy=jax.checkpoint_policies.dots_saveable
    ),
}


def relative_error(found, wanted):
    return np.linalg.norm(oracle.wide(found) - wanted) / np.linalg.norm(wanted)


class SharedCastTest(backends.BackendTest):
    def assert_rounded_once(self, found, wanted, dtype):
        self.assertEqual(found.dtype, dtype)
        # Float32 sums of terms that cancel leave an error of their own, about 3e-4.
        self.assertLess(relative_error(found, wanted), float(jnp.finfo(dtype).eps) / 2 + 1e-3)

    @parameterized.product(name=tuple(LOSSES), dtype=("bfloat16", "float16"))
    def test_cotangents_are_added_before_they_are_rounded(self, name, dtype):
        self.use("cpu")
        w, fast = Random(2)(64, 32, dtype=dtype), self.accelerate(LOSSES[name])
        for gemm in jg.explain(fast, w):
            self.assertIn("f16[", gemm.operands)
        self.assert_rounded_once(jax.jit(jax.grad(fast))(w), GRADIENT, dtype)

    @parameterized.parameters(0, 2)
    def test_under_vmap_in_either_order(self, axis):
        self.use("cpu")
        w = np.stack([Random(2)(64, 32, dtype="bfloat16")] * 2, axis)
        fast, wanted = self.accelerate(LOSSES["shared"]), np.stack([GRADIENT] * 2, axis)
        for gradient in (
            jax.vmap(jax.grad(fast), axis, axis),
            jax.grad(lambda w: jax.vmap(fast, axis)(w).sum()),
        ):
            self.assert_rounded_once(jax.jit(gradient)(w), wanted, "bfloat16")

    def test_in_a_second_derivative(self):
        self.use("cpu")
        c = Random(3)(256, 32)
        d = c + Random(4)(256, 32, scale=1e-3)

        @self.accelerate
        def inner(x, w):
            w = widened(w)
            return (x @ w * c).sum() - (x @ w * d).sum()

        gradient = jax.jit(jax.grad(lambda w: (jax.jit(jax.grad(inner))(A, w) * A).sum()))
        wanted = oracle.wide(A).T @ (oracle.wide(c) - oracle.wide(d))
        self.assert_rounded_once(gradient(Random(2)(64, 32, dtype="bfloat16")), wanted, "bfloat16")

    def test_in_a_linear_transpose(self):
        self.use("cpu")
        w = Random(2)(64, 32, dtype="bfloat16")
        (found,) = jax.linear_transpose(self.accelerate(LOSSES["shared"]), w)(np.float32(1))
        self.assert_rounded_once(found, GRADIENT, "bfloat16")

    @parameterized.parameters(False, True)
    def test_frozen_weights_are_not_widened_for_a_gradient_either(self, is_rematerialised):
        self.use("cpu")
        x, ws = A[:2], Random(2)(3, 64, 4096, dtype="bfloat16", scale=0.02)

        def layer(x, w):
            w = widened(w)
            return jax.nn.gelu(x @ w) @ w.T, None

        layer = jax.checkpoint(layer) if is_rematerialised else layer
        fast = self.accelerate(lambda x, ws: lax.scan(layer, x, ws)[0].sum())
        memory = jax.jit(jax.grad(fast)).lower(x, ws).compile().memory_analysis()
        stock = jax.jit(jax.grad(fast.__wrapped__)).lower(x, ws).compile().memory_analysis()
        self.assertLess(memory.temp_size_in_bytes, stock.temp_size_in_bytes)
        self.assertTrue(np.isfinite(jax.jit(jax.grad(fast))(x, ws)).all())

    def test_a_shared_broadcast_of_a_bias(self):
        self.use("cpu")
        x, w = Random()(256, 8, dtype="bfloat16"), Random(1)(8, 32, dtype="bfloat16")
        c = Random(3)(256, 32, dtype="bfloat16")
        d = c.copy()
        d[0] = 0

        def loss(b):
            b = jnp.broadcast_to(b, c.shape)
            return ((jnp.dot(x, w) + b) * c).sum() - ((jnp.dot(-x, w) + b) * d).sum()

        b = Random(4)(32, dtype="bfloat16")
        _, found = jax.jit(jax.value_and_grad(self.accelerate(loss)))(b)
        np.testing.assert_array_equal(oracle.wide(found), oracle.wide(c[0]))


def with_slope(function, slope):
    """It has the very equations of `function`, and another derivative."""
    own = jax.custom_jvp(function)
    own.defjvp(lambda primals, tangents: (own(*primals), slope(*primals, *tangents)))
    return own


def slope_at_zero(z, dz):
    return lax.select(z >= 0, dz, lax.full_like(dz, 0))


class OwnDerivativeTest(backends.BackendTest):
    @parameterized.parameters(
        (jax.nn.relu.fun, lambda z, dz: dz, np.ones_like),
        (jax.nn.relu.fun, slope_at_zero, lambda z: z >= 0),
        (jax.nn.relu, lambda z, dz: 2 * dz, lambda z: 2 + 0 * z),
        (jax.nn.relu6.fun, lambda z, dz: dz, np.ones_like),
        (jax.nn.silu, lambda z, dz: z * dz, lambda z: z),
    )
    def test_a_look_alike_keeps_its_derivative(self, function, rule, slope):
        self.use("cpu")
        x, w = Random()(32, 16), Random(1)(16, 16)
        x[0] = 0
        fast = self.accelerate(lambda x: with_slope(function, rule)(x @ w).sum())
        self.assertEqual(jg.explain(fast, x)[0].fused, ())
        wanted = slope(oracle.wide(x) @ oracle.wide(w)) @ oracle.wide(w).T
        oracle.assert_close(jax.jit(jax.value_and_grad(fast))(x)[1], wanted)

    def test_a_look_alike_keeps_its_second_derivative(self):
        """Its rule has relu's tangent, but computes the value with a function of another slope."""
        self.use("cpu")
        steep = with_slope(jax.nn.relu.fun, lambda z, dz: 2 * dz)
        own = jax.custom_jvp(jax.nn.relu.fun)
        own.defjvp(lambda z, dz: (steep(*z), lax.select(z[0] > 0, dz[0], lax.full_like(dz[0], 0))))

        x, w = Random()(32, 16), Random(1)(16, 16)
        slope = jax.grad(self.accelerate(lambda x: (own(x @ w) ** 2).sum()))
        _, found = jax.jit(lambda x: jax.jvp(slope, (x,), (x,)))(x)
        z = oracle.wide(x) @ oracle.wide(w)
        oracle.assert_close(found, 4 * np.maximum(z, 0) @ oracle.wide(w).T)

    def test_a_rule_that_refuses_to_run_does_not_stop_a_forward_pass(self):
        self.use("cpu")

        def refuse(z, dz):
            raise NotImplementedError

        x = Random()(16, 16)
        found = self.accelerate(lambda x: with_slope(jax.nn.relu.fun, refuse)(jnp.dot(x, x)))(x)
        oracle.assert_accurate(found, oracle.matmul(x, x, None, "relu"))
