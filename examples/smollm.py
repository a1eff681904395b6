"""Runs SmolLM2 as a stock Flax model, then through accelerate and for_inference.

pip install ".[examples]"
python -m examples.smollm "Why is the sky blue?"
python -m examples.smollm --weights int8
python -m examples.smollm --model SmolLM2-135M-Instruct-Q4_0.gguf
"""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

import jax
import numpy as np

import jax_gemm as jg
from examples import llama
from examples.language import (
    PREFILL_TOKENS,
    SAMPLE,
    Predictions,
    model_file,
    print_comparison,
    stream,
    tokens_per_second,
)

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)

Path = tuple[str | int, ...]
Quantization = Literal["int8", "int8_weights", "int4", "int4_weights"] | None
Step = Callable[..., tuple[jax.Array, llama.Cache]]


def int8(path: Path) -> Quantization:
    """The head and `down_proj` keep float inputs, because a few of those dwarf the others."""
    return "int8_weights" if path[-1] in ("lm_head", "down_proj") else "int8"


def int4(path: Path) -> Quantization:
    """The head keeps 8 bits, as it does in llama.cpp's Q4_0."""
    return "int8_weights" if "lm_head" in path else "int4"


def int4_weights(path: Path) -> Quantization:
    return "int8_weights" if "lm_head" in path else "int4_weights"


class Mode(NamedTuple):
    quantize: Quantization | Callable[[Path], Quantization]  # What to pass to for_inference.
    bound: float  # The KL divergence from the stock model that it must stay under.


MODES = {
    "packed": Mode(None, 0.01),
    "int8_weights": Mode("int8_weights", 0.03),
    "int8": Mode(int8, 0.1),
    "int4": Mode(int4, 0.207),  # That of llama.cpp's Q4_0.
    "int4_weights": Mode(int4_weights, 0.5),
}


class Runner:
    """A model's jitted step. Its arrays are a flat list, which costs least to pass in each call."""

    def __init__(
        self, model: llama.Llama, wrap: Callable[[Step], Step] = lambda step: step
    ) -> None:
        self.model, (self.arrays, tree) = model, jax.tree.flatten(model)

        def step(
            arrays: list[jax.Array], cache: llama.Cache, tokens: jax.Array, start: int, last: int
        ) -> tuple[jax.Array, llama.Cache]:
            traced: llama.Llama = jax.tree.unflatten(tree, arrays)
            return traced(cache, tokens, start, last)

        self.step = jax.jit(wrap(step), static_argnums=4, donate_argnums=1)

    def generate(self, prompt: list[int], count: int, end: int) -> Iterator[int]:
        """Yields up to `count` greedy tokens."""
        cache, tokens, start = self.model.empty_cache(len(prompt) + count), prompt, 0
        for _ in range(count):
            logits, cache = self.step(self.arrays, cache, np.array(tokens, np.int32), start, 1)
            tokens, start = [int(np.asarray(logits).argmax())], start + len(tokens)
            if tokens == [end]:
                return
            yield tokens[0]

    def timed_step(self, tokens: list[int], start: int) -> Callable[[], None]:
        cache = self.model.empty_cache(start + len(tokens))

        def run() -> None:
            nonlocal cache
            logits, cache = self.step(self.arrays, cache, np.array(tokens, np.int32), start, 1)
            logits.block_until_ready()

        return run

    def log_probabilities(self, tokens: list[int]) -> Predictions:
        cache = self.model.empty_cache(len(tokens))
        logits, _ = self.step(self.arrays, cache, np.array(tokens, np.int32), 0, len(tokens))
        return np.asarray(jax.nn.log_softmax(logits), np.float64)


class Chat(NamedTuple):
    """A model that is ready to answer one question."""

    config: llama.Config
    tokenizer: "CompiledTokenizer"
    prompt: str
    answerer: Runner
    # Makes all the forms to compare, the stock model first.
    runners: Callable[[], dict[str, Runner]]
    bounds: dict[str, float]  # The KL divergences from the stock model that they must stay under.


def from_checkpoint(name: str, question: str, modes: list[str]) -> Chat:
    from tokenizers import Tokenizer

    model, config = llama.load(name)
    tokenizer = Tokenizer.from_file(model_file(name, "tokenizer.json")).compile()

    @functools.cache
    def converted(mode: str) -> Runner:
        return Runner(jg.nnx.for_inference(model, MODES[mode].quantize), jg.accelerate)

    def runners() -> dict[str, Runner]:
        unchanged = {"stock Flax": Runner(model), "accelerate": Runner(model, jg.accelerate)}
        return unchanged | {mode: converted(mode) for mode in modes}

    # The bounds for quantised weights were set for the default model.
    bounds = {key: mode.bound for key, mode in MODES.items() if name == DEFAULT_MODEL}
    bounds |= dict.fromkeys(("accelerate", "packed"), MODES["packed"].bound)
    return Chat(config, tokenizer, CHAT.format(question), converted(modes[0]), runners, bounds)


def from_gguf(path: str, question: str) -> Chat:
    from examples import gguf_text
    from examples.gguf_file import GgufFile

    file = GgufFile(path)
    tokenizer, prompt = gguf_text.tokenizer(file), gguf_text.chat_prompt(file, question)
    answerer = Runner(file.packed_model(int8_inputs=True), jg.accelerate)
    print(file.describe_matrices(), end="\n\n")

    def runners() -> dict[str, Runner]:
        return {
            "stock Flax": Runner(file.stock_model()),
            "float inputs": Runner(file.packed_model(int8_inputs=False), jg.accelerate),
            "int8 inputs": answerer,
        }

    bounds = {"float inputs": 0.001, "int8 inputs": 0.05}
    return Chat(file.config, tokenizer, prompt, answerer, runners, bounds)


def compare(chat: Chat) -> list[str]:
    """Prints the speed and quality of each form, and returns those that miss their bounds."""
    runners, text = chat.runners(), chat.tokenizer.encode(SAMPLE).ids[: PREFILL_TOKENS + 1]
    prefill, decode = (
        tokens_per_second([x.timed_step(tokens, start) for x in runners.values()], len(tokens))
        for tokens, start in ((text[:-1], 0), (text[-1:], PREFILL_TOKENS))
    )
    found = {name: runner.log_probabilities(text[:-1]) for name, runner in runners.items()}
    divergences = print_comparison(found, text, prefill, decode)
    return [name for name, kl in divergences.items() if not kl < chat.bounds.get(name, np.inf)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default="What is a matrix, in two sentences?")
    parser.add_argument("--tokens", type=int, default=80, help="the most to generate")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a Hugging Face name, a folder, or a GGUF file"
    )
    parser.add_argument(
        "--weights",
        nargs="+",
        choices=MODES,
        help="the forms to compare, by default packed and int8; the first one answers",
    )
    parser.add_argument(
        "--answer-only", action="store_true", help="do not compare with the stock model"
    )
    args = parser.parse_args()
    is_gguf = args.model.lower().endswith(".gguf") or os.path.isfile(args.model)
    if is_gguf and args.weights:
        parser.error("a GGUF file runs with the weights that it holds, and takes no --weights")
    try:
        if is_gguf:
            chat = from_gguf(args.model, args.question)
        else:
            chat = from_checkpoint(args.model, args.question, args.weights or ["packed", "int8"])
    except ImportError as error:
        parser.exit(1, f'{error}. Run: pip install ".[examples]"\n')
    except (OSError, ValueError) as error:
        parser.exit(1, f"Cannot load {args.model}: {error}\n")
    prompt = chat.tokenizer.encode(chat.prompt).ids
    if not 0 < args.tokens <= chat.config["max_position_embeddings"] - len(prompt):
        parser.error(f"after {len(prompt)} tokens, the model cannot generate {args.tokens}")

    print(args.question, end="\n\n", flush=True)
    stream(chat.answerer.generate(prompt, args.tokens, chat.config["eos_token_id"]), chat.tokenizer)
    print()
    if args.answer_only:
        return 0
    print("\nCompiling and timing each model takes a while.\n", flush=True)
    if too_far := compare(chat):
        print(f"Too far from the stock model: {', '.join(too_far)}")
    return int(bool(too_far))


if __name__ == "__main__":
    sys.exit(main())
