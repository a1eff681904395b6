"""Runs one layer in ONNX Runtime, or in XNNPACK through LiteRT."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from benchmarks.cases import Array, Run

if TYPE_CHECKING:
    from onnx import NodeProto, ValueInfoProto

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def onnxruntime(
    nodes: list[NodeProto], feed: dict[str, Array], constants: dict[str, Array], dtype: DTypeLike
) -> Run:
    """The nodes compute `y`, which has this dtype. The `constants` are packed in advance."""
    import onnxruntime
    from onnx import helper, numpy_helper

    def declare(
        name: str, dtype: np.dtype[np.generic], shape: tuple[int, ...] | None
    ) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    graph = helper.make_graph(
        nodes,
        "case",
        [declare(name, array.dtype, array.shape) for name, array in feed.items()],
        [declare("y", np.dtype(dtype), None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, feed)


def xnnpack(x: Array, w: Array, scale: Array | None = None) -> Run:
    """w is `[N, K]`, and is packed in advance. With int8 and scales, x's rows are quantised."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.interpreter import Interpreter

    layer = schema.OperatorT(
        inputs=[0, 1, -1],
        outputs=[2],
        builtinOptionsType=schema.BuiltinOptions.FullyConnectedOptions,
        builtinOptions=schema.FullyConnectedOptionsT(asymmetricQuantizeInputs=True),
    )
    shapes = (x.shape, w.shape, (len(x), len(w)))
    tensors = [schema.TensorT(shape=list(s), buffer=int(i == 1)) for i, s in enumerate(shapes)]
    if scale is not None:
        tensors[1].type = schema.TensorType.INT8
        tensors[1].quantization = schema.QuantizationParametersT(
            scale=scale.ravel().tolist(), zeroPoint=[0] * len(w)
        )
    code = schema.BuiltinOperator.FULLY_CONNECTED
    data = np.ascontiguousarray(w).reshape(-1).view(np.uint8)
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)],
        subgraphs=[schema.SubGraphT(tensors=tensors, inputs=[0], outputs=[2], operators=[layer])],
        buffers=[schema.BufferT(), schema.BufferT(data=data)],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = Interpreter(model_content=bytes(builder.Output()), num_threads=THREADS)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)

    def run() -> list[Array]:
        interpreter.invoke()
        return [interpreter.get_tensor(2)]

    return run
