"""Times a sharded MLP training step beside stock JAX on host devices, and shows its memory."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType

import jax_gemm as jg
from benchmarks import cases
from benchmarks.groups import best_milliseconds

CASE = cases.Case("MLP", "mlp", 1024, 768, 3072)
COUNTS = (1, 2, 4, 8)

# Those of x, w_in, b_in, w_out and b_out, and then of the hidden layer.
LAYOUTS = {
    "data": (P("d"), P(), P(), P(), P(), P("d")),
    "tensor": (P(), P(None, "d"), P("d"), P("d"), P(), P(None, "d")),
    "fully sharded": (P("d"), P("d"), P(), P(None, "d"), P(), P("d")),
}


def stock(hidden: Any, *args: Any, out_sharding: Any) -> Any:
    x, w_in, b_in, w_out, b_out = args
    h = jax.nn.gelu(jnp.matmul(x, w_in, out_sharding=hidden) + b_in)
    return jnp.matmul(h, w_out, out_sharding=out_sharding) + b_out


def prepare(
    mlp: Any, specs: list[Any], wanted: list[cases.Array]
) -> tuple[Callable[[], Any], float]:
    """A function that runs the step once, and the MiB that it needs on each device."""

    def step(*args: Any) -> list[Any]:
        y, pull = jax.vjp(mlp, *args[:-1])
        return [y, *pull(args[-1])]

    args = jax.device_put(CASE.inputs(), [*specs, specs[0]])
    compiled = jax.jit(step, out_shardings=[specs[0], *specs]).lower(*args).compile()
    if not cases.is_correct(CASE, list(map(np.asarray, compiled(*args))), wanted):
        raise AssertionError("wrong result")
    memory: Any = compiled.memory_analysis()
    size = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return lambda: jax.block_until_ready(compiled(*args)), size / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharded", description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="to time each row for")
    parser.add_argument("--explicit", action="store_true", help="use explicit axes, not auto ones")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", max(COUNTS))
    wanted = cases.expected(CASE)
    print("| Layout | Devices | jax_gemm, ms | JAX, ms | vs JAX | jax_gemm, MiB | JAX, MiB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for i, (name, (*specs, hidden)) in enumerate(LAYOUTS.items()):
        for count in COUNTS[i > 0 :]:
            kind = AxisType.Explicit if args.explicit else AxisType.Auto
            out, inner = (specs[0], hidden) if args.explicit else (None, None)
            mlps = (
                functools.partial(jg.mlp, out_sharding=out, config=jg.Config("cpu")),
                functools.partial(stock, inner, out_sharding=out),
            )
            with jax.set_mesh(
                jax.make_mesh((count,), ("d",), (kind,), devices=jax.devices("cpu")[:count])
            ):
                runs, sizes = zip(*(prepare(mlp, specs, wanted) for mlp in mlps), strict=True)
                ours, theirs = best_milliseconds(list(runs), args.seconds)
            cells = (
                f"{ours:.0f} | {theirs:.0f} | {theirs / ours:.2f} | {sizes[0]:.0f} | {sizes[1]:.0f}"
            )
            print(f"| {name if count > 1 else 'none'} | {count} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
