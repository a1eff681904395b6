"""Packed and quantised operands over several devices."""

import functools

import jax
import numpy as np
from absl.testing import parameterized
from jax import P

import jax_gemm as jg
from tests.ops.encoded_test import FEW_KINDS, as_seen, pack, weights
from tests.support import backends, oracle
from tests.support import quantized_oracle as exact
from tests.support.collectives import kinds, make_mesh
from tests.support.oracle import Random, assert_accurate, assert_same_bits
from tests.support.quantized_oracle import dequantize

both_types = parameterized.product(types=("a", "e"), kind=FEW_KINDS)


class OnFourDevices(backends.BackendTest):
    def start(self, types):
        self.use("cpu")
        self.mesh = make_mesh((4,), "d", types)

    def put(self, x, *spec):
        return jax.device_put(x, jax.NamedSharding(self.mesh, P(*spec)))

    def put_packed(self, w, *leading, k=None, n=None):
        """A single block cannot be split."""
        return jax.tree.map(lambda x: self.put(x, *leading, n, k if x.shape[-2] > 1 else None), w)

    def run_sharded(self, fn, args, *out):
        """The result, and the kinds of collective that it took."""
        sharding = jax.NamedSharding(self.mesh, P(*out))
        fn = functools.partial(fn, out_sharding=sharding) if self.mesh.explicit_axes else fn
        with jax.set_mesh(self.mesh):
            compiled = jax.jit(fn, out_shardings=sharding).lower(*args).compile()
            return compiled(*args), set(kinds(compiled))


class EncodedShardingTest(OnFourDevices):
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

    def test_a_hidden_layer_that_ends_inside_a_panel(self):
        self.start("e")
        x, w_in, w_out = Random()(4, 8), Random()(2, 8, 62), Random()(2, 62, 8, dtype="bfloat16")
        packed = self.put_packed(jg.pack(w_in[0]), n="d")
        y, _ = self.run_sharded(self.mlp, (x, packed, None, w_out[0], None))
        oracle.assert_close(y, oracle.mlp(x, w_in[0], None, w_out[0], None))
        w_in, w_out, routing = w_in[..., :31], w_out[:, :31], (np.eye(4, 1, dtype=int), x[:, :1])
        y, _ = self.run_sharded(
            self.moe, (x, w_in, self.put_packed(jg.pack(w_out), None, k="d"), *routing)
        )
        oracle.assert_close(y, oracle.moe(x, w_in, w_out, *routing))

    def test_in_shard_map_one_spec_splits_every_leaf_alike(self):
        self.start("a")
        x, w = Random()(3, 96), weights("int4 zero blocks", 96, 64)

        def run(w, x_spec, w_spec, out):
            def local(x, w):
                y = self.matmul(x, w)
                return jax.lax.psum(y, "d") if out == P() else y

            return jax.shard_map(local, mesh=self.mesh, in_specs=(x_spec, w_spec), out_specs=out)(
                x, w
            )

        by_columns, by_k = (P(), P("d"), P(None, "d")), (P(None, "d"), P(None, "d"), P())
        for specs in (by_columns, by_k):
            assert_accurate(run(jg.pack(w), *specs), oracle.matmul(x, dequantize(w)))
        with self.assertRaisesRegex(ValueError, "whole panels"):
            run(jg.pack(Random()(96, 60)), *by_columns)

    @parameterized.product(types=("a", "e"), symmetric=(False, True))
    def test_quantize_keeps_nan_and_takes_any_sharding(self, types, symmetric):
        self.start(types)
        x = Random()(3, 4096)
        x[1, 1000] = np.nan
        for block in (None, 2048):
            quantize = functools.partial(jg.quantize, axis=-1, block=block, symmetric=symmetric)
            with jax.set_mesh(self.mesh):
                found = jax.jit(quantize)(self.put(x, None, "d"))
                y = self.matmul(jax.device_get(found), np.ones((4096, 1), "float32"))
            self.assertEqual(np.isnan(np.asarray(y)).ravel().tolist(), [False, True, False])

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
