"""Doubles, complex numbers and plain 8-bit integers in matmul and ragged_dot."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.ops.gemm_test import BACKENDS
from tests.support import backends, oracle
from tests.support import quantized_oracle as exact
from tests.support.oracle import Random, assert_accurate, assert_same_bits
from tests.support.quantized_oracle import integers

WIDE = ("float64", "complex64", "complex128")


class WideTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.enable_x64())

    @parameterized.product(backend=BACKENDS[:-1], dtype=WIDE)
    def test_edges_of_every_block(self, backend, dtype):
        self.use(backend)
        random = functools.partial(Random(), dtype=dtype)
        shapes = ((1, 257, 33), (5, 129, 7), (7, 1, 65), (13, 530, 1), (6, 127, 129), (65, 0, 3))
        for (m, k, n), transpose_b in itertools.product(shapes, (False, True)):
            x, w = random(m, k), random(k, n)
            bias, residual = (random(n), random(m, n)) if transpose_b else (None, None)
            layer = functools.partial(self.matmul, transpose_b=transpose_b, residual=residual)
            y = self.run_natively(layer, x, oracle.transposed(w) if transpose_b else w, bias)
            assert_accurate(y, oracle.matmul(x, w, bias, None, residual), dtype)

    @parameterized.product(backend=backends.CPU, dtype=WIDE)
    def test_a_row_has_the_same_bits_alone_and_among_many(self, backend, dtype):
        self.use(backend)
        x, w = Random()(150, 700, dtype=dtype), Random(1)(700, 300, dtype=dtype)
        y = np.asarray(self.matmul(x, w))
        assert_accurate(y, oracle.matmul(x, w))
        alone = functools.partial(jg.matmul, config=jg.Config("cpu", sm_count=1))
        for rows in (1, 7):
            for found in (alone(x[:rows], w), self.matmul(x[:rows], w.T.copy(), transpose_b=True)):
                self.assertEqual(np.asarray(found).tobytes(), y[:rows].tobytes())

    @parameterized.product(backend=backends.ONE_OF_EACH, dtype=WIDE)
    def test_gradients_follow_the_convention_of_jax(self, backend, dtype):
        self.use(backend)
        random = functools.partial(Random(), dtype=dtype)
        x, w, bias, ct = random(3, 2, 9, 5), random(2, 5, 4), random(4), random(3, 2, 9, 4)
        dx, dw, dbias = self.run_natively(
            lambda *args: jax.vjp(self.matmul, *args)[1](ct), x, w, bias
        )
        assert_accurate(dx, oracle.matmul(ct, oracle.transposed(w)), dtype)
        assert_accurate(dw, [part.sum(0) for part in oracle.matmul(oracle.transposed(x), ct)])
        assert_accurate(dbias, oracle.matmul(np.ones(54), ct.reshape(54, 4)))
        oracle.assert_close((dx, dw), jax.device_get(jax.vjp(jnp.matmul, x, w)[1](ct)))

    @parameterized.product(backend=(*backends.CPU, "host-sm90", "cuda", "xla"), dtype=WIDE)
    def test_ragged_dot_and_its_gradients(self, backend, dtype):
        self.use(backend)
        random, sizes = functools.partial(Random(), dtype=dtype), [70, 0, 1, 5]
        x, w, bias, ct = random(80, 16), random(4, 16, 24), random(4, 24), random(80, 24)
        x[76:] = w[1] = np.nan

        def run(x, w, bias):
            y, pull = jax.vjp(lambda x, w, b: self.ragged_dot(x, w, sizes, bias=b), x, w, bias)
            return y, *pull(ct)

        expected = oracle.ragged_dot(x, w, sizes, bias), *oracle.ragged_gradients(x, w, sizes, ct)
        for found, pair in zip(self.run_natively(run, x, w, bias), expected, strict=True):
            assert_accurate(found, pair, dtype)

    @parameterized.parameters(*backends.ONE_OF_EACH)
    def test_activations_of_doubles_keep_their_precision(self, backend):
        self.use(backend)
        x, w = Random()(5, 8, dtype="float64"), Random(1).maybe_gated(True, 8, 7, dtype="float64")
        layer = functools.partial(self.matmul, activation="gelu_erf")
        assert_accurate(self.run_natively(layer, x, w), oracle.matmul(x, w, None, "gelu_erf"))
        (gemm,) = jg.explain(layer, x, w)
        self.assertEqual((gemm.backend, gemm.fused), (self.backend, ()))

    @parameterized.parameters(*backends.ONE_OF_EACH)
    def test_mixed_dtypes(self, backend):
        self.use(backend)
        for left, right, preferred, result in (
            ("float32", "float32", "float64", "float64"),
            ("float64", "bfloat16", "float32", "float32"),
            ("float64", "complex64", None, "complex128"),
            ("complex64", "float16", None, "complex64"),
        ):
            x, w = Random()(3, 40, dtype=left), Random(1)(40, 5, dtype=right)
            y = self.matmul(x, w, preferred_element_type=preferred)
            assert_accurate(y, oracle.matmul(x, w), result)


class BytesTest(backends.BackendTest):
    @parameterized.product(backend=BACKENDS, dtype=("int8", "uint8"))
    def test_matmul_and_ragged_dot_give_int32(self, backend, dtype):
        self.use(backend)
        random = Random()
        for m, k in ((3, 7), (40, 1027)):
            x, w = integers(random, dtype, m, k), integers(random, "int8", 2, k, 19)
            bias, residual = integers(random, "int16", 2, 19), integers(random, "int32", m, 19)
            each = exact.integer_matmul(x, w, bias[:, None])
            assert_same_bits(self.matmul(x, w[0], bias[0], residual=residual), each[0] + residual)
            assert_same_bits(self.matmul(x, w, bias[:, None], activation="relu"), each.clip(0))
            expected = np.concatenate([each[0, :1], each[1, 1:-1], 0 * each[0, :1]])
            assert_same_bits(self.ragged_dot(x, w, [1, m - 2], bias=bias), expected)
            y = self.matmul(x, w, preferred_element_type="float32", activation="gelu")
            assert_accurate(y, oracle.matmul(x, w, None, "gelu"), "float32")

    def test_a_hidden_layer_is_float32(self):
        self.use("cpu")
        x, w = integers(Random(), "int4", 2, 5, 5).astype("int8")
        for activation in ("gelu", lambda z: jax.nn.gelu(z)):  # noqa: PLW0108
            y = self.mlp(x, w, None, w, None, activation=activation)
            oracle.assert_close(y, oracle.mlp(x, w, None, w, None))

    def test_a_split_k_is_summed_in_int32(self):
        self.use("cpu")
        mesh = jax.make_mesh((4,), ("k",), devices=jax.devices("cpu")[:4])
        x = integers(Random(), "uint8", 8, 4096)
        with jax.set_mesh(mesh):
            split = jax.device_put(x, jax.P(None, "k"))
            y = self.matmul(split, split, np.arange(8), transpose_b=True, out_sharding=jax.P())
        assert_same_bits(y, exact.integer_matmul(x, x.T, np.arange(8)))
