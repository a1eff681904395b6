"""Embeds sentences with all-MiniLM-L6-v2, written in plain JAX and converted in one line.

    python -m examples.minilm
    python -m examples.minilm --quantize int8_weights "A first sentence." "A second one."

The model is a function of the checkpoint's own dict of arrays, and knows nothing of jax_gemm.
`jg.for_inference` finds its weights, packs and quantises them, and returns a function that reads
them. The script prints each sentence's nearest neighbour, and compares the two models' embeddings,
sizes and speeds. On its own sentences in int8, it fails if an embedding's cosine with that of
float32 is under 0.998.

It needs `pip install ".[examples]"`, and downloads 90 MB unless `--model` names a folder.
"""

import argparse
import functools
import itertools
import json
import math
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

import jax_gemm as jg
from examples import language

Params = dict[str, jax.Array]

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256  # The model was tuned on no more.
MIN_COSINE = {"int8": 0.998, "int8_weights": 0.998, "packed": 0.99999}

SENTENCES = (
    "The ferry leaves the harbour at seven.",
    "Our boat sails from the port early in the morning.",
    "Knead the dough, and let it rise for an hour.",
    "How long should bread rest before it is baked?",
    "The compiler fuses the two loops into one.",
    "An optimisation pass merged adjacent iterations of the program.",
    "Interest rates fell for the third month in a row.",
    "Borrowing money keeps getting cheaper.",
)


def linear(params: Params, name: str, x: jax.Array) -> jax.Array:
    return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]


def layer_norm(params: Params, name: str, x: jax.Array) -> jax.Array:
    x = x - x.mean(-1, keepdims=True)
    x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-12)
    return x * params[f"{name}.LayerNorm.weight"] + params[f"{name}.LayerNorm.bias"]


def attention(params: Params, name: str, x: jax.Array, mask: jax.Array, heads: int) -> jax.Array:
    query, key, value = (
        linear(params, f"{name}.self.{part}", x).reshape(*mask.shape, heads, -1)
        for part in ("query", "key", "value")
    )
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(key.shape[-1])
    shares = jax.nn.softmax(scores, where=mask[:, None, None, :])
    mixed = jnp.einsum("bhqk,bkhd->bqhd", shares, value).reshape(x.shape)
    return layer_norm(params, f"{name}.output", x + linear(params, f"{name}.output.dense", mixed))


def embed(params: Params, ids: jax.Array, mask: jax.Array, *, layers: int, heads: int) -> jax.Array:
    """A BERT encoder. Each sentence's embedding is the mean over its tokens, scaled to length 1."""
    x = params["embeddings.word_embeddings.weight"][ids]
    x += params["embeddings.position_embeddings.weight"][: ids.shape[1]]
    x = layer_norm(params, "embeddings", x + params["embeddings.token_type_embeddings.weight"][0])
    for i in range(layers):
        name = f"encoder.layer.{i}"
        x = attention(params, f"{name}.attention", x, mask, heads)
        hidden = jax.nn.gelu(linear(params, f"{name}.intermediate.dense", x), approximate=False)
        x = layer_norm(params, f"{name}.output", x + linear(params, f"{name}.output.dense", hidden))
    total = x.sum(1, where=mask[..., None])
    unit: jax.Array = total / jnp.linalg.norm(total, axis=-1, keepdims=True)
    return unit


def load(model: str) -> tuple[functools.partial[jax.Array], Params]:
    from safetensors.numpy import load_file

    config = json.loads(pathlib.Path(language.model_file(model, "config.json")).read_text("utf-8"))
    sizes = {"layers": config["num_hidden_layers"], "heads": config["num_attention_heads"]}
    arrays = load_file(language.model_file(model, "model.safetensors"))
    # Sentence embeddings do not use BERT's pooler.
    used = {name: x for name, x in arrays.items() if not name.startswith("pooler.")}
    return functools.partial(embed, **sizes), jax.device_put(used)


def tokenize(model: str, sentences: list[str]) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """The padded ids, and which of them are real."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(language.model_file(model, "tokenizer.json")).compile()
    rows = []
    for sentence in sentences:
        encoded = tokenizer.encode(sentence)
        # The tokenizer's file may ask for padding, and for a lower limit, of its own.
        *words, end = itertools.compress(encoded.ids, encoded.attention_mask)
        rows.append([*words[: MAX_TOKENS - 1], end])
    lengths = np.array(list(map(len, rows)))
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = np.concatenate(rows)
    return ids, mask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="*")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    modes = ("packed", "int8", "int8_blocks", "int8_weights", "int4", "int4_weights")
    parser.add_argument("--quantize", choices=modes, default="int8")
    args = parser.parse_args()
    mode = None if args.quantize == "packed" else args.quantize

    sentences = args.sentences or list(SENTENCES)

    model, params = load(args.model)
    ids, mask = tokenize(args.model, sentences)

    fast, packed = jg.for_inference(model, params, ids, mask, quantize=mode)

    runs = [(jax.jit(model), params), (jax.jit(fast), packed)]
    expected, found = (np.asarray(fn(weights, ids, mask)) for fn, weights in runs)
    similarities = found @ found.T - 2 * np.eye(len(found))
    for sentence, row in zip(sentences, similarities, strict=True):
        if len(row) > 1:
            print(f"{sentence}\n  {row.max():.2f}  {sentences[row.argmax()]}")

    steps = [lambda run=run: run[0](run[1], ids, mask).block_until_ready() for run in runs]
    speeds = language.tokens_per_second(list(steps), int(mask.sum()))
    print(f"\n{'':14}{'MB':>6}{'tokens/s':>10}")
    for name, (_, weights), speed in zip(("float32", args.quantize), runs, speeds, strict=True):
        print(f"{name:14}{sum(x.nbytes for x in jax.tree.leaves(weights)) / 1e6:6.1f}{speed:10.0f}")
    cosine = (expected * found).sum(-1).min()
    print(f"The lowest cosine with float32 is {cosine:.5f}.")
    if not args.sentences and not cosine >= MIN_COSINE.get(args.quantize, -1):
        sys.exit(f"That is under {MIN_COSINE[args.quantize]}.")


if __name__ == "__main__":
    main()
