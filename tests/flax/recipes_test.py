"""The layers with a recipe have the parameters of the float model, and train in 8 bits."""

import jax
import numpy as np
from absl.testing import parameterized
from flax import nnx

import jax_gemm as jg
from tests.support import oracle, recipe_oracle
from tests.support.oracle import assert_accurate

X = oracle.Random()(40, 32)
LAYERS = {
    "Linear": lambda **options: jg.nnx.Linear(32, 16, rngs=nnx.Rngs(0), **options),
    "MLP": lambda **options: jg.nnx.MLP(32, 16, gated=True, rngs=nnx.Rngs(0), **options),
    "MoE": lambda **options: jg.nnx.MoE(32, 16, 4, rngs=nnx.Rngs(0), **options),
}


def with_recipe(layer):
    return sum("recipe int8" in x.reason for x in jg.explain(layer.__call__, X))


class LayerRecipeTest(parameterized.TestCase):
    @parameterized.parameters(("Linear", 1), ("MLP", 2), ("MoE", 2))
    def test_a_recipe_has_no_state_and_ends_with_packing(self, name, products):
        layer, floats = LAYERS[name](recipe="int8"), LAYERS[name]()
        jax.tree.map(np.testing.assert_array_equal, nnx.state(layer), nnx.state(floats))
        self.assertEqual((with_recipe(layer), with_recipe(floats)), (products, 0))
        self.assertEqual(with_recipe(jg.nnx.for_inference(layer, "int8_weights")), 0)
        with self.assertRaisesRegex(ValueError, f"{name}: unknown recipe 'int3'"):
            LAYERS[name](recipe="int3")

    def test_the_values_of_linear_and_dense(self):
        linear, dense = LAYERS["Linear"](recipe="int8"), jg.linen.Dense(16, recipe="int8")
        kernel = np.asarray(linear.kernel[...])
        variables = {"params": {"kernel": kernel, "bias": np.zeros(16, np.float32)}}
        for y in (linear(X), dense.apply(variables, X)):
            assert_accurate(y, recipe_oracle.matmul(X, kernel, "int8"))

    def test_lora_adapters_stay_parameters_over_a_packed_layer(self):
        rngs = nnx.Rngs(0)
        base = nnx.Linear(32, 16, use_bias=False, rngs=rngs)
        model = jg.nnx.for_inference(nnx.LoRA(32, 4, 16, base_module=base, rngs=rngs), "int4")
        found = nnx.grad(lambda m: m(X).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
        expected = (oracle.wide(X) @ oracle.wide(model.lora_a[...])).T @ np.ones((40, 16))
        oracle.assert_close(found["lora_b"][...], expected, 1e-3)
