"""Carries a kernel's metadata and its sharding over to the arrays that it is packed into.

A kernel's axes are its stack, its inputs and its outputs. Those of a packed array are the stack,
the panels of outputs, the words or blocks of inputs, and the 16 columns of a panel. So a sharding
is rewritten, and any other metadata is copied.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import jax
from flax import nnx
from flax.core import spmd
from flax.typing import LogicalRules
from jax import lax

from jax_gemm._src.core.aliases import Mesh, Split
from jax_gemm._src.inference import modes
from jax_gemm._src.operands.packed import Packed, panels_of

# These hooks convert floats. The packed values have been through them, and do not inherit them.
_VALUE_HOOKS = ("on_create_value", "on_get_value", "on_set_value")

# What a sharding says of one axis: None, a mesh axis, a logical name for one, or a tuple of those.
Entry: TypeAlias = Hashable
Spec: TypeAlias = Sequence[Entry] | jax.P


class Ranks(NamedTuple):
    """How many of a kernel's last axes are inputs, and how many after those are outputs."""

    inputs: int
    outputs: int


class _Entries(NamedTuple):
    """A kernel's spec, once its outputs are one axis N and its inputs one axis K."""

    stack: list[Entry]
    n: Entry
    k: Entry


@dataclasses.dataclass(frozen=True)
class _Names:
    """What the entries of a spec stand for. Flax lets the mesh and the rules be given later."""

    mesh: Mesh
    rules: LogicalRules | None = None

    def mesh_axes(self, entry: Entry) -> Split:
        (found,) = spmd.get_pspec((entry,), self.rules)
        if found is None:
            return ()
        return found if isinstance(found, tuple) else (found,)

    def shards(self, entry: Entry) -> int:
        return math.prod(self.mesh.shape.get(axis, 1) for axis in self.mesh_axes(entry))

    def merged(self, entries: Sequence[Entry]) -> Entry:
        """The entry for several axes that become one."""
        splitting = [x for x in entries if self.shards(x) > 1]
        if len(splitting) > 1:
            return tuple(axis for x in splitting for axis in self.mesh_axes(x))
        return next(iter(splitting or filter(self.mesh_axes, entries)), None)


class Heritage:
    """What the panels and the scale of `packed` inherit from `kernel`, which holds `value`.

    A kernel can have two shardings: the one that its value is placed with, and the one that its
    metadata declares, for Flax to apply later. The packed arrays get each, rewritten.
    """

    def __init__(
        self,
        kernel: nnx.Variable[jax.Array] | jax.Array,
        value: jax.Array,
        ranks: Ranks,
        packed: Packed,
    ) -> None:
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

    def _entries(self, spec: Spec, names: _Names) -> _Entries:
        entries = [*spec, *[None] * (self._rank - len(spec))]
        n_start = len(entries) - self._ranks.outputs
        k_start = n_start - self._ranks.inputs
        n, k = names.merged(entries[n_start:]), names.merged(entries[k_start:n_start])
        return _Entries(entries[:k_start], n, k)

    def _packed_entries(self, spec: Spec, names: _Names, array: jax.Array) -> _Entries:
        """In a packed array, N and K stay split only in whole panels, words and blocks."""
        stack, n, k = self._entries(spec, names)
        keeps_n, keeps_k = modes.stays_split(self._packed, array, names.shards(n), names.shards(k))
        return _Entries(stack, n if keeps_n else None, k if keeps_k else None)

    def _packed_spec(self, spec: Spec, names: _Names, array: jax.Array) -> tuple[Entry, ...]:
        """The columns of a panel, which come last, are never split."""
        stack, n, k = self._packed_entries(spec, names, array)
        return *stack, n, k, None

    def _given(self) -> tuple[Spec, _Names]:
        """The spec of the kernel: as it is placed if that is known, or else as it is declared."""
        if self._placed is not None:
            return self._placed.spec, _Names(self._placed.mesh)
        return getattr(self._declared, "spec", self._declared) or (), self._names

    def loses_a_split(self) -> bool:
        """Whether N or K is split over fewer devices in the panels than in the kernel."""
        spec, names = self._given()
        before = self._entries(spec, names)
        after = self._packed_entries(spec, names, panels_of(self._packed))
        pairs = (before.n, after.n), (before.k, after.k)
        return any(names.shards(old) > names.shards(new) for old, new in pairs)

    def _place(self, array: jax.Array) -> jax.Array:
        """Shards an array over auto axes. On explicit axes, `pack` has done so by the same rule."""
        spec, names = self._given()
        is_wanted = self._placed is not None or self._metadata.get("eager_sharding")
        if not (is_wanted and 0 < len(spec) <= self._rank) or self._is_explicit:
            return array
        axes = [names.mesh_axes(entry) for entry in self._packed_spec(spec, names, array)]
        if names.mesh.empty or not set(names.mesh.auto_axes).issuperset(sum(axes, ())):
            return array
        sharding = jax.NamedSharding(names.mesh, jax.P(*(x or None for x in axes)))
        placed: jax.Array = lax.with_sharding_constraint(array, sharding)
        return placed

    def _declaration(
        self, declared: jax.NamedSharding | Spec, array: jax.Array
    ) -> jax.NamedSharding | Spec:
        """The sharding to declare for an array, in the form in which the kernel's was declared."""
        if isinstance(declared, jax.NamedSharding):
            return declared.update(
                spec=jax.P(*self._packed_spec(declared.spec, self._names, array))
            )
        spec = self._packed_spec(declared, self._names, array)
        return jax.P(*spec) if isinstance(declared, jax.P) else spec

    def variable(
        self, kind: type[nnx.Variable[jax.Array | None]], array: jax.Array
    ) -> nnx.Variable[jax.Array | None]:
        """Makes the variable for the panels or for the scale."""
        metadata = dict(self._metadata)
        if self._declared:
            metadata["out_sharding"] = self._declaration(self._declared, array)
        # Given a sharding, the constructor would demand a mesh, which need not be set any more.
        flags = {name: metadata.pop(name) for name in kind.required_metadata if name in metadata}
        variable = kind(self._place(array), **flags)
        if metadata:
            variable.set_metadata(**metadata)
        return variable
