"""Writes a conversation in the form in which a model was trained to read it."""

from typing import NoReturn

import jinja2.sandbox

from examples.chat.conversation import Message

# For a checkpoint that has no template of its own.
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant{{ '\\n' }}"
)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    """The template is a program from a stranger, so it runs in a sandbox.

    With `needs_start`, the text begins with the `start` token even if the template omits it.
    """

    def __init__(self, source: str, start: str, end: str, needs_start: bool = False) -> None:
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        names = {"bos_token": start, "eos_token": end, "raise_exception": _refuse}
        try:
            self._template = sandbox.from_string(source, names)
        except jinja2.TemplateError as error:
            raise ValueError(f"its chat template is malformed: {error}") from error
        self._prefix = start if needs_start else ""

    def __call__(self, messages: list[Message]) -> str:
        """The text ends where the assistant's next answer begins."""
        try:
            text: str = self._template.render(messages=messages, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template fails: {error}") from error
        return self._prefix + text.removeprefix(self._prefix)
