"""A linear function that JAX keeps in one piece until it is transposed.

JAX would otherwise compute in the forward pass all of a tangent that does not depend on the
tangents, such as sorted rows and slopes, and save that. Of this primitive it saves only the
operands. Transposing it in one trace also lets the cotangent be read through an index.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jax_gemm._src.core.aliases import AxisData
from jax_gemm._src.experts import indexed
from jax_gemm._src.primitive import autodiff, transpose
from jax_gemm._src.primitive.autodiff import MaybeZero, Tangent
from jax_gemm._src.primitive.batching import Dim
from jax_gemm._src.primitive.primitive import make_primitive

# Its parameter `held` counts the first operands, which the backward pass holds back.
tangent_p = make_primitive("jax_gemm_moe_tangent")
tangent_p.def_abstract_eval(lambda *_, jaxpr, held: list(jaxpr.out_avals))


def in_one_piece(
    function: Callable[..., jax.Array], flat: Sequence[jax.Array], held: int
) -> jax.Array:
    """Equals `function(*flat)`, which must close over no traced value.

    What the backward pass computes from the first `held` operands waits for the cotangent. XLA
    would otherwise find the same values in the forward pass, and keep those.
    """
    jaxpr = indexed.fused_jaxpr(jax.make_jaxpr(function)(*flat))
    result: jax.Array = tangent_p.bind(*flat, jaxpr=jaxpr, held=held)[0]
    return result


def _evaluate(*flat: jax.Array, jaxpr: ClosedJaxpr, held: int) -> list[jax.Array]:
    return list(jaxpr_as_fun(jaxpr)(*flat))


def _jvp(
    flat: Sequence[jax.Array], tangents: Sequence[MaybeZero], **params: Any
) -> tuple[list[jax.Array], list[jax.Array]]:
    return autodiff.jvp_through(functools.partial(_evaluate, **params), flat, tangents)


def _transpose(
    cts: Sequence[MaybeZero], *flat: Any, jaxpr: ClosedJaxpr, held: int
) -> list[Tangent]:
    if isinstance(cts[0], ad.Zero):
        return [None] * len(flat)
    ct, *waiting = _together([cts[0], *flat[:held]])
    whole = functools.partial(_evaluate, jaxpr=jaxpr, held=held)
    return indexed.fused(lambda: transpose.transpose_through(whole, [ct], [*waiting, *flat[held:]]))


def _together(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """A barrier makes its operands vary over the same mesh axes, so it takes those that do."""
    kinds = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    if len(set(kinds)) == 1:
        return list(lax.optimization_barrier(list(arrays)))
    return [lax.optimization_barrier(x) for x in arrays]


def _batch(
    axis_data: AxisData, flat: Sequence[jax.Array], dims: Sequence[Dim], **params: Any
) -> tuple[list[jax.Array], list[Dim]]:
    if all(dim is None for dim in dims):
        return tangent_p.bind(*flat, **params), [None]
    whole = functools.partial(_evaluate, **params)
    mapped = jax.vmap(whole, tuple(dims), spmd_axis_name=axis_data.spmd_name)
    return [in_one_piece(lambda *x: mapped(*x)[0], flat, params["held"])], [0]


mlir.register_lowering(tangent_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[tangent_p] = _jvp
ad.primitive_transposes[tangent_p] = _transpose
batching.fancy_primitive_batchers[tangent_p] = _batch
