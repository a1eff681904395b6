"""Chats with SmolLM2, a stock Flax model that for_inference and accelerate speed up.

    pip install ".[examples]"
    python -m examples.smollm
    python -m examples.smollm --weights int8_blocks --system "Answer in one sentence."
    python -m examples.smollm --model SmolLM2-135M-Instruct-Q4_0.gguf < questions.txt
    python -m examples.smollm "Why is the sky blue?" --weights packed int8_blocks int4

It holds a conversation, with one message to each line of its input. Given a question, several
--weights or an empty pipe, it gives one answer instead, and then compares its speed and quality
with those of the stock model.
"""

import argparse
import itertools
import os
import pathlib
import sys
from collections.abc import Iterator

import jax

from examples.chat import loading, terminal
from examples.chat.comparison import compare
from examples.chat.conversation import Conversation
from examples.chat.runner import Context
from examples.chat.sampling import Sampler

DEFAULT_QUESTION = "What is a matrix, in two sentences?"
DEFAULT_CONTEXT = 2048


def _text(argument: str) -> str:
    """Bytes that are not text would stop the tokenizer."""
    return argument.encode(errors="replace").decode()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("question", nargs="?", type=_text)
    add("--model", default=loading.DEFAULT_MODEL, help="a Hugging Face name, folder or GGUF file")
    add(
        "--weights",
        nargs="+",
        choices=loading.MODES,
        help="the forms to compare, by default packed and int8; the first one answers",
    )
    add("--answer-only", action="store_true", help="do not compare with the stock model")
    add("--system", type=_text, help="instructions in place of the model's own")
    add("--tokens", type=int, help="the most in an answer: 512, or 80 for a single question")
    add("--context", type=int, help=f"the most tokens to remember: {DEFAULT_CONTEXT}")
    add("--temperature", type=float, help="0 is greedy: 0.6, or 0 for a single question")
    add("--top-k", type=int, default=40, help="draw among so many tokens, or all for 0: 40")
    add("--top-p", type=float, default=0.9, help="and among the likeliest that sum to this: 0.9")
    add("--seed", type=int, help="makes the answers repeatable")
    return parser


def _keep_compiled_programs() -> None:
    """Turns JAX's persistent cache on, in the user's cache folder unless JAX has been given one."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(home / "jax_gemm" / "examples"))
    # Packing the weights takes many programs that each compile in less than the default second.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _messages(args: argparse.Namespace) -> Iterator[str] | None:
    """Those of a conversation, or None if there is a single question."""
    if args.question is not None or len(args.weights or ()) > 1 or sys.stdin is None:
        return None
    lines = terminal.lines()
    if sys.stdin.isatty():
        return lines
    first = next(lines, None)
    return None if first is None else itertools.chain([first], lines)


def _load(parser: argparse.ArgumentParser, args: argparse.Namespace) -> loading.ChatModel:
    is_gguf = args.model.lower().endswith(".gguf") or os.path.isfile(args.model)
    if is_gguf and args.weights:
        parser.error("a GGUF file runs with the weights that it holds, and takes no --weights")
    try:
        if is_gguf:
            return loading.from_gguf(args.model)
        return loading.from_checkpoint(args.model, args.weights or ["packed", "int8"])
    except ImportError as error:
        parser.exit(1, f'{error}. Run: pip install ".[examples]"\n')
    except (OSError, ValueError) as error:
        parser.exit(1, f"Cannot load {args.model}: {error}\n")


def _conversation(
    parser: argparse.ArgumentParser, args: argparse.Namespace, is_single: bool
) -> tuple[Conversation, loading.ChatModel]:
    most, temperature = (80, 0.0) if is_single else (512, 0.6)
    most = most if args.tokens is None else args.tokens
    temperature = temperature if args.temperature is None else args.temperature
    if most < 1:
        parser.error(f"--tokens must be at least 1, not {most}")
    try:
        sampler = Sampler(temperature, args.top_k, args.top_p, args.seed)
    except ValueError as error:
        parser.error(str(error))

    model = _load(parser, args)
    longest, size = model.config["max_position_embeddings"], args.context
    if size is None:
        # A single question gets the room that it needs. Its template takes less than the rest.
        asked = len(model.language.encode(args.question or "")) + most if is_single else 0
        size = min(longest, DEFAULT_CONTEXT * (1 + (asked + 256) // DEFAULT_CONTEXT))
    if not 1 < size <= longest:
        parser.error(f"--context must be from 2 to {longest} for this model, not {size}")
    context = Context(model.answerer, size)
    return Conversation(context, model.language, sampler, most, args.system), model


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    _keep_compiled_programs()
    messages = _messages(args)
    conversation, model = _conversation(parser, args, is_single=messages is None)
    for note in model.notes:
        terminal.remark(note)
    conversation.context.compile()
    if messages is not None:
        is_typed = sys.stdin.isatty()
        return int(not terminal.converse(conversation, messages, is_typed) and not is_typed)

    question = DEFAULT_QUESTION if args.question is None else args.question
    print(question, end="\n\n", flush=True)
    if not terminal.converse(conversation, [question], is_typed=False):
        return 1
    if args.answer_only:
        return 0
    print("\nCompiling and timing each model takes a while.\n", flush=True)
    if too_far := compare(model):
        print(f"Too far from the stock model: {', '.join(too_far)}")
    return int(bool(too_far))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # The reader has left. Python would fail again when it flushes the output at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
