"""nnx.for_inference: which layers it packs, their values, and their checkpoints."""

import pathlib
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from absl.testing import parameterized
from flax import nnx

import jax_gemm as jg
from tests import backends, oracle
from tests import quantized_oracle as exact
from tests.flax_test import NOISE, through_orbax
from tests.oracle import Random, assert_accurate

MODES = (None, "int8", "int8_weights", "int4_weights")
X = Random()(2, 5, 64)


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


class ForInferenceTest(backends.BackendTest):
    @parameterized.product(backend=("cpu", "host-nothing", "cuda"), mode=MODES, k=(64, 24, 7))
    def test_a_layer_multiplies_its_quantised_weights(self, backend, mode, k):
        self.use(backend)
        layer = jg.nnx.Linear(
            k, 19, bias_init=NOISE, activation="silu", config=self.config, rngs=nnx.Rngs(0)
        )
        x, w = X[..., :k], np.asarray(layer.kernel[...])
        if mode is not None:
            most, block = (7, {64: 32, 24: 8, 7: 7}[k]) if "int4" in mode else (127, k)
            blocks = w.reshape(-1, block, 19)
            scale = abs(blocks).max(1, keepdims=True) / np.float32(most)
            w = (np.rint(blocks / scale) * scale).reshape(k, 19)
        seen = exact.quantized_rows(x) if mode == "int8" else x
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

    def test_a_checkpoint_restores_under_another_instruction_set(self):
        self.use("cpu")
        fast = jg.nnx.for_inference(Model(), "int4_weights")
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "model", nnx.state(fast))
        code = """
import sys, jax_gemm as jg, numpy as np, orbax.checkpoint as ocp
from flax import nnx
from tests.for_inference_test import X, Model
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
                fast = jg.nnx.for_inference(layer)
                self.assertLen(packed_paths(fast), count)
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
        fast = jg.nnx.for_inference(model, "int8")
        self.assertEmpty(packed_paths(fast))
        np.testing.assert_array_equal(fast(X), model(X))

    def test_bad_input(self):
        model = Model()
        for args, kind, message in (
            (({"kernel": X},), TypeError, "must be an nnx.Module"),
            ((model, "int4"), ValueError, "'int4'.*int4_weights"),
            ((model, lambda path: "int8" if path[-1] == "up" else None), ValueError, "alike"),
            ((jg.nnx.for_inference(model.head), "int8"), ValueError, "already packed"),
        ):
            self.assertRaisesRegex(kind, message, jg.nnx.for_inference, *args)
        with self.assertRaisesRegex(TypeError, '"unpacked"'):
            jg.nnx.for_inference(model.head).kernel[...]
        self.assertEmpty(packed_paths(jg.nnx.for_inference(model, "unpacked")))
        self.assertRaisesRegex(ValueError, r"sizes \(64,\)", jg.nnx.for_inference(model.head), X.mT)
