"""dot_general against jax.lax and NumPy: types, values, gradients and errors."""

import functools
import warnings

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from hypothesis import strategies as st
from jax import lax

import jax_gemm as jg
from tests.ops.gemm_test import draw
from tests.support import backends, oracle
from tests.support.drawing import examples
from tests.support.oracle import Random, assert_accurate

PLAIN = (((1,), (0,)), ((), ()))
# Of lhs, of rhs, and the preferred one.
NATIVE = (
    ("float32", "float32", None),
    ("bfloat16", "bfloat16", None),
    ("float16", "float16", "float32"),
    ("bfloat16", "float32", None),
    ("float32", "float32", "float64"),
    ("float64", "float64", None),
    ("complex64", "complex64", None),
    ("float32", "complex64", None),
    ("complex128", "complex128", None),
)


@st.composite
def products(choose):
    """An einsum's three subscripts, its sizes, and the dimension numbers that mean the same."""
    batch, k, m, n = (
        list(names[: choose(st.integers(0, 2))]) for names in ("ab", "kl", "mp", "nq")
    )
    lhs, rhs = (choose(st.permutations(batch + k + own)) for own in (m, n))
    sizes = {x: choose(st.sampled_from((2, 3, 1, 5, 9, 0))) for x in batch + k + m + n}
    out = batch + [x for x in lhs if x in m] + [x for x in rhs if x in n]
    numbers = tuple(
        tuple([side.index(x) for x in axes] for side in (lhs, rhs)) for axes in (k, batch)
    )
    return tuple(map("".join, (lhs, rhs, out))), sizes, numbers


def einsum(subscripts, a, b):
    a, b, text = oracle.wide(a), oracle.wide(b), "{},{}->{}".format(*subscripts)
    return np.einsum(text, a, b), np.einsum(text, abs(a), abs(b))


def stock(function, *args):
    """On the CPU, whose dots are exact enough to compare with."""
    with jax.default_device(jax.devices("cpu")[0]):
        return function(*args)


class DotGeneralTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.enable_x64())

    @parameterized.parameters("cpu", "host-nothing", "host-everything", "cuda", "xla")
    def test_any_dimension_numbers(self, backend):
        self.use(backend)

        @examples(50)
        @hypothesis.given(products(), st.sampled_from(NATIVE))
        def check(product, types):
            (lhs, rhs, out), sizes, numbers = product
            a, b = (
                Random(len(x))(*map(sizes.get, x), dtype=t)
                for x, t in zip((lhs, rhs), types, strict=False)
            )

            def with_gradients(dot, a, b):
                y, pull = jax.vjp(lambda a, b: dot(a, b, numbers, None, types[2]), a, b)
                return y, *pull(Random(9)(*y.shape, dtype=y.dtype))

            found = self.run_natively(functools.partial(with_gradients, self.dot_general), a, b)
            theirs = functools.partial(with_gradients, lax.dot_general)
            self.assertEqual(
                [(x.shape, x.dtype) for x in found],
                [(x.shape, x.dtype) for x in jax.eval_shape(theirs, a, b)],
            )
            ct = Random(9)(*found[0].shape, dtype=found[0].dtype)
            assert_accurate(found[0], einsum((lhs, rhs, out), a, b))
            for y, (value, gauge) in zip(
                found[1:],
                (einsum((out, rhs, lhs), ct, b), einsum((out, lhs, rhs), ct, a)),
                strict=True,
            ):
                assert_accurate(y, (value if y.dtype.kind == "c" else value.real, gauge))
            if backend == "cpu" and min(a.itemsize, b.itemsize) > 2:
                oracle.assert_close(found, jax.device_get(stock(jax.jit(theirs), a, b)))

        check()

    @parameterized.parameters(
        ("int8", "int8", None, "cpu"),
        ("uint8", "int8", "int32", "cpu"),
        ("uint8", "uint8", "uint32", "cpu"),
        ("int8", "int8", "int64", "xla"),
        ("int8", "int8", "float32", "xla"),
        ("int32", "int32", None, "xla"),
        ("int16", "float32", None, "xla"),
        ("bool", "bool", None, "xla"),
        ("float8_e4m3fn", "float8_e4m3fn", "float32", "xla"),
        ("float32", "float32", "bfloat16", "cpu"),
    )
    def test_other_dtypes(self, left, right, preferred, backend):
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))
        a, b = draw(Random(), left, 5, 19), draw(Random(1), right, 19, 3)
        ours, theirs = (
            functools.partial(dot, dimension_numbers=PLAIN, preferred_element_type=preferred)
            for dot in (jg.dot_general, lax.dot_general)
        )
        y = ours(a, b)
        self.assertEqual(y.dtype, jax.eval_shape(theirs, a, b).dtype)
        self.assertEqual(jg.explain(ours, a, b)[0].backend, backend)
        if jnp.issubdtype(y.dtype, jnp.floating):
            assert_accurate(y, oracle.matmul(a, b))
        else:
            np.testing.assert_array_equal(y, (np.int64(a) @ np.int64(b)).astype(y.dtype))

    @parameterized.parameters(
        ("float32", "F32_F32_F32", "cpu"),
        ("bfloat16", "BF16_BF16_F32", "cpu"),
        ("float64", "F64_F64_F64", "cpu"),
        ("float32", "DEFAULT", "cpu"),
        ("float32", "BF16_BF16_F32", "xla"),
        ("float32", "F16_F16_F16", "xla"),
    )
    def test_algorithm_presets(self, dtype, name, backend):
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))
        a, b = Random()(5, 19, dtype=dtype), Random(1)(19, 3, dtype=dtype)
        ours, theirs = (
            functools.partial(dot, dimension_numbers=PLAIN, precision=lax.DotAlgorithmPreset[name])
            for dot in (jg.dot_general, lax.dot_general)
        )
        self.assertEqual(jg.explain(ours, a, b)[0].backend, backend)
        if backend == "xla":
            oracle.assert_same_bits(ours(a, b), theirs(a, b))
        else:
            assert_accurate(ours(a, b), oracle.matmul(a, b), dtype)

    def test_the_gradient_of_a_real_result_of_complex_operands(self):
        a, b = Random()(1, 3, dtype="complex64"), Random(1)(3, 1, dtype="complex64")
        with warnings.catch_warnings(action="ignore"):
            found = jax.grad(lambda a: jg.dot_general(a, b, PLAIN, None, "float32").sum())(a)
        np.testing.assert_array_equal(found, b.T)

    def test_weak_types(self):
        weak, strong = jnp.full((2, 2), 1.0), jnp.ones((2, 2), "float32")
        for args in ((weak, weak, PLAIN), (weak, strong, PLAIN), (2.0, 3.0, (((), ()),) * 2)):
            ours, theirs = jg.dot_general(*args), lax.dot_general(*args)
            self.assertEqual(jax.typeof(ours), jax.typeof(theirs))
            np.testing.assert_array_equal(ours, theirs)

    @parameterized.parameters(
        ((((0,), (0,)), ((), ())), {}),
        ((((1,), (0, 1)), ((), ())), {}),
        ((((1,), (0,)), ((1,), (0,))), {}),
        ((((2,), (0,)), ((), ())), {}),
        ((((-1,), (0,)), ((), ())), {}),
        ((((1.0,), (0,)), ((), ())), {}),
        (PLAIN, {"precision": "sloppy"}),
        (PLAIN, {"preferred_element_type": "float33"}),
    )
    def test_it_raises_what_lax_raises(self, numbers, options):
        args = jnp.ones((2, 3)), jnp.ones((3, 4)), numbers
        with self.assertRaises((TypeError, ValueError)) as theirs:
            lax.dot_general(*args, **options)
        with self.assertRaises(type(theirs.exception)) as ours:
            jg.dot_general(*args, **options)
        self.assertEqual(str(ours.exception), str(theirs.exception))

    def test_no_operand_is_transposed(self):
        self.use("cpu")
        a, b = Random()(16, 4, 32, 8), Random(1)(8, 24, 16, 4)
        dot = functools.partial(
            self.dot_general, dimension_numbers=(((0, 3), (2, 0)), ((1,), (3,)))
        )
        compiled = jax.jit(dot).lower(a, b).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 1024)
        assert_accurate(compiled(a, b), einsum(("kbml", "lnkb", "bmn"), a, b))

    def test_explicit_sharding(self):
        self.use("cpu")
        a, b = Random()(8, 4), Random(1)(8, 6)
        numbers = (((0,), (0,)), ((), ()))
        with jax.set_mesh(jax.make_mesh((2,), ("k",), devices=jax.devices("cpu")[:2])):
            split = jax.device_put((a, b), jax.P("k"))
            y = self.dot_general(*split, numbers, out_sharding=jax.P(None, "k"))
            self.assertEqual(jax.typeof(y).sharding.spec, jax.P(None, "k"))
            self.assertRaisesRegex(Exception, "ambiguous", self.dot_general, *split, numbers)
        assert_accurate(y, oracle.matmul(a.T, b))
