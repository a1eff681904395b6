"""The drop-in for jax.lax.dot_general, and what it shares with that for ragged products."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_gemm._src.core.aliases import DType, Precision, Shape, Shaped
from jax_gemm._src.core.axes import Axes
from jax_gemm._src.core.compat import weakly_typed
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.dtypes import accumulator, describe
from jax_gemm._src.core.recipes import RecipeName
from jax_gemm._src.core.spec import GemmSpec, Operands
from jax_gemm._src.operands.packed import Packed
from jax_gemm._src.operands.qarray import QArray
from jax_gemm._src.ops.arguments import Matrix, OutSharding, check_arrays, compiled, make_options
from jax_gemm._src.ops.contraction import as_array, contract, is_stored, result_dtype
from jax_gemm._src.ops.layer import checked_recipe
from jax_gemm._src.primitive.primitive import product


def label(
    numbers: lax.DotDimensionNumbers, lhs_rank: int, rhs_rank: int, skipped: Sequence[int] = ()
) -> tuple[Axes, Axes, Axes]:
    """The axes of a, b and out, with a's numbered in order. out lacks b's `skipped` ones."""
    (a_k, b_k), (a_batch, b_batch) = numbers
    shared = dict(zip((*b_k, *b_batch), (*a_k, *a_batch), strict=True))
    a: Axes = tuple(range(lhs_rank))
    b = tuple(shared.get(i, lhs_rank + i) for i in range(rhs_rank))
    n = (x for i, x in enumerate(b) if x not in a and i not in skipped)
    return a, b, (*a_batch, *(x for x in a if x not in b), *n)


@functools.lru_cache(maxsize=1024)
def _stock_type(
    stock: Callable[..., jax.Array],
    static: tuple[object, ...],
    x64: bool,
    *types: tuple[Shape, DType, bool],
) -> jax.ShapeDtypeStruct:
    structs = (jax.ShapeDtypeStruct(shape, dtype, weak_type=weak) for shape, dtype, weak in types)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        found: jax.ShapeDtypeStruct = jax.eval_shape(
            lambda *arrays: stock(*arrays, *static), *structs
        )
        return found


def stock_type(
    stock: Callable[..., jax.Array],
    arrays: Sequence[Shaped],
    numbers: Hashable,
    precision: Precision,
    dtype: DTypeLike | None,
) -> jax.ShapeDtypeStruct:
    """The type of lax's result. Asking lax also raises its errors."""
    types = ((x.shape, x.dtype, getattr(x, "weak_type", False)) for x in arrays)
    static: tuple[object, ...] = (numbers, precision, None if dtype is None else jnp.dtype(dtype))
    return _stock_type(stock, static, jax.config.read("jax_enable_x64"), *types)


def factor_types(lhs: Any, rhs: Any) -> list[Shaped]:
    """Their types for `stock_type`. Stored weights count as floats of the result's dtype."""
    if not (is_stored(lhs) or is_stored(rhs)):
        return [jax.typeof(lhs), jax.typeof(rhs)]
    return [jax.ShapeDtypeStruct(np.shape(x), result_dtype(lhs, rhs)) for x in (lhs, rhs)]


def for_lax(lhs: Any, rhs: Any) -> list[Any]:
    """The factors, with any stored one as an array of the result's dtype."""
    return [as_array(x).astype(result_dtype(lhs, rhs)) if is_stored(x) else x for x in (lhs, rhs)]


def require_xla(caller: str, config: Config) -> None:
    if config.backend not in (None, "xla"):
        raise ValueError(f"{caller}: only XLA has a reduction_order. Use backend=None.")


def factors(spec: GemmSpec, *operands: jax.Array) -> list[jax.Array]:
    """A real operand of a complex product gets a real gradient only by being converted."""
    if spec.out_dtype.kind != "c":
        return list(operands)
    return [x.astype(accumulator(x.dtype, spec.out_dtype)) for x in operands]


def _indices(axes: Any) -> Axes:
    return tuple(map(operator.index, axes if np.ndim(axes) else (axes,)))


@compiled
def _dot_general(spec: GemmSpec, _: None, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    if is_stored(lhs) or is_stored(rhs):
        return contract("dot_general", spec, Operands((lhs,), (rhs,)))
    return product(spec, *factors(spec, lhs, rhs))


def dot_general(
    lhs: Matrix,
    rhs: Matrix,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
    reduction_order: object = None,
    config: Config | None = None,
    recipe: RecipeName | None = None,
) -> jax.Array:
    """A drop-in for `jax.lax.dot_general`, with its result types and errors.

    The kernels read the operands where they lie, whatever the dimension numbers. Dtypes and dot
    algorithms that no kernel serves go to XLA, as does a `reduction_order`.

    Either operand may be a `QArray`, or a `Packed` whose K is contracted and whose N is free. The
    result then has the dtype of the other operand, or float32 if both are stored.

    `recipe` is as in `matmul`, with `lhs` as the input and `rhs` as the weights.

    >>> x = jnp.arange(6.0).reshape(2, 3)
    >>> jg.dot_general(x, x, (((1,), (1,)), ((), ()))).tolist()
    [[5.0, 14.0], [14.0, 50.0]]
    >>> jnp.einsum("ij,ij->i", x, x, _dot_general=jg.dot_general).tolist()
    [5.0, 50.0]
    """
    caller = "dot_general"
    check_arrays(caller, lhs=lhs, rhs=rhs)
    options, _ = make_options(caller, None, False, precision, None, out_sharding, config, recipe)
    if reduction_order is not None:
        if recipe is not None:
            raise ValueError(
                f"{caller}: a recipe has no reduction_order. Leave out one of the two."
            )
        require_xla(caller, options.config)
        stock: Callable[..., jax.Array] = lax.dot_general
        args = (*for_lax(lhs, rhs), dimension_numbers, precision, preferred_element_type)
        return stock(*args, out_sharding=out_sharding, reduction_order=reduction_order)

    summed, batch = ((_indices(of_lhs), _indices(of_rhs)) for of_lhs, of_rhs in dimension_numbers)
    numbers = (summed, batch)
    types = factor_types(lhs, rhs)
    result = stock_type(lax.dot_general, types, numbers, options.precision, preferred_element_type)
    a, b, out = label(numbers, len(types[0].shape), len(types[1].shape))
    spec = GemmSpec(
        a, b, out, result.dtype, options.precision, options.config, options.out_sharding
    )
    if recipe is not None:
        factors = (
            x if isinstance(x, QArray | Packed) else jax.ShapeDtypeStruct(like.shape, like.dtype)
            for x, like in zip((lhs, rhs), types, strict=True)
        )
        given = {describe(name, x): x for name, x in zip(("lhs", "rhs"), factors, strict=True)}
        spec = spec.replace(recipe=checked_recipe(caller, recipe, result.dtype, given))
    y = _dot_general(spec, None, lhs, rhs)
    return weakly_typed(y) if result.weak_type else y
