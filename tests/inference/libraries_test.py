"""`for_inference` on the models of Flax, Equinox and Keras, each skipped if it is not installed."""

import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.support.inference import assert_close, inputs, packed_leaves, weights
from tests.support.required import import_or_skip

IDS = np.arange(10).reshape(2, 5) * 6


def filled(tree):
    """Gives every array or type of one other values, without compiling any initialiser."""
    seeds = iter(range(1000))

    def fill(x):
        return weights(*x.shape, seed=next(seeds)) if hasattr(x, "shape") else x

    return jax.tree.map(fill, tree)


class LibrariesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_matmul_precision("highest"))

    def check(self, fn, params, x, count, jit=jax.jit):
        fast, packed = jg.for_inference(fn, params, x[:1, :2], quantize="int8_weights")
        self.assertLen(packed_leaves(packed), count)
        self.assertNotIn("decoded", str(jg.explain(fast, packed, x)))
        assert_close(jit(fast)(packed, x), jit(fn)(params, x))

    def test_linen(self):
        nn = import_or_skip("flax.linen")

        class Block(nn.Module):
            @nn.compact
            def __call__(self, x, _):
                x += nn.MultiHeadDotProductAttention(2)(x)
                return x + jg.linen.Dense(32, activation="gelu")(nn.Conv(32, 1)(x)), None

        class Model(nn.Module):
            @nn.compact
            def __call__(self, ids):
                table = nn.Embed(64, 32)
                options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
                x, _ = nn.scan(nn.remat(Block), length=2, **options)()(table(ids), None)
                return table.attend(x)

        variables = filled(jax.eval_shape(Model().init, jax.random.key(0), IDS))
        self.check(Model().apply, variables, IDS, count=7)

    def test_nnx(self):
        nnx = import_or_skip("flax.nnx")

        class Model(nnx.Module):
            def __init__(self, rngs):
                self.table = nnx.Embed(64, 32, rngs=rngs)
                self.layers = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(
                    jax.random.split(rngs(), 2)
                )
                self.experts = jg.nnx.MoE(32, 32, num_experts=2, top_k=1, rngs=rngs)

            def __call__(self, ids):
                x = nnx.jit(nnx.Embed.__call__)(self.table, ids)
                for _ in range(2):
                    x, _ = nnx.scan(lambda x, layer: (x + layer(x), None))(x, self.layers)
                return self.table.attend(self.experts(x)[0])

        graph, state = nnx.split(nnx.eval_shape(lambda: Model(nnx.Rngs(0))))
        self.check(
            lambda state, ids: nnx.merge(graph, state, copy=True)(ids), filled(state), IDS, 5
        )

    def test_nnx_modules_as_parameters_and_as_state(self):
        nnx = import_or_skip("flax.nnx")
        layer = filled(nnx.eval_shape(lambda: nnx.Linear(32, 32, rngs=nnx.Rngs(0))))
        total, x = nnx.Variable(jnp.zeros(32)), inputs(32)

        def step(layer, total, x):
            total[...] += layer(x)

        fast, packed = jg.for_inference(step, layer, total, x, quantize="int8_weights")
        self.assertLen(packed_leaves(packed), 1)
        nnx.jit(fast)(packed, total, x)
        assert_close(total[...], layer(x))

    def test_equinox(self):
        eqx = import_or_skip("equinox")

        class Model(eqx.Module):
            table: eqx.nn.Embedding
            attention: eqx.nn.MultiheadAttention
            mlp: eqx.nn.MLP

            def __call__(self, ids):
                x = jax.vmap(self.table)(ids)
                return jax.vmap(self.mlp)(self.attention(x, x, x))

        def make(key):
            table, attention = (
                eqx.nn.Embedding(64, 32, key=key),
                eqx.nn.MultiheadAttention(2, 32, key=key),
            )
            return Model(table, attention, eqx.nn.MLP(32, 16, 48, 1, jax.nn.gelu, key=key))

        model = filled(eqx.filter_eval_shape(make, jax.random.key(0)))
        self.check(lambda model, ids: jax.vmap(model)(ids), model, IDS, 7, eqx.filter_jit)

    def test_keras(self):
        with mock.patch.dict(os.environ, KERAS_BACKEND="jax"):
            keras = import_or_skip("keras")
        layers, zeros = keras.layers, {"kernel_initializer": "zeros"}
        ids = keras.Input((None,), dtype="int32")
        x = layers.Embedding(64, 32, embeddings_initializer="zeros")(ids)
        x = layers.MultiHeadAttention(2, 16, **zeros)(x, x)
        x = layers.BatchNormalization()(layers.Conv1D(32, 1, **zeros)(x))
        model = keras.Model(ids, layers.Dense(48, "relu", **zeros)(x))
        for variable, value in zip(
            model.trainable_variables, filled(model.trainable_variables), strict=True
        ):
            variable.assign(value)
        state = [x.value for x in model.non_trainable_variables]

        fast, packed = jg.for_inference(
            model.stateless_call, model.trainable_variables, state, IDS[:1], quantize="int8_weights"
        )
        self.assertLen(packed_leaves(packed), 7)
        values = [x.value for x in model.trainable_variables]
        expected = jax.jit(model.stateless_call)(values, state, IDS)
        assert_close(jax.jit(fast)(packed, state, IDS), expected)
