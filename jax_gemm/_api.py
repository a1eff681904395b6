"""The public functions.

Each one puts its static arguments in canonical form and calls a jitted body. An eager call is
therefore one dispatch, is validated once per shape, and copies no operand to drop an axis.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

# These register the primitive's rules.
from jax_gemm import _autodiff, _batching, _lowering  # noqa: F401
from jax_gemm._activation import Activation, canonicalize
from jax_gemm._compat import canonicalize_precision, canonicalize_sharding
from jax_gemm._config import Config
from jax_gemm._gated import Gated, join, split
from jax_gemm._layer import HIDDEN, K, Layers, N, Options, check_dtype
from jax_gemm._primitive import gemm, product
from jax_gemm._reference import evaluate
from jax_gemm._spec import GemmSpec, Operands, Results, accumulator
from jax_gemm._two_layers import two_layers

Weight = ArrayLike | Gated
OutSharding = NamedSharding | PartitionSpec | None

_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, int, float, complex)


def _check_arrays(caller: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if isinstance(value, Gated) and name in ("x", "dy", "residual", "w_out", "b_out"):
            raise TypeError(f"{caller}: {name} cannot be Gated. Pass an array.")
        for part in split(value):
            if part is not None and not isinstance(part, _ARRAY_TYPES):
                raise TypeError(
                    f"{caller}: {name} must be an array, but is a {type(part).__name__}. "
                    "Convert it with jnp.asarray."
                )


def _options(
    caller: str,
    activation: Activation,
    transpose_b: bool,
    precision: lax.PrecisionLike,
    dtype: DTypeLike | None,
    out_sharding: OutSharding,
    config: Config | None,
) -> tuple[Options, Any]:
    """Also returns the activation if it is a function that the kernels do not know."""
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"{caller}: config must be a jax_gemm.Config or None, but is {config!r}.")
    if dtype is not None:
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
        check_dtype(dtype, f"{caller}: preferred_element_type")
    known = canonicalize(activation, caller)
    options = Options(
        caller=caller,
        activation=None if callable(known) else known,
        transpose_b=bool(transpose_b),
        precision=canonicalize_precision(precision),
        dtype=dtype,
        out_sharding=canonicalize_sharding(out_sharding, caller),
        config=config or Config(),
    )
    return options, known if callable(known) else None


def _compiled(body: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `body(options, function, *arrays)`, where `function` is any unfused activation."""

    @functools.wraps(body)
    def on_arrays(options: Options, function: Any, *arrays: Any) -> Any:
        return body(options, function, *jax.tree.map(jnp.asarray, arrays))

    jitted = jax.jit(on_arrays, static_argnums=(0, 1), inline=True)

    def call(options: Options, function: Any, *arrays: Any) -> Any:
        # The caller's function may close over traced values, so it cannot be a static argument.
        return (on_arrays if function else jitted)(options, function, *arrays)

    return call


def _gemm(spec: GemmSpec, operands: Operands, function: Any) -> Results:
    return evaluate(spec, operands, product, function) if function else gemm(spec, operands)


def _layer(options: Options, x: Any, w: Any, bias: Any, residual: Any) -> tuple[GemmSpec, Operands]:
    layers = Layers(options, x=x, w=w)
    rows = layers.input("x")
    weight = layers.weight("w", rows, K, N, options.transpose_b)
    return layers.layer(rows, weight, ("bias", bias), residual, activation=options.activation)


@_compiled
def _matmul(options: Options, function: Any, *arrays: Any) -> Any:
    return _gemm(*_layer(options, *arrays), function).out[0]


def matmul(
    x: ArrayLike,
    w: Weight,
    bias: Weight | None = None,
    *,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    transpose_b: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    config: Config | None = None,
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

    Returns:
      `[..., M, N]`, in the dtype to which `x` and `w` promote, whatever `bias` and `residual` are.

    >>> x, w = jnp.array([[1.0, 2.0]]), jnp.array([[1.0, -1.0], [1.0, -1.0]])
    >>> jg.matmul(x, w, jnp.array([0.5, 0.5]), activation="relu").tolist()
    [[3.5, 0.0]]
    """
    _check_arrays("matmul", x=x, w=w, bias=bias, residual=residual)
    options, function = _options(
        "matmul", activation, transpose_b, precision, preferred_element_type, out_sharding, config
    )
    y: jax.Array = _matmul(options, function, x, w, bias, residual)
    return y


@_compiled
def _matmul_aux(options: Options, function: Any, x: Any, w: Any, bias: Any) -> Any:
    spec, operands = _layer(options, x, w, bias, None)
    results = _gemm(spec.replace(aux=True), operands, function)
    return results.out[0], join(results.aux)


def matmul_aux(
    x: ArrayLike,
    w: Weight,
    bias: Weight | None = None,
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
    _check_arrays("matmul_aux", x=x, w=w, bias=bias)
    options, function = _options(
        "matmul_aux",
        activation,
        transpose_b,
        precision,
        preferred_element_type,
        out_sharding,
        config,
    )
    y, z = _matmul_aux(options, function, x, w, bias)
    return y, z


@_compiled
def _matmul_dact(options: Options, function: Any, dy: Any, w: Any, z: Any) -> Any:
    layers = Layers(options, dy=dy, w=w)
    rows = layers.input("dy")
    weight = layers.weight("w", rows, K, N, not options.transpose_b)
    spec, operands = layers.layer(rows, weight, activation=options.activation)
    wide = accumulator(operands.a[0].dtype, operands.b[0].dtype, spec.out_dtype)
    z = layers.preactivation(z, spec.out, wide)
    spec = spec.replace(z=spec.out, gated=len(z) == 2, sum=spec.out[-1:], sum_dtype=wide)
    results = _gemm(spec, operands._replace(z=z), function)
    return join(results.out), join(results.sum)


def matmul_dact(
    dy: ArrayLike,
    w: ArrayLike,
    z: Weight,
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
      w: that layer's weights, `[..., H, N]`, or `[..., N, H]` with `transpose_b`.
      z: `[..., M, H]`, the pre-activation that `matmul_aux` returned for the layer before.

    Returns:
      `(dz, dbias)`. `dz = (dy @ w.T) * activation'(z)`. `dbias` is the unrounded `dz` summed over
      all but its last axis, in float32 or wider. Both are `Gated` pairs if `z` is one.

    >>> z = jnp.array([[-1.0, 1.0], [1.0, 1.0]])
    >>> dz, dbias = jg.matmul_dact(jnp.ones((2, 3)), jnp.ones((2, 3)), z, activation="relu")
    >>> dz.tolist(), dbias.tolist()
    ([[0.0, 3.0], [3.0, 3.0]], [3.0, 6.0])
    """
    _check_arrays("matmul_dact", dy=dy, w=w, z=z)
    if isinstance(w, Gated):
        raise TypeError("matmul_dact: w is the next layer's weight, and cannot be Gated. z can.")
    options, function = _options(
        "matmul_dact",
        activation,
        transpose_b,
        precision,
        preferred_element_type,
        out_sharding,
        config,
    )
    dz, dbias = _matmul_dact(options, function, dy, w, z)
    return dz, dbias


@_compiled
def _mlp(options: Options, function: Any, *arrays: Any) -> Any:
    x, w_in, b_in, w_out, b_out, residual = arrays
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
    second, outer = layers.layer(hidden, weight, ("b_out", b_out), residual)
    if function is None and outer.a[0].dtype == first.out_dtype:
        return two_layers(first, second, inner, outer._replace(a=()))
    h = _gemm(first, inner, function).out[0].astype(outer.a[0].dtype)
    return gemm(second, outer._replace(a=(h,))).out[0]


def mlp(
    x: ArrayLike,
    w_in: Weight,
    b_in: Weight | None,
    w_out: ArrayLike,
    b_out: ArrayLike | None,
    *,
    activation: Activation = "gelu",
    residual: ArrayLike | None = None,
    transpose_b: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    config: Config | None = None,
) -> jax.Array:
    """Computes `activation(x @ w_in + b_in) @ w_out + b_out + residual`.

    The value is that of two `matmul`s. The gradient is faster: the activation's derivative and the
    gradient of `b_in` run inside one of its GEMMs.

    `w_in` and `b_in` may be `Gated`, and either bias may be `None`. `transpose_b` applies to both
    weights. `preferred_element_type` and `out_sharding` apply to the result alone.

    >>> x, w = jnp.ones((1, 2)), jnp.eye(2)
    >>> jg.mlp(x, w, jnp.array([1.0, -3.0]), w, None, activation="relu", residual=x).tolist()
    [[3.0, 1.0]]
    """
    _check_arrays("mlp", x=x, w_in=w_in, b_in=b_in, w_out=w_out, b_out=b_out, residual=residual)
    options, function = _options(
        "mlp", activation, transpose_b, precision, preferred_element_type, out_sharding, config
    )
    y: jax.Array = _mlp(options, function, x, w_in, b_in, w_out, b_out, residual)
    return y
