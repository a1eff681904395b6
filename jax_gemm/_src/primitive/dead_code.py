"""The dead-code rule: a call computes only the results that are read, from what they need."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import partial_eval

from jax_gemm._src.core.aliases import Equation
from jax_gemm._src.core.axes import cast_like
from jax_gemm._src.core.jaxprs import traced_equation, types_of
from jax_gemm._src.core.spec import GemmSpec, flatten
from jax_gemm._src.primitive.primitive import gemm_p, unfused


def needs_steps(spec: GemmSpec, used: list[bool]) -> bool:
    """Whether all that is read is a bias gradient, or the pre-activations of a gated call."""
    is_used = spec.results(used)
    keeps_call = any(is_used.out) or spec.derivative or (any(is_used.aux) and not spec.gated)
    return any(used) and not keeps_call


def remove_dead_steps(
    steps: Callable[..., list[jax.Array]], used: list[bool], *arguments: Any
) -> tuple[list[bool], Equation | None]:
    """Gets the results from a jit of `steps`, out of which JAX can remove each step by itself."""
    *liveness, equation = arguments

    def typed_steps(*flat: jax.Array) -> list[jax.Array]:
        return list(map(cast_like, steps(*flat), types_of(equation.outvars)))

    call = traced_equation(jax.jit(typed_steps), equation, equation.invars, equation.outvars)
    rule: Any = partial_eval.dce_rules[call.primitive]
    remaining: tuple[list[bool], Equation | None] = rule(used, *liveness, call)
    return remaining


def remove_dead_code(used: list[bool], *arguments: Any) -> tuple[list[bool], Equation | None]:
    """Returns which operands are still read, and the equation that is left, if any."""
    *_, equation = arguments  # Newer versions of JAX first say which mutable arrays are live.
    spec, count = equation.params["spec"], len(equation.invars)
    if not any(used):
        return [False] * count, None
    if needs_steps(spec, used):
        return remove_dead_steps(functools.partial(unfused, spec=spec), used, *arguments)
    is_used, results = spec.results(used), spec.results(equation.outvars)

    if any(is_used.out) or spec.derivative:
        if spec.aux and not any(is_used.aux):
            spec, results = spec.replace(aux=False), results._replace(aux=())
        if spec.sum is not None and not any(is_used.sum):
            spec, results = spec.replace(sum=None, sum_dtype=None), results._replace(sum=())
        if spec is not equation.params["spec"]:
            equation = equation.replace(params={"spec": spec}, outvars=flatten(results))
        return [True] * count, equation

    # What is left is the pre-activation.
    is_read = spec.operands([True] * count)
    is_read = is_read._replace(residual=(False,) * len(is_read.residual))
    return flatten(is_read), equation.replace(
        params={"spec": spec.replace(activation=None, aux=False, residual=None)},
        invars=flatten(spec.operands(equation.invars)._replace(residual=())),
        outvars=list(results.aux),
    )


partial_eval.dce_rules[gemm_p] = remove_dead_code
