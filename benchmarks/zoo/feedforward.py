"""Narrow and wide MLPs, convolutional nets, and per-example gradients."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.zoo.program import (
    Function,
    Layer,
    Normal,
    Program,
    PyTree,
    data,
    dense,
    gradient,
    weight,
)


def mlp(activation: Function, layers: list[Layer], x: Array) -> Array:
    for w, b in layers[:-1]:
        x = activation(x @ w + b)
    w, b = layers[-1]
    return x @ w + b


tanh_mlp, relu_mlp, gelu_mlp = (
    functools.partial(mlp, activation) for activation in (jnp.tanh, jax.nn.relu, jax.nn.gelu)
)


def swiglu(weights: Sequence[Array], x: Array) -> Array:
    gate, up, down = weights
    return x + (jax.nn.silu(x @ gate) * (x @ up)) @ down


def classifier(layers: list[Layer], x: Array) -> Array:
    logits = relu_mlp(layers, x)
    return jax.nn.logsumexp(logits, -1) - logits[:, 0]


def normalised_mlp(layers: list[Layer], x: Array) -> Array:
    for w, b in layers:
        x = jax.nn.relu(jax.nn.standardize(x @ w + b))
    return x


def point_net(layers: list[Layer], points: Array) -> Array:
    return relu_mlp(layers, points).max(1)


def adapted(adapters: list[tuple[Array, Array]], frozen: list[Array], x: Array) -> Array:
    for (a, b), w in zip(adapters, frozen, strict=True):
        x = jax.nn.gelu(x @ w.astype(x.dtype) + x @ a @ b)
    return x


def _convolve(x: Array, kernel: Array, stride: int) -> Array:
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def lenet(weights: tuple[list[Array], list[Layer]], x: Array) -> Array:
    kernels, head = weights
    for kernel in kernels:
        x = jax.nn.relu(_convolve(x, kernel, 2))
    return relu_mlp(head, x.reshape(len(x), -1))


def bottleneck(weights: Sequence[Array], x: Array) -> Array:
    down, kernel, up = weights
    return jax.nn.relu(x + jax.nn.relu(_convolve(jax.nn.relu(x @ down), kernel, 1)) @ up)


def _per_example(fn: Function) -> Function:
    return jax.vmap(gradient(fn), (None, 0))


def mean_of_gradients(fn: Function) -> Function:
    return lambda *args: jax.tree.map(lambda g: g.mean(0), _per_example(fn)(*args))


def clipped_gradients(fn: Function) -> Function:
    def step(*args: PyTree) -> PyTree:
        found = _per_example(fn)(*args)
        squares = sum(jnp.square(g).reshape(len(g), -1).sum(1) for g in jax.tree.leaves(found))
        scale = jnp.minimum(1, lax.rsqrt(squares))
        return jax.tree.map(lambda g: jnp.tensordot(scale, g, 1), found)

    return step


def _kernel(inputs: int, outputs: int) -> Normal:
    return Normal((3, 3, inputs, outputs), "float32", (9 * inputs) ** -0.5)


_SWIGLU = [weight(*shape, dtype="bfloat16") for shape in ((768, 2048), (768, 2048), (2048, 768))]
_LORA = [(weight(1024, 16), weight(16, 1024))] * 3, [weight(1024, 1024, dtype="bfloat16")] * 3
_LENET = [_kernel(1, 16), _kernel(16, 32)], dense(1568, 256, 10)
_BOTTLENECK = weight(256, 64), _kernel(64, 64), weight(64, 256)
_ENSEMBLE = [(weight(8, 256, 256), weight(8, 1, 256))] * 3

PROGRAMS = (
    Program("tanh MLP of width 16", tanh_mlp, (dense(16, 16, 16, 16, 1), data(16384, 16))),
    Program("tanh MLP of width 32", tanh_mlp, (dense(2, 32, 32, 32, 1), data(8192, 2))),
    Program("tanh MLP of width 128", tanh_mlp, (dense(8, 128, 128, 128, 4), data(2048, 8))),
    Program("relu MLP of width 32", relu_mlp, (dense(32, 32, 32, 32, 4), data(16384, 32))),
    Program("relu MLP of width 64", relu_mlp, (dense(32, 64, 64, 64, 4), data(512, 32))),
    Program("relu MLP of width 256", relu_mlp, (dense(64, 256, 256, 256, 4), data(4096, 64))),
    Program("wide gelu MLP", gelu_mlp, (dense(768, 3072, 768), data(256, 768))),
    Program("gelu MLP on four rows", gelu_mlp, (dense(1024, 4096, 1024), data(4, 1024))),
    Program("bfloat16 SwiGLU", swiglu, (_SWIGLU, data(128, 768, dtype="bfloat16"))),
    Program("classifier", classifier, (dense(256, 256, 8192), data(512, 256))),
    Program("MLP with layer norm", normalised_mlp, (dense(256, 256, 256), data(2048, 256))),
    Program("PointNet", point_net, (dense(64, 128, 512), data(8, 1024, 64))),
    Program("LoRA on bfloat16", adapted, (*_LORA, data(32, 1024))),
    Program("ensemble", jax.vmap(gelu_mlp, (0, None)), (_ENSEMBLE, data(256, 256))),
    Program("LeNet", lenet, (_LENET, data(64, 28, 28, 1))),
    Program("bottleneck block", bottleneck, (_BOTTLENECK, data(4, 28, 28, 256))),
    Program("mean of gradients", gelu_mlp, (dense(512, 512, 8), data(512, 512)), mean_of_gradients),
    Program(
        "mean of sequences' gradients",
        gelu_mlp,
        (dense(512, 512, 512), data(32, 16, 512)),
        mean_of_gradients,
    ),
    Program("clipped gradients", gelu_mlp, (dense(512, 512, 8), data(64, 512)), clipped_gradients),
)
