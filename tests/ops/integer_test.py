"""integer_matmul is exact, on every back end."""

import functools
import itertools
import warnings

import jax
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support import quantized_oracle as exact
from tests.support.oracle import Random, assert_same_bits
from tests.support.quantized_oracle import integers

PAIRS = tuple(itertools.product(("int8", "uint8"), repeat=2))

every_backend = parameterized.parameters(*backends.ENCODED)


def forms(b):
    """Each way to store b, with the keywords that go with it."""
    stored = oracle.transposed(b)
    return (b, {}), (stored, {"transpose_b": True}), (jg.pack(stored, transpose_b=True), {})


class IntegerTest(backends.BackendTest):
    @parameterized.product(backend=backends.ENCODED[:-1], pair=PAIRS)
    def test_edges_of_every_block(self, backend, pair):
        self.use(backend)
        random, shift = Random(), PAIRS.index(pair)
        rows, depths = (1, 2, 3, 4, 5, 13, 36, 39), (1, 3, 4, 5, 15, 18, 1023, 1025, 35)
        for i, n in enumerate((1, 7, 9, 15, 17, 33, 63, 65, 129)):
            m, k = rows[(i + 3 * shift) % 8], depths[(2 * i + shift) % 9]
            a, b = integers(random, pair[0], m, k), integers(random, pair[1], k, n)
            bias = integers(random, "int16", n).astype("int32")
            zeros = {"a_zero_point": a[0, 0], "b_zero_point": b[0] if i % 3 else b[0, 0]}
            zeros = zeros if (i + shift) % 2 else {}
            for stored, options in forms(b):
                y = self.integer_matmul(a, stored, bias, **zeros, **options)
                assert_same_bits(y, exact.integer_matmul(a, b, bias, **zeros))

    @parameterized.product(
        backend=(*backends.INTEGER_CPU, "cuda", "xla"), shape=((300, 2100, 530), (3, 17000, 700))
    )
    def test_several_tiles_and_chunks(self, backend, shape):
        self.use(backend)
        (m, k, n), random = shape, Random()
        a, b = integers(random, "uint8", m, k), integers(random, "int8", k, n)
        expected = ((a - 3.0) @ (b - b[0].astype(float))).astype("int32")  # Exact in float64.
        for stored, options in forms(b):
            y = self.integer_matmul(a, stored, a_zero_point=3, b_zero_point=b[0], **options)
            assert_same_bits(y, expected)

    @every_backend
    def test_nothing_saturates(self, backend):
        self.use(backend)
        for (x, y), (zx, zy), k, expected in (
            ((np.int8(127), np.int8(127)), (0, 0), 32, 516128),
            ((np.int8(-128), np.int8(-128)), (0, 0), 32, 524288),
            ((np.uint8(255), np.int8(-128)), (0, 0), 32, -1044480),
            ((np.int8(-128), np.uint8(0)), (127, 255), 33025, 2147450625),
            ((np.uint8(255), np.uint8(255)), (0, 0), 33026, 2147515650 - 2**32),
        ):
            for m, (b, options) in itertools.product((1, 37), forms(np.full((k, 3), y))):
                found = self.integer_matmul(
                    np.full((m, k), x), b, a_zero_point=zx, b_zero_point=zy, **options
                )
                np.testing.assert_array_equal(found, np.full((m, 3), expected))

    @every_backend
    def test_batches_vectors_and_empty_dimensions(self, backend):
        self.use(backend)
        random = Random()
        for a_shape, b_shape in (
            ((3, 1, 5, 7), (1, 4, 7, 9)),
            ((2, 3, 7), (7, 1)),
            ((2, 7), (3, 7, 1)),
            ((7,), (2, 7, 16)),
            ((5, 7), (7,)),
            ((4, 0), (0, 3)),
            ((40, 0), (0, 3)),
            ((0, 4), (4, 3)),
            ((3, 4), (4, 0)),
        ):
            a, b = integers(random, "int8", *a_shape), integers(random, "uint8", *b_shape)
            columns = b_shape[-1:] if len(b_shape) > 1 else ()
            bias, zero = integers(random, "int32", *columns), integers(random, "uint8", *columns)
            for stored, options in forms(b) if columns else ((b, {}),):
                y = self.integer_matmul(
                    a, stored, bias, a_zero_point=-5, b_zero_point=zero, **options
                )
                assert_same_bits(y, exact.integer_matmul(a, b, bias, -5, zero))

    def requantized(self, x, *params, **options):
        """The bias carries any int32 to the requantisation."""
        nothing = np.zeros((1, 1), "int8"), np.zeros((1, len(x)), "int8")
        rule = jg.Requantize(*params, **options)
        return np.asarray(self.integer_matmul(*nothing, np.int32(x), requantize=rule))[0]

    @parameterized.product(backend=backends.ENCODED, dtype=("int8", "uint8", "int16"))
    def test_requantisation_over_the_whole_range(self, backend, dtype):
        self.use(backend)
        random, limits, count = Random(), np.iinfo(dtype), 30_000
        x = integers(random, "int32", count) >> random.generator.integers(0, 32, count)
        multiplier = (integers(random, "uint32", count) >> 1).astype("int32")
        exponent, zero = random.generator.integers(-31, 8, count), integers(random, dtype, count)
        x[:200], x[200:400], multiplier[::3], multiplier[1::7] = (
            -(2**31),
            2**31 - 1,
            2**30,
            2**31 - 1,
        )
        for clamp in (None, (3, 100)):
            found = self.requantized(x, multiplier, exponent, zero, dtype=dtype, clamp=clamp)
            bounds = clamp or (limits.min, limits.max)
            expected = exact.requantize(x, multiplier, exponent, zero, *bounds)
            assert_same_bits(found, expected.astype(dtype))

    @every_backend
    def test_it_rounds_once_and_ties_go_up(self, backend):
        self.use(backend)
        self.assertEqual(self.requantized([1, 2, -2, -6], 2**30, -1).tolist(), [0, 1, 0, -1])

    @every_backend
    def test_the_vectors_of_ruy(self, backend):
        found = exact.vectors("ruy_multiplier_vectors.json")
        self.use(backend)
        x, multiplier, exponent, expected = np.array([list(v.values()) for v in found]).T
        y = self.requantized(x, multiplier, exponent, dtype="int16")
        np.testing.assert_array_equal(y, expected.clip(-(2**15), 2**15 - 1))

    @every_backend
    def test_traced_parameters_are_clamped_and_mapped(self, backend):
        self.use(backend)
        a, b = integers(Random(), "int8", 3, 9), integers(Random(), "uint8", 9, 5)

        def layer(za, zb, multiplier, exponent):
            rule = jg.Requantize(multiplier, exponent, dtype="int16")
            return self.integer_matmul(a, b, a_zero_point=za, b_zero_point=zb, requantize=rule)

        given = np.array([[900, -3, 2**20, 99], [-7, 8, -1, 0], [1, 2, 2**30, -40]])
        meant = np.array([[127, 0, 2**20, 7], [-7, 8, 0, 0], [1, 2, 2**30, -31]])
        for y, (za, zb, *rule) in zip(jax.jit(jax.vmap(layer))(*given.T), meant, strict=True):
            x = exact.integer_matmul(a, b, 0, za, zb)
            np.testing.assert_array_equal(y, exact.requantize(x, *rule, 0, -(2**15), 2**15 - 1))

    def test_from_scale(self):
        rule = jg.Requantize.from_scale([0.5, 1 - 2.0**-33, 0, 2.0**-33, 2.0**-32, 127.5, 0.3])
        self.assertEqual(rule.exponent.tolist(), [0, 1, 0, 0, -31, 7, -1])
        self.assertEqual(
            rule.multiplier.tolist(), [2**30, 2**30, 0, 0, 2**30, 255 * 2**23, 1288490189]
        )


@functools.cache
def onnx_cases():
    from onnx.backend.test.case import node

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import onnx.backend.test.case.node.gemm
        import onnx.backend.test.case.node.matmul
        import onnx.backend.test.case.node.matmulinteger
        import onnx.backend.test.case.node.qlinearmatmul  # noqa: F401
    return node._NodeTestCases


class OnnxTest(backends.BackendTest):
    def cases(self, backend, operator):
        self.use(backend)
        found = [c.data_sets[0] for c in onnx_cases() if c.model.graph.node[0].op_type == operator]
        self.assertNotEmpty(found)
        return found

    @every_backend
    def test_matmul(self, backend):
        for (a, b), (expected,) in self.cases(backend, "MatMul"):
            for stored in (b, jg.pack(b)) if b.ndim > 1 else (b,):
                oracle.assert_close(self.matmul(a, stored), np.asarray(expected))

    @every_backend
    def test_matmul_integer(self, backend):
        for (a, b, za, zb), (expected,) in self.cases(backend, "MatMulInteger"):
            assert_same_bits(self.integer_matmul(a, b, a_zero_point=za, b_zero_point=zb), expected)

    @every_backend
    def test_qlinear_matmul(self, backend):
        for (a, sa, za, b, sb, zb, sy, zy), (expected,) in self.cases(backend, "QLinearMatMul"):
            scale = oracle.wide(sa) * oracle.wide(sb) / oracle.wide(sy)
            rule = jg.Requantize.from_scale(scale, zy, zy.dtype)
            y = self.integer_matmul(a, b, a_zero_point=za, b_zero_point=zb, requantize=rule)
            # ONNX sends ties to the even neighbour.
            real = exact.integer_matmul(a, b, 0, za, zb) * scale
            self.assertEqual(y.dtype, expected.dtype)
            np.testing.assert_array_less(abs(np.int32(y) - expected), 1 + (real % 1 == 0.5))
