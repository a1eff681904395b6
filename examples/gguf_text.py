"""Builds a model's tokenizer and its chat template from the entries of its GGUF file."""

import gguf
from tokenizers import (
    CompiledTokenizer,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
)

from examples.chat.template import ChatTemplate
from examples.gguf_file import GgufFile

# A file only names the way in which its text is cut into words. Each pattern cuts in its turn.
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORD_PATTERNS = {
    "gpt-2": [_GPT2_WORDS],
    "smollm": [r"\p{N}", _GPT2_WORDS],
    "llama-bpe": [_LLAMA3_WORDS],
}


def _byte_level(file: GgufFile, ids: dict[str, int]) -> Tokenizer:
    """That of GPT-2, SmolLM and Llama 3."""
    words = file.entry("tokenizer.ggml.pre", "gpt-2")
    if words not in WORD_PATTERNS:
        raise ValueError(f"it cuts words like {words}, and not like {', '.join(WORD_PATTERNS)}")
    merges = [tuple(merge.split(" ")) for merge in file.entry("tokenizer.ggml.merges")]
    result = Tokenizer(models.BPE(ids, merges, ignore_merges=words == "llama-bpe", byte_level=True))
    result.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern)) for pattern in WORD_PATTERNS[words]]
    )
    return result


def _sentence_piece(file: GgufFile, ids: dict[str, int]) -> Tokenizer:
    """That of Llama 2 and Mistral. Any two tokens that make a third merge, by the third's score."""
    scores = file.entry("tokenizer.ggml.scores")
    merges = [
        (token[:i], token[i:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for i in range(1, len(token))
        if token[:i] in ids and token[i:] in ids
    ]
    result = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prefix = " " if file.entry("tokenizer.ggml.add_space_prefix", True) else ""
    result.normalizer = normalizers.Sequence(
        [normalizers.Prepend(prefix), normalizers.Replace(" ", "\u2581")]
    )
    result.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    return result


def tokenizer(file: GgufFile) -> CompiledTokenizer:
    model, tokens = file.entry("tokenizer.ggml.model"), file.entry("tokenizer.ggml.tokens")
    build = {"gpt2": _byte_level, "llama": _sentence_piece}.get(model)
    if build is None:
        raise ValueError(f"its tokenizer is {model}, and not gpt2 or llama")
    result = build(file, {token: i for i, token in enumerate(tokens)})
    typed = list(zip(tokens, file.entry("tokenizer.ggml.token_type"), strict=True))
    result.add_special_tokens([x for x, kind in typed if kind == gguf.TokenType.CONTROL])
    result.add_tokens([x for x, kind in typed if kind == gguf.TokenType.USER_DEFINED])
    return result.compile()


def ends(file: GgufFile) -> list[int]:
    """The tokens that end a text, and a turn."""
    end = file.config["eos_token_id"]
    return [end, file.entry("tokenizer.ggml.eot_token_id", end)]


def chat_template(file: GgufFile) -> ChatTemplate:
    tokens = file.entry("tokenizer.ggml.tokens")
    # Older files leave out whether a text needs a start, and llama.cpp then goes by the tokenizer.
    is_llama = file.entry("tokenizer.ggml.model") == "llama" or (
        file.entry("tokenizer.ggml.pre", "") == "llama-bpe"
    )
    return ChatTemplate(
        file.entry("tokenizer.chat_template"),
        start=tokens[file.entry("tokenizer.ggml.bos_token_id", 0)],
        end=tokens[file.config["eos_token_id"]],
        needs_start=file.entry("tokenizer.ggml.add_bos_token", is_llama),
    )
