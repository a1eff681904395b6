"""Sharding together with JAX's other features, and at its edges."""

import functools

import jax
import numpy as np
from absl.testing import parameterized
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.collectives import kinds, make_mesh
from tests.support.products import products

# Those of x, w_in, b_in, w_out and b_out.
LAYOUTS = {
    "data": (P("d"), P(), P(), P(), P()),
    "tensor": (P(), P(None, "d"), P("d"), P("d"), P()),
}


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("d",), (axis_type,), devices=jax.devices("cpu")[:4])


class ShardingRulesTest(backends.BackendTest):
    def setUp(self):
        super().setUp()
        random = functools.partial(oracle.Random(), scale=0.5)
        self.args = (random(4, 2), random(2, 8), random(8), random(8, 2), random(2))
        self.expected = oracle.jacobian(lambda *a: np.sin(oracle.mlp(*a)).sum(), self.args)

    @parameterized.product(
        backend=("cpu", "xla"), axis_type=(AxisType.Auto, AxisType.Explicit), layout=tuple(LAYOUTS)
    )
    def test_sharded_gradients(self, backend, axis_type, layout):
        self.use(backend)
        mesh = mesh_of(axis_type)
        out = P("d") if axis_type == AxisType.Explicit else None
        args = jax.device_put(self.args, tuple(NamedSharding(mesh, p) for p in LAYOUTS[layout]))

        def two_calls(x, w_in, b_in, w_out, b_out, out_sharding):
            hidden = self.matmul(x, w_in, b_in, activation="gelu")
            return self.matmul(hidden, w_out, b_out, out_sharding=out_sharding)

        with jax.set_mesh(mesh):
            for fn in (self.mlp, two_calls):
                loss = lambda args, fn=fn: jax.numpy.sin(fn(*args, out_sharding=out)).sum()  # noqa: E731
                oracle.assert_close(self.run_natively(jax.grad(loss), args), self.expected)

    @parameterized.product(
        backend=backends.ON_HOST_DEVICES, axis_type=(AxisType.Auto, AxisType.Explicit)
    )
    def test_each_step_of_the_epilogue_runs_once_when_k_is_split(self, backend, axis_type):
        self.use(backend)
        out = P() if axis_type == AxisType.Explicit else None
        ones, ten = np.ones((8, 8), np.float32), np.full(8, 10, np.float32)
        with jax.set_mesh(mesh_of(axis_type)):
            x, w = jax.device_put((ones, ones), (P(None, "d"), P("d")))
            for options, expected in (
                ({"bias": ten}, 18),
                ({"residual": ten}, 18),
                ({"activation": jg.Clamp(0, 5)}, 5),
            ):
                layer = functools.partial(self.matmul, out_sharding=out, **options)
                np.testing.assert_array_equal(self.run_natively(layer, x, w), ones * expected)

    def test_out_sharding(self):
        self.use("cpu")
        with jax.set_mesh(mesh_of(AxisType.Explicit)):
            x = jax.device_put(np.ones((4, 8), np.float32), P(None, "d"))
            w = jax.device_put(np.ones((8, 4), np.float32), P("d"))
            with self.assertRaisesRegex(Exception, "Contracting dimensions are sharded"):
                self.matmul(x, w)
            layer = functools.partial(self.matmul, bias=np.full(4, 10.0), out_sharding=P(None, "d"))
            for y, spec in (
                (layer(x, w), P(None, "d")),
                (jax.vmap(layer, (0, None))(x[None], w), P(None, None, "d")),
            ):
                self.assertEqual(y.sharding.spec, spec)
                np.testing.assert_array_equal(y, np.full(y.shape, 18))

    @parameterized.product(backend=("cpu", "xla"), out=(P("d", None), P(None, None)))
    def test_a_bias_may_be_sharded_unlike_the_result(self, backend, out):
        self.use(backend)
        x, w, bias = self.args[:3]
        with jax.set_mesh(mesh_of(AxisType.Explicit)):
            w, bias = jax.device_put((w, bias), (P(None, "d"), P("d")))
            for activation in (None, jax.nn.gelu, lambda z: jax.nn.gelu(z)):  # noqa: PLW0108
                layer = functools.partial(
                    self.matmul, x, w, activation=activation, out_sharding=out
                )
                y, dy = jax.jvp(layer, (bias,), (bias,))
                self.assertEqual([jax.typeof(a).sharding.spec for a in (y, dy)], [out, out])
                ((z, _),) = oracle.preactivations(x, w, bias)
                value, slope = oracle.value_and_slope(activation and "gelu", z)
                grad = jax.grad(lambda bias, layer=layer: layer(bias).sum())(bias)
                oracle.assert_close((y, dy, grad), (value, slope * np.asarray(bias), slope.sum(0)))

    def test_unreduced_results_and_gradients(self):
        self.use("cpu")
        x, w = self.args[:2]
        with jax.set_mesh(mesh_of(AxisType.Explicit)):
            split = jax.device_put((w, w.T), (P(None, "d"), P("d")))
            y = self.matmul(*split, out_sharding=P(unreduced={"d"}))
            rows, weights = jax.device_put(x, P("d")), jax.sharding.reshard(w, P(reduced={"d"}))
            dw = jax.jit(jax.grad(lambda w: self.matmul(rows, w).sum()))(weights)
            for found, operands in ((y, (w, w.T)), (dw, (x.T, np.ones((4, 8))))):
                self.assertEqual(jax.typeof(found).sharding.spec.unreduced, {"d"})
                oracle.assert_accurate(jax.sharding.reshard(found, P()), oracle.matmul(*operands))

    @parameterized.product(backend=backends.ON_HOST_DEVICES, check_vma=(False, True))
    def test_a_scan_inside_shard_map(self, backend, check_vma):
        self.use(backend)

        @jax.shard_map(
            mesh=mesh_of(AxisType.Auto),
            in_specs=LAYOUTS["data"],
            out_specs=P("d"),
            check_vma=check_vma,
        )
        def layer(x, *weights):
            return jax.lax.scan(lambda x, _: (self.mlp(x, *weights), None), x, length=1)[0]

        grad = jax.grad(lambda args: jax.numpy.sin(layer(*args)).sum())
        oracle.assert_close(self.run_natively(grad, self.args), self.expected)

    @parameterized.product(types=("aa", "ee", "ae"), policy=(None, jg.gemms_saveable))
    def test_under_vmap_scan_and_checkpoint(self, types, policy):
        self.use("cpu")
        out = P() if "e" in types else None

        def model(x, *weights):
            def layer(x, _):
                return jax.vmap(lambda row: self.mlp(row, *weights, out_sharding=out))(x), None

            return jax.numpy.sin(
                jax.lax.scan(jax.checkpoint(layer, policy=policy), x, length=2)[0]
            ).sum()

        with jax.set_mesh(make_mesh((2, 4), "dt", types)):
            args = jax.device_put(self.args, (P("d"), P(None, "t"), P("t"), P("t"), P()))
            compiled = jax.jit(jax.grad(model, range(5))).lower(*args).compile()
        twice = lambda x, *w: np.sin(oracle.mlp(oracle.mlp(x, *w), *w)).sum()  # noqa: E731
        oracle.assert_close(compiled(*args), oracle.jacobian(twice, self.args))
        self.assertEqual(set(kinds(compiled)), {"all-reduce"})

    @parameterized.parameters("aa", "ee")
    def test_vmap_over_sharded_routings(self, types):
        self.use("cpu")
        random = oracle.Random()
        x, w, sizes = random(4, 6, 3), random(2, 3, 8), np.array([[1, 5], [0, 2], [3, 3], [4, 0]])
        ids, weights = np.arange(48).reshape(4, 6, 2) % 3, random(4, 6, 2)
        with jax.set_mesh(make_mesh((2, 4), "dt", types)):
            rows = jax.device_put((x, sizes, ids, weights), P("d"))
            first, second = jax.device_put((w, w.mT.copy()), (P(None, None, "t"), P(None, "t")))
            layer = (
                jax.jit(jax.vmap(self.ragged_dot, (0, None, 0)))
                .lower(rows[0], first, rows[1])
                .compile()
            )
            y = jax.vmap(self.moe, (0, None, None, 0, 0))(rows[0], first, second, *rows[2:])
        self.assertEqual(kinds(layer), [])
        for i, found in enumerate(np.asarray(layer(rows[0], first, rows[1]))):
            oracle.assert_accurate(found, oracle.ragged_dot(x[i], w, sizes[i]))
        oracle.assert_close(y, oracle.moe(x, w, w.mT, ids, weights))

    @parameterized.product(types=("aa", "ee", "ea"), check_vma=(False, True))
    def test_a_shard_map_that_leaves_axes_to_jit(self, types, check_vma):
        is_native = types == "ee"
        self.use("cpu", must_run=is_native)
        out = P() if types == "ee" else None

        @jax.shard_map(
            in_specs=LAYOUTS["data"], out_specs=P("d"), axis_names={"d"}, check_vma=check_vma
        )
        def layer(*args):
            return jg.mlp(*args, out_sharding=out)

        with jax.set_mesh(make_mesh((2, 4), "dt", types)):
            args = jax.device_put(self.args, (P("d"), P(None, "t"), P("t"), P("t"), P()))
            step = jax.jit(jax.grad(lambda args: jax.numpy.sin(layer(*args)).sum()))
            compiled = step.lower(args).compile()
            self.assertEqual(
                {gemm.backend for gemm in jg.explain(step, args)}, {"cpu" if is_native else "xla"}
            )
        oracle.assert_close(compiled(args), self.expected)
        # Before 0.11, JAX gathers here around its own dots too.
        if types != "ee" or jax.__version_info__ >= (0, 11):
            self.assertEqual(set(kinds(compiled)), {"all-reduce"})

    @parameterized.product(backend=("cpu", "xla"), types=("aa", "ee", "ea"))
    def test_a_call_that_cannot_be_split_is_still_right(self, backend, types):
        self.use(backend)
        x, w, sizes = oracle.Random()(8, 4), oracle.Random()(4, 4, 4), np.array([1, 0, 2, 1])

        @jax.shard_map(in_specs=(P("d"), P()), out_specs=P("d"), axis_names={"d"})
        def layer(x, w):
            return self.ragged_dot(x, w, sizes, activation="silu")

        with jax.set_mesh(make_mesh((2, 4), "dt", types)):
            y = jax.jit(layer)(*jax.device_put((x, w), (P("d"), P("t"))))
        for found, rows in zip(np.split(np.asarray(y), 2), np.split(x, 2), strict=True):
            oracle.assert_accurate(found, oracle.ragged_dot(rows, w, sizes, None, "silu"))

    @parameterized.product(backend=("cpu", "xla"), check_vma=(False, True))
    def test_expert_parallelism_through_group_offset(self, backend, check_vma):
        self.use(backend)
        random = functools.partial(oracle.Random(), scale=0.5)
        args = (random(4, 2), random(8, 2, 2), random(8, 2, 2), random(4, 2), random(8, 2))
        ids = np.array([[0, 7], [3, 2], [-1, 5], [7, 6]])

        @jax.shard_map(
            mesh=mesh_of(AxisType.Auto),
            in_specs=(P(), P("d"), P("d"), P(), P("d")),
            out_specs=P(),
            check_vma=check_vma,
        )
        def layer(x, w_in, w_out, weights, b_in):
            offset = 2 * jax.lax.axis_index("d")
            part = self.moe(x, w_in, w_out, ids, weights, b_in=b_in, group_offset=offset)
            return jax.lax.psum(part, "d")

        expected = oracle.jacobian(
            lambda x, w, v, *rest: oracle.moe(x, w, v, ids, *rest).sum(), args
        )
        oracle.assert_close(
            self.run_natively(jax.grad(lambda args: layer(*args).sum()), args), expected
        )

    def moe_case(self):
        random = functools.partial(oracle.Random(), scale=0.5)
        self.enter_context(jax.set_mesh(make_mesh((2, 2, 1), "dtu", "eee")))
        ids = np.arange(16).reshape(4, 2, 2) % 5
        return random(4, 2, 2), random(4, 2, 2), random(4, 2, 2), ids, random(4, 2, 2)

    @parameterized.parameters((P("t"),), (P(None, "t"),))
    def test_moe_in_a_shard_map_that_leaves_explicit_axes(self, weights):
        self.use("cpu")
        args, specs = self.moe_case(), (P("d"), P(), P(), P("d"), P("d"))
        layer = jax.shard_map(self.moe, in_specs=specs, out_specs=P("d"), axis_names={"d"})
        placed = jax.device_put(args, (P("d", "t"), weights, weights, P("d"), P("d")))
        found = jax.jit(jax.grad(lambda *args: layer(*args).sum(), (0, 1, 2)))(*placed)
        oracle.assert_close(
            found, oracle.jacobian(lambda *a: oracle.moe(*a, *args[3:]).sum(), args[:3])
        )

    @parameterized.parameters((P("d"),), (P(None, "d"),))
    def test_moe_under_a_vmap_that_shares_the_weights_axis(self, weights):
        self.use("cpu")
        args = self.moe_case()
        x, w, v, ids, p = jax.device_put(args, (P("d"), weights, weights, P("d"), P("d")))
        y = jax.jit(jax.vmap(lambda x, ids, p: self.moe(x, w, v, ids, p)))(x, ids, p)
        oracle.assert_close(y, oracle.moe(*args))

    @parameterized.parameters(
        (P("u"), P(), P(), None, []),
        (P(), P("t"), P(), P("t"), ["reduce-scatter"]),
        (P("d"), P(("d", "t")), P(("d", "t")), None, ["all-reduce", "reduce-scatter"]),
    )
    def test_moe_s_result_is_split_as_asked_or_like_the_tokens(
        self, rows, first, second, out, sums
    ):
        self.use("cpu")
        args = self.moe_case()
        placed = jax.device_put(args, (rows, first, second, rows, rows))
        compiled = jax.jit(functools.partial(self.moe, out_sharding=out)).lower(*placed).compile()
        y = compiled(*placed)
        oracle.assert_close(y, oracle.moe(*args))
        self.assertEqual(jax.typeof(y).sharding.spec[0], (out or rows)[0])
        self.assertEqual(kinds(compiled), ["all-gather"] * 3 * (rows == P("d")) + sums)

    @parameterized.parameters(
        ("moe with a function", "cpu", P(), P("t")),
        ("moe with a function", "cpu", P("d"), P(None, "t")),
        ("moe with a function", "xla", P(("d", "t")), P("t")),
        ("moe", "xla", P("d"), P("t")),
    )
    def test_moe_with_its_epilogue_in_jax(self, name, backend, rows, experts):
        self.use(backend)
        product = products()[name]
        specs = {"x": rows, "ids": rows, "shares": rows, "w_in": experts, "w_out": experts}
        with jax.set_mesh(make_mesh((2, 2), "dt", "ee")):
            args = {k: jax.device_put(x, specs.get(k, P())) for k, x in product.args.items()}
            step = functools.partial(product.step, self.config)
            product.assert_right(self.run_natively(step, args, product.cotangent()))

    def test_moe_s_second_derivative_on_explicit_axes(self):
        self.use("cpu")
        x, w, v, ids, p = self.moe_case()
        tokens, experts = jax.device_put((x, ids, p), P("d")), jax.device_put((w, v), P("t"))

        def loss(scale, x, ids, p, w, v):
            return self.moe(scale * x, w, v, ids, p).sum()

        def slope(scale):
            return oracle.derivative(lambda s: oracle.moe(s * x, w, v, ids, p).sum(), [scale], [1])

        found = jax.jit(jax.grad(jax.grad(loss)))(1.0, *tokens, *experts)
        oracle.assert_close(found, oracle.derivative(slope, [1.0], [1], 1e-2))

    @parameterized.parameters(((4, 0), (0, 4)), ((0, 8), (8, 4)))
    def test_empty_products_on_explicit_axes(self, x_shape, w_shape):
        with jax.set_mesh(mesh_of(AxisType.Explicit)):
            x, w = jax.device_put(np.ones(x_shape, "f"), P("d")), jax.numpy.ones(w_shape)
            y, pull = jax.vjp(jg.matmul, x, w, jax.numpy.ones(4))
            _, dw, dbias = pull(y)
            grouped = jax.grad(lambda w, b: jg.ragged_dot(x, w, [len(x)], bias=b).sum(), (0, 1))
            grouped = grouped(w[None], jax.numpy.ones((1, 4)))
        jax.tree.map(
            np.testing.assert_array_equal, grouped, (np.asarray(dw)[None], np.asarray(dbias)[None])
        )
        np.testing.assert_array_equal(y, np.ones((len(x), 4)))
        np.testing.assert_array_equal(dw, np.zeros(w_shape))
        np.testing.assert_array_equal(dbias, [len(x)] * 4)

    def test_an_eager_unfused_activation_without_a_current_mesh(self):
        self.use("cpu")
        x, w, bias = self.args[:3]
        mesh = make_mesh((2, 2), "dt", "ee")
        placed = jax.device_put(
            (x, w), (NamedSharding(mesh, P("d")), NamedSharding(mesh, P(None, "t")))
        )
        y = self.matmul(*placed, bias, activation=jax.numpy.tanh)
        oracle.assert_close(y, np.tanh(oracle.matmul(x, w, bias)[0]))

    def test_however_the_shardings_reach_jit(self):
        """As in_shardings for NumPy arrays, as constraints alone, or on two meshes at once."""
        self.use("cpu")
        x, w = oracle.Random()(12, 5), oracle.Random()(5, 6)
        mesh, other = make_mesh((3, 2), "dt", "aa"), make_mesh((6,), "x", "a")
        rows, columns = NamedSharding(mesh, P("d")), NamedSharding(mesh, P(None, "t"))

        def constrained(x, w):
            return self.matmul(jax.lax.with_sharding_constraint(x, P(("t", "d"))), w)

        programs = [
            jax.jit(self.matmul, in_shardings=(rows, columns)).lower(x, w),
            jax.jit(
                self.matmul, in_shardings=(NamedSharding(other, P("x")), NamedSharding(mesh, P()))
            ).lower(x, w),
        ]
        with jax.set_mesh(mesh):
            programs.append(jax.jit(constrained).lower(x, w))
        for compiled in (program.compile() for program in programs):
            oracle.assert_accurate(compiled(x, w), oracle.matmul(x, w))
            self.assertEqual(kinds(compiled), [])
            self.assertEqual(compiled(x, w).addressable_shards[0].data.size, 12)

    @parameterized.parameters((P("d"), P()), (P(None, "d"), P("d")), (P(), P(None, "d")))
    def test_axes_that_the_devices_do_not_divide(self, *specs):
        self.use("cpu")
        x, w = oracle.Random()(7, 9), oracle.Random()(9, 5)

        def layer(*args):
            return self.matmul(*jax.lax.with_sharding_constraint(args, specs), activation="silu")

        with jax.set_mesh(mesh_of(AxisType.Auto)):
            oracle.assert_accurate(jax.jit(layer)(x, w), oracle.matmul(x, w, None, "silu"))

    @parameterized.product(types=("aa", "ee"), seed=(0, 1))
    def test_any_layout_is_right(self, types, seed):
        self.use("cpu")
        choose, random = np.random.default_rng(seed), oracle.Random()

        def any_spec(rank):
            places = dict(
                zip(
                    choose.permutation(["d", "t"]).tolist(),
                    choose.integers(-1, rank, 2),
                    strict=True,
                )
            )
            return P(*(tuple(a for a in places if places[a] == i) or None for i in range(rank)))

        sizes = np.array([2, 0, 5, 1, 0, 3, 1, 2])
        args = (random(16, 8), random(8, 8, 8), random(8, 8), random(16, 8))
        with jax.set_mesh(make_mesh((2, 4), "dt", types)):
            for _ in range(4):
                out = any_spec(2)
                placed = jax.device_put(
                    (*args, sizes), (*map(any_spec, (2, 3, 2)), out, any_spec(1))
                )

                def step(x, w, bias, ct, sizes, out=out if types == "ee" else None):
                    y, pull = jax.vjp(
                        lambda x, w, b: self.ragged_dot(x, w, sizes, bias=b, out_sharding=out),
                        x,
                        w,
                        bias,
                    )
                    return y, *pull(ct)

                shardings = (out, *(x.sharding for x in placed[:3]))
                x, w, bias, ct = args
                expected = (
                    oracle.ragged_dot(x, w, sizes, bias),
                    *oracle.ragged_gradients(x, w, sizes, ct),
                )
                for found, pair in zip(
                    jax.jit(step, out_shardings=shardings)(*placed), expected, strict=True
                ):
                    oracle.assert_accurate(found, pair)

    @parameterized.parameters("a", "e")
    def test_ragged_dot_general_with_sharded_steps(self, types):
        self.use("cpu")
        x, y, sizes = oracle.Random()(12, 3), oracle.Random(1)(12, 5), np.array([4, 0, 7])
        numbers = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
        layer = functools.partial(self.ragged_dot_general, ragged_dot_dimension_numbers=numbers)
        with jax.set_mesh(make_mesh((4,), "d", types)):
            args = (*jax.device_put((x, y), P("d")), sizes)
            if types == "e":
                with self.assertRaisesRegex(Exception, "Contracting dimensions are sharded"):
                    layer(*args)
                layer = functools.partial(layer, out_sharding=P())
            compiled = jax.jit(layer).lower(*args).compile()
        self.assertEqual(kinds(compiled), ["all-reduce"])
        oracle.assert_accurate(
            compiled(*args), oracle.ragged_gradients(x, np.ones((3, 3, 5)), sizes, y)[1]
        )

    @parameterized.parameters(AxisType.Auto, AxisType.Explicit)
    def test_lowering_needs_no_devices(self, axis_type):
        mesh = jax.sharding.AbstractMesh((64,), ("d",), (axis_type,))
        x, w = (
            jax.ShapeDtypeStruct((128, 128), "f", sharding=NamedSharding(mesh, spec))
            for spec in (P("d"), P())
        )
        text = jax.jit(jg.matmul).trace(x, w).lower(lowering_platforms=("cpu",)).as_text()
        self.assertIn(
            "CustomSPMDPartitioning" if axis_type == AxisType.Auto else "tensor<2x128xf32>", text
        )
