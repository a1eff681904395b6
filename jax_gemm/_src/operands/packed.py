"""Weights in the layout that the CPU kernels read fastest. docs/quantization.md has the format."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.core.aliases import DType, PyTree
from jax_gemm._src.core.axes import unsplit
from jax_gemm._src.core.dtypes import BYTES, FLOATS, describe, steps_per_word
from jax_gemm._src.core.formats import PANEL, Padding, unpacked_shape
from jax_gemm._src.core.gated import Gated, join, split
from jax_gemm._src.operands import codec
from jax_gemm._src.operands.qarray import QArray, check_blocks
from jax_gemm._src.operands.record import Record

_PLAIN = FLOATS + BYTES


class Format(NamedTuple):
    dtype: str
    # N and K if they end inside a panel or a word, else 0. Such an axis cannot be split.
    uneven: tuple[int, int]
    # For the scale and the zero point, how many columns shared one when they were packed.
    columns: tuple[int, ...]
    transposed: bool  # Whether `pack` was given [N, K].
    activations: str | None

    @property
    def padding(self) -> Padding:
        return codec.padding_of(self.uneven, jnp.dtype(self.dtype))


def _agree(panels: jax.Array, params: list[jax.Array], form: Format) -> bool:
    if panels.ndim < 3 or panels.shape[-1] != PANEL or panels.dtype != np.uint32:
        return False
    sizes = unpacked_shape(panels.shape, jnp.dtype(form.dtype), form.padding)[-2:]
    return all(known in (0, size) for known, size in zip(form.uneven, sizes, strict=True)) and all(
        x.shape == (*panels.shape[:-2], *params[0].shape[-2:-1], PANEL)
        and x.dtype == dtype
        and x.shape[-2] != 0
        and panels.shape[-2] % x.shape[-2] == 0
        for x, dtype in zip(params, (np.float32, np.int32), strict=False)
    )


class Packed(Record):
    """What `pack` returns. It is a pytree, and the same on every machine.

    Its leading axes are those of the weights, so `vmap`, `scan` and `jax.tree.map` can slice them.

    >>> w = jg.pack(jnp.arange(6.0).reshape(2, 3))
    >>> w.shape, w.unpack().tolist()
    ((2, 3), [[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]])
    """

    # A checkpoint stores these names and not the format, so the version is part of the first.
    LEAVES = ("panels_v1", "scale", "zero_point")
    STATIC = ("format",)
    # Each is a `Gated` pair if the weights are. The parameters are [..., panels, blocks, 16].
    panels_v1: PyTree
    scale: PyTree
    zero_point: PyTree
    format: Format

    @classmethod
    def _static_from_json(cls, fields: list[Any]) -> tuple[object, ...]:
        ((dtype, uneven, columns, *options),) = fields
        return (Format(dtype, tuple(uneven), tuple(columns), *options),)

    def __init__(self) -> None:
        raise TypeError("A Packed is made by jax_gemm.pack.")

    @property
    def dtype(self) -> DType:
        dtype: DType = jnp.dtype(self.format.dtype)
        return dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights as they were given to `pack`."""
        panels, *params = (x for x in parts_of(self)[0] if x is not None)
        if not _agree(panels, params, self.format):
            found = ", ".join(describe("a leaf", x) for x in (panels, *params))
            raise ValueError(
                f"Packed: with {found}, it is no longer what pack made. Map or slice only the "
                "weights' own leading axes, split N and K only in whole panels and blocks, and "
                "keep the dtypes."
            )
        *leading, n, k = unpacked_shape(panels.shape, self.dtype, self.format.padding)
        return (*leading, n, k) if self.format.transposed else (*leading, k, n)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def unpack(self) -> Any:
        """The weights that were packed, bit for bit and in their layout."""
        return _unpack(self)


def parts_of(w: Packed) -> list[tuple[jax.Array, jax.Array | None, jax.Array | None]]:
    """The panels, scale and zero point of each part."""
    panels = split(w.panels_v1)
    params = (split(x) or (None,) * len(panels) for x in (w.scale, w.zero_point))
    return list(zip(panels, *params, strict=True))


@jax.jit
def _unpack(w: Packed) -> Any:
    parts: list[Any] = []
    for panels, *packed in parts_of(w):
        arrays = [codec.from_panels(panels, w.dtype, w.format.padding)]
        given = (x for x in packed if x is not None)
        for in_panels, columns in zip(given, w.format.columns, strict=False):
            x = codec.params_from_panels(in_panels, w.format.padding)
            arrays.append(x if columns == 1 else unsplit(x)[..., ::columns, :])
        values, *params = (x if w.format.transposed else x.mT for x in arrays)
        parts.append(QArray.unchecked(values, *(*params, None)[:2]) if params else values)
    return join(parts)


@functools.partial(jax.jit, static_argnums=1)
def _pack_part(w: jax.Array | QArray, transposed: bool) -> tuple[jax.Array | None, ...]:
    values, *params = (x if transposed else x.mT for x in jax.tree.leaves(w))
    # With all the leading axes and all the columns, so that every leaf is sliced and split alike.
    shape = (*values.shape[:-1], max(math.lcm(*(x.shape[-1] for x in params)), 1))
    params = [codec.to_panels(codec.spread(x, shape), as_bits=False) for x in params]
    scale, zero_point, *_ = *params, None, None
    panels = codec.to_panels(codec.without_derivative("pack", values), as_bits=True)
    return panels, scale, zero_point


def _check_part(w: jax.Array | QArray, transposed: bool, activations: str | None) -> None:
    if w.ndim < 2:
        raise ValueError(f"pack: {describe('w', w)} must be a matrix, or a stack of them.")
    if any(map(jax.export.is_symbolic_dim, w.shape[-2:])):
        raise ValueError(f"pack: {describe('w', w)} needs a fixed K and N. Pack before exporting.")
    blocks = set()
    if isinstance(w, QArray):
        axis = -1 if transposed else -2
        blocks = {x.shape[axis] for x in jax.tree.leaves(w)[1:]} - {0, 1}
        check_blocks("pack", describe("w", w), blocks, w.shape[axis], axis)
        steps = steps_per_word(w.dtype)
        if any(w.shape[axis] // count % steps for count in blocks):
            raise ValueError(
                f"pack: the blocks of {describe('w', w)} with {describe('scale', w.scale)} must be "
                f"multiples of {steps}. Quantise it with another block."
            )
    elif w.dtype.name not in _PLAIN:
        raise TypeError(
            f"pack: {describe('w', w)} must be a QArray, or one of {', '.join(_PLAIN)}."
        )
    if activations and not (isinstance(w, QArray) and w.dtype.name in BYTES and not blocks):
        raise ValueError(
            f"pack: activations={activations} needs int8 or uint8 weights without blocks along K, "
            f"and not this {describe('w', w)}. Pass jax_gemm.quantize(w)."
        )


def pack(
    w: ArrayLike | QArray | Gated,
    *,
    transpose_b: bool = False,
    activations: DTypeLike | None = None,
) -> Packed:
    """Lays out constant weights once, so that a CPU need not do it in every call.

    The result goes wherever `matmul`, `mlp`, `ragged_dot` and `moe` take a weight, and needs no
    `transpose_b` there. The gradient with respect to x works; `pack` itself has none.

    Args:
      w: `[..., K, N]` in float32, bfloat16 or float16; a `QArray`; or a `Gated` pair of either.
        Plain int8 or uint8 is for `integer_matmul`.
      transpose_b: whether `w` is stored `[..., N, K]`.
      activations: with `jnp.int8` (or `jnp.uint8`, which gives the same results), each call
        quantises the rows of x, and multiplies integers.

    >>> w = jg.pack(jg.quantize(jnp.full((4, 2), 127.0)), activations=jnp.int8)
    >>> jg.matmul(jnp.array([0.0, 255.0, 0.9, 0.2]), w).round().tolist()
    [32512.0, 32512.0]
    """
    name = None if activations is None else jnp.dtype(activations).name
    if name not in (None, *BYTES):
        raise TypeError(f"pack: activations must be jnp.int8, jnp.uint8 or None, and not {name}.")
    if not all(isinstance(x, QArray | jax.Array | np.ndarray) for x in split(w) or (w,)):
        raise TypeError(
            f"pack: w must be an array, a QArray or a Gated pair of them, but is "
            f"{jax.tree.structure(w) if isinstance(w, Gated) else type(w).__name__}."
        )
    parts = [x if isinstance(x, QArray) else jnp.asarray(x) for x in split(w)]
    for part in parts:
        _check_part(part, transpose_b, name)
    if len({(x.dtype, *(y.shape for y in jax.tree.leaves(x))) for x in parts}) > 1:
        raise ValueError(
            f"pack: {describe('w.gate', parts[0])} and {describe('w.up', parts[1])} must have one "
            "shape and dtype, and be quantised alike."
        )
    packed = [_pack_part(part, bool(transpose_b)) for part in parts]
    leaves = (None if same[0] is None else join(same) for same in zip(*packed, strict=True))
    n_axis, k_axis = (-2, -1) if transpose_b else (-1, -2)
    n, k = parts[0].shape[n_axis], parts[0].shape[k_axis]
    padding = codec.padding_of((n, k), parts[0].dtype)
    form = Format(
        dtype=parts[0].dtype.name,
        uneven=(n if padding[0] else 0, k if padding[1] else 0),
        columns=tuple(max(n // max(x.shape[n_axis], 1), 1) for x in jax.tree.leaves(parts[0])[1:]),
        transposed=bool(transpose_b),
        activations=name,
    )
    return Packed.unchecked(*leaves, form)
