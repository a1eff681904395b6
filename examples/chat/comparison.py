"""Compares the speed and the quality of a chat model's forms with those of the stock model."""

from collections.abc import Callable

import jax
import numpy as np

from examples.chat.loading import ChatModel
from examples.chat.runner import Runner
from examples.language import (
    PREFILL_TOKENS,
    SAMPLE,
    Predictions,
    print_comparison,
    tokens_per_second,
)


def _timed_step(runner: Runner, tokens: list[int], start: int) -> Callable[[], None]:
    cache = runner.model.empty_cache(start + len(tokens))

    def run() -> None:
        nonlocal cache
        logits, cache = runner.step(runner.arrays, cache, np.array(tokens, np.int32), start, 1)
        logits.block_until_ready()

    return run


def _log_probabilities(runner: Runner, tokens: list[int]) -> Predictions:
    cache = runner.model.empty_cache(len(tokens))
    logits, _ = runner.step(runner.arrays, cache, np.array(tokens, np.int32), 0, len(tokens))
    return np.asarray(jax.nn.log_softmax(logits), np.float64)


def compare(model: ChatModel) -> list[str]:
    """Prints the speed and quality of each form, and returns those that miss their bounds."""
    forms, text = model.forms(), model.language.encode(SAMPLE)[: PREFILL_TOKENS + 1]
    prefill, decode = (
        tokens_per_second([_timed_step(x, tokens, start) for x in forms.values()], len(tokens))
        for tokens, start in ((text[:-1], 0), (text[-1:], PREFILL_TOKENS))
    )
    found = {name: _log_probabilities(runner, text[:-1]) for name, runner in forms.items()}
    divergences = print_comparison(found, text, prefill, decode)
    return [name for name, kl in divergences.items() if not kl < model.bounds.get(name, np.inf)]
