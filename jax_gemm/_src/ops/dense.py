"""The public functions for dense layers."""

import dataclasses

import jax
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.core.activation import Activation, Unfused
from jax_gemm._src.core.aliases import Shaped
from jax_gemm._src.core.axes import partition_spec, select_sharding, splits, splits_of
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.dtypes import accumulator
from jax_gemm._src.core.gated import Gated, join, split
from jax_gemm._src.core.recipes import RecipeName
from jax_gemm._src.core.spec import GemmSpec, Operands
from jax_gemm._src.operands.packed import Packed, panels_of
from jax_gemm._src.ops.arguments import (
    Bias,
    Input,
    Matrix,
    OutSharding,
    Weight,
    check_arrays,
    compiled,
    make_options,
)
from jax_gemm._src.ops.contraction import as_array, is_stored, result_dtype
from jax_gemm._src.ops.layer import HIDDEN, Argument, K, Layers, N, Options, check_transposition
from jax_gemm._src.primitive.primitive import gemm
from jax_gemm._src.primitive.two_layers import two_layers


def _layer(
    options: Options, x: Argument, w: Argument, bias: Argument, residual: jax.Array | None
) -> tuple[GemmSpec, Operands]:
    layers = Layers(options, x=x, w=w)
    rows = layers.input("x")
    weight = layers.weight("w", rows, K, N, options.transpose_b)
    return layers.layer(
        rows, weight, ("bias", bias), ("residual", residual), activation=options.activation
    )


@compiled
def _matmul(
    options: Options,
    function: Unfused | None,
    x: Argument,
    w: Argument,
    bias: Argument,
    residual: jax.Array | None,
) -> jax.Array:
    return gemm(*_layer(options, x, w, bias, residual), function).y


def matmul(
    x: Input,
    w: Weight,
    bias: Bias | None = None,
    *,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    transpose_b: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    config: Config | None = None,
    recipe: RecipeName | None = None,
) -> jax.Array:
    """Computes `activation(x @ w + bias) + residual` in one kernel, and rounds once.

    Batch dimensions broadcast, and 1-D operands behave, as in `jnp.matmul`.

    Args:
      x: `[..., M, K]`.
      w: `[..., K, N]`, or a `Gated` pair of them for `activation(x @ gate) * (x @ up)`.
      bias: `[N]`, or `[..., 1, N]` to vary with the batch. A `Gated` pair if `w` is one.
      activation: `"relu"`, `"gelu"` (the tanh form), `"gelu_erf"`, `"silu"`, a `Clamp`, or the
        matching `jax.nn` function. Any other function works too, unfused.
      residual: an array that broadcasts to the result.
      transpose_b: whether `w` is stored `[..., N, K]`. Passing `w.T` instead would copy it.
      precision, preferred_element_type, out_sharding: as in `jax.lax.dot_general`.
      config: the back end, and hints for it.
      recipe: `"fp8"`, `"fp8_block"`, `"mxfp8"` or `"int8"`, to multiply in 8 bits here and in the
        backward pass. The arguments, the result and the gradients stay floats.

    Returns:
      `[..., M, N]`, in the dtype to which `x` and `w` promote, whatever `bias` and `residual` are.
      Two operands of int8 or uint8 give int32.

    >>> x, w = jnp.array([[1.0, 2.0]]), jnp.array([[1.0, -1.0], [1.0, -1.0]])
    >>> jg.matmul(x, w, jnp.array([0.5, 0.5]), activation="relu").tolist()
    [[3.5, 0.0]]
    """
    check_arrays("matmul", x=x, w=w, bias=bias, residual=residual)
    options, function = make_options(
        "matmul",
        activation,
        transpose_b,
        precision,
        preferred_element_type,
        out_sharding,
        config,
        recipe,
    )
    return _matmul(options, function, x, w, bias, residual)


@compiled
def _matmul_aux(
    options: Options, function: Unfused | None, x: Argument, w: Argument, bias: Argument
) -> tuple[jax.Array, jax.Array | Gated]:
    spec, operands = _layer(options, x, w, bias, None)
    results = gemm(spec.replace(aux=True), operands, function)
    return results.y, join(results.aux)


def matmul_aux(
    x: Input,
    w: Weight,
    bias: Bias | None = None,
    *,
    activation: Activation,
    transpose_b: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    config: Config | None = None,
) -> tuple[jax.Array, jax.Array | Gated]:
    """`matmul` that also returns the pre-activation, for a backward pass of your own.

    Returns:
      `(y, z)`, where `z = x @ w + bias` has y's dtype, and is a `Gated` pair if `w` is one.

    >>> y, z = jg.matmul_aux(jnp.ones(1), jnp.array([[-2.0, 3.0]]), activation="relu")
    >>> y.tolist(), z.tolist()
    ([0.0, 3.0], [-2.0, 3.0])
    """
    check_arrays("matmul_aux", x=x, w=w, bias=bias)
    options, function = make_options(
        "matmul_aux",
        activation,
        transpose_b,
        precision,
        preferred_element_type,
        out_sharding,
        config,
    )
    return _matmul_aux(options, function, x, w, bias)


@compiled
def _matmul_dact(
    options: Options, function: Unfused | None, dy: jax.Array, w: jax.Array, z: Argument
) -> tuple[jax.Array | Gated, jax.Array | Gated]:
    if is_stored(w) and options.dtype is None:
        options = dataclasses.replace(options, dtype=result_dtype(dy, w))
    # This product sums over the layer's N, along which stored weights share no parameters. So they
    # are decoded, as in the backward pass of `matmul`.
    layers = Layers(options, dy=as_array(dy), w=as_array(w))
    rows = layers.input("dy")
    weight = layers.weight("w", rows, K, N, not options.transpose_b)
    spec, operands = layers.layer(rows, weight, activation=options.activation)
    wide = accumulator(operands.a[0].dtype, operands.b[0].dtype, spec.out_dtype)
    parts = layers.preactivation(z, spec.out, wide)
    spec = spec.replace(z=spec.out, gated=len(parts) == 2, sum=spec.out[-1:], sum_dtype=wide)
    results = gemm(spec, operands._replace(z=parts), function)
    return join(results.out), join(results.sum)


def matmul_dact(
    dy: Input,
    w: Matrix,
    z: Bias,
    *,
    activation: Activation,
    transpose_b: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    config: Config | None = None,
) -> tuple[jax.Array | Gated, jax.Array | Gated]:
    """The backward step through a layer's weights and the activation before it, in one kernel.

    Args:
      dy: `[..., M, N]`, the gradient of that layer's result.
      w: that layer's weights, `[..., H, N]`, or `[..., N, H]` with `transpose_b`. A `QArray` or a
        `Packed` is decoded for the call.
      z: `[..., M, H]`, the pre-activation that `matmul_aux` returned for the layer before.

    Returns:
      `(dz, dbias)`. `dz = (dy @ w.T) * activation'(z)`. `dbias` is the unrounded `dz` summed over
      all but its last axis, in float32 or wider. Both are `Gated` pairs if `z` is one.

    >>> z = jnp.array([[-1.0, 1.0], [1.0, 1.0]])
    >>> dz, dbias = jg.matmul_dact(jnp.ones((2, 3)), jnp.ones((2, 3)), z, activation="relu")
    >>> dz.tolist(), dbias.tolist()
    ([[0.0, 3.0], [3.0, 3.0]], [3.0, 6.0])
    """
    check_arrays("matmul_dact", dy=dy, w=w, z=z)
    if isinstance(panels_of(w) if isinstance(w, Packed) else w, Gated):
        raise TypeError("matmul_dact: w is the next layer's weight, and cannot be Gated. z can.")
    if isinstance(w, Packed):
        check_transposition("matmul_dact", "w", w.format, transpose_b)
        transpose_b = w.format.transposed
    options, function = make_options(
        "matmul_dact",
        activation,
        transpose_b,
        precision,
        preferred_element_type,
        out_sharding,
        config,
    )
    return _matmul_dact(options, function, dy, w, z)


def _hidden_sharding(first: GemmSpec, second: GemmSpec, w_in: jax.Array) -> NamedSharding:
    """Its columns are split like those of w_in, and its rows otherwise like the result's."""
    result = second.out_sharding
    assert result is not None
    columns = splits_of(jax.typeof(w_in))[first.b.index(HIDDEN)]
    columns = () if HIDDEN in first.padded else columns
    rows = splits(select_sharding(result, second.out, first.out))
    hidden = (
        columns if label == HIDDEN else tuple(axis for axis in split if axis not in columns)
        for label, split in zip(first.out, rows, strict=True)
    )
    return result.update(spec=partition_spec(hidden))


@compiled
def _mlp(
    options: Options,
    function: Unfused | None,
    x: Shaped,
    w_in: Argument,
    b_in: Argument,
    w_out: Argument,
    b_out: Argument,
    residual: jax.Array | None,
) -> jax.Array:
    layers = Layers(options, x=x, w_in=w_in, w_out=w_out)
    rows = layers.input("x")
    if x.ndim == 1 and min(split(w)[0].ndim for w in (w_in, w_out)) > 2:
        raise layers.error(
            f"with {rows.text} and two batched weights, the hidden layer's last batch axis would "
            "become its rows. Pass x[None], or call matmul twice."
        )
    weight = layers.weight("w_in", rows, K, HIDDEN, options.transpose_b)
    if HIDDEN not in weight.axes:
        raise layers.error(f"{weight.text} must be a matrix, [K, H].")
    first, inner = layers.layer(
        rows, weight, ("b_in", b_in), activation=options.activation, last=False
    )
    hidden = layers.result("the hidden layer", first)
    weight = layers.weight("w_out", hidden, HIDDEN, N, options.transpose_b)
    second, outer = layers.layer(hidden, weight, ("b_out", b_out), ("residual", residual))
    if second.out_sharding is not None:
        first = first.replace(out_sharding=_hidden_sharding(first, second, inner.b[0]))
    return two_layers(first, second, inner, outer, function)


def mlp(
    x: Input,
    w_in: Weight,
    b_in: Bias | None,
    w_out: Matrix,
    b_out: ArrayLike | None,
    *,
    activation: Activation = "gelu",
    residual: ArrayLike | None = None,
    transpose_b: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    config: Config | None = None,
    recipe: RecipeName | None = None,
) -> jax.Array:
    """Computes `activation(x @ w_in + b_in) @ w_out + b_out + residual`.

    The value is that of two `matmul`s. The gradient is faster: the activation's derivative and the
    gradient of `b_in` run inside one of its GEMMs.

    `w_in` and `b_in` may be `Gated`, and either bias may be `None`. `transpose_b` and `recipe`
    apply to both layers. `preferred_element_type` applies to the result alone. With `out_sharding`,
    the hidden layer's rows are split like the result's, and its columns like those of `w_in`.

    >>> x, w = jnp.ones((1, 2)), jnp.eye(2)
    >>> jg.mlp(x, w, jnp.array([1.0, -3.0]), w, None, activation="relu", residual=x).tolist()
    [[3.0, 1.0]]
    """
    check_arrays("mlp", x=x, w_in=w_in, b_in=b_in, w_out=w_out, b_out=b_out, residual=residual)
    options, function = make_options(
        "mlp",
        activation,
        transpose_b,
        precision,
        preferred_element_type,
        out_sharding,
        config,
        recipe,
    )
    return _mlp(options, function, x, w_in, b_in, w_out, b_out, residual)
