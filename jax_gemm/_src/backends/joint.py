"""The primitive that makes one CPU call of several products, and of what prepares their operands.

It stands for a plain program: its members, each an ordinary product. What prepares an operand, such
as a normalisation of the rows or a slice of stacked weights, stays in the jaxpr before it. So the
primitive has two sets of operands, as `primitive.widened` has:

- The plain program reads the prepared arrays. Every transformation replaces the primitive by that
  program, and so does every lowering but the one in `joint_call`.
- The kernels read what those arrays are prepared from, which is never differentiated. XLA then
  removes the preparations as dead code.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Primitive, Var, set_current_trace
from jax.interpreters import ad, batching, partial_eval

from jax_gemm._src.backends import scopes
from jax_gemm._src.backends.norms import Form, Softmax
from jax_gemm._src.core.aliases import Atom, Aval, AxisData, Equation
from jax_gemm._src.core.jaxprs import elements, traced_equation, types_of
from jax_gemm._src.core.spec import PARAMS, GemmSpec
from jax_gemm._src.primitive import checkpoint
from jax_gemm._src.primitive.autodiff import MaybeZero, Tangent, jvp_through, nonzero
from jax_gemm._src.primitive.batching import Dim
from jax_gemm._src.primitive.primitive import gemm_p, make_gemm_primitive
from jax_gemm._src.primitive.transpose import MaybeLinear, transpose_through
from jax_gemm._src.primitive.widened import as_read, widened_p

# In the primitive's parameter, an operand is its position. `Joint.map` puts anything else there: a
# variable, a type or an array.
Operand = Any
Change = Callable[[Operand], Operand]


class Read(NamedTuple):
    """A tensor that the kernels read. It has the type of `operand`, but may lie elsewhere."""

    operand: Operand
    is_normalized: bool = False  # Whether it is the result of the call's own normalisation.
    stack: tuple[Operand, ...] = ()  # An array of which it is a slice, and the index of that.

    def map(self, change: Change) -> "Read":
        return Read(change(self.operand), self.is_normalized, tuple(map(change, self.stack)))


class Member(NamedTuple):
    """One product: its equation in the plain program, and what the kernels compute for it."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    operands: tuple[Operand, ...]
    scopes: source_info_util.NameStack  # Those inside the scopes of the whole call.
    spec: GemmSpec
    reads: tuple[Read, ...]

    @classmethod
    def of(cls, equation: Equation, spec: GemmSpec, reads: Sequence[Atom]) -> "Member":
        params, names = tuple(equation.params.items()), equation.source_info.name_stack
        operands = tuple(equation.invars)
        return cls(equation.primitive, params, operands, names, spec, tuple(map(Read, reads)))

    @property
    def is_stock(self) -> bool:
        """Whether it is a dot that stays with XLA when it runs alone."""
        return self.primitive not in (gemm_p, widened_p)

    def map(self, change: Change) -> "Member":
        reads = tuple(read.map(change) for read in self.reads)
        return self._replace(operands=tuple(map(change, self.operands)), reads=reads)

    @contextlib.contextmanager
    def in_scopes(self) -> Iterator[None]:
        names = source_info_util.current_name_stack() + self.scopes
        with source_info_util.user_context(None, name_stack=names):
            yield

    def run(self, *arrays: jax.Array) -> jax.Array:
        with self.in_scopes():
            results = self.primitive.bind(*arrays, **dict(self.params))
        y: jax.Array = results if self.is_stock else results[0]
        return y


class Norm(NamedTuple):
    """A normalisation of rows."""

    rows: Read
    form: Form
    parameters: tuple[Read | None, ...]
    # Whether nothing reads the rows afterwards, so that the result may take over their memory.
    is_in_place: bool = False

    @property
    def reads(self) -> list[Read]:
        return [read for read in (self.rows, *self.parameters) if read is not None]

    def with_reads(self, change: Callable[[Read], Read]) -> "Norm":
        parameters = tuple(read and change(read) for read in self.parameters)
        return self._replace(rows=change(self.rows), parameters=parameters)


class Joint(NamedTuple):
    """The results are those of the members, and then the normalised rows if they are `returned`."""

    members: tuple[Member, ...]
    norm: Norm | None = None
    returned: tuple[Operand, ...] = ()  # The normalised rows of the plain program, or nothing.

    @property
    def is_worth_a_call(self) -> bool:
        """Products that would stay with XLA gain only from a share of a call, or from a softmax."""
        has_softmax = self.norm is not None and isinstance(self.norm.form, Softmax)
        return has_softmax or not all(member.is_stock for member in self.members)

    def map(self, change: Change) -> "Joint":
        return Joint(
            tuple(member.map(change) for member in self.members),
            self.norm and self.norm.with_reads(lambda read: read.map(change)),
            tuple(map(change, self.returned)),
        )

    def on(self, flat: Sequence[object]) -> "Joint":
        """With these in the place of the operands' positions."""
        return self.map(flat.__getitem__)


joint_p = make_gemm_primitive("jax_gemm_joint")


def plain_program(*flat: jax.Array, joint: Joint) -> list[jax.Array]:
    """Equals `joint_p.bind`, but for the last bits of a normalisation or of a stock product."""
    given = joint.on(flat)
    return [*(member.run(*member.operands) for member in given.members), *given.returned]


def plain_equation(equation: Equation) -> Equation:
    """The plain program of a joint call, as one `jit`."""

    def program(*flat: jax.Array) -> list[jax.Array]:
        results = plain_program(*flat, **equation.params)
        count = len(equation.params["joint"].members)
        return [*results[:count], *map(jnp.copy, results[count:])]

    return traced_equation(jax.jit(program), equation, equation.invars, equation.outvars)


def may_join(equation: Equation) -> bool:
    """Whether it asks nothing special of XLA, and has fixed sizes that no mesh splits."""
    # From JAX 0.12 on, an equation has no compute type of its own.
    is_special = equation.ctx.xla_metadata or getattr(equation.ctx, "compute_type", None)
    return not is_special and all(
        x.sharding.mesh.size <= 1 and not any(map(jax.export.is_symbolic_dim, x.shape))
        for x in types_of([*equation.invars, *equation.outvars])
    )


def as_member(equation: Equation) -> Member | None:
    """If it is a call of ours that may be one: a dense product with a single result."""
    if equation.primitive not in (gemm_p, widened_p) or len(equation.outvars) != 1:
        return None
    spec = equation.params["spec"]
    if spec.ragged or spec.derivative or spec.recipe or not may_join(equation):
        return None
    return Member.of(equation, spec, as_read(equation.invars, equation.params.get("widened", ())))


def _numbered(joint: Joint, first: Sequence[Atom]) -> tuple[Joint, list[Atom]]:
    """Replaces variables by their positions among the operands, which begin with `first`."""
    atoms = list(first)
    positions = {id(atom): i for i, atom in reversed(list(enumerate(atoms)))}

    def position(atom: Atom) -> int:
        if id(atom) not in positions:
            positions[id(atom)] = len(atoms)
            atoms.append(atom)
        return positions[id(atom)]

    return joint.map(position), atoms


def equation_of(
    joint: Joint, like: Equation, results: Sequence[Var], first: Sequence[Atom] = ()
) -> Equation:
    """The call for a `Joint` of variables, under the scopes that its members have in common."""
    stacks = [member.scopes.stack for member in joint.members]
    depth = min(map(len, stacks))
    shared = joint.members[0].scopes
    # A note belongs to one product, so it stays with that.
    while len({stack[:depth] for stack in stacks}) > 1 or scopes.noted_in(shared[:depth]):
        depth -= 1
    members = tuple(x._replace(scopes=x.scopes[depth:]) for x in joint.members)
    numbered, operands = _numbered(joint._replace(members=members), first)
    equation: Equation = like.replace(
        primitive=joint_p,
        params={"joint": numbered},
        invars=operands,
        outvars=list(results),
        source_info=like.source_info.replace(name_stack=shared[:depth]),
    )
    return equation


def _as_joint(equation: Equation) -> Equation | None:
    """The equation itself, or else a joint call with its operands and no other member."""
    if equation.primitive is joint_p:
        return equation
    member = as_member(equation)
    return member and equation_of(Joint((member,)), equation, equation.outvars, equation.invars)


def weight_positions(equation: Equation) -> tuple[int, ...]:
    """The operands of any equation that `reading_stacks` can have it read from a stack."""
    if (call := _as_joint(equation)) is None:
        return ()
    joint: Joint = call.params["joint"]
    reads = joint.norm.reads[1:] if joint.norm else []
    for member in joint.members:
        parts = member.spec.operands(member.reads)
        reads += [read for name in ("b", "bias", *PARAMS["b"]) for read in getattr(parts, name)]
    found = {read.operand for read in reads if not (read.stack or read.is_normalized)}
    return tuple(sorted(i for i in found if elements(call.invars[i]) > 0))


def reading_stacks(equation: Equation, stacks: Mapping[int, tuple[Atom, Atom]]) -> Equation:
    """The same results, from a call whose kernels read some of `weight_positions` in place.

    Each of those has a stack and an int32 scalar. The operand must equal the slice at that index,
    where the stack counts as a sequence of slices of the operand's size. The index is clamped.
    """
    call = _as_joint(equation)
    assert call is not None
    found = {id(call.invars[i]): pair for i, pair in stacks.items()}

    def in_place(read: Read) -> Read:
        return (
            read
            if read.is_normalized
            else read._replace(stack=found.get(id(read.operand), read.stack))
        )

    joint = call.params["joint"].on(call.invars)
    members = tuple(x._replace(reads=tuple(map(in_place, x.reads))) for x in joint.members)
    norm = joint.norm and joint.norm.with_reads(in_place)._replace(rows=joint.norm.rows)
    numbered, operands = _numbered(joint._replace(members=members, norm=norm), call.invars)
    result: Equation = call.replace(params={"joint": numbered}, invars=operands)
    return result


@joint_p.def_abstract_eval
def _result_types(*avals: Aval, joint: Joint) -> list[Aval]:
    given = joint.on(avals)
    types: list[Aval] = []
    for member in given.members:
        found, _ = member.primitive.abstract_eval(*member.operands, **dict(member.params))
        types += [found] if member.is_stock else found
    return [*types, *given.returned]


def _jvp(
    flat: Sequence[jax.Array], flat_tangents: Sequence[MaybeZero], *, joint: Joint
) -> tuple[list[jax.Array], list[MaybeZero]]:
    """It goes member by member, so that the tangent of one that does not move stays symbolic."""
    primals, tangents = joint.on(flat), joint.on(flat_tangents)
    pairs: list[tuple[Any, Any]] = []
    for member, moved in zip(primals.members, tangents.members, strict=True):
        if any(tangent is not None for tangent in nonzero(moved.operands)):
            pairs.append(jvp_through(member.run, member.operands, moved.operands))
        else:
            y = member.run(*member.operands)
            pairs.append((y, ad.Zero(jax.typeof(y).to_tangent_aval())))
    pairs += zip(primals.returned, tangents.returned, strict=True)
    return [y for y, _ in pairs], [tangent for _, tangent in pairs]


def _transpose(cts: Sequence[MaybeZero], *flat: MaybeLinear, joint: Joint) -> list[Tangent]:
    return transpose_through(lambda *x: plain_program(*x, joint=joint), cts, flat)


def _batch_member(axis_data: AxisData, member: Member, dims: tuple[Dim, ...]) -> tuple[Any, Dim]:
    if all(dim is None for dim in dims):
        return member.run(*member.operands), None
    if member.is_stock:
        return jax.vmap(member.run, dims, spmd_axis_name=axis_data.spmd_name)(*member.operands), 0
    rule = batching.fancy_primitive_batchers[member.primitive]
    with member.in_scopes():
        (y,), (dim,) = rule(axis_data, member.operands, dims, **dict(member.params))
    return y, dim


def _batch(
    axis_data: AxisData, flat: Sequence[jax.Array], flat_dims: Sequence[Dim], *, joint: Joint
) -> tuple[list[jax.Array], list[Dim]]:
    if all(dim is None for dim in flat_dims):
        results = joint_p.bind(*flat, joint=joint)
        return results, [None] * len(results)
    given, dims = joint.on(flat), joint.on(flat_dims)
    members = zip(given.members, dims.members, strict=True)
    pairs = [_batch_member(axis_data, member, mapped.operands) for member, mapped in members]
    pairs += zip(given.returned, dims.returned, strict=True)
    return [y for y, _ in pairs], [dim for _, dim in pairs]


def _partial_eval(trace: Any, *tracers: Any, joint: Joint) -> Sequence[jax.Array]:
    """A result that needs only known operands must be known too."""
    if all(tracer.is_known() for tracer in tracers):
        results: Sequence[jax.Array] = trace.default_process_primitive(
            joint_p, tracers, {"joint": joint}
        )
        return results
    with set_current_trace(trace):
        return plain_program(*tracers, joint=joint)


def _split_for_checkpoint(
    policy: checkpoint.Policy, unknown: Sequence[bool], at_hand: Sequence[bool], equation: Equation
) -> Any:
    plain = plain_equation(equation)
    rule: Any = partial_eval.partial_eval_jaxpr_custom_rules[plain.primitive]
    return rule(policy, unknown, at_hand, plain)


def _remove_dead_code(used: list[bool], *arguments: Any) -> tuple[list[bool], Equation | None]:
    equation = arguments[-1]  # Newer versions of JAX first say which mutable arrays are live.
    if not any(used):
        return [False] * len(equation.invars), None
    joint: Joint = equation.params["joint"]
    members = tuple(x for x, is_used in zip(joint.members, used, strict=False) if is_used)
    left = Joint(members, joint.norm if members else None, joint.returned if used[-1] else ())
    needed: set[int] = set()
    left.map(needed.add)
    kept = sorted(needed)
    return [i in needed for i in range(len(equation.invars))], equation.replace(
        params={"joint": left.map(kept.index)},
        invars=[equation.invars[i] for i in kept],
        outvars=[x for x, is_used in zip(equation.outvars, used, strict=True) if is_used],
    )


ad.primitive_jvps[joint_p] = _jvp
ad.primitive_transposes[joint_p] = _transpose
batching.fancy_primitive_batchers[joint_p] = _batch
partial_eval.custom_partial_eval_rules[joint_p] = _partial_eval
partial_eval.partial_eval_jaxpr_custom_rules[joint_p] = _split_for_checkpoint
partial_eval.dce_rules[joint_p] = _remove_dead_code
