"""Recognises the equations of the activations that the kernels fuse.

In a jaxpr, `jax.nn.gelu` is just a run of elementwise equations, which vary with the version of
JAX. So we do not list them. We trace each known activation, and give each of its steps a number.
Two equations get the same number only if they apply one operation to the same steps, with the same
derivative. Any other equation gets None, which ends the search, so the cost does not depend on what
else follows a product.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxpr_as_fun
from numpy.typing import ArrayLike

from jax_gemm._src.core.activation import Clamp, Fused
from jax_gemm._src.core.aliases import Atom, DType, Equation
from jax_gemm._src.core.jaxprs import open_jaxpr, type_of

_ACTIVATIONS: tuple[tuple[Fused, Callable[[jax.Array], jax.Array]], ...] = (
    ("relu", jax.nn.relu),
    ("gelu", jax.nn.gelu),
    ("gelu_erf", functools.partial(jax.nn.gelu, approximate=False)),
    ("silu", jax.nn.silu),
    (Clamp(0, 6), jax.nn.relu6),
)
# None of those has more equations in one jaxpr, even with a cast of each constant inside shard_map.
MAX_STEPS = 24
# Nor do they nest their calls more deeply, even inside a few of the caller's own.
_MAX_DEPTH = 8
# A custom derivative calls its function again. We compare the rules of so many such levels.
_COMPARED_ORDERS = 2

_IDENTITIES = ("copy", "pvary")
# What an activation's equations may differ in.
_IGNORED_PARAMS = ("sharding", "weak_type")


class Constant(NamedTuple):
    dtype: str
    data: bytes


# A value inside an activation: the number of the step that makes it, or a constant.
Step = int | Constant
# The numbers of the activation's argument and of its tangent.
INPUT, _TANGENT = 0, 1


def _constant(value: ArrayLike, dtype: DType) -> Constant:
    return Constant(dtype.name, np.asarray(value, dtype).tobytes())


def read(atom: Atom, known: Mapping[Var, Step]) -> Step | None:
    """The step that an equation's operand stands for, if it is a literal or is `known`."""
    if isinstance(atom, Literal):
        return _constant(atom.val, type_of(atom).dtype)
    return known.get(atom)


def _custom_derivative(equation: Equation) -> Jaxpr:
    """The jaxpr of a custom_jvp call with one operand, from (z, dz) to its result and tangent."""
    (z,) = equation.invars
    inner = open_jaxpr(equation.params["call_jaxpr"])
    call = inner.replace(eqns=[equation], invars=[z], outvars=equation.outvars)
    function = jaxpr_as_fun(ClosedJaxpr(call, ()))
    with equation.ctx.manager:
        traced = jax.make_jaxpr(lambda z, dz: jax.jvp(function, (z,), (dz,)))(z.aval, z.aval)
    derivative: Jaxpr = traced.jaxpr
    return derivative


class Formulas:
    """The steps of the known activations, for one dtype.

    While it is constructed, each new step gets a number. After that, steps are only looked up.
    `depth` is how many more nested calls may be entered, and `orders` how many more levels of
    custom derivatives are compared.
    """

    def __init__(self, dtype: DType) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._is_learning = True
        # By the last step of each.
        self.activations: dict[Step, Fused] = {}
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            for name, function in _ACTIVATIONS:
                jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((2,), dtype)).jaxpr
                results = self._results(jaxpr, [INPUT], _MAX_DEPTH, _COMPARED_ORDERS)
                self.activations.update(dict.fromkeys(results or (), name))
        self._is_learning = False

    def _number(self, *key: Hashable) -> int | None:
        if self._is_learning:
            self._numbers.setdefault(key, _TANGENT + 1 + len(self._numbers))
        return self._numbers.get(key)

    def _results(
        self, jaxpr: Jaxpr, operands: Sequence[Step], depth: int, orders: int
    ) -> list[Step] | None:
        """The steps that a jaxpr returns for these operands, if all of its steps are known."""
        if depth == 0 or jaxpr.constvars or len(jaxpr.eqns) > MAX_STEPS:
            return None
        known = dict(zip(jaxpr.invars, operands, strict=True))
        for equation in jaxpr.eqns:
            inputs = [read(atom, known) for atom in equation.invars]
            if (step := self.step(equation, inputs, depth - 1, orders)) is None:
                return None
            known[equation.outvars[0]] = step
        steps = [step for atom in jaxpr.outvars if (step := read(atom, known)) is not None]
        return steps if len(steps) == len(jaxpr.outvars) else None

    def _custom_step(self, equation: Equation, z: Step, depth: int, orders: int) -> Step | None:
        """The step of a custom_jvp call, which must match in its value and in its derivative."""
        value = self._results(open_jaxpr(equation.params["call_jaxpr"]), [z], depth, orders)
        if value is None or self._number("has a custom derivative", *value) is None:
            return None
        if orders == 0:
            return self._number("custom_jvp", *value)
        try:
            derivative = _custom_derivative(equation)
        except Exception:  # The caller's rule may refuse to run, which a forward pass must survive.
            return None
        results = self._results(derivative, [z, _TANGENT], _MAX_DEPTH, orders - 1)
        return None if results is None else self._number("custom_jvp", *value, *results)

    def step(
        self,
        equation: Equation,
        inputs: Sequence[Step | None],
        depth: int = _MAX_DEPTH,
        orders: int = _COMPARED_ORDERS,
    ) -> Step | None:
        """The step that an equation makes of these inputs, if a known activation has it."""
        name, params = equation.primitive.name, equation.params
        operands = [step for step in inputs if step is not None]
        if len(operands) != len(inputs) or len(equation.outvars) != 1 or equation.effects:
            return None
        if name in _IDENTITIES:
            return operands[0]
        if name == "jit":
            results = self._results(open_jaxpr(params["jaxpr"]), operands, depth, orders)
            return None if results is None else results[0]
        if name == "custom_jvp_call":
            is_unary = len(operands) == 1 and not isinstance(operands[0], Constant)
            return self._custom_step(equation, operands[0], depth, orders) if is_unary else None
        if operands and isinstance(first := operands[0], Constant):
            if name == "convert_element_type":
                return _constant(np.frombuffer(first.data, first.dtype), params["new_dtype"])
            if name in ("broadcast_in_dim", "reshard"):
                return first
        return self._primitive_step(equation, operands)

    def _primitive_step(self, equation: Equation, operands: list[Step]) -> Step | None:
        name, params = equation.primitive.name, equation.params
        # This spares us printing the parameters of other primitives, which may be whole jaxprs.
        if self._number("uses", name) is None:
            return None
        if name in ("add", "mul"):
            operands = sorted(operands, key=repr)
        options = sorted(item for item in params.items() if item[0] not in _IGNORED_PARAMS)
        return self._number(name, repr(options), *operands)


@functools.cache
def _formulas(dtype: DType, x64: bool) -> Formulas:
    """`x64` is only part of the key, because that mode changes the traced equations."""
    return Formulas(dtype)


def formulas(dtype: DType) -> Formulas:
    return _formulas(dtype, jax.config.read("jax_enable_x64"))
