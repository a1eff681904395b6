"""Checks and times the contenders of one case, each in a process of its own."""

import contextlib
import dataclasses
import functools
import pathlib
import statistics
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Protocol

from benchmarks.cases import Array
from benchmarks.process import NoAnswerError, Process
from benchmarks.whole import memory

OURS = "jax_gemm"
_TURN_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Options:
    cache: pathlib.Path  # The folder for the peers' builds and model files.
    all_settings: bool  # Whether the peers also run with the settings that are usually slower.


class Contender(Protocol):
    def results(self) -> Array:
        """Checked before any turn, and computed by the code that a turn runs."""

    def turn(self) -> dict[str, float]:
        """The seconds that each phase took."""


@dataclasses.dataclass
class Contest:
    # Each is pickled, and called in the contender's process.
    starters: Mapping[str, Callable[[], Contender]]
    # The quality of a contender's results. Raises `ValueError` if they are wrong.
    judge: Callable[[Array], float]
    rounds: int


@dataclasses.dataclass
class Score:
    quality: float
    turns: list[dict[str, float]] = dataclasses.field(default_factory=list)
    # Of the whole process, in bytes, after its last turn and at its greatest.
    resident: int = 0
    peak: int = 0

    def seconds(self, phase: str) -> float:
        return statistics.median(turn[phase] for turn in self.turns)


@dataclasses.dataclass
class Outcome:
    scores: dict[str, Score] = dataclasses.field(default_factory=dict)
    problems: dict[str, str] = dataclasses.field(default_factory=dict)


def median_seconds(run: Callable[[], object]) -> float:
    """Of the calls that fit in a short turn."""
    run()  # Wakes the threads and refills the caches.
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _serve(start: Callable[[], Contender], connection: Connection) -> None:
    """Answers once it is ready, then with its results, then with turns. A string is a problem."""
    try:
        connection.recv()
        contender = start()
        connection.send(None)
        connection.recv()
        loading = memory.peak()
        connection.send(contender.results())
        memory.start_afresh()  # The results are large, and no part of the contender's work.
        while True:
            connection.recv()
            connection.send((contender.turn(), memory.resident(), max(loading, memory.peak())))
    except Exception as error:
        connection.send(f"{type(error).__name__}: {error}".splitlines()[0])


def _answer(process: Process) -> Any:
    if isinstance(reply := process.receive(), str):
        raise NoAnswerError(reply)
    return reply


def _compete(processes: dict[str, Process], contest: Contest, outcome: Outcome) -> None:
    for name in [name for name in processes if name not in outcome.problems]:
        processes[name].send("results")
        try:
            outcome.scores[name] = Score(contest.judge(_answer(processes[name])))
        except (NoAnswerError, ValueError) as problem:
            outcome.problems[name] = str(problem)
    for done in range(contest.rounds):
        playing = list(outcome.scores)
        first = done % max(len(playing), 1)
        for name in playing[first:] + playing[:first]:
            score = outcome.scores[name]
            processes[name].send("turn")
            try:
                turn, score.resident, score.peak = _answer(processes[name])
                score.turns.append(turn)
            except NoAnswerError as problem:
                outcome.problems[name] = str(problem)
                del outcome.scores[name]


def hold(contest: Contest) -> Outcome:
    """All get ready at once. Then they give their results, and take turns, one at a time."""
    outcome, processes = Outcome(), {}
    with contextlib.ExitStack() as stack:
        for name, start in contest.starters.items():
            process = Process(functools.partial(_serve, start))
            processes[name] = stack.enter_context(contextlib.closing(process))
            process.send("start")
        for name, process in processes.items():
            try:
                _answer(process)
            except NoAnswerError as problem:
                outcome.problems[name] = str(problem)
        _compete(processes, contest, outcome)
    return outcome
