"""How a tensor's stored elements stand for its values. One description serves a, b and the result.

It is the Python side of ffi/core/format.h. Like the rest of a spec it holds labels and no sizes,
except that of a block where the shapes of the parameters cannot tell it.
"""

import enum
from typing import Literal, NamedTuple

from jax_gemm._src.core.aliases import DType, Shape
from jax_gemm._src.core.axes import Axes
from jax_gemm._src.core.dtypes import unit_of

# The three tensors of a product.
Role = Literal["a", "b", "out"]

PANEL = 16  # Packed weights are panels of so many columns.
LANE = -3  # The label of a panel's columns, which is in no spec.

# How much was added to N and to K, to fill the last panel and the last unit of words.
Padding = tuple[int, int]


def unpacked_shape(shape: Shape, element: str, padding: Padding) -> Shape:
    """From `[..., panels, words, PANEL]` to `[..., N, K]`."""
    *leading, panels, words, _ = shape
    unit = unit_of(element)
    return (*leading, panels * PANEL - padding[0], words // unit.words * unit.steps - padding[1])


class Scaling(enum.Enum):
    """Where the factor between an element and its value comes from."""

    NONE = enum.auto()
    # The call has an operand of scales.
    GIVEN = enum.auto()
    # The array holds floats and ends in K. The call quantises each of its rows, and finds the
    # row's scale and zero point itself. With blocks, it quantises each of b's blocks symmetrically.
    DYNAMIC = enum.auto()
    # The call has three int32 operands: multipliers, exponents and zero points.
    FIXED_POINT = enum.auto()


class OperandFormat(NamedTuple):
    """A value is `(element - zero_point) * (scale * outer_scale) + offset * outer_offset`.

    Each of those five parameters may be absent, and the default describes a plain array. They have
    some of the tensor's axes, and along K they may have an entry for each block. So one label may
    have several sizes in a call. They are float32, and zero points int32, unless they lie in
    panels. Only there are outer ones.
    """

    element: DType | None = None  # None for a plain array.
    # If it is packed. Its axes then end in N and K, but its array is [..., panels, words, PANEL].
    padding: Padding | None = None
    scaling: Scaling = Scaling.NONE
    has_zero_point: bool = False  # Whether the call has an operand of them.
    axes: Axes = ()  # Those of the parameters.
    has_blocks: bool = False  # Whether K is among them.
    clamp: tuple[int, int] | None = None  # With FIXED_POINT, the least and the greatest element.
    has_offset: bool = False
    has_outer_scale: bool = False
    has_outer_offset: bool = False
    # In steps of K. Without `block`, the blocks are equal.
    block: int = 0
    outer_block: int = 0
    has_partial_block: bool = False  # Whether K ends inside a block or an outer block.
    has_six_bits: bool = False  # Whether packed elements of int8 take only so many.
    # The label of the weights' own K, if the product sums over their N, as the gradient of x does.
    k_axis: int | None = None

    @property
    def element_name(self) -> str:
        """Its row in the table of dtypes."""
        assert self.element is not None
        return "int6" if self.has_six_bits else self.element.name

    @property
    def is_plain(self) -> bool:
        return self.element is None

    @property
    def is_packed(self) -> bool:
        return self.padding is not None

    @property
    def has_scale(self) -> bool:
        return self.scaling is Scaling.GIVEN

    @property
    def is_dynamic(self) -> bool:
        return self.scaling is Scaling.DYNAMIC

    @property
    def is_requantized(self) -> bool:
        return self.scaling is Scaling.FIXED_POINT

    @property
    def has_params(self) -> bool:
        return self.has_scale or self.has_zero_point or self.is_requantized

    @property
    def has_packed_params(self) -> bool:
        """Whether the parameters lie in panels too."""
        return self.is_packed and self.has_blocks

    @property
    def params_axes(self) -> Axes:
        """The axes of each array of parameters."""
        return (*self.axes, LANE) if self.has_packed_params else self.axes

    def array_axes(self, axes: Axes) -> Axes:
        """The axes of the array that holds a tensor with these."""
        return (*axes, LANE) if self.is_packed else axes

    def tensor_shape(self, shape: Shape) -> Shape:
        """The shape of the tensor that an array of this shape holds."""
        if self.element is None or self.padding is None:
            return tuple(shape)
        return unpacked_shape(shape, self.element_name, self.padding)

    @property
    def fixed_last_axes(self) -> int:
        """How many of the tensor's last axes the kernels need to stay last."""
        return 2 if self.is_packed else int(self.is_dynamic)

    def without_scale(self) -> "OperandFormat":
        return self._replace(scaling=Scaling.NONE) if self.has_scale else self

    def with_leading_axis(self, label: int) -> "OperandFormat":
        """The format once its parameters have gained a first axis."""
        return self if self.is_plain else self._replace(axes=(label, *self.axes))


PLAIN = OperandFormat()


class Formats(NamedTuple):
    """Gate and up share the format of b."""

    a: OperandFormat = PLAIN
    b: OperandFormat = PLAIN
    out: OperandFormat = PLAIN

    def of(self, role: Role) -> OperandFormat:
        found: OperandFormat = getattr(self, role)
        return found


ALL_PLAIN = Formats()
