"""Generates text with GPT-2, with every matmul on jax_gemm, and times it beside stock JAX.

pip install ".[examples]"
python -m examples.gpt2 "The meaning of life is" --explain
python -m examples.gpt2 --weights int8
"""

import argparse
import collections
import dataclasses
import functools
import json
import pathlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg
from examples.language import (
    PREFILL_TOKENS,
    SAMPLE,
    Predictions,
    model_file,
    print_comparison,
    stream,
    tokens_per_second,
)

DEFAULT_MODEL = "openai-community/gpt2"

# For each way to store the weights, the KL divergence from float32 that it must stay under.
MODES = {"float32": 1e-5, "packed": 1e-5, "int8-blocks": 0.01, "int8": 0.1, "int4": 0.3}

Matmul = Callable[..., jax.Array]
# By their names in the checkpoint. Each is an array, unless `prepare` has packed it.
Weights = dict[str, Any]
# Each layer's keys and values, [heads, positions, width].
Cache = list[tuple[jax.Array, jax.Array]]


def stock_matmul(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None = None,
    *,
    activation: Callable[[jax.Array], jax.Array] | None = None,
    residual: jax.Array | None = None,
    transpose_b: bool = False,
) -> jax.Array:
    """What jg.matmul computes, in plain JAX."""
    y = x @ (w.mT if transpose_b else w)
    y = y if bias is None else y + bias
    y = y if activation is None else activation(y)
    return y if residual is None else y + residual


@dataclasses.dataclass(frozen=True)
class Gpt2:
    layers: int
    heads: int
    positions: int
    epsilon: float
    end_token: int
    matmul: Matmul = jg.matmul
    # What `jg.for_inference` made of `forward`, to run in its place.
    converted: Callable[..., tuple[jax.Array, Cache]] | None = None

    def empty_cache(self, weights: Weights, length: int) -> Cache:
        shape = (self.heads, length, weights["wte.weight"].shape[1] // self.heads)
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(self.layers)]

    @functools.partial(jax.jit, static_argnums=(0, 5), donate_argnums=2)
    def step(
        self, weights: Weights, cache: Cache, tokens: jax.Array, start: int, last: int = 1
    ) -> tuple[jax.Array, Cache]:
        return (self.converted or self.forward)(weights, cache, tokens, start, last)

    def forward(
        self, weights: Weights, cache: Cache, tokens: jax.Array, start: int, last: int
    ) -> tuple[jax.Array, Cache]:
        """Reads tokens from position `start` on, and predicts what follows the `last` few."""

        def norm(x: jax.Array, name: str) -> jax.Array:
            x = x - x.mean(-1, keepdims=True)
            x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.epsilon)
            return jnp.add(x * weights[f"{name}.weight"], weights[f"{name}.bias"])

        def linear(x: jax.Array, name: str, **epilogue: object) -> jax.Array:
            return self.matmul(x, weights[f"{name}.weight"], weights[f"{name}.bias"], **epilogue)

        positions = start + jnp.arange(len(tokens))
        visible = jnp.arange(cache[0][0].shape[1]) <= positions[:, None]
        x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
        new_cache = []
        for i, (old_keys, old_values) in enumerate(cache):
            qkv = linear(norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
            q, k, v = qkv.reshape(len(tokens), 3, self.heads, -1).transpose(1, 2, 0, 3)
            keys = jax.lax.dynamic_update_slice(old_keys, k, (0, start, 0))
            values = jax.lax.dynamic_update_slice(old_values, v, (0, start, 0))
            new_cache.append((keys, values))
            scores = self.matmul(q * q.shape[-1] ** -0.5, keys, transpose_b=True)
            mixed = self.matmul(jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), values)
            x = linear(mixed.transpose(1, 0, 2).reshape(x.shape), f"h.{i}.attn.c_proj", residual=x)
            hidden = linear(norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc", activation=jax.nn.gelu)
            x = linear(hidden, f"h.{i}.mlp.c_proj", residual=x)
        head = weights.get("head", weights["wte.weight"])
        return self.matmul(norm(x[-last:], "ln_f"), head, transpose_b=True), new_cache

    def log_probabilities(self, weights: Weights, tokens: list[int]) -> Predictions:
        cache = self.empty_cache(weights, len(tokens))
        logits, _ = self.step(weights, cache, np.array(tokens, np.int32), 0, len(tokens))
        return np.asarray(jax.nn.log_softmax(logits), np.float64)

    def generate(self, weights: Weights, prompt: list[int], count: int) -> Iterator[int]:
        """Yields up to `count` greedy tokens."""
        cache = self.empty_cache(weights, len(prompt) + count)
        tokens, start = prompt, 0
        for _ in range(count):
            logits, cache = self.step(weights, cache, np.array(tokens, np.int32), start)
            tokens, start = [int(np.asarray(logits).argmax())], start + len(tokens)
            if tokens == [self.end_token]:
                return
            yield tokens[0]


def load(model: str = DEFAULT_MODEL) -> tuple[Gpt2, Weights]:
    from safetensors.numpy import load_file

    config = json.loads(pathlib.Path(model_file(model, "config.json")).read_text("utf-8"))
    if config.get("model_type") != "gpt2":
        raise ValueError(f"it is a {config.get('model_type')} model, and not GPT-2")
    weights = {
        name.removeprefix("transformer."): jnp.array(array, jnp.float32)
        for name, array in load_file(model_file(model, "model.safetensors")).items()
        if not name.endswith((".attn.bias", ".attn.masked_bias"))  # Stored masks.
    }
    keys = ("n_layer", "n_head", "n_positions", "layer_norm_epsilon", "eos_token_id")
    return Gpt2(*(config[key] for key in keys)), weights


def prepare(weights: Weights, mode: str) -> Weights:
    """Packs the matrices of the blocks and the head, and in the int8 modes quantises them."""
    if mode == "float32":
        return weights

    def for_block(w: jax.Array) -> jg.Packed:
        return jg.pack(w) if mode == "packed" else jg.pack(jg.quantize(w), activations=jnp.int8)

    blocks = {k: for_block(w) for k, w in weights.items() if k.startswith("h.") and w.ndim == 2}
    # A few of the head's inputs are hundreds of times the others, so they stay floats.
    head = weights["wte.weight"]
    head = jg.quantize(head, axis=-1) if mode == "int8" else head
    return {**weights, **blocks, "head": jg.pack(head, transpose_b=True)}


def in_int4(stock: Gpt2, weights: Weights) -> tuple[Gpt2, Weights]:
    """Converts the plain JAX model in one call. The tables, and so the head, keep 8 bits."""
    arguments = stock.empty_cache(weights, 1), np.zeros(1, np.int32), 0, 1
    converted, packed = jg.for_inference(
        stock.forward,
        weights,
        *arguments,
        quantize=lambda path: "int4" if str(path[0]).startswith("h.") else "int8_weights",
    )
    return dataclasses.replace(stock, converted=converted), packed


def timed_step(model: Gpt2, weights: Weights, count: int, start: int) -> Callable[[], jax.Array]:
    """A function that reads `count` tokens at position `start`, over and over."""
    tokens = jnp.arange(count, dtype=jnp.int32) * 7 % weights["wte.weight"].shape[0]
    cache = model.empty_cache(weights, start + count)

    def run() -> jax.Array:
        nonlocal cache
        logits: jax.Array
        logits, cache = model.step(weights, cache, tokens, start)
        return logits.block_until_ready()

    return run


def compare(models: dict[str, tuple[Gpt2, Weights]], tokens: list[int]) -> dict[str, float]:
    """Prints each model's speed and quality, and returns its KL divergence from the first."""
    prefill, decode = (
        tokens_per_second([timed_step(*pair, count, start) for pair in models.values()], count)
        for count, start in ((PREFILL_TOKENS, 0), (1, PREFILL_TOKENS))
    )
    found = {name: model.log_probabilities(w, tokens[:-1]) for name, (model, w) in models.items()}
    return print_comparison(found, tokens, prefill, decode)


def print_kernels(model: Gpt2, weights: Weights, count: int, start: int) -> None:
    cache = model.empty_cache(weights, start + count)
    gemms = jg.explain(model.step, weights, cache, np.zeros(count, np.int32), start)
    for gemm, times in collections.Counter(gemms).items():
        fused = " ".join(gemm.fused)
        print(f"  {times:2} x  {gemm.operands:38}{gemm.backend:6}{gemm.kernel:42}{fused}".rstrip())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The fastest way to multiply two matrices is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name, or a folder")
    parser.add_argument("--weights", choices=MODES, default="packed", help="for the text")
    parser.add_argument("--explain", action="store_true", help="list the kernel of each matmul")
    args = parser.parse_args()

    try:
        from tokenizers import Tokenizer

        model, weights = load(args.model)
        tokenizer = Tokenizer.from_file(model_file(args.model, "tokenizer.json")).compile()
    except ImportError as error:
        parser.exit(1, f'{error}. Run: pip install ".[examples]"\n')
    except (OSError, ValueError) as error:
        parser.exit(1, f"Cannot load {args.model}: {error}\n")
    prompt = tokenizer.encode(args.prompt).ids or [model.end_token]
    if not 0 < args.tokens <= model.positions - len(prompt):
        parser.error(
            f"the prompt has {len(prompt)} tokens and the model {model.positions} positions, "
            f"so it cannot generate {args.tokens}"
        )
    # On a GPU the default is TF32, whose rounding could tip a close choice of token.
    jax.config.update("jax_default_matmul_precision", "highest")

    stock = dataclasses.replace(model, matmul=stock_matmul)
    prepared = {
        mode: in_int4(stock, weights) if mode == "int4" else (model, prepare(weights, mode))
        for mode in MODES
    }
    model, chosen = prepared[args.weights]

    print(args.prompt, end="", flush=True)
    ours = stream(model.generate(chosen, prompt, args.tokens), tokenizer)
    same = ours == list(stock.generate(weights, prompt, args.tokens))
    print(
        f"\n\nThese {len(ours)} greedy tokens {'equal' if same else 'differ from'} stock JAX's.\n"
    )

    divergences = compare({"stock JAX": (stock, weights), **prepared}, tokenizer.encode(SAMPLE).ids)
    for name, count, start in (("prefill", PREFILL_TOKENS, 0), ("decode", 1, PREFILL_TOKENS)):
        if args.explain:
            print(f"\n{name}, {args.weights}")
            print_kernels(model, chosen, count, start)
    # The bounds for quantised weights were set for the default model.
    checked = MODES if args.model == DEFAULT_MODEL else ("float32", "packed")
    too_far = [mode for mode in checked if not divergences[mode] < MODES[mode]]
    if too_far:
        print(f"Too far from stock JAX: {', '.join(too_far)}")
    return 0 if (same or args.weights.startswith("int")) and not too_far else 1


if __name__ == "__main__":
    sys.exit(main())
