"""What a program tells `explain` beside its products: the leaves that `for_inference` reads as
floats, and how `moe` moves its tokens.

A note is the name of an identity equation. So it is a part of the jaxpr, passes through `jit` and
every transformation, and compiles to nothing.
"""

from collections.abc import Iterator

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, jaxprs_in_params

_UNPACKED, _DISPATCH = "jax_gemm_unpacked\n", "jax_gemm_dispatch\n"


def _noted(x: jax.Array, text: str) -> jax.Array:
    result: jax.Array = checkpoint_name(x, text)
    return result


def _notes_in(jaxpr: Jaxpr, kind: str) -> Iterator[str]:
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from _notes_in(inner, kind)
        name = equation.params["name"] if equation.primitive.name == "name" else None
        if isinstance(name, str) and name.startswith(kind):
            yield name.removeprefix(kind)


def on_leaf(leaf: jax.Array, path: tuple[object, ...], reason: str) -> jax.Array:
    return _noted(leaf, f"{_UNPACKED}{'/'.join(map(str, path)) or 'params'}\n{reason}")


def leaves_in(jaxpr: Jaxpr) -> dict[str, str]:
    """The reason for each leaf with a note, by its path as text."""
    return dict(note.rpartition("\n")[::2] for note in _notes_in(jaxpr, _UNPACKED))


def on_dispatch(x: jax.Array, text: str) -> jax.Array:
    return _noted(x, _DISPATCH + text)


def dispatches_in(jaxpr: Jaxpr) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_notes_in(jaxpr, _DISPATCH)))
