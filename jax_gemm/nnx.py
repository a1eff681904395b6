"""Flax NNX layers on our kernels, and packing for the linear layers of any NNX model."""

# ruff: noqa: E402

from jax_gemm._src.core.pickling import publish as _publish
from jax_gemm._src.flax.common import require_nnx as _require_nnx

_require_nnx()

from jax_gemm._src.flax.nnx_inference import for_inference
from jax_gemm._src.flax.nnx_layers import MLP, Linear
from jax_gemm._src.flax.nnx_moe import Experts, MoE
from jax_gemm._src.flax.nnx_packed import (
    PackedExperts,
    PackedKernel,
    PackedLinear,
    PackedParam,
    packed_class,
)

__all__ = ["MLP", "Linear", "MoE", "for_inference"]

_publish(__name__, Linear, MLP, MoE, for_inference)
# Only jax_gemm makes these parts of a model. They are here because its pickles name them.
_publish(__name__, Experts, PackedExperts, PackedKernel, PackedLinear, PackedParam, packed_class)
