"""Finds the values that XLA's CPU compiler need not store, because a reduction is near.

It grows a fusion around each reduction, over simple arithmetic and into the dots on either side,
and runs that tile by tile. So attention's scores never exist as a whole. Our call would cut such a
fusion in two. This is a model of that pass, which errs towards seeing a fusion.
"""

import enum
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.core.jaxprs import open_jaxpr
from jax_gemm._src.core.spec import typical_size

_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
_ARITHMETIC = (
    *("abs", "add", "add_any", "div", "max", "min", "mul", "neg", "sub"),
    *("integer_pow", "one_minus_square", "pow", "rsqrt", "sqrt", "square"),
    *("cos", "erf", "exp", "exp2", "expm1", "log", "log1p", "logistic", "sin", "tanh"),
)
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
    """A call has the greatest kind among its equations."""

    FUSIBLE = 0
    REDUCTION = 1
    OTHER = 2


class Surroundings(NamedTuple):
    """The positions of a body's arguments and results that its caller fuses with a reduction."""

    arguments: frozenset[int] = frozenset()
    results: frozenset[int] = frozenset()


class _Summary(NamedTuple):
    kind: _Kind
    fused: Surroundings  # Those that the body itself fuses with one.


_summaries: weakref.WeakKeyDictionary[Any, _Summary] = weakref.WeakKeyDictionary()


def _summary(equation: Any) -> _Summary:
    name = equation.primitive.name
    if name in _REDUCTIONS:
        return _Summary(_Kind.REDUCTION, Surroundings(frozenset({0}), frozenset({0})))
    if name not in _BODIES:
        return _Summary(_Kind.FUSIBLE if name in _FUSIBLE else _Kind.OTHER, Surroundings())
    body = open_jaxpr(equation.params[_BODIES[name]])
    if body not in _summaries:
        inner = Reductions(Dataflow(body), Surroundings())
        fused = Surroundings(
            _positions(list(map(inner.precedes, body.invars))),
            _positions(list(map(inner.follows, body.outvars))),
        )
        kind = max((_summary(x).kind for x in body.eqns), default=_Kind.FUSIBLE)
        _summaries[body] = _Summary(kind, fused)
    return _summaries[body]


def _positions(flags: Sequence[bool]) -> frozenset[int]:
    return frozenset(i for i, flag in enumerate(flags) if flag)


def _is_dot(equation: Any) -> bool:
    return bool(equation.primitive.name == "dot_general")


def elements(atom: Any) -> int:
    return math.prod(map(typical_size, atom.aval.shape))


class Reductions:
    def __init__(self, flow: Dataflow, surroundings: Surroundings) -> None:
        self._flow = flow
        results = (x.outvars[0] for x in flow.equations if _is_dot(x))
        self.largest_product = max(map(elements, results), default=0)
        # The results of the dots inside the fusions that `precedes` has found.
        self.enclosed: set[Any] = set()
        self._fused_results = {
            x for i in surroundings.results if not isinstance(x := flow.results[i], Literal)
        }
        self._reduced = {flow.arguments[i] for i in surroundings.arguments}
        for equation in flow.equations:
            kind, fused = _summary(equation)
            if kind is not _Kind.OTHER and any(map(self.follows, equation.invars)):
                self._reduced.update(equation.outvars)
            self._reduced.update(equation.outvars[i] for i in fused.results)

    def follows(self, atom: Any) -> bool:
        """Whether a value can be computed, for its only user, in a reduction's fusion."""
        return (
            not isinstance(atom, Literal)
            and atom in self._reduced
            and not self._flow.is_shared(atom)
        )

    def is_computed(self, atom: Any) -> bool:
        """Whether arithmetic in this jaxpr makes a value, unlike a weight that is only read."""
        for _ in range(_MAX_STEPS):
            equation = self._flow.any_maker(atom)
            if equation is None or not equation.invars:
                return False
            if equation.primitive.name not in _RESTATEMENTS:
                return equation.primitive.name in (*_ARITHMETIC, "dot_general")
            atom = equation.invars[0]
        return False

    def precedes(self, var: Any) -> bool:
        """Whether all uses of a value can lie in one fusion, with one result and a reduction."""
        flow, has_reduction, dots = self._flow, False, []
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

    def around(self, equation: Any) -> Surroundings:
        """The surroundings of the jaxprs inside an equation."""
        if equation.primitive.name not in _BODIES or _summary(equation).kind is not _Kind.OTHER:
            return Surroundings()
        return Surroundings(
            _positions(list(map(self.follows, equation.invars))),
            _positions(list(map(self.precedes, equation.outvars))),
        )
