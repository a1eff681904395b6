"""Times each program of the zoo with and without `accelerate`, and compares their memory."""

import argparse
import dataclasses
import functools
import re
import statistics
import sys

import jax
import numpy as np
from jax.stages import Compiled

from benchmarks.sweep import best_seconds
from benchmarks.zoo import PROGRAMS
from benchmarks.zoo.program import MODES, Program, PyTree

MIN_SPEED, MAX_MEMORY = 0.97, 1.1
# The error's norm over the result's. Both sides round, and a relu may flip between them.
TOLERANCES = {"float32": 2e-3, "bfloat16": 6e-2}


@dataclasses.dataclass(frozen=True)
class Comparison:
    speed: float | None  # None if `accelerate` took no product, and so changed nothing.
    memory: float

    @property
    def is_missed(self) -> bool:
        return self.memory > MAX_MEMORY or (self.speed is not None and self.speed < MIN_SPEED)

    def __str__(self) -> str:
        if self.speed is None:
            return "the same"
        return f"{self.speed:.2f}, {self.memory:.2f}" + " (missed)" * self.is_missed


def agree(found: PyTree, wanted: PyTree) -> bool:
    ours, stock = (
        np.concatenate([np.asarray(x, float).ravel() for x in jax.tree.leaves(tree)])
        for tree in (found, wanted)
    )
    tolerance = max(TOLERANCES[x.dtype.name] for x in jax.tree.leaves(wanted))
    return bool(np.linalg.norm(ours - stock) <= tolerance * np.linalg.norm(stock))


def first_result(compiled: Compiled, args: PyTree) -> jax.Array:
    result: jax.Array = jax.tree.leaves(jax.block_until_ready(compiled(*args)))[0]
    return result


def temporary_bytes(compiled: Compiled) -> int:
    memory = compiled.memory_analysis()
    assert memory is not None
    return int(memory.temp_size_in_bytes)


def compare(program: Program, mode: str, args: PyTree, seconds: float) -> Comparison:
    lowered = [jax.jit(f).lower(*args) for f in (program.accelerated(mode), program.stock(mode))]
    if "@jax_gemm" not in lowered[0].as_text():
        return Comparison(None, 1)
    both = [x.compile() for x in lowered]
    if not agree(*(compiled(*args) for compiled in both)):
        sys.exit(f"{program.name}, {mode}: the results differ")
    ours, stock = best_seconds([functools.partial(first_result, x, args) for x in both], seconds)
    our_bytes, stock_bytes = (max(temporary_bytes(x), 1) for x in both)
    return Comparison(stock / ours, our_bytes / stock_bytes)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("names", nargs="?", default="", help="a regular expression for programs")
    parser.add_argument("--seconds", type=float, default=1, help="for each program and mode")
    options = parser.parse_args()

    print(
        f"JAX {jax.__version__}. Each cell has the speed, then the temporaries, over stock JAX's."
    )
    print(f"\n| Program | {' | '.join(MODES)} |\n|---|{'--:|' * len(MODES)}")
    found: list[Comparison] = []
    for name, program in PROGRAMS.items():
        if re.search(options.names, name):
            args = program.arrays()
            row = [compare(program, mode, args, options.seconds) for mode in MODES]
            print(f"| {name} | {' | '.join(map(str, row))} |", flush=True)
            found += row
    missed = sum(x.is_missed for x in found)
    if speeds := [x.speed for x in found if x.speed is not None]:
        print(
            f"\n{len(speeds)} of {len(found)} changed. Their speed is {min(speeds):.2f} at the "
            f"least, and {statistics.geometric_mean(speeds):.2f} in the geometric mean. Their "
            f"temporaries are at most {max(x.memory for x in found):.2f}. {missed} miss a target."
        )
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
