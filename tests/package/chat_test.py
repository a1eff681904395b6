"""The chat example on a tiny random Llama, whose tokens are letters."""

import contextlib
import functools
import io
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import jax_gemm as jg
from tests.support.oracle import assert_close, wide
from tests.support.required import import_or_skip

nnx = import_or_skip("flax.nnx")

from examples import llama  # noqa: E402
from examples.chat import runner, terminal  # noqa: E402
from examples.chat.conversation import Conversation, Language  # noqa: E402
from examples.chat.sampling import Sampler  # noqa: E402

LETTERS = "abcdefghijklmnopqrstuvwxyz<>|., "
CONFIG = {
    "model_type": "llama",
    "vocab_size": len(LETTERS),
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "eos_token_id": len(LETTERS),  # It never comes.
}
SIZE = 2 * llama.SPAN
TEXT = np.random.default_rng(0).integers(len(LETTERS), size=SIZE).tolist()
LANGUAGE = Language(
    template=lambda messages: "".join(f"<{x['content']}>" for x in messages) + "<",
    encode=lambda text: list(map(LETTERS.index, text)),
    decode=lambda tokens: "".join(LETTERS[x] for x in tokens),
    ends=(),
)


@functools.cache
def stock():
    model, random = (
        nnx.eval_shape(lambda: llama.Llama(CONFIG, nnx.Rngs(0))),
        np.random.default_rng(1),
    )

    def drawn(x):
        values = random.normal(size=x.shape) / 6 + (x.ndim == 1)
        return jax.device_put(values.astype(x.dtype))

    return jax.tree.map(drawn, model)


@functools.cache
def fast():
    return runner.Runner(llama.stacked(jg.nnx.for_inference(stock())), jg.accelerate)


@functools.cache
def expected():
    """The logits for all of TEXT from stock Flax: layer by layer, in one call and one span."""
    with mock.patch.object(llama, "SPAN", SIZE), jax.default_matmul_precision("highest"):
        run = jax.jit(lambda model: model(model.empty_cache(SIZE), np.int32(TEXT), 0, SIZE)[0])
        return wide(run(stock()))


def conversation(most=5, language=LANGUAGE, system=None):
    return Conversation(runner.Context(fast(), SIZE), language, Sampler(), most, system)


@pytest.fixture(autouse=True, scope="module")
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


class ContextTest(parameterized.TestCase):
    def test_any_length_gives_the_stock_logits_and_compiles_nothing(self):
        want, context = expected(), runner.Context(fast(), SIZE)
        context.compile()
        # They go back and forth, over the edges of chunks and spans, and to the cache's end.
        for length in (1, 2, 65, 66, 3, 3, 256, 257, 258, 500, 512):
            with jax.no_tracing(True):
                found = context.predict(TEXT[:length])
            assert_close(found, want[length - 1], 1e-4)

    def test_another_text_leaves_no_trace(self):
        context = runner.Context(fast(), SIZE)
        context.predict(TEXT[:10] + TEXT[:10:-1])
        self.assertEqual(context.known(TEXT[:40]), 10)
        assert_close(context.predict(TEXT[:40]), expected()[39], 1e-4)

    def test_survives_an_interrupt_that_loses_the_cache(self):
        context = runner.Context(fast(), SIZE)
        context.predict(TEXT[:10])
        with (
            mock.patch.object(fast(), "step", side_effect=KeyboardInterrupt),
            self.assertRaises(KeyboardInterrupt),
        ):
            context.predict(TEXT[:20])
        assert_close(context.predict(TEXT[:20]), expected()[19], 1e-4)

    @parameterized.parameters(0, SIZE + 1)
    def test_refuses_a_text_that_does_not_fit(self, length):
        with self.assertRaisesRegex(ValueError, f"1 to {SIZE} tokens"):
            runner.Context(fast(), SIZE).predict([0] * length)


class ConversationTest(parameterized.TestCase):
    def test_a_second_turn_reads_only_what_is_new_and_equals_a_fresh_start(self):
        chat, fresh = conversation(), conversation()
        list(chat.answer("hello"))
        fresh.history = chat.history
        self.assertEqual(list(chat.answer("again")), list(fresh.answer("again")))
        self.assertEqual((chat.turn.read, fresh.turn.read), (len("x><again><"), 22))

    def test_a_full_context_forgets_the_oldest_exchanges_but_not_the_instructions(self):
        chat = conversation(system="be brief")
        for letter in "abcd":
            list(chat.answer(letter * 100))
        self.assertEqual(chat.turn.forgotten, 0)
        list(chat.answer("e" * 100))
        self.assertEqual(chat.turn.forgotten, 3)
        self.assertEqual([x["content"][0] for x in chat.history[::2]], ["d", "e"])
        self.assertEqual(chat.context.known(LANGUAGE.encode("<be brief><dd")), 12)

    def test_an_answer_stops_at_an_end_token_or_a_full_context(self):
        first = list(conversation().answer("hello"))
        chat = conversation(language=LANGUAGE._replace(ends=first[-1:]))
        self.assertEqual(list(chat.answer("hello")), first[: first.index(first[-1])])
        self.assertTrue(chat.turn.is_complete)
        chat = conversation()
        self.assertLen(list(chat.answer("a" * (SIZE - 5))), 2)
        self.assertFalse(chat.turn.is_complete)

    def test_the_terminal_goes_on_after_ctrl_c_and_a_message_that_is_too_long(self):
        chat = conversation(most=3)
        chat.sample = mock.Mock(side_effect=[0, 0, 0, 1, KeyboardInterrupt, 2, 3, 4])
        messages = ["gone", terminal.NEW, "one", "a" * SIZE, "two"]
        with (
            contextlib.redirect_stdout(io.StringIO()) as answers,
            contextlib.redirect_stderr(io.StringIO()) as remarks,
        ):
            self.assertFalse(terminal.converse(chat, messages, is_typed=True))
        self.assertEqual(answers.getvalue(), "aaa\nb\ncde\n")
        self.assertIn("larger --context", remarks.getvalue())
        self.assertEqual([x["content"] for x in chat.history], ["one", "b", "two", "cde"])


class SamplerTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"temperature": 0}, [0, 0, 1, 0]),
        ({"temperature": 1}, [1, 3, 4, 2]),
        ({"temperature": 0.5, "top_k": 9}, [1, 9, 16, 4]),
        ({"temperature": 1, "top_k": 3}, [0, 3, 4, 2]),
        ({"temperature": 1, "top_p": 0.6}, [0, 3, 4, 0]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.5}, [0, 0, 1, 0]),
    )
    def test_draws_with_the_right_odds(self, options, odds):
        sample, logits = Sampler(**options, seed=0), np.log(np.float32([1, 3, 4, 2])) + 100
        shares = np.bincount([sample(logits) for _ in range(2000)], minlength=4) / 2000
        np.testing.assert_allclose(shares, np.divide(odds, sum(odds)), atol=0.03)
        np.testing.assert_array_equal(shares == 0, np.equal(odds, 0))

    @parameterized.parameters(
        {"temperature": -1}, {"temperature": np.nan}, {"top_p": 0}, {"top_k": -1}, {"seed": -1}
    )
    def test_refuses_bad_options(self, **options):
        with self.assertRaisesRegex(ValueError, "must be"):
            Sampler(**options)


def write_checkpoint(folder):
    tokenizers, safetensors = import_or_skip("tokenizers"), import_or_skip("safetensors.numpy")
    arrays = {
        ".".join(map(str, (*path, "weight"))): np.array(x[...], np.float32)
        for (*path, _), x in nnx.to_flat_state(nnx.state(stock()))
    }
    arrays = {name: x if "embed" in name else x.T.copy() for name, x in arrays.items()}
    safetensors.save_file(arrays, folder / "model.safetensors")
    letters = tokenizers.models.BPE({x: i for i, x in enumerate(LETTERS)}, [])
    tokenizer = tokenizers.Tokenizer(letters)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}<{{ m.content }}{{ eos_token }}{% endfor %}<"
    settings = {"chat_template": template, "eos_token": ">"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(CONFIG))


class ProgramTest(parameterized.TestCase):
    def test_answers_piped_lines_and_compiles_nothing_on_its_second_start(self):
        for package in ("jinja2", "huggingface_hub"):
            import_or_skip(package)
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        write_checkpoint(folder)
        environment = os.environ | {"XDG_CACHE_HOME": str(folder), "JAX_PLATFORMS": "cpu"}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)

        def run(lines, *options):
            result = subprocess.run(
                [sys.executable, "-m", "examples.smollm", f"--model={folder}", *options],
                input=lines,
                cwd=pathlib.Path(__file__).parents[2],
                env=environment,
                capture_output=True,
                text=True,
                timeout=300,
                check=False,
            )
            self.assertEqual(result.returncode, 0, result.stderr)
            self.assertIn("tokens/s", result.stderr)
            return result.stdout, sorted((folder / "jax_gemm/examples").glob("*-cache"))

        chat = conversation()
        first, second = (LANGUAGE.decode(list(chat.answer(x))) for x in ("hello", "and then"))
        answers, programs = run("hello\n\nand then", "--tokens=5", "--temperature=0")
        self.assertEqual(answers, f"{first}\n{second}\n")
        self.assertContainsSubset(
            ("jit_read", "jit_step"), [x.name.split("-")[0] for x in programs]
        )
        single = run("", "hello", "--tokens=5", "--answer-only")
        self.assertEqual(single, (f"hello\n\n{first}\n", programs))
