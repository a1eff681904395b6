"""A function with each use of a weight that `jg.for_inference` packs, and its result in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg
from tests.release import numbers
from tests.support import oracle

# How far each mode's results may be from those of the floats, as a share of the greatest.
TOLERANCES = {
    "None": 2e-5,
    "int8_weights": 0.01,
    "int8": 0.02,
    "int8_blocks": 0.02,
    "int4": 0.05,
    "int4_weights": 0.05,
}
# K ends inside the second block of 32.
X, IDS, SIZES = numbers(6, 48) / 8, np.int32([3, 0, 63]), np.int32([4, 0, 2])


def params():
    shapes = {
        "table": (64, 48),
        "layers": (2, 48, 48),
        "heads": (48, 2, 16),
        "experts": (3, 48, 32),
        "qkv": (96, 48),
        "bias": (48,),
    }
    return {name: numbers(*shape) / 32 for name, shape in shapes.items()}


def model(params, x):
    return {
        "lookup": params["table"][IDS],
        "head": x @ params["table"].T,
        "layers": jax.lax.map(lambda w: x @ w + params["bias"], params["layers"]),
        "heads": jnp.einsum("td,dhk->thk", x, params["heads"]),
        "experts": jax.lax.ragged_dot(x, params["experts"], SIZES),
        "qkv": [x @ w.T for w in jnp.split(params["qkv"], 3)],
    }


def expected():
    p, x = jax.tree.map(oracle.wide, (params(), X))
    return {
        "lookup": p["table"][IDS],
        "head": x @ p["table"].T,
        "layers": x @ p["layers"] + p["bias"],
        "heads": np.einsum("td,dhk->thk", x, p["heads"]),
        "experts": oracle.ragged_dot(x, p["experts"], SIZES)[0],
        "qkv": [x @ w.T for w in np.split(p["qkv"], 3)],
    }


def converted(mode, params):
    """Naming the back end packs floats of any size, so that no rule of speed decides."""
    quantize = None if mode == "None" else mode
    return jg.for_inference(model, params, X, quantize=quantize, config=jg.Config("cpu"))


def stored():
    return {mode: converted(mode, params())[1] for mode in TOLERANCES}


def check(restored):
    for mode, tolerance in TOLERANCES.items():
        fast, _ = converted(mode, jax.eval_shape(params))
        as_floats = {name for name, x in restored[mode].items() if isinstance(x, jax.Array)}
        assert as_floats <= {"bias"}, (mode, as_floats)
        oracle.assert_close(jax.jit(fast)(restored[mode], X), expected(), tolerance)
