"""Lowers a head to its loop over chunks, on one device or on several.

Each device takes its own tokens and its own share of the vocabulary, with all of K. The devices
then meet only after their loops, to add up a few numbers for each token, or the gradients.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule

from jax_gemm._src.backends import lowering
from jax_gemm._src.backends.choice import Nested
from jax_gemm._src.backends.site import Site
from jax_gemm._src.core.aliases import Aval, MeshShape, Shaped, Split
from jax_gemm._src.core.axes import freely, shards
from jax_gemm._src.core.spec import flatten
from jax_gemm._src.loss import chunks
from jax_gemm._src.loss.head import Head, head_p, result_types
from jax_gemm._src.sharding import partition
from jax_gemm._src.sharding.placement import mesh_axes

# A CPU is fastest while the logits of a chunk stay in its last cache. Other devices need enough
# work for all of their cores.
CPU_CHUNK_BYTES, _CHUNK_BYTES = 16 << 20, 64 << 20


def unsplit(head: Head, *flat: jax.Array, chunk_bytes: int = _CHUNK_BYTES) -> list[jax.Array]:
    """Equals the primitive, in plain JAX but for the products."""
    run = functools.partial(chunks.compute, head, chunk_bytes, chunks.Devices())
    return freely(run, result_types(*map(jax.typeof, flat), head=head), *flat)


def _shares(
    head: Head,
    chunk_bytes: int,
    mesh: MeshShape,
    types: Sequence[Shaped],
    splits: Sequence[Sequence[Split]],
) -> partition.Shares:
    """A mesh axis that splits both the tokens and the vocabulary goes to the tokens."""
    tensors = list(zip(head.operand_axes + head.result_axes, types, splits, strict=True))
    layout: dict[int, Split] = {}
    for label in head.spec.out:
        having = [(axes.index(label), x, split) for axes, x, split in tensors if label in axes]
        units = 1 if label in head.spec.padded else math.gcd(*(x.shape[i] for i, x, _ in having))
        is_free = functools.partial(lambda taken, x: x not in taken, flatten(layout.values()))
        seen = (tuple(itertools.takewhile(is_free, split[i])) for i, _, split in having)
        layout[label] = next((x for x in seen if x and units % shards(mesh, x) == 0), ())
    devices = chunks.Devices(mesh_axes(layout, head.tokens), layout[head.vocabulary])
    operands, results = (
        partition.specs([layout] * len(axes), axes)
        for axes in (head.operand_axes, head.result_axes)
    )
    compute = functools.partial(chunks.compute, head, chunk_bytes, devices)
    return partition.Shares(operands, results, compute)


def _rule(head: Head, types: Sequence[Aval]) -> SdyShardingRule:
    factors = partition.Factors(head.spec.padded, head.operand_axes + head.result_axes, types)
    mappings, count = [ArrayMapping(*x) for x in factors.mappings], len(head.operand_axes)
    return SdyShardingRule(tuple(mappings[:count]), tuple(mappings[count:]), **factors.sizes)


def _decide(site: Site, operands: Sequence[Aval], results: Sequence[Aval], *, head: Head) -> Nested:
    chunk_bytes = CPU_CHUNK_BYTES if site.platform == "cpu" else _CHUNK_BYTES
    whole = functools.partial(unsplit, head, chunk_bytes=chunk_bytes)
    if not site.spans_devices or any(0 in x.shape for x in operands):
        return Nested(whole)
    share, types = functools.partial(_shares, head, chunk_bytes), (*operands, *results)
    if mesh := partition.explicit_mesh(types):
        return Nested(partition.on_explicit_axes(share, mesh, operands, results), mesh)
    if not site.may_call_back:
        return Nested(whole)
    key = f"{partition.key_of(head.spec)} {head[1:]} {chunk_bytes}"
    return Nested(whole, callback=partition.Callback(share, _rule(head, types), key))


lowering.register(head_p, _decide)
