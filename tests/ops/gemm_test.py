"""gemm: BLAS's arithmetic, special cases and updates in place, and their transformations."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from scipy.linalg import blas

import jax_gemm as jg
from tests.ops.integer_test import onnx_cases
from tests.support import backends, oracle
from tests.support.oracle import Random, assert_accurate, assert_same_bits
from tests.support.quantized_oracle import integers

# Of the operands and of the result.
TYPES = (
    ("float64", "float64"),
    ("float32", "float32"),
    ("float16", "float16"),
    ("float16", "float32"),
    ("bfloat16", "bfloat16"),
    ("bfloat16", "float32"),
    ("int8", "int32"),
    ("complex64", "complex64"),
    ("complex128", "complex128"),
)
SIZES = (0, 1, 2, 3, 5, 7, 9, 16, 17, 31, 33, 63, 64, 65)
BACKENDS = (*backends.CPU, "host-nothing", "host-everything", "cuda", "xla")


def draw(random, dtype, *shape):
    return integers(random, dtype, *shape) if "int" in dtype else random(*shape, dtype=dtype)


def other_scalars(dtype):
    """An alpha and a beta that are neither 0 nor 1, and that every accumulator holds exactly."""
    if "int" in dtype:
        return -3, 7
    return (0.75 - 0.5j, 1.25 + 2j) if "complex" in dtype else (0.75, -1.25)


def assert_right(found, a, b, c, alpha, beta, bias=None):
    if found.dtype != np.int32:
        return assert_accurate(found, oracle.gemm(a, b, c, alpha, beta, bias))
    exact = alpha * (np.int64(a) @ np.int64(b)) + beta * np.int64(c)
    return assert_same_bits(found, (exact if bias is None else exact + bias).astype("int32"))


class Guarded:
    """A column-major matrix with a leading dimension, amid values that would spoil a result."""

    def __init__(self, matrix, slack):
        rows, cols = matrix.shape
        self.layout = (rows, cols), (1, rows + slack), 3
        guard = 99 if matrix.dtype.kind == "i" else np.nan
        self.buffer = np.full((rows + slack) * cols + 6, guard, matrix.dtype)
        self.places = 3 + np.arange(rows)[:, None] + np.arange(cols) * (rows + slack)
        self.buffer[self.places] = matrix


class BlasTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.enable_x64())

    @parameterized.product(backend=BACKENDS, types=TYPES)
    def test_in_the_manner_of_the_level_3_tester(self, backend, types):
        self.use(backend)
        (dtype, out), shift = types, TYPES.index(types) + BACKENDS.index(backend)
        random = Random(shift)
        scalars = list(itertools.product(*((0, 1, x) for x in other_scalars(dtype))))
        for i in range(4 if backend == "xla" else len(SIZES)):
            m, n, k = (
                SIZES[(i * step + shift * turn) % 14] for step, turn in ((1, 1), (3, 2), (5, 4))
            )
            flips = {"transpose_a": i % 2 == 1, "transpose_b": i % 4 > 1}
            a, b, c = draw(random, dtype, m, k), draw(random, dtype, k, n), draw(random, out, m, n)
            stored = (a.T if flips["transpose_a"] else a, b.T if flips["transpose_b"] else b, c)
            guarded = [Guarded(x, i % 3) for x in stored]

            @jax.jit
            def run(buffers, alpha, beta, guarded=guarded, flips=flips):
                views = [jg.view(x, *g.layout) for x, g in zip(buffers, guarded, strict=True)]
                return self.gemm(*views, alpha=alpha, beta=beta, out=views[2], **flips)

            for alpha, beta in scalars:
                given = np.array([alpha, beta], np.result_type(*other_scalars(dtype)))
                buffer = np.array(run([g.buffer for g in guarded], *given))
                found = buffer[guarded[2].places]
                assert_right(found, a, b, c, alpha, beta)
                buffer[guarded[2].places] = c
                np.testing.assert_array_equal(buffer.view("u1"), guarded[2].buffer.view("u1"))
                if dtype in ("float32", "float64", "complex64", "complex128") and m * n * k:
                    routine = blas.get_blas_funcs("gemm", (a,))
                    theirs = routine(alpha, *stored[:2], beta, c, *flips.values())
                    gauge = oracle.gemm(a, b, c, alpha, beta)[1]
                    assert_accurate(found, (oracle.wide(theirs), gauge))

    @parameterized.product(backend=BACKENDS, types=TYPES[::2] + TYPES[7:8])
    def test_arrays_with_batches_and_a_bias(self, backend, types):
        self.use(backend)
        (dtype, out), random = types, Random()
        a, b = draw(random, dtype, 2, 1, 17, 17), draw(random, dtype, 3, 17, 17)
        bias, (alpha, beta) = draw(random, out, 17), other_scalars(dtype)
        for i, shape in enumerate(((2, 3, 17, 17), (17, 1), (3, 1, 17), ())):
            c, flips = draw(random, out, *shape), {"transpose_a": i % 2, "transpose_b": i > 1}
            stored = [
                oracle.transposed(x) if f else x
                for x, f in zip((a, b), flips.values(), strict=True)
            ]
            y = self.gemm(*stored, c, alpha=alpha, beta=beta, bias=bias, **flips)
            self.assertEqual(y.dtype, out)
            assert_right(y, a, b, c, alpha, beta, bias)

    @parameterized.product(backend=BACKENDS, dtype=("float32", "bfloat16", "float64"))
    def test_the_activation_comes_between_the_bias_and_c(self, backend, dtype):
        self.use(backend)
        a, b, c, bias = (Random()(*s, dtype=dtype) for s in ((9, 8), (8, 70), (9, 70), (70,)))
        for activation, meant in (("gelu", "gelu"), (lambda z: jnp.maximum(z, 0), "relu")):
            y = self.gemm(a, b, c, alpha=-0.5, beta=3, bias=bias, activation=activation)
            assert_accurate(y, oracle.gemm(a, b, c, -0.5, 3, bias, meant), dtype)

    @parameterized.product(backend=BACKENDS, dtype=("float16", "float64", "complex64"))
    def test_what_a_zero_scales_has_no_effect(self, backend, dtype):
        self.use(backend)
        ones, bias = np.ones((40, 40), dtype), np.arange(40).astype(dtype)
        spoilt = np.where(np.eye(40), np.nan, np.inf).astype(dtype)
        for call in (self.gemm, jax.jit(self.gemm)):
            np.testing.assert_array_equal(call(ones, ones, spoilt, alpha=2, beta=0), ones * 80)
            np.testing.assert_array_equal(call(spoilt, spoilt, ones, alpha=0, beta=2), ones * 2)
            y = call(spoilt, spoilt, spoilt, alpha=0, beta=0, bias=bias)
            np.testing.assert_array_equal(y, ones * bias)
            np.testing.assert_array_equal(
                call(ones[:, :0], ones[:0], ones, alpha=np.nan, beta=3), ones * 3
            )
        self.assertTrue(np.isnan(self.gemm(0 * ones, spoilt, alpha=2)).all())

    @parameterized.product(backend=BACKENDS[:-1], dtype=("float32", "float64"), beta=(1, -2))
    def test_a_donated_c_is_updated_in_place(self, backend, dtype, beta):
        self.use(backend)
        a, b, c = (Random()(*s, dtype=dtype) for s in ((20, 600), (600, 20), (20, 20)))
        update = functools.partial(
            self.gemm, beta=beta, config=jg.Config(self.backend, max_workspace=1 << 15)
        )
        donated = jnp.array(c)
        address = donated.unsafe_buffer_pointer()
        y = jax.jit(update, donate_argnums=2)(a, b, donated)
        assert_accurate(y, oracle.gemm(a, b, c, 1, beta))
        self.assertEqual(y.unsafe_buffer_pointer(), address)
        compiled = jax.jit(update, donate_argnums=2).lower(a, b, c).compile()
        self.assertNotRegex(compiled.as_text(), r"f\d+\[20,20\]\S* copy\(")

        kept = jnp.array(c)
        update(a, b, kept).block_until_ready()
        np.testing.assert_array_equal(kept, c)
        y = jax.jit(lambda c: update(c, c, c), donate_argnums=0)(kept)
        assert_accurate(y, oracle.gemm(c, c, c, 1, beta))

    @parameterized.parameters("float32", "int8")
    def test_a_late_refusal_does_not_add_c_twice(self, dtype):
        self.use("host-nothing")
        self.host.configure(self.host.Refuse.remainders, False, 80)
        out, random = "int32" if dtype == "int8" else dtype, Random()
        a, b, c = (
            draw(random, dtype, 135, 16),
            draw(random, dtype, 16, 8),
            draw(random, out, 135, 8),
        )
        y = jg.gemm(a, b, c, beta=2, config=jg.Config("cuda", max_workspace=30_000))
        assert_right(y, a, b, c, 1, 2)
        record = self.record()
        self.assertGreater(record["heuristic"], 1)
        self.assertEqual(record["epilogue kernel"], 0)

    def test_new_scalars_do_not_recompile(self):
        self.use("cpu")
        a = Random()(4, 4)
        self.gemm(a, a, a, alpha=2.0, beta=3.0).block_until_ready()
        with jax.no_tracing():
            y = self.gemm(a, a, a, alpha=5.0, beta=7.0)
        assert_accurate(y, oracle.gemm(a, a, a, 5, 7))
        with jax.enable_x64(False):
            assert_accurate(self.gemm(a, a, alpha=2**40), oracle.gemm(a, a, alpha=2.0**40))

    @parameterized.parameters(*BACKENDS)
    def test_the_cases_of_onnx(self, backend):
        self.use(backend)
        cases = [case for case in onnx_cases() if case.model.graph.node[0].op_type == "Gemm"]
        self.assertNotEmpty(cases)
        for case in cases:
            given = {x.name: x.f or x.i for x in case.model.graph.node[0].attribute}
            names = {"transA": "transpose_a", "transB": "transpose_b"}
            operands, (expected,) = case.data_sets[0]
            y = self.gemm(*operands, **{names.get(name, name): x for name, x in given.items()})
            oracle.assert_close(y, expected, 1e-6)


class BlasTransformTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        random = Random()
        self.args = (
            random(3, 4),
            random(4, 5),
            random(3, 5),
            np.float32(0.5),
            np.float32(-2),
            random(5),
        )

    def layer(self, a, b, c, alpha, beta, bias):
        return self.gemm(a, b, c, alpha=alpha, beta=beta, bias=bias, activation="silu")

    @staticmethod
    def meant(a, b, c, alpha, beta, bias):
        return oracle.value_and_slope("silu", alpha * (a @ b) + bias)[0] + beta * c

    @parameterized.product(backend=backends.ONE_OF_EACH, scalars=((0.5, -2), (0, 0)))
    def test_derivatives(self, backend, scalars):
        self.use(backend)
        args = (*self.args[:3], *np.float32(scalars), self.args[5])
        expected = oracle.jacobian(self.meant, args)
        for mode in (jax.jacfwd, jax.jacrev):
            oracle.assert_close(self.run_natively(mode(self.layer, range(6)), *args), expected)

    def test_a_mixed_second_derivative_where_alpha_is_zero(self):
        self.use("cpu")
        a, b = self.args[:2]
        found = jax.jacfwd(jax.grad(lambda a, alpha: self.gemm(a, b, alpha=alpha).sum()), 1)(a, 0.0)
        oracle.assert_close(found, np.ones((3, 5)) @ b.T)

    def test_what_is_not_read_spoils_no_gradient(self):
        self.use("cpu")
        spoilt = np.full((3, 3), np.nan, "float32")

        def loss(a, b, c, bias, zero):
            return self.gemm(a, b, c, alpha=zero, beta=zero, bias=bias).sum()

        found = jax.grad(loss, range(4))(spoilt, spoilt, spoilt, np.ones(3, "float32"), 0.0)
        oracle.assert_close(found, (*np.zeros((3, 3, 3)), np.full(3, 3.0)))

    def test_linear_transpose(self):
        self.use("cpu")
        a, b, c, alpha, beta, _ = self.args
        found = jax.linear_transpose(lambda a, c: self.gemm(a, b, c, alpha=alpha, beta=beta), a, c)(
            c
        )
        oracle.assert_close(found, (alpha * oracle.wide(c) @ b.T, beta * c))
        (found,) = jax.linear_transpose(lambda alpha: self.gemm(a, b, alpha=alpha), alpha)(c)
        oracle.assert_close(found, np.vdot(oracle.wide(a) @ b, c))

    @parameterized.parameters(range(6))
    def test_vmap_over_each_argument(self, index):
        self.use("cpu")
        stacked = np.stack([self.args[index] * factor for factor in (0, 1, -2)])
        each = [(*self.args[:index], x, *self.args[index + 1 :]) for x in (stacked, *stacked)]
        found = jax.vmap(self.layer, [0 if i == index else None for i in range(6)])(*each[0])
        oracle.assert_close(found, np.stack([self.meant(*args) for args in each[1:]]))

    @parameterized.parameters("Auto", "Explicit")
    def test_c_and_the_bias_are_added_once_when_k_is_split(self, kind):
        self.use("cpu")
        mesh = jax.make_mesh(
            (4,), ("k",), (jax.sharding.AxisType[kind],), devices=jax.devices("cpu")[:4]
        )
        out = {"out_sharding": jax.P()} if kind == "Explicit" else {}
        ones = np.ones((8, 8), "float32")

        def layer(a, b, c):
            into = jg.view(jnp.zeros(65), (8, 8), (1, 8), 1)
            y = self.gemm(a, b, c, alpha=2, beta=3, bias=10 * ones[0], **out)
            return y, self.gemm(a, b, alpha=2, out=into)

        with jax.set_mesh(mesh):
            args = jax.device_put((ones,) * 3, (jax.P(None, "k"), jax.P("k"), jax.P()))
            y, buffer = jax.jit(layer)(*args)
            self.assertNotIn("all-gather", jax.jit(layer).lower(*args).compile().as_text())
        np.testing.assert_array_equal(y, ones * 29)
        self.assertEqual(buffer.tolist(), [0] + [16] * 64)

    def test_as_a_carry_inside_shard_map(self):
        self.use("cpu")
        mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
        c, b = Random()(4, 3), Random(1)(3, 3)

        def steps(c):
            return jax.lax.fori_loop(0, 2, lambda _, c: self.gemm(c, b, c, alpha=2.0), c)

        with jax.set_mesh(mesh):
            y = jax.jit(jax.shard_map(steps, out_specs=jax.P("x")))(jax.device_put(c, jax.P("x")))
        oracle.assert_close(y, c @ np.linalg.matrix_power(2 * oracle.wide(b) + np.eye(3), 2))

    def test_explain_and_export(self):
        self.use("cpu")
        (gemm,) = jg.explain(self.layer, *self.args)
        self.assertEqual(gemm.fused, ("alpha", "beta", "bias", "silu", "residual"))
        export = jax.export.export(
            jax.jit(self.layer), platforms=["cpu"], disabled_checks=jg.disabled_checks()
        )
        loaded = jax.export.deserialize(export(*self.args).serialize())
        oracle.assert_close(loaded.call(*self.args), self.meant(*self.args))


A, INTS, BUFFER = np.ones((2, 2), "float32"), np.ones((2, 2), "int8"), np.ones(8, "float32")
OUT = jg.view(BUFFER, (2, 2), (2, 1))
ERRORS = {
    "k": (lambda: jg.gemm(np.ones((2, 3)), A), ValueError, r"a float32\[2, 3\] has K=3"),
    "c": (lambda: jg.gemm(A, A, BUFFER), ValueError, r"c float32\[8\] does not broadcast"),
    "beta_alone": (lambda: jg.gemm(A, A, beta=2), ValueError, "needs a c"),
    "vector_alpha": (lambda: jg.gemm(A, A, alpha=A[0]), ValueError, "must be a scalar"),
    "complex_alpha": (lambda: jg.gemm(A, A, alpha=1j), TypeError, "product is real"),
    "float_alpha": (lambda: jg.gemm(INTS, INTS, alpha=0.5), TypeError, "must hold integers"),
    "float_c": (lambda: jg.gemm(INTS, INTS, A), TypeError, "must hold integers"),
    "integer_gelu": (lambda: jg.gemm(INTS, INTS, activation="gelu"), TypeError, "only activation"),
    "int16": (lambda: jg.gemm(INTS, np.int16(INTS)), TypeError, "float64, complex64.*int8"),
    "floats_to_int32": (lambda: jg.gemm(A, A, preferred_element_type="int32"), TypeError, "int8"),
    "packed": (lambda: jg.gemm(jg.pack(A), A), TypeError, "a cannot be a Packed"),
    "gated": (lambda: jg.gemm(A, A, bias=jg.Gated(A[0], A[0])), TypeError, "cannot be Gated"),
    "view_in_matmul": (lambda: jg.matmul(OUT, A), TypeError, "Only gemm"),
    "float_function": (lambda: jg.gemm(INTS, INTS, activation=jnp.tanh), TypeError, "cannot hold"),
    "complex_function": (
        lambda: jg.gemm(A, A, activation=lambda z: z * 1j),
        TypeError,
        "cannot hold",
    ),
    "int8_out": (
        lambda: jg.gemm(INTS, INTS, out=OUT.astype("int8")),
        TypeError,
        r"out int8.*unsupported",
    ),
    "array_as_out": (lambda: jg.gemm(A, A, out=A), TypeError, "must be a jax_gemm.view"),
    "out_shape": (lambda: jg.gemm(A[:1], A, out=OUT), ValueError, r"shape.*\[1, 2\]"),
    "out_dtype": (
        lambda: jg.gemm(A, A, out=OUT, preferred_element_type="float16"),
        TypeError,
        "sets the result's dtype",
    ),
    "overlap": (lambda: jg.gemm(A, A, out=jg.view(BUFFER, (2, 2), (1, 1))), ValueError, "overlap"),
    "repeat": (lambda: jg.gemm(A, A, out=jg.view(BUFFER, (2, 2), (0, 1))), ValueError, "overlap"),
    "past_the_end": (lambda: jg.view(BUFFER, (2, 2), (7, 1)), ValueError, "element 0 to 8"),
    "before": (lambda: jg.view(BUFFER, (2, 2), (-2, 1), 1), ValueError, "element -1 to 2"),
    "matrix": (lambda: jg.view(A, (2, 2), (2, 1)), ValueError, "1-D buffer"),
    "ranks": (lambda: jg.view(BUFFER, (2, 2), (1,)), ValueError, "one stride for each"),
    "traced": (lambda: jax.jit(lambda i: jg.view(BUFFER, (2,), (1,), i))(0), TypeError, "traced"),
    "cut_buffer": (
        lambda: jg.gemm(jax.tree.map(lambda x: x[:3], OUT), A),
        ValueError,
        "outside buffer",
    ),
}


class BlasErrorTest(parameterized.TestCase):
    @parameterized.named_parameters((name, *case) for name, case in ERRORS.items())
    def test_bad_input(self, call, kind, message):
        self.assertRaisesRegex(kind, message, call)
