"""Our side of the encoder: the plain JAX model of the examples, as a user would convert it."""

from typing import Literal

import jax
import numpy as np

import jax_gemm as jg
from benchmarks.whole.encoding import SHAPES, Batch, Batches, Encoding
from examples import minilm
from examples.language import SAMPLE

Form = Literal["stock", "accelerate", "packed", "int8"]


def batches() -> Batches:
    """Quality is measured on the example's sentences. The timed rows are full of running text."""
    ids, mask = minilm.tokenize(minilm.MODEL, [SAMPLE])
    first, *words, last = ids[mask]

    def batch(rows: int, length: int) -> Batch:
        texts = (np.resize(np.roll(words, -row), length - 2) for row in range(rows))
        return np.array([[first, *x, last] for x in texts], np.int32), np.ones((rows, length), bool)

    timed = {name: batch(*shape) for name, shape in SHAPES.items()}
    return Batches(timed, minilm.tokenize(minilm.MODEL, list(minilm.SENTENCES)))


def start(form: Form, batches: Batches) -> Encoding:
    model, params = minilm.load(minilm.MODEL)
    if form in ("stock", "accelerate"):
        run = jax.jit(model if form == "stock" else jg.accelerate(model))
    else:
        mode = None if form == "packed" else form
        fast, params = jg.for_inference(model, params, *batches.scored, quantize=mode)
        run = jax.jit(fast)
    for batch in (batches.scored, *batches.timed.values()):
        run.lower(params, *batch).compile()
    return Encoding(lambda ids, mask: np.asarray(run(params, ids, mask)), batches)
