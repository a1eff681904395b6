"""The rules for the source tree that import-linter cannot check."""

import collections
import pathlib
import re

from absl.testing import absltest

ROOT = pathlib.Path(__file__).parents[2]
CPP = (".h", ".cc", ".cu", ".cuh")
# A folder that passes this limit needs to be divided.
MAX_UNITS = 20


def sources(folder, suffixes):
    found = (path for path in (ROOT / folder).rglob("*") if path.suffix in suffixes)
    return sorted(path.relative_to(ROOT) for path in found)


class LayoutTest(absltest.TestCase):
    def test_the_product_includes_nothing_from_testing(self):
        product = [path for path in sources("ffi", CPP) if not path.is_relative_to("ffi/testing")]
        self.assertNotEmpty(product)
        include = re.compile(r'^\s*#\s*include\s*["<](?:.*/)?testing/.*', re.MULTILINE)
        found = [
            f"{path}: {line}"
            for path in product
            for line in include.findall((ROOT / path).read_text("utf-8"))
        ]
        self.assertEmpty(found)

    def test_no_folder_is_crowded(self):
        """A header and the source of the same name are one unit."""
        units = collections.defaultdict(set)
        for path in sources("ffi", CPP) + sources("jax_gemm", (".py",)):
            units[path.parent.as_posix()].add(path.stem)
        self.assertContainsSubset(("ffi/core", "jax_gemm"), units)
        self.assertEmpty({name: len(x) for name, x in units.items() if len(x) > MAX_UNITS})
