"""Generates text with GPT-2, with every matmul on jax_gemm, and times it beside stock JAX.

pip install ".[examples]"
python examples/gpt2.py "The meaning of life is" --explain
"""

import argparse
import collections
import dataclasses
import functools
import json
import pathlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg

DEFAULT_MODEL = "openai-community/gpt2"
PREFILL_TOKENS = 128

Matmul = Callable[..., jax.Array]
Weights = dict[str, jax.Array]
Cache = list[
    tuple[jax.Array, jax.Array]
]  # Each layer's keys and values, [heads, positions, width].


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

    def empty_cache(self, weights: Weights, length: int) -> Cache:
        shape = (self.heads, length, weights["wte.weight"].shape[1] // self.heads)
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(self.layers)]

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def step(
        self, weights: Weights, cache: Cache, tokens: jax.Array, start: int
    ) -> tuple[jax.Array, Cache]:
        """Reads tokens from position `start` on, and returns the logits of the next one."""

        def norm(x: jax.Array, name: str) -> jax.Array:
            x = x - x.mean(-1, keepdims=True)
            x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.epsilon)
            return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

        def linear(x: jax.Array, name: str, **epilogue: Any) -> jax.Array:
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
        logits = self.matmul(norm(x[-1:], "ln_f"), weights["wte.weight"], transpose_b=True)
        return logits[0], new_cache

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


def model_file(model: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    folder = pathlib.Path(model)
    return str(folder / name) if folder.is_dir() else hf_hub_download(model, name)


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


def timed_step(model: Gpt2, weights: Weights, count: int, start: int) -> Callable[[], jax.Array]:
    """A function that reads `count` tokens at position `start`, over and over."""
    tokens = jnp.arange(count, dtype=jnp.int32) * 7 % len(weights["wte.weight"])
    cache = model.empty_cache(weights, start + count)

    def run() -> jax.Array:
        nonlocal cache
        logits: jax.Array
        logits, cache = model.step(weights, cache, tokens, start)
        return logits.block_until_ready()

    return run


def tokens_per_second(models: list[Gpt2], weights: Weights, count: int, start: int) -> list[float]:
    """The best of several turns, which the models take in alternation."""
    steps = [timed_step(model, weights, count, start) for model in models]
    for step in steps:
        step()
    best = [float("inf")] * len(steps)
    deadline = time.perf_counter() + 4
    while time.perf_counter() < deadline:
        for i, step in enumerate(steps):
            began = time.perf_counter()
            step()
            best[i] = min(best[i], time.perf_counter() - began)
    return [count / seconds for seconds in best]


def print_kernels(model: Gpt2, weights: Weights, count: int, start: int) -> None:
    cache = model.empty_cache(weights, start + count)
    gemms = jg.explain(model.step, weights, cache, np.zeros(count, np.int32), start)
    for gemm, times in collections.Counter(gemms).items():
        fused = " ".join(gemm.fused)
        print(f"  {times:2} x  {gemm.operands:38}{gemm.backend:6}{gemm.kernel:24}{fused}".rstrip())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The fastest way to multiply two matrices is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name, or a folder")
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

    print(args.prompt, end="", flush=True)
    ours: list[int] = []
    shown = ""
    for token in model.generate(weights, prompt, args.tokens):
        ours.append(token)
        text = tokenizer.decode(ours).rstrip("\ufffd")  # A token may end within a character.
        print(text[len(shown) :], end="", flush=True)
        shown = text
    stock = dataclasses.replace(model, matmul=stock_matmul)
    same = ours == list(stock.generate(weights, prompt, args.tokens))
    print(
        f"\n\nThese {len(ours)} greedy tokens {'equal' if same else 'DIFFER FROM'} stock JAX's.\n"
    )

    for name, count, start in (("prefill", PREFILL_TOKENS, 0), ("decode", 1, PREFILL_TOKENS)):
        mine, theirs = tokens_per_second([model, stock], weights, count, start)
        print(f"{name:8}{mine:8.1f} tokens/s   stock JAX{theirs:8.1f}   {mine / theirs:.2f}x")
        if args.explain:
            print_kernels(model, weights, count, start)
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
