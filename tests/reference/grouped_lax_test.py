"""On TPUs and AMD GPUs, grouped products go to lax.ragged_dot, and keep our rules."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.collectives import make_mesh
from tests.support.products import products

MOST = 2**31 - 1


def careless_kernel(x, y, sizes, numbers, precision, dtype):
    """Keeps the groups apart, but multiplies by a mask, and leaves NaN where no group writes.

    Invalid sizes spoil its whole result.
    """
    ((x_k, y_k), _), ends, row = numbers.dot_dimension_numbers, jnp.cumsum(sizes), np.arange(len(x))
    inside = ((ends - sizes)[:, None] <= row) & (row < ends[:, None])
    dot = functools.partial(jnp.tensordot, precision=precision, preferred_element_type=dtype)
    if numbers.rhs_group_dimensions:
        out = jnp.nan
        for rows, w in zip(inside, y, strict=True):
            out = jnp.where(rows[:, None], dot(x, w, (x_k[0], y_k[0] - 1)), out)
    else:
        spill = dot(*(jnp.where(inside.any(0)[:, None], 0, 0 * v) for v in (x, y)), (0, 0))
        out = [dot(*(jnp.where(rows[:, None], v, 0) for v in (x, y)), (0, 0)) for rows in inside]
        out = jnp.where(sizes[:, None, None] > 0, jnp.stack(out) + spill, jnp.nan)
    return jnp.where(
        (sizes >= 0).all() & (sizes <= len(x)).all() & (ends[-1] <= len(x)), out, jnp.nan
    )


def step(layer, x, w, bias, ct, sizes):
    y, pull = jax.vjp(lambda x, w, bias: layer(x, w, sizes, bias=bias), x, w, bias)
    return y, *pull(ct)


class LoweringTest(parameterized.TestCase):
    @parameterized.product(platform=("tpu", "rocm"), case=(("ragged_dot", 3), ("moe", 8)))
    def test_each_product_is_the_platforms_kernel(self, platform, case):
        name, count = case
        product = products("bfloat16")[name]
        fn, args = functools.partial(product.step, None), (product.args, product.cotangent())
        text = jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()
        self.assertEqual(text.count('chlo.ragged_dot"'), count)
        self.assertNotRegex(text, r"stablehlo\.(while|dot_general)")
        kernels = [gemm.kernel for gemm in jg.explain(fn, *args, platform=platform)]
        self.assertEqual(kernels, ["ragged_dot"] * count)

    @parameterized.parameters((False, 0), (True, 1))
    def test_only_an_epilogue_widens_the_kernels_result(self, has_bias, widened):
        args = products("bfloat16")["ragged_dot"].args
        x, w, bias = args["x"], args["w"], args["bias"] if has_bias else None
        traced = jax.jit(functools.partial(step, jg.ragged_dot)).trace(x, w, bias, x, args["sizes"])
        text = traced.lower(lowering_platforms=("rocm",)).as_text()
        dtypes = re.findall(r"chlo\.ragged_dot.*x(\w+)>$", text, re.MULTILINE)
        self.assertCountEqual(dtypes, ["f32"] * widened + ["bf16"] * (3 - widened))

    @parameterized.parameters("cpu", "cuda")
    def test_other_platforms_keep_the_loop(self, platform):
        product = products()["ragged_dot"]
        fn = jax.jit(lambda args: product.run(jg.Config("xla"), **args))
        text = fn.trace(product.args).lower(lowering_platforms=(platform,)).as_text()
        self.assertIn("stablehlo.while", text)
        self.assertNotIn("chlo.ragged_dot", text)

    def test_an_export_for_several_platforms_with_symbolic_rows(self):
        w, sizes = oracle.Random()(2, 8, 4), np.array([2, 1, 4], np.int32)
        layer = jax.jit(functools.partial(jg.ragged_dot, group_offset=1, precision="highest"))
        exported = jax.export.export(
            layer, platforms=("tpu", "cpu", "rocm"), disabled_checks=jg.disabled_checks()
        )(jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 8"), "float32"), w, sizes)
        loaded = jax.export.deserialize(exported.serialize())
        self.assertRegex(loaded.mlir_module(), r"(?s)(?=.*chlo\.ragged_dot)(?=.*jax_gemm_cpu)")
        x = oracle.Random()(9, 8)
        with jax.default_device(jax.devices("cpu")[0]):
            found = loaded.call(x, w, sizes)
        oracle.assert_accurate(found, oracle.ragged_dot(x, w, sizes, offset=1))


class RulesTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        self.use(backends.RAGGED_DOT)

    def be_careless(self):
        kernel = self.enter_context(
            mock.patch.object(lax, "ragged_dot_general", side_effect=careless_kernel)
        )
        self.addCleanup(kernel.assert_called)

    def check(self, run, sizes, offset=0, dtype="float32", spoiled=None):
        """With NaN in the rows of no group, and in the rows of the group `spoiled`."""
        random = functools.partial(oracle.Random(), dtype=dtype)
        x, w, bias, ct = random(12, 6), random(4, 6, 2), random(4, 2), random(12, 2)
        slices = oracle.group_rows(sizes, 12)[offset : offset + 4]
        own, first = [rows.stop - rows.start for rows in slices], slices[0].start
        for rows in (np.s_[:first], np.s_[slices[-1].stop :], *slices[spoiled:][: bool(spoiled)]):
            x[rows] = ct[rows] = np.nan
        dx, *of_experts = oracle.ragged_gradients(x[first:], w, own, ct[first:])
        dx = [np.pad(part, ((first, 0), (0, 0))) for part in dx]
        expected = (oracle.ragged_dot(x, w, sizes, bias, offset=offset), dx, *of_experts)
        found = run(x, w, bias, ct, np.array(sizes, np.int32))
        for array, pair in zip(found, expected, strict=True):
            oracle.assert_accurate(array, pair, dtype)

    @parameterized.product(careless=(False, True), offset=(None, 1))
    def test_sizes_and_rows_in_no_group(self, careless, offset):
        if careless:
            self.be_careless()
        dtype, more = ("float32", []) if offset is None else ("bfloat16", [2])
        run = jax.jit(
            functools.partial(step, functools.partial(self.ragged_dot, group_offset=offset))
        )
        for sizes in (
            [3, 0, 5, 1],
            [0] * 4,
            [3, -2, 30, 1],
            [1, MOST, MOST, MOST],
            [~MOST, 2, 0, 9],
        ):
            self.check(run, sizes + more, offset or 0, dtype)

    def test_we_carry_no_nan_from_one_group_to_another(self):
        self.be_careless()
        self.check(jax.jit(functools.partial(step, self.ragged_dot)), [3, 2, 0, 4], spoiled=1)

    @parameterized.product(
        types=("aa", "ee"), specs=((P("d"), P("t")), (P(None, "d"), P(None, "d")))
    )
    def test_sharded(self, types, specs):
        layer = functools.partial(self.ragged_dot, out_sharding=P() if types == "ee" else None)

        def run(x, w, *rest):
            return jax.jit(functools.partial(step, layer))(*jax.device_put((x, w), specs), *rest)

        with jax.set_mesh(make_mesh((2, 2), "dt", types)):
            self.check(run, [3, 0, 5, 1])

    @parameterized.parameters("moe", "ragged_dot of Packed")
    def test_layers(self, name):
        product = products()[name]
        run = jax.jit(functools.partial(product.step, self.config))
        product.assert_right(run(product.args, product.cotangent()))

    def test_integers_are_exact(self):
        x, w = (
            np.random.default_rng(0).integers(-128, 128, s, np.int8) for s in ((7, 9), (2, 9, 3))
        )
        bias = np.array([[2**24 + 1] * 3, [-5] * 3], np.int32)
        exact = x.astype(np.int64) @ w + bias[:, None]
        expected = np.concatenate([exact[0, :2], exact[1, 2:5], np.zeros((2, 3), int)])
        np.testing.assert_array_equal(self.ragged_dot(x, w, [2, 3], bias=bias), expected)
