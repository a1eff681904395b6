"""Language models beside llama.cpp: the cases, their contenders, and their targets."""

from __future__ import annotations

import dataclasses
import functools
import pathlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.cases import Array
from benchmarks.whole import checkpoint, files, llama_cpp
from benchmarks.whole.contest import OURS, Contender, Contest, Options
from benchmarks.whole.generation import Text, divergence
from examples.language import PREFILL_TOKENS, SAMPLE, model_file

if TYPE_CHECKING:
    from examples.llama import Config

UNROLLED = f"{OURS}, unrolled"
DECODE_TARGET, SCAN_TARGET = 1.1, 0.95

# TinyLlama's sizes. With 22 such layers it has 1.1 billion parameters.
_ONE_LARGE_LAYER: Config = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "eos_token_id": 2,
}


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    source: str | None  # Its name on Hugging Face, or None for random weights.
    repeats: int
    generated: int
    scored: int
    rounds: int

    def location(self, cache: pathlib.Path) -> str:
        def write(folder: pathlib.Path) -> None:
            checkpoint.save(checkpoint.at_random(_ONE_LARGE_LAYER), folder)

        return self.source or str(files.kept(cache / self.name, write))

    def text(self, words: int) -> Text:
        if self.source is None:
            tokens = np.random.default_rng(0).integers(words, size=PREFILL_TOKENS).tolist()
        else:
            from tokenizers import Tokenizer

            tokenizer = Tokenizer.from_file(model_file(self.source, "tokenizer.json")).compile()
            tokens = tokenizer.encode(SAMPLE).ids[:PREFILL_TOKENS]
        return Text(np.array(tokens, np.int32), self.generated, self.scored, words)


@dataclasses.dataclass(frozen=True)
class Weights:
    name: str
    layers: str  # GGUF's type for the layers.
    head: str  # And for the table and the head.
    wrong_above: float  # A KL divergence that rounding cannot explain.
    prefill_target: float
    divergence_target: float | None  # The most that our KL may be, as a multiple of llama.cpp's.


MODELS = (
    Model("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", 1, 32, scored=128, rounds=7),
    Model("random-1.1B", None, repeats=22, generated=16, scored=16, rounds=3),
)
WEIGHTS = (
    Weights("bf16", "BF16", "BF16", 0.005, prefill_target=1.1, divergence_target=None),
    Weights("int8", "Q8_0", "Q8_0", 0.05, prefill_target=1.5, divergence_target=1.25),
    Weights("int4", "Q4_0", "Q8_0", 0.6, prefill_target=1.1, divergence_target=1.0),
)


@dataclasses.dataclass(frozen=True)
class LanguageCase:
    model: Model
    weights: Weights

    @property
    def name(self) -> str:
        return f"{self.model.name} {self.weights.name}"

    @property
    def targets(self) -> dict[str, float]:
        """For each phase, the least speed, as a multiple of llama.cpp's."""
        return {"decode": DECODE_TARGET, "prefill": self.weights.prefill_target}

    def contest(self, options: Options) -> Contest:
        from benchmarks.whole import flax_llama

        model, weights, cache = self.model, self.weights, options.cache
        location = model.location(cache)
        text = model.text(checkpoint.load_config(location)["vocab_size"])
        load = functools.partial(checkpoint.load, location, model.repeats)

        def reference() -> Array:
            return checkpoint.logits(load(), text.prompt)

        expected = files.kept_results(cache / model.name, [text.prompt], reference)
        expected = expected[[*range(text.scored), -1]]

        def write_gguf(path: pathlib.Path) -> None:
            checkpoint.write_gguf(load(), weights.layers, weights.head, path)

        file = files.kept(cache / f"{model.name}-{weights.layers}.gguf", write_gguf)
        ours = functools.partial(flax_llama.start, location, model.repeats, weights.name, text)
        starters: dict[str, Callable[[], Contender]] = {
            OURS: functools.partial(ours, scans=True),
            UNROLLED: functools.partial(ours, scans=False),
        }
        for name, settings in (
            llama_cpp.USUAL | (llama_cpp.OTHERS if options.all_settings else {})
        ).items():
            starters[name] = functools.partial(llama_cpp.start, cache, file, settings, text)
        judge = functools.partial(divergence, expected, weights.wrong_above)
        return Contest(starters, judge, model.rounds)


CASES = [LanguageCase(model, weights) for model in MODELS for weights in WEIGHTS]
