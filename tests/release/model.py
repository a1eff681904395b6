"""The model of the stored checkpoint, which has each of our NNX layers and each way to pack one."""

import jax
from flax import nnx

import jax_gemm as jg
from tests.release import numbers
from tests.support import oracle

MODES = {"packed": None, **{x: x for x in ("unpacked", "int8", "int8_weights", "int4_weights")}}


class Layers(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = jg.nnx.Linear(32, 20, rngs=rngs)
        self.mlp = jg.nnx.MLP(32, 32, 20, gated=True, rngs=rngs)
        self.moe = jg.nnx.MoE(32, 32, 1, top_k=1, rngs=rngs)
        nnx.update(self, jax.tree.map(lambda x: numbers(*x.shape) / 32, nnx.state(self)))

    def __call__(self, x):
        return self.linear(x), self.mlp(x), self.moe(x)[0]


def expected(x):
    square, narrow = numbers(32, 32) / 32, numbers(32, 20) / 32
    both, biases = jg.Gated(square, square), jg.Gated(numbers(32) / 32, numbers(32) / 32)
    return (
        oracle.matmul(x, narrow, numbers(20) / 32)[0],
        oracle.mlp(x, both, biases, narrow, numbers(20) / 32),
        oracle.mlp(x, both, None, square, None, "silu"),
    )


def make():
    model = nnx.Dict({name: Layers() for name in MODES})
    return jg.nnx.for_inference(model, lambda path: MODES[path[0]])
