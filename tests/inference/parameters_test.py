"""What `for_inference` makes of the parameters: which leaves, their values, shardings and files."""

import pickle
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jax_gemm as jg
from tests.support import backends
from tests.support.inference import (
    assert_close,
    bytes_of,
    inputs,
    is_packed,
    packed_leaves,
    weights,
)
from tests.support.required import import_or_skip


def types(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def dense(w, x):
    return x @ w


def windowed(w, x):
    return lax.conv(x.reshape(1, -1, 2, 2), w, (1, 1), "SAME")


def recurrent(w, x):
    return lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=3)[0]


class OnTheCpu(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_device("cpu"))


class ChoiceTest(OnTheCpu):
    @parameterized.parameters(
        (lambda w, x: x @ (2 * w), types(256, 256), "int8", "mul reads it"),
        (lambda w, x: x @ w @ w.T, types(256, 256), "int8", "disagree"),
        (lambda w, x: (x @ w, w), types(256, 256), "int8", "returns it"),
        (lambda w, x: x, types(256, 256), "int8", "no product"),
        (lambda w, x: w[x.argmax(-1)], types(8, 256), "int8", "no large table"),
        (lambda w, x: w[x.argmax(-1)], types(256, 256), None, "only from being quantised"),
        (windowed, types(16, 256, 3, 3), "int8", "not 1x1"),
        (dense, types(256, 256, dtype=np.complex64), "int8", "complex64"),
        (dense, types(256, 2), "int8", "larger"),
        (dense, types(256, 256), "unpacked", "quantize gives"),
        (dense, types(256, 250), None, "larger"),
        (dense, types(256, 256), None, "so small"),
        (recurrent, types(512, 512), None, "loop"),
        (lambda w, x: x @ w.astype(jnp.bfloat16), types(256, 256), None, "rounds it"),
    )
    def test_a_leaf_stays_and_explain_says_why(self, fn, w, mode, reason):
        params, x = {"layer": [w]}, types(4, 512 if fn is recurrent else 256)
        fast, packed = jg.for_inference(lambda p, x: fn(p["layer"][0], x), params, x, quantize=mode)
        self.assertIs(packed["layer"][0], w)
        found = jg.explain(jax.jit(fast), packed, x)
        self.assertIn(reason, found.unpacked["layer/0"])
        self.assertRegex(str(found), f"layer/0 .*{reason}")

    def test_floats_stay_where_xla_need_not_store_the_result(self):
        def model(w, x):
            return (x @ w).max(-1)

        _, packed = jg.for_inference(model, types(128, 4096), types(4096, 128))
        self.assertFalse(is_packed(packed))

    def test_floats_are_packed_only_for_a_cpu(self):
        self.assertTrue(is_packed(jg.for_inference(dense, types(256, 512), types(4, 256))[1]))
        with jax.default_device("tpu"):
            fast, packed = jg.for_inference(dense, types(256, 512), types(4, 256))
        self.assertIn("only on a CPU", str(jg.explain(fast, packed, types(4, 256))))

    def test_quantize_gets_the_paths_of_weights_and_other_leaves_stay(self):
        def model(params, x):
            for w in params["layers"]:
                x = params["activation"](x @ w + params["bias"]) * params["gain"]
            return x @ params["table"].T

        table, asked = weights(32, 32, seed=1), []
        others = {"activation": jnp.tanh, "bias": inputs(32), "gain": 2, "name": "m", "none": None}
        params = {"layers": (weights(32, 32), table.T), "table": table} | others

        def mode(path):
            asked.append(path)
            return "int4_weights" if path == ("layers", 0) else "int8_weights"

        fast, packed = jg.for_inference(model, params, inputs(2, 32), quantize=mode)
        self.assertEqual(asked, [("layers", 0), ("layers", 1), ("table",)])
        self.assertEqual([x.packed.dtype for x in packed_leaves(packed)], ["int4", "int8", "int8"])
        for name, leaf in others.items():
            self.assertIs(packed[name], leaf)
        assert_close(fast(packed, inputs(2, 32)), model(params, inputs(2, 32)))

    def test_one_array_at_two_paths_is_packed_once(self):
        table = weights(64, 32)
        _, packed = jg.for_inference(
            lambda p, ids: p[0][ids] @ p[1].T, [table, table], np.arange(3), quantize="int8"
        )
        self.assertTrue(is_packed(packed[0]))
        self.assertIs(*packed)

    def test_a_table_of_floats_is_packed_along_with_its_head(self):
        def model(params, ids):
            return params[0][ids] @ params[1].T

        table, ids = weights(512, 256), np.arange(3)
        fast, packed = jg.for_inference(model, [table, table], ids)
        self.assertTrue(is_packed(packed[0]))
        self.assertIs(*packed)
        assert_close(jax.jit(fast)(packed, ids), model([table, table], ids))
        _, target = jg.for_inference(model, [types(512, 256), types(512, 256)], ids)
        self.assertEqual(jax.tree.structure(target), jax.tree.structure(packed))

    def test_the_biases_of_many_experts_are_no_table(self):
        def model(params, ids):
            x, experts = params["table"][ids], ids % 128
            return jnp.einsum("td,tdf->tf", x, params["w"][experts]) + params["bias"][experts]

        params = {"table": types(256, 32), "w": types(128, 32, 32), "bias": types(128, 32)}
        fast, packed = jg.for_inference(model, params, np.arange(3), quantize="int4")
        self.assertEqual([name for name, x in packed.items() if not is_packed(x)], ["bias"])
        self.assertIn("each expert", jg.explain(fast, packed, np.arange(3)).unpacked["bias"])

    def test_errors(self):
        w, x = weights(2, 32, 32), inputs(2, 2, 32)
        fast, packed = jg.for_inference(dense, w, x, quantize="int8")
        with self.assertRaisesRegex(ValueError, "gives 'int7'.*Use one of"):
            jg.for_inference(dense, w, x, quantize="int7")
        with self.assertRaisesRegex(ValueError, r"gives 8 for \(0,\)"):
            jg.for_inference(lambda p, x: x @ p[0], [w], x, quantize=lambda _: 8)
        with self.assertRaisesRegex(TypeError, "needs a function"):
            jg.for_inference(w, dense, x)
        with self.assertRaisesRegex(TypeError, "pytree with arrays, but its leaves are object"):
            jg.for_inference(dense, object(), x)
        with self.assertRaisesRegex(ValueError, "already packed"):
            jg.for_inference(dense, packed, x)
        with self.assertRaisesRegex(ValueError, r"\('w',\).*holds NaN or inf"):
            jg.for_inference(lambda p, x: x @ p["w"], {"w": w + np.inf}, x, quantize="int8")
        with self.assertRaisesRegex(
            ValueError, r"shape \[32, 32\], but was made with \[2, 32, 32\]"
        ):
            fast(jax.tree.map(lambda x: x[0], packed), x)


# It prints by how many bytes converting a stack of layers raises the peak of the process.
PEAK = """
import re, sys
import jax, numpy as np
import jax_gemm as jg

def status(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def model(w, x):
    return jax.lax.scan(lambda x, w: (x @ w, None), x, w)[0]

for make, dtype in ((np.ones, np.float32), (jax.numpy.ones, jax.numpy.bfloat16)):
    w, x = jax.block_until_ready(make((4, 2048, 2048), dtype)), np.ones(2048, dtype)
    # The first conversion compiles, which does not count.
    first = jax.block_until_ready(jg.for_inference(model, w, x, quantize="int8"))
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    jax.block_until_ready(jg.for_inference(model, w, x, quantize="int8"))
    print(status("VmHWM") - before)
"""


class ConversionTest(OnTheCpu):
    @parameterized.parameters(np.asarray, jnp.asarray)
    def test_pieces_make_up_the_quantised_leaf(self, make):
        """Each of the two matrices takes several pieces, and the last ends inside a panel."""
        w = inputs(2, 150, 256, 4) * np.exp(inputs(2, 150, 1, 4))

        def model(w, x):
            return jnp.einsum("ed,ehdk->ehk", x, w)

        leaf = jg.for_inference(model, make(w), inputs(2, 256), quantize="int8")[1]
        found = leaf.packed.unpack()
        matrices = w.transpose(0, 2, 1, 3).reshape(2, 256, 600)
        scale = abs(matrices).max(1, keepdims=True) / np.float32(127)
        np.testing.assert_array_equal(found.scale, scale)
        np.testing.assert_array_equal(found.values, np.round(matrices / scale))
        self.assertLess(bytes_of(leaf), 0.26 * w.nbytes)

    def test_the_peak_is_the_two_models_and_one_layer(self):
        # glibc would otherwise keep freed arrays, and the second conversion would reuse them.
        options = {"MALLOC_MMAP_THRESHOLD_": "65536", "JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
        result = backends.run_python(PEAK, **options)
        if "clear_refs" in result.stderr or "/proc/self/status" in result.stderr:
            self.skipTest("this system cannot reset a process's peak of memory")
        self.assertEqual(result.returncode, 0, result.stderr)
        packed, layer = 4 * 2048 * 2048, 2048 * 2048 * 4
        self.assertLen(result.stdout.split(), 2)
        for peak in result.stdout.split():
            self.assertBetween(int(peak), packed / 2, packed + layer)

    def test_pickles_under_public_names(self):
        _, packed = jg.for_inference(dense, weights(32, 32), inputs(2, 32), quantize="int8")
        stored = pickle.dumps((packed, jax.tree.structure(packed)))
        self.assertNotIn(b"jax_gemm._src", stored)
        restored, structure = pickle.loads(stored)
        self.assertEqual(jax.tree.structure(restored), structure)
        assert_close(restored, packed, 0)


SPECS = {
    "table": P("model", None),
    "up": P(None, "data", "model", None),
    "down": P(None, "model", None, None),
    "experts": P("model", None, None),
}
PARAMS = {
    "table": weights(64, 64),
    "up": weights(2, 64, 4, 16),
    "down": weights(2, 4, 16, 64),
    "experts": weights(4, 64, 32),
}
IDS = np.arange(12).reshape(4, 3) * 5


def parallel_model(params, ids):
    is_explicit = bool(jax.typeof(ids).sharding.mesh.explicit_axes)

    def to(*spec):
        return {"out_sharding": P(*spec)} if is_explicit else {}

    def layer(x, w):
        up = jax.sharding.reshard(w[0], P(None, "model")) if is_explicit else w[0]
        hidden = jax.nn.relu(jnp.einsum("btd,dhk->bthk", x, up))
        return x + jnp.einsum("bthk,hkd->btd", hidden, w[1], **to("data")), None

    x = params["table"].at[ids].get(**to("data"))
    x, _ = lax.scan(layer, x, (params["up"], params["down"]))
    chosen = params["experts"].at[ids % 4].get(**to("data"))
    return x @ params["table"].T, jnp.einsum("btd,btdf->btf", x, chosen)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu")[:4])


def placed(mesh):
    params = {
        name: jax.device_put(x, NamedSharding(mesh, SPECS[name])) for name, x in PARAMS.items()
    }
    return params, jax.device_put(IDS, NamedSharding(mesh, P("data")))


def splits(array):
    return tuple(
        size // part
        for size, part in zip(array.shape, array.sharding.shard_shape(array.shape), strict=True)
    )


class ShardingTest(parameterized.TestCase):
    @parameterized.parameters(AxisType.Explicit, AxisType.Auto)
    def test_stays_sharded_and_restores_without_the_floats(self, kind):
        mesh = mesh_of(kind)
        with jax.default_device("cpu"):
            expected = jax.jit(parallel_model)(PARAMS, IDS)
        self.enter_context(jax.set_mesh(mesh))
        params, ids = placed(mesh)
        fast, packed = jg.for_inference(parallel_model, params, ids, quantize="int8_weights")
        self.assertEqual(
            {name: splits(x.packed.panels_v1) for name, x in packed.items()},
            {"table": (2, 1, 1), "up": (1, 2, 2, 1), "down": (1, 1, 2, 1), "experts": (2, 1, 1, 1)},
        )
        self.assertEmpty(jg.explain(fast, packed, ids).unpacked)
        assert_close(jax.jit(fast)(packed, ids), expected)

        def convert(params):
            return jg.for_inference(parallel_model, params, ids, quantize="int8_weights")[1]

        self.assertEqual(*map(jax.tree.structure, (jax.eval_shape(convert, params), packed)))
        ocp = import_or_skip("orbax.checkpoint")
        target = convert(jax.tree.map(ocp.utils.to_shape_dtype_struct, params))
        with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(f"{folder}/packed", packed)
            checkpointer.wait_until_finished()
            restored = checkpointer.restore(f"{folder}/packed", target)
        assert_close(restored, packed, 0)
        for new, old in zip(jax.tree.leaves(restored), jax.tree.leaves(packed), strict=True):
            self.assertTrue(new.sharding.is_equivalent_to(old.sharding, old.ndim))

    def test_pieces_make_up_each_shard(self):
        w = inputs(512, 512)
        sharded = jax.device_put(w, NamedSharding(mesh_of(AxisType.Auto), P("data", "model")))
        packed = jg.for_inference(dense, sharded, inputs(2, 512))[1].packed
        self.assertEqual(splits(packed.panels_v1), (2, 2, 1))
        np.testing.assert_array_equal(packed.unpack(), w)

    def test_runs_in_a_shard_map(self):
        mesh = mesh_of(AxisType.Auto)
        with jax.default_device("cpu"):
            fast, packed = jg.for_inference(parallel_model, PARAMS, IDS, quantize="int8_weights")
            expected = jax.jit(parallel_model)(PARAMS, IDS)
        split = jax.shard_map(fast, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
        assert_close(jax.jit(split)(packed, IDS), expected)

    def test_a_split_inside_a_panel_is_lost_only_for_quantised_weights(self):
        sharding = NamedSharding(mesh_of(AxisType.Auto), P(None, "model"))
        w, x = jax.device_put(weights(512, 48), sharding), inputs(2, 512)
        self.assertIs(jg.for_inference(dense, w, x)[1], w)
        with self.assertWarnsRegex(UserWarning, "split over fewer devices"):
            fast, packed = jg.for_inference(dense, w, x, quantize="int8_weights")
        assert_close(jax.jit(fast)(packed, x), x @ np.asarray(w))

    def test_a_checkpoint_does_not_restore_into_another_layout(self):
        ocp = import_or_skip("orbax.checkpoint")
        w, x = [weights(32, 32)], inputs(2, 32)
        _, packed = jg.for_inference(lambda w, x: x @ w[0], w, x, quantize="int8")
        _, other = jg.for_inference(lambda w, x: x @ w[0].T, w, x, quantize="int8")
        with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(f"{folder}/packed", packed)
            checkpointer.wait_until_finished()
            with self.assertRaisesRegex(ValueError, "int8_k32by"):
                checkpointer.restore(f"{folder}/packed", other)
