"""Times a sharded MLP training step beside stock JAX on host devices, and shows its memory."""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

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


class Layout(NamedTuple):
    """How the MLP is split. Its result and that result's gradient are split like x."""

    x: P
    w_in: P
    b_in: P
    w_out: P
    b_out: P
    hidden: P


LAYOUTS = {
    "data": Layout(P("d"), P(), P(), P(), P(), P("d")),
    "tensor": Layout(P(), P(None, "d"), P("d"), P("d"), P(), P(None, "d")),
    "fully sharded": Layout(P("d"), P("d"), P(), P(None, "d"), P(), P("d")),
}


class Step(NamedTuple):
    run: Callable[[], object]  # Runs the step once, and waits for it.
    mebibytes: float  # What it needs on each device.


def stock(hidden: P | None, *args: jax.Array, out_sharding: P | None) -> jax.Array:
    x, w_in, b_in, w_out, b_out = args
    h = jax.nn.gelu(jnp.matmul(x, w_in, out_sharding=hidden) + b_in)
    return jnp.matmul(h, w_out, out_sharding=out_sharding) + b_out


def prepare(mlp: Callable[..., jax.Array], layout: Layout, wanted: list[cases.Array]) -> Step:
    """Compiles the MLP with all of its gradients, and raises unless they are `wanted`."""

    def step(*args: jax.Array) -> list[jax.Array]:
        *primals, dy = args
        y, pull = jax.vjp(mlp, *primals)
        return [y, *pull(dy)]

    specs = [layout.x, layout.w_in, layout.b_in, layout.w_out, layout.b_out]
    args = jax.device_put(CASE.inputs(), [*specs, layout.x])
    compiled = jax.jit(step, out_shardings=[layout.x, *specs]).lower(*args).compile()
    if not cases.is_correct(CASE, list(map(np.asarray, compiled(*args))), wanted):
        raise AssertionError("wrong result")
    memory = compiled.memory_analysis()
    assert memory is not None
    size = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return Step(lambda: jax.block_until_ready(compiled(*args)), size / 2**20)


def compare(
    layout: Layout, count: int, explicit: bool, wanted: list[cases.Array], seconds: float
) -> str:
    """The table's cells for one layout on `count` devices."""
    kind = AxisType.Explicit if explicit else AxisType.Auto
    out, hidden = (layout.x, layout.hidden) if explicit else (None, None)
    our_mlp = functools.partial(jg.mlp, out_sharding=out, config=jg.Config("cpu"))
    stock_mlp = functools.partial(stock, hidden, out_sharding=out)
    with jax.set_mesh(jax.make_mesh((count,), ("d",), (kind,), devices=jax.devices("cpu")[:count])):
        ours, theirs = prepare(our_mlp, layout, wanted), prepare(stock_mlp, layout, wanted)
        our_time, their_time = best_milliseconds([ours.run, theirs.run], seconds)
    times = f"{our_time:.0f} | {their_time:.0f} | {their_time / our_time:.2f}"
    return f"{times} | {ours.mebibytes:.0f} | {theirs.mebibytes:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharded", description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="to time each row for")
    parser.add_argument("--explicit", action="store_true", help="use explicit axes, not auto ones")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", max(COUNTS))
    wanted = cases.expected(CASE)
    print("| Layout | Devices | jax_gemm, ms | JAX, ms | vs JAX | jax_gemm, MiB | JAX, MiB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for i, (name, layout) in enumerate(LAYOUTS.items()):
        # On one device all layouts are the same, so only the first is timed there.
        for count in COUNTS if i == 0 else COUNTS[1:]:
            cells = compare(layout, count, args.explicit, wanted, args.seconds)
            print(f"| {name if count > 1 else 'none'} | {count} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
