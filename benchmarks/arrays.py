"""A case's inputs as each library's own arrays, filled on the device."""

import math
from typing import Any

import numpy as np

from benchmarks.cases import Array, Case


def start_jax(device: str) -> Any:
    import jax

    jax.config.update("jax_platforms", device)
    return jax


def for_jax(case: Case) -> list[Any]:
    import jax
    import jax.numpy as jnp

    inputs = case.inputs(jax.jit(jnp.resize, static_argnums=1))
    return [jnp.asarray(array) for array in inputs]


def for_torch(case: Case, device: str) -> list[Any]:
    import torch

    def resize(values: Array, shape: tuple[int, ...]) -> Any:
        tensor = torch.tensor(values.astype(np.float32)).to(device, getattr(torch, case.dtype))
        size = math.prod(shape)
        return tensor.repeat(-(-size // len(values)))[:size].reshape(shape)

    return case.inputs(resize)
