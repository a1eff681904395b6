"""Each library's fastest way to run a case.

A peer takes a case and a device, and returns a function that starts the case once, or None if the
library cannot run it. Each library is imported in a process of its own.
"""

import ctypes
import dataclasses
import functools
import pathlib
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from benchmarks import arrays, grouped_peers, packed_peers, runtimes
from benchmarks.cases import SCAN_LENGTH, Case, Run
from benchmarks.grouped_cases import GroupedCase
from benchmarks.packed_cases import PackedCase

if TYPE_CHECKING:
    from examples.gpt2 import Matmul


def _gpt2(case: Case, matmul: "Matmul", *, packs: bool) -> Run:
    """One step of the whole model. A single token is read after a prefill, as in decoding."""
    from examples import gpt2, language

    model, weights = gpt2.load()
    if packs and isinstance(case, PackedCase):
        weights = gpt2.prepare(weights, "packed" if case.weights == "floats" else "int8")
    start = language.PREFILL_TOKENS if case.m == 1 else 0
    step = gpt2.timed_step(dataclasses.replace(model, matmul=matmul), weights, case.m, start)
    return lambda: [step()]


def _jax(case: Case, device: str, *, ours: bool) -> Run | None:
    import jax

    import jax_gemm as jg
    from examples import gpt2

    arrays.start_jax(device)
    # Forced, so that a broken build cannot pass XLA's speed off as ours.
    config = jg.Config(backend="cuda" if device == "cuda" else "cpu")
    matmul: Matmul = functools.partial(jg.matmul, config=config) if ours else gpt2.stock_matmul
    if case.kind == "gpt2":
        return _gpt2(case, matmul, packs=ours)

    def mlp(
        x: jax.Array, w_in: jax.Array, b_in: jax.Array, w_out: jax.Array, b_out: jax.Array
    ) -> jax.Array:
        if ours:
            return jg.mlp(x, w_in, b_in, w_out, b_out, config=config)
        return matmul(matmul(x, w_in, b_in, activation=jax.nn.gelu), w_out, b_out)

    @jax.jit
    def run(x: jax.Array, w: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        if x.itemsize == 1:
            out = "int32" if case.dtype == "int8" else "bfloat16"
            if not ours:
                return [jax.numpy.matmul(x, w.T, preferred_element_type=out)]
            operands = (x, w) if case.dtype == "int8" else (jg.QArray(x, 1.0), jg.QArray(w, 1.0))
            return [matmul(*operands, transpose_b=True, preferred_element_type=out)]
        if case.kind == "mlp":
            b_in, w_out, b_out, dy = rest
            y, pull = jax.vjp(mlp, x, w, b_in, w_out, b_out)
            return [y, *pull(dy)]
        if case.kind == "scan":
            return [jax.lax.scan(lambda x, _: (matmul(x, w), None), x, length=SCAN_LENGTH)[0]]
        if case.kind == "gated":
            (up,) = rest
            if ours:
                return [jg.matmul(x, jg.Gated(w, up), activation="silu", config=config)]
            return [jax.nn.silu(x @ w) * (x @ up)]
        activation = jax.nn.gelu if case.kind == "gelu" else None
        return [matmul(x, w, *rest, activation=activation, transpose_b=case.transpose_b)]

    return functools.partial(run, *arrays.for_jax(case))


def _numpy(case: Case, device: str) -> Run | None:
    if device != "cpu" or "16" in case.dtype or case.kind in ("scan", "gpt2"):
        return None
    return functools.partial(case.evaluate, case.inputs())


def _torch(case: Case, device: str) -> Run | None:
    import torch

    if case.kind in ("scan", "gpt2") or (device == "cuda" and not torch.cuda.is_available()):
        return None
    x, w, *rest = arrays.for_torch(case, device)
    if case.kind == "mlp":
        b_in, w_out, b_out, dy = rest
        leaves = [tensor.requires_grad_() for tensor in (x, w, b_in, w_out, b_out)]
    one = torch.ones((), device=device)

    def first_layer() -> torch.Tensor:
        if case.dtype == "int8":
            return torch._int_mm(x, w.T)
        if x.itemsize == 1:
            return torch._scaled_mm(x, w.T, one, one, out_dtype=torch.bfloat16)
        if case.kind == "matmul":
            return x @ (w.T if case.transpose_b else w)
        if case.kind == "gated":
            (up,) = rest
            return torch.nn.functional.silu(x @ w) * (x @ up)
        bias = rest[0]
        if case.kind == "gelu" and device == "cuda":
            return torch._addmm_activation(bias, x, w, use_gelu=True)
        return torch.nn.functional.gelu(torch.addmm(bias, x, w), approximate="tanh")

    def run() -> list[torch.Tensor]:
        if case.kind != "mlp":
            return [first_layer()]
        y = torch.addmm(b_out, first_layer(), w_out)
        return [y, *torch.autograd.grad(y, leaves, dy)]

    return run


def _onnxruntime(case: Case, device: str) -> Run | None:
    if device != "cpu" or not case.dtype.startswith("float") or case.kind not in ("matmul", "gelu"):
        return None
    from onnx import helper

    # The weights are inputs, as they are for us. As constants they would be packed in advance.
    feed = dict(zip("xwb", case.inputs(), strict=False))
    product = "z" if case.kind == "gelu" else "y"
    if case.batch:
        nodes = [helper.make_node("MatMul", ["x", "w"], [product])]
    else:
        nodes = [helper.make_node("Gemm", list(feed), [product], transB=int(case.transpose_b))]
    if case.kind == "gelu":
        nodes.append(helper.make_node("FastGelu", ["z"], ["y"], domain="com.microsoft"))
    return runtimes.onnxruntime(nodes, feed, {}, case.dtype)


def _xnnpack(case: Case, device: str) -> Run | None:
    if device != "cpu" or case.dtype != "float32" or case.kind != "matmul" or case.batch:
        return None
    x, w = case.inputs()
    return runtimes.xnnpack(x, w if case.transpose_b else w.T)


@functools.cache
def _limit_library() -> ctypes.CDLL:
    source = pathlib.Path(__file__).with_name("limit.cc")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, source, "-o", f"{folder}/limit.so"], check=True)
        library = ctypes.CDLL(f"{folder}/limit.so")
    library.MultiplyAdd.restype = library.Read.restype = None
    return library


def _limit(case: Case, device: str) -> Run | None:
    """Not a library: just the case's multiply-adds or, for few rows, just reading its weights."""
    if device != "cpu" or case.kind in ("scan", "gpt2"):
        return None
    library = _limit_library()
    if case.m > 4:
        return functools.partial(library.MultiplyAdd, ctypes.c_int64(case.flops))
    weights = np.ones(case.weight_bytes, np.uint8)
    return lambda: library.Read(ctypes.c_void_p(weights.ctypes.data), ctypes.c_int64(weights.size))


OURS, STOCK, LIMIT, DENSE = "jax_gemm", "JAX", "limit", "dense"

_DENSE_PEERS: dict[str, Callable[[Case, str], Run | None]] = {
    STOCK: functools.partial(_jax, ours=False),
    OURS: functools.partial(_jax, ours=True),
    "NumPy": _numpy,
    "PyTorch": _torch,
    "ONNX Runtime": _onnxruntime,
    "XNNPACK": _xnnpack,
    LIMIT: _limit,
}

_GROUPED_PEERS: dict[str, Callable[[GroupedCase, str], Run | None]] = {
    STOCK: grouped_peers.stock,
    OURS: grouped_peers.ours,
    "JAX loop": grouped_peers.jax_loop,
    "Triton": grouped_peers.triton,
    "Mosaic": grouped_peers.mosaic,
    "cuDNN": grouped_peers.cudnn,
    "NumPy": _numpy,
    "PyTorch": grouped_peers.pytorch,
    DENSE: grouped_peers.dense,
}

_PACKED_PEERS: dict[str, Callable[[PackedCase, str], Run | None]] = {
    STOCK: packed_peers.stock,
    OURS: packed_peers.ours,
    "NumPy": packed_peers.numpy,
    "ONNX Runtime": packed_peers.onnxruntime,
    "XNNPACK": packed_peers.xnnpack,
}

PEERS = tuple(_DENSE_PEERS | _GROUPED_PEERS)

# These compute something else, and show what the machine can do.
YARDSTICKS = (LIMIT, DENSE)


def ranked(case: Case) -> list[str]:
    """The peers that do the same work as we do. XNNPACK always packs before the clock starts."""
    others = (OURS, *YARDSTICKS, *(() if isinstance(case, PackedCase) else ("XNNPACK",)))
    return [name for name in PEERS if name not in others]


def prepare(name: str, case: Case, device: str) -> Run | None:
    peers: Mapping[str, Callable[..., Run | None]] = _DENSE_PEERS
    if isinstance(case, GroupedCase):
        peers = _GROUPED_PEERS
    elif isinstance(case, PackedCase) and case.kind != "gpt2":
        peers = _PACKED_PEERS
    return peers[name](case, device) if name in peers else None


DISTRIBUTIONS = ("jax", "numpy", "torch", "onnxruntime", "ai-edge-litert")
