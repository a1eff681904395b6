"""How the devices share a layer: who has which experts, and how the tokens get to them.

It is arithmetic on sizes, and touches no array.
"""

import dataclasses
import fractions
import math
from typing import Literal, NamedTuple

import jax

from jax_gemm._src.core.aliases import DType, MeshShape, Shape, Size, Split
from jax_gemm._src.core.axes import shards
from jax_gemm._src.core.dtypes import accumulator
from jax_gemm._src.operands.groups import MAX_ROWS

DispatchName = Literal["gather", "all_to_all"]


class Request(NamedTuple):
    """What the caller has asked for."""

    dispatch: DispatchName | None = None
    capacity_factor: float | None = None


class Sizes(NamedTuple):
    """Those of a layer, on one device or as a whole."""

    tokens: Shape
    top_k: Size
    experts: Size
    widths: tuple[Size, Size]  # Of a token, and of its result.
    dtypes: tuple[DType, DType]  # The same, as the experts read and return them.

    @property
    def assignments(self) -> Size:
        return math.prod(self.tokens) * self.top_k


@dataclasses.dataclass(frozen=True)
class Dispatch:
    """The part of one device."""

    sizes: Sizes
    # The mesh axes that split the experts, outermost first, with their sizes.
    axes: tuple[tuple[object, int], ...] = ()
    # Those of them that also split the tokens. Along the others, the caller adds up the results.
    peer_axes: Split = ()
    name: DispatchName = "gather"
    # The most assignments that this device's tokens may make to one device's experts.
    capacity: Size | None = None
    note: str = ""  # For `explain`.

    @property
    def expert_shards(self) -> int:
        return math.prod(size for _, size in self.axes)

    @property
    def peers(self) -> int:
        return math.prod(size for name, size in self.axes if name in self.peer_axes)

    @property
    def rows_per_peer(self) -> Size:
        return self.sizes.assignments if self.capacity is None else self.capacity

    @property
    def rows(self) -> Size:
        """The size of the experts' buffers."""
        return self.peers * self.rows_per_peer


def _capacity(factor: float | None, assignments: Size, devices: int) -> Size | None:
    if factor is None:
        return None
    if jax.export.is_symbolic_dim(assignments):
        raise ValueError(
            f"moe: capacity_factor needs a fixed number of assignments, but there are "
            f"{assignments}. Export with fixed token axes, or without a capacity."
        )
    # As a decimal, so that 1.1 times 10 is 11.
    return min(math.ceil(fractions.Fraction(str(factor)) * assignments / devices), assignments)


def sent_bytes(dispatch: Dispatch, is_padded: bool) -> dict[DispatchName, int]:
    """What one device would send in a forward pass, if the experts are evenly loaded."""
    sizes, others = dispatch.sizes, dispatch.peers - 1
    (d, n), (x, y) = sizes.widths, sizes.dtypes
    wide = accumulator(y).itemsize
    gathered = d * x.itemsize + n * wide + sizes.top_k * (4 + wide)
    even = -(-sizes.assignments // dispatch.expert_shards)
    rows = dispatch.rows_per_peer if is_padded else min(even, dispatch.rows_per_peer)
    return {
        "gather": others * math.prod(sizes.tokens) * gathered,
        "all_to_all": others * rows * (d * x.itemsize + n * y.itemsize),
    }


def _in_words(count: int) -> str:
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count} bytes"


def choose(
    request: Request, sizes: Sizes, mesh: MeshShape, experts: Split, tokens: Split, is_padded: bool
) -> Dispatch:
    """`sizes` are one device's, and `experts` and `tokens` are the mesh axes that split those."""
    dispatch = Dispatch(
        sizes,
        axes=tuple((name, mesh[name]) for name in experts),
        peer_axes=tuple(name for name in experts if name in tokens),
        capacity=_capacity(request.capacity_factor, sizes.assignments, shards(mesh, experts)),
    )
    if dispatch.peers == 1:
        return dispatch
    if dispatch.rows > MAX_ROWS:
        raise ValueError(
            f"moe: one device could get {dispatch.rows} assignments from its {dispatch.peers} "
            f"peers, and has room for {MAX_ROWS}. Pass a capacity_factor."
        )
    sent = sent_bytes(dispatch, is_padded)
    name = request.dispatch or min(sent, key=sent.__getitem__)
    note = (
        f"dispatch={name!r} among {dispatch.peers} devices, "
        f"{'as requested' if request.dispatch else 'which sends less'}: each sends "
        + ", or ".join(f"{_in_words(count)} with {way}" for way, count in sent.items())
        + f", and has room for {dispatch.rows} rows"
    )
    return dataclasses.replace(dispatch, name=name, note=note)


def pads_buffers(mesh: jax.sharding.AbstractMesh) -> bool:
    """Whether the mesh's devices are CPUs. One without devices stands for JAX's default ones."""
    device = mesh.abstract_device
    return (device.device_kind if device else jax.default_backend()) == "cpu"
