"""Experts on several devices: each dispatch, on each kind of mesh, gives one device's layer."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax

import jax_gemm as jg
from tests.support import backends, oracle, recipe_oracle
from tests.support.collectives import collectives, kinds, make_mesh
from tests.support.experts import OF_TOKENS, Case, arguments_of, overflows, step
from tests.support.oracle import assert_close

DISPATCHES = ("gather", "all_to_all")

# The shape of a mesh with the axes d, e and t, and how it splits tokens, experts and hidden units.
LAYOUTS = {
    "experts": ((1, 4, 1), P("e"), "e", None),
    "data and tensor": ((2, 2, 2), P(("d", "e")), "e", "t"),
    "two axes": ((2, 4, 1), P("e", "d"), ("d", "e"), None),
    "partly shared": ((2, 2, 1), P("e"), ("e", "d"), None),
}


class DispatchTest(backends.BackendTest):
    def start(self, types, layout="experts", backend="cpu", *, must_run=True):
        """Returns the arguments of `Case.placed`. "manual" stands for a shard_map."""
        self.use(backend, must_run=must_run)
        shape, *self.layout = LAYOUTS[layout]
        self.enter_context(jax.set_mesh(make_mesh(shape, "det", types.replace("manual", "eee"))))
        self.is_manual = types == "manual"

    def layer(self, case, *, check_vma=True, **options):
        moe = functools.partial(self.moe, **options)
        if not self.is_manual:
            return moe
        tokens, _, hidden = self.layout

        def local(args):
            return lax.psum(moe(**args), hidden) if hidden else moe(**args)

        def whole(**args):
            specs = {name: case.specs(*self.layout)[name] for name in args}
            return jax.shard_map(local, in_specs=(specs,), out_specs=tokens, check_vma=check_vma)(
                args
            )

        return whole

    def compiled_step(self, case, **options):
        args, specs = case.placed(*self.layout), case.specs(*self.layout)
        floats = {name: x for name, x in specs.items() if name not in ("dy", "expert_ids")}
        run = functools.partial(step, self.layer(case, **options))
        compiled = jax.jit(run, out_shardings=(specs["x"], floats)).lower(args).compile()
        return compiled, args

    @parameterized.parameters(
        *((types, "data and tensor", x) for types in ("eee", "aaa", "manual") for x in DISPATCHES),
        *((types, "two axes", "all_to_all") for types in ("eee", "aaa")),
        *((types, "partly shared", "all_to_all") for types in ("eee", "aea")),
        ("eee", "two axes", "gather"),
    )
    def test_values_and_gradients(self, types, layout, dispatch):
        self.start(types, layout)
        case = Case.drawn((8, 6))
        if self.is_manual:
            del case.args["b_out"]  # Each device of the tensor axis would add it.
        compiled, args = self.compiled_step(case, dispatch=dispatch)
        assert_close(compiled(args), case.expected())
        absent = "all-gather" if dispatch == "all_to_all" else "all-to-all"
        self.assertIn(dispatch.replace("_", "-").replace("gather", "all-gather"), kinds(compiled))
        self.assertNotIn(absent, kinds(compiled))

    @parameterized.product(dispatch=DISPATCHES, backend=("cpu", "xla"))
    def test_any_routing_keeps_the_rules(self, dispatch, backend):
        self.start("eee", backend=backend)
        case = Case.drawn(dtype="bfloat16")
        compiled, _ = self.compiled_step(case, dispatch=dispatch)
        idle = np.where(case.args["expert_ids"] < 4, case.args["expert_ids"], 7)
        idle[:4] = -1
        for ids in (np.full_like(idle, 6), np.full_like(idle, -1), idle):
            routed = Case(jax.tree.map(np.copy, case.args | {"expert_ids": ids}))
            expected, unused = routed.expected(), np.setdiff1d(range(8), ids)
            for name, part in routed.args.items():
                for x in jax.tree.leaves(part) if name not in OF_TOKENS else ():
                    x[unused] = np.nan
            routed.args["weights"][ids < 0] = np.nan
            routed.args["x"][(ids < 0).all(-1)] = routed.args["dy"][(ids < 0).all(-1)] = np.nan
            y, gradients = jax.device_get(compiled(routed.placed(*self.layout)))
            assert_close((y, gradients), expected, 2**-6)
            for zeros in (y[(ids < 0).all(-1)], gradients["w_out"][unused]):
                np.testing.assert_array_equal(zeros, 0)

    @parameterized.parameters(
        ("eee", "gather", 0.7), ("eee", "all_to_all", 1.1), ("aaa", "all_to_all", 0.7),
        ("manual", "all_to_all", 0.7), ("manual", None, 1),
    )  # fmt: skip
    def test_a_capacity_drops_by_its_rule(self, types, dispatch, factor):
        self.start(types)
        case = Case.drawn((40,), top_k=4)
        ids = case.args["expert_ids"]
        ids[5:20, :2] = 3
        dropped = overflows(ids, 8, factor, senders=4, devices=4)
        self.assertBetween(dropped.sum(), 10, 80)
        options = {"dispatch": dispatch, "capacity_factor": factor, "expert_axis": "e"}
        compiled, args = self.compiled_step(case, **options)
        assert_close(compiled(args), case.but(expert_ids=np.where(dropped, -1, ids)).expected())
        count = self.layer(case, **options, return_dropped=True)
        np.testing.assert_array_equal(jax.jit(count)(**arguments_of(args))[1], dropped)

    def test_a_capacity_with_whole_tokens_and_on_one_device(self):
        self.use("cpu")
        case = Case.drawn()
        ids, layer = case.args["expert_ids"], functools.partial(self.moe, return_dropped=True)
        alone = layer(**arguments_of(case.args), capacity_factor=0.5, dispatch="all_to_all")
        with jax.set_mesh(make_mesh((4,), "e", "e")):
            split = layer(**arguments_of(case.placed(P(), "e")), capacity_factor=0.5)
        for (y, found), devices in ((alone, 1), (split, 4)):
            dropped = overflows(ids, 8, 0.5, 1, devices)
            np.testing.assert_array_equal(found, dropped)
            assert_close(y, case.but(expert_ids=np.where(dropped, -1, ids)).expected()[0])

    @parameterized.parameters("eee", "aaa", "manual")
    def test_forward_mode_and_a_second_derivative(self, types):
        self.start(types)
        case = Case.drawn((8,), top_k=2, widths=(4, 4, 2))
        layer, args = (
            self.layer(case, dispatch="all_to_all"),
            arguments_of(case.placed(*self.layout)),
        )
        moved = ("x", "w_in", "weights", "b_out")

        def scaled(args, t):
            return args | jax.tree.map(lambda x: x * t, {name: args[name] for name in moved})

        def meant(t):
            return oracle.moe(*Case(scaled(case.args, t)).in_order())

        def slope(t):
            return oracle.derivative(meant, [np.float64(t)], [1])

        ours = lambda t, args: layer(**scaled(args, t))  # noqa: E731
        tangent = jax.jit(lambda args: jax.jvp(lambda t: ours(t, args), (1.0,), (1.0,))[1])
        assert_close(tangent(args), slope(1))
        second = jax.jit(jax.grad(jax.grad(lambda t, args: ours(t, args).sum())))(1.0, args)
        assert_close(second, oracle.derivative(slope, [1.0], [1], 1e-2).sum(), 1e-4)

    @parameterized.parameters("eee", "aaa")
    def test_vmap_inside_a_checkpointed_scan(self, types):
        self.start(types)
        self.layout[0] = P(None, "e")
        case = Case.drawn((2, 8), top_k=2, widths=(4, 6, 4), biases=False)

        def stacked(x, expert_ids, weights, **experts):
            layer = functools.partial(self.moe, **experts, dispatch="all_to_all")
            mapped = jax.vmap(lambda x, ids, p: layer(x, expert_ids=ids, weights=p))
            body = jax.checkpoint(lambda x, _: (mapped(x, expert_ids, weights), None))
            return lax.scan(body, x, length=1)[0]

        found = jax.jit(functools.partial(step, stacked))(case.placed(*self.layout))
        assert_close(found, case.expected())

    @parameterized.parameters(*DISPATCHES)
    def test_doubles_under_strict_promotion(self, dispatch):
        self.enter_context(jax.enable_x64())
        self.enter_context(jax.numpy_dtype_promotion("strict"))
        self.enter_context(jax.numpy_rank_promotion("raise"))
        self.start("eee")
        case = Case.drawn(dtype="float64")
        case.args["weights"] = oracle.wide(case.args["weights"])
        compiled, args = self.compiled_step(case, dispatch=dispatch, capacity_factor=4)
        assert_close(compiled(args), case.expected(), 1e-13)

    def test_a_shard_map_that_does_not_check_varying_axes(self):
        self.start("manual")
        case = Case.drawn()
        compiled, args = self.compiled_step(
            case, check_vma=False, expert_axis="e", dispatch="all_to_all"
        )
        assert_close(compiled(args), case.expected())

    @parameterized.product(types=("eee", "aaa"), activations=(None, jnp.int8))
    def test_quantised_experts(self, types, activations):
        self.start(types)
        case = Case.drawn(widths=(32, 32, 16), biases=False)
        experts = {name: case.args[name] for name in ("w_in", "w_out")}
        stored = jax.tree.map(lambda w: jg.quantize(w, jnp.int4, block=32), experts)
        is_stored = lambda x: isinstance(x, jg.QArray)  # noqa: E731
        floats = jax.tree.map(lambda w: np.asarray(w.dequantize()), stored, is_leaf=is_stored)
        packed = {name: jg.pack(w, activations=activations) for name, w in stored.items()}
        args = {k: x for k, x in case.placed(*self.layout).items() if k not in experts}

        def run(packed, args):
            options = {"dispatch": "all_to_all", "expert_axis": "e" if activations else None}
            return step(functools.partial(self.moe, **packed, **options), args)

        placed = jax.device_put(packed, P("e"))
        compiled = jax.jit(run).lower(placed, args).compile()
        y, gradients = case.but(**floats).expected()
        wanted = y, {name: gradients[name] for name in ("x", "weights")}
        assert_close(compiled(placed, args), wanted, 2e-5 if activations is None else 0.03)
        self.assertEqual(set(kinds(compiled)), {"all-to-all"})

    @parameterized.parameters(("eee", "fp8"), ("eee", "int8"), ("aaa", "mxfp8"))
    def test_a_recipe_has_the_scales_of_one_device(self, types, recipe):
        self.start(types)
        case = Case.drawn((200,), top_k=1, biases=False)
        ids = case.args["expert_ids"] % 8
        case = case.but(expert_ids=ids, weights=np.ones(ids.shape, "f"))
        case.args["x"][::37] *= 30
        compiled, args = self.compiled_step(
            case, dispatch="all_to_all", recipe=recipe, expert_axis="e"
        )
        y, found = jax.device_get(compiled(args))
        order, sizes = np.argsort(ids[:, 0], kind="stable"), np.bincount(ids[:, 0])
        x, w_in, w_out, *_ = case.in_order()
        *expected, _, dw_out = recipe_oracle.mlp(
            x[order], oracle.parts(w_in), [np.zeros((8, 12))] * 2, w_out, case.args["dy"][order],
            recipe, "silu", sizes,
        )  # fmt: skip
        ours = [y[order], found["x"][order], jax.tree.leaves(found["w_in"]), found["w_out"]]
        recipe_oracle.assert_rounded_alike(ours, [*expected, dw_out])

    @parameterized.parameters("eee", "aaa")
    def test_without_a_dispatch_the_one_that_sends_less_is_taken(self, types):
        self.start(types, must_run=False)
        case = Case.drawn((64,), top_k=2, widths=(64, 4, 64), biases=False)
        args = arguments_of(case.placed(*self.layout))

        def sent(**options):
            axis = "e" if options["capacity_factor"] else None
            layer = functools.partial(self.moe, **options, expert_axis=axis)
            found = collectives(jax.jit(layer).lower(**args).compile())
            # A reduce-scatter is listed with its result, which is a quarter of what it sends.
            return sum(x.bytes * (4 if x.kind == "reduce-scatter" else 1) for x in found)

        for factor, best in ((None, "gather"), (1.5, "all_to_all")):
            each = {name: sent(dispatch=name, capacity_factor=factor) for name in DISPATCHES}
            self.assertEqual(min(each, key=each.get), best)
            self.assertEqual(sent(capacity_factor=factor), each[best])
            if types == "eee" or factor:
                explained = jg.explain(self.moe, **args, capacity_factor=factor, expert_axis="e")
                self.assertIn(
                    f"moe: dispatch='{best}' among 4 devices, which sends", repr(explained)
                )

    def test_auto_axes_sort_each_device_s_own_tokens(self):
        self.start("aaa", "data and tensor")
        self.layout[1:] = None, None
        case = Case.drawn((40,))
        compiled, args = self.compiled_step(case)
        assert_close(compiled(args), case.expected())
        self.assertEqual(set(kinds(compiled)), {"all-reduce"})
        self.assertEqual(re.findall(r"s32\[(\d+)\]\S*\) sort\(", compiled.as_text()), ["30"])

    def test_a_split_result_does_not_split_packed_weights(self):
        self.start("aaa", "data and tensor", must_run=False)
        case = Case.drawn(widths=(32, 32, 16), biases=False)
        args = arguments_of(case.placed(P(), "e"))
        args |= {k: jax.device_put(jg.pack(case.args[k]), P("e")) for k in ("w_in", "w_out")}
        layer = jax.jit(
            lambda x: self.moe(**lax.optimization_barrier(x)), out_shardings=P(None, "t")
        )
        self.assertNotIn("all-gather", kinds(layer.lower(args).compile()))

    def test_the_backward_pass_saves_no_exchanged_rows(self):
        self.start("eee", must_run=False)
        case = Case.drawn(widths=(64, 2, 64), biases=False)

        def saved(expert_ids, dy, **floats):
            layer = functools.partial(self.moe, expert_ids=expert_ids, dispatch="all_to_all")
            return jax.tree.leaves(jax.vjp(lambda floats: layer(**floats), floats)[1])

        sizes = [x.size for x in jax.eval_shape(saved, **case.placed(*self.layout))]
        self.assertEqual(max(sizes), case.args["x"].size)

    @parameterized.product(types=("eee", "aaa", "manual"), changes=({"tokens": (0,)}, {"top_k": 0}))
    def test_no_assignments(self, types, changes):
        self.start(types, must_run=False)
        case = Case.drawn(**changes)
        layer = self.layer(case, dispatch="all_to_all", capacity_factor=1.0, expert_axis="e")
        y = jax.jit(layer)(**arguments_of(case.placed(*self.layout)))
        np.testing.assert_array_equal(y, np.zeros(case.args["dy"].shape))


class ErrorsTest(parameterized.TestCase):
    @parameterized.parameters(
        ("ee", (P("d"), "e"), {"dispatch": "all_to_all"}, "splits both.*or pass dispatch=None"),
        (
            "ee",
            (P("e"), None),
            {"dispatch": "all_to_all"},
            "splits both the tokens and the experts",
        ),
        ("ee", (P("e"), None), {"expert_axis": ("d", "e")}, "4 experts do not divide among the 8"),
        ("aa", (P("e"), None), {"expert_axis": ("d", "e")}, "pad the weights"),
        ("aa", (P("e"), "e"), {"capacity_factor": 1}, "Name it with expert_axis"),
        ("ee", (P("e"), "e"), {"expert_axis": "x"}, r"names 'x'.*\('d', 'e'\)"),
    )
    def test_a_mesh_that_does_not_suit(self, types, layout, options, message):
        with jax.set_mesh(make_mesh((2, 4), "de", types)):
            args = arguments_of(Case.drawn(experts=4).placed(*layout))
            with self.assertRaisesRegex(ValueError, message):
                jg.moe(**args, **options)

    def test_a_capacity_does_not_take_the_only_large_auto_axis_for_the_experts(self):
        with jax.set_mesh(make_mesh((4, 1), "de", "aa")):
            args = arguments_of(Case.drawn().placed(P("d"), "e"))
            with self.assertRaisesRegex(ValueError, "Name it with expert_axis"):
                jg.moe(**args, capacity_factor=1)
            _, dropped = jg.moe(**args, capacity_factor=1, expert_axis="e", return_dropped=True)
        self.assertFalse(np.any(dropped))

    def test_tokens_that_do_not_divide_among_auto_axes(self):
        args = arguments_of(Case.drawn((6,)).args)
        with (
            jax.set_mesh(make_mesh((4,), "e", "a")),
            self.assertRaisesRegex(ValueError, "6 tokens"),
        ):
            jg.moe(**args, capacity_factor=1)

    @parameterized.parameters((P("d"), "e", True), (P("e"), "e", False))
    def test_a_shard_map_whose_types_do_not_tell_the_axis(self, tokens, experts, check_vma):
        case = Case.drawn()
        with jax.set_mesh(make_mesh((2, 4), "de", "ee")):
            layer = jax.shard_map(
                lambda args: jg.moe(**args, dispatch="all_to_all"),
                out_specs=P(),
                check_vma=check_vma,
            )
            with self.assertRaisesRegex(ValueError, "Name it with expert_axis"):
                jax.jit(layer)(arguments_of(case.placed(tokens, experts)))
