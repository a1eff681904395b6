"""Makes the `QArray` that the steps of a recognised dequantisation stand for.

Each step keeps the form `(values - zero_point) * scale + offset`, and changes only the parameters,
which stay as small as their blocks allow. The values are reshaped as the program does it, but its
last transposes are left to the labels of the call, so that they copy nothing.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemm._src.accelerate.blocks import Blocks, combine, common_block
from jax_gemm._src.accelerate.dequantization import Step
from jax_gemm._src.core.aliases import DType
from jax_gemm._src.core.axes import Axes
from jax_gemm._src.core.dtypes import BYTES
from jax_gemm._src.operands.qarray import QArray


def _last_reshape(steps: Sequence[Step]) -> int:
    return max((i for i, step in enumerate(steps) if step.name == "reshape"), default=-1)


def stored_axes(steps: Sequence[Step], axes: Axes) -> Axes:
    """The axes of the `QArray`, given those of the operand that the steps end in."""
    for step in reversed(steps[_last_reshape(steps) + 1 :]):
        if step.name == "transpose":
            axes = tuple(axes[i] for i in np.argsort(step.axes))
    return axes


def _after(step: Step, x: Blocks) -> Blocks:
    """One step of a parameter, before it meets the values."""
    match step.name:
        case "transpose":
            return x.transpose(step.axes)
        case "reshape":
            return x.reshape(step.shape)
        case "broadcast":
            return x.broadcast(step.shape, step.axes)
        case "slice":
            return x.slice(step.shape)
        case "convert":
            return x.map(lambda entries: entries.astype(step.dtype))
    return x


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether both are integer dtypes, and `wide` has every value of `narrow`."""
    if not (jnp.issubdtype(wide, jnp.integer) and jnp.issubdtype(narrow, jnp.integer)):
        return False
    outer, inner = jnp.iinfo(wide), jnp.iinfo(narrow)
    return bool(outer.min <= inner.min and inner.max <= outer.max)


def _narrowest(source: DType, steps: Sequence[Step]) -> DType:
    """The dtype that bounds the values of a parameter most, once it has taken these steps."""
    for dtype in (step.dtype for step in steps if step.name == "convert"):
        if not (_holds(dtype, source) or jnp.issubdtype(dtype, jnp.floating)):
            source = dtype
    return source


class _Weights:
    """The weights after some of the steps. A parameter is None until a step has set it."""

    def __init__(self, values: jax.Array) -> None:
        self.values = values
        self.params: dict[str, Blocks] = {}

    def transpose(self, order: Sequence[int]) -> None:
        self.values = self.values.transpose(order)
        self.params = {name: x.transpose(order) for name, x in self.params.items()}

    def reshape(self, shape: Sequence[int]) -> None:
        self.values = self.values.reshape(shape)
        self.params = {name: x.reshape(tuple(shape)) for name, x in self.params.items()}

    def _update(
        self, name: str, function: Callable[[jax.Array, jax.Array], jax.Array], x: Blocks
    ) -> None:
        self.params[name] = combine(function, self.params[name], x) if name in self.params else x

    def multiply(self, factor: Blocks) -> None:
        self._update("scale", jnp.multiply, factor)
        if "offset" in self.params:
            self._update("offset", jnp.multiply, factor)

    def subtract(self, amount: Blocks, dtype: DType | None, number: float | None) -> None:
        """All that is known of the amount is a dtype that holds it, or the number that it is."""
        if self.params or not jnp.issubdtype(self.values.dtype, jnp.integer):
            self._update("offset", jnp.add, amount.map(jnp.negative))
            return
        if dtype is not None and dtype.name in BYTES and _holds(dtype, self.values.dtype):
            self.values = self.values.astype(dtype)
        limits = jnp.iinfo(self.values.dtype)
        whole = amount.map(
            lambda x: jnp.clip(jnp.round(x), limits.min, limits.max).astype(np.int32)
        )
        self.params["zero_point"] = whole
        if number is not None:
            is_zero_point = number.is_integer() and limits.min <= number <= limits.max
        else:
            is_zero_point = dtype is not None and _holds(self.values.dtype, dtype)
        if not is_zero_point:
            # The kernels take only zero points that the values could have. The rest is an offset.
            self.params["offset"] = combine(lambda a, b: a.astype(b.dtype) - b, whole, amount)

    def apply(self, step: Step, source: jax.Array, order: Sequence[int]) -> None:
        """A step of arithmetic. `order` transposes the shape of its result into that of ours."""
        x = Blocks.of(source)
        for earlier in step.parameter:
            x = _after(earlier, x)
        x = x.broadcast(step.shape, range(len(x.shape))).transpose(order)
        x = x.map(lambda entries: entries.astype(np.float32))
        number = step.literal
        for dtype in (earlier.dtype for earlier in step.parameter):
            number = None if number is None else float(np.array(number).astype(dtype))
        match step.name:
            case "mul":
                self.multiply(x)
            case "div":
                self.multiply(x.map(jnp.reciprocal))
            case "sub":
                self.subtract(x, _narrowest(source.dtype, step.parameter), number)
            case "add":
                self.subtract(x.map(jnp.negative), None, None if number is None else -number)

    def as_qarray(self) -> QArray:
        one = Blocks.of(jnp.ones((), np.float32)).broadcast(self.values.shape, ())
        params = {"scale": one} | self.params
        # The kernels take a partial block only packed. Smaller equal blocks need no such copy.
        block = tuple(map(math.gcd, common_block(list(params.values())), self.values.shape))
        entries = {name: x.in_blocks_of(block).entries for name, x in params.items()}
        return QArray(self.values, **entries, block=block)


def rebuild(steps: Sequence[Step], values: jax.Array, sources: Sequence[jax.Array]) -> QArray:
    """Its axes are in the order of `stored_axes`. `sources` has an array for each parameter."""
    weights, remaining = _Weights(values), iter(sources)
    # The program's array is ours with the axes in this order.
    order = np.arange(values.ndim)
    for step in steps:
        if step.name == "transpose":
            order = order[list(step.axes)]
        elif step.name == "reshape":
            weights.transpose(order.tolist())
            weights.reshape(step.shape)
            order = np.arange(len(step.shape))
        elif step.name not in ("convert", "place"):
            weights.apply(step, next(remaining), np.argsort(order).tolist())
    return weights.as_qarray()
