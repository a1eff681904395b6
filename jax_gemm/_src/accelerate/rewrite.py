"""Replaces the stock products of a jaxpr, and of the jaxprs inside it, with our calls."""

import re
import weakref
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr

from jax_gemm._src.accelerate import fusion as fusion_lib
from jax_gemm._src.accelerate import selection
from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.accelerate.reductions import Reductions, Surroundings
from jax_gemm._src.backends import scopes as scopes_lib
from jax_gemm._src.backends.reasons import Reason
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.jaxprs import OPAQUE, PRODUCTS, open_jaxpr

Path = tuple[str, ...]


class _Place(NamedTuple):
    """What a jaxpr's rewrite depends on, of the equation that holds it."""

    path: Path = ()
    surroundings: Surroundings = Surroundings()
    in_small_loop: bool = False


class Rewriter:
    def __init__(self, config: Config, platform: str, skip: re.Pattern[str] | None) -> None:
        self._config, self._platform, self._skip = config, platform, skip
        # A jitted function keeps its jaxpr. It is compiled only once if we keep ours too.
        self._done: weakref.WeakKeyDictionary[Any, dict[_Place, Any]] = weakref.WeakKeyDictionary()

    def __call__(self, jaxpr: Any) -> Any:
        return self._parameter(jaxpr, _Place())

    def _parameter(self, value: Any, place: _Place) -> Any:
        """Any parameter of an equation. One in which nothing changes is returned itself."""
        if isinstance(value, tuple | list):
            items = [self._parameter(item, place) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(value, "_make", type(value))(items)
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        done = self._done.setdefault(value, {})
        if place not in done:
            done[place] = self._rewritten(value, place)
        return done[place] or value

    def _path(self, outer: Path, equation: Any) -> Path:
        return () if self._skip is None else outer + scopes_lib.names(equation)

    def _is_skipped(self, outer: Path, equation: Any) -> bool:
        if scopes_lib.noted(equation) is Reason.skipped:  # By an accelerate inside this one.
            return True
        path = self._path(outer, equation)
        # A pattern that matches a scope also leaves alone the scopes inside that one.
        scopes = ("/".join(path[: i + 1]) for i in range(len(path)))
        return self._skip is not None and any(map(self._skip.search, scopes))

    def _inside(self, equation: Any, outer: _Place, reductions: Reductions) -> Any:
        if equation.primitive.name in OPAQUE:
            return equation
        in_small_loop = outer.in_small_loop or selection.is_small_loop(equation)
        place = _Place(self._path(outer.path, equation), reductions.around(equation), in_small_loop)
        params = {name: self._parameter(value, place) for name, value in equation.params.items()}
        is_same = all(params[name] is value for name, value in equation.params.items())
        return equation if is_same else equation.replace(params=params)

    def _replacements(
        self, flow: Dataflow, index: int, place: _Place, reductions: Reductions
    ) -> dict[int, list[Any]]:
        """For a product and each equation that it takes in, those that stand in its place."""
        equation = flow.equations[index]
        reason: Reason | None = Reason.skipped if index in flow.closed else Reason.unusual
        if index not in flow.closed and fusion_lib.is_plain(equation):
            fusion = fusion_lib.Fusion(flow, index, self._config)
            reason = selection.objection(fusion, reductions, place.in_small_loop, self._platform)
            if reason is None:
                fusion.spec = selection.with_near_reduction(fusion, reductions)
                flow.closed.update(fusion.absorbed)
                *earlier, last = fusion.absorbed
                return {i: [] for i in earlier} | {last: fusion.equations()}
        return {index: [scopes_lib.with_note(equation, reason)]}

    def _rewritten(self, given: Any, place: _Place) -> Any:
        jaxpr = open_jaxpr(given)
        flow = Dataflow(jaxpr)
        reductions = Reductions(flow, place.surroundings)
        flow.closed.update(i for i, x in enumerate(jaxpr.eqns) if self._is_skipped(place.path, x))
        replaced: dict[int, list[Any]] = {}
        for index, equation in enumerate(jaxpr.eqns):
            if equation.primitive.name in PRODUCTS:
                replaced |= self._replacements(flow, index, place, reductions)
        equations = [
            new
            for index, old in enumerate(jaxpr.eqns)
            for new in (
                replaced[index] if index in replaced else [self._inside(old, place, reductions)]
            )
        ]
        if list(map(id, equations)) == list(map(id, jaxpr.eqns)):
            return None
        rewritten = jaxpr.replace(eqns=equations)
        return rewritten if jaxpr is given else ClosedJaxpr(rewritten, given.consts)
