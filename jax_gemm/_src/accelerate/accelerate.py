"""`accelerate`, which puts the products of a whole function on our kernels.

It works on the function's jaxpr, so it needs to know nothing of the library that a model is written
in. Each call traces the function, has `rewrite` replace the products that are worth it, and
evaluates the new jaxpr in the caller's own trace. A jaxpr returns only arrays, so `results` and
`nnx_state` carry out the rest of what the function returned or changed.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jax_gemm._src.accelerate import nnx_state
from jax_gemm._src.accelerate.rewrite import Rewriter
from jax_gemm._src.backends.explain import default_platform
from jax_gemm._src.core import recipes, results
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.recipes import RecipeName

Params = ParamSpec("Params")
Result = TypeVar("Result")

# A rewriter remembers the jaxprs that it has seen, so calls with the same options share one.
_rewriter = functools.lru_cache(maxsize=64)(Rewriter)


def _pattern(skip: str | re.Pattern[str] | None) -> re.Pattern[str] | None:
    remedy = "Pass one regular expression for the names of scopes, such as 'attention|head'."
    if not isinstance(getattr(skip, "pattern", skip), str | None):
        raise TypeError(f"accelerate: skip is {skip!r}. {remedy}")
    try:
        return None if skip is None else re.compile(skip)
    except re.error as error:
        raise ValueError(f"accelerate: skip={skip!r} is malformed: {error}. {remedy}") from None


def accelerate(
    fn: Callable[Params, Result],
    *,
    config: Config | None = None,
    skip: str | re.Pattern[str] | None = None,
    recipe: RecipeName | None = None,
) -> Callable[Params, Result]:
    """Returns `fn` with its `dot_general`s and `ragged_dot`s on our kernels.

    It reaches into `jit`, control flow, `checkpoint` and `shard_map`. A product reads its operands
    through transposes, and takes in a bias, a `jax.nn` activation and a residual that follow it.
    Weights that `fn` dequantises, as in `x @ (q.astype(float) * scale)`, are read as stored.
    Products that we would not speed up stay as they are, unless `config` names a back end.
    So does all that lies in a `jax.named_scope` whose path, such as `"Model/block_0/attention"`,
    contains a match of the regular expression `skip`.

    With a `recipe`, as in `matmul`, the stock layers multiply in 8 bits: every product without
    batch dimensions whose weights have at least 16 inputs and 16 outputs. Put `jax.grad` around the
    result, and not inside `fn`, so that the recipe can tell gradients from inputs.

    Each call traces `fn`, so put `jax.jit` or `nnx.jit` around the result. Arguments that are not
    arrays reach `fn` as they are, and it may update NNX objects among them.

    >>> layer = jg.accelerate(lambda x, w, b: jax.nn.gelu(x @ w.T + b))
    >>> x, w, b = jnp.ones((128, 64)), jnp.ones((256, 64)), jnp.zeros(256)
    >>> with jax.default_device("cpu"):
    ...     jg.explain(layer, x, w, b)[0].fused
    ('bias', 'gelu')
    """
    if not callable(fn) or not isinstance(config, Config | None):
        raise TypeError(
            f"accelerate: needs a function and a jax_gemm.Config or None, but got a "
            f"{type(fn).__name__} and {config!r}. Pass the function itself, and not its result."
        )
    pattern, recipe = _pattern(skip), recipes.checked("accelerate", recipe)

    @functools.wraps(fn, updated=())
    def accelerated(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        rewriter = _rewriter(config or Config(), default_platform(), pattern, recipe)

        def evaluate(jaxpr: ClosedJaxpr) -> Sequence[jax.Array]:
            arrays: Sequence[jax.Array] = jaxpr_as_fun(rewriter(jaxpr))()
            return arrays

        run = functools.partial(results.through_jaxpr, evaluate)
        result: Result = nnx_state.call_through(run, fn, args, kwargs)
        return result

    return accelerated
