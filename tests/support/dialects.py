"""The operations and transformations of composed_test.py: in stock JAX, on our products, and exact.

Every value is a matrix of rows. A block is a function of such a matrix and of the parameters.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jax_gemm as jg
from tests.support import oracle, tape

EXPERTS = 2

# The very function of relu, with another derivative.
straight_through = jax.custom_jvp(jax.nn.relu.fun)
straight_through.defjvps(lambda dz, *_: dz)

ACTIVATIONS = {
    None: lambda z: z,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_erf": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
    "straight_through": straight_through,
}
POLICIES = {
    "checkpoint": None,
    "checkpoint dots": jax.checkpoint_policies.dots_saveable,
    "checkpoint gemms": jg.gemms_saveable,
}


def group_sizes(x):
    """They leave the last rows in no group."""
    return np.array([x.shape[0] // 4 + 1, x.shape[0] // 2], np.int32)


def expert_ids(x):
    return np.random.default_rng(0).integers(-1, EXPERTS, (x.shape[0], 2), np.int32)


def is_explicit():
    return bool(jax.sharding.get_abstract_mesh().explicit_axes)


def like_rows(x, w):
    """The `out_sharding` that leaves a product split like x. Whole weights need none."""
    is_split = is_explicit() and any(jax.typeof(w).sharding.spec)
    return P(jax.typeof(x).sharding.spec[0], None) if is_split else None


class Stock:
    def __init__(self, config=None, has_ragged_dot=False):
        """`config` is for `accelerate` and our products."""
        self.config, self.has_ragged_dot = config, has_ragged_dot

    def cast(self, x, dtype):
        return x.astype(dtype)

    def dot(self, x, w):
        return jnp.matmul(x, w, out_sharding=like_rows(x, w))

    def activate(self, name, z):
        return ACTIVATIONS[name](z)

    def softmax(self, z):
        return jax.nn.softmax(z)

    def expert(self, w, g):
        return (jax.sharding.reshard(w, P()) if is_explicit() else w)[g]

    def layer(self, x, w, bias, activation, residual=None):
        z = self.dot(x, w)
        y = self.activate(activation, z if bias is None else z + bias)
        return y if residual is None else y + residual

    def gated(self, x, gate, up, activation):
        return self.layer(x, gate, None, activation) * self.dot(x, up)

    def mlp(self, x, w_in, bias, w_out, activation, residual=None):
        return self.layer(self.layer(x, w_in, bias, activation), w_out, None, None, residual)

    def gemm(self, x, w, c):
        return self.dot(x, w) * 0.75 + c * -0.5

    def grouped(self, x, w, activation):
        sizes = group_sizes(x)
        if self.has_ragged_dot:
            return self.activate(activation, lax.ragged_dot(x, w, sizes))
        owner = np.searchsorted(sizes.cumsum(), np.arange(x.shape[0]), "right")[:, None]
        first, second = (self.dot(x, self.expert(w, g)) * (owner == g) for g in range(EXPERTS))
        return self.activate(activation, first + second)

    def moe(self, x, w_in, w_out, shares, activation):
        def part(g):
            own = shares * (expert_ids(x) == g)
            y = self.mlp(x, self.expert(w_in, g), None, self.expert(w_out, g), activation)
            return y * (own[:, :1] + own[:, 1:])

        return part(0) + part(1)

    def transform(self, name, block):
        """`vmap` and `shard_map` give each half of the rows to the block."""

        def scan(x, params):
            return lax.scan(lambda x, _: (block(x, params), None), x, length=2)[0]

        def vmap(x, params):
            return jax.vmap(block, (0, None))(x.reshape(2, -1, x.shape[1]), params).reshape(x.shape)

        def vmap_weights(x, params):
            both = jax.tree.map(lambda p: jnp.stack([p, -p]), params)
            return jax.vmap(block)(x.reshape(2, -1, x.shape[1]), both).reshape(x.shape)

        def shard_map(x, params):
            params = jax.sharding.reshard(params, P()) if is_explicit() else params
            return jax.shard_map(block, in_specs=(P("d"), P()), out_specs=P("d"))(x, params)

        if name in POLICIES:
            return jax.checkpoint(block, policy=POLICIES[name])
        if name == "jit":
            return jax.jit(block)
        if name == "accelerate":
            return self.accelerate(block)
        return {f.__name__: f for f in (scan, vmap, vmap_weights, shard_map)}[name]

    def accelerate(self, function):
        return function


class Accelerated(Stock):
    def accelerate(self, function):
        return jg.accelerate(function, config=self.config)


class Own(Accelerated):
    def call(self, product, x, w, *args, activation=None, **options):
        if activation is not None:
            options["activation"] = ACTIVATIONS[activation]
        split = [like_rows(x, y) for y in jax.tree.leaves((w, args)) if isinstance(y, jax.Array)]
        out_sharding = next(filter(None, split), None)
        return product(x, w, *args, out_sharding=out_sharding, config=self.config, **options)

    def dot(self, x, w):
        if x.dtype != w.dtype:
            return self.call(jg.matmul, x, w)
        return self.call(jg.dot_general, x, w, (((1,), (0,)), ((), ())))

    def layer(self, x, w, bias, activation, residual=None):
        return self.call(jg.matmul, x, w, bias, activation=activation, residual=residual)

    def gated(self, x, gate, up, activation):
        return self.call(jg.matmul, x, jg.Gated(gate, up), activation=activation)

    def mlp(self, x, w_in, bias, w_out, activation, residual=None):
        mlp = functools.partial(jg.mlp, activation=None, residual=residual)
        return self.call(mlp, x, w_in, bias, w_out, None, activation=activation)

    def gemm(self, x, w, c):
        return self.call(jg.gemm, x, w, c=c, alpha=0.75, beta=-0.5)

    def grouped(self, x, w, activation):
        return self.call(jg.ragged_dot, x, w, group_sizes(x), activation=activation)

    def moe(self, x, w_in, w_out, shares, activation):
        moe = functools.partial(jg.moe, activation=None)
        return self.call(moe, x, w_in, w_out, expert_ids(x), shares, activation=activation)


class Exact(Stock):
    """On `tape.Node`s. Nothing is rounded, and there are no devices."""

    def cast(self, x, dtype):
        return x

    def dot(self, x, w):
        return x @ w

    def activate(self, name, z):
        if name == "tanh":
            value, slope = np.tanh(z.value), np.cosh(z.value) ** -2
        elif name == "straight_through":
            value, slope = np.maximum(z.value, 0), 1
        else:
            value, slope = oracle.value_and_slope(name, z.value)
        return tape.Node(value, z.scaled(slope))

    def softmax(self, z):
        return tape.softmax(z)

    def expert(self, w, g):
        return w[g]

    def transform(self, name, block):
        def halves(x, params):
            half, sign = x.shape[0] // 2, -1 if name == "vmap_weights" else 1
            others = {key: p * sign for key, p in params.items()}
            return tape.concatenate(block(x[:half], params), block(x[half:], others))

        if name == "scan":
            return lambda x, params: block(block(x, params), params)
        return halves if name in ("vmap", "vmap_weights", "shard_map") else block
