"""Packed and quantised operands over several devices."""

import functools

import jax
import numpy as np
from absl.testing import parameterized
from jax import P

import jax_gemm as jg
from tests import backends, oracle
from tests import quantized_oracle as exact
from tests.collectives import kinds, make_mesh
from tests.encoded_test import FEW_KINDS, as_seen, pack, weights
from tests.oracle import Random, assert_accurate, assert_same_bits
from tests.quantized_oracle import dequantize

both_types = parameterized.product(types=("a", "e"), kind=FEW_KINDS)


class EncodedShardingTest(backends.BackendTest):
    def start(self, types):
        self.use("cpu")
        self.mesh = make_mesh((4,), "d", types)

    def put(self, x, *spec):
        return jax.device_put(x, jax.NamedSharding(self.mesh, P(*spec)))

    def put_packed(self, w, *leading, k=None, n=None):
        """Panels are [N, K] and parameters [K, N]. One block cannot be split."""
        return jax.tree.map(
            lambda x: (
                self.put(x, *leading, n, k)
                if x.dtype == np.uint32
                else self.put(x, *leading, k if x.shape[-2] > 1 else None, n)
            ),
            w,
        )

    def run_sharded(self, fn, args, *out):
        """The result, and the kinds of collective that it took."""
        sharding = jax.NamedSharding(self.mesh, P(*out))
        fn = functools.partial(fn, out_sharding=sharding) if self.mesh.explicit_axes else fn
        with jax.set_mesh(self.mesh):
            compiled = jax.jit(fn, out_shardings=sharding).lower(*args).compile()
            return compiled(*args), set(kinds(compiled))

    @both_types
    def test_rows_columns_and_k(self, types, kind):
        self.start(types)
        x, w, bias = Random()(8, 192), weights(kind, 192, 64), Random()(64)
        x[5, 100] = np.nan
        expected = oracle.matmul(as_seen(kind, x), dequantize(w), bias, "gelu")
        layer = functools.partial(self.matmul, activation="gelu")
        for m, k, n in (("d", None, None), (None, None, "d"), (None, "d", None)):
            args = self.put(x, m, k), self.put_packed(pack(kind, w), k=k, n=n), self.put(bias, n)
            y, used = self.run_sharded(layer, args, m, n)
            assert_accurate(y, expected)
            self.assertEqual(used, {"all-reduce"} if k else set())
        assert_accurate(self.run_sharded(layer, args, "d", None)[0], expected)

    @parameterized.parameters("a", "e")
    def test_an_axis_that_ends_inside_a_panel_is_gathered(self, types):
        self.start(types)
        x, w = Random()(3, 31), weights("bfloat16", 31, 60)
        for split in ({"n": "d"}, {"k": "d"}):
            y, _ = self.run_sharded(self.matmul, (x, self.put_packed(jg.pack(w), **split)))
            assert_accurate(y, oracle.matmul(x, w))

    @parameterized.parameters("a", "e")
    def test_integers_are_summed_before_they_are_requantised(self, types):
        self.start(types)
        a, b = exact.integers(Random(), "uint8", 8, 64), exact.integers(Random(1), "int8", 64, 8)
        bias, rule = np.arange(8) * 999, (2**30 + np.arange(8), -9, 3)
        layer = functools.partial(
            self.integer_matmul, a_zero_point=99, b_zero_point=b[0], requantize=jg.Requantize(*rule)
        )
        expected = exact.requantize(exact.integer_matmul(a, b, bias, 99, b[0]), *rule, -128, 127)
        for out, collective in (((), "all-reduce"), ((None, "d"), "reduce-scatter")):
            y, used = self.run_sharded(
                layer, (self.put(a, None, "d"), self.put(b, "d"), bias), *out
            )
            assert_same_bits(y, expected.astype("int8"))
            self.assertEqual(used, {collective})

    @both_types
    def test_packing_and_the_gradient_keep_the_columns_apart(self, types, kind):
        self.start(types)
        x, w = self.put(Random()(8, 48)), weights(kind, 48, 64)
        with jax.set_mesh(self.mesh):
            packed = pack(kind, jax.tree.map(lambda x: self.put(x, None, "d"), w))
            jax.tree.map(assert_same_bits, packed.unpack(), w)
            self.assertEqual(packed.panels_v1.addressable_shards[0].data.shape[0], 1)
            step = jax.jit(jax.grad(lambda x, w: self.matmul(x, w).sum()))
            assert_accurate(step(x, packed), oracle.matmul(np.ones((8, 64)), dequantize(w).T))
            self.assertEqual(set(kinds(step.lower(x, packed).compile())), {"all-reduce"})
            jax.block_until_ready(self.matmul(x, packed))

    @both_types
    def test_experts_stay_where_they_are(self, types, kind):
        self.start(types)
        x, sizes = Random()(16, 48), np.array([3, 0, 9, 2])
        w_in, w_out = weights(kind, 4, 48, 48, gated=True), weights(kind, 4, 48, 16)
        packed = [pack(kind, w) for w in (w_in, w_out)]
        apart = [self.put_packed(w, "d") for w in packed]
        y, used = self.run_sharded(self.ragged_dot, (x, apart[1], sizes))
        assert_accurate(y, oracle.ragged_dot(as_seen(kind, x), dequantize(w_out), sizes))
        self.assertEqual(used, {"all-reduce"})

        routing = np.arange(32).reshape(16, 2) * 7 % 4, Random()(16, 2)
        y, used = self.run_sharded(self.moe, (x, *apart, *routing))
        oracle.assert_close(y, np.asarray(self.moe(x, *packed, *routing)))
        self.assertEqual(used, {"all-reduce"})
