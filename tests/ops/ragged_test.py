"""The grouped rules of docs/numerics.md, and the faults that other libraries shipped."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.oracle import Random, assert_accurate, assert_same_bits

every_backend = parameterized.parameters(*backends.GROUPED)
every_route = parameterized.parameters(*backends.GROUPED, backends.RAGGED_DOT)


def both_widths(test):
    """bfloat16 reaches the tensor cores, and full float32 the plain kernel."""
    return parameterized.product(backend=backends.GROUPED, dtype=("float32", "bfloat16"))(test)


class RaggedTest(backends.BackendTest):
    def step(self, x, w, sizes, bias, ct, transpose_b=False, **options):
        """(y, dx, dw, dbias), with traced sizes. w and dw are [G, K, N] however w is stored."""

        def run(x, w, sizes, bias, ct):
            def layer(x, w, bias):
                return self.ragged_dot(x, w, sizes, bias=bias, transpose_b=transpose_b, **options)

            y, pull = jax.vjp(layer, x, w, bias)
            return y, *pull(ct)

        stored = oracle.transposed if transpose_b else lambda w: w
        y, dx, dw, dbias = jax.device_get(self.run_natively(run, x, stored(w), sizes, bias, ct))
        return y, dx, stored(dw), dbias

    def check(self, m, k, n, sizes, dtype="float32", **options):
        random = functools.partial(Random(), dtype=dtype)
        sizes = np.asarray(sizes)
        x, w, bias, ct = random(m, k), random(len(sizes), k, n), random(len(sizes), n), random(m, n)
        expected = (oracle.ragged_dot(x, w, sizes, bias), *oracle.ragged_gradients(x, w, sizes, ct))
        for found, pair in zip(self.step(x, w, sizes, bias, ct, **options), expected, strict=True):
            assert_accurate(found, pair, dtype)

    @parameterized.product(backend=backends.GROUPED, dtype=oracle.DTYPES, transpose_b=(False, True))
    def test_values_and_gradients(self, backend, dtype, transpose_b):
        self.use(backend)
        self.check(230, 72, 136, [1, 0, 131, 7, 9, 0, 65], dtype, transpose_b=transpose_b)
        self.check(41, 13, 19, [20, 1, 0, 17], dtype, transpose_b=transpose_b)

    @parameterized.product(backend=backends.GROUPED, gated=(False, True))
    def test_every_epilogue(self, backend, gated):
        self.use(backend)
        random = functools.partial(Random().maybe_gated, dtype="bfloat16", scale=0.4)
        x, w, sizes = random(False, 70, 24), random(gated, 3, 24, 72), [30, 0, 33]
        for i, activation in enumerate((*oracle.ACTIVATIONS, jg.Clamp(1, 2))):
            bias = random(gated, 3, 72, dtype=("bfloat16", "float32")[i % 2]) if i != 2 else None
            dtype, transpose_b = ("bfloat16", "bfloat16", "float32")[i % 3], i >= 4
            y = self.ragged_dot(
                x,
                oracle.transposed(w) if transpose_b else w,
                sizes,
                bias=bias,
                activation=activation,
                transpose_b=transpose_b,
                preferred_element_type=dtype,
            )
            assert_accurate(y, oracle.ragged_dot(x, w, sizes, bias, activation), dtype)

    @every_route
    def test_an_unfused_activation_leaves_the_other_rows_zero(self, backend):
        self.use(backend)
        x, w, bias = Random()(6, 3), Random()(2, 3, 4), Random()(2, 4)
        y = self.ragged_dot(x, w, [1, 3], bias=bias, activation=jnp.cos)
        expected = np.cos(oracle.ragged_dot(x, w, [1, 3], bias)[0])
        oracle.assert_close(y[:4], expected[:4])
        assert_same_bits(y[4:], np.zeros((2, 4), "float32"))

    @both_widths
    def test_an_empty_group_has_zero_gradients(self, backend, dtype):
        self.use(backend)
        for sizes, rows in (([2, 0, 3], 5), ([0, 0, 0], 5), ([0, 0, 0], 0), ([0, 40, 0], 60)):
            ones = functools.partial(np.ones, dtype=jnp.dtype(dtype))
            operands = ones((rows, 8)), ones((3, 8, 8)), np.array(sizes), ones((3, 8))
            _, _, dw, dbias = self.step(*operands, ones((rows, 8)))
            assert_same_bits(dbias, ones((3, 8)) * np.array(sizes, dw.dtype)[:, None])
            assert_same_bits(dw, np.stack([dbias] * 8, 1))

    @both_widths
    def test_nan_stays_where_it_is(self, backend, dtype):
        """In the rows of no group, in an empty expert, and in one expert between two others."""
        self.use(backend)
        random = functools.partial(Random().maybe_gated, dtype=dtype)
        sizes = np.array([2, 21, 0, 3, 50, 4])
        for gated, activation in ((False, None), (True, "silu")):
            clean = random(False, 90, 16), random(gated, 4, 16, 8), random(gated, 4, 8)
            clean = (*clean, random(False, 90, 8))
            x, w, bias, ct = jax.tree.map(np.copy, clean)
            for rows in (x, ct):
                rows[:2] = rows[76:] = np.nan
                rows[23:26] = np.inf
            for part in jax.tree.leaves((w, bias)):
                part[1:3] = np.nan
            run = functools.partial(self.step, group_offset=1, activation=activation)
            found, expected = run(x, w, sizes, bias, ct), run(*clean[:2], sizes, *clean[2:])
            for got, want in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
                spoiled = np.s_[23:26] if len(got) == 90 else np.s_[2:3]
                self.assertFalse(np.isfinite(got[spoiled].astype("float32")).any())
                assert_same_bits(np.delete(got, spoiled, 0), np.delete(want, spoiled, 0))
                unused = [0, 1, *range(76, 90)] if len(got) == 90 else [1]
                np.testing.assert_array_equal(got[unused], 0)

    @both_widths
    def test_traced_sizes_are_clamped(self, backend, dtype):
        self.use(backend)
        most = 2**31 - 1
        for sizes in ([3, -2, 30, 0], [30, 30, 30, 1], [1, most, most, most], [-most - 1, 2, 0, 9]):
            self.check(70, 8, 8, np.array(sizes, np.int32), dtype)

    @parameterized.product(backend=("cpu", "cuda"), x64=(False, True))
    def test_sizes_of_any_integer_dtype(self, backend, x64):
        self.use(backend)
        self.enter_context(jax.enable_x64(x64))
        for dtype in ("int8", "uint8", "int16", "uint32", *(("int64", "uint64") if x64 else ())):
            most = np.iinfo(dtype).max
            self.check(300, 4, 4, np.array([100, 0, most - most // 2, most], dtype))

    @every_route
    def test_group_offset(self, backend):
        self.use(backend)
        random = functools.partial(Random(), dtype="bfloat16")
        x, w, bias, sizes = random(150, 8), random(2, 8, 8), random(2, 8), [70, 3, 0, 66, 5]
        layer = functools.partial(self.ragged_dot, x, w, bias=bias)
        traced = jax.jit(lambda sizes, offset: layer(sizes, group_offset=offset))
        for offset in (0, 1, 3):
            expected = oracle.ragged_dot(x, w, sizes, bias, offset=offset)
            assert_accurate(layer(sizes, group_offset=np.array([offset])), expected)
        for offset, given in itertools.product(
            (2, 4, 9, -1, 2**31 - 1, -(2**31)), (sizes, [2**31 - 1, -1, 2**31 - 1, 9, 2**31 - 1])
        ):
            expected = oracle.ragged_dot(x, w, given, bias, offset=offset)
            assert_accurate(traced(np.array(given), offset), expected)

    @every_route
    def test_empty_dimensions(self, backend):
        self.use(backend)
        for m, k, n in ((0, 8, 8), (5, 0, 8), (5, 8, 0)):
            self.check(m, k, n, [min(m, 2), 0, min(m, 1)], "bfloat16")
        nothing = np.ones((0, 8, 8), jnp.bfloat16)
        y = self.ragged_dot(np.ones((40, 8), jnp.bfloat16), nothing, [], bias=nothing[:, 0])
        assert_same_bits(y, np.zeros((40, 8), jnp.bfloat16))

    @parameterized.product(backend=backends.GROUPED, transpose_b=(False, True))
    def test_group_sizes_around_every_tile_edge(self, backend, transpose_b):
        self.use(backend)
        sizes = [*range(20), 31, 33, 63, 64, 65, 95, 97, 127, 128, 129, 257, 511, 513]
        self.check(sum(sizes) + 1, 8, 8, sizes, "bfloat16", transpose_b=transpose_b)

    @parameterized.product(
        backend=(*backends.CPU, *backends.GROUPED_HOST, *backends.GROUPED_CUDA),
        transpose_b=(False, True),
    )
    def test_n_and_k_around_every_tile_edge(self, backend, transpose_b):
        self.use(backend)
        # The tensor cores take multiples of 8, and everything else any size.
        step = 1 if backend.startswith("cpu") or backend.endswith("sm75") else 8
        for k, n in ((16, 128), (64, 16), (128, 64), (512, 16)):
            for shift in (-step, step):
                self.check(33, k + shift, n - shift, [2, 30], "bfloat16", transpose_b=transpose_b)

    @both_widths
    def test_many_groups(self, backend, dtype):
        self.use(backend)
        sizes = np.zeros(300 if backend.startswith("host") else 9000, np.int32)
        sizes[[0, 1, 254, 255, 256, 257, -1]] = 3, 70, 1, 2, 17, 1, 5
        if not backend.startswith("host"):
            sizes[300:-1] = 1
        self.check(sizes.sum() + 3, 8, 8, sizes, dtype)

    @parameterized.product(backend=(*backends.CPU, "cuda"), transpose_b=(False, True))
    def test_large_uneven_groups(self, backend, transpose_b):
        self.use(backend)
        self.check(1900, 600, 530, [1100, 0, 1, 8, 9, 530, 40, 100], transpose_b=transpose_b)

    def test_new_sizes_do_not_recompile(self):
        self.use("cpu")
        x, w = Random()(9, 3), Random()(2, 3, 4)
        self.ragged_dot(x, w, np.array([4, 5]), group_offset=0)
        with jax.no_tracing(True):
            y = self.ragged_dot(x, w, np.array([1, 2, 3])[1:], group_offset=0)
        assert_accurate(y, oracle.ragged_dot(x, w, [2, 3]))

    @parameterized.parameters("cpu", "xla", backends.RAGGED_DOT)
    def test_an_export_with_symbolic_rows(self, backend):
        self.use(backend)
        w, sizes = Random()(3, 8, 4), np.array([2, 0, 300], np.int32)
        rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 8"), "float32")
        layer = jax.jit(functools.partial(self.ragged_dot, activation="silu"))
        exported = jax.export.export(
            layer, platforms=["cpu"], disabled_checks=jg.disabled_checks()
        )(rows, w, sizes)
        loaded = jax.export.deserialize(exported.serialize())
        for x in (Random()(5, 8), Random()(400, 8)):
            assert_accurate(loaded.call(x, w, sizes), oracle.ragged_dot(x, w, sizes, None, "silu"))


class MappedGroupsTest(backends.BackendTest):
    @parameterized.product(
        backend=("cpu", "host-sm75", "host-sm80", "cuda", "xla"), gated=(False, True)
    )
    def test_vmap_over_sizes_and_offsets(self, backend, gated):
        self.use(backend)
        random = functools.partial(Random().maybe_gated, dtype="float16", scale=0.5)
        all_sizes, offsets = np.array([[3, 0, 70], [1, 9, 2], [0, 0, 0]]), np.array([1, 0, 1])
        args = (random(False, 3, 80, 8), random(gated, 3, 2, 8, 8), random(gated, 3, 2, 8))
        args = (*args, all_sizes, offsets)

        def layer(x, w, bias, sizes, offset):
            return self.ragged_dot(x, w, sizes, bias=bias, group_offset=offset, activation="silu")

        for mapped in ("10011", "00010", "00001", "01010", "00110", "11111"):
            axes = tuple(0 if flag == "1" else None for flag in mapped)

            def entry(i, axes=axes):
                return [
                    oracle.expert(0 if ax is None else i, x)[0]
                    for x, ax in zip(args, axes, strict=True)
                ]

            given = [
                one if ax is None else x for one, x, ax in zip(entry(0), args, axes, strict=True)
            ]
            for i, y in enumerate(self.run_natively(jax.vmap(layer, axes), *given)):
                x, w, bias, sizes, offset = entry(i)
                assert_accurate(y, oracle.ragged_dot(x, w, sizes, bias, "silu", offset))

    @parameterized.product(
        backend=("cpu", "host-sm75", "host-sm80", "cuda", "xla", backends.RAGGED_DOT),
        own_sizes=(False, True),
        transpose_b=(False, True),
    )
    def test_gradients_of_weights_that_a_batch_shares(self, backend, own_sizes, transpose_b):
        self.use(backend)
        random = functools.partial(Random(), dtype="bfloat16")
        x, w, bias, ct = random(3, 400, 8), random(3, 8, 16), random(3, 16), random(3, 400, 16)
        sizes = np.array(
            [[300, 0, 70], [0, 0, 1], [333, 0, 67]] if own_sizes else [[200, 0, 7]] * 3
        )
        stored = oracle.transposed if transpose_b else lambda w: w

        def layer(x, w, bias):
            one = functools.partial(self.ragged_dot, bias=bias, transpose_b=transpose_b)
            return jax.vmap(one, (0, None, 0 if own_sizes else None))(
                x, w, sizes if own_sizes else sizes[0]
            )

        dx, dw, dbias = jax.vjp(layer, x, stored(w), bias)[1](ct)
        (alone,) = jax.vjp(lambda bias: layer(x, stored(w), bias), bias)[1](ct)
        each = [oracle.ragged_gradients(x[i], w, sizes[i], ct[i]) for i in range(3)]
        expected = [np.array(pairs).swapaxes(0, 1) for pairs in zip(*each, strict=True)]
        assert_accurate(dx, expected[0])
        assert_accurate(stored(np.asarray(dw)), expected[1].sum(1))
        assert_accurate(dbias, expected[2].sum(1))
        assert_accurate(alone, expected[2].sum(1))

    def test_vmap_never_broadcasts_the_weights(self):
        self.use("cpu", must_run=False)
        x, w, sizes = (
            np.ones((16, 4, 128), "f"),
            np.ones((8, 128, 128), "f"),
            np.zeros((16, 8), "i"),
        )
        layer = jax.vmap(self.ragged_dot, (0, None, 0))
        for fn in (layer, jax.grad(lambda *args: layer(*args).sum(), 1)):
            compiled = jax.jit(fn).lower(x, w, sizes).compile()
            self.assertLessEqual(compiled.memory_analysis().temp_size_in_bytes, x.nbytes)


class RaggedBitsTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        self.sizes = np.array([1, 0, 530, 7, 9, 33, 100, 2])
        random = functools.partial(Random(), scale=0.1)
        self.args = (random(700, 520), random(8, 520, 270), random(8, 270))

    def step(self, **hints):
        config = jg.Config(backend=self.backend, **hints)

        def layer(x, w, bias):
            return jg.ragged_dot(x, w, self.sizes, bias=bias, activation="gelu", config=config)

        y, pull = jax.vjp(layer, *self.args)
        return y, *pull(y)

    @parameterized.parameters(*backends.CPU)
    def test_hints_and_threads_change_no_bit(self, backend):
        self.use(backend)
        expected = self.step(sm_count=1)
        for hints in ({}, {"avg_m": 0}, {"avg_m": 20, "avg_n": 1}, {"avg_m": 10**12, "avg_k": 3}):
            jax.tree.map(assert_same_bits, self.step(**hints), expected)

    @parameterized.parameters(*backends.CPU)
    def test_a_row_equals_that_of_a_dense_product(self, backend):
        self.use(backend)
        (x, w, bias), y = self.args, self.step()[0]
        for g, rows in enumerate(oracle.group_rows(self.sizes, len(x))):
            assert_same_bits(y[rows], self.matmul(x[rows], w[g], bias[g], activation="gelu"))

    @every_backend
    def test_no_race_at_a_group_boundary(self, backend):
        self.use(backend)
        self.sizes = np.arange(41) * 7 % 23
        random = functools.partial(Random(), dtype="bfloat16", scale=0.1)
        self.args = (random(470, 72), random(41, 72, 136), random(41, 136))
        run = jax.jit(lambda: self.step())  # noqa: PLW0108
        expected = jax.device_get(run())
        x, w, bias = self.args
        assert_accurate(expected[0], oracle.ragged_dot(x, w, self.sizes, bias, "gelu"))
        # On the host, a kernel's threads take their turns in one of just two orders.
        is_host = backend.startswith("host")
        for i in range(2 if is_host else 200):
            if is_host:
                self.order_threads(bool(i))
            jax.tree.map(assert_same_bits, run(), expected)

    def test_scratch_does_not_grow_with_empty_groups(self):
        self.use("cpu")
        x, held = np.ones((256, 32), "float32"), set()
        for groups in (8, 64, 640, 6400):
            w, sizes = np.ones((groups, 32, 32), "float32"), np.zeros(groups, np.int32)
            sizes[:: groups // 8] = 32
            forward = functools.partial(jg.ragged_dot, config=jg.Config("cpu", sm_count=1))
            for fn in (forward, jax.grad(lambda *args, f=forward: f(*args).sum())):
                compiled = jax.jit(fn).lower(x, w, sizes).compile()
                np.testing.assert_array_equal(compiled(x, w, sizes), 32)
                held.add(compiled.memory_analysis().temp_size_in_bytes)
        self.assertLessEqual(max(held), x.nbytes)
        self.assertLessEqual(len(held), 2)
