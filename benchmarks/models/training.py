"""Training steps in bfloat16: of an MLP, a layer of experts and the zoo's transformer."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

import jax_gemm as jg
from benchmarks import experts as layer
from benchmarks import gpu
from benchmarks.models.step import CONFIG, Contest, Step, filled
from benchmarks.zoo import transformers
from benchmarks.zoo.program import Function, Layer, PyTree, data, dense, gradient
from benchmarks.zoo.transformers import Weights, attend, norm

LAYERS, WIDTH, BATCH, LENGTH = (1, 64, 2, 8) if gpu.IS_REHEARSAL else (4, 4096, 16, 512)
_DTYPE = "bfloat16"


def mlp() -> list[Contest]:
    def stock(x: Array, first: Layer, second: Layer) -> Array:
        return jax.nn.gelu(x @ first[0] + first[1]) @ second[0] + second[1]

    def ours(x: Array, first: Layer, second: Layer) -> Array:
        return jg.mlp(x, *first, *second, config=CONFIG)

    def step(layers: Function, _: None, dy: Array, *inputs: PyTree) -> tuple[None, PyTree]:
        y, pull = jax.vjp(layers, *inputs)
        return None, (y, pull(dy))

    rows = data(BATCH * LENGTH, WIDTH, dtype=_DTYPE)
    constants = filled((rows, rows, *dense(WIDTH, 4 * WIDTH, WIDTH, dtype=_DTYPE)))
    steps = [Step(functools.partial(step, fn), None, constants) for fn in (stock, ours)]
    return [Contest(steps[0], {"MLP, all gradients": steps[1]})]


def experts() -> list[Contest]:
    """XLA's side is the layer on its own loop over the groups, which is the faster of its two."""
    shape = layer.Shape(128, 2, 4, 16, 16, _DTYPE) if gpu.IS_REHEARSAL else layer.GPU_SHAPE
    constants = layer.arguments(shape)

    def step(moe: Function, config: jg.Config) -> Step:
        run = functools.partial(layer.with_gradients, functools.partial(moe, config=config))
        return Step(lambda _, *args: (None, run(*args)), None, constants)

    ours = {
        "MoE, all gradients": step(jg.moe, CONFIG),
        "MoE on sorted copies, all gradients": step(layer.on_copies, CONFIG),
    }
    return [Contest(step(layer.on_copies, jg.Config("xla")), ours)]


def _our_transformer(layers: list[Weights], x: Array) -> Array:
    for w in layers:
        mixed = attend(jg.matmul(norm(x), w["qkv"], config=CONFIG))
        x = jg.matmul(mixed, w["out"], residual=x, config=CONFIG)
        x = jg.mlp(norm(x), w["up"], w["bias"], w["down"], None, residual=x, config=CONFIG)
    return x


def _descend(model: Function, state: PyTree, x: Array) -> tuple[PyTree, None]:
    """Gradient descent with momentum. After the first step, the momentum is the gradient."""
    weights, momentum = state
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, gradient(model)(weights, x))
    return (jax.tree.map(lambda w, m: w - 1e-3 * m, weights, momentum), momentum), None


def transformer() -> list[Contest]:
    layers = [transformers.block_weights(width=WIDTH, dtype=_DTYPE)] * LAYERS
    weights, x = filled((layers, data(BATCH, LENGTH, WIDTH, dtype=_DTYPE)))
    state = weights, jax.tree.map(jnp.zeros_like, weights)
    accelerated = jg.accelerate(transformers.unrolled)
    if gpu.IS_REHEARSAL:  # Left to itself, it would choose as for a CPU.
        accelerated = jg.accelerate(transformers.unrolled, config=CONFIG, skip="attention")

    def step(model: Function) -> Step:
        return Step(functools.partial(_descend, model), state, (x,))

    ours = {
        "transformer training": step(_our_transformer),
        "transformer training, accelerate": step(accelerated),
    }
    return [Contest(step(transformers.unrolled), ours)]
