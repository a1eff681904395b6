"""Talks to the user. Answers go to the standard output, and remarks to the standard error."""

import contextlib
import importlib
import io
import sys
from collections.abc import Iterable, Iterator

from examples.chat.conversation import Conversation, Turn
from examples.language import stream

NEW = "/new"


def remark(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _summary(turn: Turn) -> str:
    parts = [f"forgot the oldest {turn.forgotten} of the exchanges"] if turn.forgotten else []
    if turn.seconds:
        parts.append(f"read {turn.read} tokens, {turn.read / turn.seconds[0]:.0f} tokens/s")
    if later := turn.seconds[1:]:
        written = len(turn.seconds) - turn.is_complete
        parts.append(f"wrote {written}, {len(later) / sum(later):.1f} tokens/s")
    if not turn.is_complete:
        parts.append("the answer was cut off")
    return f"[{'; '.join(parts)}]"


def show_answer(conversation: Conversation, text: str) -> None:
    """Prints the answer as it comes, and then its speed."""
    try:
        with contextlib.closing(conversation.answer(text)) as tokens:
            stream(tokens, conversation.language)
    except KeyboardInterrupt:
        print(flush=True)
        raise
    print(flush=True)
    remark(_summary(conversation.turn))


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # It gives `input` editing and a history.
    remark(f"Ctrl-C stops an answer, {NEW} starts a new conversation, and Ctrl-D leaves.")
    try:
        while True:
            yield input("\n> ")
    except (EOFError, KeyboardInterrupt):
        print()


def lines() -> Iterator[str]:
    """The user's messages, one to a line, from a terminal or a pipe."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    source = _typed_lines() if sys.stdin.isatty() else sys.stdin
    return filter(None, map(str.strip, source))


def converse(conversation: Conversation, messages: Iterable[str], is_typed: bool) -> bool:
    """Returns whether it took every message. Ctrl-C ends only the answer if they are typed."""
    took_all = True
    for text in messages:
        if text == NEW:
            conversation.history = []
            continue
        try:
            show_answer(conversation, text)
        except ValueError as error:
            remark(f"Cannot answer: {error}.")
            took_all = False
        except KeyboardInterrupt:
            if not is_typed:
                raise
    return took_all
