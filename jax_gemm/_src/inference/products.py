"""The products that can read a packed weight, and their calls.

A `dot_general`, a `ragged_dot_general`, a 1x1 convolution, a call of our own and the logits of
`cross_entropy` are all described by labelled axes. Through the weight's view, each label stands for
some digits of the leaf. The input and the addends are regrouped to fit the digits that were packed
as the stack, K and N, and the result is regrouped to what the equation gave. For most layers none
of that moves an element.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm._src.accelerate import fusion
from jax_gemm._src.core.aliases import Atom, Aval, Equation
from jax_gemm._src.core.axes import Axes, explicit_sharding, resharded_freely
from jax_gemm._src.core.dtypes import FLOATS
from jax_gemm._src.core.gated import join
from jax_gemm._src.core.jaxprs import PRODUCTS, elements, type_of
from jax_gemm._src.core.spec import GemmSpec, Operands, Ragged
from jax_gemm._src.inference import digits
from jax_gemm._src.inference.digits import Axis, Cuts
from jax_gemm._src.inference.packed_leaf import Layout
from jax_gemm._src.inference.views import View
from jax_gemm._src.inference.weight import Weight, or_nan, restacked
from jax_gemm._src.loss.head import Head, head_p
from jax_gemm._src.operands.packed import Packed
from jax_gemm._src.ops.dense import matmul
from jax_gemm._src.ops.ragged import ragged_dot
from jax_gemm._src.primitive.primitive import gemm_p
from jax_gemm._src.primitive.widened import widened_p

CONVOLUTION = "conv_general_dilated"
# The second is what `accelerate` makes of a product whose operand is cast to float32.
OUR_CALLS = (gemm_p, widened_p)


class Product(NamedTuple):
    """An equation as the product of an input x and a weight w."""

    x: Axes
    w: Axes
    out: Axes
    ragged: Ragged | None
    x_position: int  # Among the equation's operands.
    w_positions: tuple[int, ...]  # There are two for gated weights.

    def needs(self, view: View) -> Layout:
        """The digits of w that x is matched with, that are summed, and that are outputs."""
        of = dict(zip(self.w, view.axes, strict=True))
        stack = [x for x in self.w if (x in self.x) == (x in self.out)]
        return Layout(
            stack=digits.joined(of[x] for x in stack),
            k=digits.joined(of[x] for x in self.x if x not in self.out),
            n=digits.joined(of[x] for x in self.out if x not in self.x and x in of),
        )


def operands_of(equation: Equation) -> Sequence[Atom]:
    """Without those of a widened call that only repeat a factor from before its cast."""
    repeats = len(equation.params["widened"]) if equation.primitive is widened_p else 0
    return equation.invars[: len(equation.invars) - repeats]


def _is_pointwise(convolution: Equation) -> bool:
    params, kernel = convolution.params, type_of(convolution.invars[1])
    window = [kernel.shape[i] for i in params["dimension_numbers"].rhs_spec[2:]]
    return {*window, params["feature_group_count"], params["batch_group_count"]} == {1}


def _labels(equation: Equation) -> tuple[Axes, Axes, Axes, Ragged | None] | None:
    name = equation.primitive.name
    if equation.primitive is head_p:
        head: Head = equation.params["head"]
        is_loss = head.kind == "value" and not head.spec.is_encoded
        return (head.spec.a, head.spec.b, head.spec.out, None) if is_loss else None
    if equation.primitive in OUR_CALLS:
        spec: GemmSpec = equation.params["spec"]
        is_layer = not (spec.is_encoded or spec.aux or spec.derivative or spec.sum_of)
        return (spec.a, spec.b, spec.out, spec.ragged) if is_layer else None
    is_product = name in PRODUCTS or (name == CONVOLUTION and _is_pointwise(equation))
    return fusion.label(equation) if is_product and fusion.is_plain(equation) else None


def product_of(equation: Equation, is_weight: Sequence[bool]) -> Product | None:
    """The equation as a product with one of the operands that are marked, if it is one."""
    if (labels := _labels(equation)) is None:
        return None
    a, b, out, ragged = labels
    lhs, rhs, *_ = equation.invars
    if any(type_of(x).dtype.name not in FLOATS for x in (lhs, rhs, *equation.outvars)):
        return None
    if ragged is not None:
        is_simple = len(a) == 2 and len(ragged.sizes) == 1 and not ragged.has_start
        if not (is_simple and ragged.axis in out and ragged.axis not in b):
            return None
    is_gated = equation.primitive in OUR_CALLS and equation.params["spec"].gated
    may_swap = (
        ragged is None
        and not is_gated
        and equation.primitive.name not in (CONVOLUTION, head_p.name)
    )
    # Of two leaves, such as learned queries and their projection, the larger is the weight.
    if may_swap and is_weight[0] and (not is_weight[1] or elements(lhs) > elements(rhs)):
        return Product(b, a, out, None, 1, (0,))
    positions = (1, 2) if is_gated else (1,)
    return (
        Product(a, b, out, ragged, 0, positions) if any(is_weight[i] for i in positions) else None
    )


def sampled(convolution: Equation, x: jax.Array) -> jax.Array:
    """The input of a 1x1 convolution, with its dilation, padding and strides applied."""
    params = convolution.params
    padding, strides = [(0, 0, 0)] * x.ndim, [1] * x.ndim
    for i, axis in enumerate(params["dimension_numbers"].lhs_spec[2:]):
        padding[axis] = (*params["padding"][i], params["lhs_dilation"][i] - 1)
        strides[axis] = params["window_strides"][i]
    if any(map(any, padding)):
        x = lax.pad(x, jnp.zeros((), x.dtype), padding)
    return lax.slice(x, [0] * x.ndim, x.shape, strides) if set(strides) != {1} else x


class Call:
    """A product and its packed weights, which are a pair if they are gated."""

    def __init__(self, product: Product, weights: Sequence[Weight]) -> None:
        self._product, self._weights = product, weights
        weight = weights[0]
        self._cuts = Cuts(*weight.view.axes, *weight.layout)
        self._needs = product.needs(weight.view)

    def _set(self, axis: Axis) -> set[digits.Digit]:
        return set(self._cuts.refine(axis))

    @property
    def is_possible(self) -> bool:
        """Whether the product sums over all that was packed as K, and nothing packed as N."""
        weight, needs = self._weights[0], self._needs
        alike = {(jax.tree.structure(x.packed), x.layout, x.view.axes) for x in self._weights}
        if len(alike) > 1 or not self._cuts.nest:
            return False
        if weight.packed.scale is None and any(x.view.is_rounded for x in self._weights):
            return False
        stack, k, n = map(self._set, weight.layout)
        fits = k <= self._set(needs.k) and n <= self._set(needs.n)
        if self._product.ragged is not None:
            return fits and weight.choices is None and stack == self._set(needs.stack)
        return fits

    @property
    def has_epilogue(self) -> bool:
        """Whether one call gives the whole sum, in the order of the result."""
        weight = self._weights[0]
        return weight.choices is None and self._set(weight.layout.k) == self._set(self._needs.k)

    @property
    def is_one_matrix(self) -> bool:
        """Whether the product reads the packed weights just as they were packed."""
        weight = self._weights[0]
        pairs = zip(weight.layout, self._needs, strict=True)
        is_same = all(
            self._cuts.refine(packed) == self._cuts.refine(read) for packed, read in pairs
        )
        return is_same and weight.choices is None and weight.packed.ndim == 2

    def __call__(self, spec: GemmSpec, x: jax.Array, others: Operands, aval: Aval) -> jax.Array:
        """Computes the result, whose type is `aval`.

        `spec` has the result's axes, the epilogue and the options, and `others` their operands.
        """
        product, weight = self._product, self._weights[0]
        of = dict(zip(product.w, map(self._cuts.refine, weight.view.axes), strict=True))
        sizes = {i: size for i, size in zip(product.x, x.shape, strict=True) if i not in of}
        rows = digits.apart(digits.named(sizes.values(), weight.view.axes))
        of |= zip(sizes, rows, strict=True)

        def axes(labels: Axes | None) -> list[Axis]:
            return [of[label] for label in labels or ()]

        tensors = _Tensors(
            x=_Tensor(x, axes(product.x)),
            rows=rows,
            bias=[_Tensor(part, axes(spec.bias)) for part in others.bias],
            residual=[_Tensor(part, axes(spec.residual)) for part in others.residual],
            out=axes(spec.out),
            out_type=aval,
        )
        if product.ragged is not None:
            return _grouped(spec, tensors, self._weights, self._needs.stack, others.groups[0])
        if self.has_epilogue:
            return _dense(spec, tensors, self._weights)
        return _unfused(spec, tensors, weight)


class _Tensor(NamedTuple):
    array: jax.Array
    axes: Sequence[Axis]

    def to(self, target: Sequence[Axis]) -> jax.Array:
        return digits.regrouped(self.array, self.axes, target)


class _Tensors(NamedTuple):
    """What a call reads and writes besides its weights."""

    x: _Tensor
    rows: tuple[Axis, ...]  # The axes of x that the weights lack.
    bias: list[_Tensor]
    residual: list[_Tensor]
    out: Sequence[Axis]
    out_type: Aval


def _options(spec: GemmSpec, tensors: _Tensors, out: Sequence[Axis]) -> dict[str, Any]:
    """The keywords of a call whose result has the axes `out`."""
    return {
        "activation": spec.activation,
        "precision": spec.precision,
        "preferred_element_type": spec.out_dtype,
        "out_sharding": digits.moved_sharding(tensors.out_type, tensors.out, out),
        "config": spec.config,
    }


def _bias(tensors: _Tensors, axes: Sequence[Axis]) -> Any:
    """A call needs a bias with every column."""
    parts = [part.to(axes) for part in tensors.bias]
    parts = [jnp.broadcast_to(x, (*x.shape[:-1], digits.size_of(axes[-1]))) for x in parts]
    return join(parts) if parts else None


def _result(y: jax.Array, axes: Sequence[Axis], tensors: _Tensors) -> jax.Array:
    return digits.regrouped(y, axes, tensors.out, explicit_sharding(tensors.out_type))


def _stacked_matmul(
    spec: GemmSpec, tensors: _Tensors, packed: Sequence[Packed], layout: Layout
) -> tuple[jax.Array, list[Axis]]:
    """Returns the result and its axes: the stack, the rows and N."""
    rows = tensors.rows
    # A bias may vary along any axis but the last of the rows.
    if not rows or any(rows[-1] in part.axes for part in tensors.bias):
        rows = (*rows, ())
    stack = digits.apart(layout.stack)
    leading = (*stack, *[()] * (len(rows) - 1)) if stack else ()
    weights: Any = [restacked(part, layout.stack, leading) for part in packed]
    out = [*stack, *rows, layout.n]
    y = matmul(
        tensors.x.to([*stack, *rows, layout.k]),
        join(weights),
        _bias(tensors, out),
        residual=next((part.to(out) for part in tensors.residual), None),
        **_options(spec, tensors, out),
    )
    return y, out


def _dense(spec: GemmSpec, tensors: _Tensors, weights: Sequence[Weight]) -> jax.Array:
    y, axes = _stacked_matmul(spec, tensors, [x.packed for x in weights], weights[0].layout)
    return _result(y, axes, tensors)


def _grouped(
    spec: GemmSpec, tensors: _Tensors, weights: Sequence[Weight], groups: Axis, sizes: jax.Array
) -> jax.Array:
    layout, (rows,) = weights[0].layout, tensors.rows
    packed: Any = [restacked(x.packed, layout.stack, [groups]) for x in weights]
    y = ragged_dot(
        tensors.x.to([rows, layout.k]),
        join(packed),
        sizes,
        bias=_bias(tensors, [groups, layout.n]),
        **_options(spec, tensors, [rows, layout.n]),
    )
    return _result(y, [rows, layout.n], tensors)


def _by_choice(spec: GemmSpec, tensors: _Tensors, weight: Weight) -> tuple[jax.Array, list[Axis]]:
    """Multiplies by gathered matrices without gathering them: it sorts the rows into groups."""
    assert weight.choices is not None
    layout, chosen, rows = weight.layout, weight.chosen, digits.joined(tensors.rows)
    choices, group_rows = weight.choices.reshape(-1), digits.size_of(rows)
    # The matrices of any further stack count as further experts.
    depth, stack = digits.size_of(layout.stack), layout.stack
    packed = jax.tree.map(lambda x: x.reshape(-1, *x.shape[-3:]), weight.packed)
    experts = (jnp.maximum(choices, 0)[:, None] * depth + jnp.arange(depth)[None]).reshape(-1)
    x = tensors.x.to([chosen + stack, rows, layout.k])
    x = jnp.broadcast_to(x, (experts.size, *x.shape[1:]))
    order = jnp.argsort(experts)
    y = ragged_dot(
        x[order].reshape(-1, x.shape[-1]),
        packed,
        jnp.bincount(experts, length=packed.shape[0]) * group_rows,
        precision=spec.precision,
        preferred_element_type=spec.out_dtype,
        config=spec.config,
    )
    y = y.reshape(experts.size, group_rows, y.shape[-1])[jnp.argsort(order)]
    y = or_nan(y.reshape(choices.size, depth, *y.shape[1:]), choices)
    return y, [chosen, stack, rows, layout.n]


def _unfused(spec: GemmSpec, tensors: _Tensors, weight: Weight) -> jax.Array:
    """A product with gathered matrices, or one that also sums over its matrices."""
    wide = spec.replace(out_dtype=np.dtype(np.float32))
    # Inside, XLA chooses the shardings.
    unplaced = jax.core.ShapedArray(tensors.out_type.shape, spec.out_dtype)

    def run(x: jax.Array, weight: Weight) -> jax.Array:
        inner = tensors._replace(x=tensors.x._replace(array=x), out_type=unplaced)
        if weight.choices is None:
            y, axes = _stacked_matmul(wide, inner, [weight.packed], weight.layout)
        else:
            y, axes = _by_choice(wide, inner, weight)
        kept = digits.joined(tensors.out)
        found = Cuts(*axes, *tensors.out, *tensors.x.axes).refine(digits.joined(axes))
        summed = tuple(digit for digit in found if not any(x.contains(digit) for x in kept))
        return digits.regrouped(y, axes, [summed, *tensors.out]).sum(0).astype(spec.out_dtype)

    return resharded_freely(run, explicit_sharding(tensors.out_type), tensors.x.array, weight)
