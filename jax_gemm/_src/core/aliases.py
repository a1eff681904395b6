"""Names for the types that the whole package passes around."""

from collections.abc import Hashable, Mapping
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

DType: TypeAlias = np.dtype[Any]
NumpyArray: TypeAlias = np.ndarray[Any, Any]

# While a program is exported, a size may be symbolic. It then supports an integer's arithmetic.
Size: TypeAlias = int
Shape: TypeAlias = tuple[Size, ...]

# What `jax.typeof` gives for an array: its shape, dtype and sharding.
Aval: TypeAlias = jax.core.ShapedArray

# A precision as `lax.dot_general` resolves it.
Precision: TypeAlias = (
    tuple[lax.Precision, lax.Precision] | lax.DotAlgorithm | lax.DotAlgorithmPreset | None
)

Mesh: TypeAlias = jax.sharding.Mesh | jax.sharding.AbstractMesh
MeshAxis: TypeAlias = Hashable
MeshShape: TypeAlias = Mapping[MeshAxis, int]
# The mesh axes that split one axis of an array, outermost first.
Split: TypeAlias = tuple[MeshAxis, ...]

Equation: TypeAlias = JaxprEqn
Atom: TypeAlias = Var | Literal

# Where JAX's own interface takes or returns any nest of containers.
PyTree: TypeAlias = Any


class Shaped(Protocol):
    """An array, its type, or one of our operands that stands for an array."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def ndim(self) -> int: ...


class AxisData(Protocol):
    """What `vmap` tells a batching rule about the mapped axis."""

    @property
    def size(self) -> Size: ...

    @property
    def spmd_name(self) -> Split | None: ...

    @property
    def explicit_mesh_axis(self) -> Split | None: ...
