"""Tensors at any offset and strides inside a vector."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.core.aliases import DType
from jax_gemm._src.core.dtypes import accumulator, describe
from jax_gemm._src.operands.record import Record

# The most elements to compare one by one, and the most steps of NumPy's search for a shared one.
_MAX_LISTED, _MAX_SEARCHED = 1 << 24, 1 << 16
_MAX_VOLUME = 1 << 60


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def __str__(self) -> str:
        return f"shape {self.shape}, strides {self.strides} and offset {self.offset}"

    @property
    def span(self) -> tuple[int, int]:
        """Its first and its last place, if it has any."""
        reach = [(size - 1) * stride for size, stride in zip(*self[:2], strict=True)]
        return self.offset + sum(min(x, 0) for x in reach), self.offset + sum(
            max(x, 0) for x in reach
        )

    def may_repeat(self) -> bool:
        """Whether two elements share a place. For a huge interleaved layout, it assumes so."""
        reach, nests = 0, True
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            nests &= size == 1 or stride > reach
            reach += (size - 1) * stride
        count = math.prod(self.shape)
        if nests or count == 0:
            return False
        if count > min(reach + 1, _MAX_LISTED):
            return True
        places = sum(map(operator.mul, np.indices(self.shape, sparse=True), self.strides))
        return len(np.unique(places)) < count

    def may_meet(self, other: "Layout") -> bool:
        # These arrays are never read. NumPy only solves the equation of their addresses.
        origin = np.zeros(1, np.uint8)
        first, second = (
            np.lib.stride_tricks.as_strided(origin, (2, *x.shape), (x.offset, *x.strides))[1, ...]
            for x in (self, other)
        )
        search: Any = _MAX_SEARCHED
        return np.may_share_memory(first, second, search)

    def _places(self, buffer: jax.Array) -> jax.Array:
        dtype = np.dtype(np.int32 if self.span[1] < 2**31 else np.int64)
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise ValueError(
                f"gemm: here a view of {describe('a buffer', buffer)} has to be copied, which "
                "needs jax_enable_x64 for so many elements."
            )
        places = jnp.full(self.shape, self.offset, dtype)
        for axis, stride in enumerate(self.strides):
            places += lax.broadcasted_iota(dtype, self.shape, axis) * stride
        return places

    def read(self, buffer: jax.Array) -> jax.Array:
        if 0 in self.shape:
            return jnp.zeros_like(buffer, shape=self.shape)
        # Widened, so that the gradients of elements that share a place add up in float32.
        wide = buffer.astype(accumulator(buffer.dtype))
        return wide.at[self._places(buffer)].get(mode="promise_in_bounds").astype(buffer.dtype)

    def write(self, buffer: jax.Array, values: jax.Array) -> jax.Array:
        if 0 in self.shape:
            return buffer
        places = self._places(buffer)
        return buffer.at[places].set(values, unique_indices=True, mode="promise_in_bounds")


class View(Record):
    """What `view` returns. It is a pytree whose one leaf is the buffer."""

    LEAVES = ("buffer",)
    STATIC = ("layout",)
    buffer: jax.Array
    layout: Layout

    @classmethod
    def _static_from_json(cls, fields: list[Any]) -> tuple[object, ...]:
        ((shape, strides, offset),) = fields
        return (Layout(tuple(shape), tuple(strides), offset),)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def astype(self, dtype: DTypeLike) -> "View":
        return View.unchecked(self.buffer.astype(dtype), self.layout)

    def squeeze(self, axis: Sequence[int]) -> "View":
        shape, strides = (
            tuple(x for i, x in enumerate(values) if i not in axis) for values in self.layout[:2]
        )
        return View.unchecked(self.buffer, Layout(shape, strides, self.layout.offset))


def view(buffer: ArrayLike, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> View:
    """An operand or the result of `gemm` inside a 1-D buffer, which the kernels use in place.

    Element `[i, j]` is `buffer[offset + i * strides[0] + j * strides[1]]`, and likewise for other
    ranks. Strides count elements. They may be negative and, except in a result, zero or
    overlapping. All but `buffer` are Python integers.

    >>> signal, taps = jnp.arange(5.0), jnp.array([1.0, 10.0])
    >>> jg.gemm(jg.view(signal, (4, 2), (1, 1)), taps).tolist()  # A convolution.
    [10.0, 21.0, 32.0, 43.0]
    """
    if not isinstance(buffer, jax.Array | np.ndarray):
        raise TypeError(f"view: buffer must be an array, but is a {type(buffer).__name__}.")
    try:
        sizes, steps = (tuple(map(operator.index, values)) for values in (shape, strides))
        layout = Layout(sizes, steps, operator.index(offset))
    except TypeError:
        raise TypeError(
            f"view: shape {shape} and strides {strides} must be sequences of Python integers, and "
            f"offset {offset} one. For a traced offset, cut the buffer with jax.lax.dynamic_slice."
        ) from None
    if buffer.ndim != 1 or len(sizes) != len(steps) or min(sizes, default=0) < 0:
        raise ValueError(
            f"view: {layout} do not fit {describe('buffer', buffer)}. A view needs a 1-D buffer, "
            "sizes that are not negative, and one stride for each."
        )
    if math.prod(max(size, 1) for size in sizes) > _MAX_VOLUME:
        raise ValueError(f"view: {layout} have over 2**60 elements. Use a smaller shape.")
    first, last = layout.span
    if 0 not in sizes and not 0 <= first <= last < buffer.shape[0]:
        raise ValueError(
            f"view: {layout} reach from element {first} to {last}, which is outside "
            f"{describe('buffer', buffer)}. Strides and the offset count elements, not bytes."
        )
    # What is never used may be any number, and would not fit the kernels' integers.
    steps = tuple(0 if size == 1 or 0 in sizes else x for size, x in zip(sizes, steps, strict=True))
    return View.unchecked(buffer, Layout(sizes, steps, 0 if 0 in sizes else layout.offset))
