"""Every import from JAX's private modules, so that a JAX upgrade touches one file."""

# `precision` and `out_sharding` must mean exactly what they mean to lax.dot_general, ambient
# defaults and errors included. JAX has no public way to resolve either.
from jax._src.lax.lax import canonicalize_precision
from jax._src.sharding_impls import canonicalize_sharding

__all__ = ["canonicalize_precision", "canonicalize_sharding"]
