"""Converts the arrays of quantised checkpoints to `QArray`s of shape `[..., N, K]`."""

from jax_gemm._src.checkpoints.compressed_tensors import from_compressed_tensors
from jax_gemm._src.checkpoints.gguf import from_gguf
from jax_gemm._src.checkpoints.gptq_awq import from_awq, from_gptq
from jax_gemm._src.checkpoints.small_floats import from_block_fp8, from_mxfp4
from jax_gemm._src.core.pickling import publish as _publish

__all__ = [
    "from_awq",
    "from_block_fp8",
    "from_compressed_tensors",
    "from_gguf",
    "from_gptq",
    "from_mxfp4",
]

_publish(__name__, *(globals()[name] for name in __all__))
