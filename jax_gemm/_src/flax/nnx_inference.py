"""Chooses the linear layers of an NNX model to pack, and packs each kernel once."""

import collections
import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jax_gemm._src.core.axes import explicit_sharding, splits_of
from jax_gemm._src.core.dtypes import FLOATS
from jax_gemm._src.flax import common
from jax_gemm._src.flax.nnx_layers import MLP, Experts, MoE
from jax_gemm._src.flax.nnx_metadata import Heritage
from jax_gemm._src.flax.nnx_packed import (
    PackedExperts,
    PackedKernel,
    become_packed,
    features,
    has_own_call,
)
from jax_gemm._src.operands import qarray
from jax_gemm._src.operands.packed import Packed, pack

Model = TypeVar("Model")
Mode = Literal["int8", "int8_weights", "int4_weights", "unpacked"] | None
Path = tuple[str | int, ...]
# For each thing that the caller should know, the layers that it is true of.
Remarks = dict[str, list[Path]]

_MODES = (None, "int8", "int8_weights", "int4_weights", "unpacked")
_INT4_BLOCK, _INT4_PER_WORD = 32, 8
_PATHS_SHOWN = 4

_COPIED = (
    "These layers got a packed copy of a tied kernel, which the model also holds in another form"
)
_UNSPLIT = (
    "These kernels are split over fewer devices than before, because a shard would not be whole "
    "panels of 16 outputs, or whole words and blocks of inputs"
)


def _packed(kernel: jax.Array, mode: Mode) -> Packed:
    if mode is None:
        return pack(kernel)
    if mode != "int4_weights":
        return pack(qarray.quantize(kernel), activations=jnp.int8 if mode == "int8" else None)
    block = math.gcd(kernel.shape[-2], _INT4_BLOCK)
    return pack(qarray.quantize(kernel, jnp.int4, block=None if block % _INT4_PER_WORD else block))


def _ranks(layer: Any) -> tuple[int, int]:
    """How many of the kernel's last axes are inputs, and how many outputs."""
    if isinstance(layer, Experts):
        return 1, 1
    return len(features(layer.in_features)), len(features(layer.out_features))


def _is_split_inside(layer: Any) -> bool:
    """Axes merge only if no mesh axis splits any but the first of them."""
    aval, (inputs, outputs) = jax.typeof(layer.kernel[...]), _ranks(layer)
    own = splits_of(aval)[-inputs - outputs :] if explicit_sharding(aval) else []
    return any(own[1:inputs] + own[inputs + 1 :])


def _obstacle(layer: Any, subclasses: bool) -> str | None:
    """Why a layer cannot be packed, as the end of a sentence."""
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
    for dtype in map(jnp.dtype, (layer.kernel.dtype, layer.dtype or "float32")):
        if dtype.name not in FLOATS:
            return f"{dtype.name} has no packed form"
    return None


def _choose(
    nodes: list[tuple[Path, Any]],
    mode_of: Callable[[Path], Mode],
    subclasses: bool,
    remarks: Remarks,
) -> list[tuple[Path, Any, Mode]]:
    # A small error in a router changes which experts run.
    routers = {id(node.router) for _, node in nodes if isinstance(node, MoE)}
    norms = [node for _, node in nodes if isinstance(node, nnx.SpectralNorm | nnx.WeightNorm)]
    normed = {id(x) for _, x in nnx.iter_graph(norms)}
    chosen: list[tuple[Path, Any, Mode]] = []
    for path, node in nodes:
        is_gated = isinstance(node, MLP | MoE) and node.gate is not None
        if is_gated and mode_of((*path, "gate")) != mode_of((*path, "up")):
            raise ValueError(f"for_inference: the gate and up of {path} must be quantised alike.")
        if isinstance(node, PackedExperts):
            if mode_of(path) not in (None, "unpacked"):
                raise ValueError(
                    f"for_inference: {path} is already packed. Pass the original model."
                )
            continue
        if id(node) in routers or not isinstance(node, nnx.Linear | nnx.LinearGeneral | Experts):
            continue
        why = "a norm reads their kernel" if id(node) in normed else _obstacle(node, subclasses)
        if why is None:
            if (mode := mode_of(path)) != "unpacked":
                chosen.append((path, node, mode))
            continue
        # The caller's function need only know the layers that can be packed.
        with contextlib.suppress(Exception):
            if mode_of(path) == "unpacked":
                continue
        remarks[f"These layers stay unpacked, because {why}"].append(path)
    return chosen


def _pack_kernel(
    layer: Any, mode: Mode, made: dict[Any, PackedKernel], keeps_floats: bool
) -> tuple[PackedKernel, Heritage]:
    """Reads the weights that are already there, if that gives the same numbers."""
    value, ranks = layer.kernel[...], _ranks(layer)
    k_start, n_start = value.ndim - sum(ranks), value.ndim - ranks[1]
    sizes = (math.prod(x) for x in (value.shape[k_start:n_start], value.shape[n_start:]))
    shape = (*value.shape[:k_start], *sizes)
    # Flax would round the kernel to a narrower dtype in every call.
    narrows = mode is None and layer.dtype is not None and jnp.dtype(layer.dtype).itemsize == 2
    dtype = jnp.dtype(layer.dtype) if narrows else value.dtype

    def run() -> Packed:
        return _packed(value.reshape(shape).astype(dtype), mode)

    key = id(layer.kernel), shape, dtype, "int8_weights" if mode == "int8" else mode
    source = made.get(key)
    if keeps_floats and mode is None and ranks == (1, 1) and not isinstance(layer, Experts):
        source = layer.kernel
    packed = run() if source is None else jax.eval_shape(run)
    heritage = Heritage(layer.kernel, value, ranks, packed)
    kernel = PackedKernel(packed, heritage, source)
    if source is None and isinstance(layer.kernel, nnx.Variable):
        made[key] = kernel
    return kernel, heritage


def _pack_layers(model: Any, chosen: list[tuple[Path, Any, Mode]], remarks: Remarks) -> None:
    # A state has each variable at its first path. A layer may only read what comes before it,
    # since the weights would otherwise move to another path than checkpoints have them at.
    replaced = {(*path, "kernel") for path, _, _ in chosen}
    # This also keeps the kernels alive, and so their ids distinct.
    variables = [(path, x) for path, x in nnx.iter_graph(model) if isinstance(x, nnx.Variable)]
    staying = {id(x) for path, x in variables if path not in replaced}
    made: dict[Any, PackedKernel] = {}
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
        if copies := paths if variable in left else paths[1:]:
            remarks[_COPIED] += copies


def _warn(remarks: Remarks) -> None:
    for remark, paths in remarks.items():
        shown, more = ", ".join(map(str, paths[:_PATHS_SHOWN])), len(paths) - _PATHS_SHOWN
        warnings.warn(
            f"for_inference: {remark}: {shown}{f' and {more} more' if more > 0 else ''}. To leave "
            'a layer as it is, without this warning, pass a function that returns "unpacked" for '
            "its path.",
            stacklevel=3,
        )


def for_inference(
    model: Model, quantize: Mode | Callable[[Path], Mode] = None, *, subclasses: bool = False
) -> Model:
    """Returns a copy of an NNX model whose linear layers have packed, and maybe quantised, weights.

    It packs `Linear` and `LinearGeneral`, which attention uses, and the layers of our `MLP` and
    `MoE` but for the router. The packed weights keep their sharding and other metadata, and tied
    kernels stay tied. It warns of each linear layer that it cannot pack, and of each kernel that it
    has to copy or to split less. To restore a checkpoint of the result, get its structure from
    `nnx.eval_shape(lambda: for_inference(make_model(), quantize))`.

    Args:
      quantize: `None`; `"int8"`, which quantises the inputs too; `"int8_weights"`; or
        `"int4_weights"`, in blocks of 32. Or a function that returns one of those for a layer's
        path, such as `("blocks", 0, "up")`, or `"unpacked"` to leave that layer as it is.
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
    remarks: Remarks = collections.defaultdict(list)
    nodes: list[tuple[Any, Any]] = list(nnx.iter_graph(model))
    _pack_layers(model, _choose(nodes, mode_of, subclasses, remarks), remarks)
    _warn(remarks)
    return model
