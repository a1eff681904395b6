"""Compiles a training step of DeepSeek-V3's expert layer for many host devices, and runs nothing.

It prints what each device sends, from the collectives of the compiled program, and the memory that
XLA plans for it. The tokens and the experts share one mesh axis.
"""

import argparse
import collections
import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp

import jax_gemm as jg
from benchmarks import report

EXPERTS, TOP_K, WIDTH, HIDDEN, DTYPE = 256, 8, 7168, 2048, "bfloat16"

_COLLECTIVE = re.compile(r"= (\(.*?\)|\S+) (all-gather|all-reduce|all-to-all|reduce-scatter)\(")
_ARRAY = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")


def step(options: dict[str, Any], experts: Any, x: jax.Array, ids: Any, weights: Any) -> Any:
    """Gradient descent on the experts. It also returns the gradients that earlier layers need."""

    def loss(experts: Any, x: jax.Array, weights: jax.Array) -> jax.Array:
        y = jg.moe(x, experts[0], experts[1], ids, weights, **options)
        return jnp.square(y.astype("float32")).mean()

    gradients, *others = jax.grad(loss, (0, 1, 2))(experts, x, weights)
    return jax.tree.map(lambda w, g: w - 0.01 * g, experts, gradients), others


def sent_bytes(program: str, devices: int) -> int:
    """What one device sends to the others, with the best algorithm for each collective."""
    results: collections.Counter[str] = collections.Counter()
    for arrays, kind in _COLLECTIVE.findall(program):
        for bits, shape in _ARRAY.findall(arrays):
            results[kind] += int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
    whole = {"all-gather": 1, "all-to-all": 1, "all-reduce": 2, "reduce-scatter": devices}
    return sum(whole[kind] * size for kind, size in results.items()) * (devices - 1) // devices


def measure(devices: int, tokens: int, **options: Any) -> tuple[int, int, str]:
    """The bytes that a device sends, those of its temporaries, and the dispatch."""
    mesh = jax.make_mesh((devices,), ("e",), devices=jax.devices("cpu")[:devices])

    def array(*shape: int, dtype: str = DTYPE) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P("e")))

    w_in, choices = array(EXPERTS, WIDTH, HIDDEN), (devices * tokens, TOP_K)
    experts = jg.Gated(w_in, w_in), array(EXPERTS, HIDDEN, WIDTH)
    routing = array(*choices, dtype="int32"), array(*choices, dtype="float32")
    args, run = (
        (experts, array(devices * tokens, WIDTH), *routing),
        functools.partial(step, options),
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(run, donate_argnums=0).lower(*args).compile()
        dispatch = jg.explain(run, *args).dispatches[0].split("'")[1]
    memory = compiled.memory_analysis()
    assert memory is not None
    return sent_bytes(compiled.as_text() or "", devices), memory.temp_size_in_bytes, dispatch


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[8, 64, 256])
    parser.add_argument("--tokens", type=int, default=4096, help="on each device")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", max(args.devices))
    print(
        f"JAX {jax.__version__}. Each cell has the GiB that one device sends / its temporaries.\n"
    )
    rows = [["dispatch", "capacity_factor", *(f"{count} devices" for count in args.devices)]]
    for factor in (1.25, None):
        for dispatch in ("all_to_all", "gather", None):
            rows.append([str(dispatch), str(factor)])
            for count in args.devices:
                sent, memory, taken = measure(
                    count, args.tokens, dispatch=dispatch, capacity_factor=factor
                )
                rows[-1].append(f"{sent / 2**30:.1f} / {memory / 2**30:.1f}" if dispatch else taken)
    print(report.markdown(rows))


if __name__ == "__main__":
    main()
