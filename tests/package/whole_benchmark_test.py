"""The logic of `benchmarks.whole`, on a tiny random model. No peer is built or run here."""

import dataclasses
import functools
import os
import pathlib
import tempfile

import numpy as np
from absl.testing import absltest, parameterized

from benchmarks.whole import checkpoint, contest, encoding, files, generation, tables
from benchmarks.whole.contest import OURS, Outcome, Score
from tests.support.oracle import assert_close
from tests.support.required import import_or_skip

CONFIG = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "eos_token_id": 2,
}
TEXT = generation.Text(np.int32([5, 90, 17, 3, 44]), generated=2, scored=3, words=96)


class LanguageModelTest(parameterized.TestCase):
    def setUp(self):
        for package in ("gguf", "flax"):
            import_or_skip(package)
        self.path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "tiny.gguf")
        self.once = checkpoint.at_random(CONFIG)
        self.twice = dataclasses.replace(self.once, repeats=2)

    def written(self, model, layers="BF16", head="BF16"):
        checkpoint.write_gguf(model, layers, head, self.path)
        return import_or_skip("examples.gguf_file").GgufFile(str(self.path))

    def test_the_gguf_file_holds_the_model(self):
        del self.twice.weights[checkpoint.HEAD]  # Ties the head to the table.
        model = self.written(self.twice).stock_model()
        run = import_or_skip("benchmarks.whole.flax_llama").generation(model, TEXT)
        assert_close(run.results(), checkpoint.logits(self.twice, TEXT.prompt)[[0, 1, 2, 4]], 2e-5)

    def test_the_head_and_the_table_keep_more_bits(self):
        tensors = self.written(self.twice, "Q4_0", "Q8_0").tensors
        names = ("token_embd", "output", "blk.1.ffn_up", "blk.1.ffn_norm")
        kinds = [tensors[f"{name}.weight"].tensor_type.name for name in names]
        self.assertEqual(kinds, ["Q8_0", "Q8_0", "Q4_0", "F32"])

    @parameterized.parameters(False, True)
    def test_repeated_layers_pass_as_the_deep_model_and_no_other(self, scans):
        ours = import_or_skip("benchmarks.whole.flax_llama")
        model = ours.converted(self.written(self.once).stock_model(), 2, "int8", scans=scans)
        run = ours.generation(model, TEXT)
        self.assertCountEqual(run.turn(), ["decode", "prefill"])
        deep, shallow = (
            checkpoint.logits(x, TEXT.prompt)[[0, 1, 2, 4]] for x in (self.twice, self.once)
        )
        self.assertBetween(generation.divergence(deep, 0.01, run.results()), 1e-7, 0.01)
        with self.assertRaisesRegex(ValueError, "its KL is"):
            generation.divergence(shallow, 0.01, run.results())


class QualityTest(absltest.TestCase):
    def test_the_divergence_is_that_of_the_single_steps(self):
        expected, found = np.log([[0.5, 0.5]] * 2), np.log([[0.25, 0.75], [0.5, 0.5]]) + 7
        self.assertAlmostEqual(generation.divergence(expected, 1, found), np.log(4 / 3) / 2)

    def test_a_wrong_prefill_is_refused(self):
        for last in ([9.0, 0.0], [np.nan, 0.0]):
            with self.assertRaisesRegex(ValueError, "in prefill"):
                generation.divergence(np.zeros((2, 2)), 0.1, np.array([[0.0, 0.0], last]))

    def test_every_embedding_is_checked_and_the_first_are_scored(self):
        expected, found = np.float64([[1, 0]] * 2), np.array([[0.8, 0.6], [0.6, 0.8]])
        self.assertEqual(encoding.lowest_cosine(expected, 1, 0.5, found), 0.8)
        with self.assertRaisesRegex(ValueError, "0.60000"):
            encoding.lowest_cosine(expected, 1, 0.7, found)


class Scripted:
    def __init__(self, fault):
        if fault == "start":
            raise OSError("no such model")
        self.fault, self.seconds = fault, iter([9, 1, 2])

    def results(self):
        return np.array([[0.0, 1.0] if self.fault == "results" else [1.0, 0.0]])

    def turn(self):
        if self.fault == "turn":
            os._exit(1)
        return {"row": next(self.seconds)}


class ContestTest(absltest.TestCase):
    def test_those_that_fail_are_left_out_and_the_others_get_their_medians(self):
        starters = {x: functools.partial(Scripted, x) for x in ("start", "results", "turn", "none")}
        judge = functools.partial(encoding.lowest_cosine, np.array([[1.0, 0.0]]), 1, 0.9)
        outcome = contest.hold(contest.Contest(starters, judge, rounds=3))
        self.assertEqual(
            {name: x.seconds("row") for name, x in outcome.scores.items()}, {"none": 2}
        )
        self.assertEqual(outcome.problems["start"], "OSError: no such model")
        self.assertIn("cosine", outcome.problems["results"])
        self.assertEqual(outcome.problems["turn"], "its process crashed")

    def test_a_file_that_was_cut_short_is_written_again(self):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "model")
        with self.assertRaises(ZeroDivisionError):
            files.kept(path, lambda path: path.write_text("half") / 0)
        for text in ("whole", "another"):
            files.kept(path, lambda path, text=text: path.write_text(text))
        self.assertEqual(path.read_text(), "whole")


def last_row(table):
    return [cell.strip() for cell in table.splitlines()[-1].strip("|").split("|")]


class TablesTest(absltest.TestCase):
    def test_each_phase_is_set_against_the_fastest_peer_and_a_miss_is_bold(self):
        def score(quality, decode, prefill, resident):
            return Score(quality, [{"decode": 1 / decode, "prefill": 1 / prefill}], resident)

        scores = {
            OURS: score(0.006, 120, 1400, 5e8),
            f"{OURS}, unrolled": score(0.006, 150, 700, 4e8),
            "llama.cpp": score(0.004, 100, 500, 2e8),
            "llama.cpp, no flash attention": score(0.005, 80, 1000, 3e8),
        }
        outcomes = {"SmolLM2-135M int8": Outcome(scores)}
        speeds = ["120 / 100", "1.20", "1400 / 1000", "**1.40**"]
        rest = ["**0.006 / 0.004**", "500 / 200"]
        self.assertEqual(last_row(tables.language(outcomes))[1:], speeds + rest)
        self.assertEqual(
            last_row(tables.unrolled(outcomes))[1:],
            ["150", "1.50", "**0.80**", "700", "**0.70**", "2.00"],
        )

    def test_an_encoder_has_a_ratio_for_each_shape(self):
        times = {OURS: (1e-3, 4e-3, 0.2), "ONNX Runtime": (2e-3, 3e-3, 0.2)}
        turns = {name: [dict(zip(encoding.SHAPES, x, strict=True))] for name, x in times.items()}
        outcome = Outcome({name: Score(0.999, x) for name, x in turns.items()})
        row = last_row(tables.summary({"MiniLM int8": outcome}))
        self.assertEqual(
            row[1:7], ["1.00 / 2.00", "2.00", "4.00 / 3.00", "**0.75**", "200 / 200", "1.00"]
        )

    def test_narrow_layers_are_set_against_the_widest(self):
        times = {"576^2": 0.01, "1152^2": 0.0055, "4096^2": 0.005}
        outcome = Outcome({name: Score(0, [{"row": x}]) for name, x in times.items()})
        rows = map(last_row, tables.summary({"int8 chains": outcome}).splitlines()[2:])
        self.assertEqual(
            [x[3:] for x in rows], [["13.3", "**50%**"], ["24.1", "90%"], ["26.8", "100%"]]
        )
