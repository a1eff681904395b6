"""Checks integer arguments: sizes of groups, offsets, experts' ids and zero points."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_gemm._src.core.aliases import NumpyArray, Size
from jax_gemm._src.core.axes import explicit_sharding
from jax_gemm._src.core.dtypes import describe
from jax_gemm._src.core.spec import Parts
from jax_gemm._src.operands import groups as groups_lib

_INT32 = np.iinfo(np.int32)

# As a caller may pass them.
Integers = ArrayLike | list[int] | tuple[int, ...]
# What was given on the host stays there, so that its values can be checked under jit too.
IntegerArray = jax.Array | NumpyArray


def is_concrete(x: object) -> bool:
    return not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)


def integers(caller: str, name: str, value: Integers) -> IntegerArray:
    """An array or a list of integers, as an array."""
    if not isinstance(value, jax.Array):
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        value = jnp.asarray(value) if is_traced else np.asarray(value)
        value = value if value.size else value.astype(np.int32)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(
            f"{caller}: {describe(name, value)} must hold integers. Convert it with .astype(int)."
        )
    return value


def to_int32(x: IntegerArray) -> IntegerArray:
    """Saturates, where a conversion would wrap around. NumPy arrays stay on the host."""
    limits = jnp.iinfo(x.dtype)
    if limits.max > _INT32.max:
        x = x.clip(*(np.array(v, x.dtype) for v in (max(limits.min, _INT32.min), _INT32.max)))
    return x if x.dtype == np.int32 else x.astype(np.int32)


def _at_least_bytes(value: Integers) -> Integers:
    nibbles = (jnp.int4, jnp.uint4)
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype in nibbles:
        return value.astype(np.int8)
    return value


def check_range(caller: str, name: str, value: Integers, lo: int, hi: int) -> jax.Array:
    """Integers as int32. Concrete ones must lie in the range, and traced ones are clamped to it."""
    value = integers(caller, name, _at_least_bytes(value))
    if not is_concrete(value):
        return jnp.clip(to_int32(value), lo, hi)
    found = np.asarray(value)
    if found.size and not lo <= int(found.min()) <= int(found.max()) <= hi:
        raise ValueError(
            f"{caller}: {describe(name, value)} must lie in [{lo}, {hi}], but spans {found.min()} "
            f"to {found.max()}."
        )
    return jnp.asarray(value.astype(np.int32))


def group_offset(
    caller: str, value: Integers | None, experts: Size | None = None, groups: Size | None = None
) -> IntegerArray | None:
    """Checks that `experts` weights from this offset on lie among `groups`, where that is known."""
    if value is None:
        return None
    value = integers(caller, "group_offset", value)
    if value.shape not in ((), (1,)):
        raise ValueError(
            f"{caller}: {describe('group_offset', value)} must be a scalar, or have shape [1]."
        )
    if is_concrete(value):
        offset = np.asarray(value).item()
        if offset < 0:
            raise ValueError(
                f"{caller}: group_offset is {offset}. It is the number of the first expert in the "
                "weights, and cannot be negative."
            )
        if isinstance(experts, int) and isinstance(groups, int) and offset + experts > groups:
            raise ValueError(
                f"{caller}: with group_offset={offset}, the weights hold experts {offset} to "
                f"{offset + experts - 1}, but group_sizes has {groups} groups. Pass the sizes of "
                "all groups, and not only of these."
            )
    return to_int32(value)


def check_count(caller: str, owner: str, count: Size, things: str) -> None:
    if not jax.export.is_symbolic_dim(count) and count > groups_lib.MAX_ROWS:
        raise ValueError(
            f"{caller}: {owner} has {count} {things}, and can have {groups_lib.MAX_ROWS}. "
            "Split the call."
        )


def group_sizes(caller: str, sizes: IntegerArray, rows: Size) -> IntegerArray:
    """Checks the values if they are concrete. The kernels clamp those that are not."""
    check_count(caller, "the ragged axis", rows, "rows")
    check_count(caller, "group_sizes", sizes.shape[-1] if sizes.ndim else 1, "groups")
    if jax.export.is_symbolic_dim(rows):
        return to_int32(sizes)
    if is_concrete(sizes) and sizes.size:
        values = np.asarray(sizes)
        if (least := int(values.min())) < 0:
            raise ValueError(
                f"{caller}: {describe('group_sizes', sizes)} holds {least}. A size counts a "
                "group's rows, and cannot be negative."
            )
        if (total := values.sum(-1, np.float64).max()) > rows:
            raise ValueError(
                f"{caller}: {describe('group_sizes', sizes)} sums to {total:.0f}, but there are "
                f"only {rows} rows. Pass each group's size, and not a running total."
            )
    return to_int32(sizes)


def group_operands(
    sizes: jax.Array, offset: jax.Array | None, experts: Size | None, rows: Size
) -> Parts:
    if (sharding := explicit_sharding(jax.typeof(sizes))) is not None:
        # Where a group starts depends on all the groups before it.
        sizes = jax.sharding.reshard(sizes, sharding.update(spec=jax.P()))
    if offset is None or experts is None:
        return (sizes,)
    return groups_lib.window(sizes, offset.reshape(()), experts, rows)
