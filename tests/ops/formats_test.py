"""Layers whose weights have the formats of checkpoints, with floats and with blocks of int8."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.oracle import DTYPES, Random, assert_accurate, assert_same_bits, wide
from tests.support.stored_formats import FORMATS, Weights, quantized_blocks

# Each format, and with " int8" the same for activations in blocks.
KINDS = (*FORMATS, *(f"{name} int8" for name, recipe in FORMATS.items() if recipe.is_integer))
# tests/cuda has the routes that run when cuBLASLt refuses a product.
BACKENDS = [x for x in backends.ENCODED if x != "host-everything"]

EXPERTS = 3
# K and N. The first ends inside a word, a block, an outer block and a panel. The second does not.
UNEVEN, EVEN = (565, 37), (256, 80)


@functools.cache
def stack(name, shape):
    """The gates and ups of several experts. Tests share them, for packing has to be compiled."""
    return tuple(Weights(name, EXPERTS, *shape, seed=seed) for seed in (1, 2))


@functools.cache
def packed(kind, shape):
    name, _, activations = kind.partition(" ")
    parts = (part.qarray for part in stack(name, shape))
    return jax.device_get([jg.pack(part, activations=activations or None) for part in parts])


def first(w):
    return jax.tree.map(lambda x: np.asarray(x)[0], w)


def as_seen(kind, x):
    name, _, activations = kind.partition(" ")
    return quantized_blocks(x, FORMATS[name].block) if activations else x


def expected(kind, x, w, index=0, bias=0):
    """The product and its gauge, in which an offset counts by itself."""
    x = wide(as_seen(kind, x))
    return x @ wide(w.floats[index]) + bias, abs(x) @ wide(w.size[index]) + abs(bias)


class FormatsTest(backends.BackendTest):
    @parameterized.product(backend=BACKENDS, kind=KINDS)
    def test_few_rows_and_many(self, backend, kind):
        self.use(backend)
        shift = KINDS.index(kind)
        cases = ((1 + shift % 3, UNEVEN), (38, UNEVEN), ((1, 70)[shift % 2], EVEN))
        for i, (m, shape) in enumerate(cases[:1] if backend == "xla" else cases):
            dtype = DTYPES[(i + shift) % 3]
            x, bias = Random()(m, shape[0], dtype=dtype), Random()(shape[1])
            w, _ = stack(kind.split()[0], shape)
            y = self.matmul(x, first(packed(kind, shape)[0]), bias)
            assert_accurate(y, expected(kind, x, w, bias=bias), dtype)

    # XLA decodes grouped weights as it does others, so two kinds are enough for it.
    @parameterized.parameters(
        *itertools.product([x for x in BACKENDS if x != "xla"], KINDS),
        ("xla", "q4_k int8"),
        ("xla", "mxfp4"),
    )
    def test_gated_experts(self, backend, kind):
        self.use(backend)
        sizes, shape = (2, 0, 41), (UNEVEN, EVEN)[KINDS.index(kind) % 2]
        x = Random()(45, shape[0], dtype=DTYPES[KINDS.index(kind) % 3])
        exact, gauge = np.zeros((2, 45, shape[1]))
        for expert, rows in enumerate(oracle.group_rows(sizes, 45)):
            gate, up = (expected(kind, x[rows], w, expert) for w in stack(kind.split()[0], shape))
            exact[rows] = oracle.value_and_slope("silu", gate[0])[0] * up[0]
            gauge[rows] = (gate[1] + 1) * (up[1] + 1)
        x[43:] = np.nan
        y = self.ragged_dot(x, jg.Gated(*packed(kind, shape)), sizes, activation="silu")
        assert_accurate(y, (exact, gauge))

    @parameterized.product(backend=backends.ONE_OF_EACH, name=("q4_k", "mxfp4", "offset_columns"))
    def test_unpacked(self, backend, name):
        self.use(backend)
        x, (w, _) = Random()(EXPERTS, 2, UNEVEN[0]), stack(name, UNEVEN)
        exact = expected(name, x, w, slice(None))
        assert_accurate(self.run_natively(self.matmul, x, w.qarray), exact)
        assert_accurate(self.matmul(x, oracle.transposed(w.qarray), transpose_b=True), exact)

    @parameterized.product(backend=backends.ONE_OF_EACH)
    def test_an_unpacked_vector(self, backend):
        self.use(backend)
        w = jg.QArray(np.ones(20, jnp.uint4), np.float16([2, -3]), offset=0.5, block=(16,))
        self.assertEqual(self.matmul(np.ones((2, 20), "float32"), w).tolist(), [30, 30])

    @parameterized.product(backend=BACKENDS)
    def test_blocks_of_x_are_quantised_bit_for_bit(self, backend):
        """The identity shows each block's integers, times its scale."""
        self.use(backend)
        x = Random()(200, 70) * np.exp(3 * Random(1)(200, 1))
        x[0], x[1, 32:64], x[2, :5] = 0, 0, (127, 0.5, 1.5, -2.5, 126.5)
        x[3, 69], x[4, 0], x[5, 40] = np.nan, np.inf, -np.inf
        eye = jg.QArray(np.eye(70).astype(jnp.int4), np.ones((3, 1), "float16"), block=(32, 70))
        y = self.matmul(x, jg.pack(eye, activations="int8"))
        seen = quantized_blocks(x, 32).astype("float32")
        seen[3:6] = np.nan
        np.testing.assert_array_equal(y, seen)

    @parameterized.product(backend=BACKENDS)
    def test_the_least_scales_stay_exact(self, backend):
        self.use(backend)
        values = np.full((64, 3), 4)
        for element, scale in (
            ("int4", np.uint16([[1, 0x8001, 0x3FF]] * 2).view("float16")),
            ("float4_e2m1fn", np.uint8([[1, 2, 127]] * 2).view(jnp.float8_e8m0fnu)),
        ):
            w = jg.pack(jg.QArray(values.astype(jnp.dtype(element)), scale))
            y = self.matmul(np.ones((1, 64), "float32"), w)
            assert_same_bits(y, (256 * wide(scale[:1])).astype("float32"))

    @parameterized.product(backend=BACKENDS)
    def test_the_greatest_exponent_is_nan(self, backend):
        self.use(backend)
        scale = np.uint8([[127, 255, 127], [127, 127, 128]]).view(jnp.float8_e8m0fnu)
        # QArray refuses such a scale unless it is traced.
        w = jax.jit(lambda s: jg.pack(jg.QArray(np.ones((64, 3), jnp.float4_e2m1fn), s)))(scale)
        for rows in (1, 40):
            y = self.matmul(np.ones((rows, 64), "float32"), w)
            np.testing.assert_array_equal(y, [[64, np.nan, 96]] * rows)

    @parameterized.product(
        backend=[x for x in BACKENDS if x.startswith("cpu")],
        kind=("q4_k", "q4_k int8", "q6_k int8"),
    )
    def test_a_row_has_the_same_bits_alone_and_among_many(self, backend, kind):
        self.use(backend)
        x, w = Random()(44, UNEVEN[0]), first(packed(kind, UNEVEN)[0])
        assert_same_bits(self.matmul(x[:1], w), self.matmul(x, w)[:1])


class FormatsTransformTest(backends.BackendTest):
    """The rules in Python, which are the same for every back end."""

    def setUp(self):
        super().setUp()
        self.use("cpu")

    @parameterized.parameters("q4_k int8", "mxfp4")
    def test_the_derivative_in_x_is_straight_through(self, kind):
        x, ct = Random()(2, UNEVEN[0]), Random()(2, UNEVEN[1])
        w, floats = (
            first(packed(kind, UNEVEN)[0]),
            wide(stack(kind.split()[0], UNEVEN)[0].floats[0]),
        )
        slope = oracle.value_and_slope("gelu", as_seen(kind, x) @ floats)[1]

        def loss(x, w):
            return jnp.vdot(self.matmul(x, w, activation="gelu"), ct)

        oracle.assert_close(jax.jit(jax.grad(loss))(x, w), (ct * slope) @ floats.T)

    @parameterized.parameters(False, True)
    def test_derivatives_in_scales_and_offsets(self, is_packed):
        x, w = Random()(2, 40), Weights("q4_1", 40, 5)
        inner = np.arange(10, dtype="int8").reshape(2, 5)

        def loss(outer, offset):
            q = jg.QArray(w.values, jg.QArray(inner, outer), offset=offset, block=(32, 1))
            return self.matmul(x, jg.pack(q) if is_packed else q).sum()

        found = jax.jit(jax.grad(loss, (0, 1)))(Random()(1, 5), Random()(2, 5))
        steps = wide(x).sum(0)[:, None] * np.ones(5)
        by_block = [np.add.reduceat(t, [0, 32]) for t in (steps * wide(w.values), steps)]
        oracle.assert_close(found, ((by_block[0] * inner).sum(0, keepdims=True), by_block[1]))

    @parameterized.parameters("q4_k int8", "q6_k")
    def test_vmap_and_scan(self, kind):
        x, (w, _) = Random()(2, UNEVEN[0]), stack(kind.split()[0], UNEVEN)
        exact = expected(kind, x, w, slice(None))
        for stored in (packed(kind, UNEVEN)[0], *([] if "int8" in kind else [w.qarray])):
            assert_accurate(jax.vmap(self.matmul, (None, 0))(x, stored), exact)
            _, y = jax.lax.scan(lambda _, layer: (0, self.matmul(x, layer)), 0, stored)
            assert_accurate(y, exact)

    def test_an_export_with_symbolic_rows(self):
        kind, (w, _) = "q4_k int8", stack("q4_k", UNEVEN)
        weights = first(packed(kind, UNEVEN)[0]), first(w.qarray)

        def layers(x, weights):
            return [self.matmul(x, stored) for stored in weights]

        rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"m, {UNEVEN[0]}"), "float32")
        export = jax.export.export(
            jax.jit(layers), platforms=["cpu"], disabled_checks=jg.disabled_checks()
        )
        x = Random()(5, UNEVEN[0])
        found = jax.export.deserialize(export(rows, weights).serialize()).call(x, weights)
        assert_accurate(found[0], expected(kind, x, w))
        assert_accurate(found[1], expected("q4_k", x, w))

    def test_an_x_with_an_offset_is_dequantised_and_not_quantised_again(self):
        x, (w, _) = Weights("q4_1", UNEVEN[0], 2), stack("q4_k", UNEVEN)
        y = self.matmul(oracle.transposed(x.qarray), first(packed("q4_k int8", UNEVEN)[0]))
        assert_accurate(y, expected("q4_k", x.floats.T, w), "float32")

    def test_gate_and_up_may_differ_in_the_dtype_of_their_scales(self):
        x, w = Random()(2, 64), Weights("q8_0", 64, 5)
        pair = jg.Gated(w.qarray, jg.QArray(w.values, w.params["scale"].astype("float32")))
        exact = oracle.matmul(x, jg.Gated(w.floats, w.floats))
        for stored in (pair, jg.pack(pair), jg.Gated(jg.pack(pair.gate), jg.pack(pair.up))):
            assert_accurate(self.matmul(x, stored), exact)

    @parameterized.parameters("q4_k int8", "q6_k", "gptq", "mxfp4")
    def test_packed_parameters_are_never_copied(self, kind):
        x, w = Random()(1, UNEVEN[0]), first(packed(kind, UNEVEN)[0])
        compiled = jax.jit(self.matmul).lower(x, w).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, w.scale.size)
        jax.block_until_ready(compiled(x, w))

    def test_explain_names_what_is_fused(self):
        x, (w, _) = Random()(EXPERTS, 2, UNEVEN[0]), stack("q4_k", UNEVEN)
        for stored, fused in ((packed("q4_k int8", UNEVEN)[0], ("quantize",)), (w.qarray, ())):
            (entry,) = jg.explain(self.matmul, x, stored)
            self.assertEqual((entry.backend, entry.fused), ("cpu", fused))
        jax.block_until_ready(self.matmul(x, w.qarray))

    def test_empty_dimensions(self):
        for m, k, n in ((0, 64, 5), (2, 0, 5), (2, 64, 0)):
            q = Weights("q4_k", k, n).qarray
            for stored in (q, jg.pack(q, activations="int8")):
                y = self.matmul(np.ones((m, k), "float32"), stored, np.ones(n, "float32"))
                np.testing.assert_array_equal(y, np.ones((m, n)))
