"""Trains a Megatron-style MLP and an expert-parallel MoE on a mesh, and compares with one device.

python -m examples.sharded_training

It uses the accelerators if there are several, and otherwise splits the CPU into 8 devices.
"""

import argparse
import collections
import re
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import Mesh
from numpy.typing import NDArray

import jax_gemm as jg

TOKENS, WIDTH, HIDDEN, EXPERTS, TOP_K = 256, 64, 256, 8, 2
LEARNING_RATE = 0.5

Params = dict[str, jax.Array]
# The shape of each parameter, and how it is split.
Layout = dict[str, tuple[tuple[int, ...], P]]
Model = Callable[[Params, jax.Array], jax.Array]


def mlp(params: Params, x: jax.Array) -> jax.Array:
    """The first layer is split by columns and the second by rows, so one all-reduce joins them."""
    w_in, b_in, w_out, b_out = (params[name] for name in ("w_in", "b_in", "w_out", "b_out"))
    return jg.mlp(x, w_in, b_in, w_out, b_out, out_sharding=P("data"))


MLP: Layout = {
    "w_in": ((WIDTH, HIDDEN), P(None, "model")),
    "b_in": ((HIDDEN,), P("model")),
    "w_out": ((HIDDEN, WIDTH), P("model")),
    "b_out": ((WIDTH,), P()),
}


def moe(params: Params, x: jax.Array) -> jax.Array:
    """Each device runs its own experts on its share of the tokens. No weight ever moves."""
    specs = {name: spec for name, (_, spec) in MOE.items()}

    # Outside a shard_map, jg.moe splits itself in this way. This is how to do it by hand.
    @jax.shard_map(in_specs=(specs, P("data")), out_specs=P("data"))
    def layer(own: Params, x: jax.Array) -> jax.Array:
        weights, expert_ids = jax.lax.top_k(jax.nn.softmax(jg.matmul(x, own["router"])), TOP_K)
        first = jax.lax.axis_index("model") * len(own["down"])
        w_in = jg.Gated(own["gate"], own["up"])
        part = jg.moe(x, w_in, own["down"], expert_ids, weights, group_offset=first)
        total: jax.Array = jax.lax.psum(part, "model")
        return total

    y: jax.Array = layer(params, x)
    return y


MOE: Layout = {
    "router": ((WIDTH, EXPERTS), P()),
    "gate": ((EXPERTS, WIDTH, HIDDEN), P("model")),
    "up": ((EXPERTS, WIDTH, HIDDEN), P("model")),
    "down": ((EXPERTS, HIDDEN, WIDTH), P("model")),
}


class Outcome(NamedTuple):
    losses: list[float]
    bytes_held: int  # Of the parameters, on one device.
    collectives: str  # Those of one step.


def train(model: Model, layout: Layout, mesh: Mesh, steps: int) -> Outcome:
    random = np.random.default_rng(0)

    def initial(shape: tuple[int, ...]) -> NDArray[np.float32]:
        scale = shape[-2] ** -0.5 if len(shape) > 1 else 0
        return (random.standard_normal(shape) * scale).astype(np.float32)

    def step(params: Params, x: jax.Array, target: jax.Array) -> tuple[Params, jax.Array]:
        loss, grads = jax.value_and_grad(lambda p: jnp.square(model(p, x) - target).mean())(params)
        return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, grads), loss

    with jax.set_mesh(mesh):
        params = {
            name: jax.device_put(initial(shape), spec) for name, (shape, spec) in layout.items()
        }
        x = initial((TOKENS, WIDTH)) * TOKENS**0.5
        batch = jax.device_put((x, np.tanh(x @ initial((WIDTH, WIDTH)))), P("data"))
        compiled = jax.jit(step, donate_argnums=0).lower(params, *batch).compile()
        losses = []
        for _ in range(steps):
            params, loss = compiled(params, *batch)
            losses.append(float(loss))
    held = sum(p.addressable_shards[0].data.nbytes for p in params.values())
    kinds = re.findall(r" (all-[a-z-]+?|reduce-scatter)(?:-start)?\(", compiled.as_text() or "")
    collectives = ", ".join(f"{n} {kind}" for kind, n in collections.Counter(kinds).items())
    return Outcome(losses, held, collectives)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps
    if steps < 2:
        parser.error("it needs at least 2 steps")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_default_matmul_precision", "highest")
    devices = jax.devices() if jax.device_count() > 1 else jax.devices("cpu")
    shape = {2: (1, 2), 4: (2, 2), 8: (2, 4)}[1 << min(len(devices).bit_length() - 1, 3)]
    meshes = [
        jax.make_mesh(s, ("data", "model"), devices=devices[: s[0] * s[1]]) for s in (shape, (1, 1))
    ]
    print(f"{devices[0].platform} devices: {shape[0]} data x {shape[1]} model")

    agree = True
    for name, model, layout in (
        ("Megatron-style MLP", mlp, MLP),
        ("Expert-parallel MoE", moe, MOE),
    ):
        sharded, alone = (train(model, layout, mesh, steps) for mesh in meshes)
        held = f"{sharded.bytes_held >> 10} of {alone.bytes_held >> 10} KiB"
        print(f"\n{name}\n  parameters on a device: {held}")
        print(f"  collectives in a step: {sharded.collectives}\n  step  sharded  one device")
        for i in sorted({0, *range(steps - 1, 0, -max(steps // 5, 1))}):
            print(f"  {i + 1:4}{sharded.losses[i]:9.5f}{alone.losses[i]:12.5f}")
        has_learnt = sharded.losses[-1] < sharded.losses[0]
        agree &= np.allclose(sharded.losses, alone.losses, rtol=1e-2) and has_learnt
    if not agree:
        print("\nThe two runs DIFFER, or the loss did not fall.")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
