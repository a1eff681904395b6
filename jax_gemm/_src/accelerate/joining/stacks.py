"""Lets our calls read their slice of a stack of weights in place.

XLA copies each slice that it hands to a custom call, and with few rows that takes longer than the
product. So the call also gets the stack and the index. The slice stays in the jaxpr, where
transformations find it, and XLA removes it as dead code.

A `scan` slices its stacked operands itself. It is traced again, with those stacks as constants too,
and with the index of the step.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxpr_as_fun

from jax_gemm._src.accelerate import inlining
from jax_gemm._src.accelerate.dataflow import Dataflow, IsSkipped
from jax_gemm._src.accelerate.joining import slices
from jax_gemm._src.accelerate.joining.slices import Slice
from jax_gemm._src.backends import joint
from jax_gemm._src.core.aliases import Atom, Equation
from jax_gemm._src.core.jaxprs import open_jaxpr, scan_parts, traced_equation, type_of

_INDEX = jax.core.ShapedArray((), np.dtype(np.int32))
# XLA stores the whole results of these.
_STORING = ("dynamic_update_slice", "scatter", "scan", "while")
# The parameters of a call that may have an entry for each operand.
_FOR_EACH_OPERAND = ("in_shardings", "in_layouts", "donated_invars", "prevent_cse")


def _body(equation: Equation) -> Jaxpr | None:
    """That of a call which XLA inlines, with nothing between the operands and the body."""
    is_checkpoint = equation.primitive.name in ("remat2", "checkpoint")
    if is_checkpoint and not (equation.params["differentiated"] or equation.effects):
        return open_jaxpr(equation.params["jaxpr"])
    return inlining.plain_body(equation)


def _weight_arguments(body: Jaxpr) -> list[int]:
    """The positions of the arguments that some call in a body could read from a stack."""
    flow = Dataflow(body)
    weights = (x.invars[i] for x in body.eqns for i in _weight_positions(x))
    found = {id(slices.unshaped(flow, atom)) for atom in weights}
    return [i for i, x in enumerate(body.invars) if id(x) in found]


def _weight_positions(equation: Equation) -> Sequence[int]:
    if (body := _body(equation)) is not None:
        return _weight_arguments(body)
    return joint.weight_positions(equation)


@jax.jit
def _clamped_to_int32(index: jax.Array) -> jax.Array:
    most = min(jnp.iinfo(index.dtype).max, jnp.iinfo(np.int32).max)
    return jnp.clip(index, index.dtype.type(0), index.dtype.type(most)).astype(np.int32)


class _Entered(NamedTuple):
    """A body that has new last arguments: a stack and an index for some of the others."""

    body: Jaxpr
    operands: list[Atom]


def _entered(body: Jaxpr, stacks: Mapping[int, tuple[Atom, Atom]]) -> _Entered:
    operands = [x for pair in stacks.values() for x in pair]
    added = [Var(x.aval) for x in operands]
    given = {body.invars[i]: Slice(*added[2 * n : 2 * n + 2]) for n, i in enumerate(stacks)}
    extended = body.replace(invars=[*body.invars, *added])
    return _Entered(_Reader(extended, given).rewritten(lambda _: False), operands)


def _call_with_stacks(call: Equation, stacks: Mapping[int, tuple[Atom, Atom]]) -> Equation:
    old = call.params["jaxpr"]
    body, operands = _entered(open_jaxpr(old), stacks)
    params = {**call.params, "jaxpr": body if isinstance(old, Jaxpr) else ClosedJaxpr(body, ())}
    for name in _FOR_EACH_OPERAND:
        if isinstance(entries := params.get(name), tuple):
            # The flags are off for the new operands. No other entry of such a call specifies much.
            entry = False if isinstance(entries[0], bool) else entries[0]
            params[name] = (*entries, *[entry] * len(operands))
    result: Equation = call.replace(params=params, invars=[*call.invars, *operands])
    return result


def _can_trace_again(scan: Equation) -> bool:
    """`traced_equation` takes only a function of arrays that returns none of its arguments."""
    closed, length = scan.params["jaxpr"], scan.params["length"]
    body = open_jaxpr(closed)
    return (
        not (scan.effects or closed.consts or jax.export.is_symbolic_dim(length))
        and length > 1
        and all(isinstance(x.aval, jax.core.ShapedArray) for x in (*body.invars, *body.outvars))
        and set(map(id, body.invars)).isdisjoint(map(id, body.outvars))
    )


def _scan_with_stacks(scan: Equation) -> Equation:
    params, parts = scan.params, scan_parts(scan)
    old = open_jaxpr(params["jaxpr"])
    positions = [i for i in _weight_arguments(old) if i in parts.stacked]
    if not positions or not _can_trace_again(scan):
        return scan
    body, _ = _entered(old, {i: (scan.invars[i], Var(_INDEX)) for i in positions})
    run_body = jaxpr_as_fun(ClosedJaxpr(body, ()))

    def scan_over_stacks(*flat: jax.Array) -> list[jax.Array]:
        constants, carry, stacked = ([flat[i] for i in part] for part in parts)
        # Otherwise the backward pass would carry a second cotangent of each stack.
        wholes = [lax.stop_gradient(flat[i]) for i in positions]

        def step(
            carry: list[jax.Array], numbered: tuple[jax.Array, list[jax.Array]]
        ) -> tuple[list[jax.Array], list[jax.Array]]:
            index, layer = numbered
            results = run_body(*constants, *carry, *layer, *(x for w in wholes for x in (w, index)))
            return results[: len(carry)], results[len(carry) :]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        numbers = lax.iota(np.int32, params["length"])
        carry, results = lax.scan(step, carry, (numbers, stacked), **options)
        return [*carry, *results]

    return traced_equation(jax.jit(scan_over_stacks), scan, scan.invars, scan.outvars)


class _Reader:
    def __init__(self, jaxpr: Jaxpr, given: Mapping[Var, Slice]) -> None:
        """`given` has the arguments that are slices of other arguments."""
        self._jaxpr, self._flow, self._given = jaxpr, Dataflow(jaxpr), given
        self._equations: list[Equation] = []

    def _is_left_alone(self, stack: Var, reader: int) -> bool:
        """Whether no use can update the stack in place before this equation has read it.

        XLA would otherwise copy the whole stack.
        """
        flow, end = self._flow, len(self._flow.equations)
        chain = {x for x in slices.shapings(flow, stack) if isinstance(x, Var)}
        users = {i: flow.equations[i] for x in chain for i in flow.users(x) if i < end}
        others = {
            i
            for i, x in users.items()
            if x.primitive.name not in slices.SLICINGS and chain.isdisjoint(x.outvars)
        }
        return not others or others <= flow.dependents(flow.equations[reader].outvars, max(others))

    def _is_stored_anyway(self, stack: Var, reader: int) -> bool:
        """XLA computes only the slices of any other array, or frees it once it has those."""
        maker = self._flow.any_maker(slices.unshaped(self._flow, stack))
        is_needed_later = max(self._flow.users(stack)) > reader
        return maker is None or (maker.primitive.name in _STORING and is_needed_later)

    def _slice(self, atom: Atom, reader: int) -> Slice | None:
        source = slices.unshaped(self._flow, atom)
        if isinstance(source, Var) and source in self._given:
            return self._given[source]
        found = slices.find(self._flow, source)
        if found is None or not isinstance(found.stack, Var):
            return None
        checks = self._is_stored_anyway, self._is_left_alone
        return found if all(check(found.stack, reader) for check in checks) else None

    def _as_int32(self, index: Atom | int, like: Equation) -> Atom:
        if isinstance(index, int):
            return Literal(np.int32(index), _INDEX)
        if type_of(index).dtype == np.int32:
            return index
        narrow = Var(type_of(index).update(dtype=np.dtype(np.int32), weak_type=False))
        self._equations.append(traced_equation(_clamped_to_int32, like, [index], [narrow]))
        return narrow

    def _with_stacks(self, equation: Equation, position: int) -> Equation:
        if equation.primitive.name == "scan":
            return _scan_with_stacks(equation)
        found = {i: self._slice(x, position) for i, x in enumerate(equation.invars)}
        if not any(found.values()):
            return equation
        stacks = {
            i: (x.stack, self._as_int32(x.number, equation))
            for i in _weight_positions(equation)
            if (x := found[i]) is not None
        }
        if not stacks:
            return equation
        if _body(equation) is not None:
            return _call_with_stacks(equation, stacks)
        return joint.reading_stacks(equation, stacks)

    def rewritten(self, is_skipped: IsSkipped) -> Jaxpr:
        for position, old in enumerate(self._jaxpr.eqns):
            new = old if is_skipped(old) else self._with_stacks(old, position)
            self._equations.append(new)
        result: Jaxpr = self._jaxpr.replace(eqns=self._equations)
        return result


def read_in_place(jaxpr: Jaxpr, is_skipped: IsSkipped) -> Jaxpr:
    """The equations that do not change stay the same objects."""
    return _Reader(jaxpr, {}).rewritten(is_skipped)
