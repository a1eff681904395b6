"""Bad input is refused while tracing, with the shapes and a remedy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg


def ones(*shape, dtype="float32"):
    return np.ones(shape, jnp.dtype(dtype))


X, W = ones(4, 5), ones(5, 6)
GATED = jg.Gated(W, W)

BAD_VALUES = {
    "k": (lambda: jg.matmul(X, ones(7, 6)), r"x float32\[4, 5\] has K=5.*\[7, 6\] has K=7"),
    "layout": (lambda: jg.matmul(X, W.T), "pass transpose_b=True"),
    "other_layout": (lambda: jg.matmul(X, W, transpose_b=True), "pass transpose_b=False"),
    "batch": (
        lambda: jg.matmul(ones(2, 4, 5), ones(3, 5, 6)),
        r"\[2, 4, 5\].*\[3, 5, 6\].*equal or 1",
    ),
    "scalar": (lambda: jg.matmul(2.0, W), "x must have at least one dimension"),
    "none": (lambda: jg.matmul(X, None), "w must have at least one dimension, but is None"),
    "bias": (lambda: jg.matmul(X, W, ones(4)), r"bias float32\[4\].*shape \[6\]"),
    "short_bias": (lambda: jg.matmul(X, W, ones(1)), "one value per column"),
    "scalar_bias": (lambda: jg.matmul(X, W, 1.0), "Use residual="),
    "row_bias": (lambda: jg.matmul(X, W, ones(4, 6)), "Use residual="),
    "widening_bias": (lambda: jg.matmul(X, W, ones(1, 1, 6)), "does not fit"),
    "residual": (lambda: jg.matmul(X, W, residual=ones(2, 4, 6)), r"\[2, 4, 6\].*\[4, 6\]"),
    "activation": (
        lambda: jg.matmul(X, W, activation="tanh"),
        "unknown activation 'tanh'.*gelu_erf",
    ),
    "gated_shapes": (lambda: jg.matmul(X, jg.Gated(W, ones(5, 7))), r"w.gate.*\[5, 6\].*\[5, 7\]"),
    "half_gated": (lambda: jg.matmul(X, jg.Gated(W, None)), "both gate and up"),
    "plain_bias": (lambda: jg.matmul(X, GATED, ones(6)), "both be Gated"),
    "gated_bias": (lambda: jg.matmul(X, W, jg.Gated(ones(6), ones(6))), "both be Gated"),
    "hidden": (lambda: jg.mlp(X, W, None, W, None), r"hidden layer.*K=6.*w_out.*K=5"),
    "b_in": (lambda: jg.mlp(X, W, ones(5), W.T, None), r"b_in float32\[5\]"),
    "vector_x": (lambda: jg.mlp(X[0], W[None], None, W.T[None], None), r"Pass x\[None\]"),
    "glu": (lambda: jg.matmul(X, W, activation=jax.nn.glu), "must keep it"),
    "vector_w_in": (lambda: jg.mlp(X, ones(5), None, W, None), "must be a matrix"),
    "z": (lambda: jg.matmul_dact(X, W.T, X, activation="relu"), r"z float32\[4, 5\].*\[4, 6\]"),
    "precision": (lambda: jg.matmul(X, W, precision="most"), "Precision"),
    "sm_count": (lambda: jg.Config(sm_count=-1), "sm_count is -1.*Leave it out"),
    "workspace": (lambda: jg.Config(max_workspace=-1), "max_workspace"),
    "backend": (lambda: jg.Config(backend="rocm"), "unknown backend 'rocm'"),
    "clamp": (lambda: jg.Clamp(2, 1), "lo <= hi"),
    "nan_clamp": (lambda: jg.Clamp(0, float("nan")), "lo <= hi"),
    "groups": (
        lambda: jg.ragged_dot(X, jnp.ones((2**31, 5, 6)), jnp.zeros(2**31, int)),
        "2147483648 groups.*Split the call",
    ),
    "assignments": (
        lambda: jg.moe(X, W[None], W.T[None], jnp.zeros((4, 2**29), int), jnp.ones((4, 2**29))),
        "2147483648 assignments",
    ),
    "volume": (lambda: jg.view(ones(2), (2**70, 2), (0, 1)), "over 2\\*\\*60 elements"),
    "symbolic_pack": (
        lambda: jg.pack(jnp.ones((4, *jax.export.symbolic_shape("n")))),
        "fixed K and N",
    ),
    "platform": (lambda: jg.explain(jg.matmul, X, W, platform="gpu"), "unknown platform.*cuda"),
}

COMPLEX = ones(4, 5, dtype="complex64")
BAD_TYPES = {
    "int": (
        lambda: jg.matmul(*[ones(2, 2, dtype="int32")] * 2),
        "unsupported dtype int32.*bfloat16",
    ),
    "bool": (lambda: jg.matmul(*[ones(2, 2, dtype="bool")] * 2), "unsupported dtype bool"),
    "fp8": (lambda: jg.matmul(X, ones(5, 6, dtype="float8_e4m3fn")), "unsupported dtype float8"),
    "result": (lambda: jg.matmul(X, W, preferred_element_type="int32"), "preferred_element_type"),
    "list": (lambda: jg.matmul([[1.0]], W), "x must be an array, but is a list"),
    "gated_x": (lambda: jg.matmul(GATED, W), "x cannot be Gated"),
    "gated_w_out": (lambda: jg.mlp(X, W, None, GATED, None), "w_out cannot be Gated"),
    "gated_next": (lambda: jg.matmul_dact(X, GATED, X, activation=None), "cannot be Gated"),
    "complex_bias": (lambda: jg.matmul(X, W, ones(6, dtype="complex64")), "bias.*is complex"),
    "complex_activation": (
        lambda: jg.matmul(COMPLEX, W, activation="relu"),
        "activations are real",
    ),
    "config": (lambda: jg.matmul(X, W, config="cpu"), "must be a jax_gemm.Config"),
    "sm_count": (lambda: jg.Config(sm_count=1.5), "must be a Python integer"),
    "flag": (lambda: jg.Config(split_accumulator="no"), "True or False"),
    "clamp": (lambda: jg.Clamp(0, "6"), "must be a Python number"),
}


class ErrorsTest(parameterized.TestCase):
    @parameterized.named_parameters((name, *case) for name, case in BAD_VALUES.items())
    def test_bad_value(self, call, message):
        with self.assertRaisesRegex(ValueError, message):
            jax.eval_shape(call)

    @parameterized.named_parameters((name, *case) for name, case in BAD_TYPES.items())
    def test_bad_type(self, call, message):
        with self.assertRaisesRegex(TypeError, message):
            jax.eval_shape(call)

    def test_an_out_sharding_with_too_many_axes(self):
        with jax.set_mesh(jax.make_mesh((2,), ("i",), devices=jax.devices("cpu")[:2])):
            for call in (
                functools.partial(jg.matmul, X, W),
                functools.partial(jg.mlp, X, W, None, W.T, None),
                functools.partial(jg.dot_general, X, W, (((1,), (0,)), ((), ()))),
                functools.partial(jg.ragged_dot, X, W[None], [4]),
            ):
                with self.assertRaisesRegex(ValueError, "more axes than the 2 of the result"):
                    call(out_sharding=jax.P(None, None, "i"))

    @parameterized.parameters(
        ("cuda", X, {}, "for the cpu platform"),
        ("cpu", X, {"precision": "BF16_BF16_F32"}, "dot algorithm"),
        ("cpu", ones(*[1] * 14, 4, 5), {}, "17 axes"),
    )
    def test_a_forced_backend_says_why_it_cannot_run(self, backend, x, options, reason):
        with jax.default_device(jax.devices("cpu")[0]):
            with self.assertRaisesRegex(ValueError, f"backend='{backend}'.*{reason}"):
                jg.matmul(x, W, config=jg.Config(backend=backend), **options)
            np.testing.assert_array_equal(jg.matmul(x, W, **options), x @ W)
