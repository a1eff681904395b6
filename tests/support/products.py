"""A small call of every public product, each with its value in NumPy float64."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_gemm as jg
from tests.support import oracle, quantized_oracle

ROWS = 8
# The arguments whose first axis counts rows.
BY_ROW = ("x", "residual", "z", "ids", "shares")


class Product(NamedTuple):
    run: Callable  # Takes a Config, and then the arguments by name.
    expected: Callable  # Takes the arguments by name.
    args: dict
    constants: tuple = ()  # The arguments that have no derivative.

    def step(self, config, args, ct):
        """The result, and the gradients of its product with `ct`."""
        moving = {name: x for name, x in args.items() if name not in self.constants}
        y, pull = jax.vjp(lambda moving: self.run(config, **{**args, **moving}), moving)
        return y, pull(jnp.zeros_like(y) + ct.astype(y.dtype))[0]

    def cotangent(self):
        return oracle.Random(1)(*self.expected(**self.args).shape, dtype="bfloat16")

    def assert_right(self, found, tolerance=2e-5):
        """Checks what `step` returned for `cotangent()`."""
        (y, gradients), ct = jax.device_get(found), oracle.wide(self.cotangent())
        oracle.assert_close(y, self.expected(**self.args), tolerance)
        for name, gradient in gradients.items():

            def loss(x, name=name):
                return (self.expected(**{**self.args, name: x}) * ct).sum()

            oracle.assert_close(gradient, oracle.jacobian(loss, (self.args[name],)), tolerance)


def squared_relu(z):
    return jnp.square(jax.nn.relu(z))


def squared_relu_mlp(x, w_in, b_in, w_out, b_out):
    return oracle.matmul(oracle.matmul(x, w_in, b_in, "relu")[0] ** 2, w_out, b_out)[0]


def squared_relu_moe(x, w_in, w_out, ids, shares, b_in, b_out):
    return sum(
        ((ids == g) * oracle.wide(shares)).sum(-1, keepdims=True)
        * squared_relu_mlp(x, *oracle.expert(g, w_in, b_in, w_out, b_out))
        for g in range(len(w_out))
    )


@functools.cache
def products(dtype="float32"):
    """By name. Every size but that of `ids` and `shares` along their last axis is even."""
    random = functools.partial(oracle.Random().maybe_gated, dtype=dtype, scale=0.5)
    x, w, bias, rows = (random(False, *s) for s in ((ROWS, 4), (4, 4), (4,), (ROWS, 4)))
    experts, biases, gated = random(False, 2, 4, 4), random(False, 2, 4), random(True, 4, 4)
    sizes, ids = np.array([2, 5], np.int32), np.arange(3 * ROWS, dtype=np.int32) % 7 % 3
    layer = {"x": x, "w": w, "bias": bias, "residual": rows}
    two = {"x": x, "w_in": w, "b_in": bias, "w_out": random(False, 4, 4), "b_out": -bias}
    grouped = {"x": x, "w": experts, "sizes": sizes, "bias": biases}
    mixture = {"x": x, "w_in": experts, "w_out": random(False, 2, 4, 4)}
    mixture |= {"ids": ids.reshape(ROWS, 3), "shares": random(False, ROWS, 3)}
    mixture |= {"b_in": biases, "b_out": -biases}
    quantized = quantized_oracle.random_weights(oracle.Random(), "int8 zero", 4, 4)
    of_experts = quantized_oracle.random_weights(oracle.Random(), "int8", 2, 4, 4)
    floats, floats_of_experts = quantized_oracle.dequantize((quantized, of_experts))
    steps = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])

    def matmul(config, x, w, bias, residual, activation="gelu"):
        return jg.matmul(x, w, bias, activation=activation, residual=residual, config=config)

    def dense(x, w, bias, residual):
        return oracle.matmul(x, w, bias, "gelu", residual)[0]

    def ragged_dot(config, x, w, sizes, bias, **options):
        return jg.ragged_dot(x, w, sizes, bias=bias, config=config, **options)

    def moe(config, x, w_in, w_out, ids, shares, **options):
        return jg.moe(x, w_in, w_out, ids, shares, config=config, **options)

    def mixed(shares, **args):
        return oracle.moe(weights=shares, **args)

    def ragged_k(config, x, z, sizes):
        mesh = jax.sharding.get_abstract_mesh()
        out = jax.P() if mesh.explicit_axes else None
        return jg.ragged_dot_general(x, z, sizes, steps, out_sharding=out, config=config)

    def stock(x, w, bias, residual):
        return jax.nn.gelu(x @ w + bias[None]) + residual

    def aux(config, x, w, bias):
        y, z = jg.matmul_aux(x, w, bias, activation="silu", config=config)
        return y * z

    def dact(config, x, w, z):
        dz, dbias = jg.matmul_dact(x, w, z, activation="silu", config=config)
        return dz + dbias[None].astype(dz.dtype)

    def expected_dact(x, w, z):
        (((dz, _),), ((dbias, _),)) = oracle.matmul_dact(x, w, z, "silu")
        return dz + dbias

    def gemm(config, x, w, bias, residual, alpha):
        options = {"alpha": alpha, "beta": -2, "bias": bias, "activation": "silu"}
        return jg.gemm(x, w, residual, config=config, **options)

    return {
        "matmul": Product(matmul, dense, layer),
        "matmul of Gated": Product(matmul, dense, layer | {"w": gated, "bias": random(True, 4)}),
        "matmul with a function": Product(
            functools.partial(matmul, activation=squared_relu),
            lambda x, w, bias, residual: oracle.matmul(x, w, bias, "relu")[0] ** 2 + residual,
            layer,
        ),
        "matmul of QArray": Product(
            matmul, lambda w, **rest: dense(w=floats, **rest), layer | {"w": quantized}, ("w",)
        ),
        "matmul of Packed": Product(
            matmul,
            lambda w, **rest: dense(w=floats, **rest),
            layer | {"w": jg.pack(quantized)},
            ("w",),
        ),
        "matmul_aux": Product(
            aux,
            lambda x, w, bias: oracle.matmul(x, w, bias, "silu")[0] * oracle.matmul(x, w, bias)[0],
            {"x": x, "w": w, "bias": bias},
        ),
        "matmul_dact": Product(dact, expected_dact, {"x": x, "w": w, "z": rows}),
        "mlp": Product(
            lambda config, **args: jg.mlp(**args, config=config),
            oracle.mlp,
            two | {"residual": rows},
        ),
        "mlp with a function": Product(
            lambda config, **args: jg.mlp(**args, activation=squared_relu, config=config),
            squared_relu_mlp,
            two,
        ),
        "gemm": Product(
            gemm,
            lambda x, w, bias, residual, alpha: oracle.gemm(
                x, w, residual, oracle.wide(alpha), -2, bias, "silu"
            )[0],
            layer | {"alpha": random(False)},
        ),
        "gemm of a view": Product(
            lambda config, x, w: jg.gemm(x, jg.view(w, (4, 4), (1, 2)), config=config),
            lambda x, w: oracle.matmul(x, w[np.add.outer(np.arange(4), 2 * np.arange(4))])[0],
            {"x": x, "w": random(False, 10)},
        ),
        "dot_general": Product(
            lambda config, x, w: jg.dot_general(x, w, (((1,), (1,)), ((), ())), config=config),
            lambda x, w: oracle.matmul(x, w.T)[0],
            {"x": x, "w": w},
        ),
        "accelerate": Product(
            lambda config, **args: jg.accelerate(stock, config=config)(**args), dense, layer
        ),
        "ragged_dot": Product(
            functools.partial(ragged_dot, activation="gelu"),
            lambda **args: oracle.ragged_dot(**args, activation="gelu")[0],
            grouped,
            ("sizes",),
        ),
        "ragged_dot with a function": Product(
            functools.partial(ragged_dot, activation=squared_relu, group_offset=1),
            lambda **args: oracle.ragged_dot(**args, activation="relu", offset=1)[0] ** 2,
            grouped | {"sizes": np.array([1, 2, 3, 1], np.int32)},
            ("sizes",),
        ),
        "ragged_dot of Packed": Product(
            ragged_dot,
            lambda w, **rest: oracle.ragged_dot(w=floats_of_experts, **rest)[0],
            grouped | {"w": jg.pack(of_experts)},
            ("w", "sizes"),
        ),
        "ragged_dot_general": Product(
            ragged_k,
            lambda x, z, sizes: oracle.ragged_gradients(x, experts, sizes, z)[1][0],
            {"x": x, "z": rows, "sizes": sizes},
            ("sizes",),
        ),
        "moe": Product(moe, mixed, mixture, ("ids",)),
        "moe with a function": Product(
            functools.partial(moe, activation=squared_relu), squared_relu_moe, mixture, ("ids",)
        ),
        "moe of QArray": Product(
            moe,
            lambda w_in, **rest: mixed(w_in=floats_of_experts, **rest),
            mixture | {"w_in": of_experts},
            ("w_in", "ids"),
        ),
    }
