"""Decides whether a joint call runs as one, and makes that call of the CPU's second handler.

No exported program has such a call, so its attributes are no part of the schema. They are:

- `0.a_axes`, `1.a_axes` and so on: each member's own attributes, as in docs/ffi.md.
- `joint.counts`: how many tensors each member reads.
- `joint.norm` or `joint.softmax`, if it normalises its rows, as `norms` gives them.
- `joint.reads`: the tensors of the normalisation, and then those of each member. Each is the number
  of its operand, that of its index if the operand is a stack, its rank, and its sizes. The first is
  -1 for the normalised rows, and the second without an index.
- `key`: a hash of all of those and of the types, by which the handler remembers the decoded call.

The results are those of the members, and then the normalised rows.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from jax_gemm._src.backends import choice, dispatch, ffi, native, repack
from jax_gemm._src.backends.joint import Joint, Member, Read, plain_program
from jax_gemm._src.backends.site import Site
from jax_gemm._src.core.aliases import Aval, Shape, Shaped
from jax_gemm._src.sharding.partition import Run

_NORMALIZED_ROWS = _NO_INDEX = -1


@dataclasses.dataclass(frozen=True)
class Joined:
    """The members run in one call. Their choices are for `explain`."""

    choices: tuple[choice.Choice, ...]
    run: Run


def on_cpu(member: Member) -> choice.Choice | None:
    """The choice for a member of types, if on its own it would be nothing but one CPU call."""
    spec, types = member.spec, [read.operand for read in member.reads]
    if spec.config.backend not in (None, "cpu") or repack.is_needed(spec):
        return None
    if not hasattr(native.LIBRARIES["cpu"].module, "joint_handler"):
        return None
    alone = choice.on_one_device(spec, types, "cpu")
    if alone.call is None:
        return None
    dtypes = [x.dtype for x in (*alone.call.operands, *alone.call.results)]
    return alone if dtypes == [*(x.dtype for x in types), spec.out_dtype] else None


def key_of(attributes: ffi.Attributes, buffers: Sequence[Shaped]) -> NDArray[np.int64]:
    """It is the same in every process, since JAX's compilation cache keeps it."""
    entries, _ = jax.tree.flatten_with_path(attributes)
    values = [(str(path), np.asarray(x).dtype.name, np.asarray(x).tobytes()) for path, x in entries]
    types = [(x.shape, x.dtype.name) for x in buffers]
    digest = hashlib.blake2b(repr((values, types)).encode(), digest_size=16).digest()
    return np.frombuffer(digest, np.int64)


def _run(joint: Joint, calls: Sequence[ffi.Call], *flat: jax.Array) -> list[jax.Array]:
    numbers: dict[int, int] = {}  # For each position in `flat` that is passed, its number there.
    reads: list[int] = []

    def number(position: int) -> int:
        return numbers.setdefault(position, len(numbers))

    def add(read: Read, shape: Shape) -> None:
        if read.stack:
            reads.extend(map(number, read.stack))
        else:
            reads.extend(
                (_NORMALIZED_ROWS if read.is_normalized else number(read.operand), _NO_INDEX)
            )
        reads.extend((len(shape), *shape))

    attributes: ffi.Attributes = {}
    results, aliases = [call.results[0] for call in calls], {}
    if norm := joint.norm:
        for tensor, shape in zip((norm.rows, *norm.parameters), norm.form.shapes, strict=True):
            if tensor is not None:
                add(tensor, shape)
        attributes |= norm.form.attributes(*(x is not None for x in norm.parameters))
        read = next(x for member in joint.members for x in member.reads if x.is_normalized)
        like = flat[(*joint.returned, read.operand)[0]]
        others = [*norm.reads[1:], *(x for member in joint.members for x in member.reads)]
        sources = (x.stack[0] if x.stack else x.operand for x in others if not x.is_normalized)
        if norm.is_in_place and norm.rows.operand not in sources:
            aliases[reads[0]] = len(results)
        # XLA aliases only arrays of one shape.
        shape = flat[norm.rows.operand].shape if norm.is_in_place else like.shape
        results.append(jax.ShapeDtypeStruct(shape, like.dtype))
    for i, (member, call) in enumerate(zip(joint.members, calls, strict=True)):
        attributes |= {f"{i}.{name}": value for name, value in call.attributes.items()}
        for read in member.reads:
            add(read, flat[read.operand].shape)
    attributes["joint.counts"] = np.array([len(x.reads) for x in joint.members], np.int64)
    attributes["joint.reads"] = np.array(reads, np.int64)

    operands = [flat[position] for position in numbers]
    attributes["key"] = key_of(attributes, [*operands, *results])
    pairs = zip(joint.members, calls, strict=True)
    if any(dispatch.is_large(member.spec, call.operands) for member, call in pairs):
        operands.append(dispatch.token())
    handler = jax.ffi.ffi_call(native.JOINT_TARGET, results, input_output_aliases=aliases)
    found = handler(*operands, **attributes)
    return [*found[: len(calls)], *(found[-1].reshape(flat[i].shape) for i in joint.returned)]


def decide(
    site: Site, operands: Sequence[Aval], results: Sequence[Aval], *, joint: Joint
) -> Joined | choice.Nested:
    """How a call of `joint_p` runs: as one, or else as its plain program."""
    plain = choice.Nested(functools.partial(plain_program, joint=joint))
    is_plain_site = site.platform == "cpu" and not (site.spans_devices or site.is_exported)
    # Dead code may have left only what gains nothing from the call.
    if not is_plain_site or not joint.is_worth_a_call:
        return plain
    choices = tuple(filter(None, map(on_cpu, joint.on(operands).members)))
    if len(choices) < len(joint.members):
        return plain
    return Joined(choices, functools.partial(_run, joint, [x.call for x in choices if x.call]))
