"""The known faults of cuBLASLt are avoided where they occur, and only there."""

import os
from unittest import mock

from absl.testing import parameterized

from tests.cuda.cublaslt_test import launches
from tests.support import backends, oracle
from tests.support.oracle import Random, assert_accurate

LONGEST_VECTOR = 3_145_680


class FaultTest(backends.BackendTest):
    def start(self, sm, version, *, must_run=True):
        self.use("host-nothing", must_run=must_run)
        self.host.configure(self.host.Refuse.nothing, False, sm)
        self.pretend_version(version)

    def multiply(self, x_shape, w_shape, bias=None):
        x, w = Random()(*x_shape), Random(1)(*w_shape)
        assert_accurate(self.matmul(x, w, bias), oracle.matmul(x, w, bias))
        return self.record()

    # On sm_10x, the double's first twelve candidates are all algorithm 66.
    @parameterized.parameters(
        (90, 130100, 66),
        (100, 130100, 1),
        (100, 130101, 66),
        (100, 130201, 1),
        (100, 130202, 66),
        (100, 130300, 66),
        (110, 130100, 1),
        (110, 130101, 66),
        (120, 130100, 66),
    )
    def test_algorithm_66_is_avoided_where_it_meets_tensor_memory(self, sm, version, algorithm):
        self.start(sm, version)
        record = self.multiply((8, 24), (24, 8))
        self.assertEqual((launches(record), record["algorithm"]), ({"lt DEFAULT": 1}, algorithm))

    # The double's algorithm 66 has clusters of four blocks up to 16 rows, and of two beyond.
    @parameterized.parameters(
        (90, 16, "40", False, 1),
        (90, 16, None, True, 1),
        (90, 17, "40", True, 66),
        (90, 16, "100", False, 66),
        (90, 16, None, False, 66),
        (100, 16, "40", True, 66),
    )
    def test_large_clusters_are_avoided_under_mps(self, sm, rows, percentage, server, algorithm):
        self.start(sm, 131100)
        self.enter_context(mock.patch.dict(os.environ))
        os.environ.pop(name := "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", None)
        if percentage:
            os.environ[name] = percentage
        self.addCleanup(self.host.pretend_mps, False)
        self.host.pretend_mps(server)
        self.assertEqual(self.multiply((rows, 24), (24, 8))["algorithm"], algorithm)

    @parameterized.parameters(
        (120, 130100, (4, 8), True),
        (121, 130600, (4, 8), True),
        (120, 130601, (4, 8), False),
        (120, 130002, (4, 8), False),
        (90, 130100, (4, 8), False),
        (120, 130100, (3, 4, 8), False),
        (120, 130100, (512, 512), False),
    )
    def test_a_batch_that_shares_a_small_operand_is_taken_apart(self, sm, version, x, is_apart):
        self.start(sm, version)
        expected = {"lt DEFAULT": 3, "epilogue kernel": 3} if is_apart else {"lt DEFAULT": 1}
        self.assertEqual(launches(self.multiply(x, (3, x[-1], 2))), expected)

    @parameterized.parameters((120803, 1, False), (120803, 2, True), (120804, 1, True))
    def test_an_old_library_adds_no_bias_to_one_row(self, version, rows, is_fused):
        self.start(80, version)
        expected = {"lt BIAS": 1} if is_fused else {"lt DEFAULT": 1, "epilogue kernel": 1}
        self.assertEqual(launches(self.multiply((rows, 8), (8, 4), Random()(4))), expected)

    @parameterized.parameters(
        (120, 130600, LONGEST_VECTOR + 1, 1, True, True),
        (121, 130600, 1, LONGEST_VECTOR + 1, True, True),
        (120, 130600, LONGEST_VECTOR, 1, True, False),
        (120, 130600, LONGEST_VECTOR + 1, 2, True, False),
        (120, 130600, LONGEST_VECTOR + 1, 1, False, False),
        (120, 130601, LONGEST_VECTOR + 1, 1, True, False),
        (90, 130600, LONGEST_VECTOR + 1, 1, True, False),
    )
    def test_a_long_vector_with_a_residual(self, sm, version, rows, cols, adds_c, is_wrong):
        self.start(sm, version, must_run=False)
        self.assertEqual(self.host.is_known_wrong(1, rows, cols, 4, adds_c), is_wrong)

    @parameterized.parameters(
        (130600, 68, 2**27, 1, True),
        (130600, 68, 1, 2**27, True),
        (130600, 68, 2**27 - 1, 1, False),
        (130600, 13, 2**27, 1, False),
        (130501, 68, 2**27, 1, False),
        (130700, 68, 2**27, 1, False),
    )
    def test_an_operand_of_2_to_the_31_floats(self, version, algorithm, rows, cols, is_wrong):
        self.start(90, version, must_run=False)
        self.assertEqual(self.host.is_known_wrong(algorithm, rows, cols, 16, False), is_wrong)
