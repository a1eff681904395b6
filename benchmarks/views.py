"""Shows what a leading dimension or a transposed view costs, against contiguous operands."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg
from benchmarks.cases import Normal
from benchmarks.groups import Checked, best_milliseconds, checked

SIZE, LD = 1024, 1100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()
    normal = Normal("float32")
    a, b = normal(SIZE, SIZE), normal(SIZE, SIZE, fan_in=SIZE)
    wanted = a.astype(np.float64) @ b

    def case(ld: int, *flips: bool) -> Checked:
        def product(*buffers: jax.Array) -> jax.Array:
            strides = ((1, ld) if flip else (ld, 1) for flip in flips)
            a, b = (jg.view(x, (SIZE, SIZE), s) for x, s in zip(buffers, strides, strict=True))
            return jg.gemm(a, b)

        stored = (x.T if flip else x for x, flip in zip((a, b), flips, strict=True))
        padded = [jnp.pad(x, ((0, 0), (0, ld - SIZE))).ravel() for x in stored]
        return checked(product, padded, wanted)

    cases = {
        "contiguous arrays": checked(jg.gemm, [jnp.array(a), jnp.array(b)], wanted),
        f"leading dimension {LD}": case(LD, False, False),
        "a transposed": case(SIZE, True, False),
        "b transposed": case(SIZE, False, True),
        f"both transposed, leading dimension {LD}": case(LD, True, True),
    }
    times = best_milliseconds([x.run for x in cases.values()], args.seconds)
    print("| Operands | ms | cost | XLA's temporaries, bytes |\n|---|--:|--:|--:|")
    for (name, (_, temporary)), time in zip(cases.items(), times, strict=True):
        print(f"| {name} | {time:.1f} | {time / times[0] - 1:+.0%} | {temporary} |")


if __name__ == "__main__":
    main()
