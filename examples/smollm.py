"""Runs SmolLM2 as a stock Flax model, then through accelerate and for_inference.

pip install ".[examples]"
python -m examples.smollm "Why is the sky blue?"
python -m examples.smollm --weights int8
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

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

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)

Path = tuple[str | int, ...]
Quantization = Literal["int8", "int8_weights", "int4_weights"] | None
Step = Callable[..., tuple[jax.Array, llama.Cache]]


def int8(path: Path) -> Quantization:
    """The head and `down_proj` keep float inputs, because a few of those dwarf the others."""
    return "int8_weights" if path[-1] in ("lm_head", "down_proj") else "int8"


def int4(path: Path) -> Quantization:
    return "int8_weights" if "lm_head" in path else "int4_weights"


class Mode(NamedTuple):
    quantize: Quantization | Callable[[Path], Quantization]  # What to pass to for_inference.
    bound: float  # The KL divergence from the stock model that it must stay under.


MODES = {
    "packed": Mode(None, 0.01),
    "int8_weights": Mode("int8_weights", 0.03),
    "int8": Mode(int8, 0.1),
    "int4_weights": Mode(int4, 0.5),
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default="What is a matrix, in two sentences?")
    parser.add_argument("--tokens", type=int, default=80, help="the most to generate")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name, or a folder")
    parser.add_argument(
        "--weights",
        nargs="+",
        choices=MODES,
        default=["packed", "int8"],
        help="the forms to compare; the first one answers",
    )
    args = parser.parse_args()
    try:
        from tokenizers import Tokenizer

        model, config = llama.load(args.model)
        tokenizer = Tokenizer.from_file(model_file(args.model, "tokenizer.json")).compile()
    except ImportError as error:
        parser.exit(1, f'{error}. Run: pip install ".[examples]"\n')
    except (OSError, ValueError) as error:
        parser.exit(1, f"Cannot load {args.model}: {error}\n")
    prompt = tokenizer.encode(CHAT.format(args.question)).ids
    if not 0 < args.tokens <= config["max_position_embeddings"] - len(prompt):
        parser.error(f"after {len(prompt)} tokens, the model cannot generate {args.tokens}")

    runners = {"stock Flax": Runner(model), "accelerate": Runner(model, jg.accelerate)}
    for mode in args.weights:
        runners[mode] = Runner(jg.nnx.for_inference(model, MODES[mode].quantize), jg.accelerate)

    print(args.question, end="\n\n", flush=True)
    stream(
        runners[args.weights[0]].generate(prompt, args.tokens, config["eos_token_id"]), tokenizer
    )
    print("\n\nCompiling and timing each model takes a while.\n", flush=True)

    text = tokenizer.encode(SAMPLE).ids[: PREFILL_TOKENS + 1]
    prefill, decode = (
        tokens_per_second([x.timed_step(tokens, start) for x in runners.values()], len(tokens))
        for tokens, start in ((text[:-1], 0), (text[-1:], PREFILL_TOKENS))
    )
    found = {name: runner.log_probabilities(text[:-1]) for name, runner in runners.items()}
    divergences = print_comparison(found, text, prefill, decode)
    # The bounds for quantised weights were set for the default model.
    bounds = {name: mode.bound for name, mode in MODES.items() if args.model == DEFAULT_MODEL}
    bounds |= dict.fromkeys(("accelerate", "packed"), MODES["packed"].bound)
    too_far = [name for name, kl in divergences.items() if not kl < bounds.get(name, np.inf)]
    if too_far:
        print(f"Too far from the stock model: {', '.join(too_far)}")
    return int(bool(too_far))


if __name__ == "__main__":
    sys.exit(main())
