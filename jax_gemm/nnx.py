"""Flax NNX layers on our kernels, and packing for the linear layers of any NNX model."""

from jax_gemm import _flax

_flax.require_nnx()

from jax_gemm._nnx_inference import for_inference  # noqa: E402
from jax_gemm._nnx_layers import MLP, Linear, MoE  # noqa: E402

__all__ = ["MLP", "Linear", "MoE", "for_inference"]

# Pickles and printed models then name only what is public.
for _layer in (Linear, MLP, MoE):
    _layer.__module__ = __name__
