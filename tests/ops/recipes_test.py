"""Training in 8 bits: each of a step's three products against the oracle, on every back end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.support import backends, oracle, recipe_oracle
from tests.support.oracle import assert_accurate
from tests.support.recipe_oracle import RECIPES, assert_rounded_alike

GROUPED = ("cpu", "host-sm80", "cuda", "xla")


def uneven(random, *shape, dtype="float32"):
    """Its rows and columns differ so much in size that a wrongly shared scale changes values."""
    rows, columns = (2.0 ** random.generator.integers(-9, 1, n) for n in shape[-2:])
    return (random(*shape) * rows[:, None] * columns).astype(jnp.dtype(dtype))


def step(fn, *args):
    """The result and all gradients. The last argument is the result's cotangent."""
    y, pull_back = jax.vjp(fn, *args[:-1])
    return y, *pull_back(args[-1])


class RecipeTest(backends.BackendTest):
    def assert_accurate(self, actual, expected):
        # A GPU sums products of fp8 with ten bits fewer.
        is_coarse = self.backend == "cuda" and backends.gpu() is not None
        assert_accurate(actual, expected, threshold=16 * 2**10 if is_coarse else 16)

    @parameterized.product(backend=backends.ENCODED, recipe=RECIPES)
    def test_a_step_of_a_layer(self, backend, recipe):
        self.use(backend)
        random = oracle.Random()
        m, k, n = (67, 45, 35) if backend.startswith("host") else (135, 150, 133)
        x, w, dy, bias = uneven(random, m, k), uneven(random, k, n), uneven(random, m, n), random(n)
        layer = functools.partial(self.matmul, recipe=recipe)
        y, dx, dw, dbias = self.run_natively(functools.partial(step, layer), x, w, bias, dy)
        self.assert_accurate(y, recipe_oracle.matmul(x, w, recipe, bias))
        for found, expected in zip(
            (dx, dw), recipe_oracle.gradients(x, w, dy, recipe), strict=True
        ):
            self.assert_accurate(found, expected)
        assert_accurate(dbias, oracle.matmul(np.ones(m), dy))

    @parameterized.parameters(
        ("fp8", "bfloat16", (3, 40, 600)),
        ("fp8_block", "float16", (4, 64, 1100)),
        ("mxfp8", "bfloat16", (2, 64, 70)),
        ("mxfp8", "float32", (3, 5, 7, 33)),
        ("int8", "bfloat16", (2, 100, 1100)),
    )
    def test_leading_axes_are_one_axis_of_tokens(self, recipe, dtype, shape):
        self.use("cpu")
        random = oracle.Random()
        x, w = uneven(random, *shape, dtype=dtype), uneven(random, 20, shape[-1], dtype=dtype)
        dy = uneven(random, *shape[:-1], 20, dtype=dtype)
        layer = functools.partial(self.matmul, transpose_b=True, recipe=recipe)
        y, dx, dw = self.run_natively(functools.partial(step, layer), x, w, dy)
        assert_accurate(y, recipe_oracle.matmul(x, w.T, recipe), dtype)
        expected = recipe_oracle.gradients(x, w.T, dy, recipe)
        assert_accurate(dx, expected[0], dtype)
        assert_accurate(dw.T, expected[1], dtype)

    @parameterized.product(backend=backends.ONE_OF_EACH, recipe=("int8", "mxfp8"))
    def test_a_gated_epilogue_with_a_residual(self, backend, recipe):
        self.use(backend)
        random = oracle.Random()
        x, residual = random(9, 40), random(9, 33)
        w, bias = random.maybe_gated(True, 40, 33), random.maybe_gated(True, 33)
        layer = functools.partial(self.matmul, activation="silu", recipe=recipe)
        y = self.run_natively(functools.partial(layer, residual=residual), x, w, bias)
        self.assert_accurate(y, recipe_oracle.matmul(x, w, recipe, bias, "silu", residual))

    def test_the_callers_own_activation(self):
        self.use("cpu")
        random = oracle.Random()
        x, w = random(9, 40), random(40, 33)
        y = self.matmul(x, w, activation=jnp.negative, recipe="fp8")
        assert_accurate(-y, recipe_oracle.matmul(x, w, "fp8"))

    @parameterized.product(
        [
            {"recipe": "fp8", "gated": False},
            {"recipe": "fp8_block", "gated": True},
            {"recipe": "mxfp8", "gated": False},
            {"recipe": "int8", "gated": True},
        ],
        backend=backends.ONE_OF_EACH,
    )
    def test_mlp(self, backend, recipe, gated):
        self.use(backend)
        random = oracle.Random()
        x, w_out, dy = random(48, 24), random(40, 20), random(48, 20)
        w_in, b_in = random.maybe_gated(gated, 24, 40, scale=0.2), random.maybe_gated(gated, 40)

        def block(x, w_in, b_in, w_out):
            return self.mlp(x, w_in, b_in, w_out, None, activation="gelu", recipe=recipe)

        run, args = functools.partial(step, block), (x, w_in, b_in, w_out, dy)
        expected = recipe_oracle.mlp(x, *map(oracle.parts, args[1:3]), w_out, dy, recipe, "gelu")
        assert_rounded_alike(self.run_natively(run, *args), expected)
        if backend == "cpu":
            self.assertEqual(
                sum({"dact", "dbias"} <= {*x.fused} for x in jg.explain(run, *args)), 1
            )

    @parameterized.product(backend=(*GROUPED, backends.RAGGED_DOT), recipe=RECIPES)
    def test_groups_begin_their_blocks_anew_and_other_rows_count_for_nothing(self, backend, recipe):
        self.use(backend)
        random = oracle.Random()
        sizes = np.array([7, 131, 0, 33, 5])
        x, w, dy = uneven(random, 180, 20), uneven(random, 3, 20, 24), uneven(random, 180, 24)
        x[:7], x[171:], dy[:7], dy[171:] = np.nan, 1e9, 1e9, np.inf
        # On a CPU, lax's product would spread an empty group's NaN.
        w[1] = 1e9 if backend == backends.RAGGED_DOT else np.nan

        def run(x, w, sizes, dy):
            layer = functools.partial(self.ragged_dot, group_offset=1, recipe=recipe)
            return step(lambda x, w: layer(x, w, sizes), x, w, dy)

        found = jax.jit(run)(x, w, sizes, dy)
        for got, want in zip(found, recipe_oracle.ragged(x, w, sizes, dy, recipe, 1), strict=True):
            self.assert_accurate(got, want)

    @parameterized.product(backend=("cpu", "cuda", "xla"), recipe=RECIPES)
    def test_moe(self, backend, recipe):
        self.use(backend)
        random = oracle.Random()
        sizes = np.array([150, 0, 50])
        x, w_out, dy = random(200, 16), random(3, 24, 20), random(200, 20)
        w_in, b_in = random.maybe_gated(True, 3, 16, 24, scale=0.3), random.maybe_gated(True, 3, 24)
        ids = np.repeat(np.arange(3), sizes)[:, None]

        def block(x, w_in, b_in, w_out):
            return self.moe(x, w_in, w_out, ids, np.ones(ids.shape), b_in=b_in, recipe=recipe)

        run, args = functools.partial(step, block), (x, w_in, b_in, w_out, dy)
        first_layer = map(oracle.parts, (w_in, b_in))
        expected = recipe_oracle.mlp(x, *first_layer, w_out, dy, recipe, "silu", sizes)
        assert_rounded_alike(jax.jit(run)(*args), expected)
        if backend == "cpu":
            reasons = [product.reason for product in jg.explain(run, *args)]
            # The two gradients of the bias come from unquantised values.
            self.assertCountEqual(reasons, [f"requested; recipe {recipe}"] * 8 + ["requested"] * 2)

    @parameterized.product(backend=("cpu", "xla"), recipe=RECIPES, bad=(np.nan, np.inf))
    def test_what_is_not_finite_spoils_all_that_shares_its_scale(self, backend, recipe, bad):
        self.use(backend)
        random = oracle.Random()
        x, w, dy = random(40, 70), random(70, 9), random(40, 9)
        x[3, 50], x[5] = bad, 0
        layer = functools.partial(self.matmul, recipe=recipe)
        y, dx, dw = jax.jit(functools.partial(step, layer))(x, w, dy)
        self.assertTrue(np.isnan(y[3]).all() and np.isnan(dw[50]).all())
        expected = recipe_oracle.matmul(x, w, recipe), *recipe_oracle.gradients(x, w, dy, recipe)
        for got, want in zip((y, dx, dw), expected, strict=True):
            assert_accurate(got, want)

    @parameterized.parameters("cpu", "xla")
    def test_a_long_sum_of_int8_does_not_wrap_around(self, backend):
        self.use(backend)
        x = np.ones((2, 140_000), np.float32)
        y = self.matmul(x, x, transpose_b=True, recipe="int8")
        np.testing.assert_allclose(y, 140_000, rtol=1e-3)

    @parameterized.parameters(
        ("fp8", (5,), (5, 3)),
        ("mxfp8", (4, 5), (5,)),
        ("int8", (5,), (5,)),
        ("fp8_block", (0, 5), (5, 3)),
        ("int8", (4, 0), (0, 3)),
    )
    def test_vectors_and_empty_operands(self, recipe, x_shape, w_shape):
        self.use("cpu")
        random = oracle.Random()
        x, w = random(*x_shape), random(*w_shape)
        dy = random(*(x @ w).shape)
        found = jax.jit(functools.partial(step, functools.partial(self.matmul, recipe=recipe)))(
            x, w, dy
        )
        rows, columns = np.atleast_2d(x), w if w.ndim == 2 else w[:, None]
        cts = dy.reshape(len(rows), columns.shape[1])
        if 0 in x.shape:
            expected = [(np.zeros(part.shape),) * 2 for part in found]
        else:
            y = recipe_oracle.matmul(rows, columns, recipe)
            expected = y, *recipe_oracle.gradients(rows, columns, cts, recipe)
        for got, (value, gauge) in zip(found, expected, strict=True):
            assert_accurate(got, (value.reshape(got.shape), gauge.reshape(got.shape)))

    @parameterized.parameters(*RECIPES)
    def test_dot_general_with_summed_axes_in_any_order(self, recipe):
        self.use("cpu")
        random = oracle.Random()
        x, w, dy = uneven(random, 30, 48), uneven(random, 48, 20), uneven(random, 30, 20)

        def layer(x, w):
            lhs, rhs = x.reshape(30, 4, 12).transpose(1, 0, 2), w.reshape(4, 12, 20).T
            return self.dot_general(lhs, rhs, (((0, 2), (2, 1)), ((), ())), recipe=recipe)

        y, _, dw = jax.jit(functools.partial(step, layer))(x, w, dy)
        assert_accurate(y, recipe_oracle.matmul(x, w, recipe))
        assert_accurate(dw, recipe_oracle.gradients(x, w, dy, recipe)[1])

    def test_an_exported_step(self):
        self.use("cpu")
        random = oracle.Random()
        x, w, dy = random(50, 40), random(40, 8), random(50, 8)
        run = functools.partial(step, functools.partial(self.matmul, recipe="mxfp8"))
        specs = jax.export.symbolic_args_specs((x, w, dy), ("m, _", None, "m, _"))
        exported = jax.export.export(jax.jit(run), disabled_checks=jg.disabled_checks())(*specs)
        _, dx, dw = exported.call(x, w, dy)
        for got, want in zip((dx, dw), recipe_oracle.gradients(x, w, dy, "mxfp8"), strict=True):
            assert_accurate(got, want)


class ErrorTest(parameterized.TestCase):
    X, EXPERTS, IDS = (
        np.ones((4, 4), "float32"),
        np.ones((1, 4, 4), "float32"),
        np.zeros((4, 1), int),
    )
    DIMS = (((1,), (0,)), ((), ()))

    def calls(self, x, w, experts):
        yield functools.partial(jg.matmul, x, w)
        yield functools.partial(jg.mlp, x, self.X, None, w, None)
        yield functools.partial(jg.dot_general, x, w, self.DIMS)
        yield functools.partial(jg.ragged_dot, x, experts, [4])
        yield functools.partial(jg.moe, x, experts, self.EXPERTS, self.IDS, self.IDS + 1.0)

    @parameterized.parameters("fp4", "FP8", True, (["fp8"],))
    def test_an_unknown_recipe(self, recipe):
        for call in (
            *self.calls(self.X, self.X, self.EXPERTS),
            functools.partial(jg.accelerate, abs),
        ):
            with self.assertRaisesRegex(ValueError, "unknown recipe.*'fp8', 'fp8_block'"):
                call(recipe=recipe)

    def test_operands_that_are_quantised_or_packed(self):
        stored = functools.partial(jg.quantize, dtype=jnp.int8)
        for operands in (
            (self.X, stored(self.X), stored(self.EXPERTS)),
            (self.X, jg.pack(self.X), jg.pack(self.EXPERTS)),
            (stored(self.X, axis=-1), self.X, self.EXPERTS),
        ):
            for call in self.calls(*operands):
                with self.assertRaisesRegex(
                    TypeError, r"\[4, 4\]|4, 4\].*already. Pass the floats"
                ):
                    call(recipe="int8")
        with self.assertRaisesRegex(TypeError, "int8.*already"):
            jg.matmul(*[self.X.astype("int8")] * 2, recipe="int8")

    @parameterized.parameters("float64", "complex64")
    def test_wide_operands(self, dtype):
        with jax.enable_x64():
            x, experts = self.X.astype(dtype), self.EXPERTS.astype(dtype)
            for call in self.calls(x, x, experts):
                with self.assertRaisesRegex(TypeError, f"is in {dtype}. Convert"):
                    call(recipe="fp8")
