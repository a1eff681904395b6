"""Replaces the stock products of a jaxpr, and of the jaxprs inside it, with our calls.

For each product in turn, `fusion` works out the call and `selection` decides whether to use it. If
the program dequantises the weights, `stored_fusion` first offers a call that reads them as stored.
A product that stays gets a note of the reason, which `explain` reports. Every other equation is
kept, but the jaxprs among its parameters are rewritten too. So `jit`, control flow and `shard_map`
need no rules of their own. Then `extension` goes over all our calls, new and old, and pairs those
of gated layers. On a CPU, `joining` last makes one call of several, and of the steps before them.

JAX's caches know a jaxpr by its identity. So whatever does not change stays the same object, and
the same jaxpr in the same place always gives the same rewritten one.
"""

import functools
import re
import weakref
from typing import NamedTuple, cast

from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params

from jax_gemm._src.accelerate import (
    extension,
    inlining,
    selection,
    stored_fusion,
    stored_selection,
    training,
)
from jax_gemm._src.accelerate import fusion as fusion_lib
from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.accelerate.joining import groups, stacks
from jax_gemm._src.accelerate.loops import Loop
from jax_gemm._src.accelerate.reductions import Reductions, Surroundings
from jax_gemm._src.backends import scopes as scopes_lib
from jax_gemm._src.backends.reasons import Reason
from jax_gemm._src.core.aliases import Equation
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.jaxprs import OPAQUE, PRODUCTS, open_jaxpr
from jax_gemm._src.core.recipes import RecipeName

AnyJaxpr = Jaxpr | ClosedJaxpr
# The names of the scopes around an equation, outermost first.
Path = tuple[str, ...]


class _Place(NamedTuple):
    """Where a jaxpr lies in the whole program, as far as its rewrite depends on that."""

    path: Path = ()
    surroundings: Surroundings = Surroundings()
    loop: Loop = Loop()


def _replace(flow: Dataflow, old: list[int], new: list[Equation]) -> dict[int, list[Equation]]:
    """The new equations take the place of the last old one."""
    flow.closed.update(old)
    return {index: [] for index in old} | {old[-1]: new}


class Rewriter:
    def __init__(
        self, config: Config, platform: str, skip: re.Pattern[str] | None, recipe: RecipeName | None
    ) -> None:
        self._config, self._platform, self._skip, self._recipe = config, platform, skip, recipe
        # None stands for a jaxpr that did not change, which as a value would keep its key alive.
        self._done: weakref.WeakKeyDictionary[AnyJaxpr, dict[_Place, AnyJaxpr | None]] = (
            weakref.WeakKeyDictionary()
        )

    def __call__(self, jaxpr: ClosedJaxpr) -> ClosedJaxpr:
        return cast(ClosedJaxpr, self._parameter(jaxpr, _Place()))

    def _parameter(self, value: object, place: _Place) -> object:
        """Rewrites the jaxprs in an equation's parameter. If none changes, it returns `value`."""
        if isinstance(value, tuple | list):
            items = [self._parameter(item, place) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            rebuild = getattr(value, "_make", type(value))  # A named tuple has `_make`.
            return rebuild(items)
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        done = self._done.setdefault(value, {})
        if place not in done:
            done[place] = self._rewritten(value, place)
        return done[place] or value

    def _path(self, outer: Path, equation: Equation) -> Path:
        """Without `skip` it is empty, so that all the calls of one function share a rewrite."""
        return () if self._skip is None else outer + scopes_lib.names(equation)

    def _is_skipped(self, outer: Path, equation: Equation) -> bool:
        if scopes_lib.noted(equation) is Reason.skipped:  # By an accelerate inside this one.
            return True
        path = self._path(outer, equation)
        # A pattern that matches a scope also leaves alone the scopes inside that one.
        scopes = ("/".join(path[: i + 1]) for i in range(len(path)))
        return self._skip is not None and any(map(self._skip.search, scopes))

    def _holds_skipped(self, outer: Path, equation: Equation) -> bool:
        """Whether it is skipped, or anything inside it is."""
        bodies = jaxprs_in_params(equation.params) if self._skip else ()
        return self._is_skipped(outer, equation) or any(
            self._holds_skipped(self._path(outer, equation), x)
            for body in bodies
            for x in body.eqns
        )

    def _inside(
        self, flow: Dataflow, equation: Equation, outer: _Place, reductions: Reductions
    ) -> Equation:
        """Returns the equation with the jaxprs inside it rewritten."""
        if equation.primitive.name in OPAQUE:
            return equation
        loop = outer.loop.inside(flow, equation)
        place = _Place(self._path(outer.path, equation), reductions.around(equation), loop)
        params = {name: self._parameter(value, place) for name, value in equation.params.items()}
        is_same = all(params[name] is value for name, value in equation.params.items())
        return equation if is_same else equation.replace(params=params)

    def _replacements(
        self, flow: Dataflow, index: int, place: _Place, reductions: Reductions
    ) -> dict[int, list[Equation]]:
        """Maps a product, and each equation that its call takes in, to the new equations there."""
        equation = flow.equations[index]
        if index in flow.closed or not fusion_lib.is_plain(equation):
            reason = Reason.skipped if index in flow.closed else Reason.unusual
            return {index: [scopes_lib.with_note(equation, reason)]}

        fusion = fusion_lib.Fusion(flow, index, self._config)
        fusion.spec = selection.with_near_reduction(fusion, reductions)
        why_decoded = None
        if (stored := stored_fusion.find(flow, fusion)) is not None:
            why_decoded = stored_selection.objection(stored, reductions, place.loop, self._platform)
            if why_decoded is None:
                return _replace(flow, [*stored.unused(), *fusion.absorbed], stored.equations())
        if self._recipe and stored is None and (recipe := training.recipe_of(fusion, self._recipe)):
            fusion.spec = fusion.spec.replace(recipe=recipe)
        elif why_left := selection.objection(fusion, reductions, place.loop, self._platform):
            return {index: [scopes_lib.with_note(equation, why_decoded or why_left)]}
        *preparations, call = fusion.equations()
        call = scopes_lib.with_note(call, why_decoded)
        return _replace(flow, fusion.absorbed, [*preparations, call])

    def _rewritten(self, given: AnyJaxpr, place: _Place) -> AnyJaxpr | None:
        """Returns a new jaxpr of the same kind, or None if no equation changes."""
        original = open_jaxpr(given)
        jaxpr = inlining.opened(original)
        flow = Dataflow(jaxpr)
        reductions = Reductions(flow, place.surroundings)
        flow.closed.update(i for i, x in enumerate(jaxpr.eqns) if self._is_skipped(place.path, x))
        replaced: dict[int, list[Equation]] = {}
        for index, equation in enumerate(jaxpr.eqns):
            if equation.primitive.name in PRODUCTS:
                replaced |= self._replacements(flow, index, place, reductions)
        equations: list[Equation] = []
        for index, equation in enumerate(jaxpr.eqns):
            if index in replaced:
                equations += replaced[index]
            else:
                equations.append(self._inside(flow, equation, place, reductions))
        is_skipped = functools.partial(self._is_skipped, place.path)
        equations = extension.extended(jaxpr.replace(eqns=equations), is_skipped, self._platform)
        rewritten: Jaxpr = jaxpr.replace(eqns=equations)
        if self._platform == "cpu":
            holds_skipped = functools.partial(self._holds_skipped, place.path)
            rewritten = groups.joined(rewritten, place.surroundings, holds_skipped)
            rewritten = stacks.read_in_place(rewritten, is_skipped)
        if list(map(id, rewritten.eqns)) == list(map(id, jaxpr.eqns)):
            return None
        if original is given:
            return rewritten
        return ClosedJaxpr(rewritten, cast(ClosedJaxpr, given).consts)
