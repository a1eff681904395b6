"""A mixture-of-experts layer for tests, with its right values and gradients."""

import dataclasses
import fractions
import functools
import math

import jax
import numpy as np

from tests.support import oracle

OF_TOKENS = ("x", "expert_ids", "weights", "dy")


@dataclasses.dataclass
class Case:
    """`args` has those of `jg.moe` by name, and the result's cotangent `dy`."""

    args: dict

    @classmethod
    def drawn(
        cls, tokens=(16,), top_k=3, experts=8, widths=(8, 12, 6), dtype="float32", *, biases=True
    ):
        random, (d, h, n) = oracle.Random(), widths
        normal = functools.partial(random.maybe_gated, dtype=dtype)
        args = {
            "x": normal(False, *tokens, d),
            "w_in": normal(True, experts, d, h, scale=d**-0.5),
            "w_out": normal(False, experts, h, n, scale=h**-0.5),
            "expert_ids": random.generator.integers(-1, experts + 1, (*tokens, top_k), np.int32),
            "weights": random(*tokens, top_k),
            "dy": normal(False, *tokens, n),
        }
        if biases:
            args |= {"b_in": normal(True, experts, h), "b_out": normal(False, experts, n)}
        return cls(args)

    def but(self, **changes):
        return Case(self.args | changes)

    def in_order(self):
        names = ("x", "w_in", "w_out", "expert_ids", "weights", "b_in", "b_out")
        return list(map(self.args.get, names))

    def expected(self):
        """What `step` must return."""
        return oracle.moe(*self.in_order()), oracle.moe_gradients(self.args["dy"], *self.in_order())

    def specs(self, tokens, experts=None, hidden=None):
        """`tokens` is a whole spec, and the others name the mesh axes of one axis."""
        specs = {
            **dict.fromkeys(OF_TOKENS, tokens),
            "w_in": jax.P(experts, None, hidden),
            "b_in": jax.P(experts, hidden),
            "w_out": jax.P(experts, hidden),
            "b_out": jax.P(experts),
        }
        return {name: specs[name] for name in self.args}

    def placed(self, *layout):
        return {k: jax.device_put(self.args[k], spec) for k, spec in self.specs(*layout).items()}


def arguments_of(args):
    return {name: x for name, x in args.items() if name != "dy"}


def step(layer, args):
    """The result of `layer(**arguments)`, and all its gradients by name."""
    floats = arguments_of(args)
    ids = floats.pop("expert_ids")
    y, pull_back = jax.vjp(lambda floats: layer(**floats, expert_ids=ids), floats)
    return y, pull_back(args["dy"])[0]


def overflows(ids, experts, factor, senders, devices):
    """The rule of docs/experts.md, for tokens that are split along their first axis."""
    dropped = np.zeros((senders, ids.size // senders), bool)
    capacity = math.ceil(fractions.Fraction(str(factor)) * dropped.shape[1] / devices)
    for sender, own in enumerate(ids.reshape(dropped.shape)):
        taken = [0] * devices
        for i, expert in enumerate(own):
            if 0 <= expert < experts:
                taken[expert * devices // experts] += 1
                dropped[sender, i] = taken[expert * devices // experts] > capacity
    return dropped.reshape(ids.shape)
