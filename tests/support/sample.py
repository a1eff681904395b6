"""Chooses the cases of a run with JAX_GEMM_TEST_SAMPLE=N, which has to end in limited time.

Every test function keeps N cases for each back end among its parameters. For XLA it keeps one,
because XLA generates code for each product, which is slow. If its parameters name no back end, it
keeps 3N. A case is left out only once it forces a back end, so the cheap tests of errors all run.
The choice depends only on the names of the cases, so it is the same on every machine.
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
        if parameters:
            backend = re.search(r"'((cpu|host|cuda|xla)(-\w+)?)'", parameters)
            # A hash mixes the other parameters, where the first cases would share most of them.
            rank = hashlib.sha256(name.encode()).digest()
            cases[name.rstrip("0123456789"), backend and backend[1]].append((rank, case))

    left_out = set()
    for (_, backend), found in cases.items():
        kept = 3 * size if backend is None else 1 if backend.startswith("xla") else size
        left_out.update(case for _, case in sorted(found)[kept:])
    return left_out
