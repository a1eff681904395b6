"""Finds the values that XLA's CPU compiler need not store, because a reduction is near.

It grows a fusion around each reduction, over simple arithmetic and into the dots on either side,
and runs that tile by tile. So attention's scores never exist as a whole. Our call would cut such a
fusion in two. This is a model of that pass, which errs towards seeing a fusion.

A value *follows* a reduction if it can be computed at the end of such a fusion, and *precedes* one
if all of its uses lie in one. XLA inlines calls first, so a fusion can cross their boundaries: a
summary tells the caller what a body does, and the surroundings tell the body what its caller does.
"""

import enum
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from jax.extend.core import Jaxpr, Literal, Var

from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.core.aliases import Atom, Equation
from jax_gemm._src.core.jaxprs import elements, open_jaxpr

_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
_ARITHMETIC = (
    *("abs", "add", "add_any", "div", "max", "min", "mul", "neg", "sub"),
    *("integer_pow", "one_minus_square", "pow", "rsqrt", "sqrt", "square"),
    *("cos", "erf", "exp", "exp2", "expm1", "log", "log1p", "logistic", "sin", "tanh"),
)
# These only move, repeat, cast or name values.
_RESTATEMENTS = (
    *("broadcast_in_dim", "convert_element_type", "iota", "reshape", "squeeze", "transpose"),
    *("copy", "name", "pvary", "reshard", "stop_gradient"),
)
_FUSIBLE = frozenset(_ARITHMETIC + _RESTATEMENTS)
# XLA inlines these calls. Each has its body under this name.
_BODIES = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "shard_map": "jaxpr",
}
# A fusion is followed for so many equations, which keeps the search linear in the program.
_MAX_STEPS = 48


class _Kind(enum.IntEnum):
    """What an equation is to a fusion. A call has the greatest kind among its equations."""

    FUSIBLE = 0
    REDUCTION = 1
    OTHER = 2  # It ends the fusion.


class Surroundings(NamedTuple):
    """The positions of a body's arguments and results that its caller fuses with a reduction."""

    arguments: frozenset[int] = frozenset()
    results: frozenset[int] = frozenset()


class _Summary(NamedTuple):
    kind: _Kind
    fused: Surroundings  # The arguments and results that the equation itself fuses with one.


_summaries: weakref.WeakKeyDictionary[Jaxpr, _Summary] = weakref.WeakKeyDictionary()


def _summary(equation: Equation) -> _Summary:
    name = equation.primitive.name
    if name in _REDUCTIONS:
        return _Summary(_Kind.REDUCTION, Surroundings(frozenset({0}), frozenset({0})))
    if name not in _BODIES:
        return _Summary(_Kind.FUSIBLE if name in _FUSIBLE else _Kind.OTHER, Surroundings())
    body = open_jaxpr(equation.params[_BODIES[name]])
    if body not in _summaries:
        inner = Reductions(Dataflow(body), Surroundings())
        fused = Surroundings(
            arguments=_positions(map(inner.precedes, body.invars)),
            results=_positions(map(inner.follows, body.outvars)),
        )
        kind = max((_summary(x).kind for x in body.eqns), default=_Kind.FUSIBLE)
        _summaries[body] = _Summary(kind, fused)
    return _summaries[body]


def _positions(flags: Iterable[bool]) -> frozenset[int]:
    return frozenset(i for i, flag in enumerate(flags) if flag)


def _is_dot(equation: Equation) -> bool:
    return equation.primitive.name == "dot_general"


class Reductions:
    """Where the values of one jaxpr lie in relation to its reductions."""

    def __init__(self, flow: Dataflow, surroundings: Surroundings) -> None:
        self._flow = flow
        results = (x.outvars[0] for x in flow.equations if _is_dot(x))
        self.largest_product = max(map(elements, results), default=0)
        # The results of the dots inside the fusions that `precedes` has found.
        self.enclosed: set[Var] = set()
        self._fused_results = {
            x for i in surroundings.results if not isinstance(x := flow.results[i], Literal)
        }
        # The values that a reduction gives, directly or through simple arithmetic.
        self._reduced = {flow.arguments[i] for i in surroundings.arguments}
        for equation in flow.equations:
            kind, fused = _summary(equation)
            if kind is not _Kind.OTHER and any(map(self.follows, equation.invars)):
                self._reduced.update(equation.outvars)
            self._reduced.update(equation.outvars[i] for i in fused.results)

    def follows(self, atom: Atom) -> bool:
        """Whether a value can be computed, for its only user, in a reduction's fusion."""
        return (
            not isinstance(atom, Literal)
            and atom in self._reduced
            and not self._flow.is_shared(atom)
        )

    def is_computed(self, atom: Atom) -> bool:
        """Whether arithmetic in this jaxpr makes a value, unlike a weight that is only read."""
        for _ in range(_MAX_STEPS):
            equation = self._flow.any_maker(atom)
            if equation is None or not equation.invars:
                return False
            if equation.primitive.name not in _RESTATEMENTS:
                return equation.primitive.name in (*_ARITHMETIC, "dot_general")
            atom = equation.invars[0]
        return False

    def precedes(self, var: Var) -> bool:
        """Whether all uses of a value can lie in one fusion, with one result and a reduction."""
        flow, has_reduction, dots = self._flow, False, []
        # The equations that the fusion has yet to take in, and the values that it has made since
        # it last narrowed to a single equation.
        waiting, last = sorted(set(flow.users(var))), [var]
        for _ in range(_MAX_STEPS):
            if not waiting:
                break
            index = waiting.pop(0)
            if index == len(flow.equations):
                return len(last) == 1 and last[0] in self._fused_results
            equation = flow.equations[index]
            kind, fused = _summary(equation)
            # Past any other dot, the value is no longer what takes the memory.
            if _is_dot(equation) and (waiting or elements(equation.outvars[0]) > elements(var)):
                dots.append(equation.outvars[0])
            elif kind is _Kind.OTHER:
                arguments = [equation.invars[i] for i in fused.arguments]
                return not waiting and any(x is y for x in arguments for y in last)
            has_reduction |= kind is _Kind.REDUCTION or any(map(self.follows, equation.invars))
            if has_reduction and not waiting:
                self.enclosed.update(dots)
                return True
            last = last + equation.outvars if waiting else equation.outvars
            waiting = sorted({*waiting, *(i for x in equation.outvars for i in flow.users(x))})
        return False

    def around(self, equation: Equation) -> Surroundings:
        """The surroundings of the jaxprs inside an equation."""
        if equation.primitive.name not in _BODIES or _summary(equation).kind is not _Kind.OTHER:
            return Surroundings()
        return Surroundings(
            arguments=_positions(map(self.follows, equation.invars)),
            results=_positions(map(self.precedes, equation.outvars)),
        )
