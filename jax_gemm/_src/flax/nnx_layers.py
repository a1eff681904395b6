"""The dense NNX layers that can be trained, and what they share with `MoE`.

Each has the parameters of its stock counterpart, so checkpoints load either way. `MLP` and `MoE`
hold their weights in inner layers, but do not call those: they read the parameters, and run the
whole block as one fused operation. A user, or `for_inference`, may replace an inner layer. So a
block checks in each call that it knows what its layers compute, and if it does not, `MLP` calls
them one by one.
"""

import functools
from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeGuard

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import lax
from jax.typing import DTypeLike

from jax_gemm._src.core import recipes
from jax_gemm._src.core.activation import Activation, canonicalize
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.gated import Gated
from jax_gemm._src.core.recipes import RecipeName
from jax_gemm._src.flax import common
from jax_gemm._src.operands.packed import Packed
from jax_gemm._src.operands.qarray import QArray
from jax_gemm._src.ops.arguments import OutSharding
from jax_gemm._src.ops.contraction import is_stored
from jax_gemm._src.ops.dense import matmul, mlp

if TYPE_CHECKING:
    from jax_gemm._src.flax.nnx_moe import Experts, MoE
    from jax_gemm._src.flax.nnx_packed import PackedExperts

Initializer = nnx.Initializer
Metadata = Mapping[str, Any]

NO_METADATA: Metadata = MappingProxyType({})
KERNEL_INIT = nnx.initializers.lecun_normal()


class Initialization(TypedDict):
    """The arguments of a layer that say how its parameters are made."""

    kernel_init: Initializer
    bias_init: Initializer
    kernel_metadata: Metadata
    bias_metadata: Metadata


class LayerOperands(NamedTuple):
    """What one layer multiplies and adds, in the dtypes that it computes in."""

    x: jax.Array
    kernel: jax.Array | QArray | Packed
    bias: jax.Array | None


class _BlockOperands(NamedTuple):
    """The arrays of a block of two layers, named as in `mlp` and `moe`."""

    x: jax.Array
    w_in: jax.Array | QArray | Packed | Gated
    b_in: jax.Array | Gated | None
    w_out: jax.Array | QArray | Packed
    b_out: jax.Array | None


def value_of(variable: nnx.Variable[jax.Array] | None) -> jax.Array | None:
    return None if variable is None else variable[...]


def result_dtype(preferred: DTypeLike | None, bias: jax.Array | None) -> DTypeLike | None:
    """In Flax, a bias widens a narrower product."""
    if preferred is None or bias is None:
        return preferred
    return jnp.promote_types(preferred, bias.dtype)


def _is_plain_linear(layer: object) -> bool:
    """Whether it is known to compute just a product, its bias and any `activation` of ours."""
    known = (nnx.Linear.__call__, nnx.LinearGeneral.__call__, Linear.__call__)
    return (
        isinstance(layer, nnx.Linear)
        and type(layer).__call__ in known
        and not common.has_own_product(layer)
    )


def is_packed(layer: object) -> TypeGuard["PackedExperts"]:
    return hasattr(layer, "_packed_operands")


def _fuses(layer: object) -> bool:
    """Whether a block may read this layer's parameters, and not call it."""
    if layer is None:
        return True
    is_known = not layer._has_own_call if is_packed(layer) else _is_plain_linear(layer)
    extras = (getattr(layer, name, None) for name in ("activation", "preferred_element_type"))
    return is_known and all(x is None for x in extras)


def _storage(layer: "Linear") -> Hashable:
    """How its kernel is quantised or packed, or None for floats."""
    if is_packed(layer):
        return layer.kernel._format_in_use()
    kernel = layer.kernel[...]
    if not is_stored(kernel):
        return None
    leaves, structure = jax.tree.flatten(kernel)
    return structure, tuple((x.shape, x.dtype) for x in leaves)


def _are_stored_alike(gate: "Linear | None", up: "Linear") -> bool:
    """Whether one product can read both kernels.

    Only one of them may be quantised or packed, or one may be packed for another block that shares
    it.
    """
    return gate is None or _storage(gate) == _storage(up)


def _operands(layer: "nnx.Linear | Experts", x: jax.Array) -> LayerOperands:
    """Reads a layer of ours, a stock one, or either of those after it has been packed."""
    if is_packed(layer):
        return layer._packed_operands(x)
    kernel = layer.kernel[...]
    floats = common.stand_in(kernel, getattr(layer, "param_dtype", jnp.float32))
    given = x, floats, value_of(layer.bias)
    promote = getattr(layer, "promote_dtype", promote_dtype)
    if promote is promote_dtype:
        promoted = LayerOperands(*common.promote(layer.dtype, *given))
    else:
        promoted = LayerOperands(*promote(given, dtype=layer.dtype))
    return promoted._replace(kernel=kernel) if is_stored(kernel) else promoted


def block_operands(block: "MLP | MoE", inputs: jax.Array) -> _BlockOperands:
    up = _operands(block.up, inputs)
    gate = None if block.gate is None else _operands(block.gate, up.x)
    down = _operands(block.down, up.x)
    return _BlockOperands(
        x=up.x,
        w_in=up.kernel if gate is None else Gated(gate.kernel, up.kernel),
        b_in=up.bias if gate is None else Gated(gate.bias, up.bias),
        w_out=down.kernel,
        b_out=down.bias,
    )


def set_recipe(layer: "Linear | MLP | MoE", recipe: RecipeName | None) -> None:
    """Without one, the layer has the structure that it had in release 0.1.0."""
    if recipes.checked(type(layer).__name__, recipe) is not None:
        layer.recipe = recipe


def recipe_in_use(block: "MLP | MoE") -> RecipeName | None:
    """A recipe is for training, and ends when `for_inference` packs the block's weights."""
    return None if any(map(is_packed, (block.gate, block.up, block.down))) else block.recipe


class Linear(nnx.Linear):
    """`flax.nnx.Linear`, with the bias and any `activation` fused into its product.

    It has the same arguments, parameters and initial values, so checkpoints load either way.
    `activation`, `config` and `recipe` are as in `jax_gemm.matmul`. The value of `kernel` may be
    replaced by a `QArray` or a `Packed`, here and in `MLP` and `MoE`.

    >>> from flax import nnx
    >>> layer = jg.nnx.Linear(3, 4, activation="gelu", rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((2, 3))).shape, layer.kernel.shape
    ((2, 4), (3, 4))
    """

    recipe: RecipeName | None = None  # Layers that release 0.1.0 pickled have none of their own.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        activation: Activation = None,
        config: Config | None = None,
        recipe: RecipeName | None = None,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, **options)
        self.activation, self.config = canonicalize(activation, "Linear"), config
        set_recipe(self, recipe)

    def __call__(self, inputs: jax.Array, out_sharding: OutSharding = None) -> jax.Array:
        if common.has_own_product(self):
            return common.activate(
                self.activation, super().__call__(inputs, out_sharding), "Linear"
            )
        x, kernel, bias = _operands(self, inputs)
        return matmul(
            x,
            kernel,
            bias,
            activation=self.activation,
            precision=self.precision,
            preferred_element_type=result_dtype(self.preferred_element_type, bias),
            out_sharding=out_sharding,
            config=self.config,
            recipe=self.recipe,
        )


class MLP(nnx.Module):
    """`down(activation(up(x)))`, or if `gated`, `down(activation(gate(x)) * up(x))`.

    `gate`, `up` and `down` are `Linear` layers, made in that order, so a stock block with those
    names has the same checkpoints. They run as one `jax_gemm.mlp`, or one by one if any is
    replaced by another kind of layer, such as a LoRA one.

    Args:
      out_features: by default `in_features`.
      kernel_init, bias_init, kernel_metadata, bias_metadata: those of `gate` and `up`.
      out_kernel_init, out_bias_init, out_kernel_metadata, out_bias_metadata: those of `down`.
      use_bias, dtype, param_dtype, precision, rngs: as in `flax.nnx.Linear`.
      activation, config, recipe: as in `jax_gemm.mlp`.

    >>> from flax import nnx
    >>> block = jg.nnx.MLP(8, 32, activation="silu", gated=True, rngs=nnx.Rngs(0))
    >>> x = jnp.ones((2, 8))
    >>> block(x, residual=x).shape
    (2, 8)
    """

    recipe: RecipeName | None = None  # Layers that release 0.1.0 pickled have none of their own.

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Activation = "gelu",
        gated: bool = False,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = KERNEL_INIT,
        bias_init: Initializer = nnx.initializers.zeros,
        out_kernel_init: Initializer = KERNEL_INIT,
        out_bias_init: Initializer = nnx.initializers.zeros,
        kernel_metadata: Metadata = NO_METADATA,
        bias_metadata: Metadata = NO_METADATA,
        out_kernel_metadata: Metadata = NO_METADATA,
        out_bias_metadata: Metadata = NO_METADATA,
        config: Config | None = None,
        recipe: RecipeName | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        set_recipe(self, recipe)
        linear = functools.partial(
            Linear,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            config=config,
            recipe=recipe,
            rngs=rngs,
        )
        first = Initialization(
            kernel_init=kernel_init,
            bias_init=bias_init,
            kernel_metadata=kernel_metadata,
            bias_metadata=bias_metadata,
        )
        self.gate = linear(in_features, hidden_features, **first) if gated else None
        self.up = linear(in_features, hidden_features, **first)
        self.down = linear(
            hidden_features,
            in_features if out_features is None else out_features,
            kernel_init=out_kernel_init,
            bias_init=out_bias_init,
            kernel_metadata=out_kernel_metadata,
            bias_metadata=out_bias_metadata,
        )
        self.activation = canonicalize(activation, "MLP")
        self.precision, self.config = precision, config

    def __call__(
        self,
        inputs: jax.Array,
        out_sharding: OutSharding = None,
        *,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        """Applies the block to `[..., in_features]`, and adds any `residual` in its last kernel."""
        layers = self.gate, self.up, self.down
        if not (all(map(_fuses, layers)) and _are_stored_alike(self.gate, self.up)):
            y = _layer_by_layer(self, inputs, out_sharding)
            return y if residual is None else y + residual
        return mlp(
            **block_operands(self, inputs)._asdict(),
            activation=self.activation,
            residual=residual,
            precision=self.precision,
            out_sharding=out_sharding,
            config=self.config,
            recipe=recipe_in_use(self),
        )


def _layer_by_layer(block: MLP, inputs: jax.Array, out_sharding: OutSharding) -> jax.Array:
    """Calls a block's layers, which may be of any kind, and need not take `out_sharding`."""
    hidden = block.up(inputs)
    if block.gate:
        hidden = common.activate(block.activation, block.gate(inputs), "MLP") * hidden
    else:
        hidden = common.activate(block.activation, hidden, "MLP")
    if out_sharding is None:
        return block.down(hidden)
    return block.down(hidden, out_sharding=out_sharding)
