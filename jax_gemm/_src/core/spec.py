"""The static description of one GEMM, and the order of its operands and results."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_gemm._src.core.activation import Fused, name_of
from jax_gemm._src.core.axes import Axes, positions, select_sharding
from jax_gemm._src.core.config import Config

# Each field of the next two is a tuple of parts: empty when absent, gate and up when gated. The
# parts are arrays, or anything that stands for them, such as types, tangents or batch dimensions.
Parts = tuple[Any, ...]

Role = Literal["a", "b", "out"]


class Operands(NamedTuple):
    a: Parts
    b: Parts
    bias: Parts = ()
    residual: Parts = ()
    z: Parts = ()
    a_scale: Parts = ()
    a_zero_point: Parts = ()
    b_scale: Parts = ()
    b_zero_point: Parts = ()
    requantize: Parts = ()  # The multiplier, the exponent and the result's zero point.
    groups: Parts = ()  # The int32 group sizes, then the first group's first row if that is not 0.


class Results(NamedTuple):
    out: Parts
    aux: Parts = ()
    sum: Parts = ()


class Ragged(NamedTuple):
    """Cuts one axis into consecutive groups.

    That axis is in `a` and in one more tensor, and the axis of the groups is in the third:

        ragged M:  a[rows, K] b[group, K, N] -> out[rows, N]
        ragged K:  a[rows, M] b[rows, N]     -> out[group, M, N]

    The transposes of each are of these two forms again. Rows that belong to no group are not read,
    and are 0 in a result.
    """

    axis: int
    sizes: Axes  # Axes that both ragged tensors have, then the axis of the groups.
    has_start: bool = False

    @property
    def group(self) -> int:
        return self.sizes[-1]

    @property
    def rows(self) -> Axes:
        """The axes that decide which group an element is in."""
        return (*self.sizes[:-1], self.axis)

    @property
    def operand_axes(self) -> Parts:
        return (self.sizes, self.sizes[:-1])[: 1 + self.has_start]


PANEL = 16
LANE = -3  # The label of a panel's columns, which is in no spec.

A_PARAMS = ("a_scale", "a_zero_point")
B_PARAMS = ("b_scale", "b_zero_point", "requantize")


def steps_per_word(dtype: np.dtype[Any]) -> int:
    return 8 if dtype == jnp.int4 else 4 // dtype.itemsize


def unpacked_shape(shape: Sequence[Any], dtype: Any, padding: tuple[int, int]) -> tuple[Any, ...]:
    *leading, panels, words, _ = shape
    return (*leading, panels * PANEL - padding[0], words * steps_per_word(dtype) - padding[1])


class Encoding(NamedTuple):
    """How a quantised or packed b, and a quantised a, stand for their values.

    The axes of a packed b end in N and K, but its array is `[..., panels, words, PANEL]`. Along K,
    the parameters of b may have an entry for each block. So a label may have several sizes.
    """

    b_dtype: np.dtype[Any]
    padding: tuple[int, int] | None = None  # If b is packed, that of N and of K.
    is_integer: bool = False  # Whether integers are multiplied. Otherwise only fp8 a has a scale.
    quantize_a: bool = False  # Each row of a float a, which ends in K, is first quantised.
    a_axes: Axes = ()
    a_scale: bool = False
    a_zero_point: bool = False
    b_axes: Axes = ()
    has_blocks: bool = False  # Whether K is among them. If b is packed, they then are too.
    b_scale: bool = False
    b_zero_point: bool = False
    clamp: tuple[int, int] | None = None  # If the result is requantised.

    @property
    def is_scaled(self) -> bool:
        return self.quantize_a or self.a_scale or self.b_scale

    def operand_axes(self, parts: int) -> dict[str, Parts]:
        of_b = (*self.b_axes, LANE) if self.has_blocks and self.padding else self.b_axes
        return {
            "a_scale": (self.a_axes,) * self.a_scale,
            "a_zero_point": (self.a_axes,) * self.a_zero_point,
            "b_scale": (of_b,) * parts * self.b_scale,
            "b_zero_point": (of_b,) * parts * self.b_zero_point,
            "requantize": (self.b_axes,) * (3 if self.clamp else 0),
        }


def flatten(groups: Iterable[Parts]) -> list[Any]:
    return [part for parts in groups for part in parts]


def unflatten(flat: Sequence[Any], like: Iterable[Parts]) -> list[Parts]:
    remaining = iter(flat)
    return [tuple(itertools.islice(remaining, len(parts))) for parts in like]


def typical_size(size: Any) -> int:
    """For decisions by size, in which a symbolic dimension counts as 1024."""
    return 1024 if jax.export.is_symbolic_dim(size) else int(size)


def accumulator(*dtypes: Any) -> np.dtype[Any]:
    """Integers do not widen floats. Among themselves, the last decides."""
    narrow = [jnp.issubdtype(d, jnp.floating) and jnp.finfo(d).bits < 32 for d in dtypes]
    wide = [np.float32 if n else d for d, n in zip(dtypes, narrow, strict=True)]
    return np.result_type(*([d for d in wide if np.dtype(d).kind in "fc"] or wide[-1:]))


@dataclasses.dataclass(frozen=True)
class GemmSpec:
    """What a GEMM computes. It holds no sizes.

    Axes are labelled as in einsum, and the labels give their roles: K is in `a` and `b`, M in `a`
    and `out`, N in `b` and `out`, and a batch axis in all three. Each role may have any number of
    axes. Broadcasting, transposition and vmap therefore only relabel, and copy no operand.

    With `z` unset the result is `act(a b + bias) + residual`. With `z` set it is `(a b) * act'(z)`.
    """

    a: Axes
    b: Axes
    out: Axes
    out_dtype: np.dtype[Any]
    precision: Any
    config: Config
    out_sharding: NamedSharding | None = None
    ragged: Ragged | None = None

    # Each of these is None when absent, and otherwise some of the axes of `out`. With ragged M, a
    # bias also has the axis of the groups.
    bias: Axes | None = None
    residual: Axes | None = None
    z: Axes | None = None
    sum: Axes | None = None

    activation: Fused = None
    gated: bool = False
    aux: bool = False  # Also return the pre-activation.
    sum_dtype: np.dtype[Any] | None = None
    encoding: Encoding | None = None

    replaces_dot: bool = False  # Whether accelerate made it, or the one that it derives from.
    # Whether a transpose rule made it, and whether vmap has then mapped both of its operands.
    is_cotangent: bool = False
    per_example: bool = False
    near_reduction: Role | None = None  # The tensor that a reduction, such as a softmax, adjoins.

    @property
    def derivative(self) -> bool:
        return self.z is not None

    @property
    def sum_of(self) -> Literal["output", "b"] | None:
        """A bias gradient sums dz: the output when the derivative is fused, else the operand."""
        if self.sum is None:
            return None
        return "output" if self.derivative else "b"

    @property
    def ragged_m(self) -> bool:
        return self.ragged is not None and self.ragged.axis in self.out

    @property
    def padding(self) -> tuple[int, int] | None:
        return None if self.encoding is None else self.encoding.padding

    @property
    def is_integer(self) -> bool:
        return self.encoding is not None and self.encoding.is_integer

    @property
    def nonlinear(self) -> bool:
        return self.activation is not None or self.gated

    @property
    def operand_axes(self) -> Operands:
        parts = 1 + self.gated
        return Operands(
            a=(self.a,),
            b=((*self.b, LANE) if self.padding else self.b,) * (1 if self.derivative else parts),
            bias=_repeat(self.bias, parts),
            residual=_repeat(self.residual, 1),
            z=_repeat(self.z, parts),
            groups=self.ragged.operand_axes if self.ragged else (),
            **(self.encoding.operand_axes(parts) if self.encoding else {}),
        )

    @property
    def result_axes(self) -> Results:
        parts = 1 + self.gated
        outputs = parts if self.derivative else 1
        return Results(
            out=(self.out,) * outputs,
            aux=(self.out,) * (parts if self.aux else 0),
            sum=_repeat(self.sum, outputs),
        )

    def operands(self, flat: Sequence[Any]) -> Operands:
        return Operands(*unflatten(flat, self.operand_axes))

    def results(self, flat: Sequence[Any]) -> Results:
        return Results(*unflatten(flat, self.result_axes))

    @property
    def labels(self) -> Axes:
        return tuple(dict.fromkeys(self.a + self.b + self.out))

    def sizes(self, flat: Sequence[Any]) -> dict[int, Any]:
        """Each label's size, from the shapes of the operands."""
        operands = self.operands(flat)
        shapes = [operands.a[0].shape, self.b_shape(operands.b[0].shape)]
        shapes += [x.shape for x in operands.groups]
        pairs = zip((self.a, self.b, *self.operand_axes.groups), shapes, strict=True)
        return {label: n for axes, shape in pairs for label, n in zip(axes, shape, strict=True)}

    def typical_sizes(self, flat: Sequence[Any]) -> dict[int, int]:
        return {label: typical_size(n) for label, n in self.sizes(flat).items()}

    def b_shape(self, stored: Sequence[Any]) -> tuple[Any, ...]:
        if self.encoding is None or self.encoding.padding is None:
            return tuple(stored)
        return unpacked_shape(stored, self.encoding.b_dtype, self.encoding.padding)

    @property
    def padded(self) -> Axes:
        """The axes that end inside a panel or a word, and so cannot be split."""
        return tuple(x for x, pad in zip(self.b[-2:], self.padding or (), strict=False) if pad)

    @property
    def dimension_numbers(self) -> Any:
        """Those of the lax.dot_general whose result has the axes `dot_axes`."""
        shared = [label for label in self.a if label in self.b]
        k = tuple(label for label in shared if label not in self.out)
        batch = tuple(label for label in shared if label in self.out)
        return tuple((positions(self.a, axes), positions(self.b, axes)) for axes in (k, batch))

    @property
    def dot_axes(self) -> Axes:
        kept = [label for label in self.labels if label in self.out]
        return tuple(sorted(kept, key=lambda label: not (label in self.a and label in self.b)))

    @property
    def fused(self) -> tuple[str, ...]:
        """The steps of the epilogue, by the names that `explain` reports."""
        encoding = self.encoding if self.is_integer else None
        steps = (
            encoding is not None and encoding.quantize_a and "quantize",
            encoding is not None and encoding.is_scaled and "scale",
            self.bias is not None and "bias",
            self.aux and "aux",
            name_of(self.activation),
            self.gated and "gated",
            self.derivative and "dact",
            self.residual is not None and "residual",
            self.sum is not None and "dbias",
            encoding is not None and encoding.clamp is not None and "requantize",
        )
        return tuple(step for step in steps if isinstance(step, str))

    def product(self, **changes: Any) -> "GemmSpec":
        """The same product with no epilogue and no encoding, and then the changes."""
        plain = GemmSpec(self.a, self.b, self.out, self.out_dtype, self.precision, self.config)
        kept = (
            "out_sharding",
            "ragged",
            "replaces_dot",
            "is_cotangent",
            "per_example",
            "near_reduction",
        )
        return plain.replace(**{name: getattr(self, name) for name in kept} | changes)

    def without(self, labels: Axes) -> "GemmSpec":
        """The dense product at one index of these axes."""
        a, b, out = (
            tuple(label for label in axes if label not in labels)
            for axes in (self.a, self.b, self.out)
        )
        sharding = self.out_sharding and select_sharding(self.out_sharding, self.out, out)
        return self.product(a=a, b=b, out=out, out_sharding=sharding, ragged=None)

    def rearranged(self, a: Role, b: Role, out: Role) -> "GemmSpec":
        """The product whose tensors have the axes of these. Each hint follows its axes."""
        config = self.config
        hints = {"a": config.avg_n, "b": config.avg_m, "out": config.avg_k}  # By who lacks them.
        config = dataclasses.replace(config, avg_m=hints[b], avg_n=hints[a], avg_k=hints[out])
        axes = {"a": self.a, "b": self.b, "out": self.out}
        roles: dict[Role | None, Role] = {a: "a", b: "b", out: "out"}
        spec = self.product(a=axes[a], b=axes[b], out=axes[out], config=config)
        return spec.replace(per_example=False, near_reduction=roles.get(self.near_reduction))

    def replace(self, **changes: Any) -> "GemmSpec":
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        letters = {label: chr(ord("a") + i) for i, label in enumerate(self.labels)}
        a, b, out = ("".join(map(letters.__getitem__, axes)) for axes in (self.a, self.b, self.out))
        ragged = (f"ragged={letters[self.ragged.axis]}",) if self.ragged else ()
        return " ".join((f"{a},{b}->{out}", *ragged, *self.fused))


def _repeat(axes: Axes | None, parts: int) -> Parts:
    return () if axes is None else (axes,) * parts
