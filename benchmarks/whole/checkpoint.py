"""A Llama's weights in NumPy: random ones, their GGUF file, and their logits in float32."""

from __future__ import annotations

import dataclasses
import json
import pathlib
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from benchmarks.cases import Array
from examples.language import model_file

if TYPE_CHECKING:
    from examples.llama import Config

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclasses.dataclass
class Checkpoint:
    config: Config
    # Named as in Transformers, with linear weights as [N, K]. A tied head is left out.
    weights: dict[str, Array]
    # The model has this many copies of the layers, one after another. That makes a large model
    # cheaply, and costs the same to run as long as each copy has memory of its own.
    repeats: int = 1

    @property
    def depth(self) -> int:
        return self.config["num_hidden_layers"] * self.repeats

    @property
    def head_width(self) -> int:
        return self.config["hidden_size"] // self.config["num_attention_heads"]

    def layer(self, index: int) -> dict[str, str]:
        """The full name of each of a layer's weights, by its short name."""
        prefix = f"model.layers.{index % self.config['num_hidden_layers']}."
        names = (name for name in self.weights if name.startswith(prefix))
        return {name.removeprefix(prefix).removesuffix(".weight"): name for name in names}


def load(model: str, repeats: int) -> Checkpoint:
    """From a name on Hugging Face, or a folder."""
    from safetensors.numpy import load_file

    return Checkpoint(
        load_config(model), load_file(model_file(model, "model.safetensors")), repeats
    )


def load_config(model: str) -> Config:
    config: Config = json.loads(pathlib.Path(model_file(model, "config.json")).read_text("utf-8"))
    return config


def save(checkpoint: Checkpoint, folder: pathlib.Path) -> None:
    from safetensors.numpy import save_file

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **checkpoint.config}))
    save_file(checkpoint.weights, folder / "model.safetensors")


def at_random(config: Config) -> Checkpoint:
    """In bfloat16, scaled so that every product keeps the size of its inputs."""
    random = np.random.default_rng(0)
    size, hidden, words = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    shared = size // config["num_attention_heads"] * config["num_key_value_heads"]

    def matrix(outputs: int, inputs: int) -> Array:
        return random.standard_normal((outputs, inputs), np.float32) * np.float32(inputs**-0.5)

    def gains() -> Array:
        return random.uniform(0.5, 1.5, size)

    weights = {TABLE: matrix(words, size) * size**0.5, HEAD: matrix(words, size)}
    weights["model.norm.weight"] = gains()
    for i in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": gains(),
            "self_attn.q_proj": matrix(size, size),
            "self_attn.k_proj": matrix(shared, size),
            "self_attn.v_proj": matrix(shared, size),
            "self_attn.o_proj": matrix(size, size),
            "post_attention_layernorm": gains(),
            "mlp.gate_proj": matrix(hidden, size),
            "mlp.up_proj": matrix(hidden, size),
            "mlp.down_proj": matrix(size, hidden),
        }
        weights |= {f"model.layers.{i}.{name}.weight": x for name, x in layer.items()}
    return Checkpoint(config, {name: x.astype(ml_dtypes.bfloat16) for name, x in weights.items()})


def write_gguf(checkpoint: Checkpoint, layers: str, head: str, path: pathlib.Path) -> None:
    """`layers` and `head` name GGUF's types, and the table has the head's. Tokens are numbers."""
    import gguf

    config, width = checkpoint.config, checkpoint.head_width
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(checkpoint.depth)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    writer.add_token_list([str(i) for i in range(config["vocab_size"])])
    writer.add_eos_token_id(config["eos_token_id"])

    encoded = {}
    for name, stored in checkpoint.weights.items():
        x = stored.astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours, where Transformers pairs the two halves of a head.
            x = x.reshape(-1, 2, width // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        kind_name = "F32" if x.ndim == 1 else head if name in (TABLE, HEAD) else layers
        kind = gguf.GGMLQuantizationType[kind_name]
        encoded[name] = gguf.quantize(x, kind), kind

    sources = {name: name for name in checkpoint.weights if ".layers." not in name}
    for i in range(checkpoint.depth):
        sources |= {f"model.layers.{i}.{key}.weight": x for key, x in checkpoint.layer(i).items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, checkpoint.depth)
    for name, source in sources.items():
        data, kind = encoded[source]
        writer.add_tensor(
            f"{names.get_name(name.removesuffix('.weight'))}.weight", data, raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def logits(checkpoint: Checkpoint, tokens: Array) -> Array:
    """What follows each token. This shares no code with any contender."""
    config, width, count = checkpoint.config, checkpoint.head_width, len(tokens)
    weights = {name: x.astype(np.float32) for name, x in checkpoint.weights.items()}
    group = config["num_attention_heads"] // config["num_key_value_heads"]
    angles = np.outer(range(count), config["rope_theta"] ** -(np.arange(0, width, 2) / width))
    cos, sin = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)

    def norm(x: Array, gains: Array) -> Array:
        mean_square = (x * x).mean(-1, keepdims=True)
        return np.asarray(x / np.sqrt(mean_square + config["rms_norm_eps"]) * gains)

    def rotate(x: Array) -> Array:
        first, second = np.split(x, 2, -1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    x = weights[TABLE][tokens]
    for i in range(checkpoint.depth):
        w = {key.rpartition(".")[2]: weights[name] for key, name in checkpoint.layer(i).items()}
        inputs = norm(x, w["input_layernorm"])
        q, k, v = (
            (inputs @ w[f"{part}_proj"].T).reshape(count, -1, width).swapaxes(0, 1)
            for part in "qkv"
        )
        scores = rotate(q) @ rotate(k).repeat(group, 0).swapaxes(1, 2) * width**-0.5
        scores = np.where(np.tri(count, dtype=bool), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares / shares.sum(-1, keepdims=True) @ v.repeat(group, 0)
        x = x + mixed.swapaxes(0, 1).reshape(x.shape) @ w["o_proj"].T
        inputs = norm(x, w["post_attention_layernorm"])
        gate, up = inputs @ w["gate_proj"].T, inputs @ w["up_proj"].T
        x = x + (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ w["down_proj"].T
    return np.asarray(norm(x, weights["model.norm.weight"]) @ weights.get(HEAD, weights[TABLE]).T)
