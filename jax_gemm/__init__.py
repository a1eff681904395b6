"""Fused matrix products for JAX, on native CPU and CUDA kernels."""

import importlib as _importlib
import typing as _typing

from jax_gemm import formats as formats
from jax_gemm import pickled as pickled
from jax_gemm._src.accelerate.accelerate import accelerate
from jax_gemm._src.backends.explain import explain
from jax_gemm._src.backends.native import disabled_checks
from jax_gemm._src.core import pickling as _pickling
from jax_gemm._src.core import version as _version
from jax_gemm._src.core.activation import Clamp
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.gated import Gated
from jax_gemm._src.inference.for_inference import for_inference
from jax_gemm._src.operands.packed import Packed, pack
from jax_gemm._src.operands.qarray import QArray, quantize
from jax_gemm._src.operands.view import view
from jax_gemm._src.ops.cross_entropy import cross_entropy
from jax_gemm._src.ops.dense import matmul, matmul_aux, matmul_dact, mlp
from jax_gemm._src.ops.dot_general import dot_general
from jax_gemm._src.ops.gemm import gemm
from jax_gemm._src.ops.integer import Requantize, integer_matmul
from jax_gemm._src.ops.moe import moe
from jax_gemm._src.ops.ragged import ragged_dot, ragged_dot_general
from jax_gemm._src.primitive.primitive import gemms_saveable

__version__ = _version.VERSION

__all__ = [
    "Clamp",
    "Config",
    "Gated",
    "Packed",
    "QArray",
    "Requantize",
    "accelerate",
    "cross_entropy",
    "disabled_checks",
    "dot_general",
    "explain",
    "for_inference",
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

_pickling.publish(__name__, *(globals()[name] for name in __all__))
_pickling.restore_released_modules()

if _typing.TYPE_CHECKING:
    from jax_gemm import linen as linen
    from jax_gemm import nnx as nnx
else:

    def __getattr__(name: str) -> object:
        """The layers are imported on first use, because Flax is optional."""
        if name in ("linen", "nnx"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
