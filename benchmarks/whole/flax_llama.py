"""Our side of a language model: the Flax model of the examples, as a user would convert it."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_gemm as jg
from benchmarks.cases import Array
from benchmarks.whole.generation import Generation, Text
from examples import llama
from examples.chat import loading

# The example's mode that matches the quality of each of llama.cpp's types.
_MODES = {"bf16": "packed", "int8": "int8_blocks", "int4": "int4"}


def _repeated(model: llama.Llama, repeats: int) -> llama.Llama:
    """Each copy of the layers has memory of its own."""
    if isinstance(model.layers, llama.Block):
        model.layers = jax.tree.map(lambda x: jnp.concat([x] * repeats), model.layers)
    else:
        model.layers = nnx.List(jax.tree.map(jnp.copy, x) for x in list(model.layers) * repeats)
    model.depth *= repeats
    return model


def generation(model: llama.Llama, text: Text) -> Generation:
    # A flat list of arrays costs least to pass in each call.
    arrays, tree = jax.tree.flatten(model)
    cache = model.empty_cache(text.positions)

    def predict(
        arrays: list[jax.Array], cache: llama.Cache, tokens: jax.Array, start: int
    ) -> tuple[jax.Array, llama.Cache]:
        traced: llama.Llama = jax.tree.unflatten(tree, arrays)
        return traced(cache, tokens, start, 1)

    step = jax.jit(jg.accelerate(predict), donate_argnums=1)

    def read(tokens: Array, start: int) -> Array:
        nonlocal cache
        logits, cache = step(arrays, cache, tokens, start)
        return np.asarray(logits).ravel()

    for tokens in (text.prompt, text.prompt[:1]):
        read(tokens, 0)  # Compiles.
    return Generation(read, text)


def converted(model: llama.Llama, repeats: int, weights: str, *, scans: bool) -> llama.Llama:
    model = llama.stacked(model) if scans else model
    model = jg.nnx.for_inference(model, loading.MODES[_MODES[weights]].quantize)
    return _repeated(model, repeats) if repeats > 1 else model


def start(location: str, repeats: int, weights: str, text: Text, *, scans: bool) -> Generation:
    model = converted(llama.load(location)[0], repeats, weights, scans=scans)
    gc.collect()  # Frees the original weights.
    return generation(model, text)
