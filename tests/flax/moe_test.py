"""The routers of `jg.nnx.MoE`, and its options for several devices. layers_test.py has the rest."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from flax import nnx
from scipy import special

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.collectives import kinds, make_mesh
from tests.support.experts import overflows

X = oracle.Random()(24, 16)
BIAS = oracle.Random(1)(8, scale=0.2)
DEEPSEEK = {
    "scores": "sigmoid",
    "weight_scale": 2.5,
    "use_selection_bias": True,
    "expert_groups": (4, 2),
    "shared_experts": 2,
}


def deepseek(**options):
    layer = jg.nnx.MoE(16, 8, 8, 3, rngs=nnx.Rngs(0), **DEEPSEEK, **options)
    layer.selection_bias[...] += BIAS
    return layer


def parameters_of(layer):
    return jax.device_get(nnx.to_pure_dict(nnx.state(layer, nnx.Param)))


def routing(p):
    scores = special.expit(oracle.wide(X) @ p["router"]["kernel"])
    ranks = (scores + BIAS).reshape(-1, 4, 2)
    worst = np.argsort(ranks.sum(-1))[:, :2]
    ranks[np.arange(len(X))[:, None], worst] = -np.inf
    return scores, np.argsort(-ranks.reshape(-1, 8))[:, :3]


def meant(p, dropped=False):
    def matrices(p):
        return jg.Gated(p["gate"]["kernel"], p["up"]["kernel"]), p["down"]["kernel"]

    scores, ids = routing(p)
    weights = np.take_along_axis(scores, ids, -1)
    weights *= 2.5 / weights.sum(-1, keepdims=True)
    w_in, w_out = matrices(p["shared"])
    y = oracle.moe(X, *matrices(p), np.where(dropped, -1, ids), weights)
    shares = np.bincount(ids.ravel(), minlength=8) / ids.size
    balance = 8 * shares @ (scores / scores.sum(-1, keepdims=True)).mean(0)
    return y + oracle.mlp(X, w_in, None, w_out, None, "silu"), balance


class MoETest(backends.BackendTest):
    def test_the_router_of_deepseek_v3(self):
        self.use("cpu")
        layer = deepseek()
        params = parameters_of(layer)
        self.assertEqual(params["shared"]["up"]["kernel"].shape, (16, 16))
        oracle.assert_close(layer(X), meant(params))
        grads = nnx.to_pure_dict(nnx.grad(lambda layer: sum(map(jnp.sum, layer(X))))(layer))
        along = jax.tree.map(lambda x: oracle.Random(5)(*x.shape), params)
        slope = oracle.derivative(lambda p: sum(map(np.sum, meant(p))), (params,), (along,), 1e-5)
        oracle.assert_close(sum(jax.tree.leaves(jax.tree.map(np.vdot, grads, along))), slope, 1e-4)
        jg.nnx.for_inference(layer := pickle.loads(pickle.dumps(layer)))
        oracle.assert_close(layer(X), meant(params))

    def test_a_bias_that_makes_every_rank_negative_changes_no_choice(self):
        self.use("cpu")
        layer = deepseek()
        layer.selection_bias[...] -= 2
        oracle.assert_close(layer(X), meant(parameters_of(layer)))

    def test_the_bias_follows_the_load_only_in_training(self):
        layer, call = deepseek(selection_bias_rate=0.01), nnx.jit(lambda layer: layer(X))
        loads = np.bincount(routing(parameters_of(layer))[1].ravel(), minlength=8)
        call(layer)
        layer.eval()
        call(layer)
        oracle.assert_close(layer.selection_bias[...], BIAS + 0.01 * np.sign(9 - loads))

    def test_scores_that_are_all_zero_give_no_nan(self):
        layer = jg.nnx.MoE(16, 8, 4, scores="sigmoid", rngs=nnx.Rngs(0))
        layer.router.kernel[...] = -jnp.ones((16, 4))
        y, balance = layer(np.full((2, 16), 100, np.float32))
        np.testing.assert_array_equal([*y.ravel(), balance], 0)
        x = np.repeat(np.arange(0, 8, 0.25, np.float32)[:, None], 16, 1)
        self.assertTrue(np.isfinite(jax.grad(lambda x: sum(map(jnp.sum, layer(x))))(x)).all())

    @parameterized.parameters("e", "a")
    def test_an_exchange_with_a_capacity(self, types):
        self.use("cpu")
        by_expert = {"out_sharding": ("e", None, None)}
        with jax.set_mesh(make_mesh((4,), "e", types)):
            layer = deepseek(
                dispatch="all_to_all",
                capacity_factor=1,
                kernel_metadata=by_expert,
                out_kernel_metadata=by_expert,
            )
            args = layer, jax.device_put(X, jax.P("e"))
            compiled = (
                jax.jit(lambda layer, x: layer(x, return_dropped=True)).lower(*args).compile()
            )
            *found, count = compiled(*args)
        params = parameters_of(layer)
        dropped = overflows(routing(params)[1], 8, 1, 4, 4)
        self.assertEqual(count, dropped.sum())
        self.assertGreater(count, 0)
        oracle.assert_close(found, meant(params, dropped))
        self.assertIn("all-to-all", kinds(compiled))

    @parameterized.parameters(
        ({"scores": "tanh"}, "Use 'softmax' or 'sigmoid'"),
        ({"expert_groups": (3, 1)}, "divides num_experts=8"),
        ({"expert_groups": (8, 1)}, "at least top_k=2"),
        ({"selection_bias_rate": 0.1}, "needs use_selection_bias"),
        ({"shared_experts": -1}, "cannot be negative"),
        ({"capacity_factor": 0}, "MoE: capacity_factor=0"),
        ({"dispatch": "ring"}, "MoE: unknown dispatch"),
    )
    def test_bad_arguments(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            jg.nnx.MoE(4, 4, 8, rngs=nnx.Rngs(0), **options)
