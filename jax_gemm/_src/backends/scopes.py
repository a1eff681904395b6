"""Name scopes: those that `skip` matches, and those in which `accelerate` notes its reasons.

A note is a scope of our own around a product that stays with XLA. JAX carries scopes through every
transformation, so `explain` finds it on the product's gradients too.
"""

from typing import cast

from jax.extend.source_info_util import NameStack

from jax_gemm._src.backends.reasons import Reason
from jax_gemm._src.core.aliases import Equation
from jax_gemm._src.core.compat import Scope

_NOTE = "jax_gemm_left:"


def _is_note(entry: object) -> bool:
    return isinstance(entry, Scope) and entry.name.startswith(_NOTE)


def names(equation: Equation) -> tuple[str, ...]:
    """The caller's scopes around an equation, within its own jaxpr."""
    stack = equation.source_info.name_stack.stack
    return tuple(x.name for x in stack if isinstance(x, Scope) and not _is_note(x))


def noted_in(scopes: NameStack) -> Reason | None:
    notes = filter(_is_note, reversed(scopes.stack))
    return next((Reason[note.name.removeprefix(_NOTE)] for note in notes), None)


def noted(equation: Equation) -> Reason | None:
    return noted_in(equation.source_info.name_stack)


def with_note(equation: Equation, reason: Reason | None) -> Equation:
    """It takes the place of any earlier note."""
    if noted(equation) is reason:
        return equation
    scopes = equation.source_info.name_stack
    scopes = type(scopes)(tuple(x for x in scopes.stack if not _is_note(x)))
    if reason is not None:
        scopes = scopes.extend(_NOTE + reason.name)
    source = equation.source_info.replace(name_stack=scopes)
    return cast(Equation, equation.replace(source_info=source))
