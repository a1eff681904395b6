"""Carries a kernel's metadata and its sharding over to the arrays that it is packed into.

A kernel's axes are its stack, its inputs and its outputs. Those of a packed array are the stack,
the panels of outputs, the words or blocks of inputs, and the 16 columns of a panel. So a sharding
is rewritten, and any other metadata is copied.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from flax.core import spmd
from jax import lax

from jax_gemm._src.operands.packed import Packed

# They convert floats, and those that are packed have been through them.
_VALUE_HOOKS = ("on_create_value", "on_get_value", "on_set_value")


@dataclasses.dataclass(frozen=True)
class _Names:
    """What the entries of a spec stand for. Flax lets the mesh and the rules be given later."""

    mesh: Any
    rules: Any = None

    def mesh_axes(self, entry: Any) -> tuple[Any, ...]:
        (found,) = spmd.get_pspec((entry,), self.rules)
        return found if isinstance(found, tuple) else () if found is None else (found,)

    def shards(self, entry: Any) -> int:
        return math.prod(self.mesh.shape.get(axis, 1) for axis in self.mesh_axes(entry))

    def merged(self, entries: Sequence[Any]) -> Any:
        """The entry for several axes that become one."""
        splitting = [x for x in entries if self.shards(x) > 1]
        if len(splitting) > 1:
            return tuple(axis for x in splitting for axis in self.mesh_axes(x))
        return next(iter(splitting or filter(self.mesh_axes, entries)), None)


class Heritage:
    """What the panels and the scale get from a kernel with so many input and output axes."""

    def __init__(self, kernel: Any, value: Any, ranks: tuple[int, int], packed: Packed) -> None:
        found = kernel.get_metadata() if isinstance(kernel, nnx.Variable) else {}
        self._metadata = {name: x for name, x in found.items() if name not in _VALUE_HOOKS}
        self._rank, self._ranks, self._packed = value.ndim, ranks, packed
        placed = None if isinstance(value, jax.core.Tracer) else getattr(value, "sharding", None)
        self._placed = placed if isinstance(placed, jax.NamedSharding) else None
        self._is_explicit = bool(jax.typeof(value).sharding.mesh.explicit_axes)

        declared = found.get("out_sharding")
        # A device's layout for the floats says nothing about the panels.
        self._declared = getattr(declared, "sharding", declared)
        meshes = [found.get("mesh"), *(getattr(x, "mesh", None) for x in (self._declared, placed))]
        mesh = next((x for x in meshes if x is not None), jax.sharding.get_abstract_mesh())
        self._names = _Names(mesh, found.get("sharding_rules"))

    def _entries(self, spec: Any, names: _Names) -> tuple[list[Any], Any, Any]:
        """Those of the stack, of N and of K."""
        entries = [*spec, *[None] * (self._rank - len(spec))]
        n_start = len(entries) - self._ranks[1]
        k_start = n_start - self._ranks[0]
        n, k = names.merged(entries[n_start:]), names.merged(entries[k_start:n_start])
        return entries[:k_start], n, k

    def _spec(self, spec: Any, names: _Names, array: Any) -> tuple[Any, ...]:
        """N and K stay split only in whole panels, words and blocks."""

        def if_even(entry: Any, size: int, padding: int = 0) -> Any:
            return entry if size > 1 and not padding and size % names.shards(entry) == 0 else None

        stack, n, k = self._entries(spec, names)
        n_padding, k_padding = self._packed.format.padding
        if self._packed.format.dtype == "int4":
            k = if_even(k, self._packed.scale.shape[-2])
        panels, words = array.shape[-3:-1]
        return *stack, if_even(n, panels, n_padding), if_even(k, words, k_padding), None

    def _given(self) -> tuple[Any, _Names]:
        """The spec of the kernel: as it lies if that is known, or else as it is declared."""
        if self._placed is not None:
            return self._placed.spec, _Names(self._placed.mesh)
        return getattr(self._declared, "spec", self._declared) or (), self._names

    def loses_a_split(self) -> bool:
        spec, names = self._given()
        _, *before = self._entries(spec, names)
        after = self._spec(spec, names, self._packed.panels_v1)[-3:-1]
        return any(names.shards(x) > names.shards(y) for x, y in zip(before, after, strict=True))

    def _place(self, array: jax.Array) -> Any:
        """On explicit axes, `pack` has done this by the same rule."""
        spec, names = self._given()
        is_wanted = self._placed is not None or self._metadata.get("eager_sharding")
        if not (is_wanted and 0 < len(spec) <= self._rank) or self._is_explicit:
            return array
        axes = [names.mesh_axes(entry) for entry in self._spec(spec, names, array)]
        if names.mesh.empty or not set(names.mesh.auto_axes).issuperset(sum(axes, ())):
            return array
        sharding = jax.NamedSharding(names.mesh, jax.P(*(x or None for x in axes)))
        return lax.with_sharding_constraint(array, sharding)

    def variable(self, kind: type[nnx.Variable[Any]], array: jax.Array) -> nnx.Variable[Any]:
        metadata = dict(self._metadata)
        if declared := self._declared:
            spec = self._spec(getattr(declared, "spec", declared), self._names, array)
            metadata["out_sharding"] = (
                declared.update(spec=jax.P(*spec))
                if isinstance(declared, jax.NamedSharding)
                else jax.P(*spec)
                if isinstance(declared, jax.P)
                else spec
            )
        # Given a sharding, the constructor would demand a mesh, which need not be set any more.
        flags = {name: metadata.pop(name) for name in kind.required_metadata if name in metadata}
        variable = kind(self._place(array), **flags)
        if metadata:
            variable.set_metadata(**metadata)
        return variable
