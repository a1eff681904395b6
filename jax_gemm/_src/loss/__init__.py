"""The output head and its softmax, a chunk of the vocabulary at a time, for `cross_entropy`."""

# Importing these registers their rules with JAX.
from jax_gemm._src.loss import lowering, rules

__all__ = ["lowering", "rules"]
