"""What `QArray`, `Packed`, `View` and `Requantize` have in common."""

import functools
import json
import operator
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import jax

from jax_gemm._src.core.aliases import PyTree


class Record:
    """An immutable pytree whose constructor checks its arguments.

    JAX also builds pytrees of types, shardings and axes, so unflattening checks nothing.
    `jax.tree_util.register_dataclass` cannot do that, for it unflattens through the constructor.
    Nor can a released class change over to it: JAX then crashes on the class's pickled tree
    structures. A new pytree without checks should use it, as `Gated` does.
    """

    LEAVES: ClassVar[tuple[str, ...]]
    STATIC: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        # `jit` flattens its arguments in every call. This way it runs no Python for ours.
        jax.tree_util.register_pytree_with_keys(
            cls, cls.tree_flatten_with_keys, cls.tree_unflatten, operator.attrgetter("_flattened")
        )
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"jax_gemm.{cls.__name__}",
            serialize_auxdata=lambda static: json.dumps(static, default=str).encode(),
            deserialize_auxdata=lambda text: cls._static_from_json(json.loads(text)),
        )

    @classmethod
    def _static_from_json(cls, fields: list[Any]) -> tuple[object, ...]:
        return ()

    def _leaf_names(self) -> tuple[str, ...]:
        """A class that has gained leaves keeps them out of the structures that it had before."""
        return self.LEAVES

    def _static(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in self.STATIC)

    def _set(self, **fields: object) -> None:
        vars(self).update(fields)

    @classmethod
    def unchecked(cls, *fields: object) -> Self:
        record = object.__new__(cls)
        vars(record).update(zip(cls.LEAVES + cls.STATIC, fields, strict=True))
        return record

    def tree_flatten(self) -> tuple[list[PyTree], tuple[object, ...]]:
        return [getattr(self, name) for name in self._leaf_names()], self._static()

    @functools.cached_property
    def _flattened(self) -> tuple[list[PyTree], tuple[object, ...]]:
        return self.tree_flatten()

    def __getstate__(self) -> dict[str, object]:
        """Its fields."""
        return {name: value for name, value in vars(self).items() if name != "_flattened"}

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], tuple[object, ...]]:
        leaves, static = self.tree_flatten()
        keys = map(jax.tree_util.GetAttrKey, self._leaf_names())
        return list(zip(keys, leaves, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: tuple[object, ...], leaves: Iterable[PyTree]) -> Self:
        return cls.unchecked(*leaves, *static)

    def __getitem__(self, index: object) -> Self:
        """An NNX layer reads its parameter as `variable[...]`."""
        if index is not Ellipsis:
            raise TypeError(
                f"A {type(self).__name__} cannot be indexed. Index its leaves with jax.tree.map."
            )
        return self

    __iter__ = None  # Otherwise Python would iterate through `__getitem__`.

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable.")

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.__getstate__().items())
        return f"{type(self).__name__}({fields})"
