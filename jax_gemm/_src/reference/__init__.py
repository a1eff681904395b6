"""The one plain-JAX definition of a GEMM, which is the XLA back end and every fallback."""
