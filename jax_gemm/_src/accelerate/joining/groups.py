"""Gathers the products of one jaxpr into joint calls.

A call costs a few microseconds, and each of XLA's steps between two calls costs as much again. So
products of the same rows become one call, and so does a product with the normalisation before it.

A joint call takes the place of its last member, and whatever needs an earlier one moves behind it.
That must not raise the program's peak memory, so products join only if the program holds all their
results at once anyway, and if their weights are not temporary copies.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params

from jax_gemm._src.accelerate import fusion as fusion_lib
from jax_gemm._src.accelerate.dataflow import Dataflow, IsSkipped
from jax_gemm._src.accelerate.joining import normalization, slices, softmax, terms
from jax_gemm._src.accelerate.joining.expressions import Expressions, Node
from jax_gemm._src.accelerate.joining.terms import Normalization
from jax_gemm._src.accelerate.reductions import Reductions, Surroundings
from jax_gemm._src.backends import joint as joint_lib
from jax_gemm._src.backends import joint_call, scopes
from jax_gemm._src.backends.joint import Joint, Member, Norm, Read
from jax_gemm._src.backends.reasons import Reason
from jax_gemm._src.core.aliases import Atom, Equation
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.jaxprs import PRODUCTS, elements, type_of
from jax_gemm._src.primitive.primitive import is_gemm_primitive


@dataclasses.dataclass
class _Group:
    """Products of the same rows, by the indices of their equations."""

    members: dict[int, Member]
    norm: Norm | None = None
    # The equations of the normalisation, and those that cast or reshape its result for a member.
    inside: set[int] = dataclasses.field(default_factory=set)
    returned: tuple[Var, ...] = ()  # The normalised rows, if anything else reads them too.

    @property
    def place(self) -> int:
        return max(self.members)

    @property
    def joint(self) -> Joint:
        return Joint(tuple(self.members.values()), self.norm, self.returned)


def _variables(atoms: Iterable[Atom]) -> list[Var]:
    return [x for x in atoms if not isinstance(x, Literal)]


def _bytes(variables: Iterable[Var]) -> int:
    arrays = (x for x in variables if hasattr(x.aval, "dtype"))
    return sum(elements(x) * type_of(x).dtype.itemsize for x in arrays)


def _multiplies(equation: Equation) -> bool:
    if equation.primitive.name in PRODUCTS or is_gemm_primitive(equation.primitive):
        return True
    return any(_multiplies(x) for inner in jaxprs_in_params(equation.params) for x in inner.eqns)


def _live(jaxpr: Jaxpr) -> list[Equation]:
    """A fusion leaves behind the casts and transposes that it has looked through."""
    needed, live = set(_variables(jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or needed.intersection(equation.outvars):
            needed.update(_variables(equation.invars))
            live.append(equation)
    return live[::-1]


def _identity(node: Node) -> Hashable:
    """It is the same for arrays that are the same value after the same casts, in any shape."""
    *steps, origin = node.lineage()
    return origin, tuple(x.aval.dtype for x in steps if x.aval.dtype != x.inputs[0].aval.dtype)


class _Planner:
    def __init__(self, flow: Dataflow, surroundings: Surroundings) -> None:
        self._flow, self._expressions = flow, Expressions(flow)
        self._reductions = Reductions(flow, surroundings)

    def groups(self) -> list[_Group]:
        """Those that gain from a joint call."""
        groups: list[_Group] = []
        latest: dict[Hashable, _Group] = {}
        for index in range(len(self._flow.equations)):
            if (member := self._member(index)) is None:
                continue
            key = _identity(self._expressions.of(member.reads[0].operand)), member.spec.config
            if not self._may_have_company(member):
                groups.append(_Group({index: member}))
            elif key in latest and self._can_wait(latest[key], index):
                latest[key].members[index] = member
            else:
                latest[key] = _Group({index: member})
                groups.append(latest[key])
        found = [*map(self._with_norm, groups), *self._after_softmaxes()]
        return [x for x in found if x.joint.is_worth_a_call and (x.norm or len(x.members) > 1)]

    def _member(self, index: int, reason: Reason = Reason.small) -> Member | None:
        """A call of ours, or a product that was left to XLA for this reason.

        For a small one a call would be too much, but a share of one is not.
        """
        equation = self._flow.equations[index]
        if index in self._flow.closed:
            return None
        # Inside a shard_map, the equation's mesh is not the caller's.
        with equation.ctx.manager:
            member = joint_lib.as_member(equation) or self._stock_product(index, reason)
            return member if member and joint_call.on_cpu(member.map(type_of)) else None

    def _stock_product(self, index: int, reason: Reason) -> Member | None:
        equation = self._flow.equations[index]
        if equation.primitive.name != "dot_general" or scopes.noted(equation) is not reason:
            return None
        if not joint_lib.may_join(equation) or self._reductions.precedes(*equation.outvars):
            return None
        fusion = fusion_lib.Fusion(self._flow, index, Config())
        spec = fusion.spec.product(out=fusion_lib.label(equation)[2])
        return Member.of(equation, spec, fusion.operands[:2])

    def _after_softmaxes(self) -> Iterator[_Group]:
        """The products that XLA would fuse with a softmax, if its logits are stored all the same.

        The call needs no more memory then, since it writes its softmax over those.
        """
        for index, equation in enumerate(self._flow.equations):
            is_stock = equation.primitive.name == "dot_general"
            if is_stock and (member := self._member(index, Reason.fused)) is not None:
                group = self._with_norm(_Group({index: member}))
                if (norm := group.norm) and norm.is_in_place and self._is_our_result(norm.rows):
                    yield group

    def _is_our_result(self, read: Read) -> bool:
        maker = self._flow.any_maker(slices.unshaped(self._flow, read.operand))
        return maker is not None and is_gemm_primitive(maker.primitive)

    def _is_stored(self, atom: Atom) -> bool:
        """Whether it is an argument or a constant, or a slice of one, in any shape."""
        if (found := slices.find(self._flow, atom)) is not None:
            atom = found.stack
        return self._flow.any_maker(slices.unshaped(self._flow, atom)) is None

    def _may_have_company(self, member: Member) -> bool:
        """Whether it keeps no large temporary array alive while it waits for the others."""
        reads = member.spec.operands(member.reads)
        return all(self._is_stored(read.operand) for read in (*reads.b, *reads.residual))

    def _can_move(self, indices: Iterable[int]) -> bool:
        """Whether equations can move behind a call. No product may, so calls form no cycle."""
        equations = [self._flow.equations[i] for i in indices]
        return not any(x.effects or _multiplies(x) for x in equations)

    def _can_wait(self, group: _Group, index: int) -> bool:
        """Whether the members can be computed as late as the product with this index."""
        flow = self._flow
        results = [flow.equations[i].outvars[0] for i in group.members]
        moved = flow.dependents(results, index)
        values = [*results, *(x for i in moved for x in flow.equations[i].outvars)]
        held = [x for x in values if max(flow.users(x), default=0) > index]
        return self._can_move(moved) and _bytes(held) >= _bytes(results)

    def _with_norm(self, group: _Group) -> _Group:
        """The same group, with the normalisation of its rows if it can take that in."""
        a, b = (read.operand for read in group.members[group.place].reads[:2])
        *_, of_a = self._expressions.of(a).lineage()
        *_, of_b = self._expressions.of(b).lineage()
        # `jnp.einsum` may put attention's weights on either side.
        ways = itertools.chain(
            ((a, of_a, x) for x in normalization.normalizations(of_a)),
            ((a, of_a, x) for x in softmax.softmaxes(of_a) if type_of(a).dtype == np.float32),
            ((b, of_b, x) for x in softmax.softmaxes(of_b) if type_of(b).dtype == np.float32),
        )
        return next(filter(None, (self._taking_in(group, *way) for way in ways)), group)

    def _taking_in(
        self, group: _Group, rows: Atom, origin: Node, found: Normalization
    ) -> _Group | None:
        flow, node_of = self._flow, self._expressions.of
        inside = terms.equations_of(origin, found)
        for member in group.members.values():
            for atom in (*member.operands, *(read.operand for read in member.reads)):
                if (lineage := list(node_of(atom).lineage()))[-1] is origin:
                    inside.update(x.index for x in lineage if x.index is not None)

        # The call can stand in for the rows as the members read them, and for no other value.
        made = [x for i in inside for x in flow.equations[i].outvars]
        identity, own = _identity(node_of(rows)), inside | set(group.members)
        same = [x for x in made if _identity(node_of(x)) == identity]
        returned = tuple(x for x in made if not own.issuperset(flow.users(x)))
        reads = [read.operand for member in group.members.values() for read in member.reads]
        needed = [*returned, *(x for x in _variables(reads) if x in made)]
        if len(returned) > 1 or not all(x in same for x in needed):
            return None
        moved = flow.dependents(returned, group.place, own)
        operands = [x for member in group.members.values() for x in member.operands]
        if not self._can_move(moved) or any(flow.open_maker(x) in moved for x in operands + reads):
            return None

        # Rows that nothing else needs must not stay alive beside the members' results.
        later = moved | set(group.members)
        is_needed = any(i > group.place or i in later for i in self._readers(found.rows, inside))
        if not is_needed and type_of(found.rows).dtype != type_of(rows).dtype:
            return None
        parameters = tuple(None if x is None else Read(x) for x in found.parameters)
        norm = Norm(Read(found.rows), found.form, parameters)

        def reading_rows(member: Member) -> Member:
            flags = [any(read.operand is x for x in same) for read in member.reads]
            pairs = zip(member.reads, flags, strict=True)
            return member._replace(reads=tuple(Read(x.operand, flag) for x, flag in pairs))

        members = {i: reading_rows(member) for i, member in group.members.items()}
        return _Group(members, norm._replace(is_in_place=not is_needed), inside, returned)

    def _readers(self, var: Var, but: set[int]) -> Iterator[int]:
        """The equations that read a value, after any casts and reshapes."""
        for user in set(self._flow.users(var)) - but:
            results = self._flow.equations[user].outvars if user < len(self._flow.equations) else ()
            if len(results) == 1 and self._expressions.of(results[0]).keeps_elements:
                yield from self._readers(results[0], but)
            else:
                yield user


def _call(flow: Dataflow, group: _Group, names: dict[Var, Var]) -> Equation:
    results = [flow.equations[i].outvars[0] for i in group.members]
    results += [names[x] for x in group.returned]
    return joint_lib.equation_of(group.joint, flow.equations[group.place], results)


def _in_order(equations: Sequence[Equation]) -> list[Equation]:
    """Each equation stays where it is, unless it has to wait for an operand."""
    missing = {x for equation in equations for x in equation.outvars}
    ordered: list[Equation] = []
    waiting: list[Equation] = []
    for latest in equations:
        # What waits is in order, and none of it can follow unless the latest does.
        candidates, waiting = [latest, *waiting], []
        for equation in candidates:
            if missing.isdisjoint(_variables(equation.invars)):
                ordered.append(equation)
                missing.difference_update(equation.outvars)
            else:
                waiting.append(equation)
        if waiting and waiting[0] is latest:
            waiting = [*waiting[1:], latest]
    assert not waiting
    return ordered


def joined(jaxpr: Jaxpr, surroundings: Surroundings, is_skipped: IsSkipped) -> Jaxpr:
    """The same object, if there is nothing to join."""
    if not any(map(joint_lib.as_member, jaxpr.eqns)):
        return jaxpr
    flow = Dataflow(jaxpr.replace(eqns=_live(jaxpr)))
    flow.closed.update(i for i, x in enumerate(flow.equations) if is_skipped(x))
    if not (groups := _Planner(flow, surroundings).groups()):
        return jaxpr

    # Others read the normalised rows from the call. Its plain program still reads the original.
    names = {x: Var(x.aval) for group in groups for x in group.returned}
    owners = {i: group for group in groups for i in (*group.inside, *group.members)}

    def renamed(atoms: Sequence[Atom], owner: _Group | None = None) -> list[Atom]:
        own = owner.returned if owner else ()
        return [x if isinstance(x, Literal) or x in own else names.get(x, x) for x in atoms]

    calls = {group.place: _call(flow, group, names) for group in groups}
    taken = {i for group in groups for i in group.members} - set(calls)
    kept = {i: calls.get(i, x) for i, x in enumerate(flow.equations) if i not in taken}
    equations = [x.replace(invars=renamed(x.invars, owners.get(i))) for i, x in kept.items()]
    result: Jaxpr = jaxpr.replace(eqns=_in_order(equations), outvars=renamed(jaxpr.outvars))
    return result
