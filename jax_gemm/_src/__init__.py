"""The implementation, in layers that docs/architecture.md describes. None of it is public."""

# This comes before every other module, so that a JAX that is too old gets a clear error.
from jax_gemm._src.core import version  # noqa: F401
