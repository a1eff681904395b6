"""Fused matrix products for JAX, on native CPU and CUDA kernels."""

from jax_gemm._activation import Clamp
from jax_gemm._api import matmul, matmul_aux, matmul_dact, mlp
from jax_gemm._config import Config
from jax_gemm._explain import explain
from jax_gemm._gated import Gated
from jax_gemm._moe import moe
from jax_gemm._primitive import gemms_saveable
from jax_gemm._ragged import ragged_dot, ragged_dot_general

__version__ = "0.1.0"

__all__ = [
    "Clamp",
    "Config",
    "Gated",
    "explain",
    "gemms_saveable",
    "matmul",
    "matmul_aux",
    "matmul_dact",
    "mlp",
    "moe",
    "ragged_dot",
    "ragged_dot_general",
]
