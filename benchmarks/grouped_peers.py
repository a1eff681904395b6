"""Each library's fastest way to run a grouped case, as in peers.py.

The loops are given the sizes as constants, which a model with a router could not do under jit.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from benchmarks import arrays
from benchmarks.cases import Run
from benchmarks.grouped_cases import TOP_K, GroupedCase

if TYPE_CHECKING:
    from jax import Array
    from jax.typing import ArrayLike

    RaggedDot = Callable[[Array, Array, Array], Array]


def _jitted(
    case: GroupedCase, layer: Callable[..., Array], inputs: list[Array], routing: ArrayLike
) -> Run:
    """`routing` is the group sizes or the experts' ids, which `layer` takes after x and w."""
    import jax

    @jax.jit
    def run(routing: Array, x: Array, w: Array, *rest: Array) -> list[Array]:
        if case.kind != "ragged_grad":
            return [layer(x, w, routing, *rest)]
        y, pull = jax.vjp(lambda x, w: layer(x, w, routing), x, w)
        return [y, *pull(*rest)]

    return functools.partial(run, jax.numpy.array(routing), *inputs)


def _with_ragged_dot(case: GroupedCase, ragged_dot: RaggedDot) -> Run:
    import jax
    import jax.numpy as jnp

    def moe(x: Array, gate: Array, ids: Array, up: Array, down: Array, weights: Array) -> Array:
        order = jnp.argsort(ids.ravel())
        sizes, rows = jnp.bincount(ids.ravel(), length=case.groups), x[order // TOP_K]
        hidden = jax.nn.silu(ragged_dot(rows, gate, sizes)) * ragged_dot(rows, up, sizes)
        y = ragged_dot(hidden, down, sizes)[jnp.argsort(order)]
        return (y.reshape(*ids.shape, -1) * weights[..., None]).sum(1)

    if case.kind == "moe":
        return _jitted(case, moe, arrays.for_jax(case), case.expert_ids())
    return _jitted(case, ragged_dot, arrays.for_jax(case), case.sizes())


def ours(case: GroupedCase, device: str) -> Run:
    import jax_gemm as jg

    arrays.start_jax(device)
    config = jg.Config(backend="cuda" if device == "cuda" else "cpu")

    def moe(x: Array, gate: Array, ids: Array, up: Array, down: Array, weights: Array) -> Array:
        return jg.moe(x, jg.Gated(gate, up), down, ids, weights, config=config)

    if case.kind == "moe":
        return _jitted(case, moe, arrays.for_jax(case), case.expert_ids())
    return _with_ragged_dot(case, functools.partial(jg.ragged_dot, config=config))


def stock(case: GroupedCase, device: str) -> Run | None:
    """On a GPU it is left out where its copy of x for each group would not fit."""
    import jax

    if device == "cuda" and case.groups * case.m * case.k > 2**32:
        return None
    arrays.start_jax(device)
    return _with_ragged_dot(case, jax.lax.ragged_dot)


def jax_loop(case: GroupedCase, device: str) -> Run | None:
    import jax

    def loop(x: Array, w: Array, _: Array) -> Array:
        return jax.numpy.concatenate([x[rows] @ w[g] for g, rows in enumerate(case.slices())])

    arrays.start_jax(device)
    return None if case.kind == "moe" or device == "cuda" else _with_ragged_dot(case, loop)


def triton(case: GroupedCase, device: str) -> Run | None:
    if device != "cuda":
        return None
    import jax

    arrays.start_jax(device)
    jax.config.update("jax_ragged_dot_use_gpu_pallas_triton_lowering", True)
    return _with_ragged_dot(case, jax.lax.ragged_dot)


def cudnn(case: GroupedCase, device: str) -> Run | None:
    if device != "cuda":
        return None
    os.environ["XLA_FLAGS"] = "--xla_gpu_experimental_use_ragged_dot_fusion=true"
    return stock(case, device)


def mosaic(case: GroupedCase, device: str) -> Run | None:
    """It has no gradient."""
    if device != "cuda" or case.kind != "ragged":
        return None
    arrays.start_jax(device)
    from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu

    kernel = functools.partial(
        ragged_dot_mgpu.ragged_dot,
        block_m=128,
        block_n=128,
        block_k=64,
        grid_block_n=2,
        max_concurrent_steps=4,
    )
    return _with_ragged_dot(case, lambda x, w, sizes: kernel(x, w, group_sizes=sizes))


def dense(case: GroupedCase, device: str) -> Run:
    """Not a peer: stock JAX on dense products with the same multiply-adds, and no routing."""
    import jax

    arrays.start_jax(device)
    x, w, *rest = arrays.for_jax(case)
    if case.kind != "moe":
        return _jitted(case, lambda x, w, _: x @ w, [x, w[0], *rest], 0)
    used = min(case.groups, case.m * TOP_K)
    rows = jax.numpy.repeat(x, TOP_K, 0).reshape(used, -1, case.k)

    def experts(x: Array, gate: Array, _: Array, up: Array, down: Array) -> Array:
        return (jax.nn.silu(x @ gate) * (x @ up)) @ down

    up, down, _ = rest
    return _jitted(case, experts, [rows, w[:used], up[:used], down[:used]], 0)


def pytorch(case: GroupedCase, device: str) -> Run | None:
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        return None
    x, w, *rest = arrays.for_torch(case, device)
    ids, slices = torch.tensor(case.expert_ids(), device=device), case.slices()
    ends = torch.tensor(case.sizes().cumsum(), dtype=torch.int32, device=device)

    def moe() -> list[torch.Tensor]:
        up, down, weights = rest
        y = torch.zeros_like(x)
        for g in ids.unique().tolist():
            tokens, choices = torch.nonzero(ids == g, as_tuple=True)
            rows = x[tokens]
            hidden = torch.nn.functional.silu(rows @ w[g]) * (rows @ up[g])
            y.index_add_(0, tokens, hidden @ down[g] * weights[tokens, choices, None])
        return [y]

    def grouped_moe() -> list[torch.Tensor]:
        up, down, weights = rest
        experts, order = ids.ravel().sort()
        numbers = torch.arange(case.groups, device=device, dtype=ids.dtype)
        offs = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        rows, mm = x[order // TOP_K], functools.partial(torch._grouped_mm, offs=offs)
        y = mm(torch.nn.functional.silu(mm(rows, w)) * mm(rows, up), down)[order.argsort()]
        return [(y.reshape(*ids.shape, -1) * weights[..., None]).sum(1)]

    def grouped_mm() -> list[torch.Tensor]:
        results = [torch._grouped_mm(x, w, ends)]
        if rest:
            (dy,) = rest
            results += [torch._grouped_mm(dy, w.mT, ends), torch._grouped_mm(x.T, dy, ends)]
        return results

    def loop() -> list[torch.Tensor]:
        y = x.new_empty((case.m, case.n))
        gradients = [torch.empty_like(x), torch.empty_like(w)] if rest else []
        for g, rows in enumerate(slices):
            torch.mm(x[rows], w[g], out=y[rows])
            if gradients:
                (dy,), (dx, dw) = rest, gradients
                torch.mm(dy[rows], w[g].T, out=dx[rows])
                torch.mm(x[rows].T, dy[rows], out=dw[g])
        return [y, *gradients]

    if device == "cuda":
        return grouped_moe if case.kind == "moe" else grouped_mm
    return moe if case.kind == "moe" else loop
