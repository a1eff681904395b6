"""`for_inference`, which packs the weights of an NNX model's linear layers.

Packing puts a kernel into the layout that our kernels read, once and not in every call, and may
quantise it. This module walks a copy of the model, chooses the layers that can be packed without
changing what they compute, and packs each kernel once, however many layers share it. Whatever the
caller might not expect, such as a layer that stays as it is, is collected and given as one warning
for each cause.
"""

import collections
import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jax_gemm._src.core.aliases import DType, Shape
from jax_gemm._src.core.axes import explicit_sharding, splits_of
from jax_gemm._src.core.dtypes import FLOATS
from jax_gemm._src.flax import common
from jax_gemm._src.flax.nnx_layers import MLP
from jax_gemm._src.flax.nnx_metadata import Heritage, Ranks
from jax_gemm._src.flax.nnx_moe import Experts, MoE
from jax_gemm._src.flax.nnx_packed import (
    Packable,
    PackedExperts,
    PackedKernel,
    Source,
    become_packed,
    features,
    has_own_call,
)
from jax_gemm._src.inference import modes
from jax_gemm._src.inference.modes import Mode, Path, Quantize
from jax_gemm._src.operands.packed import Packed
from jax_gemm._src.ops.contraction import is_stored

Model = TypeVar("Model")
# For each thing that the caller should know, the layers that it is true of.
Remarks = dict[str, list[Path]]

_COPIED = (
    "These layers got a packed copy of a tied kernel, which the model also holds in another form"
)
_UNSPLIT = (
    "These kernels are split over fewer devices than before, because a shard would not be whole "
    "panels of 16 outputs, or whole words and blocks of inputs"
)


class _Chosen(NamedTuple):
    path: Path
    layer: Packable
    mode: Mode


class _Packing(NamedTuple):
    """All that decides a kernel's packed arrays. Layers that agree in it can share them."""

    variable_id: int
    shape: Shape
    dtype: DType
    mode: Mode


def _ranks(layer: Packable) -> Ranks:
    if isinstance(layer, Experts):
        return Ranks(inputs=1, outputs=1)
    return Ranks(len(features(layer.in_features)), len(features(layer.out_features)))


def _is_split_inside(layer: Packable) -> bool:
    """Whether an explicit mesh axis splits any but the first of its inputs, or of its outputs.

    They cannot then be merged into one axis.
    """
    aval, (inputs, outputs) = jax.typeof(layer.kernel[...]), _ranks(layer)
    own = splits_of(aval)[-inputs - outputs :] if explicit_sharding(aval) else []
    return any(own[1:inputs] + own[inputs + 1 :])


def _obstacle(layer: Packable, subclasses: bool) -> str | None:
    """Why a layer cannot be packed, as the end of a sentence."""
    kernel = getattr(layer, "kernel", None)
    if isinstance(kernel, nnx.Variable) and is_stored(kernel[...]):
        return "their kernel is a QArray or a Packed already (jax_gemm.pack packs a QArray)"
    if not isinstance(layer, Experts):
        if has_own_call(type(layer)) and not subclasses:
            return (
                f"{type(layer).__name__} has its own __call__ (if that reads the kernel only "
                "through super().__call__, as LoRALinear does, pass subclasses=True)"
            )
        if common.has_own_product(layer) or layer.promote_dtype is not promote_dtype:
            return "they have their own dot_general or promote_dtype"
        if getattr(layer, "batch_axis", None):
            return "they have a batch_axis"
        if _is_split_inside(layer):
            return "an explicit mesh axis splits an inner axis of their inputs or outputs"
    for dtype in (jnp.dtype(layer.kernel.dtype), jnp.dtype(layer.dtype or "float32")):
        if dtype.name not in FLOATS:
            return f"{dtype.name} has no packed form"
    return None


def _check_modes(path: Path, node: object, mode_of: Callable[[Path], Mode]) -> None:
    """Raises if the caller asks for a quantisation that this part of the model cannot have."""
    is_gated = isinstance(node, MLP | MoE) and node.gate is not None
    if is_gated and mode_of((*path, "gate")) != mode_of((*path, "up")):
        raise ValueError(f"for_inference: the gate and up of {path} must be quantised alike.")
    if isinstance(node, PackedExperts) and mode_of(path) not in (None, "unpacked"):
        raise ValueError(f"for_inference: {path} is already packed. Pass the original model.")


def _choose(
    model: nnx.Module, mode_of: Callable[[Path], Mode], subclasses: bool, remarks: Remarks
) -> list[_Chosen]:
    """Returns the layers to pack, and remarks on the linear layers that cannot be packed."""
    nodes = cast(list[tuple[Path, object]], list(nnx.iter_graph(model)))
    # A small error in a router changes which experts run.
    routers = {id(node.router) for _, node in nodes if isinstance(node, MoE)}
    norms = [node for _, node in nodes if isinstance(node, nnx.SpectralNorm | nnx.WeightNorm)]
    normed = {id(x) for _, x in nnx.iter_graph(norms)}
    chosen = []
    for path, node in nodes:
        _check_modes(path, node, mode_of)
        if id(node) in routers or isinstance(node, PackedExperts) or not isinstance(node, Packable):
            continue
        why = "a norm reads their kernel" if id(node) in normed else _obstacle(node, subclasses)
        if why is None:
            if (mode := mode_of(path)) != "unpacked":
                chosen.append(_Chosen(path, node, mode))
            continue
        # The caller's function need only know the layers that can be packed.
        with contextlib.suppress(Exception):
            if mode_of(path) == "unpacked":
                continue
        remarks[f"These layers stay unpacked, because {why}"].append(path)
    return chosen


def _matrix_shape(shape: Shape, ranks: Ranks) -> Shape:
    """The shape of a kernel as a stack of `[K, N]` matrices."""
    n_start = len(shape) - ranks.outputs
    k_start = n_start - ranks.inputs
    return (*shape[:k_start], math.prod(shape[k_start:n_start]), math.prod(shape[n_start:]))


def _pack_kernel(
    layer: Packable, mode: Mode, made: dict[_Packing, PackedKernel], keeps_floats: bool
) -> tuple[PackedKernel, Heritage]:
    """Packs a layer's kernel, or ties it to weights that are already there and give the same.

    Those are a kernel in `made`, or the floats themselves if the model `keeps_floats` anyway.
    """
    value, ranks = layer.kernel[...], _ranks(layer)
    shape = _matrix_shape(value.shape, ranks)
    # Flax would round the kernel to a narrower dtype in every call.
    narrows = mode is None and layer.dtype is not None and jnp.dtype(layer.dtype).itemsize == 2
    dtype = jnp.dtype(layer.dtype) if narrows else value.dtype

    def run() -> Packed:
        return modes.packed_in(mode, value.reshape(shape).astype(dtype))

    # These two modes have the same weights.
    key = _Packing(id(layer.kernel), shape, dtype, "int8_weights" if mode == "int8" else mode)
    source: Source | None = made.get(key)
    if keeps_floats and mode is None and ranks == (1, 1) and not isinstance(layer, Experts):
        source = layer.kernel
    packed = run() if source is None else jax.eval_shape(run)
    heritage = Heritage(layer.kernel, value, ranks, packed)
    kernel = PackedKernel(packed, heritage, source)
    if source is None and isinstance(layer.kernel, nnx.Variable):
        made[key] = kernel
    return kernel, heritage


def _pack_layers(model: nnx.Module, chosen: list[_Chosen], remarks: Remarks) -> None:
    """Packs the layers in place, and remarks on each kernel that is copied or split less."""
    # A state has each variable at its first path. A layer may only read what comes before it,
    # since the weights would otherwise move to another path than checkpoints have them at.
    replaced = {(*x.path, "kernel") for x in chosen}
    # This also keeps the kernels alive, and so their ids distinct.
    variables = [(path, x) for path, x in nnx.iter_graph(model) if isinstance(x, nnx.Variable)]
    staying = {id(x) for path, x in variables if path not in replaced}
    made: dict[_Packing, PackedKernel] = {}
    # For the id of each kernel, the layers that have made packed arrays from it.
    packed_by = collections.defaultdict(list)
    for path, layer, mode in chosen:
        kernel, heritage = _pack_kernel(layer, mode, made, id(layer.kernel) in staying)
        if not hasattr(kernel, "source"):
            if isinstance(layer.kernel, nnx.Variable):
                packed_by[id(layer.kernel)].append(path)
            if heritage.loses_a_split():
                remarks[_UNSPLIT].append(path)
        become_packed(layer, kernel)
    left = {id(x) for _, x in nnx.iter_graph(model) if isinstance(x, nnx.Variable)}
    for variable, paths in packed_by.items():
        copies = paths if variable in left else paths[1:]
        if copies:
            remarks[_COPIED] += copies


def _warn(remarks: Remarks) -> None:
    for remark, paths in remarks.items():
        warnings.warn(
            f"for_inference: {remark}: {modes.listed(paths)}. To leave a layer as it is, without "
            'this warning, pass a function that returns "unpacked" for its path.',
            stacklevel=3,
        )


def for_inference(model: Model, quantize: Quantize = None, *, subclasses: bool = False) -> Model:
    """Returns a copy of an NNX model whose linear layers have packed, and maybe quantised, weights.

    It packs `Linear` and `LinearGeneral`, which attention uses, and the layers of our `MLP` and
    `MoE` but for the router. The packed weights keep their sharding and other metadata, and tied
    kernels stay tied. It warns of each linear layer that it cannot pack, and of each kernel that it
    has to copy or to split less. To restore a checkpoint of the result, get its structure from
    `nnx.eval_shape(lambda: for_inference(make_model(), quantize))`.

    Args:
      quantize: `None`; `"int8"`, `"int8_blocks"` or `"int4"`, which quantise the inputs to int8
        too; `"int8_weights"`; or `"int4_weights"`. `"int8_blocks"` and int4 have a scale for each
        32 inputs. Or a function that returns one of those for a layer's path, such as
        `("blocks", 0, "up")`, or `"unpacked"` to leave that layer as it is.
      subclasses: whether to pack subclasses with a `__call__` of their own too, such as
        `nnx.LoRALinear`. They must read their kernel only through `super().__call__`.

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
            "any other model, use jax_gemm.for_inference."
        )
    mode_of = functools.partial(modes.mode_at, quantize)
    model = nnx.clone(model)
    remarks: Remarks = collections.defaultdict(list)
    _pack_layers(model, _choose(model, mode_of, subclasses, remarks), remarks)
    _warn(remarks)
    return model
