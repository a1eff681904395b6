"""Our Flax layers beside the stock ones, and jax_gemm.dot_general in Flax's hooks."""

import functools
import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from absl.testing import parameterized
from flax import linen, nnx
from scipy import special

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.oracle import Random, assert_accurate, assert_same_bits

X = Random()(2, 5, 16)
NOISE = nnx.initializers.normal(0.5)
# Of the inputs, of the parameters, and `dtype`.
DTYPES = (
    ("float32", "float32", None),
    ("float32", "float32", "bfloat16"),
    ("float32", "bfloat16", None),
    ("bfloat16", "bfloat16", None),
    ("bfloat16", "float32", None),
    ("int32", "float32", None),
)


def through_orbax(test, saved, like):
    folder = pathlib.Path(test.enter_context(tempfile.TemporaryDirectory())) / "checkpoint"
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder, like)


def assert_same_tree(ours, theirs):
    jax.tree.map(assert_same_bits, ours, theirs)


class StockMlp(nnx.Module):
    def __init__(self, gated, rngs):
        linear = functools.partial(nnx.Linear, bias_init=NOISE, rngs=rngs)
        self.gate = linear(16, 32) if gated else None
        self.up, self.down = linear(16, 32), linear(32, 16)

    def __call__(self, x):
        hidden = nnx.silu(self.gate(x)) * self.up(x) if self.gate else nnx.silu(self.up(x))
        return self.down(hidden)


def our_mlp(gated, seed=0, **options):
    inits = {"bias_init": NOISE, "out_bias_init": NOISE}
    return jg.nnx.MLP(
        16, 32, activation="silu", gated=gated, rngs=nnx.Rngs(seed), **inits, **options
    )


def gradients(model, x):
    return nnx.grad(lambda model, x: jnp.sin(model(x)).sum(), argnums=(0, 1))(model, x)


class LayerTest(backends.BackendTest):
    @parameterized.product(backend=("cpu", "cuda"), dtypes=DTYPES)
    def test_linear_and_dense_are_the_stock_layers(self, backend, dtypes):
        self.use(backend)
        x = (X * 3).astype(dtypes[0])
        options = {"param_dtype": jnp.dtype(dtypes[1]), "dtype": dtypes[2], "bias_init": NOISE}
        own = {"activation": "gelu", "config": self.config}
        ours = jg.nnx.Linear(16, 8, rngs=nnx.Rngs(0), **own, **options)
        theirs = nnx.Linear(16, 8, rngs=nnx.Rngs(0), **options)
        assert_same_tree(nnx.state(ours), nnx.state(theirs))
        dense, stock = jg.linen.Dense(8, **own, **options), linen.Dense(8, **options)
        params = dense.init(jax.random.key(0), x)
        assert_same_tree(params, stock.init(jax.random.key(0), x))
        for y, like, w, b in (
            (ours(x), theirs(x), theirs.kernel[...], theirs.bias[...]),
            (
                dense.apply(params, x),
                stock.apply(params, x),
                *map(params["params"].get, ("kernel", "bias")),
            ),
        ):
            rounded = (np.asarray(a).astype(like.dtype) for a in (x, w, b))
            assert_accurate(y, oracle.matmul(*rounded, "gelu"), like.dtype)

    def test_the_other_arguments_of_flax_are_honoured(self):
        self.use("cpu")
        for options in (
            {"use_bias": False, "preferred_element_type": jnp.bfloat16},
            {"preferred_element_type": jnp.bfloat16},
            {"dot_general": lambda *args, **kwargs: 2 * jax.lax.dot_general(*args, **kwargs)},
            {"promote_dtype": lambda args, dtype: jax.tree.map(jnp.round, args)},
        ):
            ours = jg.nnx.Linear(16, 8, activation="relu", rngs=nnx.Rngs(0), **options)(X)
            theirs = nnx.relu(nnx.Linear(16, 8, rngs=nnx.Rngs(0), **options)(X))
            self.assertEqual(ours.dtype, theirs.dtype)
            oracle.assert_close(ours, oracle.wide(theirs), 1e-2)
        doubled = {"dot_general": lambda *args, **kwargs: 2 * jax.lax.dot_general(*args, **kwargs)}
        y, params = jg.linen.Dense(8, activation="relu", **doubled).init_with_output(
            jax.random.key(0), X
        )
        assert_accurate(y, oracle.matmul(2 * X, params["params"]["kernel"], None, "relu"))

    @parameterized.parameters(False, True)
    def test_mlp_is_the_stock_block_and_shares_its_checkpoints(self, gated):
        self.use("cpu")
        ours, theirs = our_mlp(gated), StockMlp(gated, nnx.Rngs(0))
        assert_same_tree(nnx.state(ours), nnx.state(theirs))
        oracle.assert_close(gradients(ours, X), jax.device_get(gradients(theirs, X)))
        for source, target in ((theirs, our_mlp(gated, 1)), (ours, StockMlp(gated, nnx.Rngs(1)))):
            nnx.update(target, through_orbax(self, nnx.state(source), nnx.state(target)))
            oracle.assert_close(target(X), oracle.wide(theirs(X)))
        oracle.assert_close(ours(X, residual=X), oracle.wide(theirs(X)) + X)

    @parameterized.parameters(False, True)
    def test_mlp_calls_a_layer_that_was_replaced(self, gated):
        self.use("cpu")
        ours, theirs = our_mlp(gated), StockMlp(gated, nnx.Rngs(0))
        for block in (ours, theirs):
            block.up = nnx.LoRALinear(16, 32, lora_rank=2, b_initializer=NOISE, rngs=nnx.Rngs(1))
        oracle.assert_close(gradients(ours, X), jax.device_get(gradients(theirs, X)))
        fast = jg.nnx.for_inference(ours, subclasses=True)
        oracle.assert_close(fast(X, residual=X), oracle.wide(theirs(X)) + X)
        layer = jg.nnx.MoE(16, 32, 2, rngs=nnx.Rngs(0))
        layer.up = ours.up
        self.assertRaisesRegex(TypeError, "cannot be replaced by a LoRALinear", layer, X)

    def test_linen_checkpoints_load_either_way(self):
        self.use("cpu")

        class Model(linen.Module):
            dense: type

            @linen.compact
            def __call__(self, x):
                return self.dense(3)(self.dense(8, bias_init=NOISE)(x))

        models = Model(linen.Dense), Model(jg.linen.Dense)
        for source, target in (models, models[::-1]):
            y, params = source.init_with_output(jax.random.key(0), X)
            restored = through_orbax(self, params, target.init(jax.random.key(1), X))
            oracle.assert_close(target.apply(restored, X), oracle.wide(y))

    @parameterized.parameters("Auto", "Explicit")
    def test_partitioning_metadata(self, kind):
        self.use("cpu")
        types = (jax.sharding.AxisType[kind],)
        mesh = jax.make_mesh((4,), ("model",), types, devices=jax.devices("cpu")[:4])
        split = functools.partial(nnx.with_partitioning, nnx.initializers.lecun_normal())
        by_expert = nnx.with_partitioning(NOISE, ("model", None, None))
        out = jax.P() if kind == "Explicit" else None
        expected = (
            our_mlp(True)(X),
            jg.nnx.MoE(16, 8, 4, kernel_init=NOISE, out_kernel_init=NOISE, rngs=nnx.Rngs(0))(X),
        )
        with jax.set_mesh(mesh):
            block = our_mlp(
                True, kernel_init=split((None, "model")), out_kernel_init=split(("model", None))
            )
            layer = jg.nnx.MoE(
                16, 8, 4, kernel_init=by_expert, out_kernel_init=by_expert, rngs=nnx.Rngs(0)
            )
            self.assertEqual(block.up.kernel[...].sharding.spec, jax.P(None, "model"))
            self.assertEqual(layer.down.kernel[...].sharding.shard_shape((4, 8, 16)), (1, 8, 16))
            run = nnx.jit(lambda model, x: model(x, out))
            with self.assertWarnsRegex(UserWarning, "split over fewer devices"):
                fast = jg.nnx.for_inference(block)
            found = run(block, X), run(layer, X), run(fast, X)
        oracle.assert_close(found, jax.device_get((*expected, expected[0])))
        dense = jg.linen.Dense(8, kernel_init=linen.with_partitioning(NOISE, (None, "model")))
        params = dense.init(jax.random.key(0), X)
        self.assertEqual(linen.get_partition_spec(params)["params"]["kernel"], jax.P(None, "model"))

    @parameterized.product(backend=("cpu", "cuda"), top_k=(1, 2), gated=(False, True))
    def test_moe(self, backend, top_k, gated):
        self.use(backend)
        inits = {"bias_init": NOISE, "out_bias_init": NOISE, "use_bias": not gated}
        layer = jg.nnx.MoE(16, 8, 4, top_k, gated=gated, rngs=nnx.Rngs(0), **inits)
        params = jax.device_get(nnx.to_pure_dict(nnx.state(layer)))

        def meant(p):
            probabilities = special.softmax(oracle.wide(X) @ p["router"]["kernel"], -1)
            ids = np.argsort(-probabilities, -1)[..., :top_k]
            weights = np.take_along_axis(probabilities, ids, -1)
            weights = weights / weights.sum(-1, keepdims=True) if top_k > 1 else weights
            w_in = jg.Gated(p["gate"]["kernel"], p["up"]["kernel"]) if gated else p["up"]["kernel"]
            biases = p["up"].get("bias"), p["down"].get("bias")
            shares = np.bincount(ids.ravel(), minlength=4) / ids.size
            y = oracle.moe(X, w_in, p["down"]["kernel"], ids, weights, *biases)
            return y, 4 * shares @ probabilities.mean((0, 1))

        oracle.assert_close(layer(X), meant(params))
        grads = nnx.to_pure_dict(nnx.grad(lambda layer: sum(map(jnp.sum, layer(X))))(layer))
        along = jax.tree.map(lambda x: Random(5)(*x.shape), params)
        slope = oracle.derivative(lambda p: sum(map(np.sum, meant(p))), (params,), (along,), 1e-5)
        oracle.assert_close(sum(jax.tree.leaves(jax.tree.map(np.vdot, grads, along))), slope, 1e-4)

    def test_bad_arguments(self):
        rngs = nnx.Rngs(0)
        with self.assertRaisesRegex(ValueError, "top_k=3.*num_experts=2"):
            jg.nnx.MoE(4, 4, 2, 3, rngs=rngs)
        with self.assertRaisesRegex(ValueError, "unknown activation 'gleu'"):
            jg.nnx.Linear(4, 4, activation="gleu", rngs=rngs)
        with self.assertRaisesRegex(ValueError, "K=16.*K=4"):
            jg.nnx.Linear(4, 4, rngs=rngs)(X)


def hooked_linen(dot):
    attention = {"qkv_dot_general": dot, "out_dot_general": dot}
    for module in (
        linen.Dense(8, dot_general=dot),
        linen.DenseGeneral((2, 3), axis=(-2, -1), dot_general=dot),
        linen.DenseGeneral(3, batch_dims=(0,), dot_general=dot),
        linen.MultiHeadDotProductAttention(2, **attention),
    ):
        yield functools.partial(module.apply, module.init(jax.random.key(0), X))


def hooked_nnx(dot):
    rngs, attention = nnx.Rngs(0), {"qkv_dot_general": dot, "out_dot_general": dot}
    yield nnx.Linear(16, 8, dot_general=dot, preferred_element_type=jnp.float32, rngs=rngs)
    yield nnx.LinearGeneral((5, 16), (2, 3), axis=(1, 2), dot_general=dot, rngs=rngs)
    yield nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs, **attention)
    einsum = functools.partial(jnp.einsum, _dot_general=dot)
    yield nnx.Einsum("btd,hdk->bthk", (2, 16, 3), einsum_op=einsum, rngs=rngs)


class HookTest(backends.BackendTest):
    @parameterized.parameters(hooked_linen, hooked_nnx)
    def test_dot_general_in_every_hook(self, layers):
        self.use("cpu")
        for ours, theirs in zip(layers(jg.dot_general), layers(jax.lax.dot_general), strict=True):
            found, expected = (
                jax.jit(jax.value_and_grad(lambda x, f=f: jnp.sin(f(x)).sum()))
                for f in (ours, theirs)
            )
            self.assertNotEmpty(jg.explain(found, X))
            oracle.assert_close(found(X), jax.device_get(expected(X)))
