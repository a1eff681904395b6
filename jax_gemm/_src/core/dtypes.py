"""The one table of the dtypes that the kernels know, and what follows from it."""

import enum
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_gemm._src.core.aliases import DType, Shaped

_Algorithm = lax.DotAlgorithmPreset


class Kind(enum.Enum):
    FLOAT = enum.auto()  # Any tensor may have it, and its products are summed in float32.
    SMALL_FLOAT = enum.auto()  # A float that only quantised operands have.
    EXPONENT = enum.auto()  # A power of two, which only parameters are.
    SIGNED = enum.auto()
    UNSIGNED = enum.auto()
    DOUBLE = enum.auto()
    COMPLEX = enum.auto()


class Traits(NamedTuple):
    number: int  # As in ffi/core/dtype.h. Exported programs store it, so it is permanent.
    bits: int
    kind: Kind
    # The dot algorithm that says what the kernels do anyway with two operands of this dtype.
    algorithm: lax.DotAlgorithmPreset | None = None


# By NumPy's name. It lacks int6, which exists only in packed words and is otherwise held in int8.
TRAITS = {
    "float32": Traits(0, 32, Kind.FLOAT, _Algorithm.F32_F32_F32),
    "bfloat16": Traits(1, 16, Kind.FLOAT, _Algorithm.BF16_BF16_F32),
    "float16": Traits(2, 16, Kind.FLOAT, _Algorithm.F16_F16_F32),
    "int8": Traits(3, 8, Kind.SIGNED),
    "uint8": Traits(4, 8, Kind.UNSIGNED),
    "int4": Traits(5, 4, Kind.SIGNED),
    "float8_e4m3fn": Traits(6, 8, Kind.SMALL_FLOAT),
    "float8_e5m2": Traits(7, 8, Kind.SMALL_FLOAT),
    "int16": Traits(8, 16, Kind.SIGNED),
    "int32": Traits(9, 32, Kind.SIGNED),
    "uint32": Traits(10, 32, Kind.UNSIGNED),
    "float64": Traits(11, 64, Kind.DOUBLE, _Algorithm.F64_F64_F64),
    "complex64": Traits(12, 64, Kind.COMPLEX),
    "complex128": Traits(13, 128, Kind.COMPLEX),
    "uint4": Traits(15, 4, Kind.UNSIGNED),
    "float4_e2m1fn": Traits(16, 4, Kind.SMALL_FLOAT),
    "float8_e8m0fnu": Traits(17, 8, Kind.EXPONENT),
    "int6": Traits(18, 6, Kind.SIGNED),
}


def _names(*kinds: Kind, bits: int | None = None) -> tuple[str, ...]:
    return tuple(name for name, x in TRAITS.items() if x.kind in kinds and bits in (None, x.bits))


FLOATS = _names(Kind.FLOAT)
HALF_FLOATS = _names(Kind.FLOAT, bits=16)
WIDE = _names(Kind.DOUBLE, Kind.COMPLEX)
BYTES = _names(Kind.SIGNED, Kind.UNSIGNED, bits=8)
FP8 = _names(Kind.SMALL_FLOAT, bits=8)
UNSIGNED = _names(Kind.UNSIGNED)
# Those that a QArray may hold.
QUANTIZED = (*BYTES, *_names(Kind.SIGNED, Kind.UNSIGNED, bits=4), *_names(Kind.SMALL_FLOAT))
# Those that its scales and offsets keep, and those that they may have under outer ones.
FACTORS = (*FLOATS, "float8_e4m3fn", "float8_e8m0fnu")
INNER_FACTORS = (*BYTES, "float8_e4m3fn")


def bits_of(dtype: DType) -> int:
    return TRAITS[dtype.name].bits


def held_in(element: str) -> DType:
    """The dtype of an array of such elements."""
    dtype: DType = jnp.dtype("int8" if element == "int6" else element)
    return dtype


class Unit(NamedTuple):
    """The fewest steps of K that fill whole words of 32 bits, and those words."""

    steps: int
    words: int


def unit_of(element: str) -> Unit:
    bits = TRAITS[element].bits
    return Unit(32 // math.gcd(32, bits), bits // math.gcd(32, bits))


def accumulator(*dtypes: DTypeLike) -> DType:
    """The dtype in which values of these dtypes are summed.

    Floats of under 32 bits count as float32. Integers count only if there are no floats, and then
    the last one decides.
    """
    narrow = [jnp.issubdtype(d, jnp.floating) and jnp.finfo(d).bits < 32 for d in dtypes]
    wide = [np.float32 if n else d for d, n in zip(dtypes, narrow, strict=True)]
    return np.result_type(*([d for d in wide if np.dtype(d).kind in "fc"] or wide[-1:]))


def describe(name: str, array: Shaped) -> str:
    """An argument as messages show it: `w float32[64, 8]`."""
    return f"{name} {array.dtype.name}{list(array.shape)}"
