"""What the layers for NNX and for Linen share. Importing it says how to get a missing Flax."""

import importlib
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.core.activation import Activation, canonicalize, value
from jax_gemm._src.core.dtypes import FLOATS
from jax_gemm._src.core.promotion import readable_as
from jax_gemm._src.ops.contraction import is_stored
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

if TYPE_CHECKING:
    from flax import linen, nnx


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


def has_own_product(layer: "nnx.Linear | nnx.LinearGeneral | linen.Dense") -> bool:
    """Whether the user has given a layer a product, such as a quantised one, that must stay."""
    is_ordinary = layer.dot_general in (None, lax.dot_general, dot_general)
    return not is_ordinary or getattr(layer, "dot_general_cls", None) is not None


def activate(activation: Activation, z: jax.Array, caller: str) -> jax.Array:
    known = canonicalize(activation, caller)
    y: jax.Array = known(z) if callable(known) else value(known, z)
    return y


def stand_in(kernel: Any, param_dtype: DTypeLike) -> Any:
    """What takes a stored kernel's place when dtypes are promoted. An array stays as it is."""
    if not is_stored(kernel):
        return kernel
    return jnp.zeros((), kernel.dtype if kernel.dtype.name in FLOATS else param_dtype)


def promote(
    dtype: DTypeLike | None, x: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Casts x, the kernel and the bias as Flax does.

    The exception is a 16-bit kernel that Flax would cast to float32. It stays as it is, because our
    kernels widen it as they read, without a copy.
    """
    if dtype is None:
        dtype = jnp.result_type(*(array for array in (x, kernel, bias) if array is not None))
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.promote_types(dtype, "float32")
    (weights,) = readable_as((jnp.asarray(kernel),), jax.dtypes.canonicalize_dtype(dtype))
    return jnp.asarray(x, dtype), weights, None if bias is None else jnp.asarray(bias, dtype)
