"""Runs one peer on single products, in a process of its own."""

import functools
import sys
import time
from multiprocessing.connection import Connection
from typing import cast

from benchmarks import gpu
from benchmarks.cases import Array, Case, Run, Tensor, comparable, sample
from benchmarks.peers import prepare
from benchmarks.process import NoAnswerError, Process

_QUEUED = {"cpu": 1, "cuda": gpu.QUEUED}

# The seconds after which a peer is taken to hang. On a CPU, one may be downloading a model.
_PATIENCE = {"cpu": None, "cuda": 90}


def _wait(results: list[Tensor] | None) -> None:
    for result in results or ():
        if hasattr(result, "block_until_ready"):
            result.block_until_ready()
        elif getattr(result, "is_cuda", False):
            sys.modules["torch"].cuda.synchronize()


def _to_numpy(result: Tensor) -> Array:
    if hasattr(result, "detach"):
        result = (result.float() if result.itemsize < 4 else result).detach().cpu()
    return comparable(result)


def take_turn(run: Run, seconds: float, queued: int) -> list[float]:
    """Starts `queued` calls at a time for so many seconds, and gives the time of one in each."""
    _wait(run())  # Wakes the threads and refills the caches.
    times: list[float] = []
    while sum(times) * queued < seconds:
        start = time.perf_counter()
        for _ in range(queued - 1):
            run()
        _wait(run())
        times.append((time.perf_counter() - start) / queued)
    return times


def _serve(name: str, device: str, connection: Connection) -> None:
    """Answers a case by preparing it, and a number of seconds by timing the last case."""
    run: Run | None = None
    while True:
        request = connection.recv()
        if not isinstance(request, Case):
            assert run is not None
            connection.send(take_turn(run, request, _QUEUED[device]))
            continue
        try:
            run = None  # Frees the last case's arrays first.
            run = prepare(name, request, device)
            results = None if run is None else run() or []
            connection.send(results and [_to_numpy(sample(result)) for result in results])
        except Exception as error:
            connection.send(f"{type(error).__name__}: {error}".splitlines()[0])


class Worker:
    """If its process crashes or hangs, it answers with that problem and starts another."""

    def __init__(self, name: str, device: str) -> None:
        self._name, self._device = name, device
        self._start()

    def _start(self) -> None:
        serve = functools.partial(_serve, self._name, self._device)
        self._process = Process(serve, _PATIENCE[self._device])

    def _ask(self, request: Case | float) -> object:
        self._process.send(request)
        try:
            return self._process.receive()
        except NoAnswerError as problem:
            self.close()
            self._start()
            return str(problem)

    def prepare(self, case: Case) -> list[Array] | str | None:
        """The case's results, an error's message, or None if the peer does not take the case."""
        return cast(list[Array] | str | None, self._ask(case))

    def time(self, seconds: float) -> list[float] | str:
        """The times of one turn, or what went wrong."""
        return cast(list[float] | str, self._ask(seconds))

    def close(self) -> None:
        self._process.close()
