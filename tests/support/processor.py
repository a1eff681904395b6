"""Which instruction sets the processor has, by the kernel's account and not by our library's."""

import pathlib
import re

from jax_gemm._src.backends import native


def isas_in(cpuinfo):
    """Those of the library's list whose flags are all in this text. Arm calls them features."""
    line = re.search(r"^(?:flags|Features)\s*:(.*)", cpuinfo, re.MULTILINE)
    flags = set(line[1].split())
    known = native.LIBRARIES["cpu"].module.known_isas()
    return [isa for isa, needed in known.items() if flags.issuperset(needed)]


def isas():
    return isas_in(pathlib.Path("/proc/cpuinfo").read_text())
