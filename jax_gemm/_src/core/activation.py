"""The activations that the kernels fuse, in plain JAX."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

NAMES = ("relu", "gelu", "gelu_erf", "silu")

# (1 + tanh(u)) / 2 is the logistic function of 2u, which has no cancellation for negative u.
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR

# Beyond this every smooth activation's slope is exactly 0 or 1, in float64 too.
_SATURATED = 1000.0


@dataclasses.dataclass(frozen=True)
class Clamp:
    """The activation `max(lo, min(hi, z))`. Its derivative is 0 at the bounds and beyond them.

    >>> jg.matmul(jnp.ones(1), jnp.array([[-1.0, 2.0, 9.0]]), activation=jg.Clamp(0, 6)).tolist()
    [0.0, 2.0, 6.0]
    """

    lo: float
    hi: float

    def __post_init__(self) -> None:
        for name in ("lo", "hi"):
            if not isinstance(bound := getattr(self, name), numbers.Real):
                raise TypeError(
                    f"Clamp: {name} must be a Python number, but is {bound!r}. "
                    "For traced bounds, pass a function that calls jnp.clip."
                )
            object.__setattr__(self, name, float(bound))
        if not self.lo <= self.hi:
            raise ValueError(f"Clamp: needs lo <= hi, but has lo={self.lo} and hi={self.hi}.")


Fused = str | Clamp | None
# One that the kernels do not know, and that therefore runs in JAX.
Unfused = Callable[[jax.Array], jax.Array]
Activation = Fused | Unfused

_FUNCTIONS: tuple[tuple[object, Fused], ...] = (
    (jax.nn.relu, "relu"),
    (jax.nn.gelu, "gelu"),
    (jax.nn.silu, "silu"),
    (jax.nn.relu6, Clamp(0, 6)),
)


def canonicalize(activation: Activation, caller: str) -> Activation:
    """Replaces a function that the kernels know by its name."""
    for function, fused in _FUNCTIONS:
        if activation is function:
            return fused
    if isinstance(activation, functools.partial) and activation.func is jax.nn.gelu:
        forms = {True: "gelu", False: "gelu_erf"}
        if not activation.args and set(activation.keywords) == {"approximate"}:
            return forms[bool(activation.keywords["approximate"])]
    if activation is None or isinstance(activation, Clamp) or callable(activation):
        return activation
    if isinstance(activation, str) and activation in NAMES:
        return activation
    raise ValueError(
        f"{caller}: unknown activation {activation!r}. Use one of {NAMES}, "
        "jax_gemm.Clamp(lo, hi), None, or any function, which then runs unfused."
    )


def name_of(activation: Fused) -> str | None:
    return "clamp" if isinstance(activation, Clamp) else activation


def _normal_cdf(z: jax.Array) -> jax.Array:
    return 0.5 * lax.erfc(z * -math.sqrt(0.5))


def _gelu_argument(z: jax.Array) -> jax.Array:
    return z * (_GELU_LINEAR + _GELU_CUBIC * z * z)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def value(activation: Fused, z: jax.Array) -> jax.Array:
    match activation:
        case "relu":
            return jnp.where(z < 0, 0, z)
        case "gelu":
            return z * lax.logistic(_gelu_argument(z))
        case "gelu_erf":
            return z * _normal_cdf(z)
        case "silu":
            return z * lax.logistic(z)
        case Clamp(lo, hi):
            return jnp.where(z < lo, lo, jnp.where(z > hi, hi, z))
    return z


def slope(activation: Fused, z: jax.Array) -> jax.Array:
    """The derivative of `value`. Naive differentiation gives inf * 0 for a large finite z."""
    match activation:
        case None:
            return jnp.ones_like(z)
        case "relu":
            return (z > 0).astype(z.dtype)
        case Clamp(lo, hi):
            return ((z > lo) & (z < hi)).astype(z.dtype)
    z = value(Clamp(-_SATURATED, _SATURATED), z)
    if activation == "gelu_erf":
        return _normal_cdf(z) + z * jnp.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
    u, du = (
        (z, 1)
        if activation == "silu"
        else (_gelu_argument(z), _GELU_LINEAR + 3 * _GELU_CUBIC * z * z)
    )
    return lax.logistic(u) * (1 + z * du * lax.logistic(-u))


@value.defjvp
def _value_jvp(
    activation: Fused, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return value(activation, *primals), tangents[0] * slope(activation, *primals)
