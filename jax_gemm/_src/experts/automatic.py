"""The layer on auto mesh axes, where only XLA's partitioner knows how anything is split.

The whole layer is one primitive, which the partitioner hands back to us with the shardings. Each
device then runs the layer with its own router. The size of its buffers is not known before that, so
the forward pass can save none of them. Instead each derivative is this primitive again, on a
function that is derived from one device's, and that recomputes the first product. XLA merges the
two copies of it, if both passes are in one computation and the tokens stay on their devices.

A device returns partial results. Each is added up over the mesh axes that share out the work and do
not split that result, which holds for the value and for every derivative alike.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jax_gemm._src.backends import notes, site
from jax_gemm._src.core.aliases import AxisData, MeshShape, Shaped, Split
from jax_gemm._src.core.axes import Axes, inserted, shards
from jax_gemm._src.core.dtypes import accumulator
from jax_gemm._src.core.formats import LANE
from jax_gemm._src.core.spec import Operands, flatten
from jax_gemm._src.experts import dispatch as dispatch_lib
from jax_gemm._src.experts import layer as layer_lib
from jax_gemm._src.experts import routers
from jax_gemm._src.experts.explicit import Layout
from jax_gemm._src.experts.layer import Arrays, Choices, Layer
from jax_gemm._src.primitive import autodiff, transpose
from jax_gemm._src.primitive.autodiff import MaybeZero, Tangent
from jax_gemm._src.primitive.batching import Dim
from jax_gemm._src.primitive.primitive import make_gemm_primitive
from jax_gemm._src.sharding import partition

# The labels of the axes that no product has. Those of the tokens count down from the last.
_CHOICE, _INPUT, _OUTPUT, _TOKEN = range(LANE - 1, LANE - 5, -1)


@dataclasses.dataclass(frozen=True)
class _Place:
    """How the work is shared out."""

    mesh: MeshShape
    splits: Mapping[int, Split]  # By label.
    is_padded: bool


@dataclasses.dataclass(frozen=True, eq=False)
class _Work:
    """The layer, or a function that is derived from it."""

    on_a_device: Callable[..., list[jax.Array]]  # Called with a `_Place`, then the operands.
    operands: tuple[Axes, ...]
    results: tuple[Axes, ...]
    tokens: Axes  # The labels of the tokens, and of any mapped axes.
    experts: int
    hidden: int
    padded: Axes  # Those that cannot be split.
    key: str

    def derived(self, step: str, **changes: Any) -> "_Work":
        return dataclasses.replace(self, key=f"{self.key} {step}", **changes)

    def __repr__(self) -> str:
        return "moe"


# Its parameter `jaxpr` computes the `work` unsplit.
automatic_p = make_gemm_primitive("jax_gemm_moe")
automatic_p.def_abstract_eval(lambda *_, jaxpr, work: list(jaxpr.out_avals))


def _bind(work: _Work, flat: Sequence[jax.Array]) -> list[jax.Array]:
    jaxpr = jax.make_jaxpr(functools.partial(work.on_a_device, _Place({}, {}, False)))(*flat)
    return list(automatic_p.bind(*flat, jaxpr=jaxpr, work=work))


def _splits(
    work: _Work, mesh: MeshShape, types: Sequence[Shaped], splits: Sequence[Sequence[Split]]
) -> dict[int, Split]:
    """Each label gets the finest split that a tensor has for it. Weights that are split like the
    tokens along their hidden axis are gathered, and the experts stay where they are.
    """
    tensors = list(zip(work.operands + work.results, types, splits, strict=True))

    def finest(label: int, taken: Sequence[object]) -> Split:
        found = [(x.shape[i := axes.index(label)], s[i]) for axes, x, s in tensors if label in axes]
        units = 1 if label in work.padded else math.gcd(*(size for size, _ in found))
        options = (tuple(name for name in split if name not in taken) for _, split in found)
        fitting = (split for split in options if units % shards(mesh, split) == 0)
        return max(fitting, key=functools.partial(shards, mesh), default=())

    chosen = {work.experts: finest(work.experts, ())}
    for label in work.tokens:
        # An axis that vmap has added is not routed, so it cannot share the experts' mesh axes.
        taken = flatten(x for y, x in chosen.items() if y != work.experts or label >= 0)
        chosen[label] = finest(label, taken)
    return chosen | {work.hidden: finest(work.hidden, flatten(chosen.values()))}


def _shares(
    work: _Work,
    is_padded: bool,
    mesh: MeshShape,
    types: Sequence[Shaped],
    splits: Sequence[Sequence[Split]],
) -> partition.Shares:
    chosen = _splits(work, mesh, types, splits)
    working = dict.fromkeys(flatten(chosen.values()))

    def total(x: jax.Array, axes: Axes) -> jax.Array:
        own = flatten(chosen.get(label, ()) for label in axes)
        summed = tuple(name for name in working if name not in own)
        return lax.psum(x.astype(accumulator(x.dtype)), summed).astype(x.dtype) if summed else x

    def compute(*flat: jax.Array) -> list[jax.Array]:
        parts = work.on_a_device(_Place(mesh, chosen, is_padded), *flat)
        return list(map(total, parts, work.results))

    inputs, outputs = (partition.specs([chosen] * len(x), x) for x in (work.operands, work.results))
    return partition.Shares(inputs, outputs, compute)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, jaxpr: ClosedJaxpr, work: _Work) -> Any:
    platform = (ctx.platforms or ctx.module_context.platforms)[0]
    here, whole = site.while_lowering(ctx, platform), jaxpr_as_fun(jaxpr)
    if not (here.spans_devices and here.may_call_back):
        return mlir.lower_fun(whole, multiple_results=True)(ctx, *operands)
    types: Any = (*ctx.avals_in, *ctx.avals_out)
    factors = partition.Factors(work.padded, work.operands + work.results, types)
    mappings = tuple(ArrayMapping(*mapping) for mapping in factors.mappings)
    rule = SdyShardingRule(mappings[: len(operands)], mappings[len(operands) :], **factors.sizes)
    share = functools.partial(_shares, work, platform == "cpu")
    return partition.lower_on_auto_axes(
        ctx, partition.Callback(share, rule, work.key), whole, *operands
    )


def _jvp(
    flat: Sequence[jax.Array], tangents: Sequence[MaybeZero], *, jaxpr: ClosedJaxpr, work: _Work
) -> tuple[list[jax.Array], list[jax.Array]]:
    given = {i: x for i, x in enumerate(autodiff.nonzero(tangents)) if x is not None}
    moving, count = tuple(given), len(flat)

    def both(place: _Place, primals: Sequence[jax.Array], moved: Sequence[jax.Array]) -> Any:
        by_position = dict(zip(moving, moved, strict=True))
        function = functools.partial(work.on_a_device, place)
        return autodiff.jvp_through(function, primals, list(map(by_position.get, range(count))))

    # The value comes from the same calls that the derivative makes, which lets XLA merge them.
    value = work.derived(
        f"value {moving}", on_a_device=lambda place, *x: both(place, x, [x[i] for i in moving])[0]
    )
    slope = work.derived(
        f"jvp {moving}",
        on_a_device=lambda place, *x: both(place, x[:count], x[count:])[1],
        operands=work.operands + tuple(work.operands[i] for i in moving),
    )
    return _bind(value, flat), _bind(slope, [*flat, *given.values()])


def _transpose(
    cts: Sequence[MaybeZero], *flat: Any, jaxpr: ClosedJaxpr, work: _Work
) -> list[Tangent]:
    linear = {i: x.aval for i, x in enumerate(flat) if ad.is_undefined_primal(x)}
    known, count = [i for i in range(len(flat)) if i not in linear], len(flat)

    def on_a_device(place: _Place, *given: jax.Array) -> list[jax.Array]:
        operands: dict[int, Any] = dict(zip(known, given, strict=False))
        for i, aval in linear.items():
            parts = (shards(place.mesh, place.splits.get(x, ())) for x in work.operands[i])
            shape = [n // part for n, part in zip(aval.shape, parts, strict=True)]
            own = jax.core.ShapedArray(shape, aval.dtype) if place.mesh else aval
            operands[i] = ad.UndefinedPrimal(own)
        found: list[Any] = transpose.transpose_through(
            functools.partial(work.on_a_device, place),
            given[len(known) :],
            [operands[i] for i in range(count)],
        )
        return [found[i] for i in linear]

    backward = work.derived(
        f"transpose {tuple(linear)}",
        on_a_device=on_a_device,
        operands=tuple(work.operands[i] for i in known) + work.results,
        results=tuple(work.operands[i] for i in linear),
    )
    found = _bind(backward, [*(flat[i] for i in known), *map(ad.instantiate_zeros, cts)])
    return list(map(dict(zip(linear, found, strict=True)).get, range(count)))


def _batch(
    axis_data: AxisData,
    flat: Sequence[jax.Array],
    dims: Sequence[Dim],
    *,
    jaxpr: ClosedJaxpr,
    work: _Work,
) -> tuple[list[jax.Array], list[Dim]]:
    if all(dim is None for dim in dims):
        return automatic_p.bind(*flat, jaxpr=jaxpr, work=work), [None] * len(work.results)
    label, in_axes = max(flatten(work.operands + work.results)) + 1, tuple(dims)

    def on_a_device(place: _Place, *flat: jax.Array) -> list[jax.Array]:
        return jax.vmap(functools.partial(work.on_a_device, place), in_axes)(*flat)

    mapped = work.derived(
        f"vmap {in_axes}",
        on_a_device=on_a_device,
        operands=tuple(inserted(x, dim, label) for x, dim in zip(work.operands, dims, strict=True)),
        results=tuple((label, *axes) for axes in work.results),
        tokens=(*work.tokens, label),
    )
    return _bind(mapped, flat), [0] * len(work.results)


mlir.register_lowering(automatic_p, _lower)
ad.primitive_jvps[automatic_p] = _jvp
ad.primitive_transposes[automatic_p] = _transpose
batching.fancy_primitive_batchers[automatic_p] = _batch


def can_run(layer: Layer) -> bool:
    """Whether a device can do its part alone. Some scales depend on what other devices hold."""
    return layer.first.recipe is None and not layer.second.formats.a.is_dynamic


def run(layer: Layer, request: dispatch_lib.Request, arrays: Arrays, choices: Choices) -> jax.Array:
    """The first result of `layer.run`, for a request without a capacity."""
    assert layer.first.ragged is not None
    experts, hidden = layer.first.ragged.group, layer.first.out[-1]
    # A derivative exchanges the rows to recompute the first product, and needs them only briefly.
    layer = dataclasses.replace(layer, keeps_exchanged_rows=True)
    tokens = tuple(_TOKEN - i for i in range(len(layer.sizes.tokens)))
    note = "XLA's partitioner tells how the auto axes split the layer, and its dispatch follows"
    choices = choices._replace(ids=notes.on_dispatch(choices.ids, note))
    flat, tree = jax.tree.flatten((arrays, choices))

    def on_a_device(place: _Place, *flat: jax.Array) -> list[jax.Array]:
        arrays, choices = jax.tree.unflatten(tree, flat)
        *of_tokens, of_experts, of_hidden = (
            place.splits.get(label, ()) for label in (*tokens, experts, hidden)
        )
        sizes = Layout(tuple(of_tokens), of_experts, of_hidden).own_sizes(layer.sizes, place.mesh)
        dispatch = dispatch_lib.choose(
            request, sizes, place.mesh, of_experts, tuple(flatten(of_tokens)), place.is_padded
        )
        if of_hidden and arrays.outer.bias:
            # Each of these devices has a part of the second product, and one adds its bias.
            bias = jnp.where(lax.axis_index(of_hidden) == 0, arrays.outer.bias[0], 0)
            arrays = arrays._replace(outer=arrays.outer._replace(bias=(bias,)))
        router = routers.on_a_device(dispatch)
        return [layer_lib.run(layer.with_hints(dispatch), router, arrays, choices)[0]]

    def weights_of(axes: Operands) -> list[Axes]:
        return flatten(axes._replace(a=(), groups=()))

    operands = (
        (*tokens, _INPUT),
        (*tokens, _CHOICE),
        *weights_of(layer.first.operand_axes),
        *weights_of(layer.second.operand_axes),
        (*tokens, _CHOICE),
        (),
    )
    key = f"{partition.key_of(layer.first)} {partition.key_of(layer.second)} {request}"
    padded = layer.first.padded + layer.second.padded
    work = _Work(on_a_device, operands, ((*tokens, _OUTPUT),), tokens, experts, hidden, padded, key)
    return _bind(work, flat)[0]
