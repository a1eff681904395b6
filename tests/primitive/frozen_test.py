"""The gradient of x through quantised or packed weights, which it reads as they are stored."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P

import jax_gemm as jg
from tests.ops.encoded_test import KINDS, forms, weights
from tests.support import backends, oracle
from tests.support.collectives import kinds, make_mesh
from tests.support.oracle import DTYPES, Random, assert_accurate
from tests.support.quantized_oracle import dequantize
from tests.support.stored_formats import FORMATS, Weights


def pulled_back(layer, k, dy, w):
    """The result does not depend on x, so the forward pass is dead code."""
    x = jnp.zeros((*dy.shape[:-1], k), dy.dtype)
    return jax.vjp(lambda x: layer(x, w), x)[1](dy)[0]


class FrozenTest(backends.BackendTest):
    def check(self, layer, k, dy, w, expected):
        run = functools.partial(pulled_back, layer, k)
        lowered = jax.jit(run).lower(dy, w)
        if self.backend == "cpu" and dy.size:
            self.assertIn("b_steps_axis", lowered.as_text())
        assert_accurate(lowered.compile()(dy, w), expected, dy.dtype)

    @parameterized.product(backend=backends.CPU, kind=KINDS)
    def test_edges_of_every_block(self, backend, kind):
        self.use(backend)
        i = KINDS.index(kind)
        m, n = (1, 7, 38)[i % 3], (1, 17, 531, 1100)[i % 4]
        k = ((24, 552, 1080) if "blocks" in kind else (3, 517, 1031))[i % 3]
        dy, w = Random()(m, n, dtype=DTYPES[i % 3]), weights(kind, k, n)
        for stored, options in forms(kind, w):
            if isinstance(stored, jg.Packed | jg.QArray):
                layer = functools.partial(self.matmul, **options)
                self.check(layer, k, dy, stored, oracle.matmul(dy, dequantize(w).T))

    @parameterized.parameters(
        *(("cpu", name) for name in FORMATS),
        *((backend, "q4_k") for backend in ("host-nothing", "cuda", "xla")),
    )
    def test_the_formats_of_checkpoints(self, backend, name):
        self.use(backend)
        k, n = (600, 531) if backend == "cpu" else (264, 19)
        w, dy = Weights(name, k, n), Random()(9, n)
        expected = oracle.matmul(dy, w.floats.T)[0], oracle.matmul(dy, w.size.T)[1]
        for stored in (jg.pack(w.qarray), w.qarray)[: 1 + (name == "q4_1")]:
            self.check(self.matmul, k, dy, stored, expected)

    def test_experts(self):
        self.use("cpu")
        w, dy, sizes = Weights("q4_0", 3, 64, 40), Random()(50, 40), [30, 0, 17]
        layer = functools.partial(self.ragged_dot, group_sizes=sizes)
        self.check(layer, 64, dy, jg.pack(w.qarray), oracle.ragged_dot(dy, w.floats.mT, sizes))

    def test_vmap_over_weights_and_the_transpose_of_the_transpose(self):
        self.use("cpu")
        w, dy, x = Weights("q8_0", 2, 64, 40), Random()(5, 40), Random(1)(2, 5, 64)
        run = jax.vmap(functools.partial(pulled_back, self.matmul, 64), (0, 0))
        dys, packed = np.stack([dy, -dy]), jg.pack(w.qarray)
        dx, pull_back = jax.vjp(lambda dy: run(dy, packed), dys)
        assert_accurate(dx, oracle.matmul(dys, w.floats.mT))
        assert_accurate(pull_back(x)[0], oracle.matmul(x, w.floats))

    @parameterized.product(types=("a", "e"), axis=("K", "N"))
    def test_split_weights_stay_split(self, types, axis):
        self.use("cpu")
        mesh, w, dy = make_mesh((4,), "d", types), Weights("q4_0", 128, 64), Random()(5, 64)
        n, k = ("d", None) if axis == "N" else (None, "d")

        def put(x, *spec):
            return jax.device_put(x, jax.NamedSharding(mesh, P(*spec)))

        def run(x, dy, w):
            out = {"out_sharding": P(None, n)} if types == "e" else {}
            return jax.vjp(lambda x: self.matmul(x, w, **out), x)[1](dy)[0]

        packed = jax.tree.map(lambda x: put(x, n, k), jg.pack(w.qarray))
        args = put(np.zeros((5, 128), np.float32), None, k), put(dy, None, n), packed
        with jax.set_mesh(mesh):
            compiled = jax.jit(run).lower(*args).compile()
            assert_accurate(compiled(*args), oracle.matmul(dy, w.floats.T))
        self.assertEqual(kinds(compiled), ["all-reduce"] * (axis == "N"))


class MemoryTest(parameterized.TestCase):
    def test_a_lora_step_needs_no_more_than_in_bfloat16(self):
        def loss(adapters, frozen, x, matmul):
            for (down, up), w in zip(adapters, frozen, strict=True):
                x = jnp.tanh(matmul(x, w) + x @ down @ up)
            return x.astype(np.float32).sum()

        def temporaries(w, matmul):
            adapter = [
                jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((4096, 8), (8, 4096))
            ]
            x = jax.ShapeDtypeStruct((64, 4096), jnp.bfloat16)
            step = jax.jit(jax.grad(functools.partial(loss, matmul=matmul)))
            with jax.default_device(jax.devices("cpu")[0]):
                compiled = step.lower([adapter] * 6, [w] * 6, x).compile()
            return compiled.memory_analysis().temp_size_in_bytes

        floats = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
        packed = jax.eval_shape(lambda w: jg.pack(jg.quantize(w, jnp.int4, block=32)), floats)
        needed = temporaries(packed, jg.matmul)
        self.assertLessEqual(needed, temporaries(floats, jg.matmul))
        self.assertLess(needed, 4096 * 4096 * 2)
