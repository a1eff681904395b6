"""The values of matmul, matmul_aux, matmul_dact and mlp, on every back end."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.oracle import ACTIVATIONS, DTYPES, Random, assert_accurate

every_backend = parameterized.parameters(*backends.ALL)


class MatmulTest(backends.BackendTest):
    def check(self, x, w, bias=None, activation=None, residual=None, transpose_b=False, dtype=None):
        y = self.matmul(
            x,
            oracle.transposed(w) if transpose_b else w,
            bias,
            activation=activation,
            residual=residual,
            transpose_b=transpose_b,
            preferred_element_type=dtype,
        )
        expected_dtype = dtype or jnp.result_type(x, *jax.tree.leaves(w))
        assert_accurate(y, oracle.matmul(x, w, bias, activation, residual), expected_dtype)

    @parameterized.product(backend=backends.ALL, dtype=DTYPES)
    def test_epilogues(self, backend, dtype):
        self.use(backend)
        random = functools.partial(Random().maybe_gated, dtype=dtype)
        for i, (activation, gated) in enumerate(itertools.product(ACTIVATIONS, (False, True))):
            m, k, n = (19, 3)[i % 3 == 2], 37, 75
            x, w = random(False, m, k), random(gated, k, n, scale=0.3)
            self.check(x, w, random(gated, n), activation, transpose_b=i % 4 < 2)
            self.check(x, w, None, activation, random(False, m, n), transpose_b=i % 4 >= 2)

    @parameterized.product(backend=backends.NATIVE, dtype=DTYPES, transpose_b=(False, True))
    def test_edges_of_every_block(self, backend, dtype, transpose_b):
        self.use(backend)
        random = functools.partial(Random(), dtype=dtype)
        rows = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 63, 64, 65, 97)
        depths = (1, 3, 4, 7, 8, 9, 15, 16, 17, 511, 512, 513, 1025, 33, 2, 5)
        columns = (1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 129, 257)
        # Every size occurs, with partners that differ between the dtypes and the layouts.
        shift = 2 * DTYPES.index(dtype) + transpose_b
        for i, n in enumerate(columns):
            m, k = rows[(i + 3 * shift) % 16], depths[(5 * i + shift) % 16]
            self.check(random(m, k), random(k, n), random(n), transpose_b=transpose_b)

    @parameterized.product(
        backend=(*backends.CPU, "cuda"),
        shape=((1100, 530, 70), (2, 9000, 150), (5, 700, 3500), (200, 1100, 300), (3000, 600, 2)),
    )
    def test_several_tiles_passes_and_chunks(self, backend, shape):
        self.use(backend)
        m, k, n = shape
        for dtype, gated, transpose_b in (
            ("float32", False, False),
            ("float32", True, True),
            ("bfloat16", True, False),
            ("float16", False, True),
        ):
            random = functools.partial(Random().maybe_gated, dtype=dtype)
            x, w = random(False, m, k), random(gated, k, n, scale=k**-0.5)
            self.check(x, w, random(gated, n), "silu", random(False, m, n), transpose_b)

    @every_backend
    def test_batch_dimensions_broadcast(self, backend):
        self.use(backend)
        random = Random()
        for i, (x_shape, w_shape) in enumerate(
            [
                ((3, 1, 5, 7), (1, 4, 7, 9)),
                ((1, 4, 5, 7), (3, 1, 7, 9)),
                ((2, 3, 5, 7), (7, 9)),
                ((5, 7), (2, 3, 7, 9)),
                ((4, 5, 7), (3, 1, 7, 9)),
                ((2, 1, 3, 5, 7), (4, 3, 7, 9)),
                ((1, 1, 7), (1, 7, 1)),
                ((6, 1, 7), (6, 7, 1)),
                ((7,), (3, 7, 9)),
                ((3, 5, 7), (7,)),
                ((7,), (7, 9)),
                ((7,), (7,)),
            ]
        ):
            is_matrix = len(w_shape) > 1
            bias = random(*w_shape[-1:] * is_matrix)
            self.check(random(*x_shape), random(*w_shape), bias, transpose_b=is_matrix and i % 2)

    @every_backend
    def test_bias_and_residual_broadcast(self, backend):
        self.use(backend)
        random = Random()
        x, w = random(3, 8, 5), random(5, 8)  # A square result hides no mix-up of axes.
        for shape in ((8,), (1, 8), (3, 1, 8), (1, 1, 8)):
            self.check(x, w, random(*shape), "relu")
        for shape in ((), (8,), (8, 1), (8, 8), (3, 1, 1), (3, 1, 8), (3, 8, 8)):
            self.check(x, w, random(8), residual=random(*shape))
        up = random(8)
        y = self.matmul(x, jg.Gated(w, w), jg.Gated(None, up))
        assert_accurate(y, oracle.matmul(x, jg.Gated(w, w), jg.Gated(np.zeros(8), up)))

    @parameterized.parameters("cpu", "host-nothing")
    def test_no_operand_is_copied(self, backend):
        self.use(backend)
        x, w = Random()(3, 1, 64, 128), Random()(1, 4, 96, 128)
        config = jg.Config(backend=self.backend, max_workspace=0)
        fn = functools.partial(jg.matmul, transpose_b=True, config=config)
        self.assertLess(
            jax.jit(fn).lower(x, w).compile().memory_analysis().temp_size_in_bytes, 1024
        )
        assert_accurate(fn(x, w), oracle.matmul(x, oracle.transposed(w)))

    @every_backend
    def test_mixed_dtypes(self, backend):
        self.use(backend)
        random = Random()
        for x, w, bias, residual, out in (
            ("bfloat16", "bfloat16", "float32", "float32", None),
            ("bfloat16", "bfloat16", "bfloat16", "float16", "float32"),
            ("float16", "float16", "float32", "float32", "float32"),
            ("float16", "float16", "int32", "bfloat16", "bfloat16"),
            ("float32", "bfloat16", "float16", "float32", None),
            ("float16", "bfloat16", "float32", "float16", None),
            ("float32", "float32", "float32", "float32", "bfloat16"),
            ("int32", "bfloat16", "bfloat16", "bfloat16", None),
        ):
            for m in (2, 21):
                operands = random(m, 40, dtype=x), random(40, 48, dtype=w), random(48, dtype=bias)
                self.check(*operands, None, random(m, 48, dtype=residual), dtype=out)

    @every_backend
    def test_zero_sized_dimensions(self, backend):
        self.use(backend)
        random = Random()
        for x_shape, w_shape in (
            ((0, 5), (5, 3)),
            ((4, 5), (5, 0)),
            ((4, 0), (0, 3)),
            ((20, 0), (0, 70)),
            ((0, 4, 5), (1, 5, 3)),
            ((0,), (0, 3)),
        ):
            x, w, n = random(*x_shape), random(*w_shape), w_shape[-1]
            self.check(x, w, random(n), "gelu", random(n))
            dy = random(*(x @ w).shape)
            z = random(*(dy @ np.swapaxes(w, -1, -2)).shape)
            dz, dbias = self.matmul_dact(dy, w, z, activation="silu")
            expected = oracle.matmul_dact(dy, w, z, "silu")
            assert_accurate(dz, expected[0][0])
            assert_accurate(dbias, expected[1][0])

    @parameterized.product(backend=backends.ALL, dtype=DTYPES)
    def test_nan_and_inf_stay_where_they_belong(self, backend, dtype):
        self.use(backend)
        random = functools.partial(Random(), dtype=dtype)
        for m, activation in zip(itertools.cycle((4, 13)), ACTIVATIONS):
            x, w = random(m, 21), random(21, 40)
            x[1, 3], x[2, :], w[20, 35], w[0, 7] = np.nan, 0, np.inf, np.nan
            self.check(x, w, random(40), activation, transpose_b=m == 4)

    @every_backend
    def test_float16_overflows_only_when_it_is_stored(self, backend):
        self.use(backend)
        x = np.array([[200, 200, -200], [200, 200, 200]], np.float16)
        y = self.matmul(x, np.full((3, 1), 200, np.float16))
        self.assertEqual(y.tolist(), [[40000], [np.inf]])

    @parameterized.product(backend=backends.ALL, dtype=DTYPES)
    def test_same_sign_operands_are_summed_in_float32(self, backend, dtype):
        self.use(backend)
        for m in (1, 10):
            y = self.matmul(
                np.ones((m, 4096), jnp.dtype(dtype)), np.ones((4096, 3), jnp.dtype(dtype))
            )
            np.testing.assert_array_equal(oracle.wide(y), np.full((m, 3), 4096))

    @parameterized.product(backend=backends.CPU, dtype=("bfloat16", "float16"))
    def test_conversions_are_exact_for_every_16_bit_value(self, backend, dtype):
        self.use(backend)
        dtype = jnp.dtype(dtype)
        one = np.ones((1, 1), np.float32)
        values = np.arange(2**16, dtype=np.uint16).view(dtype)
        with np.errstate(invalid="ignore"):
            floats = values.astype(np.float32)
            flushed = np.where(abs(floats) < 2.0**-126, 0, floats)
        np.testing.assert_array_equal(self.matmul(one, values[None])[0], flushed)
        # The midpoints between neighbours, and one step to either side of those.
        ordered = np.unique(flushed[np.isfinite(flushed)]).astype(np.float64)
        ties = ((ordered[1:] + ordered[:-1]) / 2).astype(np.float32)
        probes = np.concatenate(
            [ties, *(np.nextafter(ties, np.float32(to)) for to in (np.inf, -np.inf))]
        )
        probes = np.append(probes[abs(probes) >= 2.0**-126], np.float32([65520, 3.4e38, np.nan]))
        narrowed = self.matmul(one, probes[None], preferred_element_type=dtype)[0]
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(oracle.wide(narrowed), oracle.wide(probes.astype(dtype)))

    @parameterized.product(backend=backends.ALL, activation=ACTIVATIONS[1:])
    def test_activations_over_the_whole_range(self, backend, activation):
        self.use(backend)
        large = np.geomspace(1e-30, 3.4e38, 300)
        z = np.concatenate([np.linspace(-20, 20, 1601), large, -large, [-0.5, 1.25, -87.2, -104]])
        z = z.astype(np.float32)[None]
        value, slope = oracle.value_and_slope(activation, oracle.wide(z))
        y = self.matmul(np.ones((1, 1), np.float32), z, activation=activation)
        np.testing.assert_allclose(y, value, rtol=1e-5, atol=1e-6)
        ones = np.ones((1, 1), np.float32), np.ones((z.size, 1), np.float32)
        dz, _ = self.matmul_dact(*ones, z, activation=activation)
        np.testing.assert_allclose(dz, slope, rtol=1e-5, atol=1e-6)
        grad = jax.grad(lambda z: self.matmul(ones[0], z, activation=activation).sum())(z)
        np.testing.assert_allclose(grad, slope, rtol=1e-5, atol=1e-6)

    @every_backend
    def test_gelu_is_the_tanh_form(self, backend):
        self.use(backend)
        y = self.matmul(np.float32([-3]), np.float32([1]), activation=jax.nn.gelu)
        self.assertAlmostEqual(float(y), -0.0036374, delta=1e-6)

    @parameterized.product(backend=backends.ALL, dtype=DTYPES)
    def test_aux_and_dact(self, backend, dtype):
        self.use(backend)
        random = functools.partial(Random().maybe_gated, dtype=dtype)
        for i, (activation, gated) in enumerate(itertools.product(ACTIVATIONS, (False, True))):
            rows, transpose_b = ((2, 9), (3,), (70,))[i % 3], i % 4 < 2
            stored = oracle.transposed if transpose_b else lambda w: w
            options = {"activation": activation, "transpose_b": transpose_b}
            x, w, bias = (
                random(False, *rows, 11),
                random(gated, 11, 72, scale=0.4),
                random(gated, 72),
            )
            y, z = self.matmul_aux(x, stored(w), bias, **options)
            assert_accurate(y, oracle.matmul(x, w, bias, activation), dtype)
            self.assertEqual(isinstance(z, jg.Gated), gated)
            for part, expected in zip(
                jax.tree.leaves(z), oracle.preactivations(x, w, bias), strict=True
            ):
                assert_accurate(part, expected, dtype)

            dy, w_next = random(False, *rows, 13), random(False, 72, 13)
            self.check_dact(
                self.matmul_dact(dy, stored(w_next), z, **options), dy, w_next, z, activation
            )

    def check_dact(self, results, dy, w, z, activation):
        expected = oracle.matmul_dact(dy, w, z, activation)
        for found, parts, dtype in zip(results, expected, (dy.dtype, "float32"), strict=True):
            for part, pair in zip(jax.tree.leaves(found), parts, strict=True):
                assert_accurate(part, pair, dtype)

    @parameterized.product(backend=backends.ALL, gated=(False, True))
    def test_dbias_sums_many_rows_and_batches(self, backend, gated):
        self.use(backend)
        random = Random()
        for dy_shape, w_shape in (((700, 9), (70, 9)), ((3, 2, 150, 9), (3, 1, 20, 9))):
            dy, w = random(*dy_shape), random(*w_shape)
            z = random.maybe_gated(gated, *(dy @ np.swapaxes(w, -1, -2)).shape)
            self.check_dact(self.matmul_dact(dy, w, z, activation="gelu"), dy, w, z, "gelu")

    @parameterized.product(backend=backends.ONE_OF_EACH, gated=(False, True), dtype=DTYPES)
    def test_mlp_is_two_layers(self, backend, gated, dtype):
        self.use(backend)
        random = functools.partial(Random().maybe_gated, dtype=dtype)
        x, w_in, b_in = random(False, 2, 1, 5, 8), random(gated, 8, 24), random(gated, 24)
        w_out, b_out, residual = random(False, 3, 24, 6), random(False, 6), random(False, 5, 6)
        hidden = self.matmul(x, w_in, b_in, activation="silu")
        assert_accurate(hidden, oracle.matmul(x, w_in, b_in, "silu"), dtype)
        w_in, stored = oracle.transposed((w_in, w_out))
        y = self.mlp(
            x, w_in, b_in, stored, b_out, activation="silu", residual=residual, transpose_b=True
        )
        assert_accurate(y, oracle.matmul(hidden, w_out, b_out, None, residual), dtype)

    @parameterized.product(backend=backends.ONE_OF_EACH, gated=(False, True))
    def test_any_function_is_an_activation(self, backend, gated):
        self.use(backend)
        random = Random()

        def silu(z):
            return z / (1 + jnp.exp(-z))

        x, residual = random(5, 8, dtype="bfloat16"), random(5, 8, dtype="bfloat16")
        w, bias = (random.maybe_gated(gated, *s, dtype="bfloat16") for s in ((8, 8), (8,)))
        y = self.matmul(x, w, bias, activation=silu, residual=residual)
        assert_accurate(y, oracle.matmul(x, w, bias, "silu", residual), "bfloat16")
        hidden, z = self.matmul_aux(x, w, bias, activation=silu)
        w_out = random(8, 8, dtype="bfloat16")
        self.check_dact(self.matmul_dact(x, w_out, z, activation=silu), x, w_out, z, "silu")
        assert_accurate(
            self.mlp(x, w, bias, w_out, None, activation=silu), oracle.matmul(hidden, w_out)
        )


class OtherTypesTest(parameterized.TestCase):
    def test_float64_keeps_its_precision(self):
        random = functools.partial(Random(), dtype="float64")
        x, w, bias = random(5, 70), random(70, 9), random(9)
        with jax.enable_x64():
            y = jg.matmul(x, w, bias, activation="gelu_erf")
            assert_accurate(y, oracle.matmul(x, w, bias, "gelu_erf"), "float64")
            narrow = jg.matmul(x.astype("float32"), w.astype("float32"), bias, precision="highest")
            self.assertEqual(narrow.dtype, "float32")

    def test_a_weakly_typed_operand_does_not_widen(self):
        y = jg.matmul(jnp.full((2, 3), 1.5), jnp.ones((3, 2), "bfloat16"), residual=1)
        self.assertEqual((y.dtype, y.tolist()), (jnp.bfloat16, [[5.5, 5.5]] * 2))

    def test_concrete_arrays_reach_the_layer_as_they_are(self):
        x, w = jnp.asarray(Random()(3, 4)), jnp.asarray(Random(1)(4, 4))
        y = jg.matmul(x, w, activation=lambda z: z, precision="highest")
        assert_accurate(y, oracle.matmul(x, w))

    def test_works_with_jit_disabled(self):
        with jax.disable_jit():
            self.assertEqual(jg.matmul(jnp.ones(3), jnp.ones(3), 1.0, residual=2), 6)
