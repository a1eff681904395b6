"""The loop in which every contender generates text, and the measure of its quality."""

import dataclasses
import time
from collections.abc import Callable

import numpy as np

from benchmarks.cases import Array


@dataclasses.dataclass(frozen=True)
class Text:
    prompt: Array  # Of int32.
    generated: int  # How many tokens follow it.
    scored: int  # On how many of its tokens quality is measured.
    words: int  # The size of the vocabulary.

    @property
    def positions(self) -> int:
        return len(self.prompt) + self.generated


@dataclasses.dataclass
class Generation:
    # Reads int32 tokens from a position on, and returns the logits that follow the last. The next
    # call may overwrite them.
    read: Callable[[Array, int], Array]
    text: Text

    def results(self) -> Array:
        """The logits after each scored token, read one by one, and then after the whole prompt."""
        prompt = self.text.prompt
        steps = [self.read(prompt[i : i + 1], i).copy() for i in range(self.text.scored)]
        return np.stack([*steps, self.read(prompt, 0)])

    def turn(self) -> dict[str, float]:
        """Seconds for each token. A token is known on the host before the next step begins."""
        prompt = self.text.prompt
        self.read(prompt[:1], 0)  # Wakes the threads.
        began = time.perf_counter()
        token = self.read(prompt, 0).argmax()
        prompted = time.perf_counter()
        for position in range(len(prompt), self.text.positions):
            token = self.read(np.array([token], np.int32), position).argmax()
        return {
            "decode": (time.perf_counter() - prompted) / self.text.generated,
            "prefill": (prompted - began) / len(prompt),
        }


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def divergence(expected: Array, bound: float, found: Array) -> float:
    """The mean KL divergence of the single steps of `Generation.results`, in nats.

    Raises `ValueError` if that passes the bound, or if the whole prompt's does by far: it is only
    one sample.
    """
    pairs = zip(map(_log_softmax, expected), map(_log_softmax, found), strict=True)
    *steps, prompt = ((np.exp(wanted) * (wanted - got)).sum() for wanted, got in pairs)
    mean = float(np.mean(steps))
    if not (mean < bound and prompt < 3 * bound):
        raise ValueError(f"its KL is {mean:.2g} in decode and {prompt:.2g} in prefill")
    return mean
