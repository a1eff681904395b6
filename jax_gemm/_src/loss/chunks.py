"""What one device computes of a head: a loop over chunks of its share of the vocabulary.

A chunk has all the tokens and a few columns of the weights. So the weights' gradient is one product
for each chunk, which is written in place, and only that of x has to be added up.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._src.core.aliases import DType, Shape, Size, Split
from jax_gemm._src.core.axes import Axes, sum_to, vary_alike
from jax_gemm._src.core.formats import PANEL, PLAIN, Formats
from jax_gemm._src.core.spec import GemmSpec, Operands, flatten, typical_size
from jax_gemm._src.loss.head import Arguments, Head
from jax_gemm._src.primitive.primitive import gemm

Carry = TypeVar("Carry")

# However many tokens there are, narrower products would be slow.
_MIN_COLUMNS = 256


class Devices(NamedTuple):
    """The mesh axes that split the tokens and the vocabulary. They must be manual."""

    tokens: Split = ()
    vocabulary: Split = ()


class _Chunk(NamedTuple):
    start: jax.Array | int
    width: Size
    is_last: bool


def _sum_over(split: Split, x: jax.Array) -> jax.Array:
    total: jax.Array = lax.psum(x, split) if split else x
    return total


class _Loop:
    def __init__(self, head: Head, chunk_bytes: int, devices: Devices, given: Arguments) -> None:
        self.head, self.spec, self.devices, self.given = head, head.spec, devices, given
        self.wide = head.spec.out_dtype
        self.size = head.spec.sizes(flatten(given.logits))[head.vocabulary]
        row_bytes = max(math.prod(map(typical_size, given.labels.shape)), 1) * self.wide.itemsize
        self.most = max(chunk_bytes // row_bytes, _MIN_COLUMNS)
        first = lax.axis_index(devices.vocabulary) * self.size if devices.vocabulary else 0
        self.labels = (given.labels - first)[..., None]

    def _full(self, shape: Shape, value: float, dtype: DType) -> jax.Array:
        return vary_alike([jnp.full(shape, value, dtype), self.labels])[0]

    def _for_each_token(self, value: float = 0) -> jax.Array:
        return self._full(self.given.labels.shape, value, self.wide)

    def _run(self, step: Callable[[Carry, _Chunk], Carry], carry: Carry) -> Carry:
        if jax.export.is_symbolic_dim(self.size) or self.size <= self.most:
            return step(carry, _Chunk(0, self.size, is_last=True))
        panels = -(-self.size // PANEL)
        width = PANEL * -(-panels // -(-self.size // self.most))
        count, rest = divmod(self.size, width)
        carry = lax.fori_loop(
            np.int32(0),
            np.int32(count),
            lambda i, x: step(x, _Chunk(i * width, width, False)),
            carry,
        )
        return step(carry, _Chunk(count * width, rest, is_last=True)) if rest else carry

    def _cut(self, chunk: _Chunk, x: jax.Array, axes: Axes) -> jax.Array:
        if self.head.vocabulary not in axes or chunk.width == self.size:
            return x
        axis = axes.index(self.head.vocabulary)
        unit = 1 if x.shape[axis] == self.size else PANEL
        return lax.dynamic_slice_in_dim(x, chunk.start // unit, -(-chunk.width // unit), axis)

    def _product(self, chunk: _Chunk) -> tuple[GemmSpec, Operands]:
        spec, weights = self.spec, self.spec.formats.b
        pairs = zip(flatten(self.given.logits), flatten(spec.operand_axes), strict=True)
        operands = spec.operands([self._cut(chunk, x, axes) for x, axes in pairs])
        if weights.padding is not None and not chunk.is_last:
            weights = weights._replace(padding=(0, weights.padding[1]))
        return spec.replace(formats=spec.formats._replace(b=weights)), operands

    def _logits(self, spec: GemmSpec, operands: Operands) -> tuple[jax.Array, jax.Array | float]:
        """They are capped, and come with the slope of that."""
        z, cap = gemm(spec, operands).y, self.head.softcap
        if cap is None:
            return z, 1.0
        unit = jnp.tanh(z / cap)
        return unit * cap, (1 - unit) * (1 + unit)

    def _picked(self, chunk: _Chunk, z: jax.Array) -> jax.Array:
        """The entry of each token's label, or 0 if that lies in another chunk."""
        column = self.labels - chunk.start
        found = jnp.take_along_axis(z, jnp.maximum(column, 0), -1, mode="clip")
        return jnp.where((column >= 0) & (column < chunk.width), found, 0)[..., 0]

    def _softmax(self, z: jax.Array) -> jax.Array:
        top, log_sum = self.given.statistics
        return jnp.exp(z - top[..., None] - log_sum[..., None])

    def value(self) -> list[jax.Array]:
        def step(carry: list[jax.Array], chunk: _Chunk) -> list[jax.Array]:
            (before, total, picked), (z, _) = carry, self._logits(*self._product(chunk))
            top = jnp.maximum(before, z.max(-1))
            total = total * jnp.exp(before - top) + jnp.exp(z - top[..., None]).sum(-1)
            return [top, total, picked + self._picked(chunk, z)]

        # With a finite start, a chunk whose logits are all minus infinity adds nothing.
        starts = (float(jnp.finfo(self.wide).min), 0, 0)
        top, total, picked = self._run(step, list(map(self._for_each_token, starts)))
        if split := self.devices.vocabulary:
            own, top = top, lax.pmax(top, split)
            total, picked = lax.psum((total * jnp.exp(own - top), picked), split)
        return [top, jnp.log(total), picked]

    def _tangent_of_logits(self, chunk: _Chunk, spec: GemmSpec, operands: Operands) -> jax.Array:
        pairs = zip(self.given.linear, self.head.moved(spec.operand_axes), strict=True)
        tangents = {
            name: (self._cut(chunk, *pair),)
            for name, pair in zip(self.head.moving, pairs, strict=True)
        }
        bare = spec.product(formats=spec.formats._replace(a=PLAIN))
        terms = [
            gemm(bare, operands._replace(bias=(), **{name: tangent})).y
            for name, tangent in tangents.items()
            if name != "bias"
        ]
        tokens = range(len(self.head.tokens))
        terms += [lax.expand_dims(x.astype(self.wide), tokens) for x in tangents.get("bias", ())]
        return sum(terms[1:], terms[0])

    def tangent(self) -> list[jax.Array]:
        def step(carry: list[jax.Array], chunk: _Chunk) -> list[jax.Array]:
            product = self._product(chunk)
            z, slope = self._logits(*product)
            dz = jnp.broadcast_to(self._tangent_of_logits(chunk, *product) * slope, z.shape)
            return [carry[0] + (self._softmax(z) * dz).sum(-1), carry[1] + self._picked(chunk, dz)]

        sums = self._run(step, [self._for_each_token()] * 2)
        return [_sum_over(self.devices.vocabulary, x) for x in sums]

    def _cotangent_of_logits(self, chunk: _Chunk, spec: GemmSpec, operands: Operands) -> jax.Array:
        z, slope = self._logits(spec, operands)
        of_sum, of_picked = (ct[..., None] for ct in self.given.linear)
        is_picked = lax.broadcasted_iota(np.int32, z.shape, z.ndim - 1) == self.labels - chunk.start
        of_logits: jax.Array = of_sum * self._softmax(z) + jnp.where(is_picked, of_picked, 0)
        return of_logits * slope

    def _add_cotangents(self, totals: dict[str, jax.Array], chunk: _Chunk) -> dict[str, jax.Array]:
        spec, operands = self._product(chunk)
        dz = self._cotangent_of_logits(chunk, spec, operands)
        # float16 would lose most of these, which are tiny.
        factor = dz.astype(jnp.bfloat16) if operands.a[0].dtype == jnp.bfloat16 else dz
        totals = dict(totals)
        if "a" in totals:
            weights = spec.formats.b._replace(k_axis=spec.summed[0]) if spec.is_encoded else PLAIN
            to_a = spec.rearranged("out", "b", "a")
            to_a = to_a.replace(formats=Formats(b=weights), residual=to_a.out)
            given = operands._replace(a=(factor,), bias=(), residual=(totals["a"],))
            totals["a"] = gemm(to_a, given).y
        for name in (x for x in totals if x != "a"):
            total, axes = totals[name], getattr(spec, name)
            if name == "b":
                to_b = spec.rearranged("a", "out", "b").replace(out_dtype=total.dtype)
                part = gemm(to_b, Operands(operands.a, (factor,))).y
            else:
                part = sum_to(dz, spec.out, axes).astype(total.dtype)
            axis = axes.index(self.head.vocabulary)
            totals[name] = lax.dynamic_update_slice_in_dim(total, part, chunk.start, axis)
        return totals

    def cotangent(self) -> list[jax.Array]:
        """Whatever is still to be added to stays in the accumulator's dtype."""
        like = dict(zip(self.head.moving, self.head.moved(self.given.logits), strict=True))
        over = {x: self.devices.vocabulary if x == "a" else self.devices.tokens for x in like}
        zeros = {
            name: self._full(x.shape, 0, self.wide if name == "a" or over[name] else x.dtype)
            for name, x in like.items()
        }
        totals = self._run(self._add_cotangents, zeros)
        return [_sum_over(over[name], totals[name]).astype(x.dtype) for name, x in like.items()]


def compute(head: Head, chunk_bytes: int, devices: Devices, *flat: jax.Array) -> list[jax.Array]:
    """This device's blocks of the results. The logits of a chunk take about `chunk_bytes`."""
    loop = _Loop(head, chunk_bytes, devices, head.arguments(flat))
    results: list[jax.Array] = getattr(loop, head.kind)()
    return results
