"""Chooses the next token from a model's logits."""

import math

import numpy as np
from numpy.typing import NDArray


class Sampler:
    """Draws among the `top_k` likeliest tokens, and of those among the fewest that make `top_p`.

    A `top_k` of 0 allows all tokens. At a `temperature` of 0, it takes the likeliest.
    """

    def __init__(
        self, temperature: float = 0, top_k: int = 0, top_p: float = 1, seed: int | None = None
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"the temperature must be finite and at least 0, not {temperature}")
        if not 0 < top_p <= 1:
            raise ValueError(f"top-p must be above 0 and at most 1, not {top_p}")
        if top_k < 0 or (seed or 0) < 0:
            raise ValueError(f"top-k and the seed must be at least 0, not {top_k} and {seed}")
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: NDArray[np.float32]) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        count = min(self.top_k or len(logits), len(logits))
        tokens = np.argpartition(logits, -count)[-count:]
        tokens = tokens[np.argsort(-logits[tokens])]
        behind = logits[tokens].astype(np.float64) - logits[tokens[0]]
        totals = np.exp(behind / self.temperature).cumsum()
        allowed = totals[np.searchsorted(totals, self.top_p * totals[-1])]
        return int(tokens[np.searchsorted(totals, self._random.random() * allowed)])
