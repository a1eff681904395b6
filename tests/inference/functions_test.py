"""The ways in which a function can use a weight. Stock JAX on the floats gives the answers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import jax_gemm as jg
from tests.support import backends
from tests.support.inference import assert_close, inputs, packed_leaves, weights

D = 32


def choices(x, experts, count):
    return lax.top_k(x[:, :experts], count)[1]


def sizes(x):
    return jnp.array([1, 0, len(x) - 1])


def gathered_experts(w, x):
    picked = choices(x, 4, 2)
    hidden = jnp.einsum("td,tedf->tef", x, w[picked])
    return jnp.einsum("tef,tefd->td", hidden, jnp.take(w, picked, axis=0))


def scanned(w, x):
    return lax.scan(lambda x, layer: (jnp.tanh(x @ layer.T), x.sum()), x, w, reverse=True)


def scanned_experts(w, x):
    return lax.scan(lambda x, layer: (lax.ragged_dot(x, layer, sizes(x)), None), x, w)[0]


def looped(w, x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ w[c[0]]), (0, x))[1]


def looped_by_row(w, x):
    def row(x):
        start = (x[0] > 0).astype(int)
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ w), (start, x))[1]

    return jax.vmap(row)(x)


@jax.custom_jvp
def doubled_slope(w, x):
    return x @ w


doubled_slope.defjvp(lambda p, t: (doubled_slope(*p), 2 * t[1] @ p[0]))


@jax.custom_vjp
def reversed_slope(w, x):
    return x @ w


reversed_slope.defvjp(lambda w, x: (x @ w, w), lambda w, g: (None, -g @ w.T))


def convolution(numbers, **options):
    def run(w, x):
        image = x.reshape(-1, 2, 2, 8) if numbers[0] == "NHWC" else x.reshape(-1, 8, 2, 2)
        return lax.conv_general_dilated(image, w, dimension_numbers=numbers, **options)

    return run


def token(x):
    return (abs(x[:, :3]) * 20).astype(int)


# For each use, the shape of the weight, and a function of it and of some rows.
USES = {
    "transposed": ((48, D), lambda w, x: x @ w.T),
    "transposed_by_a_broadcast": ((D, D), lambda w, x: x @ lax.broadcast_in_dim(w, (D, D), (1, 0))),
    "on_the_left": ((48, D), lambda w, x: jax.vmap(lambda row: w @ row)(x)),
    "vector": ((D, 48), lambda w, x: x[0] @ w),
    "heads_out": ((3, D, 16), lambda w, x: jnp.einsum("td,hdk->htk", x, w)),
    "heads_in": ((8, 48, 4), lambda w, x: jnp.einsum("thk,kdh->td", x.reshape(-1, 4, 8), w)),
    "reshaped": ((48, 32), lambda w, x: x @ w.reshape(32, 48)),
    "cut_in_three": ((D, 48), lambda w, x: [x @ part for part in jnp.split(w, 3, axis=1)]),
    "unrolled_layers": ((2, D, D), lambda w, x: functools.reduce(jnp.dot, w, x) @ w[1]),
    "all_experts": ((3, D, 16), lambda w, x: jnp.einsum("td,edf->tef", x, w)),
    "batched": ((2, 16, 48), lambda w, x: jnp.einsum("ted,edf->tef", x.reshape(-1, 2, 16), w)),
    "summed_stack": (
        (2, 16, 48),
        lambda w, x: jnp.einsum("ted,edf->tf", x.reshape(-1, 2, 16), w) + x[:, :16] @ w[0],
    ),
    "ragged": ((3, 48, D), lambda w, x: lax.ragged_dot(x, w.mT, sizes(x))),
    "gathered_experts": ((4, D, D), gathered_experts),
    "expert_by_row": ((4, D, 48), lambda w, x: jax.vmap(lambda r: r @ w[r[:4].argmax()])(x)),
    "scan": ((3, D, D), scanned),
    "scan_of_experts": ((2, 3, D, D), scanned_experts),
    "while": ((2, D, D), looped),
    "while_by_row": ((D, D), looped_by_row),
    "cond": ((D, D), lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: -x @ w)),
    "jit_and_remat": ((D, D), lambda w, x: jax.checkpoint(jnp.dot)(x, jax.jit(jnp.transpose)(w))),
    "custom_jvp": ((D, 48), doubled_slope),
    "custom_vjp": ((D, 48), reversed_slope),
    "convolution": (
        (1, 1, 8, 16),
        convolution(("NHWC", "HWIO", "NHWC"), window_strides=(1, 1), padding="SAME"),
    ),
    "strided_convolution": (
        (16, 8, 1, 1),
        convolution(
            ("NCHW", "OIHW", "NCHW"),
            window_strides=(2, 1),
            padding=((1, 1), (0, 2)),
            lhs_dilation=(1, 2),
        ),
    ),
    "tied_table": ((80, D), lambda w, x: (w[token(x)] + x[:, None] + w[3]) @ w.T),
    "our_layer": ((D, 48), lambda w, x: jg.matmul(x, w, jnp.ones(48), activation="relu")),
    "our_gated_mlp": (
        (3, D, D),
        lambda w, x: jg.mlp(x, jg.Gated(w[0], w[1]), None, w[2], None, activation="silu"),
    ),
}
DIFFERENTIATED = ("gathered_experts", "scan_of_experts", "custom_jvp", "custom_vjp")


class FunctionsTest(backends.BackendTest):
    def convert(self, fn, params, *args, quantize="int8_weights"):
        """Every leaf must get packed."""
        fast, packed = jg.for_inference(fn, params, *args, quantize=quantize, config=self.config)
        self.assertLen(packed_leaves(packed), len(jax.tree.leaves(params)))
        return jax.jit(fast), packed

    def assert_reads_packed(self, fast, packed, *args):
        found = jg.explain(fast, packed, *args)
        self.assertEmpty(found.unpacked)
        self.assertEqual({(x.backend, "u32[" in x.operands) for x in found}, {(self.backend, True)})
        return found

    @parameterized.parameters(*USES)
    def test_use(self, name):
        self.use("cpu")
        shape, fn = USES[name]
        w, x = weights(*shape), inputs(5, D)
        fast, packed = self.convert(fn, w, inputs(2, D))
        self.assert_reads_packed(fast, packed, x)
        assert_close(fast(packed, x), jax.jit(fn)(w, x))

    @parameterized.parameters(*DIFFERENTIATED)
    def test_gradient(self, name):
        self.use("cpu")
        shape, fn = USES[name]
        w, x = weights(*shape), inputs(5, D)
        fast, packed = self.convert(fn, w, x)

        def slope(fn):
            return jax.jit(jax.grad(lambda w, x: jnp.sin(fn(w, x)).sum(), 1))

        assert_close(slope(fast)(packed, x), slope(fn)(w, x))

    @parameterized.parameters(
        *((backend, "int8_weights", 1e-5) for backend in ("host-nothing", "cuda", "xla")),
        *(("cpu", mode, 1e-5) for mode in (None, "int4_weights")),
        *((backend, mode, 0.02) for backend in ("cpu", "cuda") for mode in ("int8", "int4")),
        *((backend, "int8_blocks", 0.02) for backend in ("cpu", "cuda")),
    )
    def test_modes_in_a_model(self, backend, mode, tolerance):
        self.use(backend)

        width = 48  # The last block of "int8_blocks" and "int4" is partial.

        def model(params, ids):
            x = params["table"][ids]
            x, _ = lax.scan(lambda x, w: (x + jax.nn.gelu(x @ w), None), x, params["layers"])
            return x @ params["table"].T

        params = {"table": weights(80, width), "layers": weights(2, width, width)}
        fast, packed = self.convert(model, params, np.zeros((1, 2), int), quantize=mode)
        ids = np.arange(18).reshape(2, 3, 3) * 4
        found = jax.jit(jax.vmap(fast, (None, 0)))(packed, ids)
        assert_close(found, jax.jit(model)(params, ids), tolerance)

    def test_fuses_what_accelerate_would(self):
        self.use("cpu")
        bias = inputs(2, 16)

        def model(w, x):
            x = x + jax.nn.relu(x @ w[0].T + bias.reshape(-1))
            x = jax.nn.silu(jnp.einsum("td,dhk->htk", x, w[1]) + bias[:, None])
            x = jax.nn.relu(x.transpose(1, 0, 2).reshape(-1, D) @ w[2] + x[0, :, :1])
            image = lax.conv(x[:, :, None, None], w[3], (1, 1), "VALID")
            return jax.nn.gelu(image + bias.reshape(-1, 1, 1))

        w = [weights(D, D), weights(D, 2, 16), weights(D, D, seed=1), weights(D, D, 1, 1)]
        x = inputs(3, D)
        fast, packed = self.convert(model, w, x)
        self.assertEqual(
            [gemm.fused for gemm in self.assert_reads_packed(fast, packed, x)],
            [("bias", "relu", "residual"), ("bias", "silu"), ("bias", "relu"), ("bias", "gelu")],
        )
        assert_close(fast(packed, x), jax.jit(model)(w, x))

    @parameterized.parameters(("float32", "bfloat16"), ("bfloat16", "float32"))
    def test_casts(self, stored, used):
        self.use("cpu")
        w, x = weights(80, D).astype(stored), inputs(3, D).astype(used)

        def model(w, x):
            return (x + w.astype(used)[token(x)[:, 0]]) @ w.astype(used).T

        fast, packed = self.convert(model, w, x)
        self.assert_reads_packed(fast, packed, x)
        assert_close(fast(packed, x), jax.jit(model)(w, x), 2**-7 if used == "bfloat16" else 1e-5)

    def test_a_function_that_is_already_accelerated(self):
        self.use("cpu")

        def model(w, x):
            return jax.nn.relu(x @ w.astype(np.float32) + 1)

        w, x = weights(D, 48).astype(jnp.bfloat16), inputs(3, D)
        fast, packed = self.convert(jg.accelerate(model, config=self.config), w, x)
        self.assert_reads_packed(fast, packed, x)
        assert_close(fast(packed, x), jax.jit(model)(w, x))

    def test_takes_numpy_arrays_and_weak_types_as_jit_does(self):
        self.use("cpu")

        def model(params, cache, x):
            y = x @ params[0]
            return cache.at[0].set(y), x.astype(jnp.bfloat16) @ params[1]

        params = [weights(D, 48).astype(np.float64), jnp.full((D, 16), 0.5)]
        args = np.zeros((2, 3, 48), np.float32), weights(3, D)
        fast, packed = self.convert(model, params, *args)
        assert_close(fast(packed, *args), jax.jit(model)(params, *args))

    def test_lookups_follow_the_rules_for_indices_out_of_range(self):
        def lookups(w, ids):
            by_token = jax.vmap(lambda i: w[i])(ids)
            filled = [jnp.take(w, ids, axis=0, fill_value=fill) for fill in (None, 0, -2.5)]
            return w[ids], filled, by_token, w[ids[1]], w.T[:, ids], w[ids[:0]]

        w, ids = weights(70, 36), np.array([69, -1, 70, -71, 0, 1000])
        fast, packed = jg.for_inference(lookups, w, ids, quantize="int8")
        self.assertLen(packed_leaves(packed), 1)
        assert_close(jax.jit(fast)(packed, ids), jax.jit(lookups)(w, ids))

    def test_gathered_experts_under_strict_promotion_and_out_of_range(self):
        def model(w, x, ids):
            return jnp.einsum("thd,thdf->thf", x, jnp.take(w, ids, axis=0))

        args = inputs(3, 2, D), np.array([3, 9, 0], np.uint8)
        w = weights(4, 2, D, 16)
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            fast, packed = jg.for_inference(model, w, *args, quantize="int8_weights")
            self.assertLen(packed_leaves(packed), 1)
            with jax.default_matmul_precision("highest"):
                assert_close(jax.jit(fast)(packed, *args), jax.jit(model)(w, *args))

    def test_a_lookup_decodes_only_its_rows(self):
        self.enter_context(jax.default_device("cpu"))
        table, ids = jax.ShapeDtypeStruct((1 << 15, 256), np.float32), np.arange(16)
        fast, packed = jg.for_inference(lambda w, ids: w[ids], table, ids, quantize="int4_weights")
        used = jax.jit(fast).lower(packed, ids).compile().memory_analysis().temp_size_in_bytes
        self.assertLess(used, 4 * 16 * 256 * 4)

    def test_a_scan_copies_only_one_layer(self):
        self.enter_context(jax.default_device("cpu"))
        w, x = jax.ShapeDtypeStruct((64, 256, 256), np.float32), inputs(1, 256)
        fast, packed = jg.for_inference(scanned, w, x, quantize="int4")
        used = jax.jit(fast).lower(packed, x).compile().memory_analysis().temp_size_in_bytes
        self.assertLess(used, 256 * 256)

    def test_a_use_that_the_example_lacked_is_right(self):
        def model(w, x, other):
            if not other:
                return x @ w[0]
            picked = w[choices(x, 2, 1)]
            carried = lax.scan(lambda c, _: (c[::-1], None), w, length=1)[0]
            rounded = x @ w[1].astype(jnp.bfloat16).astype(np.float32)
            return x @ w[1].T, w.sum(), w[:, 3:7], picked * 2, carried, rounded, w

        w, x = inputs(2, 384, 384), inputs(3, 384)
        with jax.default_device(jax.devices("cpu")[0]):
            fast, packed = jg.for_inference(model, w, x, False)
            self.assertLen(packed_leaves(packed), 1)
            found = jax.jit(fast, static_argnums=2)(packed, x, True)
            assert_close(found, jax.jit(model, static_argnums=2)(w, x, True))
        (reason,) = jg.explain(lambda *x: fast(*x, other=True), packed, x).unpacked.values()
        self.assertIn("decoded", reason)

    def test_runs_without_jit_and_exports_for_any_batch(self):
        self.use("cpu")
        shape, fn = USES["tied_table"]
        w, x = weights(*shape), inputs(5, D)
        fast, packed = jg.for_inference(fn, w, x, quantize="int8_weights")
        expected = jax.jit(fn)(w, x)
        assert_close(fast(packed, x), expected)
        rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"rows, {D}"), np.float32)
        exported = jax.export.export(jax.jit(fast), disabled_checks=jg.disabled_checks())(
            packed, rows
        )
        assert_close(jax.export.deserialize(exported.serialize()).call(packed, x), expected)
