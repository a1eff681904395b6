"""What the language models share: their files, streaming, and comparing speed and quality."""

import pathlib
import time
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# For each position of a text, the log probability of each token that could follow.
Predictions = NDArray[np.float64]

PREFILL_TOKENS = 128

SAMPLE = (
    "The harbour was quiet in the early morning. A few fishing boats had already gone out, and the "
    "men who stayed behind were mending their nets on the stone steps. At seven the baker opened "
    "her shop, as she had done every day for thirty years, and the smell of fresh bread drifted "
    "down the street. Children on their way to school stopped to look in the window. Nobody in the "
    "town expected the storm that arrived in the afternoon. The wind rose so quickly that the "
    "boats had no time to return, and their families gathered at the lighthouse to wait for "
    "news. It was almost midnight when the first lamp appeared on the water. One by one the boats "
    "came home, and by dawn every man was accounted for. The mayor later said that it had been the "
    "longest night in the history of the town, and that a new sea wall would be built by winter."
)


class Decoder(Protocol):
    def decode(self, ids: list[int], /) -> str: ...


def model_file(model: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    folder = pathlib.Path(model)
    return str(folder / name) if folder.is_dir() else hf_hub_download(model, name)


def stream(tokens: Iterable[int], tokenizer: Decoder) -> list[int]:
    """Prints the tokens as they come, and returns them."""
    seen: list[int] = []
    shown = ""
    for token in tokens:
        seen.append(token)
        text = tokenizer.decode(seen).rstrip("\ufffd")  # A token may end within a character.
        print(text[len(shown) :], end="", flush=True)
        shown = text
    return seen


def tokens_per_second(steps: list[Callable[[], object]], count: int) -> list[float]:
    """The best of several turns, which the steps take in alternation. Each reads `count` tokens."""
    for step in steps:
        step()
    best = [float("inf")] * len(steps)
    deadline = time.perf_counter() + 6
    while time.perf_counter() < deadline:
        for i, step in enumerate(steps):
            began = time.perf_counter()
            step()
            best[i] = min(best[i], time.perf_counter() - began)
    return [count / seconds for seconds in best]


def print_comparison(
    predictions: dict[str, Predictions],
    tokens: list[int],
    prefill: list[float],
    decode: list[float],
) -> dict[str, float]:
    """Returns the KL divergence of each model's log probabilities from those of the first."""
    print(f"{'':14} prefill, tokens/s  decode, tokens/s  perplexity  KL, nats")
    first, divergences = next(iter(predictions.values())), {}
    for i, (name, found) in enumerate(predictions.items()):
        perplexity = np.exp(-found[np.arange(len(found)), tokens[1:]].mean())
        divergences[name] = abs((np.exp(first) * (first - found)).sum(-1).mean())
        speeds = "".join(f"{x[i]:11.1f}{x[i] / x[0]:6.2f}x" for x in (prefill, decode))
        print(f"{name:14}{speeds}{perplexity:12.2f}{divergences[name]:10.4f}")
    return divergences
