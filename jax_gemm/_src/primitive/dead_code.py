"""The dead-code rule: a call computes only the results that are read, from what they need."""

from typing import Any

import jax
from jax.interpreters import partial_eval

from jax_gemm._src.core.aliases import Equation
from jax_gemm._src.core.axes import cast_like
from jax_gemm._src.core.jaxprs import traced_equation, types_of
from jax_gemm._src.core.spec import flatten
from jax_gemm._src.primitive.primitive import gemm_p, unfused


def _in_steps(equation: Equation) -> Equation:
    """The same results from a jitted call, out of which JAX can remove each step by itself."""

    def steps(*flat: jax.Array) -> list[jax.Array]:
        results = unfused(*flat, spec=equation.params["spec"])
        return list(map(cast_like, results, types_of(equation.outvars)))

    return traced_equation(jax.jit(steps), equation, equation.invars, equation.outvars)


def remove_dead_code(used: list[bool], *arguments: Any) -> tuple[list[bool], Equation | None]:
    """Returns which operands are still read, and the equation that is left, if any."""
    *liveness, equation = arguments  # Newer versions of JAX say which mutable arrays are live.
    spec, count = equation.params["spec"], len(equation.invars)
    if not any(used):
        return [False] * count, None
    is_used, results = spec.results(used), spec.results(equation.outvars)

    if any(is_used.out) or spec.derivative:
        if spec.aux and not any(is_used.aux):
            spec, results = spec.replace(aux=False), results._replace(aux=())
        if spec.sum is not None and not any(is_used.sum):
            spec, results = spec.replace(sum=None, sum_dtype=None), results._replace(sum=())
        if spec is not equation.params["spec"]:
            equation = equation.replace(params={"spec": spec}, outvars=flatten(results))
        return [True] * count, equation

    if any(is_used.aux) and not spec.gated:
        is_read = spec.operands([True] * count)
        is_read = is_read._replace(residual=(False,) * len(is_read.residual))
        return flatten(is_read), equation.replace(
            params={"spec": spec.replace(activation=None, aux=False, residual=None)},
            invars=flatten(spec.operands(equation.invars)._replace(residual=())),
            outvars=list(results.aux),
        )

    # What is left is a bias gradient, which needs no product, or the parts of a gated one.
    steps = _in_steps(equation)
    rule: Any = partial_eval.dce_rules[steps.primitive]
    remaining: tuple[list[bool], Equation | None] = rule(used, *liveness, steps)
    return remaining


partial_eval.dce_rules[gemm_p] = remove_dead_code
