"""Trains a small mixture-of-experts language model, with jax_gemm and with stock JAX.

    python -m examples.moe [FILE]
    python -m examples.moe [FILE] --recipe fp8 fp8_block mxfp8 int8

With recipes, it trains the experts in 8 bits, and plots each loss beside that of the floats.
"""

import argparse
import functools
import pathlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg
from examples.display import clear_progress, plot, show_progress

DOCS = pathlib.Path(__file__).resolve().parent.parent / "docs"

# The model reads bytes.
VOCABULARY, CONTEXT, BATCH = 256, 64, 8
LAYERS, WIDTH, HEADS, HIDDEN, TOP_K = 2, 96, 4, 128, 2
LEARNING_RATE, BALANCE_WEIGHT = 3e-3, 0.01
RECIPES = ("fp8", "fp8_block", "mxfp8", "int8")
MAX_GAP = 0.02  # By which a recipe's last losses may differ from those of the floats.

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

    @property
    def milliseconds(self) -> float:
        """Those of a typical step. The first one compiles."""
        return 1e3 * statistics.median(self.seconds[1:])


def train(runs: dict[str, Training], data: bytes, steps: int) -> None:
    """All runs read the same text. It prints some of their losses."""
    print("step" + "".join(f"{name:>11}" for name in runs) + "   (nats per byte)")
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(data, np.uint8), CONTEXT + 1)
    random = np.random.default_rng(0)
    show_progress(0, steps, np.log(VOCABULARY))
    for step in range(1, steps + 1):
        text = jnp.asarray(windows[random.integers(len(windows), size=BATCH)], np.int32)
        for run in runs.values():
            run.step(text)
        latest = [run.losses[-1] for run in runs.values()]
        if step in (1, steps) or step % max(steps // 10, 1) == 0:
            clear_progress()
            print(f"{step:4}" + "".join(f"{loss:11.4f}" for loss in latest), flush=True)
        show_progress(step, steps, latest[0])
    clear_progress()


def compare_with_stock(ours: Training, stock: Training) -> bool:
    mine, theirs = ours.milliseconds, stock.milliseconds
    print(f"\nA step takes {mine:.1f} ms, and {theirs:.1f} ms in stock JAX: {theirs / mine:.1f}x.")
    # Rounding sooner or later tips a router's close choice, and the two runs then drift apart.
    gaps = np.abs(np.subtract(ours.losses, stock.losses))
    print(f"The losses differ by {gaps[0]:.1g} at first, and by {gaps.max():.1g} at most.")
    return bool(gaps[0] < 1e-4 and gaps.mean() < 0.1)


def compare_with_floats(runs: dict[str, Training]) -> bool:
    """One batch's loss is noisy, so a run ends with the mean of its last tenth."""
    floats = runs.pop("floats")
    last = max(len(floats.losses) // 10, 1)
    gaps = []
    for name, run in runs.items():
        gaps.append(
            statistics.mean(run.losses[-last:]) / statistics.mean(floats.losses[-last:]) - 1
        )
        print(f"\n{plot({'floats': floats.losses, name: run.losses})}")
        print(
            f"{name} ends {gaps[-1]:+.2%} from the floats. A step takes {run.milliseconds:.1f} ms, "
            f"and {floats.milliseconds:.1f} ms with floats."
        )
    return all(abs(gap) < MAX_GAP for gap in gaps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=pathlib.Path, help="by default, jax_gemm's docs")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--experts", type=int, default=16)
    parser.add_argument("--recipe", nargs="+", choices=RECIPES, help="trains the experts in 8 bits")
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
    layers: dict[str, Moe] = {"jax_gemm": jg.moe, "stock JAX": stock_moe}
    if args.recipe:
        layers = {"floats": jg.moe} | {x: functools.partial(jg.moe, recipe=x) for x in args.recipe}
    runs = {name: Training(moe, args.experts) for name, moe in layers.items()}
    count = sum(x.size for x in jax.tree.leaves(next(iter(runs.values())).state.params))
    print(f"{len(data):,} bytes of text, {count:,} parameters, {args.experts} experts\n")
    train(runs, data, args.steps)
    return int(
        not (compare_with_floats(runs) if args.recipe else compare_with_stock(*runs.values()))
    )


if __name__ == "__main__":
    sys.exit(main())
