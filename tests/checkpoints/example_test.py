"""The chat example on a tiny GGUF file, against a Llama in NumPy that rotates as llama.cpp does."""

import functools
import pathlib
import tempfile

import jax
import numpy as np
from absl.testing import parameterized

from tests.support.oracle import Random, assert_close, wide
from tests.support.required import import_or_skip

SIZE, HEADS, WIDTH = 64, 4, 16
TOKENS = ["<s>", "</s>", "a", "b", "ab", "Ġ", "Ġab", "1", "11", *(f"t{i}" for i in range(7))]
MATRICES = {
    "token_embd": ("Q8_0", len(TOKENS)),
    "blk.0.attn_q": ("Q4_0", SIZE),
    "blk.0.attn_k": ("Q5_0", SIZE // 2),
    "blk.0.attn_v": ("Q4_1", SIZE // 2),
    "blk.0.attn_output": ("F16", SIZE),
    "blk.0.ffn_gate": ("MXFP4", SIZE),
    "blk.0.ffn_up": ("Q4_0", SIZE),
    "blk.0.ffn_down": ("Q4_0", SIZE),
}
VECTORS = {"blk.0.attn_norm": SIZE, "blk.0.ffn_norm": SIZE, "output_norm": SIZE, "rope_freqs": 8}


def write(path, architecture="llama", extra=None):
    """Returns the weights in the file, in float64."""
    gguf, random, weights = import_or_skip("gguf"), Random(), {}
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(1)
    writer.add_context_length(32)
    writer.add_embedding_length(SIZE)
    writer.add_feed_forward_length(SIZE)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS // 2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(TOKENS)
    writer.add_token_types([3, 3] + [1] * (len(TOKENS) - 2))
    writer.add_token_merges(["a b", "Ġ ab", "1 1"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(True)
    writer.add_chat_template("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    for name, (kind_name, rows) in MATRICES.items():
        kind = gguf.GGMLQuantizationType[kind_name]
        data = gguf.quantize(random(rows, SIZE, scale=0.2), kind)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
        weights[name.removeprefix("blk.0.")] = wide(gguf.dequantize(data, kind))
    for name, size in {**VECTORS, **(extra or {})}.items():
        vector = 1 + abs(random(size))
        writer.add_tensor(f"{name}.weight", vector)
        weights[name.removeprefix("blk.0.")] = wide(vector)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return weights


def logits(w, tokens):
    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[name]

    def rotate(x):
        """Neighbours are the two parts of a complex number."""
        speeds = 10000 ** -(np.arange(0, WIDTH, 2) / WIDTH) / w["rope_freqs"]
        return (x.view(complex) * np.exp(1j * np.outer(range(len(x)), speeds))[:, None]).view(float)

    x = w["token_embd"][tokens]
    q, k, v = ((norm(x, "attn_norm") @ w[f"attn_{i}"].T).reshape(len(x), -1, WIDTH) for i in "qkv")
    scores = np.einsum("thd,shd->hts", rotate(q), rotate(k).repeat(2, 1)) / WIDTH**0.5
    shares = np.tril(np.exp(scores))
    mixed = np.einsum("hts,shd->thd", shares / shares.sum(-1, keepdims=True), v.repeat(2, 1))
    x = x + mixed.reshape(x.shape) @ w["attn_output"].T
    gate, up = (norm(x, "ffn_norm") @ w[name].T for name in ("ffn_gate", "ffn_up"))
    x = x + (gate / (1 + np.exp(-gate)) * up) @ w["ffn_down"].T
    return norm(x, "output_norm") @ w["token_embd"].T


class GgufExampleTest(parameterized.TestCase):
    def setUp(self):
        for package in ("gguf", "flax"):
            import_or_skip(package)
        self.path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "tiny.gguf")
        self.open = functools.partial(import_or_skip("examples.gguf_file").GgufFile, str(self.path))

    def test_the_model_is_the_file_s(self):
        weights, file, tokens = write(self.path), self.open(), [0, 4, 6, 7, 12]
        self.assertIn("does not serve 1 Q5_0", file.describe_matrices())
        runner = import_or_skip("examples.chat.runner").Runner
        # Rounding Q5_0 to float16 moves a weight by up to 2**-11 of its size.
        for model, tolerance in ((file.stock_model(), 2e-5), (file.packed_model(False), 2e-3)):
            run, inputs = runner(model), np.int32(tokens)
            with jax.default_matmul_precision("highest"):
                found, _ = run.step(run.arrays, model.empty_cache(5), inputs, 0, 5)
            assert_close(found, logits(weights, tokens), tolerance)

    def test_the_tokenizer_and_the_template_are_the_file_s(self):
        for package in ("jinja2", "tokenizers"):
            import_or_skip(package)
        write(self.path)
        text, file = import_or_skip("examples.gguf_text"), self.open()
        tokenizer = text.tokenizer(file)
        prompt = text.chat_template(file)([{"role": "user", "content": "ab ab11"}])
        ids = tokenizer.encode(prompt).ids
        self.assertEqual(ids, [0, 4, 6, 7, 7, 1])
        self.assertEqual(tokenizer.decode(ids), "ab ab11")

    @parameterized.parameters(
        ({"architecture": "qwen2"}, "architecture is qwen2"),
        ({"extra": {"blk.0.attn_q_norm": WIDTH}}, "has blk.0.attn_q_norm"),
    )
    def test_another_model_is_refused(self, options, message):
        write(self.path, **options)
        with self.assertRaisesRegex(ValueError, message):
            self.open().packed_model(True)

    @parameterized.parameters(10, 300, -100)
    def test_a_file_that_is_cut_short_is_refused(self, end):
        write(self.path)
        self.path.write_bytes(self.path.read_bytes()[:end])
        with self.assertRaisesRegex(ValueError, "cut short"):
            self.open()
