"""Helpers for the code that edits jaxprs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Var

from jax_gemm._src.core.aliases import Atom, Aval, Equation
from jax_gemm._src.core.compat import checking_varying_axes
from jax_gemm._src.core.spec import typical_size

# JAX's own products, which `accelerate` can take and `explain` lists.
PRODUCTS = ("dot_general", "ragged_dot_general")

# The primitives whose jaxprs XLA does not compile, or not only.
OPAQUE = ("pallas_call", "core_map", "custom_partitioning")

# These change only where an array lies, or what its type says about that.
PLACEMENTS = ("copy", "pvary", "reshard")
_REARRANGEMENTS = ("transpose", "reshape", "squeeze", "broadcast_in_dim")


def open_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    """From JAX 0.11 on, a closed jaxpr is its own."""
    return cast(Jaxpr, getattr(jaxpr, "jaxpr", jaxpr))


def type_of(atom: Atom) -> Aval:
    """The type of a variable or literal that is known to be an array, not a token or a ref."""
    return cast(Aval, atom.aval)


def types_of(atoms: Sequence[Atom]) -> list[Aval]:
    return list(map(type_of, atoms))


def elements(atom: Atom) -> int:
    return math.prod(map(typical_size, type_of(atom).shape))


def is_move(equation: Equation) -> bool:
    """Whether it keeps every element of its one operand, once and unchanged."""
    name = equation.primitive.name
    if name not in _REARRANGEMENTS or len(equation.invars) != 1:
        return name in PLACEMENTS
    before, after = (type_of(x).shape for x in (*equation.invars, *equation.outvars))
    return bool(math.prod(before) == math.prod(after))


def is_identity_call(equation: Equation) -> bool:
    """Whether it only gives its operand a derivative of its own."""
    if equation.primitive.name != "custom_jvp_call" or len(equation.invars) != 1:
        return False
    body = open_jaxpr(equation.params["call_jaxpr"])
    return list(map(id, body.outvars)) == list(map(id, body.invars))


def read_order(equation: Equation) -> tuple[int, ...]:
    """The order in which a transpose, reshape, squeeze or broadcast takes its operand's axes."""
    params, axes = equation.params, range(type_of(equation.invars[0]).ndim)
    match equation.primitive.name:
        case "transpose":
            return tuple(params["permutation"])
        case "reshape" if params["dimensions"] is not None:
            return tuple(params["dimensions"])
        case "broadcast_in_dim":
            return tuple(sorted(axes, key=params["broadcast_dimensions"].__getitem__))
    return tuple(axes)


class ScanParts(NamedTuple):
    """The positions of a scan's operands."""

    constants: range
    carry: range
    stacked: range


def _count_stacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
    pairs = zip(outer, inner, strict=True)
    return sum(getattr(x.aval, "ndim", 0) != getattr(y.aval, "ndim", 0) for x, y in pairs)


def scan_parts(scan: Equation) -> ScanParts:
    """It goes by ranks, because the parameters that say this differ between versions of JAX."""
    body, count = open_jaxpr(scan.params["jaxpr"]), len(scan.invars)
    carry_end = count - _count_stacked(scan.invars, body.invars)
    carry_start = carry_end - len(scan.outvars) + _count_stacked(scan.outvars, body.outvars)
    return ScanParts(range(carry_start), range(carry_start, carry_end), range(carry_end, count))


def traced_equation(
    call: Callable[..., object], like: Equation, invars: Sequence[Atom], outvars: Sequence[Var]
) -> Equation:
    """The one equation that a `jit` or `custom_jvp` function makes, in the place of `like`.

    The function must close over no array, and return none of its arguments.
    """
    avals = types_of(invars)
    varying = frozenset().union(*(x.manual_axis_type.varying for x in avals))
    # Inside a shard_map, the mesh and the named axes of `like` are not the caller's.
    with like.ctx.manager, checking_varying_axes(bool(varying)):
        sizes = jax.sharding.get_abstract_mesh().shape
        named = [(name, sizes[name]) for name in sorted(varying, key=str)]
        (equation,) = jax.make_jaxpr(call, axis_env=named)(*avals).eqns
    assert (len(equation.invars), len(equation.outvars)) == (len(invars), len(outvars))
    placed: Equation = like.replace(
        primitive=equation.primitive,
        params=equation.params,
        invars=list(invars),
        outvars=list(outvars),
    )
    return placed
