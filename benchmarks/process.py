"""A process that answers requests, and is stopped whenever it is another's turn.

Idle thread pools spin, and would otherwise take the cores from the peer being timed.
"""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class NoAnswerError(Exception):
    """The process crashed, or hangs."""


class Process:
    """Runs `serve`, which answers each request that it reads from its connection."""

    def __init__(self, serve: Callable[[Connection], None], patience: float | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._patience = patience
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def _signal(self, number: int) -> None:
        assert self._process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._process.pid, number)

    def send(self, request: object) -> None:
        self._signal(signal.SIGCONT)
        with contextlib.suppress(ConnectionError):  # `receive` reports it.
            self._connection.send(request)

    def receive(self) -> Any:
        try:
            if not self._connection.poll(self._patience):
                raise NoAnswerError(f"it gave no answer in {self._patience} s")
            reply = self._connection.recv()
        except (EOFError, ConnectionError):
            raise NoAnswerError("its process crashed") from None
        self._signal(signal.SIGSTOP)
        return reply

    def close(self) -> None:
        self._process.kill()
        self._process.join()
