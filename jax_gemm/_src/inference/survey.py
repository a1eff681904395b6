"""Finds how a traced function uses each leaf of its parameters, and the layout that serves them.

It follows every leaf's views through the jaxpr and the jaxprs inside it, until a product or a
lookup reads them. If anything else reads one, packing the leaf would mean decoding it in each call.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, Literal, Var

from jax_gemm._src.accelerate import selection as selection_lib
from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.accelerate.fusion import Fusion
from jax_gemm._src.accelerate.loops import Loop, is_small_loop
from jax_gemm._src.accelerate.reductions import Reductions, Surroundings
from jax_gemm._src.backends.reasons import Reason
from jax_gemm._src.core.aliases import Atom, Equation
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.jaxprs import open_jaxpr, scan_parts, type_of
from jax_gemm._src.inference import adapters, bodies, digits, products, views
from jax_gemm._src.inference.digits import Axis, Cuts
from jax_gemm._src.inference.packed_leaf import Layout
from jax_gemm._src.inference.views import View

# Indexing also picks the biases and norms of stacked layers and experts, which must stay in floats.
# So a leaf that no product reads is a table only from so many rows, if it is gathered from, and if
# it is read at a single traced index.
_MIN_ROWS = {"gather": 64, "dynamic_slice": 256}


@dataclasses.dataclass
class Uses:
    """What a function does with one leaf."""

    products: list[Layout] = dataclasses.field(default_factory=list)
    lookups: list[Layout] = dataclasses.field(default_factory=list)
    is_table: bool = False
    is_rounded: bool = False  # Whether it is cast to a narrower dtype for a product.
    obstacle: str | None = None  # Why it cannot be packed.
    left_to_xla: Reason | None = None  # Why XLA does better with one of its products in floats.

    def layout(self) -> Layout | str:
        """The layout that serves every use, or the reason why there is none."""
        if self.obstacle is not None:
            return self.obstacle
        if not self.products and not self.is_table:
            return "no product reads it" + (", and it is no large table" if self.lookups else "")
        conflict = "its uses disagree on which of its axes are inputs and which are outputs"
        cuts = Cuts(*(axis for use in self.lookups + self.products for axis in use))
        if not cuts.nest:
            return conflict
        uses = [Layout(*map(cuts.refine, use)) for use in self.lookups + self.products]
        stack = tuple(dict.fromkeys(digits.joined(use.stack for use in uses)))
        k, n = (tuple(x for x in axis if x not in stack) for axis in (uses[0].k, uses[0].n))
        if any(set(use.k) - set(stack) != set(k) for use in uses):
            return conflict
        if any(use.n != n or set(use.stack) != set(stack) for use in uses[: len(self.lookups)]):
            return conflict
        if not k or not n:
            return "it serves as a vector, and not as a matrix"
        return Layout(stack, digits.merged(k), digits.merged(n))


class _Value(NamedTuple):
    uses: Uses  # Those of the leaf that it comes from.
    view: View
    picked: Axis = ()  # The digits that have been indexed on the way.

    def needs(self, layout: Layout) -> Layout:
        """The same needs, of the whole leaf."""
        stack, k, n = (tuple(x for x in axis if not x.is_named) for axis in layout)
        return Layout(self.picked + stack, k, n)

    def block(self, reason: str) -> None:
        self.uses.obstacle = self.uses.obstacle or reason


Values = list[_Value | None]


def _block(values: Sequence[_Value | None], reason: str) -> None:
    for value in values:
        if value is not None:
            value.block(reason)


class _Walk:
    """Visits one jaxpr."""

    def __init__(self, jaxpr: Jaxpr, surroundings: Surroundings, in_small_loop: bool) -> None:
        self._jaxpr, self._flow, self._in_small_loop = jaxpr, Dataflow(jaxpr), in_small_loop
        self._reductions = Reductions(self._flow, surroundings)

    def __call__(self, arguments: Sequence[_Value | None]) -> Values:
        known: dict[Var, _Value | None] = dict(zip(self._jaxpr.invars, arguments, strict=True))

        def read(atoms: Sequence[Atom]) -> Values:
            return [None if isinstance(x, Literal) else known.get(x) for x in atoms]

        for index, equation in enumerate(self._jaxpr.eqns):
            if any(operands := read(equation.invars)):
                known.update(zip(equation.outvars, self._visit(index, operands), strict=False))
        return read(self._jaxpr.outvars)

    def _visit(self, index: int, operands: Values) -> Values:
        """Records the uses in one equation, and returns those of its results that are views."""
        equation, first = self._flow.equations[index], operands[0]
        name = equation.primitive.name
        if first is not None:
            if (view := views.restated(equation, first.view)) is not None:
                return [first._replace(view=view)]
            is_gathered = any(x.is_named for x in digits.joined(first.view.axes))
            if not is_gathered and (found := views.selection(equation, first.view)) is not None:
                return _select(equation, first, found)
        if inside := bodies.bodies_of(equation):
            return self._enter(equation, inside, operands)
        product = products.product_of(equation, [x is not None for x in operands])
        for position in product.w_positions if product else ():
            if product and (value := operands[position]):
                self._multiply(index, product, value)
                operands[position] = None
        what = (
            "a convolution that is not 1x1 or has groups" if name == products.CONVOLUTION else name
        )
        reason = "it is the input or an addend of a product" if product else f"{what} reads it"
        _block(operands[: len(products.operands_of(equation))], reason)
        return []

    @functools.cached_property
    def _adapters(self) -> set[int]:
        return adapters.adapter_products(self._flow)

    def _multiply(self, index: int, product: products.Product, value: _Value) -> None:
        uses = value.uses
        if index in self._adapters:
            value.block(adapters.REASON)
        uses.products.append(value.needs(product.needs(value.view)))
        uses.is_rounded |= value.view.is_rounded
        if self._flow.equations[index].primitive.name == "dot_general":
            fusion = Fusion(self._flow, index, Config())
            # A layer of a stack changes with each step, and so does not stay in the cache.
            loop = Loop(is_small=self._in_small_loop and not value.picked)
            reason = selection_lib.objection(fusion, self._reductions, loop, "cpu")
            if reason in (Reason.types, Reason.loop, Reason.fused, Reason.platform):
                uses.left_to_xla = reason

    def _enter(self, equation: Equation, inside: list[bodies.Body], operands: Values) -> Values:
        name, results = equation.primitive.name, []
        in_small_loop = self._in_small_loop or is_small_loop(equation)
        if name == "scan":
            for i in scan_parts(equation).stacked:
                if (value := operands[i]) is not None:
                    layers, *axes = value.view.axes
                    view = value.view._replace(axes=tuple(axes))
                    operands[i] = _Value(value.uses, view, value.picked + layers)
                    if any(x.is_named for x in digits.joined(value.view.axes)):
                        value.block("a scan runs over what was gathered from it")
        for body in inside:
            walk = _Walk(open_jaxpr(body.jaxpr), self._reductions.around(equation), in_small_loop)
            results += walk([None if i is None else operands[i] for i in body.operands])
        if name in bodies.CALLS:
            return results
        entered = {i for body in inside for i in body.operands}
        _block([x for i, x in enumerate(operands) if i not in entered], f"a {name} carries it")
        _block(results, f"a {name} returns it")
        return []


def _select(equation: Equation, value: _Value, found: views.Selection) -> Values:
    if not found.takes_rows:
        return [_Value(value.uses, found.view, value.picked + found.picked)] * len(equation.outvars)
    value.uses.lookups.append(value.needs(Layout((), digits.joined(found.view.axes), found.picked)))
    least = _MIN_ROWS.get(equation.primitive.name)
    value.uses.is_table |= least is not None and digits.size_of(found.picked) >= least
    return []


def _spare_biases(found: list[Uses]) -> None:
    """A leaf with a row for each of many experts or layers holds their biases, and is no table."""
    stacks = [use.stack for uses in found for use in uses.products]
    counts = {digits.size_of(axis) for stack in stacks for axis in (stack, *digits.apart(stack))}
    for uses in found:
        is_bias = all(digits.size_of(use.n) in counts for use in uses.lookups)
        if uses.is_table and is_bias and not uses.products:
            uses.obstacle = (
                uses.obstacle or "it has one row for each expert or layer, as a bias does"
            )


def survey(jaxpr: Jaxpr, leaves: int) -> list[Uses]:
    """The uses of the first so many arguments. The jaxpr should have no dead code."""
    types = map(type_of, jaxpr.invars[:leaves])
    values = [_Value(Uses(), View(digits.axes_of(x.shape), (x.dtype,))) for x in types]
    results = _Walk(jaxpr, Surroundings(), False)([*values, *[None] * (len(jaxpr.invars) - leaves)])
    _block(results, "the function returns it")
    found = [value.uses for value in values]
    _spare_biases(found)
    return found
