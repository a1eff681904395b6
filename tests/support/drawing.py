"""The settings of the property tests."""

import os

import hypothesis

# Set, it draws new examples in each run, and so many times as many.
FRESH = int(os.environ.get("JAX_GEMM_TEST_FRESH", "0"))


def examples(count):
    return hypothesis.settings(
        max_examples=count * max(FRESH, 1),
        derandomize=not FRESH,
        deadline=None,
        database=None,
        print_blob=True,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
