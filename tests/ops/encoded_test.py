"""Layers with packed and quantised operands: values, bits and transformations."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support import quantized_oracle as exact
from tests.support.oracle import ACTIVATIONS, DTYPES, Random, assert_accurate, assert_same_bits
from tests.support.quantized_oracle import dequantize

KINDS = (
    *DTYPES,
    "int8",
    "int8 blocks",
    "uint8 zero",
    "int4",
    "int4 zero blocks",
    "float8_e4m3fn tensor",
    "float8_e5m2",
    "float8_e4m3fn blocks",
    "dynamic",
    "dynamic zero",
)
# One of each way through the rules in Python.
FEW_KINDS = ("bfloat16", "int4 zero blocks", "dynamic")

every_backend = parameterized.parameters(*backends.ENCODED)
few_kinds = parameterized.product(backend=backends.ONE_OF_EACH, kind=FEW_KINDS)


def weights(kind, *shape, gated=False, seed=1):
    random = Random(seed)
    parts = [exact.random_weights(random, kind, *shape) for _ in range(1 + gated)]
    return jg.Gated(*parts) if gated else parts[0]


def pack(kind, w):
    return jg.pack(w, activations="int8" if "dynamic" in kind else None)


def as_seen(kind, x):
    return exact.quantized_rows(x) if "dynamic" in kind else x


def forms(kind, w):
    yield pack(kind, w), {}
    if kind not in DTYPES and "dynamic" not in kind:
        yield w, {}
        yield oracle.transposed(w), {"transpose_b": True}


class EncodedTest(backends.BackendTest):
    @parameterized.product(backend=backends.ENCODED, kind=KINDS)
    def test_edges_of_every_block(self, backend, kind):
        self.use(backend)
        random, shift = Random(), KINDS.index(kind)
        rows = (1, 2, 3, 4, 11, 16, 38)
        depths = (24, 48, 552, 1080) if "blocks" in kind else (2, 19, 517, 1031)
        for i, n in enumerate((17,) if backend == "xla" else (1, 7, 17, 31, 65, 129, 137)):
            m, k, dtype = rows[(i + shift) % 7], depths[(i + shift) % 4], DTYPES[i % 3]
            x, w, bias = random(m, k, dtype=dtype), weights(kind, k, n), random(n)
            expected = oracle.matmul(as_seen(kind, x), dequantize(w), bias)
            for stored, options in forms(kind, w):
                assert_accurate(self.matmul(x, stored, bias, **options), expected, dtype)

    @parameterized.product(backend=backends.CPU, kind=("float32", "int8", *FEW_KINDS))
    def test_a_row_has_the_same_bits_alone_and_among_many(self, backend, kind):
        self.use(backend)
        for m, k, n in ((150, 1224, 600), (7, 17016, 70)):
            x, w = Random()(m, k, scale=0.1), weights(kind, k, n, gated=True)
            layer = functools.partial(self.matmul, activation="silu")
            y = layer(x, pack(kind, w))
            assert_accurate(y, oracle.matmul(as_seen(kind, x), dequantize(w), None, "silu"))
            for rows, (stored, options) in zip((1, 6, 2), forms(kind, w), strict=False):
                assert_same_bits(layer(x[:rows], stored, **options), y[:rows])
            if kind in DTYPES:
                assert_same_bits(layer(x, w), y)

    @few_kinds
    def test_every_epilogue(self, backend, kind):
        self.use(backend)
        random = Random()
        for i, activation in enumerate((*ACTIVATIONS, lambda z: z / (1 + jnp.exp(-z)))):
            m, gated = (40, 3)[i % 3 == 2], i % 2 == 0
            x, w, bias = (
                random(m, 48),
                weights(kind, 48, 37, gated=gated),
                random.maybe_gated(gated, 37),
            )
            seen, meant = (as_seen(kind, x), dequantize(w), bias), "silu" if i == 6 else activation
            residual = random(m, 37)
            y = self.matmul(x, pack(kind, w), bias, activation=activation, residual=residual)
            assert_accurate(y, oracle.matmul(*seen, meant, residual))
        _, z = self.matmul_aux(x, pack(kind, w), bias, activation="relu")
        for part, pair in zip(jax.tree.leaves(z), oracle.preactivations(*seen), strict=True):
            assert_accurate(part, pair)

    @few_kinds
    def test_batches_and_empty_dimensions(self, backend, kind):
        self.use(backend)
        for x_shape, w_shape in (
            ((3, 1, 5, 48), (1, 4, 48, 16)),
            ((2, 48), (3, 48, 1)),
            ((4, 1, 48), (4, 48, 19)),
            ((48,), (48, 5)),
            ((0, 48), (48, 5)),
            ((2, 48), (48, 0)),
            ((2, 0), (0, 5)),
            ((40, 0), (0, 5)),
        ):
            x, w, bias = Random()(*x_shape), weights(kind, *w_shape), Random()(w_shape[-1])
            expected = oracle.matmul(as_seen(kind, x), dequantize(w), bias)
            for stored, options in forms(kind, w):
                assert_accurate(self.matmul(x, stored, bias, **options), expected)

    @parameterized.product(backend=backends.ENCODED, dtype=("float8_e4m3fn", "float8_e5m2"))
    def test_every_fp8_value(self, backend, dtype):
        self.use(backend)
        values = np.arange(256, dtype=np.uint8).view(jnp.dtype(dtype))
        for step, m in itertools.product(range(4), (1, 9)):
            w = np.zeros((4, 256), values.dtype)
            w[step] = values
            for stored, options in forms(dtype, jg.QArray(w, 1.0)):
                y = self.matmul(np.ones((m, 4), "float32"), stored, **options)
                np.testing.assert_array_equal(y[-1], values.astype("float32"))

    @every_backend
    def test_rows_are_quantised_bit_for_bit(self, backend):
        """The identity shows each row's integers, times its scale."""
        self.use(backend)
        x = Random()(3000, 21) + Random(1)(3000, 1)
        x[0], x[1], x[2], x[3] = 0, 1, -1, np.eye(21)[0] * 1e-37
        x[4, 20], x[5, 0], x[6, 3], x[7, :2] = np.nan, np.inf, -np.inf, (3e38, -3e38)
        y = self.matmul(x, jg.pack(jg.QArray(np.eye(21, dtype="int8"), 1.0), activations="uint8"))
        values, scale, zero_point = exact.quantize_rows(x)
        self.assertEqual(np.isnan(y).all(1).nonzero()[0].tolist(), [4, 5, 6, 7])
        np.testing.assert_array_equal(y, (values - zero_point) * scale)

    @parameterized.parameters(*backends.ENCODED[:-1])
    def test_the_vectors_of_xnnpack(self, backend):
        cases = exact.vectors("xnnpack_qd8_vectors.json")
        self.use(backend)
        for case in cases:
            eye = jg.QArray(np.eye(len(case["row"]), dtype="int8"), 1.0)
            y = self.matmul(np.float32(case["row"]), jg.pack(eye, activations="int8"))
            steps = np.float32(case["quantized"]) - case["zero_point"]
            np.testing.assert_array_equal(y, steps * np.float32(case["scale"]))

    @every_backend
    def test_an_x_that_the_caller_quantised(self, backend):
        self.use(backend)
        floats = Random()(2, 5, 48) + 1
        for options, kind in (
            ({"axis": -1, "symmetric": False}, "int8"),
            ({"axis": (1, 2), "symmetric": False, "dtype": "uint8"}, "dynamic zero"),
            ({"axis": None}, "int8 tensor"),
            ({"axis": -1, "block": 8}, "int8"),
            ({"axis": -1}, "int4 blocks"),
            ({"axis": -1}, "bfloat16"),
        ):
            x, w = jg.quantize(floats, **options), weights(kind, 48, 19)
            for stored in (w, pack(kind, w)):
                y = self.matmul(x, stored, activation="gelu")
                assert_accurate(
                    y, oracle.matmul(dequantize(x), dequantize(w), None, "gelu"), "float32"
                )

    @parameterized.product(backend=backends.ENCODED, dtype=("float8_e4m3fn", "float8_e5m2"))
    def test_an_fp8_x_stays_encoded(self, backend, dtype):
        self.use(backend)
        # The tensor cores sum fp8 with fewer bits.
        threshold = 16 * 2**10 if backend == "cuda" else 16
        for m, k, axis, kind in (
            (3, 531, -1, "float8_e4m3fn"),
            (37, 48, None, "float8_e5m2 tensor"),
        ):
            x, w = jg.quantize(Random()(m, k), dtype, axis=axis), weights(kind, k, 19)
            expected = oracle.matmul(dequantize(x), dequantize(w), None, "gelu")
            for stored, options in forms(kind, w):
                layer = functools.partial(self.matmul, activation="gelu", **options)
                assert_accurate(layer(x, stored), expected, "float32", threshold)
                self.assertStartsWith(jg.explain(layer, x, stored)[0].operands, "f8")
        values = np.arange(256, dtype=np.uint8).view(jnp.dtype(dtype))[:, None]
        y = self.matmul(jg.QArray(values, 2.0), jg.QArray(values[60:61], 1 / float(values[60, 0])))
        assert_accurate(y, oracle.matmul(values, np.array([[2.0]])), threshold=threshold)

        def loss(scale):
            return self.matmul(jg.QArray(x.values, scale), w).sum()

        expected = [part.sum(keepdims=True) for part in oracle.matmul(x.values, dequantize(w))]
        assert_accurate(jax.grad(loss)(x.scale), expected, threshold=threshold)

    def test_moe_does_not_quantise_an_x_twice(self):
        self.use("cpu")
        x, w_in, w_out = (
            jg.quantize(Random()(4, 48), axis=-1),
            weights("int8", 1, 48, 8),
            Random()(1, 8, 3),
        )
        routing = np.zeros((4, 1), int), np.ones((4, 1), "float32")
        y = self.moe(x, pack("dynamic", w_in), w_out, *routing)
        oracle.assert_close(y, oracle.moe(dequantize(x), dequantize(w_in), w_out, *routing))

    def test_a_float64_result_has_a_float64_epilogue(self):
        self.use("xla")
        with jax.enable_x64():
            w = pack("dynamic", weights("int8", 4, 1))
            self.assertEqual(
                self.matmul(np.zeros(4), w, np.array([1 + 2.0**-40])).item(), 1 + 2.0**-40
            )

    def test_odd_blocks_and_blocks_of_columns(self):
        self.use("cpu")
        x, values = Random()(3, 24), exact.integers(Random(), "int8", 24, 40)
        for shape, backend in (((3, 2), "cpu"), ((4, 40), "xla")):
            zero_point = np.ones((shape[0] // 3, 5), int)
            block = 24 // shape[0], 4 if shape[1] == 2 else 1
            w = jg.QArray(values, abs(Random()(*shape)), zero_point, block=block)
            with jax.default_device(jax.devices("cpu")[0]):
                assert_accurate(jg.matmul(x, w), oracle.matmul(x, dequantize(w)))
                self.assertEqual(jg.explain(jg.matmul, x, w)[0].backend, backend)

    @parameterized.parameters(*KINDS[:5], "dynamic")
    def test_the_weights_are_never_copied(self, kind):
        self.use("cpu")
        x, w = Random()(1, 480), weights(kind, 480, 500)
        for stored, options in forms(kind, w):
            compiled = jax.jit(functools.partial(self.matmul, **options)).lower(x, stored).compile()
            self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 480 * 500 / 5)
            jax.block_until_ready(compiled(x, stored))

    @parameterized.product(backend=backends.ENCODED, kind=FEW_KINDS)
    def test_ragged_dot(self, backend, kind):
        self.use(backend)
        x, sizes = Random()(70, 48), [2, 1, 0, 40, 7, 5]
        w, bias = weights(kind, 4, 48, 21, gated=True), Random().maybe_gated(True, 4, 21)
        expected = oracle.ragged_dot(as_seen(kind, x), dequantize(w), sizes, bias, "gelu", 1)
        x[:2] = x[50:] = np.nan
        for stored, options in forms(kind, w):
            y = self.ragged_dot(
                x, stored, sizes, bias=bias, activation="gelu", group_offset=1, **options
            )
            assert_accurate(y, expected)

    @few_kinds
    def test_mlp_and_moe_are_their_layers(self, backend, kind):
        self.use(backend)
        x, w_in, w_out = (
            Random()(5, 48),
            weights(kind, 3, 48, 72, gated=True),
            weights(kind, 3, 72, 9),
        )
        packed = pack(kind, w_in), pack(kind, w_out)
        hidden = self.matmul(x, packed[0], activation="silu")
        assert_accurate(hidden, oracle.matmul(as_seen(kind, x), dequantize(w_in), None, "silu"))
        each = oracle.matmul(as_seen(kind, hidden), dequantize(w_out))
        assert_accurate(self.mlp(x, packed[0], None, packed[1], None, activation="silu"), each)
        ids, shares = np.array([[0, 2], [2, 0], [2, 1], [0, 1], [2, 0]]), Random()(5, 2)
        expected = (each[0][ids, np.arange(5)[:, None]] * shares[..., None]).sum(1)
        oracle.assert_close(self.moe(x, *packed, ids, shares), expected)


class EncodedTransformTest(backends.BackendTest):
    @few_kinds
    def test_derivatives_in_x_and_bias_are_straight_through(self, backend, kind):
        self.use(backend)
        random = Random()
        x, w, bias, ct = random(5, 48), weights(kind, 48, 19), random(19), random(5, 19)
        packed, floats = pack(kind, w), oracle.wide(dequantize(w))
        slope = oracle.value_and_slope("gelu", as_seen(kind, x) @ floats + bias)[1]

        def layer(x, bias):
            return self.matmul(x, packed, bias, activation="gelu")

        dz = ct * slope
        oracle.assert_close(jax.vjp(layer, x, bias)[1](ct), (dz @ floats.T, dz.sum(0)))
        oracle.assert_close(jax.jvp(layer, (x, bias), (x, bias))[1], (x @ floats + bias) * slope)
        (dx,) = jax.linear_transpose(lambda x: self.matmul(x, packed), x)(ct)
        oracle.assert_close(dx, ct @ floats.T)

        experts, sizes = weights(kind, 2, 48, 19), [1, 3]
        (dx,) = jax.vjp(lambda x: self.ragged_dot(x, pack(kind, experts), sizes), x)[1](ct)
        assert_accurate(dx, oracle.ragged_dot(ct, oracle.transposed(dequantize(experts)), sizes))

    @parameterized.parameters("cpu", "xla")
    def test_derivatives_in_the_scales(self, backend):
        self.use(backend)
        a, b = exact.integers(Random(), "int8", 3, 48), exact.integers(Random(1), "int8", 48, 5)
        for blocks, prepare in ((1, jg.pack), (2, lambda w: w)):
            scales = (abs(Random()(3, 1)) / 500 + 2e-3, abs(Random()(blocks, 5)) / 500 + 2e-3)

            def loss(scales, prepare=prepare):
                x, w = (
                    jg.QArray(a, scales[0]),
                    prepare(jg.QArray(b, scales[1], block=(48 // len(scales[1]), 1))),
                )
                return self.matmul(x, w, activation="silu").sum()

            def expected(row, col):
                return oracle.matmul(a * row, b * exact.spread(col, b.shape), None, "silu")[0].sum()

            found = jax.tree.map(np.vdot, jax.grad(loss)(scales), scales)
            for i in range(2):
                along = [s * (i == j) for j, s in enumerate(scales)]
                oracle.assert_close(found[i], oracle.derivative(expected, scales, tuple(along)))

    @few_kinds
    def test_vmap_and_scan(self, backend, kind):
        self.use(backend)
        x, w, bias = Random()(3, 5, 48), weights(kind, 3, 48, 19), Random()(3, 19)
        packed, seen, floats = pack(kind, w), as_seen(kind, x), dequantize(w)
        first, last = (
            jax.tree.map(f, packed) for f in (lambda x: x[0], lambda x: jnp.moveaxis(x, 0, -1))
        )
        for args, axes, meant in (
            ((x, packed, bias), 0, (seen, floats, bias[:, None])),
            ((x[0], last, bias[0]), (None, -1, None), (seen[0], floats, bias[0])),
            ((x.transpose(1, 2, 0), first, bias[0]), (2, None, None), (seen, floats[0], bias[0])),
            ((x[0], first, bias), (None, None, 0), (seen[0], floats[0], bias[:, None])),
        ):
            assert_accurate(jax.vmap(self.matmul, axes)(*args), oracle.matmul(*meant))
        _, y = jax.lax.scan(lambda _, layer: (0, self.matmul(x[0], layer)), 0, packed)
        assert_accurate(y, oracle.matmul(seen[0], floats))

    @parameterized.parameters(*FEW_KINDS)
    def test_an_export_with_symbolic_rows(self, kind):
        self.use("cpu")
        w = weights(kind, 48, 19, gated=True)
        packed = pack(kind, w)

        def layer(x, w, b, rule):
            rows = jg.quantize(x, axis=-1)
            return (
                self.matmul(x, w),
                self.matmul(rows, b),
                self.integer_matmul(rows.values, b.values, requantize=rule),
            )

        args = packed, weights("int8", 48, 3), jg.Requantize(2**30, -8, clamp=(0, 9))
        rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 48"), "float32")
        export = jax.export.export(
            jax.jit(layer), platforms=["cpu"], disabled_checks=jg.disabled_checks()
        )
        x = Random()(20, 48)
        found = jax.export.deserialize(export(rows, *args).serialize()).call(x, *args)
        assert_accurate(found[0], oracle.matmul(as_seen(kind, x), dequantize(w)))
        jax.tree.map(assert_same_bits, found, layer(x, *args))

    def test_the_backward_pass_keeps_no_float_copy_of_the_weights(self):
        self.use("cpu")
        x, w = Random()(2, 48), jg.pack(weights("int4 zero blocks", 48, 64, gated=True))
        y, pull = jax.vjp(lambda x: self.matmul(x, w, activation="silu"), x)
        y.block_until_ready()
        self.assertLess(max(leaf.size for leaf in jax.tree.leaves(pull)), 48 * 64 / 4)
