"""The offsets of `lax.ragged_all_to_all`, which no CPU runs, through a plain model of it."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import P, lax
from jax.interpreters import mlir

import jax_gemm as jg
from jax_gemm._src.experts import exchange
from tests.support import backends, oracle
from tests.support.collectives import make_mesh
from tests.support.experts import Case, step

_is_modelled = jax.make_user_context(False)


def on_the_host(device, operands, output, starts, sizes, targets, expected_sizes):
    """What JAX documents. Each argument but `output` has those of all devices."""
    devices, result, written = len(operands), np.array(output), np.zeros(len(output), int)
    starts, sizes, targets, expected_sizes = (
        np.reshape(x, (devices, devices, -1)) for x in (starts, sizes, targets, expected_sizes)
    )
    np.testing.assert_array_equal(expected_sizes, sizes.swapaxes(0, 1))
    for sender, operand in enumerate(np.asarray(operands)):
        for start, size, target in zip(
            *(x[sender, int(device)] for x in (starts, sizes, targets)), strict=True
        ):
            assert 0 <= start <= start + size <= len(operand)
            assert 0 <= target <= target + size <= len(result)
            result[target : target + size] = operand[start : start + size]
            written[target : target + size] += 1
    assert written.max() <= 1
    return result


def modelled(operand, output, *numbers, axis_name):
    operands, *numbers = lax.all_gather((operand, *numbers), axis_name)
    like = jax.ShapeDtypeStruct(output.shape, output.dtype)
    found = jax.pure_callback(
        on_the_host, like, lax.axis_index(axis_name), operands, output, *numbers
    )
    return output + found


class ExchangeTest(backends.BackendTest):
    def use_the_model(self):
        self.use("cpu")
        self.enter_context(_is_modelled(True))
        spy = self.enter_context(mock.patch.object(lax, "ragged_all_to_all", wraps=modelled))
        self.addCleanup(spy.assert_called)

        def lower_as(form):
            rule = mlir.lower_fun(form, multiple_results=True)
            mlir.register_lowering(exchange.exchange_p, rule, platform="cpu")

        lower_as(exchange.ragged)
        self.addCleanup(lower_as, exchange.padded)

    @parameterized.parameters("drawn", "one expert", "mapped")
    def test_the_layer_on_the_ragged_collective(self, kind):
        self.use_the_model()
        case, tokens = Case.drawn((2, 16), biases=False), P(None, "e")
        if kind == "one expert":
            case.args["expert_ids"][:] = 5
        layer = functools.partial(self.moe, dispatch="all_to_all")

        def mapped(x, expert_ids, weights, **experts):
            each = jax.vmap(lambda x, ids, p: layer(x, expert_ids=ids, weights=p, **experts))
            return each(x, expert_ids, weights)

        with jax.set_mesh(make_mesh((4,), "e", "e")):
            run = functools.partial(step, mapped if kind == "mapped" else layer)
            found = jax.device_get(jax.jit(run)(case.placed(tokens, "e")))
        oracle.assert_close(found, case.expected())

    def test_slices_land_by_expert_and_then_by_sender(self):
        counts = np.random.default_rng(0).integers(0, 4, (4, 4, 3), np.int32)
        counts[1], counts[:, 2] = 0, 0
        with jax.set_mesh(make_mesh((4,), "e", "e")):
            offsets = jax.shard_map(lambda x: exchange.offsets(x, ("e",)), out_specs=P("e"))
            found = jax.jit(offsets)(jax.device_put(counts.reshape(16, 3), P("e")))
        leaving, arriving = jax.tree.map(lambda x: np.reshape(jax.device_get(x), (4, 4, 3)), found)
        for sender, receiver, g in np.ndindex(counts.shape):
            start = counts[sender, :receiver].sum() + counts[sender, receiver, :g].sum()
            target = counts[:, receiver, :g].sum() + counts[:sender, receiver, g].sum()
            size = counts[sender, receiver, g]
            self.assertEqual([x[sender, receiver, g] for x in leaving], [start, size, target])
            self.assertEqual([x[receiver, sender, g] for x in arriving], [target, size, start])

    @parameterized.parameters("cuda", "tpu")
    def test_it_lowers_to_the_ragged_collective(self, platform):
        case = Case.drawn(dtype="bfloat16", biases=False)
        # The build may have no CUDA library, and the exchange does not depend on the kernels.
        layer = functools.partial(jg.moe, dispatch="all_to_all", config=jg.Config("xla"))
        run = functools.partial(step, layer)
        with jax.set_mesh(make_mesh((4,), "e", "e")):
            traced = jax.jit(run).trace(case.placed(P("e"), "e"))
            text = traced.lower(lowering_platforms=(platform,)).as_text()
        # x twice, the results, the cotangent and dx, and the router's weights and their gradient.
        self.assertEqual(text.count("@ragged_all_to_all"), 7)
        self.assertEqual(text.count("stablehlo.all_to_all"), 2)
        self.assertNotIn("all_gather", text)

    def test_on_gpus_only_the_rows_themselves_count_as_sent(self):
        def choice(device_kind):
            device = jax.sharding.AbstractDevice(device_kind, None, device_kind)
            types = (jax.sharding.AxisType.Explicit,)
            mesh = jax.sharding.AbstractMesh((64,), ("e",), types, abstract_device=device)
            x, w, ids = (
                jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P("e")))
                for shape, dtype in (((6400, 8), "f"), ((64, 8, 8), "f"), ((6400, 2), "i"))
            )
            with jax.sharding.use_abstract_mesh(mesh):
                layer = lambda x, w, ids: jg.moe(x, w, w, ids, jnp.ones_like(ids))  # noqa: E731
                return jg.explain(layer, x, w, ids).dispatches[0]

        self.assertStartsWith(choice("NVIDIA H100"), "dispatch='all_to_all' among 64 devices")
        self.assertStartsWith(choice("cpu"), "dispatch='gather' among 64 devices")
