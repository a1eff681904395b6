"""The NNX layers with packed weights, which `for_inference` turns linear layers into.

What they call on each other is private, because `nnx.tabulate` traces every public method, and can
show only arrays as its results.
"""

import copyreg
import functools
import math
import types
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from flax import nnx

from jax_gemm._src.core.dtypes import describe
from jax_gemm._src.flax import common
from jax_gemm._src.flax.nnx_layers import Experts, Linear, result_dtype, value_of
from jax_gemm._src.flax.nnx_metadata import Heritage
from jax_gemm._src.operands.packed import Format, Packed, pack
from jax_gemm._src.ops.arguments import OutSharding
from jax_gemm._src.ops.dense import matmul

# Each kind of linear layer, the most specific first, and those of `_OPTIONS` that it reads.
_KINDS: dict[type, tuple[str, ...]] = {
    Linear: ("activation", "config"),
    nnx.Linear: (),
    nnx.LinearGeneral: ("axis",),
}
_OPTIONS = {"activation": None, "config": None, "axis": (-1,)}


class PackedParam(nnx.Variable[Any]):
    """Not a `Param`, so that optimisers and gradients pass it by. A tied kernel's hold `None`."""

    @property
    def sharding(self) -> Any:
        """Under a mesh, `nnx.eval_shape` asks a variable that has none for its shape."""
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

    def __init__(self, packed: Packed, heritage: Heritage, source: Any = None) -> None:
        self.format = nnx.static(packed.format)

        def variable(array: jax.Array) -> nnx.Variable[Any]:
            if source is None:
                return heritage.variable(PackedParam, array)
            return PackedParam(None, hijax=False, ref=False)

        setattr(self, self._name(), variable(packed.panels_v1))
        self.scale = None if packed.scale is None else variable(packed.scale)
        if source is not None:
            self.source = source

    def _name(self) -> str:
        return f"{self.format.dtype}_panels_v1"

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(
            "This kernel is packed, and cannot be read as an array. To keep its layer as it is, "
            'pass for_inference a function that returns "unpacked" for its path.'
        )

    def _holder(self) -> Any:
        return self.source if getattr(self, self._name()).get_raw_value() is None else self

    def _format_in_use(self) -> Format | None:
        form: Format = self.format
        return form if isinstance(self._holder(), PackedKernel) else None

    def _weights(self) -> Any:
        holder = self._holder()
        if not isinstance(holder, PackedKernel):
            return holder[...]
        panels = getattr(holder, self._name())[...]
        return Packed.unchecked(panels, value_of(holder.scale), None, self.format)

    def packed(self) -> Packed:
        weights = self._weights()
        return weights if isinstance(weights, Packed) else pack(weights.astype(self.format.dtype))


def features(value: Any) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


class PackedExperts(nnx.Module):
    """It has no constructor: a layer becomes one, and brings its attributes along."""

    kernel: PackedKernel
    bias: Any
    dtype: Any
    param_dtype: Any
    _has_own_call = False

    def _packed_operands(self, x: Any) -> tuple[Any, Any, Any]:
        weights, bias = self.kernel._weights(), value_of(self.bias)
        if not isinstance(weights, Packed):
            return common.promote(self.dtype, x, weights, bias)
        x, _, bias = common.promote(self.dtype, x, jnp.zeros((), self.param_dtype), bias)
        return x, weights, bias


class PackedLinear(PackedExperts):
    """Stands in for a `Linear`, or for a `LinearGeneral` as one matrix."""

    in_features: Any
    out_features: Any
    precision: Any
    preferred_element_type: Any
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


def _leading(sharding: Any, rank: int) -> Any:
    """The sharding of a result whose axes from the last of these on are one."""
    if isinstance(sharding, jax.NamedSharding):
        return sharding.update(spec=_leading(sharding.spec, rank))
    return None if sharding is None else jax.P(*sharding[:rank])


def _kind(cls: type) -> type:
    return next(kind for kind in _KINDS if issubclass(cls, kind))


def has_own_call(cls: type) -> bool:
    return all(cls.__call__ is not kind.__call__ for kind in _KINDS)


@functools.cache
def packed_class(cls: Any) -> type:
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


def become_packed(layer: Any, kernel: PackedKernel) -> None:
    """In place, so that it stays shared, keeps any further attributes, and may lie in a tuple."""
    cls: Any = type(layer)
    layer.param_dtype, layer.kernel = layer.kernel[...].dtype, kernel
    if isinstance(layer, Experts):
        object.__setattr__(layer, "__class__", PackedExperts)
        return
    for name in sorted(_OPTIONS.keys() - _KINDS[_kind(cls)]):
        if hasattr(layer, name):
            layer._not_options = (*getattr(layer, "_not_options", ()), name)
        else:
            setattr(layer, name, _OPTIONS[name])
    object.__setattr__(layer, "__class__", packed_class(cls))
