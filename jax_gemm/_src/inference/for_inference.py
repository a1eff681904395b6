"""`for_inference`, which packs the weights of any function, and returns one that reads them.

It traces the function once, and `survey` finds what each leaf of the parameters serves as. This
module decides which leaves to pack, and `conversion` packs them. A packed leaf describes itself, so
the new function keeps nothing of that first trace: each call traces the original with stand-ins for
the packed leaves, and has `interpreter` evaluate that jaxpr on the packed arrays.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.interpreters import partial_eval

from jax_gemm._src.accelerate import nnx_state
from jax_gemm._src.accelerate.accelerate import accelerate
from jax_gemm._src.backends import notes
from jax_gemm._src.backends.explain import default_platform
from jax_gemm._src.core import results
from jax_gemm._src.core.aliases import Aval, DType, PyTree
from jax_gemm._src.core.axes import explicit_sharding, splits, splits_of, splits_to_rank
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.dtypes import FLOATS
from jax_gemm._src.core.jaxprs import open_jaxpr, type_of
from jax_gemm._src.inference import adapters, conversion, digits, modes
from jax_gemm._src.inference.interpreter import Interpreter, stand_in_p
from jax_gemm._src.inference.modes import Mode, Path, Quantize
from jax_gemm._src.inference.packed_leaf import Layout, PackedLeaf
from jax_gemm._src.inference.survey import Uses, survey
from jax_gemm._src.inference.views import View
from jax_gemm._src.inference.weight import Weight
from jax_gemm._src.operands.packed import panels_of
from jax_gemm._src.operands.record import Record

Result = TypeVar("Result")

# Packed floats are faster than XLA only if K and N are at least this.
_MIN_SIDE = 32
# For few rows they also need so many weights in a matrix, by their bytes. XLA converts 16-bit ones.
_MIN_WEIGHTS = {4: 1 << 17, 2: 1 << 12}


def _flatten(params: PyTree) -> tuple[list[Path], list[Any], jax.tree_util.PyTreeDef]:
    """Paths are plain names and numbers, as in NNX. Our own operands count as leaves."""
    pairs, tree = jax.tree.flatten_with_path(params, lambda x: isinstance(x, Record))

    def plain(key: Any) -> Any:
        return next((getattr(key, x) for x in ("key", "name", "idx") if hasattr(key, x)), key)

    return [tuple(map(plain, path)) for path, _ in pairs], [leaf for _, leaf in pairs], tree


def _is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _unwrapped(leaf: Any) -> Any:
    """The array in a variable that is no pytree, such as those of Keras."""
    is_variable = hasattr(leaf, "__jax_array__") and not isinstance(leaf, jax.Array | Record)
    return leaf.__jax_array__() if is_variable else leaf


def _without_dead_code(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """A weight must not count as read by what has no effect, such as state that is dropped."""
    given = open_jaxpr(jaxpr)
    live, _ = partial_eval.dce_jaxpr(given, [True] * len(given.outvars), instantiate=True)
    return ClosedJaxpr(live, jaxpr.consts)


def _trace(
    fn: Callable[..., object], arguments: PyTree, leaves: list[Any], first: Sequence[int]
) -> Jaxpr:
    """The jaxpr of `fn` on `arguments`, with `leaves` for theirs, and those at `first` in front."""
    tree = jax.tree.structure(arguments, lambda x: isinstance(x, Record))

    def on_arrays(traced: list[int], *arrays: PyTree) -> list[object]:
        given = dict(zip(traced, arrays, strict=True))
        params, *args = jax.tree.unflatten(tree, [given.get(i, x) for i, x in enumerate(leaves)])
        # What the function stores in its other arguments, such as an NNX cache, is a result too.
        return results.arrays_in((fn(params, *args), args))

    def tracing(*kinds: type) -> Jaxpr:
        """Leaves of other kinds stay concrete, in case the function needs their values."""
        others = (
            i
            for i, leaf in enumerate(leaves)
            if any(isinstance(x, kinds) for x in jax.tree.leaves(leaf))
        )
        traced = list(dict.fromkeys([*first, *others]))
        jaxpr = jax.make_jaxpr(functools.partial(on_arrays, traced))(*(leaves[i] for i in traced))
        return open_jaxpr(_without_dead_code(jaxpr))

    # A NumPy array has no `.at` and takes no traced index, unless it is traced as `jit` would.
    with contextlib.suppress(AttributeError, jax.errors.TracerArrayConversionError):
        return tracing(jax.ShapeDtypeStruct)
    return tracing(jax.ShapeDtypeStruct, np.ndarray)


def _platform_of(leaf: Any) -> str:
    if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
        platform: str = next(iter(leaf.devices())).platform
        return platform
    return default_platform()


def _objection(plan: conversion.Plan, uses: Uses, config: Config, *, has_head: bool) -> str | None:
    """Why a leaf that could be packed in this way is better off as it is."""
    leaf, layout, mode = plan.leaf, plan.layout, plan.mode
    if mode == "unpacked":
        return 'quantize gives "unpacked" for it'
    arrays = jax.tree.leaves(plan.types)
    itemsize = conversion.dtype_of(leaf).itemsize
    if sum(x.size * x.dtype.itemsize for x in arrays) > leaf.size * itemsize:
        return "padded to whole panels of 16 outputs, it would be larger"
    if mode is not None:
        return None
    if not uses.products and not has_head:
        return "a table that no product reads gains only from being quantised"
    if plan.loses_a_split:
        return "its shards would not be whole panels of 16 outputs"
    if uses.is_rounded:
        return "the function rounds it before the product; to pack it, store it rounded"
    if config.backend is not None:
        return None
    if _platform_of(leaf) != "cpu":
        return "packing floats gains only on a CPU"
    k, n = layout.shape[-2:]
    if min(k, n) < _MIN_SIDE or k * n < _MIN_WEIGHTS[itemsize]:
        return "XLA is as fast for so small a matrix of floats"
    return uses.left_to_xla and uses.left_to_xla.value


def _stand_in_type(leaf: PackedLeaf, original: Aval | None) -> Aval:
    """The type of the floats. On explicit axes it is split as before, if the panels still are."""
    before = None if original is None else explicit_sharding(original)
    is_weak = original is not None and original.weak_type
    panels, layout = jax.typeof(panels_of(leaf.packed)), leaf.layout
    axes = digits.axes_of(leaf.shape)
    sharding = digits.moved_sharding(panels, layout.panel_axes, axes)
    if sharding and before and before.mesh.shape == sharding.mesh.shape:
        given = splits_to_rank(before, len(axes))
        spec = panels_of(layout.specs(leaf.packed, before.mesh.shape, axes, given))
        if splits(sharding.update(spec=spec)) == splits_of(panels):
            sharding = sharding.update(spec=before.spec)
    sharding = sharding or panels.sharding.update(spec=jax.P(*[None] * len(axes)))
    aval: Aval = panels.update(
        shape=leaf.shape, dtype=leaf.dtype, sharding=sharding, weak_type=is_weak
    )
    return aval


def _weight(path: Path, leaf: PackedLeaf) -> Weight:
    if leaf.packed.shape != leaf.layout.shape:
        raise ValueError(
            f"for_inference: the packed leaf at {path} holds matrices of shape "
            f"{list(leaf.packed.shape)}, but was made with {list(leaf.layout.shape)}. Pass it "
            "whole, and slice or scan its layers inside the function."
        )
    view = View(digits.axes_of(leaf.shape), (leaf.dtype,))
    return Weight(leaf.packed, None, path, leaf.layout, view)


@dataclasses.dataclass
class _Findings:
    """What the new function remembers of each leaf, by its path."""

    reasons: dict[Path, str] = dataclasses.field(default_factory=dict)  # Why it is not packed.
    types: dict[Path, Aval] = dataclasses.field(default_factory=dict)  # Before it was packed.


def _on_packed(
    fn: Callable[..., Result], findings: _Findings, config: Config
) -> Callable[..., Result]:
    @functools.wraps(fn, updated=())
    def fast(packed: PyTree, /, *args: Any, **kwargs: Any) -> Result:
        paths, leaves, tree = _flatten(packed)
        for i, path in enumerate(paths):
            if path in findings.reasons and isinstance(leaves[i], jax.core.Tracer):
                leaves[i] = notes.on_leaf(leaves[i], path, findings.reasons[path])
        weights: list[Weight] = []

        def for_tracing(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, PackedLeaf):
                return leaf
            weights.append(_weight(path, leaf))
            aval = _stand_in_type(leaf, findings.types.get(path))
            return stand_in_p.bind(number=len(weights) - 1, aval=aval)

        def traced(*args: Any, **kwargs: Any) -> Result:
            return fn(jax.tree.unflatten(tree, map(for_tracing, paths, leaves)), *args, **kwargs)

        def evaluate(jaxpr: ClosedJaxpr) -> Sequence[jax.Array]:
            run = functools.partial(Interpreter(weights, config).arrays, _without_dead_code(jaxpr))
            return accelerate(lambda: run([]), config=config)()

        run = functools.partial(results.through_jaxpr, evaluate)
        result: Result = nnx_state.call_through(run, traced, args, kwargs)
        return result

    return fast


def _check_arguments(fn: object, quantize: Quantize, config: object, leaves: list[Any]) -> None:
    if not callable(fn) or not isinstance(config, Config | None):
        raise TypeError(
            f"for_inference: needs a function and a jax_gemm.Config or None, but got a "
            f"{type(fn).__name__} and {config!r}. Pass the function, then its parameters, then "
            "an example of its other arguments."
        )
    if not callable(quantize):
        modes.mode_at(quantize, ())
    if any(isinstance(leaf, PackedLeaf) for leaf in leaves):
        raise ValueError("for_inference: params is already packed. Pass the original parameters.")
    if not any(_is_array(leaf) or isinstance(leaf, Record) for leaf in leaves):
        found = ", ".join(sorted({type(leaf).__name__ for leaf in leaves})) or "nothing"
        raise TypeError(
            f"for_inference: params must be a pytree with arrays, but its leaves are {found}. "
            "Pass the weights as the function's first argument, and not in its closure."
        )


def _warn_of_lost_splits(paths: list[Path]) -> None:
    warnings.warn(
        "for_inference: These leaves are split over fewer devices than before, because a shard "
        "would not be whole panels of 16 outputs, or whole words and blocks of inputs: "
        f"{modes.listed(paths)}. To leave one as it is, pass a function that returns "
        '"unpacked" for its path.',
        stacklevel=3,
    )


def for_inference(
    fn: Callable[..., Result],
    params: PyTree,
    *example_args: Any,
    quantize: Quantize = None,
    config: Config | None = None,
) -> tuple[Callable[..., Result], PyTree]:
    """Returns `fast, packed`, such that `fast(packed, *args)` stands for `fn(params, *args)`.

    It traces `fn(params, *example_args)`, and packs each leaf of `params` that serves only as the
    weights of products, or as a table to look rows up in. Every other leaf stays as it is, and
    `jax_gemm.explain(fast, packed, *args)` says why. `fast` takes arguments of other shapes too,
    and has derivatives in them and in the leaves that stay, among which are LoRA adapters. Each
    call traces `fn`, so put `jax.jit` around it.

    Args:
      params: any pytree. With `jax.ShapeDtypeStruct`s for its arrays, `packed` has them too, and is
        the target for restoring a checkpoint.
      example_args: arrays, `jax.ShapeDtypeStruct`s or anything else that `fn` takes.
      quantize: `None`; `"int8"`, `"int8_blocks"` or `"int4"`, which quantise the inputs of each
        product too; `"int8_weights"`; or `"int4_weights"`. Or a function that returns one of those
        for a leaf's path, such as `("blocks", 0, "up")`, or `"unpacked"` to leave that leaf as it
        is.
      config: as in `accelerate`.

    >>> def model(params, ids):
    ...     return jnp.tanh(params["table"][ids]) @ params["table"].T
    >>> params = {"table": jax.random.normal(jax.random.key(0), (256, 64)) / 8}
    >>> fast, packed = jg.for_inference(model, params, jnp.arange(2), quantize="int8")
    >>> jax.jit(fast)(packed, jnp.array([7, 8, 9])).argmax(-1).tolist()
    [7, 8, 9]
    """
    paths, leaves, tree = _flatten(params)
    leaves = list(map(_unwrapped, leaves))
    _check_arguments(fn, quantize, config, leaves)
    config, findings = config or Config(), _Findings()
    candidates = []
    for i, leaf in enumerate(leaves):
        if not _is_array(leaf) or leaf.ndim < 2 or leaf.size == 0:
            continue
        if adapters.is_named_so(paths[i]):
            findings.reasons[paths[i]] = adapters.REASON
        elif conversion.dtype_of(leaf).name in FLOATS:
            candidates.append(i)
        elif jnp.issubdtype(leaf.dtype, np.inexact):
            findings.reasons[paths[i]] = f"{leaf.dtype.name} has no packed form"
    jaxpr = _trace(fn, (params, *example_args), leaves + _flatten(example_args)[1], candidates)

    # Tied leaves are one array at several paths. They stay one if they are packed alike.
    made: dict[tuple[int, Layout, Mode], PackedLeaf] = {}
    packed, unsplit = list(leaves), []
    found = zip(candidates, jaxpr.invars, survey(jaxpr, len(candidates)), strict=False)
    # Tables come last, and one is packed along with a head that it may be tied to. That goes by
    # types, since the target of a restore does not say which leaves are one array.
    heads: set[tuple[DType, Layout]] = set()
    for i, argument, uses in sorted(found, key=lambda x: not x[2].products):
        path, leaf, layout = paths[i], leaves[i], uses.layout()
        if isinstance(layout, str):
            findings.reasons[path] = layout
            continue
        mode, kind = modes.mode_at(quantize, path), (type_of(argument).dtype, layout)
        plan = conversion.Plan(leaf, layout, mode)
        if reason := _objection(plan, uses, config, has_head=kind in heads):
            findings.reasons[path] = reason
            continue
        if mode is None:
            heads.add(kind)
        if (key := (id(leaf), layout, mode)) not in made:
            made[key] = conversion.convert(path, plan)
        packed[i] = made[key]
        findings.types[path] = type_of(argument)
        if plan.loses_a_split:
            unsplit.append(path)
    if unsplit:
        _warn_of_lost_splits(unsplit)
    return _on_packed(fn, findings, config), jax.tree.unflatten(tree, packed)
