"""What every public function does with its arguments.

It puts the static ones in canonical form and calls a jitted body. An eager call is therefore one
dispatch, is validated once per shape, and copies no operand to drop an axis.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_gemm._src.core import recipes
from jax_gemm._src.core.activation import Activation, Unfused, canonicalize
from jax_gemm._src.core.aliases import PyTree
from jax_gemm._src.core.axes import explicit_sharding
from jax_gemm._src.core.compat import WHILE_TRACING, canonicalize_precision, canonicalize_sharding
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.gated import Gated, split
from jax_gemm._src.core.promotion import check_dtype
from jax_gemm._src.core.recipes import RecipeName
from jax_gemm._src.core.spec import GemmSpec
from jax_gemm._src.operands.packed import Packed, panels_of
from jax_gemm._src.operands.qarray import QArray
from jax_gemm._src.operands.view import View
from jax_gemm._src.ops.layer import Options

Input = ArrayLike | QArray
Matrix = ArrayLike | QArray | Packed
Weight = Matrix | Gated
Bias = ArrayLike | Gated
OutSharding = NamedSharding | PartitionSpec | None

Result = TypeVar("Result", covariant=True)

_ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, int, float, complex)
_MAY_BE_GATED = ("w", "bias", "z", "w_in", "b_in")
_WEIGHTS = ("w", "w_in", "w_out", "b", "lhs", "rhs")
_MAY_BE = {QArray: ("x", "dy", "a", *_WEIGHTS), Packed: _WEIGHTS}


def check_arrays(caller: str, **arguments: object) -> None:
    for name, value in arguments.items():
        is_gated = isinstance(panels_of(value) if isinstance(value, Packed) else value, Gated)
        if is_gated and (name not in _MAY_BE_GATED or caller in ("gemm", "cross_entropy")):
            raise TypeError(f"{caller}: {name} cannot be Gated. Pass an array.")
        for part in split(value):
            if isinstance(part, View):
                raise TypeError(
                    f"{caller}: {name} cannot be a view. Only gemm's a, b, c and out can."
                )
            if type(part) in _MAY_BE and name not in _MAY_BE[type(part)]:
                raise TypeError(
                    f"{caller}: {name} cannot be a {type(part).__name__}. Pass an array, such as "
                    "its dequantize() or unpack()."
                )
            if part is not None and not isinstance(part, (*_ARRAY_TYPES, *_MAY_BE)):
                raise TypeError(
                    f"{caller}: {name} must be an array, but is a {type(part).__name__}. "
                    "Convert it with jnp.asarray."
                )


def make_options(
    caller: str,
    activation: Activation,
    transpose_b: bool,
    precision: lax.PrecisionLike,
    dtype: DTypeLike | None,
    out_sharding: OutSharding,
    config: Config | None,
    recipe: RecipeName | None = None,
) -> tuple[Options, Unfused | None]:
    """Also returns the activation if it is a function that the kernels do not know."""
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"{caller}: config must be a jax_gemm.Config or None, but is {config!r}.")
    if dtype is not None:
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
        if dtype != np.int32:
            check_dtype(dtype, f"{caller}: preferred_element_type")
    known = canonicalize(activation, caller)
    options = Options(
        caller=caller,
        activation=None if callable(known) else known,
        transpose_b=bool(transpose_b),
        precision=canonicalize_precision(precision),
        dtype=dtype,
        out_sharding=canonicalize_sharding(out_sharding, caller),
        config=config or Config(),
        recipe=recipes.checked(caller, recipe),
    )
    return options, known if callable(known) else None


def _plain(sharding: NamedSharding) -> NamedSharding:
    spec: Any = sharding.spec
    return sharding.update(spec=PartitionSpec(*spec.partitions))


def _with_plain_shardings(
    run: Callable[..., PyTree], out_sharding: NamedSharding | None, *arrays: PyTree
) -> PyTree:
    """Calls `run(out_sharding, *arrays)` without JAX's marks for sums that are put off.

    Our products always finish their sums across devices. The marks go back on afterwards, so the
    types of results and gradients are those that JAX's own dots would have.
    """

    def unmarked(x: jax.Array) -> jax.Array:
        sharding = jax.typeof(x).sharding
        return jax.sharding.reshard(x, _plain(sharding)) if sharding.spec.reduced else x

    results = run(out_sharding and _plain(out_sharding), *jax.tree.map(unmarked, arrays))
    if out_sharding is None or out_sharding == _plain(out_sharding):
        return results
    rank = jax.tree.leaves(results)[0].ndim

    def marked(y: jax.Array) -> jax.Array:
        """A bias gradient has fewer axes, and what `moe` has dropped is no sum."""
        return jax.sharding.reshard(y, out_sharding) if y.ndim == rank and y.dtype != bool else y

    return jax.tree.map(marked, results)


class Compiled(Protocol[Result]):
    def __call__(
        self, options: Options | GemmSpec, function: Unfused | None, /, *arrays: PyTree
    ) -> Result: ...


def compiled(body: Callable[..., Result]) -> Compiled[Result]:
    """Wraps `body(options, function, *arrays)`, where `function` is any unfused activation.

    The body gets the leaves of `arrays` as JAX arrays.
    """

    @functools.wraps(body)
    def on_arrays(options: Options | GemmSpec, function: Unfused | None, *arrays: PyTree) -> PyTree:
        def run(out_sharding: NamedSharding | None, *arrays: PyTree) -> Result:
            return body(dataclasses.replace(options, out_sharding=out_sharding), function, *arrays)

        return _with_plain_shardings(run, options.out_sharding, *jax.tree.map(jnp.asarray, arrays))

    jitted = jax.jit(on_arrays, static_argnums=(0, 1), inline=WHILE_TRACING)

    def call(options: Options | GemmSpec, function: Unfused | None, *arrays: PyTree) -> PyTree:
        if function is None:
            return jitted(options, function, *arrays)
        # The caller's function may close over traced values, so it cannot be a static argument.
        # Sharded arrays need a program around them all the same.
        run = functools.partial(on_arrays, options, function)
        is_sharded = any(explicit_sharding(jax.typeof(x)) for x in jax.tree.leaves(arrays))
        return (jax.jit(run, inline=WHILE_TRACING) if is_sharded else run)(*arrays)

    return call
