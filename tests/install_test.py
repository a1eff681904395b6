"""What a user meets around the kernels: the environment, missing libraries, memory, the docs."""

import doctest
import importlib
import os
import pathlib
import re
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jax_gemm as jg
from jax_gemm import _native
from tests import backends
from tests.backends import run_python

ROOT = pathlib.Path(__file__).parent.parent
HUGE = unittest.skipUnless(
    os.environ.get("JAX_GEMM_TEST_HUGE"), "needs 16 GiB; set JAX_GEMM_TEST_HUGE=1"
)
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
        result = run_python(CHECK, "check", JAX_PLATFORMS="cpu", XLA_FLAGS="")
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
        if _native.LIBRARIES["cuda"].module is None:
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
        self.assertEqual(result.stderr.count("JAX_GEMM_CUDA=1 pip install"), 1, result.stderr)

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
        pytest.importorskip("flax")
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

    def test_the_cuda_library_loads_without_a_driver(self):
        if importlib.util.find_spec("_jax_gemm_native.cuda") is None:
            self.skipTest("this build has no CUDA library")
        self.assertEqual(_native.LIBRARIES["cuda"].problem, "")

    def test_the_version_is_the_distribution_s(self):
        self.assertIn(f'\nversion = "{jg.__version__}"', (ROOT / "pyproject.toml").read_text())

    @parameterized.parameters("jax_gemm", "jax_gemm.nnx", "jax_gemm.linen")
    def test_examples_in_docstrings(self, module_name):
        if module_name != "jax_gemm":
            pytest.importorskip("flax")
        module = importlib.import_module(module_name)
        for name in module.__all__:
            finder, runner = doctest.DocTestFinder(recurse=False), doctest.DocTestRunner()
            (examples,) = finder.find(
                getattr(module, name), name, False, {"jax": jax, "jnp": jnp, "jg": jg}
            )
            failed, tried = runner.run(examples)
            self.assertEqual((failed, tried > 0), (0, True), name)

    def test_examples_in_the_manual(self):
        pytest.importorskip("flax")
        pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
        scope, ran = {}, 0
        for page in pages:
            for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
                exec(compile(block, page.name, "exec"), scope)
                ran += 1
        self.assertGreater(ran, 2)


class MemoryTest(backends.BackendTest):
    def test_cpu_scratch_is_bounded(self):
        self.use("cpu")
        x, w = np.ones((2100, 1100), jnp.bfloat16), np.ones((1100, 1100), jnp.bfloat16)
        layer = jax.jit(lambda x, w: self.matmul(x, jg.Gated(w, w))).lower(x, w).compile()
        self.assertTrue((layer(x, w) == jnp.bfloat16(1100**2)).all())
        self.assertLessEqual(layer.memory_analysis().temp_size_in_bytes, 0)
        self.assertBetween(backends.cpu_module.scratch_bytes(), 1, 32 << 20)

    @HUGE
    def test_algorithm_66_is_avoided_for_lines_2_to_the_31_bytes_apart(self):
        self.use("host-nothing")
        self.pretend_version(130100)
        buffer, w = jnp.ones(2**29 + 6), np.ones((6, 2), "f")
        for stride, algorithm in ((2**29 - 1, 66), (2**29, 1)):
            np.testing.assert_array_equal(self.gemm(jg.view(buffer, (2, 6), (stride, 1)), w), 6)
            self.assertEqual(self.record()["algorithm"], algorithm)

    @HUGE
    @parameterized.parameters("cpu", "cuda")
    def test_over_2_to_the_31_elements(self, backend):
        self.use(backend)
        rows, width = 2**19 + 5, 4096
        column = (np.arange(rows) % 251).astype("float16")
        big = self.matmul(column[:, None], np.ones((1, width), "float16"))
        for transpose_b in (False, True):
            ones = np.ones((9, width) if transpose_b else (width, 1), "float32")
            sums = self.matmul(
                big,
                ones.astype("float16"),
                transpose_b=transpose_b,
                preferred_element_type="float32",
            )
            np.testing.assert_array_equal(sums[:, -1], column.astype("float32") * width)
        last = self.matmul((np.arange(rows) == rows - 1).astype("float16"), big)
        np.testing.assert_array_equal(last, np.full(width, column[-1]))

        # As rows, as experts' weights, and as the gradients of each.
        sizes, w = [rows - 3, 0, 2], np.ones((3, width, 8), "float16")
        y, pull = jax.vjp(lambda x, w: self.ragged_dot(x, w, sizes), big, w / width)
        np.testing.assert_array_equal(y[:, -1], np.append(column[:-1], 0))
        dx, dw = pull(jnp.ones_like(y))
        np.testing.assert_array_equal(dx[-3:, -1], [8 / width, 8 / width, 0])
        np.testing.assert_array_equal(dw[1:, -1, -1], [0, column[-3:-1].sum()])
        del dx, pull
        last_expert = (np.arange(rows) == rows - 1).astype("int8")
        y, pull = jax.vjp(
            lambda w: self.ragged_dot(np.ones((1, 1), "float16"), w, last_expert), big[:, None]
        )
        np.testing.assert_array_equal(y[0], np.full(width, column[-1]))
        np.testing.assert_array_equal(pull(jnp.ones_like(y))[0][-2:, 0, -1], [0, 1])

    @HUGE
    @parameterized.parameters("host-sm75", "host-sm80", "host-sm90", "cuda", "xla")
    def test_an_expert_beyond_2_to_the_31_elements(self, backend):
        self.use(backend)
        w, sizes = np.zeros((2**16 + 1, 8, 4096), jnp.bfloat16), np.zeros(2**16 + 1, np.int32)
        w[-1], sizes[-1] = 3, 2
        y = self.ragged_dot(np.ones((2, 8), jnp.bfloat16), w, sizes)
        np.testing.assert_array_equal(np.asarray(y).astype("float32"), 24)
