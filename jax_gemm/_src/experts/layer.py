"""The layer on any router, and its derivative.

The value is that of the definition: the tokens go through both layers of their experts, and each
token's results are weighted and added up. The derivative is taken of an equal function, which
weights the hidden layer instead. The results of the experts then play no part in it, so the
backward pass keeps only the tokens and the pre-activation. It reads the tokens and the cotangent
through the sort's index, or sends them to the experts again.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_gemm._src.core import activation as activation_lib
from jax_gemm._src.core.activation import Unfused
from jax_gemm._src.core.aliases import DType, PyTree
from jax_gemm._src.core.axes import cast_like
from jax_gemm._src.core.dtypes import accumulator
from jax_gemm._src.core.spec import GemmSpec, Operands, Parts, Results
from jax_gemm._src.experts import indexed, tangent
from jax_gemm._src.experts.dispatch import Dispatch, Sizes
from jax_gemm._src.experts.routers import Plan, Router
from jax_gemm._src.experts.rows import collect, take
from jax_gemm._src.primitive import autodiff
from jax_gemm._src.primitive.primitive import gemm, product

# A bias counts as a matrix of so many rows, all but one of them 0. Tensor cores take no fewer.
_BIAS_DEPTH = 8


class Arrays(NamedTuple):
    x: jax.Array
    weights: jax.Array
    inner: Operands  # Those of the two products, without their rows and their groups.
    outer: Operands


class Choices(NamedTuple):
    ids: jax.Array
    first: jax.Array  # The id of the first expert in the weights.


@dataclasses.dataclass(frozen=True)
class Layer:
    first: GemmSpec
    second: GemmSpec
    sizes: Sizes
    hidden_dtype: DType  # In which the second product reads the hidden layer.
    # Whether the backward pass gets the rows that were exchanged, or has them sent again.
    keeps_exchanged_rows: bool = False

    def with_hints(self, dispatch: Dispatch) -> "Layer":
        """A device's buffers may have room for many more rows than its experts will get."""
        sizes = dispatch.sizes
        if dispatch.expert_shards == 1 or self.first.config.avg_m is not None:
            return self
        average = -(-sizes.assignments * dispatch.peers // (sizes.experts * dispatch.expert_shards))
        first, second = (
            spec.replace(config=dataclasses.replace(spec.config, avg_m=average))
            for spec in (self.first, self.second)
        )
        return dataclasses.replace(self, first=first, second=second)


class _Kept(NamedTuple):
    """What the forward pass keeps for the derivative, beside the layer's own operands."""

    z: Parts
    lines: jax.Array | None  # The tokens as the experts got them, unless they are sent again.


def _activated(spec: GemmSpec, z: Parts, dz: Parts | None) -> tuple[jax.Array, jax.Array | None]:
    """The hidden layer and its tangent, in the accumulator's dtype."""
    z = tuple(part.astype(accumulator(part.dtype)) for part in z)
    hidden = z[0] if spec.activation is None else activation_lib.value(spec.activation, z[0])
    d_hidden = None if dz is None else autodiff.activation_tangent(spec.activation, z, dz)
    return hidden * z[1] if spec.gated else hidden, d_hidden


def _tangent_of(function: PyTree, primals: PyTree, tangents: PyTree) -> PyTree:
    """`tangents` has the structure of `primals`, with None for a zero. If all are, so is this."""
    flat, tree = jax.tree.flatten(primals)
    moving = jax.tree.leaves(tangents, is_leaf=lambda x: x is None)
    if all(x is None for x in moving):
        return None
    return autodiff.jvp_through(lambda *x: function(*jax.tree.unflatten(tree, x)), flat, moving)[1]


@dataclasses.dataclass(frozen=True)
class _Steps:
    layer: Layer
    router: Router
    # If so, `Arrays.x` is the hidden layer, and the first product is the caller's affair.
    starts_hidden: bool = False

    def first_product(
        self, plan: Plan, lines: jax.Array, inner: Operands, aux: bool, function: Unfused | None
    ) -> Results:
        dtype, spec = self.layer.sizes.dtypes[0], self.layer.first
        rows = lines if self.router.sorts_lines else take(lines, plan.lookup, dtype)
        operands = inner._replace(a=(rows,), groups=(plan.sizes,))
        return gemm(spec.replace(aux=aux and spec.nonlinear), operands, function)

    def send(self, plan: Plan, x: jax.Array) -> jax.Array:
        return self.router.send(plan, x.astype(self.layer.sizes.dtypes[0]))

    def forward(self, plan: Plan, arrays: Arrays, keeps: bool) -> tuple[jax.Array, _Kept]:
        hidden, kept = arrays.x, _Kept((), None)
        if not self.starts_hidden:
            lines = self.send(plan, arrays.x)
            first = functools.partial(self.first_product, plan, lines, arrays.inner, keeps, None)
            results = indexed.fused(first)
            hidden = results.y
            is_resent = self.router.sorts_lines and not self.layer.keeps_exchanged_rows
            kept = _Kept(results.aux or results.out, None if is_resent else lines)
        rows = (hidden.astype(self.layer.hidden_dtype),)
        y = gemm(self.layer.second, arrays.outer._replace(a=rows, groups=(plan.sizes,))).y
        return self.router.combine(plan, y, arrays.weights), kept

    def _second_product(
        self, plan: Plan, hidden: jax.Array, shares: jax.Array, outer: Operands
    ) -> jax.Array:
        """Without its bias, and with the router's weights applied to its input."""
        rows = (hidden * shares[..., None]).astype(self.layer.hidden_dtype)
        operands = outer._replace(a=(rows,), groups=(plan.sizes,))
        return gemm(self.layer.second.replace(bias=None), operands).y

    def _weighted_bias(self, plan: Plan, shares: jax.Array, bias: jax.Array) -> jax.Array:
        """Each row's weight times its expert's bias. As a product, it can use the sort's index."""
        spec = self.layer.second
        assert spec.bias is not None

        def padded(x: jax.Array, axis: int) -> jax.Array:
            widths = [(0, 0, 0)] * (x.ndim + 1)
            widths[axis] = (0, _BIAS_DEPTH - 1, 0)
            return lax.pad(jnp.expand_dims(x, axis), jnp.zeros((), x.dtype), widths)

        thin = spec.product(
            b=(*spec.bias[:-1], *spec.summed, spec.bias[-1]),
            precision=(lax.Precision.HIGHEST,) * 2,
            config=dataclasses.replace(spec.config, avg_k=None),
            recipe=None,
        )
        return product(thin, padded(shares, -1), padded(bias, -2), plan.sizes)

    def _hidden(
        self, plan: Plan, kept: _Kept, arrays: Arrays, tangents: PyTree
    ) -> tuple[jax.Array, jax.Array | None]:
        """The hidden layer and its tangent."""
        if self.starts_hidden:
            wide = accumulator(arrays.x.dtype)
            return arrays.x.astype(wide), None if tangents.x is None else tangents.x.astype(wide)
        lines, d_lines = self.send(plan, arrays.x) if kept.lines is None else kept.lines, None
        if tangents.x is not None:
            # It travels in the accumulator's dtype, so that every sum of cotangents runs in that.
            d_lines = self.router.send(plan, tangents.x.astype(accumulator(lines.dtype)))
            lines = lines.astype(d_lines.dtype)

        def preactivation(lines: jax.Array, inner: Operands) -> Parts:
            results = self.first_product(plan, lines, inner, True, None)
            return results.aux or results.out

        dz = _tangent_of(preactivation, (lines, arrays.inner), (d_lines, tangents.inner))
        return _activated(self.layer.first, kept.z, dz)

    def tangent(self, plan: Plan, kept: _Kept, arrays: Arrays, tangents: PyTree) -> jax.Array:
        hidden, d_hidden = self._hidden(plan, kept, arrays, tangents)
        shares = self.router.shares(plan, arrays.weights)
        d_shares = None if tangents.weights is None else self.router.shares(plan, tangents.weights)
        terms = [
            _tangent_of(
                functools.partial(self._second_product, plan),
                (hidden, shares, arrays.outer._replace(bias=())),
                (d_hidden, d_shares, tangents.outer._replace(bias=())),
            )
        ]
        # The factors that are no tangents get the cotangent's dtype, and the gradients keep theirs.
        dtype = self.layer.second.out_dtype
        for bias, d_bias in zip(arrays.outer.bias, tangents.outer.bias, strict=True):
            if d_bias is not None:
                terms.append(self._weighted_bias(plan, shares.astype(dtype), d_bias))
            if d_shares is not None:
                terms.append(self._weighted_bias(plan, d_shares, bias.astype(dtype)))
        dy = functools.reduce(jnp.add, (term for term in terms if term is not None))
        lines = dy if self.router.sorts_lines else collect(dy, plan.lookup, accumulator(dtype))
        return self.router.receive(plan, lines)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(steps: _Steps, plan: Plan, arrays: Arrays) -> jax.Array:
    return steps.forward(plan, arrays, keeps=False)[0]


def _jvp(
    steps: _Steps, primals: tuple[Plan, Arrays], tangents: Sequence[PyTree]
) -> tuple[jax.Array, jax.Array]:
    plan, arrays = primals
    y, kept = steps.forward(plan, arrays, keeps=True)
    given, structure = jax.tree.flatten(tangents[1])
    moving = jax.tree.unflatten(structure, autodiff.nonzero(given))
    if not jax.tree.leaves(moving):
        return y, jnp.zeros_like(y)
    # Where the tokens are kept as the experts got them, x itself is not needed.
    held = (kept, arrays.x if kept.lines is None else None)
    flat, tree = jax.tree.flatten((held, plan, arrays[1:], moving))
    like = jax.typeof(y)

    def linear(*flat: jax.Array) -> jax.Array:
        (kept, x), plan, others, moving = jax.tree.unflatten(tree, flat)
        return cast_like(steps.tangent(plan, kept, Arrays(x, *others), moving), like)

    return y, tangent.in_one_piece(linear, flat, len(jax.tree.leaves(held)))


_differentiable.defjvp(_jvp, symbolic_zeros=True)


def run(
    layer: Layer, router: Router, arrays: Arrays, choices: Choices, function: Unfused | None = None
) -> tuple[jax.Array, jax.Array]:
    """The result in the accumulator's dtype, and which assignments were dropped for capacity.

    A `function` takes the place of the first product's activation.
    """
    plan, overflows = router.plan(*choices)
    steps = _Steps(layer, router)
    if function is not None:
        wide = arrays.x.astype(layer.sizes.dtypes[0]).astype(accumulator(layer.sizes.dtypes[0]))
        lines = router.send(plan, wide)
        first = functools.partial(steps.first_product, plan, lines, arrays.inner, False, function)
        arrays = arrays._replace(x=indexed.fused(first).y, inner=Operands((), ()))
        steps = _Steps(layer, router, starts_hidden=True)
    if not jnp.issubdtype(layer.second.out_dtype, jnp.inexact):
        return steps.forward(plan, arrays, keeps=False)[0], overflows
    return _differentiable(steps, plan, arrays), overflows
