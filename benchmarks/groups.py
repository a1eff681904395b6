"""Shows that empty groups cost nothing, and what a good avg_m hint gains."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg
from benchmarks.cases import Array, Normal
from jax_gemm._src.backends import native

normal = Normal("float32")


def expected(x: Array, w: Array, sizes: Array) -> Array:
    y = np.zeros((len(x), w.shape[-1]))
    for g in np.flatnonzero(sizes):
        rows = slice(sizes[:g].sum(), sizes[: g + 1].sum())
        y[rows] = x[rows].astype(np.float64) @ w[g]
    return y


class Checked(NamedTuple):
    run: Callable[[], object]  # Calls the function once, and waits for it.
    temporary_bytes: int  # Those of XLA's buffers.


def checked(fn: Callable[..., jax.Array], args: list[jax.Array], wanted: Array) -> Checked:
    """Compiles `fn`, and raises unless it gives `wanted`."""
    compiled = jax.jit(fn).lower(*args).compile()
    np.testing.assert_allclose(compiled(*args), wanted, rtol=0, atol=1e-2)
    memory = compiled.memory_analysis()
    assert memory is not None
    return Checked(lambda: compiled(*args).block_until_ready(), memory.temp_size_in_bytes)


def best_milliseconds(runs: list[Callable[[], object]], seconds: float) -> list[float]:
    best = [float("inf")] * len(runs)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for i in np.random.default_rng().permutation(len(runs)):
            start = time.perf_counter()
            runs[i]()
            best[i] = min(best[i], 1e3 * (time.perf_counter() - start))
    return best


def empty_groups(seconds: float) -> None:
    counts, width = (8, 64, 640, 6400), 256
    x, experts = normal(4096, width), normal(8, width, width, fan_in=width)

    def dx(dy: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
        # The weights are square, so dy can stand in for x, whose value does not matter.
        _, pull = jax.vjp(lambda x: jg.ragged_dot(x, w, sizes), dy)
        gradient: jax.Array = pull(dy)[0]
        return gradient

    runs, scratch = [], []
    for count in counts:
        w, sizes = np.zeros((count, width, width), np.float32), np.zeros(count, np.int32)
        w[:: count // 8], sizes[:: count // 8] = experts, 512
        args = list(map(jnp.array, (x, w, sizes)))
        forward = checked(jg.ragged_dot, args, expected(x, w, sizes))
        backward = checked(dx, args, expected(x, w.mT, sizes))
        runs += [forward.run, backward.run]
        own_bytes = native.LIBRARIES["cpu"].module.scratch_bytes()
        scratch.append(max(forward.temporary_bytes, backward.temporary_bytes) + own_bytes)
    times = best_milliseconds(runs, seconds)
    print(f"4096 x {width} x {width} in 8 groups, among empty ones\n")
    print("| Groups | forward, ms | dx, ms | scratch, KiB |\n|--:|--:|--:|--:|")
    for i, count in enumerate(counts):
        print(f"| {count} | {times[2 * i]:.2f} | {times[2 * i + 1]:.2f} | {scratch[i] >> 10} |")


def hints(seconds: float) -> None:
    x, w, sizes = normal(1280, 2048), normal(8, 2048, 1024, fan_in=2048), np.full(8, 12, np.int32)
    args, wanted = list(map(jnp.array, (x, w, sizes))), expected(x, w, sizes)
    layers = {
        hint: functools.partial(jg.ragged_dot, config=jg.Config(avg_m=hint))
        for hint in (None, 12, 1000)
    }
    times = best_milliseconds([checked(fn, args, wanted).run for fn in layers.values()], seconds)
    print("\n8 groups of 12 rows x 2048 x 1024, in a buffer of 1280 rows\n")
    print("| avg_m | ms | speed-up | kernel |\n|--:|--:|--:|---|")
    for (hint, fn), ms in zip(layers.items(), times, strict=True):
        kernel = jg.explain(fn, *args)[0].kernel
        print(f"| {hint or 'unset'} | {ms:.2f} | {times[0] / ms:.2f} | {kernel} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.groups", description=__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="to time each table for")
    seconds = parser.parse_args().seconds
    empty_groups(seconds)
    hints(seconds)


if __name__ == "__main__":
    main()
