"""nnx.for_inference: which layers it packs, their values, and their checkpoints."""

import contextlib
import copy
import io
import pathlib
import pickle
import re
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from absl.testing import parameterized
from flax import nnx

import jax_gemm as jg
from tests.flax.layers_test import NOISE, through_orbax
from tests.support import backends, oracle
from tests.support import quantized_oracle as exact
from tests.support.oracle import Random, assert_accurate

MODES = (None, "int8", "int8_weights", "int4_weights")
X = Random()(2, 5, 64)
AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit

pytestmark = pytest.mark.filterwarnings("error:for_inference")


class Model(nnx.Module):
    def __init__(self, seed=0, **options):
        options["rngs"] = nnx.Rngs(seed)
        self.attention = nnx.MultiHeadAttention(4, 64, decode=False, bias_init=NOISE, **options)
        self.blocks = nnx.List([jg.nnx.MLP(64, 96, gated=gated, **options) for gated in (0, 1)])
        self.experts = jg.nnx.MoE(64, 32, 2, use_bias=True, bias_init=NOISE, **options)
        self.head = nnx.Linear(64, 19, **options)

    def __call__(self, x):
        x = x + self.attention(x)
        for block in self.blocks:
            x = block(x, residual=x)
        return self.head(x + self.experts(x)[0])


def packed_paths(model):
    return {
        path[:-2]: path[-1]
        for path, _ in nnx.to_flat_state(nnx.state(model))
        if "panels" in path[-1]
    }


def rounded_operands(x, w, mode, block=32):
    w = np.asarray(w[...])
    if mode is not None:
        most, block = (7, block) if "int4" in mode else (127, len(w))
        blocks = w.reshape(-1, block, w.shape[-1])
        scale = abs(blocks).max(1, keepdims=True) / np.float32(most)
        w = (np.rint(blocks / scale) * scale).reshape(w.shape)
    return exact.quantized_rows(x) if mode == "int8" else x, w


def product(x, w, mode):
    return oracle.matmul(*rounded_operands(x, w, mode))


def linear(k=64, n=64, seed=0, kind=nnx.Linear, **options):
    return kind(k, n, use_bias=False, rngs=nnx.Rngs(seed), **options)


def stored_bytes(model):
    return sum(x.nbytes for x in jax.tree.leaves(nnx.state(model)))


def restored(test, model, make, mesh=None):
    graph, like = nnx.get_abstract_model(make, mesh) if mesh else nnx.split(nnx.eval_shape(make))
    return nnx.merge(graph, through_orbax(test, nnx.state(model), like))


def with_warnings(*args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast = jg.nnx.for_inference(*args, **options)
    return fast, "\n".join(str(x.message) for x in caught if x.filename == __file__)


call = nnx.jit(lambda model, x: model(x))


class ForInferenceTest(backends.BackendTest):
    @parameterized.product(backend=("cpu", "host-nothing", "cuda"), mode=MODES, k=(64, 24, 7))
    def test_a_layer_multiplies_its_quantised_weights(self, backend, mode, k):
        self.use(backend)
        layer = jg.nnx.Linear(
            k, 19, bias_init=NOISE, activation="silu", config=self.config, rngs=nnx.Rngs(0)
        )
        x = X[..., :k]
        seen, w = rounded_operands(x, layer.kernel, mode, {64: 32, 24: 8, 7: 7}[k])
        y = jg.nnx.for_inference(layer, mode)(x)
        assert_accurate(y, oracle.matmul(seen, w, layer.bias[...], "silu"), "float32")

    @parameterized.parameters(*zip(MODES, (2e-5, 0.05, 0.05, 0.4), strict=True))
    def test_a_model_keeps_its_results_and_restores_from_orbax(self, mode, tolerance):
        self.use("cpu")
        model = Model()
        fast = jg.nnx.for_inference(model, mode)
        self.assertLen(packed_paths(fast), 13)
        self.assertEmpty(packed_paths(model))
        run = nnx.jit(lambda model, x: model(x))
        y = run(fast, X)
        oracle.assert_close(y, oracle.wide(model(X)), tolerance)
        graph, like = nnx.split(nnx.eval_shape(lambda: jg.nnx.for_inference(Model(1), mode)))
        restored = nnx.merge(graph, through_orbax(self, nnx.state(fast), like))
        oracle.assert_same_bits(run(restored, X), y)

    @parameterized.parameters(
        ("int4", 128, "int4_panels_v1", 4, 0.09),
        ("int4", 80, "int4_panels_v2", 2, 0.09),
        ("int8_blocks", 128, "int8_panels_v1", 4, 0.0052),
        ("int8_blocks", 96, "int8_panels_v1", 2, 0.0052),
    )
    def test_blocks_multiply_blocks_of_int8_inputs(self, mode, k, name, pieces, loss):
        """A partial last block keeps K whole, and so does a block that two shards would share."""
        self.use("cpu")

        def make():
            return linear(k, kernel_init=nnx.with_partitioning(NOISE, ("x", "y")))

        with jax.set_mesh(mesh := mesh_of(AUTO)):
            layer = make()
            fast, said = with_warnings(layer, mode)
            self.assertEqual((packed_paths(fast), share(panels_of(fast))), ({(): name}, pieces))
            self.assertEqual("fewer devices" in said, pieces < 4)
            fast = restored(self, fast, lambda: with_warnings(make(), mode)[0], mesh)
            q, x = fast.kernel.packed().unpack(), Random()(3, k)
            y = call(fast, x)
        w = np.asarray(q.values, np.float64) * np.repeat(np.asarray(q.scale, float), 32, 0)[:k]
        floats = np.asarray(layer.kernel[...])
        self.assertLess(np.linalg.norm(w - floats), loss * np.linalg.norm(floats))
        blocks = np.pad(x, ((0, 0), (0, -k % 32))).reshape(3, -1, 32)
        scale = abs(blocks).max(-1, keepdims=True) / np.float32(127)
        seen = (np.rint(blocks / scale) * scale).reshape(3, -1)[:, :k]
        assert_accurate(y, oracle.matmul(seen, w))

    def test_a_checkpoint_restores_under_another_instruction_set(self):
        self.use("cpu")
        fast = jg.nnx.for_inference(Model(), "int4_weights")
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "model", nnx.state(fast))
        code = """
import sys, jax_gemm as jg, numpy as np, orbax.checkpoint as ocp
from flax import nnx
from tests.flax.for_inference_test import X, Model
model = nnx.eval_shape(lambda: jg.nnx.for_inference(Model(), "int4_weights"))
nnx.update(model, ocp.StandardCheckpointer().restore(sys.argv[1] + "/model", nnx.state(model)))
np.save(sys.argv[1] + "/y.npy", nnx.jit(Model.__call__)(model, X))
print(jg.explain(model.head, X)[0].kernel)
"""
        result = backends.run_python(code, folder, JAX_GEMM_ISA="portable", JAX_PLATFORMS="cpu")
        self.assertStartsWith(result.stdout, "portable", result.stderr)
        oracle.assert_close(np.load(folder / "y.npy"), oracle.wide(fast(X)))

    def test_a_checkpoint_of_another_dtype_is_refused(self):
        saved, other = (
            nnx.state(jg.nnx.for_inference(nnx.Linear(8, 16, param_dtype=x, rngs=nnx.Rngs(0))))
            for x in (jnp.bfloat16, jnp.float16)
        )
        self.assertRaisesRegex(ValueError, "float16_panels_v1", through_orbax, self, saved, other)

    def test_a_function_of_the_path_spares_a_head(self):
        fast = jg.nnx.for_inference(Model(), lambda path: None if path == ("head",) else "int8")
        found = packed_paths(fast)
        self.assertEqual(found.pop(("head",)), "float32_panels_v1")
        self.assertEqual(set(found.values()), {"int8_panels_v1"})
        self.assertContainsSubset({("blocks", 1, "gate"), ("attention", "out")}, found)
        self.assertNotIn(("experts", "router"), found)

    @parameterized.parameters(
        ("float32", "bfloat16", None),
        ("bfloat16", "float32", None),
        ("float32", "float32", "float16"),
    )
    def test_dtypes_are_those_of_flax(self, x_dtype, param_dtype, dtype):
        self.use("cpu")
        layer = nnx.Linear(
            64, 8, dtype=dtype, param_dtype=param_dtype, bias_init=NOISE, rngs=nnx.Rngs(0)
        )
        x = X.astype(x_dtype)
        result = layer(x).dtype
        rounded = (np.asarray(a).astype(result) for a in (x, layer.kernel[...], layer.bias[...]))
        assert_accurate(jg.nnx.for_inference(layer)(x), oracle.matmul(*rounded), result)

    def test_general_axes_stacks_and_shared_layers(self):
        self.use("cpu")
        general = nnx.LinearGeneral(
            (2, 64), (3, 4), axis=(0, -1), bias_init=NOISE, rngs=nnx.Rngs(0)
        )
        oracle.assert_close(jg.nnx.for_inference(general)(X), oracle.wide(general(X)))

        keys = jax.random.split(jax.random.key(0), 3)
        stack = nnx.vmap(lambda key: nnx.Linear(64, 64, bias_init=NOISE, rngs=nnx.Rngs(key)))(keys)
        run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        oracle.assert_close(run(X, jg.nnx.for_inference(stack)), oracle.wide(run(X, stack)))

        stack.pair = nnx.data((general, general))
        fast = jg.nnx.for_inference(stack)
        self.assertIs(*fast.pair)
        self.assertIn(("pair", 0), packed_paths(fast))

    def test_a_kernel_that_is_split_along_an_inner_axis_stays(self):
        with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])):
            for spec, count in ((jax.P(None, None, "x"), 0), (jax.P(None, "x"), 1)):
                layer = nnx.LinearGeneral(64, (4, 8), rngs=nnx.Rngs(0))
                layer.kernel.set_value(jax.device_put(layer.kernel[...], spec))
                fast, said = with_warnings(layer)
                self.assertLen(packed_paths(fast), count)
                self.assertEqual("splits an inner axis" in said, not count)
                oracle.assert_close(fast(X), oracle.wide(layer(X)))

    def test_layers_that_do_more_stay_as_they_are(self):
        class Doubled(nnx.Linear):
            def __call__(self, x):
                return 2 * super().__call__(x)

        options = {"rngs": nnx.Rngs(0)}
        model = nnx.Sequential(
            Doubled(64, 8, **options),
            nnx.Linear(8, 8, dot_general=lambda *a, **k: -jax.lax.dot_general(*a, **k), **options),
            nnx.WeightNorm(nnx.Linear(8, 8, **options), **options),
            nnx.SpectralNorm(nnx.Linear(8, 8, **options), **options),
            nnx.LinearGeneral(8, 8, batch_axis={0: 2}, **options),
            nnx.Linear(8, 8, param_dtype=jnp.complex64, **options),
        )
        fast, said = with_warnings(model, "int8")
        self.assertEmpty(packed_paths(fast))
        np.testing.assert_array_equal(fast(X), model(X))
        reasons = ("Doubled has", "dot_general", "a norm", "a norm", "batch_axis", "complex64")
        for i, reason in enumerate(reasons):
            self.assertRegex(said, rf"{reason}.*\('layers', {i}")
        self.assertEmpty(with_warnings(model, lambda path: "unpacked")[1])
        self.assertEqual(with_warnings(model, {}.__getitem__)[1], said)

    def test_bad_input(self):
        model = Model()
        for args, kind, message in (
            (({"kernel": X},), TypeError, "must be an nnx.Module"),
            ((model, "int2"), ValueError, "'int2'.*int4_weights"),
            ((model, lambda path: "int8" if path[-1] == "up" else None), ValueError, "alike"),
            ((jg.nnx.for_inference(model.head), "int8"), ValueError, "already packed"),
        ):
            self.assertRaisesRegex(kind, message, jg.nnx.for_inference, *args)
        with self.assertRaisesRegex(TypeError, '"unpacked"'):
            jg.nnx.for_inference(model.head).kernel[...]
        self.assertEmpty(packed_paths(jg.nnx.for_inference(model, "unpacked")))
        self.assertRaisesRegex(ValueError, r"sizes \(64,\)", jg.nnx.for_inference(model.head), X.mT)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=jax.devices("cpu")[:4])


def panels_of(layer):
    return getattr(layer.kernel, packed_paths(layer)[()])


def share(variable):
    """Into how many pieces its array is split."""
    array = variable[...]
    return array.size // array.addressable_shards[0].data.size


class MetadataTest(backends.BackendTest):
    @parameterized.product(kind=(AUTO, EXPLICIT), mode=(None, "int8_weights", "int4_weights"))
    def test_a_sharded_layer_is_packed_and_restored_in_shards(self, kind, mode):
        self.use("cpu")

        def make():
            return linear(kernel_init=nnx.with_partitioning(NOISE, ("x", "y")))

        def make_packed():
            return jg.nnx.for_inference(make(), mode)

        with jax.set_mesh(mesh := mesh_of(kind)):
            layer = make()
            fast = jg.nnx.for_inference(layer, mode)
            models = fast, nnx.jit(make_packed)(), restored(self, fast, make_packed, mesh)
            abstract = panels_of(nnx.eval_shape(make_packed))
            self.assertEqual(abstract.sharding.spec, jax.P("y", "x", None))
            out = jax.P(None, None, "y") if kind == EXPLICIT else None
            run = nnx.jit(lambda model, x: model(x, out))
            for model in models:
                self.assertEqual(panels_of(model).out_sharding, ("y", "x", None))
                self.assertEqual(share(panels_of(model)), 4)
                if mode is not None:
                    self.assertEqual(share(model.kernel.scale), 4 if "int4" in mode else 2)
                assert_accurate(run(model, X), product(X, layer.kernel, mode))
            self.assertNotRegex(run.lower(fast, X).compile().as_text(), r"u32.* all-gather")

    @parameterized.parameters(AUTO, EXPLICIT)
    def test_experts_attention_and_stacks_stay_split(self, kind):
        def make():
            by_expert, rngs = {"out_sharding": ("x", None, "y")}, nnx.Rngs(0)
            in_stack = nnx.vmap(
                lambda key: linear(seed=key, kernel_metadata={"out_sharding": (None, "y")}),
                transform_metadata={nnx.PARTITION_NAME: None},
            )
            return nnx.Dict(
                experts=jg.nnx.MoE(64, 32, 2, kernel_metadata=by_expert, rngs=rngs),
                query=nnx.LinearGeneral(
                    64, (4, 16), kernel_metadata={"out_sharding": ("x", "y", None)}, rngs=rngs
                ),
                stack=in_stack(jax.random.split(jax.random.key(0), 3)),
            )

        with jax.set_mesh(mesh := mesh_of(kind)):
            fast = jg.nnx.for_inference(make(), "int8")
            fast = restored(self, fast, lambda: jg.nnx.for_inference(make(), "int8"), mesh)
        for layer, spec, pieces in (
            (fast["experts"].up, ("x", "y", None, None), 4),
            (fast["query"], ("y", "x", None), 4),
            (fast["stack"], (None, "y", None, None), 2),
        ):
            self.assertEqual(panels_of(layer).out_sharding, spec)
            self.assertEqual(share(panels_of(layer)), pieces)

    def test_every_way_to_declare_a_sharding(self):
        mesh = mesh_of(AUTO)
        rules = (("embed", None), ("heads", "y"), ("width", None))
        for metadata, expected, pieces in (
            ({"out_sharding": jax.P(None, ("x", "y"))}, jax.P(("x", "y"), None, None), 4),
            ({"out_sharding": ("x",)}, (None, "x", None), 2),
            ({"out_sharding": (None, "x", "y")}, (("x", "y"), None, None), 4),
            (
                {"out_sharding": ("embed", "width", "heads"), "sharding_rules": rules},
                ("heads", None, None),
                2,
            ),
            (
                {"out_sharding": jax.NamedSharding(mesh, jax.P("x", "y"))},
                jax.NamedSharding(mesh, jax.P("y", "x", None)),
                4,
            ),
        ):
            has_mesh = isinstance(expected, jax.NamedSharding)
            with jax.set_mesh(None if has_mesh else mesh):
                layer = linear(64, (4, 16), kind=nnx.LinearGeneral, kernel_metadata=metadata)
            # The mesh is no longer set.
            panels = panels_of(jg.nnx.for_inference(layer))
            self.assertEqual(panels.out_sharding, expected)
            self.assertEqual(share(panels), pieces)

    def test_a_mesh_and_rules_that_are_given_later(self):
        metadata = {"out_sharding": ("embed", "mlp"), "eager_sharding": False}
        fast = jg.nnx.for_inference(linear(kernel_metadata=metadata), "int8")
        with nnx.logical_axis_rules((("embed", "x"), ("mlp", "y"))):
            specs = nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(fast)))["kernel"]
        expected = {"int8_panels_v1": jax.P("y", "x", None), "scale": jax.P("y", None, None)}
        self.assertEqual(specs, expected)

    @parameterized.product(
        (
            {"k": 64, "n": 48, "mode": None, "spec": (None, "x", None)},
            {"k": 64, "n": 30, "mode": "int8_weights", "spec": (None, "x", None)},
            {"k": 96, "n": 64, "mode": "int4_weights", "spec": ("y", None, None)},
            {"k": 30, "n": 64, "mode": "int8_weights", "spec": ("y", None, None)},
        ),
        kind=(AUTO, EXPLICIT),
    )
    def test_a_split_inside_a_panel_word_or_block_is_given_up(self, k, n, mode, spec, kind):
        def make():
            return linear(k, n, kernel_metadata={"out_sharding": ("x", "y")})

        with jax.set_mesh(mesh := mesh_of(kind)):
            fast, said = with_warnings(make(), mode)
            self.assertIn("split over fewer devices", said)
            again = restored(self, fast, lambda: with_warnings(make(), mode)[0], mesh)
            for model in (fast, again):
                self.assertEqual(panels_of(model).out_sharding, spec)
                self.assertEqual(share(panels_of(model)), 2)

    @pytest.mark.filterwarnings("ignore:Variable hooks")
    def test_other_metadata_is_kept_and_hooks_run_once(self):
        self.use("cpu")
        metadata = {"tag": "frozen", "note": (1, 2), "on_get_value": lambda _, value: 2 * value}
        layer = linear(kernel_metadata=metadata)
        fast = jg.nnx.for_inference(layer, "int8_weights")
        tagged = nnx.to_flat_state(nnx.state(fast, "frozen"))
        self.assertEqual([x.note for _, x in tagged], [(1, 2)] * 2)
        assert_accurate(fast(X), product(X, 2 * layer.kernel.get_raw_value(), "int8_weights"))

    def test_a_kernel_in_a_ref(self):
        layer = linear(kernel_metadata={"ref": True})
        fast = jg.nnx.for_inference(layer, "int8_weights")
        self.assertIsInstance(panels_of(fast).get_raw_value(), jax.Ref)
        assert_accurate(fast(X), product(X, layer.kernel, "int8_weights"))


def tied_pair(**options):
    model = nnx.Dict(a=linear(**options), b=linear(kind=jg.nnx.Linear))
    model["b"].kernel = model["a"].kernel
    return model


def tied_head(name="head"):
    model = nnx.Dict({"embed": nnx.Embed(64, 64, rngs=nnx.Rngs(1)), name: linear()})
    model[name].kernel = model["embed"].embedding
    return model


class TiedTest(backends.BackendTest):
    @parameterized.parameters(*zip(MODES, MODES, strict=True), ("int8", "int8_weights"))
    def test_a_tied_kernel_is_stored_once(self, first, second):
        self.use("cpu")
        model, modes = tied_pair(), {("a",): first, ("b",): second}
        fast = jg.nnx.for_inference(model, modes.get)
        again = restored(self, fast, lambda: jg.nnx.for_inference(tied_pair(), modes.get))
        for found in (fast, again, pickle.loads(pickle.dumps(fast))):
            self.assertEqual(
                stored_bytes(found), stored_bytes(jg.nnx.for_inference(linear(), first))
            )
            for (name,), mode in modes.items():
                y = nnx.jit(lambda model, name=name: model[name](X))(found)
                assert_accurate(y, product(X, model["a"].kernel, mode))

    def test_a_tied_model_moves_into_refs(self):
        fast = nnx.with_vars(jg.nnx.for_inference(tied_pair()), ref=True)
        assert_accurate(fast["b"](X), product(X, linear().kernel, None))

    def test_new_weights_reach_both_layers(self):
        fast, other = jg.nnx.for_inference(tied_pair()), tied_pair(seed=1)
        nnx.update(fast, nnx.state(jg.nnx.for_inference(other)))
        assert_accurate(fast["b"](X), product(X, other["a"].kernel, None))

    @parameterized.parameters(AUTO, EXPLICIT)
    def test_a_tied_kernel_restores_in_shards(self, kind):
        def make():
            model = tied_pair(kernel_metadata={"out_sharding": (None, "y")})
            return jg.nnx.for_inference(model, "int8_weights")

        with jax.set_mesh(mesh := mesh_of(kind)):
            fast = restored(self, make(), make, mesh)
            self.assertEqual(share(panels_of(fast["a"])), 2)
            y = call(fast["b"], X)
        assert_accurate(y, product(X, linear().kernel, "int8_weights"))

    def test_tied_layers_in_a_scanned_stack(self):
        stack = nnx.vmap(lambda key: tied_pair(seed=key))(jax.random.split(jax.random.key(0), 2))
        run = nnx.scan(lambda x, m: m["b"](m["a"](x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        first, second = oracle.wide(stack["a"].kernel[...])
        y = run(X, jg.nnx.for_inference(stack))
        oracle.assert_close(y, X @ first @ first @ second @ second)

    def test_a_head_reads_its_embedding(self):
        self.use("cpu")
        model = tied_head()
        fast, floats = jg.nnx.for_inference(model), model["embed"].embedding[...]
        # A head with a kernel of its own has the checkpoint that 0.1.0 wrote for a tied one.
        model["head"].kernel = nnx.Param(floats)
        for saved in (fast, jg.nnx.for_inference(model)):
            found = restored(self, saved, lambda: jg.nnx.for_inference(tied_head()))
            self.assertEqual(stored_bytes(found), floats.nbytes)
            assert_accurate(call(found["head"], X), product(X, floats, None))
        fast["embed"].embedding[...] = -floats
        assert_accurate(fast["head"](X), product(X, -floats, None))
        oracle.assert_same_bits(fast["head"].kernel.packed().unpack(), -floats)

    @parameterized.parameters(("head", "int8_weights"), ("decoder", None))
    def test_it_warns_of_a_copy_of_an_embedding(self, name, mode):
        model = tied_head(name)
        fast, said = with_warnings(model, mode)
        self.assertRegex(said, f"copy of a tied kernel.*'{name}'")
        assert_accurate(fast[name](X), product(X, model[name].kernel, mode))
        spared = jg.nnx.for_inference(model, lambda path: "unpacked")
        self.assertIs(spared[name].kernel, spared["embed"].embedding)

    def test_it_warns_of_one_kernel_in_two_forms(self):
        model = tied_pair()
        fast, said = with_warnings(model, {("b",): "int4_weights"}.get)
        self.assertRegex(said, r"copy of a tied kernel.*: \('b',\)\.")
        assert_accurate(fast["a"](X), product(X, model["a"].kernel, None))
        assert_accurate(fast["b"](X), product(X, model["a"].kernel, "int4_weights"))

    def test_a_gated_block_that_shares_a_kernel_or_a_layer(self):
        self.use("cpu")
        block = jg.nnx.MLP(64, 64, gated=True, use_bias=False, rngs=nnx.Rngs(0))
        gate, up, down = (np.asarray(x.kernel[...]) for x in (block.gate, block.up, block.down))
        for owner in (block.gate.kernel, block.gate):
            model = nnx.Dict(a=owner, block=block)
            fast = jg.nnx.for_inference(model, {("a",): "unpacked"}.get)
            self.assertEqual(stored_bytes(fast), stored_bytes(model))
            oracle.assert_close(
                fast["block"](X), oracle.mlp(X, jg.Gated(gate, up), None, down, None)
            )


class Scored(nnx.Linear):
    def best(self, x):
        return self(x).max(-1)


class Activated(nnx.Linear):
    """Its attributes have the names of our layers' options."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.activation, self.config, self.axis = jax.nn.silu, "mine", 0

    def __call__(self, x):
        return self.activation(super().__call__(x))


class Halved(jg.nnx.Linear, pytree=False):
    def __call__(self, x):
        return super().__call__(x) / 2


class SubclassTest(backends.BackendTest):
    @parameterized.parameters(*MODES)
    def test_lora(self, mode):
        self.use("cpu")

        def make():
            return linear(kind=nnx.LoRALinear, lora_rank=2, b_initializer=NOISE)

        layer = make()
        self.assertRegex(with_warnings(layer, mode)[1], "LoRALinear.*subclasses=True")
        fast = jg.nnx.for_inference(layer, mode, subclasses=True)
        self.assertLen(packed_paths(fast), 1)
        adapter = oracle.wide(X) @ oracle.wide(layer.lora.lora_a) @ oracle.wide(layer.lora.lora_b)
        again = restored(self, fast, lambda: jg.nnx.for_inference(make(), mode, subclasses=True))
        for model in (fast, again):
            oracle.assert_close(call(model, X), product(X, layer.kernel, mode)[0] + adapter)

    def test_a_subclass_keeps_its_methods_and_can_be_pickled(self):
        layer = linear(kind=Scored)
        fast = jg.nnx.for_inference(layer, "int8_weights")
        expected = product(X, layer.kernel, "int8_weights")[0].max(-1)
        for model in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
            self.assertIsInstance(model, Scored)
            oracle.assert_close(jax.jit(Scored.best)(model, X), expected)
        code = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])).best.__name__)"
        small = pickle.dumps(jg.nnx.for_inference(linear(2, 2, kind=Scored)))
        result = backends.run_python(code, small.hex())
        self.assertEqual(result.stdout, "best\n", result.stderr)

    def test_a_block_calls_its_subclasses_and_each_activation_runs_once(self):
        self.use("cpu")
        block = jg.nnx.MLP(64, 64, activation=None, rngs=nnx.Rngs(0))
        block.up, block.down = linear(kind=Activated), linear(kind=Halved, activation="relu")
        fast = jg.nnx.for_inference(block, subclasses=True)
        self.assertLen(packed_paths(fast), 2)
        self.assertEqual((fast.up.config, fast.up.axis), ("mine", 0))
        hidden = oracle.matmul(X, block.up.kernel[...], None, "silu")[0]
        expected = oracle.matmul(hidden, block.down.kernel[...], None, "relu")[0] / 2
        oracle.assert_close(call(fast, X), expected)

    def test_a_subclass_that_reads_its_kernel_gets_the_remedy(self):
        class Transposed(nnx.Linear):
            def __call__(self, x):
                return x @ self.kernel[...].T

        fast = jg.nnx.for_inference(linear(kind=Transposed), subclasses=True)
        self.assertRaisesRegex(TypeError, '"unpacked"', fast, X)


class InspectionTest(backends.BackendTest):
    def packed_model(self, mode):
        block = jg.nnx.MLP(64, 64, gated=True, rngs=nnx.Rngs(0))
        lora = linear(kind=nnx.LoRALinear, lora_rank=2)
        model = nnx.Sequential(*tied_pair().values(), block, lora)
        model.layers.append(jg.nnx.MoE(64, 32, 2, rngs=nnx.Rngs(0)))
        return jg.nnx.for_inference(model, mode, subclasses=True)

    @parameterized.parameters((None, False), ("int8", False), ("int4_weights", True))
    def test_tabulate(self, mode, flops):
        self.use("cpu")
        fast = self.packed_model(mode)
        plain = {"force_terminal": False, "width": 250}
        table = nnx.tabulate(fast, X, console_kwargs=plain, compute_flops=flops)
        self.assertRegex(table, r"layers/1 .*PackedLinear.*float32\[2,5,64\]")
        self.assertRegex(table, r"layers/3 .*PackedLoRALinear")
        self.assertNotIn("kernel/", table)
        count = sum(x.size for x in jax.tree.leaves(nnx.state(fast)))
        self.assertIn(f"Total Parameters: {count:,} ", table)

    def test_printing_and_walking(self):
        fast = self.packed_model("int8")
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            nnx.display(fast)
        for text in (repr(fast), str(fast), repr(nnx.state(fast)), shown.getvalue()):
            self.assertLen(re.findall("int8_panels_v1", text), 9)
        self.assertIn(("layers", 2, "up"), dict(nnx.iter_modules(fast)))
        self.assertEqual(
            nnx.find_duplicates(fast),
            [[("layers", 0, "kernel"), ("layers", 1, "kernel", "source")]],
        )
        state = nnx.state(fast)
        nnx.replace_by_pure_dict(state, nnx.to_pure_dict(state))
        oracle.assert_same_bits(nnx.merge(nnx.graphdef(fast), state)(X)[0], fast(X)[0])
