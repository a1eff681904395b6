"""Chooses the cases that force XLA in a run with JAX_GEMM_TEST_SAMPLE_XLA=N: one in N.

Those cases are the slowest, because XLA generates code for each of their products. Every test
function keeps at least one case for each XLA back end that it has. The choice depends only on
the names of the cases, so it is the same on every machine and in every worker.
"""

import collections
import hashlib
import os
import re

ONE_IN = int(os.environ.get("JAX_GEMM_TEST_SAMPLE_XLA") or 1)

# The ids that the sample leaves out. conftest.py fills it, and `BackendTest.use` reads it.
LEFT_OUT = set()


def leave_out(ids, one_in):
    """Takes absl's ids, such as "module.Class.test_name3 ('xla', 'float32')"."""
    cases = collections.defaultdict(list)
    for case in ids:
        name, _, parameters = case.partition(" ")
        if backend := re.search(r"'(xla(-\w+)?)'", parameters):
            # A hash mixes the other parameters, where every Nth case could fix one of them.
            rank = hashlib.sha256(name.encode()).digest()
            cases[name.rstrip("0123456789"), backend[1]].append((rank, case))
    return {
        case for found in cases.values() for i, (_, case) in enumerate(sorted(found)) if i % one_in
    }
