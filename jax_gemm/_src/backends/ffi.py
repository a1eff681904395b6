"""Turns a spec into an FFI call. docs/ffi.md describes the schema."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_gemm._src.backends import dispatch, kernel_types
from jax_gemm._src.backends.native import SCHEMA_VERSION, Library
from jax_gemm._src.core import activation
from jax_gemm._src.core.spec import A_PARAMS, B_PARAMS, GemmSpec
from jax_gemm._src.primitive.primitive import result_types

_ACTIVATIONS = {None: 0, "relu": 1, "gelu": 2, "gelu_erf": 3, "silu": 4, "clamp": 5}
_B_DTYPES = (
    "float32",
    "bfloat16",
    "float16",
    "int8",
    "uint8",
    "int4",
    "float8_e4m3fn",
    "float8_e5m2",
)
_SUMS = {None: 0, "output": 1, "b": 2}

# Workspace is sized as if each symbolic dimension were 2**10, or less where that would make the
# problem too large. The handler fits its work to any size.
_SYMBOLIC_BITS, _ALL_SYMBOLIC_BITS = 10, 30


class Call(NamedTuple):
    """One call of a handler."""

    attributes: dict[str, Any]
    operands: list[jax.ShapeDtypeStruct]
    results: list[jax.ShapeDtypeStruct]
    passed: Sequence[int]  # Which of a primitive's operands each of those is.
    updated: int | None = None  # The operand whose memory the first result takes over.


def _attributes(spec: GemmSpec) -> dict[str, Any]:
    clamp = spec.activation if isinstance(spec.activation, activation.Clamp) else None
    with np.errstate(over="ignore"):
        lo, hi = np.array((clamp.lo, clamp.hi) if clamp else (0, 0), np.float32)
    attributes = {
        "version": np.int32(SCHEMA_VERSION),
        "epilogue": {
            "activation": np.int32(_ACTIVATIONS[activation.name_of(spec.activation)]),
            "clamp_lo": lo,
            "clamp_hi": hi,
            "gated": spec.gated,
            "aux": spec.aux,
            "derivative": spec.derivative,
            "sum_of": np.int32(_SUMS[spec.sum_of]),
        },
        "allow_tf32": kernel_types.allows_tf32(spec),
        "split_accumulator": spec.config.split_accumulator,
    }
    if spec.config.autotune:
        attributes["autotune"] = True
    labelled = {name: getattr(spec, name) for name in ("a", "b", "out", "bias", "residual", "z")}
    labelled["sum"] = spec.sum
    if (encoding := spec.encoding) is not None:
        flags = ("a_scale", "a_zero_point", "quantize_a", "b_scale", "b_zero_point")
        attributes["encoding"] = {
            **{name: getattr(encoding, name) for name in flags},
            "packed": encoding.padding is not None,
            "b_dtype": np.int32(_B_DTYPES.index(encoding.b_dtype.name)),
            "requantize": encoding.clamp is not None,
            **dict(zip(("lo", "hi"), map(np.int32, encoding.clamp or (0, 0)), strict=True)),
        }
        for side, names in (("a", A_PARAMS), ("b", B_PARAMS)):
            if any(getattr(spec.operand_axes, name) for name in names):
                labelled[f"{side}_params"] = getattr(encoding, f"{side}_axes")
    if spec.ragged is not None:
        labelled.update(zip(("sizes", "start"), spec.ragged.operand_axes, strict=False))
        attributes["ragged_axis"] = np.int32(spec.labels.index(spec.ragged.axis))
    for name, axes in labelled.items():
        if axes is not None:
            attributes[f"{name}_axes"] = np.array([spec.labels.index(x) for x in axes], np.int32)
    for name in ("sm_count", "avg_m", "avg_n", "avg_k"):
        hint = getattr(spec.config, name)
        if hint is not None and (hint > 0 or name != "sm_count"):
            attributes[name] = np.int32(min(hint, 2**31 - 1))
    return attributes


def describe(library: Library, spec: GemmSpec, avals: Sequence[Any]) -> Call:
    spec, dtypes = kernel_types.for_kernels(library.name, spec, avals)
    return Call(
        _attributes(spec),
        [jax.ShapeDtypeStruct(x.shape, dtype) for x, dtype in zip(avals, dtypes, strict=True)],
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in result_types(*avals, spec=spec)],
        range(len(avals)),
    )


def plan(library: Library, call: Call, max_workspace: int) -> tuple[int | None, str]:
    """The bytes of workspace, if the handler takes any, and the kernel's description."""
    symbolic = sum(jax.export.is_symbolic_dim(d) for x in call.operands[:2] for d in x.shape)
    stand_in = 1 << max(min(_SYMBOLIC_BITS, _ALL_SYMBOLIC_BITS // max(symbolic, 1)), 1)
    operands, results = (
        [
            (x.dtype.name, [stand_in if jax.export.is_symbolic_dim(d) else d for d in x.shape])
            for x in types
        ]
        for types in (call.operands, call.results)
    )
    workspace, kernel = library.module.plan(
        call.attributes, operands, results, min(max_workspace, 2**62)
    )
    return workspace, kernel


def run(
    library: Library, call: Call, workspace: int | None, *flat: jax.Array, waits: bool = False
) -> list[jax.Array]:
    """A call that `waits` for a token makes its program asynchronous."""
    operands = [flat[i].astype(x.dtype) for i, x in zip(call.passed, call.operands, strict=True)]
    if waits:
        operands.append(dispatch.token())
    scratch = [] if workspace is None else [jax.ShapeDtypeStruct((workspace,), np.uint8)]
    aliases = {} if call.updated is None else {call.updated: 0}
    handler = jax.ffi.ffi_call(library.target, call.results + scratch, input_output_aliases=aliases)
    return list(handler(*operands, **call.attributes))[: len(call.results)]
