"""Every use of JAX's private modules, so that a JAX upgrade touches one file."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax._src.config import _check_vma
from jax._src.core import get_axis_env

# `precision` and `out_sharding` must mean exactly what they mean to lax.dot_general, ambient
# defaults and errors included. JAX has no public way to resolve either.
from jax._src.lax.lax import _convert_element_type, canonicalize_precision
from jax._src.sharding_impls import canonicalize_sharding

# An equation's name stack mixes the caller's scopes with the names of transformations.
from jax._src.source_info_util import Scope

from jax_gemm._src.core.aliases import MeshAxis, NumpyArray

__all__ = [
    "WHILE_TRACING",
    "Scope",
    "canonicalize_precision",
    "canonicalize_sharding",
    "checking_varying_axes",
    "tiling",
    "vmapped_mesh_axes",
    "weakly_typed",
]

# For `jax.jit(inline=...)`. Since JAX has this enum, True leaves the call in the caller's jaxpr.
WHILE_TRACING: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)


def tiling(sharding: jax.sharding.Sharding, rank: int, count: int) -> NumpyArray:
    """The numbers of `count` devices, with an axis for each of a tensor's, then one for replicas.

    JAX has no public way to read a sharding that XLA made.
    """
    hlo = sharding._to_xla_hlo_sharding(rank)
    if not hlo.is_tiled():
        return np.arange(count).reshape(*(1,) * rank, count)
    return np.reshape(hlo.tile_assignment_devices(), (*hlo.tile_assignment_dimensions()[:rank], -1))


def checking_varying_axes(is_on: bool) -> AbstractContextManager[object]:
    """Traces as shard_map's `check_vma` does, for an equation that is added to its body later."""
    manager: AbstractContextManager[object] = _check_vma(is_on)
    return manager


def weakly_typed(x: jax.Array) -> jax.Array:
    """lax's dot of weakly typed operands is weakly typed. JAX has no public way to make one so."""
    weak: jax.Array = _convert_element_type(x, x.dtype, weak_type=True)
    return weak


def vmapped_mesh_axes() -> frozenset[MeshAxis]:
    """The explicit axes that split an enclosing vmap. A shard_map may not name them."""
    return frozenset(get_axis_env().explicit_mesh_axis_names)
