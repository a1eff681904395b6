"""Estimates how long a CUDA call takes, for XLA's scheduler.

XLA cannot see into a custom call, and gives each the same cost. It then cannot tell how many of
them fit beside a collective. It does read the frontend attribute `latency_metadata`, a whole number
of nanoseconds. Ours is a roofline: the longer of the times that the call's arithmetic and its bytes
would take. It changes the order of a program's operations, and never a result.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from jax_gemm._src.backends import ffi, kernel_types
from jax_gemm._src.backends.site import Site
from jax_gemm._src.core.dtypes import BYTES, FP8, HALF_FLOATS
from jax_gemm._src.core.spec import PARAMS, GemmSpec, typical_size
from jax_gemm._src.sharding.partition import IN_CALLBACK


class Peaks(NamedTuple):
    """A GPU's nominal rates for dense products, in 10¹² operations or bytes a second."""

    eight_bits: float
    sixteen_bits: float
    tf32: float
    float32: float
    float64: float
    memory: float


# A device has the first of these whose name is a part of its own.
_GPUS = {
    "B200": Peaks(4500, 2250, 1100, 75, 37, 8.0),
    "H200": Peaks(1979, 989, 495, 67, 67, 4.8),
    "H100 PCIe": Peaks(1513, 756, 378, 51, 51, 2.0),
    "H100": Peaks(1979, 989, 495, 67, 67, 3.35),
    "A100": Peaks(624, 312, 156, 19.5, 19.5, 2.0),
    "L40S": Peaks(733, 362, 183, 92, 1.4, 0.86),
    "RTX 5090": Peaks(838, 210, 105, 105, 1.6, 1.8),
    "RTX 4090": Peaks(660, 165, 83, 83, 1.3, 1.0),
    "Tesla T4": Peaks(130, 65, 8.1, 8.1, 0.25, 0.32),
}
_TYPICAL = _GPUS["H100"]

# On an H200, large products reach about three quarters of either peak.
_SHARE_OF_PEAK = 0.75
_LAUNCH_NANOSECONDS = 3000
# XLA ignores a number that does not fit in 64 bits.
_MAX_NANOSECONDS = 2**62


def _rate(peaks: Peaks, spec: GemmSpec, call: ffi.Call) -> float:
    """That of the arithmetic, in which a complex multiplication takes four real ones."""
    a, b = (
        (x.dtype if form.element is None else form.element).name
        for form, x in zip(spec.formats[:2], call.operands, strict=False)
    )
    if spec.formats.a.has_blocks:
        # The kernel multiplies the integers of such blocks as float16.
        return peaks.sixteen_bits
    if {a, b} <= {*BYTES} or {a, b} <= {*FP8}:
        return peaks.eight_bits
    if a in (*HALF_FLOATS, *FP8):
        return peaks.sixteen_bits
    single = peaks.tf32 if kernel_types.allows_tf32(spec) else peaks.float32
    wide = {"float64": peaks.float64, "complex64": single / 4, "complex128": peaks.float64 / 4}
    return wide.get(a, single)


def _bytes(x: jax.ShapeDtypeStruct) -> int:
    return math.prod(map(typical_size, x.shape)) * int(x.dtype.itemsize)


def _nanoseconds(spec: GemmSpec, call: ffi.Call, device_kind: str) -> int:
    peaks = next((x for name, x in _GPUS.items() if name in device_kind), _TYPICAL)
    sizes, operands = spec.typical_sizes(call.operands), spec.operands(call.operands)
    moved: float = sum(map(_bytes, (*call.operands, *call.results)))
    if spec.ragged is not None:
        groups = sizes.pop(spec.ragged.group)
        # Only a hint can tell that some rows belong to no group, as on one device of several.
        if average := spec.config.avg_m if spec.ragged_m else spec.config.avg_k:
            sizes[spec.ragged.axis] = min(sizes[spec.ragged.axis], average * groups)
        if spec.ragged_m and groups > 0:
            # The weights of an empty group are not read.
            rows = math.prod(sizes[x] for x in spec.ragged.rows)
            params = tuple(x for name in PARAMS["b"] for x in getattr(operands, name))
            weights = sum(map(_bytes, operands.b + params))
            moved -= weights * max(1 - rows / (average or 1) / groups, 0)
    operations = 2 * math.prod(sizes.values()) * len(operands.b)
    picoseconds = max(operations / _rate(peaks, spec, call), moved / peaks.memory)
    return min(_LAUNCH_NANOSECONDS + round(picoseconds / 1000 / _SHARE_OF_PEAK), _MAX_NANOSECONDS)


def annotated(spec: GemmSpec, call: ffi.Call, site: Site, handler: ffi.Handler) -> ffi.Handler:
    """Gives a handler's custom call its time, unless the caller has given it one.

    `call` is as `ffi.describe` gives it, so its operands are tensors and not the buffers of views.
    """
    if "latency_metadata" in site.metadata:
        return handler
    nanoseconds = _nanoseconds(spec, call, site.device_kind)

    def timed(share: int, *operands: jax.Array) -> Sequence[jax.Array]:
        with set_xla_metadata(latency_metadata=share):
            return handler(*operands)

    if IN_CALLBACK in site.metadata:
        # XLA's partitioner inlines what it can of a callback's program, and then replaces the
        # attributes of every operation. So this function loses `inlineable`, and is inlined later.
        function = jax.jit(functools.partial(timed, nanoseconds))
        return lambda *operands: set_xla_metadata(function(*operands), inlineable=False)
    if (site.is_in_shard_map or site.spans_devices) and jax.__version_info__ < (0, 12, 2):
        # This XLA copies the attribute to the operation that unpacks each result, and its scheduler
        # charges for all of them. Too high a sum would leave part of a collective exposed.
        nanoseconds //= 1 + len(call.results)
    return functools.partial(timed, nanoseconds)
