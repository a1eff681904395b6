"""A bias's gradient, which the product for the weights' gradient sums on its way."""

import jax
import numpy as np
from absl.testing import parameterized

from tests.support import backends, oracle
from tests.support.oracle import Random


class BiasGradientTest(backends.BackendTest):
    def gradient(self, x, w, bias, ct):
        _, pull = jax.vjp(lambda w, bias: self.matmul(x, w, bias), w, bias)
        return pull(ct)[1]

    @parameterized.product(backend=backends.ONE_OF_EACH)
    def test_the_sums_of_a_batch_are_rounded_once(self, backend):
        """The matrices' sums are 301 and -300, and bfloat16 does not hold the first."""
        self.use(backend)
        x, w = Random()(2, 301, 8, dtype="bfloat16"), Random(1)(2, 8, 16, dtype="bfloat16")
        ct = np.ones((2, 301, 16), x.dtype)
        ct[1], ct[1, 0] = -1, 0
        found = self.gradient(x, w, Random(2)(16, dtype="bfloat16"), ct)
        np.testing.assert_array_equal(oracle.wide(found), np.ones(16))

    @parameterized.product(backend=backends.ONE_OF_EACH)
    def test_a_layer_without_inputs(self, backend):
        self.use(backend)
        x, w, ct = Random()(5, 0), Random()(0, 16), Random(1)(5, 16)
        found = self.gradient(x, w, Random(2)(16), ct)
        oracle.assert_accurate(found, oracle.matmul(np.ones(5), ct))
