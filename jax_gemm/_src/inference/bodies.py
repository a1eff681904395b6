"""The equations with a jaxpr inside that a packed weight can enter, and how their operands do."""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr

from jax_gemm._src.backends import joint
from jax_gemm._src.core.aliases import Equation
from jax_gemm._src.core.jaxprs import scan_parts
from jax_gemm._src.experts import automatic, indexed

# A weight can also leave these as a result. Each has its body under this name.
_BODIES = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    automatic.automatic_p.name: "jaxpr",
}
# The body of a joint call, which an earlier `accelerate` made, is its plain program. That of a
# product with an index is its definition.
CALLS = (*_BODIES, joint.joint_p.name, indexed.indexed_p.name)
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


class Body(NamedTuple):
    jaxpr: Jaxpr | ClosedJaxpr
    # For each of its arguments, the position of the equation's operand. None marks a loop's carry.
    operands: Sequence[int | None]


def bodies_of(equation: Equation) -> list[Body]:
    """It is empty for any other equation."""
    if equation.primitive is joint.joint_p:
        equation = joint.plain_equation(equation)
    if equation.primitive is indexed.indexed_p:
        return [Body(indexed.body_of(equation), range(len(equation.invars)))]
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
