"""What `QArray`, `Packed` and `Requantize` have in common."""

import functools
import json
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemm._src.core.dtypes import describe
from jax_gemm._src.operands.counts import integers, is_concrete, to_int32


class Record:
    """An immutable pytree whose constructor checks its arguments.

    JAX also builds pytrees of types, shardings and axes, so unflattening checks nothing.
    """

    LEAVES: ClassVar[tuple[str, ...]]
    STATIC: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys_class(cls)
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"jax_gemm.{cls.__name__}",
            serialize_auxdata=lambda static: json.dumps(static, default=str).encode(),
            deserialize_auxdata=lambda text: cls._static_from_json(json.loads(text)),
        )

    @classmethod
    def _static_from_json(cls, fields: Any) -> tuple[Any, ...]:
        return ()

    def _set(self, **fields: Any) -> None:
        vars(self).update(fields)

    @classmethod
    def unchecked(cls, *fields: Any) -> Self:
        record = object.__new__(cls)
        vars(record).update(zip(cls.LEAVES + cls.STATIC, fields, strict=True))
        return record

    def tree_flatten(self) -> tuple[Any, Any]:
        fields = vars(self)
        return [fields[name] for name in self.LEAVES], tuple(fields[name] for name in self.STATIC)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        leaves, static = self.tree_flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, self.LEAVES), leaves, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> Self:
        return cls.unchecked(*leaves, *static)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable.")

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


def check_range(caller: str, name: str, value: Any, lo: int, hi: int) -> jax.Array:
    """Integers as int32. Concrete ones must lie in the range, and traced ones are clamped to it."""
    if getattr(value, "dtype", None) in (jnp.int4, jnp.uint4):
        value = value.astype(np.int8)
    value = integers(caller, name, value)
    if not is_concrete(value):
        return jnp.clip(to_int32(value), lo, hi)
    found = np.asarray(value)
    if found.size and not lo <= int(found.min()) <= int(found.max()) <= hi:
        raise ValueError(
            f"{caller}: {describe(name, value)} must lie in [{lo}, {hi}], but spans {found.min()} "
            f"to {found.max()}."
        )
    return jnp.asarray(value.astype(np.int32))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def without_derivative(caller: str, x: Any) -> Any:
    """The identity. Without it, a derivative through integers would be a silent zero."""
    return x


@without_derivative.defjvp
def _refuse(caller: str, primals: Any, tangents: Any) -> Any:
    raise TypeError(
        f"jax_gemm.{caller} has no derivative. Train on the floats, or pass it "
        "jax.lax.stop_gradient of them."
    )
