"""Loads a chat model from a checkpoint of Transformers or a GGUF file, in each of its forms."""

import json
import pathlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

import jax_gemm as jg
from examples import llama
from examples.chat.conversation import Language
from examples.chat.runner import Runner
from examples.language import model_file

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

    from examples.chat.template import ChatTemplate

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Path = tuple[str | int, ...]
Quantization = Literal["int8", "int8_blocks", "int8_weights", "int4", "int4_weights"] | None


def int8(path: Path) -> Quantization:
    """The head and `down_proj` keep float inputs, because a few of those dwarf the others."""
    return "int8_weights" if path[-1] in ("lm_head", "down_proj") else "int8"


def int4(path: Path) -> Quantization:
    """The head keeps 8 bits, as it does in llama.cpp's Q4_0."""
    return "int8_blocks" if "lm_head" in path else "int4"


def int4_weights(path: Path) -> Quantization:
    return "int8_weights" if "lm_head" in path else "int4_weights"


class Mode(NamedTuple):
    quantize: Quantization | Callable[[Path], Quantization]  # What to pass to for_inference.
    bound: float  # The KL divergence from the stock model that it must stay under.


MODES = {
    "packed": Mode(None, 0.001),
    "int8_blocks": Mode("int8_blocks", 0.005),
    "int8_weights": Mode("int8_weights", 0.03),
    "int8": Mode(int8, 0.1),
    "int4": Mode(int4, 0.207),  # That of llama.cpp's Q4_0.
    "int4_weights": Mode(int4_weights, 0.5),
}


class ChatModel(NamedTuple):
    config: llama.Config
    language: Language
    answerer: Runner
    # Makes all the forms to compare, the stock model first.
    forms: Callable[[], dict[str, Runner]]
    bounds: dict[str, float]  # The KL divergences from the stock model that they must stay under.
    notes: list[str]  # What the user should know of how it was loaded.


def _language(
    template: "ChatTemplate", tokenizer: "CompiledTokenizer", ends: int | list[int]
) -> Language:
    def encode(text: str) -> list[int]:
        """The template has put in the special tokens already."""
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    return Language(template, encode, tokenizer.decode, np.atleast_1d(ends).tolist())


def _optional_text(model: str, name: str) -> str | None:
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return pathlib.Path(model_file(model, name)).read_text("utf-8")
    except (EntryNotFoundError, FileNotFoundError):
        return None


def _template(model: str, notes: list[str]) -> "ChatTemplate":
    from examples.chat.template import CHATML, ChatTemplate

    settings: dict[str, Any] = json.loads(_optional_text(model, "tokenizer_config.json") or "{}")
    source = settings.get("chat_template") or _optional_text(model, "chat_template.jinja")
    if isinstance(source, list):
        source = {x["name"]: x["template"] for x in source}.get("default")
    if source is None:
        notes.append("The model has no chat template, so it gets ChatML.")
    tokens = (settings.get(name) or "" for name in ("bos_token", "eos_token"))
    start, end = (x["content"] if isinstance(x, dict) else x for x in tokens)
    return ChatTemplate(source or CHATML, start, end)


def from_checkpoint(name: str, modes: list[str]) -> ChatModel:
    """The first of the modes answers."""
    from tokenizers import Tokenizer

    notes: list[str] = []
    model, config = llama.load(name)
    tokenizer = Tokenizer.from_file(model_file(name, "tokenizer.json")).compile()
    language = _language(_template(name, notes), tokenizer, config["eos_token_id"])

    def converted(model: llama.Llama, mode: str) -> Runner:
        packed = jg.nnx.for_inference(model, MODES[mode].quantize)
        return Runner(llama.stacked(packed), jg.accelerate)

    answerer = converted(model, modes[0])

    def forms() -> dict[str, Runner]:
        """It loads the floats again, so that a conversation need not hold them."""
        model, _ = llama.load(name)
        stock = llama.stacked(model)
        unchanged = {"stock Flax": Runner(stock), "accelerate": Runner(stock, jg.accelerate)}
        return unchanged | {x: answerer if x == modes[0] else converted(model, x) for x in modes}

    # The bounds for quantised weights were set for the default model.
    bounds = {key: mode.bound for key, mode in MODES.items() if name == DEFAULT_MODEL}
    bounds |= dict.fromkeys(("accelerate", "packed"), MODES["packed"].bound)
    return ChatModel(config, language, answerer, forms, bounds, notes)


def from_gguf(path: str) -> ChatModel:
    """Its layers stay apart, because a file may store each in another format."""
    from examples import gguf_text
    from examples.gguf_file import GgufFile

    file = GgufFile(path)
    template, tokenizer = gguf_text.chat_template(file), gguf_text.tokenizer(file)
    language = _language(template, tokenizer, gguf_text.ends(file))
    answerer = Runner(file.packed_model(int8_inputs=True), jg.accelerate)

    def forms() -> dict[str, Runner]:
        return {
            "stock Flax": Runner(file.stock_model()),
            "float inputs": Runner(file.packed_model(int8_inputs=False), jg.accelerate),
            "int8 inputs": answerer,
        }

    bounds = {"float inputs": 0.001, "int8 inputs": 0.05}
    return ChatModel(file.config, language, answerer, forms, bounds, [file.describe_matrices()])
