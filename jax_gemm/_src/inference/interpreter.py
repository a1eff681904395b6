"""Evaluates a jaxpr in which some values are packed weights.

The function was traced with a stand-in for each packed leaf, so its jaxpr is that of the floats. An
equation that reads no weight is bound as it is. One that restates a weight or selects from it gives
another `Weight`. A product becomes one of our calls, with what `accelerate` would fuse into it.
Control flow is built again around the same treatment of its bodies. Any other equation gets the
weights decoded, so the result is right whatever this trace does with them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, Var
from jax.sharding import NamedSharding

from jax_gemm._src.accelerate.dataflow import Dataflow
from jax_gemm._src.accelerate.fusion import Fusion
from jax_gemm._src.backends import notes
from jax_gemm._src.core.aliases import Atom, Aval, Equation, PyTree
from jax_gemm._src.core.axes import cast_like
from jax_gemm._src.core.config import Config
from jax_gemm._src.core.jaxprs import open_jaxpr, scan_parts, type_of
from jax_gemm._src.core.spec import GemmSpec, Operands
from jax_gemm._src.inference import bodies, products, views
from jax_gemm._src.inference.weight import Weight
from jax_gemm._src.loss.head import head_p
from jax_gemm._src.ops import cross_entropy

Value = jax.Array | Weight

# It stands for the weight with this number while the function is traced, and never runs.
stand_in_p = Primitive("jax_gemm_packed_leaf")
stand_in_p.def_abstract_eval(lambda *, number, aval: aval)


def _conformed(x: jax.Array, aval: Aval) -> jax.Array:
    """Inside a shard_map, it also varies over the mesh axes that the floats' result would."""
    missing = aval.manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
    x = cast_like(x, aval)
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x


def _array(value: Value, atom: Atom, reader: str) -> jax.Array:
    if not isinstance(value, Weight):
        return value
    floats = _conformed(value.decoded(type_of(atom)), type_of(atom))
    return notes.on_leaf(floats, value.path, f"it is packed, but decoded for {reader}")


def _arrays(values: Sequence[Value], atoms: Sequence[Atom], reader: str) -> list[jax.Array]:
    return [_array(value, atom, reader) for value, atom in zip(values, atoms, strict=True)]


def _bind(equation: Equation, operands: Sequence[Value]) -> list[jax.Array]:
    primitive = equation.primitive
    arrays = _arrays(operands, equation.invars, primitive.name)
    results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def _constrained(value: Value, sharding: object) -> Value:
    """Applies one of the `in_shardings` or `out_shardings` of a `jit` that is inlined."""
    if not isinstance(sharding, NamedSharding):
        return value
    is_constraint = not sharding.mesh.explicit_axes
    if isinstance(value, Weight):
        return value.placed(sharding, is_constraint=is_constraint)
    place = lax.with_sharding_constraint if is_constraint else jax.sharding.reshard
    return cast(jax.Array, place(value, sharding))


def _restate(equation: Equation, weight: Weight) -> Weight | None:
    if (view := views.restated(equation, weight.view)) is None:
        return None
    name, weight = equation.primitive.name, weight.viewed(view)
    if name == "sharding_constraint":
        return cast(Weight, _constrained(weight, equation.params["sharding"]))
    if name in views.PLACEMENTS:
        return weight.placed(type_of(equation.outvars[0]).sharding, is_constraint=False)
    return weight


def _select(equation: Equation, weight: Weight, others: Sequence[Any]) -> list[Value] | None:
    if (found := views.selection(equation, weight.view)) is None:
        return None
    if found.fill is None and (stacked := weight.stacked_along(found.picked)) is not None:
        return [stacked.at(found, index) for index in found.indices(others)]
    if not weight.has_rows(found.picked):
        return None
    aval = type_of(equation.outvars[0])
    return [_conformed(weight.rows(found, index, aval), aval) for index in found.indices(others)]


@dataclasses.dataclass(frozen=True)
class Interpreter:
    weights: Sequence[Weight]  # By the number of their stand-ins.
    config: Config

    def values(self, jaxpr: Jaxpr | ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
        return _Frame(self, jaxpr, arguments).run()

    def arrays(self, jaxpr: Jaxpr | ClosedJaxpr, arguments: Sequence[Value]) -> list[jax.Array]:
        return _arrays(self.values(jaxpr, arguments), open_jaxpr(jaxpr).outvars, "a result")

    def enter(self, equation: Equation, operands: list[Value]) -> Sequence[Value] | None:
        """The results of an equation with bodies, or None for any other."""
        name, inside = equation.primitive.name, bodies.bodies_of(equation)
        if not inside:
            return None
        if name in bodies.CALLS:
            return self._call(equation, inside[0], operands)
        if name in bodies.CUSTOM_DERIVATIVES:
            return self._custom_derivative(equation, inside[0], operands)
        if name == "cond":
            branches = [lambda x=x: self.arrays(x.jaxpr, operands[1:]) for x in inside]
            return list(lax.switch(operands[0], branches))
        return (self._scan if name == "scan" else self._while)(equation, inside, operands)

    def _call(self, equation: Equation, body: bodies.Body, operands: list[Value]) -> list[Value]:
        params = equation.params
        if "prevent_cse" in params:
            options = {
                "policy": params["policy"],
                "prevent_cse": params["prevent_cse"] is not False,
            }
            return list(jax.checkpoint(lambda x: self.values(body.jaxpr, x), **options)(operands))
        if "in_shardings" not in params:
            return self.values(body.jaxpr, operands)
        results = self.values(body.jaxpr, list(map(_constrained, operands, params["in_shardings"])))
        return list(map(_constrained, results, params["out_shardings"]))

    def _custom_derivative(
        self, equation: Equation, body: bodies.Body, operands: list[Value]
    ) -> list[jax.Array]:
        """The value comes from the packed weights. The caller's rule gets them decoded."""
        leaves, tree = jax.tree.flatten(operands)

        @jax.custom_jvp
        def call(*leaves: jax.Array) -> list[jax.Array]:
            return self.arrays(body.jaxpr, jax.tree.unflatten(tree, leaves))

        def rule(primals: Sequence[jax.Array], tangents: Sequence[PyTree]) -> PyTree:
            moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}

            def original(given: dict[int, jax.Array]) -> list[jax.Array]:
                leaves = [given.get(i, x) for i, x in enumerate(primals)]
                return _bind(equation, jax.tree.unflatten(tree, leaves))

            _, slopes = jax.jvp(original, [{i: primals[i] for i in moving}], [moving])
            return call(*primals), slopes

        call.defjvp(rule, symbolic_zeros=True)
        return call(*leaves)

    def _scan(
        self, equation: Equation, inside: list[bodies.Body], operands: list[Value]
    ) -> list[jax.Array]:
        parts, params = scan_parts(equation), equation.params

        def layers(i: int) -> Value:
            value = operands[i]
            if isinstance(value, Weight) and (stacked := value.stacked_along(value.view.axes[0])):
                return stacked.viewed(value.view._replace(axes=value.view.axes[1:]))
            return _array(value, equation.invars[i], "scan")

        constants, stacks = [operands[i] for i in parts.constants], list(map(layers, parts.stacked))

        def step(carry: list[jax.Array], slices: tuple[jax.Array, list[Any]]) -> PyTree:
            index, layer = slices
            layer = [
                x.with_scales_of(stack, index) if isinstance(stack, Weight) else x
                for x, stack in zip(layer, stacks, strict=True)
            ]
            results = self.arrays(inside[0].jaxpr, [*constants, *carry, *layer])
            return results[: len(carry)], results[len(carry) :]

        carry = [_array(operands[i], equation.invars[i], "scan") for i in parts.carry]
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(step, carry, (jnp.arange(params["length"]), stacks), **options)
        return [*carry, *stacked]

    def _while(
        self, equation: Equation, inside: list[bodies.Body], operands: list[Value]
    ) -> list[jax.Array]:
        def run(body: bodies.Body, carry: list[jax.Array]) -> list[jax.Array]:
            constants = [operands[i] for i in body.operands if i is not None]
            return self.arrays(body.jaxpr, [*constants, *carry])

        def goes_on(carry: list[jax.Array]) -> jax.Array:
            return jnp.asarray(run(inside[0], carry)[0])

        def step(carry: list[jax.Array]) -> list[jax.Array]:
            new = run(inside[1], carry)
            if type_of(open_jaxpr(inside[0].jaxpr).outvars[0]).ndim == 0:
                return new
            # Under a vmap inside the function, each entry of the batch stops by itself.
            active = goes_on(carry)
            masks = (lax.broadcast_in_dim(active, x.shape, range(active.ndim)) for x in new)
            return list(map(lax.select, masks, new, carry))

        start = len(operands) - len(equation.outvars)
        carry = _arrays(operands[start:], equation.invars[start:], "while")
        return lax.while_loop(lambda carry: goes_on(carry).any(), step, carry)


class _Frame:
    """One evaluation of one jaxpr."""

    def __init__(
        self, interpreter: Interpreter, given: Jaxpr | ClosedJaxpr, arguments: Sequence[Value]
    ) -> None:
        self._interpreter, jaxpr = interpreter, open_jaxpr(given)
        self._flow = Dataflow(jaxpr)
        self._known: dict[Var, Value] = dict(zip(jaxpr.invars, arguments, strict=True))
        self._known.update(zip(jaxpr.constvars, getattr(given, "consts", ()), strict=True))
        # A fused call runs in the place of the last equation that it takes in.
        self._fused: dict[int, Callable[[], list[jax.Array]]] = {}

    def _read(self, atoms: Sequence[Atom]) -> list[Any]:
        return [x.val if isinstance(x, Literal) else self._known[x] for x in atoms]

    def run(self) -> list[Value]:
        for index, equation in enumerate(self._flow.equations):
            source = equation.source_info
            scopes = source_info_util.current_name_stack() + source.name_stack
            context = source_info_util.user_context(source.traceback, name_stack=scopes)
            with context, equation.ctx.manager:
                results = None if index in self._flow.closed else self._step(index)
                if index in self._fused:
                    results = self._fused.pop(index)()
            if results is not None:
                self._known.update(zip(equation.outvars, results, strict=True))
        return self._read(self._flow.results)

    def _step(self, index: int) -> Sequence[Value] | None:
        """An equation's results, or None if they are left to a fused call."""
        equation = self._flow.equations[index]
        if equation.primitive is stand_in_p:
            return [self._interpreter.weights[equation.params["number"]]]
        operands = self._read(equation.invars)
        is_weight = [isinstance(x, Weight) for x in operands]
        if not any(is_weight):
            return _bind(equation, operands)
        if is_weight[0]:
            if (restated := _restate(equation, operands[0])) is not None:
                return [restated]
            if (selected := _select(equation, operands[0], operands[1:])) is not None:
                return selected
        if (results := self._interpreter.enter(equation, operands)) is not None:
            return results
        product = products.product_of(equation, is_weight)
        if product is not None and all(is_weight[i] for i in product.w_positions):
            call = products.Call(product, [operands[i] for i in product.w_positions])
            if equation.primitive is head_p:
                if call.is_possible and call.is_one_matrix:
                    x, w, *others = operands
                    arrays = _arrays(
                        [x, *others], equation.invars[:1] + equation.invars[2:], "a head"
                    )
                    return cross_entropy.on_packed(equation.params["head"], w.packed, *arrays)
            elif call.is_possible and self._plan(index, product, call):
                return None
        return _bind(equation, operands)

    def _plan(self, index: int, product: products.Product, call: products.Call) -> bool:
        """Arranges for the call to run, and says whether it can."""
        equation, config = self._flow.equations[index], self._interpreter.config
        absorbed, preparations = [index], []
        if equation.primitive in products.OUR_CALLS:
            spec: GemmSpec = equation.params["spec"]
            if spec.fused and not call.has_epilogue:
                return False
            atoms = spec.operands(products.operands_of(equation))
            spec = spec if config == Config() else spec.replace(config=config)
        else:
            fusion = Fusion(self._flow, index, config)
            spec, atoms = fusion.spec.product(out=product.out), Operands((), ())
            if call.has_epilogue:
                spec, atoms = fusion.spec, fusion.spec.operands(fusion.operands)
                absorbed, preparations = fusion.absorbed, fusion.preparations

        def read(atoms: Sequence[Atom]) -> tuple[jax.Array, ...]:
            return tuple(_arrays(self._read(atoms), atoms, equation.primitive.name))

        def run() -> list[jax.Array]:
            for step in preparations:
                self._known[step.outvars[0]] = _bind(step, self._read(step.invars))[0]
            (x,) = read([equation.invars[product.x_position]])
            if equation.primitive.name == products.CONVOLUTION:
                x = products.sampled(equation, x)
            bias, residual, groups = map(read, (atoms.bias, atoms.residual, atoms.groups))
            others = Operands((), (), bias=bias, residual=residual, groups=groups)
            aval = type_of(self._flow.equations[absorbed[-1]].outvars[0])
            return [_conformed(call(spec, x, others, aval), aval)]

        self._flow.closed.update(absorbed)
        self._fused[absorbed[-1]] = run
        return True
