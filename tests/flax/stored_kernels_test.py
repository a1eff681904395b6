"""Layers whose kernel is a QArray or a Packed: ours, stock ones, and stock ones with our hook."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from flax import linen, nnx

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support import quantized_oracle as exact
from tests.support.oracle import Random, assert_accurate, assert_close
from tests.support.quantized_oracle import dequantize

X, BIAS = Random()(2, 3, 16), Random(1)(24)
FORMS = {"qarray": lambda w: w, "packed": jg.pack}


def weights(*shape, seed=2):
    return exact.random_weights(Random(seed), "int8", *shape)


class StoredKernelsTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        self.use("cpu")

    @parameterized.parameters(*FORMS)
    def test_dense(self, form):
        layer, w = jg.linen.Dense(24, activation="gelu", config=self.config), weights(16, 24)
        kernel = linen.Partitioned(FORMS[form](w), ("in", "out"))
        variables = {"params": {"kernel": kernel, "bias": BIAS}}
        y = self.run_natively(layer.apply, variables, X)
        assert_accurate(y, oracle.matmul(X, dequantize(w), BIAS, "gelu"), "float32")
        narrow = layer.clone(dtype=jnp.bfloat16)
        self.assertEqual(jax.eval_shape(narrow.apply, variables, X).dtype, jnp.bfloat16)
        with self.assertRaisesRegex(ValueError, r"kernel int8\[16, 24\].*16 inputs and 8 features"):
            layer.clone(features=8).apply(variables, X)

    @parameterized.parameters(("qarray", True), ("packed", True), ("packed", False))
    def test_mlp(self, form, alike):
        block = jg.nnx.MLP(16, 24, gated=True, use_bias=False, rngs=nnx.Rngs(0), config=self.config)
        gate, up, down = weights(16, 24), weights(16, 24, seed=3), weights(24, 16)
        block.gate.kernel = nnx.Param(FORMS[form](gate) if alike else dequantize(gate))
        block.up.kernel, block.down.kernel = (nnx.Param(FORMS[form](w)) for w in (up, down))
        expected = oracle.mlp(X, dequantize(jg.Gated(gate, up)), None, dequantize(down), None)
        assert_close(nnx.jit(lambda block: block(X))(block), expected)
        self.assertLen(jg.explain(block, X), 2 if alike else 3)

    def test_moe(self):
        block = jg.nnx.MoE(16, 24, 1, 1, gated=False, rngs=nnx.Rngs(0), config=self.config)
        up, down = weights(1, 16, 24), weights(1, 24, 16)
        block.up.kernel, block.down.kernel = nnx.Param(up), nnx.Param(jg.pack(down))
        expected = oracle.mlp(X, dequantize(up)[0], None, dequantize(down)[0], None, "silu")
        assert_close(nnx.jit(lambda block: block(X)[0])(block), expected)

    @parameterized.parameters(*FORMS)
    def test_for_inference_leaves_such_a_kernel(self, form):
        layer, w = jg.nnx.Linear(16, 24, use_bias=False, rngs=nnx.Rngs(0)), weights(16, 24)
        layer.kernel = nnx.Param(FORMS[form](w))
        with self.assertWarnsRegex(UserWarning, "a QArray or a Packed already"):
            layer = jg.nnx.for_inference(layer, quantize="int8")
        assert_accurate(layer(X), oracle.matmul(X, dequantize(w)), "float32")

    def test_stock_layers_with_the_hook(self):
        w = weights(3, 16, 24)
        expected = np.einsum("bhk,hkn->bn", oracle.wide(X), dequantize(w))
        options = {"axis": (1, 2), "use_bias": False, "dot_general": jg.dot_general}
        dense = linen.DenseGeneral(24, promote_dtype=lambda *arrays, dtype: arrays, **options)
        assert_close(self.run_natively(dense.apply, {"params": {"kernel": w}}, X), expected)
        options |= {"promote_dtype": lambda arrays, dtype: arrays, "rngs": nnx.Rngs(0)}
        layer = nnx.LinearGeneral((3, 16), 24, **options)
        layer.kernel = nnx.Param(jg.pack(w))
        assert_close(self.run_natively(layer, X), expected)

    def test_stock_layers_read_a_qarray(self):
        w = weights(16, 24)
        expected = oracle.matmul(X, dequantize(w), BIAS)
        variables = {"params": {"kernel": w, "bias": BIAS}}
        assert_accurate(jax.jit(linen.Dense(24).apply)(variables, X), expected)
        layer = nnx.Linear(16, 24, rngs=nnx.Rngs(0))
        layer.kernel, layer.bias = nnx.Param(w), nnx.Param(jnp.asarray(BIAS))
        assert_accurate(self.run_natively(self.accelerate(layer), X), expected)
