"""What releases have promised: their interface, and what users could store with them.

`python -m tests.release` writes the folder of the current version. Folders of released versions
only gain files, and the definitions here that made them are never changed; new ones are added.
"""

import functools
import importlib
import inspect
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemm as jg
from tests.support import oracle
from tests.support import quantized_oracle as exact

FOLDERS = sorted(pathlib.Path(__file__).parent.glob("v*"))
MODULES = ("jax_gemm", "jax_gemm.nnx", "jax_gemm.linen", "jax_gemm.formats")
# Only JAX and jax_gemm call these methods, so they are no part of the interface.
_PYTREE_METHODS = ("tree_unflatten", "unchecked")


def _parameters(function):
    found = []
    function = function.__init__ if inspect.isclass(function) else function
    for p in inspect.signature(function).parameters.values():
        is_plain = isinstance(p.default, str | int | float | None)
        default = repr(p.default) if is_plain else getattr(p.default, "__name__", "...")
        found.append(f"{p.name} {p.kind.name.lower()} {default.replace('_empty', 'required')}")
    return found


def _callables(name, value):
    yield name, value
    for member in vars(value) if inspect.isclass(value) else ():
        is_private = member.startswith("_") or member.isupper() or member in _PYTREE_METHODS
        if member == "__call__" or not is_private:
            yield f"{name}.{member}", getattr(value, member)


def interface(module_name):
    """Each public name, with its parameters if it has any."""
    module = importlib.import_module(module_name)
    return {
        name: _parameters(value) if callable(value) else []
        for public in module.__all__
        for name, value in _callables(f"{module_name}.{public}", getattr(module, public))
    }


def members():
    """Every public class and function, which a pickle stores by name."""
    modules = map(importlib.import_module, MODULES)
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def explanation():
    return jg.explain(jg.matmul, numbers(2, 3), numbers(3, 4), platform="tpu")


def numbers(*shape, dtype="float32"):
    """Whole numbers from -7 to 7, from a formula, because NumPy's generators may change."""
    i = np.arange(np.prod(shape)).reshape(shape)
    return ((i * i * 7 + i // 3) % 15 - 7).astype(jnp.dtype(dtype))


def options():
    """The options that users may pickle. `config` has another value than the default throughout."""
    return {
        "config": jg.Config("xla", 1, 2, 3, 4, False, 5, True),
        "hints": jg.Config(sm_count=1),
        "clamp": jg.Clamp(-0.125, 0.25),
    }


def programs():
    """For each name: our function, its arguments, and NumPy's result."""
    x, w, b, sizes = numbers(5, 16) / 16, numbers(16, 20) / 8, numbers(20), np.int32([2, 0, 2])
    experts, z = numbers(3, 16, 20), numbers(5, 16) / 4
    a8, b8 = numbers(5, 16, dtype="int8"), numbers(16, 20, dtype="int8")
    int4 = jg.QArray(b8.astype(jnp.int4), abs(numbers(2, 20)) + 1)
    int8 = jg.QArray(b8, abs(numbers(1, 20)) + 1, numbers(1, 20, dtype="int8"))
    gated, clamp, ct = jg.Gated(w, -w), jg.Clamp(-1, 2), numbers(5, 20)
    return {
        "epilogue": (
            lambda x, w, r: jg.matmul(x, w, activation=clamp, residual=r),
            (x, gated, b),
            oracle.matmul(x, gated, None, clamp, b)[0],
        ),
        "dbias": (
            lambda *args: jg.matmul_dact(*args, activation="gelu")[1],
            (ct, w, z),
            oracle.matmul_dact(ct, w, z, "gelu")[1][0][0],
        ),
        "ragged": (
            functools.partial(jg.ragged_dot, activation="silu", config=jg.Config(avg_m=2)),
            (x, experts, sizes),
            oracle.ragged_dot(x, experts, sizes, None, "silu")[0],
        ),
        "ragged_k": (
            lambda x, w, sizes, ct: jax.vjp(lambda w: jg.ragged_dot(x, w, sizes), w)[1](ct)[0],
            (x, experts, sizes, ct),
            oracle.ragged_gradients(x, experts, sizes, ct)[1][0],
        ),
        "view": (
            lambda a, b, c: jg.gemm(a, b, c, alpha=2, beta=3),
            (jg.view(x.T.ravel(), (5, 16), (1, 5)), w, ct),
            oracle.gemm(x, w, ct, 2, 3)[0],
        ),
        "int4": (jg.matmul, (x, jg.pack(int4)), oracle.matmul(x, exact.dequantize(int4))[0]),
        "qarray": (jg.matmul, (x, int8), oracle.matmul(x, exact.dequantize(int8))[0]),
        "dynamic": (
            jg.matmul,
            (x, jg.pack(int8, activations="int8")),
            oracle.matmul(exact.quantized_rows(x), exact.dequantize(int8))[0],
        ),
        "requantized": (
            lambda a, b, rule: jg.integer_matmul(a, b, a_zero_point=1, requantize=rule),
            (a8, jg.pack(b8), jg.Requantize(2**30, -1, 3)),
            exact.requantize(exact.integer_matmul(a8, b8, 0, 1), 2**30, -1, 3, -128, 127),
        ),
    }
