"""Finds out how the mesh splits a layer, checks that this suits the request, and runs the layer."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jax_gemm._src.backends import site
from jax_gemm._src.core import compat
from jax_gemm._src.core.activation import Unfused
from jax_gemm._src.core.aliases import Aval, PyTree, Split
from jax_gemm._src.core.axes import explicit_sharding, on_mesh, partition_spec, shards, splits_of
from jax_gemm._src.core.spec import flatten
from jax_gemm._src.experts import automatic, explicit, routers
from jax_gemm._src.experts import dispatch as dispatch_lib
from jax_gemm._src.experts import layer as layer_lib
from jax_gemm._src.experts.layer import Arrays, Choices, Layer
from jax_gemm._src.sharding.partition import explicit_mesh

# The result in the accumulator's dtype, and which assignments were dropped for capacity.
Outcome = tuple[jax.Array, jax.Array]


class Inputs(NamedTuple):
    arrays: Arrays
    choices: Choices

    @property
    def types(self) -> list[Aval]:
        return [jax.typeof(x) for x in jax.tree.leaves(self)]


def _names(axes: Split) -> str:
    return repr(axes[0] if len(axes) == 1 else axes)


def _large(mesh: AbstractMesh, axes: Any) -> Split:
    return tuple(name for name in axes if mesh.shape[name] > 1)


@dataclasses.dataclass(frozen=True)
class Call:
    layer: Layer
    request: dispatch_lib.Request
    expert_axis: Split | None
    function: Unfused | None

    def run(self, inputs: Inputs, out: jax.NamedSharding | None) -> Outcome:
        """`out` is the sharding that the caller wants for the result."""
        mesh = site.visible_mesh(inputs.types)
        if missing := [name for name in self.expert_axis or () if name not in mesh.shape]:
            raise ValueError(
                f"moe: expert_axis names {missing[0]!r}, but the mesh has the axes "
                f"{mesh.axis_names}. Name one of those, and set the mesh with jax.set_mesh."
            )
        found = out or next(filter(None, map(explicit_sharding, inputs.types)), None)
        if found is None:
            return self._without_explicit_axes(mesh, inputs)
        x = jax.typeof(inputs.arrays.x)
        out = out or found.update(spec=jax.P(*x.sharding.spec[: x.ndim - 1]))
        with jax.sharding.use_abstract_mesh(out.mesh.abstract_mesh):
            y, dropped = self._on_explicit_axes(
                jax.tree.map(lambda x: on_mesh(x, out), inputs), out
            )
            return jax.sharding.reshard(y, out), dropped

    def _on_each_device(self, mesh: AbstractMesh, inputs: Inputs, axes: Split = ()) -> Outcome:
        """The arrays are those of one device along `axes`, which are manual."""
        sizes = self.layer.sizes
        pads = bool(axes) and dispatch_lib.pads_buffers(mesh)
        axes = () if self._is_empty else _large(mesh, axes)
        dispatch = dispatch_lib.choose(self.request, sizes, mesh.shape, axes, axes, pads)
        router = routers.on_a_device(dispatch)
        return layer_lib.run(self.layer.with_hints(dispatch), router, *inputs, self.function)

    @property
    def _is_empty(self) -> bool:
        sizes = self.layer.sizes
        return 0 in (sizes.assignments, sizes.experts, *sizes.widths)

    def _manual_axes(self, mesh: AbstractMesh, inputs: Inputs) -> Split:
        """Those along which the layer moves the tokens, inside the caller's shard_map."""
        if self.expert_axis is not None:
            if others := [x for x in self.expert_axis if x not in mesh.manual_axes]:
                raise ValueError(
                    f"moe: inside a shard_map, expert_axis must be among its axes "
                    f"{mesh.manual_axes}, but names {others[0]!r}. Add that to its axis_names."
                )
            return self.expert_axis
        if self.request.dispatch is None or not _large(mesh, mesh.manual_axes):
            return ()
        of_tokens, of_experts = (
            jax.typeof(x).manual_axis_type.varying
            for x in (inputs.arrays.x, inputs.arrays.inner.b[0])
        )
        shared = tuple(x for x in mesh.manual_axes if x in of_tokens and x in of_experts)
        if len(shared) != 1:
            raise ValueError(
                f"moe: dispatch={self.request.dispatch!r} needs the mesh axis that splits both the "
                f"tokens and the experts, but their types show {shared or 'none'} in this "
                "shard_map. Name it with expert_axis."
            )
        return shared

    def _without_explicit_axes(self, mesh: AbstractMesh, inputs: Inputs) -> Outcome:
        if mesh.manual_axes:
            return self._on_each_device(mesh, inputs, self._manual_axes(mesh, inputs))
        is_symbolic = any(jax.export.is_symbolic_dim(n) for x in inputs.types for n in x.shape)
        if not _large(mesh, mesh.auto_axes) or is_symbolic or self._is_empty:
            return self._on_each_device(mesh, inputs)
        if self.expert_axis is not None or self.request.capacity_factor is not None:
            return self._on_named_axes(mesh, inputs)
        if self.function is None and automatic.can_run(self.layer):
            y = automatic.run(self.layer, self.request, *inputs)
            return y, jnp.zeros_like(inputs.choices.ids, bool)
        if self.request.dispatch is not None:
            return self._on_named_axes(mesh, inputs)
        return self._on_each_device(mesh, inputs)

    def _on_named_axes(self, mesh: AbstractMesh, inputs: Inputs) -> Outcome:
        """Makes auto axes explicit. All of them split the tokens, and some the experts."""
        axes, sizes = mesh.axis_names, self.layer.sizes
        if self.expert_axis is None and len(axes) > 1:
            raise ValueError(
                f"moe: on the auto axes {axes}, a capacity_factor needs to know which of them "
                "splits the experts, and so does a dispatch with a recipe, int8 activations or a "
                "function as the activation. Name it with expert_axis, or use explicit axes."
            )
        count = math.prod(sizes.tokens)
        if count % mesh.size != 0:
            raise ValueError(
                f"moe: on auto axes, expert_axis and capacity_factor split the {count} tokens over "
                f"all {mesh.size} devices, which does not go evenly. Pad them with tokens whose "
                "expert_ids are -1, or use explicit axes."
            )
        experts = self.expert_axis or axes
        self._check_division(mesh, experts)
        layer = dataclasses.replace(self.layer, sizes=sizes._replace(tokens=(count,)))
        call = dataclasses.replace(self, layer=layer, expert_axis=experts)

        def each(of_tokens: PyTree, of_experts: PyTree, of_scalar: PyTree) -> Inputs:
            arrays, choices = inputs
            inner, outer = jax.tree.map(of_experts, (arrays.inner, arrays.outer))
            x, weights, ids = map(of_tokens, (arrays.x, arrays.weights, choices.ids))
            return Inputs(Arrays(x, weights, inner, outer), Choices(ids, of_scalar(choices.first)))

        specs = each(lambda _: jax.P(axes), lambda _: jax.P(experts), lambda _: jax.P())
        flat = each(lambda x: x.reshape(count, x.shape[-1]), lambda x: x, lambda x: x)
        with jax.sharding.use_abstract_mesh(mesh):
            results = jax.sharding.explicit_axes(
                lambda x: call.run(x, None), axes=mesh.auto_axes, in_sharding=(specs,)
            )(flat)
        y, dropped = (x.reshape(*sizes.tokens, x.shape[-1]) for x in results)
        return y, dropped

    def _check_division(self, mesh: AbstractMesh, experts: Split) -> None:
        count, parts = self.layer.sizes.experts, shards(mesh.shape, experts)
        if count % parts != 0:
            raise ValueError(
                f"moe: the {count} experts do not divide among the {parts} devices of the mesh "
                f"axis {_names(experts)}. Use an axis whose size divides {count}, or pad the "
                "weights with experts that no token chooses."
            )

    def _on_explicit_axes(self, inputs: Inputs, out: jax.NamedSharding) -> Outcome:
        mesh = out.mesh.abstract_mesh
        if mesh.manual_axes and not mesh.auto_axes:
            # JAX cannot differentiate a shard_map inside another, so the tokens are gathered.
            arrays, choices = inputs
            tokens = jax.sharding.reshard((arrays.x, arrays.weights, choices.ids), jax.P())
            second = self.layer.second.replace(out_sharding=out.update(spec=jax.P()))
            call = dataclasses.replace(self, layer=dataclasses.replace(self.layer, second=second))
            inputs = Inputs(
                arrays._replace(x=tokens[0], weights=tokens[1]), choices._replace(ids=tokens[2])
            )
            return call._on_each_device(mesh, inputs, self._manual_axes(mesh, inputs))
        if explicit_mesh(inputs.types) and not self._is_empty:
            layout = self._layout(mesh, inputs)
            return explicit.run(self.layer, self.request, layout, out, *inputs, self.function)
        # Explicit axes do not allow a sort along them, so they become auto ones.
        ids = jax.typeof(inputs.choices.ids).sharding
        outcome: Outcome = jax.sharding.auto_axes(
            lambda x: self.run(x, None), axes=mesh.explicit_axes, out_sharding=(out, ids)
        )(inputs)
        return outcome

    def _layout(self, mesh: AbstractMesh, inputs: Inputs) -> explicit.Layout:
        taken, arrays, second = compat.vmapped_mesh_axes(), inputs.arrays, self.layer.second

        def usable(array: jax.Array) -> list[Split]:
            found = splits_of(jax.typeof(array))
            return [tuple(axis for axis in split if axis not in taken) for split in found]

        matrices = arrays.inner.b + arrays.outer.b
        experts = max((usable(x)[0] for x in matrices), key=len)
        if self.expert_axis is not None:
            experts = _large(mesh, self.expert_axis)
            self._check_division(mesh, experts)
        tokens = tuple(usable(arrays.x)[:-1])
        # The hidden layer is split like the rows of the second weights.
        (label,) = second.summed
        hidden: Split = ()
        if label not in second.padded:
            split = usable(arrays.outer.b[0])[second.b.index(label)]
            hidden = tuple(name for name in split if name not in (*flatten(tokens), *experts))
        # An axis of size 1 splits nothing, but shows that the program is meant for a larger mesh.
        is_named = self.expert_axis or any(any(jax.typeof(x).sharding.spec[:1]) for x in matrices)
        shares_axis = set(experts) & set(flatten(tokens)) or (is_named and not experts)
        if self.request.dispatch == "all_to_all" and not shares_axis:
            raise ValueError(
                "moe: dispatch='all_to_all' needs a mesh axis that splits both the tokens and the "
                f"experts, but x is split as {partition_spec(tokens)} and the experts as "
                f"{partition_spec([experts])}. Shard both along one axis, or pass dispatch=None."
            )
        return explicit.Layout(tokens, experts, hidden)
