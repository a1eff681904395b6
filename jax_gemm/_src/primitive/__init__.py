"""The GEMM primitive, and its rule for each of JAX's transformations."""

# Importing these registers their rules with JAX.
from jax_gemm._src.primitive import autodiff, batching, checkpoint, dead_code, tangents, transpose

__all__ = ["autodiff", "batching", "checkpoint", "dead_code", "tangents", "transpose"]
