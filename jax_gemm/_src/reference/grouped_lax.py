"""The XLA back end's grouped product on the platforms that have a grouped kernel of their own.

That kernel is reached through lax.ragged_dot_general. It is given only the two plain forms,

    ragged M:  x[rows, K] w[group, K, N] -> [rows, N]      (or w[group, N, K])
    ragged K:  x[rows, M] y[rows, N]     -> [group, M, N]

with valid sizes and a first group that starts at row 0. Nothing depends on what it reads or writes
outside the groups. Whether it keeps one group's NaN from the others is up to the platform.

A bias and its gradient are products with ones. They take a gather and a scatter, as in stock JAX:
where XLA has no kernel for a ragged product, it copies the rows once for each group.
"""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._src.core.aliases import DType, Shaped, Size
from jax_gemm._src.core.axes import Axes, align, positions, vary_alike
from jax_gemm._src.core.spec import GemmSpec, Parts
from jax_gemm._src.operands import groups as groups_lib

PLATFORMS = ("tpu", "rocm")


def _cell_axes(spec: GemmSpec) -> Axes:
    """The axes that have a product for each index: the sizes' leading ones, and the batch."""
    assert spec.ragged is not None
    batch = (label for label in spec.out if label in spec.a and label in spec.b)
    return tuple(dict.fromkeys((*spec.ragged.sizes[:-1], *batch)))


def _row_axes(spec: GemmSpec) -> Axes:
    """The ragged axis, and the others in the same two tensors, which are folded into it."""
    assert spec.ragged is not None
    other = spec.out if spec.ragged_m else spec.b
    apart = (spec.ragged.axis, *_cell_axes(spec))
    return (spec.ragged.axis, *(x for x in spec.a if x in other and x not in apart))


def _only_spreads(spec: GemmSpec) -> bool:
    """Whether nothing is summed, as when `groups.spread` gives each row its group's bias."""
    return spec.ragged_m and set(spec.a) <= set(spec.out)


def _only_collects(spec: GemmSpec) -> bool:
    """Whether a has nothing but rows, as when `groups.collect` sums each group's."""
    return not spec.ragged_m and set(spec.a) <= set(spec.b)


def serves(spec: GemmSpec, avals: Sequence[Shaped], platform: str) -> bool:
    """lax needs a fixed number of groups, and we count the folded rows in int32."""
    if spec.ragged is None or platform not in PLATFORMS:
        return False
    sizes = spec.sizes(avals)
    rows = math.prod(sizes[label] for label in _row_axes(spec))
    fits = jax.export.is_symbolic_dim(rows) or rows <= groups_lib.MAX_ROWS
    return fits and not jax.export.is_symbolic_dim(sizes[spec.ragged.group])


def kernel_dtype(spec: GemmSpec, avals: Sequence[Shaped]) -> DType | None:
    """The result's dtype if nothing is added to the product, so that lax may round it.

    That is the very call of stock JAX. None stands for the accumulator's dtype.
    """
    is_last = spec.fused in ((), ("dbias",)) and set(_cell_axes(spec)) <= set(spec.out)
    is_alike = not spec.is_encoded and avals[0].dtype == avals[1].dtype == spec.out_dtype
    return spec.out_dtype if is_last and is_alike else None


def kernel(spec: GemmSpec) -> str:
    """Its name in `explain`."""
    if _only_spreads(spec):
        return "gather"
    return "segment_sum" if _only_collects(spec) else "ragged_dot"


def _kept(is_kept: jax.Array, x: jax.Array) -> jax.Array:
    """x, with 0 along its first axis wherever it is not kept."""
    return jnp.where(lax.expand_dims(is_kept, range(1, x.ndim)), x, jnp.zeros_like(x))


def _one_cell(
    spec: GemmSpec,
    dtype: DType,
    sizes: Mapping[int, Size],
    a: jax.Array,
    b: jax.Array,
    edges: jax.Array,
) -> jax.Array:
    """The product at one index of the cell axes, which the operands and the result lack."""
    ragged, cells, rows = spec.ragged, _cell_axes(spec), _row_axes(spec)
    assert ragged is not None
    group = (ragged.group,)
    a_axes, b_axes, out_axes = (
        tuple(label for label in axes if label not in cells) for axes in (spec.a, spec.b, spec.out)
    )
    of_a = tuple(label for label in a_axes if label not in rows)
    of_b = tuple(label for label in b_axes if label not in (*a_axes, *group))

    def count(axes: Axes) -> Size:
        return math.prod(sizes[label] for label in axes)

    def merged(x: jax.Array, axes: Axes, *wanted: Axes) -> jax.Array:
        return align(x, axes, sum(wanted, ())).reshape(*map(count, wanted))

    edges = edges * jnp.asarray(count(rows[1:]), np.int32)
    first, counts = edges[0], jnp.diff(edges)
    row, ends = jnp.arange(count(rows), dtype=np.int32), edges[1:] - first
    is_grouped = row < ends[-1]

    def owners() -> jax.Array:
        """Each row's group. For a row in none, the number of groups."""
        return jnp.sum(ends[None] <= row[:, None], 1, np.int32)

    def rolled(x: jax.Array, shift: jax.Array) -> jax.Array:
        # lax has no offset. Counting the earlier rows into the first group would multiply them.
        return jnp.roll(x, shift, 0) if ragged.has_start else x

    def ragged_dot(x: jax.Array, y: jax.Array, k: tuple[int, int], groups: list[int]) -> jax.Array:
        numbers = lax.RaggedDotDimensionNumbers((([k[0]], [k[1]]), ([], [])), [0], groups)
        out = lax.ragged_dot_general(x, y, counts, numbers, spec.precision, dtype)
        return out.astype(spec.out_dtype)

    x = rolled(merged(a, a_axes, rows, of_a), -first)
    if spec.ragged_m:
        if _only_spreads(spec):
            w = merged(b, b_axes, group, of_b).astype(spec.out_dtype)
            out = x.astype(w.dtype) * w.at[owners()].get(mode="clip", indices_are_sorted=True)
        elif b_axes[-1] in of_a:
            out = ragged_dot(x, merged(b, b_axes, group, of_b, of_a), (1, 2), [0])
        else:
            out = ragged_dot(x, merged(b, b_axes, group, of_a, of_b), (1, 1), [0])
        out, order = rolled(_kept(is_grouped, out), first), rows + of_b
    else:
        y, order = rolled(merged(b, b_axes, rows, of_b), -first), group + of_a + of_b
        if _only_collects(spec):
            terms = x.astype(spec.out_dtype) * y.astype(spec.out_dtype)
            out = jax.ops.segment_sum(terms, owners(), len(counts), indices_are_sorted=True)
        else:
            out = ragged_dot(_kept(is_grouped, x), _kept(is_grouped, y), (0, 0), [])
            out = _kept(counts > 0, out)
    return align(out.reshape([sizes[label] for label in order]), order, out_axes)


def product(
    dtype: DType | None, spec: GemmSpec, a: jax.Array, b: jax.Array, groups: Parts
) -> jax.Array:
    """`dtype` is from `kernel_dtype`. a and b have one dtype, and no size is 0."""
    dtype = spec.out_dtype if dtype is None else dtype
    ragged, cells = spec.ragged, _cell_axes(spec)
    assert ragged is not None
    sizes = spec.sizes((a, b, *groups))
    edges = groups_lib.bounds(groups, sizes[ragged.axis])
    extents = {**sizes, **dict.fromkeys(cells, 1)}
    shape = [sizes[label] for label in cells]

    def visit(cell: int | jax.Array, out: jax.Array) -> jax.Array:
        corner = dict(zip(cells, jnp.unravel_index(cell, shape), strict=True))

        def starts(axes: Axes) -> list[jax.Array]:
            return [jnp.asarray(corner.get(label, 0), np.int32) for label in axes]

        def cut(x: jax.Array, axes: Axes) -> jax.Array:
            lengths = [1 if label in cells else n for label, n in zip(axes, x.shape, strict=True)]
            x = lax.dynamic_slice(x, starts(axes), lengths)
            return lax.squeeze(x, positions(axes, tuple(set(axes) & set(cells))))

        operands = cut(a, spec.a), cut(b, spec.b), cut(edges, ragged.sizes)
        new = _one_cell(spec, dtype, sizes, *operands)
        if not set(cells) <= set(spec.out):
            new += cut(out, spec.out)
        new = new.reshape([extents[label] for label in spec.out])
        return lax.dynamic_update_slice(out, new, starts(spec.out))

    out = vary_alike([jnp.zeros([sizes[label] for label in spec.out], spec.out_dtype), a])[0]
    if math.prod(shape) == 1:
        return visit(0, out)
    count = jnp.asarray(math.prod(shape), np.int32)
    filled: jax.Array = lax.fori_loop(np.int32(0), count, visit, out)
    return filled
