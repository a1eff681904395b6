"""The recipes for training in 8 bits, and the part that each tensor of a product plays in one.

A spec with a recipe and no formats is a product of floats that have yet to be quantised. Lowering
quantises them, and what is left is a spec with both, which multiplies the 8-bit values.
"""

from typing import Literal, NamedTuple, get_args

from jax_gemm._src.core.axes import Axes
from jax_gemm._src.core.formats import Role

RecipeName = Literal["fp8", "fp8_block", "mxfp8", "int8"]

# A layer's input, its weights, and its result or the gradient of that.
Part = Literal["x", "w", "dy"]

# A sum of so many products of symmetric int8 fits in int32.
MAX_INT8_STEPS = (2**31 - 1) // 127**2


class Rule(NamedTuple):
    element: str  # Of x and w.
    gradient_element: str
    # So many steps of the sum share a scale, which is then a power of two. With 0, all of them do.
    block: int = 0
    tiles_weights: bool = False  # Whether as many lines of w share it too.
    per_tensor: bool = False  # Whether all lines do.


RULES: dict[RecipeName, Rule] = {
    "fp8": Rule("float8_e4m3fn", "float8_e5m2", per_tensor=True),
    "fp8_block": Rule("float8_e4m3fn", "float8_e4m3fn", block=128, tiles_weights=True),
    "mxfp8": Rule("float8_e4m3fn", "float8_e4m3fn", block=32),
    "int8": Rule("int8", "int8"),
}

_ROLES: tuple[Role, ...] = get_args(Role)


class Recipe(NamedTuple):
    """A recipe as it applies to one product."""

    name: RecipeName
    parts: tuple[Part, ...] = ("x", "w", "dy")  # Those of a, b and the result.
    mapped: Axes = ()  # The axes that vmap has added. Each of their indices is a tensor of its own.

    @property
    def rule(self) -> Rule:
        return RULES[self.name]

    def part(self, role: Role) -> Part:
        return self.parts[_ROLES.index(role)]

    def rearranged(self, *roles: Role) -> "Recipe":
        """That of the product whose a, b and result are these tensors."""
        return self._replace(parts=tuple(map(self.part, roles)))


def checked(caller: str, name: RecipeName | None) -> RecipeName | None:
    """Checks the argument `recipe` of a public function."""
    if name is not None and not (isinstance(name, str) and name in RULES):
        raise ValueError(
            f"{caller}: unknown recipe {name!r}. Use one of {', '.join(map(repr, RULES))}, or None "
            "to multiply the floats as they are."
        )
    return name
