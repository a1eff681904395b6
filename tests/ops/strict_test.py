"""No public function relies on the promotions that JAX can be told to refuse."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.support import backends, oracle, quantized_oracle
from tests.support.products import products
from tests.support.required import import_or_skip


class StrictTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.numpy_rank_promotion("raise"))
        self.enter_context(jax.numpy_dtype_promotion("strict"))

    @parameterized.parameters(
        ("cpu", "bfloat16", True),
        ("xla", "bfloat16", True),
        (backends.RAGGED_DOT, "float32", False),
    )
    def test_every_product_lowers_under_vmap_and_grad(self, backend, dtype, x64):
        self.use(backend, must_run=backend != "cpu")
        self.enter_context(jax.enable_x64(x64))
        for name, product in products(dtype).items():
            if backend == backends.RAGGED_DOT and not name.startswith(("ragged", "moe")):
                continue
            with self.subTest(name):
                args = jax.tree.map(lambda x: np.stack([x, x]), product.args)
                step = jax.vmap(functools.partial(product.step, self.config), (0, None))
                text = jax.jit(step).lower(args, product.cotangent()).as_text()
                self.assertEqual("@jax_gemm" in text, backend == "cpu")

    @parameterized.parameters("cpu", "xla", backends.RAGGED_DOT)
    def test_mapped_groups(self, backend):
        self.use(backend)
        x, w, sizes = oracle.Random()(2, 7, 3), oracle.Random()(2, 3, 4), np.array([[2, 3], [0, 6]])
        for activation in ("silu", lambda z: z * jax.nn.sigmoid(z)):
            layer = functools.partial(self.ragged_dot, activation=activation)
            for i, y in enumerate(np.asarray(jax.vmap(layer, (0, None, 0))(x, w, sizes))):
                oracle.assert_accurate(y, oracle.ragged_dot(x[i], w, sizes[i], None, "silu"))

    def test_the_layer_of_experts(self):
        nnx = import_or_skip("flax.nnx")
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            layer, x = jg.nnx.MoE(4, 8, 3, rngs=nnx.Rngs(0)), oracle.Random()(5, 4)
            wanted = layer(x)
        jax.tree.map(np.testing.assert_array_equal, layer(x), wanted)

    @parameterized.parameters("cpu", "xla")
    def test_integers(self, backend):
        self.use(backend)
        a, b = (quantized_oracle.integers(oracle.Random(), t, 4, 4) for t in ("uint8", "int8"))
        columns = np.arange(4)
        y = self.integer_matmul(
            a,
            b,
            columns,
            a_zero_point=3,
            b_zero_point=columns,
            requantize=jg.Requantize.from_scale(np.full(4, 2.0**-8), 5),
        )
        sums = quantized_oracle.integer_matmul(a, b, columns, 3, columns)
        np.testing.assert_array_equal(y, quantized_oracle.requantize(sums, 2**30, -7, 5, -128, 127))

    @parameterized.parameters("cpu", "xla")
    def test_quantised_rows_in_mapped_groups(self, backend):
        self.use(backend)
        x, sizes = oracle.Random()(2, 7, 8), np.array([[2, 3], [0, 6]])
        w = jg.quantize(oracle.Random()(2, 8, 4))
        found = jax.vmap(self.ragged_dot, (0, None, 0))(x, jg.pack(w, activations=jnp.int8), sizes)
        rows, floats = quantized_oracle.quantized_rows(x), quantized_oracle.dequantize(w)
        for i, y in enumerate(np.asarray(found)):
            oracle.assert_accurate(y, oracle.ragged_dot(rows[i], floats, sizes[i]))

    @parameterized.parameters(
        {"dtype": jnp.int4, "block": 8},
        {"dtype": jnp.uint8, "symmetric": False},
        {"dtype": jnp.float8_e5m2, "axis": None},
    )
    def test_quantize_and_pack(self, **options):
        w = jg.quantize(oracle.Random()(16, 3, dtype="bfloat16"), **options)
        for same in (jg.QArray(w.values, w.scale, w.zero_point), jg.pack(w).unpack()):
            oracle.assert_same_bits(same.dequantize(), quantized_oracle.dequantize(w))
