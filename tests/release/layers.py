"""The models of the stored pickles and of `tied_checkpoint`, and what they compute in NumPy.

They are made of Flax's containers, so that a pickle names no class of the tests.
"""

import jax
import numpy as np
from flax import nnx
from scipy import special

import jax_gemm as jg
from tests.release import numbers, options
from tests.release.model import MODES
from tests.support import oracle
from tests.support import quantized_oracle as exact

# The rows of the identity show each weight by itself.
X = np.concatenate([np.eye(32, dtype="float32"), numbers(3, 32) / 8])
TIED = ("first", "second", "decoder", "head")


def _filled(**layers):
    model = nnx.Dict(layers)
    state = jax.tree.map(lambda x: (numbers(*x.shape) / 32).astype(x.dtype), nnx.state(model))
    nnx.update(model, jax.device_put(state))
    return model


def stock():
    """Has nothing of ours, so it shows whether Flax still reads its own pickles."""
    return _filled(lora=nnx.LoRALinear(32, 32, lora_rank=2, rngs=nnx.Rngs(0)))


def ours():
    rngs, given = nnx.Rngs(0), options()
    return _filled(
        linear=jg.nnx.Linear(32, 20, activation=given["clamp"], config=given["hints"], rngs=rngs),
        general=nnx.LinearGeneral(32, (4, 5), rngs=rngs),
        bfloat16=jg.nnx.Linear(32, 20, param_dtype="bfloat16", rngs=rngs),
        float16=nnx.Linear(32, 20, param_dtype="float16", rngs=rngs),
        mlp=jg.nnx.MLP(32, 32, 20, gated=True, rngs=rngs),
        moe=jg.nnx.MoE(32, 32, 3, use_bias=True, rngs=rngs),
    )


def tied(**kernel_metadata):
    """Two layers with one kernel, two whose kernel is an embedding, and a LoRA layer.

    In the model's state, `decoder` comes before the embedding and `head` after it.
    """
    shared = {"use_bias": False, "kernel_metadata": kernel_metadata, "rngs": nnx.Rngs(0)}
    model = _filled(
        **{name: nnx.Linear(32, 32, **shared) for name in TIED},
        embed=nnx.Embed(32, 32, rngs=nnx.Rngs(0)),
        lora=nnx.LoRALinear(32, 32, lora_rank=2, **shared),
    )
    model["second"].kernel = model["first"].kernel
    model["decoder"].kernel = model["head"].kernel = model["embed"].embedding
    return model


def in_every_mode(make):
    """Under "unpacked", the result has the layers as they are trained."""
    model = nnx.Dict({name: make() for name in MODES})
    return jg.nnx.for_inference(model, lambda path: MODES[path[0]])


def _weights(mode, *shape):
    """K is 32 throughout, so a block of int4 is a whole column."""
    w = numbers(*shape) / 32
    if "int" not in mode:
        return w
    scale = abs(w).max(-2, keepdims=True) / np.float32(7 if "int4" in mode else 127)
    return np.rint(w / scale) * scale


def _inputs(mode):
    return exact.quantized_rows(X) if mode == "int8" else X


def check_ours(model, mode):
    x, narrow, square = _inputs(mode), _weights(mode, 32, 20), _weights(mode, 32, 32)
    bias, hidden_bias = numbers(20) / 32, numbers(32) / 32
    assert model["linear"].config == options()["hints"]
    clamped = oracle.matmul(x, narrow, bias, options()["clamp"])
    oracle.assert_accurate(model["linear"](X), clamped, "float32")
    for name in ("general", "bfloat16", "float16"):
        y = model[name](X).reshape(-1, 20)
        oracle.assert_accurate(y, oracle.matmul(x, narrow, bias), "float32")

    # With "int8", the hidden rows are quantised too, which the oracle leaves out.
    tolerance = 0.03 if mode == "int8" else 2e-5
    y = oracle.mlp(x, jg.Gated(square, square), jg.Gated(hidden_bias, hidden_bias), narrow, bias)
    oracle.assert_close(model["mlp"](X), y, tolerance)

    logits = oracle.matmul(X, numbers(32, 3) / 32)[0]
    # Rounding would decide between two experts that are equally good, so those rows are left out.
    is_clear = np.diff(np.sort(logits))[:, 0] > 0
    assert is_clear.sum() > 16
    ids = np.argsort(-logits)[:, :2]
    shares = special.softmax(np.take_along_axis(logits, ids, -1), -1)
    w, b = _weights(mode, 3, 32, 32), numbers(3, 32) / 32
    y = oracle.moe(x, jg.Gated(w, w), w, ids, shares, jg.Gated(b, b), b)
    oracle.assert_close(model["moe"](X)[0][is_clear], y[is_clear], tolerance)


def check_tied(model, mode):
    floats, product = numbers(32, 32) / 32, oracle.matmul(_inputs(mode), _weights(mode, 32, 32))
    for name in TIED:
        oracle.assert_accurate(model[name](X), product, "float32")
    np.testing.assert_array_equal(model["embed"].embedding[...], floats)
    adapter = oracle.matmul(numbers(32, 2) / 32, numbers(2, 32) / 32)[0]
    oracle.assert_close(model["lora"](X), oracle.matmul(X, floats + adapter)[0])
