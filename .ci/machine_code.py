"""Checks the machine code of the CUDA library: its spills, and the instructions it needs."""

import argparse
import collections
import importlib.util
import os
import pathlib
import re
import subprocess
import sys

# With 128 registers, the tensor-core kernel may park a few words of its schedule between tiles.
TENSOR_CORE_STACK_BYTES = 32
# Its dynamic shared memory and this much more make the 99 KiB of sm_86.
TENSOR_CORE_STATIC_BYTES = 3 << 10
# The wide wgmma kernel parks two words of its tile outside the main loop.
WGMMA_STACK_BYTES = 8


def kernels(library: pathlib.Path, flag: str) -> dict[tuple[str, str], str]:
    """cuobjdump's report on each kernel, by architecture and name."""
    wheels = importlib.util.find_spec("nvidia")
    folders = [f"{root}/cu13/bin" for root in (wheels and wheels.submodule_search_locations) or ()]
    path = os.pathsep.join((*folders, os.environ["PATH"]))
    text = subprocess.check_output(["cuobjdump", flag, library], text=True, env={"PATH": path})
    return {
        (code.split()[0], kernel.split()[0].rstrip(":")): kernel
        for code in text.split("arch = ")[1:]
        for kernel in re.split(r"Function (?:: )?", code)[1:]
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, help="the build folder")
    parser.add_argument("--cutlass", type=int, default=0, help="how many instances to expect")
    args = parser.parse_args()
    (library,) = args.folder.glob("ffi/cuda.*.so")
    listings = kernels(library, "-sass")
    problems, seen = [], collections.Counter[str]()
    for (arch, name), usage in kernels(library, "-res-usage").items():
        used = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", usage)}
        kind, needs, stack = "plain", [], 0
        if "cutlass" in name:
            kind, needs = "CUTLASS", ["HGMMA", "UTMALDG", "UTMASTG"]
        elif "Wgmma" in name:
            # The last shows that ptxas has let one step's products overlap with the next's.
            kind, stack = "wgmma", WGMMA_STACK_BYTES
            needs = ["HGMMA", "UTMALDG.4D.MULTICAST", "UTMASTG", "USETMAXREG", "LE gsb0, 0x1"]
        elif "TensorCoreTile" in name and arch != "sm_75":
            kind, needs, stack = "tensor-core", ["HMMA", "LDSM", "LDGSTS"], TENSOR_CORE_STACK_BYTES
            if used["SHARED"] - (1024 if arch == "sm_90" else 0) > TENSOR_CORE_STATIC_BYTES:
                problems.append(f"{arch} {name[:200]} has {used['SHARED']} static shared bytes")
        seen[kind] += 1
        problems += [
            f"{arch} {name[:200]} has no {x}" for x in needs if x not in listings[arch, name]
        ]
        if used["STACK"] > stack:
            problems.append(f"{arch} {name[:200]} spills {used['STACK']} bytes")
        if needs:
            print(f"{arch:7}{kind:12}{used['REG']:4} registers, {used['STACK']:2} bytes of stack")
    if seen["CUTLASS"] != args.cutlass or not {"wgmma", "tensor-core", "plain"} <= set(seen):
        problems.append(f"some kernels are missing: there are {dict(seen)}")
    print(*problems, sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
