"""Carries what a function does to NNX objects, such as batch statistics, out of a trace.

NNX lets a trace change only the objects that were made inside it. So, as `nnx.jit` does, we split
the objects among the arguments into a graph and a state, run the function on copies made inside the
trace, and merge the copies' new state back into the originals. Flax is optional, and is never
imported here.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.tree_util import PyTreeDef

from jax_gemm._src.core.aliases import PyTree

# Traces a function without arguments, and evaluates it.
Run = Callable[[Callable[[], PyTree]], PyTree]

_TAG = "jax_gemm.accelerate"


class _Rest(NamedTuple):
    """A pytree whose NNX objects have been taken out. Its leaves have None in their places."""

    structure: PyTreeDef
    leaves: list[object]


def _is_instance(x: object, module: str, *names: str) -> bool:
    # Without the module there are none of its objects, and Flax need not be installed.
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(x, tuple(getattr(loaded, name) for name in names))


def _is_object(x: object) -> bool:
    return _is_instance(x, "flax.nnx", "Pytree", "Variable")


def _map_objects(replace: Callable[[object], object], tree: PyTree) -> PyTree:
    """Replaces the NNX objects in a pytree.

    Unlike `jax.tree.map`, it sorts no dict, and copies no part that is without NNX objects.
    """
    if _is_object(tree):
        return replace(tree)
    if type(tree) is dict:
        children, structure = list(tree.values()), None
    else:
        children, structure = jax.tree.flatten(tree, lambda x: x is not tree)
    mapped = [x if x is tree else _map_objects(replace, x) for x in children]
    if all(map(operator.is_, mapped, children)):
        return tree
    return (
        dict(zip(tree, mapped, strict=True)) if structure is None else structure.unflatten(mapped)
    )


def _take_objects(tree: PyTree) -> tuple[list[object], _Rest]:
    """The NNX objects in a pytree, and the rest of it."""
    leaves, structure = jax.tree.flatten(tree, _is_object)
    others = [None if _is_object(x) else x for x in leaves]
    return list(filter(_is_object, leaves)), _Rest(structure, others)


def _put_back(objects: list[object], rest: _Rest) -> PyTree:
    remaining = iter(objects)
    leaves = [next(remaining) if x is None else x for x in rest.leaves]
    return jax.tree.unflatten(rest.structure, leaves)


def _through_copies(
    run: Run, fn: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> PyTree:
    nnx = sys.modules["flax.nnx"]
    call = fn, args, kwargs
    objects: list[object] = []
    _map_objects(objects.append, call)
    # The second list is the place of the objects that the function returns.
    with nnx.split_context(_TAG) as context:
        graph, state = context.split((objects, []))

    def on_copies() -> tuple[_Rest, PyTree | None]:
        """Returns the result without its objects, and any new graph and state of all objects."""
        with nnx.merge_context(_TAG, True) as context:
            copies, _ = context.merge(graph, jax.tree.map(lambda x: x, state))
        before = nnx.graphdef(copies), list(map(id, jax.tree.leaves(state)))
        remaining = iter(copies)
        fn, args, kwargs = _map_objects(lambda _: next(remaining), call)
        returned, rest = _take_objects(fn(*args, **kwargs))
        # Objects that a caller's trace has only closed over cannot be updated, and need not be.
        after = nnx.graphdef(copies), list(map(id, jax.tree.leaves(nnx.state(copies))))
        if before == after and not returned:
            return rest, None
        with nnx.split_context(_TAG) as context:
            return rest, context.split((copies, returned))

    rest, changed = run(on_copies)
    if changed is None:
        return _put_back([], rest)
    with nnx.merge_context(_TAG, False) as context:
        _, returned = context.merge(*changed)
        return _put_back(returned, rest)


def call_through(
    run: Run, fn: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> PyTree:
    """Returns `fn(*args, **kwargs)`, computed by `run`, and updates the NNX objects that it got."""
    # The objects that a partial or a method holds are arguments too.
    if type(fn) is functools.partial:
        return call_through(run, fn.func, (*fn.args, *args), fn.keywords | kwargs)
    if inspect.ismethod(fn) and _is_object(fn.__self__):
        return call_through(run, fn.__func__, (fn.__self__, *args), kwargs)
    if _is_instance(fn, "flax.linen", "Module"):
        raise TypeError(
            f"accelerate: {type(fn).__name__} is a Linen module, whose variables cannot leave a "
            "trace. Wrap the whole model's `apply`, or a function that calls it."
        )
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return run(lambda: fn(*args, **kwargs))
    with nnx.update_context(_TAG):
        return _through_copies(run, fn, args, kwargs)
