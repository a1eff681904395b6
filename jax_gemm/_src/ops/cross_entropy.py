"""The output head of a language model together with its loss."""

import dataclasses
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.core.aliases import Shaped
from jax_gemm._src.core.axes import Labelled, align_to, on_mesh
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.dtypes import accumulator, describe
from jax_gemm._src.loss import head as head_lib
from jax_gemm._src.operands import counts
from jax_gemm._src.operands.packed import Packed
from jax_gemm._src.ops.arguments import (
    Input,
    Matrix,
    OutSharding,
    check_arrays,
    compiled,
    make_options,
)
from jax_gemm._src.ops.contraction import as_array
from jax_gemm._src.ops.layer import K, Layers, N, Options
from jax_gemm._src.ops.stored import encode, stored_parts

_CALLER = "cross_entropy"


@dataclasses.dataclass(frozen=True)
class _Options(Options):
    softcap: float | None


def _check_shapes(x: Shaped, w: Shaped, labels: Shaped, bias: Shaped | None) -> None:
    if x.ndim == 0 or w.ndim != 2 or (bias is not None and bias.ndim != 1):
        given = {"x": x, "w": w, "bias": bias}
        texts = [describe(name, array) for name, array in given.items() if array is not None]
        raise ValueError(
            f"{_CALLER}: x must be [..., K], w a matrix and any bias a vector, but they are "
            f"{', '.join(texts)}. For several heads, use jax.vmap."
        )
    if labels.shape != x.shape[:-1]:
        raise ValueError(
            f"{_CALLER}: {describe('labels', labels)} does not fit {describe('x', x)}. It must "
            f"have the shape {list(x.shape[:-1])}: the number of one word for each token."
        )


@compiled
def _cross_entropy(
    options: _Options, _: None, x: jax.Array, w: Shaped, labels: jax.Array, bias: jax.Array | None
) -> jax.Array:
    _check_shapes(x, w, labels, bias)
    layers = Layers(dataclasses.replace(options, dtype=None, out_sharding=None), x=as_array(x), w=w)
    rows = layers.input("x")
    weight = layers.weight("w", rows, K, N, options.transpose_b)
    spec, operands = layers.layer(rows, weight, ("bias", bias))
    (size,), (a,) = layers.shape((N,)), operands.a
    if not jnp.issubdtype(spec.out_dtype, jnp.floating):
        raise TypeError(
            f"{_CALLER}: the logits must be real floats, but the product of {rows.text} and "
            f"{weight.text} is {spec.out_dtype.name}. Convert x with .astype()."
        )
    if size == 0:
        raise layers.error(f"{weight.text} has no words. The vocabulary needs at least one.")

    head = head_lib.Head(spec.replace(out_dtype=accumulator(spec.out_dtype)), options.softcap)
    labels = align_to(labels, head.tokens, a, spec.a)
    # Whatever a token without a word holds, even NaN, must not reach the weights' gradient.
    a = jnp.where((labels >= 0) & (labels < size), a, 0)
    labels = labels[..., 0]
    top, log_sum, picked = head_lib.bind(
        head, head_lib.Arguments(operands._replace(a=(a,)), labels)
    )
    loss = jnp.where(labels < 0, 0, jnp.where(labels < size, top - picked + log_sum, np.nan))
    if options.out_sharding is not None:
        loss = jax.sharding.reshard(on_mesh(loss, options.out_sharding), options.out_sharding)
    return loss if options.dtype is None else loss.astype(options.dtype)


def on_packed(
    head: head_lib.Head, w: Packed, x: jax.Array, *bias_and_labels: jax.Array
) -> list[jax.Array]:
    """The results of a head that was traced on floats, with a packed matrix in their place."""
    *bias, labels = bias_and_labels
    rows = Labelled("x", (x,), head.spec.a, describe("x", x))
    weight = Labelled("w", stored_parts(w), (head.vocabulary, K), describe("w", w))
    _, formats, operands, _ = encode(_CALLER, rows, weight, K, ())
    head = head._replace(spec=head.spec.replace(b=weight.axes, formats=formats))
    return head_lib.bind(head, head_lib.Arguments(operands._replace(bias=tuple(bias)), labels))


def _checked_softcap(softcap: object) -> float | None:
    if softcap is None:
        return None
    if not isinstance(softcap, numbers.Real) or not 0 < float(softcap) < math.inf:
        raise ValueError(
            f"{_CALLER}: softcap is {softcap!r}. Pass a positive Python number, such as 30.0, or "
            "None to leave the logits as they are."
        )
    return float(softcap)


def _check_labels(labels: counts.IntegerArray, w: Matrix, transpose_b: bool) -> None:
    """It checks only labels that are known now."""
    if not counts.is_concrete(labels) or labels.size == 0 or len(np.shape(w)) != 2:
        return
    is_transposed = w.format.transposed if isinstance(w, Packed) else transpose_b
    size = np.shape(w)[0 if is_transposed else 1]
    greatest = int(np.asarray(labels).max())
    if not jax.export.is_symbolic_dim(size) and greatest >= size:
        raise ValueError(
            f"{_CALLER}: a label is {greatest}, but w of shape {list(np.shape(w))} has only {size} "
            f"words (transpose_b is {transpose_b}). To leave a token out, give it the label -1."
        )


def cross_entropy(
    x: Input,
    w: Matrix,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    transpose_b: bool = False,
    softcap: float | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    config: Config | None = None,
) -> jax.Array:
    """Computes `-log_softmax(x @ w + bias)[label]` for each token, without storing the logits.

    It goes through the vocabulary a chunk at a time, and so do its derivatives. The logits are
    never rounded to less than float32.

    Args:
      x: `[..., K]`.
      w: `[K, V]`, for a vocabulary of V words. It may be a `QArray` or a `Packed`.
      labels: `[...]` integers below V. A negative one leaves its token out, which then has a loss
        and gradients of 0. A traced one of V or more gives NaN for its token alone.
      bias: `[V]`.
      transpose_b: whether `w` is stored `[V, K]`, as a tied table of embeddings is.
      softcap: if it is given, the logits become `softcap * tanh(logits / softcap)`.
      precision, config: as in `matmul`.
      preferred_element_type, out_sharding: those of the result.

    Returns:
      The shape of `labels`, in float32, or in float64 if the product is.

    >>> losses = jg.cross_entropy(jnp.ones((2, 3)), jnp.ones((3, 4)), jnp.array([1, -1]))
    >>> jnp.exp(losses).round(3).tolist()
    [4.0, 1.0]
    """
    if x is None or w is None:
        raise TypeError(f"{_CALLER}: x and w must be arrays, and not None.")
    check_arrays(_CALLER, x=x, w=w, bias=bias)
    options, _ = make_options(
        _CALLER, None, transpose_b, precision, preferred_element_type, out_sharding, config
    )
    if options.dtype is not None and not jnp.issubdtype(options.dtype, jnp.floating):
        raise TypeError(f"{_CALLER}: preferred_element_type must be a float, not {options.dtype}.")
    given = counts.integers(_CALLER, "labels", labels)
    _check_labels(given, w, options.transpose_b)
    with_cap = _Options(**vars(options), softcap=_checked_softcap(softcap))
    return _cross_entropy(with_cap, None, x, w, counts.to_int32(given), bias)
