"""A call reads its slice of stacked weights in place."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.collectives import make_mesh
from tests.support.inference import weights

LAYERS, D = 4, 96
X, BIASES = oracle.Random()(2, D), oracle.Random(1)(LAYERS, D)
# Every form holds these exactly.
STACK = np.stack([weights(D, D, seed=i) / 16 for i in range(LAYERS)])
LAYER_BYTES = D * D  # In the narrowest form.


def layer(x, w, bias=0.0):
    if isinstance(w, jg.Packed):
        return jnp.tanh(jg.matmul(x, w) + bias)
    return jnp.tanh(x @ w.astype(jnp.float32) + bias)


def exact(order=range(LAYERS), x=X, stack=STACK, biases=0 * BIASES):
    for i in order:
        x = np.tanh(oracle.wide(x) @ stack[i] + biases[i])
    return x


def scanned(x, stack, layer=layer, **options):
    return lax.scan(lambda x, w: (layer(x, w), None), x, stack, **options)[0]


def indexed(x, stack, dtype=np.int32):
    def step(i, x):
        take = functools.partial(lax.dynamic_index_in_dim, index=i.astype(dtype), keepdims=False)
        return layer(x, jax.tree.map(take, stack))

    return lax.fori_loop(0, LAYERS, step, x)


def unrolled(x, stack):
    return functools.reduce(layer, (stack[i] for i in range(LAYERS)), x)


LOOPS = {
    "scan": scanned,
    "scan of a jit": functools.partial(scanned, layer=jax.jit(layer)),
    "scan of a checkpoint": functools.partial(scanned, layer=jax.checkpoint(jax.jit(layer))),
    "scan in steps of 3": functools.partial(scanned, unroll=3),
    "fori_loop": indexed,
    "an index of 8 bits": functools.partial(indexed, dtype=np.uint8),
    "static indices": unrolled,
    "iteration": lambda x, stack: functools.reduce(layer, stack, x),
    "split": lambda x, stack: functools.reduce(layer, jnp.split(stack.reshape(-1, D), LAYERS), x),
}

FORMS = {
    "bfloat16": lambda w: w.astype(jnp.bfloat16),
    "packed": jg.pack,
    "packed int8": lambda w: jg.pack(jg.quantize(w)),
}


class StacksTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        self.use("cpu")

    def accelerate(self, fn, **options):
        return jg.accelerate(fn, config=jg.Config(backend="cpu"), **options)

    def assert_in_place(self, fn, *args, expected):
        compiled = jax.jit(self.accelerate(fn)).lower(*args).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, LAYER_BYTES)
        oracle.assert_close(compiled(*args), expected)

    @parameterized.parameters(*LOOPS)
    def test_no_slice_is_copied(self, loop):
        self.assert_in_place(LOOPS[loop], X, STACK, expected=exact())

    @parameterized.product(form=list(FORMS), loop=["scan", "fori_loop"])
    def test_forms_of_weights(self, form, loop):
        stack = jax.tree.map(lambda *parts: np.stack(parts), *map(FORMS[form], STACK))
        self.assert_in_place(LOOPS[loop], X, stack, expected=exact())

    def test_a_reversed_scan_with_biases_and_results(self):
        def run(x, stack, biases):
            def step(x, parameters):
                return (layer(x, *parameters),) * 2

            return lax.scan(step, x, (stack, biases), reverse=True)[1]

        expected = [exact(range(LAYERS - 1, i - 1, -1), biases=BIASES) for i in range(LAYERS)]
        self.assert_in_place(run, X, STACK, BIASES, expected=np.stack(expected))

    @parameterized.parameters((np.int32(9), 3), (np.uint32(2**32 - 1), 3), (np.int8(-100), 0))
    def test_an_index_out_of_range_is_clamped(self, index, used):
        def run(x, stack, i):
            return layer(x, lax.dynamic_slice_in_dim(stack, i, 1, allow_negative_indices=False)[0])

        self.assert_in_place(run, X, STACK, index, expected=exact([used]))

    @parameterized.named_parameters(
        ("another_axis", lambda s: s.reshape(D, LAYERS, D)[:, 1]),
        ("unaligned_rows", lambda s: s.reshape(-1, D)[7 : 7 + D]),
        ("strided_rows", lambda s: s.reshape(-1, D)[: 2 * D : 2]),
        ("some_columns", lambda s: s.reshape(2, D, 2 * D)[1, :, :D]),
        ("transposed", lambda s: s[2].T),
        ("transposed_and_reshaped", lambda s: s[2].T.reshape(-1).reshape(D, D)),
    )
    def test_other_parts_are_read_as_they_are(self, part):
        found = jax.jit(self.accelerate(lambda x, stack: x @ part(stack)))(X, STACK)
        oracle.assert_close(found, oracle.wide(X) @ part(STACK))

    def test_a_slice_of_a_stack_that_is_updated_meanwhile(self):
        def run(x, stack, i):
            old = stack[i]
            stack = stack.at[i].set(0)
            return layer(x + stack[i, 0], old), stack

        ours, stock = (
            jax.jit(fn, donate_argnums=1).lower(X, STACK, 1).compile()
            for fn in (self.accelerate(run), run)
        )
        sizes = [x.memory_analysis().temp_size_in_bytes for x in (ours, stock)]
        self.assertLess(sizes[0], sizes[1] + LAYER_BYTES)
        oracle.assert_close(ours(X, jnp.array(STACK), 1)[0], exact([1]))

    @parameterized.named_parameters(
        ("updated_afterwards", lambda x, s, i: (x @ s[i], s.at[i].set(s[i] @ STACK[0]))),
        ("computed", lambda x, s, i: (x @ (twice := s * 2)[i], twice[0, 0])),
        ("widened", lambda x, s, i: (unrolled(x, s.astype(jnp.bfloat16).astype(np.float32)), s)),
    )
    def test_no_whole_stack_is_copied_or_stored(self, run):
        stack = np.concatenate([STACK] * 4)
        ours, stock = (
            jax.jit(fn, donate_argnums=1).lower(X, stack, 1).compile()
            for fn in (self.accelerate(run), run)
        )
        sizes = [x.memory_analysis().temp_size_in_bytes for x in (ours, stock)]
        self.assertLess(sizes[0], sizes[1] + LAYER_BYTES)
        found, expected = (fn(X, jnp.array(stack), 1)[0] for fn in (ours, stock))
        oracle.assert_close(found, oracle.wide(expected))

    def test_a_symbolic_start(self):
        def run(x, z, stack):
            return x @ lax.slice_in_dim(stack, z.shape[0] % 2, z.shape[0] % 2 + 1)[0]

        z = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), np.float32)
        exported = jax.export.export(
            jax.jit(self.accelerate(run)), disabled_checks=jg.disabled_checks()
        )(X, z, STACK)
        oracle.assert_close(exported.call(X, X[0, :3], STACK), oracle.wide(X) @ STACK[1])

    @parameterized.parameters("scan", "scan of a checkpoint", "fori_loop")
    def test_gradients_take_no_more_memory(self, loop):
        def gradient(fn):
            return (
                jax.jit(jax.grad(lambda *args: fn(*args).sum(), (0, 1))).lower(X, STACK).compile()
            )

        ours, stock = gradient(self.accelerate(LOOPS[loop])), gradient(LOOPS[loop])
        expected = oracle.derivative(
            lambda x, stack: exact(x=x, stack=stack).sum(), (X, STACK), (X, STACK)
        )
        found = sum(np.vdot(x, y) for x, y in zip(ours(X, STACK), (X, STACK), strict=True))
        oracle.assert_close(found, expected, 1e-4)
        sizes = [x.memory_analysis().temp_size_in_bytes for x in (ours, stock)]
        self.assertLess(sizes[0], sizes[1] + STACK.nbytes / 2)

    def test_vmap_over_stacks(self):
        found = jax.jit(jax.vmap(self.accelerate(scanned), (None, 0)))(X, np.stack([STACK, -STACK]))
        oracle.assert_close(found, np.stack([exact(), exact(stack=-STACK)]))

    def test_a_sharded_stack(self):
        mesh = make_mesh((2,), "x", "a")
        stack = jax.device_put(STACK, jax.NamedSharding(mesh, P(None, None, "x")))
        oracle.assert_close(jax.jit(self.accelerate(scanned))(X, stack), exact())

    def test_for_inference(self):
        fast, packed = jg.for_inference(
            lambda stack, x: scanned(x, stack), STACK, X, config=jg.Config(backend="cpu")
        )
        compiled = jax.jit(fast).lower(packed, X).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, LAYER_BYTES)
        oracle.assert_close(compiled(packed, X), exact())

    def test_a_skipped_loop_copies_its_slices(self):
        def run(x, stack):
            with jax.named_scope("spared"):
                return scanned(x, stack, jg.matmul)

        compiled = jax.jit(self.accelerate(run, skip="spared")).lower(X, STACK).compile()
        self.assertGreaterEqual(compiled.memory_analysis().temp_size_in_bytes, STACK[0].nbytes)
        oracle.assert_close(compiled(X, STACK), functools.reduce(np.dot, STACK, oracle.wide(X)))
