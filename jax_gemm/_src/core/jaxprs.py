"""Helpers for the code that edits jaxprs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

# JAX's own products, which `accelerate` can take and `explain` lists.
PRODUCTS = ("dot_general", "ragged_dot_general")

# The primitives whose jaxprs XLA does not compile, or not only.
OPAQUE = ("pallas_call", "core_map", "custom_partitioning")


def open_jaxpr(jaxpr: Any) -> Any:
    """From JAX 0.11 on, a closed jaxpr is its own."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def traced_equation(
    call: Callable[..., Any], like: Any, invars: Sequence[Any], outvars: Sequence[Any]
) -> Any:
    """The one equation that a `jit` or `custom_jvp` function makes, in the place of `like`.

    The function must close over no array, and return none of its arguments.
    """
    with like.ctx.manager:  # Its mesh, which inside a shard_map is not the caller's.
        (equation,) = jax.make_jaxpr(call)(*(atom.aval for atom in invars)).eqns
    assert (len(equation.invars), len(equation.outvars)) == (len(invars), len(outvars))
    return like.replace(
        primitive=equation.primitive,
        params=equation.params,
        invars=list(invars),
        outvars=list(outvars),
    )
