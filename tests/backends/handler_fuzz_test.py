"""Mutated calls: a handler must run them or return an error. .ci/full adds the sanitizers."""

import collections
import random

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jax_gemm._src.backends import native
from tests.backends import handler_test as calls
from tests.support import drawing

DTYPES = (
    *("float32", "bfloat16", "float16", "float64", "complex64", "int8", "uint8", "int16"),
    *("int32", "uint32", "float8_e4m3fn", "float8_e8m0fnu", "bool"),
)
NUMBERS = (*range(-1, 9), 15, 16, 17, 18, 19, 32, 33, 2**31 - 1, -(2**31))
SIZES = (0, 1, 2, 3, 4, 5, 16, 17, 70)
ROWS, *LEAVES = calls.EVERY_PARAMETER["operands"]
GROUPED_BLOCKS = {
    **calls.RAGGED_M,
    **calls.EVERY_PARAMETER,
    **dict.fromkeys(("b_axes", "b_params_axes"), calls.axes(3, 2, 1)),
    "operands": (ROWS, *(np.stack([x, x]) for x in LEAVES), calls.s32(1, 1)),
}
CORPUS = [
    {**calls.VALID, **changes}
    for changes in (
        *(calls.RAGGED_M, calls.RAGGED_K, calls.SUM_OF_B, calls.into((2, 4), (4, 1))) * 10,
        *(calls.scaled(calls.A, calls.f32(4), 2), calls.with_view((2, 3), (3, 1))) * 10,
        *(calls.encoded(calls.A, calls.PANELS, packed=True),) * 10,
        *({**calls.encoded(calls.A8, calls.B8), **calls.INT32_OUT},) * 10,
        *(calls.EVERY_PARAMETER, calls.with_blocks(calls.SCALES, quantize_a=True)) * 10,
        *(calls.with_blocks(calls.SCALES, words=9, b_dtype=np.int32(18)), GROUPED_BLOCKS) * 10,
        *(calls.in_fp8_blocks(), calls.over_columns(), calls.SCALED_RAGGED_K) * 10,
        *(calls.INDEXED_M, calls.INDEXED_K) * 10,
        *(changes for changes, _ in (calls.MALFORMED | calls.MALFORMED_ENCODINGS).values()),
    )
]
OPTIONAL = {
    **dict.fromkeys(("sm_count", "avg_m", "avg_n", "avg_k", "ragged_axis"), np.int32(1)),
    **dict.fromkeys(("bias_axes", "residual_axes", "z_axes", "sum_axes"), calls.axes(0, 2)),
    **dict.fromkeys(("start_axes", "a_params_axes", "b_params_axes"), calls.axes()),
    "indexed": np.int32(1),
    "autotune": True,
    "encoding": calls.ENCODING,
}
OPTIONAL_IN_ENCODING = {
    **dict.fromkeys(("b_offset", "b_outer_scale", "b_outer_offset"), False),
    **dict.fromkeys(("b_block", "b_outer_block"), np.int32(0)),
}


class Mutator(random.Random):
    def value(self, old):
        if isinstance(old, dict):
            old = OPTIONAL_IN_ENCODING | old if "b_dtype" in old else old
            name = self.choice(list(old))
            return {**old, name: self.value(old[name])}
        if isinstance(old, bool):
            return not old
        if not isinstance(old, np.ndarray):
            return np.int32(self.choice(NUMBERS)) if isinstance(old, np.int32) else old
        items = old.tolist()
        at, extremes = self.randint(0, len(items)), np.iinfo(old.dtype)
        new = self.choice((*NUMBERS, extremes.min, extremes.max))
        items[at : at + self.randrange(2)] = [new] * self.randrange(2)
        if self.random() < 0.3:
            self.shuffle(items)
        return np.array(items, old.dtype)

    def buffer(self, shape, dtype):
        numbers = NUMBERS if dtype == "int32" else range(-3, 4)
        return np.resize(self.choices(numbers, k=7), shape).astype(jnp.dtype(dtype))

    def buffers(self, old, others):
        at, like = self.randint(0, len(old)), self.choice(others or [calls.A])
        shape = self.choice((like.shape, like.shape[1:], self.choices(SIZES, k=self.randrange(4))))
        new = [self.buffer(shape, self.choice((like.dtype.name, self.choice(DTYPES))))]
        return (*old[:at], *new[: self.randrange(3)], *old[at + self.randrange(2) :])

    def everywhere(self, call):
        """One size or one dtype becomes another in all buffers, which often keeps a call valid."""
        size, dtype = {self.choice((1, 2, 3, 4, 40)): self.choice(SIZES)}, {}
        if self.random() < 0.3:
            size, dtype = {}, {self.choice(("float32", "int8", "uint8")): self.choice(DTYPES)}
        return {
            side: [
                self.buffer(
                    [size.get(n, n) for n in x.shape], dtype.get(x.dtype.name, x.dtype.name)
                )
                for x in call[side]
            ]
            for side in ("operands", "results")
        }

    def call(self):
        call = {name: x for name, x in self.choice(CORPUS).items() if x is not None}
        for _ in range(self.randint(1, 4)):
            name = self.choice([name for name in call | OPTIONAL if name != "aliases"])
            if self.random() < 0.4:
                call |= self.everywhere(call)
            elif name in ("operands", "results") or self.random() < 0.2:
                name = self.choice(("operands", "results"))
                call[name] = self.buffers(call[name], [*call["operands"], *call["results"]])
            else:
                call[name] = self.value(call.get(name, OPTIONAL.get(name)))
        return call


def types(arrays):
    return [(x.dtype.name, x.shape) for x in arrays]


class FuzzTest(calls.CallingTest):
    def is_planned(self, operands, results, aliases=None, **attributes):
        """The same validation, at a thousandth of the cost of compiling the call."""
        module = native.LIBRARIES[self.backend].module
        try:
            module.plan(attributes, types(operands), types(results), 1 << 20)
        except (ValueError, RuntimeError, TypeError):
            return False
        return True

    @parameterized.parameters(*calls.HANDLERS, "host-everything", "host-sm90")
    def test_mutated_calls(self, backend):
        self.use(backend)
        self.enter_context(jax.enable_x64())
        seed = random.randrange(2**32) if drawing.FRESH else backend
        print("seed", seed)
        mutator, outcomes = Mutator(seed), collections.Counter()
        while outcomes["ran"] < 100 * max(drawing.FRESH, 1):
            call = mutator.call()
            operands, results = types(call["operands"]), types(call["results"])
            is_unlike = any(operands[i : i + 1] != results[:1] for i in call.get("aliases", ()))
            # JAX refuses aliases between unlike buffers, and drops a call with nothing to write.
            if is_unlike or not any(x.size for x in call["results"]):
                continue
            if not self.is_planned(**call) and mutator.random() > 0.05:
                continue
            try:
                self.call(mutator.choice((0, 300, 1 << 20)), base={}, **call)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                self.assertIn("jax_gemm: ", str(error), call)
                outcomes["refused"] += 1
            else:
                self.assertTrue(self.is_planned(**call), call)
                outcomes["ran"] += 1
        self.assertGreater(outcomes["refused"], 0)
        np.testing.assert_array_equal(self.call()[0], calls.f32(2, 4) * 3)
