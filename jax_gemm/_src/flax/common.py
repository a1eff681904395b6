"""What the layers for NNX and for Linen share. Importing it says how to get a missing Flax."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_gemm._src.core.activation import Activation, canonicalize, value
from jax_gemm._src.core.promotion import readable_as
from jax_gemm._src.ops.dot_general import dot_general

try:
    import flax
except ModuleNotFoundError as error:
    if error.name != "flax":
        raise
    raise ModuleNotFoundError(
        'The layers of jax_gemm need Flax. Run `pip install flax`, or `pip install ".[flax]"` in '
        "the jax_gemm source folder.",
        name="flax",
    ) from None


def require_nnx() -> None:
    """NNX uses JAX's private interfaces, so a new JAX can break it until Flax catches up."""
    try:
        importlib.import_module("flax.nnx")
    except ImportError as error:
        raise ImportError(
            f"The NNX of Flax {flax.__version__} does not import under JAX {jax.__version__} "
            f'({error}). Run `pip install -U flax`, or `pip install "jax<{jax.__version__}"`.',
            name="flax.nnx",
        ) from error


def has_own_product(layer: Any) -> bool:
    """Whether the user has given a layer a product, such as a quantised one, that must stay."""
    is_ordinary = layer.dot_general in (None, lax.dot_general, dot_general)
    return not is_ordinary or getattr(layer, "dot_general_cls", None) is not None


def activate(activation: Activation, z: jax.Array, caller: str) -> jax.Array:
    known = canonicalize(activation, caller)
    y: jax.Array = known(z) if callable(known) else value(known, z)
    return y


def promote(dtype: Any, x: Any, kernel: Any, bias: Any) -> tuple[Any, Any, Any]:
    """Flax's promotion, but for 16-bit weights, which the kernels widen without a copy."""
    if dtype is None:
        dtype = jnp.result_type(*(array for array in (x, kernel, bias) if array is not None))
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.promote_types(dtype, "float32")
    (kernel,) = readable_as((jnp.asarray(kernel),), jax.dtypes.canonicalize_dtype(dtype))
    return jnp.asarray(x, dtype), kernel, None if bias is None else jnp.asarray(bias, dtype)
