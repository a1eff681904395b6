"""Carries what a function does to NNX objects, such as batch statistics, out of a trace."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import jax

Run = Callable[[Callable[[], Any]], Any]

_TAG = "jax_gemm.accelerate"


def _is_instance(x: Any, module: str, *names: str) -> bool:
    # Without the module there are none of its objects, and Flax need not be installed.
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(x, tuple(getattr(loaded, name) for name in names))


def _is_object(x: Any) -> bool:
    return _is_instance(x, "flax.nnx", "Pytree", "Variable")


def _map_objects(replace: Callable[[Any], Any], tree: Any) -> Any:
    """Unlike `jax.tree.map`, it sorts no dict, and copies no part that is without NNX objects."""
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


def _take_objects(tree: Any) -> tuple[list[Any], Any]:
    """The NNX objects in a pytree, and the rest of it."""
    leaves, structure = jax.tree.flatten(tree, _is_object)
    rest = [None if _is_object(x) else x for x in leaves]
    return list(filter(_is_object, leaves)), (structure, rest)


def _put_back(objects: list[Any], structure: Any, rest: list[Any]) -> Any:
    remaining = iter(objects)
    return jax.tree.unflatten(structure, [next(remaining) if x is None else x for x in rest])


def _through_copies(run: Run, call: Any) -> Any:
    """NNX lets a trace change only the objects that were made inside it."""
    nnx: Any = sys.modules["flax.nnx"]
    objects: list[Any] = []
    _map_objects(objects.append, call)
    with nnx.split_context(_TAG) as context:
        graph, state = context.split((objects, []))

    def on_copies() -> Any:
        with nnx.merge_context(_TAG, True) as context:
            copies, _ = context.merge(graph, jax.tree.map(lambda x: x, state))
        before = nnx.graphdef(copies), list(map(id, jax.tree.leaves(state)))
        remaining = iter(copies)
        fn, args, kwargs = _map_objects(lambda _: next(remaining), call)
        returned, result = _take_objects(fn(*args, **kwargs))
        # Objects that a caller's trace has only closed over cannot be updated, and need not be.
        after = nnx.graphdef(copies), list(map(id, jax.tree.leaves(nnx.state(copies))))
        if before == after and not returned:
            return result, None
        with nnx.split_context(_TAG) as context:
            return result, context.split((copies, returned))

    result, changed = run(on_copies)
    if changed is None:
        return _put_back([], *result)
    with nnx.merge_context(_TAG, False) as context:
        return _put_back(context.merge(*changed)[1], *result)


def call_through(run: Run, fn: Any, args: Any, kwargs: Any) -> Any:
    """Equals `fn(*args, **kwargs)`. `run` traces and evaluates a function without arguments."""
    if type(fn) is functools.partial:
        return call_through(run, fn.func, (*fn.args, *args), fn.keywords | kwargs)
    if inspect.ismethod(fn) and _is_object(fn.__self__):
        return call_through(run, fn.__func__, (fn.__self__, *args), kwargs)
    if _is_instance(fn, "flax.linen", "Module"):
        raise TypeError(
            f"accelerate: {type(fn).__name__} is a Linen module, whose variables cannot leave a "
            "trace. Wrap the whole model's `apply`, or a function that calls it."
        )
    nnx: Any = sys.modules.get("flax.nnx")
    if nnx is None:
        return run(lambda: fn(*args, **kwargs))
    with nnx.update_context(_TAG):
        return _through_copies(run, (fn, args, kwargs))
