"""Looks for cliffs: times random products beside stock JAX, then ever larger cubes."""

import argparse
import dataclasses
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg
from benchmarks.cases import Case, Normal, is_correct

DTYPES = ("float32", "bfloat16", "float16", "float64")
MAX_SIZE, MAX_BATCH = 4096, 32
MIN_WORK = 4_000_000
# A batch is no larger than the largest single product.
MAX_WORK, MAX_ELEMENTS = MAX_SIZE**3, MAX_SIZE**2
CUBES = (1024, 1291, 1536, 1801, 2048, 2207)
CHECKED_ROWS = 5


@dataclasses.dataclass(frozen=True)
class Product:
    m: int
    k: int
    n: int
    dtype: str = "float32"
    batch: tuple[int, ...] = ()
    transpose_a: bool = False
    transpose_b: bool = False

    @property
    def work(self) -> int:
        return math.prod(self.batch) * self.m * self.k * self.n

    def __str__(self) -> str:
        a, b = ("[K,M]" if self.transpose_a else "[M,K]", "[N,K]" if self.transpose_b else "[K,N]")
        batch = "".join(f"{size} x " for size in self.batch)
        return f"{self.dtype} {batch}{self.m}x{self.k}x{self.n} {a} {b}"


class Timing(NamedTuple):
    speedup: float
    seconds: float
    product: Product


def random_products(seed: int) -> Iterator[Product]:
    random = np.random.default_rng(seed)

    def size(least: int, most: int) -> int:
        return round(math.exp(random.uniform(math.log(least), math.log(most))))

    while True:
        m, k, n = (size(1, MAX_SIZE) for _ in range(3))
        is_batched, transpose_a, transpose_b = map(bool, random.integers(2, size=3))
        batch = (size(2, MAX_BATCH),) if is_batched else ()
        product = Product(m, k, n, str(random.choice(DTYPES)), batch, transpose_a, transpose_b)
        elements = math.prod(batch) * max(m * k, k * n, m * n)
        if MIN_WORK <= product.work <= MAX_WORK and elements <= MAX_ELEMENTS:
            yield product


def checked_runs(p: Product) -> list[Callable[[], jax.Array]]:
    """Returns our run and then stock JAX's, and exits if either gives a wrong result."""
    normal, rank = Normal(p.dtype), len(p.batch)
    a, b = normal(*p.batch, p.m, p.k), normal(*p.batch, p.k, p.n, fan_in=p.k)
    rows = np.linspace(0, p.m - 1, CHECKED_ROWS).astype(int)
    wanted = np.einsum("...mk,...kn->...mn", a[..., rows, :].astype(float), b.astype(float))
    stored = [
        jnp.array(x.mT if flip else x) for x, flip in ((a, p.transpose_a), (b, p.transpose_b))
    ]
    batch = tuple(range(rank))
    numbers = (((rank + (not p.transpose_a),), (rank + p.transpose_b,)), (batch, batch))
    runs: list[Callable[[], jax.Array]] = []
    ours = functools.partial(jg.dot_general, config=jg.Config(backend="cpu"))
    for dot in (ours, jax.lax.dot_general):
        run = functools.partial(jax.jit(functools.partial(dot, dimension_numbers=numbers)), *stored)
        found = np.asarray(run())[..., rows, :].astype(float)
        if not is_correct(Case("", "matmul", p.m, dtype=p.dtype), [found], [wanted]):
            sys.exit(f"{dot} is wrong for {p}")
        runs.append(run)
    return runs


def best_seconds(runs: list[Callable[[], jax.Array]], seconds: float) -> list[float]:
    """They take turns, at least three each. One turn is two calls, to refill the caches."""
    best, rounds, deadline = [math.inf] * len(runs), 0, time.perf_counter() + seconds
    while rounds < 3 or time.perf_counter() < deadline:
        for i, run in enumerate(runs):
            for _ in range(2):
                start = time.perf_counter()
                run().block_until_ready()
                best[i] = min(best[i], time.perf_counter() - start)
        rounds += 1
    return best


def print_random_products(seed: int, count: int, seconds: float, worst: int) -> None:
    timings = []
    for _, product in zip(range(count), random_products(seed), strict=False):
        ours, stock = best_seconds(checked_runs(product), seconds)
        timings.append(Timing(stock / ours, ours, product))
    timings.sort(key=lambda timing: timing.speedup)
    print(
        "| dtype | problems | geometric mean vs JAX | lowest | below 0.9 |\n|---|--:|--:|--:|--:|"
    )
    for dtype in (*DTYPES, "all"):
        if ratios := [x.speedup for x in timings if dtype in (x.product.dtype, "all")]:
            mean, slow = statistics.geometric_mean(ratios), sum(ratio < 0.9 for ratio in ratios)
            print(f"| {dtype} | {len(ratios)} | {mean:.2f} | {ratios[0]:.2f} | {slow} |")
    print("\n| The lowest | ms | vs JAX |\n|---|--:|--:|")
    for timing in timings[:worst]:
        print(f"| {timing.product} | {timing.seconds * 1e3:#.3g} | {timing.speedup:.2f} |")


def print_cubes(seconds: float) -> None:
    cubes = [Product(size, size, size) for size in CUBES]
    times = best_seconds([checked_runs(cube)[0] for cube in cubes], seconds)
    print("\n| float32 cube | work | GFLOP/s |\n|--:|--:|--:|")
    for cube, best in zip(cubes, times, strict=True):
        print(f"| {cube.m} | {cube.work / cubes[0].work:.1f} | {2e-9 * cube.work / best:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each random product")
    parser.add_argument("--worst", type=int, default=5, help="how many of those to list")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    print_random_products(args.seed, args.count, args.seconds, args.worst)
    print_cubes(10 * args.seconds)


if __name__ == "__main__":
    main()
