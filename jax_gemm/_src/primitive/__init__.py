"""The GEMM primitive, and its rule for each of JAX's transformations."""
