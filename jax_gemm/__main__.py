"""Shows what this machine has, then checks and times a layer beside stock JAX."""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg
from jax_gemm import _native

# Rows, K, N and dtype: one token and a batch of them, through GPT-2's wide layer.
_CASES = [(rows, 768, 3072, dtype) for dtype in ("float32", "bfloat16") for rows in (1, 512)]


def _describe_machine() -> None:
    print(
        f"jax_gemm {jg.__version__}, jax {jax.__version__}, device {jax.devices()[0].device_kind}"
    )
    cpu, cuda = (_native.LIBRARIES[name] for name in ("cpu", "cuda"))
    if cpu.module is None:
        print(f"CPU:  {cpu.problem}")
    else:
        supported = ", ".join(cpu.module.supported_isas())
        print(f"CPU:  {cpu.module.selected_isa()} kernels (this processor runs {supported})")
    if cuda.module is None:
        print(f"CUDA: {cuda.problem}")
    elif jax.default_backend() == "gpu":
        print(f"CUDA: built, with cuBLASLt {cuda.module.cublas_version()}")
    else:
        print("CUDA: built, but JAX sees no GPU")


def _ours(x: jax.Array, w: jax.Array, bias: jax.Array) -> jax.Array:
    return jg.matmul(x, w, bias, activation="gelu")


def _stock(x: jax.Array, w: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ w + bias)


def _is_accurate(args: list[jax.Array]) -> bool:
    """The accuracy test of docs/numerics.md."""
    with jax.default_matmul_precision("highest"):
        result = _ours(*args)
    y, x, w, bias = (np.asarray(array).astype(np.float64) for array in (result, *args))
    z = x @ w + bias
    exact = z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z * z * z))) / 2
    allowed = 16 * 2.0**-23 * (abs(x) @ abs(w) + abs(bias) + 1)
    allowed += float(jnp.finfo(result.dtype).eps) / 2 * abs(exact)
    if jax.default_backend() == "gpu" and result.dtype.itemsize == 2:
        allowed += 2.0**-10 * abs(z)
    return bool(np.all(abs(y - exact) < allowed))


def _best_times(functions: list[Callable[..., Any]], args: list[jax.Array]) -> list[float]:
    best = [float("inf")] * len(functions)
    for function in functions:
        function(*args).block_until_ready()
    deadline = time.perf_counter() + 1
    while time.perf_counter() < deadline:
        for i, function in enumerate(functions):
            start = time.perf_counter()
            function(*args).block_until_ready()
            best[i] = min(best[i], time.perf_counter() - start)
    return best


def main() -> int:
    argparse.ArgumentParser(prog="python -m jax_gemm", description=__doc__).parse_args()
    _describe_machine()
    random = np.random.default_rng(0)
    cases = [
        [jnp.asarray(random.standard_normal(s) * k**-0.25, dtype) for s in ((m, k), (k, n), (n,))]
        for m, k, n, dtype in _CASES
    ]
    # All checks come first, because NumPy's threads keep spinning for a while after a product.
    accurate = [_is_accurate(args) for args in cases]
    print(f"\n{'gelu(x @ w + b)':32}{'kernel':26}check  jax_gemm, ms  stock, ms  speed-up")
    for args, is_accurate in zip(cases, accurate, strict=True):
        (gemm,) = jg.explain(_ours, *args)
        ours, stock = _best_times([jax.jit(_ours), jax.jit(_stock)], args)
        print(
            f"{gemm.operands:32}{gemm.kernel:26}{'ok' if is_accurate else 'WRONG':5}"
            f"{ours * 1e3:14.3f}{stock * 1e3:11.3f}{stock / ours:9.2f}x",
            flush=True,
        )
    return 0 if all(accurate) else 1


if __name__ == "__main__":
    sys.exit(main())
