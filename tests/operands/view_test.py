"""Operands and results at any strides inside a buffer."""

import functools
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from hypothesis import strategies as st

import jax_gemm as jg
from jax_gemm._src.operands.view import Layout
from tests.ops.gemm_test import BACKENDS, assert_right, draw, other_scalars
from tests.support import backends, oracle
from tests.support.drawing import examples
from tests.support.oracle import Random, assert_accurate


def places(shape, strides, offset):
    return offset + np.tensordot(np.array(strides, int), np.indices(shape), 1)


def placed(shape, strides):
    """The layout that starts two elements into the smallest buffer, and that buffer's size."""
    reach = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return (shape, strides, 2 - sum(x for x in reach if x < 0)), sum(map(abs, reach)) + 5


def any_strides(generator, shape, overlapping):
    strides, stride = [0] * len(shape), int(generator.choice((1, 1, 1, 2)))
    for axis in generator.permutation(len(shape)):
        odd = (0, 1, -1) if overlapping else ()
        strides[axis] = int(generator.choice((stride, stride, stride, -stride, *odd)))
        stride = stride * shape[axis] + int(generator.integers(3))
    return tuple(strides)


class ViewTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.enable_x64())

    def check(self, random, dtype, shapes, strides, scalars):
        out = "int32" if dtype == "int8" else dtype
        layouts, sizes = zip(*map(placed, shapes, strides), strict=True)
        buffers = [draw(random, x, n) for x, n in zip((dtype, dtype, out, out), sizes, strict=True)]
        views = [jg.view(x, *layout) for x, layout in zip(buffers, layouts, strict=True)]
        found = np.array(self.gemm(*views[:3], alpha=scalars[0], beta=scalars[1], out=views[3]))
        a, b, c, before = (x[places(*layout)] for x, layout in zip(buffers, layouts, strict=True))
        assert_right(found[places(*layouts[3])], a, b, c, *scalars)
        found[places(*layouts[3])] = before
        np.testing.assert_array_equal(found.view("u1"), buffers[3].view("u1"))

    @parameterized.product(backend=(*backends.ALL, "host-sm90"), dtype=("float32", "bfloat16"))
    def test_round_sizes_at_addresses_that_are_not(self, backend, dtype):
        self.use(backend)
        shape, size = (64, 64), jnp.dtype(dtype).itemsize
        for bytes_off in (size, 16, 32):
            offset = bytes_off // size
            buffers = [Random(seed)(offset + 64 * 64, dtype=dtype) for seed in range(4)]
            *views, out = (jg.view(x, shape, (64, 1), offset) for x in buffers)
            found = self.gemm(*views, activation="silu", out=out)[offset:].reshape(shape)
            matrices = (x[offset:].reshape(shape) for x in buffers[:3])
            oracle.assert_accurate(found, oracle.gemm(*matrices, activation="silu"))

    @parameterized.product(
        backend=BACKENDS, dtype=("float32", "bfloat16", "int8", "float64", "complex64")
    )
    def test_any_strides(self, backend, dtype):
        self.use(backend)

        @examples(3 if backend == "xla" else 12)
        @hypothesis.given(st.integers(0, 2**32))
        def check(seed):
            random = Random([seed, BACKENDS.index(backend), *dtype.encode()])
            m, n, k = map(int, random.generator.choice((1, 3, 18, 37), 3))
            i = random.generator.integers(6)
            batch = ((), (2,), (2, 3))[i % 3]
            shapes = [(*batch, *pair) for pair in ((m, k), (k, n), (m, n), (m, n))]
            strides = [any_strides(random.generator, x, j < 3) for j, x in enumerate(shapes)]
            self.check(random, dtype, shapes, strides, other_scalars(dtype) if i % 2 else (1, 1))

        check()

    @parameterized.product(backend=("cpu", "host-sm90", "cuda"), step=(1, -1, 0))
    def test_aligned_matrices_with_any_batch_stride(self, backend, step):
        self.use(backend)
        a, b, c = (Random(i)(2, 32, 32, dtype="bfloat16") for i in range(3))
        layout = (2, 32, 32), (1024 * step, 32, 1), 1024 * (step < 0)
        y = self.gemm(jg.view(a.ravel(), *layout), b, c, activation="silu")
        assert_accurate(y, oracle.gemm(a.ravel()[places(*layout)], b, c, activation="silu"))

    @parameterized.product(backend=backends.CPU, dtype=("float32", "complex128"))
    def test_negative_strides_across_blocks_and_threads(self, backend, dtype):
        self.use(backend)
        for m in (2, 130):
            shapes = ((m, 600), (600, 270), (m, 270), (m, 270))
            self.check(Random(), dtype, shapes, ((-601, 1), (-270, 1), (1, m), (-272, 1)), (1, 1))

    @parameterized.parameters(*backends.ONE_OF_EACH)
    def test_a_convolution_and_its_gradient(self, backend):
        self.use(backend)
        signal, taps, ct = Random()(40), Random(1)(5), Random(2)(36)

        def convolve(signal, taps):
            return self.gemm(jg.view(signal, (36, 5), (1, 1)), jg.view(taps, (5,), (-1,), 4))

        wide = oracle.wide(signal)
        oracle.assert_close(convolve(signal, taps), np.convolve(wide, taps, "valid"))
        expected = np.convolve(oracle.wide(ct), taps[::-1]), np.correlate(wide, ct)[::-1]
        oracle.assert_close(jax.vjp(convolve, signal, taps)[1](ct), expected)
        found = jax.vmap(convolve, (0, None))(np.stack([signal, -signal]), taps)
        oracle.assert_close(found[1], np.convolve(-wide, taps, "valid"))

    def test_the_gradients_of_a_repeated_element_add_up_in_float32(self):
        self.use("cpu")
        ones = np.ones(1000, jnp.bfloat16)
        found = jax.grad(lambda x: self.gemm(jg.view(x, (1000,), (0,)), ones))(ones[:1])
        self.assertEqual(found.tolist(), [1000])

    def update(self, buffer, corner=36):
        """The step of an LU factorisation, all inside one 8 x 8 matrix."""
        a, b, c = (jg.view(buffer, (4, 4), (8, 1), offset) for offset in (32, 4, 36))
        return self.gemm(a, b, c, alpha=-1, out=jg.view(buffer, (4, 4), (8, 1), corner))

    @staticmethod
    def updated(buffer, corner=36):
        x, y = oracle.wide(buffer).reshape(8, 8), oracle.wide(buffer)
        y[places((4, 4), (8, 1), corner)] = x[4:, 4:] - x[4:, :4] @ x[:4, 4:]
        return y

    @parameterized.product(backend=BACKENDS, corner=(36, 0, 35, 32, 4))
    def test_operands_in_the_buffer_of_the_result(self, backend, corner):
        self.use(backend)
        buffer = Random()(64)
        update = jax.jit(functools.partial(self.update, corner=corner), donate_argnums=0)
        oracle.assert_close(update(jnp.array(buffer)), self.updated(buffer, corner))
        if backend != "xla":
            text = update.lower(buffer).compile().as_text()
            self.assertEqual(" copy(%buffer" in text, corner not in (36, 0))

    def test_the_gradient_of_an_update(self):
        self.use("cpu")
        buffer = Random()(64)
        oracle.assert_close(
            jax.jacrev(self.update)(buffer), oracle.jacobian(self.updated, (buffer,))[0]
        )

    @parameterized.parameters("cpu", "host-nothing", "cuda")
    def test_a_view_is_not_copied(self, backend):
        self.use(backend)
        buffer, config = Random()(300 * 300), jg.Config(self.backend, max_workspace=0)

        def product(x):
            return jg.gemm(
                jg.view(x, (9, 256), (300, 1)), jg.view(x, (256, 256), (1, 300)), config=config
            )

        compiled = jax.jit(product).lower(buffer).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 1024)
        x = buffer.reshape(300, 300)
        assert_accurate(compiled(buffer), oracle.matmul(x[:9, :256], x[:256, :256].T))

    def test_mixed_dtypes_in_one_buffer(self):
        self.use("cpu")
        buffer, b = Random()(8), Random(1)(2, 2, dtype="float64")
        a, out = (jg.view(buffer, (2, 2), (2, 1), offset) for offset in (0, 4))
        expected = np.concatenate([buffer[:4], (buffer[:4].reshape(2, 2) @ b).ravel()])
        for other in (b, b.astype("float16").astype("float32")):
            y = self.gemm(a, other, out=out)
            self.assertEqual(y.dtype, np.float32)
            oracle.assert_close(y, expected, 1e-3)

    def test_overlap_is_decided_exactly(self):
        for shape, strides in itertools.product(
            itertools.product((1, 2, 3), repeat=2), itertools.product(range(-4, 5), repeat=2)
        ):
            layout, other = Layout(shape, strides, 20), Layout((2, 2), (5, 2), 21)
            own = places(*layout).ravel().tolist()
            self.assertEqual(layout.may_repeat(), len(set(own)) < len(own))
            self.assertEqual(layout.may_meet(other), bool(set(own) & {21, 23, 26, 28}))
