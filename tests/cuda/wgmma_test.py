"""Our kernel for sm_90a, on the host and on a GPU. ragged_test.py reaches it too."""

import functools
import itertools

import jax
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.oracle import ACTIVATIONS, Random, assert_accurate

# With two multiprocessors the wide tile wins, and with many the narrow one.
SM_COUNT = {128: 1000, 256: 2}

both_tiles = parameterized.product(
    (
        {"cols": 128, "dtype": "bfloat16"},
        {"cols": 256, "dtype": "bfloat16"},
        {"cols": 256, "dtype": "float16"},
    ),
    backend=("host-sm90", "cuda"),
)


class WgmmaTest(backends.BackendTest):
    def start(self, backend, cols, dtype, backwards=True):
        self.use(backend)
        if backend != "cuda":
            self.host.configure(self.host.Refuse.everything, backwards, 90)
        elif backends.gpu().compute_capability != "9.0":
            self.skipTest("this GPU has no wgmma")
        self.random = functools.partial(Random().maybe_gated, dtype=dtype)
        self.config = jg.Config("cuda", sm_count=SM_COUNT[cols])
        self.kernel = f"128x{cols} wgmma kernel"
        self.on_host = backend != "cuda"

    def run_kernel(self, fn, *args, products=1):
        """These shapes are too small for cuBLASLt's epilogues."""
        results = jax.block_until_ready(fn(*args))
        if self.on_host:
            self.assertEqual(self.record()[self.kernel], products)
        return results

    @both_tiles
    def test_every_forward_epilogue(self, backend, cols, dtype):
        self.start(backend, cols, dtype)
        for i, (activation, gated) in enumerate(itertools.product(ACTIVATIONS, (False, True))):
            m, k, n = (131, 3, 70)[i % 3], (72, 8)[i // 2 % 2], 456
            x, w = self.random(False, m, k), self.random(gated, k, n, scale=0.3)
            bias = self.random(gated, n, dtype=(dtype, "float32")[i % 3 == 1])
            residual, transpose_b = self.random(False, m, n), i % 8 < 3
            options = {"activation": activation, "transpose_b": transpose_b, "config": self.config}
            stored = oracle.transposed(w) if transpose_b else w
            out = (dtype, "float32")[i % 5 == 3]
            layer = functools.partial(
                jg.matmul, residual=residual, preferred_element_type=out, **options
            )
            y = self.run_kernel(layer, x, stored, bias)
            assert_accurate(y, oracle.matmul(x, w, bias, activation, residual), out)
            y, z = self.run_kernel(functools.partial(jg.matmul_aux, **options), x, stored, bias)
            assert_accurate(y, oracle.matmul(x, w, bias, activation), dtype)
            for part, pair in zip(
                jax.tree.leaves(z), oracle.preactivations(x, w, bias), strict=True
            ):
                assert_accurate(part, pair, dtype)

    @both_tiles
    def test_every_derivative_and_its_sum(self, backend, cols, dtype):
        self.start(backend, cols, dtype, backwards=False)
        for i, (activation, gated) in enumerate(itertools.product(ACTIVATIONS[1:], (False, True))):
            m = (137, 5, 24)[i % 3]
            dy, w, z = (
                self.random(False, m, 16),
                self.random(False, 456, 16),
                self.random(gated, m, 456),
            )
            backward = functools.partial(jg.matmul_dact, activation=activation, config=self.config)
            found = self.run_kernel(backward, dy, w, z)
            for result, pairs in zip(found, oracle.matmul_dact(dy, w, z, activation), strict=True):
                for part, pair in zip(jax.tree.leaves(result), pairs, strict=True):
                    assert_accurate(part, pair)

    @parameterized.product(backend=("host-sm90", "cuda"), gated=(False, True))
    def test_rows_beyond_the_last_add_no_nan_to_the_sum(self, backend, gated):
        self.start(backend, 128, "bfloat16")
        dy, w, z = abs(self.random(False, 3, 8)), self.random(False, 8, 8), self.random(gated, 3, 8)
        w[2, 0], z = np.inf, jax.tree.map(abs, z)
        backward = functools.partial(jg.matmul_dact, activation="relu", config=self.config)
        for dbias in jax.tree.leaves(self.run_kernel(backward, dy, w, z)[1]):
            self.assertEqual(dbias[2], np.inf)

    @both_tiles
    def test_batches_and_more_steps_than_stages(self, backend, cols, dtype):
        self.start(backend, cols, dtype)
        layer = functools.partial(jg.matmul, activation="silu", config=self.config)
        for x_shape, w_shape in (
            ((3, 9, 16), (3, 16, 456)),
            ((9, 16), (2, 16, 456)),
            ((290, 456), (456, 456)),
        ):
            x, w = self.random(False, *x_shape), self.random(False, *w_shape, scale=0.1)
            bias = self.random(False, *w_shape[:-2], 1, 456)
            y = self.run_kernel(layer, x, w, bias)
            assert_accurate(y, oracle.matmul(x, w, bias, "silu"), dtype)

    @parameterized.product(backend=("host-sm90", "cuda"), cols=(128, 256), backwards=(False, True))
    def test_groups_and_both_gradients(self, backend, cols, backwards):
        self.start(backend, cols, "bfloat16", backwards)
        sizes = np.array([2, 260, 0, 65])
        x, w, ct = (self.random(False, *s) for s in ((470, 200), (4, 200, 232), (470, 232)))

        def step(x, w):
            y, pull = jax.vjp(lambda x, w: jg.ragged_dot(x, w, sizes, config=self.config), x, w)
            return y, *pull(ct)

        expected = (oracle.ragged_dot(x, w, sizes), *oracle.ragged_gradients(x, w, sizes, ct))
        for found, pair in zip(self.run_kernel(step, x, w, products=3), expected, strict=False):
            assert_accurate(found, pair)

    def test_many_tiles_on_every_multiprocessor_repeat_their_bits(self):
        self.start("cuda", 128, "bfloat16")
        sizes = np.random.default_rng(0).multinomial(9000, [1 / 3, 0, *[2 / 111] * 37])
        x, ct = self.random(False, 9300, 520), self.random(False, 9300, 1032)
        w = self.random(False, 39, 520, 1032)

        @jax.jit
        def step(x, w, ct):
            y, pull = jax.vjp(lambda x, w: self.ragged_dot(x, w, sizes), x, w)
            return y, *pull(ct)

        args = jax.device_put((x, w, ct))
        first = step(*args)
        expected = (oracle.ragged_dot(x, w, sizes), *oracle.ragged_gradients(x, w, sizes, ct))
        for found, pair in zip(first, expected, strict=False):
            assert_accurate(found, pair)
        for _ in range(50):
            self.assertTrue(all((a == b).all() for a, b in zip(step(*args), first, strict=True)))
