"""Quantised and packed weights in dot_general, ragged_dot_general, gemm and matmul_dact."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support import quantized_oracle as exact
from tests.support.collectives import kinds, make_mesh
from tests.support.oracle import Random, assert_accurate, assert_close, wide
from tests.support.quantized_oracle import dequantize

SIZES = {"b": 2, "m": 3, "h": 4, "k": 16, "n": 24, "d": 5}
MATMUL = (((1,), (0,)), ((), ()))


def shape_of(letters):
    return tuple(SIZES[x] for x in letters)


def quantized(letters, dtype="int8", zero=False, **counts):
    """`counts` has the number of scales along each axis that has several."""
    random, params = Random(1), tuple(counts.get(x, 1) for x in letters)
    values = exact.integers(random, dtype, *shape_of(letters))
    zero_point = exact.integers(random, dtype, *params) if zero else None
    return jg.QArray(values, (abs(random(*params)) + 0.1) * 0.01, zero_point)


def general(formula):
    """The dimension numbers for the two operands of an einsum, and lax's whole formula."""
    lhs, rhs = formula.split(",")
    summed, batch = ([x for x in lhs if x in rhs and (x == "b") == is_b] for is_b in (False, True))
    numbers = tuple(
        tuple(tuple(map(side.index, axes)) for side in (lhs, rhs)) for axes in (summed, batch)
    )
    free = [x for x in lhs + rhs if x not in summed + batch]
    return numbers, f"{formula}->{''.join(batch + free)}"


def einsum(formula, *operands):
    """The value and its gauge."""
    arrays = [wide(dequantize(x)) for x in operands]
    return np.einsum(formula, *arrays), np.einsum(formula, *map(abs, arrays))


def floats_like(weights, fn, *args):
    """The float arrays with as many elements as the weights, in the lowered program."""
    text = jax.jit(fn).lower(*args).as_text()
    return text.count(f"tensor<{'x'.join(map(str, weights.shape))}xf32>")


# The formula, which side is stored, and the options of `quantized`.
QARRAYS = {
    "transposed": ("mk,nk", 1, {"n": 24}),
    "on_the_left": ("nk,km", 0, {"n": 24, "k": 2}),
    "batch_in_the_middle": ("mbk,kbn", 1, {"b": 2, "n": 24, "zero": True, "dtype": "uint8"}),
    "heads_of_outputs": ("mk,khd", 1, {"h": 4, "d": 5}),
    "heads_of_inputs": ("mhk,hkn", 1, {"h": 4, "n": 24, "dtype": "int4"}),
    "blocks_in_each_head": ("kmh,hnk", 1, {"k": 2, "n": 3, "zero": True}),
    "scale_for_each_step": ("mn,kn", 1, {"n": 24}),
    "outer": ("m,n", 1, {"n": 24}),
    "vector": ("mk,k", 1, {}),
}


class DotGeneralTest(backends.BackendTest):
    @parameterized.product(backend=("cpu", "cuda"), case=list(QARRAYS))
    def test_a_qarray_takes_any_dimension_numbers(self, backend, case):
        self.use(backend)
        formula, side, options = QARRAYS[case]
        numbers, whole = general(formula)
        operands = [Random()(*shape_of(x)) for x in formula.split(",")]
        operands[side] = quantized(formula.split(",")[side], **options)
        fn = functools.partial(self.dot_general, dimension_numbers=numbers)
        assert_accurate(self.run_natively(fn, *operands), einsum(whole, *operands), "float32")
        if operands[side].ndim > 1:
            self.assertEqual(floats_like(operands[side], fn, *operands), 0)

    @parameterized.parameters(
        ("mk,kn", 1), ("nk,mk", 0), ("bmk,bkn", 1), ("mk,hnk", 1), ("mhk,hkn", 1)
    )
    def test_packed_weights(self, formula, side):
        self.use("cpu")
        letters = formula.split(",")[side]
        numbers, whole = general(formula)
        operands = [Random()(*shape_of(x), dtype="bfloat16") for x in formula.split(",")]
        operands[side] = quantized(letters, n=24, k=2, h=4)
        expected = einsum(whole, *operands)
        operands[side] = jg.pack(operands[side], transpose_b=letters[-1] == "k")
        fn = functools.partial(self.dot_general, dimension_numbers=numbers)
        assert_accurate(self.run_natively(fn, *operands), expected, "bfloat16")

    @parameterized.parameters("cpu", "xla")
    def test_columns_are_quantised_for_weights_on_the_left(self, backend):
        self.use(backend)
        x, w = Random()(16, 3), quantized("nk", n=24)
        y = self.dot_general(jg.pack(w, transpose_b=True, activations=jnp.int8), x, MATMUL)
        assert_accurate(y, einsum("nk,mk->nm", w, exact.quantized_rows(x.T)), "float32")

    @parameterized.parameters("cpu", "xla")
    def test_both_stored_and_a_scale_for_each_element(self, backend):
        self.use(backend)
        numbers, whole = general("mhk,hkn")
        x = quantized("mhk", m=3, zero=True)
        for w in (quantized("hkn", n=24), quantized("hkn", k=16, n=24)):
            assert_accurate(self.dot_general(x, w, numbers), einsum(whole, x, w), "float32")

    @parameterized.parameters("cpu", "xla")
    def test_offsets_and_partial_blocks_in_merged_axes(self, backend):
        self.use(backend)
        x, values = Random()(3, 4, 16), exact.integers(Random(1), "uint4", 4, 16, 24)
        scale, offset = Random(2)(1, 2, 3, dtype="bfloat16"), Random(3)(1, 2, 3)
        w = jg.QArray(values, scale, offset=offset, block=(4, 12, 10))
        scale, offset = (wide(p).repeat(12, 1).repeat(10, 2)[:, :16, :24] for p in (scale, offset))
        numbers, whole = general("mhk,hkn")
        floats = values.astype(np.float64) * scale + offset
        assert_accurate(self.dot_general(x, w, numbers), einsum(whole, x, floats))

    def test_gradients_and_vmap(self):
        self.use("cpu")
        x, w, ct = Random()(2, 3, 4, 16), quantized("hkn", h=4, n=24), Random(2)(2, 24, 3)
        numbers, _ = general("hkn,mhk")

        def loss(x, scale):
            rows = functools.partial(self.dot_general, jg.QArray(w.values, scale))
            return jnp.vdot(jax.vmap(lambda x: rows(x, numbers))(x), ct)

        dx = np.einsum("bnm,hkn->bmhk", wide(ct), dequantize(w))
        dscale = np.einsum("bnm,bmhk,hkn->hn", wide(ct), x, np.asarray(w.values))[:, None]
        assert_close(jax.jit(jax.grad(loss, (0, 1)))(x, w.scale), (dx, dscale))

    @parameterized.product(types=("a", "e"), packed=(False, True))
    def test_heads_split_over_devices_are_not_gathered(self, types, packed):
        self.use("cpu")
        mesh, (numbers, whole) = make_mesh((2,), "d", types), general("mhk,hkn")
        x, w = Random()(3, 4, 16), quantized("hkn", h=4, n=24)
        split = functools.partial(jax.NamedSharding, mesh)
        stored = jg.pack(w) if packed else w
        args = jax.device_put((x, stored), (split(P(None, "d")), split(P("d"))))
        out = split(P()) if types == "e" else None
        with jax.set_mesh(mesh):
            fn = jax.jit(lambda x, w: self.dot_general(x, w, numbers, out_sharding=out))
            compiled = fn.lower(*args).compile()
            assert_accurate(compiled(*args), einsum(whole, x, w))
        self.assertEqual(kinds(compiled), ["all-reduce"])

    def test_errors(self):
        x, w = np.ones((3, 16), np.float32), np.ones((16, 16), np.float32)
        with self.assertRaisesRegex(ValueError, "K at axis 0 and N at axis 1.*transpose_b"):
            jg.dot_general(x, jg.pack(w), general("mk,nk")[0])
        with self.assertRaisesRegex(TypeError, "contracting dimensions"):
            jg.dot_general(x, quantized("nk"), MATMUL)
        with self.assertRaisesRegex(TypeError, "real floats"):
            jg.dot_general(x.astype(np.int8), quantized("kn"), MATMUL)
        with self.assertRaisesRegex(TypeError, "cannot be read as an array.*dot_general"):
            jnp.einsum("mk,kn->mn", x, jg.pack(w), _dot_general=jg.dot_general)
        with self.assertRaisesRegex(TypeError, "cannot be Gated"):
            jg.dot_general(x, jg.pack(jg.Gated(w, w)), MATMUL)
        with self.assertRaisesRegex(TypeError, "a QArray.*use matmul"):
            jg.integer_matmul(x.astype(np.int8), quantized("kn"))


class OtherProductsTest(backends.BackendTest):
    @parameterized.product(backend=("cpu", "cuda"), packed=(False, True))
    def test_ragged_rows(self, backend, packed):
        self.use(backend)
        x, w, sizes = Random()(9, 16), quantized("hnk", n=24, k=2), np.array([1, 2, 0, 3, 2])
        numbers = lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])
        stored = jg.pack(w, transpose_b=True) if packed else w
        y = self.ragged_dot_general(x, stored, sizes, numbers, group_offset=1)
        assert_accurate(y, oracle.ragged_dot(x, dequantize(w).mT, sizes, offset=1), "float32")

    def test_a_ragged_contraction(self):
        self.use("cpu")
        x, w = Random()(3, 16), quantized("kn", n=24)
        numbers = lax.RaggedDotDimensionNumbers(MATMUL, [1], [])
        y = self.ragged_dot_general(x, w, np.array([8, 8]), numbers)
        halves = x.reshape(3, 2, 8), dequantize(w).reshape(2, 8, 24)
        assert_accurate(y, einsum("mgk,gkn->gmn", *halves))

    @parameterized.parameters((False, 1, 0.5), (True, -2.0, 0.5), (True, 0.0, 0.0))
    def test_gemm(self, packed, alpha, beta):
        self.use("cpu")
        a, w, c, bias = Random()(3, 16), quantized("kn", n=24), Random(2)(3, 24), Random(3)(24)
        a[0, 0], c[1, 1] = np.nan, np.nan
        y = self.gemm(
            jg.view(a.ravel(), (16, 3), (1, 16)),
            jg.pack(w) if packed else w,
            c,
            alpha=alpha,
            beta=np.array(beta, np.float32),
            bias=bias,
            activation="gelu",
            transpose_a=True,
            out=jg.view(jnp.zeros(72), (3, 24), (24, 1)),
        )
        expected = oracle.gemm(a, dequantize(w), c, alpha, beta, bias, "gelu")
        assert_accurate(y.reshape(3, 24), expected, "float32")

    @parameterized.parameters(False, True)
    def test_a_transposed_a_is_quantised_along_k(self, is_stored):
        self.use("cpu")
        a, w = Random()(16, 3), quantized("kn", n=24)
        if is_stored:
            # Powers of two keep its values exact. Its blocks keep it from being read as it is.
            a = jg.QArray(exact.integers(Random(), "int8", 16, 3), np.float32([[0.5], [2]]))
        packed, rows = jg.pack(w, activations=jnp.int8), np.float32(dequantize(a).T)
        expected = einsum("mk,kn->mn", exact.quantized_rows(rows), w)
        assert_accurate(self.gemm(a, packed, transpose_a=True), expected, "float32")
        assert_accurate(self.dot_general(a, packed, general("km,kn")[0]), expected, "float32")

    def test_gemm_updates_a_view_in_place_with_a_stored_a(self):
        self.use("cpu")
        a, b, c = quantized("mk", m=3), Random()(16, 24), Random(2)(3, 24)
        out = jg.view(jnp.asarray(c.ravel()), (3, 24), (24, 1))
        y = self.gemm(a, b, out, out=out).reshape(3, 24)
        assert_accurate(y, oracle.gemm(dequantize(a), b, c, 1, 1), "float32")

    @parameterized.parameters("qarray", "packed")
    def test_matmul_dact(self, form):
        self.use("cpu")
        dy, w, z = Random()(3, 24, dtype="bfloat16"), quantized("nk", n=24), Random(2)(3, 16)
        stored = jg.pack(w, transpose_b=True) if form == "packed" else w
        dz, _ = self.matmul_dact(dy, stored, z, activation="silu", transpose_b=form == "qarray")
        (expected,), _ = oracle.matmul_dact(dy, dequantize(w).T, z, "silu")
        assert_accurate(dz, expected, "bfloat16")
