"""The public grouped products."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_gemm._src.core.activation import Activation, Unfused
from jax_gemm._src.core.aliases import Shaped, Size
from jax_gemm._src.core.axes import Axes
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.dtypes import describe
from jax_gemm._src.core.gated import split
from jax_gemm._src.core.recipes import RecipeName
from jax_gemm._src.core.spec import GemmSpec, Operands, Parts, Ragged
from jax_gemm._src.operands import counts
from jax_gemm._src.operands.counts import Integers
from jax_gemm._src.ops import dot_general
from jax_gemm._src.ops import experts as experts_lib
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
from jax_gemm._src.ops.contraction import as_array, contract, is_stored
from jax_gemm._src.ops.layer import Argument, K, N, Options
from jax_gemm._src.primitive.primitive import gemm, product


def _among_all_groups(spec: GemmSpec, rows: Size, sizes: jax.Array) -> GemmSpec:
    """With an offset, a back end sees only some groups, and would take all the rows for theirs."""
    groups = sizes.shape[-1]
    if spec.config.avg_m is not None or any(map(jax.export.is_symbolic_dim, (rows, groups))):
        return spec
    return spec.replace(config=dataclasses.replace(spec.config, avg_m=-(-rows // max(groups, 1))))


@compiled
def _ragged_dot(
    options: Options,
    function: Unfused | None,
    x: Shaped,
    w: Argument,
    bias: Argument,
    sizes: jax.Array,
    offset: jax.Array | None,
) -> jax.Array:
    layers = experts_lib.ExpertLayers(options, x, w=w)
    rows = layers.input("x")
    weight = layers.weight("w", rows, K, N, options.transpose_b)
    if offset is None and sizes.shape[0] != layers.experts:
        raise layers.error(
            f"{weight.text} has {layers.experts} experts, but group_sizes has {sizes.shape[0]} "
            "groups. If w holds only some of the experts, pass group_offset."
        )
    groups = counts.group_operands(sizes, offset, layers.experts, x.shape[0])
    spec, operands = layers.grouped(
        groups, rows, weight, ("bias", bias), activation=options.activation
    )
    if offset is not None:
        spec = _among_all_groups(spec, x.shape[0], sizes)
    return gemm(spec, operands, function).y


def ragged_dot(
    x: Input,
    w: Weight,
    group_sizes: Integers,
    *,
    bias: Bias | None = None,
    activation: Activation = None,
    transpose_b: bool = False,
    group_offset: Integers | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    config: Config | None = None,
    recipe: RecipeName | None = None,
) -> jax.Array:
    """Computes `activation(rows @ w[g] + bias[g])` for each group `g` of consecutive rows of x.

    Rows past the last group are not read, and give 0. Nor are an empty group's weights read.

    Args:
      x: `[M, K]`, sorted by group.
      w: `[G, K, N]`, or a `Gated` pair of them.
      group_sizes: `[G]` integers that sum to at most M. Traced sizes are clamped to make that so,
        and changing them does not recompile.
      bias: `[G, N]`, or a `Gated` pair if `w` is one.
      transpose_b: whether `w` is stored `[G, N, K]`.
      group_offset: the number of the first expert in `w`, when it holds only some of those that
        `group_sizes` counts. The rows of the others give 0. It may be traced.
      activation, precision, preferred_element_type, out_sharding, config, recipe: as in `matmul`.

    >>> w = jnp.array([[[1.0]], [[10.0]], [[100.0]]])
    >>> jg.ragged_dot(jnp.ones((4, 1)), w, jnp.array([1, 0, 2])).tolist()
    [[1.0], [100.0], [100.0], [0.0]]
    """
    caller = "ragged_dot"
    check_arrays(caller, x=x, w=w, bias=bias)
    options, function = make_options(
        caller,
        activation,
        transpose_b,
        precision,
        preferred_element_type,
        out_sharding,
        config,
        recipe,
    )
    sizes = counts.integers(caller, "group_sizes", group_sizes)
    if len(np.shape(x)) != 2 or sizes.ndim != 1:
        raise ValueError(
            f"{caller}: x must be [M, K] and group_sizes [G], but they are {list(np.shape(x))} and "
            f"{describe('group_sizes', sizes)}. For a batch of either, use jax.vmap."
        )
    experts = next((size for part in split(w) for size in np.shape(part)[:1]), None)
    offset = counts.group_offset(caller, group_offset, experts, sizes.shape[0])
    sizes = counts.group_sizes(caller, sizes, np.shape(x)[0])
    return _ragged_dot(options, function, x, w, bias, sizes, offset)


def label(
    numbers: lax.RaggedDotDimensionNumbers, lhs_rank: int, rhs_rank: int, sizes_rank: int
) -> tuple[Axes, Axes, Axes, Ragged | None]:
    """The axes of a, b and out, with a's numbered in order."""
    (a_k, _), (a_batch, _) = (map(tuple, pair) for pair in numbers.dot_dimension_numbers)
    (axis,), of_groups = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    a, b, out = dot_general.label(numbers.dot_dimension_numbers, lhs_rank, rhs_rank, of_groups)
    group = lhs_rank + rhs_rank
    b = tuple(group if i in of_groups else x for i, x in enumerate(b))
    m = tuple(x for x in a if x not in b)
    if axis in a_batch:
        return a, b, out, None
    kind = a_k if axis in a_k else m
    leading = () if sizes_rank == 1 else (*a_batch, *kind[: kind.index(axis)])
    return a, b, (group, *out) if axis in a_k else out, Ragged(axis, (*leading, group))


@compiled
def _general(
    spec: GemmSpec,
    _: None,
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    offset: jax.Array | None,
) -> jax.Array:
    groups: Parts = ()
    if spec.ragged is not None:
        experts = None if offset is None else rhs.shape[spec.b.index(spec.ragged.group)]
        groups = counts.group_operands(sizes, offset, experts, lhs.shape[spec.ragged.axis])
        if offset is not None:
            spec = _among_all_groups(spec, lhs.shape[spec.ragged.axis], sizes)
        if not spec.ragged_m:
            # The kernels cut K into groups only for plain arrays.
            lhs, rhs = as_array(lhs), as_array(rhs)
    if is_stored(lhs) or is_stored(rhs):
        return contract("ragged_dot_general", spec, Operands((lhs,), (rhs,), groups=groups))
    return product(spec, *dot_general.factors(spec, lhs, rhs), *groups)


def ragged_dot_general(
    lhs: Matrix,
    rhs: Matrix,
    group_sizes: Integers,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Integers | None = None,
    out_sharding: OutSharding = None,
    *,
    reduction_order: object = None,
    config: Config | None = None,
) -> jax.Array:
    """A drop-in for `jax.lax.ragged_dot_general`, with its result types and errors.

    The groups follow the rules of `ragged_dot`, and all three modes are differentiable. As in lax,
    the sizes do not affect the result when the ragged dimension is a batch dimension.
    `group_offset` is for the mode in which `rhs` has the groups. A `reduction_order` goes to lax.

    The operands may be stored, as in `dot_general`. If the ragged dimension is contracted, they are
    dequantised first.

    >>> numbers = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
    >>> jg.ragged_dot_general(jnp.ones(5), jnp.ones(5), jnp.array([2, 0, 3]), numbers).tolist()
    [2.0, 0.0, 3.0]
    """
    caller, numbers = "ragged_dot_general", ragged_dot_dimension_numbers
    check_arrays(caller, lhs=lhs, rhs=rhs)
    options, _ = make_options(caller, None, False, precision, None, out_sharding, config)
    sizes = counts.integers(caller, "group_sizes", group_sizes)
    if reduction_order is not None:
        dot_general.require_xla(caller, options.config)
        stock: Callable[..., jax.Array] = lax.ragged_dot_general
        rest = (precision, preferred_element_type, group_offset, out_sharding)
        arrays = dot_general.for_lax(lhs, rhs)
        return stock(*arrays, sizes, numbers, *rest, reduction_order=reduction_order)

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in dot_general.factor_types(lhs, rhs)]
    lhs_shape, rhs_shape = (x.shape for x in types)
    experts = [rhs_shape[i] for i in numbers.rhs_group_dimensions if 0 <= i < len(rhs_shape)]
    offset, sizes_shape = None, sizes.shape
    if group_offset is not None and not numbers.rhs_group_dimensions:
        raise NotImplementedError(f"{caller}: group_offset needs a group dimension in rhs.")
    if group_offset is not None and experts and sizes.ndim:
        offset = counts.group_offset(caller, group_offset, experts[0], sizes.shape[-1])
        sizes_shape = (*sizes.shape[:-1], experts[0])
    types.append(jax.ShapeDtypeStruct(sizes_shape, np.int32))
    dtype = dot_general.stock_type(
        lax.ragged_dot_general, types, numbers, options.precision, preferred_element_type
    ).dtype

    a, b, out, ragged = label(numbers, len(lhs_shape), len(rhs_shape), sizes.ndim)
    sizes = counts.group_sizes(caller, sizes, lhs_shape[numbers.lhs_ragged_dimensions[0]])
    ragged = ragged and ragged._replace(has_start=offset is not None)
    spec = GemmSpec(
        a, b, out, dtype, options.precision, options.config, options.out_sharding, ragged
    )
    return _general(spec, None, lhs, rhs, sizes, offset)
