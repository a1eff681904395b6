"""Extends the calls of our primitive that a jaxpr already has, and pairs those of a gated layer.

A call may come from a stock product, from a packed layer, or from the caller's own `matmul`. Each
takes in the bias, the activation and the residual that follow it, by the rules of `fusion`. Where
one call's activation is then multiplied by another call on the same input, the two become one gated
call, which stores neither factor.

This is done only on a CPU. On a GPU, another epilogue can mean another and a slower route.
"""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Var

from jax_gemm._src.accelerate.dataflow import Dataflow, IsSkipped, is_same_step
from jax_gemm._src.accelerate.fusion import Growth
from jax_gemm._src.core.aliases import Atom, Aval, Equation
from jax_gemm._src.core.axes import Axes
from jax_gemm._src.core.dtypes import FLOATS
from jax_gemm._src.core.jaxprs import is_move, traced_equation, type_of, types_of
from jax_gemm._src.core.spec import PARAMS, GemmSpec, Operands, flatten
from jax_gemm._src.primitive import widened
from jax_gemm._src.primitive.primitive import gemm_p

# The operands of which a gated call has one for the gate and one for up, and those that they share.
_WEIGHTS = ("b", *PARAMS["b"])
_SHARED = ("a", *PARAMS["a"], "groups")

_zeros_like = jax.jit(jnp.zeros_like)


def _is_layer(equation: Equation, platform: str) -> bool:
    """Whether it is a call on a CPU with one result, whose epilogue works on floats."""
    if equation.primitive not in (gemm_p, widened.widened_p):
        return False
    spec: GemmSpec = equation.params["spec"]
    has_floats = spec.scales_sums or (
        not spec.is_integer and type_of(equation.invars[0]).dtype.kind not in "iub"
    )
    is_forward = len(equation.outvars) == 1 and not (spec.derivative or spec.is_cotangent)
    return has_floats and is_forward and (spec.config.backend or platform) == "cpu"


def _narrows(step: Equation) -> bool:
    before, after = types_of([*step.invars, *step.outvars])
    return bool(before.dtype != after.dtype and after.dtype.itemsize <= before.dtype.itemsize)


class _Call(Growth):
    def __init__(self, flow: Dataflow, index: int) -> None:
        plain, self._originals = widened.without_originals(flow.equations[index])
        super().__init__(flow, index, plain)
        self.spec = plain.params["spec"]
        self._given: Operands = self.spec.operands(plain.invars)
        # Of a gated call, the moves that both factors took, and that its result now takes.
        self._moves: list[Equation] = []
        self._grow()

    @property
    def operands(self) -> Operands:
        return self._given._replace(**{name: (x,) for name, x in self.addends.items()})

    def equations(self) -> list[Equation]:
        call = self.product.replace(
            params={"spec": self.spec}, invars=flatten(self.operands), outvars=[self.result]
        )
        return [*self.preparations, widened.with_originals(call, self._originals), *self._moves]

    def _absorb_transpose(self, index: int) -> bool:
        """The kernels write packed weights' results fast only in the order that the call has."""
        return False

    def way_to_multiplication(self) -> list[int]:
        """The moves of the result, then the `mul` that is its only use. Empty if there is none."""
        way, value = [], self.result
        while (index := self.flow.only_user(value)) is not None:
            equation = self.flow.equations[index]
            way.append(index)
            if not is_move(equation):
                return way if equation.primitive is lax.mul_p else []
            (value,) = equation.outvars
        return []

    def _bias(self) -> tuple[Axes | None, tuple[Atom, ...]]:
        """Without an activation before it, a residual is as good as a bias."""
        if self.spec.residual is None:
            return self.spec.bias, self.operands.bias
        return self.spec.residual, self.operands.residual

    def _as_read(self, atom: Atom) -> Atom:
        return self._originals.get(atom, atom) if isinstance(atom, Var) else atom

    def _weight_types(self) -> list[Aval]:
        weights = flatten(getattr(self._given, name) for name in _WEIGHTS)
        return types_of([*weights, *map(self._as_read, weights)])

    def _is_gate_of(self, up: "_Call") -> bool:
        """Whether one spec describes both products, and their epilogues fit into a gated one."""
        gate, other = self.spec, up.spec
        fits = (
            gate.activation is not None
            and not (gate.gated or other.nonlinear)
            and gate.residual is None
            and None in (other.bias, other.residual)
            and gate.out_dtype.name in FLOATS
            and (gate.product(), gate.formats) == (other.product(), other.formats)
        )
        if not fits or self._weight_types() != up._weight_types():
            return False
        biases = [x._bias() for x in (self, up)]
        kinds = {(axes, type_of(x[0]).update(weak_type=False)) for axes, x in biases if x}
        shared = (flatten(getattr(x._given, name) for name in _SHARED) for x in (self, up))
        return len(kinds) <= 1 and all(map(self.flow.common_source, *shared))

    def _share_input(self, up: "_Call") -> bool:
        """If each rounds the input for itself, their cotangents must still be added in float32."""
        (a,), (other,) = self._given.a, up._given.a
        wide, steps = cast(tuple[Atom, list[Equation]], self.flow.common_source(a, other))
        # A cast through any other dtype has a derivative of its own, which must stay.
        are_floats = all(type_of(x.outvars[0]).dtype.name in FLOATS for x in steps)
        if not (are_floats and any(map(_narrows, steps))):
            return True
        if type_of(wide).dtype != np.float32 or any(wide is x for x in self._given.b + up._given.b):
            return False
        for step in filter(is_move, steps):
            moved = Var(type_of(step.outvars[0]).update(dtype=np.dtype(np.float32)))
            self.preparations.append(step.replace(invars=[wide], outvars=[moved]))
            wide = moved
        self._originals[cast(Var, wide)] = self._as_read(a)
        self._given = self._given._replace(a=(wide,))
        return True

    def _biases(self, up: "_Call") -> tuple[Axes | None, tuple[Atom, ...]]:
        """Zeros stand in for a bias that only one of the two lacks."""
        (gate_axes, of_gate), (up_axes, of_up) = self._bias(), up._bias()
        if len(given := of_gate + of_up) == 1:
            zeros = Var(given[0].aval)
            self.preparations.append(traced_equation(_zeros_like, self.product, given, [zeros]))
            given = (*(of_gate or (zeros,)), *(of_up or (zeros,)))
        return gate_axes if of_gate else up_axes, given

    def absorb_up(self, up: "_Call") -> bool:
        """Becomes the gated call, if it is the gate by which `up` is multiplied."""
        ways = self.way_to_multiplication(), up.way_to_multiplication()
        (*moves, multiplication), (*others, _) = ([self.flow.equations[i] for i in x] for x in ways)
        is_moved_alike = len(moves) == len(others) and all(map(is_same_step, moves, others))
        has_one_type = len(set(types_of([*multiplication.invars, *multiplication.outvars]))) == 1
        if not (is_moved_alike and has_one_type and self._is_gate_of(up) and self._share_input(up)):
            return False

        bias_axes, biases = self._biases(up)
        weights = {name: getattr(self._given, name) + getattr(up._given, name) for name in _WEIGHTS}
        self._given, self.addends = self._given._replace(bias=biases, **weights), {}
        self._originals = up._originals | self._originals
        self.preparations += up.preparations
        self.absorbed = sorted({*self.absorbed, *up.absorbed, *flatten(ways)})
        self.spec = self.spec.replace(gated=True, bias=bias_axes)
        if moves:
            self._moves = [*moves[:-1], moves[-1].replace(outvars=multiplication.outvars)]
        else:
            (self.result,) = multiplication.outvars
            self._grow()
        return True


def extended(jaxpr: Jaxpr, is_skipped: IsSkipped, platform: str) -> list[Equation]:
    """The jaxpr's equations. Those that do not change stay the same objects."""
    layers = [i for i, x in enumerate(jaxpr.eqns) if _is_layer(x, platform) and not is_skipped(x)]
    if not layers:
        return list(jaxpr.eqns)
    flow = Dataflow(jaxpr)
    flow.closed.update(i for i, x in enumerate(jaxpr.eqns) if is_skipped(x))
    calls: list[_Call] = []
    # By the index of a multiplication, the first call that was found to lead to it.
    factors: dict[int, _Call] = {}
    for index in layers:
        call = _Call(flow, index)
        way = call.way_to_multiplication()
        other = factors.setdefault(way[-1], call) if way else call
        if other is not call:
            gate, up = (call, other) if call.spec.activation is not None else (other, call)
            if gate.absorb_up(up):
                calls.remove(other)
                call = gate
        flow.closed.update(call.absorbed)
        calls.append(call)

    replaced: dict[int, list[Equation]] = {}
    for call in calls:
        if len(call.absorbed) > 1:
            replaced |= {i: [] for i in call.absorbed} | {call.absorbed[-1]: call.equations()}
    return flatten(replaced.get(i, [x]) for i, x in enumerate(jaxpr.eqns))
