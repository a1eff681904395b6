"""Bounded scratch, and arrays too large for offsets of 32 bits."""

import gc
import os
import unittest

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.oracle import Random

HUGE = unittest.skipUnless(
    os.environ.get("JAX_GEMM_TEST_HUGE"), "needs 17 GiB; set JAX_GEMM_TEST_HUGE=1"
)


class MemoryTest(backends.BackendTest):
    def tearDown(self):
        # JAX lets go of a call's arrays only after the next call and a collection.
        (jnp.ones(1) + 1).block_until_ready()
        gc.collect()
        super().tearDown()

    def test_cpu_scratch_is_bounded(self):
        self.use("cpu")
        x, w = np.ones((2100, 1100), jnp.bfloat16), np.ones((1100, 1100), jnp.bfloat16)
        layer = jax.jit(lambda x, w: self.matmul(x, jg.Gated(w, w))).lower(x, w).compile()
        self.assertTrue((layer(x, w) == jnp.bfloat16(1100**2)).all())
        self.assertLessEqual(layer.memory_analysis().temp_size_in_bytes, 0)
        self.assertBetween(backends.cpu_module.scratch_bytes(), 1, 32 << 20)

    @HUGE
    def test_algorithm_66_is_avoided_for_lines_2_to_the_31_bytes_apart(self):
        self.use("host-nothing")
        self.pretend_version(130100)
        buffer, w = jnp.ones(2**29 + 6), np.ones((6, 2), "f")
        for stride, algorithm in ((2**29 - 1, 66), (2**29, 1)):
            np.testing.assert_array_equal(self.gemm(jg.view(buffer, (2, 6), (stride, 1)), w), 6)
            self.assertEqual(self.record()["algorithm"], algorithm)

    @HUGE
    @parameterized.parameters(*backends.CPU, "cuda")
    def test_over_2_to_the_31_elements(self, backend):
        self.use(backend)
        rows, width = 2**19 + 5, 4096
        column = (np.arange(rows) % 251).astype("float16")
        big = self.matmul(column[:, None], np.ones((1, width), "float16"))
        for transpose_b in (False, True):
            ones = np.ones((9, width) if transpose_b else (width, 1), "float32")
            sums = self.matmul(
                big,
                ones.astype("float16"),
                transpose_b=transpose_b,
                preferred_element_type="float32",
            )
            np.testing.assert_array_equal(sums[:, -1], column.astype("float32") * width)
        last = self.matmul((np.arange(rows) == rows - 1).astype("float16"), big)
        np.testing.assert_array_equal(last, np.full(width, column[-1]))

        # As rows, as experts' weights, and as the gradients of each.
        sizes, w = [rows - 3, 0, 2], np.ones((3, width, 8), "float16")
        y, pull = jax.vjp(lambda x, w: self.ragged_dot(x, w, sizes), big, w / width)
        np.testing.assert_array_equal(y[:, -1], np.append(column[:-1], 0))
        dx, dw = pull(jnp.ones_like(y))
        np.testing.assert_array_equal(dx[-3:, -1], [8 / width, 8 / width, 0])
        np.testing.assert_array_equal(dw[1:, -1, -1], [0, column[-3:-1].sum()])
        del dx, pull
        last_expert = (np.arange(rows) == rows - 1).astype("int8")
        y, pull = jax.vjp(
            lambda w: self.ragged_dot(np.ones((1, 1), "float16"), w, last_expert), big[:, None]
        )
        np.testing.assert_array_equal(y[0], np.full(width, column[-1]))
        np.testing.assert_array_equal(pull(jnp.ones_like(y))[0][-2:, 0, -1], [0, 1])

    @HUGE
    @parameterized.parameters(*backends.ALL, "host-sm90")
    def test_rows_that_reach_beyond_2_to_the_31_elements(self, backend):
        self.use(backend)
        self.enter_context(jax.enable_x64(backend == "xla"))
        # To scatter into bfloat16, XLA would make a float32 copy of the whole buffer.
        stride, buffer = 2**28 + 8, np.zeros(2**31 + 128, "float16")
        rows = np.lib.stride_tricks.as_strided(buffer, (9, 32), (2 * stride, 2))
        rows[:], w = Random()(9, 32), Random(1)(32, 32, dtype="float16")
        buffer = jax.device_put(buffer)
        a, out = (jg.view(buffer, (9, 32), (stride, 1), offset) for offset in (0, 32))
        found = np.asarray(self.gemm(a, w, activation="silu", out=out))
        found = np.lib.stride_tricks.as_strided(found[32:], rows.shape, rows.strides)
        oracle.assert_accurate(found, oracle.matmul(rows, w, None, "silu"))

    @HUGE
    @parameterized.parameters("host-sm75", "host-sm80", "host-sm90", "cuda", "xla")
    def test_an_expert_beyond_2_to_the_31_elements(self, backend):
        self.use(backend)
        w, sizes = np.zeros((2**16 + 1, 8, 4096), jnp.bfloat16), np.zeros(2**16 + 1, np.int32)
        w[-1], sizes[-1] = 3, 2
        y = self.ragged_dot(np.ones((2, 8), jnp.bfloat16), w, sizes)
        np.testing.assert_array_equal(np.asarray(y).astype("float32"), 24)
