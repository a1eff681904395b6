"""What a run must have. Anything else that the machine lacks is a skip with a reason."""

import importlib
import os
import unittest

# The back ends, or their prefixes, and the optional packages whose absence is a failure.
# The word "processor" stands for every instruction set whose flags are in /proc/cpuinfo.
REQUIRED = os.environ.get("JAX_GEMM_TEST_REQUIRE", "").split()


def import_or_skip(name):
    """Imports an optional package. A package that is installed but does not import is an error."""
    package = name.partition(".")[0]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != package or package in REQUIRED:
            raise
    raise unittest.SkipTest(f"{package} is not installed")
