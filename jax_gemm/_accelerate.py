"""Reroutes the products of a whole function."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from jax_gemm import _fusion, _kernel_types, _native, _nnx_state
from jax_gemm._config import Config
from jax_gemm._dataflow import Dataflow, open_jaxpr
from jax_gemm._explain import default_platform
from jax_gemm._primitive import gemm_p

Params = ParamSpec("Params")
Result = TypeVar("Result")

# Their jaxprs are not compiled by XLA, or not only.
_OPAQUE = ("pallas_call", "core_map", "custom_partitioning")

# On a CPU, XLA's loops are as fast or faster for a shorter N or K, and for fewer multiply-adds in
# all or in each matrix.
_MIN_SIDE, _MIN_WORK, _MIN_MATRIX_WORK = 16, 1 << 20, 1 << 16
# But so many weights we read faster, and fewer still if XLA would convert or transpose them.
_MIN_WEIGHTS, _MIN_COPIED_WEIGHTS = 1 << 18, 1 << 12
# On a GPU: from so many elements on, a fused activation saves more than it costs.
_MIN_GPU_RESULT = 1 << 21


def _is_faster(fusion: _fusion.Fusion, platform: str) -> bool:
    spec, avals = fusion.spec, [atom.aval for atom in fusion.operands]
    library = _native.LIBRARIES.get(spec.config.backend or platform)
    if _kernel_types.objection(spec, avals) or (library is None and not spec.config.backend):
        return False
    # Stock JAX multiplies every row by every expert.
    if spec.config.backend or spec.ragged:
        return True
    if library is None or library.module is None:
        return False
    sizes = {x: 1024 if jax.export.is_symbolic_dim(n) else n for x, n in spec.sizes(avals).items()}
    batch = [x for x in spec.out if x in spec.a and x in spec.b]
    m, n, k = (
        math.prod(sizes[x] for x in axes if x not in lacking)
        for axes, lacking in ((spec.a, spec.b), (spec.b, spec.a), (spec.a, spec.out))
    )
    count = math.prod(sizes[x] for x in batch)
    # The kernels read an operand slowly if its contiguous axis is a batch.
    if min(n, k) < _MIN_SIDE or any(x in batch for x in (*spec.a[-1:], *spec.b[-1:])):
        return False
    if platform == "cuda":
        is_half = all(x.dtype.itemsize == 2 for x in avals[:2])
        return is_half and spec.activation is not None and count * m * n >= _MIN_GPU_RESULT
    is_copied = avals[1].dtype.itemsize < 4 or (m == 1 and spec.b[-1] in spec.a)
    return n * k >= (_MIN_COPIED_WEIGHTS if is_copied else _MIN_WEIGHTS) or (
        m * n * k >= _MIN_MATRIX_WORK and count * m * n * k >= _MIN_WORK
    )


@functools.lru_cache(maxsize=256)
def _for_our_products(policy: Callable[..., Any]) -> Callable[..., Any]:
    """A checkpoint policy that treats each of our dense calls like the stock dot that it was."""

    def extended(primitive: Any, *avals: Any, **params: Any) -> Any:
        verdict = policy(primitive, *avals, **params)
        if primitive is not gemm_p or (spec := params["spec"]).ragged or verdict is True:
            return verdict
        stock = {"precision": spec.precision, "preferred_element_type": spec.out_dtype}
        stock |= {"dimension_numbers": spec.dimension_numbers, "out_sharding": spec.out_sharding}
        return policy(lax.dot_general_p, *avals[:2], **stock)

    return extended


class _Rewriter:
    def __init__(self, config: Config, platform: str) -> None:
        self._config, self._platform = config, platform
        # A jitted function keeps its jaxpr. It is compiled only once if we keep ours too.
        self._done: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def __call__(self, value: Any) -> Any:
        """Any parameter of an equation. One that holds no product is returned itself."""
        if isinstance(value, tuple | list):
            items = list(map(self, value))
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(value, "_make", type(value))(items)
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        if value not in self._done:
            self._done[value] = self._rewritten(value)
        return self._done[value] or value

    def _inside(self, equation: Any) -> Any:
        if equation.primitive.name in _OPAQUE:
            return equation
        params = {name: self(value) for name, value in equation.params.items()}
        is_same = all(params[name] is value for name, value in equation.params.items())
        if not is_same and callable(params.get("policy")):
            params["policy"] = _for_our_products(params["policy"])
        return equation if is_same else equation.replace(params=params)

    def _rewritten(self, given: Any) -> Any:
        jaxpr = open_jaxpr(given)
        flow = Dataflow(jaxpr)
        calls: dict[int, list[Any]] = {}
        for index, equation in enumerate(jaxpr.eqns):
            if equation.primitive.name in _fusion.PRODUCTS and _fusion.is_plain(equation):
                fusion = _fusion.Fusion(flow, index, self._config)
                if _is_faster(fusion, self._platform):
                    flow.taken.update(fusion.absorbed)
                    calls[fusion.absorbed[-1]] = fusion.equations()
        equations = [
            new
            for index, old in enumerate(jaxpr.eqns)
            for new in (calls.get(index, []) if index in flow.taken else [self._inside(old)])
        ]
        if not calls and all(new is old for new, old in zip(equations, jaxpr.eqns, strict=True)):
            return None
        rewritten = jaxpr.replace(eqns=equations)
        return rewritten if jaxpr is given else ClosedJaxpr(rewritten, given.consts)


_rewriter = functools.lru_cache(maxsize=64)(_Rewriter)


def _run_rewritten(rewriter: _Rewriter, call: Callable[[], Any]) -> Any:
    """Only the arrays among its results pass through the jaxpr."""
    flattened: list[Any] = []

    def arrays() -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(call())
        flattened[:] = tree, [None if isinstance(x, jax.Array) else x for x in leaves]
        return [x for x in leaves if isinstance(x, jax.Array)]

    results = iter(jaxpr_as_fun(rewriter(jax.make_jaxpr(arrays)()))())
    tree, others = flattened
    return tree.unflatten([next(results) if x is None else x for x in others])


def accelerate(
    fn: Callable[Params, Result], *, config: Config | None = None
) -> Callable[Params, Result]:
    """Returns `fn` with its `dot_general`s and `ragged_dot`s on our kernels.

    It reaches into `jit`, control flow, `checkpoint` and `shard_map`. A product reads its operands
    through transposes, and takes in a bias, a `jax.nn` activation and a residual that follow it.
    Products that we would not speed up stay as they are, unless `config` names a back end.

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

    @functools.wraps(fn, updated=())
    def accelerated(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        rewriter = _rewriter(config or Config(), default_platform())
        run = functools.partial(_run_rewritten, rewriter)
        result: Result = _nnx_state.call_through(run, fn, args, kwargs)
        return result

    return accelerated
