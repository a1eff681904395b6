"""explain, and the lowered programs that it speaks for."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from jax_gemm._src.backends import native as native_lib
from tests.support import oracle

X, W, B = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((32, 16), (16, 16), (16,)))


def lowered_for(platform, fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


class ExplainTest(parameterized.TestCase):
    @parameterized.product(
        platform=("cpu", "cuda", "rocm", "tpu"), dtype=("bfloat16", "complex64", "int16")
    )
    def test_agrees_with_the_lowered_program(self, platform, dtype):
        self.enter_context(mock.patch.object(native_lib, "warn_if_missing"))
        x = jax.ShapeDtypeStruct((8, 8), dtype)
        dot = functools.partial(jnp.einsum, "mk,kn", _dot_general=jg.dot_general)
        library = native_lib.LIBRARIES.get(platform)
        native = dtype != "int16" and library is not None and library.module is not None
        (gemm,) = jg.explain(dot, x, x, platform=platform)
        self.assertEqual(gemm.backend, platform if native else "xla")
        text = lowered_for(platform, dot, x, x)
        self.assertEqual(f"@jax_gemm_{platform}" in text, native)
        self.assertEqual("stablehlo.dot_general" in text, not native)

    @parameterized.parameters(
        (jax.nn.relu, ("bias", "relu", "residual")),
        (jax.nn.gelu, ("bias", "gelu", "residual")),
        (functools.partial(jax.nn.gelu, approximate=False), ("bias", "gelu_erf", "residual")),
        (jax.nn.swish, ("bias", "silu", "residual")),
        (jax.nn.relu6, ("bias", "clamp", "residual")),
        (jnp.tanh, ()),
    )
    def test_fused_names(self, activation, fused):
        def layer(x, w, b):
            return jg.matmul(x, w, b, activation=activation, residual=x)

        (gemm,) = jg.explain(layer, X, W, B, platform="cpu")
        self.assertEqual((gemm.backend, gemm.fused), ("cpu", fused))

    @parameterized.parameters(False, True)
    def test_the_gradient_of_mlp_fuses_the_derivative_and_dbias(self, gated):
        w_in, b_in = (jg.Gated(W, W), jg.Gated(B, B)) if gated else (W, B)
        step = jax.value_and_grad(lambda args: jg.mlp(*args).sum())
        args = (X, w_in, b_in, W, B)
        gemms = jg.explain(step, args, platform="cpu")
        activation = ("gelu", "gated") if gated else ("gelu",)
        expected = [
            ("bias", "aux", *activation),
            ("bias",),
            ("dbias",),
            (*activation, "dact", "dbias"),
        ]
        self.assertCountEqual([g.fused for g in gemms], expected + [()] * (4 if gated else 2))
        compiled = jax.jit(step).trace(args).lower(lowering_platforms=("cpu",))
        if jax.default_backend() == "cpu":
            self.assertEqual(compiled.compile().as_text().count('"jax_gemm_cpu"'), len(gemms))

    def test_sees_into_control_flow_and_skips_dead_code(self):
        def fn(x, w):
            jg.matmul(x, w, activation="silu")
            x = jax.lax.fori_loop(0, 3, lambda _, x: jg.matmul(x, w, activation="relu"), x)
            x = jax.lax.cond(x[0, 0] > 0, jax.jit(jg.matmul), jnp.matmul, x, w)
            return jax.jvp(lambda x: jg.mlp(x, w, x[0], w, None), (x,), (x,))[1]

        found = [(gemm.backend, *gemm.fused) for gemm in jg.explain(fn, X, W, platform="cpu")]
        first = [("cpu", "relu"), ("xla",), ("cpu",)]
        self.assertEqual(found, [*first, ("cpu", "bias"), ("cpu",), ("cpu",)])

    def test_prints_a_table_that_names_the_kernels(self):
        def fn(x, w):
            return jg.matmul(x, w), jg.matmul(x[0], w), jg.matmul(x[0], w, transpose_b=True)

        header, *rows = str(jg.explain(fn, X, W, platform="cpu")).splitlines()
        self.assertEqual(header.split(), ["operands", "backend", "kernel", "fused", "reason"])
        for row, kernel in zip(rows, ("blocked", "few-row [K,N]", "few-row [N,K]"), strict=True):
            self.assertIn(kernel, row)

    def test_hints_cross_as_typed_attributes_and_unset_ones_are_absent(self):
        config = jg.Config(sm_count=5, split_accumulator=False)
        text = lowered_for(
            "cpu", functools.partial(jg.matmul, activation="silu", config=config), X, W
        )
        for attribute in (
            "sm_count = 5 : i32",
            "split_accumulator = false",
            "activation = 4 : i32",
        ):
            self.assertIn(attribute, text)
        self.assertNotIn("sm_count", lowered_for("cpu", jg.matmul, X, W))

    def test_avg_hints_follow_their_axes_into_the_gradients(self):
        def hints(fn, *args):
            calls = re.findall(r"custom_call @jax_gemm_cpu.*", lowered_for("cpu", fn, *args))
            return [tuple(map(int, re.findall(r"avg_[kmn] = (\d+) : i32", call))) for call in calls]

        def step(layer):
            return lambda *args: jax.value_and_grad(lambda args: layer(*args).sum())(args)

        config, sizes = jg.Config(avg_k=2, avg_m=3, avg_n=5), np.array([20, 12])
        x, w = np.ones((32, 16), "f"), np.ones((2, 16, 16), "f")
        layer = functools.partial(jg.ragged_dot, group_sizes=sizes, config=config)
        self.assertCountEqual(hints(step(layer), x, w), [(2, 3, 5), (5, 3, 2), (3, 2, 5)])
        self.assertEqual(hints(functools.partial(layer, config=None), x, w), [()])
        numbers = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
        found = hints(
            step(lambda x, y: jg.ragged_dot_general(x, y, sizes, numbers, config=config)), x, x
        )
        self.assertCountEqual(found, [(2, 3, 5), (5, 2, 3), (3, 2, 5)])
        found = hints(lambda x: jg.moe(x, w, w, x.astype(int), x, config=config), x)
        self.assertEqual(found, [(2, 3, 5), (5, 3, 2)])

    @parameterized.parameters(("cpu", None), ("cuda", None), ("cpu", "xla"))
    def test_avg_hints_steer_the_tile(self, platform, backend):
        if platform == "cuda" and native_lib.LIBRARIES["cuda"].module is None:
            self.skipTest("this build has no CUDA library")

        def kernel(**hints):
            layer = functools.partial(jg.ragged_dot, config=jg.Config(backend, **hints))
            types = ((8192, 2048), "bfloat16"), ((16, 2048, 4096), "bfloat16"), ((16,), "int32")
            return jg.explain(layer, *(jax.ShapeDtypeStruct(*t) for t in types), platform=platform)[
                0
            ].kernel

        self.assertEqual(kernel(), kernel(avg_m=512, avg_n=4096, avg_k=2048))
        self.assertNotEqual(kernel(), kernel(avg_m=4))
        if backend != "xla":
            self.assertNotEqual(kernel(), kernel(avg_n=32))
            self.assertNotEqual(kernel(avg_m=64), kernel(avg_m=64, avg_k=8))

    def test_many_symbolic_dimensions(self):
        x, w = jax.export.symbolic_args_specs(
            (np.ones((1,) * 6, "f"), W), ("a, b, c, d, m, k", "k, n")
        )
        self.assertIn("jax_gemm_cpu", lowered_for("cpu", jg.matmul, x, w))

    def test_an_export_for_several_platforms_with_symbolic_rows(self):
        self.enter_context(mock.patch.object(native_lib, "warn_if_missing"))
        layer = jax.jit(functools.partial(jg.matmul, activation="gelu", precision="highest"))
        rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 16"), "float32")
        exported = jax.export.export(
            layer, platforms=("tpu", "cpu", "cuda"), disabled_checks=jg.disabled_checks()
        )
        loaded = jax.export.deserialize(exported(rows, W, B).serialize())
        self.assertIn("jax_gemm_cpu", loaded.mlir_module())
        random = oracle.Random()
        for m in (1, 2000):
            args = random(m, 16), random(16, 16), random(16)
            oracle.assert_accurate(np.asarray(loaded.call(*args)), oracle.matmul(*args, "gelu"))
