"""A case's inputs as each library's own arrays, filled on the device."""

import math
from typing import Any

from benchmarks.cases import Array, Case, comparable


def start_jax(device: str) -> Any:
    import jax

    jax.config.update("jax_platforms", device)
    jax.config.update("jax_enable_x64", False)  # The case before may have needed it.
    return jax


def for_jax(case: Case) -> list[Any]:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", case.dtype == "float64")
    inputs = case.inputs(jax.jit(jnp.resize, static_argnums=1))
    return [jnp.asarray(array) for array in inputs]


def for_torch(case: Case, device: str) -> list[Any]:
    import torch

    def resize(values: Array, shape: tuple[int, ...]) -> Any:
        tensor = torch.tensor(comparable(values)).to(device, getattr(torch, case.dtype))
        size = math.prod(shape)
        return tensor.repeat(-(-size // len(values)))[:size].reshape(shape)

    return case.inputs(resize)
