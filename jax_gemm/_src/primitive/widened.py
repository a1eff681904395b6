"""A call that reads an operand from before its cast to float32, and is differentiated after it.

If the call simply took the 16-bit array, each use's cotangent would be rounded to 16 bits before
they are added. So this primitive has all the operands of `gemm_p`, and then the narrow originals of
a, of b or of both. It is lowered on those, which leaves the cast to XLA as dead code. Each of its
rules is that of `gemm_p` on the wide operands, whose products are then given the originals again.

The cast may also run the other way. If gate and up each round a float32 input to 16 bits, their one
call reads it rounded, and is differentiated before that, so that the two cotangents add in float32.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Literal, Var, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_gemm._src.core.aliases import Atom, Aval, AxisData, Equation
from jax_gemm._src.core.spec import GemmSpec
from jax_gemm._src.primitive import autodiff, checkpoint, dead_code, transpose
from jax_gemm._src.primitive import batching as batching_lib
from jax_gemm._src.primitive.autodiff import MaybeZero, Tangent
from jax_gemm._src.primitive.batching import Dim
from jax_gemm._src.primitive.primitive import gemm_p, make_gemm_primitive, result_types, unfused

# Its parameter `widened` lists the positions of the operands that have an original.
widened_p = make_gemm_primitive("jax_gemm_widened")

Positions = tuple[int, ...]
T = TypeVar("T")


def as_read(flat: Sequence[T], widened: Positions = ()) -> list[T]:
    """The operands that the kernels get."""
    operands = list(flat[: len(flat) - len(widened)])
    for position, original in zip(widened, flat[len(operands) :], strict=True):
        operands[position] = original
    return operands


def with_originals(equation: Equation, originals: Mapping[Var, Atom]) -> Equation:
    """Any equation. If it is a call, it reads the original of each factor that has one."""
    if equation.primitive is not gemm_p:
        return equation
    a, b, *_ = equation.params["spec"].operands(range(len(equation.invars)))
    factors = {i: x for i in a + b if not isinstance(x := equation.invars[i], Literal)}
    # Gate and up must be read in one dtype.
    widened = tuple(i for x in (a, b) if all(factors.get(i) in originals for i in x) for i in x)
    if not widened:
        return equation
    call: Equation = equation.replace(
        primitive=widened_p,
        params={**equation.params, "widened": widened},
        invars=[*equation.invars, *(originals[factors[i]] for i in widened)],
    )
    return call


def without_originals(equation: Equation) -> tuple[Equation, dict[Var, Atom]]:
    """The inverse of `with_originals`."""
    if not (widened := equation.params.get("widened")):
        return equation, {}
    operands, originals = equation.invars[: -len(widened)], equation.invars[-len(widened) :]
    pairs = zip((operands[i] for i in widened), originals, strict=True)
    plain = equation.replace(
        primitive=gemm_p, params={"spec": equation.params["spec"]}, invars=operands
    )
    return plain, {wide: x for wide, x in pairs if not isinstance(wide, Literal)}


def _reading_originals(
    rule: Callable[[list[Any]], T], flat: Sequence[transpose.MaybeLinear], widened: Positions
) -> T:
    """Equals `rule` on the wide operands. It must return a pytree of arrays."""
    operands, originals = list(flat[: -len(widened)]), flat[-len(widened) :]
    # A transpose rule has no value for its linear operand.
    pairs = {
        i: (operands[i], original)
        for i, original in zip(widened, originals, strict=True)
        if not (ad.is_undefined_primal(operands[i]) or ad.is_undefined_primal(original))
    }

    def traced(*given: tuple[jax.Array, jax.Array]) -> T:
        wide = {i: pair[0] for i, pair in zip(pairs, given, strict=True)}
        return rule([wide.get(i, x) for i, x in enumerate(operands)])

    closed, shapes = jax.make_jaxpr(traced, return_shape=True)(*pairs.values())
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars[::2], jaxpr.invars[1::2], strict=True))
    jaxpr = jaxpr.replace(eqns=[with_originals(equation, known) for equation in jaxpr.eqns])
    arguments = [x for pair in pairs.values() for x in pair]
    results = jaxpr_as_fun(ClosedJaxpr(jaxpr, closed.consts))(*arguments)
    tree: T = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return tree


def _jvp(
    flat: Sequence[jax.Array], tangents: Sequence[MaybeZero], *, spec: GemmSpec, widened: Positions
) -> tuple[list[jax.Array], list[jax.Array]]:
    def rule(operands: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        call = functools.partial(gemm_p.bind, spec=spec)
        return autodiff.jvp_through(call, operands, tangents[: len(operands)])

    return _reading_originals(rule, flat, widened)


def _transpose(
    cts: Sequence[MaybeZero], *flat: transpose.MaybeLinear, spec: GemmSpec, widened: Positions
) -> list[Tangent]:
    def rule(operands: list[transpose.MaybeLinear]) -> list[Tangent]:
        return transpose.cotangents(cts, *operands, spec=spec)

    return [*_reading_originals(rule, flat, widened), *[None] * len(widened)]


def _batch(
    axis_data: AxisData,
    given: Sequence[jax.Array],
    mapped: Sequence[Dim],
    *,
    spec: GemmSpec,
    widened: Positions,
) -> tuple[list[jax.Array], list[Dim]]:
    flat, dims, count = list(given), list(mapped), len(given) - len(widened)
    for j, i in enumerate(widened, count):
        pair = (flat[i], flat[j]), (dims[i], dims[j])
        (flat[i], flat[j]), dims[i] = batching_lib.share_dim(axis_data, *pair)
    result_dims: list[Dim] = []

    def rule(operands: list[jax.Array]) -> list[jax.Array]:
        results, result_dims[:] = batching_lib.batch(axis_data, operands, dims[:count], spec=spec)
        return results

    return _reading_originals(rule, flat, widened), result_dims


def _remove_dead_code(used: list[bool], *arguments: Any) -> tuple[list[bool], Equation | None]:
    *liveness, equation = arguments
    plain, originals = without_originals(equation)
    spec, widened = equation.params["spec"], equation.params["widened"]
    if dead_code.needs_steps(spec, used):

        def steps(*flat: jax.Array) -> list[jax.Array]:
            return _reading_originals(lambda x: unfused(*x, spec=spec), flat, widened)

        return dead_code.remove_dead_steps(steps, used, *arguments)
    is_read, remaining = dead_code.remove_dead_code(used, *liveness, plain)
    remaining = None if remaining is None else with_originals(remaining, originals)
    reads_originals = remaining is not None and remaining.primitive is widened_p
    return is_read + [reads_originals] * len(widened), remaining


def _split_for_checkpoint(
    policy: checkpoint.Policy, unknown: Sequence[bool], at_hand: Sequence[bool], equation: Equation
) -> checkpoint.Passes:
    plain, originals = without_originals(equation)
    count = len(plain.invars)
    passes = checkpoint.split_for_checkpoint(policy, unknown, at_hand[:count], plain)
    kept = passes.kept
    if passes.backward is plain:
        kept = kept + checkpoint.not_at_hand(equation.invars[count:], at_hand[count:])
    forward, backward = (
        None if x is None else with_originals(x, originals)
        for x in (passes.forward, passes.backward)
    )
    return passes._replace(forward=forward, backward=backward, kept=kept)


def _run(*flat: jax.Array, spec: GemmSpec, widened: Positions) -> list[jax.Array]:
    return list(gemm_p.bind(*as_read(flat, widened), spec=spec))


@widened_p.def_abstract_eval
def _result_types(*avals: Aval, spec: GemmSpec, widened: Positions) -> list[Aval]:
    return result_types(*as_read(avals, widened), spec=spec)


mlir.register_lowering(widened_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[widened_p] = _jvp
ad.primitive_transposes[widened_p] = _transpose
batching.fancy_primitive_batchers[widened_p] = _batch
partial_eval.dce_rules[widened_p] = _remove_dead_code
partial_eval.partial_eval_jaxpr_custom_rules[widened_p] = _split_for_checkpoint
