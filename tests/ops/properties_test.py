"""Random mixes of shapes, dtypes, layouts, encodings, epilogues and groups, against NumPy."""

import functools
import random

import hypothesis
import jax
import numpy as np
from absl.testing import parameterized
from hypothesis import strategies as st

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support import quantized_oracle as exact
from tests.support.drawing import examples
from tests.support.oracle import Random, assert_accurate

ENCODINGS = ("int8", "uint8 zero", "int8 blocks", "int4 blocks", "float8_e4m3fn", "dynamic")


class Draws(random.Random):
    """Hypothesis supplies only the seed, because it would favour the simplest calls."""

    def __init__(self, seed, most):
        super().__init__(seed)
        self.most, self.normal = most, Random(seed)

    def flag(self):
        return self.random() < 0.5

    def size(self):
        """Mostly at a power of two, or at three times one, or next to it."""
        if self.random() < 0.03:
            return 0
        size = round(self.most ** self.random())
        edge = self.choice((2, 3)) << max(size.bit_length() - 2, 0)
        return self.choice((size, edge - 1, edge, edge + 1))

    def floats(self, *shape, gated=False):
        return self.normal.maybe_gated(gated, *shape, dtype=self.choice(oracle.DTYPES), scale=0.5)

    def layer(self, rows, leading):
        """x and weights for our call, its options, and what the two stand for."""
        kind = self.choice((self.choice(oracle.DTYPES), self.choice(ENCODINGS)))
        k, n, gated, transpose_b = self.size(), self.size(), self.flag(), self.flag()
        k += -k % 24 if "blocks" in kind else 0
        parts = [exact.random_weights(self.normal, kind, *leading, k, n) for _ in range(1 + gated)]
        x, w = self.floats(*rows, k), jg.Gated(*parts) if gated else parts[0]
        seen = exact.quantized_rows(x) if kind == "dynamic" else x
        stored = oracle.transposed(w) if transpose_b else w
        options = {
            "activation": self.choice(oracle.ACTIVATIONS),
            "preferred_element_type": self.choice(oracle.DTYPES),
        }
        if kind == "dynamic" or self.random() < 0.3:
            activations = "int8" if kind == "dynamic" else None
            stored = jg.pack(stored, transpose_b=transpose_b, activations=activations)
        else:
            options["transpose_b"] = transpose_b
        return (x, stored), options, (seen, exact.dequantize(w))

    def bias(self, w, *leading):
        n = jax.tree.leaves(w)[0].shape[-1]
        return self.floats(*leading, n, gated=isinstance(w, jg.Gated)) if self.flag() else None

    def group_sizes(self, rows):
        """They may be negative, and may leave rows over or overrun them."""
        count = self.choice((1, 2, 5, 13))
        most = 3 * rows // count + 1
        return np.int32(
            [self.choice((0, 1, -3, *self.choices(range(most), k=4))) for _ in range(count)]
        )


class PropertiesTest(backends.BackendTest):
    def holds(self, backend, check):
        self.use(backend)
        is_host = backend.startswith("host")

        @examples(8 if is_host else 16)
        @hypothesis.given(st.integers(0, 2**32))
        def run(seed):
            check(Draws(seed, 100 if is_host else 700))

        run()

    @parameterized.parameters(*backends.ENCODED, "host-sm90")
    def test_a_dense_layer(self, backend):
        def check(draw):
            batch = draw.choice(((), (), (2,), (3, 2)))
            of_x, of_w = ([draw.choice((1, size, size)) for size in batch] for _ in range(2))
            args, options, (x, w) = draw.layer((*of_x, draw.size()), of_w[draw.flag() :])
            bias = draw.bias(w)
            shape = oracle.matmul(x, w)[0].shape
            residual = draw.floats(*shape[draw.randrange(len(shape)) :]) if draw.flag() else None
            y = self.matmul(*args, bias, residual=residual, **options)
            expected = oracle.matmul(x, w, bias, options["activation"], residual)
            assert_accurate(y, expected, options["preferred_element_type"])

        self.holds(backend, check)

    @parameterized.parameters(*backends.ALL, "host-sm90")
    def test_the_backward_product(self, backend):
        def check(draw):
            rows = (*draw.choice(((), (2,))), draw.size())
            hidden, n, transpose_b = draw.size(), draw.size(), draw.flag()
            normal = functools.partial(draw.normal.maybe_gated, dtype=draw.choice(oracle.DTYPES))
            dy, w = normal(False, *rows, n), normal(False, hidden, n)
            z, activation = normal(draw.flag(), *rows, hidden), draw.choice(oracle.ACTIVATIONS)
            stored = oracle.transposed(w) if transpose_b else w
            found = self.matmul_dact(dy, stored, z, activation=activation, transpose_b=transpose_b)
            dz, dbias = oracle.matmul_dact(dy, w, z, activation)
            for y, expected in zip(jax.tree.leaves(found), (*dz, *dbias), strict=True):
                assert_accurate(y, expected)

        self.holds(backend, check)

    @parameterized.parameters(*backends.ENCODED)
    def test_exact_integers(self, backend):
        def check(draw):
            m, k, n, transpose_b = draw.size(), draw.size(), draw.size(), draw.flag()
            integers = functools.partial(exact.integers, draw.normal)
            a, b = (integers(draw.choice(("int8", "uint8")), *shape) for shape in ((m, k), (k, n)))
            zeros = {
                "a_zero_point": draw.choice((0, integers(a.dtype))),
                "b_zero_point": draw.choice((0, integers(b.dtype), integers(b.dtype, n))),
            }
            bias, stored = integers("int32", n), oracle.transposed(b) if transpose_b else b
            if draw.flag():
                stored, transpose_b = jg.pack(stored, transpose_b=transpose_b), False
            y = self.integer_matmul(a, stored, bias, transpose_b=transpose_b, **zeros)
            oracle.assert_same_bits(y, exact.integer_matmul(a, b, bias, **zeros))

        self.holds(backend, check)

    @parameterized.parameters(*backends.GROUPED)
    def test_a_grouped_layer(self, backend):
        def check(draw):
            sizes = draw.group_sizes(rows := draw.size())
            offset = draw.choice((0, draw.randrange(len(sizes))))
            experts = len(sizes) - offset
            args, options, (x, w) = draw.layer((rows,), (experts,))
            bias = draw.bias(w, experts)
            layer = jax.jit(functools.partial(self.ragged_dot, **options))
            y = layer(*args, sizes, bias=bias, group_offset=offset)
            expected = oracle.ragged_dot(x, w, sizes, bias, options["activation"], offset)
            assert_accurate(y, expected, options["preferred_element_type"])

        self.holds(backend, check)

    @parameterized.parameters(*backends.GROUPED)
    def test_the_gradients_of_groups(self, backend):
        def gradients(x, w, bias, sizes, ct):
            return jax.vjp(lambda x, w, b: self.ragged_dot(x, w, sizes, bias=b), x, w, bias)[1](ct)

        def check(draw):
            m, k, n = draw.size(), draw.size(), draw.size()
            sizes = draw.group_sizes(m)
            normal = functools.partial(draw.normal, dtype=draw.choice(oracle.DTYPES))
            x, w, bias, ct = (
                normal(m, k),
                normal(len(sizes), k, n),
                normal(len(sizes), n),
                normal(m, n),
            )
            found = jax.jit(gradients)(x, w, bias, sizes, ct)
            for y, expected in zip(found, oracle.ragged_gradients(x, w, sizes, ct), strict=True):
                assert_accurate(y, expected, x.dtype)

        self.holds(backend, check)
