"""Recognises LoRA adapters, which `for_inference` leaves as floats so that they can be trained.

An adapter is known by its name, or else by its place: two products in a row, whose result is added
to a third product of the same input.
"""

import re
from collections.abc import Iterator

from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.core.aliases import Atom
from jax_gemm._src.core.jaxprs import elements, is_move
from jax_gemm._src.inference.modes import Path
from jax_gemm._src.inference.products import OUR_CALLS

REASON = "it belongs to a LoRA adapter, which stays trainable"

_NAME = re.compile(r"(?<![a-z])lora", re.IGNORECASE)
# An adapter's scale and its dropout take no more steps than this.
_MAX_STEPS = 8


def is_named_so(path: Path) -> bool:
    return any(_NAME.search(str(part)) for part in path)


def _sources(flow: Dataflow, atom: Atom, names: tuple[str, ...], steps: int = 0) -> Iterator[Atom]:
    """The value, and those of its size that it comes from by moves, scalings and these."""
    yield atom
    maker = flow.any_maker(atom)
    if maker is None or steps == _MAX_STEPS:
        return
    whole = [source for source in maker.invars if elements(source) == elements(atom)]
    # A product with anything but a scalar, such as a gate, is no part of an adapter.
    is_scaling = maker.primitive.name in ("convert_element_type", "mul", "div") and len(whole) == 1
    if is_move(maker) or is_scaling or maker.primitive.name in names:
        for source in whole:
            yield from _sources(flow, source, names, steps + 1)


def _products(flow: Dataflow, atom: Atom, *through: str) -> Iterator[int]:
    for source in _sources(flow, atom, through):
        if (index := flow.open_maker(source)) is not None:
            primitive = flow.equations[index].primitive
            if primitive.name == "dot_general" or primitive in OUR_CALLS:
                yield index


def _inputs(flow: Dataflow, product: int) -> set[int]:
    """The ids of its factors, also from before a dropout."""
    factors = flow.equations[product].invars[:2]
    return {id(x) for atom in factors for x in _sources(flow, atom, ("mul", "select_n", "jit"))}


def _sums(flow: Dataflow) -> Iterator[tuple[list[int], list[int]]]:
    """For each addition in both orders, the products that lead to one term and to the other."""
    for index, equation in enumerate(flow.equations):
        if equation.primitive.name == "add":
            first, second = (list(_products(flow, x, "add")) for x in equation.invars)
        elif equation.primitive in OUR_CALLS:
            residual = equation.params["spec"].operands(equation.invars).residual
            first, second = [index], [i for x in residual for i in _products(flow, x, "add")]
        else:
            continue
        yield from ((first, second), (second, first))


def adapter_products(flow: Dataflow) -> set[int]:
    """The equations that multiply by the matrices of adapters."""
    found: set[int] = set()
    for bases, ups in _sums(flow):
        for up in ups if bases else ():
            for down in (i for x in flow.equations[up].invars[:2] for i in _products(flow, x)):
                if any(_inputs(flow, down) & _inputs(flow, base) for base in bases if base != down):
                    found |= {down, up}
    return found
