import ctypes
import importlib.util
import os
import platform

# Several devices give XLA's pool several threads on any machine, and let the sharding tests run.
os.environ["XLA_FLAGS"] = (
    f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=8"
)
# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Poisons new allocations, XLA's results and our scratch among them, with huge floats or NaN.
# Otherwise an element that is never written could still hold the right value from an earlier call.
if platform.libc_ver()[0] == "glibc":
    M_PERTURB = -6
    ctypes.CDLL(None).mallopt(M_PERTURB, 0x80)

# A GPU machine without a network may lack these. CI installs them with the `test` extra.
if not all(map(importlib.util.find_spec, ("flax", "orbax"))):
    collect_ignore = ["flax"]
