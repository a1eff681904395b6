"""What accelerate and explain take, return, keep alive and spend while they trace."""

import dataclasses
import gc
import re
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import jax_gemm as jg
from jax_gemm._src.backends.reasons import Reason
from tests.support import backends, oracle
from tests.support.oracle import Random

X, W = Random()(128, 128), Random(1)(128, 128, scale=0.1)
PRODUCT = oracle.wide(X) @ oracle.wide(W)


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object
    other: object = None


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def python_calls(function):
    """A measure of work that, unlike time, is the same on every run."""
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def newton(z, steps):
    step = jax.jit(lambda y, z: 0.5 * (y + z / y) + y * y * y)
    y = z
    for _ in range(steps):
        y = step(y, z)
    return y


def nested(z, steps):
    function = jnp.tanh
    for _ in range(steps):
        function = jax.jit(lambda y, inner=function: inner(inner(y) * y))
    return function(z)


def transposed(z, steps):
    for _ in range(steps):
        z = z.T
        z = z + (z @ W).sum()
    return z


class TracingTest(backends.BackendTest):
    @parameterized.parameters(newton, nested, transposed)
    def test_the_work_is_linear_in_the_program(self, tail):
        def work(steps):
            fast = jg.accelerate(lambda x: tail(x @ W, steps), config=jg.Config("cpu"))
            return python_calls(lambda: jax.eval_shape(fast, X))

        work(1)
        self.assertLess(work(12), 3 * work(6))

    @parameterized.parameters(Frozen, Slotted, lambda y: types.SimpleNamespace(value=y))
    def test_arrays_in_results_that_are_not_pytrees_are_alive(self, holder):
        self.use("cpu")
        fast = self.accelerate(lambda x: [holder(jnp.dot(x, W))])
        oracle.assert_close(fast(X)[0].value, PRODUCT)
        oracle.assert_close(jax.jit(lambda x: fast(x)[0].value)(X), PRODUCT)
        self.assertLen(jg.explain(fast, X), 1)

    def test_what_holds_no_computed_array_is_not_copied(self):
        self.use("cpu")
        shared = Slotted(jnp.ones(2))
        outer, alone = self.accelerate(lambda x: (Frozen(x @ W, shared), shared))(jnp.asarray(X))
        self.assertIs(outer.other, shared)
        self.assertIs(alone, shared)

    def test_an_array_in_a_closure_is_refused(self):
        def fn(x):
            y = x @ x
            return lambda: y

        self.assertRaisesRegex(
            TypeError, "returns a function.*pytree", jg.accelerate(fn), jnp.eye(2)
        )

    def test_a_checkpoint_policy_is_not_kept_alive(self):
        self.use("cpu")

        def policy(*args, **params):
            return False

        fast = self.accelerate(jax.checkpoint(lambda x: jnp.sin(x @ W).sum(), policy=policy))
        jax.jit(jax.grad(fast))(X).block_until_ready()
        reference = weakref.ref(policy)
        del policy, fast
        jax.clear_caches()
        gc.collect()
        self.assertIsNone(reference())


INNER = jax.jit(lambda x: x @ W)


def model(x):
    with jax.named_scope("encoder"):
        with jax.named_scope("attention"):
            x = INNER(x)
        x = lax.fori_loop(0, 1, lambda _, x: jax.named_scope("mlp")(INNER)(x), x)
    with jax.named_scope("head"):
        x = x @ W
    with jax.named_scope("activation"):
        return jax.nn.relu(x)


class SkipTest(backends.BackendTest):
    @parameterized.parameters(
        (None, "cpu cpu cpu", ("relu",)),
        ("attention", "xla cpu cpu", ("relu",)),
        ("^encoder$", "xla xla cpu", ("relu",)),
        ("encoder/mlp", "cpu xla cpu", ("relu",)),
        (re.compile("HEAD|MLP", re.I), "cpu xla xla", ()),
        ("activation", "cpu cpu cpu", ()),
        ("jit|while|jvp|jax_gemm", "cpu cpu cpu", ("relu",)),
    )
    def test_matching_scopes_are_left_alone(self, skip, where, fused):
        self.use("cpu")
        fast = self.accelerate(model, skip=skip)
        for fn in (fast, self.accelerate(fast, skip=skip)):
            found = jg.explain(fn, X)
            self.assertEqual([gemm.backend for gemm in found], where.split())
            self.assertEqual(found[-1].fused, fused)
        wanted = np.maximum(PRODUCT @ oracle.wide(W) @ oracle.wide(W), 0)
        oracle.assert_close(jax.jit(fast)(X), wanted)

    def test_gradients_are_skipped_too_in_either_order(self):
        def loss(x):
            return model(x).sum()

        for step in (
            jax.value_and_grad(jg.accelerate(loss, skip="encoder")),
            jg.accelerate(jax.value_and_grad(loss), skip="encoder"),
            jg.accelerate(jax.value_and_grad(jg.accelerate(loss, skip="encoder"))),
        ):
            left = [g.reason for g in jg.explain(step, X, platform="cpu") if g.backend == "xla"]
            self.assertEqual(left.count(Reason.skipped.value), 4)

    def test_bad_patterns(self):
        self.assertRaisesRegex(ValueError, "malformed.*regular", jg.accelerate, model, skip="(")
        self.assertRaisesRegex(TypeError, "one regular", jg.accelerate, model, skip=["head"])


class ExplainArgumentsTest(parameterized.TestCase):
    def test_keywords_and_arguments_that_are_not_arrays(self):
        def fn(x, name, repeats, *, w, activation, dtype, training):
            for _ in range(repeats if training else 0):
                x = jg.matmul(x.astype(dtype), w.astype(dtype), activation=activation)
            return {"y": x, "name": name}

        options = {"activation": jax.nn.silu, "dtype": jnp.bfloat16, "training": True}
        w = jax.ShapeDtypeStruct(W.shape, W.dtype)
        found = jg.explain(fn, X, "mine", 2, w=w, **options, platform="cpu")
        self.assertEqual([(g.operands[:4], g.fused) for g in found], [("bf16", ("silu",))] * 2)

    def test_a_number_is_traced_unless_its_value_is_needed(self):
        def fn(x, scale):
            return jg.matmul(x, x * scale.astype(x.dtype))

        self.assertLen(jg.explain(fn, X, 2), 1)
        self.assertLen(jg.explain(jax.jit(lambda x, n: x[:n] @ x, static_argnums=1), X, 2), 1)

    def test_a_stock_product_outside_accelerate_says_so(self):
        (gemm,) = jg.explain(jnp.matmul, X, W)
        self.assertEqual((gemm.backend, gemm.reason), ("xla", Reason.unreached.value))
