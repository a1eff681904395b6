"""Reads the types of a jaxpr's variables and literals, which JAX calls its atoms."""

import math
from typing import cast

from jax_gemm._src.core.aliases import Atom, Aval
from jax_gemm._src.core.spec import typical_size


def type_of(atom: Atom) -> Aval:
    """The type of an atom that is known to be an array, and not a token or a ref."""
    return cast(Aval, atom.aval)


def elements(atom: Atom) -> int:
    return math.prod(map(typical_size, type_of(atom).shape))
