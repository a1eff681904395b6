"""Products of the same rows, and the normalisation before them, become one CPU call."""

import contextlib
import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import jax_gemm as jg
from jax_gemm._src.accelerate.joining import groups
from jax_gemm._src.backends import native
from jax_gemm._src.backends.reasons import Reason
from tests.support import backends, oracle
from tests.support.collectives import make_mesh
from tests.support.required import import_or_skip

EPSILON = 2.0**-10


def mean(x):
    return x.mean(-1, keepdims=True)


def rms_norm(x, scale=1.0):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(mean(wide * wide) + EPSILON) * scale).astype(x.dtype)


def layer_norm(x, scale, bias):
    x = x.astype(jnp.float32)
    return (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True) + EPSILON) * scale + bias


def as_in_transformers(x, scale, _):
    return scale * rms_norm(x).astype(scale.dtype)


def as_in_equinox(x, scale, bias):
    def one(x):
        variance = jnp.maximum(0.0, jnp.var(x, keepdims=True))
        return scale * ((x - jnp.mean(x, keepdims=True)) * lax.rsqrt(variance + EPSILON)) + bias

    return jax.vmap(jax.vmap(one))(x)


def by_hand(x, scale, bias):
    squares = ((x - mean(x)) * (x - mean(x))).sum(-1)[..., None] * (1 / x.shape[-1])
    return bias + scale * (x - mean(x)) * (EPSILON + squares) ** -0.5


def linen_norm(name, x, scale, bias, **options):
    linen = import_or_skip("flax.linen")
    module = getattr(linen, name)(epsilon=EPSILON, **options)
    return module.apply({"params": {"scale": scale, "bias": bias}}, x)


def nnx_norm(name, x, scale, bias, **options):
    nnx = import_or_skip("flax.nnx")
    make = functools.partial(getattr(nnx, name), len(scale), epsilon=EPSILON, **options)
    module = nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0)))
    module.scale, module.bias = nnx.Param(scale), nnx.Param(bias)
    return module(x)


# Each is a function of x, a scale and a bias. With it come its name in `explain`, and how many of
# those two it uses.
FORMS = {
    "linen RMSNorm": (functools.partial(linen_norm, "RMSNorm"), "rms_norm", 1),
    "linen LayerNorm": (functools.partial(linen_norm, "LayerNorm"), "layer_norm", 2),
    "nnx RMSNorm": (functools.partial(nnx_norm, "RMSNorm"), "rms_norm", 1),
    "nnx LayerNorm": (
        functools.partial(nnx_norm, "LayerNorm", use_fast_variance=False),
        "layer_norm",
        2,
    ),
    "standardize": (lambda x, *_: jax.nn.standardize(x, epsilon=EPSILON), "layer_norm", 0),
    "Equinox": (as_in_equinox, "layer_norm", 2),
    "Transformers": (as_in_transformers, "rms_norm", 1),
    "in a jit": (jax.jit(layer_norm), "layer_norm", 2),
    "by hand": (by_hand, "layer_norm", 2),
    "a quotient": (lambda x, s, _: 1 / jnp.sqrt(mean(x**2) + EPSILON) * s * x, "rms_norm", 1),
}

# These differ from a normalisation of x's rows in one thing each. x and z are square.
LOOKALIKES = {
    "columns": lambda x, z: x * lax.rsqrt((x * x).mean(0, keepdims=True)),
    "the statistics of rows for columns": lambda x, z: x * lax.rsqrt((x * x).mean(1)),
    "the mean of rows for columns": lambda x, z: (x - x.mean(1)) * lax.rsqrt(x.var(1)[:, None]),
    "all elements": lambda x, z: x * lax.rsqrt((x * x).mean(keepdims=True)),
    "another array's statistics": lambda x, z: x * lax.rsqrt(mean(z * z)),
    "another array's mean": lambda x, z: (x - mean(z)) * lax.rsqrt(x.var(1)[:, None]),
    "no square": lambda x, z: x * lax.rsqrt(mean(x * z)),
    "a sum": lambda x, z: x * lax.rsqrt((x * x).sum(1, keepdims=True)),
    "an unbiased variance": lambda x, z: (x - mean(x)) / x.std(1, keepdims=True, ddof=1),
    "a variance without centring": lambda x, z: x / x.std(1, keepdims=True),
    "epsilon outside the root": lambda x, z: x / (jnp.sqrt(mean(x * x)) + EPSILON),
    "a least variance": lambda x, z: x * lax.rsqrt(jnp.maximum(mean(x * x), 2)),
    "a scale for each row": lambda x, z: rms_norm(x) * z[:, :1],
    "a factor": lambda x, z: rms_norm(x) * 2,
    "rounded to 8 bits": lambda x, z: rms_norm(x).astype(jnp.float8_e5m2).astype(x.dtype),
}


@np.errstate(all="ignore")
def exact_norm(name, x, scale=1, bias=0):
    x = oracle.wide(x)
    x = x - mean(x) if name == "layer_norm" else x
    return x / np.sqrt(mean(x * x) + EPSILON) * oracle.wide(scale) + oracle.wide(bias)


def targets(lowered):
    """How many joint calls, and how many others of ours, a program has."""
    found = re.findall(r"custom_call @(jax_gemm_c\w+)", lowered.as_text())
    return found.count(native.JOINT_TARGET), len(found) - found.count(native.JOINT_TARGET)


def unjoined():
    return mock.patch.object(groups, "joined", lambda jaxpr, *_: jaxpr)


def attention_inputs(x, scale, wq, wk, wv):
    with jax.named_scope("norm"):
        y = rms_norm(x, scale)
    q = jnp.tanh(y @ wq)
    with jax.named_scope("keys"):
        k = y @ wk.T
    return q, k, y @ wv, y


class JoiningTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        self.normal = normal = oracle.Random()
        self.args = (normal(4, 32), normal(32), normal(32, 48), normal(16, 32), normal(32, 16))

    def compile(self, fn, *args, calls):
        """Checks the numbers of calls, and that no normalisation is left to XLA."""
        lowered = jax.jit(fn).lower(*args)
        self.assertEqual(targets(lowered), calls)
        compiled = lowered.compile()
        self.assertNotRegex(compiled.as_text(), r" (r?sqrt|power|reduce|dot)\(")
        return compiled

    def kernels(self, fn, *args):
        """For each product, which member of which size of call it is."""
        found = (re.search(r"\d+ of \d+", x.kernel) for x in jg.explain(fn, *args))
        return [match and match[0] for match in found]


class NormalizationTest(JoiningTest):
    @parameterized.product(form=tuple(FORMS), dtype=("float32", "bfloat16"))
    def test_it_is_recognised_and_as_accurate_as_stock(self, form, dtype):
        if form.startswith(("linen", "nnx")):
            import_or_skip("flax")
        self.use("cpu")
        norm, name, count = FORMS[form]
        x, scale, bias, w = (
            self.normal(*x, dtype=dtype) for x in ((3, 8, 64), [64], [64], (64, 8))
        )
        x += np.array(3, x.dtype)

        def layer(x, scale, bias):
            y = norm(x, scale, bias)
            return y, y @ w, x

        fast = self.accelerate(layer)
        self.assertEqual([gemm.fused for gemm in jg.explain(fast, x, scale, bias)], [(name,)])
        y, product, _ = self.compile(fast, x, scale, bias, calls=(1, 0))(x, scale, bias)
        stock = jax.jit(norm)(x, scale, bias)
        exact = exact_norm(name, x, *(scale, bias)[:count])
        ours, theirs = (np.linalg.norm(oracle.wide(z) - exact) for z in (y, stock))
        self.assertLess(theirs, 0.05 * np.linalg.norm(exact))
        # In float32, both are within an ulp or so, and which is nearer is luck.
        self.assertLessEqual(ours, max(theirs, 2.0**-24 * np.linalg.norm(exact)))
        oracle.assert_accurate(product, oracle.matmul(y, w), stock.dtype)

    @parameterized.parameters(*LOOKALIKES)
    def test_a_lookalike_is_left(self, name):
        self.use("cpu", must_run=False)
        x = jax.ShapeDtypeStruct((32, 32), "float32")
        fast = self.accelerate(lambda x, z, w: LOOKALIKES[name](x, z) @ w)
        self.assertEqual([gemm.fused for gemm in jg.explain(fast, x, x, x)], [()])

    @parameterized.product(
        backend=backends.CPU,
        case=(
            ("layer_norm", "float32", "float16", 1101),
            ("rms_norm", "bfloat16", "float32", 7),
            ("layer_norm", "float16", "bfloat16", 67),
        ),
    )
    def test_special_values_and_the_bits_of_a_row(self, backend, case):
        self.use(backend)
        name, dtype, weights_dtype, size = case
        x = self.normal(140_000 // size, size, dtype=dtype)
        x[0], x[1], x[2, -1], x[3, 0], x[4] = 0, 1000, np.nan, np.inf, x[4] + 1000
        weights = [
            self.normal(size, dtype=weights_dtype) for _ in range(1 + (name == "layer_norm"))
        ]
        w = self.normal(size, 3, dtype=dtype)

        def layer(x, w, *weights):
            y = (layer_norm if name == "layer_norm" else rms_norm)(x, *weights).astype(dtype)
            return y, y @ w

        def run(x):
            return self.compile(self.accelerate(layer), x, w, *weights, calls=(1, 0))(
                x, w, *weights
            )

        many, few = run(x), run(x[-2:])
        exact = exact_norm(name, x, *weights)
        gauge = abs(exact) + sum(abs(oracle.wide(part)) for part in weights)
        oracle.assert_accurate(many[0], (exact, gauge), dtype, threshold=4)
        jax.tree.map(lambda all, last: oracle.assert_same_bits(all[-2:], last), many, few)

    @parameterized.parameters((0, 8, 4), (3, 0, 4), (3, 8, 0), (3, 1, 4))
    def test_empty_and_single_sizes(self, m, k, n):
        self.use("cpu", must_run=False)
        args = (
            self.normal(m, k),
            self.normal(k),
            self.normal(k, n),
            self.normal(n, k),
            self.normal(k, 4),
        )
        found = jax.jit(self.accelerate(attention_inputs))(*args)
        oracle.assert_close(found, jax.tree.map(oracle.wide, jax.jit(attention_inputs)(*args)))

    def test_rows_that_are_dead_afterwards_are_overwritten_but_an_argument_is_not(self):
        self.use("cpu")
        x, w = jnp.array(self.normal(256, 64)), self.normal(64, 64, scale=0.125)
        before = np.array(x)

        def post_norm(x, w):
            for _ in range(3):
                y = rms_norm(x)
                x = y + y @ w
            return x[-1]

        compiled = self.compile(self.accelerate(post_norm), x, w, calls=(3, 0))
        expected = before
        for _ in range(3):
            expected = exact_norm("rms_norm", expected) @ (np.eye(64) + w)
        oracle.assert_close(compiled(x, w), expected[-1])
        np.testing.assert_array_equal(x, before)
        # That is what the plain program holds too: the normalised rows, and a result.
        self.assertEqual(compiled.memory_analysis().temp_size_in_bytes // x.nbytes, 2)

    @parameterized.named_parameters(
        ("its_statistics_are_used", lambda x, w: (x * (r := lax.rsqrt(mean(x * x))) @ w, r)),
        ("it_is_used_unrounded", lambda x, w: ((y := rms_norm(x)).astype("float16") @ w, x + y)),
        ("wider_rows_would_stay_alive", lambda x, w: rms_norm(x + 1).astype("float16") @ w),
    )
    def test_it_is_left_where_it_would_cost_time_or_memory(self, layer):
        self.use("cpu", must_run=False)
        types = (jax.ShapeDtypeStruct((32, 32), dtype) for dtype in ("float32", "float16"))
        self.assertEqual([gemm.fused for gemm in jg.explain(self.accelerate(layer), *types)], [()])


class MembersTest(JoiningTest):
    @parameterized.parameters(1, 70)
    def test_each_has_the_bits_of_its_own_call(self, rows):
        self.use("cpu")
        x, bias, residual = self.normal(rows, 64), self.normal(40), self.normal(rows, 40)
        w, half = self.normal(64, 40), self.normal(64, 24, dtype="bfloat16")
        blocks = jg.quantize(w, jnp.int4, block=32)
        weights = (
            jg.pack(jg.quantize(w), activations=jnp.int8),
            jg.pack(jg.quantize(w[:, :24]), activations=jnp.int8),
            jg.pack(blocks, activations=jnp.int8),
            jg.pack(jg.Gated(w, -w)),
            half,
        )

        def products(y, weights, bias, residual):
            return (
                self.matmul(y, weights[0], bias, activation="gelu"),
                self.matmul(y, weights[1], preferred_element_type=jnp.bfloat16),
                self.matmul(y, weights[2], residual=residual),
                self.matmul(y, weights[3], activation="silu"),
                y @ weights[4].astype(jnp.float32),
            )

        fast = self.accelerate(lambda x, *others: (y := rms_norm(x), products(y, *others)))
        args = x, weights, bias, residual
        self.assertEqual(self.kernels(fast, *args), [f"{i} of 5" for i in range(1, 6)])
        y, found = self.compile(fast, *args, calls=(1, 0))(*args)
        with unjoined():
            alone = self.compile(self.accelerate(products), y, *args[1:], calls=(0, 5))
        jax.tree.map(oracle.assert_same_bits, found, alone(y, *args[1:]))

    def test_rows_that_each_layer_casts_for_itself(self):
        self.use("cpu")
        x, w = self.normal(4, 32), self.normal(32, 32, dtype="bfloat16")

        def layer(x, w):
            y = rms_norm(x)
            return x, y.astype(w.dtype) @ w, y.reshape(2, 2, 32).astype(w.dtype) @ w.T

        _, q, k = self.compile(self.accelerate(layer), x, w, calls=(1, 0))(x, w)
        y = exact_norm("rms_norm", x).astype(w.dtype)
        oracle.assert_accurate(q, oracle.matmul(y, w))
        oracle.assert_accurate(k.reshape(4, 32), oracle.matmul(y, w.T))

    def test_a_small_stock_product_joins_a_large_one_and_only_that(self):
        self.use("cpu")
        args = self.normal(2, 512), self.normal(512, 512), self.normal(512, 64)
        fast = jg.accelerate(lambda x, large, small: (x @ large, x @ small))
        found = self.compile(fast, *args, calls=(1, 0))(*args)
        oracle.assert_accurate(found[1], oracle.matmul(args[0], args[2]))
        self.assertEqual([gemm.backend for gemm in jg.explain(fast, *args)], ["cpu", "cpu"])
        (alone,) = jg.explain(lambda *args: fast(*args)[1], *args)
        self.assertEqual((alone.backend, alone.reason), ("xla", Reason.small.value))

    @parameterized.named_parameters(
        ("one_needs_the_other", lambda x, w: jnp.tanh(x @ w) + x @ w.T),
        ("a_product_lies_between", lambda x, w: ((x @ w) @ w, x @ w.T)),
        ("a_result_is_gone_before_the_next", lambda x, w: ((x @ w)[0], (x @ w.T)[0])),
        ("weights_are_temporary", lambda x, w: (x @ jnp.tanh(w), x @ jnp.exp(w))),
        ("rows_are_rounded_for_one", lambda x, w: (x @ w, x.astype("float16") @ w)),
    )
    def test_products_stay_apart(self, layer):
        self.use("cpu", must_run=False)
        x = jax.ShapeDtypeStruct((32, 32), "float32")
        self.assertEqual(set(self.kernels(self.accelerate(layer), x, x)), {None})

    def test_two_calls_may_interleave(self):
        self.use("cpu")
        args = self.normal(4, 32), self.normal(4, 32), self.normal(32, 32)

        def layer(x, z, w):
            first, second = jnp.sin(x @ w), jnp.cos(z @ w)
            return first, second, first * (z @ w.T), second * (x @ w.T)

        found = self.compile(self.accelerate(layer), *args, calls=(2, 0))(*args)
        oracle.assert_close(found, jax.tree.map(oracle.wide, layer(*args)))

    @parameterized.parameters(
        (None, ["1 of 3", "2 of 3", "3 of 3"], ("rms_norm",)),
        ("norm", ["1 of 3", "2 of 3", "3 of 3"], ()),
        ("keys", [None, "1 of 2", "2 of 2"], ()),
    )
    def test_skip(self, skip, kernels, fused):
        self.use("cpu", must_run=False)
        fast = self.accelerate(attention_inputs, skip=skip)
        self.assertEqual(self.kernels(fast, *self.args), kernels)
        self.assertEqual(jg.explain(fast, *self.args)[-1].fused, fused)

    def test_skip_reaches_into_a_jitted_normalisation(self):
        self.use("cpu", must_run=False)
        norm = jax.jit(jax.named_scope("norm")(rms_norm))
        fast = self.accelerate(lambda x, w: norm(x) @ w, skip="norm")
        self.assertEqual(jg.explain(fast, *self.args[:3:2])[0].fused, ())

    @parameterized.parameters(((0, 2), 1), ((1, 3), 1), ((3,), 0))
    def test_dead_members_are_dropped(self, kept, calls):
        self.use("cpu", must_run=bool(calls))

        def some(*args, fn=self.accelerate(attention_inputs)):  # noqa: B008
            results = fn(*args)
            return [results[i] for i in kept]

        self.assertLen(jg.explain(some, *self.args), len(set(kept) - {3}))
        self.assertEqual(targets(jax.jit(some).lower(*self.args)), (calls, 0))
        expected = jax.tree.map(oracle.wide, some(*self.args, fn=jax.jit(attention_inputs)))
        oracle.assert_close(jax.jit(some)(*self.args), expected)

    def test_a_large_call_is_asynchronous(self):
        self.use("cpu")
        x = np.full((256, 256), 2**-8, np.float32)
        compiled = self.compile(self.accelerate(lambda x: (x @ x, x @ x.T)), x, calls=(1, 0))
        self.assertGreater(compiled.cost_analysis()["flops"], 1000)
        np.testing.assert_array_equal(compiled(x), [x, x])

    def test_for_inference_joins_and_sees_through_an_earlier_call(self):
        self.use("cpu")
        x, *params = self.args
        results = []
        for fn in (attention_inputs, jax.jit(self.accelerate(attention_inputs))):
            model = functools.partial(lambda fn, params, x: fn(x, *params), fn)
            fast, packed = jg.for_inference(model, params, x, quantize="int8", config=self.config)
            self.assertEmpty(jg.explain(fast, packed, x).unpacked)
            results.append(self.compile(fast, packed, x, calls=(1, 0))(packed, x))
        jax.tree.map(oracle.assert_same_bits, *results)


def total(results):
    return sum(jnp.sin(y).sum() for y in results)


def with_frozen_layer(f, x, *params):
    """The call lies in a checkpoint, and nothing that it reads moves."""
    policy = jax.checkpoint_policies.dots_saveable
    loss = jax.checkpoint(lambda t: total(t * y for y in f(x, *params)), policy=policy)
    return jax.grad(loss)(1.0)


def transposed_in_wv(f, x, scale, wq, wk, wv):
    def linear(wv):
        q, _, v, y = f(x, scale, wq, wk, wv)
        return v * q[:, :16] * y[:, :16]

    return jax.linear_transpose(jax.jit(linear), wv)(x[:, :16])


TRANSFORMATIONS = {
    "grad": lambda f, *args: jax.grad(lambda *x: total(f(*x)), range(5))(*args),
    "jvp of one weight": lambda f, *x: jax.jvp(lambda w: f(*x[:4], w), x[4:], x[4:]),
    "vmap of rows": lambda f, x, *w: jax.vmap(lambda x: f(x, *w), 1)(jnp.stack([x, -x], 1)),
    "vmap of one weight": lambda f, *x: jax.vmap(lambda w: f(*x[:4], w))(jnp.stack(x[4:] * 2)),
    "checkpoint": lambda f, *args: jax.grad(
        jax.checkpoint(lambda *x: total(f(*x)), policy=jax.checkpoint_policies.dots_saveable)
    )(*args),
    "a frozen layer in a checkpoint": with_frozen_layer,
    "linear_transpose": transposed_in_wv,
}


class PlainProgramTest(JoiningTest):
    def both_ways(self, make):
        """What `make` gives for the accelerated function, with joining and without."""
        for context in (contextlib.nullcontext(), unjoined()):
            with context:
                yield make(self.accelerate(attention_inputs))

    @parameterized.parameters(*TRANSFORMATIONS)
    def test_a_transformation_gets_it(self, name):
        self.use("cpu")

        def lowered(f):
            return jax.jit(functools.partial(TRANSFORMATIONS[name], f)).lower(*self.args)

        joined, plain = self.both_ways(lowered)
        self.assertEqual(targets(joined), targets(plain))
        jax.tree.map(oracle.assert_same_bits, *(x.compile()(*self.args) for x in (joined, plain)))

    def test_an_exported_program_has_it(self):
        self.use("cpu")
        export = jax.export.export(
            jax.jit(self.accelerate(attention_inputs)), disabled_checks=jg.disabled_checks()
        )
        exported = export(*self.args)
        self.assertNotIn(native.JOINT_TARGET, exported.mlir_module())
        expected = jax.tree.map(oracle.wide, jax.jit(attention_inputs)(*self.args))
        oracle.assert_close(exported.call(*self.args), expected)

    def test_another_platform_has_it(self):
        self.use("cpu", must_run=False)
        x = jax.ShapeDtypeStruct((256, 256), "float32")
        fast = jax.jit(jg.accelerate(lambda x, w: ((y := rms_norm(x)) @ w, y)))
        self.assertEqual(targets(fast.lower(x, x)), (1, 0))
        self.assertEqual(targets(fast.trace(x, x).lower(lowering_platforms=("tpu",))), (0, 0))
        (gemm,) = jg.explain(fast, x, x, platform="tpu")
        self.assertEqual((gemm.backend, gemm.fused), ("xla", ()))

    @parameterized.parameters("a", "e", None)
    def test_several_devices_have_it(self, kind):
        """Without a kind of axis, only `jit` knows of the mesh."""
        self.use("cpu")
        mesh = make_mesh((2,), "d", kind or "a")
        rows, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("d"), jax.P()))
        fast = jax.jit(self.accelerate(attention_inputs), in_shardings=(rows, *[whole] * 4))
        with jax.set_mesh(mesh) if kind else contextlib.nullcontext():
            args = jax.device_put(self.args, (rows, *[whole] * 4)) if kind else self.args
            self.assertNotIn(native.JOINT_TARGET, fast.lower(*args).as_text())
            found = fast(*args)
        oracle.assert_close(found, jax.tree.map(oracle.wide, jax.jit(attention_inputs)(*self.args)))

    @parameterized.parameters("a", "e")
    def test_a_shard_map_on_one_device_keeps_the_call(self, kind):
        self.use("cpu")
        rows, mesh = jax.P("d"), make_mesh((1,), "d", kind)
        with jax.set_mesh(mesh):
            mapped = jax.shard_map(
                attention_inputs, in_specs=(rows, *[jax.P()] * 4), out_specs=rows
            )
            found = jax.jit(self.accelerate(mapped))(
                jax.device_put(self.args[0], rows), *self.args[1:]
            )
        oracle.assert_close(found, jax.tree.map(oracle.wide, jax.jit(attention_inputs)(*self.args)))

    def test_a_mean_over_a_symbolic_axis(self):
        self.use("cpu")
        x, _, w, *_ = self.args
        fast = jax.jit(self.accelerate(lambda x, z: (x * lax.rsqrt(mean(z * z))) @ w))
        z = jax.ShapeDtypeStruct(jax.export.symbolic_shape("4, b"), np.float32)
        exported = jax.export.export(fast, disabled_checks=jg.disabled_checks())(x, z)
        expected = oracle.wide(x) / np.sqrt(mean(oracle.wide(x[:, :5]) ** 2)) @ w
        oracle.assert_close(exported.call(x, x[:, :5]), expected)

    def test_it_runs_eagerly(self):
        self.use("cpu")
        found = self.accelerate(attention_inputs)(*self.args)
        oracle.assert_close(found, jax.tree.map(oracle.wide, jax.jit(attention_inputs)(*self.args)))
