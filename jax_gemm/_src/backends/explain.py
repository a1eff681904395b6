"""Reports where each GEMM of a function runs.

It traces the function, drops the dead code, and walks what is left. For each of our calls it asks
for the decision that lowering would act on. For each stock product it reads the reason that
`accelerate` left in its name scope.
"""

import collections
import dataclasses
import numbers
import types
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.interpreters import partial_eval

from jax_gemm._src.backends import blas as blas_lib
from jax_gemm._src.backends import notes, scopes, site
from jax_gemm._src.backends.choice import Nested
from jax_gemm._src.backends.joint import Joint
from jax_gemm._src.backends.joint_call import Joined
from jax_gemm._src.backends.lowering import DECIDERS
from jax_gemm._src.backends.reasons import Reason
from jax_gemm._src.core import results as results_lib
from jax_gemm._src.core.aliases import Aval, Equation, PyTree
from jax_gemm._src.core.jaxprs import PRODUCTS, open_jaxpr, types_of
from jax_gemm._src.primitive.primitive import gemm_p
from jax_gemm._src.primitive.two_layers import chain_p, chain_product
from jax_gemm._src.primitive.widened import as_read, widened_p

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


@dataclasses.dataclass(frozen=True)
class Explained:
    """One GEMM. `backend` and the names in `fused` are stable; the rest is prose."""

    operands: str
    backend: str
    kernel: str
    fused: tuple[str, ...]
    reason: str


class Explanation(tuple[Explained, ...]):
    """The GEMMs in program order. It prints as a table."""

    # For each matrix that a function from `for_inference` reads as floats, its path and the reason.
    unpacked: Mapping[str, str] = types.MappingProxyType({})
    # How each kind of `moe` layer moves its tokens between devices, and why.
    dispatches: tuple[str, ...] = ()

    def __repr__(self) -> str:
        rows = [("operands", "backend", "kernel", "fused", "reason")]
        rows += [
            (g.operands, g.backend, g.kernel, " ".join(g.fused) or "-", g.reason) for g in self
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += [f"{path} is read unpacked: {reason}" for path, reason in self.unpacked.items()]
        lines += [f"moe: {text}" for text in self.dispatches]
        return "\n".join(lines)


def _operands(avals: Sequence[Aval]) -> str:
    return " x ".join(aval.str_short(short_dtypes=True) for aval in avals[:2])


def _stock_entry(equation: Equation) -> Explained:
    reason = scopes.noted(equation) or Reason.unreached
    operands = _operands(types_of(equation.invars))
    return Explained(operands, "xla", equation.primitive.name, (), reason.value)


def _joined_entries(joint: Joint, decision: Joined) -> Iterator[Explained]:
    """`joint` has the operands' types."""
    norm, count = joint.norm, len(joint.members)
    steps = (norm.form.name,) if norm else ()
    for i, (member, alone) in enumerate(zip(joint.members, decision.choices, strict=True), 1):
        kernel = [alone.kernel]
        if count > 1:
            kernel.append(f"{i} of {count} in one call")
        if any(read.stack for read in member.reads):
            kernel.append("in its stack")
        note = None if member.is_stock else scopes.noted_in(member.scopes)
        reason = f"{alone.reason}; {note.value}" if note else alone.reason
        operands = _operands([read.operand for read in member.reads])
        yield Explained(operands, alone.backend, ", ".join(kernel), steps + alone.fused, reason)


def _explain(equation: Equation, platform: str) -> list[Explained]:
    primitive, params = equation.primitive, equation.params
    operands, results = types_of(equation.invars), types_of(equation.outvars)
    # These two are lowered through a call of the ordinary primitive.
    if primitive is widened_p:
        operands = as_read(operands, params["widened"])
        primitive, params = gemm_p, {"spec": params["spec"]}
    elif primitive is chain_p:
        spec, operands = chain_product(params["spec"], operands)
        primitive, params = gemm_p, {"spec": spec}

    here = site.while_tracing((*operands, *results), platform)
    decision = DECIDERS[primitive](here, operands, results, **params)
    if isinstance(decision, Nested):
        with jax.sharding.use_abstract_mesh(decision.mesh or jax.sharding.get_abstract_mesh()):
            return list(_walk(jax.make_jaxpr(decision.run)(*operands).jaxpr, platform))
    if isinstance(decision, Joined):
        return list(_joined_entries(params["joint"].on(operands), decision))
    if primitive is blas_lib.blas_p:
        operands = blas_lib.tensor_types(params["blas"], operands)
    note, recipe = scopes.noted(equation), getattr(params.get("spec"), "recipe", None)
    remarks = (decision.reason, recipe and f"recipe {recipe.name}", note and note.value)
    reason = "; ".join(filter(None, remarks))
    return [
        Explained(_operands(operands), decision.backend, decision.kernel, decision.fused, reason)
    ]


def _walk(jaxpr: Jaxpr, platform: str) -> Iterator[Explained]:
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        for inner in () if name == "pallas_call" else jaxprs_in_params(equation.params):
            yield from _walk(inner, platform)
        if name in PRODUCTS:
            yield _stock_entry(equation)
        elif equation.primitive in (widened_p, chain_p, *DECIDERS):
            with equation.ctx.manager:  # Its mesh, which inside a shard_map is not the caller's.
                found = _explain(equation, platform)
            yield from found


def default_platform() -> str:
    device = jax.default_device.value or jax.default_backend()
    platform: str = getattr(device, "platform", device)
    if platform != "gpu":
        return platform
    return "rocm" if "rocm" in jax.devices("gpu")[0].client.platform_version.lower() else "cuda"


def _is_array(x: object) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, type)


def _trace(
    fn: Callable[..., object], arguments: PyTree, is_traced: Callable[[object], bool]
) -> Jaxpr:
    """The other arguments reach `fn` as they are, and results that are not arrays are dropped."""
    leaves, tree = jax.tree.flatten(arguments)

    def on_arrays(*arrays: jax.Array) -> PyTree:
        given = iter(arrays)
        args, keywords = jax.tree.unflatten(
            tree, [next(given) if is_traced(x) else x for x in leaves]
        )
        return results_lib.arrays_in(fn(*args, **dict(keywords)))

    return open_jaxpr(jax.make_jaxpr(on_arrays)(*filter(is_traced, leaves)))


def explain(
    fn: Callable[..., object], *args: object, platform: str | None = None, **kwargs: object
) -> Explanation:
    """Lists the products of `fn(*args, **kwargs)`, each with the back end that it gets under `jit`.

    Stock products are among them, with the back end `"xla"` and the reason why they stay there.
    Arguments that are not arrays or numbers reach `fn` as they are.

    Nothing runs, so the arguments may be `jax.ShapeDtypeStruct`s, and `platform` (`"cpu"`,
    `"cuda"`, `"rocm"` or `"tpu"`; by default JAX's own) need not be present. A GEMM in a loop is
    listed once. On explicit mesh axes, the entries are those of one device. On auto axes, XLA
    splits the program later, so they are those of the whole.

    Returns:
      A sequence that prints as a table. Each entry has `.backend`, `.kernel`, `.fused` and
      `.reason`. For a function from `for_inference`, `.unpacked` maps the path of each matrix that
      is read as floats to the reason. `.dispatches` says how `moe` moves tokens between devices.

    >>> layer = lambda x, w, b: jg.matmul(x, w, b, activation="gelu")
    >>> x, w, b = jnp.ones((64, 8)), jnp.ones((8, 32)), jnp.ones(32)
    >>> (gemm,) = jg.explain(layer, x, w, b, platform="cpu")
    >>> gemm.backend, gemm.fused
    ('cpu', ('bias', 'gelu'))
    """
    if platform is None:
        platform = default_platform()
    elif platform not in _PLATFORMS:
        raise ValueError(f"explain: unknown platform {platform!r}. Use one of {_PLATFORMS}.")
    arguments = args, collections.OrderedDict(kwargs)
    try:
        jaxpr = _trace(fn, arguments, lambda x: _is_array(x) or isinstance(x, numbers.Number))
    except (TypeError, ValueError, IndexError):
        # A Python number is traced, as jit would, unless `fn` needs its value or its hash.
        if not any(type(x) in (bool, int, float, complex) for x in jax.tree.leaves(arguments)):
            raise
        jaxpr = _trace(fn, arguments, _is_array)
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    explanation = Explanation(_walk(live, platform))
    if unpacked := notes.leaves_in(jaxpr):
        explanation.unpacked = unpacked
    if dispatches := notes.dispatches_in(jaxpr):
        explanation.dispatches = dispatches
    return explanation
