"""The dtypes that a layer accepts, and those in which it hands its operands on."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._spec import Parts

_DTYPES = ("float32", "bfloat16", "float16", "float64", "complex64", "complex128")


def check_dtype(dtype: Any, what: str) -> None:
    if dtype.name not in _DTYPES:
        raise TypeError(
            f"{what} has the unsupported dtype {dtype.name}. Convert it with .astype() to one of "
            f"{', '.join(_DTYPES)}."
        )


def describe(name: str, array: Any) -> str:
    return f"{name} {array.dtype.name}{list(array.shape)}"


def readable_as(parts: Parts, dtype: Any) -> Parts:
    """Converts to `dtype`, but for 16-bit floats that the kernels widen as they read them."""
    if dtype == np.float32 and {part.dtype.name for part in parts} in ({"bfloat16"}, {"float16"}):
        dtype = parts[0].dtype
    return tuple(
        jax.ShapeDtypeStruct(part.shape, dtype)
        if isinstance(part, jax.ShapeDtypeStruct)
        else lax.convert_element_type(part, dtype)
        for part in parts
    )


def as_addend(caller: str, name: str, parts: Parts, wide: Any) -> Parts:
    """For what the epilogue combines with a product that is summed in `wide`."""
    for part in parts:
        if jnp.iscomplexobj(part) and wide.kind != "c":
            raise TypeError(
                f"{caller}: {describe(name, part)} is complex, but the product is real. Make an "
                "operand complex too."
            )
    return readable_as(parts, wide)


def promote(caller: str, *operands: tuple[str, Parts]) -> Any:
    """The dtype of the product of two operands, each given with its description."""
    for text, parts in operands:
        if jnp.issubdtype(parts[0].dtype, jnp.inexact):
            check_dtype(parts[0].dtype, f"{caller}: {text}")
    dtype = jnp.result_type(*(part for _, parts in operands for part in parts))
    check_dtype(dtype, f"{caller}: the product of {' and '.join(text for text, _ in operands)}")
    return dtype
