"""Chooses a back end for each GEMM, calls it, and reports the choice."""
