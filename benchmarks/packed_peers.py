"""Each library's fastest way to run a case with constant weights, as in peers.py."""

import functools
import pathlib
import re
from typing import Any

import numpy as np

from benchmarks import arrays, runtimes
from benchmarks.cases import Array, Run
from benchmarks.packed_cases import INT4_BLOCK, PackedCase


def ours(case: PackedCase, device: str) -> Run:
    import jax

    import jax_gemm as jg

    arrays.start_jax(device)
    x, w, *scales = arrays.for_jax(case)
    if case.weights == "dynamic_int4":
        scales = [scale.astype("float16") for scale in scales]
    stored = jg.QArray(w.astype("int4") if case.is_int4 else w, *scales) if scales else w
    packed = jg.pack(stored, activations="int8" if case.is_dynamic else None)
    layer = jg.integer_matmul if case.weights == "exact" else jg.matmul
    run = jax.jit(lambda x, w: [layer(x, w, config=jg.Config(backend="cpu"))])
    return functools.partial(run, x, packed)


def stock(case: PackedCase, device: str) -> Run:
    import jax
    import jax.numpy as jnp

    arrays.start_jax(device)

    @jax.jit
    def run(x: jax.Array, w: jax.Array, scale: jax.Array | None = None) -> list[jax.Array]:
        if case.weights == "exact":
            return [jnp.matmul(x, w, preferred_element_type="int32")]
        if scale is None:
            return [x @ w]
        if case.weights == "dynamic":
            step = abs(x).max(-1, keepdims=True) / 127
            rows = jnp.round(x / step).astype("int8")
            return [jnp.matmul(rows, w, preferred_element_type="int32") * step * scale]
        if case.is_int4:
            return [x @ (w * scale.repeat(INT4_BLOCK, 0))]
        return [x @ w.astype(x.dtype) * scale]

    return functools.partial(run, *arrays.for_jax(case))


def numpy(case: PackedCase, device: str) -> Run | None:
    if case.weights != "floats" or case.dtype != "float32":
        return None
    return functools.partial(case.evaluate, case.inputs())


def has_byte_dot_product() -> bool:
    info = pathlib.Path("/proc/cpuinfo")
    return info.exists() and bool(re.search(r"_vnni|asimddp", info.read_text()))


def onnxruntime(case: PackedCase, device: str) -> Run | None:
    """Its int8 weights are faster than uint8 ones, but saturate without a dot product of bytes."""
    if case.dtype != "float32" or case.weights == "int8":
        return None
    from onnx import helper

    def unsigned(values: Array, middle: int = 128) -> Array:
        return (values.astype(np.int16) + middle).astype(np.uint8)

    x, w, *scales = case.inputs()
    middle = np.array(128, np.uint8)
    weights, zero = (w, np.array(0, np.int8)) if has_byte_dot_product() else (unsigned(w), middle)
    operator, constants, options = "MatMul", {"w": w}, dict[str, Any]()
    if case.weights == "exact":
        operator, x = "MatMulInteger", unsigned(x)
        constants = {"w": weights, "x_zero": middle, "w_zero": zero}
    elif case.weights == "dynamic":
        operator, options = "DynamicQuantizeMatMul", {"domain": "com.microsoft"}
        constants = {"w": weights, "scale": scales[0][0], "zero": np.full(case.n, zero)}
    elif case.is_int4:
        nibbles = unsigned(w.T, 8).reshape(case.n, -1, INT4_BLOCK)
        constants = {"w": nibbles[..., ::2] | nibbles[..., 1::2] << 4, "scale": scales[0].T.ravel()}
        operator = "MatMulNBits"
        options = {"domain": "com.microsoft", "K": case.k, "N": case.n, "block_size": INT4_BLOCK}
        if case.is_dynamic:
            options["accuracy_level"] = 4  # Quantises x to int8, in the same blocks.
    node = helper.make_node(operator, ["x", *constants], ["y"], **options)
    dtype = np.int32 if case.weights == "exact" else np.float32
    return runtimes.onnxruntime([node], {"x": x}, constants, dtype)


def xnnpack(case: PackedCase, device: str) -> Run | None:
    if case.dtype != "float32" or case.weights not in ("floats", "dynamic"):
        return None
    x, w, *scales = case.inputs()
    return runtimes.xnnpack(x, w.T, *scales)
