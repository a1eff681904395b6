"""The batches on which every contender embeds text, and the measure of its quality."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from benchmarks.cases import Array
from benchmarks.whole.contest import median_seconds

SHAPES = {"1 x 16": (1, 16), "1 x 128": (1, 128), "16 x 128": (16, 128)}

# The tokens, and which of them are real.
Batch = tuple[Array, Array]


@dataclasses.dataclass(frozen=True)
class Batches:
    timed: dict[str, Batch]
    scored: Batch


@dataclasses.dataclass
class Encoding:
    embed: Callable[[Array, Array], Array]  # Its rows have length 1.
    batches: Batches

    def results(self) -> Array:
        every = (self.batches.scored, *self.batches.timed.values())
        return np.concatenate([self.embed(*batch) for batch in every])

    def turn(self) -> dict[str, float]:
        timed = self.batches.timed.items()
        return {name: median_seconds(functools.partial(self.embed, *x)) for name, x in timed}


def lowest_cosine(expected: Array, scored: int, bound: float, found: Array) -> float:
    """Among the first `scored` rows. Raises `ValueError` if any row's is under the bound."""
    cosines = (expected * found).sum(-1)
    if not cosines.min() >= bound:
        raise ValueError(f"an embedding's cosine with float32 is {cosines.min():.5f}")
    return float(cosines[:scored].min())
