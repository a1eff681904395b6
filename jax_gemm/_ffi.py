"""Turns a spec into an FFI call. docs/ffi.md describes the schema."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jax_gemm import _activation
from jax_gemm._native import SCHEMA_VERSION, Library
from jax_gemm._primitive import result_types
from jax_gemm._spec import A_PARAMS, B_PARAMS, GemmSpec, accumulator, flatten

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

    target: str
    kernel: str
    attributes: dict[str, Any]
    operand_dtypes: list[Any]
    results: list[jax.ShapeDtypeStruct]
    workspace: int | None


def _attributes(spec: GemmSpec) -> dict[str, Any]:
    clamp = spec.activation if isinstance(spec.activation, _activation.Clamp) else None
    with np.errstate(over="ignore"):
        lo, hi = np.array((clamp.lo, clamp.hi) if clamp else (0, 0), np.float32)
    attributes = {
        "version": np.int32(SCHEMA_VERSION),
        "epilogue": {
            "activation": np.int32(_ACTIVATIONS[_activation.name_of(spec.activation)]),
            "clamp_lo": lo,
            "clamp_hi": hi,
            "gated": spec.gated,
            "aux": spec.aux,
            "derivative": spec.derivative,
            "sum_of": np.int32(_SUMS[spec.sum_of]),
        },
        "allow_tf32": lax.Precision.HIGHEST not in (spec.precision or ()),
        "split_accumulator": spec.config.split_accumulator,
    }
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


def prepare(library: Library, spec: GemmSpec, avals: Sequence[Any]) -> Call:
    dtypes = spec.operands([aval.dtype for aval in avals])
    if library.name == "cuda" and dtypes.a[0] != dtypes.b[0]:
        # cuBLASLt multiplies like with like. The CPU kernels convert as they read.
        wide = (accumulator(*dtypes.a, *dtypes.b),)
        dtypes = dtypes._replace(a=wide, b=wide * len(dtypes.b))
    if library.name == "cpu" and spec.sum is not None:
        spec = spec.replace(sum_dtype=np.dtype(np.float32))
    results = [jax.ShapeDtypeStruct(r.shape, r.dtype) for r in result_types(*avals, spec=spec)]

    symbolic = sum(jax.export.is_symbolic_dim(d) for aval in avals[:2] for d in aval.shape)
    stand_in = 1 << max(min(_SYMBOLIC_BITS, _ALL_SYMBOLIC_BITS // max(symbolic, 1)), 1)

    def describe(dtype: Any, shape: Sequence[Any]) -> tuple[str, list[int]]:
        return dtype.name, [stand_in if jax.export.is_symbolic_dim(d) else d for d in shape]

    attributes = _attributes(spec)
    workspace, kernel = library.module.plan(
        attributes,
        [describe(dtype, aval.shape) for dtype, aval in zip(flatten(dtypes), avals, strict=True)],
        [describe(result.dtype, result.shape) for result in results],
        min(spec.config.max_workspace, 2**62),
    )
    return Call(library.target, kernel, attributes, flatten(dtypes), results, workspace)


def run(call: Call, *flat: jax.Array) -> list[jax.Array]:
    operands = [x.astype(dtype) for x, dtype in zip(flat, call.operand_dtypes, strict=True)]
    workspace = (
        [] if call.workspace is None else [jax.ShapeDtypeStruct((call.workspace,), np.uint8)]
    )
    handler = jax.ffi.ffi_call(call.target, call.results + workspace)
    return list(handler(*operands, **call.attributes))[: len(call.results)]
