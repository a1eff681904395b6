"""A product with any dimension numbers, of which a factor is a `QArray` or a `Packed`.

The kernels take stored weights only as b, and then sum over exactly one axis. `contract` restates
any other product in that form: it swaps the factors, merges the summed axes of a `QArray` into one,
and adds up over the leading axes of a `Packed` afterwards. It makes a float copy of the weights
only if no block of K shares their parameters.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemm._src.core.aliases import DType
from jax_gemm._src.core.axes import (
    Axes,
    Labelled,
    align_to,
    explicit_sharding,
    partition_spec,
    positions,
    select,
    splits,
    splits_of,
)
from jax_gemm._src.core.dtypes import accumulator, describe
from jax_gemm._src.core.promotion import check_result
from jax_gemm._src.core.spec import GemmSpec, Operands
from jax_gemm._src.operands import blocks, codec, qarray
from jax_gemm._src.operands.packed import Packed, panels_of
from jax_gemm._src.operands.qarray import QArray
from jax_gemm._src.ops.stored import encode, stored_parts
from jax_gemm._src.primitive.primitive import gemm

Factor = jax.Array | QArray | Packed


def is_stored(x: object) -> bool:
    return isinstance(x, QArray | Packed)


def as_array(x: Factor) -> jax.Array:
    """The array that it stands for."""
    plain = x.unpack() if isinstance(x, Packed) else x
    return plain.dequantize() if isinstance(plain, QArray) else plain


def result_dtype(lhs: Any, rhs: Any) -> DType:
    """As in `matmul`, it is that of the factor that is not stored, or else float32."""
    plain = [jnp.result_type(x) for x in (lhs, rhs) if not is_stored(x)]
    return plain[0] if plain and jnp.issubdtype(plain[0], jnp.inexact) else np.dtype(np.float32)


def summed_axes(spec: GemmSpec) -> Axes:
    """In the order of b."""
    return tuple(label for label in spec.b if label in spec.a and label not in spec.out)


def swapped(spec: GemmSpec) -> GemmSpec:
    """The same dense call, with a and b exchanged."""
    precision = spec.precision[::-1] if isinstance(spec.precision, tuple) else spec.precision
    return spec.rearranged("b", "a", "out").replace(
        precision=precision, bias=spec.bias, residual=spec.residual, activation=spec.activation
    )


def _block(w: QArray, axes: Axes, summed: Axes) -> dict[int, int]:
    """By label. Summed axes that are to be merged need equal blocks."""
    return {
        label: math.gcd(steps, size) if label in summed and len(summed) > 1 else steps
        for label, steps, size in zip(axes, w.block, w.shape, strict=True)
    }


def varies_with_each_step(w: QArray, axes: Axes, summed: Axes) -> bool:
    """Whether no block of K shares the parameters, once the summed axes are one."""
    longer = [label for label in summed if w.shape[axes.index(label)] != 1]
    return bool(longer) and _block(w, axes, summed)[longer[-1]] == 1


def _merged_axes(axes: Axes, summed: Axes, k: int) -> Axes:
    """K takes the place of the last summed axis, or comes last if there is none."""
    last = max(positions(axes, summed), default=len(axes))
    return (*(x for x in axes[:last] if x not in summed), k, *axes[last + 1 :])


def _merge_array(x: jax.Array, axes: Axes, summed: Axes, k: int) -> jax.Array:
    """It copies only if the summed axes are not adjacent and in this order."""
    merged = _merged_axes(axes, summed, k)
    place = merged.index(k)
    x = x.transpose(positions(axes, (*merged[:place], *summed, *merged[place + 1 :])))
    end = place + len(summed)
    shape = (*x.shape[:place], math.prod(x.shape[place:end]), *x.shape[end:])
    if (sharding := explicit_sharding(jax.typeof(x))) is None:
        return x.reshape(shape)
    split = splits_of(jax.typeof(x))
    spec = partition_spec([*split[:place], sum(split[place:end], ()), *split[end:]])
    return x.reshape(shape, out_sharding=sharding.update(spec=spec))


def _merge(x: jax.Array | QArray, axes: Axes, summed: Axes, k: int) -> jax.Array | QArray:
    """Makes one axis of the summed ones."""
    if not isinstance(x, QArray):
        return _merge_array(x, axes, summed, k)
    sizes, block = dict(zip(axes, x.shape, strict=True)), _block(x, axes, summed)
    # Blocks of the merged axis begin anew with each index of the axes before one that has blocks.
    last = max((i for i, label in enumerate(summed) if block[label] != sizes[label]), default=0)
    block |= dict.fromkeys(summed[:last], 1)
    counts = tuple(blocks.count(sizes[label], block[label]) for label in axes)
    repeats = [own // block[label] for own, label in zip(qarray.partial_of(x), axes, strict=True)]
    params: dict[str, qarray.Factor] = {
        name: _merge_array(codec.spread(qarray.as_array(p), counts, repeats), axes, summed, k)
        for name, p in qarray.params_of(x).items()
    }
    values = _merge_array(x.values, axes, summed, k)
    partial = [0 if label == k else block[label] for label in _merged_axes(axes, summed, k)]
    return qarray.assemble(values, params, blocks.notes_of(values.shape, partial))


def _scales_moved_to_a(
    spec: GemmSpec, a: jax.Array | QArray, b: QArray
) -> tuple[jax.Array | QArray, jax.Array | QArray]:
    """For a b with a scale for each step of K. If all its columns share those, a can take them."""
    shared = tuple(label for label in spec.b if label in spec.a)
    columns = tuple(i for i, label in enumerate(spec.b) if label not in shared)
    if len(qarray.params_of(b)) > 1 or any(b.scale.shape[i] != 1 for i in columns):
        return a, b.dequantize()
    rows = as_array(a)
    rows = rows.astype(accumulator(rows.dtype))
    shape, partial = (select(x, spec.b, shared) for x in (b.shape, qarray.partial_of(b)))
    scale = codec.spread(codec.widened(qarray.as_array(b.scale)).squeeze(columns), shape, partial)
    scale = scale.astype(rows.dtype)
    return rows * align_to(scale, shared, rows, spec.a), QArray(b.values, 1.0)


def _call(caller: str, spec: GemmSpec, a: Factor, b: Factor, others: Operands) -> jax.Array:
    """A product that sums over one axis."""
    x, w = (
        Labelled(name, stored_parts(factor), axes, describe(name, factor))
        for name, factor, axes in (("the other operand", a, spec.a), ("the weights", b, spec.b))
    )
    (k,) = summed_axes(spec)
    kept = (spec.ragged.group,) if spec.ragged else ()
    dtype, formats, factors, a_axes = encode(caller, x, w, k, kept)
    check_result(f"{caller}: the product with {w.text}", dtype, spec.out_dtype, spec.activation)
    operands = factors._replace(bias=others.bias, residual=others.residual, groups=others.groups)
    return gemm(spec.replace(a=a_axes, formats=formats), operands).y


def _with_packed(
    caller: str, spec: GemmSpec, a: jax.Array | QArray, b: Packed, others: Operands
) -> jax.Array:
    *leading, k, n = spec.b
    k, n = (n, k) if b.format.transposed else (k, n)
    summed = summed_axes(spec)
    if k not in summed or n in spec.a or n not in spec.out:
        raise ValueError(
            f"{caller}: {describe('the Packed', b)} has K at axis {spec.b.index(k)} and N at axis "
            f"{spec.b.index(n)}. The dimension numbers must contract K, and leave N free. Pack the "
            "weights with those two axes last and the right transpose_b, or pass their unpack()."
        )
    if isinstance(a, QArray) and varies_with_each_step(a, spec.a, (k,)):
        a = a.dequantize()
    spec = spec.replace(b=(*leading, n, k))
    if not (later := tuple(label for label in summed if label != k)):
        return _call(caller, spec, a, b, others)

    # Panels cannot be merged without a copy. So each matrix gives a result, and these are added.
    sharding = spec.out_sharding
    if sharding is not None:
        taken = {name for split in splits(sharding) for name in split}
        of_b = select(splits_of(jax.typeof(panels_of(b))), spec.b, later)
        free = [tuple(name for name in split if name not in taken) for split in of_b]
        sharding = sharding.update(spec=partition_spec([*free, *splits(sharding)]))
    each = spec.replace(
        out=(*later, *spec.out), out_dtype=accumulator(spec.out_dtype), out_sharding=sharding
    )
    return _call(caller, each, a, b, others).sum(range(len(later))).astype(spec.out_dtype)


def contract(caller: str, spec: GemmSpec, operands: Operands) -> jax.Array:
    """The result of a spec without formats, whose a or b is stored. No axis of K may be ragged.

    With a `QArray`, the spec may have a bias, an activation and a residual.
    """
    a, b = (qarray.rechecked(x) if isinstance(x, QArray) else x for x in operands.a + operands.b)
    a_is_weight = not is_stored(b) or (isinstance(a, Packed) and isinstance(b, QArray))
    if a_is_weight and spec.ragged is None:
        spec, a, b = swapped(spec), b, a
    if isinstance(a, Packed):
        a = a.unpack()
    if isinstance(b, Packed):
        return _with_packed(caller, spec, a, b, operands)

    summed = summed_axes(spec)
    if isinstance(b, QArray) and varies_with_each_step(b, spec.b, summed):
        a, b = _scales_moved_to_a(spec, a, b)
    if isinstance(a, QArray) and varies_with_each_step(a, spec.a, summed):
        a = a.dequantize()
    if len(summed) != 1:
        k = max(spec.labels, default=0) + 1
        a, b = _merge(a, spec.a, summed, k), _merge(b, spec.b, summed, k)
        spec = spec.replace(a=_merged_axes(spec.a, summed, k), b=_merged_axes(spec.b, summed, k))
    return _call(caller, spec, a, b, operands)
