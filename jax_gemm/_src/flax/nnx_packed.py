"""The NNX layers with packed weights, which `for_inference` turns linear layers into.

A layer is not replaced, but changed in place: it gets a `PackedKernel` for its kernel, and a packed
class for its own. So a model keeps its structure, its shared layers and any attributes of the
user's.

The methods that these classes call on each other are private, because `nnx.tabulate` traces every
public method, and can show only arrays as its results.
"""

import copyreg
import functools
import math
import types
from typing import Any, NoReturn, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jax_gemm._src.core.dtypes import describe
from jax_gemm._src.flax import common
from jax_gemm._src.flax.nnx_layers import LayerOperands, Linear, result_dtype, value_of
from jax_gemm._src.flax.nnx_metadata import Heritage
from jax_gemm._src.flax.nnx_moe import Experts
from jax_gemm._src.operands.packed import Format, Packed, pack, panels_of
from jax_gemm._src.ops.arguments import OutSharding
from jax_gemm._src.ops.dense import matmul

# The layers that `for_inference` can pack.
Packable = nnx.Linear | nnx.LinearGeneral | Experts

# Each kind of linear layer, the most specific first, and those of `_OPTIONS` that it reads.
_KINDS: dict[type, tuple[str, ...]] = {
    Linear: ("activation", "config"),
    nnx.Linear: (),
    nnx.LinearGeneral: ("axis",),
}
# What a `PackedLinear` uses for an option that its kind of layer does not have.
_OPTIONS = {"activation": None, "config": None, "axis": (-1,)}


class PackedParam(nnx.Variable[jax.Array | None]):
    """One array of a packed kernel, or `None` if the kernel is tied to another.

    It is not a `Param`, so that optimisers and gradients pass it by.
    """

    @property
    def sharding(self) -> jax.sharding.Sharding | jax.P:
        """Without one, `nnx.eval_shape` under a mesh would ask even `None` for its shape."""
        value = self.get_raw_value()
        return jax.P() if value is None else value.sharding

    def copy(self, *value: Any, **updates: Any) -> Any:
        """`nnx.with_vars` comes through here, and `None` cannot be put into a ref."""
        if not value and self.get_raw_value() is None:
            updates |= {"hijax": False, "ref": False}
        return super().copy(*value, **updates)


class PackedKernel(nnx.Module):
    """A `Packed` as plain variables, which every checkpoint library can store.

    The words look alike for all dtypes. So their name says what they hold, and a checkpoint cannot
    be restored into a model that would misread it.

    A tied kernel reads its `source`, which is another `PackedKernel` or a variable of floats. Its
    own variables hold `None`. They are there because 0.1.0 stored a copy under their names, and a
    checkpoint restores only into a state with the same paths.
    """

    def __init__(self, packed: Packed, heritage: Heritage, source: "Source | None" = None) -> None:
        self.format = nnx.static(packed.format)

        def variable(array: jax.Array) -> nnx.Variable[jax.Array | None]:
            if source is None:
                return heritage.variable(PackedParam, array)
            return PackedParam(None, hijax=False, ref=False)

        setattr(self, self._name(), variable(panels_of(packed)))
        self.scale = None if packed.scale is None else variable(packed.scale)
        if source is not None:
            self.source = source

    def _name(self) -> str:
        return f"{self.format.dtype}_panels_v{self.format.version}"

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(
            "This kernel is packed, and cannot be read as an array. To keep its layer as it is, "
            'pass for_inference a function that returns "unpacked" for its path.'
        )

    def _holder(self) -> "Source":
        """What really holds the weights: this kernel, or the one that it is tied to."""
        return self.source if getattr(self, self._name()).get_raw_value() is None else self

    def _format_in_use(self) -> Format | None:
        form: Format = self.format
        return form if isinstance(self._holder(), PackedKernel) else None

    def _weights(self) -> Packed | jax.Array:
        holder = self._holder()
        if not isinstance(holder, PackedKernel):
            return holder[...]
        panels = getattr(holder, self._name())[...]
        scale = None if holder.scale is None else holder.scale[...]
        names = Packed.LEAVES if self.format.version == 1 else Packed.LEAVES_V2
        return Packed.unchecked(panels, scale, *[None] * len(names[2:]), self.format)

    def packed(self) -> Packed:
        weights = self._weights()
        return weights if isinstance(weights, Packed) else pack(weights.astype(self.format.dtype))


# What a tied kernel reads.
Source = PackedKernel | nnx.Variable[jax.Array]


def features(value: int | tuple[int, ...] | list[int]) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


class PackedExperts(nnx.Module):
    """Packed `Experts`, and the base of every packed layer.

    It has no constructor: a layer becomes one, and brings its attributes along.
    """

    kernel: PackedKernel
    bias: nnx.Variable[jax.Array] | None
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    _has_own_call = False

    def _packed_operands(self, x: jax.Array) -> LayerOperands:
        weights, bias = self.kernel._weights(), value_of(self.bias)
        if not isinstance(weights, Packed):
            return LayerOperands(*common.promote(self.dtype, x, weights, bias))
        # The dtype that the kernel had before it was packed still takes part in the promotion.
        x, _, bias = common.promote(self.dtype, x, jnp.zeros((), self.param_dtype), bias)
        return LayerOperands(x, weights, bias)


class PackedLinear(PackedExperts):
    """Stands in for a `Linear`, or for a `LinearGeneral` as one matrix."""

    in_features: int | tuple[int, ...]
    out_features: int | tuple[int, ...]
    precision: lax.PrecisionLike
    preferred_element_type: DTypeLike | None
    # Attributes that have the name of an option, but that the user added for another purpose.
    _not_options: tuple[str, ...] = ()

    def _option(self, name: str) -> Any:
        return _OPTIONS[name] if name in self._not_options else getattr(self, name)

    def __call__(self, inputs: jax.Array, out_sharding: OutSharding = None) -> jax.Array:
        x, kernel, bias = self._packed_operands(inputs)
        summed, outputs = features(self.in_features), features(self.out_features)
        # Like Flax, it takes the axes in ascending order.
        axes = sorted(axis % max(x.ndim, 1) for axis in self._option("axis"))
        if tuple(x.shape[axis] for axis in axes if axis < x.ndim) != summed:
            raise ValueError(
                f"Linear: {describe('inputs', x)} must have the sizes {summed} along the axes "
                f"{self._option('axis')}."
            )
        x = jnp.moveaxis(x, axes, range(-len(axes), 0))
        rows = x.shape[: -len(axes)]
        is_flat = len(outputs) == 1
        y = matmul(
            x.reshape(*rows, math.prod(summed)),
            kernel,
            None if bias is None else bias.reshape(-1),
            activation=self._option("activation"),
            precision=self.precision,
            preferred_element_type=result_dtype(self.preferred_element_type, bias),
            out_sharding=out_sharding if is_flat else _leading(out_sharding, len(rows) + 1),
            config=self._option("config"),
        )
        return y if is_flat else y.reshape(*rows, *outputs, out_sharding=out_sharding)


def _leading(sharding: OutSharding, rank: int) -> OutSharding:
    """Keeps the first `rank` entries, for a result whose later axes are merged into the last."""
    if isinstance(sharding, jax.NamedSharding):
        return sharding.update(spec=_leading(sharding.spec, rank))
    return None if sharding is None else jax.P(*sharding[:rank])


def _kind(cls: type) -> type:
    return next(kind for kind in _KINDS if issubclass(cls, kind))


def has_own_call(cls: type) -> bool:
    return all(cls.__call__ is not kind.__call__ for kind in _KINDS)


@functools.cache
def packed_class(cls: type[nnx.Module]) -> type:
    """For a subclass, a class that keeps its methods, and in which `super().__call__` is packed."""
    if cls in _KINDS:
        return PackedLinear
    below = types.new_class("PackedBase", (PackedLinear, _kind(cls)))
    # Pickle cannot look such a class up by name. Through a metaclass, it learns to make it again.
    metaclass = type("PackedMeta", (type(cls),), {})
    copyreg.pickle(metaclass, lambda _: (packed_class, (cls,)))
    return types.new_class(
        f"Packed{cls.__name__}",
        (cls, below),
        {"metaclass": metaclass} | ({} if cls._pytree__is_pytree else {"pytree": False}),
        lambda body: body.update(
            __module__=PackedLinear.__module__, _has_own_call=has_own_call(cls)
        ),
    )


def become_packed(layer: Packable, kernel: PackedKernel) -> None:
    """Turns a layer into a packed one, in place.

    It thus stays shared, keeps any further attributes, and may lie in a tuple.
    """
    cls, packed = type(layer), cast(PackedLinear, layer)
    packed.param_dtype, packed.kernel = layer.kernel[...].dtype, kernel
    if isinstance(layer, Experts):
        object.__setattr__(layer, "__class__", PackedExperts)
        return
    for name in sorted(_OPTIONS.keys() - _KINDS[_kind(cls)]):
        if hasattr(layer, name):
            packed._not_options = (*getattr(layer, "_not_options", ()), name)
        else:
            setattr(layer, name, _OPTIONS[name])
    object.__setattr__(layer, "__class__", packed_class(cls))
