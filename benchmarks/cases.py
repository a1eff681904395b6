"""What is measured, its inputs, and the right answer."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, Self, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# An array of whichever library runs a case. NumPy's, JAX's and PyTorch's have no common type.
Tensor: TypeAlias = Any

Kind = Literal["matmul", "gelu", "gated", "mlp", "scan", "gpt2", "ragged", "ragged_grad", "moe"]

# Starts a case once, and returns its results if it has any. A device may still be computing them.
Run = Callable[[], list[Tensor] | None]

# Repeats values to fill a shape, as np.resize does, in a peer's own kind of array.
Resize = Callable[[Array, tuple[int, ...]], Tensor]

SCAN_LENGTH = 1000

_TOLERANCES = {"float64": 1e-12, "complex64": 1e-4, "float32": 1e-4, "float16": 4e-3, "int8": 0}

# Primes, so that neither falls into step with an axis.
_PERIOD, _SAMPLE_STEP = 1_000_003, 509


class Normal:
    """Draws the same arrays in every process. Large ones repeat, so that a GPU can fill them."""

    def __init__(self, dtype: str, resize: Resize = np.resize) -> None:
        self._random, self._dtype, self._resize = np.random.default_rng(0), _dtype(dtype), resize

    def __call__(self, *shape: int, fan_in: int = 1) -> Tensor:
        values = self._random.standard_normal(min(math.prod(shape), _PERIOD), np.float32)
        if self._dtype.kind == "c":
            values = values + 1j * values[::-1]
        scale = 20 if self._dtype.itemsize == 1 else 1 / math.sqrt(fan_in)
        return self._resize((values * np.float32(scale)).astype(self._dtype), shape)


def sample(result: Tensor) -> Tensor:
    """The elements of a result that are checked."""
    return result.reshape(-1)[::_SAMPLE_STEP] if math.prod(result.shape) > 2**24 else result


@dataclasses.dataclass(frozen=True)
class Case:
    """One row of the report: a kind of computation on `[M, K] @ [K, N]`.

    `mlp` is two layers, K -> N -> K, with all their gradients. `gated` is SwiGLU. `gpt2` is the
    whole model reading M tokens.
    """

    name: str
    kind: Kind
    m: int
    k: int = 0
    n: int = 0
    dtype: str = "float32"
    batch: tuple[int, ...] = ()
    transpose_b: bool = False

    @property
    def calls(self) -> int:
        """The products in one run, by which its time is divided."""
        return SCAN_LENGTH if self.kind == "scan" else 1

    @property
    def tolerance(self) -> float:
        """Loose enough for a peer that rounds after each step; the tests hold us to more."""
        return _TOLERANCES.get(self.dtype, 3e-2)

    @property
    def flops(self) -> int:
        """The number of float32 operations that would take as long as the case's own."""
        products = {"mlp": 6, "gated": 2}.get(self.kind, math.prod(self.batch))
        width = {"float64": 2, "complex64": 4}.get(self.dtype, 1)
        return 2 * self.m * self.k * self.n * products * width

    @property
    def weight_bytes(self) -> int:
        return self.k * self.n * math.prod(self.batch) * _dtype(self.dtype).itemsize

    def shrunk(self) -> Self:
        """The case at a size that the host double computes in a moment."""
        return dataclasses.replace(self, m=min(self.m, 48), k=min(self.k, 64), n=min(self.n, 32))

    def inputs(self, resize: Resize = np.resize) -> list[Tensor]:
        """x and w, then the bias, the second weights, or for `mlp` b_in, w_out, b_out and dy."""
        m, k, n, normal = self.m, self.k, self.n, Normal(self.dtype, resize)
        if self.kind == "gpt2":
            return []
        x = normal(*self.batch, m, k)
        if self.kind == "scan":  # A permutation keeps the values from growing or vanishing.
            return [x, np.roll(np.eye(k, dtype=x.dtype), 3, 0)[::-1].copy()]
        w = normal(*self.batch, *((n, k) if self.transpose_b else (k, n)), fan_in=k)
        if self.kind == "mlp":
            return [x, w, normal(n), normal(n, k, fan_in=n), normal(k), normal(m, k)]
        if self.kind == "gated":
            return [x, w, normal(*w.shape, fan_in=k)]
        return [x, w, normal(n)] if self.kind == "gelu" else [x, w]

    def evaluate(self, inputs: list[Array]) -> list[Array]:
        """The case in NumPy, in the inputs' own dtype."""
        x, w, *rest = inputs
        if self.kind == "scan":
            return [x @ np.linalg.matrix_power(w, SCAN_LENGTH)]
        z = x @ (w.T if self.transpose_b else w)
        if self.kind == "matmul":
            return [z]
        if self.kind == "gated":
            (up,) = rest
            return [z / (1 + np.exp(-z)) * (x @ up)]
        bias, *second_layer = rest
        z += bias
        t = _gelu_tanh(z)
        hidden = 0.5 * z * (1 + t)
        if self.kind == "gelu":
            return [hidden]
        w_out, b_out, dy = second_layer
        slope = 0.5 * (1 + t) + 0.5 * z * (1 - t * t) * 0.7978845608028654 * (1 + 0.134145 * z * z)
        dz = (dy @ w_out.T) * slope
        return [hidden @ w_out + b_out, dz @ w.T, x.T @ dz, dz.sum(0), hidden.T @ dy, dy.sum(0)]


def _dtype(name: str) -> np.dtype[np.generic]:
    return np.dtype(getattr(ml_dtypes, name, name))


def _gelu_tanh(z: Array) -> Array:
    tanh: Array = np.tanh(0.7978845608028654 * (z + 0.044715 * z * z * z))
    return tanh


def comparable(result: Tensor) -> Array:
    array = np.asarray(result)
    return array if array.dtype.itemsize > 4 else array.astype(np.float32)


def expected(case: Case) -> list[Array]:
    wide = {"float32": np.float64, "float64": np.float64, "complex64": np.complex128}
    results = case.evaluate([x.astype(wide.get(case.dtype, np.float32)) for x in case.inputs()])
    return [sample(result) for result in results]


def is_correct(case: Case, found: list[Array], wanted: list[Array]) -> bool:
    return len(found) == len(wanted) and all(
        a.shape == b.shape and np.max(abs(a - b)) <= case.tolerance * np.max(abs(b))
        for a, b in zip(found, wanted, strict=True)
    )


def _few_rows(short: str, dtype: str, rows: int) -> list[Case]:
    return [
        Case(
            f"{short} {rows}x4096x4096 {layout}", "matmul", rows, 4096, 4096, dtype, (), transposed
        )
        for layout, transposed in (("[K,N]", False), ("[N,K]", True))
    ]


CPU = [
    Case("f32 1024^3", "matmul", 1024, 1024, 1024),
    Case("f32 2048^3", "matmul", 2048, 2048, 2048),
    Case("f64 1024^3", "matmul", 1024, 1024, 1024, "float64"),
    Case("complex64 512^3", "matmul", 512, 512, 512, "complex64"),
    Case("f32 512x768x3072 + bias + gelu", "gelu", 512, 768, 3072),
    Case("f32 MLP 512x768x3072, all gradients", "mlp", 512, 768, 3072),
    Case("f32 96 x (128x64x128)", "matmul", 128, 64, 128, batch=(96,)),
    *(case for rows in (1, 4, 8, 16) for case in _few_rows("f32", "float32", rows)),
    Case("bf16 1024^3", "matmul", 1024, 1024, 1024, "bfloat16"),
    Case("f16 1024^3", "matmul", 1024, 1024, 1024, "float16"),
    *_few_rows("bf16", "bfloat16", 1),
    *_few_rows("f16", "float16", 1),
    Case("GPT-2 decode step", "gpt2", 1),
    Case("GPT-2 128-token prefill", "gpt2", 128),
    Case("f32 8x8x8 inside scan", "scan", 8, 8, 8),
]

GPU = [
    Case("bf16 8192^3", "matmul", 8192, 8192, 8192, "bfloat16"),
    Case("bf16 8192x4096x16384 + bias + gelu", "gelu", 8192, 4096, 16384, "bfloat16"),
    Case("bf16 8192x4096x14336, gated silu", "gated", 8192, 4096, 14336, "bfloat16"),
    Case("bf16 MLP 8192x4096x16384, all gradients", "mlp", 8192, 4096, 16384, "bfloat16"),
    Case("fp8 8192^3", "matmul", 8192, 8192, 8192, "float8_e4m3fn", transpose_b=True),
    Case("int8 8192^3", "matmul", 8192, 8192, 8192, "int8", transpose_b=True),
]
