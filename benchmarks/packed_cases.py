"""The cases whose weights are constant, so that every library may prepare them beforehand."""

import dataclasses
from typing import Literal

import numpy as np

from benchmarks.cases import Array, Case, Normal, Resize, Tensor

INT4_BLOCK = 32

Weights = Literal["floats", "exact", "dynamic", "int8", "int4", "dynamic_int4"]


@dataclasses.dataclass(frozen=True)
class PackedCase(Case):
    """`weights` says how they are stored and multiplied.

    With `int8` and `int4` only the weights are quantised. `dynamic` quantises the rows of x too,
    and `dynamic_int4` does so in the blocks of int4 weights with 16-bit scales. `exact` multiplies
    int8 by int8 to int32. In GPT-2, `dynamic` holds for the blocks, and the head has int8 weights
    and float inputs.
    """

    weights: Weights = "floats"

    @property
    def tolerance(self) -> float:
        if self.is_dynamic:
            return 4e-2
        return 0 if self.weights == "exact" else super().tolerance

    @property
    def is_dynamic(self) -> bool:
        return self.weights in ("dynamic", "dynamic_int4")

    @property
    def is_int4(self) -> bool:
        return self.weights in ("int4", "dynamic_int4")

    def inputs(self, resize: Resize = np.resize) -> list[Tensor]:
        """x, w, and for quantised weights their scales, `[blocks, N]`."""
        if self.weights == "floats" or self.kind == "gpt2":
            return super().inputs(resize)
        random, most = np.random.default_rng(0), 7 if self.is_int4 else 127
        w = random.integers(-most, most + 1, (self.k, self.n), np.int8)
        if self.weights == "exact":
            return [random.integers(-128, 128, (self.m, self.k), np.int8), w]
        blocks = self.k // INT4_BLOCK if self.is_int4 else 1
        scale = random.uniform(1e-4, 2e-4, (blocks, self.n)).astype(np.float32)
        if self.weights == "dynamic_int4":
            scale = scale.astype(np.float16).astype(np.float32)
        return [Normal(self.dtype)(self.m, self.k), w, scale]

    def evaluate(self, inputs: list[Array]) -> list[Array]:
        x, w, *scales = inputs
        for scale in scales:
            w = w * scale.repeat(self.k // len(scale), 0)
        return [x @ w]


def _square(name: str, rows: int, weights: Weights, dtype: str = "float32") -> PackedCase:
    return PackedCase(
        f"{name} {rows}x4096x4096", "matmul", rows, 4096, 4096, dtype, weights=weights
    )


def _from_memory(name: str, weights: Weights) -> PackedCase:
    """One row, and weights that outgrow the caches as a language model's do."""
    return PackedCase(f"{name} 1x4096x32768", "matmul", 1, 4096, 32768, weights=weights)


_MODELS: tuple[tuple[str, Weights], ...] = (("packed", "floats"), ("int8", "dynamic"))

CPU = [
    *(_square("packed f32", rows, "floats") for rows in (1, 4, 16)),
    _square("packed bf16", 1, "floats", "bfloat16"),
    _square("packed int8 weights", 1, "int8"),
    _square("packed int4 weights", 1, "int4"),
    *(_square("packed dynamic int8", rows, "dynamic") for rows in (1, 16, 512)),
    *(_square("packed dynamic int4", rows, "dynamic_int4") for rows in (1, 16, 512)),
    _from_memory("packed dynamic int8", "dynamic"),
    _from_memory("packed dynamic int4", "dynamic_int4"),
    PackedCase("packed int8 to int32 1024^3", "matmul", 1024, 1024, 1024, weights="exact"),
    *(
        PackedCase(f"{name} GPT-2 {step}", "gpt2", tokens, weights=weights)
        for name, weights in _MODELS
        for step, tokens in (("decode step", 1), ("128-token prefill", 128))
    ),
]
