"""What is measured, its inputs, and the right answer."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, Any]

# Runs a case once, and waits for its results.
Run = Callable[[], Any]

SCAN_LENGTH = 1000


class Normal:
    """Draws the same arrays in every process."""

    def __init__(self, dtype: str) -> None:
        self._random, self._dtype = np.random.default_rng(0), _dtype(dtype)

    def __call__(self, *shape: int, fan_in: int = 1) -> Array:
        values = self._random.standard_normal(shape, np.float32) / np.float32(math.sqrt(fan_in))
        return values.astype(self._dtype)


@dataclasses.dataclass(frozen=True)
class Case:
    """`mlp` is K -> N -> K with every gradient, and `gpt2` reads M tokens."""

    name: str
    kind: Literal["matmul", "gelu", "mlp", "scan", "gpt2", "ragged", "ragged_grad", "moe"]
    m: int
    k: int = 0
    n: int = 0
    dtype: str = "float32"
    batch: tuple[int, ...] = ()
    transpose_b: bool = False

    @property
    def calls(self) -> int:
        """Times are reported per call."""
        return SCAN_LENGTH if self.kind == "scan" else 1

    @property
    def flops(self) -> int:
        products = 6 if self.kind == "mlp" else math.prod(self.batch)
        return 2 * self.m * self.k * self.n * products

    @property
    def weight_bytes(self) -> int:
        return self.k * self.n * math.prod(self.batch) * _dtype(self.dtype).itemsize

    def inputs(self) -> list[Array]:
        m, k, n, normal = self.m, self.k, self.n, Normal(self.dtype)
        if self.kind == "gpt2":
            return []
        x = normal(*self.batch, m, k)
        if self.kind == "scan":  # A permutation keeps the values from growing or vanishing.
            return [x, np.roll(np.eye(k, dtype=x.dtype), 3, 0)[::-1].copy()]
        w = normal(*self.batch, *((n, k) if self.transpose_b else (k, n)), fan_in=k)
        if self.kind == "mlp":
            return [x, w, normal(n), normal(n, k, fan_in=n), normal(k), normal(m, k)]
        return [x, w, normal(n)] if self.kind == "gelu" else [x, w]

    def evaluate(self, inputs: list[Array]) -> list[Array]:
        """The case in NumPy, in the inputs' own dtype."""
        x, w, *rest = inputs
        if self.kind == "scan":
            return [x @ np.linalg.matrix_power(w, SCAN_LENGTH)]
        z = x @ (w.T if self.transpose_b else w)
        if self.kind == "matmul":
            return [z]
        z += rest[0]
        t = _gelu_tanh(z)
        hidden = 0.5 * z * (1 + t)
        if self.kind == "gelu":
            return [hidden]
        _, w_out, b_out, dy = rest
        slope = 0.5 * (1 + t) + 0.5 * z * (1 - t * t) * 0.7978845608028654 * (1 + 0.134145 * z * z)
        dz = (dy @ w_out.T) * slope
        return [hidden @ w_out + b_out, dz @ w.T, x.T @ dz, dz.sum(0), hidden.T @ dy, dy.sum(0)]


def _dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def _gelu_tanh(z: Array) -> Any:
    return np.tanh(0.7978845608028654 * (z + 0.044715 * z * z * z))


def expected(case: Case) -> list[Array]:
    wide = np.float64 if case.dtype == "float32" else np.float32
    return case.evaluate([array.astype(wide) for array in case.inputs()])


def is_correct(case: Case, found: list[Array], wanted: list[Array]) -> bool:
    """Loose enough for a peer that rounds after each step; the tests hold us to more."""
    tolerance = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}[case.dtype]
    return len(found) == len(wanted) and all(
        a.shape == b.shape and np.max(abs(a - b)) <= tolerance * np.max(abs(b))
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
    Case("f32 512x768x3072 + bias + gelu", "gelu", 512, 768, 3072),
    Case("f32 MLP 512x768x3072, all gradients", "mlp", 512, 768, 3072),
    Case("f32 96 x (128x64x128)", "matmul", 128, 64, 128, batch=(96,)),
    *(case for rows in (1, 4, 16) for case in _few_rows("f32", "float32", rows)),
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
    Case("bf16 MLP 8192x4096x16384, all gradients", "mlp", 8192, 4096, 16384, "bfloat16"),
]
