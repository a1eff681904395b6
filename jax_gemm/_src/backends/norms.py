"""The ways in which a joint call can normalise float rows before it multiplies them.

Each reads the rows and up to two parameters. It gives the shapes in which the handler reads those
three, and the handler's attribute.
"""

from typing import NamedTuple

import numpy as np

from jax_gemm._src.backends.ffi import Attributes
from jax_gemm._src.core.aliases import Shape


class Standardization(NamedTuple):
    """`(rows - mean) / sqrt(variance + epsilon) * scale + bias`, along runs of `size` elements."""

    rows: int
    size: int
    centers: bool  # Otherwise the mean counts as 0.
    epsilon: float

    @property
    def name(self) -> str:
        return "layer_norm" if self.centers else "rms_norm"

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        return (self.rows, self.size), (self.size,), (self.size,)

    def attributes(self, has_scale: bool, has_bias: bool) -> Attributes:
        fields = {"centers": self.centers, "epsilon": np.float32(self.epsilon)}
        return {"joint.norm": {**fields, "scale": has_scale, "bias": has_bias}}


class Softmax(NamedTuple):
    """`softmax(where(mask, rows * factor + bias, fill))` along the last axis, in float32."""

    shapes: tuple[Shape, Shape, Shape]  # They have one rank, and broadcast to the first.
    factor: float
    fill: float
    inverts: bool  # Whether the fill goes where the mask is true.
    zeroes: bool  # Whether the result is 0 where the fill went, even in a row that is NaN.

    @property
    def name(self) -> str:
        return "softmax"

    def attributes(self, has_mask: bool, has_bias: bool) -> Attributes:
        numbers = {"factor": np.float32(self.factor), "fill": np.float32(self.fill)}
        flags = {"inverts": self.inverts, "zeroes": self.zeroes, "mask": has_mask, "bias": has_bias}
        return {"joint.softmax": {**numbers, **flags}}


Form = Standardization | Softmax
