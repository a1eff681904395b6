"""Counts what a compiled program sends between devices."""

import collections
import math
import re

import jax
import numpy as np

KINDS = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")

_INSTRUCTION = re.compile(rf"= (\(.*?\)|\S+) ({'|'.join(KINDS)})(?:-start)?\(")
_ARRAY = re.compile(r"([a-z]+)(\d*)\[([\d,]*)\]")

Collective = collections.namedtuple("Collective", "kind dtype shape bytes")


def collectives(compiled):
    """One for each array that an instruction returns, with its bytes on one device.

    On a CPU, XLA bundles all-reduces into one instruction, but not reduce-scatters. Counting
    instructions would reward the all-reduce, which moves more.
    """
    found = []
    for results, kind in _INSTRUCTION.findall(compiled.as_text()):
        arrays = [
            Collective(
                kind,
                name + bits,
                shape,
                int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape))),
            )
            for name, bits, shape in _ARRAY.findall(results)
        ]
        if kind == "all-to-all":  # It returns one array in pieces.
            arrays = [arrays[0]._replace(bytes=sum(piece.bytes for piece in arrays))]
        found += arrays
    return found


def kinds(compiled):
    return sorted(c.kind for c in collectives(compiled))


def totals(compiled):
    found = collectives(compiled)
    return len(found), sum(c.bytes for c in found)


def make_mesh(shape, names, types):
    """`types` has a letter for each axis: a for auto, e for explicit."""
    letters = {"a": jax.sharding.AxisType.Auto, "e": jax.sharding.AxisType.Explicit}
    devices = np.reshape(jax.devices("cpu")[: math.prod(shape)], shape)
    return jax.sharding.Mesh(devices, tuple(names), axis_types=tuple(map(letters.get, types)))
