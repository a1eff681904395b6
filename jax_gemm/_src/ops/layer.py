"""Checks the shapes of a layer's arguments against jnp.matmul's rules, and labels their axes.

A public function makes one `Layers` for its matrices, takes the input and each weight from it, and
gets a spec and operands for each layer. An axis along which an argument broadcasts is dropped, so
the primitive never sees a size of 1 that stands for another size.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_gemm._src.core.activation import Fused
from jax_gemm._src.core.aliases import DType, Precision, Shape, Shaped, Size
from jax_gemm._src.core.axes import Axes, Labelled
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.dtypes import FLOATS, QUANTIZED, accumulator, describe
from jax_gemm._src.core.formats import ALL_PLAIN
from jax_gemm._src.core.gated import Gated, split
from jax_gemm._src.core.promotion import as_addend, check_result, readable_as
from jax_gemm._src.core.recipes import Recipe, RecipeName
from jax_gemm._src.core.spec import GemmSpec, Operands, Parts, flatten
from jax_gemm._src.operands.packed import Format
from jax_gemm._src.ops.stored import Stored, encode, stored_parts

# Batch axes count up from BATCH, from the last one back, so that they line up as they broadcast.
M, K, HIDDEN, N, BATCH = range(5)

# What a public function was given for one tensor, with its leaves as JAX arrays.
Argument = Shaped | Gated | None


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of a public function, in canonical form."""

    caller: str
    activation: Fused
    transpose_b: bool
    precision: Precision
    dtype: DType | None
    out_sharding: NamedSharding | None
    config: Config
    recipe: RecipeName | None


def checked_recipe(
    caller: str, name: RecipeName | None, out_dtype: DType, factors: Mapping[str, object]
) -> Recipe | None:
    """The recipe of a product. `factors` maps descriptions to what the kernels would get."""
    if name is None:
        return None
    for text, factor in factors.items():
        dtype = factor.dtype if isinstance(factor, jax.Array | jax.ShapeDtypeStruct) else None
        if dtype is None or dtype.name in QUANTIZED:
            raise TypeError(
                f"{caller}: recipe={name!r} quantises floats, but {text} is quantised or packed "
                "already. Pass the floats, or leave out the recipe."
            )
        if dtype.name not in FLOATS or out_dtype.name not in FLOATS:
            raise TypeError(
                f"{caller}: recipe={name!r} is for products in {', '.join(FLOATS)}, but that with "
                f"{text} is in {(out_dtype if dtype.name in FLOATS else dtype).name}. Convert the "
                "operands with .astype(), or leave out the recipe."
            )
    return Recipe(name)


def check_transposition(caller: str, name: str, packed: Format, transposed: bool) -> None:
    """Packed weights need no `transpose_b`, but it may not contradict the one of `pack`."""
    if transposed and not packed.transposed:
        raise ValueError(
            f"{caller}: {name} was packed from [K, N], and cannot be transposed. For weights "
            "stored [N, K], pass transpose_b=True to pack."
        )


def _squeeze(parts: Parts, axes: Axes, dropped: Sequence[int]) -> tuple[Parts, Axes]:
    kept = tuple(label for i, label in enumerate(axes) if i not in dropped)
    return tuple(part.squeeze(tuple(dropped)) if dropped else part for part in parts), kept


class Layers:
    """Builds the specs of one call, and keeps the size of each label that it has met."""

    _params_keep: Axes = ()  # Axes that the parameters of quantised weights always have.

    def __init__(self, options: Options, **matrices: Argument) -> None:
        self.options = options
        self._sizes: dict[int, Size] = {}
        self._matrices = {name: self.parts(name, value) for name, value in matrices.items()}
        for name, parts in self._matrices.items():
            if not parts or parts[0].ndim == 0:
                raise self.error(
                    f"{name} must have at least one dimension, but is "
                    f"{'a scalar. Use * to scale an array' if parts else None}."
                )
        try:
            batch = jnp.broadcast_shapes(*(p[0].shape[:-2] for p in self._matrices.values()))
        except (TypeError, ValueError):
            shapes = " and ".join(describe(name, p[0]) for name, p in self._matrices.items())
            raise self.error(
                f"the batch dimensions of {shapes} do not broadcast. Counted from the right, "
                "all but the last two dimensions must be equal or 1."
            ) from None
        self._sizes.update(enumerate(reversed(batch), BATCH))

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.options.caller}: {message}")

    def parts(self, name: str, value: Argument) -> Parts:
        parts = tuple(flatten(map(stored_parts, split(value))))
        if (
            len(parts) > 2
            or len({p.form if isinstance(p, Stored) else None for p in parts if p is not None}) > 1
        ):
            raise self.error(f"the gate and up of {name} must be quantised and packed alike.")
        if len(parts) == 2 and (parts[0] is None or parts[1] is None):
            raise self.error(f"{name} is a Gated with a missing part. Give both gate and up.")
        if len(parts) == 2 and parts[0].shape != parts[1].shape:
            raise self.error(
                f"{describe(f'{name}.gate', parts[0])} and {describe(f'{name}.up', parts[1])} "
                "must have the same shape."
            )
        return parts

    def _matrix(self, name: str, last_two: Axes, inner: int) -> Labelled:
        parts = self._matrices[name]
        shape = parts[0].shape
        batch = tuple(reversed(range(BATCH, BATCH + len(shape) - 2)))
        axes = (inner,) if len(shape) == 1 else batch + last_two
        dropped = [i for i, label in enumerate(batch) if shape[i] != self._sizes[label]]
        return Labelled(name, *_squeeze(parts, axes, dropped), describe(name, parts[0]))

    def input(self, name: str, transposed: bool = False) -> Labelled:
        x = self._matrix(name, (K, M) if transposed else (M, K), K)
        self._sizes.update(zip(x.axes, x.parts[0].shape, strict=True))
        return x

    def weight(self, name: str, x: Labelled, inner: int, outer: int, transposed: bool) -> Labelled:
        first = self._matrices[name][0]
        if packed := first.format if isinstance(first, Stored) else None:
            check_transposition(self.options.caller, name, packed, transposed)
            transposed = True
        w = self._matrix(name, (outer, inner) if transposed else (inner, outer), inner)
        sizes = dict(zip(w.axes, w.parts[0].shape, strict=True))
        if sizes[inner] != self._sizes[inner]:
            remedy = f"They must be equal (transpose_b is {self.options.transpose_b})."
            if packed:
                remedy = (
                    "They must be equal. Packed weights show as [N, K]; check pack's transpose_b."
                )
            elif outer in sizes and sizes[outer] == self._sizes[inner]:
                remedy = (
                    f"For {name} stored this way, pass transpose_b={not self.options.transpose_b}."
                )
            raise self.error(
                f"{x.text} has K={self._sizes[inner]}, but {w.text} has K={sizes[inner]}. {remedy}"
            )
        self._sizes.update(sizes)
        return w

    def shape(self, axes: Axes) -> Shape:
        return tuple(self._sizes[label] for label in axes)

    def result(self, name: str, spec: GemmSpec) -> Labelled:
        """Stands for a layer's result, to build the next layer on."""
        stand_in = jax.ShapeDtypeStruct(self.shape(spec.out), spec.out_dtype)
        return Labelled(name, (stand_in,), spec.out, describe(name, stand_in))

    def preactivation(self, value: Argument, out: Axes, wide: DType) -> Parts:
        parts = self.parts("z", value)
        if not parts or parts[0].shape != self.shape(out):
            raise self.error(
                f"{describe('z', parts[0]) if parts else 'z is None, but'} must have the shape of "
                f"dy @ w.T, {list(self.shape(out))}. Pass what matmul_aux returned."
            )
        return as_addend(self.options.caller, "z", parts, wide)

    def _broadcast(self, parts: Parts, out: Axes) -> tuple[Parts, Axes] | None:
        """Lines an addend up with the result as jnp would, or returns None if it does not fit."""
        # A hidden layer lacks the batch axes that only the next weight has. They count as size 1.
        top = max((label for label in out if label >= BATCH), default=BATCH - 1)
        full = (*range(top, BATCH - 1, -1), *(label for label in out if label < BATCH))
        shape = parts[0].shape
        extra = max(len(shape) - len(full), 0)
        axes = (*range(top + extra, top, -1), *full[len(full) + extra - len(shape) :])
        if any(label not in self._sizes for label in axes):
            return None
        dropped = [
            i for i, label in enumerate(axes) if label not in out or shape[i] != self._sizes[label]
        ]
        return _squeeze(parts, axes, dropped) if all(shape[i] == 1 for i in dropped) else None

    def _bias(
        self, name: str, value: Argument, w: Labelled, out: Axes
    ) -> tuple[Parts, Axes | None]:
        if isinstance(value, Gated) and (value.gate is None or value.up is None):
            given = value.up if value.gate is None else value.gate
            zeros = None if given is None else jnp.zeros_like(given)
            value = (
                None if given is None else Gated(*(zeros if p is None else p for p in split(value)))
            )
        parts = self.parts(name, value)
        if not parts:
            return (), None
        if len(parts) != len(w.parts):
            raise self.error(
                f"{w.name} and {name} must both be Gated, or neither. For gated weights, pass "
                "Gated(gate_bias, up_bias)."
            )
        return self._fit_bias(name, parts, w, out)

    def _fit_bias(self, name: str, parts: Parts, w: Labelled, out: Axes) -> tuple[Parts, Axes]:
        column = next((label for label in w.axes if label in out and label < BATCH), None)
        columns = () if column is None else (self._sizes[column],)
        if not columns and not out and parts[0].shape == (1,):
            parts = tuple(part.reshape(()) for part in parts)
        fitted = self._broadcast(parts, out)
        if (
            fitted is None
            or (column is not None and column not in fitted[1])
            or (M in fitted[1] and self._sizes[M] != 1)
        ):
            raise self.error(
                f"{describe(name, parts[0])} does not fit {w.text} and a result of shape "
                f"{list(self.shape(out))}. A bias has one value per column, so shape "
                f"{list(columns)}, or {'[..., 1, N]' if M in out else 'that of the result'} to "
                "vary with the batch. Use residual= to add anything else."
            )
        parts, axes = fitted
        return _squeeze(parts, axes, [i for i, label in enumerate(axes) if label == M])

    def _residual(self, name: str, value: Shaped | None, out: Axes) -> tuple[Parts, Axes | None]:
        if value is None:
            return (), None
        if (fitted := self._broadcast((value,), out)) is None:
            raise self.error(
                f"{describe(name, value)} does not broadcast to the result's shape "
                f"{list(self.shape(out))}. It may not widen the result; add it afterwards for that."
            )
        return fitted

    def layer(
        self,
        x: Labelled,
        w: Labelled,
        bias: tuple[str, Argument] = ("bias", None),
        residual: tuple[str, Shaped | None] = ("residual", None),
        *,
        activation: Fused = None,
        last: bool = True,
    ) -> tuple[GemmSpec, Operands]:
        """The spec and operands of `act(x @ w + bias) + residual`."""
        options = self.options
        labels = dict.fromkeys(x.axes + w.axes)
        k = next(label for label in x.axes if label in w.axes and label < BATCH)
        dtype, formats, operands, a_axes = encode(options.caller, x, w, k, self._params_keep)
        out_dtype = options.dtype if last and options.dtype is not None else dtype
        factors = {
            given.text: given.parts[0] if isinstance(given.parts[0], Stored) else read[0]
            for given, read in zip((x, w), operands, strict=False)
        }
        recipe = checked_recipe(options.caller, options.recipe, out_dtype, factors)
        if dtype == np.int32 and not last:
            out_dtype = np.dtype(np.float32)  # No kernel could take int32 into the next layer.
        if dtype == np.int32 and out_dtype != dtype and formats == ALL_PLAIN:
            dtype = accumulator(out_dtype)
            operands = Operands(readable_as(operands.a, dtype), readable_as(operands.b, dtype))
        check_result(
            f"{options.caller}: the product of {x.text} and {w.text}", dtype, out_dtype, activation
        )
        out = (
            *sorted((label for label in labels if label >= BATCH), reverse=True),
            *(
                label
                for label in labels
                if label < BATCH and (label in x.axes) != (label in w.axes)
            ),
        )
        bias_parts, bias_axes = self._bias(*bias, w, out)
        residual_parts, residual_axes = self._residual(*residual, out)
        spec = GemmSpec(
            a=a_axes,
            b=w.axes,
            out=out,
            out_dtype=out_dtype,
            precision=options.precision,
            config=options.config,
            out_sharding=options.out_sharding if last else None,
            bias=bias_axes,
            residual=residual_axes,
            activation=activation,
            gated=len(w.parts) == 2,
            formats=formats,
            recipe=recipe,
        )
        wide = accumulator(dtype, out_dtype)
        bias_parts = as_addend(self.options.caller, bias[0], bias_parts, wide)
        residual_parts = as_addend(options.caller, residual[0], residual_parts, wide)
        return spec, operands._replace(bias=bias_parts, residual=residual_parts)
