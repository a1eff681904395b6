"""Runs a Llama on texts of any length with two programs: one reads a chunk, and one a token."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from examples import llama

Step = Callable[..., tuple[jax.Array, llama.Cache]]

# A prompt is read in pieces of so many tokens, the last of which is padded.
CHUNK = 64


class Runner:
    """A model's jitted steps. Its arrays are a flat list, which costs least to pass in a call."""

    def __init__(
        self, model: llama.Llama, wrap: Callable[[Step], Step] = lambda step: step
    ) -> None:
        self.model, (self.arrays, tree) = model, jax.tree.flatten(model)

        def step(
            arrays: list[jax.Array], cache: llama.Cache, tokens: jax.Array, start: int, last: int
        ) -> tuple[jax.Array, llama.Cache]:
            traced: llama.Llama = jax.tree.unflatten(tree, arrays)
            return traced(cache, tokens, start, last)

        def read(
            arrays: list[jax.Array], cache: llama.Cache, tokens: jax.Array, start: int
        ) -> llama.Cache:
            """It drops the prediction, and so JAX drops the head."""
            return wrap(step)(arrays, cache, tokens, start, 1)[1]

        self.step = jax.jit(wrap(step), static_argnums=4, donate_argnums=1)
        self.read = jax.jit(read, donate_argnums=1)


class Context:
    """A cache for `size` positions, which knows the tokens that it holds."""

    def __init__(self, runner: Runner, size: int) -> None:
        self.runner, self.size = runner, size
        self._tokens: list[int] = []
        self._cache: llama.Cache | None = None

    def compile(self) -> None:
        """Runs both programs once, so that no answer waits for the compiler."""
        self.predict([0] * min(2, self.size))
        self._tokens = []

    def known(self, tokens: Sequence[int]) -> int:
        """How many of the first tokens `predict` will not read again."""
        most = min(len(self._tokens), len(tokens) - 1)
        if self._tokens[:most] == tokens[:most]:
            return most
        return next(i for i in range(most) if self._tokens[i] != tokens[i])

    def predict(self, tokens: list[int]) -> NDArray[np.float32]:
        """The logits of what follows the tokens."""
        if not 0 < len(tokens) <= self.size:
            raise ValueError(f"The context takes 1 to {self.size} tokens, and not {len(tokens)}.")
        runner, chunk, last = self.runner, min(CHUNK, self.size), len(tokens) - 1
        known = self.known(tokens)
        # Each call consumes the cache. If Ctrl-C comes in between, the next text starts afresh.
        cache, self._tokens, self._cache = self._cache, [], None
        cache = cache or runner.model.empty_cache(self.size)
        for first in range(known, last, chunk):
            # A chunk that would overhang the cache starts earlier. No token attends to padding.
            start = min(first, self.size - chunk)
            piece = np.array(tokens[start : start + chunk], np.int32)
            cache = runner.read(runner.arrays, cache, np.pad(piece, (0, chunk - len(piece))), start)
        logits, cache = runner.step(runner.arrays, cache, np.array(tokens[-1:], np.int32), last, 1)
        self._cache, self._tokens = cache, list(tokens)
        return np.asarray(logits).reshape(-1)
