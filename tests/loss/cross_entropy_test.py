"""`cross_entropy` against a softmax of all the logits in float64."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax
from scipy import special

import jax_gemm as jg
from jax_gemm._src.loss import lowering
from tests.ops.encoded_test import as_seen, pack, weights
from tests.ops.recipes_test import step
from tests.support import backends, oracle
from tests.support.collectives import collectives, make_mesh
from tests.support.oracle import assert_close, wide
from tests.support.quantized_oracle import dequantize
from tests.support.stored_formats import Weights


def _logits(x, w, bias, softcap):
    z = wide(x) @ wide(w) + wide(bias)
    unit = np.tanh(z / (softcap or np.inf))
    return unit * softcap if softcap else z, 1 - unit**2


def losses(x, w, bias, labels, softcap=None):
    picked = np.maximum(labels, 0)[..., None]
    found = np.take_along_axis(special.log_softmax(_logits(x, w, bias, softcap)[0], -1), picked, -1)
    return np.where(labels < 0, 0, -found[..., 0])


def expected_step(x, w, bias, ct, labels, softcap=None):
    z, slope = _logits(x, w, bias, softcap)
    dz = special.softmax(z, -1) - (np.arange(z.shape[-1]) == labels[..., None])
    dz = (dz * slope * np.where(labels < 0, 0, ct)[..., None]).reshape(-1, z.shape[-1])
    dx, dw = (dz @ wide(w).T).reshape(x.shape), wide(x).reshape(len(dz), -1).T @ dz
    return losses(x, w, bias, labels, softcap), dx, dw, dz.sum(0)


class InChunks(backends.BackendTest):
    """Its chunks are as narrow as they can be, which is 256 columns."""

    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(lowering, "CPU_CHUNK_BYTES", 1))
        self.random = oracle.Random()

    def arrays(self, tokens, k, words, dtype="float32"):
        x, w = self.random(*tokens, k, dtype=dtype), self.random(k, words, scale=0.5, dtype=dtype)
        labels = self.random.generator.integers(0, words, tokens)
        labels.flat[:3] = (words - 1, -100, 0)[: labels.size]
        return x, w, self.random(words), self.random(*tokens), labels


class CrossEntropyTest(InChunks):
    def head(self, labels, **options):
        return lambda x, w, bias: self.cross_entropy(x, w, labels, bias, **options)

    @parameterized.product(
        [{"words": 601, "softcap": None}, {"words": 512, "softcap": 3.0}],
        backend=backends.ONE_OF_EACH,
    )
    def test_the_loss_and_all_gradients(self, backend, words, softcap):
        self.use(backend)
        *args, labels = self.arrays((2, 5), 12, words)
        run = functools.partial(step, self.head(labels, softcap=softcap))
        assert_close(self.run_natively(run, *args), expected_step(*args, labels, softcap))

    @parameterized.parameters("bfloat16", "float16")
    def test_a_tied_table_in_16_bits(self, dtype):
        self.use("cpu")
        x, w, bias, ct, labels = self.arrays((40,), 16, 700, dtype)
        run = functools.partial(step, self.head(labels, transpose_b=True))
        y, dx, dw, dbias = jax.jit(run)(x, w.T, bias, ct)
        self.assertEqual([part.dtype.name for part in (y, dx, dw)], ["float32", dtype, dtype])
        expected = expected_step(x, w, bias, ct, labels)
        assert_close((y, dbias), expected[::3])
        assert_close((dx, dw.T), expected[1:3], 2 * oracle.LIMITS[dtype][1])

    def test_float64_and_a_single_token(self):
        self.use("cpu")
        with jax.enable_x64():
            x, w, bias, ct, labels = self.arrays((), 5, 300, "float64")
            args = x, w, wide(bias), wide(ct)
            found = jax.jit(functools.partial(step, self.head(labels)))(*args)
        assert_close(found, expected_step(*args, labels), 1e-13)

    @parameterized.parameters(
        ("cpu", "float32"), ("cpu", "dynamic"), ("cpu", "q4_k"), ("cpu", "unpacked"),
        ("host-nothing", "q4_0"), ("xla", "q4_0"),
    )  # fmt: skip
    def test_packed_and_quantised_weights(self, backend, kind):
        self.use(backend)
        x, _, bias, ct, labels = self.arrays((6,), 64, 531)
        if kind.startswith("q") or kind == "unpacked":
            made = Weights("q4_1" if kind == "unpacked" else kind, 64, 531)
            floats, w = made.floats, made.qarray if kind == "unpacked" else jg.pack(made.qarray)
        else:
            floats, w = dequantize(weights(kind, 64, 531)), pack(kind, weights(kind, 64, 531))
        head = self.head(labels)
        found = jax.jit(lambda w: step(lambda x, bias: head(x, w, bias), x, bias, ct))(w)
        y, dx, _, dbias = expected_step(as_seen(kind, x), floats, bias, ct, labels)
        assert_close(found, (y, dx, dbias))

    def test_tokens_without_a_word_disturb_no_other(self):
        self.use("cpu")
        x, w, bias, ct, labels = self.arrays((8,), 12, 300)
        given, dirty = labels.copy(), x.copy()
        given[5], labels[5], dirty[[1, 5]] = 300, -1, np.nan
        run = jax.jit(lambda labels: step(self.head(labels), dirty, w, bias, ct))
        y, *gradients = run(given)
        np.testing.assert_array_equal(np.isnan(y), np.arange(8) == 5)
        assert_close((np.nan_to_num(y), *gradients), expected_step(x, w, bias, ct, labels))

    def test_huge_masked_and_nan_logits(self):
        self.use("cpu")
        x, w, bias, ct, labels = self.arrays((6,), 12, 600)
        x, w, labels = np.round(x), np.round(w), np.maximum(labels, 400)
        bias = np.where(np.arange(600) < 300, -np.inf, 30_000 + np.round(bias)).astype(np.float32)
        run = jax.jit(functools.partial(step, self.head(labels)))
        with np.errstate(invalid="ignore"):
            y, dx, dw, dbias = expected_step(x, w, np.maximum(bias, -1e30), ct, labels)
        assert_close(run(x, w, bias, ct), (y, dx, dw, dbias))
        w[0, 350] = np.nan
        self.assertTrue(np.isnan(run(x, w, bias, ct)[0]).all())

    def test_forward_mode_and_second_derivatives(self):
        self.use("cpu")
        *args, ct, labels = self.arrays((4,), 6, 300)
        directions = tuple(self.random(*x.shape) for x in args)
        run = functools.partial(step, self.head(labels, softcap=5.0))
        found = jax.jit(lambda *args: jax.jvp(lambda *a: run(*a, ct), args, directions)[1])(*args)
        for i, got in enumerate(found):
            part = functools.partial(lambda i, *a: expected_step(*a, ct, labels, 5.0)[i], i)
            assert_close(got, oracle.derivative(part, tuple(args), directions), 1e-4)

    def test_the_gradient_of_a_quantised_heads_scales(self):
        self.use("cpu")
        x, w, bias, ct, labels = self.arrays((4,), 8, 300)
        q = jg.quantize(w, jnp.int8)
        head = self.head(labels)
        _, found = step(lambda scale: head(x, jg.QArray(q.values, scale), bias), q.scale, ct)
        dw = expected_step(x, dequantize(q), bias, ct, labels)[2]
        assert_close(found, (dw * wide(q.values)).sum(0, keepdims=True))

    @parameterized.parameters("tokens", "heads", "gradient of each example", "scan and checkpoint")
    def test_mapped(self, how):
        self.use("cpu")
        x, w, bias, ct, labels = self.arrays((3, 4), 6, 300)
        ws = np.stack([w, 2 * w, -w] if how == "heads" else [w] * 3)
        each = [expected_step(x[i], ws[i], bias, ct[i], labels[i]) for i in range(3)]
        expected = [np.stack(part) for part in zip(*each, strict=True)]

        def one(x, w, bias, labels):
            return self.cross_entropy(x, w, labels, bias)

        def mapped(x, w, bias):
            if how == "scan and checkpoint":
                return lax.map(lambda a: jax.checkpoint(one)(a[0], w, bias, a[1]), (x, labels))
            return jax.vmap(one, (0, 0 if how == "heads" else None, None, 0))(x, w, bias, labels)

        if how == "gradient of each example":
            found = jax.jit(jax.vmap(lambda x, y, ct: step(self.head(y), x, w, bias, ct)))(
                x, labels, ct
            )
        else:
            found = jax.jit(functools.partial(step, mapped))(
                x, ws if how == "heads" else w, bias, ct
            )
            expected[2:] = expected[2] if how == "heads" else expected[2].sum(0), expected[3].sum(0)
        assert_close(found, expected)

    def test_no_tokens_and_an_export_for_any_number(self):
        self.use("cpu")
        x, w, bias, ct, labels = self.arrays((5,), 6, 300)

        def run(x, ct, labels):
            return step(self.head(labels), x, w, bias, ct)

        self.assertFalse(any(np.any(part) for part in jax.jit(run)(x[:0], ct[:0], labels[:0])))
        specs = jax.export.symbolic_args_specs((x, ct, labels), ("t, _", "t", "t"))
        exported = jax.export.export(jax.jit(run), disabled_checks=jg.disabled_checks())(*specs)
        assert_close(exported.call(x, ct, labels), expected_step(x, w, bias, ct, labels))


class ShardedTest(InChunks):
    @parameterized.parameters(
        ("ee", ("d",), (None, "t"), False),
        ("aa", ("d",), (None, "t"), False),
        ("ea", ("d",), (None, "t"), False),
        ("ee", (), (None, ("d", "t")), True),
        ("aa", (), (None, "t"), True),
        ("ee", ("d", "t"), ("d", "t"), False),
        ("aa", ("d", None, "t"), ("t", "d"), False),
    )
    def test_tokens_and_vocabulary(self, types, of_x, of_w, is_packed):
        self.use("cpu")
        mesh = make_mesh((2, 2), "dt", types)
        x, w, bias, ct, labels = self.arrays((2, 6), 8, 1280)

        def put(x, *spec):
            return jax.device_put(x, jax.NamedSharding(mesh, P(*spec)))

        def run(x, w, bias, ct, labels):
            if is_packed:
                return step(lambda x, bias: self.cross_entropy(x, w, labels, bias), x, bias, ct)
            return step(lambda x, w, bias: self.cross_entropy(x, w, labels, bias), x, w, bias, ct)

        stored = jax.tree.map(lambda x: put(x, of_w[1]), jg.pack(w)) if is_packed else put(w, *of_w)
        args = put(x, *of_x), stored, put(bias), put(ct, *of_x[:2]), put(labels, *of_x[:1])
        with jax.set_mesh(mesh):
            compiled = jax.jit(run).lower(*args).compile()
            found = compiled(*args)
        y, dx, dw, dbias = expected_step(x, w, bias, ct, labels)
        assert_close(found, (y, dx, dbias) if is_packed else (y, dx, dw, dbias))
        if of_w[0] is None:
            gathered = [x.bytes for x in collectives(compiled) if x.kind != "all-reduce"]
            self.assertLessEqual(max(gathered, default=0), bias.nbytes)

    def test_inside_shard_map(self):
        self.use("cpu")
        *args, labels = self.arrays((8,), 6, 600)
        specs = P("d"), P(), P("d"), P()
        mesh = make_mesh((4,), "d", "a")
        head = jax.shard_map(self.cross_entropy, mesh=mesh, in_specs=specs, out_specs=P("d"))
        found = jax.jit(functools.partial(step, lambda x, w, b: head(x, w, labels, b)))(*args)
        assert_close(found, expected_step(*args, labels))


class MemoryAndErrorTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_a_large_head_needs_a_tenth_of_its_logits(self, is_tied):
        def loss(x, w, labels):
            return jg.cross_entropy(x, w, labels, transpose_b=is_tied).mean()

        shapes = (8192, 512), (65536, 512) if is_tied else (512, 65536)
        types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
        with jax.default_device(jax.devices("cpu")[0]):
            run = jax.jit(jax.value_and_grad(loss, (0, 1)))
            compiled = run.lower(*types, jax.ShapeDtypeStruct((8192,), np.int32)).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, 200 << 20)

    @parameterized.parameters(
        ({"labels": [0, 5]}, ValueError, "a label is 5.*only 5 words.*-1"),
        ({"labels": np.array([0, 2**40])}, ValueError, "a label is 1099511627776"),
        (
            {"w": jg.pack(np.ones((5, 3), "float32"), transpose_b=True), "labels": [0, 5]},
            ValueError,
            "only 5",
        ),
        ({"labels": [0.0, 1.0]}, TypeError, "labels float.*integers"),
        ({"labels": [0, 1, 2]}, ValueError, r"labels int32\[3\] does not fit x float32\[2, 3\]"),
        ({"w": np.ones((2, 3, 5))}, ValueError, "w a matrix.*jax.vmap"),
        ({"w": np.ones((5, 3))}, ValueError, "transpose_b=True"),
        ({"w": np.ones((3, 0)), "labels": [-1, -1]}, ValueError, "at least one"),
        ({"w": jg.Gated(*np.ones((2, 3, 5)))}, TypeError, "cannot be Gated"),
        ({"w": np.ones((3, 5), "complex64")}, TypeError, "real floats"),
        ({"bias": np.ones(4)}, ValueError, "one value per column"),
        ({"softcap": 0}, ValueError, "positive Python number"),
        ({"softcap": np.nan}, ValueError, "positive Python number"),
        ({"preferred_element_type": np.int32}, TypeError, "must be a float"),
    )
    def test_errors(self, changes, kind, message):
        arguments = {"x": np.ones((2, 3)), "w": np.ones((3, 5)), "labels": [0, 1]}
        with self.assertRaisesRegex(kind, f"cross_entropy: .*{message}"):
            jg.cross_entropy(**arguments | changes)
