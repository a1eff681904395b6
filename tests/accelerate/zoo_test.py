"""Unforced, accelerate needs no more memory than stock JAX, and still takes what it speeds up."""

import jax
import jax.numpy as jnp
from absl.testing import parameterized

import jax_gemm as jg
from benchmarks.zoo import PROGRAMS
from benchmarks.zoo.program import MODES
from jax_gemm._src.backends.reasons import Reason


class OnCpuTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))


class ZooTest(OnCpuTest):
    @parameterized.named_parameters((name.replace(" ", "_"), x) for name, x in PROGRAMS.items())
    def test_temporaries(self, program):
        def temporaries(fn):
            compiled = jax.jit(fn).lower(*program.types()).compile()
            return compiled.memory_analysis().temp_size_in_bytes

        forward, backward = (temporaries(program.stock(mode)) for mode in MODES[:2])
        for mode, stock in zip(MODES, (forward, backward, backward), strict=True):
            self.assertLessEqual(temporaries(program.accelerated(mode)), 1.1 * stock, mode)

    @parameterized.parameters(
        ("wide gelu MLP", 2),
        ("gelu MLP on four rows", 2),
        ("bfloat16 SwiGLU", 2),
        ("classifier", 2),
        ("LoRA on bfloat16", 3),
        ("bfloat16 decoder", 8),
        ("transformer", 12),
        ("scanned transformer", 6),
        ("sorted experts", 2),
        ("causal attention", 1),
        ("jax.nn attention", 1),
        ("LSTM", 2),
        ("covariance", 1),
    )
    def test_what_is_faster_is_taken(self, name, count):
        program = PROGRAMS[name]
        found = jg.explain(program.accelerated("forward"), *program.types())
        self.assertGreaterEqual([gemm.backend for gemm in found].count("cpu"), count)

    @parameterized.parameters(
        ("tanh MLP of width 16", Reason.narrow),
        ("relu MLP of width 64", Reason.narrow),
        ("Elman cell", Reason.small),
        ("LSTM on one row", Reason.loop),
        ("attention", Reason.fused),
    )
    def test_what_would_be_slower_is_left(self, name, reason):
        program = PROGRAMS[name]
        found = jg.explain(program.accelerated("forward"), *program.types())
        self.assertEqual({(gemm.backend, gemm.reason) for gemm in found}, {("xla", reason.value)})

    def test_weights_that_are_computed_for_one_row(self):
        types = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((1, 1024), (1024, 1024)))
        found = jg.explain(jg.accelerate(lambda x, w: (x @ w, x @ (2 * w).T)), *types)
        self.assertEqual([gemm.reason for gemm in found], [TAKEN, Reason.computed.value])


def scores(q, k):
    return q @ k.T


def mix(weights, v):
    return weights @ v


def reasons(fn):
    q = jax.ShapeDtypeStruct((1024, 64), "float32")
    return [gemm.reason for gemm in jg.explain(jg.accelerate(fn), q, q, q)]


FUSED, TAKEN = Reason.fused.value, "native"


class ReductionTest(OnCpuTest):
    @parameterized.product(call=(jax.jit, jax.checkpoint), split=(0, 1, 2, 3))
    def test_a_fusion_is_seen_across_calls(self, call, split):
        def attention(q, k, v):
            if split == 0:
                return mix(call(jax.nn.softmax)(scores(q, k)), v)
            if split == 1:
                return call(mix)(jax.nn.softmax(call(scores)(q, k)), v)
            if split == 2:
                return call(lambda s, v: mix(jax.nn.softmax(s), v))(scores(q, k), v)
            return mix(call(lambda q, k: jax.nn.softmax(scores(q, k)))(q, k), v)

        self.assertEqual(reasons(attention), [FUSED, FUSED])

    def test_a_product_inside_a_fusion_is_left_too(self):
        def attention(q, k, v):
            weights = jnp.exp(scores(q, k))
            return mix(weights, v) / weights.sum(1, keepdims=True)

        self.assertEqual(reasons(attention), [FUSED, FUSED])

    @parameterized.parameters((4, TAKEN), (256, FUSED))
    def test_logits_are_stored_only_if_they_are_small_beside_the_weights(self, rows, reason):
        types = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((rows, 512), (512, 8192)))
        (gemm,) = jg.explain(jg.accelerate(lambda x, w: jax.nn.log_softmax(x @ w)), *types)
        self.assertEqual(gemm.reason, reason)

    def test_one_function_is_judged_in_each_place(self):
        inner = jax.jit(scores)
        self.assertEqual(reasons(lambda q, k, v: (inner(q, k).max(1), inner(q, v))), [FUSED, TAKEN])

    @parameterized.parameters(
        (lambda s: s.sum(), FUSED),
        (lambda s: jax.nn.relu(s + 1).mean(0), FUSED),
        (jax.nn.log_softmax, FUSED),
        (lambda s: (s, s.sum()), TAKEN),
        (lambda s: jnp.where(s > 0, s, -1).sum(), TAKEN),
        (jnp.exp, TAKEN),
        (jnp.sort, TAKEN),
    )
    def test_a_result_that_is_stored_anyway_is_taken(self, tail, reason):
        self.assertEqual(reasons(lambda q, k, v: tail(scores(q, k))), [reason])
