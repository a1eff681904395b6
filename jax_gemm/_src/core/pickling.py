"""The names under which pickles store our classes and functions.

A pickle names a class or a function by its module, and must load in every later version. So each
claims a public module as its own, and can then move freely between the private ones. Release 0.1.0
did not do that. Its private modules therefore live on here, as forwarding addresses.
"""

import importlib
import sys
import types
from collections.abc import Callable

# For each public module, the private modules of 0.1.0 and the names that pickles look for in them.
_RELEASED = {
    "jax_gemm": {
        "_accelerate": ("accelerate",),
        "_activation": ("Clamp",),
        "_api": ("matmul", "matmul_aux", "matmul_dact", "mlp"),
        "_config": ("Config",),
        "_dot_general": ("dot_general",),
        "_explain": ("explain",),
        "_gated": ("Gated",),
        "_gemm": ("gemm",),
        "_integer": ("Requantize", "integer_matmul"),
        "_moe": ("moe",),
        "_native": ("disabled_checks",),
        "_packed": ("Packed", "pack"),
        "_primitive": ("gemms_saveable",),
        "_qarray": ("QArray", "quantize"),
        "_ragged": ("ragged_dot", "ragged_dot_general"),
        "_view": ("view",),
    },
    "jax_gemm.pickled": {
        "_explain": ("Explained", "Explanation"),
        "_packed": ("Format",),
        "_view": ("Layout", "View"),
    },
    "jax_gemm.nnx": {
        "_nnx_inference": (
            "PackedExperts",
            "PackedKernel",
            "PackedLinear",
            "PackedParam",
            "for_inference",
        ),
        "_nnx_layers": ("Experts",),
    },
}


def publish(module: str, *members: Callable[..., object]) -> None:
    """Makes pickles and printed values name these classes and functions as those of `module`."""
    for member in members:
        member.__module__ = module


class _ReleasedModule(types.ModuleType):
    """It imports a name's present module only when a pickle asks, because Flax is optional."""

    def __getattr__(self, name: str) -> object:
        private = self.__name__.removeprefix("jax_gemm.")
        for public, modules in _RELEASED.items():
            if name in modules.get(private, ()):
                return getattr(importlib.import_module(public), name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def restore_released_modules() -> None:
    """Python imports a package before its modules, so a pickle always finds these in time."""
    for modules in _RELEASED.values():
        for private in modules:
            sys.modules[f"jax_gemm.{private}"] = _ReleasedModule(f"jax_gemm.{private}")
