"""What goes into docs/gpu-evidence.json, and what the docs and the library make of it."""

import os
import pathlib
import tempfile
from unittest import mock

from absl.testing import parameterized

from scripts.evidence import header, journal, merge, pages, record, tables

HASHES = {"first": "aaaa", "second": "bbbb"}
FIRST, SECOND = (record.Pass(route, 90, 130100) for route in HASHES)


def machine(**changes):
    run = {
        "gpu": "Some GPU",
        "capability": 90,
        "versions": {"JAX": "1.0"},
        "cublas": 130100,
        "date": "2030-01-01",
        "routes": {route: {"sources": digest} for route, digest in HASHES.items()},
    }
    return {"kind": "machine", "run": run | changes}


def answers(route, outcome="passed"):
    return {"kind": "answers", "route": route, "outcome": outcome, "detail": ""}


def case(name, outcome, *routes):
    return {"kind": "test", "name": name, "outcome": outcome, "routes": list(routes)}


def timing(route, rate, is_chosen):
    found = {"rate": rate, "unit": "TFLOP/s", "is_chosen": is_chosen}
    return {"kind": "timing", "route": route, "case": "cube", "timing": found}


PASSING = [machine(), answers("first"), answers("second")]


def after(*journals):
    """The record, with the journals merged one at a time."""
    runs = []
    for facts in journals:
        runs = merge.merged(runs, facts)
    return runs


class PassTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("nothing", [], [FIRST, SECOND]),
        ("a_passed_test", [case("a", "passed", "first")], [FIRST, SECOND]),
        ("a_failed_test", [case("a", "failed", "first")], [SECOND]),
        ("a_failure_on_no_route", [case("a", "failed")], [FIRST, SECOND]),
        ("a_crash", [case("a", "crashed")], []),
        ("a_lost_gpu", [case("a", "failed", "first"), case("a", "crashed")], [SECOND]),
        ("a_wrong_answer", [answers("second", "failed")], [FIRST]),
        ("no_answer", [answers("second", "not applicable")], [FIRST]),
        ("a_wrong_benchmark", [{"kind": "wrong", "route": "first", "case": "cube"}], [SECOND]),
        ("another_jax", [machine(versions={"JAX": "2"}), case("a", "failed", "first")], [SECOND]),
        ("another_cublas", [machine(cublas=1), case("a", "failed", "first")], [FIRST, SECOND]),
    )
    def test_known_answers_and_then(self, facts, expected):
        self.assertEqual(record.passes(after(PASSING + facts), HASHES), expected)

    def test_passed_tests_alone_are_no_pass(self):
        self.assertEmpty(record.passes(after([machine(), case("a", "passed", "first")]), HASHES))

    def test_a_pass_is_of_its_sources(self):
        self.assertEqual(record.passes(after(PASSING), HASHES | {"first": "cccc"}), [SECOND])

    @parameterized.parameters("failed", "crashed")
    def test_a_failure_stays_until_that_test_passes(self, outcome):
        journals = [
            [*PASSING, case("a", outcome, "first")],
            [machine(), case("b", "passed", "first")],
        ]
        self.assertNotIn(FIRST, record.passes(after(*journals), HASHES))
        runs = after(*journals, [machine(), case("a", "passed", "first")])
        self.assertEqual(record.passes(runs, HASHES), [FIRST, SECOND])

    def test_the_library_is_given_the_passes(self):
        text = header.text(after([machine(), answers("second")]), HASHES)
        self.assertIn('Sources{"first", "aaaa"}', text)
        self.assertIn('<Pass, 1> kPasses = {\n    Pass{"second", 90, 130100},\n}', text)


class MergeTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def test_commands_join_one_run_and_may_be_merged_twice(self):
        tests = [*PASSING, case("a", "passed", *HASHES), case("b", "passed", "first")]
        timings = [machine(date="2030-01-02"), timing("first", 700, True)]
        (run,) = after(tests, timings)
        self.assertEqual([route["tests_passed"] for route in run["routes"].values()], [2, 1])
        self.assertEqual(run["routes"]["first"]["timings"]["cube"]["rate"], 700)
        self.assertEqual(after(tests, timings, tests, timings), [run])

    def test_a_line_that_was_cut_off_spoils_no_other(self):
        path = self.folder / "results.jsonl"
        with mock.patch.dict(os.environ, {journal.VARIABLE: str(path)}):
            journal.add("check", name="before")
            journal.add("check", name="cut")
            path.write_bytes(path.read_bytes()[:-4])
            journal.add("check", name="after")
        self.assertEqual([fact["name"] for fact in journal.read(path)], ["before", "after"])

    def test_facts_need_a_machine(self):
        with self.assertRaisesRegex(ValueError, "which machine"):
            after([answers("first")])

    def test_a_rehearsal_cannot_be_put_on_record(self):
        rehearsal = [machine(is_rehearsal=True), answers("first")]
        self.assertEmpty(record.passes(after(rehearsal), HASHES))
        path = self.folder / "gpu-evidence.json"
        self.enter_context(mock.patch.object(record, "PATH", path))
        record.save(after(PASSING), path)
        with self.assertRaisesRegex(ValueError, "from a rehearsal"):
            record.save(after(PASSING, rehearsal), path)
        self.assertEqual(record.load(path), after(PASSING))


class DocsTest(parameterized.TestCase):
    def test_the_docs_agree_with_the_record_and_the_sources(self):
        for path, text in pages.rendered(record.load()).items():
            remedy = f"{path.name} is out of date. Run `python -m scripts.evidence.pages`."
            self.assertEqual(path.read_text("utf-8"), text, remedy)

    def test_the_record_has_only_real_runs(self):
        runs = record.load()
        self.assertNotEmpty(runs)
        self.assertFalse(any(run.get("is_rehearsal") for run in runs))

    def test_a_change_to_a_route_shows_in_its_row(self):
        runs = after([*PASSING, case("a", "passed", "first")])
        text = tables.evidence(runs, HASHES | {"second": "cccc", "third": "dddd"})
        self.assertIn("| first | Some GPU | current | passed | 1 | 0 |", text)
        self.assertIn("| second | Some GPU | earlier | passed | 0 | 0 |", text)
        self.assertIn("| third | none on record |", text)

    def test_the_newest_timings_of_a_gpu_are_shown(self):
        def model(mode, milliseconds, replayed_calls):
            found = {"xla_milliseconds": 6, "mebibytes": 100, "xla_mebibytes": 200, "calls": 9}
            found |= {"milliseconds": milliseconds, "replayed_calls": replayed_calls}
            return {"kind": "model", "name": "decode", "command_buffers": mode, "model": found}

        old = [machine(cublas=1), timing("first", 111, True), model("on", 3, 8), model("off", 4, 0)]
        new = [machine(), timing("first", 700, True), timing("second", 800, False)]
        text = tables.timings(after(old, new), HASHES)
        self.assertIn("| cube | TFLOP/s | first, 700 | second, 800 |", text)
        self.assertNotIn("111", text)
        self.assertIn("| decode | 3.00 | 6.00 | 2.00 | 1.50 | 8 of 9 | 100 | 200 |", text)

        wrong = {"kind": "model", "name": "decode", "command_buffers": "on", "problem": "wrong"}
        runs = after([machine(), model("on", 3, 8), wrong])
        self.assertNotIn("decode", tables.timings(runs, HASHES))
        self.assertIn("| decode, command buffers on | wrong |", tables.evidence(runs, HASHES))
