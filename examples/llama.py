"""A Llama-style model in stock Flax NNX. Nothing in this file knows of jax_gemm."""

import functools
import json
import math
import pathlib
from collections.abc import Callable
from typing import NamedTuple, NotRequired, TypedDict

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from examples.language import model_file

# Both are [heads, positions, width]. If the layers are stacked, an axis for those comes first.
KeysAndValues = tuple[jax.Array, jax.Array]
# One pair for each layer, or one for all if the layers are stacked.
Cache = list[KeysAndValues]
Index = jax.Array | int
# The index of a layer in a stacked cache, or nothing.
Layer = tuple[Index, ...]
MakeLinear = Callable[[int, int], nnx.Linear]

# How many positions attention reads at a time.
SPAN = 256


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
    tie_word_embeddings: NotRequired[bool]


class Positions(NamedTuple):
    """Where the tokens of one call lie: the first one's position, and each one's rotation."""

    start: Index
    cos: jax.Array
    sin: jax.Array

    def rotate(self, x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, -1)
        cos, sin = self.cos, self.sin
        return jnp.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _norm(config: Config, rngs: nnx.Rngs) -> nnx.RMSNorm:
    epsilon = config["rms_norm_eps"]
    return nnx.RMSNorm(config["hidden_size"], epsilon=epsilon, param_dtype=jnp.bfloat16, rngs=rngs)


def _attend(q: jax.Array, cache: KeysAndValues, layer: Layer, start: Index) -> jax.Array:
    """Causal attention for q of [heads, group, tokens, width].

    A long cache is read span by span, and only as far as it is filled.
    """
    *_, heads, length, width = cache[0].shape
    span, positions = min(length, SPAN), start + jnp.arange(q.shape[2])

    def scores_and_values(first: Index) -> tuple[jax.Array, jax.Array]:
        corner, sizes = (*layer, 0, first, 0), (*[1] * len(layer), heads, span, width)
        keys, values = (lax.dynamic_slice(x, corner, sizes).reshape(sizes[-3:]) for x in cache)
        visible = first + jnp.arange(span) <= positions[:, None]
        return jnp.where(visible, jnp.einsum("hgtd,hsd->hgts", q, keys), -jnp.inf), values

    if length == span:
        scores, values = scores_and_values(0)
        return jnp.einsum("hgts,hsd->hgtd", jax.nn.softmax(scores), values)

    def add_span(i: Index, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        """The sums are relative to the greatest score so far."""
        old_peak, total, mixed = sums
        scores, values = scores_and_values(i * span)
        peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
        shares, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        more = jnp.einsum("hgts,hsd->hgtd", shares, values)
        return peak, total * decay + shares.sum(-1, keepdims=True), mixed * decay + more

    zeros = jnp.zeros_like(q[..., :1])
    empty = (zeros - jnp.inf, zeros, jnp.zeros_like(q))
    _, total, mixed = lax.fori_loop(0, (start + q.shape[2] - 1) // span + 1, add_span, empty)
    return jnp.divide(mixed, total)


class Attention(nnx.Module):
    def __init__(self, config: Config, linear: MakeLinear) -> None:
        size = config["hidden_size"]
        shared = size // config["num_attention_heads"] * config["num_key_value_heads"]
        self.q_proj, self.o_proj = linear(size, size), linear(size, size)
        self.k_proj, self.v_proj = linear(size, shared), linear(size, shared)

    def __call__(
        self, x: jax.Array, cache: KeysAndValues, layer: Layer, positions: Positions
    ) -> tuple[jax.Array, KeysAndValues]:
        *_, heads, _, width = cache[0].shape
        q, k, v = (
            linear(x).reshape(len(x), heads, -1, width).transpose(1, 2, 0, 3).astype(jnp.float32)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        corner, shape = (*layer, 0, positions.start, 0), (*[1] * len(layer), heads, len(x), width)
        cache = (
            lax.dynamic_update_slice(cache[0], positions.rotate(k).reshape(shape), corner),
            lax.dynamic_update_slice(cache[1], v.reshape(shape), corner),
        )
        mixed = _attend(positions.rotate(q) * width**-0.5, cache, layer, positions.start)
        return self.o_proj(mixed.transpose(2, 0, 1, 3).reshape(x.shape).astype(x.dtype)), cache


class Mlp(nnx.Module):
    def __init__(self, config: Config, linear: MakeLinear) -> None:
        size, hidden = config["hidden_size"], config["intermediate_size"]
        self.gate_proj, self.up_proj = linear(size, hidden), linear(size, hidden)
        self.down_proj = linear(hidden, size)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, config: Config, linear: MakeLinear, rngs: nnx.Rngs) -> None:
        self.input_layernorm, self.self_attn = _norm(config, rngs), Attention(config, linear)
        self.post_attention_layernorm, self.mlp = _norm(config, rngs), Mlp(config, linear)

    def __call__(
        self, x: jax.Array, cache: KeysAndValues, layer: Layer, positions: Positions
    ) -> tuple[jax.Array, KeysAndValues]:
        mixed, cache = self.self_attn(self.input_layernorm(x), cache, layer, positions)
        x += mixed
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Llama(nnx.Module):
    """Its weights are bfloat16, and its activations have `dtype`.

    With a `product_dtype`, each linear layer rounds its inputs to that.
    """

    # A list of blocks, or one block whose arrays are stacks. See `stacked`.
    layers: nnx.List[Block] | Block

    def __init__(
        self,
        config: Config,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
        product_dtype: DTypeLike | None = None,
    ) -> None:
        linear = functools.partial(
            nnx.Linear,
            use_bias=False,
            dtype=product_dtype,
            param_dtype=jnp.bfloat16,
            preferred_element_type=None if product_dtype is None else dtype,
            rngs=rngs,
        )
        size, words = config["hidden_size"], config["vocab_size"]
        self.dtype, self.depth = dtype, config["num_hidden_layers"]
        self.embed_tokens = nnx.Embed(words, size, param_dtype=jnp.bfloat16, rngs=rngs)
        self.layers = nnx.List(Block(config, linear, rngs) for _ in range(self.depth))
        self.norm, self.lm_head = _norm(config, rngs), linear(size, words)
        self.heads, self.width = (
            config["num_key_value_heads"],
            size // config["num_attention_heads"],
        )
        self.theta = config["rope_theta"]
        # What each frequency is divided by. Llama 3.1 and later slow the lowest ones down.
        self.rope_factors: tuple[float, ...] = (1.0,)

    def empty_cache(self, length: int) -> Cache:
        """It has room for at least `length` positions."""
        length = length if length <= SPAN else math.ceil(length / SPAN) * SPAN
        one = (self.heads, length, self.width)
        shapes = [(self.depth, *one)] if isinstance(self.layers, Block) else [one] * self.depth
        return [(jnp.zeros(shape), jnp.zeros(shape)) for shape in shapes]

    def _through_layers(
        self, x: jax.Array, cache: Cache, positions: Positions
    ) -> tuple[jax.Array, Cache]:
        if not isinstance(self.layers, Block):
            new_cache = []
            for block, old in zip(self.layers, cache, strict=True):
                x, new = block(x, old, (), positions)
                new_cache.append(new)
            return x, new_cache

        # The cache is carried, so that each layer writes into it in place.
        def step(
            carry: tuple[jax.Array, KeysAndValues], numbered: tuple[jax.Array, Block]
        ) -> tuple[tuple[jax.Array, KeysAndValues], None]:
            layer, block = numbered
            return block(*carry, (layer,), positions), None

        (x, new), _ = lax.scan(step, (x, cache[0]), (jnp.arange(self.depth), self.layers))
        return x, [new]

    def hidden(self, cache: Cache, tokens: jax.Array, start: Index) -> tuple[jax.Array, Cache]:
        """Reads tokens from position `start` on, and returns what the last block makes of them.

        The cache must have room for them. What it holds at later positions has no effect.
        """
        frequencies = self.theta ** -(jnp.arange(0, self.width, 2) / self.width)
        frequencies /= jnp.array(self.rope_factors)
        angles = (start + jnp.arange(len(tokens)))[:, None] * frequencies
        positions = Positions(start, jnp.cos(angles), jnp.sin(angles))
        x = self.embed_tokens(tokens).astype(self.dtype)
        return self._through_layers(x, cache, positions)

    def __call__(
        self, cache: Cache, tokens: jax.Array, start: Index, last: int
    ) -> tuple[jax.Array, Cache]:
        """Reads tokens as `hidden` does, and predicts what follows the `last` few."""
        x, cache = self.hidden(cache, tokens, start)
        return self.lm_head(self.norm(x[-last:])).astype(jnp.float32), cache


def stacked(model: Llama) -> Llama:
    """A copy that scans over its layers, and so compiles only one of them."""
    model = nnx.clone(model)
    if not isinstance(model.layers, Block):
        model.layers = jax.tree.map(lambda *arrays: jnp.stack(arrays), *model.layers)
    return model


def load(
    name: str, dtype: DTypeLike = jnp.float32, product_dtype: DTypeLike | None = None
) -> tuple[Llama, Config]:
    """From a checkpoint of Transformers, whose linear weights are [N, K]."""
    from safetensors.numpy import load_file

    config = json.loads(pathlib.Path(model_file(name, "config.json")).read_text("utf-8"))
    extras = [key for key in ("rope_scaling", "attention_bias", "mlp_bias") if config.get(key)]
    if config.get("model_type") != "llama" or extras:
        raise ValueError(f"it is not a plain Llama, but {config.get('model_type')} with {extras}")
    stored = load_file(model_file(name, "model.safetensors"))
    stored = {key.removeprefix("model."): x for key, x in stored.items()}
    stored.setdefault("lm_head.weight", stored["embed_tokens.weight"])
    model = nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0), dtype, product_dtype))
    for (*path, kind), variable in nnx.to_flat_state(nnx.state(model)):
        array = stored[".".join(map(str, (*path, "weight")))]
        variable.set_value(jnp.array(array.T if kind == "kernel" else array, jnp.bfloat16))
    return model, config
