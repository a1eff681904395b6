"""Reads a jaxpr: what makes and what uses each value, and which activation follows it.

A fusion may take in an equation only if nothing else needs the values that it would no longer
store. A jaxpr lists only each equation's inputs, so this module indexes it in both directions.
"""

import collections
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from jax.extend.core import Jaxpr, Literal, Var

from jax_gemm._src.accelerate import formulas as formulas_lib
from jax_gemm._src.core.activation import Fused
from jax_gemm._src.core.aliases import Atom, Equation
from jax_gemm._src.core.jaxprs import is_move, type_of

# Whether `accelerate` must leave an equation alone.
IsSkipped = Callable[[Equation], bool]


class FoundActivation(NamedTuple):
    activation: Fused
    equations: list[int]


def is_same_step(first: Equation, second: Equation) -> bool:
    """Whether both cast or move their operands, and in the same way."""
    is_step = is_move(first) or first.primitive.name == "convert_element_type"
    return is_step and first.primitive is second.primitive and first.params == second.params


class Dataflow:
    """The uses in one jaxpr, without those inside it. An equation is known by its index."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.arguments, self.equations, self.results = jaxpr.invars, jaxpr.eqns, jaxpr.outvars
        # The equations that no call may take in, because another has or because they are skipped.
        self.closed: set[int] = set()
        self._makers = {var: i for i, x in enumerate(jaxpr.eqns) for var in x.outvars}
        self._users: dict[Var, list[int]] = collections.defaultdict(list)
        # The jaxpr's own results count as a use after the last equation.
        for index, atoms in enumerate([*(x.invars for x in jaxpr.eqns), jaxpr.outvars]):
            for atom in atoms:
                if not isinstance(atom, Literal):
                    self._users[atom].append(index)

    def maker(self, atom: Atom, name: str) -> Equation | None:
        """The equation that makes a value, if its primitive has this name and it is not closed."""
        index = self.open_maker(atom)
        if index is None or self.equations[index].primitive.name != name:
            return None
        return self.equations[index]

    def open_maker(self, atom: Atom) -> int | None:
        """The equation that makes a value, unless there is none or it is closed."""
        index = None if isinstance(atom, Literal) else self._makers.get(atom)
        return None if index in self.closed else index

    def any_maker(self, atom: Atom) -> Equation | None:
        """The equation that makes a value, unless that is a literal or an argument."""
        index = None if isinstance(atom, Literal) else self._makers.get(atom)
        return None if index is None else self.equations[index]

    def common_source(self, x: Atom, y: Atom) -> tuple[Atom, list[Equation]] | None:
        """The one value of which x and y are the same casts and moves, and x's steps from it.

        Each layer of a model casts and reshapes its own input, even if it shares it with another.
        """
        steps: list[Equation] = []
        while x is not y:
            of_x, of_y = self.any_maker(x), self.any_maker(y)
            if of_x is None or of_y is None or not is_same_step(of_x, of_y):
                return None
            steps.insert(0, of_x)
            x, y = of_x.invars[0], of_y.invars[0]
        return x, steps

    def users(self, var: Var) -> list[int]:
        return self._users[var]

    def dependents(self, variables: Iterable[Var], end: int, but: Container[int] = ()) -> set[int]:
        """The equations up to `end` that need any of the variables, except through `but`."""
        found: set[int] = set()
        waiting = list(variables)
        while waiting:
            for user in self.users(waiting.pop()):
                if user <= end and user not in found and user not in but:
                    found.add(user)
                    waiting += self.equations[user].outvars
        return found

    def is_shared(self, var: Var) -> bool:
        return len(self._users[var]) > 1

    def only_user(self, var: Var) -> int | None:
        """The equation that uses a value, if that is its only use and is not closed."""
        users = self._users[var]
        is_free = len(users) == 1 and users[0] < len(self.equations) and users[0] not in self.closed
        return users[0] if is_free else None

    def _steps_from(self, z: Var) -> Iterator[tuple[int, formulas_lib.Step]]:
        """Yields the equations that follow z, for as long as each is a step of an activation."""
        formulas = formulas_lib.formulas(type_of(z).dtype)
        known: dict[Var, formulas_lib.Step] = {z: formulas_lib.INPUT}

        def read(atom: Atom, casts: int = 2) -> formulas_lib.Step | None:
            # Inside shard_map, constants come through casts.
            cast = self.maker(atom, "pvary") or self.maker(atom, "convert_element_type")
            if cast is not None and casts > 0:
                inner = read(cast.invars[0], casts - 1)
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

    def activation(self, z: Var) -> FoundActivation | None:
        """The activation of z, if nothing else uses z or any of the activation's inner steps."""
        dtype = type_of(z).dtype
        if dtype.kind == "c":
            return None
        activations = formulas_lib.formulas(dtype).activations
        indices, uses = [], set(self._users[z])
        for index, step in self._steps_from(z):
            indices.append(index)
            result = self.equations[index].outvars[0]
            if step in activations and uses <= set(indices):
                # A cast among the steps may have made the value vary over more mesh axes.
                keeps_type = result.aval == z.aval
                return FoundActivation(activations[step], indices) if keeps_type else None
            uses |= set(self._users[result])
        return None
