"""Reports where each GEMM of a function runs."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval

from jax_gemm import _blas, _partition
from jax_gemm._lowering import Choice, choose, splits_itself
from jax_gemm._primitive import gemm_p
from jax_gemm._two_layers import chain_p, chain_product

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


@dataclasses.dataclass(frozen=True)
class Explained:
    """One GEMM. `backend` and the names in `fused` are stable; the rest is prose."""

    operands: str
    backend: str
    kernel: str
    fused: tuple[str, ...]
    reason: str


class Explanation(tuple[Explained, ...]):
    """The GEMMs in program order. It prints as a table."""

    __slots__ = ()

    def __repr__(self) -> str:
        rows = [("operands", "backend", "kernel", "fused", "reason")]
        rows += [
            (g.operands, g.backend, g.kernel, " ".join(g.fused) or "-", g.reason) for g in self
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _entry(avals: Sequence[Any], choice: Choice) -> Explained:
    operands = " x ".join(aval.str_short(short_dtypes=True) for aval in avals[:2])
    return Explained(operands, choice.backend, choice.kernel, choice.fused, choice.reason)


def _explain(equation: Any, platform: str) -> list[Explained]:
    spec, avals = equation.params["spec"], [var.aval for var in equation.invars]
    if equation.primitive is chain_p:
        spec, avals = chain_product(spec, avals)
    if equation.primitive is _blas.blas_p:
        blas = equation.params["blas"]
        return [_entry(_blas.tensor_types(blas, avals), _blas.choose(spec, blas, avals, platform))]
    choice = choose(spec, avals, platform)
    results = [var.aval for var in equation.outvars]
    mesh = _partition.explicit_mesh((*avals, *results))
    if mesh is not None and not splits_itself(spec, choice):
        split = _partition.on_explicit_axes(spec, mesh, avals, results)
        with jax.sharding.use_abstract_mesh(mesh):
            return list(_walk(jax.make_jaxpr(split)(*avals).jaxpr, platform))
    return [_entry(avals, choice)]


def _walk(jaxpr: Any, platform: str) -> Iterator[Explained]:
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from _walk(inner, platform)
        if equation.primitive in (gemm_p, chain_p, _blas.blas_p):
            with equation.ctx.manager:  # Its mesh, which inside a shard_map is not the caller's.
                found = _explain(equation, platform)
            yield from found


def default_platform() -> str:
    device = jax.default_device.value or jax.default_backend()
    platform: str = getattr(device, "platform", device)
    if platform != "gpu":
        return platform
    return "rocm" if "rocm" in jax.devices("gpu")[0].client.platform_version.lower() else "cuda"


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None) -> Explanation:
    """Lists the GEMMs of `jax.jit(fn)(*args)`, each with the back end that lowering picks for it.

    Nothing runs, so the arguments may be `jax.ShapeDtypeStruct`s, and `platform` (`"cpu"`,
    `"cuda"`, `"rocm"` or `"tpu"`; by default JAX's own) need not be present. A GEMM in a loop is
    listed once. On explicit mesh axes, the entries are those of one device. On auto axes, XLA
    splits the program later, so they are those of the whole.

    Returns:
      A sequence that prints as a table. Each entry has `.backend`, `.kernel`, `.fused` and
      `.reason`.

    >>> layer = lambda x, w, b: jg.matmul(x, w, b, activation="gelu")
    >>> x, w, b = jnp.ones((64, 8)), jnp.ones((8, 32)), jnp.ones(32)
    >>> (gemm,) = jg.explain(layer, x, w, b, platform="cpu")
    >>> gemm.backend, gemm.fused
    ('cpu', ('bias', 'gelu'))
    """
    if platform is None:
        platform = default_platform()
    elif platform not in _PLATFORMS:
        raise ValueError(f"explain: unknown platform {platform!r}. Use one of {_PLATFORMS}.")
    jaxpr = jax.make_jaxpr(fn)(*args).jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return Explanation(_walk(live, platform))
