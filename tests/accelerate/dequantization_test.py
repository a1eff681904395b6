"""accelerate multiplies the stored values where a function dequantises its weights."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax

import jax_gemm as jg
from jax_gemm._src.accelerate.blocks import Blocks
from tests.support import backends, oracle
from tests.support import quantized_oracle as exact
from tests.support.collectives import kinds, make_mesh
from tests.support.oracle import Random, assert_accurate, assert_close, wide

M, K, N, GROUPS = 3, 96, 64, 3
F32, BF16 = np.float32, jnp.bfloat16
X = Random()(M, K)


def stored(dtype, *shape):
    if "float" in dtype:
        return Random(1)(*shape, dtype=dtype, scale=2)
    return exact.integers(Random(1), dtype, *shape)


def scales(*shape):
    """Some are negative."""
    return Random(2)(*shape, scale=0.02)


Q, S, S_BLOCKS = stored("int8", K, N), scales(N), scales(GROUPS, N)


def f(x):
    """The cast to floats: float32 in JAX, and float64 for the oracle."""
    return x.astype(F32) if isinstance(x, jax.Array) else wide(x.astype(F32))


def repeated(x, axis=0, count=K // GROUPS):
    return x.repeat(count, axis)


# Each function gives `[K, N]` weights, from JAX's arrays and from NumPy's.
FORMS = {
    "columns": (lambda q, s: f(q) * s, Q, S),
    "scale_first": (lambda q, s: s[None] * f(q), Q, S),
    "bare": (f, Q),
    "divided_by_a_number": (lambda q: f(q) / 127, Q),
    "transposed_after": (lambda q, s: (f(q) * s[:, None]).T, Q.T.copy(), S),
    "transposed_before": (lambda q, s: f(q.T) * s, Q.T.copy(), S),
    "zero_point": (lambda q, z, s: (f(q) - f(z)) * s, stored("uint8", K, N), stored("uint8", N), S),
    "zero_point_in_integers": (
        lambda q, z, s: f(q.astype(np.int32) - z.astype(np.int32)) * s,
        *(Q, stored("int8", N), S),
    ),
    "number_as_zero_point": (lambda q, s: (f(q) - 128) * s, stored("uint8", K, N), S),
    "repeated": (lambda q, s: f(q) * repeated(s), stored("int4", K, N), S_BLOCKS),
    "reshaped": (
        lambda q, s: (f(q).reshape(GROUPS, -1, N) * s[:, None]).reshape(K, N),
        *(Q, S_BLOCKS),
    ),
    "flat_blocks": (
        lambda q, s: (f(q) * s).reshape(N, K).T,
        *(stored("int8", N * GROUPS, 32), scales(N * GROUPS, 1)),
    ),
    "tiles_of_fp8": (
        lambda q, s: f(q) * repeated(repeated(s), 1),
        *(stored("float8_e4m3fn", K, N), scales(GROUPS, 2)),
    ),
    "uint4": (lambda q, s: (f(q) - 8) * repeated(s), stored("uint4", K, N), S_BLOCKS),
    "fp4": (lambda q, s: f(q) * repeated(s), stored("float4_e2m1fn", K, N), S_BLOCKS),
    "offset": (lambda q, s, o: repeated(o) + f(q) * repeated(s), Q, S_BLOCKS, S_BLOCKS[::-1] * 9),
    "float_zero_point": (lambda q, z, s: (f(q) - z) * s, Q, Random(4)(N, scale=100), S),
    "partial_block": (lambda q, s: f(q) * repeated(s, 0, 40)[:K], Q, S_BLOCKS),
    "two_levels": (
        lambda q, inner, outer: f(repeated(inner)) * f(q) * outer,
        *(Q, stored("uint8", GROUPS, N), scales()),
    ),
}


def layer(x, q, s):
    return x @ (f(q) * s)


class DequantizationTest(backends.BackendTest):
    def assert_reads_stored(self, fn, *args, count=1, others=0):
        """Returns what `explain` says of the last product."""
        found = jg.explain(fn, *args)
        self.assertEqual([x.backend for x in found], [self.backend] * (count + others))
        self.assertLen([x for x in found if re.search(r"x (i8|u8|f8)", x.operands)], count)
        return found[-1]

    @parameterized.product(backend=("cpu", "cuda"), form=list(FORMS))
    def test_forms(self, backend, form):
        self.use(backend)
        weights, *arrays = FORMS[form]
        fn = self.accelerate(lambda x, *arrays: x @ weights(*map(jnp.asarray, arrays)))
        # Offsets are multiplied in a small call of their own.
        has_offset = form in ("offset", "float_zero_point")
        self.assert_reads_stored(fn, X, *arrays, others=int(has_offset))
        assert_accurate(jax.jit(fn)(X, *arrays), oracle.matmul(X, weights(*arrays)), "float32")

    def test_the_default_rules_fuse_an_epilogue_and_store_no_floats(self):
        self.use("cpu")
        fn = jg.accelerate(lambda x, q, s: jax.nn.gelu(layer(x, q, s) + s) + x[:, :N])
        self.assertEqual(self.assert_reads_stored(fn, X, Q, S).fused, ("bias", "gelu", "residual"))
        compiled = jax.jit(fn).lower(X, Q, S).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, Q.size)
        assert_accurate(compiled(X, Q, S), oracle.matmul(X, f(Q) * S, S, "gelu", X[:, :N]))

    def test_a_broadcast_that_transposes(self):
        self.use("cpu")
        q, s = Q.T.copy(), scales(N, GROUPS)

        def of_values(x, q):
            return x @ (f(lax.broadcast_in_dim(q, (K, N), (1, 0))) * S)

        def of_scales(x, q, s):
            wide = lax.broadcast_in_dim(s, (N, 2, GROUPS, 16), (2, 0)).reshape(N, K)
            return x @ (f(q) * wide).T

        assert_accurate(jax.jit(self.accelerate(of_values))(X, q), oracle.matmul(X, f(Q) * S))
        w = f(Q) * np.tile(repeated(s.T, 0, 16), (2, 1))
        y = jax.jit(self.accelerate(of_scales))(X, q, s.T.copy())
        assert_accurate(y, oracle.matmul(X, w))

    def test_an_offset_that_cancels_most_of_the_values(self):
        self.use("cpu")
        q, s, ct = 200 + (Q % 3).astype(np.uint8), S_BLOCKS, Random(3)(M, N)
        x, offset = abs(X), -201 * s
        fn = jg.accelerate(
            lambda x, s, o: jax.nn.relu(x @ (f(jnp.asarray(q)) * repeated(s) + repeated(o)) + S)
        )
        w = f(q) * repeated(s) + repeated(offset)
        self.assertEqual(
            self.assert_reads_stored(fn, x, s, offset, others=1).fused, ("bias", "relu")
        )
        y, pull = jax.vjp(jax.jit(fn), x, s, offset)
        assert_accurate(y, oracle.matmul(x, w, S, "relu"))
        dz = wide(ct) * (wide(x) @ w + S > 0)
        dw = (wide(x).T @ dz).reshape(GROUPS, -1, N)
        assert_close(pull(ct), (dz @ w.T, (dw * f(q).reshape(dw.shape)).sum(1), dw.sum(1)))

    def test_bfloat16_weights_are_not_rounded(self):
        self.use("cpu")
        x, s = X.astype(BF16), S.astype(BF16)
        fn = jg.accelerate(lambda x, q, s: x @ (q.astype(BF16) * s))
        assert_accurate(jax.jit(fn)(x, Q, s), oracle.matmul(x, f(Q) * wide(s)), "bfloat16")

    @parameterized.parameters("int8", "int4 blocks", "uint8 zero blocks", "float8_e5m2 tensor")
    def test_dequantize(self, kind):
        self.use("cpu")
        w = exact.random_weights(Random(1), kind, K, N)
        fn = jg.accelerate(lambda x, w: x @ w.dequantize())
        self.assert_reads_stored(fn, X, w)
        assert_accurate(jax.jit(fn)(X, w), oracle.matmul(X, exact.dequantize(w)))

    @parameterized.parameters(
        ("mhd,hdn->nm", (M, 3, 32), (3, 32, N), (3, 1, N)),
        ("mk,hkd->mhd", (M, K), (2, K, 32), (2, 1, 32)),
        ("bmk,bnk->bmn", (2, M, K), (2, N, K), (2, N, 1)),
    )
    def test_einsum(self, formula, x_shape, q_shape, s_shape):
        self.use("cpu")
        x, q, s = Random()(*x_shape), stored("int8", *q_shape), scales(*s_shape)
        fn = jg.accelerate(lambda x, q, s: jnp.einsum(formula, x, f(q) * s))
        self.assert_reads_stored(fn, x, q, s)
        assert_close(jax.jit(fn)(x, q, s), np.einsum(formula, wide(x), f(q) * s))

    def test_weights_on_the_left_eagerly(self):
        self.use("cpu")
        fn = jg.accelerate(lambda x, q, s: jax.nn.relu((f(q) * s[:, None]) @ x + s))
        args = jax.device_put((X[0], Q.T, S))
        self.assertEqual(self.assert_reads_stored(fn, *args).fused, ("bias", "relu"))
        assert_accurate(fn(*args), oracle.matmul(X[0], f(Q) * S, S, "relu"))

    def test_ragged_dot(self):
        self.use("cpu")
        q, s, sizes = stored("int8", 3, K, N), scales(3, 1, N), np.array([1, 0, 2], np.int32)
        fn = jg.accelerate(lambda x, q, s, sizes: lax.ragged_dot(x, f(q) * s, sizes))
        self.assert_reads_stored(fn, X, q, s, sizes)
        assert_accurate(jax.jit(fn)(X, q, s, sizes), oracle.ragged_dot(X, f(q) * s, sizes))

    def test_in_scan_and_across_jits(self):
        self.use("cpu")
        decode = jax.jit(lambda q, s: (f(q) * s, s))
        apply = jax.jit(lambda x, w: jax.jit(jnp.tanh)(jax.jit(jnp.dot)(x, w.T)))

        def step(x, weights):
            q, s = weights
            return apply(apply(x, decode(q[0], s)[0]), decode(q[1], s)[0]), None

        fn = jg.accelerate(lambda x, q, s: lax.scan(step, x, (q, s))[0])
        q, s, expected = stored("int8", 2, 2, K, K), scales(2, K, 1) / 16, wide(X)
        for w in (f(q) * s[:, None]).reshape(4, K, K):
            expected = np.tanh(expected @ w.T)
        self.assert_reads_stored(fn, X, q, s, count=2)
        assert_close(jax.jit(fn)(X, q, s), expected)

    @parameterized.parameters("int8", "float8_e4m3fn")
    def test_gradients_under_vmap_and_checkpoint(self, dtype):
        self.use("cpu")
        q, ct = stored(dtype, K, N), Random(3)(M, N)
        row = jg.accelerate(lambda x, q, s: x @ (f(q) * repeated(s)))

        def loss(x, q, s):
            return jnp.vdot(jax.vmap(jax.checkpoint(row), (0, None, None))(x, q, s), ct)

        dw = wide(X).T @ ct
        dx, ds = wide(ct) @ (f(q) * repeated(S_BLOCKS)).T, (dw * f(q)).reshape(GROUPS, -1, N).sum(1)
        assert_close(jax.jit(jax.grad(loss, (0, 2)))(X, q, S_BLOCKS), (dx, ds))
        dq = jax.jit(jax.grad(loss, 1, allow_int=True))(X, q, S_BLOCKS)
        if dtype == "int8":
            self.assertEqual(dq.dtype, jax.dtypes.float0)
        else:  # It is rounded to four significant bits.
            assert_close(dq.astype(F32), dw * repeated(S_BLOCKS), 2**-4)

    @parameterized.product(types=("a", "e"), split=("k", "n"))
    def test_shards_are_not_gathered(self, types, split):
        self.use("cpu")
        mesh, w = make_mesh((2,), "d", types), jg.QArray(Q, abs(scales(4, N)))
        k, n = ("d", None) if split == "k" else (None, "d")
        placed = functools.partial(jax.NamedSharding, mesh)
        args = jax.device_put((X, w), (placed(P(None, k)), placed(P(k, n))))
        out = P(None, n) if types == "e" else None
        fn = jg.accelerate(lambda x, w: jnp.dot(x, w.dequantize(), out_sharding=out))
        with jax.set_mesh(mesh):
            self.assert_reads_stored(fn, *args)
            compiled = jax.jit(fn).lower(*args).compile()
            assert_accurate(compiled(*args), oracle.matmul(X, exact.dequantize(w)))
        self.assertEqual(kinds(compiled), ["all-reduce"] if k else [])

    def test_in_shard_map(self):
        self.use("cpu")
        specs = {"in_specs": (P(), P(), P("d")), "out_specs": P(None, "d")}
        fn = jg.accelerate(jax.shard_map(layer, mesh=make_mesh((2,), "d", "a"), **specs))
        s = scales(2 * N)
        self.assert_reads_stored(fn, X, Q, s)
        assert_accurate(jax.jit(fn)(X, Q, s), oracle.matmul(X, f(np.tile(Q, 2)) * s))


def used_twice(x, q, s):
    w = f(q) * s
    return x @ w, w[0]


def in_a_scope(x, q, s):
    with jax.named_scope("decode"):
        w = f(q) * s
    return x @ w


# The function, and what `explain` says. Without a reason, it is no dequantisation.
LEFT = {
    "used_twice": (used_twice, "another use"),
    "each_step": (lambda x, q, s: x @ (f(q) * x[0, :, None]), "each step of K"),
    "adapter": (lambda x, q, s: x @ (f(q) * s + jnp.outer(x[0], s)), "each step of K"),
    "narrow": (lambda x, q, s: layer(x, q[:, :8], s[:8]), "as fast"),
    "one_row": (lambda x, q, s: x[0, :N] @ ((f(q) - 1) * x[1, :, None]).T, "as fast"),
    "before_a_loop": (
        lambda x, q, s: lax.scan(lambda _, row: (None, layer(row, q, s)), None, x)[1],
        "as fast to let",
    ),
    "rounded_to_fp8": (lambda x, q, s: x @ (f(q) * s).astype(jnp.float8_e3m4).astype(F32), ""),
    "truncated": (lambda x, q, s: x @ f((f(q) * s).astype(np.int32)), ""),
    "reciprocal": (lambda x, q, s: x @ (s / f(q)), ""),
    "subtracted_from_a_number": (lambda x, q, s: x @ ((3 - f(q)) * s), ""),
    "skipped": (in_a_scope, ""),
}


class LeftTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_device("cpu"))

    @parameterized.parameters(*LEFT)
    def test_floats_are_multiplied(self, case):
        fn, reason = LEFT[case]
        *_, entry = jg.explain(jg.accelerate(fn, skip="decode"), X, Q, S)
        self.assertRegex(entry.operands, r"x f32\[")
        self.assertRegex(entry.reason, reason or "so small")

    def test_our_call_on_floats_says_why(self):
        fn = jg.accelerate(used_twice, config=jg.Config("cpu"))
        self.assertRegex(jg.explain(fn, X, Q, S)[0].reason, "requested; .*another use")


class BlocksTest(absltest.TestCase):
    def test_reshapes_keep_every_element(self):
        shapes = ((24,), (4, 6), (3, 8), (2, 1, 12), (6, 2, 2), (1, 24))
        entries = np.arange(24)
        for old in shapes:
            for block in itertools.product(*(range(1, size + 1) for size in old)):
                counts = tuple(-(-size // step) for size, step in zip(old, block, strict=True))
                x = Blocks(entries[: np.prod(counts)].reshape(counts), old, block)
                for new in shapes:
                    np.testing.assert_array_equal(in_full(x.reshape(new)), in_full(x).reshape(new))


def in_full(x):
    indices = (np.arange(size) // step for size, step in zip(x.shape, x.block, strict=True))
    return np.asarray(x.entries)[np.ix_(*indices)]
