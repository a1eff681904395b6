"""What all converters check of a checkpoint's arrays, and how they find the size of its groups."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_gemm._src.core.aliases import Shape
from jax_gemm._src.core.dtypes import describe
from jax_gemm._src.operands import blocks

WORDS = ("int32", "uint32")
EXPONENTS = ("uint8", "float8_e8m0fnu")
OTHER_FP8 = {name: f"AMD's {name}" for name in ("float8_e4m3fnuz", "float8_e5m2fnuz")}


def stored_array(
    caller: str,
    name: str,
    given: ArrayLike | None,
    dtypes: Sequence[str],
    rank: int = 0,
    variants: Mapping[str, str] | None = None,
) -> jax.Array:
    """An array of one of the `dtypes`, with at least `rank` axes.

    `variants` names the variants that we do not serve, by the dtype that gives them away.
    """
    if given is None:
        raise TypeError(f"{caller}: {name} is missing. Pass the checkpoint's array of that name.")
    # JAX would narrow 64-bit types before they could be refused.
    x = given if isinstance(given, jax.Array) else np.asarray(given)
    if variants and x.dtype.name in variants:
        raise ValueError(
            f"{caller}: {describe(name, x)} belongs to {variants[x.dtype.name]}, which is not "
            f"supported. It must be {' or '.join(dtypes)}."
        )
    if x.dtype.name not in dtypes:
        raise TypeError(
            f"{caller}: {describe(name, x)} must be {' or '.join(dtypes)}, as in the checkpoint. "
            "If it holds the bits of such an array, pass a .view() of it."
        )
    if x.ndim < rank or 0 in x.shape[x.ndim - rank :]:
        raise ValueError(f"{caller}: {describe(name, x)} needs {rank} axes that are not empty.")
    return jnp.asarray(x)


def check_shape(caller: str, name: str, x: jax.Array, shape: Shape, because: str) -> None:
    if x.shape != shape:
        raise ValueError(f"{caller}: {describe(name, x)} must have the shape {shape}, {because}.")


def concrete(caller: str, name: str, given: ArrayLike) -> np.ndarray:
    """An array whose values decide the shape of the result, or whether there is one."""
    if isinstance(given, jax.core.Tracer):
        raise TypeError(f"{caller}: {name} cannot be traced. Close over it, as a NumPy array.")
    return np.asarray(given)


def size_pair(caller: str, name: str, given: Sequence[int]) -> tuple[int, int]:
    if np.shape(given) != (2,) or not all(blocks.is_size(size) for size in given):
        raise ValueError(f"{caller}: {name}={given!r} must be two positive integers, for N and K.")
    return int(given[0]), int(given[1])


def block_size(caller: str, name: str, given: int | None, size: int, count: int) -> int:
    """How many of `size` elements share each of `count` scales. `name` is the argument that says.

    The last block may be partial, so the shapes alone can mislead: 8 scales for 960 elements fit
    blocks of 120 and of 128. They are trusted only if they give a whole power of two.
    """
    if given is None:
        block, rest = divmod(size, count)
        if count == 1 or (rest == 0 and block.bit_count() == 1):
            return block
        raise ValueError(
            f"{caller}: {count} scales for {size} elements do not tell how many share one. Pass "
            f"{name}, from the checkpoint's quantization_config."
        )
    if given != -1 and not blocks.is_size(given):
        raise ValueError(f"{caller}: {name}={given!r} must be a positive integer, or -1 for all.")
    block = size if given == -1 else min(int(given), size)
    if (needed := blocks.count(size, block)) != count:
        raise ValueError(
            f"{caller}: with {given} for {name}, {size} elements need {needed} scales, but have "
            f"{count}."
        )
    return block


def groups_of_inputs(
    caller: str,
    name: str,
    g_idx: ArrayLike | None,
    inputs: Shape,
    count: int,
    group_size: int | None,
    reorder: bool,
) -> tuple[int, np.ndarray | None]:
    """The size of the `count` groups, and the order that sorts the inputs by group, if any must.

    `g_idx` has the shape `inputs`, which is `[..., K]`, and holds the group of each input.
    """
    k = inputs[-1]
    if g_idx is None:
        if reorder:
            raise ValueError(f"{caller}: reorder=True needs {name}.")
        return block_size(caller, "group_size", group_size, k, count), None
    groups = concrete(caller, name, g_idx)
    if groups.dtype.kind not in "iu":
        raise TypeError(f"{caller}: {describe(name, groups)} must hold integers.")
    if groups.shape not in (inputs, (k,)):
        raise ValueError(f"{caller}: {describe(name, groups)} must have the shape {inputs}.")
    if group_size is None:
        group_size = int((groups == 0).sum(-1).max(initial=1))
    in_order = np.arange(k) // (k if group_size == -1 else max(group_size, 1))
    if in_order[-1] != count - 1 or (np.sort(groups) != in_order).any():
        raise ValueError(
            f"{caller}: {describe(name, groups)} must put {group_size} inputs into each of the "
            f"{count} groups that have scales, and fewer only into the last."
        )
    block = block_size(caller, "group_size", group_size, k, count)
    if (groups == in_order).all():
        return block, None
    if not reorder:
        raise ValueError(
            f"{caller}: {name} scatters each group over K (desc_act, or activation order), and a "
            "QArray's blocks are contiguous. Pass reorder=True to sort K by group, and multiply "
            f"the result by x[..., np.argsort({name}, stable=True)]."
        )
    return block, np.argsort(groups, stable=True).astype(np.int32)


def in_order_of(order: jax.Array | None, codes: jax.Array) -> jax.Array:
    """Applies the order of `groups_of_inputs` to `[..., N, K]`."""
    if order is None:
        return codes
    order = jnp.broadcast_to(order, (*codes.shape[:-2], codes.shape[-1]))
    take = jnp.vectorize(lambda matrix, i: matrix[:, i], signature="(n,k),(k)->(n,k)")
    ordered: jax.Array = take(codes, order)
    return ordered


def matrix_blocks(values: jax.Array, rows: int, steps: int) -> Shape:
    """The `block` of a `QArray` whose matrices each have scales of their own."""
    return (*(1,) * (values.ndim - 2), rows, steps)
