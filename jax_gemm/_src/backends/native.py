"""Loads the native libraries and registers their handlers with XLA."""

import dataclasses
import functools
import importlib
import os
import pathlib
import re
import types
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jax_gemm._src.backends import cuda_stack

SCHEMA_VERSION = 1

# No exported program has these calls, so they are no part of the schema.
TOKEN_TARGET, JOINT_TARGET = "jax_gemm_token", "jax_gemm_cpu_joint"

_REBUILD = {
    "cpu": "Build it with `pip install .` in the jax_gemm source folder.",
    "cuda": 'Build it with `JAX_GEMM_CUDA=13 pip install ".[cuda13]"` in the source folder.',
}


@dataclasses.dataclass(frozen=True)
class Library:
    """A native back end. If it did not load, `module` is None and `load_error` says why."""

    name: str
    platform: str
    module: Any = None
    load_error: str = ""

    @property
    def target(self) -> str:
        return f"jax_gemm_{self.name}"

    @property
    def quantize_target(self) -> str | None:
        """That of the handler that quantises for a recipe. It is no part of the schema either."""
        has_it = hasattr(self.module, "quantize_handler") or hasattr(self.module, "quantize_stages")
        return f"{self.target}_quantize" if has_it else None

    @functools.cached_property
    def problem(self) -> str:
        """Why programs cannot use it, or else nothing.

        This waits for the first program that needs to know, because it may load cuBLASLt.
        """
        if self.module is not None and self.platform == "cuda":
            return cuda_stack.problem(self.module)
        return self.load_error


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def _switch(variable: str) -> bool:
    """An environment variable that is on unless it is 0."""
    value = os.environ.get(variable) or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{variable} is {value!r}. Set it to 0 or 1, or unset it.")
    return value == "1"


def _cuda_stages(stages_of: Callable[[bool], dict[str, object]]) -> dict[str, object]:
    stages = stages_of(_switch("JAX_GEMM_COMMAND_BUFFERS"))
    # Inside such a fusion, this XLA looks up the wrong buffers for the initialize stage, and can
    # abort on them. Without that stage, a call is prepared when it first executes.
    fuses_slices = re.search(
        r"xla_gpu_enable_dynamic_slice_fusion(?!=(false|0))", os.environ.get("XLA_FLAGS", "")
    )
    if fuses_slices and jax.__version_info__ < (0, 11):
        stages.pop("initialize", None)
    return stages


def load(name: str, platform: str, module_name: str) -> Library:
    def missing(why: str, remedy: str = _REBUILD[name]) -> Library:
        return Library(name, platform, load_error=f"the {name} library {why}. {remedy}")

    try:
        module = importlib.import_module(f"_jax_gemm_native.{module_name}")
    except ModuleNotFoundError:
        return missing("is not part of this build")
    except ImportError as error:
        return missing(f"does not load ({error})")
    is_older = not hasattr(module, "known_isas" if name == "cpu" else "CUDA_MAJOR")
    if module.SCHEMA_VERSION != SCHEMA_VERSION or is_older:
        return missing("belongs to another version of jax_gemm")
    # XLA refuses a handler newer than itself only when it starts, and then all of JAX fails.
    if _jaxlib_ffi_version() < module.FFI_VERSION:
        return missing(
            f"was built for a newer jaxlib than that of JAX {jax.__version__}",
            "Upgrade JAX, or build against this one with `pip install --no-build-isolation .`.",
        )
    if name == "cuda" and (folder := cuda_stack.cublas_wheel_folder(module.CUDA_MAJOR)):
        module.set_cublas_folder(folder)
    library = Library(name, platform, module)
    is_cuda, xla_platform = name == "cuda", "CUDA" if platform == "cuda" else platform
    stages = _cuda_stages(module.stages) if is_cuda else module.handler
    jax.ffi.register_ffi_target(library.target, stages, xla_platform)
    if library.quantize_target:
        stages = _cuda_stages(module.quantize_stages) if is_cuda else module.quantize_handler
        jax.ffi.register_ffi_target(library.quantize_target, stages, xla_platform)
    if name == "cpu":
        jax.ffi.register_ffi_target(TOKEN_TARGET, module.token_handler, platform)
        if hasattr(module, "joint_handler"):
            jax.ffi.register_ffi_target(JOINT_TARGET, module.joint_handler, platform)
    return library


def _cap_isa(module: types.ModuleType, cap: str) -> None:
    if cap not in ISAS:
        raise ValueError(f"JAX_GEMM_ISA is {cap!r}. Set it to one of {ISAS}, or unset it.")
    allowed = ISAS[: ISAS.index(cap) + 1]
    module.select_isa([isa for isa in module.supported_isas() if isa in allowed][-1])


LIBRARIES = {name: load(name, name, name) for name in ("cpu", "cuda")}

# The instruction sets of every architecture, each after those that it is preferred to. The list is
# in ffi/cpu/isa/list.cc, so without the CPU library there are none.
ISAS: tuple[str, ...] = tuple(
    LIBRARIES["cpu"].module.known_isas() if LIBRARIES["cpu"].module else ()
)

if LIBRARIES["cpu"].module and (_cap := os.environ.get("JAX_GEMM_ISA")):
    _cap_isa(LIBRARIES["cpu"].module, _cap.lower())

if LIBRARIES["cuda"].module:
    LIBRARIES["cuda"].module.enable_wgmma(_switch("JAX_GEMM_WGMMA"))

_warned: set[str] = set()


def warn_if_missing(platform: str) -> None:
    """Says once that a platform's native kernels exist, but cannot be used here."""
    library = LIBRARIES.get(platform)
    if library is not None and library.problem and platform not in _warned:
        _warned.add(platform)
        warnings.warn(f"jax_gemm is using XLA's kernels, because {library.problem}", stacklevel=2)


def disabled_checks() -> list[jax.export.DisabledSafetyCheck]:
    """What `jax.export` needs to accept our calls. To load them, a process imports jax_gemm.

    >>> export = jax.export.export(jax.jit(jg.matmul), disabled_checks=jg.disabled_checks())
    >>> export(jnp.ones(3), jnp.ones(3)).call(jnp.ones(3), jnp.ones(3)).tolist()
    3.0
    """
    return [jax.export.DisabledSafetyCheck.custom_call(x.target) for x in LIBRARIES.values()]
