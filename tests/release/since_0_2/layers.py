"""Layers with the options and modes that release 0.1.0 lacked, and what they compute in NumPy."""

import jax
import numpy as np
from flax import nnx
from scipy import special

import jax_gemm as jg
from tests.release import numbers
from tests.support import oracle, recipe_oracle

# How far each mode's results may be from those of the floats, as a share of the greatest.
TOLERANCES = {"unpacked": 2e-5, "int8_blocks": 0.03, "int4": 0.1}
# K ends inside the second block of 32, which takes version 2 of the packed layout.
X = numbers(6, 48) / 8
# It outweighs the scores, which lie between 0 and 1. So it alone picks experts 2 and 3.
SELECTION_BIAS = np.float32([0, 2, 4, 6])


def _weights(*shape):
    return numbers(*shape) / 32


def _filled(model):
    state = jax.tree.map(lambda x: _weights(*x.shape), nnx.state(model, nnx.Param))
    nnx.update(model, jax.device_put(state))
    return model


def _layers():
    rngs = nnx.Rngs(0)
    moe = jg.nnx.MoE(
        48,
        32,
        num_experts=4,
        scores="sigmoid",
        weight_scale=2.5,
        use_selection_bias=True,
        selection_bias_rate=2**-10,
        expert_groups=(2, 1),
        shared_experts=1,
        dispatch="all_to_all",
        capacity_factor=1.25,
        rngs=rngs,
    )
    moe.selection_bias[...] += SELECTION_BIAS
    lora = nnx.LoRALinear(48, 20, lora_rank=2, use_bias=False, rngs=rngs)
    return _filled(nnx.Dict(linear=nnx.Linear(48, 20, rngs=rngs), lora=lora, moe=moe))


def make():
    model = nnx.Dict({mode: _layers() for mode in TOLERANCES})
    model = jg.nnx.for_inference(model, lambda path: path[0], subclasses=True)
    model["recipes"] = nnx.Dict(
        {
            recipe: _filled(jg.nnx.Linear(48, 20, recipe=recipe, rngs=nnx.Rngs(0)))
            for recipe in ("fp8", "fp8_block", "mxfp8", "int8")
        }
    )
    return model


def _expected_of_moe():
    scores = special.expit(oracle.matmul(X, _weights(48, 4))[0])[:, 2:]
    shares, ids = 2.5 * scores / scores.sum(-1, keepdims=True), np.tile([2, 3], (len(X), 1))
    w_in, shared = _weights(4, 48, 32), _weights(48, 32)
    routed = oracle.moe(X, jg.Gated(w_in, w_in), _weights(4, 32, 48), ids, shares)
    return routed + oracle.mlp(X, jg.Gated(shared, shared), None, _weights(32, 48), None, "silu")


def check(model):
    w, bias = _weights(48, 20), _weights(20)
    adapter = oracle.matmul(_weights(48, 2), _weights(2, 20))[0]
    for mode, tolerance in TOLERANCES.items():
        layers = model[mode]
        oracle.assert_close(layers["linear"](X), oracle.matmul(X, w, bias)[0], tolerance)
        oracle.assert_close(layers["lora"](X), oracle.matmul(X, w + adapter)[0], tolerance)
        oracle.assert_close(layers["moe"](X)[0], _expected_of_moe(), tolerance)
        assert (layers["moe"].dispatch, layers["moe"].capacity_factor) == ("all_to_all", 1.25)
    for recipe in recipe_oracle.RECIPES:
        y = model["recipes"][recipe](X)
        oracle.assert_close(y, recipe_oracle.matmul(X, w, recipe, bias)[0])
