"""The primitive for what BLAS has and layers lack: alpha, beta, views, and updates in place.

Only a plain call on one device needs the kernels to know of them. Every transformation replaces
this primitive by `expanded`, whose product is the ordinary GEMM primitive.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

from jax_gemm._src.backends import choice, ffi, native
from jax_gemm._src.backends.site import Site
from jax_gemm._src.core.activation import Unfused
from jax_gemm._src.core.aliases import Aval, AxisData, DType
from jax_gemm._src.core.dtypes import accumulator
from jax_gemm._src.core.gated import split
from jax_gemm._src.core.spec import GemmSpec, Operands, flatten
from jax_gemm._src.operands.view import Layout
from jax_gemm._src.primitive.autodiff import MaybeZero, Tangent, jvp_through
from jax_gemm._src.primitive.batching import Dim
from jax_gemm._src.primitive.primitive import gemm, make_gemm_primitive, product, result_types
from jax_gemm._src.primitive.transpose import MaybeLinear, transpose_through
from jax_gemm._src.reference import epilogue


class Arguments(NamedTuple):
    """The operands of the primitive, or anything about each of them. None stands for no operand."""

    a: Any
    b: Any
    bias: Any = None
    residual: Any = None
    alpha: Any = None
    beta: Any = None
    out: Any = None  # The buffer of a view of the result.

    @classmethod
    def of(cls, operands: Operands) -> "Arguments":
        parts = (operands.a, operands.b, operands.bias, operands.residual)
        return cls(*(next(iter(part), None) for part in parts))

    def operands(self) -> Operands:
        """Those that the ordinary primitive has too."""
        return Operands((self.a,), (self.b,), split(self.bias), split(self.residual))


class Blas(NamedTuple):
    given: tuple[str, ...]
    layouts: Arguments
    # The views that the kernels may read from out's buffer: it is theirs too, and writing the
    # result changes nothing that is still to be read.
    in_out: tuple[str, ...]

    def arguments(self, flat: Sequence[object]) -> Arguments:
        return Arguments(**dict(zip(self.given, flat, strict=True)))

    def views(self) -> dict[str, Layout]:
        return {name: x for name, x in self.layouts._asdict().items() if x is not None}


blas_p = make_gemm_primitive("jax_gemm_blas")


def unread(scalar: jax.Array, x: jax.Array) -> jax.Array:
    """x, which a scalar of 0 then turns into 0 whatever it holds."""
    return jnp.where((scalar == 0) & ~jnp.isfinite(x), 0, x)


def expanded(
    *flat: jax.Array,
    spec: GemmSpec,
    blas: Blas,
    function: Unfused | None = None,
    linear_in: Sequence[str] | None = None,
) -> list[jax.Array]:
    """Equals `blas_p.bind`. A `function` takes the place of the activation.

    With `linear_in` it can be transposed in those arguments, and copies no operand; but its
    derivatives in another scalar that is 0 are wrong.
    """
    args = blas.arguments(flat)

    def scaled(name: str, x: jax.Array) -> jax.Array:
        scalar: jax.Array = getattr(args, name)
        if linear_in is None:
            return scalar * unread(scalar, x)
        return scalar * x if name in linear_in else jnp.where(scalar == 0, 0, scalar * x)

    views = {name: layout for name, layout in blas.views().items() if name != "out"}
    args = args._replace(**{name: x.read(getattr(args, name)) for name, x in views.items()})
    wide = accumulator(args.a.dtype, args.b.dtype, spec.out_dtype)
    if args.beta is not None:
        args = args._replace(residual=scaled("beta", args.residual.astype(wide)))
    if args.alpha is None:
        (y,) = gemm(spec, args.operands(), function).out
    else:
        factors = (unread(args.alpha, x) if linear_in is None else x for x in (args.a, args.b))
        z = scaled("alpha", product(spec.product(out_dtype=wide), *factors))
        (y,) = epilogue.finish(spec, args.operands(), [z], product, function).out
    return [y if args.out is None else blas.layouts.out.write(args.out, y)]


def tensor_types(blas: Blas, avals: Sequence[Aval]) -> list[Aval]:
    """Those of the operands of the ordinary primitive."""
    types = blas.arguments(avals)._asdict()
    for name, layout in blas.views().items():
        whole = types[name].sharding.update(spec=jax.P())
        types[name] = types[name].update(shape=layout.shape, sharding=whole)
    return flatten(Arguments(**types).operands())


@blas_p.def_abstract_eval
def _result_types(*avals: Aval, spec: GemmSpec, blas: Blas) -> list[Aval]:
    if blas.layouts.out is not None:
        return [avals[-1].update(weak_type=False)]
    return result_types(*tensor_types(blas, avals), spec=spec)


def _jvp(
    flat: Sequence[jax.Array], tangents: Sequence[MaybeZero], *, spec: GemmSpec, blas: Blas
) -> tuple[list[jax.Array], list[jax.Array]]:
    return jvp_through(functools.partial(expanded, spec=spec, blas=blas), flat, tangents)


def _transpose(
    cts: Sequence[MaybeZero], *flat: MaybeLinear, spec: GemmSpec, blas: Blas
) -> list[Tangent]:
    names = [name for name, x in zip(blas.given, flat, strict=True) if ad.is_undefined_primal(x)]
    whole = functools.partial(expanded, spec=spec, blas=blas, linear_in=names)
    return transpose_through(whole, cts, flat)


def _batch(
    axis_data: AxisData,
    flat: Sequence[jax.Array],
    dims: Sequence[Dim],
    *,
    spec: GemmSpec,
    blas: Blas,
) -> tuple[list[jax.Array], list[Dim]]:
    if all(dim is None for dim in dims):
        return blas_p.bind(*flat, spec=spec, blas=blas), [None]
    whole = functools.partial(expanded, spec=spec, blas=blas)
    return jax.vmap(whole, in_axes=tuple(dims), spmd_axis_name=axis_data.spmd_name)(*flat), [0]


def _with_blas(call: ffi.Call, blas: Blas, avals: Sequence[Aval], wide: DType) -> ffi.Call:
    """The call for plain tensors, restated for the operands of this primitive."""
    types, (result,) = blas.arguments(avals), call.results
    dtypes = dict(zip(blas.given, (x.dtype for x in call.operands), strict=False))
    dtypes |= {"alpha": wide, "beta": wide, "out": result.dtype}
    operands = {x: jax.ShapeDtypeStruct(getattr(types, x).shape, dtypes[x]) for x in blas.given}
    in_out = [name for name in blas.in_out if operands[name].dtype == result.dtype]
    flags = {name: name in operands for name in ("alpha", "beta")}
    flags |= {f"{name}_in_out": name in in_out for name in ("a", "b", "residual")}
    views = {
        f"{name}_view": np.array([x.offset, *x.shape, *x.strides], np.int64)
        for name, x in blas.views().items()
    }
    passed = [name for name in operands if name not in in_out]
    updated = None
    if "out" in operands:
        updated, result = passed.index("out"), operands["out"]
    elif operands.get("residual") == result and blas.layouts.residual is None:
        updated = passed.index("residual")
    return call._replace(
        attributes={**call.attributes, "blas": flags, **views},
        operands=[operands[name] for name in passed],
        passed=[blas.given.index(name) for name in passed],
        results=[result],
        updated=updated,
    )


def decide(
    site: Site, operands: Sequence[Aval], results: Sequence[Aval], *, spec: GemmSpec, blas: Blas
) -> choice.Decision:
    """How a call of `blas_p` runs: in one kernel, or else as `expanded`."""
    in_steps = choice.Nested(functools.partial(expanded, spec=spec, blas=blas, linear_in=()))
    if site.spans_devices:
        return in_steps
    tensors = tensor_types(blas, operands)
    plain = choice.on_one_device(spec, tensors, site.platform)
    call = plain.call
    if call is None:
        return dataclasses.replace(plain, run=in_steps.run)
    if blas.layouts.out and call.results[0].dtype != spec.out_dtype:
        return in_steps
    wide = accumulator(*(x.dtype for x in (*call.operands[:2], *call.results)))
    call = _with_blas(call, blas, operands, wide)
    scalars = tuple(name for name in ("alpha", "beta") if name in blas.given)
    whole = choice.on_kernels(native.LIBRARIES[plain.backend], spec, call, scalars + spec.fused)
    return choice.asynchronous(choice.priced(whole, spec, plain.call, site), spec, tensors, site)


ad.primitive_jvps[blas_p] = _jvp
ad.primitive_transposes[blas_p] = _transpose
batching.fancy_primitive_batchers[blas_p] = _batch
