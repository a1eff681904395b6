"""The public products. They check their arguments, label the axes and bind the primitive."""

# Importing this registers the lowering of our primitives with JAX.
from jax_gemm._src.backends import lowering

__all__ = ["lowering"]
