"""Opens the `jit`s that stand between a dequantisation or a slice and its product.

Both must lie in one jaxpr for one call to replace them. XLA inlines a `jit` anyway, so this changes
nothing in the compiled program. It opens three kinds: one that only decodes weights, one that
multiplies weights which its caller has decoded, and one that only takes a slice of a stack.
"""

from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params

from jax_gemm._src.accelerate import dequantization
from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.accelerate.dequantization import is_quantized
from jax_gemm._src.accelerate.joining import slices
from jax_gemm._src.core.aliases import Atom, Equation
from jax_gemm._src.core.jaxprs import PRODUCTS, open_jaxpr

# Most of those make a negative index count from the end.
_MAX_SLICING_STEPS = 16


def plain_body(equation: Equation) -> Jaxpr | None:
    """That of a `jit` which asks for nothing but to run it."""
    if equation.primitive.name != "jit" or equation.effects:
        return None
    params = equation.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    has_options = (
        any(isinstance(x, jax.sharding.Sharding) for x in shardings)
        or any(x is not None for x in (*params["in_layouts"], *params["out_layouts"]))
        or params["compiler_options_kvs"]
    )
    return None if has_options or params["jaxpr"].consts else open_jaxpr(params["jaxpr"])


def _only_decodes(body: Jaxpr) -> bool:
    """Whether it makes floats of quantised values, with no product and no control flow."""

    def is_simple(equation: Equation) -> bool:
        if (inner := plain_body(equation)) is not None:
            return all(map(is_simple, inner.eqns))
        return equation.primitive.name not in PRODUCTS and not any(
            jaxprs_in_params(equation.params)
        )

    has_floats = any(
        isinstance(x.aval, jax.core.ShapedArray) and jnp.issubdtype(x.aval.dtype, jnp.floating)
        for x in body.outvars
    )
    return has_floats and any(map(is_quantized, body.invars)) and all(map(is_simple, body.eqns))


def _only_slices(body: Jaxpr) -> bool:
    """Whether its result is a slice of a stack, as that of `lax.dynamic_index_in_dim` is."""
    is_short = len(body.outvars) == 1 and len(body.eqns) <= _MAX_SLICING_STEPS
    return is_short and slices.find(Dataflow(body), body.outvars[0]) is not None


def _is_multiplied(flow: Dataflow, var: Var) -> bool:
    """Whether the only use of a value is as a factor, after any moves, casts and `jit`s."""
    while (index := flow.only_user(var)) is not None:
        equation = flow.equations[index]
        if (body := plain_body(equation)) is not None:
            position = next(i for i, x in enumerate(equation.invars) if x is var)
            flow, var = Dataflow(body), body.invars[position]
        elif dequantization.as_move(equation) or equation.primitive.name == "convert_element_type":
            (var,) = equation.outvars
        else:
            return equation.primitive.name in PRODUCTS
    return False


def _is_in_the_way(flow: Dataflow, equation: Equation, has_quantized: bool) -> bool:
    if (body := plain_body(equation)) is None:
        return False
    if _only_slices(body):
        return True
    return has_quantized and (
        _only_decodes(body)
        or any(
            not isinstance(x, Literal)
            and not is_quantized(x)
            and dequantization.find(flow, x) is not None
            and _is_multiplied(flow, x)
            for x in equation.invars
        )
    )


def _renamed(atoms: Sequence[Atom], names: dict[Var, Atom]) -> list[Atom]:
    return [x if isinstance(x, Literal) else names.get(x, x) for x in atoms]


def _inline(call: Equation, arguments: list[Atom], equations: list[Equation]) -> list[Atom]:
    """Appends the body with new variables, since it may be called twice. Returns its results."""
    body = open_jaxpr(call.params["jaxpr"])
    names = dict(zip(body.invars, arguments, strict=True))
    for equation in body.eqns:
        results = [Var(x.aval) for x in equation.outvars]
        scopes = call.source_info.name_stack + equation.source_info.name_stack
        equations.append(
            equation.replace(
                invars=_renamed(equation.invars, names),
                outvars=results,
                source_info=equation.source_info.replace(name_stack=scopes),
            )
        )
        names.update(zip(equation.outvars, results, strict=True))
    return _renamed(body.outvars, names)


def body_in_place(call: Equation, without: Callable[[Equation], bool]) -> list[Equation]:
    """The equations of a `jit` that computes its one result, apart from some identities."""
    inlined: list[Equation] = []
    (result,) = _inline(call, call.invars, inlined)
    names: dict[Var, Atom] = {cast(Var, result): call.outvars[0]}
    equations = []
    for equation in inlined:
        operands = _renamed(equation.invars, names)
        if without(equation):
            names[equation.outvars[0]] = operands[0]
        else:
            results = cast(list[Var], _renamed(equation.outvars, names))
            equations.append(equation.replace(invars=operands, outvars=results))
    return equations


def opened(jaxpr: Jaxpr) -> Jaxpr:
    """The same object, if no `jit` is in the way."""
    has_quantized = any(is_quantized(x) for equation in jaxpr.eqns for x in equation.invars)
    flow = Dataflow(jaxpr)
    in_the_way = [_is_in_the_way(flow, equation, has_quantized) for equation in jaxpr.eqns]
    if not any(in_the_way):
        return jaxpr
    equations: list[Equation] = []
    names: dict[Var, Atom] = {}
    for equation, is_opened in zip(jaxpr.eqns, in_the_way, strict=True):
        operands = _renamed(equation.invars, names)
        if is_opened:
            names.update(zip(equation.outvars, _inline(equation, operands, equations), strict=True))
        else:
            equations.append(equation.replace(invars=operands))
    return opened(jaxpr.replace(eqns=equations, outvars=_renamed(jaxpr.outvars, names)))
