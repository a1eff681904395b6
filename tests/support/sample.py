"""Chooses the cases of a run with JAX_GEMM_TEST_SAMPLE=N, which has to end in limited time.

Every test function keeps N cases for each back end that it forces. For XLA it keeps one, because
XLA generates code for each product, which is slow. Cases that name no back end all run. The choice
depends only on the names of the cases, so it is the same on every machine and in every worker.
"""

import collections
import hashlib
import os
import re

# Zero stands for all cases.
SIZE = int(os.environ.get("JAX_GEMM_TEST_SAMPLE") or 0)

# The ids that the sample leaves out. conftest.py fills it, and `BackendTest.use` reads it.
LEFT_OUT = set()


def leave_out(ids, size):
    """Takes absl's ids, such as "module.Class.test_name3 ('xla', 'float32')"."""
    if not size:
        return set()
    cases = collections.defaultdict(list)
    for case in ids:
        name, _, parameters = case.partition(" ")
        if backend := re.search(r"'((cpu|host|cuda|xla)(-\w+)?)'", parameters):
            # A hash mixes the other parameters, where the first cases would share most of them.
            rank = hashlib.sha256(name.encode()).digest()
            cases[name.rstrip("0123456789"), backend[1]].append((rank, case))
    return {
        case
        for (_, backend), found in cases.items()
        for _, case in sorted(found)[1 if backend.startswith("xla") else size :]
    }
