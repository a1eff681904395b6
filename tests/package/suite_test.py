"""The suite's own rules for skipping, which must not let a fault pass unseen."""

import pathlib
import sys
import tempfile
import unittest
from unittest import mock

from absl.testing import parameterized

from jax_gemm._src.backends import native
from tests.support import backends, processor, required, sample


class OptionalPackageTest(parameterized.TestCase):
    def test_a_missing_package_is_a_skip(self):
        with self.assertRaisesRegex(unittest.SkipTest, "absent is not installed"):
            required.import_or_skip("absent.part")

    def assert_is_an_error(self, name, message):
        # A skip that escaped from here would skip this test.
        with self.assertRaisesRegex((ImportError, unittest.SkipTest), message) as raised:
            required.import_or_skip(name)
        self.assertIsInstance(raised.exception, ImportError)

    def test_a_missing_package_that_is_required_is_an_error(self):
        with mock.patch.object(required, "REQUIRED", ["absent"]):
            self.assert_is_an_error("absent.part", "absent")

    def test_a_package_that_does_not_import_is_an_error(self):
        folder = self.enter_context(tempfile.TemporaryDirectory())
        pathlib.Path(folder, "broken.py").write_text("import its_missing_dependency")
        with mock.patch.object(sys, "path", [folder, *sys.path]):
            self.assert_is_an_error("broken", "its_missing_dependency")


class InstructionSetTest(parameterized.TestCase):
    @parameterized.parameters(
        ("flags\t\t: sse2 avx2 f16c", ["portable"]),
        ("model\t: 1\nflags\t\t: fma avx2 f16c avx512f\nbugs\t: avx512bw", ["portable", "avx2"]),
        ("Features\t: fp asimd asimddp", ["portable", "dotprod"]),
    )
    def test_a_set_needs_all_of_its_flags(self, cpuinfo, expected):
        self.assertEqual(processor.isas_in(cpuinfo), expected)

    def test_the_library_offers_each_set_that_the_processor_has(self):
        if "processor" not in required.REQUIRED:
            self.skipTest("JAX_GEMM_TEST_REQUIRE does not name the processor")
        self.assertContainsSubset(processor.isas(), backends.cpu_module.supported_isas())

    def test_each_set_that_the_library_offers_is_tested(self):
        offered = [f"cpu-{isa}" for isa in backends.cpu_module.supported_isas()]
        self.assertContainsSubset(offered, backends.INTEGER_CPU)
        self.assertContainsSubset(backends.ONLY_INTEGER_KERNELS, native.ISAS)

    @parameterized.parameters(("avx2", AssertionError), ("avx512", unittest.SkipTest))
    def test_a_set_that_is_not_offered_fails_if_the_processor_has_it(self, isa, outcome):
        self.enter_context(mock.patch.object(backends, "REQUIRED", ["processor"]))
        self.enter_context(mock.patch.object(processor, "isas", lambda: ["portable", "avx2"]))
        with self.assertRaises((AssertionError, unittest.SkipTest)) as raised:
            backends.BackendTest().unavailable(f"cpu-{isa}", "it is not offered")
        self.assertIsInstance(raised.exception, outcome)


class SampleTest(parameterized.TestCase):
    def test_each_function_keeps_cases_of_each_back_end(self):
        groups = (
            [f"m.T.test_many{i} (backend='xla', n={i})" for i in range(9)],
            [f"m.T.test_many{i} (backend='xla-ragged_dot', n={i})" for i in range(9, 11)],
            [f"m.T.test_many{i} (backend='cpu', n={i})" for i in range(11, 16)],
            ["m.T.test_one0 ('xla')"],
            [f"m.T.test_few{i} ('host-sm90', {i})" for i in range(2)],
            [f"m.T.test_plain{i} ({i})" for i in range(20)],
            [f"m.T.test_named_{i}" for i in range(20)],
        )
        ids = [case for group in groups for case in group]
        left_out = sample.leave_out(ids, 4)
        self.assertEqual([len(set(group) - left_out) for group in groups], [1, 1, 4, 1, 2, 12, 20])
        self.assertEqual(sample.leave_out(reversed(ids), 4), left_out)
        self.assertEmpty(sample.leave_out(ids, 0))
