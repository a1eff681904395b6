"""Converted checkpoints run on the native kernels."""

import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.checkpoints import encoders
from tests.checkpoints.encoders import layer
from tests.support import backends, oracle
from tests.support.oracle import Random, assert_accurate

# One for each form of QArray. The other formats give one of these again.
DISTINCT = (
    *(f"gguf {kind}" for kind in encoders.GGUF_KINDS),
    "gptq",
    "gptq of 8 bits",
    "compressed int4",
    "compressed nvfp4",
    "block fp8",
)


class ProductsTest(backends.BackendTest):
    @parameterized.product(backend=("cpu", "host-sm80", "cuda"), name=DISTINCT)
    def test_multiplies_natively_dense_and_grouped(self, backend, name):
        self.use(backend)
        stored, x, sizes = layer(name), Random()(3, 512), np.int32([2, 1])
        packed, weights = jg.pack(stored.convert(), transpose_b=True), stored.weights.mT
        dense, grouped = self.run_natively(
            lambda x, w: (self.matmul(x, w), self.ragged_dot(x, w, sizes)), x, packed
        )
        assert_accurate(dense, oracle.matmul(x, weights))
        assert_accurate(grouped, oracle.ragged_dot(x, weights, sizes))
