"""Holds the messages of a conversation, fits them into the context, and generates the answers."""

import dataclasses
import time
from collections.abc import Callable, Collection, Generator
from typing import NamedTuple, TypedDict

from examples.chat.runner import Context
from examples.chat.sampling import Sampler


class Message(TypedDict):
    role: str
    content: str


class Language(NamedTuple):
    """How messages become a model's tokens, and its tokens an answer."""

    template: Callable[[list[Message]], str]
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    ends: Collection[int]  # The tokens that end an answer.

    def prompt(self, messages: list[Message]) -> list[int]:
        return self.encode(self.template(messages))


@dataclasses.dataclass
class Turn:
    """What it took to give one answer."""

    forgotten: int = 0  # How many earlier exchanges had to make room.
    read: int = 0  # The tokens of the prompt that were not in the cache.
    # For each token that was chosen, the end too. The first includes reading the prompt.
    seconds: list[float] = dataclasses.field(default_factory=list)
    is_complete: bool = False  # Whether the model itself ended the answer.


class Conversation:
    """An answer has at most `most` tokens. `system` replaces the template's own instructions."""

    def __init__(
        self,
        context: Context,
        language: Language,
        sample: Sampler,
        most: int,
        system: str | None = None,
    ) -> None:
        self.context, self.language, self.sample, self.most = context, language, sample, most
        self.opening = [] if system is None else [Message(role="system", content=system)]
        self.history: list[Message] = []  # Questions and answers, in pairs.
        self.turn = Turn()

    def _fitted(self, question: Message) -> tuple[list[Message], list[int]]:
        """The history that can stay, and the prompt with it."""
        size, history = self.context.size, self.history
        prompt = self.language.prompt([*self.opening, *history, question])
        if len(prompt) + min(self.most, size // 4) > size:
            # Forgetting moves all that stays, which must be read again. So it makes ample room.
            while history and len(prompt) > size // 2:
                history = history[2:]
                prompt = self.language.prompt([*self.opening, *history, question])
        if len(prompt) >= size:
            raise ValueError(
                f"the message takes {len(prompt)} tokens, which leaves no room for an answer in a "
                f"context of {size}. Shorten it, or pass a larger --context"
            )
        return history, prompt

    def answer(self, text: str) -> Generator[int, None, None]:
        """Yields the answer's tokens. If it is closed early, those so far count as the answer."""
        question = Message(role="user", content=text)
        history, prompt = self._fitted(question)
        self.turn = turn = Turn(
            forgotten=(len(self.history) - len(history)) // 2,
            read=len(prompt) - self.context.known(prompt),
        )
        tokens: list[int] = []
        try:
            for _ in range(min(self.most, self.context.size - len(prompt))):
                began = time.perf_counter()
                token = self.sample(self.context.predict(prompt + tokens))
                turn.seconds.append(time.perf_counter() - began)
                if token in self.language.ends:
                    turn.is_complete = True
                    break
                tokens.append(token)
                yield token
        finally:
            answer = Message(role="assistant", content=self.language.decode(tokens))
            self.history = [*history, question, answer]
