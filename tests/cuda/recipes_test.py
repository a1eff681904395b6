"""The routes that give a recipe's fp8 values to the tensor cores, and what stands in for them."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from jax_gemm._src.backends import ffi, native
from tests.ops.recipes_test import step, uneven
from tests.support import backends, oracle, recipe_oracle

WGMMA, BLOCKS, MX, PLAIN = "fp8 wgmma", "cuBLASLt fp8 blocks", "cuBLASLt mxfp8", "scaled plain"
SLABS = "cuBLASLt scaled fp8 slabs"
ON_SM90 = ("host-sm90", "cuda")

# A part of the key of JAX's caches, since a recipe is lowered for the GPU at hand.
_lowered_for = jax.make_user_context(0)


class Fp8Test(backends.BackendTest):
    def start(self, backend, sm=90, *, must_run=True):
        self.use(backend, must_run=must_run)
        if backend != "cuda":
            self.host.configure(self.host.Refuse.nothing, backend == "host-sm90", sm)
            self.enter_context(mock.patch.object(ffi, "gpu_capability", lambda: sm))
            self.enter_context(_lowered_for(sm))
        elif ffi.gpu_capability() // 10 != sm // 10:
            self.skipTest(f"this GPU is no sm_{sm}")
        self.module = native.LIBRARIES["cuda"].module
        self.module.take_route_calls()
        self.random = oracle.Random()
        # A GPU sums products of fp8 with ten bits fewer.
        self.threshold = 16 * 2**10 if backend == "cuda" else 16

    def run_on(self, routes, fn, *args):
        """Checks how many products of a step each route has computed."""
        results = self.run_natively(functools.partial(step, fn), *args)
        calls = self.module.take_route_calls()
        # XLA may run a call once more, to capture it.
        self.assertEqual(*((calls, routes) if hasattr(self, "host") else (set(calls), set(routes))))
        return results

    def assert_all_accurate(self, found, expected):
        for got, want in zip(found, expected, strict=True):
            oracle.assert_accurate(got, want, threshold=self.threshold)

    def check_layer(self, recipe, routes, m, k, n):
        x, w, dy = (uneven(self.random, *shape) for shape in ((m, k), (k, n), (m, n)))
        found = self.run_on(routes, functools.partial(self.matmul, recipe=recipe), x, w, dy)
        expected = recipe_oracle.matmul(x, w, recipe), *recipe_oracle.gradients(x, w, dy, recipe)
        self.assert_all_accurate(found, expected)

    @parameterized.product(
        [
            {"recipe": "fp8", "routes": {SLABS: 3}, "shape": (48, 64, 80)},
            {"recipe": "fp8_block", "routes": {BLOCKS: 3}, "shape": (132, 144, 160)},
            # cuBLASLt does not take these sizes.
            {"recipe": "fp8_block", "routes": {WGMMA: 3}, "shape": (131, 138, 134)},
        ],
        backend=ON_SM90,
    )
    def test_a_plain_layer_on_hopper(self, backend, recipe, routes, shape):
        self.start(backend)
        self.check_layer(recipe, routes, *shape)

    @parameterized.product(backend=("host-nothing", "cuda"), recipe=("mxfp8", "fp8_block"))
    def test_a_plain_layer_on_blackwell(self, backend, recipe):
        self.start(backend, 100)
        self.check_layer(recipe, {MX: 3}, 133, 160, 144)

    def test_the_samples_pass_on_blackwell(self):
        self.start("host-nothing", 100, must_run=False)
        self.addCleanup(self.host.skip_routes, [])
        self.host.skip_routes([route for route in self.host.routes() if route != MX])
        self.assertEqual(self.host.known_answers(), {MX: ("passed", "2 samples")})
        self.assertEqual(self.record()["MX scale kernel"], 4)

    @parameterized.product(
        [
            {"recipe": "fp8", "gated": False, "routes": {WGMMA: 2, SLABS: 4}},
            {"recipe": "fp8_block", "gated": True, "routes": {WGMMA: 2, BLOCKS: 6}},
        ],
        backend=ON_SM90,
    )
    def test_an_mlp_keeps_its_fused_passes(self, backend, recipe, gated, routes):
        self.start(backend)
        random = functools.partial(self.random.maybe_gated, dtype="bfloat16")
        x, w_out, dy = random(False, 48, 32), random(False, 80, 48), random(False, 48, 48)
        w_in, b_in = random(gated, 32, 80, scale=0.2), random(gated, 80)

        def block(x, w_in, b_in, w_out):
            return self.mlp(x, w_in, b_in, w_out, None, activation="gelu", recipe=recipe)

        found = self.run_on(routes, block, x, w_in, b_in, w_out, dy)
        first_layer = map(oracle.parts, (w_in, b_in))
        expected = recipe_oracle.mlp(x, *first_layer, w_out, dy, recipe, "gelu")
        # The oracle does not round what lies between the products to bfloat16.
        for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            error = np.linalg.norm(oracle.wide(got) - want) / np.linalg.norm(want)
            self.assertLess(error, 0.04)

    def check_groups(self, recipe, routes):
        sizes = np.array([7, 131, 0, 3, 190, 5])
        x, dy = uneven(self.random, 352, 144), uneven(self.random, 352, 32)
        w = uneven(self.random, 4, 144, 32)
        x[:7], x[331:], dy[:7], dy[331:], w[1] = np.nan, 1e9, 1e9, np.inf, np.nan

        def layer(x, w):
            return self.ragged_dot(x, w, sizes, group_offset=1, recipe=recipe)

        found = self.run_on(routes, layer, x, w, dy)
        self.assert_all_accurate(found, recipe_oracle.ragged(x, w, sizes, dy, recipe, 1))

    @parameterized.product(backend=(*ON_SM90, "host-nothing"), recipe=("fp8", "fp8_block"))
    def test_groups_and_their_ragged_k(self, backend, recipe):
        self.start(backend)
        self.check_groups(recipe, {WGMMA: 3})

    @parameterized.product(backend=ON_SM90, recipe=("fp8", "fp8_block"))
    def test_a_route_that_fails_at_run_time_leaves_the_same_values(self, backend, recipe):
        self.start(backend)
        self.addCleanup(self.module.skip_routes, [])
        self.module.skip_routes([WGMMA, BLOCKS, "decoding tensor-core", "decoding few-row"])
        self.check_groups(recipe, {PLAIN: 3})

    @parameterized.product(backend=("host-sm80", "cuda"), recipe=("mxfp8", "int8"))
    def test_groups_in_16_bits_keep_the_tensor_cores(self, backend, recipe):
        self.start(backend, 90 if backend == "cuda" else 80)
        # With int8, a product with a K of 1 gives each row its own expert's scales.
        of_scales = {"grouped plain": 2} if recipe == "int8" else {}
        route = "wgmma" if backend == "cuda" else "grouped tensor-core"
        self.check_groups(recipe, {route: 3} | of_scales)

    @parameterized.parameters(*ON_SM90)
    def test_each_matrix_of_a_batch_has_its_own_scales(self, backend):
        self.start(backend)
        x, w, dy = (uneven(self.random, 2, *shape) for shape in ((20, 16), (16, 8), (20, 8)))
        x[1] *= 64
        layer = jax.vmap(functools.partial(self.matmul, recipe="fp8_block"))
        found = self.run_on({WGMMA: 3}, layer, x, w, dy)
        for i in range(2):
            y = recipe_oracle.matmul(x[i], w[i], "fp8_block")
            expected = y, *recipe_oracle.gradients(x[i], w[i], dy[i], "fp8_block")
            self.assert_all_accurate([part[i] for part in found], expected)

    @parameterized.parameters(
        (None, "fp8", "native"),
        (None, "fp8_block", "16 bits, because the GPU is not known"),
        (80, "int8", "native"),
        (80, "fp8", "16 bits, because sm_80 has no route"),
        (89, "fp8", "native"),
        (89, "fp8_block", "16 bits, because sm_89"),
        (90, "fp8_block", "native"),
        (90, "mxfp8", "16 bits, because sm_90"),
        (100, "mxfp8", "the epilogue runs in JAX"),
    )
    def test_explain_says_where_a_gpu_multiplies_in_16_bits(self, sm, recipe, reason):
        self.start("host-nothing", sm or 80, must_run=False)
        x = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)
        layer = functools.partial(self.matmul, activation="gelu", recipe=recipe)
        with mock.patch.object(ffi, "gpu_capability", lambda: sm):
            (entry,) = jg.explain(layer, x, x, platform="cpu")
        self.assertEqual(entry.backend, "cuda")
        self.assertRegex(entry.reason, f"{reason.replace('native', 'requested')}.*recipe {recipe}")
