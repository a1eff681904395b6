"""The NNX layers that can be trained."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import lax
from jax.typing import DTypeLike

from jax_gemm._src.core.activation import Activation, canonicalize
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.gated import Gated
from jax_gemm._src.flax import common
from jax_gemm._src.ops.arguments import OutSharding
from jax_gemm._src.ops.dense import matmul, mlp
from jax_gemm._src.ops.moe import moe

Initializer = Any
Metadata = Mapping[str, Any]

_NO_METADATA: Metadata = MappingProxyType({})
_KERNEL_INIT = nnx.initializers.lecun_normal()
_EXPERTS_INIT = nnx.initializers.lecun_normal(batch_axis=0)


def value_of(variable: Any) -> Any:
    return None if variable is None else variable[...]


def result_dtype(preferred: Any, bias: Any) -> Any:
    """In Flax, a bias widens a narrower product."""
    return (
        preferred if preferred is None or bias is None else jnp.promote_types(preferred, bias.dtype)
    )


def _is_plain(layer: Any) -> bool:
    """Whether it is known to compute just a product, its bias and any `activation` of ours."""
    known = (nnx.Linear.__call__, nnx.LinearGeneral.__call__, Linear.__call__)
    return (
        isinstance(layer, nnx.Linear | nnx.LinearGeneral)
        and type(layer).__call__ in known
        and not common.has_own_product(layer)
    )


def _is_packed(layer: Any) -> bool:
    return hasattr(layer, "_packed_operands")


def _fuses(layer: Any) -> bool:
    """Whether a block may read this layer's parameters, and not call it."""
    is_known = (
        not layer._has_own_call
        if _is_packed(layer)
        else _is_plain(layer) and isinstance(layer, nnx.Linear)
    )
    extras = (getattr(layer, name, None) for name in ("activation", "preferred_element_type"))
    return layer is None or (is_known and all(x is None for x in extras))


def _are_stored_alike(gate: Any, up: Any) -> bool:
    """One of them may be packed and the other not, or be packed for a block that shares it."""
    first, second = (x.kernel._format_in_use() if _is_packed(x) else None for x in (gate, up))
    return gate is None or first == second


def _operands(layer: Any, x: Any) -> tuple[Any, Any, Any]:
    """x, the kernel and the bias, for a layer of ours, a stock one or a packed one."""
    if _is_packed(layer):
        operands: tuple[Any, Any, Any] = layer._packed_operands(x)
        return operands
    given = x, layer.kernel[...], value_of(layer.bias)
    if getattr(layer, "promote_dtype", promote_dtype) is promote_dtype:
        return common.promote(layer.dtype, *given)
    x, kernel, bias = layer.promote_dtype(given, dtype=layer.dtype)
    return x, kernel, bias


def _both_layers(block: "MLP | MoE", x: Any) -> tuple[Any, Any, Any, Any, Any]:
    """x, w_in, b_in, w_out and b_out."""
    x, w_in, b_in = _operands(block.up, x)
    if block.gate is not None:
        _, w_gate, b_gate = _operands(block.gate, x)
        w_in, b_in = Gated(w_gate, w_in), Gated(b_gate, b_in)
    _, w_out, b_out = _operands(block.down, x)
    return x, w_in, b_in, w_out, b_out


class Linear(nnx.Linear):
    """`flax.nnx.Linear`, with the bias and any `activation` fused into its product.

    It has the same arguments, parameters and initial values, so checkpoints load either way.
    `activation` and `config` are as in `jax_gemm.matmul`.

    >>> from flax import nnx
    >>> layer = jg.nnx.Linear(3, 4, activation="gelu", rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((2, 3))).shape, layer.kernel.shape
    ((2, 4), (3, 4))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        activation: Activation = None,
        config: Config | None = None,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, **options)
        self.activation, self.config = canonicalize(activation, "Linear"), config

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
      activation, config: as in `jax_gemm.mlp`.

    >>> from flax import nnx
    >>> block = jg.nnx.MLP(8, 32, activation="silu", gated=True, rngs=nnx.Rngs(0))
    >>> x = jnp.ones((2, 8))
    >>> block(x, residual=x).shape
    (2, 8)
    """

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
        kernel_init: Initializer = _KERNEL_INIT,
        bias_init: Initializer = nnx.initializers.zeros,
        out_kernel_init: Initializer = _KERNEL_INIT,
        out_bias_init: Initializer = nnx.initializers.zeros,
        kernel_metadata: Metadata = _NO_METADATA,
        bias_metadata: Metadata = _NO_METADATA,
        out_kernel_metadata: Metadata = _NO_METADATA,
        out_bias_metadata: Metadata = _NO_METADATA,
        config: Config | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        shared: dict[str, Any] = {"use_bias": use_bias, "dtype": dtype, "param_dtype": param_dtype}
        shared |= {"precision": precision, "config": config, "rngs": rngs}
        first = _named(kernel_init, bias_init, kernel_metadata, bias_metadata)
        last = _named(out_kernel_init, out_bias_init, out_kernel_metadata, out_bias_metadata)
        out_features = in_features if out_features is None else out_features
        self.gate = Linear(in_features, hidden_features, **shared, **first) if gated else None
        self.up = Linear(in_features, hidden_features, **shared, **first)
        self.down = Linear(hidden_features, out_features, **shared, **last)
        self.activation = canonicalize(activation, "MLP")
        self.precision, self.config = precision, config

    def __call__(
        self,
        inputs: jax.Array,
        out_sharding: OutSharding = None,
        *,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        layers = self.gate, self.up, self.down
        if not (all(map(_fuses, layers)) and _are_stored_alike(self.gate, self.up)):
            hidden = self.up(inputs)
            gate = common.activate(
                self.activation, self.gate(inputs) if self.gate else hidden, "MLP"
            )
            sharding = {} if out_sharding is None else {"out_sharding": out_sharding}
            y = self.down(gate * hidden if self.gate else gate, **sharding)
            return y if residual is None else y + residual
        return mlp(
            *_both_layers(self, inputs),
            activation=self.activation,
            residual=residual,
            precision=self.precision,
            out_sharding=out_sharding,
            config=self.config,
        )


def _named(*values: Any) -> dict[str, Any]:
    names = ("kernel_init", "bias_init", "kernel_metadata", "bias_metadata")
    return dict(zip(names, values, strict=True))


class Experts(nnx.Module):
    """The parameters of one linear layer for each expert."""

    def __init__(self, shape: tuple[int, int, int], rngs: nnx.Rngs, **options: Any) -> None:
        def param(name: str, shape: tuple[int, ...]) -> nnx.Param[Any]:
            values = options[f"{name}_init"](rngs.params(), shape, options["param_dtype"])
            return nnx.Param(values, **options[f"{name}_metadata"])

        self.kernel = param("kernel", shape)
        self.bias = param("bias", shape[::2]) if options["use_bias"] else None
        self.dtype = options["dtype"]


class MoE(nnx.Module):
    """A mixture of experts: a softmax router sends each token to `top_k` MLPs, and drops none.

    A call returns the result and the load-balancing loss, `E * sum(share * probability)` over the
    E experts' shares of the choices and their mean probabilities. It is 1 when all are equal. Add a
    small multiple of it to the training loss.

    `router` is a `Linear` without a bias that computes in float32. `gate`, `up` and `down` have a
    `kernel` of shape `[E, in, out]` and, with `use_bias`, a `bias` of shape `[E, out]`.

    Args:
      normalize: whether the chosen experts' weights are scaled to sum to 1. By default they are,
        unless `top_k` is 1, where the router would then get no gradient from the result.
      kernel_init, out_kernel_init: get the whole `[E, in, out]` shape.
      router_kernel_init, router_kernel_metadata: those of `router`.
      All others: as in `MLP`.

    >>> from flax import nnx
    >>> layer = jg.nnx.MoE(8, 16, num_experts=4, top_k=2, rngs=nnx.Rngs(0))
    >>> y, balance = layer(jnp.zeros((5, 8)))
    >>> y.shape, float(balance)
    ((5, 8), 1.0)
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int = 2,
        *,
        activation: Activation = "silu",
        gated: bool = True,
        normalize: bool | None = None,
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = _EXPERTS_INIT,
        bias_init: Initializer = nnx.initializers.zeros,
        out_kernel_init: Initializer = _EXPERTS_INIT,
        out_bias_init: Initializer = nnx.initializers.zeros,
        router_kernel_init: Initializer = _KERNEL_INIT,
        kernel_metadata: Metadata = _NO_METADATA,
        bias_metadata: Metadata = _NO_METADATA,
        out_kernel_metadata: Metadata = _NO_METADATA,
        out_bias_metadata: Metadata = _NO_METADATA,
        router_kernel_metadata: Metadata = _NO_METADATA,
        config: Config | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if not 1 <= top_k <= num_experts:
            raise ValueError(
                f"MoE: top_k={top_k} must lie between 1 and num_experts={num_experts}."
            )
        self.router = Linear(
            in_features,
            num_experts,
            use_bias=False,
            dtype=jnp.promote_types(param_dtype, jnp.float32),
            param_dtype=param_dtype,
            precision=precision,
            kernel_init=router_kernel_init,
            kernel_metadata=router_kernel_metadata,
            config=config,
            rngs=rngs,
        )
        shared = {"use_bias": use_bias, "dtype": dtype, "param_dtype": param_dtype}
        first = _named(kernel_init, bias_init, kernel_metadata, bias_metadata) | shared
        last = (
            _named(out_kernel_init, out_bias_init, out_kernel_metadata, out_bias_metadata) | shared
        )
        shape = (num_experts, in_features, hidden_features)
        self.gate = Experts(shape, rngs, **first) if gated else None
        self.up = Experts(shape, rngs, **first)
        self.down = Experts((num_experts, hidden_features, in_features), rngs, **last)
        self.activation, self.top_k = canonicalize(activation, "MoE"), top_k
        self.normalize = top_k > 1 if normalize is None else normalize
        self.precision, self.config = precision, config

    def __call__(
        self, inputs: jax.Array, out_sharding: OutSharding = None
    ) -> tuple[jax.Array, jax.Array]:
        for part in (self.gate, self.up, self.down):
            if not (part is None or isinstance(part, Experts) or _is_packed(part)):
                raise TypeError(
                    f"MoE: its experts cannot be replaced by a {type(part).__name__}. Change their "
                    "kernel and bias, or call jax_gemm.moe from a layer of your own."
                )
        probabilities = jax.nn.softmax(self.router(inputs))
        weights, chosen = lax.top_k(probabilities, self.top_k)
        if self.normalize:
            weights /= weights.sum(-1, keepdims=True)
        x, w_in, b_in, w_out, b_out = _both_layers(self, inputs)
        y = moe(
            x,
            w_in,
            w_out,
            chosen,
            weights,
            b_in=b_in,
            b_out=b_out,
            activation=self.activation,
            precision=self.precision,
            out_sharding=out_sharding,
            config=self.config,
        )
        experts, tokens = probabilities.shape[-1], tuple(range(probabilities.ndim - 1))
        choices = jax.nn.one_hot(chosen, experts, dtype=jnp.int32).sum((*tokens, -2))
        count = jnp.maximum(choices.sum(), 1).astype(probabilities.dtype)
        shares = choices.astype(count.dtype) / count
        balance = (shares * probabilities.sum(tokens)).sum() * self.top_k / count
        return y, experts * balance.astype(probabilities.dtype)
