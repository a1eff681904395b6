"""accelerate on Flax's models, whose objects it must leave as the function would."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import jax_gemm as jg
from tests.accelerate.accelerate_test import ComparingTest, R, X
from tests.support import oracle


class AccelerateFlaxTest(ComparingTest):
    def test_containers_of_arguments_are_neither_sorted_nor_copied(self):
        layer, log = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), []

        def fn(mixed, log, **named):
            log.append([*mixed, *named])
            named["a"][1].bias[...] += 1

        jg.accelerate(fn)({"one": 1, 2: 2}, log, z=0, a={"last": None, 1: layer})
        self.assertEqual(log, [["one", 2, "z", "a"]])
        np.testing.assert_array_equal(layer.bias[...], [1, 1])

    def test_the_gradient_of_stock_attention(self):
        self.use("cpu")
        model, x = linen.MultiHeadDotProductAttention(2), np.stack([X, R])
        params = model.init(jax.random.key(0), x)
        grad = jax.grad(lambda params, x: jnp.sin(model.apply(params, x)).sum())
        self.run_natively(self.accelerate(grad), params, x)
        self.assert_same(self.accelerate(grad), grad, params, x, tolerance=1e-4)
        self.assertRaisesRegex(TypeError, "model's `apply`", self.accelerate(model), x)

    def test_nnx_objects_keep_their_identity_and_every_change(self):
        self.use("cpu")
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(32, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs))

        def change(model, x):
            model.last = nnx.Cache(model(x))
            model.eval()
            return model, nnx.Sequential(model.layers[0], model.layers[0])

        for fn in (model.__call__, functools.partial(nnx.Sequential.__call__, model)):
            before = np.asarray(model.layers[1].mean[...])
            self.accelerate(fn)(X)
            self.assertTrue((model.layers[1].mean[...] != before).all())
        same, tied = self.accelerate(change)(model, X)
        self.assertIs(same, model)
        self.assertEqual({id(x) for x in tied.layers}, {id(model.layers[0])})
        self.assertEqual((model.last.shape, model.layers[1].use_running_average), (X.shape, True))

    def test_a_training_step_updates_its_nnx_objects(self):
        self.use("cpu")

        def make():
            rngs = nnx.Rngs(0)
            return nnx.Sequential(
                nnx.Linear(32, 32, rngs=rngs),
                nnx.BatchNorm(32, rngs=rngs),
                nnx.Dropout(0.5, rngs=rngs),
            )

        def step(model, x):
            loss, grads = nnx.value_and_grad(lambda model: (model(x) * R).sum())(model)
            params = nnx.state(model, nnx.Param)
            nnx.update(model, jax.tree.map(lambda p, g: p - 0.01 * g, params, grads))
            return loss

        found = []
        for run in (step, self.accelerate(step), nnx.jit(self.accelerate(step))):
            model = make()
            losses = [run(model, jnp.asarray(X)) for _ in range(2)]
            found.append((losses, jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))))
        for ours in found[1:]:
            oracle.assert_close(ours, jax.device_get(found[0]), 1e-4)
        frozen = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
        self.assert_same(self.accelerate(frozen), frozen.__call__, X)
