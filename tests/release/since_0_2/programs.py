"""Programs that hold the FFI attributes, or take the arguments, that release 0.1.0 lacked."""

import functools

import jax
import numpy as np
from scipy import special

import jax_gemm as jg
from tests.release import numbers
from tests.release.since_0_2 import weights
from tests.support import oracle, recipe_oracle


def _with_gradients(function):
    def step(x, w, dy, *rest):
        y, pull_back = jax.vjp(lambda x, w: function(x, w, *rest), x, w)
        return y, *pull_back(dy)

    return step


def _of_stored_weights():
    programs, kinds = {}, weights.every_kind()
    for name, kind in kinds.items():
        x, forms = weights.inputs(len(kind.floats)), kind.forms()

        def products(x, forms, transpose_b=kind.transpose_b):
            return {
                form: jg.matmul(x, w, transpose_b=transpose_b and form == "qarray")
                for form, w in forms.items()
            }

        expected = dict.fromkeys(forms, oracle.matmul(x, kind.floats)[0])
        programs[name] = products, (x, forms), expected

    frozen, dy = kinds["two_levels"], numbers(5, weights.N)
    programs["frozen"] = (
        lambda x, w, dy: jax.vjp(lambda x: jg.matmul(x, w), x)[1](dy)[0],
        (weights.inputs(128), frozen.forms()["packed"], dy),
        oracle.matmul(dy, frozen.floats.T)[0],
    )
    return programs


def _of_recipes():
    """The roots keep the quotients away from ties, which a GPU's division could tip."""
    x, w, dy = (np.cbrt(numbers(*shape) + 0.3) for shape in ((16, 144), (144, 16), (16, 16)))
    experts, sizes = np.stack([w, -w[::-1]]), np.int32([9, 6])
    programs = {}
    for recipe in ("fp8", "fp8_block", "mxfp8", "int8"):
        dense = recipe_oracle.matmul(x, w, recipe), *recipe_oracle.gradients(x, w, dy, recipe)
        grouped = recipe_oracle.ragged(x, experts, sizes, dy, recipe)
        programs[recipe] = (
            _with_gradients(functools.partial(jg.matmul, recipe=recipe)),
            (x, w, dy),
            [value for value, _ in dense],
        )
        programs[f"grouped_{recipe}"] = (
            _with_gradients(functools.partial(jg.ragged_dot, recipe=recipe)),
            (x, experts, dy, sizes),
            [value for value, _ in grouped],
        )
    return programs


def _of_experts():
    x, w_in, w_out = numbers(6, 16) / 8, numbers(3, 16, 20) / 16, numbers(3, 20, 16) / 16
    ids, shares, dy = (numbers(6, 2) % 3).astype("int32"), numbers(6, 2) / 8, numbers(6, 16)
    gradients = oracle.moe_gradients(dy, x, w_in, w_out, ids, shares)
    return (
        _with_gradients(lambda x, w, *rest: jg.moe(x, *w, *rest)),
        (x, (w_in, w_out), dy, ids, shares),
        [oracle.moe(x, w_in, w_out, ids, shares), *map(gradients.get, ("x", "w_in", "w_out"))],
    )


def _of_the_loss():
    x, w, labels = numbers(5, 16) / 8, numbers(16, 20) / 8, np.int32([0, 19, 3, 3, 7])
    losses = -special.log_softmax(oracle.matmul(x, w)[0], -1)[np.arange(5), labels]
    return jg.cross_entropy, (x, w, labels), losses


def _of_a_packed_model():
    """Every block has 7 as its greatest magnitude, so int4 holds this table exactly."""
    x, table = numbers(6, 64) / 8, numbers(80, 64)
    table[:, ::32] = 7
    fast, packed = jg.for_inference(lambda w, x: x @ w.T, table, x, quantize="int4_weights")
    return fast, (packed, x), oracle.matmul(x, table.T)[0]


def programs():
    """For each name: our function, its arguments, and NumPy's result."""
    return {
        **_of_stored_weights(),
        **_of_recipes(),
        "moe": _of_experts(),
        "cross_entropy": _of_the_loss(),
        "for_inference": _of_a_packed_model(),
    }
