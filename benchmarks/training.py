"""Times training steps beside stock JAX: in 8 bits, over frozen int4 weights, and of a head."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg
from benchmarks import report
from benchmarks.groups import best_milliseconds

Function = Callable[..., Any]


class Entry(NamedTuple):
    fn: Function
    args: tuple[Any, ...]
    tolerance: float = 0  # By which each result may differ from the first entry's, in its norm.


def normal(*shape: int, dtype: str = "float32", seed: int = 0, scale: float = 1) -> jax.Array:
    return (jax.random.normal(jax.random.key(seed), shape) * scale).astype(dtype)


def weights(k: int, n: int, dtype: str = "float32", seed: int = 1) -> jax.Array:
    return normal(k, n, dtype=dtype, seed=seed, scale=k**-0.5)


def mlp() -> dict[str, Entry]:
    """1024 rows, 1024 to 2816 to 1024 in float32, with all gradients."""

    def stock(x: Any, w_in: Any, b_in: Any, w_out: Any, b_out: Any) -> Any:
        return jax.nn.gelu(x @ w_in + b_in) @ w_out + b_out

    def step(block: Function, dy: jax.Array, *args: jax.Array) -> Any:
        y, pull_back = jax.vjp(block, *args)
        return y, pull_back(dy)

    rows = normal(1024, 1024, seed=2), normal(1024, 1024)
    args = (*rows, weights(1024, 2816), normal(2816), weights(2816, 1024), normal(1024))
    entries = {"stock JAX": Entry(functools.partial(step, stock), args)}
    for recipe, tolerance in (
        (None, 1e-3),
        ("int8", 0.03),
        ("fp8", 0.12),
        ("fp8_block", 0.08),
        ("mxfp8", 0.08),
    ):
        block = functools.partial(jg.mlp, recipe=recipe)  # type: ignore[arg-type]
        entries[f"recipe={recipe}"] = Entry(functools.partial(step, block), args, tolerance)
    return entries


def lora() -> dict[str, Entry]:
    """256 rows through 24 frozen layers of 4096², with the gradients of adapters of rank 16."""

    def loss(matmul: Function, adapters: Any, frozen: Any, x: jax.Array) -> jax.Array:
        for (down, up), w in zip(adapters, frozen, strict=True):
            x += jnp.tanh(matmul(x, w) + x @ down @ up) / 8
        return jnp.square(x.astype(np.float32)).mean()

    def entry(matmul: Function, w: Any, tolerance: float) -> Entry:
        # Each layer has its own copy, so that none finds its weights in a cache.
        frozen = [jax.tree.map(jnp.copy, w) for _ in adapters]
        return Entry(jax.grad(functools.partial(loss, matmul)), (adapters, frozen, x), tolerance)

    adapters = [
        (weights(4096, 16, "bfloat16", i), weights(16, 4096, "bfloat16", i) / 8) for i in range(24)
    ]
    x, quantized = (
        normal(256, 4096, dtype="bfloat16"),
        jg.quantize(weights(4096, 4096), jnp.int4, block=32),
    )
    floats = quantized.dequantize().astype(jnp.bfloat16)
    return {
        "stock JAX, bfloat16": entry(jnp.matmul, floats, 0),
        "bfloat16": entry(jg.matmul, floats, 0.05),
        "int4 weights": entry(jg.matmul, jg.pack(quantized), 0.05),
        "int4 weights, int8 inputs": entry(
            jg.matmul, jg.pack(quantized, activations=jnp.int8), 0.05
        ),
    }


def head() -> dict[str, Entry]:
    """The mean loss of 8192 tokens of width 512 over 65536 words, with both gradients."""

    def stock(x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
        logits = x @ w
        return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]

    def step(losses: Function) -> Function:
        return jax.value_and_grad(lambda *args: losses(*args).mean(), (0, 1))

    args = (
        normal(8192, 512),
        weights(512, 65536),
        jax.random.randint(jax.random.key(2), (8192,), 0, 65536),
    )
    return {
        "stock JAX": Entry(step(stock), args),
        "cross_entropy": Entry(step(jg.cross_entropy), args, 1e-3),
    }


CASES = {case.__name__: case for case in (mlp, lora, head)}


def error_of(found: Any, expected: Any) -> float:
    """The greatest among the results, relative to the norm of each."""
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    wide = ((np.asarray(x, np.float32), np.asarray(y, np.float32)) for x, y in pairs)
    return float(np.max([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in wide]))


def table(entries: dict[str, Entry], seconds: float, first: str = "JAX") -> str:
    """`first` names the first entry, which the others are checked and timed against."""
    runs, cells, expected = [], [], None
    for name, (fn, args, tolerance) in entries.items():
        compiled = jax.jit(fn).lower(*args).compile()
        found = compiled(*args)
        expected = found if expected is None else expected
        if not (error := error_of(found, expected)) <= tolerance:
            raise SystemExit(f"{name} differs from {first} by {error:.2g}, and may by {tolerance}.")
        memory = compiled.memory_analysis()
        assert memory is not None
        cells.append((name, f"{memory.temp_size_in_bytes / 2**20:.0f}", f"{error:.1g}"))
        runs.append(
            functools.partial(lambda run, args: jax.block_until_ready(run(*args)), compiled, args)
        )
    times = best_milliseconds(list(runs), seconds)
    lines = [
        [name, f"{time:.0f}", f"{times[0] / time:.2f}", temporaries, error]
        for (name, temporaries, error), time in zip(cells, times, strict=True)
    ]
    return report.markdown([["", "ms", f"vs {first}", "temporaries, MiB", "difference"], *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--seconds", type=float, default=30, help="for each case, at least one round"
    )
    args = parser.parse_args()
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    print(f"{report.describe_machine(device)}, JAX {jax.__version__}")
    for name in args.cases:
        print(f"\n{CASES[name].__doc__}\n\n{table(CASES[name](), args.seconds)}", flush=True)


if __name__ == "__main__":
    main()
