"""Carries the updates of NNX objects, such as batch statistics, out of a trace."""

import sys
from collections.abc import Callable
from typing import Any

import jax


def call_through(run: Callable[[Callable[[], Any]], Any], fn: Any, args: Any, kwargs: Any) -> Any:
    """Equals `fn(*args, **kwargs)`. `run` traces and evaluates a function without arguments."""
    # Without the module there are none of its objects, and Flax need not be installed.
    nnx: Any = sys.modules.get("flax.nnx")

    def is_object(x: Any) -> bool:
        return nnx is not None and isinstance(x, nnx.Pytree | nnx.Variable)

    leaves, tree = jax.tree.flatten((fn, args, kwargs), is_object)
    objects = [x for x in leaves if is_object(x)]
    if not objects:
        return run(lambda: fn(*args, **kwargs))

    def on_copies() -> Any:
        # NNX lets a trace change only the objects that were made inside it.
        copies = nnx.clone(objects)
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(copies))}
        remaining = iter(copies)
        own, *given = jax.tree.unflatten(
            tree, [next(remaining) if is_object(x) else x for x in leaves]
        )
        result = own(*given[0], **given[1])
        changed = [
            (path, x)
            for path, x in nnx.to_flat_state(nnx.state(copies))
            if list(map(id, before.get(path, ()))) != list(map(id, jax.tree.leaves(x)))
        ]
        return result, nnx.from_flat_state(changed)

    result, changes = run(on_copies)
    if changes:
        nnx.update(objects, changes)
    return result
