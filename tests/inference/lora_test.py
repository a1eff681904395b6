"""Fine-tuning through `for_inference`: adapters stay floats, and the head stays packed."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_gemm as jg
from tests.support.inference import assert_close, inputs, is_packed, weights


def plain(p, x):
    return x @ p["w"] + 2.0 * (x @ p["a"] @ p["b"])


def with_dropout_and_a_bias(p, x):
    dropped = jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, x.shape), x / 0.9, 0)
    return (dropped @ p["a"]) @ p["b"] / 4 + (x @ p["w"] + 1)


def fused(p, x):
    return jg.matmul(x, p["w"], residual=jg.matmul(jg.matmul(x, p["a"]), p["b"]))


def weights_first(p, x):
    return jax.vmap(lambda row: p["w"].T @ row + p["b"].T @ (p["a"].T @ row))(x)


def params():
    return {"w": weights(64, 64), "a": inputs(64, 32), "b": inputs(32, 64)}


class LoraTest(parameterized.TestCase):
    @parameterized.parameters(plain, with_dropout_and_a_bias, fused, weights_first)
    def test_adapters_are_found_by_their_place(self, layer):
        given, x = params(), jnp.asarray(inputs(5, 64))
        fast, packed = jg.for_inference(layer, given, x, quantize="int4_weights")
        self.assertEqual([name for name, leaf in packed.items() if is_packed(leaf)], ["w"])
        self.assertIn("LoRA", jg.explain(fast, packed, x).unpacked["a"])

        def gradients(fn, p):
            return jax.grad(
                lambda a, b, x: jnp.sin(fn(p | {"a": a, "b": b}, x) / 9).sum(), (0, 1, 2)
            )

        args = given["a"], given["b"], x
        with jax.default_matmul_precision("highest"):
            assert_close(jax.jit(gradients(fast, packed))(*args), gradients(layer, given)(*args))

    def test_adapters_are_found_by_their_names(self):
        def model(p, x):
            return jnp.tanh(x @ p["exploration"]) @ p["LoRA_up"] @ p["q_lora"]["a"]

        w = weights(64, 64)
        given = {"exploration": w, "LoRA_up": w + 0, "q_lora": {"a": w + 0}}
        _, packed = jg.for_inference(model, given, inputs(2, 64), quantize="int8")
        self.assertEqual(
            list(map(is_packed, jax.tree.leaves(packed, is_packed))), [False, True, False]
        )

    @parameterized.parameters(
        lambda p, x: x + x @ p["a"] @ p["b"],
        lambda p, x: x @ p["w"] + jnp.tanh(x @ p["a"]) @ p["b"],
        lambda p, x: x @ p["w"] + ((x @ p["a"]) * x[:, :32]) @ p["b"],
    )
    def test_other_pairs_of_layers_are_packed(self, model):
        _, packed = jg.for_inference(model, params(), inputs(2, 64), quantize="int8")
        self.assertTrue(is_packed(packed["a"]) and is_packed(packed["b"]))

    @parameterized.parameters(True, False)
    def test_the_head_of_cross_entropy_is_read_packed(self, is_tied):
        def loss(p, shift, ids):
            x, w = p["table"][ids] + shift, p["table"] if is_tied else p["head"]
            return jg.cross_entropy(x, w, ids[::-1], p["bias"], transpose_b=is_tied).mean()

        given = {"table": weights(300, 64), "bias": inputs(300)}
        given |= {} if is_tied else {"head": weights(64, 300)}
        args = inputs(64), np.array([[3, 299], [0, 7]])
        fast, packed = jg.for_inference(loss, given, *args, quantize="int8_weights")
        self.assertTrue(is_packed(packed["table" if is_tied else "head"]))
        found, expected = (jax.value_and_grad(fn, 1) for fn in (fast, loss))
        self.assertTrue(all("u32" in x.operands for x in jg.explain(found, packed, *args)))
        with jax.default_matmul_precision("highest"):
            assert_close(jax.jit(found)(packed, *args), expected(given, *args))
