"""Turns a spec into an FFI call. docs/ffi.md describes the schema."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jax_gemm._src.backends import dispatch, kernel_types
from jax_gemm._src.backends.native import SCHEMA_VERSION, Library
from jax_gemm._src.core import activation
from jax_gemm._src.core.aliases import Aval
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.dtypes import TRAITS
from jax_gemm._src.core.spec import GemmSpec
from jax_gemm._src.primitive.primitive import result_types

_ACTIVATIONS = {None: 0, "relu": 1, "gelu": 2, "gelu_erf": 3, "silu": 4, "clamp": 5}
_SUMS = {None: 0, "output": 1, "b": 2}

# Workspace is sized as if each symbolic dimension were 2**10, or less where that would make the
# problem too large. The handler fits its work to any size.
_SYMBOLIC_BITS, _ALL_SYMBOLIC_BITS = 10, 30


# By name. Each is a NumPy scalar or array, a bool, or a dictionary of those.
Attributes = dict[str, Any]

# Takes the operands of a custom call, and returns all its results, the workspace included.
Handler = Callable[..., Sequence[jax.Array]]


class Call(NamedTuple):
    """One call of a handler."""

    attributes: Attributes
    operands: list[jax.ShapeDtypeStruct]
    results: list[jax.ShapeDtypeStruct]
    passed: Sequence[int]  # Which of a primitive's operands each of those is.
    updated: int | None = None  # The operand whose memory the first result takes over.


def _epilogue(spec: GemmSpec) -> Attributes:
    clamp = spec.activation if isinstance(spec.activation, activation.Clamp) else None
    with np.errstate(over="ignore"):
        lo, hi = np.array((clamp.lo, clamp.hi) if clamp else (0, 0), np.float32)
    return {
        "activation": np.int32(_ACTIVATIONS[activation.name_of(spec.activation)]),
        "clamp_lo": lo,
        "clamp_hi": hi,
        "gated": spec.gated,
        "aux": spec.aux,
        "derivative": spec.derivative,
        "sum_of": np.int32(_SUMS[spec.sum_of]),
    }


def _encoding(spec: GemmSpec) -> Attributes:
    """The three formats in the schema's flat form, from which ffi/core makes them again."""
    a, b, out = spec.formats
    lo, hi = out.clamp or (0, 0)
    # These are left out where they are not needed, so that such a call is the one that 0.1.0 made.
    optional = {
        "b_offset": b.has_offset,
        "b_outer_scale": b.has_outer_scale,
        "b_outer_offset": b.has_outer_offset,
        "b_block": np.int32(b.block),
        "b_outer_block": np.int32(b.outer_block),
    }
    present: Attributes = {name: value for name, value in optional.items() if value}
    if b.k_axis is not None:
        present["b_steps_axis"] = np.int32(spec.labels.index(b.k_axis))
    return present | {
        "a_scale": a.has_scale,
        "a_zero_point": a.has_zero_point,
        "quantize_a": a.is_dynamic,
        "b_scale": b.has_scale,
        "b_zero_point": b.has_zero_point,
        "packed": b.is_packed,
        "b_dtype": np.int32(TRAITS[b.element_name].number),
        "requantize": out.is_requantized,
        "lo": np.int32(lo),
        "hi": np.int32(hi),
    }


def _labels(spec: GemmSpec) -> Attributes:
    """The axes of each tensor that is present, with the labels renumbered from 0."""
    names = ("a", "b", "out", "bias", "residual", "z", "sum")
    labelled = {name: getattr(spec, name) for name in names}
    # The schema gives the parameters of the result the same axes as those of b.
    for name, form in zip(("a_params", "b_params", "b_params"), spec.formats, strict=True):
        if form.has_params:
            labelled[name] = form.axes
    attributes: Attributes = {}
    if spec.ragged is not None:
        labelled.update(zip(("sizes", "start"), spec.ragged.operand_axes, strict=False))
        attributes["ragged_axis"] = np.int32(spec.labels.index(spec.ragged.axis))
    for name, axes in labelled.items():
        if axes is not None:
            attributes[f"{name}_axes"] = np.array([spec.labels.index(x) for x in axes], np.int32)
    return attributes


def _hints(config: Config) -> Attributes:
    attributes: Attributes = {"split_accumulator": config.split_accumulator}
    if config.autotune:
        attributes["autotune"] = True
    for name in ("sm_count", "avg_m", "avg_n", "avg_k"):
        hint = getattr(config, name)
        if hint is not None and (hint > 0 or name != "sm_count"):
            attributes[name] = np.int32(min(hint, 2**31 - 1))
    return attributes


def _attributes(spec: GemmSpec) -> Attributes:
    attributes: Attributes = {
        "version": np.int32(SCHEMA_VERSION),
        "epilogue": _epilogue(spec),
        "allow_tf32": kernel_types.allows_tf32(spec),
    }
    if spec.is_encoded:
        attributes["encoding"] = _encoding(spec)
    return attributes | _labels(spec) | _hints(spec.config)


def describe(library: Library, spec: GemmSpec, avals: Sequence[Aval]) -> Call:
    assert not spec.awaits_quantization
    spec, dtypes = kernel_types.for_kernels(library.name, spec, avals)
    return Call(
        _attributes(spec),
        [jax.ShapeDtypeStruct(x.shape, dtype) for x, dtype in zip(avals, dtypes, strict=True)],
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in result_types(*avals, spec=spec)],
        range(len(avals)),
    )


def gpu_capability() -> int | None:
    """The compute capability of JAX's first NVIDIA GPU, if it has one: 100 for sm_100."""
    try:
        major, minor = jax.devices("cuda")[0].compute_capability.split(".")
    except (RuntimeError, AttributeError):
        return None
    return 10 * int(major) + int(minor)


def _for_planning(call: Call, max_workspace: int) -> tuple[object, ...]:
    symbolic = sum(jax.export.is_symbolic_dim(d) for x in call.operands[:2] for d in x.shape)
    stand_in = 1 << max(min(_SYMBOLIC_BITS, _ALL_SYMBOLIC_BITS // max(symbolic, 1)), 1)
    operands, results = (
        [
            (x.dtype.name, [stand_in if jax.export.is_symbolic_dim(d) else d for d in x.shape])
            for x in types
        ]
        for types in (call.operands, call.results)
    )
    return call.attributes, operands, results, min(max_workspace, 2**62)


def ask(
    library: Library,
    question: Literal["multiplies_fp8", "reads_index"],
    call: Call,
    max_workspace: int,
    capability: int,
) -> bool:
    """Whether such a GPU has a route that gives the call to its tensor cores as it is."""
    answer = getattr(library.module, question, None)
    return answer is not None and answer(*_for_planning(call, max_workspace), capability)


def plan(library: Library, call: Call, max_workspace: int) -> tuple[int | None, str]:
    """The bytes of workspace, if the handler takes any, and the kernel's description."""
    capability = gpu_capability() if library.name == "cuda" else None
    gpu = {"capability": capability} if capability else {}
    workspace, kernel = library.module.plan(*_for_planning(call, max_workspace), **gpu)
    return workspace, kernel


def run(
    library: Library,
    call: Call,
    workspace: int | None,
    *flat: jax.Array,
    waits: bool = False,
    annotate: Callable[[Handler], Handler] = lambda handler: handler,
) -> list[jax.Array]:
    """A call that `waits` for a token makes its program asynchronous."""
    operands = [flat[i].astype(x.dtype) for i, x in zip(call.passed, call.operands, strict=True)]
    if waits:
        operands.append(dispatch.token())
    scratch = [] if workspace is None else [jax.ShapeDtypeStruct((workspace,), np.uint8)]
    aliases = {} if call.updated is None else {call.updated: 0}
    handler = jax.ffi.ffi_call(library.target, call.results + scratch, input_output_aliases=aliases)
    results = annotate(functools.partial(handler, **call.attributes))(*operands)
    return list(results)[: len(call.results)]
