"""Reads a jaxpr: who makes and who uses a value, and which activation follows it."""

import collections
from collections.abc import Iterator
from typing import Any

from jax.extend.core import Literal

from jax_gemm._src.accelerate import formulas as formulas_lib
from jax_gemm._src.core.activation import Fused


class Dataflow:
    """Equations go by their index."""

    def __init__(self, jaxpr: Any) -> None:
        self.arguments, self.equations, self.results = jaxpr.invars, jaxpr.eqns, jaxpr.outvars
        # Those that no call may take in: another has replaced them, or they are to be left alone.
        self.closed: set[int] = set()
        self._makers = {var: i for i, x in enumerate(jaxpr.eqns) for var in x.outvars}
        self._users: dict[Any, list[int]] = collections.defaultdict(list)
        # The jaxpr's own results count as a use after the last equation.
        for index, atoms in enumerate([*(x.invars for x in jaxpr.eqns), jaxpr.outvars]):
            for atom in atoms:
                if not isinstance(atom, Literal):
                    self._users[atom].append(index)

    def maker(self, atom: Any, name: str) -> Any:
        """The equation that makes a value, if it has this primitive and is still open."""
        index = None if isinstance(atom, Literal) else self._makers.get(atom)
        if index is None or index in self.closed or self.equations[index].primitive.name != name:
            return None
        return self.equations[index]

    def any_maker(self, atom: Any) -> Any:
        index = None if isinstance(atom, Literal) else self._makers.get(atom)
        return None if index is None else self.equations[index]

    def users(self, var: Any) -> list[int]:
        return self._users[var]

    def is_shared(self, var: Any) -> bool:
        return len(self._users[var]) > 1

    def only_user(self, var: Any) -> int | None:
        users = self._users[var]
        is_free = len(users) == 1 and users[0] < len(self.equations) and users[0] not in self.closed
        return users[0] if is_free else None

    def _steps_from(self, z: Any) -> Iterator[tuple[int, formulas_lib.Step]]:
        """In order, the equations that follow z, for as long as each is an activation's step."""
        formulas = formulas_lib.formulas(z.aval.dtype)
        known: dict[Any, formulas_lib.Step] = {z: formulas_lib.INPUT}

        def read(atom: Any, casts: int = 2) -> formulas_lib.Step | None:
            # Inside shard_map, constants come through casts.
            cast = self.maker(atom, "pvary") or self.maker(atom, "convert_element_type")
            inner = read(cast.invars[0], casts - 1) if cast and casts else None
            if isinstance(inner, formulas_lib.Constant):
                return formulas.step(cast, [inner])
            return formulas_lib.read(atom, known)

        waiting = set(self._users[z])
        while waiting and len(known) <= formulas_lib.MAX_STEPS:
            index = min(waiting)
            if index == len(self.equations) or index in self.closed:
                return
            equation = self.equations[index]
            if (step := formulas.step(equation, list(map(read, equation.invars)))) is None:
                return
            known[equation.outvars[0]] = step
            yield index, step
            waiting = waiting - {index} | set(self._users[equation.outvars[0]])

    def activation(self, z: Any) -> tuple[Fused, list[int]] | None:
        """The activation of z, and its equations, if nothing else uses z or any of their steps."""
        if z.aval.dtype.kind == "c":
            return None
        activations = formulas_lib.formulas(z.aval.dtype).activations
        indices, uses = [], set(self._users[z])
        for index, step in self._steps_from(z):
            indices.append(index)
            result = self.equations[index].outvars[0]
            if step in activations and uses <= set(indices):
                # A cast among the steps may have made the value vary over more mesh axes.
                return (activations[step], indices) if result.aval == z.aval else None
            uses |= set(self._users[result])
        return None
