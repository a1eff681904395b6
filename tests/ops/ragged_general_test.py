"""The drop-in for lax.ragged_dot_general."""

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
from tests.support import backends, oracle
from tests.support.drawing import examples
from tests.support.oracle import Random

Numbers = lax.RaggedDotDimensionNumbers
ROWS = Numbers((([1], [1]), ([], [])), [0], [0])
STEPS = Numbers((([0], [0]), ([], [])), [0], [])
GROUPS = 3


def random_problem(choose, mode):
    """Einsum subscripts for lhs, rhs, the membership of the groups and the result."""
    batch, m, k, n = (
        choose.sample(letters, choose.randint(int(kind == mode), 2))
        for kind, letters in (("batch", "ab"), ("m", "cd"), ("k", "ef"), ("n", "hi"))
    )
    lhs, rhs = batch + m + k, batch + k + n + ["g"] * (mode == "m")
    choose.shuffle(lhs), choose.shuffle(rhs)
    m, n = [x for x in lhs if x in m], [x for x in rhs if x in n]
    kind = {"batch": batch, "m": m, "k": k}[mode]
    ragged = choose.choice(kind)
    leading = (batch if mode != "batch" else []) + kind[: kind.index(ragged)]
    leading = leading if choose.random() < 0.6 else []
    numbers = Numbers(
        [[[side.index(x) for x in axes] for side in (lhs, rhs)] for axes in (k, batch)],
        [lhs.index(ragged)],
        [rhs.index("g")] if mode == "m" else [],
    )
    out = ["g"] * (mode == "k") + batch + m + n
    return numbers, *map("".join, (lhs, rhs, [*leading, "g", ragged], out))


def stock(*args):
    """On the CPU, because XLA fails on a GPU for several of these."""
    with jax.default_device(jax.devices("cpu")[0]):
        return lax.ragged_dot_general(*map(np.asarray, args[:3]), *args[3:])


class RaggedGeneralTest(backends.BackendTest):
    @parameterized.product(
        backend=("cpu", "host-sm80", "cuda", "xla", backends.RAGGED_DOT), mode=("m", "k", "batch")
    )
    def test_any_dimension_numbers(self, backend, mode):
        if (backend, mode) == (backends.RAGGED_DOT, "batch"):
            self.skipTest("a ragged batch is a dense product")
        self.use(backend)

        @examples(4 if self.backend == "xla" else 15)
        @hypothesis.given(st.randoms(use_true_random=True))
        def check(choose):
            numbers, *subscripts = random_problem(choose, mode)
            extent = {x: choose.randint(1, 4) for x in "abcdefhi"}
            extent.update({"g": GROUPS, subscripts[2][-1]: 9})
            shapes = [[extent[x] for x in axes] for axes in subscripts]
            random = Random(choose.getrandbits(32))
            lhs, rhs, ct = (random(*shapes[i]) for i in (0, 1, 3))
            sizes = random.generator.integers(0, 4, shapes[2][:-1])
            ends = sizes.cumsum(-1)[..., None]
            member = (ends - sizes[..., None] <= np.arange(9)) & (np.arange(9) < ends)
            tensors = [lhs, rhs, np.ones(shapes[2]) / GROUPS if mode == "batch" else member, ct]

            def expected(missing):
                given = [i for i in range(4) if i != missing]
                formula = f"{','.join(subscripts[i] for i in given)}->{subscripts[missing]}"
                return np.einsum(formula, *(oracle.wide(tensors[i]) for i in given))

            def run(lhs, rhs, sizes, ct):
                y, pull = jax.vjp(
                    lambda *xs: self.ragged_dot_general(*xs, sizes, numbers), lhs, rhs
                )
                return y, *pull(ct)

            found = self.run_natively(run, lhs, rhs, sizes, ct)
            oracle.assert_close(found, [expected(i) for i in (3, 0, 1)])
            oracle.assert_close(stock(lhs, rhs, sizes, numbers), expected(3))

        check()

    @parameterized.parameters(
        ("bfloat16", "bfloat16", None),
        ("bfloat16", "bfloat16", "float32"),
        ("float16", "float32", None),
        ("float32", "bfloat16", "float32"),
        ("complex64", "complex64", None),
        ("int8", "int8", None),
        ("int8", "int8", "int32"),
        ("int8", "int8", "float32"),
        ("int32", "int32", None),
        ("int32", "int32", "float32"),
        ("uint32", "int32", None),
        ("int32", "float32", None),
        ("bool", "bool", None),
        ("float8_e4m3fn", "float8_e4m3fn", "bfloat16"),
    )
    def test_result_types_are_those_of_lax(self, lhs_dtype, rhs_dtype, preferred):
        self.enter_context(warnings.catch_warnings(action="error", category=UserWarning))
        integers, sizes = np.random.default_rng(0).integers, np.array([2, 0, 3])
        lhs = jnp.asarray(integers(0, 3, (6, 4)), lhs_dtype)
        for numbers, shape in ((ROWS, (3, 4, 5)), (STEPS, (6, 5))):
            args = (
                lhs,
                jnp.asarray(integers(0, 3, shape), rhs_dtype),
                sizes,
                numbers,
                None,
                preferred,
            )
            found, expected = jg.ragged_dot_general(*args), stock(*args)
            self.assertEqual(found.dtype, expected.dtype)
            np.testing.assert_array_equal(found, expected)

    @parameterized.parameters(
        ((6, 4), (3, 5, 5), (3,), ROWS),
        ((6, 4), (2, 4, 5), (3,), ROWS),
        ((6, 4), (3, 4, 5), (), ROWS),
        ((6, 4), (3, 4, 5), (2, 3), ROWS),
        ((6, 4), (3, 4, 5), (3,), Numbers((([1], [1]), ([], [])), [2], [0])),
        ((6, 4), (3, 4, 5), (3,), Numbers((([1], [1]), ([], [])), [0, 1], [0])),
        ((6, 4), (3, 4, 5), (3,), Numbers((([1], [1]), ([], [])), [0], [])),
        ((6, 4), (3, 4, 5), (3,), Numbers((([1], [1]), ([], [])), [1], [0])),
    )
    def test_errors_are_those_of_lax(self, lhs, rhs, sizes, numbers):
        args = (jnp.ones(lhs), jnp.ones(rhs), jnp.ones(sizes, int), numbers)
        with self.assertRaises(Exception) as stock:
            lax.ragged_dot_general(*args)
        with self.assertRaises(type(stock.exception)) as ours:
            jg.ragged_dot_general(*args)
        self.assertEqual(str(ours.exception), str(stock.exception))

    def test_group_offset(self):
        x, w, sizes = Random()(9, 4), Random()(2, 4, 5), np.array([2, 3, 1, 2])
        y = jg.ragged_dot_general(x, w, sizes, ROWS, "highest", group_offset=np.int32(1))
        oracle.assert_accurate(y, oracle.ragged_dot(x, w, sizes, offset=1))
        with self.assertRaisesRegex(NotImplementedError, "group dimension in rhs"):
            jg.ragged_dot_general(x, x, sizes, STEPS, group_offset=np.int32(1))

    def test_concrete_sizes_are_checked(self):
        call = functools.partial(jg.ragged_dot_general, jnp.ones((6, 2)), jnp.ones((6, 2)))
        with self.assertRaisesRegex(ValueError, "sums to 7, but there are only 6"):
            call(jnp.array([3, 4]), STEPS)
