"""Makes XLA run a program with a large CPU call asynchronously.

XLA runs a CPU program on the caller's thread if it counts fewer than 1000 operations in it, and it
counts none for a custom call. So a large call waits for a token, which comes from a little
arithmetic that XLA counts in full but computes only one element of. XLA merges the copies of this
ballast in a program. Its one byte is dead before the call starts, so it needs no memory of its own.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_gemm._src.backends.native import TOKEN_TARGET
from jax_gemm._src.core.aliases import Shaped
from jax_gemm._src.core.spec import GemmSpec

# Less work, on fewer elements, takes not much longer than handing it to another thread.
_MIN_WORK, _MIN_ELEMENTS = 1 << 24, 1 << 22
# Each custom call counts as -1 operation, so this leaves room for very many of them.
_OPERATIONS = 1 << 16


def is_large(spec: GemmSpec, avals: Sequence[Shaped]) -> bool:
    sizes = spec.typical_sizes(avals)
    group = spec.ragged and spec.ragged.group
    work = math.prod(size for label, size in sizes.items() if label != group)
    elements = max(math.prod(sizes[x] for x in axes) for axes in (spec.a, spec.b, spec.out))
    return work >= _MIN_WORK or elements >= _MIN_ELEMENTS


def token() -> Any:
    index = lax.optimization_barrier(np.uint32(0))
    squares = lax.square(lax.iota(np.uint8, _OPERATIONS))
    ballast = lax.dynamic_slice(squares, (index,), (1,))
    return jax.ffi.ffi_call(TOKEN_TARGET, jax.typeof(lax.create_token()))(ballast)
