"""How the function that `for_inference` returns tells `explain` of leaves that it reads as floats.

A note is the name of an identity equation on the leaf. So it is a part of the jaxpr, passes through
`jit` and every transformation, and compiles to nothing.
"""

from collections.abc import Iterator

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, jaxprs_in_params

_NOTE = "jax_gemm_unpacked"


def noted(leaf: jax.Array, path: tuple[object, ...], reason: str) -> jax.Array:
    text = "/".join(map(str, path)) or "params"
    result: jax.Array = checkpoint_name(leaf, f"{_NOTE}\n{text}\n{reason}")
    return result


def notes_in(jaxpr: Jaxpr) -> Iterator[tuple[str, str]]:
    """Yields the path of each leaf with a note, as text, and the reason."""
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from notes_in(inner)
        name = equation.params["name"] if equation.primitive.name == "name" else None
        if isinstance(name, str) and name.startswith(f"{_NOTE}\n"):
            path, _, reason = name.removeprefix(f"{_NOTE}\n").rpartition("\n")
            yield path, reason
