"""The code in the manual and in the docstrings runs, and the reference lists every public name."""

import doctest
import importlib
import pathlib
import re

import jax
import jax.numpy as jnp
from absl.testing import parameterized

import jax_gemm as jg
from tests import release
from tests.support import backends
from tests.support.required import import_or_skip

ROOT = pathlib.Path(__file__).parents[2]
OPTIONAL_PACKAGES = ("equinox", "flax", "optax", "orbax")


def script_of(page):
    """Its blocks of Python. Each keeps its line numbers, for the sake of tracebacks."""
    script = ""
    for i, part in enumerate(re.split(r"(?s)```python(\n.*?)```", page.read_text("utf-8"))):
        script += part if i % 2 else "\n" * part.count("\n")
    return script


def pages_with_code(*patterns):
    pages = (page for pattern in patterns for page in sorted(ROOT.glob(pattern)))
    return [page.relative_to(ROOT).as_posix() for page in pages if script_of(page).strip()]


def import_what_is_needed(script):
    for package in OPTIONAL_PACKAGES:
        if re.search(rf"(import|from) {package}\b", script):
            import_or_skip(package)


def public_module(name):
    if name in ("jax_gemm.nnx", "jax_gemm.linen"):
        import_or_skip("flax")
    return importlib.import_module(name)


class ManualTest(parameterized.TestCase):
    @parameterized.parameters(pages_with_code("README.md", "docs/*.md"))
    def test_a_page_runs_by_itself(self, page):
        script, scope = script_of(ROOT / page), {}
        import_what_is_needed(script)
        exec(compile(script, page, "exec"), scope)
        self.assertIs(scope["jg"], jg)

    @parameterized.parameters(pages_with_code("docs/guides/*.md"))
    def test_a_guide_runs_as_a_new_process(self, page):
        """Each guide asserts its own results. One of them also sets the number of devices."""
        script = script_of(ROOT / page)
        import_what_is_needed(script)
        self.assertRegex(script, r"\bassert")
        result = backends.run_python(script, XLA_FLAGS=backends.flags_for_devices(1))
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertNotIn("UserWarning", result.stderr)

    def test_every_guide_has_code_and_is_in_the_readme(self):
        listed = re.findall(
            r"\((docs/guides/[\w-]+\.md)\)", (ROOT / "README.md").read_text("utf-8")
        )
        self.assertNotEmpty(listed)
        self.assertSameElements(listed, pages_with_code("docs/guides/*.md"))

    @parameterized.parameters(*release.MODULES)
    def test_the_reference_lists_every_public_name(self, module):
        reference = (ROOT / "docs/api.rst").read_text("utf-8")
        listed = re.findall(rf"(?m)^\.\. auto\w+:: {re.escape(module)}\.(\w+)(?:\(\))?$", reference)
        self.assertCountEqual(listed, public_module(module).__all__)

    @parameterized.parameters(*release.MODULES)
    def test_examples_in_docstrings(self, module_name):
        module = public_module(module_name)
        for name in module.__all__:
            finder, runner = doctest.DocTestFinder(recurse=False), doctest.DocTestRunner()
            (examples,) = finder.find(
                getattr(module, name), name, False, {"jax": jax, "jnp": jnp, "jg": jg}
            )
            failed, tried = runner.run(examples)
            self.assertEqual((failed, tried > 0), (0, True), name)
