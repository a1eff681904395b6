"""The public function in the manner of BLAS."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.backends.blas import Arguments, Blas, blas_p, expanded, unread
from jax_gemm._src.core.activation import Activation, Unfused
from jax_gemm._src.core.aliases import DType
from jax_gemm._src.core.axes import explicit_sharding, unsplit, vary_alike
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.dtypes import accumulator, describe
from jax_gemm._src.core.formats import ALL_PLAIN
from jax_gemm._src.core.promotion import as_addend, check_dtype
from jax_gemm._src.core.spec import GemmSpec, Operands
from jax_gemm._src.operands.view import View, view
from jax_gemm._src.ops.arguments import (
    Input,
    Matrix,
    OutSharding,
    check_arrays,
    compiled,
    make_options,
)
from jax_gemm._src.ops.contraction import is_stored
from jax_gemm._src.ops.layer import K, Layers, N, Options
from jax_gemm._src.primitive import primitive
from jax_gemm._src.reference import epilogue


@dataclasses.dataclass(frozen=True)
class _Options(Options):
    transpose_a: bool
    reads_c: bool
    in_out: tuple[str, ...]


def _scalar(layers: Layers, name: str, value: jax.Array | None, wide: DType) -> jax.Array | None:
    if value is None:
        return None
    if value.shape != ():
        raise layers.error(
            f"{describe(name, value)} must be a scalar. For one per matrix, use jax.vmap."
        )
    return jnp.astype(as_addend("gemm", name, (value,), wide)[0], wide)


def _checked_again(x: object) -> object:
    """The buffer of a view can be replaced behind the back of `view`."""
    return view(unsplit(x.buffer), *x.layout) if isinstance(x, View) else x


def _read(x: Any) -> Any:
    return x.layout.read(x.buffer) if isinstance(x, View) else x


def _encoded(
    spec: GemmSpec, operands: Operands, args: Arguments, function: Unfused | None
) -> jax.Array:
    """The kernels take no alpha, beta or views with stored weights, so JAX applies those."""
    wide = accumulator(spec.out_dtype)
    if args.beta is not None:
        c = operands.residual[0].astype(wide)
        operands = operands._replace(residual=(args.beta * unread(args.beta, c),))
    if args.alpha is None:
        y = primitive.gemm(spec, operands, function).y
    else:
        a = operands.a if spec.formats.a.has_scale else (unread(args.alpha, operands.a[0]),)
        factors = operands._replace(a=a, bias=(), residual=())
        z = primitive.gemm(spec.product(out_dtype=wide, formats=spec.formats), factors).y
        scaled = [args.alpha * unread(args.alpha, z)]
        steps = spec.replace(formats=ALL_PLAIN)
        y = epilogue.finish(steps, operands, scaled, primitive.product, function).y
    return y if args.out is None else args.out.layout.write(args.out.buffer, y)


@compiled
def _gemm(options: _Options, function: Unfused | None, arguments: Arguments) -> jax.Array:
    a, b, bias, c, alpha, beta, out = Arguments(*map(_checked_again, arguments))
    if is_stored(a) or is_stored(b):
        a, b, c = map(_read, (a, b, c))
        options = dataclasses.replace(options, in_out=())
    layers = Layers(options, a=a, b=b)
    rows = layers.input("a", options.transpose_a)
    weight = layers.weight("b", rows, K, N, options.transpose_b)
    spec, operands = layers.layer(
        rows, weight, ("bias", bias), ("c", c), activation=options.activation
    )
    if out is not None and out.shape != layers.shape(spec.out):
        raise layers.error(
            f"{describe('out', out)} must have the shape of the product of {rows.text} and "
            f"{weight.text}, {list(layers.shape(spec.out))}."
        )
    if not options.reads_c:
        spec, operands = spec.replace(residual=None), operands._replace(residual=())
    factors = () if spec.is_encoded else operands.a + operands.b
    wide = accumulator(*(x.dtype for x in factors), spec.out_dtype)
    alpha, beta = _scalar(layers, "alpha", alpha, wide), _scalar(layers, "beta", beta, wide)
    if layers.shape((K,))[0] == 0:
        alpha = None  # Whatever it is, there is no product to scale.
    args = Arguments.of(operands)._replace(alpha=alpha, beta=beta, out=out)
    if spec.is_encoded:
        return _encoded(spec, operands, args, function)
    layouts = Arguments(*(x.layout if isinstance(x, View) else None for x in args))
    if not any(layouts) and alpha is None and not operands.residual:
        return primitive.gemm(spec, operands, function).y

    given = tuple(name for name, x in args._asdict().items() if x is not None)
    blas = Blas(given, layouts, tuple(name for name in options.in_out if name in given))
    flat = jax.tree.leaves(args)
    shardings = (spec.out_sharding, *(explicit_sharding(jax.typeof(x)) for x in flat))
    sharding = next(filter(None, shardings), None)
    if sharding is not None and out is not None:
        spec = spec.replace(out_sharding=sharding.update(spec=jax.P()))
    if function is not None or sharding is not None:
        return expanded(*flat, spec=spec, blas=blas, function=function)[0]
    y: jax.Array = blas_p.bind(*vary_alike(flat), spec=spec, blas=blas)[0]
    return y


def _is_number(value: object, number: int) -> bool:
    return isinstance(value, int | float | complex | np.number) and bool(value == number)


def _as_operand(scalar: ArrayLike | None) -> ArrayLike | None:
    """None stands for 1. jit would refuse a Python integer beyond int32."""
    if _is_number(scalar, 1):
        return None
    return float(scalar) if isinstance(scalar, int) and not -(2**31) <= scalar < 2**31 else scalar


def _check_out(out: object, dtype: DTypeLike | None, out_sharding: OutSharding) -> None:
    if not isinstance(out, View):
        raise TypeError(
            f"gemm: out must be a jax_gemm.view, but is a {type(out).__name__}. To update a whole "
            "array in place, pass it as c, and donate it to jax.jit."
        )
    if out.layout.may_repeat():
        raise ValueError(
            f"gemm: out has {out.layout}, so its elements overlap. Give each a place of its own."
        )
    own = jax.dtypes.canonicalize_dtype(out.dtype)
    if own != np.int32:
        check_dtype(own, f"gemm: {describe('out', out)}")
    if dtype is not None and jax.dtypes.canonicalize_dtype(dtype) != own:
        raise TypeError(
            f"gemm: {describe('out', out)} sets the result's dtype, and preferred_element_type is "
            f"{np.dtype(dtype).name}. Leave that out."
        )
    if out_sharding is not None:
        raise ValueError("gemm: the buffer of out is not split, so out_sharding must be None.")


def _in_out(out: View | None, **views: object) -> tuple[str, ...]:
    """An element of c may be the very one that replaces it. No other may be overwritten."""
    return tuple(
        name
        for name, x in views.items()
        if out is not None and isinstance(x, View) and x.buffer is out.buffer
        if (name == "residual" and x.layout == out.layout) or not x.layout.may_meet(out.layout)
    )


def gemm(
    a: Input | View,
    b: Matrix | View,
    c: ArrayLike | View | None = None,
    *,
    alpha: ArrayLike = 1,
    beta: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out: View | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    config: Config | None = None,
) -> jax.Array:
    """Computes `activation(alpha * op(a) @ op(b) + bias) + beta * c`, and rounds once.

    With `beta` 0, NaN in `c` has no effect; with `alpha` 0, nor has NaN in `a` or `b`. Shapes and
    dtypes are as in `matmul`. A `c` that is donated to `jax.jit` is updated in place.

    Args:
      a, b, c: arrays or `view`s. `c` broadcasts to the result. `a` may also be a `QArray`, and `b`
        a `QArray` or a `Packed`.
      alpha, beta: numbers or scalar arrays, which may be traced. Integers, if the product is.
        `beta` is 1 when `c` is given.
      transpose_a, transpose_b: whether that operand's last two axes are swapped.
      out: a `view` to write the result to, in its dtype. Its buffer is then returned, with all
        other elements unchanged. The operands may lie in that buffer too.
      bias, activation, precision, preferred_element_type, out_sharding, config: as in `matmul`.

    >>> a, c = jnp.ones((2, 3)), jnp.eye(2)
    >>> jg.gemm(a, a, c, alpha=2, beta=-1, transpose_b=True).tolist()
    [[5.0, 6.0], [6.0, 5.0]]
    >>> jg.gemm(c, c + 1, out=jg.view(jnp.zeros(6), (2, 2), (3, 1))).tolist()
    [2.0, 1.0, 0.0, 1.0, 2.0, 0.0]
    """
    plain = {name: x for name, x in (("a", a), ("b", b), ("c", c)) if not isinstance(x, View)}
    check_arrays("gemm", **plain, alpha=alpha, beta=beta, bias=bias)
    if alpha is None or (c is None and beta is not None and not _is_number(beta, 0)):
        raise ValueError(
            "gemm: alpha cannot be None, and beta needs a c to scale. To update out, pass it as c "
            "too."
        )
    dtype = preferred_element_type
    if out is not None:
        _check_out(out, dtype, out_sharding)
        dtype = out.dtype
    common, function = make_options(
        "gemm", activation, transpose_b, precision, dtype, out_sharding, config
    )
    reads_c = c is not None and not _is_number(beta, 0)
    options = _Options(
        **vars(common),
        transpose_a=bool(transpose_a),
        reads_c=reads_c,
        in_out=_in_out(out, a=a, b=b, residual=c),
    )
    arguments = Arguments(
        a,
        b,
        bias,
        residual=c,
        alpha=_as_operand(alpha),
        beta=_as_operand(beta if reads_c else None),
        out=out,
    )
    return _gemm(options, function, arguments)
