"""Results that must repeat bit for bit."""

import concurrent.futures
import functools
import itertools

import jax
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.oracle import Random, assert_same_bits


class BitsTest(backends.BackendTest):
    @parameterized.product(backend=backends.CPU, dtype=oracle.DTYPES, gated=(False, True))
    def test_a_row_ignores_the_other_rows_and_the_layout(self, backend, dtype, gated):
        self.use(backend)
        random = functools.partial(Random().maybe_gated, dtype=dtype)
        for k, n in ((1301, 203), (530, 3)):
            x, w, bias = random(False, 40, k), random(gated, k, n, scale=0.05), random(gated, n)
            layer = functools.partial(
                self.matmul, activation="gelu", preferred_element_type="float32"
            )
            whole = layer(x, w, bias)
            oracle.assert_accurate(whole, oracle.matmul(x, w, bias, "gelu"))
            for rows, transpose_b in itertools.product((1, 3, 7, 9), (False, True)):
                stored = oracle.transposed(w) if transpose_b else w
                assert_same_bits(
                    layer(x[-rows:], stored, bias, transpose_b=transpose_b), whole[-rows:]
                )
            assert_same_bits(jax.vmap(layer, (1, None, None))(x.T.copy(), w, bias), whole)

    @parameterized.product(backend=backends.CPU, shape=((2050, 2051), (1030, 64), (2048, 270)))
    def test_each_kernel_for_few_rows_agrees(self, backend, shape):
        """Vast weights, short rows of them, and lines of `[N, K]` that lie whole pages apart."""
        self.use(backend)
        x, w = Random()(17, shape[0]), Random(1)(*shape)
        whole = self.matmul(x, w)
        oracle.assert_accurate(whole, oracle.matmul(x, w))
        for rows in (2, 8, 13):
            assert_same_bits(self.matmul(x[-rows:], w), whole[-rows:])
            assert_same_bits(self.matmul(x[-rows:], w.T.copy(), transpose_b=True), whole[-rows:])

    @parameterized.parameters(*backends.CPU)
    def test_a_complex_row_ignores_the_layout_of_the_result(self, backend):
        self.use(backend)
        a, b = Random()(8, 64, dtype="complex64"), Random(1)(64, 32, dtype="complex64")
        by_columns = self.gemm(a, b, out=jg.view(np.zeros(256, a.dtype), (8, 32), (1, 8)))
        assert_same_bits(by_columns[::8], self.gemm(a[0], b))

    @parameterized.product(backend=backends.CPU, rows=(1, 13))
    def test_the_padding_of_packed_weights_reaches_no_row(self, backend, rows):
        self.use(backend)
        w = jg.QArray(
            np.full((3, 16), 255, "uint8"), np.full((1, 1), 1e37, "f"), np.full((1, 1), 255)
        )
        np.testing.assert_array_equal(self.matmul(np.ones((rows, 3), "f"), jg.pack(w)), 0)

    @parameterized.product(backend=backends.CPU, rows=(1, 6, 900))
    def test_threads_and_hints_change_nothing(self, backend, rows):
        self.use(backend)
        random = functools.partial(Random(), scale=0.1)
        args = (random(rows, 600), random(600, 700), random(700), random(700, 90), random(90))

        def run(**hints):
            layer = functools.partial(jg.mlp, config=jg.Config(backend="cpu", **hints))
            y, pull = jax.vjp(layer, *args)
            return y, *pull(y)

        expected = run(sm_count=1)
        for hints in (
            {},
            {"sm_count": 2},
            {"sm_count": 3, "avg_m": 7, "max_workspace": 0, "split_accumulator": False},
        ):
            for found, wanted in zip(run(**hints), expected, strict=True):
                assert_same_bits(found, wanted)

    @parameterized.parameters(*backends.CPU)
    def test_every_thread_flushes_subnormals(self, backend):
        self.use(backend)
        x = np.full((300, 300), 1e-21, np.float32)
        assert_same_bits(self.matmul(x, x), np.zeros_like(x))

    @parameterized.parameters("cpu", "cuda", "host-epilogues")
    def test_concurrent_calls_repeat(self, backend):
        self.use(backend)
        size = 40 if backend.startswith("host") else 300
        x, w, z = (Random(seed)(size, size) for seed in range(3))
        run = (
            jax.jit(functools.partial(self.matmul_dact, activation="gelu")).lower(x, w, z).compile()
        )
        expected = run(x, w, z)
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            for found in pool.map(lambda _: jax.device_get(run(x, w, z)), range(200)):
                jax.tree.map(assert_same_bits, found, expected)
