"""The equations with a jaxpr inside that a packed weight can enter, and how their operands do."""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr

from jax_gemm._src.backends import joint
from jax_gemm._src.core.aliases import Atom, Equation
from jax_gemm._src.core.jaxprs import open_jaxpr

# A weight can also leave these as a result. Each has its body under this name.
_BODIES = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr"}
# The body of a joint call, which an earlier `accelerate` made, is its plain program.
CALLS = (*_BODIES, joint.joint_p.name)
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


class Body(NamedTuple):
    jaxpr: Jaxpr | ClosedJaxpr
    # For each of its arguments, the position of the equation's operand. None marks a loop's carry.
    operands: Sequence[int | None]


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


def bodies_of(equation: Equation) -> list[Body]:
    """It is empty for any other equation."""
    if equation.primitive is joint.joint_p:
        equation = joint.plain_equation(equation)
    name, params, count = equation.primitive.name, equation.params, len(equation.invars)
    if name in CALLS or name in CUSTOM_DERIVATIVES:
        return [Body(params[_BODIES.get(name, "call_jaxpr")], range(count))]
    # `lax.platform_dependent` makes a cond that `lax.switch` could not make again.
    if name == "cond" and params.get("branches_platforms") is None:
        return [Body(branch, range(1, count)) for branch in params["branches"]]
    if name == "scan":
        carry = scan_parts(equation).carry
        return [Body(params["jaxpr"], [None if i in carry else i for i in range(count)])]
    if name == "while":
        middle = params["cond_nconsts"]
        end = middle + params["body_nconsts"]
        carried = [None] * (count - end)
        return [
            Body(params["cond_jaxpr"], [*range(middle), *carried]),
            Body(params["body_jaxpr"], [*range(middle, end), *carried]),
        ]
    return []
