"""JAX's transformations, against finite differences and loops of the NumPy oracle."""

import functools
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from hypothesis import strategies as st

import jax_gemm as jg
from tests.support import backends, oracle
from tests.support.drawing import examples
from tests.support.oracle import Random, assert_close

CASES = (
    "linear",
    "gelu",
    "gated",
    "broadcast",
    "vector",
    "mlp",
    "gated_mlp",
    "batched_mlp",
    "dact",
)
GROUPED_CASES = ("ragged", "gated_ragged", "ragged_k", "gated_moe")


def on(dense, grouped=("cpu", "cuda")):
    """Grouped cases compile slowly, and ragged_test.py has their kernels on every back end."""
    pairs = (*itertools.product(dense, CASES), *itertools.product(grouped, GROUPED_CASES))
    return parameterized.parameters(*pairs)


def dot(xs, ys):
    return sum((x * y).sum() for x, y in zip(jax.tree.leaves(xs), jax.tree.leaves(ys), strict=True))


def like(tree, random):
    return jax.tree.map(lambda x: random(*np.shape(x)), tree)


def numpy_vmap(fn, args, in_axes):
    leaves, tree = jax.tree.flatten(args)
    size = next(x.shape[axis] for x, axis in zip(leaves, in_axes, strict=True) if axis is not None)
    pairs = list(zip(leaves, in_axes, strict=True))
    results = [
        fn(*tree.unflatten([x if axis is None else np.take(x, i, axis) for x, axis in pairs]))
        for i in range(size)
    ]
    return jax.tree.map(lambda *parts: np.stack(parts), *results)


def mapped(args, in_axes, random, size=3):
    leaves, tree = jax.tree.flatten(args)
    return tree.unflatten(
        x if axis is None else random(*x.shape[:axis], size, *x.shape[axis:])
        for x, axis in zip(leaves, in_axes, strict=True)
    )


def vmap_leaves(fn, args, in_axes):
    tree = jax.tree.structure(args)
    flat = jax.vmap(lambda *leaves: fn(*tree.unflatten(leaves)), tuple(in_axes))
    return lambda *given: flat(*jax.tree.leaves(given))


def in_a_scan(fn):
    return lambda *args: jax.lax.map(lambda x: fn(*x), jax.tree.map(lambda x: x[None], args))[0]


def in_a_cond(fn):
    """Under vmap, the predicate is mapped whenever the first argument is."""

    def branch(*args):
        is_number = jnp.isfinite(jax.tree.leaves(args)[0]).all()
        return jax.lax.cond(is_number, fn, lambda *args: -fn(*args), *args)

    return branch


# None of them changes a function's values.
WRAPPERS = (
    lambda fn: fn,
    jax.jit,
    jax.checkpoint,
    functools.partial(jax.checkpoint, policy=jg.gemms_saveable),
    in_a_scan,
    in_a_cond,
)


class TransformTest(backends.BackendTest):
    def case(self, name):
        """Our function, the oracle's, and arguments for both."""
        random = functools.partial(Random().maybe_gated, scale=0.7)
        gated = "gated" in name
        activation = {"linear": None, "gated": "silu", "vector": "gelu_erf"}.get(name, "gelu")
        if "ragged" in name or "moe" in name:
            return self.grouped_case(name, random, gated)
        if name == "dact":
            args = (random(False, 3, 2), random(False, 4, 2), random(True, 3, 4))

            def ours(*args):
                dz, dbias = self.matmul_dact(*args, activation="silu")
                return dz.gate + 2 * dz.up + 3 * dbias.gate + 4 * dbias.up

            def theirs(*args):
                pairs = itertools.chain(*oracle.matmul_dact(*args, "silu"))
                return sum(i * value for i, (value, _) in enumerate(pairs, 1))

            return ours, theirs, args
        if "mlp" in name:
            batch = (2,) if name == "batched_mlp" else ()
            first = random(gated, *batch, 2, 8), random(gated, 8)
            second = random(False, *batch, *(1,) * len(batch), 8, 2), random(False, 2)
            return (
                lambda *args: self.mlp(*args[:5], residual=args[5]),
                lambda *args: oracle.mlp(*args[:5], residual=args[5]),
                (random(False, 3, 2), *first, *second, random(False, 3, 2)),
            )
        x, w, residual = {
            "broadcast": ((2, 1, 3, 2), (1, 2, 2, 4), (3, 1)),
            "vector": ((2,), (2, 4), ()),
        }.get(name, ((3, 2), (2, 4), (3, 4)))
        args = (random(False, *x), random(gated, *w), random(gated, 4), random(False, *residual))
        if name == "gelu":
            args = (args[0], oracle.transposed(args[1]), *args[2:])
        plain = oracle.transposed if name == "gelu" else lambda w: w
        options = {"activation": activation, "transpose_b": name == "gelu"}
        return (
            lambda x, w, bias, residual: self.matmul(x, w, bias, residual=residual, **options),
            lambda x, w, bias, residual: oracle.matmul(x, plain(w), bias, activation, residual)[0],
            args,
        )

    def grouped_case(self, name, random, gated):
        sizes = np.array([1, 2, 0, 1])
        if name == "ragged_k":
            numbers = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
            return (
                lambda x, y: self.ragged_dot_general(x, y, sizes, numbers),
                lambda x, y: np.stack([x[r].T @ y[r] for r in oracle.group_rows(sizes, 5)]),
                (random(False, 5, 2), random(False, 5, 3)),
            )
        if "ragged" in name:
            activation = jg.Clamp(-9, 9) if gated else "gelu"
            options = {"activation": activation, "group_offset": 1, "transpose_b": gated}
            plain = oracle.transposed if gated else lambda w: w
            return (
                lambda x, w, bias: self.ragged_dot(x, w, sizes, bias=bias, **options),
                lambda x, w, bias: oracle.ragged_dot(x, plain(w), sizes, bias, activation, 1)[0],
                (random(False, 5, 2), random(gated, 3, 2, 2), random(gated, 3, 2)),
            )
        ids = np.array([[2, 0], [-1, 2], [0, 0]])
        weights = (random(gated, 3, 2, 2), random(False, 3, 2, 2), random(False, 3, 2))
        return (
            lambda x, w, v, p, b, c: self.moe(x, w, v, ids, p, b_in=b, b_out=c),
            lambda x, w, v, p, b, c: oracle.moe(x, w, v, ids, p, b, c),
            (random(False, 3, 2), *weights, random(gated, 3, 2), random(False, 3, 2)),
        )

    def losses(self, name):
        ours, theirs, args = self.case(name)
        return (
            lambda *args: jnp.sin(ours(*args)).sum(),
            lambda *args: np.sin(theirs(*args)).sum(),
            args,
        )

    @on(backends.ALL, backends.ONE_OF_EACH)
    def test_jacobians(self, backend, name):
        self.use(backend)
        ours, theirs, args = self.case(name)
        expected = oracle.jacobian(theirs, args)
        for transform in (jax.jacfwd, jax.jacrev):
            assert_close(self.run_natively(transform(ours, range(len(args))), *args), expected)

    @on(backends.ONE_OF_EACH)
    def test_grad_of_each_argument_alone(self, backend, name):
        self.use(backend)
        ours, theirs, args = self.losses(name)
        leaves, tree = jax.tree.flatten(args)

        def grads(*leaves):
            flat = lambda *leaves: ours(*tree.unflatten(leaves))  # noqa: E731
            return [jax.grad(flat, i)(*leaves) for i in range(len(leaves))]

        assert_close(self.run_natively(grads, *leaves), oracle.jacobian(theirs, args))

    @parameterized.parameters(*CASES, "ragged", "moe")
    def test_eager_grad_and_jvp(self, name):
        self.use("cpu")
        ours, theirs, args = self.losses(name)
        assert_close(jax.grad(ours, range(len(args)))(*args), oracle.jacobian(theirs, args))
        v = like(args, Random(1))
        assert_close(jax.jvp(ours, args, v), (theirs(*args), oracle.derivative(theirs, args, v)))

    @on(backends.ONE_OF_EACH)
    def test_second_derivatives(self, backend, name):
        self.use(backend)
        ours, theirs, args = self.losses(name)
        u, v = like(args, Random(1)), like(args, Random(2))
        expected = oracle.derivative(lambda *a: oracle.derivative(theirs, a, u), args, v, 1e-3)
        grad = jax.grad(lambda args: ours(*args))

        def along_u(args):
            return jax.jvp(ours, args, u)[1]

        def all_orders(args):
            return [
                dot(jax.grad(lambda args: dot(grad(args), u))(args), v),
                dot(jax.jvp(grad, (args,), (u,))[1], v),
                dot(jax.grad(along_u)(args), v),
                jax.jvp(along_u, (args,), (v,))[1],
            ]

        assert_close(self.run_natively(all_orders, args), [expected] * 4, 1e-4)

    @parameterized.product(
        backend=backends.ONE_OF_EACH, name=("gelu", "gated", "mlp", "dact", "ragged", "ragged_k")
    )
    def test_vmap_over_every_subset(self, backend, name):
        self.use(backend)
        ours, theirs, args = self.case(name)
        random, leaves = Random(1), jax.tree.leaves(args)
        subsets = list(itertools.product((False, True), repeat=len(leaves)))[1:]
        all_axes = [
            [
                (i + j) % (x.ndim + 1) if on else None
                for j, (x, on) in enumerate(zip(leaves, subset, strict=True))
            ]
            for i, subset in enumerate(subsets)
        ]
        all_args = [mapped(args, in_axes, random) for in_axes in all_axes]

        def every_subset(all_args):
            return [
                vmap_leaves(ours, args, ax)(*a) for ax, a in zip(all_axes, all_args, strict=True)
            ]

        expected = [numpy_vmap(theirs, a, ax) for ax, a in zip(all_axes, all_args, strict=True)]
        assert_close(self.run_natively(every_subset, all_args), expected)

    @on(("cpu", "host-nothing", "host-everything", "cuda"))
    def test_random_stacks_of_transformations(self, backend, name):
        self.use(backend)
        ours, theirs, plain_args = self.losses(name)

        @examples(4)
        @hypothesis.given(st.randoms(use_true_random=True))
        def check(choose):
            random, args = Random(choose.getrandbits(32)), plain_args
            layers = []
            for size in (2, 3):
                leaves = jax.tree.leaves(args)
                in_axes = [choose.choice([None, choose.randint(0, x.ndim)]) for x in leaves]
                in_axes[choose.randrange(len(leaves))] = 0
                layers.append(in_axes)
                args = mapped(args, in_axes, random, size)

            def stack(fn, vmap):
                for in_axes in layers:
                    fn = vmap(fn, in_axes)
                return fn

            def with_jax(fn, in_axes):
                return vmap_leaves(choose.choice(WRAPPERS)(fn), args, in_axes)

            def with_numpy(fn, in_axes):
                return lambda *args: numpy_vmap(fn, args, in_axes)

            v, w = like(args, random), like(plain_args, random)

            def both(*args):
                outside = jax.grad(lambda args: stack(ours, with_jax)(*args).sum())(args)
                inside = stack(lambda *a: dot(jax.grad(lambda a: ours(*a))(a), w), with_jax)(*args)
                return dot(outside, v), inside

            expected = (
                oracle.derivative(lambda *a: stack(theirs, with_numpy)(*a).sum(), args, v),
                stack(lambda *a: oracle.derivative(theirs, a, w), with_numpy)(*args),
            )
            assert_close(self.run_natively(both, *args), expected, 2e-4)

        check()

    @parameterized.product(
        backend=backends.ONE_OF_EACH,
        policy=(None, jax.checkpoint_policies.nothing_saveable, jg.gemms_saveable),
    )
    def test_scan_and_checkpoint(self, backend, policy):
        self.use(backend)
        random = functools.partial(Random(), scale=0.5)
        args = (random(3, 2), (random(2, 2, 4), random(2, 4), random(2, 4, 2), random(2, 2)))

        def ours(x, layers):
            def layer(x, weights):
                return self.mlp(x, *weights, residual=x), None

            step = jax.checkpoint(layer, policy=policy) if policy else layer
            return jax.lax.scan(step, x, layers)[0].sum()

        def theirs(x, layers):
            for weights in zip(*layers, strict=True):
                x = oracle.mlp(x, *weights, residual=x)
            return x.sum()

        assert_close(
            self.run_natively(jax.grad(ours, (0, 1)), *args), oracle.jacobian(theirs, args)
        )

    def test_gemms_saveable_spares_the_recomputation(self):
        def count(policy):
            layer = jax.checkpoint(lambda x, w: jnp.sin(jg.matmul(x, w)).sum(), policy=policy)
            return len(jg.explain(jax.value_and_grad(layer, (0, 1)), *[jnp.ones((4, 4))] * 2))

        self.assertEqual(count(jax.checkpoint_policies.dots_saveable), 4)
        self.assertEqual(count(jg.gemms_saveable), 3)

    @parameterized.parameters(*backends.ONE_OF_EACH)
    def test_a_pullback_can_be_transposed_again(self, backend):
        self.use(backend)
        ours, theirs, args = self.case("mlp")
        v = like(args, Random(1))

        def push(args):
            y, pull = jax.vjp(ours, *args)
            return jax.linear_transpose(pull, y)(v)[0]

        assert_close(self.run_natively(push, args), oracle.derivative(theirs, args, v))

    @parameterized.product(backend=backends.ALL, transpose_b=(False, True), dtype=oracle.DTYPES)
    def test_linear_gradients_meet_the_contract(self, backend, transpose_b, dtype):
        self.use(backend)
        random = functools.partial(Random(), dtype=dtype)
        for rows, bias_dtype, out_dtype in (
            (530, dtype, dtype),
            (3, "float32", "float32"),
            (0, dtype, dtype),
        ):
            x, w = random(rows, 21), random(21, 70)
            bias, ct = random(70, dtype=bias_dtype), random(rows, 70, dtype=out_dtype)
            layer = functools.partial(
                self.matmul, transpose_b=transpose_b, preferred_element_type=out_dtype
            )
            dx, dw, dbias = jax.vjp(layer, x, w.T.copy() if transpose_b else w, bias)[1](ct)
            oracle.assert_accurate(dx, oracle.matmul(ct, w.T), dtype)
            oracle.assert_accurate(dw.T if transpose_b else dw, oracle.matmul(x.T, ct), dtype)
            oracle.assert_accurate(dbias, oracle.matmul(np.ones(rows), ct), bias_dtype)

    @parameterized.product(backend=(*backends.CPU, "cuda"), transpose_b=(False, True))
    def test_large_broadcast_gradients_meet_the_contract(self, backend, transpose_b):
        self.use(backend)
        random = Random()
        x, w, bias, ct = (
            random(3, 1, 250, 200),
            random(1, 2, 200, 300),
            random(300),
            random(3, 2, 250, 300),
        )
        layer = functools.partial(self.matmul, transpose_b=transpose_b)
        stored = oracle.transposed if transpose_b else lambda w: w
        dx, dw, dbias = jax.vjp(layer, x, stored(w), bias)[1](ct)
        for found, pair, axes in (
            (dx[:, 0], oracle.matmul(ct, oracle.transposed(w)), 1),
            (stored(dw)[0], oracle.matmul(oracle.transposed(x), ct), 0),
            (dbias, oracle.matmul(np.ones(250), ct), (0, 1)),
        ):
            oracle.assert_accurate(found, [part.sum(axes) for part in pair])

    @parameterized.product(backend=backends.ONE_OF_EACH, bias_dtype=("bfloat16", "float32"))
    def test_mlp_gradients_in_bfloat16(self, backend, bias_dtype):
        self.use(backend)
        random = functools.partial(Random(), dtype="bfloat16", scale=0.5)
        args = (random(6, 2), random(2, 8), random(8, dtype=bias_dtype), random(8, 2), random(2))
        found = jax.grad(lambda args: self.mlp(*args).astype("float32").sum())(args)
        self.assertEqual([g.dtype for g in found], [a.dtype for a in args])
        assert_close(found, oracle.jacobian(lambda *a: oracle.mlp(*a).sum(), args), 2**-6)

    @parameterized.parameters("relu", jg.Clamp(0, 2))
    def test_the_derivative_at_a_kink_is_zero(self, activation):
        z, one = jnp.array([[0.0, 1.0, 2.0]]), jnp.ones((1, 1))
        expected = [[0, 1, activation == "relu"]]
        for fn in (
            lambda z: jg.matmul(one, z, activation=activation),
            lambda z: jg.mlp(one, z, None, jnp.ones((3, 1)), None, activation=activation),
        ):
            self.assertEqual(jax.grad(lambda z, fn=fn: fn(z).sum())(z).tolist(), expected)

    def test_vmap_never_broadcasts_an_unmapped_weight(self):
        x, w = jnp.ones((16, 2, 256)), jnp.ones((256, 256))
        for in_axes in (0, 1):
            compiled = jax.jit(jax.vmap(jg.matmul, (in_axes, None))).lower(x, w).compile()
            if jax.default_backend() == "cpu":
                self.assertLessEqual(compiled.memory_analysis().temp_size_in_bytes, x.nbytes)
            (gemm,) = jg.explain(jax.vmap(jg.matmul, (in_axes, None)), x, w)
            self.assertEndsWith(gemm.operands, "f32[256,256]")

    def test_an_activation_may_close_over_a_traced_value(self):
        def fn(scale):
            return jg.matmul(jnp.ones(2), jnp.ones(2), activation=lambda z: z * scale)

        self.assertEqual(jax.jit(jax.grad(fn))(3.0), 2)
