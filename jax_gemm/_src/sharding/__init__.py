"""Splits a GEMM over the devices of a mesh."""
