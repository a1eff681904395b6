"""Runs all-MiniLM-L6-v2 in ONNX Runtime, from its published ONNX export."""

import functools
import pathlib

import numpy as np

from benchmarks.cases import Array
from benchmarks.packed_peers import has_byte_dot_product
from benchmarks.runtimes import THREADS
from benchmarks.whole import files
from benchmarks.whole.encoding import Batches, Encoding
from examples.language import model_file

_EXPORT = "Xenova/all-MiniLM-L6-v2"


def _fuse(source: pathlib.Path, path: pathlib.Path) -> None:
    """A session fuses less by itself than this optimiser does, which finds whole attentions."""
    from onnxruntime.transformers import optimizer

    optimizer.optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(path))


def _quantize(source: pathlib.Path, path: pathlib.Path) -> None:
    """Signed weights are faster than unsigned ones, but saturate without a dot product of bytes."""
    from onnx import TensorProto
    from onnxruntime.quantization import QuantType, quantize_dynamic

    kind = QuantType.QInt8 if has_byte_dot_product() else QuantType.QUInt8
    # ONNX cannot infer the types of the fused operators.
    options = {"DefaultTensorType": TensorProto.FLOAT}
    quantize_dynamic(source, path, per_channel=True, weight_type=kind, extra_options=options)


def model(cache: pathlib.Path, *, fused: bool, int8: bool) -> pathlib.Path:
    path, name = pathlib.Path(model_file(_EXPORT, "onnx/model.onnx")), "MiniLM"
    for is_wanted, suffix, convert in ((fused, "-fused", _fuse), (int8, "-int8", _quantize)):
        if is_wanted:
            name += suffix
            path = files.kept(cache / f"{name}.onnx", functools.partial(convert, path))
    return path


def start(path: pathlib.Path, batches: Batches) -> Encoding:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options)

    def embed(ids: Array, mask: Array) -> Array:
        feed = {
            "input_ids": ids.astype(np.int64),
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": np.zeros(ids.shape, np.int64),
        }
        # The export ends before the mean over the tokens.
        total = (mask[:, None].astype(np.float32) @ session.run(None, feed)[0])[:, 0]
        return np.asarray(total / np.linalg.norm(total, axis=-1, keepdims=True))

    return Encoding(embed, batches)
