"""Carries a function's results out of a trace, with the arrays in objects that are not pytrees."""

import collections
import copy
import gc
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jax_gemm._src.core.aliases import PyTree

# What a module, a class or a stack frame refers to is no part of a result.
_NOT_ENTERED = (jax.Array, jax.core.Tracer, type, types.ModuleType, types.FrameType)


def _parts(x: object) -> Iterable[object]:
    if isinstance(x, types.FunctionType):
        return (x.__closure__, x.__defaults__, x.__kwdefaults__)
    return () if isinstance(x, _NOT_ENTERED) else gc.get_referents(x)


class _Objects:
    """All that can be reached from some objects, by id."""

    def __init__(self, roots: Sequence[object]) -> None:
        self.found = {id(x): x for x in roots}
        self._holders: dict[int, list[int]] = collections.defaultdict(list)
        waiting = list(roots)
        while waiting:
            holder = waiting.pop()
            for part in _parts(holder):
                self._holders[id(part)].append(id(holder))
                if id(part) not in self.found:
                    self.found[id(part)] = part
                    waiting.append(part)

    def tracers(self) -> list[object]:
        return [x for x in self.found.values() if isinstance(x, jax.core.Tracer)]

    def holding(self, ids: Iterable[int]) -> set[int]:
        """These, and every object from which one of them can be reached."""
        holding = set(ids)
        waiting = list(holding)
        while waiting:
            new = set(self._holders[waiting.pop()]) - holding
            holding |= new
            waiting += new
        return holding


def _with_values(
    leaves: list[object], objects: _Objects, values: dict[int, object]
) -> list[object]:
    """Copies just the objects that lead to a dead tracer, with its value in its place."""
    stale = objects.holding(values)
    replacements = {key: x for key, x in objects.found.items() if key not in stale} | values
    copies = []
    for leaf in leaves:
        problem = TypeError(
            f"accelerate: the function returns a {type(leaf).__name__} that holds a computed "
            "array where a copy cannot replace it, such as in a closure. Return the array itself, "
            "or make its holder a pytree, as jax.tree_util.Partial and register_dataclass do."
        )
        try:
            copies.append(copy.deepcopy(leaf, replacements))
        except Exception as error:
            raise problem from error
        if id(leaf) in stale and any(id(x) in values for x in _Objects(copies[-1:]).tracers()):
            raise problem
    return copies


def arrays_in(result: PyTree) -> list[object]:
    """Those of a pytree's leaves, and the tracers inside its other leaves."""
    leaves = jax.tree.leaves(result)
    others = [x for x in leaves if not isinstance(x, jax.Array)]
    return [*(x for x in leaves if isinstance(x, jax.Array)), *_Objects(others).tracers()]


def through_jaxpr(
    evaluate: Callable[[ClosedJaxpr], Sequence[object]], call: Callable[[], PyTree]
) -> PyTree:
    """Equals `call()`, whose arrays `evaluate` computes from its closed jaxpr."""
    traced: list[Any] = []

    def arrays() -> tuple[list[jax.Array], list[object]]:
        leaves, tree = jax.tree.flatten(call())
        is_array = [isinstance(x, jax.Array) for x in leaves]
        others = [x for x in leaves if not isinstance(x, jax.Array)]
        objects = _Objects(others)
        traced[:] = tree, is_array, others, objects
        return [x for x in leaves if isinstance(x, jax.Array)], objects.tracers()

    results = evaluate(jax.make_jaxpr(arrays)())
    tree, is_array, others, objects = traced
    hidden = zip(objects.tracers(), results[sum(is_array) :], strict=True)
    # A tracer of the caller's own trace comes back as itself, and is still alive.
    if values := {id(old): new for old, new in hidden if new is not old}:
        others = _with_values(others, objects, values)
    sources = {True: iter(results), False: iter(others)}
    return tree.unflatten([next(sources[kind]) for kind in is_array])
