"""Random programs are as accurate through `accelerate` and our products as in stock JAX.

A seed decides the operations, their dtypes and shared values, the transformations around them, and
the mesh. `JAX_GEMM_TEST_SEEDS=1000` runs so many seeds, and `500:510` those from 500 to 509.
"""

import contextlib
import functools
import os
import pprint
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P

from tests.support import backends, dialects, oracle, tape
from tests.support.collectives import make_mesh

SEEDS = range(*map(int, os.environ.get("JAX_GEMM_TEST_SEEDS", "30").split(":")))

# Large enough that `accelerate` takes the products unforced.
ROWS, WIDTH = 256, 128
SHAPES = {
    "w0": (WIDTH, WIDTH),
    "w1": (WIDTH, WIDTH),
    "bias": (WIDTH,),
    "e0": (dialects.EXPERTS, WIDTH, WIDTH),
    "e1": (dialects.EXPERTS, WIDTH, WIDTH),
}
# By rank. None stands for an array that was made before `set_mesh`.
LAYOUTS = {
    1: (None, P()),
    2: (None, P(), P(None, "t"), P("t")),
    3: (None, P(), P("t"), P(None, None, "t")),
}
KINDS = ("layer", "near rows") * 2 + ("near weights", "gated", "mlp", "gemm", "attention")
KINDS += ("grouped", "moe")
TRANSFORMS = ("jit", "scan", "vmap", "vmap_weights", "shard_map", *dialects.POLICIES)

# Our error may be so many times that of stock JAX, plus this share of the exact value. The share
# pays for sums of float32 that run in another order.
FACTOR, SHARE = 2, 2.0**-20
# Otherwise XLA skips some of a program's roundings to 16 bits, and which ones is a matter of luck.
COMPILER_OPTIONS = {"xla_allow_excess_precision": False}


class Step(NamedTuple):
    kind: str
    inputs: tuple[int, int]  # Among x and the results of the earlier steps.
    weight: int
    dtype: str
    activation: str | None
    has_bias: bool
    has_residual: bool
    casts_weight: bool  # Otherwise a layer promotes its operands itself.


class Program(NamedTuple):
    dialect: type
    backend: str | None
    steps: list[Step]
    outputs: list[int]  # The values that are added up. Others may be dead.
    dtypes: dict[str, str]
    mesh: str | None
    layouts: dict[str, P | None]
    transforms: list[str]  # Innermost first.
    derivative: str | None
    accelerates_derivative: bool


def draw(seed):
    choose = random.Random(seed)
    dtypes = choose.choice((("float32",), oracle.DTYPES[:2], oracle.DTYPES[::2], oracle.DTYPES))

    def coin():
        return choose.random() < 0.5

    steps = [
        Step(
            kind=choose.choice(KINDS),
            inputs=(max(choose.choices(range(i + 1), k=2)), choose.randint(0, i)),
            weight=choose.randint(0, 1),
            dtype=choose.choice(("float32", *dtypes)),
            activation=choose.choice(tuple(dialects.ACTIVATIONS)),
            has_bias=coin(),
            has_residual=coin(),
            casts_weight=coin(),
        )
        for i in range(choose.randint(1, 3))
    ]
    mesh = choose.choice((None, None, "aa", "ee", "ee", "ea"))
    transforms = choose.sample(TRANSFORMS, choose.randint(0, 3))
    # JAX itself refuses these: it wants mapped axes split alike, and an axis cannot be used twice.
    refused = ["shard_map"] if mesh in (None, "ea") else []
    if mesh in ("ee", "ea"):
        refused += ["vmap_weights", *["shard_map"] * ("vmap" in transforms)]
    transforms = [name for name in transforms if name not in refused]
    dialect = dialects.Own if choose.random() < 0.4 else dialects.Accelerated
    accelerates_derivative = choose.random() < 0.2
    if not accelerates_derivative and (dialect is dialects.Accelerated or coin()):
        transforms.insert(choose.randint(0, len(transforms)), "accelerate")
    return Program(
        dialect=dialect,
        backend=choose.choice((None, None, "cpu", "cpu", "cpu", "xla")),
        steps=steps,
        outputs=[len(steps), *(i for i in range(1, len(steps)) if coin())],
        dtypes={name: choose.choice(dtypes[1:] + dtypes) for name in ("x", *SHAPES)},
        mesh=mesh,
        layouts={name: choose.choice(LAYOUTS[len(shape)]) for name, shape in SHAPES.items()},
        transforms=transforms,
        derivative=choose.choice((None, "grad", "grad", "grad", "jvp", "vmap of grad")),
        accelerates_derivative=accelerates_derivative,
    )


def run_step(ops, step, program, cast):
    """`cast(key, dtype)` gives a parameter or an earlier value."""
    dtype = "float32" if step.kind.startswith("near") else step.dtype
    x, other = (cast(i, dtype) for i in step.inputs)
    w, v = (f"{'e' if step.kind in ('grouped', 'moe') else 'w'}{i ^ step.weight}" for i in (0, 1))
    if step.kind == "layer" and not step.casts_weight:
        w, dtype = cast(w, program.dtypes[w]), jnp.promote_types(dtype, program.dtypes[w]).name
    else:
        w = cast(w, dtype)
    bias = cast("bias", dtype) if step.has_bias else None
    residual = cast(step.inputs[1], dtype) if step.has_residual else None
    # Which side of its kink a tiny value is rounded to is luck, and must not decide the test. So
    # relu is followed by a function that is flat at 0, or else replaced.
    smooth = "silu" if step.activation == "relu" else step.activation
    match step.kind:
        case "layer" if step.activation == "relu":
            y = ops.layer(x, w, bias, "relu")
            return y * ops.activate("tanh", y)
        case "layer":
            return ops.layer(x, w, bias, smooth, residual)
        case "gated":
            return ops.gated(x, w, cast(v, dtype), smooth) * 0.5
        case "mlp":
            return ops.mlp(x, w, bias, cast(v, dtype), smooth, residual)
        case "gemm":
            return ops.gemm(x, w, other)
        case "grouped":
            return ops.grouped(x, w, smooth)
        case "moe":
            return ops.moe(x, w, cast(v, dtype), ops.activate("tanh", other[:, :2]), smooth)
        case "attention":
            scores = ops.dot(ops.dot(x, w), other.T) * WIDTH**-0.5
            return ops.dot(ops.softmax(scores), x) * 4
        # In these two, the cotangents of the shared operand nearly cancel.
        case "near rows":
            return (ops.dot(x + ops.activate("tanh", other) * 2**-6, w) - ops.dot(x, w)) * 2**6
    return (ops.dot(x, w + ops.activate("tanh", w) * 2**-6) - ops.dot(x, w)) * 2**6


def model(ops, program):
    def block(x, params):
        values = {0: x, **params}
        cast = functools.cache(lambda key, dtype: ops.cast(values[key], dtype))
        for i, step in enumerate(program.steps, 1):
            values[i] = run_step(ops, step, program, cast)
        first, *others = (cast(i, program.dtypes["x"]) for i in program.outputs)
        return sum(others, first)

    return functools.reduce(lambda f, name: ops.transform(name, f), program.transforms, block)


def in_jax(ops, program, args, directions):
    """The directions are the tangents, and that of x is also the cotangent."""
    function = model(ops, program)

    def grad(x, params, ct):
        y, pull = jax.vjp(function, x, params)
        return y, pull(ct)

    def run(args, directions):
        (x, params), ct = args, directions[0]
        match program.derivative:
            case "grad":
                return grad(x, params, ct)
            case "jvp":
                return jax.jvp(function, args, directions)
            case "vmap of grad":
                return jax.vmap(grad, (0, None, 0))(jnp.stack([x, ct]), params, jnp.stack([ct, x]))
        return function(*args)

    def placed(x, params):
        put = {k: jax.device_put(params[k], p) for k, p in program.layouts.items() if p is not None}
        return jax.device_put(x, P("d")), params | put

    given = jax.tree.map(jnp.asarray, (args, directions))
    run = ops.accelerate(run) if program.accelerates_derivative else run
    with contextlib.ExitStack() as stack:
        if program.mesh is not None:
            stack.enter_context(jax.set_mesh(make_mesh((2, 2), "dt", program.mesh)))
            given = [placed(*pair) for pair in given]
        return jax.block_until_ready(jax.jit(run, compiler_options=COMPILER_OPTIONS)(*given))


def in_numpy(program, args, directions):
    def run(x, ct):
        nodes = jax.tree.map(lambda p, t: tape.Node(p, tangent=t), (x, args[1]), directions)
        y = model(dialects.Exact(), program)(*nodes)
        if program.derivative in (None, "jvp"):
            return (y.value, y.tangent) if program.derivative else y.value
        leaves, tree = jax.tree.flatten(nodes)
        return y.value, tree.unflatten(tape.gradients(y, ct, leaves))

    found = run(args[0], directions[0])
    if program.derivative == "vmap of grad":
        return jax.tree.map(lambda *pair: np.stack(pair), found, run(directions[0], args[0]))
    return found


def arguments(program, seed):
    normal, dtypes = oracle.Random(seed), program.dtypes
    params = {k: normal(*shape, dtype=dtypes[k], scale=WIDTH**-0.5) for k, shape in SHAPES.items()}
    return normal(ROWS, WIDTH, dtype=dtypes["x"]), params


def errors(program, config):
    """For each result: its path, its norm, and the norms of stock JAX's error and of ours."""
    given = arguments(program, 0), arguments(program, 1)
    # lax.ragged_dot has no rules for most of the others.
    is_simple = program.mesh is None and "vmap" not in f"{program.transforms} {program.derivative}"
    stock = in_jax(dialects.Stock(has_ragged_dot=is_simple), program, *given)
    ours = in_jax(program.dialect(config, is_simple), program, *given)
    assert jax.tree.map(jnp.result_type, ours) == jax.tree.map(jnp.result_type, stock)
    exact = jax.tree.leaves_with_path(in_numpy(program, *given))
    for (path, value), *found in zip(exact, *map(jax.tree.leaves, (stock, ours)), strict=True):
        assert [x.shape for x in found] == [value.shape] * 2
        differences = (oracle.wide(x) - value for x in found)
        yield jax.tree_util.keystr(path), *map(np.linalg.norm, (value, *differences))


class ComposedTest(backends.BackendTest):
    @parameterized.named_parameters((f"_{seed}", seed) for seed in SEEDS)
    def test_seed(self, seed):
        program = draw(seed)
        self.use(program.backend or "cpu", must_run=program.backend is not None)
        text = pprint.pformat(program._asdict(), sort_dicts=False)
        for path, size, stock, ours in errors(program, self.config if program.backend else None):
            # Otherwise the oracle would be wrong, and any result would pass.
            self.assertLessEqual(stock, 0.25 * size, f"stock JAX's result{path} of\n{text}")
            self.assertLessEqual(ours, FACTOR * stock + SHARE * size, f"result{path} of\n{text}")
