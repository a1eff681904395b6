"""Trains a small mixture-of-experts language model, with jax_gemm and with stock JAX.

python -m examples.moe [FILE]
"""

import argparse
import functools
import pathlib
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg

DOCS = pathlib.Path(__file__).resolve().parent.parent / "docs"

# The model reads bytes.
VOCABULARY, CONTEXT, BATCH = 256, 64, 8
LAYERS, WIDTH, HEADS, HIDDEN, TOP_K = 2, 96, 4, 128, 2
LEARNING_RATE, BALANCE_WEIGHT = 3e-3, 0.01

Moe = Callable[..., jax.Array]


class Layer(TypedDict):
    qkv: jax.Array
    project: jax.Array
    router: jax.Array
    w_in: jg.Gated
    w_out: jax.Array


class Params(TypedDict):
    bytes: jax.Array
    positions: jax.Array
    layers: list[Layer]
    head: jax.Array


class State(NamedTuple):
    """The parameters, and Adam's running means of their gradients and of those squared."""

    params: Params
    mean: Params
    square: Params


def stock_moe(
    x: jax.Array, w_in: jg.Gated, w_out: jax.Array, expert_ids: jax.Array, weights: jax.Array
) -> jax.Array:
    """What jg.moe computes, in plain JAX."""
    order = jnp.argsort(expert_ids.ravel())
    sizes = jnp.bincount(expert_ids.ravel(), length=len(w_out))
    rows = x.reshape(-1, x.shape[-1])[order // TOP_K]
    gate, up = (jax.lax.ragged_dot(rows, w, sizes) for w in (w_in.gate, w_in.up))
    y = jax.lax.ragged_dot(jax.nn.silu(gate) * up, w_out, sizes)[jnp.argsort(order)]
    return (y.reshape(*expert_ids.shape, -1) * weights[..., None]).sum(-2)


def initial_params(experts: int) -> Params:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(random.standard_normal(shape) * 0.5 / np.sqrt(shape[-2]), np.float32)

    def layer() -> Layer:
        return {
            "qkv": normal(WIDTH, 3 * WIDTH),
            "project": normal(WIDTH, WIDTH),
            "router": normal(WIDTH, experts),
            "w_in": jg.Gated(normal(experts, WIDTH, HIDDEN), normal(experts, WIDTH, HIDDEN)),
            "w_out": normal(experts, HIDDEN, WIDTH),
        }

    return {
        "bytes": normal(VOCABULARY, WIDTH) * 10,
        "positions": normal(CONTEXT, WIDTH),
        "layers": [layer() for _ in range(LAYERS)],
        "head": normal(WIDTH, VOCABULARY),
    }


def normalize(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def losses(moe: Moe, params: Params, text: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The objective, and its cross-entropy part in nats per byte."""
    x = params["bytes"][text[:, :-1]] + params["positions"]
    imbalance = jnp.zeros(())
    for layer in params["layers"]:
        q, k, v = jnp.split(
            (normalize(x) @ layer["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1), 3, 2
        )
        x += (
            jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
            @ layer["project"]
        )

        tokens = normalize(x)
        scores = jax.nn.softmax(tokens @ layer["router"])
        weights, expert_ids = jax.lax.top_k(scores, TOP_K)
        x += moe(tokens, layer["w_in"], layer["w_out"], expert_ids, weights)

        # This is least when the experts get equal shares of the tokens.
        experts = scores.shape[-1]
        shares = jnp.bincount(expert_ids.ravel(), length=experts) / expert_ids.size
        imbalance += experts * shares @ scores.mean((0, 1))
    log_p = jax.nn.log_softmax(normalize(x) @ params["head"])
    entropy = -jnp.take_along_axis(log_p, text[:, 1:, None], -1).mean()
    return entropy + BALANCE_WEIGHT * imbalance, entropy


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def adam_step(moe: Moe, state: State, text: jax.Array, step: int) -> tuple[State, jax.Array]:
    params, mean, square = state
    grads, entropy = jax.grad(functools.partial(losses, moe), has_aux=True)(params, text)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
    square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, square, grads)
    rate = LEARNING_RATE * jnp.sqrt(1 - 0.99**step) / (1 - 0.9**step)
    params = jax.tree.map(lambda p, m, s: p - rate * m / (jnp.sqrt(s) + 1e-8), params, mean, square)
    return State(params, mean, square), entropy


class Training:
    def __init__(self, moe: Moe, experts: int) -> None:
        params = initial_params(experts)
        self.moe = moe
        self.state = State(params, *(jax.tree.map(jnp.zeros_like, params) for _ in range(2)))
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, text: jax.Array) -> None:
        start = time.perf_counter()
        self.state, loss = adam_step(self.moe, self.state, text, len(self.losses) + 1)
        self.losses.append(float(loss))
        self.seconds.append(time.perf_counter() - start)


def show_progress(done: int, total: int, loss: float) -> None:
    if sys.stderr.isatty():
        width = min(40, max(shutil.get_terminal_size().columns - 30, 1))
        bar = ("#" * (width * done // total)).ljust(width, ".")
        print(f"\r[{bar}] {done}/{total}  loss {loss:.3f}", end="", file=sys.stderr, flush=True)


def clear_progress() -> None:
    if sys.stderr.isatty():
        print("\r\033[K", end="", file=sys.stderr, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=pathlib.Path, help="by default, jax_gemm's docs")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--experts", type=int, default=16)
    args = parser.parse_args()
    if args.steps < 2 or args.experts < TOP_K:
        parser.error(f"it needs at least 2 steps and {TOP_K} experts")
    try:
        data = b"".join(
            map(pathlib.Path.read_bytes, [args.file] if args.file else sorted(DOCS.glob("*.md")))
        )
    except OSError as error:
        parser.exit(1, f"Cannot read {error.filename}: {error.strerror}\n")
    if len(data) <= CONTEXT:
        parser.exit(1, f"The text has {len(data)} bytes. Name a file with more than {CONTEXT}.\n")

    jax.config.update("jax_default_matmul_precision", "highest")
    ours, stock = Training(jg.moe, args.experts), Training(stock_moe, args.experts)
    count = sum(x.size for x in jax.tree.leaves(ours.state.params))
    print(f"{len(data):,} bytes of text, {count:,} parameters, {args.experts} experts\n")
    print("step  jax_gemm  stock JAX   (nats per byte)")
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(data, np.uint8), CONTEXT + 1)
    random = np.random.default_rng(0)
    show_progress(0, args.steps, np.log(VOCABULARY))
    for step in range(1, args.steps + 1):
        text = jnp.asarray(windows[random.integers(len(windows), size=BATCH)], np.int32)
        ours.step(text)
        stock.step(text)
        if step in (1, args.steps) or step % max(args.steps // 10, 1) == 0:
            clear_progress()
            print(f"{step:4}{ours.losses[-1]:10.4f}{stock.losses[-1]:11.4f}", flush=True)
        show_progress(step, args.steps, ours.losses[-1])
    clear_progress()

    # The first step compiles.
    mine, theirs = (1e3 * statistics.median(run.seconds[1:]) for run in (ours, stock))
    print(f"\nA step takes {mine:.1f} ms, and {theirs:.1f} ms in stock JAX: {theirs / mine:.1f}x.")
    # Rounding sooner or later tips a router's close choice, and the two runs then drift apart.
    gaps = np.abs(np.subtract(ours.losses, stock.losses))
    print(f"The losses differ by {gaps[0]:.1g} at first, and by {gaps.max():.1g} at most.")
    return 0 if gaps[0] < 1e-4 and gaps.mean() < 0.1 else 1


if __name__ == "__main__":
    sys.exit(main())
