"""A pair of gate and up arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gated:
    """Two weights, biases or pre-activations of a gated layer: `act(x @ gate) * (x @ up)`.

    It is a pytree, and the two arrays are read where they lie.

    >>> w = jg.Gated(gate=jnp.array([[1.0, -1.0]]), up=jnp.array([[3.0, 3.0]]))
    >>> jg.matmul(jnp.array([2.0]), w, activation="relu").tolist()
    [12.0, 0.0]
    """

    gate: Any
    up: Any


jax.export.register_pytree_node_serialization(
    Gated,
    serialized_name="jax_gemm.Gated",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
    from_children=lambda _, parts: Gated(*parts),
)


def split(value: Any) -> tuple[Any, ...]:
    """The parts of an argument: none, one or two."""
    if isinstance(value, Gated):
        return value.gate, value.up
    return () if value is None else (value,)


def join(parts: Sequence[jax.Array]) -> jax.Array | Gated:
    return parts[0] if len(parts) == 1 else Gated(*parts)
