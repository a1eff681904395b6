"""The static description of one GEMM, and the order of its operands and results."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_gemm._activation import Fused, name_of
from jax_gemm._axes import Axes, positions
from jax_gemm._config import Config

# Each field of the next two is a tuple of parts: empty when absent, gate and up when gated. The
# parts are arrays, or anything that stands for them, such as types, tangents or batch dimensions.
Parts = tuple[Any, ...]


class Operands(NamedTuple):
    a: Parts
    b: Parts
    bias: Parts = ()
    residual: Parts = ()
    z: Parts = ()


class Results(NamedTuple):
    out: Parts
    aux: Parts = ()
    sum: Parts = ()


def flatten(groups: Iterable[Parts]) -> list[Any]:
    return [part for parts in groups for part in parts]


def unflatten(flat: Sequence[Any], like: Iterable[Parts]) -> list[Parts]:
    remaining = iter(flat)
    return [tuple(itertools.islice(remaining, len(parts))) for parts in like]


def accumulator(*dtypes: Any) -> np.dtype[Any]:
    return np.result_type(*(d if jnp.finfo(d).bits >= 32 else np.float32 for d in dtypes))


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

    # Each of these is None when absent, and otherwise some of the axes of `out`.
    bias: Axes | None = None
    residual: Axes | None = None
    z: Axes | None = None
    sum: Axes | None = None

    activation: Fused = None
    gated: bool = False
    aux: bool = False  # Also return the pre-activation.
    sum_dtype: np.dtype[Any] | None = None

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
    def nonlinear(self) -> bool:
        return self.activation is not None or self.gated

    @property
    def operand_axes(self) -> Operands:
        parts = 1 + self.gated
        return Operands(
            a=(self.a,),
            b=(self.b,) * (1 if self.derivative else parts),
            bias=_repeat(self.bias, parts),
            residual=_repeat(self.residual, 1),
            z=_repeat(self.z, parts),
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
        return tuple(dict.fromkeys(self.a + self.b))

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
        steps = (
            self.bias is not None and "bias",
            self.aux and "aux",
            name_of(self.activation),
            self.gated and "gated",
            self.derivative and "dact",
            self.residual is not None and "residual",
            self.sum is not None and "dbias",
        )
        return tuple(step for step in steps if isinstance(step, str))

    def product(self, **changes: Any) -> "GemmSpec":
        """The same product with no epilogue, and then the changes."""
        plain = GemmSpec(
            self.a, self.b, self.out, self.out_dtype, self.precision, self.config, self.out_sharding
        )
        return plain.replace(**changes)

    def replace(self, **changes: Any) -> "GemmSpec":
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        letters = {label: chr(ord("a") + i) for i, label in enumerate(self.labels)}
        a, b, out = ("".join(map(letters.__getitem__, axes)) for axes in (self.a, self.b, self.out))
        return " ".join((f"{a},{b}->{out}", *self.fused))


def _repeat(axes: Axes | None, parts: int) -> Parts:
    return () if axes is None else (axes,) * parts
