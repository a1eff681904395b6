"""The mixture-of-experts layer. transform_test.py has its derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.oracle import Random, assert_close


def layer_of(gated=True, dtype="float32", tokens=(2, 19), experts=5, top_k=3):
    random = Random()
    normal = functools.partial(random.maybe_gated, dtype=dtype, scale=0.3)
    return {
        "x": normal(False, *tokens, 16),
        "w_in": normal(gated, experts, 16, 72),
        "w_out": normal(False, experts, 72, 8),
        "expert_ids": random.generator.integers(-1, experts + 1, (*tokens, top_k)),
        "weights": random(*tokens, top_k),
        "b_in": normal(gated, experts, 72),
        "b_out": normal(False, experts, 8),
    }


def expected_of(layer, **options):
    return oracle.moe(*layer.values(), **options)


class MoeTest(backends.BackendTest):
    def gradients(self, layer, **options):
        floats = {name: x for name, x in layer.items() if name != "expert_ids"}
        run = functools.partial(self.moe, expert_ids=layer["expert_ids"], **options)
        return jax.device_get(
            jax.grad(lambda floats: run(**floats).astype("float32").sum())(floats)
        )

    @parameterized.product(
        ({"gated": True, "dtype": "bfloat16"}, {"gated": False, "dtype": "float32"}),
        backend=backends.GROUPED,
    )
    def test_values_and_gradients(self, backend, gated, dtype):
        self.use(backend)
        layer, tolerance = layer_of(gated, dtype), 2e-5 if dtype == "float32" else 2**-6
        y = self.run_natively(lambda layer: self.moe(**layer), layer)
        self.assertEqual(y.dtype, dtype)
        assert_close(y, expected_of(layer), tolerance)
        for name, gradient in self.gradients(layer).items():
            # Along the gradient's own signs, so that no error can cancel against another.
            direction = jax.tree.map(lambda g: np.sign(oracle.wide(g)), gradient)
            slope = oracle.derivative(
                lambda x, name=name: expected_of({**layer, name: x}).sum(),
                [layer[name]],
                [direction],
            )
            assert_close(sum(abs(part).sum() for part in oracle.parts(gradient)), slope, tolerance)

    @parameterized.parameters("cpu", "cuda")
    def test_options(self, backend):
        self.use(backend)
        layer = layer_of()
        stored = {**layer, **oracle.transposed({name: layer[name] for name in ("w_in", "w_out")})}
        y = self.moe(
            **stored, transpose_b=True, activation="gelu", preferred_element_type="float16"
        )
        self.assertEqual(y.dtype, "float16")
        assert_close(y, expected_of(layer, activation="gelu"), 2**-10)
        unfused = self.moe(**layer, activation=lambda z: z * jax.nn.sigmoid(z))
        assert_close(unfused, expected_of(layer))
        for changes in (
            {"tokens": ()},
            {"tokens": (0,)},
            {"top_k": 0},
            {"top_k": 1},
            {"experts": 0},
        ):
            layer = layer_of(**changes)
            assert_close(self.moe(**layer), expected_of(layer))

    @parameterized.parameters(*backends.GROUPED)
    def test_dropped_assignments_and_unused_experts_reach_nothing(self, backend):
        self.use(backend)
        layer = layer_of(tokens=(4,), top_k=2)
        layer["expert_ids"] = np.array([[0, 5], [-1, 2**32], [4, 0], [-(2**31), 2]])
        expected = expected_of(layer), self.gradients(layer)
        layer["x"][1] = layer["weights"][1] = layer["weights"][0, 1] = np.nan
        for part in jax.tree.leaves([layer[name] for name in ("w_in", "w_out", "b_in", "b_out")]):
            part[[1, 3]] = np.nan
        assert_close(self.moe(**layer), expected[0])
        gradients = self.gradients(layer)
        jax.tree.map(oracle.assert_same_bits, gradients, expected[1])
        for zeros in (gradients["x"][1], gradients["weights"][1], gradients["w_out"][[1, 3]]):
            np.testing.assert_array_equal(zeros, 0)

    @parameterized.parameters("cpu", "host-sm80", "cuda", "xla")
    def test_the_parts_of_group_offset_add_up(self, backend):
        self.use(backend)
        layer = layer_of(experts=6)
        shared = {name: layer.pop(name) for name in ("x", "expert_ids", "weights")}
        parts = jax.tree.map(lambda x: x.reshape(3, 2, *x.shape[1:]), layer)
        each = jax.vmap(lambda part, offset: self.moe(**shared, **part, group_offset=offset))
        assert_close(
            self.run_natively(each, parts, np.array([0, 2, 4])).sum(0),
            expected_of(layer_of(experts=6)),
        )

    @parameterized.parameters("cpu", "host-sm80", "cuda")
    def test_vmap_over_routings_with_shared_weights(self, backend):
        self.use(backend)
        layer = layer_of()
        expected = expected_of(layer), self.gradients(layer)
        tokens = {name: layer.pop(name) for name in ("x", "expert_ids", "weights")}

        def mapped(layer):
            return jax.vmap(lambda tokens: self.moe(**tokens, **layer))(tokens)

        assert_close(self.run_natively(mapped, layer), expected[0])
        wanted = {name: expected[1][name] for name in layer}
        assert_close(self.run_natively(jax.grad(lambda layer: mapped(layer).sum()), layer), wanted)
        per_example = jax.vmap(
            jax.grad(lambda layer, tokens: self.moe(**tokens, **layer).sum()), (None, 0)
        )
        assert_close(jax.tree.map(lambda g: g.sum(0), per_example(layer, tokens)), wanted)

    def test_the_gradient_is_six_gemms_of_which_four_read_through_the_index(self):
        layer = layer_of(gated=False)
        ids, _ = layer.pop("expert_ids"), layer.pop("b_out")
        step = jax.value_and_grad(lambda layer: jg.moe(**layer, expert_ids=ids).sum())
        self.assertCountEqual(
            [(x.fused, "indexed" in x.kernel) for x in jg.explain(step, layer, platform="cpu")],
            [(("bias", "aux", "silu"), True), (("dbias",), True), *[((), True), ((), False)] * 2],
        )


X, W, SIZES = jnp.ones((6, 4)), jnp.ones((3, 4, 5)), np.array([1, 2, 3])
IDS, P, V = jnp.zeros((6, 2), int), jnp.ones((6, 2)), jnp.ones((3, 5, 4))


class GroupedErrorsTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda: jg.ragged_dot(X, W, [1, -2, 3]), r"int64\[3\] holds -2"),
        (lambda: jg.ragged_dot(X, W, jnp.array([1, 3, 6])), "sums to 10, but there are only 6"),
        (lambda: jg.ragged_dot(X, W, np.array([2**32, 0, 0])), "sums to 4294967296"),
        (lambda: jg.ragged_dot(X, W, np.array([200, 50, 6], "uint8")), "sums to 256"),
        (lambda: jax.jit(lambda x: jg.ragged_dot(x, W, [7, 0, 0]))(X), "sums to 7"),
        (lambda: jg.ragged_dot(X, W, SIZES[:2]), "has 3 experts, but group_sizes has 2"),
        (lambda: jg.ragged_dot(X, W[:2], SIZES), "pass group_offset"),
        (lambda: jg.ragged_dot(X, W[:2], SIZES, group_offset=2), "experts 2 to 3, but"),
        (lambda: jg.ragged_dot(X, W[:2], SIZES, group_offset=-1), "cannot be negative"),
        (lambda: jg.ragged_dot(X, W, SIZES, group_offset=[0, 0]), "must be a scalar"),
        (lambda: jg.ragged_dot(X[None], W, SIZES), "use jax.vmap"),
        (lambda: jg.ragged_dot(X, W, SIZES[None]), "use jax.vmap"),
        (lambda: jg.ragged_dot(X, W[0], SIZES), r"float32\[4, 5\] must have one matrix per"),
        (lambda: jg.ragged_dot(X, None, SIZES), "w must have at least"),
        (lambda: jg.ragged_dot(X, V, SIZES), "pass transpose_b=True"),
        (lambda: jg.ragged_dot(X, W, SIZES, bias=jnp.ones(5)), r"so shape \[3, 5\]"),
        (lambda: jg.ragged_dot(X, jg.Gated(W, W), SIZES, bias=W[:, 0]), "both be Gated"),
        (lambda: jg.moe(X, W, V, IDS[:, 0], P[:, 0]), r"ids\[..., None\]"),
        (lambda: jg.moe(X, W, V, IDS[:5], P[:5]), r"int32\[5, 2\] does not fit x float32\[6, 4\]"),
        (lambda: jg.moe(X, W, V, IDS, P[:, :1]), "must have the shape of"),
        (lambda: jg.moe(X, W, V[:1], IDS, P), "one number of experts"),
        (lambda: jg.moe(X, W, W, IDS, P), "hidden layer .* has K=5"),
        (lambda: jg.moe(X, V, V, IDS, P), r"x float32\[6, 4\] has K=4"),
        (lambda: jg.moe(X, W, V, IDS, None), "weights"),
        (lambda: jg.moe(X, W, V, IDS, P, group_offset=-1), "cannot be negative"),
        (lambda: jg.moe(X, W, V, IDS, P, dispatch="ring"), "Use 'gather', 'all_to_all'"),
        (lambda: jg.moe(X, W, V, IDS, P, capacity_factor=0), "above 0.*None to drop nothing"),
        (lambda: jg.moe(X, W, V, IDS, P, capacity_factor=-1.5), "above 0"),
        (lambda: jg.moe(X, W, V, IDS, P, capacity_factor=np.nan), "finite"),
        (lambda: jg.moe(X, W, V, IDS, P, expert_axis="e"), "names 'e'.*set_mesh"),
    )
    def test_bad_shapes_and_values(self, call, message):
        with self.assertRaisesRegex(ValueError, message):
            call()

    @parameterized.parameters(
        (lambda: jg.ragged_dot(X, W, SIZES * 1.0), "must hold integers"),
        (lambda: jg.ragged_dot(X, W, SIZES > 0), "must hold integers"),
        (lambda: jg.ragged_dot(X, W, None), "must hold integers"),
        (lambda: jg.ragged_dot(X, W, SIZES, group_offset=0.0), "must hold integers"),
        (lambda: jg.moe(X, W, V, P, IDS), "expert_ids .* must hold integers"),
        (lambda: jg.moe(X, W, V, IDS, P * 1j), "must be real"),
        (lambda: jg.moe(X, W, V, IDS, P, capacity_factor=P[0, 0]), "static argument"),
        (lambda: jg.moe(X, W, V, IDS, P, expert_axis=("e", "e")), "different names"),
        (lambda: jg.moe(X, W, jg.Gated(V, V), IDS, P), "w_out cannot be Gated"),
    )
    def test_bad_dtypes(self, call, message):
        with self.assertRaisesRegex(TypeError, message):
            call()
