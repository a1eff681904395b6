"""The examples that need no download. Each fails if it disagrees with its reference."""

import re

from absl.testing import parameterized

from tests.support import backends
from tests.support.required import import_or_skip


def run(name, *args):
    code = f"import runpy; runpy.run_module('examples.{name}', run_name='__main__')"
    return backends.run_python(code, *args, XLA_FLAGS="")


class ExamplesTest(parameterized.TestCase):
    def test_moe_learns_like_stock_jax(self):
        result = run("moe", "--steps=10", "--experts=4")
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        first, *_, last = re.findall(r"^ +\d+ +(\S+) +(\S+)$", result.stdout, re.MULTILINE)
        self.assertLess(float(last[0]), float(first[0]) - 1)
        self.assertAlmostEqual(*map(float, last), delta=0.02)

    def test_moe_plots_a_recipe_beside_the_floats(self):
        result = run("moe", "--steps=6", "--experts=2", "--recipe", "int8")
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertLess(abs(float(re.search(r"int8 ends (\S+)%", result.stdout)[1])), 2)

    def test_lora_explains_a_bad_file(self):
        import_or_skip("flax")
        result = run("lora", "no such file")
        self.assertEqual(result.returncode, 1)
        self.assertIn("Cannot read", result.stderr)

    @parameterized.parameters(("no such file", "Cannot read"), ("jax_gemm/py.typed", "has 0 bytes"))
    def test_moe_explains_a_bad_file(self, name, message):
        result = run("moe", name)
        self.assertEqual(result.returncode, 1)
        self.assertIn(message, result.stderr)

    def test_sharded_training(self):
        result = run("sharded_training", "--steps=5")
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertLen(re.findall(r"collectives in a step: \d+ all-reduce\n", result.stdout), 2)
