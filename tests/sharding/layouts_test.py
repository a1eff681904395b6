"""Each layout gives the values of one device, with no more communication than stock JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.collectives import collectives, kinds, make_mesh, totals
from tests.support.oracle import Random, assert_close

# The shape and the axis types of a mesh with the axes d and t.
MESHES = {
    "auto4": ((2, 2), "aa"),
    "auto8": ((2, 4), "aa"),
    "explicit4": ((2, 2), "ee"),
    "explicit8": ((4, 2), "ee"),
    "mixed8": ((2, 4), "ea"),
}
DT = ("d", "t")

# Those of x and y, w_in, and w_out. Each bias is split like its weight's columns.
MLP_LAYOUTS = {
    "data": (P(DT), P(), P()),
    "sequence": (P("d", "t"), P(), P()),
    "tensor": (P(), P(None, DT), P(DT)),
    "data_and_tensor": (P("d"), P(None, "t"), P("t")),
    "sequence_and_tensor": (P("d", "t"), P(None, "t"), P("t")),
    "fully_sharded": (P(DT), P(DT), P(None, DT)),
    "fully_sharded_and_tensor": (P("d"), P("d", "t"), P("t", "d")),
}

# Those of x, w and y.
RAGGED_LAYOUTS = {
    "rows": (P(DT), P(), P(DT)),
    "n": (P(), P(None, None, DT), P(None, DT)),
    "k": (P(None, DT), P(None, DT), P()),
    "k_scattered": (P(None, "t"), P(None, "t"), P("t")),
    "experts": (P(), P(DT), P()),
    "rows_and_experts": (P("d"), P("t"), P("d")),
    "rows_like_experts": (P("t"), P("t"), P("t")),
    "experts_and_k": (P(None, "d"), P("t", "d"), P()),
}

# Those of x and y, w_in, and w_out.
MOE_LAYOUTS = {
    "data": (P("d", "t"), P(), P()),
    "experts": (P(), P(DT), P(DT)),
    "data_and_experts": (P("d"), P("t"), P("t")),
    "data_like_experts": (P(DT), P("t"), P("t")),
    "experts_and_tensor": (P(), P("d", None, "t"), P("d", "t")),
    "fully_sharded_and_tensor": (P("d"), P(None, "d", "t"), P(None, "t", "d")),
}


def entry(spec, i):
    return (*spec, None, None, None)[i]


def stock_dot(x, w, out_sharding):
    return jnp.matmul(x, w, preferred_element_type="float32", out_sharding=out_sharding)


class ShardedTest(backends.BackendTest):
    def enter(self, name):
        shape, types = MESHES[name]
        self.mesh = make_mesh(shape, "dt", types)
        self.enter_context(jax.set_mesh(self.mesh))

    def explicit(self, spec):
        """The part of a spec that belongs in a type."""

        def keep(names):
            names = (names,) if isinstance(names, str) else names or ()
            return tuple(name for name in names if name in self.mesh.explicit_axes) or None

        return P(*map(keep, spec)) if self.mesh.explicit_axes else None

    def compile_step(self, layer, args, specs, out):
        """A program that returns y and all gradients, each split like what it belongs to."""

        def step(args, ct):
            y, pull = jax.vjp(layer, *args)
            return y, pull(ct)

        placed = jax.device_put(args, specs)
        shardings = jax.tree.map(lambda x: x.sharding, placed)
        y = jax.eval_shape(layer, *placed)
        ct = jax.device_put(Random(1)(*y.shape, dtype=y.dtype), out)
        compiled = jax.jit(step, out_shardings=(ct.sharding, shardings)).lower(placed, ct).compile()
        return compiled, lambda: jax.device_get((*compiled(placed, ct), ct))

    def assert_right(self, run, reference, args, tolerance=2e-5):
        y, grads, ct = run()
        assert_close(y, reference(*args), tolerance)
        for i, gradient in enumerate(grads):
            # Along the gradient's own signs, and along others, which a wrong sign would not follow.
            signs = jax.tree.map(lambda g: np.sign(oracle.wide(g)), gradient)
            size = sum(abs(part).sum() for part in oracle.parts(gradient))
            for v in (signs, jax.tree.map(lambda g: Random(2)(*g.shape), gradient)):
                slope = oracle.derivative(
                    lambda x, i=i: (
                        reference(*args[:i], x, *args[i + 1 :]) * oracle.wide(ct)
                    ).sum(),
                    [args[i]],
                    [v],
                )
                found = sum(map(np.vdot, oracle.parts(gradient), oracle.parts(v)))
                self.assertLess(abs(found - slope), tolerance * size, i)

    def assert_no_more_than(self, ours, stock):
        message = "".join(
            f"\n{[f'{c.kind} {c.shape}' for c in collectives(x)]}" for x in (ours, stock)
        )
        for mine, theirs in zip(totals(ours), totals(stock), strict=True):
            self.assertLessEqual(mine, theirs, message)


class LayoutTest(ShardedTest):
    @parameterized.product(
        [{"mesh": mesh, "gated": i % 2 == 0} for i, mesh in enumerate(MESHES)],
        layout=tuple(MLP_LAYOUTS),
    )
    def test_mlp(self, mesh, layout, gated):
        self.use("cpu")
        self.enter(mesh)
        rows, first, second = MLP_LAYOUTS[layout]
        random = functools.partial(Random().maybe_gated, scale=0.3)
        args = (random(False, 8, 16, 24), random(gated, 24, 40), random(gated, 40))
        args = (*args, random(False, 40, 24), random(False, 24))
        columns = entry(first, 1)
        specs = (rows, first, P(columns), second, P())
        out = self.explicit(rows)
        gathered = [None if name == columns else name for name in (entry(rows, 0), entry(rows, 1))]
        hidden = self.explicit(P(*gathered, columns))

        def stock(x, w_in, b_in, w_out, b_out):
            z = jax.tree.map(lambda w, b: stock_dot(x, w, hidden) + b, w_in, b_in)
            h = jax.nn.gelu(z.gate) * z.up if gated else jax.nn.gelu(z)
            return stock_dot(h, w_out, out) + b_out

        def two_calls(x, w_in, b_in, w_out, b_out):
            h = self.matmul(x, w_in, b_in, activation="gelu", out_sharding=hidden)
            return self.matmul(h, w_out, b_out, out_sharding=out)

        theirs, _ = self.compile_step(stock, args, specs, rows)
        for layer in (functools.partial(self.mlp, out_sharding=out), two_calls):
            ours, run = self.compile_step(layer, args, specs, rows)
            self.assert_right(run, oracle.mlp, args)
            self.assert_no_more_than(ours, theirs)
            self.assertNotIn(" dot(", ours.as_text())

    @parameterized.product(mesh=("auto8", "explicit4", "mixed8"), layout=tuple(RAGGED_LAYOUTS))
    def test_ragged_dot(self, mesh, layout):
        self.use("cpu")
        self.enter(mesh)
        self.check_ragged_dot(layout)

    @parameterized.product(
        backend=("xla", "host-sm80"), mesh=("auto4", "explicit4"), layout=("rows_and_experts", "k")
    )
    def test_ragged_dot_on_other_back_ends(self, backend, mesh, layout):
        self.use(backend)
        self.enter(mesh)
        self.check_ragged_dot(layout)

    def check_ragged_dot(self, layout):
        rows, weights, result = RAGGED_LAYOUTS[layout]
        random = functools.partial(Random(), scale=0.3)
        sizes = np.array([3, 0, 14, 1, 0, 9, 2, 7], np.int32)
        args = (random(40, 104), random(8, 104, 56), random(8, 56))
        specs = (rows, weights, P(entry(weights, 0), entry(weights, 2)))

        def layer(x, w, bias):
            return self.ragged_dot(
                x, w, sizes, bias=bias, activation="silu", out_sharding=self.explicit(result)
            )

        ours, run = self.compile_step(layer, args, specs, result)
        self.assert_right(run, lambda x, w, b: oracle.ragged_dot(x, w, sizes, b, "silu")[0], args)
        np.testing.assert_array_equal(run()[0][36:], 0)
        if any(weights):
            self.assertNotIn("f32[8,104,56]", ours.as_text().partition("\n")[2])

        # lax.ragged_dot has no gradient on explicit axes, so stock JAX gets auto ones.
        def stock(x, w, bias):
            expert = np.repeat(np.arange(9), [*sizes, 4])[:, None]
            z = jax.lax.ragged_dot(x, w, sizes) + (expert == np.arange(8)).astype("f") @ bias
            return jax.nn.silu(z)

        with jax.set_mesh(make_mesh(self.mesh.devices.shape, "dt", "aa")):
            self.assert_no_more_than(ours, self.compile_step(stock, args, specs, result)[0])

    @parameterized.product(mesh=("auto4", "explicit8", "mixed8"), layout=tuple(MOE_LAYOUTS))
    def test_moe(self, mesh, layout):
        self.use("cpu")
        self.enter(mesh)
        rows, first, second = MOE_LAYOUTS[layout]
        random = functools.partial(Random().maybe_gated, scale=0.3)
        ids = np.random.default_rng(0).integers(-1, 8, (8, 64, 2)).astype("int32")
        args = (random(False, 8, 64, 24), random(True, 8, 24, 40), random(False, 8, 40, 24))
        args = (*args, random(False, 8, 64, 2), random(True, 8, 40), random(False, 8, 24))
        specs = (rows, first, second, rows, P(entry(first, 0), entry(first, 2)), P(entry(first, 0)))

        def routed(like):
            # Traced, and split like the tokens, as a router's would be.
            return ids + (like > 100)

        def layer(x, w_in, w_out, weights, b_in, b_out):
            return self.moe(x, w_in, w_out, routed(weights), weights, b_in=b_in, b_out=b_out)

        ours, run = self.compile_step(layer, args, specs, rows)
        self.assert_right(run, lambda x, w, v, *rest: oracle.moe(x, w, v, ids, *rest), args)
        if entry(first, 0):
            self.assertNotRegex(ours.as_text().partition("\n")[2], r"f32\[8,(24,40|40,24)\]")

        def stock(x, w_in, w_out, weights, b_in, b_out):
            expert = routed(weights).ravel() % 9
            order, sizes = jnp.argsort(expert), jnp.bincount(expert, length=8)

            def dense(x, w, bias):
                return jax.lax.ragged_dot(x, w, sizes) + bias[expert[order]]

            z = jax.tree.map(functools.partial(dense, x.reshape(-1, 24)[order // 2]), w_in, b_in)
            y = dense(jax.nn.silu(z.gate) * z.up, w_out, b_out)[jnp.argsort(order)]
            return (y.reshape(8, 64, 2, -1) * weights[..., None]).sum(2)

        with jax.set_mesh(make_mesh(self.mesh.devices.shape, "dt", "aa")):
            self.assert_no_more_than(ours, self.compile_step(stock, args, specs, rows)[0])


class CollectivesTest(ShardedTest):
    @parameterized.product(
        mesh=("auto8", "explicit4", "mixed8"),
        layout=(
            (P(DT), P(DT), P(DT), []),
            (P(None, DT), P(), P(None, DT), []),
            (P(), P(None, None, DT), P(None, None, DT), []),
            (P("d", "t"), P("d"), P("d", "t"), []),
            (P(None, None, "t"), P(None, "t"), P(), ["all-reduce"]),
            (P("d", None, "t"), P("d", "t"), P("d", "t"), ["reduce-scatter"]),
            (P(None, None, DT), P(None, DT), P(None, None, DT), ["reduce-scatter"]),
        ),
    )
    def test_only_k_needs_a_collective_and_it_is_wide(self, mesh, layout):
        self.use("cpu")
        self.enter(mesh)
        *specs, out, expected = layout
        random = functools.partial(Random(), dtype="bfloat16")
        x, w, bias, residual = random(8, 16, 512), random(8, 512, 24), random(24), random(8, 16, 24)
        args = jax.device_put((x, w, bias, residual), (*specs, P(), out))

        def layer(x, w, bias, residual):
            return self.matmul(
                x, w, bias, activation="gelu", residual=residual, out_sharding=self.explicit(out)
            )

        compiled = jax.jit(layer, out_shardings=out).lower(*args).compile()
        oracle.assert_accurate(compiled(*args), oracle.matmul(x, w, bias, "gelu", residual))
        self.assertEqual(kinds(compiled), expected)
        for collective in collectives(compiled):
            self.assertEqual(collective.dtype, "f32")

    @parameterized.product(mesh=("auto8", "explicit4"), gated=(False, True))
    def test_aux_and_dact(self, mesh, gated):
        self.use("cpu")
        self.enter(mesh)
        random = functools.partial(Random().maybe_gated, dtype="bfloat16", scale=0.3)
        x, w, v, z = (
            random(False, 64, 32),
            random(gated, 32, 16),
            random(False, 16, 32),
            random(gated, 64, 16),
        )
        for rows, inner, columns in (("d", None, "t"), (None, "t", None), ("t", "d", None)):
            out = P(rows, columns)
            options = {"activation": "silu", "out_sharding": self.explicit(out)}
            placed = jax.device_put(
                (x, w, v, z), (P(rows, inner), P(inner, columns), P(columns, inner), out)
            )
            y, aux = self.matmul_aux(*placed[:2], **options)
            oracle.assert_accurate(y, oracle.matmul(x, w, None, "silu"))
            found = jax.tree.leaves((aux, self.matmul_dact(placed[0], *placed[2:], **options)))
            dz, dbias = oracle.matmul_dact(x, v, z, "silu")
            for got, pair in zip(found, (*oracle.preactivations(x, w), *dz, *dbias), strict=True):
                oracle.assert_accurate(got, pair)

    @parameterized.parameters("auto8", "explicit8")
    def test_gradients_of_narrow_weights_are_rounded_once(self, mesh):
        self.use("cpu")
        self.enter(mesh)
        random = functools.partial(Random(), dtype="bfloat16")
        x, w, bias, ct = random(256, 8), random(3, 8, 16), random(3, 16), random(256, 16)
        for sizes, layer in (
            ([100, 0, 150], lambda x, w, b: self.ragged_dot(x, w, [100, 0, 150], bias=b)),
            ([256, 0, 0], lambda x, w, b: self.matmul(x, w[0], b[0])),
        ):
            placed = jax.device_put((x, w, bias, ct), (P(DT), P(), P(), P(DT)))
            grads = jax.jit(lambda *a, f=layer: jax.vjp(f, *a[:3])[1](a[3]))(*placed)
            for found, pair in zip(grads, oracle.ragged_gradients(x, w, sizes, ct), strict=True):
                oracle.assert_accurate(found, pair, "bfloat16")

    @parameterized.parameters("auto8", "explicit8")
    def test_rows_keep_their_bits(self, mesh):
        self.use("cpu")
        x, w, sizes = Random()(40, 600), Random()(3, 600, 24), [7, 30, 1]
        layers = (lambda x: self.matmul(x, w[0]), lambda x: self.ragged_dot(x, w, sizes))
        expected = [np.asarray(layer(x)) for layer in layers]
        self.enter(mesh)
        for layer, y in zip(layers, expected, strict=True):
            oracle.assert_same_bits(layer(jax.device_put(x, P(DT))), y)

    def test_explain_shows_one_device_s_work_on_explicit_axes(self):
        self.enter("explicit4")
        shapes = (np.ones(shape, "f") for shape in ((8, 4), (4, 16), (16,), (16, 4), (4,)))
        args = jax.device_put(tuple(shapes), (P("d"), P(None, "t"), P("t"), P("t"), P()))
        column, row = jg.explain(
            functools.partial(jg.mlp, out_sharding=P("d")), *args, platform="cpu"
        )
        self.assertEqual((column.fused, row.fused), (("bias", "gelu"), ()))
        self.assertEqual(row.operands, "f32[4,8] x f32[8,4]")

    @parameterized.parameters("auto4", "explicit4")
    def test_hints_shrink_to_a_device_s_share(self, mesh):
        self.enter(mesh)
        x, w = np.ones((600, 64), "f"), np.ones((3, 64, 32), "f")
        for specs, out, expected in (
            ((P("d"), P(None, None, "t")), P("d", "t"), (75, 16, 64)),
            ((P(None, DT), P(None, DT)), P(), (100, 32, 16)),
        ):
            config = jg.Config(avg_m=100, avg_n=32, avg_k=64)
            layer = functools.partial(jg.ragged_dot, config=config, out_sharding=self.explicit(out))
            args = (*jax.device_put((x, w), specs), np.array([100] * 3))
            text = jax.jit(layer, out_shardings=out).lower(*args).compile().as_text()
            for name, size in zip("mnk", expected, strict=True):
                self.assertIn(f"avg_{name} = {size} : i32", text)
