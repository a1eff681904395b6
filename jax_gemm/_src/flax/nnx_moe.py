"""The NNX mixture of experts: its parameters, and the router that chooses each token's experts."""

import functools
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jax_gemm._src.core.activation import Activation, canonicalize
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.recipes import RecipeName
from jax_gemm._src.experts.dispatch import DispatchName
from jax_gemm._src.flax.nnx_layers import (
    KERNEL_INIT,
    MLP,
    NO_METADATA,
    Initialization,
    Initializer,
    Linear,
    Metadata,
    block_operands,
    is_packed,
    recipe_in_use,
    set_recipe,
)
from jax_gemm._src.ops.arguments import OutSharding
from jax_gemm._src.ops.moe import ExpertAxis, checked_parallelism, moe

Scores = Literal["softmax", "sigmoid"]

_EXPERTS_INIT = nnx.initializers.lecun_normal(batch_axis=0)
# Sigmoids can all be 0, and so can the softmax of experts that a bias has chosen. The derivative
# divides by the square of this.
_LEAST_TOTAL = 1e-12


class Experts(nnx.Module):
    """The parameters of one linear layer for each expert. `shape` is `[E, in, out]`."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        rngs: nnx.Rngs,
        *,
        use_bias: bool,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        kernel_init: Initializer,
        bias_init: Initializer,
        kernel_metadata: Metadata,
        bias_metadata: Metadata,
    ) -> None:
        def param(
            init: Initializer, shape: tuple[int, ...], metadata: Metadata
        ) -> nnx.Param[jax.Array]:
            return nnx.Param(init(rngs.params(), shape, param_dtype), **metadata)

        experts, _, outputs = shape
        self.kernel = param(kernel_init, shape, kernel_metadata)
        self.bias = param(bias_init, (experts, outputs), bias_metadata) if use_bias else None
        self.dtype = dtype


class MoE(nnx.Module):
    """A mixture of experts: a router sends each token to `top_k` MLPs.

    A call returns the result and the load-balancing loss, `E * sum(share * probability)` over the
    E experts' shares of the choices and their mean probabilities. It is 1 when all are equal. Add a
    small multiple of it to the training loss. With `return_dropped=True`, a call also returns how
    many assignments the capacity has dropped.

    `router` is a `Linear` without a bias that computes in float32, whatever the recipe. `gate`,
    `up` and `down` have a `kernel` of shape `[E, in, out]` and, with `use_bias`, a `bias` of shape
    `[E, out]`.

    Args:
      in_features, hidden_features: the width of the tokens, and that of one expert's hidden layer.
      normalize: whether the chosen experts' weights are scaled to sum to 1. By default they are,
        unless `top_k` is 1, where the router would then get no gradient from the result.
      scores: whether the experts' scores are the softmax of the router's result, or its sigmoids.
        For the loss, sigmoids are scaled to sum to 1.
      weight_scale: multiplies the chosen experts' weights, after `normalize`.
      use_selection_bias: adds `selection_bias`, an `nnx.BatchStat` of shape `[E]`, to the scores
        by which experts are chosen. The weights stay without it.
      selection_bias_rate: each call lowers the bias of experts with more than the mean load by
        this much, and raises that of those with less. `eval()` stops that, and `train()` resumes
        it.
      expert_groups: a pair `(groups, chosen)`. The experts form so many consecutive groups, and a
        token uses only the `chosen` groups whose two best scores have the greatest sum.
      shared_experts: adds `shared`, an `MLP` that is so many experts wide, and that every token
        goes through. Any other module may take its place.
      dispatch, capacity_factor, expert_axis: as in `jax_gemm.moe`.
      kernel_init, out_kernel_init: get the whole `[E, in, out]` shape.
      router_kernel_init, router_kernel_metadata: those of `router`.

    All other arguments are as in `MLP`.

    >>> from flax import nnx
    >>> layer = jg.nnx.MoE(8, 16, num_experts=4, top_k=2, rngs=nnx.Rngs(0))
    >>> y, balance = layer(jnp.zeros((5, 8)))
    >>> y.shape, float(balance)
    ((5, 8), 1.0)
    """

    # A layer has these only where it differs. By default it thus has the structure of release
    # 0.1.0.
    recipe: RecipeName | None = None
    scores: Scores = "softmax"
    weight_scale: float = 1.0
    selection_bias: nnx.BatchStat[jax.Array] | None = None
    selection_bias_rate: float = 0.0
    deterministic: bool = False
    expert_groups: tuple[int, int] | None = None
    shared: MLP | None = None
    dispatch: DispatchName | None = None
    capacity_factor: float | None = None
    expert_axis: ExpertAxis = None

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
        scores: Scores = "softmax",
        weight_scale: float = 1.0,
        use_selection_bias: bool = False,
        selection_bias_rate: float = 0.0,
        expert_groups: tuple[int, int] | None = None,
        shared_experts: int = 0,
        dispatch: DispatchName | None = None,
        capacity_factor: float | None = None,
        expert_axis: ExpertAxis = None,
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer = _EXPERTS_INIT,
        bias_init: Initializer = nnx.initializers.zeros,
        out_kernel_init: Initializer = _EXPERTS_INIT,
        out_bias_init: Initializer = nnx.initializers.zeros,
        router_kernel_init: Initializer = KERNEL_INIT,
        kernel_metadata: Metadata = NO_METADATA,
        bias_metadata: Metadata = NO_METADATA,
        out_kernel_metadata: Metadata = NO_METADATA,
        out_bias_metadata: Metadata = NO_METADATA,
        router_kernel_metadata: Metadata = NO_METADATA,
        config: Config | None = None,
        recipe: RecipeName | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        _check_choice(num_experts, top_k, scores, expert_groups)
        checked_parallelism("MoE", dispatch, capacity_factor, expert_axis)
        if shared_experts < 0:
            raise ValueError(f"MoE: shared_experts={shared_experts} cannot be negative.")
        if selection_bias_rate < 0 or (selection_bias_rate and not use_selection_bias):
            raise ValueError(
                f"MoE: selection_bias_rate={selection_bias_rate} cannot be negative, and needs "
                "use_selection_bias=True."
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
        experts = functools.partial(
            Experts, rngs=rngs, use_bias=use_bias, dtype=dtype, param_dtype=param_dtype
        )
        first = Initialization(
            kernel_init=kernel_init,
            bias_init=bias_init,
            kernel_metadata=kernel_metadata,
            bias_metadata=bias_metadata,
        )
        self.gate = experts((num_experts, in_features, hidden_features), **first) if gated else None
        self.up = experts((num_experts, in_features, hidden_features), **first)
        self.down = experts(
            (num_experts, hidden_features, in_features),
            kernel_init=out_kernel_init,
            bias_init=out_bias_init,
            kernel_metadata=out_kernel_metadata,
            bias_metadata=out_bias_metadata,
        )
        self.activation, self.top_k = canonicalize(activation, "MoE"), top_k
        self.normalize = top_k > 1 if normalize is None else normalize
        self.precision, self.config = precision, config
        set_recipe(self, recipe)
        options = {
            "scores": scores,
            "weight_scale": weight_scale,
            "selection_bias_rate": selection_bias_rate,
            "expert_groups": expert_groups and tuple(expert_groups),
            "dispatch": dispatch,
            "capacity_factor": capacity_factor,
            "expert_axis": expert_axis,
        }
        for name, value in options.items():
            if value != getattr(MoE, name):
                setattr(self, name, value)
        if use_selection_bias:
            self.selection_bias = nnx.BatchStat(jnp.zeros(num_experts, jnp.float32))
            self.deterministic = False
        if shared_experts:
            self.shared = MLP(
                in_features,
                shared_experts * hidden_features,
                activation=activation,
                gated=gated,
                use_bias=use_bias,
                dtype=dtype,
                param_dtype=param_dtype,
                precision=precision,
                config=config,
                recipe=recipe,
                rngs=rngs,
            )

    def __call__(
        self, inputs: jax.Array, out_sharding: OutSharding = None, *, return_dropped: bool = False
    ) -> tuple[Any, ...]:
        """Returns `(y, balance)` for `[..., in_features]`, or `(y, balance, dropped)`."""
        for part in (self.gate, self.up, self.down):
            if not (part is None or isinstance(part, Experts) or is_packed(part)):
                raise TypeError(
                    f"MoE: its experts cannot be replaced by a {type(part).__name__}. Change their "
                    "kernel and bias, or call jax_gemm.moe from a layer of your own."
                )
        logits = self.router(inputs)
        is_softmax = self.scores == "softmax"
        scores = jax.nn.softmax(logits) if is_softmax else jax.nn.sigmoid(logits)
        weights, chosen = _choose(self, scores)
        y, dropped = moe(
            **block_operands(self, inputs)._asdict(),
            expert_ids=chosen,
            weights=(_normalized(weights) if self.normalize else weights) * self.weight_scale,
            activation=self.activation,
            precision=self.precision,
            out_sharding=out_sharding,
            config=self.config,
            recipe=recipe_in_use(self),
            dispatch=self.dispatch,
            capacity_factor=self.capacity_factor,
            expert_axis=self.expert_axis,
            return_dropped=True,
        )
        if self.shared is not None:
            placed = {} if out_sharding is None else {"out_sharding": out_sharding}
            y += self.shared(inputs, **placed)  # type: ignore[arg-type]
        loads = jax.nn.one_hot(chosen, scores.shape[-1], dtype=jnp.int32).sum(range(chosen.ndim))
        if self.selection_bias is not None and self.selection_bias_rate and not self.deterministic:
            self.selection_bias[...] += self.selection_bias_rate * jnp.sign(loads.mean() - loads)
        loss = _balancing_loss(scores if is_softmax else _normalized(scores), loads, self.top_k)
        return (y, loss, dropped.sum(dtype=jnp.int32)) if return_dropped else (y, loss)


def _check_choice(experts: int, top_k: int, scores: str, groups: tuple[int, int] | None) -> None:
    if not 1 <= top_k <= experts:
        raise ValueError(f"MoE: top_k={top_k} must lie between 1 and num_experts={experts}.")
    if scores not in get_args(Scores):
        raise ValueError(f"MoE: unknown scores {scores!r}. Use 'softmax' or 'sigmoid'.")
    count, chosen = groups or (1, 1)
    if not (1 <= chosen <= count and experts % count == 0 and chosen * experts >= top_k * count):
        raise ValueError(
            f"MoE: expert_groups={groups} must be a number of groups that divides "
            f"num_experts={experts}, and how many of them a token uses, which must hold at least "
            f"top_k={top_k} experts."
        )


def _normalized(x: jax.Array) -> jax.Array:
    return x / jnp.maximum(x.sum(-1, keepdims=True), _LEAST_TOTAL)


def _choose(layer: MoE, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The scores and the ids of each token's experts."""
    if layer.selection_bias is None and layer.expert_groups is None:
        weights, chosen = lax.top_k(scores, layer.top_k)
        return weights, chosen
    ranks = lax.stop_gradient(scores)
    if layer.selection_bias is not None:
        ranks += lax.expand_dims(layer.selection_bias[...], range(ranks.ndim - 1))
    if layer.expert_groups is not None:
        count, used = layer.expert_groups
        grouped = ranks.reshape(*ranks.shape[:-1], count, ranks.shape[-1] // count)
        merits = lax.top_k(grouped, min(2, grouped.shape[-1]))[0].sum(-1)
        is_used = jax.nn.one_hot(lax.top_k(merits, used)[1], count, dtype=bool).any(-2)
        ranks = jnp.where(is_used[..., None], grouped, -jnp.inf).reshape(ranks.shape)
    chosen = lax.top_k(ranks, layer.top_k)[1]
    # Unlike a gather, this suits any sharding of the tokens, and its transpose is no scatter.
    is_chosen = jax.nn.one_hot(chosen, scores.shape[-1], dtype=bool)
    return jnp.where(is_chosen, scores[..., None, :], 0).sum(-1), chosen


def _balancing_loss(probabilities: jax.Array, loads: jax.Array, top_k: int) -> jax.Array:
    """`probabilities` is `[..., E]`, and `loads` counts the tokens that chose each expert."""
    count = jnp.maximum(loads.sum(), 1).astype(probabilities.dtype)
    shares = loads.astype(count.dtype) / count
    # There are `count / top_k` tokens, so this takes the mean of their probabilities.
    balance = (shares * probabilities.sum(range(probabilities.ndim - 1))).sum() * top_k / count
    loss: jax.Array = loads.size * balance.astype(probabilities.dtype)
    return loss
