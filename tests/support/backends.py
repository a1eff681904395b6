"""Forces each back end in turn, and fails a test in which that back end did not run."""

import collections
import functools
import os
import pathlib
import subprocess
import sys
from unittest import mock

import jax
from absl.testing import parameterized

import jax_gemm as jg
from jax_gemm._src.backends import native
from jax_gemm._src.reference import grouped_lax, reference

CPU = ("cpu-portable", "cpu-avx2", "cpu-avx512")
# The other instruction sets differ from one of those only in their integer kernels.
INTEGER_CPU = tuple(f"cpu-{isa}" for isa in native.ISAS)
# The CUDA handler on the host, with a cuBLASLt that refuses nothing, epilogues, or everything.
HOST = ("host-nothing", "host-epilogues", "host-everything")
NATIVE = (*CPU, *HOST, "cuda")
ALL = (*NATIVE, "xla")
# Those that run on the CPU's devices, of which there are enough for a mesh.
ON_HOST_DEVICES = tuple(backend for backend in ALL if backend != "cuda")
# Grouped products need no cuBLASLt, but differ by GPU: plain kernels, mma.sync, and on
# sm_90 our wgmma kernel.
GROUPED_HOST = ("host-sm75", "host-sm80", "host-sm90")
# A GPU also runs the kernels of the older ones.
GROUPED_CUDA = ("cuda-sm75", "cuda-sm80", "cuda")
GROUPED = (*CPU, *GROUPED_HOST, *GROUPED_CUDA, "xla")
# What TPUs and AMD GPUs do with grouped products, on the CPU.
RAGGED_DOT = "xla-ragged_dot"
ENCODED = (*INTEGER_CPU, "host-nothing", "host-everything", "cuda", "xla")
# For tests of the rules in Python, which are the same for every instruction set.
ONE_OF_EACH = ("cpu", "host-nothing", "cuda", "xla")

FUNCTIONS = (
    "accelerate",
    "matmul",
    "gemm",
    "dot_general",
    "mlp",
    "matmul_aux",
    "matmul_dact",
    "ragged_dot",
    "ragged_dot_general",
    "moe",
    "integer_matmul",
)

# Back ends whose absence is a failure, and not a reason to skip.
REQUIRED = os.environ.get("JAX_GEMM_TEST_REQUIRE", "").split()
# Back ends to leave out, where another run covers them.
SKIPPED = os.environ.get("JAX_GEMM_TEST_SKIP", "").split()

cpu_module = native.LIBRARIES["cpu"].module


@functools.cache
def host_library():
    """The CUDA handler, registered for the CPU platform."""
    return native.load("cuda", "cpu", "cuda_host")


def gpu():
    try:
        return jax.devices("cuda")[0]
    except RuntimeError:
        return None


def run_python(code, *args, **environment):
    return subprocess.run(
        [sys.executable, "-c", code, *args],
        cwd=pathlib.Path(__file__).parents[2],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


class BackendTest(parameterized.TestCase):
    """After `use`, `self.matmul` and the like run on that back end, in full float32."""

    def unavailable(self, backend, reason):
        if any(backend.startswith(name) for name in REQUIRED):
            self.fail(f"{backend} is required, but {reason}")
        self.skipTest(reason)

    def use(self, backend, *, must_run=True):
        if backend in SKIPPED or (backend == RAGGED_DOT and "xla" in SKIPPED):
            self.skipTest(f"JAX_GEMM_TEST_SKIP names {backend}")
        family, _, variant = backend.partition("-")
        self.backend = "cuda" if family == "host" else family
        device = gpu() if family == "cuda" else jax.devices("cpu")[0]
        if device is None:
            self.unavailable(backend, "there is no GPU")
        self.enter_context(jax.default_device(device))
        self.enter_context(jax.default_matmul_precision("highest"))

        calls = getattr(self, f"_use_{family}")(backend, variant)
        before = calls()
        if must_run:
            self.addCleanup(lambda: self.assertGreater(calls(), before, f"{backend} did not run"))
        self.config = jg.Config(backend=self.backend)
        for name in FUNCTIONS:
            setattr(self, name, functools.partial(getattr(jg, name), config=self.config))

    def _use_cpu(self, backend, isa):
        isa = isa or cpu_module.selected_isa()
        if isa not in cpu_module.supported_isas():
            self.unavailable(backend, f"this processor has no {isa}")
        self.addCleanup(cpu_module.select_isa, cpu_module.selected_isa())
        cpu_module.select_isa(isa)
        return functools.partial(cpu_module.calls, isa)

    def _enable_wgmma(self, module):
        self.addCleanup(module.enable_wgmma, module.wgmma_enabled())
        module.enable_wgmma(True)

    def _use_cuda(self, backend, variant):
        library = native.LIBRARIES["cuda"]
        if library.module is None:
            self.unavailable(backend, library.problem)
        self._enable_wgmma(library.module)
        if variant.startswith("sm"):
            library.module.limit_capability(int(variant[2:]))
            self.addCleanup(library.module.limit_capability, 2**31 - 1)
        return library.module.calls

    def _use_host(self, backend, variant):
        library = host_library()
        if library.module is None:
            self.unavailable(backend, "the host double needs a build with JAX_GEMM_TESTING")
        self.enter_context(mock.patch.dict(native.LIBRARIES, cuda=library))
        self.host = library.module
        self._enable_wgmma(self.host)
        sm = {"sm75": 75, "sm89": 89, "sm90": 90}.get(variant, 80)
        refusal = variant if backend in HOST else "nothing"
        self.order_threads = lambda last_first: self.host.configure(
            self.host.Refuse[refusal], last_first, sm
        )
        # Between them, the variants that launch each of our kernels run both orders of threads.
        self.order_threads(variant in ("everything", "sm75", "sm90"))
        self.host.take_record()
        return self.host.calls

    def _use_xla(self, backend, _):
        # Compiled programs would hide the lowering from the spy.
        jax.clear_caches()
        module, name = reference, "lax_product"
        if backend == RAGGED_DOT:
            module, name = grouped_lax, "product"
            self.enter_context(mock.patch.object(module, "PLATFORMS", ("cpu",)))
            self.addCleanup(jax.clear_caches)
        spy = self.enter_context(mock.patch.object(module, name, wraps=getattr(module, name)))
        return lambda: spy.call_count

    def pretend_version(self, version):
        self.addCleanup(self.host.pretend_version, 0)
        self.host.pretend_version(version)

    def record(self):
        """What the host double has done since the last look."""
        return collections.Counter(self.host.take_record())

    def run_natively(self, fn, *args):
        """Runs `jit(fn)`, having checked that no product in it went to another back end."""
        lowered = jax.jit(fn).lower(*args)
        text = lowered.as_text()
        self.assertNotIn("@jax_gemm" if self.backend == "xla" else "stablehlo.dot_general", text)
        return jax.block_until_ready(lowered.compile()(*args))
