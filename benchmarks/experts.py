"""Times a whole mixture-of-experts layer, forward and with all gradients, and shows its memory.

The peer is the same layer on `jg.ragged_dot`, with a copy of the sorted tokens, which is how
release 0.1.0 computed it. Stock JAX's `ragged_dot` multiplies every row by every expert, and is far
slower.
"""

import argparse
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg
from benchmarks import report
from benchmarks.training import Entry, Function, normal, table


class Shape(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    width: int
    hidden: int
    dtype: str

    def __str__(self) -> str:
        return (
            f"{self.tokens} tokens, top {self.top_k} of {self.experts} gated experts, "
            f"{self.width} to {self.hidden} to {self.width}, {self.dtype}"
        )


CPU_SHAPES = (
    Shape(4096, 8, 64, 1024, 128, "float32"),
    Shape(2048, 2, 8, 512, 1024, "bfloat16"),
    Shape(2048, 1, 8, 256, 1024, "float32"),
)
GPU_SHAPE = Shape(16384, 4, 64, 2560, 1280, "bfloat16")


def on_copies(
    x: jax.Array,
    w_in: jg.Gated,
    w_out: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    **options: Any,
) -> jax.Array:
    order = jnp.argsort(ids.ravel(), stable=True)
    sizes = jnp.bincount(ids.ravel(), length=len(w_out))

    def permuted(rows: jax.Array, by: jax.Array) -> jax.Array:
        return rows.at[by].get(unique_indices=True, mode="promise_in_bounds")

    rows = permuted(jnp.repeat(x, ids.shape[1], 0), order)
    hidden = jg.ragged_dot(rows, w_in, sizes, activation="silu", **options)
    y = permuted(jg.ragged_dot(hidden, w_out, sizes, **options), jnp.argsort(order))
    return (y.reshape(*ids.shape, -1) * weights[..., None]).sum(1).astype(x.dtype)


def arguments(shape: Shape) -> tuple[Any, ...]:
    """Those of `jg.moe`. Each token has distinct experts, drawn evenly."""
    tokens, top_k, experts, width, hidden, dtype = shape

    def matrices(k: int, n: int, seed: int) -> jax.Array:
        return normal(experts, k, n, dtype=dtype, seed=seed, scale=k**-0.5)

    ids = np.random.default_rng(0).random((tokens, experts)).argsort()[:, :top_k]
    w_in = jg.Gated(matrices(width, hidden, 1), matrices(width, hidden, 2))
    weights = jax.nn.softmax(normal(tokens, top_k, seed=4))
    return (
        normal(tokens, width, dtype=dtype),
        w_in,
        matrices(hidden, width, 3),
        jnp.array(ids),
        weights,
    )


def with_gradients(layer: Function, *args: Any) -> Any:
    """The tokens serve as the cotangent too."""
    x, w_in, w_out, ids, weights = args
    y, pull_back = jax.vjp(lambda *a: layer(*a[:3], ids, a[3]), x, w_in, w_out, weights)
    return y, pull_back(x)


PASSES: dict[str, Function] = {"forward": operator.call, "with gradients": with_gradients}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="for each table")
    seconds = parser.parse_args().seconds
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    print(f"{report.describe_machine(device)}, JAX {jax.__version__}")
    for shape in CPU_SHAPES if device == "cpu" else (GPU_SHAPE,):
        args, tolerance = arguments(shape), 1e-5 if shape.dtype == "float32" else 0.02
        for title, run in PASSES.items():
            layers: dict[str, Function] = {"sorted copies": on_copies, "jg.moe": jg.moe}
            entries = {
                k: Entry(functools.partial(run, f), args, tolerance) for k, f in layers.items()
            }
            print(f"\n{shape}, {title}\n\n{table(entries, seconds, 'copies')}", flush=True)


if __name__ == "__main__":
    main()
