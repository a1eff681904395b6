"""The mixture-of-experts layer: routing around two grouped products.

A router sorts the tokens' assignments by expert, so that each expert's rows are one group. Two
grouped layers then run as `mlp`'s do, and the router adds up each token's weighted results. The
mesh decides which router that is.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.core.activation import Activation, Unfused
from jax_gemm._src.core.aliases import PyTree
from jax_gemm._src.core.axes import explicit_sharding, on_mesh
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.dtypes import accumulator, describe
from jax_gemm._src.core.gated import split
from jax_gemm._src.core.promotion import check_dtype
from jax_gemm._src.core.recipes import RecipeName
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
from jax_gemm._src.ops.routing import Router, ShardedRouter
from jax_gemm._src.primitive.two_layers import two_layers
from jax_gemm._src.sharding.partition import explicit_mesh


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


def _mixture(
    options: Options, function: Unfused | None, router: Router, arrays: _Arrays
) -> jax.Array:
    x = arrays.x
    assignments = jax.ShapeDtypeStruct((arrays.ids.size, x.shape[-1]), x.dtype)
    layers = experts.ExpertLayers(options, assignments, w_in=arrays.w_in, w_out=arrays.w_out)
    rows = layers.input("x")._replace(text=describe("x", x))
    weight = layers.weight("w_in", rows, K, HIDDEN, options.transpose_b)
    first, inner = layers.grouped(
        (), rows, weight, ("b_in", arrays.b_in), activation=options.activation, last=False
    )
    hidden = layers.result("the hidden layer", first)
    weight = layers.weight("w_out", hidden, HIDDEN, N, options.transpose_b)
    second, outer = layers.grouped((), hidden, weight, ("b_out", arrays.b_out))
    hints = options.config
    second = second.replace(config=dataclasses.replace(hints, avg_n=hints.avg_k, avg_k=hints.avg_n))

    dtype = inner.a[0].dtype
    offset = np.int32(0) if arrays.offset is None else arrays.offset.reshape(())
    tokens = x.astype(dtype).astype(accumulator(dtype))
    routed = router.dispatch(tokens, arrays.ids, offset, layers.experts, dtype)
    inner = inner._replace(a=(routed.rows,), groups=(routed.sizes,))
    first, inner = router.layer(first, inner, last=False)
    second, outer = router.layer(second, outer._replace(groups=inner.groups), last=True)
    y = two_layers(first, second, inner, outer, function)
    weights = arrays.weights.astype(accumulator(y.dtype))
    return router.combine(routed._replace(rows=y), weights).astype(y.dtype)


def _hidden_axis(options: Options, w_out: Argument) -> int | None:
    """The axis of w_out's array that has the hidden units, unless that cannot be split."""
    if isinstance(w_out, Packed):
        return None if w_out.format.uneven[1] else 2
    return 2 if options.transpose_b else 1


def _on_explicit_axes(
    options: Options, function: Unfused | None, arrays: _Arrays, out: jax.NamedSharding
) -> jax.Array:
    """`out` is the sharding of the result, whose mesh is the current one."""
    mesh = out.mesh.abstract_mesh
    arrays = jax.tree.map(lambda array: on_mesh(array, out), arrays)
    layer = functools.partial(_mixture, dataclasses.replace(options, out_sharding=None), function)
    if mesh.manual_axes and not mesh.auto_axes:
        # JAX cannot differentiate a shard_map inside another, so the tokens are gathered.
        x, ids, weights = jax.sharding.reshard((arrays.x, arrays.ids, arrays.weights), jax.P())
        unsplit = dataclasses.replace(options, out_sharding=out.update(spec=jax.P()))
        y = _mixture(unsplit, function, Router(), arrays._replace(x=x, ids=ids, weights=weights))
    elif explicit_mesh([jax.typeof(array) for array in jax.tree.leaves(arrays)]):
        stored = [jax.tree.leaves(part)[0] for part in (*split(arrays.w_in), arrays.w_out)]
        y = layer(ShardedRouter(out, arrays.x, stored, _hidden_axis(options, arrays.w_out)), arrays)
    else:
        # Explicit axes do not allow a sort along them, so XLA gets to partition the routing.
        whole = functools.partial(layer, Router())
        y = jax.sharding.auto_axes(whole, axes=mesh.explicit_axes, out_sharding=out)(arrays)
    result: jax.Array = jax.sharding.reshard(y, out)
    return result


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
def _moe(options: Options, function: Unfused | None, arrays: _Arrays) -> jax.Array:
    _check_routing(arrays)
    if isinstance(arrays.x, QArray):
        checked_recipe("moe", options.recipe, arrays.x.dtype, {describe("x", arrays.x): arrays.x})
        w_in = jax.tree.map(_for_floats, arrays.w_in, is_leaf=lambda w: isinstance(w, Packed))
        arrays = arrays._replace(x=arrays.x.dequantize(), w_in=w_in)
    shardings = (explicit_sharding(jax.typeof(array)) for array in jax.tree.leaves(arrays))
    if (sharding := options.out_sharding or next(filter(None, shardings), None)) is None:
        return _mixture(options, function, Router(), arrays)
    tokens = jax.P(*jax.typeof(arrays.x).sharding.spec[: arrays.x.ndim - 1])
    out = options.out_sharding or sharding.update(spec=tokens)
    with jax.sharding.use_abstract_mesh(out.mesh.abstract_mesh):
        return _on_explicit_axes(options, function, arrays, out)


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
) -> jax.Array:
    """Sends each token through its chosen experts, each an `mlp`, and sums the weighted results.

    No token is dropped for lack of capacity, and an expert that no token chose is not read. The
    result is differentiable in everything but `expert_ids`.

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
      activation, transpose_b, precision, preferred_element_type, out_sharding, recipe: as in `mlp`.

    Returns:
      `[..., N]`, in the dtype to which `x`, `w_in` and `w_out` promote.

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
    return _moe(options, function, _Arrays(*given))
