"""Calls that reach a handler without passing through the API, as an exported program's can."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from tests.support import backends

HANDLERS = ("cpu", "host-nothing", "cuda")


def axes(*labels):
    return np.array(labels, np.int32)


def f32(*shape):
    return np.ones(shape, np.float32)


EPILOGUE = {
    "activation": np.int32(0),
    "clamp_lo": np.float32(0),
    "clamp_hi": np.float32(0),
    "gated": False,
    "aux": False,
    "derivative": False,
    "sum_of": np.int32(0),
}
# Written out in full, so that this also pins version 1 of the schema.
VALID = {
    "operands": (f32(2, 3), f32(3, 4)),
    "results": (f32(2, 4),),
    "version": np.int32(1),
    "a_axes": axes(0, 1),
    "b_axes": axes(1, 2),
    "out_axes": axes(0, 2),
    "epilogue": EPILOGUE,
    "allow_tf32": False,
    "split_accumulator": True,
}
A, B = VALID["operands"]


def epilogue(**changes):
    return {"epilogue": {**EPILOGUE, **changes}}


SUM_OF_B = {**epilogue(sum_of=np.int32(2)), "sum_axes": axes(2), "results": (f32(2, 4), f32(4))}


def s32(*values):
    return np.array(values, np.int32)


RAGGED_M = {
    "operands": (A, f32(2, 3, 4), s32(0, 1)),
    "b_axes": axes(3, 1, 2),
    "sizes_axes": axes(3),
    "ragged_axis": np.int32(0),
}
RAGGED_K = {
    **RAGGED_M,
    "operands": (A, B, s32(2, 1)),
    "results": (f32(2, 2, 4),),
    "b_axes": axes(1, 2),
    "out_axes": axes(3, 0, 2),
    "ragged_axis": np.int32(1),
}
W = RAGGED_M["operands"][1]
INDEXED_M = {**RAGGED_M, "operands": (f32(5, 3), W, s32(1, 1), s32(4, 0)), "indexed": np.int32(1)}
INDEXED_K = {
    **RAGGED_K,
    "operands": (A, f32(5, 4), s32(2, 1), s32(4, 0, 4)),
    "indexed": np.int32(2),
}


def with_operand(call, position, x):
    operands = call["operands"]
    return {**call, "operands": (*operands[:position], x, *operands[position + 1 :])}


MALFORMED = {
    "unknown_indexed": ({**INDEXED_M, "indexed": np.int32(3)}, "unknown indexed"),
    "indexed_without_groups": ({"indexed": np.int32(1)}, "must have the ragged axis"),
    "indexed_weights": ({**INDEXED_M, "indexed": np.int32(2)}, "must have the ragged axis"),
    "no_index": ({**RAGGED_M, "indexed": np.int32(1)}, "none for index"),
    "short_index": (with_operand(INDEXED_M, 3, s32(0)), "has size 1 elsewhere"),
    "float_index": (with_operand(INDEXED_M, 3, f32(2)), "index must be int32"),
    "no_lines": (with_operand(INDEXED_M, 0, f32(0, 3)), "a line to point to"),
    "indexed_sum": ({**INDEXED_K, **SUM_OF_B}, "neither summed nor gated"),
    "avg_m": ({"avg_m": np.int32(-1)}, "cannot be negative"),
    "mistyped_avg_k": ({"avg_k": np.float32(1)}, "avg_k: Wrong scalar data type"),
    "no_ragged_axis": ({**RAGGED_M, "ragged_axis": None}, "go together"),
    "no_sizes": ({**RAGGED_M, "operands": (A, W)}, "none for sizes"),
    "no_start": ({**RAGGED_M, "start_axes": axes()}, "none for start"),
    "start_axes": ({**RAGGED_M, "start_axes": axes(3)}, "start_axes must be"),
    "start_alone": ({"start_axes": axes()}, "start_axes must be"),
    "scalar_sizes": ({**RAGGED_M, "sizes_axes": axes()}, "must end in"),
    "float_sizes": ({**RAGGED_M, "operands": (A, W, f32(2))}, "sizes must be int32"),
    "short_sizes": ({**RAGGED_M, "operands": (A, W, s32(1))}, "sizes has shape"),
    "ragged_label": ({**RAGGED_M, "ragged_axis": np.int32(40)}, "must be an axis of a"),
    "negative_ragged_label": ({**RAGGED_M, "ragged_axis": np.int32(-1)}, "must be an axis of a"),
    "ragged_n": ({**RAGGED_M, "ragged_axis": np.int32(2)}, "must be an axis of a"),
    "groups_in_the_wrong_tensor": ({**RAGGED_M, "ragged_axis": np.int32(1)}, "axis of the groups"),
    "sizes_by_row": (
        {**RAGGED_M, "operands": (A, W, np.ones((2, 2), np.int32)), "sizes_axes": axes(0, 3)},
        "not in sizes",
    ),
    "sizes_by_column": (
        {**RAGGED_M, "operands": (A, W, np.ones((4, 2), np.int32)), "sizes_axes": axes(2, 3)},
        "leading axes of sizes",
    ),
    "sum_with_ragged_m": ({**RAGGED_M, **SUM_OF_B}, "over a ragged K"),
    "sum_without_groups": (
        {**RAGGED_K, **SUM_OF_B, "results": (f32(2, 2, 4), f32(4))},
        "a sum of b must",
    ),
    "newer": ({"version": np.int32(2)}, "schema version 2"),
    "missing": ({"b_axes": None}, "b_axes: missing"),
    "unknown": ({"alpha": np.float32(2)}, "unknown attribute"),
    "mistyped": ({"sm_count": np.int64(2)}, "sm_count: Wrong scalar data type"),
    "mistyped_axes": ({"a_axes": np.array([0, 1], np.int64)}, "a_axes: Wrong array data type"),
    "mistyped_flag": ({"split_accumulator": "yes"}, "split_accumulator: Wrong attribute type"),
    "mistyped_enum": (epilogue(activation=1), "activation: Wrong scalar data type"),
    # JAX's caches may compare this with another call's dictionary, which a NumPy scalar cannot do.
    "flat_epilogue": ({"epilogue": 0}, "epilogue: expected a dictionary"),
    "unknown_field": (epilogue(scale=np.float32(2)), "unknown attribute"),
    "sm_count": ({"sm_count": np.int32(-3)}, "sm_count must be positive"),
    "activation": (epilogue(activation=np.int32(6)), "unknown activation"),
    "negative_activation": (epilogue(activation=np.int32(-1)), "unknown activation"),
    "sum_of": (epilogue(sum_of=np.int32(3)), "unknown sum_of"),
    "clamp": (epilogue(activation=np.int32(5), clamp_lo=np.float32(1)), "clamp_lo <= clamp_hi"),
    "no_operands": ({"operands": ()}, "none for a"),
    "no_up": (epilogue(gated=True), "none for b"),
    "no_bias": ({"bias_axes": axes(2)}, "none for bias"),
    "no_aux": (epilogue(aux=True), "none for aux"),
    "no_z": (epilogue(derivative=True), "z_axes"),
    "extra_operand": ({"operands": (A, B, B)}, "more operands"),
    "extra_result": ({"results": (f32(2, 4), f32(2, 4))}, "more results"),
    "k": ({"operands": (A, f32(5, 4))}, r"b has shape \[5, 4\].*size 3 elsewhere"),
    "small_result": ({"results": (f32(2, 3),)}, r"out has shape \[2, 3\]"),
    "short_bias": ({"operands": (A, B, f32(3)), "bias_axes": axes(2)}, "bias has shape"),
    "short_up": ({"operands": (A, B, f32(3, 2)), **epilogue(gated=True)}, "b has shape"),
    "narrow_up": (
        {"operands": (A, B, B.astype("float16")), **epilogue(gated=True)},
        "differ in dtype",
    ),
    "narrow_aux": (
        {"results": (f32(2, 4), f32(2, 4).astype("float16")), **epilogue(aux=True)},
        "aux must",
    ),
    "rank": ({"a_axes": axes(0)}, "ranks differ"),
    "large_label": ({"a_axes": axes(16, 1)}, "labels must lie"),
    "negative_label": ({"a_axes": axes(-1, 1)}, "labels must lie"),
    "repeated_label": ({"operands": (f32(3, 3), B), "a_axes": axes(1, 1)}, "a label repeats"),
    "dangling_axis": ({"out_axes": axes(0), "results": (f32(2),)}, "must be in out"),
    "foreign_axis": ({"out_axes": axes(0, 2, 3), "results": (f32(2, 4, 2),)}, "must be in a or b"),
    "bias_along_k": ({"operands": (A, B, f32(3)), "bias_axes": axes(1)}, "must be in out"),
    "dtype": ({"operands": (A.astype("int32"), B)}, "a must be float32"),
    "sum_axes": (
        {**SUM_OF_B, "sum_axes": axes(0), "results": (f32(2, 4), f32(2))},
        "a sum of b must",
    ),
    "sum_without_rows": (
        {**SUM_OF_B, "operands": (f32(0, 3), B), "results": (f32(0, 4), f32(4))},
        "with rows",
    ),
}


ENCODING = {
    **dict.fromkeys(("a_scale", "a_zero_point", "quantize_a", "b_scale", "b_zero_point"), False),
    "packed": False,
    "b_dtype": np.int32(3),
    "requantize": False,
    "lo": np.int32(0),
    "hi": np.int32(0),
}
A8, B8 = A.astype("int8"), B.astype("int8")
PANELS = np.full((1, 1, 16), 0x010101, np.uint32)
INT32_OUT = {"results": (np.ones((2, 4), "int32"),)}


def encoded(*operands, **changes):
    packed = {"b_axes": axes(2, 1)} if changes.get("packed") else {}
    return {"operands": operands, "encoding": {**ENCODING, **changes}, **packed}


def scaled(x, scale, *labels):
    return {**encoded(x, B8, scale, b_scale=True), "b_params_axes": axes(*labels)}


def in_panels(blocks, dtype="float32"):
    return np.ones((1, blocks, 16), jnp.dtype(dtype))


def with_blocks(*params, words=5, **changes):
    """A packed uint4 b with a K of 40, in blocks of 16."""
    encoding = {"b_dtype": np.int32(15), "b_scale": True, "b_block": np.int32(16), **changes}
    operands = f32(2, 40), np.full((1, words, 16), 0x11111111, np.uint32), *params
    return {**encoded(*operands, packed=True, **encoding), "b_params_axes": axes(2, 1)}


SCALES = in_panels(3)
OUTER = {"b_outer_scale": True, "b_outer_block": np.int32(32)}
INNER = in_panels(3, "uint8")
# Its weights are (1 - 1) * (1 * 1) + 1 * 1.
EVERY_PARAMETER = with_blocks(
    *(INNER,) * 3,
    *(in_panels(2, "float16"),) * 2,
    **dict.fromkeys(("b_zero_point", "b_offset", "b_outer_offset"), True),
    **OUTER,
)


def in_fp8_blocks(a_blocks=2, b_blocks=2, k=64, a_dtype="float8_e4m3fn"):
    operands = np.ones((2, k), jnp.dtype(a_dtype)), np.ones((k, 4), jnp.float8_e5m2)
    scales = f32(a_blocks, 2) * 2, f32(b_blocks, 4) / 8
    call = encoded(*operands, *scales, a_scale=True, b_scale=True, b_dtype=np.int32(7))
    return {**call, "a_params_axes": axes(1, 0), "b_params_axes": axes(1, 2)}


def over_columns(**changes):
    """The sum runs over the three columns of a packed b whose own K is 4."""
    words = np.full((1, 1, 16), 0x01010101, np.uint32)
    call = encoded(A, words, packed=True, **{"b_steps_axis": np.int32(2), **changes})
    return {**call, "b_axes": axes(1, 2)}


# Each of the two groups of steps has its own scales.
SCALED_RAGGED_K = {
    **RAGGED_K,
    **encoded(
        A8, B8, np.float32([[1, 1], [4, 4]]), f32(2, 4), s32(2, 1), a_scale=True, b_scale=True
    ),
    "a_params_axes": axes(3, 0),
    "b_params_axes": axes(3, 2),
}

MALFORMED_ENCODINGS = {
    "unequal_fp8_blocks": (in_fp8_blocks(4, 2), "same equal blocks"),
    "long_fp8_blocks": (in_fp8_blocks(k=2048), "at most 512 steps"),
    "blocks_of_int8": (in_fp8_blocks(a_dtype="int8"), "int8 or uint8 b"),
    "summed_steps": (over_columns(b_steps_axis=np.int32(1)), "and not of a"),
    "quantised_gradient": (over_columns(quantize_a=True), "no parameters of a"),
    "too_few_blocks": (with_blocks(in_panels(2)), r"b_scale.*\[1, 3, 16\]"),
    "unstated_block": (with_blocks(SCALES, b_block=np.int32(0)), "equal blocks"),
    "negative_block": (with_blocks(SCALES, b_block=np.int32(-16)), "cannot be negative"),
    "block_in_a_word": (with_blocks(SCALES, b_block=np.int32(14)), "whole words"),
    "loose_offset": (
        {**encoded(A, B8, f32(4), f32(4), b_scale=True, b_offset=True), "b_params_axes": axes(2)},
        "need a packed b with scales along K",
    ),
    "loose_half_scale": (scaled(A, np.ones(4, "float16"), 2), "b_scale must be float32"),
    "short_offset": (with_blocks(SCALES, in_panels(2), b_offset=True), "b_offset has shape"),
    "integer_scale": (with_blocks(INNER), "b_scale must be float32, bfloat16"),
    "float_inner_scale": (with_blocks(SCALES, in_panels(2), **OUTER), "b_scale must be int8"),
    "short_outer_scale": (with_blocks(INNER, in_panels(1), **OUTER), r"must be \[1, 2, 16\]"),
    "no_outer_block": (with_blocks(INNER, in_panels(2), b_outer_scale=True), "go together"),
    "outer_block_in_a_block": (
        with_blocks(INNER, in_panels(2), **{**OUTER, "b_outer_block": np.int32(24)}),
        "multiple of b_block",
    ),
    "outer_offset_alone": (with_blocks(SCALES, b_outer_offset=True), "needs b_offset"),
    "too_few_words_of_int6": (with_blocks(SCALES, b_dtype=np.int32(18)), r"\[1, 9, 16\]"),
    "exponents_as_weights": (with_blocks(SCALES, b_dtype=np.int32(17)), "b_dtype"),
    "fp4_zero_point": (
        with_blocks(SCALES, INNER, b_dtype=np.int32(16), b_zero_point=True),
        "no zero point",
    ),
    "fp4_integers": (with_blocks(SCALES, b_dtype=np.int32(16), quantize_a=True), "int8 or uint8 b"),
    "int4_whole_rows": (
        encoded(A, PANELS, packed=True, b_dtype=np.int32(5), quantize_a=True),
        "without blocks of K",
    ),
    "no_encoding": ({"operands": (A, B8)}, "b must be float32"),
    "other_dtype": (encoded(A, B), "b must be int8"),
    "unknown_dtype": (encoded(A, PANELS, packed=True, b_dtype=np.int32(99)), "b_dtype"),
    "negative_dtype": (encoded(A, PANELS, packed=True, b_dtype=np.int32(-1)), "b_dtype"),
    "loose_int4": (encoded(A, B8, b_dtype=np.int32(5)), "only packed"),
    "too_few_words": (encoded(A, PANELS, packed=True, b_dtype=np.int32(0)), r"\[1, 3, 16\]"),
    "narrow_panels": (encoded(A, PANELS[..., :4], packed=True), r"\[1, 1, 16\]"),
    "packed_k_first": ({**encoded(A, PANELS, packed=True), "b_axes": axes(1, 2)}, "end in N and K"),
    "no_params_axes": (encoded(A, B8, f32(4), b_scale=True), "go together"),
    "short_scale": (scaled(A, f32(3), 2), "has size 4"),
    "scale_of_rows": (scaled(A, f32(2), 0), "must be its own"),
    "uneven_blocks": (scaled(A, f32(2), 1), "equal blocks"),
    "part_words": (scaled(A, f32(3), 1), "whole words"),
    "integer_a_float_b": (encoded(A8, PANELS, packed=True, b_dtype=np.int32(1)), "int8 or uint8 b"),
    "float_result": (encoded(A8, B8), "out must be int32"),
    "integer_result": ({**encoded(A, B8), **INT32_OUT}, "out must be float32"),
    "activation": ({**encoded(A8, B8), **INT32_OUT, **epilogue(activation=np.int32(1))}, "no act"),
    "wide_clamp": (
        {
            **encoded(A8, B8, *np.int32([1, 0, 0]), requantize=True, hi=np.int32(128)),
            "b_params_axes": axes(),
            "results": (np.ones((2, 4), "int8"),),
        },
        "must fit out's dtype",
    ),
    "quantised_twice": (encoded(A8, B8, quantize_a=True), "a must be float32"),
    "k_first": ({**encoded(A.T, B8, quantize_a=True), "a_axes": axes(1, 0)}, "must end in K"),
    "sum": ({**encoded(A, B8), **SUM_OF_B}, "no sum of b"),
    "ragged_k": ({**RAGGED_K, **encoded(A, B8, s32(2, 1))}, "ragged K"),
}


def view(shape, strides, offset=0):
    return np.int64([offset, *shape, *strides])


def blas(*operands, **fields):
    flags = dict.fromkeys(("alpha", "beta", "a_in_out", "b_in_out", "residual_in_out"), False)
    views = {f"{name}_view": fields.pop(name, None) for name in ("a", "residual", "out")}
    return {"operands": operands, "blas": flags | fields, **views}


def with_view(*layout, **flags):
    return blas(f32(6), B, a=view(*layout), **flags)


def into(*layout):
    return {**blas(A, B, f32(8), out=view(*layout)), "results": (f32(8),), "aliases": {2: 0}}


MALFORMED |= {
    "no_alpha": (blas(A, B, alpha=True), "none for alpha"),
    "vector_alpha": (blas(A, B, f32(0), alpha=True), "must be a scalar"),
    "narrow_alpha": (blas(A, B, np.float16(1), alpha=True), "alpha must be float32"),
    "beta_alone": (blas(A, B, f32(), beta=True), "need a residual"),
    "blas_with_groups": ({**blas(), **RAGGED_M}, "blas takes no"),
    "view_of_a_matrix": (blas(A, B, a=view((2, 3), (3, 1))), "needs a vector"),
    "few_strides": (with_view((2, 3), (3,)), "a stride for each"),
    "view_without_blas": ({"a_view": view((2, 3), (3, 1))}, "unknown attribute"),
    "past_the_end": (with_view((2, 3), (3, 1), 1), "leaves that buffer"),
    "before_the_start": (with_view((2, 3), (-3, 1), 2), "leaves that buffer"),
    "negative_offset": (with_view((2, 3), (0, 0), -1), "leaves that buffer"),
    "overflowing_stride": (with_view((2, 3), (1, -(2**63))), "leaves that buffer"),
    "negative_size": (with_view((-2, 3), (3, 1)), "too large"),
    "in_no_out": (with_view((2, 3), (3, 1), a_in_out=True), "needs a view of out"),
    "repeating_out": (into((2, 4), (0, 1)), "overlap"),
    "out_past_the_end": (into((2, 4), (5, 1)), "leaves that buffer"),
    "unaliased_out": ({**into((2, 4), (4, 1)), "aliases": {}}, "must be aliased"),
    "aliased_operand": ({"operands": (f32(2, 4), f32(4, 4)), "aliases": {0: 0}}, "only out may"),
    "aliased_bias": (
        {"operands": (A, B, f32(2, 4)), "bias_axes": axes(0, 2), "aliases": {2: 0}},
        "only out may",
    ),
    "mixed_complex": ({"operands": (A.astype("complex64"), B)}, "b must be complex64"),
    "complex_activation": (
        {"operands": (A.astype("complex64"), B), **epilogue(activation=np.int32(1))},
        "no activation",
    ),
}


class CallingTest(backends.BackendTest):
    def call(self, workspace=4096, base=VALID, **changes):
        attributes = {k: v for k, v in {**base, **changes}.items() if v is not None}
        operands, results = attributes.pop("operands"), list(attributes.pop("results"))
        if self.backend == "cuda" and workspace is not None:
            results.append(np.zeros(workspace, np.uint8))
        aliases = attributes.pop("aliases", {})
        handler = jax.ffi.ffi_call(
            f"jax_gemm_{self.backend}", results, input_output_aliases=aliases
        )
        # Traced afresh, because an eager call's cache takes 1 and np.int32(1) for the same value.
        return jax.device_get(jax.jit(lambda *xs: handler(*xs, **attributes))(*operands))


class HandlerTest(CallingTest):
    @parameterized.parameters(*HANDLERS)
    def test_a_malformed_call_is_an_error(self, backend):
        self.use(backend)
        for name, (changes, message) in MALFORMED.items():
            # JAX raises either, depending on whether the program ran synchronously.
            with self.assertRaisesRegex(
                (jax.errors.JaxRuntimeError, ValueError), f"(?s)jax_gemm: .*{message}", msg=name
            ):
                self.call(**changes)
        np.testing.assert_array_equal(self.call()[0], f32(2, 4) * 3)

    @parameterized.parameters(*HANDLERS)
    def test_a_malformed_encoding_is_an_error(self, backend):
        self.use(backend)
        for name, (changes, message) in MALFORMED_ENCODINGS.items():
            with self.assertRaisesRegex(
                (jax.errors.JaxRuntimeError, ValueError), f"(?s)jax_gemm: .*{message}", msg=name
            ):
                self.call(**changes)
        np.testing.assert_array_equal(self.call(**scaled(A, f32(4) * 2, 2))[0], f32(2, 4) * 6)

    @parameterized.parameters(*HANDLERS)
    def test_the_forms_that_training_needs(self, backend):
        self.use(backend)
        np.testing.assert_array_equal(self.call(**in_fp8_blocks())[0], f32(2, 4) * 16)
        np.testing.assert_array_equal(
            self.call(**SCALED_RAGGED_K)[0], [f32(2, 4) * 2, f32(2, 4) * 4]
        )
        if backend == "cpu":
            np.testing.assert_array_equal(self.call(**over_columns())[0], f32(2, 4) * 3)

    @parameterized.parameters(*HANDLERS)
    def test_a_malformed_quantisation_is_an_error(self, backend):
        def quantize(*operands, steps=32, blocks=1, element="int8", block=32, tile=1):
            results = np.ones((1, 3, steps), element), f32(blocks, 1, 3)
            handler = jax.ffi.ffi_call(f"jax_gemm_{self.backend}_quantize", results)
            options = {"transposes": True, "block": np.int32(block), "tile": np.int32(tile)}
            return jax.device_get(jax.jit(lambda *xs: handler(*xs, **options))(*operands))

        self.use(backend, must_run=False)
        x, groups = f32(1, 5, 3) * 127, (s32(-4, 2, 2**31 - 1), np.int32(1))
        for operands, changes, message in (
            ((x,), {"block": 64}, "block must be"),
            ((x,), {"tile": 32}, "tile must be"),
            ((x,), {"steps": 5}, "whole blocks"),
            ((x,), {"block": 0, "blocks": 2, "steps": 5}, "whole blocks"),
            ((x,), {"element": "uint8"}, "int8 or fp8"),
            ((x[0],), {}, "three axes"),
            ((x[..., :2],), {}, "matrices and lines"),
            ((x, groups[0]), {}, "sizes and a start"),
            ((x, *groups), {"steps": 64, "blocks": 2}, "whole blocks"),
        ):
            with self.assertRaisesRegex((jax.errors.JaxRuntimeError, ValueError), message):
                quantize(*operands, **changes)
        values, scales = quantize(x, *groups, steps=128, blocks=4)
        np.testing.assert_array_equal(scales, 1)
        np.testing.assert_array_equal(values[0], [127 * np.isin(range(128), (0, 1, 32, 33))] * 3)

    @parameterized.parameters(*HANDLERS)
    def test_the_numbers_of_the_packed_dtypes_are_permanent(self, backend):
        self.use(backend)
        panels = np.full((1, 1, 16), 0x4000C4BE, np.uint32)
        firsts = (2.012008, -1520, -4.742188, -66, 190, -2, -1.75, -1.5)
        for number, expected in enumerate(firsts):
            y = self.call(**encoded(A[:, :1], panels, packed=True, b_dtype=np.int32(number)))[0]
            np.testing.assert_allclose(y, f32(2, 4) * expected, rtol=1e-6)

    @parameterized.parameters(*HANDLERS)
    def test_the_attributes_of_parameters_in_panels_are_permanent(self, backend):
        self.use(backend)
        np.testing.assert_array_equal(self.call(**EVERY_PARAMETER)[0], f32(2, 4) * 40)
        # The high bits of int6 are 1 and 0 by turns, so its elements are -15 and -31.
        for number, words, weight in ((15, 5, 1), (16, 5, 0.5), (18, 9, -23)):
            call = with_blocks(SCALES, words=words, b_dtype=np.int32(number))
            np.testing.assert_array_equal(self.call(**call)[0], f32(2, 4) * 40 * weight)

    @parameterized.parameters(*HANDLERS)
    def test_a_block_may_be_far_longer_than_k(self, backend):
        self.use(backend)
        longest = np.int32(2**31 - 16)
        for quantize_a in (False, True):
            blocks = {**OUTER, "b_block": longest, "b_outer_block": longest}
            call = with_blocks(in_panels(1, "int8"), in_panels(1), quantize_a=quantize_a, **blocks)
            np.testing.assert_allclose(self.call(**call)[0], f32(2, 4) * 40, rtol=1e-6)

    @parameterized.product(backend=(*HANDLERS, "host-sm80"), k=(3, 32))
    def test_an_int8_a_needs_no_scale_beside_a_packed_b_with_one(self, backend, k):
        self.use(backend)
        panels = np.full((1, -(-k // 4), 16), 0x01010101, np.uint32)
        call = encoded(np.ones((2, k), "int8"), panels, f32(4) * 2, packed=True, b_scale=True)
        np.testing.assert_array_equal(
            self.call(**call, b_params_axes=axes(2))[0], f32(2, 4) * 2 * k
        )

    @parameterized.parameters(*HANDLERS)
    def test_the_numbers_of_the_activations_are_permanent(self, backend):
        self.use(backend)
        for number, expected in enumerate((-3, 0, -0.0036374, -0.0040497, -0.1422776, -1)):
            changes = epilogue(activation=np.int32(number), clamp_lo=np.float32(-1))
            y = self.call(operands=(A, -B), **changes)[0]
            np.testing.assert_allclose(y, f32(2, 4) * expected, atol=1e-6)

    @parameterized.parameters(*HANDLERS)
    def test_grouped_calls_clamp_any_sizes_and_start(self, backend):
        self.use(backend)
        self.assertEqual(self.call(**RAGGED_M)[0][:, 0].tolist(), [3, 0])
        self.assertEqual(self.call(**RAGGED_K)[0][:, 0, 0].tolist(), [2, 1])
        most = 2**31 - 1
        for start, sizes, rows, depths in (
            (1, (-5, most), [0, 3], [0, 2]),
            (-most, (most, most), [3, 3], [3, 0]),
            (most, (most, 1), [0, 0], [0, 0]),
        ):
            groups = (s32(*sizes), np.int32(start))
            y = self.call(**{**RAGGED_M, "operands": (A, W, *groups)}, start_axes=axes())[0]
            self.assertEqual(y[:, 0].tolist(), rows)
            y = self.call(**{**RAGGED_K, "operands": (A, B, *groups)}, start_axes=axes())[0]
            self.assertEqual(y[:, 0, 0].tolist(), depths)

    @parameterized.parameters(*HANDLERS)
    def test_an_index_is_clamped_to_its_lines(self, backend):
        self.use(backend)
        lines, most = np.arange(1, 6, dtype=np.float32)[:, None], 2**31 - 1
        for entries, expected in (((3, 1, 3), (4, 2, 4)), ((most, -most, -1), (5, 1, 1))):
            call = with_operand(with_operand(INDEXED_M, 0, lines * f32(3)), 3, s32(*entries[:2]))
            self.assertEqual(self.call(**call)[0][:, 0].tolist(), [3 * x for x in expected[:2]])
            call = with_operand(with_operand(INDEXED_K, 1, lines * f32(4)), 3, s32(*entries))
            self.assertEqual(
                self.call(**call)[0][:, 0, 0].tolist(), [sum(expected[:2]), expected[2]]
            )

    @parameterized.product(backend=HANDLERS, dtype=("int32", "int8"))
    def test_integer_rows_in_no_group_are_zero(self, backend, dtype):
        self.use(backend)
        # This multiplier and exponent stand for a factor of 1.
        parameters = np.int32([2**30, 1, 0]) if dtype == "int8" else ()
        operands = (np.ones((4, 3), "int8"), np.ones((2, 3, 8), "int8"), *parameters, s32(0, 1))
        call = encoded(*operands, requantize=dtype == "int8", hi=np.int32(127))
        call |= {"results": (np.zeros((4, 8), dtype),)}
        y = self.call(**RAGGED_M | call, b_params_axes=axes() if dtype == "int8" else None)[0]
        self.assertEqual(y.tolist(), [[3] * 8, *[[0] * 8] * 3])

    @parameterized.parameters(*HANDLERS)
    def test_the_operands_of_blas_have_a_permanent_order(self, backend):
        self.use(backend)
        views = {
            "a": view((2, 3), (0, -1), 2),
            "residual": view((2, 4), (5, 1)),
            "residual_in_out": True,
        }
        operands = np.float32([1, 2, 3]), B, f32() * 10, f32() * 2, np.arange(9, dtype="float32")
        call = blas(*operands, alpha=True, beta=True, out=view((2, 4), (5, 1)), **views)
        y = self.call(**call, residual_axes=axes(0, 2), results=(f32(9),), aliases={4: 0})[0]
        self.assertEqual(y.tolist(), [60, 62, 64, 66, 4, 70, 72, 74, 76])

    @parameterized.parameters(*HANDLERS[1:])
    def test_cuda_takes_any_workspace_but_needs_one(self, backend):
        self.use(backend)
        for workspace in (0, 1, 256, 257, 1000):
            y, total, _ = self.call(workspace, **SUM_OF_B)
            self.assertEqual((y.tolist(), total.tolist()), ([[3] * 4] * 2, [3] * 4))
        with self.assertRaisesRegex(
            (jax.errors.JaxRuntimeError, ValueError), "must be the workspace"
        ):
            self.call(None)
