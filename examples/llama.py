"""A Llama-style model in stock Flax NNX. Nothing in this file knows of jax_gemm."""

import json
import pathlib
from typing import TypedDict

import jax
import jax.numpy as jnp
from flax import nnx

from examples.language import model_file

# Each layer's keys and values, [heads, positions, width].
Cache = list[tuple[jax.Array, jax.Array]]


class Config(TypedDict):
    """The entries of a checkpoint's config.json that the model and its callers read."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int


def _linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, param_dtype=jnp.bfloat16, rngs=rngs)


def _norm(config: Config, rngs: nnx.Rngs) -> nnx.RMSNorm:
    epsilon = config["rms_norm_eps"]
    return nnx.RMSNorm(config["hidden_size"], epsilon=epsilon, param_dtype=jnp.bfloat16, rngs=rngs)


def _rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        size = config["hidden_size"]
        shared = size // config["num_attention_heads"] * config["num_key_value_heads"]
        self.q_proj, self.o_proj = _linear(size, size, rngs), _linear(size, size, rngs)
        self.k_proj, self.v_proj = _linear(size, shared, rngs), _linear(size, shared, rngs)

    def __call__(
        self, x: jax.Array, cache: tuple[jax.Array, jax.Array], start: int, angles: jax.Array
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        heads, length, width = cache[0].shape
        q, k, v = (
            layer(x).reshape(len(x), heads, -1, width).transpose(1, 2, 0, 3).astype(jnp.float32)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        keys = jax.lax.dynamic_update_slice(cache[0], _rotate(k[:, 0], angles), (0, start, 0))
        values = jax.lax.dynamic_update_slice(cache[1], v[:, 0], (0, start, 0))
        scores = jnp.einsum("hgtd,hsd->hgts", _rotate(q, angles) * width**-0.5, keys)
        visible = jnp.arange(length) <= start + jnp.arange(len(x))[:, None]
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        mixed = jnp.einsum("hgts,hsd->thgd", weights, values)
        return self.o_proj(mixed.reshape(x.shape).astype(x.dtype)), (keys, values)


class Mlp(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        size, hidden = config["hidden_size"], config["intermediate_size"]
        self.gate_proj, self.up_proj = _linear(size, hidden, rngs), _linear(size, hidden, rngs)
        self.down_proj = _linear(hidden, size, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.input_layernorm, self.self_attn = _norm(config, rngs), Attention(config, rngs)
        self.post_attention_layernorm, self.mlp = _norm(config, rngs), Mlp(config, rngs)


class Llama(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        size, words = config["hidden_size"], config["vocab_size"]
        self.embed_tokens = nnx.Embed(words, size, param_dtype=jnp.bfloat16, rngs=rngs)
        self.layers = nnx.List(Block(config, rngs) for _ in range(config["num_hidden_layers"]))
        self.norm, self.lm_head = _norm(config, rngs), _linear(size, words, rngs)
        self.heads, self.width = (
            config["num_key_value_heads"],
            size // config["num_attention_heads"],
        )
        self.theta = config["rope_theta"]
        # What each frequency is divided by. Llama 3.1 and later slow the lowest ones down.
        self.rope_factors: tuple[float, ...] = (1.0,)

    def empty_cache(self, length: int) -> Cache:
        shape = (self.heads, length, self.width)
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in self.layers]

    def __call__(
        self, cache: Cache, tokens: jax.Array, start: int, last: int
    ) -> tuple[jax.Array, Cache]:
        """Reads tokens from position `start` on, and predicts what follows the `last` few."""
        frequencies = self.theta ** -(jnp.arange(0, self.width, 2) / self.width)
        frequencies /= jnp.array(self.rope_factors)
        angles = (start + jnp.arange(len(tokens)))[:, None] * frequencies
        x, new_cache = self.embed_tokens(tokens), []
        for block, old in zip(self.layers, cache, strict=True):
            mixed, new = block.self_attn(block.input_layernorm(x), old, start, angles)
            x += mixed
            x += block.mlp(block.post_attention_layernorm(x))
            new_cache.append(new)
        return self.lm_head(self.norm(x[-last:])).astype(jnp.float32), new_cache


def load(name: str) -> tuple[Llama, Config]:
    """From a checkpoint of Transformers, whose linear weights are [N, K]."""
    from safetensors.numpy import load_file

    config = json.loads(pathlib.Path(model_file(name, "config.json")).read_text("utf-8"))
    extras = [key for key in ("rope_scaling", "attention_bias", "mlp_bias") if config.get(key)]
    if config.get("model_type") != "llama" or extras:
        raise ValueError(f"it is not a plain Llama, but {config.get('model_type')} with {extras}")
    stored = load_file(model_file(name, "model.safetensors"))
    stored = {key.removeprefix("model."): x for key, x in stored.items()}
    stored.setdefault("lm_head.weight", stored["embed_tokens.weight"])
    model = nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0)))
    for (*path, kind), variable in nnx.to_flat_state(nnx.state(model)):
        array = stored[".".join(map(str, (*path, "weight")))]
        variable.set_value(jnp.array(array.T if kind == "kernel" else array, jnp.bfloat16))
    return model, config
