"""Prepares each test process: its devices, its memory, and how XLA compiles for it.

The suite compiles tens of thousands of small programs and runs most of them once, so compiling is
most of its cost.
"""

import ctypes
import gc
import os
import platform
import tempfile

import pytest
from absl.testing import parameterized

from scripts.evidence import journal
from tests.support import sample

os.environ["XLA_FLAGS"] = " ".join(
    (
        # This turns off only LLVM's passes. XLA's own, which decide fusion, copies, collectives
        # and memory, run as they do for users. A level in the caller's XLA_FLAGS overrides it.
        "--xla_backend_optimization_level=0",
        os.environ.get("XLA_FLAGS", ""),
        # Several devices give XLA's pool several threads on any machine, and let the sharding
        # tests run.
        "--xla_force_host_platform_device_count=8",
    )
)
# The oracles' products are small, and BLAS's idle threads would spin on the other workers' cores.
# NumPy reads this when it is imported, so this file imports JAX only inside its functions.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Poisons new allocations, XLA's results and our scratch among them, with huge floats or NaN.
# Otherwise an element that is never written could still hold the right value from an earlier call.
if platform.libc_ver()[0] == "glibc":
    M_PERTURB = -6
    ctypes.CDLL(None).mallopt(M_PERTURB, 0x80)


def pytest_configure(config):
    """Compiles each program once, although a test lowers it again for each instruction set.

    Every process has a new folder, because JAX does not write the cache's entries atomically.
    """
    import jax

    folder = tempfile.TemporaryDirectory(prefix="jax_gemm_tests_")
    config.add_cleanup(folder.cleanup)
    jax.config.update("jax_compilation_cache_dir", folder.name)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Otherwise lowering records pytest's deep stack for each operation.
    jax.config.update("jax_traceback_in_locations_limit", 0)

    if os.environ.get(journal.VARIABLE):
        from tests.support import gpu_run

        config.pluginmanager.register(gpu_run.Recorder())


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would visit all that was imported."""
    gc.freeze()
    gc.set_threshold(50_000, 20)


# It comes before `-k`, so that selecting tests does not change the sample.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    ids = [x.instance.id() for x in items if isinstance(x.instance, parameterized.TestCase)]
    sample.LEFT_OUT.update(sample.leave_out(ids, sample.SIZE))


@pytest.fixture(autouse=True, scope="module")
def unload_programs():
    """Each loaded program holds memory mappings, and Linux limits how many a process may have."""
    import jax

    yield
    jax.clear_caches()
