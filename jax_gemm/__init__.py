"""Fused matrix products for JAX, on native CPU and CUDA kernels."""

import importlib as _importlib
import typing as _typing

from jax_gemm import _version
from jax_gemm._accelerate import accelerate
from jax_gemm._activation import Clamp
from jax_gemm._api import matmul, matmul_aux, matmul_dact, mlp
from jax_gemm._config import Config
from jax_gemm._dot_general import dot_general
from jax_gemm._explain import explain
from jax_gemm._gated import Gated
from jax_gemm._gemm import gemm
from jax_gemm._integer import Requantize, integer_matmul
from jax_gemm._moe import moe
from jax_gemm._native import disabled_checks
from jax_gemm._packed import Packed, pack
from jax_gemm._primitive import gemms_saveable
from jax_gemm._qarray import QArray, quantize
from jax_gemm._ragged import ragged_dot, ragged_dot_general
from jax_gemm._view import view

__version__ = _version.VERSION

__all__ = [
    "Clamp",
    "Config",
    "Gated",
    "Packed",
    "QArray",
    "Requantize",
    "accelerate",
    "disabled_checks",
    "dot_general",
    "explain",
    "gemm",
    "gemms_saveable",
    "integer_matmul",
    "matmul",
    "matmul_aux",
    "matmul_dact",
    "mlp",
    "moe",
    "pack",
    "quantize",
    "ragged_dot",
    "ragged_dot_general",
    "view",
]

if _typing.TYPE_CHECKING:
    from jax_gemm import linen as linen
    from jax_gemm import nnx as nnx
else:

    def __getattr__(name: str) -> object:
        """The layers are imported on first use, because Flax is optional."""
        if name in ("linen", "nnx"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
