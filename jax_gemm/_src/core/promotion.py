"""The dtypes that a layer accepts, and those in which it hands its operands on."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_gemm._src.core.activation import Fused
from jax_gemm._src.core.aliases import DType
from jax_gemm._src.core.dtypes import BYTES, FLOATS, HALF_FLOATS, WIDE, describe
from jax_gemm._src.core.spec import Parts


def check_dtype(dtype: DType, what: str) -> None:
    if dtype.name not in FLOATS + WIDE:
        raise TypeError(
            f"{what} has the unsupported dtype {dtype.name}. Convert it with .astype() to one of "
            f"{', '.join(FLOATS + WIDE)}. Two operands of int8 or uint8 give int32."
        )


def check_result(what: str, dtype: DType, out_dtype: DType, activation: Fused) -> None:
    """`dtype` is that of a product, which is to become `out_dtype`."""
    if (out_dtype.kind == "c") != (dtype.kind == "c") or (activation and dtype.kind == "c"):
        raise TypeError(
            f"{what} is {dtype.name}. Real and complex do not mix in preferred_element_type, and "
            "the activations are real."
        )
    if out_dtype.kind == "i" and (dtype.kind != "i" or activation not in (None, "relu")):
        raise TypeError(
            f"{what} is {dtype.name}. An int32 result needs two operands of int8 or uint8, and its "
            "only activation is relu. For floats, pass preferred_element_type=jnp.float32."
        )


def readable_as(parts: Parts, dtype: DTypeLike) -> Parts:
    """Converts to `dtype`, but for 16-bit floats that the kernels widen as they read them."""
    names = {part.dtype.name for part in parts}
    if dtype == np.float32 and len(names) == 1 and names <= set(HALF_FLOATS):
        dtype = parts[0].dtype
    return tuple(
        jax.ShapeDtypeStruct(part.shape, dtype)
        if isinstance(part, jax.ShapeDtypeStruct)
        else part.astype(dtype)
        for part in parts
    )


def as_addend(caller: str, name: str, parts: Parts, wide: DType) -> Parts:
    """For what the epilogue combines with a product that is summed in `wide`."""
    for part in parts:
        if jnp.iscomplexobj(part) and wide.kind != "c":
            raise TypeError(
                f"{caller}: {describe(name, part)} is complex, but the product is real. Make an "
                "operand complex too."
            )
        if wide.kind == "i" and jnp.issubdtype(part.dtype, jnp.inexact):
            raise TypeError(
                f"{caller}: the product is int32, so {describe(name, part)} must hold integers. "
                "For a product of floats, pass preferred_element_type=jnp.float32."
            )
    return readable_as(parts, wide)


def promote(caller: str, *operands: tuple[str, Parts]) -> DType:
    """The dtype of the product of two operands, each given with its description."""
    if all(part.dtype.name in BYTES for _, parts in operands for part in parts):
        return np.dtype(np.int32)
    for text, parts in operands:
        if jnp.issubdtype(parts[0].dtype, jnp.inexact):
            check_dtype(parts[0].dtype, f"{caller}: {text}")
    dtype: DType = jnp.result_type(*(part for _, parts in operands for part in parts))
    check_dtype(dtype, f"{caller}: the product of {' and '.join(text for text, _ in operands)}")
    return dtype
