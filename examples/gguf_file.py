"""Reads a Llama-style chat model from a GGUF file: its sizes and its weights.

The `gguf` package parses the file. `jg.formats.from_gguf` takes each matrix as it is stored, and
`jg.pack` lays it out for the kernels, so a quantised matrix never becomes floats.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.typing import NDArray

import jax_gemm as jg
from examples import llama

SERVED = ("Q4_0", "Q4_1", "Q8_0", "Q4_K", "Q6_K", "MXFP4")
FLOATS = {"F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}
TABLE, HEAD, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"


class PackedLinear(nnx.Module):
    def __init__(self, weights: jg.Packed) -> None:
        self.weights = nnx.data(weights)

    def __call__(self, x: jax.Array) -> jax.Array:
        return jg.matmul(x, self.weights)


class StoredTable(nnx.Module):
    """An embedding that converts only the rows that it looks up."""

    def __init__(self, rows: jax.Array | jg.QArray) -> None:
        self.rows = nnx.data(rows)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        rows: jax.Array | jg.QArray = jax.tree.map(lambda x: x[tokens], self.rows)
        return rows.dequantize() if isinstance(rows, jg.QArray) else rows.astype(jnp.float32)


class GgufFile:
    """Raises `ValueError` for a file that is not GGUF, or that holds another kind of model."""

    def __init__(self, path: str) -> None:
        try:
            self.reader = gguf.GGUFReader(path)
        except (LookupError, ValueError) as error:
            raise ValueError(f"it is cut short, damaged or not GGUF ({error})") from error
        if (architecture := self.entry("general.architecture")) != "llama":
            raise ValueError(f"its architecture is {architecture}, and not llama")
        if (scaling := self.entry("llama.rope.scaling.type", "none")) != "none":
            raise ValueError(f"it has {scaling} scaling of positions, which this example lacks")
        self.tensors = {tensor.name: tensor for tensor in self.reader.tensors}
        heads = self.entry("llama.attention.head_count")
        self.config = llama.Config(
            vocab_size=len(self.entry("tokenizer.ggml.tokens")),
            hidden_size=self.entry("llama.embedding_length"),
            intermediate_size=self.entry("llama.feed_forward_length"),
            num_hidden_layers=self.entry("llama.block_count"),
            num_attention_heads=heads,
            num_key_value_heads=self.entry("llama.attention.head_count_kv", heads),
            max_position_embeddings=self.entry("llama.context_length"),
            rms_norm_eps=self.entry("llama.attention.layer_norm_rms_epsilon"),
            rope_theta=self.entry("llama.rope.freq_base", 10000.0),
            eos_token_id=self.entry("tokenizer.ggml.eos_token_id"),
        )

    def entry(self, key: str, default: object = None) -> Any:
        if (field := self.reader.get_field(key)) is not None:
            return field.contents()
        if default is None:
            raise ValueError(f"it has no entry {key}")
        return default

    def describe_matrices(self) -> str:
        kinds = collections.Counter(
            tensor.tensor_type.name for tensor in self.tensors.values() if len(tensor.shape) == 2
        )
        known = (*SERVED, *FLOATS)
        kept = ", ".join(f"{count} {kind}" for kind, count in kinds.items() if kind in known)
        others = ", ".join(f"{count} {kind}" for kind, count in kinds.items() if kind not in known)
        note = f" jg.formats does not serve {others}: gguf dequantises those to float16."
        return f"Matrices multiplied as they are stored: {kept or 'none'}.{note if others else ''}"

    def _data(self, name: str) -> NDArray[Any]:
        """llama.cpp interleaves the two halves that are rotated in each head of q and k."""
        data: NDArray[Any] = self.tensors[name].data
        if not name.endswith((".attn_q.weight", ".attn_k.weight")):
            return data
        width = self.config["hidden_size"] // self.config["num_attention_heads"]
        return data.reshape(-1, width // 2, 2, data.shape[-1]).swapaxes(1, 2).reshape(data.shape)

    def _floats(self, name: str) -> NDArray[np.float32]:
        kind = self.tensors[name].tensor_type
        try:
            return np.asarray(gguf.dequantize(self._data(name), kind), np.float32)
        except NotImplementedError as error:
            raise ValueError(f"gguf cannot dequantise {kind.name}") from error

    def _matrix(self, name: str) -> jax.Array | jg.QArray:
        kind = self.tensors[name].tensor_type
        if kind.name in SERVED:
            return jg.formats.from_gguf(self._data(name), kind)
        return jnp.asarray(self._floats(name).astype(FLOATS.get(kind.name, np.float16)))

    def _model(self, replace: Callable[[str, bool], nnx.Module] | None) -> llama.Llama:
        """`replace` makes a layer from the name of its matrix, and whether it is the embedding."""
        model = nnx.eval_shape(lambda: llama.Llama(self.config, nnx.Rngs(0)))
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.depth)
        places = []
        for (*path, kind), variable in nnx.to_flat_state(nnx.state(model)):
            dotted = ".".join(map(str, path))
            name = f"{names.get_name(dotted) or names.get_name(f'model.{dotted}')}.weight"
            name = TABLE if name == HEAD and HEAD not in self.tensors else name
            shape = variable.shape if kind == "kernel" else variable.shape[::-1]
            if name not in self.tensors or tuple(self.tensors[name].shape) != shape:
                raise ValueError(f"it has no tensor {name} of the shape {shape}")
            places.append((path, kind, variable, name))
        if extra := self.tensors.keys() - {name for *_, name in places} - {ROPE_FACTORS}:
            raise ValueError(f"it is not a plain Llama, since it has {min(extra)}")

        for path, kind, variable, name in places:
            if replace is None or kind == "scale":
                floats = self._floats(name)
                variable.set_value(jnp.array(floats.T if kind == "kernel" else floats))
            else:
                parent = functools.reduce(_child, path[:-1], model)
                setattr(parent, str(path[-1]), replace(name, kind == "embedding"))
        if ROPE_FACTORS in self.tensors:
            model.rope_factors = tuple(self._floats(ROPE_FACTORS).tolist())
        return model

    def stock_model(self) -> llama.Llama:
        """Stock Flax, on the float32 weights that `gguf` computes."""
        model = self._model(None)
        model.embed_tokens.dtype = jnp.float32
        return model

    def packed_model(self, int8_inputs: bool) -> llama.Llama:
        """With `int8_inputs`, integer weights multiply inputs in int8 blocks, as in llama.cpp."""

        def layer(name: str, is_embedding: bool) -> nnx.Module:
            matrix = self._matrix(name)
            if is_embedding:
                return StoredTable(matrix)
            is_integer = jnp.issubdtype(matrix.dtype, jnp.integer)
            activations = jnp.int8 if int8_inputs and is_integer else None
            return PackedLinear(jg.pack(matrix, transpose_b=True, activations=activations))

        return self._model(layer)


def _child(node: Any, key: object) -> Any:
    return node[key] if isinstance(key, int) else getattr(node, str(key))
