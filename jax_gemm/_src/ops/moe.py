"""The public mixture-of-experts layer: its argument checks, and the specs of its two products."""

import dataclasses
import math
import numbers
from typing import Literal, NamedTuple, TypedDict, Unpack, get_args, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.core.activation import Activation, Unfused
from jax_gemm._src.core.aliases import PyTree, Split
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.dtypes import accumulator, describe
from jax_gemm._src.core.promotion import check_dtype
from jax_gemm._src.core.recipes import RecipeName
from jax_gemm._src.experts import meshes
from jax_gemm._src.experts.dispatch import DispatchName, Request, Sizes
from jax_gemm._src.experts.layer import Arrays, Choices, Layer
from jax_gemm._src.operands import counts
from jax_gemm._src.operands.packed import Packed
from jax_gemm._src.operands.qarray import QArray
from jax_gemm._src.ops import experts
from jax_gemm._src.ops.arguments import (
    Bias,
    Input,
    Matrix,
    OutSharding,
    Weight,
    check_arrays,
    compiled,
    make_options,
)
from jax_gemm._src.ops.layer import HIDDEN, Argument, K, N, Options, checked_recipe

ExpertAxis = str | tuple[str, ...] | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Parallelism:
    """The arguments that say how the tokens reach other devices, in canonical form."""

    request: Request
    expert_axis: Split | None


def checked_parallelism(
    caller: str, dispatch: DispatchName | None, capacity_factor: float | None, axis: ExpertAxis
) -> Parallelism:
    if dispatch is not None and dispatch not in get_args(DispatchName):
        raise ValueError(
            f"{caller}: unknown dispatch {dispatch!r}. Use 'gather', 'all_to_all', or None to have "
            "the one that sends fewer bytes."
        )
    if capacity_factor is not None:
        if not isinstance(capacity_factor, numbers.Real) or isinstance(capacity_factor, bool):
            raise TypeError(
                f"{caller}: capacity_factor sets the size of buffers, so it must be a Python "
                f"number, but is {capacity_factor!r}. Under jit, make it a static argument."
            )
        if not 0 < capacity_factor < math.inf:
            raise ValueError(
                f"{caller}: capacity_factor={capacity_factor} must be finite and above 0. Pass a "
                "factor such as 1.25, or None to drop nothing."
            )
        capacity_factor = float(capacity_factor)
    names = (axis,) if isinstance(axis, str) else axis
    if names is not None and not (isinstance(names, tuple) and 0 < len(set(names)) == len(names)):
        raise TypeError(
            f"{caller}: expert_axis must be the name of a mesh axis, or a tuple of different "
            f"names, but is {axis!r}."
        )
    return Parallelism(Request(dispatch, capacity_factor), names)


class _Arrays(NamedTuple):
    """The arguments of `moe`, as `compiled` hands them on."""

    x: jax.Array  # Or a QArray, until `_moe` has dequantised it.
    w_in: Argument
    b_in: Argument
    w_out: Argument
    b_out: Argument
    ids: jax.Array
    weights: jax.Array
    offset: jax.Array | None


def _layer(options: Options, given: _Arrays) -> tuple[Layer, meshes.Inputs]:
    x, ids = given.x, given.ids
    assignments = jax.ShapeDtypeStruct((ids.size, x.shape[-1]), x.dtype)
    layers = experts.ExpertLayers(options, assignments, w_in=given.w_in, w_out=given.w_out)
    rows = layers.input("x")._replace(text=describe("x", x))
    weight = layers.weight("w_in", rows, K, HIDDEN, options.transpose_b)
    first, inner = layers.grouped(
        (), rows, weight, ("b_in", given.b_in), activation=options.activation, last=False
    )
    hidden = layers.result("the hidden layer", first)
    weight = layers.weight("w_out", hidden, HIDDEN, N, options.transpose_b)
    second, outer = layers.grouped((), hidden, weight, ("b_out", given.b_out))
    hints = options.config
    second = second.replace(config=dataclasses.replace(hints, avg_n=hints.avg_k, avg_k=hints.avg_n))

    (d, n), dtypes = layers.shape((K, N)), (inner.a[0].dtype, second.out_dtype)
    sizes = Sizes(ids.shape[:-1], ids.shape[-1], layers.experts, (d, n), dtypes)
    weights = given.weights.astype(accumulator(second.out_dtype))
    arrays = Arrays(x, weights, inner._replace(a=()), outer._replace(a=()))
    offset = jnp.zeros((), np.int32) if given.offset is None else given.offset.reshape(())
    layer = Layer(first, second, sizes, outer.a[0].dtype)
    return layer, meshes.Inputs(arrays, Choices(ids, offset))


def _check_routing(arrays: _Arrays) -> None:
    x, ids, weights = arrays.x, arrays.ids, arrays.weights
    if x.ndim == 0 or ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"moe: {describe('expert_ids', ids)} does not fit {describe('x', x)}. With x "
            "[..., D] it must be [..., top_k]. For one expert per token, pass ids[..., None]."
        )
    if weights.shape != ids.shape:
        raise ValueError(
            f"moe: {describe('weights', weights)} must have the shape of "
            f"{describe('expert_ids', ids)}: one weight for each chosen expert."
        )
    counts.check_count("moe", "expert_ids", ids.size, "assignments")
    if jnp.iscomplexobj(weights):
        raise TypeError(f"moe: {describe('weights', weights)} must be real.")
    if jnp.issubdtype(weights.dtype, jnp.floating):
        check_dtype(weights.dtype, f"moe: {describe('weights', weights)}")


def _for_floats(w: object) -> object:
    """The same weights, which leave x's rows as they are."""
    if not isinstance(w, Packed):
        return w
    form = w.format._replace(activations=None, quantizes_blocks=False)
    return Packed.unchecked(*w.tree_flatten()[0], form)


@compiled
def _moe(
    options: Options, function: Unfused | None, arrays: _Arrays, parallelism: Parallelism
) -> tuple[jax.Array, jax.Array]:
    _check_routing(arrays)
    if isinstance(arrays.x, QArray):
        checked_recipe("moe", options.recipe, arrays.x.dtype, {describe("x", arrays.x): arrays.x})
        w_in = jax.tree.map(_for_floats, arrays.w_in, is_leaf=lambda w: isinstance(w, Packed))
        arrays = arrays._replace(x=arrays.x.dequantize(), w_in=w_in)
    layer, inputs = _layer(dataclasses.replace(options, out_sharding=None), arrays)
    call = meshes.Call(layer, parallelism.request, parallelism.expert_axis, function)
    y, dropped = call.run(inputs, options.out_sharding)
    return y.astype(layer.second.out_dtype), dropped


class _Keywords(TypedDict, total=False):
    """Those of `moe` that do not change the type of its result."""

    b_in: Bias | None
    b_out: ArrayLike | None
    activation: Activation
    transpose_b: bool
    group_offset: ArrayLike | None
    precision: lax.PrecisionLike
    preferred_element_type: DTypeLike | None
    out_sharding: OutSharding
    config: Config | None
    recipe: RecipeName | None
    dispatch: DispatchName | None
    capacity_factor: float | None
    expert_axis: ExpertAxis


@overload
def moe(
    x: Input,
    w_in: Weight,
    w_out: Matrix,
    expert_ids: ArrayLike,
    weights: ArrayLike,
    *,
    return_dropped: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> jax.Array: ...


@overload
def moe(
    x: Input,
    w_in: Weight,
    w_out: Matrix,
    expert_ids: ArrayLike,
    weights: ArrayLike,
    *,
    return_dropped: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[jax.Array, jax.Array]: ...


def moe(
    x: Input,
    w_in: Weight,
    w_out: Matrix,
    expert_ids: ArrayLike,
    weights: ArrayLike,
    *,
    b_in: Bias | None = None,
    b_out: ArrayLike | None = None,
    activation: Activation = "silu",
    transpose_b: bool = False,
    group_offset: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    config: Config | None = None,
    recipe: RecipeName | None = None,
    dispatch: DispatchName | None = None,
    capacity_factor: float | None = None,
    expert_axis: ExpertAxis = None,
    return_dropped: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Sends each token through its chosen experts, each an `mlp`, and sums the weighted results.

    Nothing is dropped unless a capacity is given, and an expert that no token chose is not read.
    The result is differentiable in everything but `expert_ids`.

    Args:
      x: `[..., D]`.
      w_in: `[G, D, H]`, or a `Gated` pair of them.
      w_out: `[G, H, N]`.
      expert_ids: `[..., top_k]` integers. One that names no expert in the weights, such as -1,
        drops that assignment.
      weights: `[..., top_k]`, the router's weight for each assignment. They are used as given.
      b_in, b_out: `[G, H]` and `[G, N]`. `b_in` is `Gated` if `w_in` is.
      group_offset: the id of the first expert in the weights, when they hold only some. The results
        for all such parts add up to the whole. It may be traced.
      config: as in `matmul`. Its `avg_m` counts assignments per expert; `avg_n` is H and `avg_k` D.
      dispatch: how tokens reach experts on other devices. With `"gather"`, each device gets all of
        them, and with `"all_to_all"` only those for its experts. None takes whichever sends less.
      capacity_factor: bounds the buffers. Of the A assignments of one device's tokens, each of the
        P devices that split the experts takes the first `ceil(capacity_factor * A / P)` that are
        for its experts. The others are dropped.
      expert_axis: the mesh axis that splits the experts, where their type does not tell: inside
        `shard_map`, and on auto axes.
      return_dropped: whether to return also which assignments the capacity has dropped.
      activation, transpose_b, precision, preferred_element_type, out_sharding, recipe: as in `mlp`.

    Returns:
      `[..., N]`, in the dtype to which `x`, `w_in` and `w_out` promote. With `return_dropped`, a
      pair of that and `[..., top_k]` booleans.

    >>> x, w = jnp.ones((2, 1)), jnp.array([[[1.0]], [[3.0]]])
    >>> ids, weights = jnp.array([[0, 1], [1, -1]]), jnp.full((2, 2), 0.5)
    >>> jg.moe(x, w, w, ids, weights, activation="relu").tolist()
    [[5.0], [4.5]]
    """
    if x is None or weights is None:
        raise ValueError(
            "moe: x and weights must be arrays. For equal weights, pass 1 / top_k each."
        )
    check_arrays("moe", x=x, w_in=w_in, w_out=w_out, weights=weights, b_in=b_in, b_out=b_out)
    options, function = make_options(
        "moe",
        activation,
        transpose_b,
        precision,
        preferred_element_type,
        out_sharding,
        config,
        recipe,
    )
    ids = counts.to_int32(counts.integers("moe", "expert_ids", expert_ids))
    offset = counts.group_offset("moe", group_offset)
    given: tuple[PyTree, ...] = (x, w_in, b_in, w_out, b_out, ids, weights, offset)
    parallelism = checked_parallelism("moe", dispatch, capacity_factor, expert_axis)
    y, dropped = _moe(options, function, _Arrays(*given), parallelism)
    return (y, dropped) if return_dropped else y
