"""Replaces the linear layers of an NNX model by ones with packed weights."""

import math
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jax_gemm import _flax, _qarray
from jax_gemm._api import matmul
from jax_gemm._arguments import OutSharding
from jax_gemm._axes import explicit_sharding, splits_of
from jax_gemm._dtypes import FLOATS, describe
from jax_gemm._nnx_layers import MLP, Experts, MoE, is_plain, result_dtype, value_of
from jax_gemm._packed import Packed, pack

Model = TypeVar("Model")
Mode = Literal["int8", "int8_weights", "int4_weights", "unpacked"] | None
Path = tuple[str | int, ...]

_MODES = (None, "int8", "int8_weights", "int4_weights", "unpacked")
_INT4_BLOCK, _INT4_PER_WORD = 32, 8


class PackedParam(nnx.Variable[Any]):
    """Not a `Param`, so that optimisers and gradients pass it by."""


def _packed(kernel: jax.Array, mode: Mode) -> Packed:
    if mode is None:
        return pack(kernel)
    if mode != "int4_weights":
        return pack(_qarray.quantize(kernel), activations=jnp.int8 if mode == "int8" else None)
    block = math.gcd(kernel.shape[-2], _INT4_BLOCK)
    return pack(_qarray.quantize(kernel, jnp.int4, block=None if block % _INT4_PER_WORD else block))


class PackedKernel(nnx.Module):
    """A `Packed` as plain variables, which every checkpoint library can store.

    The words look alike for all dtypes. So their name says what they hold, and a checkpoint cannot
    be restored into a model that would misread it.
    """

    def __init__(self, packed: Packed) -> None:
        self.format = nnx.static(packed.format)
        setattr(self, self._name(), PackedParam(packed.panels_v1))
        self.scale = None if packed.scale is None else PackedParam(packed.scale)

    def _name(self) -> str:
        return f"{self.format.dtype}_panels_v1"

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(
            "This kernel is packed, and cannot be read as an array. To keep its layer as it is, "
            'pass for_inference a function that returns "unpacked" for its path.'
        )

    def packed(self) -> Packed:
        panels = getattr(self, self._name())[...]
        return Packed.unchecked(panels, value_of(self.scale), None, self.format)


def _features(value: Any) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


class PackedExperts(nnx.Module):
    def __init__(self, layer: Any, kernel: jax.Array, mode: Mode) -> None:
        self.dtype, self.param_dtype = layer.dtype, kernel.dtype
        # Flax would round the kernel to a narrower dtype in every call.
        narrows = mode is None and layer.dtype is not None and jnp.dtype(layer.dtype).itemsize == 2
        self.kernel = PackedKernel(_packed(kernel.astype(layer.dtype) if narrows else kernel, mode))
        self.bias = layer.bias

    def packed_operands(self, x: Any) -> tuple[Any, Packed, Any]:
        stand_in = jnp.zeros((), self.param_dtype)
        x, _, bias = _flax.promote(self.dtype, x, stand_in, value_of(self.bias))
        return x, self.kernel.packed(), bias


class PackedLinear(PackedExperts):
    """Stands in for a `Linear`, or for a `LinearGeneral` as one matrix."""

    def __init__(self, layer: Any, mode: Mode) -> None:
        inputs, outputs = _features(layer.in_features), _features(layer.out_features)
        kernel = layer.kernel[...]
        stack = kernel.shape[: kernel.ndim - len(inputs + outputs)]
        super().__init__(layer, kernel.reshape(*stack, math.prod(inputs), math.prod(outputs)), mode)
        self.axis = _features(getattr(layer, "axis", -1))
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.precision, self.preferred_element_type = layer.precision, layer.preferred_element_type
        self.activation = getattr(layer, "activation", None)
        self.config = getattr(layer, "config", None)

    def __call__(self, inputs: jax.Array, out_sharding: OutSharding = None) -> jax.Array:
        x, kernel, bias = self.packed_operands(inputs)
        summed, outputs = _features(self.in_features), _features(self.out_features)
        # Like Flax, it takes the axes in ascending order.
        axes = sorted(axis % max(x.ndim, 1) for axis in self.axis)
        if tuple(x.shape[axis] for axis in axes if axis < x.ndim) != summed:
            raise ValueError(
                f"Linear: {describe('inputs', x)} must have the sizes {summed} along the axes "
                f"{self.axis}."
            )
        x = jnp.moveaxis(x, axes, range(-len(axes), 0))
        rows = x.shape[: -len(axes)]
        is_flat = len(outputs) == 1
        y = matmul(
            x.reshape(*rows, math.prod(summed)),
            kernel,
            None if bias is None else bias.reshape(-1),
            activation=self.activation,
            precision=self.precision,
            preferred_element_type=result_dtype(self.preferred_element_type, bias),
            out_sharding=out_sharding if is_flat else _leading(out_sharding, len(rows) + 1),
            config=self.config,
        )
        return y if is_flat else y.reshape(*rows, *outputs, out_sharding=out_sharding)


def _leading(sharding: Any, rank: int) -> Any:
    """The sharding of a result whose axes from the last of these on are one."""
    if isinstance(sharding, jax.NamedSharding):
        return sharding.update(spec=_leading(sharding.spec, rank))
    return None if sharding is None else jax.P(*sharding[:rank])


def _is_one_matrix(layer: Any) -> bool:
    """Axes merge only if no mesh axis splits any but the first of them."""
    aval = jax.typeof(layer.kernel[...])
    splits = splits_of(aval) if explicit_sharding(aval) else [()] * aval.ndim
    inputs, outputs = (len(_features(x)) for x in (layer.in_features, layer.out_features))
    own = splits[-inputs - outputs :]
    return not (getattr(layer, "batch_axis", None) or any(own[1:inputs] + own[inputs + 1 :]))


def _can_pack(layer: Any) -> bool:
    if not isinstance(layer, Experts) and not (
        is_plain(layer) and layer.promote_dtype is promote_dtype and _is_one_matrix(layer)
    ):
        return False
    return all(jnp.dtype(x).name in FLOATS for x in (layer.kernel.dtype, layer.dtype or "float32"))


def _spared(node: Any) -> list[Any]:
    """A small error in a router changes which experts run, and the norms read their kernels."""
    if isinstance(node, nnx.SpectralNorm | nnx.WeightNorm):
        return [x for _, x in nnx.iter_graph(node)]
    return [node.router] if isinstance(node, MoE) else []


def _become(layer: Any, packed: nnx.Module) -> None:
    """In place, so that it stays shared, keeps any further attributes, and may lie in a tuple."""
    object.__setattr__(layer, "__class__", type(packed))
    for name, value in vars(packed).items():
        if not name.startswith("_"):
            setattr(layer, name, value)


def for_inference(model: Model, quantize: Mode | Callable[[Path], Mode] = None) -> Model:
    """Returns a copy of an NNX model whose linear layers have packed, and maybe quantised, weights.

    It packs `Linear` and `LinearGeneral`, which attention uses, and the layers of our `MLP` and
    `MoE` but for the router. A layer with a `__call__`, `dot_general` or `promote_dtype` of its own
    stays as it is. To restore a checkpoint of the result, get its structure from
    `nnx.eval_shape(lambda: for_inference(make_model(), quantize))`.

    Args:
      quantize: `None`; `"int8"`, which quantises the inputs too; `"int8_weights"`; or
        `"int4_weights"`, in blocks of 32. Or a function that returns one of those for a layer's
        path, such as `("blocks", 0, "up")`, or `"unpacked"` to leave that layer as it is.

    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 4, rngs=rngs))
    >>> fast = jg.nnx.for_inference(model, lambda path: None if path == ("layers", 1) else "int8")
    >>> bool(jnp.allclose(fast(jnp.ones(8)), model(jnp.ones(8)), atol=0.05))
    True
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"for_inference: model must be an nnx.Module, but is a {type(model).__name__}. For "
            "other weights, use jax_gemm.pack."
        )

    def mode_of(path: Path) -> Mode:
        mode = quantize(path) if callable(quantize) else quantize
        if mode not in _MODES:
            raise ValueError(
                f"for_inference: quantize gives {mode!r} for {path}. Use one of {_MODES}."
            )
        return mode

    model = nnx.clone(model)
    nodes: list[tuple[Any, Any]] = list(nnx.iter_graph(model))
    spared = {id(x) for _, node in nodes for x in _spared(node)}
    for path, node in nodes:
        if isinstance(node, PackedExperts) and mode_of(path) not in (None, "unpacked"):
            raise ValueError(f"for_inference: {path} is already packed. Pass the original model.")
        is_gated = isinstance(node, MLP | MoE) and node.gate is not None
        if is_gated and mode_of((*path, "gate")) != mode_of((*path, "up")):
            raise ValueError(f"for_inference: the gate and up of {path} must be quantised alike.")
        if id(node) in spared or not _can_pack(node) or (mode := mode_of(path)) == "unpacked":
            continue
        is_experts = isinstance(node, Experts)
        _become(
            node,
            PackedExperts(node, node.kernel[...], mode) if is_experts else PackedLinear(node, mode),
        )
    return model
