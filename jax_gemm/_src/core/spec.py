"""The static description of one GEMM, and the order of its operands and results."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence, Sized
from typing import Any, Literal, NamedTuple, TypeVar, cast

import jax
from jax import lax
from jax.sharding import NamedSharding

from jax_gemm._src.core.activation import Fused, name_of
from jax_gemm._src.core.aliases import DType, Precision, Shaped, Size
from jax_gemm._src.core.axes import Axes, positions, select_sharding
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.dtypes import BYTES
from jax_gemm._src.core.formats import ALL_PLAIN, Formats, Role, Scaling
from jax_gemm._src.core.recipes import Recipe

T = TypeVar("T")

# Each field of the next two is a tuple of parts: empty when absent, gate and up when gated. The
# parts are arrays, or anything that stands for them, such as types, tangents or batch dimensions.
Parts = tuple[Any, ...]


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
    b_offset: Parts = ()
    b_outer_scale: Parts = ()
    b_outer_offset: Parts = ()
    requantize: Parts = ()  # The multiplier, the exponent and the result's zero point.
    groups: Parts = ()  # The int32 group sizes, then the first group's first row if that is not 0.


class Results(NamedTuple):
    out: Parts
    aux: Parts = ()
    sum: Parts = ()

    @property
    def y(self) -> jax.Array:
        """The result of a call whose `out` is one array."""
        (y,) = self.out
        return cast(jax.Array, y)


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


# The fields of Operands that hold the parameters of each tensor's format.
PARAMS: dict[Role, tuple[str, ...]] = {
    "a": ("a_scale", "a_zero_point"),
    "b": ("b_scale", "b_zero_point", "b_offset", "b_outer_scale", "b_outer_offset"),
    "out": ("requantize",),
}


def flatten(groups: Iterable[Sequence[T]]) -> list[T]:
    return [part for parts in groups for part in parts]


def unflatten(flat: Sequence[T], like: Iterable[Sized]) -> list[tuple[T, ...]]:
    remaining = iter(flat)
    return [tuple(itertools.islice(remaining, len(parts))) for parts in like]


def typical_size(size: Size) -> int:
    """For decisions by size, in which a symbolic dimension counts as 1024."""
    return 1024 if jax.export.is_symbolic_dim(size) else int(size)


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
    out_dtype: DType
    precision: Precision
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
    sum_dtype: DType | None = None
    formats: Formats = ALL_PLAIN
    recipe: Recipe | None = None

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
    def is_encoded(self) -> bool:
        """Whether a tensor is quantised or packed."""
        return self.formats != ALL_PLAIN

    @property
    def is_integer(self) -> bool:
        """Whether quantised integers are multiplied as they are, and their whole sums scaled.

        Those of a recipe do not count. Their scales belong to the product, so that each device
        scales its own sums, and their total cannot overflow.
        """
        a = self.formats.a
        is_byte = a.element is not None and a.element.name in BYTES
        return is_byte and not a.has_blocks and self.recipe is None

    @property
    def awaits_quantization(self) -> bool:
        """Whether it has a recipe, and its factors are still floats."""
        return self.recipe is not None and not self.is_encoded

    @property
    def summed(self) -> Axes:
        return tuple(label for label in self.a if label not in self.out)

    @property
    def b_steps(self) -> Axes:
        """The axes along which the words and blocks of a stored b run."""
        k = self.formats.b.k_axis
        return self.summed if k is None else (k,)

    @property
    def scales_sums(self) -> bool:
        """Whether the epilogue begins by turning sums of integers into floats."""
        return self.is_integer and any(x.scaling is not Scaling.NONE for x in self.formats[:2])

    @property
    def nonlinear(self) -> bool:
        return self.activation is not None or self.gated

    @property
    def operand_axes(self) -> Operands:
        parts = 1 + self.gated
        products = 1 if self.derivative else parts
        a, b, out = self.formats
        return Operands(
            a=(a.array_axes(self.a),),
            b=(b.array_axes(self.b),) * products,
            bias=_repeat(self.bias, parts),
            residual=_repeat(self.residual, 1),
            z=_repeat(self.z, parts),
            a_scale=(a.params_axes,) if a.has_scale else (),
            a_zero_point=(a.params_axes,) if a.has_zero_point else (),
            b_scale=(b.params_axes,) * products if b.has_scale else (),
            b_zero_point=(b.params_axes,) * products if b.has_zero_point else (),
            b_offset=(b.params_axes,) * products if b.has_offset else (),
            b_outer_scale=(b.params_axes,) * products if b.has_outer_scale else (),
            b_outer_offset=(b.params_axes,) * products if b.has_outer_offset else (),
            requantize=(out.params_axes,) * 3 if out.is_requantized else (),
            groups=self.ragged.operand_axes if self.ragged else (),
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

    def operands(self, flat: Sequence[object]) -> Operands:
        return Operands(*unflatten(flat, self.operand_axes))

    def results(self, flat: Sequence[object]) -> Results:
        return Results(*unflatten(flat, self.result_axes))

    @property
    def labels(self) -> Axes:
        return tuple(dict.fromkeys(self.a + self.b + self.out))

    def sizes(self, flat: Sequence[Shaped]) -> dict[int, Size]:
        """Each label's size, from the shapes of the operands."""
        operands = self.operands(flat)
        shapes = [
            self.formats.a.tensor_shape(operands.a[0].shape),
            self.formats.b.tensor_shape(operands.b[0].shape),
        ]
        shapes += [x.shape for x in operands.groups]
        pairs = zip((self.a, self.b, *self.operand_axes.groups), shapes, strict=True)
        return {label: n for axes, shape in pairs for label, n in zip(axes, shape, strict=True)}

    def typical_sizes(self, flat: Sequence[Shaped]) -> dict[int, int]:
        return {label: typical_size(n) for label, n in self.sizes(flat).items()}

    @property
    def padded(self) -> Axes:
        """The axes that end inside a panel, a word or a block, and so cannot be split."""
        form = self.formats.b
        padded = [x for x, pad in zip(self.b[-2:], form.padding or (), strict=False) if pad]
        return tuple(dict.fromkeys((*padded, *(self.b_steps if form.has_partial_block else ()))))

    @property
    def dimension_numbers(self) -> lax.DotDimensionNumbers:
        """Those of the lax.dot_general whose result has the axes `dot_axes`."""
        shared = [label for label in self.a if label in self.b]
        k = tuple(label for label in shared if label not in self.out)
        batch = tuple(label for label in shared if label in self.out)
        return (
            (positions(self.a, k), positions(self.b, k)),
            (positions(self.a, batch), positions(self.b, batch)),
        )

    @property
    def dot_axes(self) -> Axes:
        kept = [label for label in self.labels if label in self.out]
        return tuple(sorted(kept, key=lambda label: not (label in self.a and label in self.b)))

    @property
    def fused(self) -> tuple[str, ...]:
        """The steps of the epilogue, by the names that `explain` reports.

        A rule that keeps a call fused lists the names that it knows. So a new step, once it is
        named here, takes each rule's unfused path.
        """
        steps = (
            self.formats.a.is_dynamic and "quantize",
            self.scales_sums and "scale",
            self.bias is not None and "bias",
            self.aux and "aux",
            name_of(self.activation),
            self.gated and "gated",
            self.derivative and "dact",
            self.residual is not None and "residual",
            self.sum is not None and "dbias",
            self.formats.out.is_requantized and "requantize",
        )
        return tuple(step for step in steps if isinstance(step, str))

    @property
    def only_adds(self) -> bool:
        """Whether its tensors are plain, and its epilogue at most a bias and a residual."""
        return not self.is_encoded and set(self.fused) <= {"bias", "residual"}

    def product(self, **changes: Any) -> "GemmSpec":
        """The same product of plain arrays and with no epilogue, and then the changes."""
        plain = GemmSpec(self.a, self.b, self.out, self.out_dtype, self.precision, self.config)
        kept = (
            "out_sharding",
            "ragged",
            "recipe",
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
        """The product whose tensors have the axes of these. All else follows its tensor."""
        config = self.config
        hints = {"a": config.avg_n, "b": config.avg_m, "out": config.avg_k}  # By who lacks them.
        config = dataclasses.replace(config, avg_m=hints[b], avg_n=hints[a], avg_k=hints[out])
        axes = {"a": self.a, "b": self.b, "out": self.out}
        roles: dict[Role | None, Role] = {a: "a", b: "b", out: "out"}
        formats = Formats(*map(self.formats.of, (a, b, out)))
        spec = self.product(a=axes[a], b=axes[b], out=axes[out], config=config, formats=formats)
        return spec.replace(
            recipe=self.recipe and self.recipe.rearranged(a, b, out),
            per_example=False,
            near_reduction=roles.get(self.near_reduction),
        )

    def replace(self, **changes: Any) -> "GemmSpec":
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        letters = {label: chr(ord("a") + i) for i, label in enumerate(self.labels)}
        a, b, out = ("".join(map(letters.__getitem__, axes)) for axes in (self.a, self.b, self.out))
        ragged = (f"ragged={letters[self.ragged.axis]}",) if self.ragged else ()
        recipe = (f"recipe={self.recipe.name}",) if self.recipe else ()
        return " ".join((f"{a},{b}->{out}", *ragged, *recipe, *self.fused))


def _repeat(axes: Axes | None, parts: int) -> Parts:
    return () if axes is None else (axes,) * parts
