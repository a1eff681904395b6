"""Which dtypes the native kernels take, and in which they get a GEMM's tensors."""

from collections.abc import Sequence

import numpy as np
from jax import lax

from jax_gemm._src.core.aliases import DType, Shaped
from jax_gemm._src.core.dtypes import BYTES, FLOATS, TRAITS, WIDE, accumulator, unit_of
from jax_gemm._src.core.formats import Formats, OperandFormat
from jax_gemm._src.core.spec import GemmSpec, Operands, flatten


def names_algorithm(spec: GemmSpec) -> bool:
    is_default = spec.precision in (None, lax.DotAlgorithmPreset.DEFAULT)
    return not (is_default or isinstance(spec.precision, tuple))


def allows_tf32(spec: GemmSpec) -> bool:
    if isinstance(spec.precision, tuple):
        return lax.Precision.HIGHEST not in spec.precision
    return not names_algorithm(spec)


def _multiplies_bytes(spec: GemmSpec, avals: Sequence[Shaped]) -> bool:
    """Plain 8-bit integers, whose sum wraps around in int32 as it would in the result's dtype."""
    fits = spec.out_dtype.kind in "iu" and spec.out_dtype.itemsize <= 4
    return not spec.is_encoded and fits and all(x.dtype.name in BYTES for x in avals[:2])


def _wide(spec: GemmSpec, avals: Sequence[Shaped]) -> DType:
    return accumulator(avals[0].dtype, avals[1].dtype, spec.out_dtype)


def _formats_objection(spec: GemmSpec, avals: Sequence[Shaped]) -> str:
    operands, form = spec.operands(avals), spec.formats.b
    steps, sizes = unit_of(form.element_name).steps, spec.sizes(avals)
    for x in operands.b_scale + operands.b_zero_point:
        for label, count in zip(form.axes, x.shape, strict=False):
            if label in spec.b_steps[-1:] and (form.block or sizes[label] // count) % steps != 0:
                return f"the kernels take blocks that are multiples of {steps}"
    if max(form.block, form.outer_block) >= 2**31:
        return "the kernels take blocks of fewer than 2**31 steps"
    if _wide(spec, avals).name in WIDE:
        return f"with quantised or packed operands, the kernels take {', '.join(FLOATS)}"
    return ""


def objection(spec: GemmSpec, avals: Sequence[Shaped]) -> str:
    """Why no kernel serves these dtypes."""
    names = {x.dtype.name for x in avals[:2]}
    algorithms = [TRAITS[name].algorithm if name in TRAITS else None for name in names]
    if names_algorithm(spec) and algorithms != [spec.precision]:
        return f"the kernels do not implement the dot algorithm {spec.precision} for these dtypes"
    if spec.is_encoded:
        return _formats_objection(spec, avals)
    if _multiplies_bytes(spec, avals):
        is_simple = len(set(spec.a) - set(spec.out)) == 1 and (spec.ragged_m or not spec.ragged)
        return "" if is_simple else "the integer kernels sum over one axis, which is not ragged"
    if others := sorted((names | {spec.out_dtype.name}) - {*FLOATS, *WIDE}):
        return (
            f"the kernels take {', '.join(FLOATS + WIDE)}, or 8-bit integers with an int32 result, "
            f"and not {others[0]} here"
        )
    return ""


def lacks_epilogue(spec: GemmSpec, avals: Sequence[Shaped]) -> bool:
    """With doubles, complex numbers and plain integers, the kernels fuse only what is linear."""
    return not (spec.only_adds or spec.is_encoded) and _wide(spec, avals) != np.float32


def for_kernels(
    library: str, spec: GemmSpec, avals: Sequence[Shaped]
) -> tuple[GemmSpec, list[DType]]:
    """The spec that a library runs, and the dtypes of its operands."""
    dtypes = spec.operands([aval.dtype for aval in avals])
    wide = _wide(spec, avals)
    if _multiplies_bytes(spec, avals):
        formats = Formats(a=OperandFormat(dtypes.a[0]), b=OperandFormat(dtypes.b[0]))
        spec = spec.replace(out_dtype=np.dtype(np.int32), formats=formats)
    elif wide.name in WIDE:
        tensors = Operands(*((wide,) * len(parts) for parts in dtypes))
        spec, dtypes = spec.replace(out_dtype=wide), tensors._replace(groups=dtypes.groups)
    elif library == "cuda" and not spec.is_encoded and dtypes.a[0] != dtypes.b[0]:
        # cuBLASLt multiplies like with like. The CPU kernels convert as they read.
        dtypes = dtypes._replace(a=(wide,), b=(wide,) * len(dtypes.b))
    if library == "cpu" and spec.sum is not None:
        spec = spec.replace(sum_dtype=np.dtype(np.float32))
    return spec, flatten(dtypes)
