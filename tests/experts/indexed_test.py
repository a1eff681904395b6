"""The kernels read the tokens and the cotangent through the sort's index, and nothing is copied."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from jax_gemm._src.backends import ffi, native
from tests.support import backends, oracle
from tests.support.experts import Case, arguments_of, step
from tests.support.oracle import assert_close

TOLERANCES = {"float32": 2e-5, "bfloat16": 2**-6, "float16": 2**-9}

# A part of the key of JAX's caches, since an index is lowered for the GPU at hand.
_lowered_for = jax.make_user_context(0)


def uneven(tokens, widths, dtype, **options):
    """Its experts have many rows, none, a few, one, and most of the rest."""
    case = Case.drawn((tokens,), 2, 5, widths, dtype, **options)
    odds = np.array([10, 30, 0, 3, 0, 57]) / 100
    ids = np.random.default_rng(0).choice(np.arange(-1, 5, dtype=np.int32), (tokens, 2), p=odds)
    ids[7, 1] = 3
    return case.but(expert_ids=ids)


class IndexedTest(backends.BackendTest):
    def indexed(self, fn, *args):
        return sum("indexed" in product.kernel for product in jg.explain(fn, *args))

    @parameterized.product(backend=backends.CPU, dtype=tuple(TOLERANCES))
    def test_values_and_gradients_on_a_cpu(self, backend, dtype):
        self.use(backend)
        # Both kinds of sum are longer than a chunk, and end in an odd step.
        case = uneven(501, (531, 19, 37), dtype)
        run = functools.partial(step, self.moe)
        assert_close(self.run_natively(run, case.args), case.expected(), TOLERANCES[dtype])
        self.assertEqual(self.indexed(run, case.args), 7)

    def test_the_index_changes_no_bit(self):
        self.use("cpu")
        case = uneven(150, (70, 20, 9), "float32", biases=False)
        x, w_in, w_out, ids, *_ = case.in_order()
        ids = np.maximum(ids[:, :1], 0)
        order, sizes = np.argsort(ids[:, 0], kind="stable"), np.bincount(ids[:, 0], minlength=5)
        hidden = self.ragged_dot(x[order], w_in, sizes, activation="silu")
        y = self.moe(x, w_in, w_out, ids, np.ones(ids.shape))
        oracle.assert_same_bits(y[order], self.ragged_dot(hidden, w_out, sizes))

    # With many tokens, a chunk of the sum begins in the middle of one routing's rows.
    @parameterized.parameters(40, 900)
    def test_mapped_routings_share_their_weights_gradient(self, tokens):
        self.use("cpu")
        case = Case.drawn((3, tokens), 2, 4, (21, 9, 5), "bfloat16")

        def mapped(x, expert_ids, weights, **experts):
            layer = lambda x, ids, p: self.moe(x, expert_ids=ids, weights=p, **experts)  # noqa: E731
            return jax.vmap(layer)(x, expert_ids, weights)

        run = functools.partial(step, mapped)
        assert_close(self.run_natively(run, case.args), case.expected(), TOLERANCES["bfloat16"])
        self.assertEqual(self.indexed(run, case.args), 7)

    @parameterized.parameters(np.int8, jnp.int4)
    def test_quantised_experts(self, dtype):
        self.use("cpu")
        case = uneven(60, (64, 32, 24), "float32", biases=False)
        experts = {name: case.args[name] for name in ("w_in", "w_out")}
        stored = jax.tree.map(lambda w: jg.quantize(w, dtype, block=32), experts)
        is_stored = lambda x: isinstance(x, jg.QArray)  # noqa: E731
        floats = jax.tree.map(lambda w: np.asarray(w.dequantize()), stored, is_leaf=is_stored)
        packed = {name: jg.pack(w) for name, w in stored.items()}
        run = functools.partial(step, functools.partial(self.moe, **packed))
        args = {name: x for name, x in case.args.items() if name not in experts}
        y, gradients = case.but(**floats).expected()
        assert_close(self.run_natively(run, args), (y, {k: gradients[k] for k in ("x", "weights")}))
        self.assertEqual(self.indexed(run, args), 2)

    def use_gpu(self, backend, sm):
        self.use(backend)
        if backend != "cuda":
            self.enter_context(mock.patch.object(ffi, "gpu_capability", lambda: sm))
            self.enter_context(_lowered_for(sm))
        elif ffi.gpu_capability() // 10 != sm // 10:
            self.skipTest(f"this GPU is no sm_{sm}")
        native.LIBRARIES["cuda"].module.take_route_calls()

    @parameterized.parameters(
        ("host-sm90", 90, "bfloat16", (136, 24, 264), "indexed wgmma"),
        ("host-sm80", 80, "float16", (136, 24, 72), "indexed tensor-core"),
        # It was lowered for a GPU with tensor cores, and runs on one without them.
        ("host-sm75", 80, "bfloat16", (24, 8, 16), "grouped plain"),
        *(("cuda", 90, x, (1096, 328, 520), "indexed wgmma") for x in ("bfloat16", "float16")),
        ("cuda", 80, "bfloat16", (1096, 328, 520), "indexed tensor-core"),
        ("cuda-sm80", 90, "float16", (1096, 328, 520), "indexed tensor-core"),
    )
    def test_values_and_gradients_on_cuda(self, backend, sm, dtype, widths, route):
        self.use_gpu(backend, sm)
        case = uneven(150 if hasattr(self, "host") else 3000, widths, dtype)
        expected = case.expected()
        # Nothing of a token without experts is read.
        case.args["x"][(case.args["expert_ids"] < 0).all(-1)] = np.nan
        config = jg.Config("cuda", sm_count=2 if hasattr(self, "host") else None)
        run = functools.partial(step, functools.partial(jg.moe, config=config))
        assert_close(self.run_natively(run, case.args), expected, TOLERANCES[dtype])
        self.assertGreaterEqual(native.LIBRARIES["cuda"].module.take_route_calls()[route], 7)
        self.assertEqual(jax.jit(run).lower(case.args).as_text().count("indexed = "), 7)

    @parameterized.parameters(
        (90, "float32", 8, 150),
        (90, "bfloat16", 9, 150),
        (90, "float16", 8, 9),
        (100, "float16", 8, 150),
    )
    def test_cuda_copies_the_rows_for_a_faster_route(self, sm, dtype, width, tokens):
        self.use_gpu("host-sm90", sm)
        case = uneven(tokens, (width, 8, 8), dtype, biases=False)
        layer = jax.jit(lambda args: self.moe(**args))
        self.assertNotIn("indexed = ", layer.lower(arguments_of(case.args)).as_text())
        assert_close(layer(arguments_of(case.args)), case.expected()[0], TOLERANCES[dtype])


class MemoryTest(parameterized.TestCase):
    TOKENS, TOP_K, WIDTH, HIDDEN, EXPERTS = 4096, 8, 1024, 128, 16

    def arguments(self, dtype="float32"):
        array = functools.partial(jax.ShapeDtypeStruct, dtype=dtype)
        w_in, choices = array((self.EXPERTS, self.WIDTH, self.HIDDEN)), (self.TOKENS, self.TOP_K)
        return {
            "x": array((self.TOKENS, self.WIDTH)),
            "w_in": jg.Gated(w_in, w_in),
            "w_out": array((self.EXPERTS, self.HIDDEN, self.WIDTH)),
            "expert_ids": array(choices, dtype="int32"),
            "weights": array(choices),
            "b_out": array((self.EXPERTS, self.WIDTH)),
        }

    @parameterized.parameters("float32", "bfloat16")
    def test_the_forward_pass_holds_one_wide_array(self, dtype):
        layer = jax.jit(functools.partial(jg.moe, config=jg.Config("cpu")))
        with jax.default_device(jax.devices("cpu")[0]):
            memory = layer.lower(**self.arguments(dtype)).compile().memory_analysis()
        needed = self.TOKENS * self.TOP_K * (self.HIDDEN + self.WIDTH) * jnp.dtype(dtype).itemsize
        self.assertLessEqual(memory.temp_size_in_bytes, 1.25 * needed)

    @parameterized.parameters(
        {}, {"recipe": "fp8_block"}, {"activation": jnp.tanh}, {"config": jg.Config("xla")}
    )
    def test_the_backward_pass_saves_no_wide_array(self, **options):
        def saved(expert_ids, **floats):
            layer = functools.partial(jg.moe, expert_ids=expert_ids, **options)
            return jax.tree.leaves(jax.vjp(lambda floats: layer(**floats), floats)[1])

        sizes = [x.size for x in jax.eval_shape(saved, **self.arguments())]
        self.assertEqual(max(sizes), self.TOKENS * self.TOP_K * self.HIDDEN)

    def test_no_derivative_adds_floats_with_a_scatter(self):
        case = Case.drawn()

        def norm(x):
            return (step(jg.moe, case.but(x=x).args)[1]["x"] ** 2).sum()

        text = str(jax.make_jaxpr(jax.grad(norm))(case.args["x"]))
        self.assertIn("jax_gemm_collect", text)
        self.assertNotRegex(text, r"(?s)f32\[[\d,]*\] = scatter-add\[[^\]]*unique_indices=False")
