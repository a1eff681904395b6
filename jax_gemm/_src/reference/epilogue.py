"""The epilogue in plain JAX: all that stands between a product and the results of its call.

This is the definition that the kernels' epilogues must match. It runs on the XLA back end, and
wherever a transformation, a sum across devices or the caller's own activation keeps the kernels
from fusing it. The steps run in the accumulator's dtype, and each result is rounded once.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemm._src.core import activation as activation_lib
from jax_gemm._src.core.activation import Fused, Unfused
from jax_gemm._src.core.aliases import DType
from jax_gemm._src.core.axes import Axes, align_to, sum_to
from jax_gemm._src.core.dtypes import accumulator
from jax_gemm._src.core.spec import GemmSpec, Operands, Results
from jax_gemm._src.operands import codec
from jax_gemm._src.operands import groups as groups_lib
from jax_gemm._src.operands.groups import Product
from jax_gemm._src.reference import encoded

# One array, or the gate and up.
Arrays = list[jax.Array]


def slopes(activation: Fused, z: Sequence[jax.Array]) -> Arrays:
    """The derivative of `act(z)`, or of `act(gate) * up`, with respect to each part of z."""
    slope = activation_lib.slope(activation, z[0])
    return [slope] if len(z) == 1 else [slope * z[1], activation_lib.value(activation, z[0])]


def _kind(dtype: DType) -> int:
    """Integers, then floats, then complex numbers."""
    return sum(jnp.issubdtype(dtype, kind) for kind in (jnp.inexact, jnp.complexfloating))


def _call_checked(function: Unfused, z: jax.Array) -> jax.Array:
    """The caller's own activation, which must keep the shape and the kind of number."""
    y = function(z)
    if jnp.shape(y) != z.shape:
        raise ValueError(
            f"jax_gemm: the activation turns shape {z.shape} into {jnp.shape(y)}, "
            "and must keep it. For gating, pass jax_gemm.Gated weights."
        )
    if _kind(jnp.result_type(y)) > _kind(z.dtype):
        raise TypeError(
            f"jax_gemm: the activation turns {z.dtype} into {jnp.result_type(y)}, "
            "which the result cannot hold. Apply it to the result yourself, or for "
            "integers pass preferred_element_type=jnp.float32."
        )
    return y


class _Steps:
    """The steps of one call. Each leaves its input as it is if the spec does not ask for it."""

    def __init__(
        self,
        spec: GemmSpec,
        operands: Operands,
        like: jax.Array,
        product: Product,
        function: Unfused | None,
    ) -> None:
        """`like` is one of the products."""
        self._spec, self._operands, self._like = spec, operands, like
        self._product, self._function = product, function
        self._dtype = accumulator(np.float32, spec.out_dtype) if spec.scales_sums else like.dtype

    def _aligned(self, x: jax.Array, axes: Axes) -> jax.Array:
        """x, ready to be combined with a product. Each row gets its own group's entries."""
        spec, groups = self._spec, self._operands.groups
        x = x.astype(self._dtype)
        if not set(axes) <= set(spec.out):
            x, axes = groups_lib.spread(spec, groups, self._product, x, axes, self._like)
        return align_to(x, axes, self._like, spec.out)

    def _operand(self, name: str) -> Arrays:
        parts, axes = getattr(self._operands, name), getattr(self._spec.operand_axes, name)
        return list(map(self._aligned, parts, axes))

    def _zero_ungrouped(self, parts: Arrays) -> Arrays:
        return [groups_lib.zero_ungrouped(self._spec, self._operands.groups, x) for x in parts]

    def scale(self, sums: Arrays) -> Arrays:
        if not self._spec.scales_sums:
            return sums
        scaled = encoded.scale_sums(self._spec, self._operands, sums, self._aligned)
        return self._zero_ungrouped(scaled) if self._operands.groups else scaled

    def add(self, name: str, parts: Arrays) -> Arrays:
        """Adds the operand with this name."""
        addends = self._operand(name)
        return [x + y for x, y in zip(parts, addends, strict=True)] if addends else parts

    def activate(self, z: Arrays) -> jax.Array:
        y = z[0]
        if self._function is not None:
            y = _call_checked(self._function, y)
        elif self._spec.activation is not None:
            y = activation_lib.value(self._spec.activation, y)
        return y * z[1] if self._spec.gated else y

    def times_slopes(self, cotangent: jax.Array) -> Arrays:
        """Takes a cotangent back through the activation, at the operand z."""
        z = self._operand("z")
        if self._function is not None:
            return list(jax.vjp(self.activate, z)[1](cotangent)[0])
        return [cotangent * slope for slope in slopes(self._spec.activation, z)]

    def requantize(self, out: Arrays) -> Arrays:
        if (clamp := self._spec.formats.out.clamp) is None:
            return out
        return [jnp.clip(codec.requantize(out[0], *self._operand("requantize")), *clamp)]

    def clear_ungrouped_rows(self, out: Arrays) -> Arrays:
        """Their products are 0, but an activation or a residual may have changed that."""
        spec = self._spec
        may_differ = spec.nonlinear or self._function is not None or spec.residual is not None
        return self._zero_ungrouped(out) if spec.ragged_m and may_differ else out

    def bias_gradients(self, out: Arrays) -> Arrays:
        spec, b, groups = self._spec, self._operands.b, self._operands.groups
        if spec.sum is None:
            return []
        if groups:
            rows = b[0].astype(self._dtype)
            return [groups_lib.collect(spec, groups, self._product, rows, spec.b, spec.sum)]
        terms, axes = (out, spec.out) if spec.derivative else (b, spec.b)
        return [sum_to(jnp.astype(term, self._dtype), axes, spec.sum) for term in terms]


def finish(
    spec: GemmSpec,
    operands: Operands,
    products: Arrays,
    product: Product,
    function: Unfused | None = None,
) -> Results:
    """Applies the epilogue to the products, which have the accumulator's dtype.

    `product` computes the maps between groups and rows. A `function` takes the place of the
    spec's activation.
    """
    steps = _Steps(spec, operands, products[0], product, function)
    z = steps.scale(products)
    if spec.derivative:
        out = steps.times_slopes(z[0])
    else:
        z = steps.add("bias", z)
        out = steps.add("residual", [steps.activate(z)])
    out = steps.clear_ungrouped_rows(steps.requantize(out))
    sums = steps.bias_gradients(out)
    return Results(
        out=tuple(part.astype(spec.out_dtype) for part in out),
        aux=tuple(part.astype(spec.out_dtype) for part in z if spec.aux),
        sum=tuple(part.astype(spec.sum_dtype) for part in sums),
    )
