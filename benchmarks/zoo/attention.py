"""Kinds of attention."""

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.zoo.program import Program, data, weight


def unmasked(qkv: list[Array]) -> Array:
    q, k, v = qkv
    return jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v


def causal(qkv: list[Array]) -> Array:
    q, k, v = qkv
    is_past = jnp.tri(q.shape[-2], dtype=bool)
    return jax.nn.softmax(jnp.where(is_past, q @ k.mT / q.shape[-1] ** 0.5, -1e9)) @ v


def decoding(q: Array, cache: list[Array], visible: Array) -> Array:
    """Each layer's heads share their keys and values in groups."""

    def layer(q: Array, keys_and_values: list[Array]) -> tuple[Array, None]:
        k, v = keys_and_values
        return q + jax.nn.softmax(jnp.where(visible > 0, q @ k.mT / 8, -1e9)) @ v, None

    return jax.lax.scan(layer, q, cache)[0]


def appending(new: list[Array], cache: list[Array], visible: Array) -> Array:
    q, *added = new
    k, v = (x.at[:, -1].set(y) for x, y in zip(cache, added, strict=True))
    return jax.nn.softmax(jnp.where(visible > 0, q @ k.mT / 8, -1e9)) @ v


def biased(qkv: list[Array], bias: Array) -> Array:
    q, k, v = qkv
    return jax.nn.softmax(jnp.einsum("bhqd,bhkd->bhqk", q, k) / 6 + bias) @ v


def normalised_last(qkv: list[Array]) -> Array:
    q, k, v = qkv
    weights = jnp.exp(q @ k.mT / 16)
    return weights @ v / weights.sum(-1, keepdims=True)


def built_in(qkv: list[Array]) -> Array:
    return jax.nn.dot_product_attention(*qkv)


def sigmoid(qkv: list[Array]) -> Array:
    q, k, v = qkv
    return jax.nn.sigmoid(q @ k.mT / 8 - 6) @ v


def linear(qkv: list[Array]) -> Array:
    q, k, v = qkv
    q, k = jax.nn.elu(q) + 1, jax.nn.elu(k) + 1
    return q @ (k.mT @ v) / (q @ k.sum(-2)[..., None])


def projected(weights: list[Array], x: Array) -> Array:
    *inputs, output = weights
    q, k, v = ((x @ w).reshape(*x.shape[:2], -1, 64) for w in inputs)
    scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8)
    return jnp.einsum("bhqk,bkhd->bqhd", scores, v).reshape(x.shape) @ output


PROGRAMS = (
    Program("attention", unmasked, ([data(12, 2048, 64)] * 3,)),
    Program("short attention", unmasked, ([data(8, 12, 128, 64)] * 3,)),
    Program("bfloat16 attention", unmasked, ([data(8, 512, 64, dtype="bfloat16")] * 3,)),
    Program("cross attention", unmasked, ([data(8, 4096, 40), *[data(8, 77, 40)] * 2],)),
    Program("cached attention", unmasked, ([data(8, 4, 128), *[data(8, 4096, 128)] * 2],)),
    Program(
        "appended attention",
        appending,
        ([data(4, 4, 64), *[data(4, 64)] * 2], [data(4, 512, 64)] * 2, data(512)),
    ),
    Program(
        "scanned cached attention",
        decoding,
        (data(4, 4, 64), [data(16, 4, 512, 64)] * 2, data(512)),
    ),
    Program("causal attention", causal, ([data(12, 1024, 64)] * 3,)),
    Program("window attention", biased, ([data(64, 6, 49, 32)] * 3, data(6, 49, 49))),
    Program("attention normalised last", normalised_last, ([data(8, 1024, 64)] * 3,)),
    Program("jax.nn attention", built_in, ([data(2, 512, 8, 64)] * 3,)),
    Program("sigmoid attention", sigmoid, ([data(8, 1024, 64)] * 3,)),
    Program("linear attention", linear, ([data(8, 4096, 64)] * 3,)),
    Program("attention layer", projected, ([weight(512, 512)] * 4, data(2, 512, 512))),
)
