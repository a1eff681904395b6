"""The formats of checkpoints, and activations in blocks, over several devices."""

import functools

import jax
import numpy as np
from absl.testing import parameterized
from jax import P

import jax_gemm as jg
from tests.ops.formats_test import expected, first, packed, stack
from tests.sharding.encoded_test import OnFourDevices
from tests.support import oracle
from tests.support.oracle import Random, assert_accurate, assert_same_bits
from tests.support.stored_formats import Weights

# K and N, which four devices can split in whole outer blocks and panels.
SHAPE = 1024, 64


class FormatsShardingTest(OnFourDevices):
    @parameterized.parameters(("a", "q4_k int8"), ("e", "q4_k int8"), ("e", "q6_k"))
    def test_columns_and_k(self, types, kind):
        self.start(types)
        x, (w, _) = Random()(4, SHAPE[0]), stack(kind.split()[0], SHAPE)
        z, gauge = expected(kind, x, w)
        layer = functools.partial(self.matmul, activation="relu")
        for k, n in ((None, "d"), ("d", None)):
            args = self.put(x, None, k), self.put_packed(first(packed(kind, SHAPE)[0]), k=k, n=n)
            y, used = self.run_sharded(layer, args, None, n)
            assert_accurate(y, (np.maximum(z, 0), gauge))
            self.assertEqual(used, {"all-reduce"} if k else set())

    @parameterized.parameters("a", "e")
    def test_a_k_that_would_cut_a_block_is_gathered(self, types):
        """First the last block is partial, and then the outer blocks are too few."""
        self.start(types)
        for kind, k in (("q4_0 int8", 112), ("q4_k int8", 512)):
            x, w = Random()(2, k), Weights(kind.split()[0], k, 16)
            stored = jax.tree.map(
                lambda leaf: self.put(leaf, None, None if leaf.shape[1] % 4 else "d"),
                jg.pack(w.qarray, activations="int8"),
            )
            y, _ = self.run_sharded(self.matmul, (self.put(x, None, "d"), stored))
            assert_accurate(y, expected(kind, x, w, ...))

    @parameterized.parameters("a", "e")
    def test_unpacked_weights_with_an_offset(self, types):
        self.start(types)
        for k, (by_k, by_n) in ((128, ("d", None)), (112, ("d", None)), (112, (None, "d"))):
            x, w = Random()(2, k), Weights("q4_1", k, 64)
            # JAX refuses sharded arrays of 4 bits as the arguments of a compiled program.
            q = jg.QArray(w.values.astype("uint8"), **w.params, block=(32, 1))
            stored = jax.tree.map(lambda leaf, spec=(by_k, by_n): self.put(leaf, *spec), q)
            y, _ = self.run_sharded(self.matmul, (self.put(x, None, by_k), stored), None, by_n)
            assert_accurate(y, expected("q4_1", x, w, ...))

    @parameterized.parameters("a", "e")
    def test_packing_keeps_the_columns_apart(self, types):
        self.start(types)
        x, w = Random()(2, 300), Weights("q6_k", 300, 64)
        with jax.set_mesh(self.mesh):
            found = jg.pack(jax.tree.map(lambda leaf: self.put(leaf, None, "d"), w.qarray))
            jax.tree.map(assert_same_bits, found.unpack(), w.qarray)
            assert_accurate(self.matmul(x, found), expected("q6_k", x, w, ...))
        self.assertEqual(
            {x.addressable_shards[0].data.shape[0] for x in jax.tree.leaves(found)}, {1}
        )

    def test_in_shard_map_k_is_split_only_in_whole_blocks(self):
        self.start("a")

        def run(x, w):
            def local(x, w):
                return jax.lax.psum(self.matmul(x, w), "d")

            split = jax.shard_map(local, mesh=self.mesh, in_specs=P(None, "d"), out_specs=P())
            return jax.jit(split)(x, w)

        x, kind = Random()(2, SHAPE[0]), "q4_k int8"
        y = run(x, first(packed(kind, SHAPE)[0]))
        assert_accurate(y, expected(kind, x, stack("q4_k", SHAPE)[0]))
        partial = Weights("q8_0", 112, 16).qarray
        self.assertRaisesRegex(ValueError, "whole panels", run, x[:, :112], jg.pack(partial))

    def test_experts_stay_where_they_are(self):
        self.start("e")
        x, w_in, w_out = Random()(8, 40), Weights("q4_k", 4, 40, 40), Weights("mxfp4", 4, 40, 16)
        apart = [self.put_packed(jg.pack(w.qarray), "d") for w in (w_in, w_out)]
        routing = np.arange(16).reshape(8, 2) * 7 % 4, Random()(8, 2)
        y, used = self.run_sharded(self.moe, (x, *apart, *routing))
        oracle.assert_close(y, oracle.moe(x, w_in.floats, w_out.floats, *routing))
        self.assertEqual(used, {"all-reduce"})
