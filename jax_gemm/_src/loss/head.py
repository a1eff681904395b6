"""The primitive behind `cross_entropy`, and the order of its operands and results.

For each token it gives three numbers, of which the loss is `top - picked + log_sum`:

- `top`, the greatest logit. It only shifts the others, so it counts as a constant.
- `log_sum`, the logarithm of the sum of `exp(logit - top)`.
- `picked`, the logit of the token's label, or 0 if there is none.

The same primitive gives the tangents of the last two, and the transpose of that map. Both compute
the logits again, so no pass needs to keep them.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax

from jax_gemm._src.core.aliases import Aval
from jax_gemm._src.core.axes import Axes, select_type, vary_alike
from jax_gemm._src.core.spec import GemmSpec, Operands, Parts, flatten
from jax_gemm._src.primitive.primitive import make_gemm_primitive


class Arguments(NamedTuple):
    """The parts may be arrays, or anything that stands for them."""

    logits: Operands  # Those of their product.
    labels: Any
    statistics: Parts = ()  # For a derivative, `top` and `log_sum`.
    # For a tangent, those of the operands that move. For a cotangent, those of the two results.
    linear: Parts = ()

    def flat(self) -> list[Any]:
        return [*flatten(self.logits), self.labels, *self.statistics, *self.linear]


class Head(NamedTuple):
    spec: GemmSpec  # That of the logits, which end in the vocabulary and are not narrowed.
    softcap: float | None
    kind: Literal["value", "tangent", "cotangent"] = "value"
    moving: tuple[str, ...] = ()  # For a derivative, some of "a", "b" and "bias".

    @property
    def tokens(self) -> Axes:
        return self.spec.out[:-1]

    @property
    def vocabulary(self) -> int:
        return self.spec.out[-1]

    def moved(self, logits: Operands) -> Parts:
        return tuple(getattr(logits, name)[0] for name in self.moving)

    @property
    def operand_axes(self) -> list[Axes]:
        logits, pair = self.spec.operand_axes, (self.tokens,) * 2
        if self.kind == "value":
            return Arguments(logits, self.tokens).flat()
        linear = self.moved(logits) if self.kind == "tangent" else pair
        return Arguments(logits, self.tokens, pair, linear).flat()

    @property
    def result_axes(self) -> list[Axes]:
        if self.kind == "cotangent":
            return list(self.moved(self.spec.operand_axes))
        return [self.tokens] * (3 if self.kind == "value" else 2)

    def arguments(self, flat: Sequence[Any]) -> Arguments:
        labels, *rest = flat[len(flatten(self.spec.operand_axes)) :]
        return Arguments(self.spec.operands(flat), labels, tuple(rest[:2]), tuple(rest[2:]))


head_p = make_gemm_primitive("jax_gemm_cross_entropy")


@head_p.def_abstract_eval
def result_types(*avals: Aval, head: Head) -> list[Aval]:
    if head.kind == "cotangent":
        return [x.update(weak_type=False) for x in head.moved(head.arguments(avals).logits)]
    tokens = select_type(avals[0], head.spec.a, head.tokens)
    return [tokens.update(dtype=head.spec.out_dtype, weak_type=False)] * len(head.result_axes)


def bind(head: Head, arguments: Arguments) -> list[jax.Array]:
    return list(head_p.bind(*vary_alike(arguments.flat()), head=head))
