"""The joint call's handler, and its weights in stacks. `accelerate`'s tests have the rest."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

import jax_gemm as jg
from jax_gemm._src.backends import joint, joint_call, native
from tests.backends import handler_test
from tests.support import backends, oracle

LAYERS = 3


def in_place(layer):
    """`layer(x, weights)` as a function of x, stacked weights and an index into them."""

    def run(x, stacked, index):
        weights = jax.tree.map(
            lambda s: lax.dynamic_slice_in_dim(s, index, 1, allow_negative_indices=False)[0],
            stacked,
        )
        flat = jax.tree.leaves((x, weights, stacked, index))
        jaxpr = jax.make_jaxpr(lambda x, w, *_: layer(x, w))(x, weights, stacked, index).jaxpr
        (*reshapes, call), count = jaxpr.eqns, len(jax.tree.leaves(weights))
        stacks = dict(zip(jaxpr.invars[1 : 1 + count], jaxpr.invars[1 + count :], strict=False))
        for equation in reshapes:
            stacks[equation.outvars[0]] = stacks.get(equation.invars[0])
        positions = joint.weight_positions(call)
        assert len(positions) == count
        pairs = {i: (stacks[call.invars[i]], jaxpr.invars[-1]) for i in positions}
        call = joint.reading_stacks(call, pairs)
        assert not joint.weight_positions(call)
        return jaxpr_as_fun(ClosedJaxpr(jaxpr.replace(eqns=[*reshapes, call]), ()))(*flat)[0]

    return run


def layer(x, weights):
    return jg.matmul(x, *weights, activation="silu")


class StackTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        self.use("cpu")
        normal = oracle.Random()
        self.x = normal(5, 64)
        self.layers = [(normal(64, 48), normal(48)) for _ in range(LAYERS)]

    @parameterized.parameters("plain", "packed")
    def test_the_index_is_clamped_and_no_slice_is_made(self, form):
        layers = self.layers
        if form == "packed":
            layers = [(jg.pack(jg.quantize(w), activations=jnp.int8), b) for w, b in layers]
        stacked = jax.tree.map(lambda *parts: np.stack(parts), *layers)
        compiled = jax.jit(in_place(layer)).lower(self.x, stacked, np.int32(0)).compile()
        self.assertNotIn("dynamic-slice", compiled.as_text())
        for index, used in ((-(2**31), 0), (0, 0), (1, 1), (2, 2), (2**31 - 1, 2)):
            found = compiled(self.x, stacked, np.int32(index))
            oracle.assert_same_bits(found, layer(self.x, layers[used]))

    def test_the_gradient_goes_through_the_slice(self):
        stacked = jax.tree.map(lambda *parts: np.stack(parts), *self.layers)
        found = jax.jit(jax.grad(lambda s: in_place(layer)(self.x, s, 1).sum()))(stacked)
        expected = jax.jit(jax.grad(lambda w: layer(self.x, w).sum()))(self.layers[1])
        for whole, one in zip(found, expected, strict=True):
            oracle.assert_same_bits(whole[1], one)
            np.testing.assert_array_equal(whole[::2], 0)


def s64(*values):
    return np.array(values, np.int64)


X, STACK, INDEX = np.float32([[3, 3, 3], [-2, -2, -2]]), handler_test.f32(2, 3, 4), np.int32(1)
ROWS, A, B = (0, -1, 2, 2, 3), (-1, -1, 2, 2, 3), (1, 2, 2, 3, 4)
NORM = {"centers": False, "epsilon": np.float32(0), "scale": False, "bias": False}
VALID = {
    **{f"0.{k}": v for k, v in handler_test.VALID.items() if k not in ("operands", "results")},
    "operands": (X, STACK, INDEX),
    "results": (handler_test.f32(2, 4), X),
    "joint.counts": s64(2),
    "joint.norm": NORM,
    "joint.reads": s64(*ROWS, *A, *B),
}

SOFTMAX = {"factor": np.float32(1), "fill": np.float32(0), "inverts": False, "zeroes": False}
MASKED = {
    "operands": (X, STACK, INDEX, X > 0),
    "joint.norm": None,
    "joint.softmax": SOFTMAX | {"mask": True, "bias": False},
    "joint.reads": s64(*ROWS, 3, *ROWS[1:], *A, *B),
}


def call(changes):
    attributes = {name: x for name, x in (VALID | changes).items() if x is not None}
    operands, results = attributes.pop("operands"), attributes.pop("results")
    attributes.setdefault("key", joint_call.key_of(attributes, [*operands, *results]))
    return jax.block_until_ready(
        jax.ffi.ffi_call(native.JOINT_TARGET, results)(*operands, **attributes)
    )


class HandlerTest(backends.BackendTest):
    def test_a_valid_call(self):
        self.use("cpu")
        product, rows = call({})
        np.testing.assert_allclose(rows, np.sign(X), rtol=2e-7)
        np.testing.assert_allclose(product, np.sign(X) @ STACK[1], rtol=2e-7)
        np.testing.assert_allclose(call(MASKED)[1], 1 / 3, rtol=2e-7)

    def test_a_remembered_call_follows_its_buffers(self):
        self.use("cpu")
        for index, x in ((0, X), (1, -X), (0, -X)):
            product, _ = call(
                {"operands": (x, STACK + np.float32([[[0]], [[1]]]), np.int32(index))}
            )
            np.testing.assert_allclose(product, np.sign(x) @ (STACK[index] + index), rtol=2e-7)

    def test_more_calls_than_are_remembered(self):
        self.use("cpu")

        @jax.jit
        def products(x):
            return [call({"operands": (x, STACK, INDEX), "key": s64(i, 0)})[0] for i in range(150)]

        for _ in range(2):
            np.testing.assert_allclose(products(X), [np.sign(X) @ STACK[1]] * 150, rtol=2e-7)

    def test_a_key_that_another_call_has_is_refused(self):
        self.use("cpu", must_run=False)

        @jax.jit
        def both():
            product, _ = call({"key": s64(-1, -1)})
            return call({"key": s64(-1, -1), "operands": (product, STACK, INDEX)})

        with self.assertRaisesRegex(Exception, "jax_gemm: .*(has it too|does not fit)"):
            jax.block_until_ready(both())

    @parameterized.parameters(
        ({"joint.reads": s64(*ROWS, *A, *B[:-1])}, "ends too early"),
        ({"joint.reads": s64(*ROWS, *A, *B, *B)}, "more tensors"),
        ({"joint.reads": s64(*A, *A, *B)}, "an operand that the call lacks"),
        ({"joint.reads": s64(*ROWS, *A, 3, *B[1:])}, "an operand that the call lacks"),
        ({"joint.reads": s64(*ROWS, *A, 1, -1, 2, 3, 4)}, "does not fit"),
        ({"joint.reads": s64(*ROWS, *A, 1, 2, 2, 3, 5)}, "whole slices"),
        ({"joint.reads": s64(*ROWS, *A, 1, 2, 2, 2**62, 4)}, "too large"),
        ({"operands": (X, STACK, np.float32(1))}, "int32 scalar"),
        ({"operands": (X, STACK[:0], INDEX)}, "whole slices"),
        ({"operands": (X.astype(np.int8), STACK, INDEX)}, "must be float32"),
        ({"results": (handler_test.f32(2, 4), X[:1])}, "as many elements"),
        ({"results": (handler_test.f32(2, 5), X)}, "out"),
        ({"joint.norm": NORM | {"scale": True}, "joint.reads": s64(*ROWS, *ROWS)}, "each column"),
        ({"joint.counts": s64(2, 2)}, "a result for each"),
        (MASKED | {"joint.norm": NORM}, "unknown attribute"),
        (MASKED | {"operands": (X, STACK, INDEX, X)}, "a bool mask"),
        (MASKED | {"joint.reads": s64(*ROWS, 3, -1, 2, 3, 2, *A, *B)}, "broadcast"),
        (MASKED | {"joint.reads": s64(*ROWS, 3, -1, 1, 6, *A, *B)}, "broadcast"),
        (MASKED | {"results": (handler_test.f32(2, 4), X.astype(np.float16))}, "float32 arrays"),
        ({"key": s64(1)}, "two numbers"),
        ({"1.version": np.int32(1)}, "unknown attribute"),
    )
    def test_an_invalid_call_is_refused(self, changes, message):
        self.use("cpu", must_run=False)
        with self.assertRaisesRegex(Exception, f"jax_gemm: .*{message}"):
            call(changes)
