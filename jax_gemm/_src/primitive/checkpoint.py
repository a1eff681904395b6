"""The rule for `jax.checkpoint`: of a call that a policy saves, only the product is kept.

A differentiated call returns both the pre-activation and the result. JAX's own rule would save the
two, where the stock program saves its dot and recomputes the activation. This rule does the latter.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import ad_checkpoint, lax
from jax.extend.core import Var
from jax.interpreters import partial_eval

from jax_gemm._src.core.aliases import Atom, Equation
from jax_gemm._src.core.axes import cast_like
from jax_gemm._src.core.dtypes import accumulator
from jax_gemm._src.core.jaxprs import traced_equation
from jax_gemm._src.core.spec import GemmSpec, Operands, Parts, flatten, unflatten
from jax_gemm._src.primitive.primitive import gemm_p, product
from jax_gemm._src.reference import epilogue

# It returns a bool, or one of JAX's Recompute, Saveable and Offloadable.
Policy = Callable[..., object]


class Passes(NamedTuple):
    """What JAX wants to know of a call in a checkpoint, in its order."""

    forward: Equation | None
    backward: Equation | None
    unknown: list[bool]  # For each result, whether it exists only in the backward pass.
    at_hand: list[bool]  # For each result, whether it exists in the backward pass.
    kept: list[Var]  # What the forward pass must keep.


def _recomputes(verdict: object) -> bool:
    return not verdict or verdict is ad_checkpoint.Recompute


def _verdict(policy: Policy, equation: Equation) -> object:
    """A call that stands for a stock dot is also saved if that dot would be."""
    spec, avals = equation.params["spec"], [atom.aval for atom in equation.invars]
    verdict = policy(gemm_p, *avals, spec=spec)
    if spec.ragged or not spec.replaces_dot or not _recomputes(verdict):
        return verdict
    return policy(
        lax.dot_general_p,
        *avals[:2],
        dimension_numbers=spec.dimension_numbers,
        precision=spec.precision,
        preferred_element_type=spec.out_dtype,
        out_sharding=spec.out_sharding,
    )


def _activated(spec: GemmSpec, z: Parts, residual: Parts, groups: Parts) -> jax.Array:
    steps = spec.product(activation=spec.activation, gated=spec.gated, residual=spec.residual)
    operands = Operands((), (), residual=residual, groups=groups)
    wide = [part.astype(accumulator(part.dtype)) for part in z]
    (y,) = epilogue.finish(steps, operands, wide, product).out
    return cast_like(y, jax.typeof(z[0]))


def _memory_space(kind: str) -> Any:
    return jax.memory.Space.Host if kind == "pinned_host" else jax.memory.Space.Device


def _saving(
    equation: Equation, offload: ad_checkpoint.Offloadable | None
) -> tuple[Equation, Equation, list[Var]]:
    """The forward equation, the backward one, and the variables that the latter reads."""
    spec = equation.params["spec"]
    operands = spec.operands(equation.invars)
    first_saved = int(spec.aux)
    saved, forward = equation.outvars[first_saved:], equation
    restored = equation.outvars if offload else equation.outvars[:1]

    if offload:
        away = _memory_space(offload.dst)

        def run_and_offload(*flat: jax.Array) -> list[jax.Array]:
            results = gemm_p.bind(*flat, spec=spec)
            return [*results, *(jax.device_put(x, away) for x in results[first_saved:])]

        saved = [Var(var.aval.update(memory_space=away)) for var in saved]
        outvars = [*equation.outvars, *saved]
        forward = traced_equation(jax.jit(run_and_offload), equation, equation.invars, outvars)

    needed = (saved, operands.residual, operands.groups) if spec.aux else (saved,)

    def restore(*flat: jax.Array) -> list[jax.Array]:
        values, *others = unflatten(flat, needed)
        if offload:
            values = jax.device_put(values, _memory_space(offload.src))
        result = [_activated(spec, values, *others)] if spec.aux else []
        return [*result, *values][: len(restored)]

    backward = traced_equation(jax.jit(restore), equation, flatten(needed), restored)
    return forward, backward, list(saved)


def not_at_hand(atoms: Sequence[Atom], at_hand: Sequence[bool]) -> list[Var]:
    """A literal is always at hand."""
    pairs = zip(atoms, at_hand, strict=True)
    return [x for x, is_there in pairs if not is_there and isinstance(x, Var)]


def split_for_checkpoint(
    policy: Policy, unknown: Sequence[bool], at_hand: Sequence[bool], equation: Equation
) -> Passes:
    """`unknown` operands exist only in the backward pass, and those `at_hand` exist there too."""
    count = len(equation.outvars)
    missing = not_at_hand(equation.invars, at_hand)
    if any(unknown):
        return Passes(None, equation, [True] * count, [True] * count, missing)
    verdict = _verdict(policy, equation)
    if _recomputes(verdict):
        return Passes(equation, equation, [False] * count, [True] * count, missing)
    offload = verdict if isinstance(verdict, ad_checkpoint.Offloadable) else None
    if offload is None and not equation.params["spec"].aux:
        return Passes(equation, None, [False] * count, [False] * count, [])
    forward, backward, saved = _saving(equation, offload)
    is_restored = [i < len(backward.outvars) for i in range(count)]
    kept = saved + [x for x in missing if any(x is read for read in backward.invars)]
    return Passes(forward, backward, [False] * count, is_restored, kept)


partial_eval.partial_eval_jaxpr_custom_rules[gemm_p] = split_for_checkpoint
