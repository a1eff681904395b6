"""What a user meets around the kernels: the environment, and missing libraries."""

import importlib.util
import pathlib
import re
import tomllib

import jax
from absl.testing import parameterized

import jax_gemm as jg
from jax_gemm._src.backends import native
from jax_gemm._src.core import version
from tests.support import backends
from tests.support.backends import run_python
from tests.support.required import import_or_skip

ROOT = pathlib.Path(__file__).parents[2]
KERNEL = """
import jax_gemm as jg, numpy as np
x = np.ones((9, 9), "f")
print(jg.explain(jg.matmul, x, x, platform="cpu")[0].kernel)
"""
# With the portable kernels, integers lose their last bit.
CHECK = """
import runpy, jax, _jax_gemm_native.cpu as cpu
get = jax.device_get
is_faulty = lambda y: y.dtype == "int32" and cpu.selected_isa() == "portable"
jax.device_get = lambda y: get(y) & ~1 if is_faulty(y) else get(y)
runpy.run_module("jax_gemm", run_name="__main__")
"""


class InstallTest(parameterized.TestCase):
    def output_of(self, code, **environment):
        result = run_python(code, **environment)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result

    def test_main_checks_and_times_the_kernels(self):
        report = self.output_of(
            "import runpy; runpy.run_module('jax_gemm', run_name='__main__')"
        ).stdout
        self.assertIn(jg.__version__, report)
        self.assertEqual(len(re.findall(r"\bok\b", report)), 4, report)

    def test_check_finds_just_the_fault_that_is_planted(self):
        flags = backends.flags_for_devices(1)
        result = run_python(CHECK, "check", JAX_PLATFORMS="cpu", XLA_FLAGS=flags)
        self.assertEqual(result.returncode, 1, result.stderr)
        isas = backends.cpu_module.supported_isas()
        self.assertRegex(result.stdout, " +".join((*isas, "xla")))
        failures = re.findall(r"^(\w+): (.*), .*: the error is", result.stdout, re.MULTILINE)
        self.assertEqual(set(failures), {("portable", "exact integers")}, result.stdout)
        right, total = map(int, re.search(r"(\d+) of (\d+) calls", result.stdout).groups())
        self.assertEqual(total - right, len(failures), result.stdout)

    def test_jax_gemm_isa_is_a_cap(self):
        self.assertStartsWith(self.output_of(KERNEL, JAX_GEMM_ISA="portable").stdout, "portable")
        best = backends.cpu_module.supported_isas()[-1]
        self.assertStartsWith(self.output_of(KERNEL, JAX_GEMM_ISA="avx512").stdout, best)
        self.assertIn("JAX_GEMM_ISA is 'sse'", run_python(KERNEL, JAX_GEMM_ISA="sse").stderr)

    def test_jax_gemm_wgmma_switches_that_kernel(self):
        if native.LIBRARIES["cuda"].module is None:
            self.skipTest("this build has no CUDA library")
        code = """
import jax_gemm as jg, numpy as np
x = np.ones((8, 8), "float16")
print(jg.explain(lambda x: jg.matmul(x, x, activation="silu"), x, platform="cuda"))
"""
        self.assertIn("wgmma", self.output_of(code, JAX_GEMM_WGMMA="").stdout)
        self.assertNotIn("wgmma", self.output_of(code, JAX_GEMM_WGMMA="0").stdout)
        self.assertIn("JAX_GEMM_WGMMA is 'on'", run_python(code, JAX_GEMM_WGMMA="on").stderr)

    def test_a_build_without_cuda_says_once_how_to_get_it(self):
        result = self.output_of("""
import sys, warnings
sys.modules["_jax_gemm_native.cuda"] = None
import jax, numpy as np, jax_gemm as jg
warnings.simplefilter("always")
for n in (2, 3):
    x = np.ones((n, n), "f")
    lowered = jax.jit(jg.matmul).trace(x, x).lower(lowering_platforms=("cuda",))
    assert "dot_general" in lowered.as_text()
""")
        self.assertEqual(result.stderr.count("JAX_GEMM_CUDA=13 pip install"), 1, result.stderr)

    def test_flax_is_optional(self):
        output = self.output_of("""
import sys
sys.modules["flax"] = None
import jax_gemm as jg
assert jg.accelerate(lambda x: x)(1) == 1
for name in ("nnx", "linen"):
    try:
        getattr(jg, name)
    except ModuleNotFoundError as error:
        print(error)
""")
        self.assertEqual(output.stdout.count("pip install flax"), 2, output.stdout)

    def test_a_flax_that_does_not_fit_this_jax(self):
        import_or_skip("flax")
        result = run_python("import sys; sys.modules['flax.nnx'] = None; import jax_gemm.nnx")
        self.assertIn(f'pip install "jax<{jax.__version__}"', result.stderr)

    def test_a_build_for_a_newer_jaxlib_leaves_jax_working(self):
        result = self.output_of(
            """
import _jax_gemm_native.cpu
_jax_gemm_native.cpu.FFI_VERSION = (99, 0)
import numpy as np, jax_gemm as jg
print(jg.matmul(np.ones(3), np.ones(3)))
""",
            JAX_PLATFORMS="cpu",
        )
        self.assertEqual(result.stdout.strip(), "3.0")
        self.assertIn("built for a newer jaxlib", result.stderr)

    def test_a_jax_that_is_too_old_is_named(self):
        code = "import jax; jax.__version_info__ = (0, 10, 1); import jax_gemm"
        self.assertIn("needs JAX 0.10.2 or later", run_python(code).stderr)

    def test_the_cuda_library_loads_without_a_driver(self):
        if importlib.util.find_spec("_jax_gemm_native.cuda") is None:
            self.skipTest("this build has no CUDA library")
        self.assertEqual(native.LIBRARIES["cuda"].problem, "")

    def test_the_versions_are_the_distribution_s(self):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        self.assertEqual(project["version"], jg.__version__)
        self.assertIn("jax>={}.{}.{}".format(*version.OLDEST_JAX), project["dependencies"])
