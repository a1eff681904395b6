"""Exact products of 8-bit integers."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.core.aliases import DType
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.dtypes import BYTES, describe
from jax_gemm._src.core.formats import OperandFormat, Scaling
from jax_gemm._src.core.gated import Gated
from jax_gemm._src.operands import counts
from jax_gemm._src.operands.counts import check_range
from jax_gemm._src.operands.packed import Packed
from jax_gemm._src.operands.qarray import QArray
from jax_gemm._src.operands.record import Record
from jax_gemm._src.ops.arguments import OutSharding, check_arrays, compiled, make_options
from jax_gemm._src.ops.layer import K, Layers, N, Options
from jax_gemm._src.ops.stored import REQUANTIZE, Stored, stored_parts
from jax_gemm._src.primitive.primitive import gemm

_CALLER = "integer_matmul"
_INT32 = np.iinfo(np.int32)


class Requantize(Record):
    """Turns an int32 sum x into `clip(round(x * multiplier * 2**(exponent - 31)) + zero_point)`.

    It rounds once, with ties upwards. It is a pytree. Traced values are clamped to their ranges.

    Args:
      multiplier: in `[0, 2**31)`. Like the next two, a scalar or one for each column.
      exponent: in `[-31, 7]`.
      zero_point: in the range of `dtype`.
      dtype: int8, uint8 or int16.
      clamp: the least and the greatest result. By default those of `dtype`.

    >>> half = jg.Requantize.from_scale(0.5)
    >>> int(half.multiplier), int(half.exponent)
    (1073741824, 0)
    """

    LEAVES = ("multiplier", "exponent", "zero_point")
    STATIC = ("dtype", "clamp")
    multiplier: jax.Array
    exponent: jax.Array
    zero_point: jax.Array
    dtype: DType
    clamp: tuple[int, int]

    def __init__(
        self,
        multiplier: ArrayLike,
        exponent: ArrayLike,
        zero_point: ArrayLike = 0,
        dtype: DTypeLike = jnp.int8,
        clamp: tuple[int, int] | None = None,
    ) -> None:
        dtype = np.dtype(dtype)
        if dtype.name not in ("int8", "uint8", "int16"):
            raise TypeError(
                f"Requantize: dtype must be int8, uint8 or int16, and not {dtype.name}."
            )
        least, most = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
        bounds = (least, most) if clamp is None else clamp
        if not (
            isinstance(bounds, tuple | list)
            and len(bounds) == 2
            and all(isinstance(x, int | np.integer) for x in bounds)
            and least <= bounds[0] <= bounds[1] <= most
        ):
            raise ValueError(
                f"Requantize: clamp must be two Python integers with {least} <= lo <= hi <= {most} "
                f"for {dtype.name}, but is {clamp}."
            )
        self._set(
            multiplier=check_range("Requantize", "multiplier", multiplier, 0, int(_INT32.max)),
            exponent=check_range("Requantize", "exponent", exponent, -31, 7),
            zero_point=check_range("Requantize", "zero_point", zero_point, least, most),
            dtype=dtype,
            clamp=tuple(map(int, bounds)),
        )

    @classmethod
    def _static_from_json(cls, fields: list[Any]) -> tuple[object, ...]:
        return np.dtype(fields[0]), tuple(fields[1])

    @classmethod
    def from_scale(
        cls,
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        dtype: DTypeLike = jnp.int8,
        clamp: tuple[int, int] | None = None,
    ) -> Self:
        """From the concrete real multiplier `scale_a * scale_b / scale_y`, which is under 128."""
        if not counts.is_concrete(scale):
            raise TypeError(
                "Requantize.from_scale needs float64, and so a concrete scale. Call it outside "
                "jit, and pass the result in."
            )
        real = np.asarray(scale, np.float64)
        fraction, exponent = np.frexp(np.where(np.isfinite(real), real, 0))
        multiplier = np.floor(fraction * 2.0**31 + 0.5).astype(np.int64)
        carries = multiplier == 2**31
        multiplier, exponent = multiplier >> carries, exponent + carries
        if not np.all(np.isfinite(real) & (real >= 0) & (exponent <= 7)):
            raise ValueError(
                f"Requantize.from_scale: scale must lie in [0, 128), but spans {real.min()} to "
                f"{real.max()}. It is scale_a * scale_b / scale_y."
            )
        vanishes = exponent < -31
        return cls(multiplier * ~vanishes, exponent * ~vanishes, zero_point, dtype, clamp)


def _with_params(
    name: str, value: jax.Array | Packed, n_axis: int | None, **params: jax.Array | None
) -> Stored:
    """Gives each scalar or `[N]` parameter the operand's rank."""
    (part,) = stored_parts(value)
    part = part if isinstance(part, Stored) else Stored(part, {})
    columns = part.shape[n_axis] if n_axis is not None and part.ndim > 1 else 1
    fitted = {}
    for key, x in params.items():
        if x is None:
            continue
        if x.shape not in ((), (1,), (columns,)):
            each = "" if n_axis is None else f", or one for each of its {columns} columns"
            raise ValueError(
                f"{_CALLER}: {describe(key, x)} for {describe(name, value)} must be a scalar{each}."
            )
        is_column = [x.size != 1 and i - part.ndim == n_axis for i in range(part.ndim)]
        fitted[key] = x.reshape([x.size if flag else 1 for flag in is_column])
    return Stored(part.values, fitted, part.format)


@compiled
def _integer_matmul(
    options: Options,
    _: None,
    a: jax.Array,
    b: jax.Array | Packed,
    bias: jax.Array | None,
    a_zero_point: jax.Array | None,
    b_zero_point: jax.Array | None,
    requantize: Requantize | None,
) -> jax.Array:
    n_axis = -2 if options.transpose_b or isinstance(b, Packed) else -1
    of_result = {}
    if requantize is not None:
        rule = (requantize.multiplier, requantize.exponent, requantize.zero_point)
        of_result = dict(zip(REQUANTIZE, rule, strict=True))
    layers = Layers(
        options,
        a=_with_params("a", a, None, zero_point=a_zero_point),
        b=_with_params("b", b, n_axis, zero_point=b_zero_point, **of_result),
    )
    rows = layers.input("a")
    spec, operands = layers.layer(
        rows, layers.weight("b", rows, K, N, options.transpose_b), ("bias", bias)
    )
    if requantize is not None:
        result = OperandFormat(
            requantize.dtype,
            scaling=Scaling.FIXED_POINT,
            axes=spec.formats.b.axes,
            clamp=requantize.clamp,
        )
        spec = spec.replace(out_dtype=requantize.dtype, formats=spec.formats._replace(out=result))
    return gemm(spec, operands).y


def _zero_point(name: str, operand: ArrayLike | Packed, value: ArrayLike) -> jax.Array | None:
    dtype = np.dtype(getattr(operand, "dtype", type(operand)))
    has_more = isinstance(operand, Packed | QArray) and len(jax.tree.leaves(operand)) > 1
    if dtype.name not in BYTES or has_more:
        raise TypeError(
            f"{_CALLER}: {name} must be one int8 or uint8 array without a scale, but is "
            f"{'a QArray or a pair' if has_more else dtype.name}. For those, and for floats, "
            "use matmul."
        )
    if isinstance(value, int) and value == 0:
        return None
    limits = jnp.iinfo(dtype)
    return check_range(_CALLER, f"{name}_zero_point", value, int(limits.min), int(limits.max))


def integer_matmul(
    a: ArrayLike,
    b: ArrayLike | Packed,
    bias: ArrayLike | None = None,
    *,
    a_zero_point: ArrayLike = 0,
    b_zero_point: ArrayLike = 0,
    requantize: Requantize | None = None,
    transpose_b: bool = False,
    out_sharding: OutSharding = None,
    config: Config | None = None,
) -> jax.Array:
    """Computes `(a - a_zero_point) @ (b - b_zero_point) + bias` exactly, in int32.

    Nothing saturates: a sum beyond int32 wraps around. Shapes are as in `matmul`.

    Args:
      a, b: int8 or uint8, in any pairing. `b` may be packed.
      bias: integers that fit int32.
      a_zero_point: a scalar in a's range.
      b_zero_point: a scalar in b's range, or one for each column.
      requantize: turns the result into int8, uint8 or int16.

    >>> a, b = jnp.array([[200, 10]], jnp.uint8), jnp.array([[3], [-1]], jnp.int8)
    >>> jg.integer_matmul(a, b, a_zero_point=100).tolist()
    [[390]]
    >>> jg.integer_matmul(a, b, requantize=jg.Requantize.from_scale(0.125)).tolist()
    [[74]]
    """
    check_arrays(_CALLER, a=a, b=b, bias=bias)
    if isinstance(bias, Gated) or not isinstance(requantize, Requantize | None):
        raise TypeError(f"{_CALLER}: bias must be an array, and requantize a jax_gemm.Requantize.")
    options, _ = make_options(_CALLER, None, transpose_b, None, None, out_sharding, config)
    zero_points = _zero_point("a", a, a_zero_point), _zero_point("b", b, b_zero_point)
    if bias is not None and getattr(bias, "dtype", None) != np.int32:
        bias = check_range(_CALLER, "bias", bias, int(_INT32.min), int(_INT32.max))
    return _integer_matmul(options, None, a, b, bias, *zero_points, requantize)
