"""Forces each back end in turn, and fails a test in which that back end did not run."""

import collections
import concurrent.futures
import functools
import itertools
import json
import os
import pathlib
import socket
import subprocess
import sys
from unittest import mock

import jax
from absl.testing import parameterized

import jax_gemm as jg
from jax_gemm._src.backends import native
from jax_gemm._src.reference import grouped_lax, reference
from tests.support import processor, sample
from tests.support.required import REQUIRED

# Every instruction set in the library's list, so a new one is tested without a change here.
INTEGER_CPU = tuple(f"cpu-{isa}" for isa in native.ISAS)
# These use another set's float kernels, so the tests of floats would only repeat themselves.
ONLY_INTEGER_KERNELS = ("dotprod", "i8mm", "avxvnni")
CPU = tuple(f"cpu-{isa}" for isa in native.ISAS if isa not in ONLY_INTEGER_KERNELS)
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
    "cross_entropy",
)

# Back ends to leave out, where another run covers them.
SKIPPED = os.environ.get("JAX_GEMM_TEST_SKIP", "").split()

cpu_module = native.LIBRARIES["cpu"].module

_xla_runs = itertools.count(1)
# A part of the key of all JAX's caches, which keeps apart what was lowered as for a TPU.
_as_for_a_tpu = jax.make_user_context(False)
# Another, without which XLA could replay a graph that it captured with another GPU's kernels.
_gpu_variant = jax.make_user_context("")


@functools.cache
def host_library():
    """The CUDA handler, registered for the CPU platform."""
    return native.load("cuda", "cpu", "cuda_host")


def gpu():
    try:
        return jax.devices("cuda")[0]
    except RuntimeError:
        return None


def flags_for_devices(count):
    """The suite's XLA_FLAGS with another number of CPU devices. The last of two flags wins."""
    return f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count={count}"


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


_JOIN_HOSTS = """
import json, sys
import jax
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1],
                           cluster_detection_method="deactivate", initialization_timeout=120)
"""


def run_on_two_hosts(code, *args):
    """Each process has two CPU devices. Returns the JSON that each prints last."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {
        "XLA_FLAGS": flags_for_devices(2),
        "JAX_PLATFORMS": "cpu",
        "no_proxy": "127.0.0.1",
    }

    def run(number):
        result = run_python(_JOIN_HOSTS + code, address, number, *args, **environment)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout.splitlines()[-1])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, "01"))


class BackendTest(parameterized.TestCase):
    """After `use`, `self.matmul` and the like run on that back end, in full float32."""

    def unavailable(self, backend, reason):
        isas = processor.isas() if "processor" in REQUIRED else ()
        if backend.removeprefix("cpu-") in isas or backend.startswith(tuple(REQUIRED)):
            self.fail(f"{backend} is required, but {reason}")
        self.skipTest(reason)

    def use(self, backend, *, must_run=True):
        if backend in SKIPPED or (backend == RAGGED_DOT and "xla" in SKIPPED):
            self.skipTest(f"JAX_GEMM_TEST_SKIP names {backend}")
        if self.id() in sample.LEFT_OUT:
            self.skipTest("JAX_GEMM_TEST_SAMPLE leaves out this case")
        family, _, variant = backend.partition("-")
        self.backend = "cuda" if family == "host" else family
        self.config = jg.Config(backend=self.backend)
        device = gpu() if family == "cuda" else jax.devices("cpu")[0]
        if device is None:
            self.unavailable(backend, "there is no GPU")
        self.enter_context(jax.default_device(device))
        self.enter_context(jax.default_matmul_precision("highest"))

        calls = getattr(self, f"_use_{family}")(backend, variant)
        before = calls()
        if must_run:
            self.addCleanup(lambda: self.assertGreater(calls(), before, f"{backend} did not run"))
        for name in FUNCTIONS:
            setattr(self, name, functools.partial(getattr(jg, name), config=self.config))

    def _use_cpu(self, backend, isa):
        isa = isa or cpu_module.selected_isa()
        if isa not in cpu_module.supported_isas():
            self.unavailable(backend, f"the library finds no {isa} on this processor")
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
        self.enter_context(_gpu_variant(variant))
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
        # An earlier test's program would hide the lowering from the spy. So each test has its own
        # value of a hint that XLA does not read, which makes JAX lower its products again.
        self.config = jg.Config("xla", max_workspace=next(_xla_runs))
        module, name = reference, "lax_product"
        if backend == RAGGED_DOT:
            module, name = grouped_lax, "product"
            self.enter_context(mock.patch.object(module, "PLATFORMS", ("cpu",)))
            self.enter_context(_as_for_a_tpu(True))
        spy = self.enter_context(mock.patch.object(module, name, wraps=getattr(module, name)))
        return lambda: spy.call_count

    def stage(self, how):
        """Changes how the host double plays XLA's stages."""
        self.addCleanup(self.host.set_staging, self.host.Staging.capture)
        self.host.set_staging(self.host.Staging[how])

    def distrust_routes(self):
        """Makes the host double test its routes and warn, as on a GPU without a record."""
        self.addCleanup(self.host.trust_routes, True)
        self.host.trust_routes(False)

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
