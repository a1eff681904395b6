"""This process's resident memory in bytes, mapped files included. It is 0 except on Linux."""

import contextlib
import ctypes
import pathlib
import re


def _status(field: str) -> int:
    status = pathlib.Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+) kB", status.read_text() if status.exists() else "")
    return 1024 * int(found[1]) if found else 0


def resident() -> int:
    return _status("VmRSS")


def peak() -> int:
    return _status("VmHWM")


def start_afresh() -> None:
    """Hands freed memory back to the system, and lets the peak start from what is left."""
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
    with contextlib.suppress(OSError):
        pathlib.Path("/proc/self/clear_refs").write_text("5")
