"""The spec of a GEMM, its labelled axes and its dtypes. Nothing here computes a product."""
