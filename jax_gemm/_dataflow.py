"""Reads a jaxpr: who makes and who uses a value, and which activation follows it."""

import collections
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from jax_gemm._activation import Clamp, Fused

_ACTIVATIONS: tuple[tuple[Fused, Any], ...] = (
    ("relu", jax.nn.relu),
    ("gelu", jax.nn.gelu),
    ("gelu_erf", functools.partial(jax.nn.gelu, approximate=False)),
    ("silu", jax.nn.silu),
    (Clamp(0, 6), jax.nn.relu6),
)
# None of those has more equations, even with a cast of each constant inside shard_map.
_MAX_STEPS = 16

_IDENTITIES = ("copy", "pvary")
# What an activation's equations may differ in.
_IGNORED_PARAMS = ("sharding", "weak_type")


class _Constant(NamedTuple):
    dtype: str
    data: bytes


def _constant(value: Any, dtype: Any) -> _Constant:
    return _Constant(dtype.name, np.asarray(value, dtype).tobytes())


def _known(atom: Any, known: dict[Any, Any]) -> Any:
    aval = atom.aval
    return _constant(atom.val, aval.dtype) if isinstance(atom, Literal) else known.get(atom)


def open_jaxpr(jaxpr: Any) -> Any:
    """From JAX 0.11 on, a closed jaxpr is its own."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def _source(function: Any) -> Any:
    return function.debug_info.func_src_info


def _formula(equation: Any, operands: list[Any]) -> Any:
    """A value that is equal for equations with the same result and the same derivatives."""
    name, params = equation.primitive.name, equation.params
    if name in _IDENTITIES:
        return operands[0]
    if name == "convert_element_type" and isinstance(operands[0], _Constant):
        return _constant(np.frombuffer(operands[0].data, operands[0].dtype), params["new_dtype"])
    if name in ("jit", "custom_jvp_call"):
        inner = open_jaxpr(params["jaxpr" if name == "jit" else "call_jaxpr"])
        value = _formula_of(inner, operands)
        return value if name == "jit" else (_source(inner), _source(params["jvp_jaxpr_fun"]), value)
    if name in ("add", "mul"):
        operands = sorted(operands, key=repr)
    return name, repr(sorted(x for x in params.items() if x[0] not in _IGNORED_PARAMS)), *operands


def _formula_of(jaxpr: Any, operands: list[Any]) -> Any:
    if jaxpr.constvars or len(jaxpr.outvars) != 1 or len(jaxpr.eqns) > _MAX_STEPS:
        return object()
    known = dict(zip(jaxpr.invars, operands, strict=True))

    def read(atom: Any) -> Any:
        return _known(atom, known) or object()

    for equation in jaxpr.eqns:
        if len(equation.outvars) == 1:
            known[equation.outvars[0]] = _formula(equation, list(map(read, equation.invars)))
    return read(jaxpr.outvars[0])


@functools.cache
def _formulas(dtype: Any, x64: bool) -> dict[Any, Fused]:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        z = jax.ShapeDtypeStruct((2,), dtype)
        return {_formula_of(jax.make_jaxpr(f)(z).jaxpr, ["z"]): name for name, f in _ACTIVATIONS}


class Dataflow:
    """Equations go by their index."""

    def __init__(self, jaxpr: Any) -> None:
        self.equations = jaxpr.eqns
        self.taken: set[int] = set()  # Those that a fused call has replaced.
        self._makers = {var: i for i, x in enumerate(jaxpr.eqns) for var in x.outvars}
        self._users: dict[Any, list[int]] = collections.defaultdict(list)
        # The jaxpr's own results count as a use after the last equation.
        for index, atoms in enumerate([*(x.invars for x in jaxpr.eqns), jaxpr.outvars]):
            for atom in atoms:
                if not isinstance(atom, Literal):
                    self._users[atom].append(index)

    def maker(self, atom: Any, name: str) -> Any:
        """The equation that makes a value, if it has this primitive and is still there."""
        index = None if isinstance(atom, Literal) else self._makers.get(atom)
        if index is None or index in self.taken or self.equations[index].primitive.name != name:
            return None
        return self.equations[index]

    def only_user(self, var: Any) -> int | None:
        users = self._users[var]
        is_free = len(users) == 1 and users[0] < len(self.equations) and users[0] not in self.taken
        return users[0] if is_free else None

    def _functions_of(self, z: Any) -> Iterator[tuple[int, Any]]:
        """In order, the first few equations that depend on z alone, each with its formula."""
        known: dict[Any, Any] = {z: "z"}

        def read(atom: Any) -> Any:
            # Inside shard_map, constants come through casts.
            cast = self.maker(atom, "pvary") or self.maker(atom, "convert_element_type")
            if cast and isinstance(inner := read(cast.invars[0]), _Constant):
                return _formula(cast, [inner])
            return _known(atom, known)

        waiting = set(self._users[z])
        while len(known) <= _MAX_STEPS and (index := min(waiting, default=None)) is not None:
            if index == len(self.equations):
                return
            equation = self.equations[index]
            operands = list(map(read, equation.invars))
            if None in operands or len(equation.outvars) != 1:
                return
            known[equation.outvars[0]] = formula = _formula(equation, operands)
            yield index, formula
            waiting = waiting - {index} | set(self._users[equation.outvars[0]])

    def activation(self, z: Any) -> tuple[Fused, list[int]] | None:
        """The activation of z, and its equations, if nothing else uses z or any of their steps."""
        if z.aval.dtype.kind == "c":
            return None
        formulas = _formulas(z.aval.dtype, jax.config.read("jax_enable_x64"))
        steps, uses = [], set(self._users[z])
        for index, formula in self._functions_of(z):
            steps.append(index)
            if formula in formulas and uses <= set(steps):
                # A cast among the steps may have made the value vary over more mesh axes.
                result = self.equations[index].outvars[0]
                return (formulas[formula], steps) if result.aval == z.aval else None
            users = self._users[self.equations[index].outvars[0]]
            uses |= set(users or [-1])  # A step that leads nowhere may have effects.
        return None
