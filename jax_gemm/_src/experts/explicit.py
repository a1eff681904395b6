"""The layer on explicit mesh axes, where the types say how the tokens and the experts are split.

Each step of a device's router runs in a shard_map. What it returns has two more leading axes, for
the shards of the tokens and of the experts. The products stay outside the shard_maps. There their
partial sums are not narrowed, and the scales of a recipe do not depend on the mesh.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import lax

from jax_gemm._src.core import compat
from jax_gemm._src.core.activation import Unfused
from jax_gemm._src.core.aliases import PyTree, Split
from jax_gemm._src.core.axes import partition_spec, shards, splits, splits_of
from jax_gemm._src.core.spec import PARAMS, GemmSpec, Operands, flatten
from jax_gemm._src.experts import dispatch as dispatch_lib
from jax_gemm._src.experts import layer as layer_lib
from jax_gemm._src.experts import routers
from jax_gemm._src.experts.layer import Arrays, Choices, Layer
from jax_gemm._src.experts.routers import Plan, Router

_TOKENS, _EXPERTS = -1, -2  # The labels of the two leading axes.


class Layout(NamedTuple):
    """The mesh axes that split each part of a layer."""

    tokens: tuple[Split, ...]  # For each axis of the tokens.
    experts: Split
    hidden: Split

    @property
    def leading(self) -> tuple[Split, Split]:
        return tuple(x for x in flatten(self.tokens) if x not in self.experts), self.experts

    @property
    def summed(self) -> Split:
        """Along these, each device has all the tokens, and returns a partial sum."""
        return tuple(x for x in self.experts if x not in flatten(self.tokens))

    def own_sizes(self, whole: dispatch_lib.Sizes, mesh: PyTree) -> dispatch_lib.Sizes:
        tokens = (n // shards(mesh, x) for n, x in zip(whole.tokens, self.tokens, strict=True))
        experts = whole.experts // shards(mesh, self.experts)
        return whole._replace(tokens=tuple(tokens), experts=experts)


@dataclasses.dataclass(frozen=True)
class _OnMesh:
    """A `Router` for whole arrays."""

    local: Router
    layout: Layout
    mesh: jax.sharding.AbstractMesh
    wanted: tuple[Split, ...]  # How the result should be split.

    @property
    def sorts_lines(self) -> bool:
        return self.local.sorts_lines

    def _per_shard(
        self, step: Callable[..., PyTree], out: PyTree, of_experts: PyTree, *of_tokens: jax.Array
    ) -> PyTree:
        """Calls `step(*of_experts, *of_tokens)`, without the leading axes of the former."""
        tokens = partition_spec(self.layout.tokens)
        specs = (
            partition_spec(self.layout.leading),
            *(tokens if x.ndim else jax.P() for x in of_tokens),
        )

        def local(of_experts: PyTree, *of_tokens: jax.Array) -> PyTree:
            return step(*jax.tree.map(lambda x: x[0, 0], of_experts), *of_tokens)

        with jax.sharding.use_abstract_mesh(self.mesh):
            mapped = jax.shard_map(local, in_specs=specs, out_specs=out)
            return mapped(*jax.sharding.reshard((of_experts, *of_tokens), specs))

    def _for_experts(self, step: Callable[..., jax.Array], plan: Plan, x: jax.Array) -> jax.Array:
        out = partition_spec(self.layout.leading)
        y: jax.Array = self._per_shard(lambda *a: step(*a)[None, None], out, (plan,), x)
        return y

    def _for_tokens(
        self, step: Callable[..., jax.Array], of_experts: PyTree, *of_tokens: jax.Array
    ) -> jax.Array:
        # The sum over the experts is scattered along the first axis that is wanted split by some.
        out, axis, summed = [*self.layout.tokens, ()], 0, self.layout.summed
        scattered: Split = ()
        for i, (own, wanted) in enumerate(zip(out, self.wanted, strict=False)):
            further = itertools.takewhile(summed.__contains__, wanted[len(own) :])
            if not scattered and wanted[: len(own)] == own:
                axis, scattered = i, tuple(further)
        out[axis] += scattered
        summed = tuple(name for name in summed if name not in scattered)

        def local(*arguments: PyTree) -> jax.Array:
            y = step(*arguments)
            if scattered:
                y = lax.psum_scatter(y, scattered, scatter_dimension=axis, tiled=True)
            return lax.psum(y, summed) if summed else y

        y: jax.Array = self._per_shard(local, partition_spec(out), of_experts, *of_tokens)
        return y

    def plan(self, ids: jax.Array, first: jax.Array) -> tuple[Plan, jax.Array]:
        def local(ids: jax.Array, first: jax.Array) -> tuple[Plan, jax.Array]:
            plan, overflows = self.local.plan(ids, first)
            return jax.tree.map(lambda x: x[None, None], plan), overflows

        out = partition_spec(self.layout.leading), partition_spec(self.layout.tokens)
        found: tuple[Plan, jax.Array] = self._per_shard(local, out, (), ids, first)
        return found

    def send(self, plan: Plan, x: jax.Array) -> jax.Array:
        return self._for_experts(self.local.send, plan, x)

    def shares(self, plan: Plan, weights: jax.Array) -> jax.Array:
        return self._for_experts(self.local.shares, plan, weights)

    def receive(self, plan: Plan, lines: jax.Array) -> jax.Array:
        return self._for_tokens(self.local.receive, (plan, lines))

    def combine(self, plan: Plan, y: jax.Array, weights: jax.Array) -> jax.Array:
        return self._for_tokens(self.local.combine, (plan, y), weights)


def _with_leading_axes(spec: GemmSpec, out: jax.NamedSharding) -> GemmSpec:
    assert spec.ragged is not None
    both = (_TOKENS, _EXPERTS)
    return spec.replace(
        formats=spec.formats._replace(b=spec.formats.b.with_leading_axis(_EXPERTS)),
        a=both + spec.a,
        b=(_EXPERTS, *spec.b),
        out=both + spec.out,
        bias=spec.bias and (_EXPERTS, *spec.bias),
        ragged=spec.ragged._replace(sizes=both + spec.ragged.sizes),
        out_sharding=out,
    )


def _by_shard(operands: Operands, experts: Split, count: int) -> Operands:
    taken = {*experts, *compat.vmapped_mesh_axes()}

    def reshaped(x: jax.Array) -> jax.Array:
        rest: Sequence[Split] = splits_of(jax.typeof(x))[1:]
        rest = [tuple(name for name in split if name not in taken) for split in rest]
        shape = (count, x.shape[0] // count, *x.shape[1:])
        return lax.reshape(x, shape, out_sharding=partition_spec((experts, (), *rest)))

    names = ("b", "bias", *PARAMS["b"])
    return operands._replace(**{x: tuple(map(reshaped, getattr(operands, x))) for x in names})


def run(
    layer: Layer,
    request: dispatch_lib.Request,
    layout: Layout,
    out: jax.NamedSharding,
    arrays: Arrays,
    choices: Choices,
    function: Unfused | None,
) -> tuple[jax.Array, jax.Array]:
    """As `layer.run`. `out` is the sharding that the result should have."""
    mesh = out.mesh.abstract_mesh
    dispatch = dispatch_lib.choose(
        request,
        layout.own_sizes(layer.sizes, mesh.shape),
        mesh.shape,
        layout.experts,
        tuple(flatten(layout.tokens)),
        dispatch_lib.pads_buffers(mesh),
    )
    layer = layer.with_hints(dispatch)
    first, second = (
        _with_leading_axes(spec, jax.NamedSharding(mesh, partition_spec((*layout.leading, (), x))))
        for spec, x in ((layer.first, layout.hidden), (layer.second, ()))
    )
    inner, outer = (
        _by_shard(x, layout.experts, dispatch.expert_shards) for x in (arrays.inner, arrays.outer)
    )
    return layer_lib.run(
        dataclasses.replace(layer, first=first, second=second),
        _OnMesh(routers.on_a_device(dispatch), layout, mesh, tuple(splits(out))),
        arrays._replace(inner=inner, outer=outer),
        choices,
        function,
    )
