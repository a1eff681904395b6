"""Checks the CUDA library's machine code: architectures, registers, spills and the loops' mix."""

import argparse
import collections
import dataclasses
import importlib.util
import os
import pathlib
import re
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

# The tensor-core kernel's dynamic shared memory and this much more make the 99 KiB of sm_86.
TENSOR_CORE_STATIC_BYTES = 3 << 10

# What a build for x86-64 holds by default. The wgmma kernel is for sm_90a alone, in every build.
DEFAULT_ARCHITECTURES = ("sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "compute_90")
WGMMA_ARCHITECTURE = "sm_90a"

HALF, TF32 = r"HMMA\.16816", r"HMMA\.1688\.F32\.TF32"


@dataclasses.dataclass(frozen=True)
class Family:
    """The kernels whose mangled names match `pattern`, and their limits on every architecture."""

    name: str
    pattern: str
    registers: int
    stack_bytes: int = 0
    # For each multiplying instruction, the least percentage of a main loop that it makes up.
    floors: Mapping[str, float] = dataclasses.field(default_factory=dict)
    needs: tuple[str, ...] = ()
    static_bytes: int = 48 << 10
    runs_on_sm75: bool = True
    # How many loads and stores of spilled words a main loop may have.
    spills: int = 0


def tensor_core(rows: int, registers: int, stack_bytes: int, half: float, tf32: float) -> Family:
    return Family(
        f"tensor-core, {rows} rows",
        f"TensorCoreTileILi{rows}E",
        registers,
        stack_bytes,
        {HALF: half, TF32: tf32},
        needs=("LDSM", "LDGSTS"),
        static_bytes=TENSOR_CORE_STATIC_BYTES,
        runs_on_sm75=False,
    )


def decoding(name: str, tile: str, rows: int, stack_bytes: int, half: float) -> Family:
    return Family(
        f"{name}, {rows} rows",
        f"{tile}ILi{rows}E",
        128,
        stack_bytes,
        {HALF: half},
        needs=("HMMA.16816.F32.BF16", "HMMA.16816.F32 ", "LDGSTS.E.BYPASS.LTC128B.128"),
        static_bytes=TENSOR_CORE_STATIC_BYTES,
        runs_on_sm75=False,
    )


# A kernel belongs to the first that matches. The floors are a tenth below nvcc 13.0's figures.
FAMILIES = (
    # Its loop also holds the scales, a branch for each pair of types, and the ends of a ragged K.
    Family(
        "fp8 wgmma",
        "WgmmaILi128ELb1E",
        168,
        floors={"QGMMA": 2},
        needs=("UTMALDG.4D.MULTICAST", "UTMASTG", "USETMAXREG", "E5M2.E4M3", "E4M3.E5M2"),
    ),
    # The wide one parks two words of its tile outside the main loop. The last need shows that ptxas
    # has let one step's products overlap with the next's.
    Family(
        "wgmma",
        "Wgmma",
        168,
        stack_bytes=8,
        floors={"HGMMA": 6},
        needs=("UTMALDG.4D.MULTICAST", "UTMASTG", "USETMAXREG", "LDGSTS", "LE gsb0, 0x1"),
    ),
    Family(
        "indexed tensor-core",
        "TensorCoreTileILi128ELb1E",
        128,
        stack_bytes=32,
        floors={HALF: 22},
        needs=("LDSM", "LDGSTS"),
        static_bytes=TENSOR_CORE_STATIC_BYTES,
        runs_on_sm75=False,
    ),
    # With 128 registers, it may park a few words of its schedule between tiles.
    tensor_core(128, registers=128, stack_bytes=32, half=27, tf32=13),
    tensor_core(64, registers=128, stack_bytes=0, half=20, tf32=9.5),
    tensor_core(16, registers=80, stack_bytes=0, half=8, tf32=4.4),
    # Their loops hold a branch for each dtype and layout. From sm_90 on, the epilogue of the tall
    # one parks the strides of its tensors on the stack.
    decoding("16-bit", "HalfTile", 128, stack_bytes=168, half=8.6),
    decoding("16-bit", "HalfTile", 16, stack_bytes=0, half=2.7),
    # Their figures are those of one pass over the rows, without the decoding. The tall one parks a
    # few words of its loop over the stages.
    decoding("panel", "PanelTile", 64, stack_bytes=32, half=16.8),
    decoding("panel", "PanelTile", 16, stack_bytes=0, half=13.6),
    Family("decoding tensor-core", "ManyRowsTile", 128, floors={TF32: 1.9}, runs_on_sm75=False),
    Family("decoding few-row", "FewRowsTile", 128, floors={"FFMA": 20}),
    Family("tiled and plain", "FmaTile|TiledILi", 192, floors={"[FD]FMA": 35}),
    Family("quantising", "QuantizeSquares", 128),
    Family("other", "", 80),
)

# Limits that differ on one architecture, by family. For Blackwell, nvcc 13.0 does not quite fit the
# largest tiles into the 128 registers that two blocks on a multiprocessor leave them.
EXCEPTIONS: dict[tuple[str, str], dict[str, Any]] = {
    ("tensor-core, 128 rows", "sm_100"): {"stack_bytes": 40, "spills": 6},
    ("tensor-core, 128 rows", "sm_120"): {"spills": 3},
    ("panel, 16 rows", "sm_120"): {"stack_bytes": 8},
    # Here the loop that reads b's parameters has an FFMA too, and is taken for the main loop.
    ("decoding few-row", "sm_120"): {"floors": {"FFMA": 2.6}},
}


def cuobjdump(library: pathlib.Path, flag: str) -> str:
    wheels = importlib.util.find_spec("nvidia")
    folders = [f"{root}/cu13/bin" for root in (wheels and wheels.submodule_search_locations) or ()]
    path = os.pathsep.join((*folders, os.environ["PATH"]))
    return subprocess.check_output(["cuobjdump", flag, library], text=True, env={"PATH": path})


def kernels(report: str) -> dict[tuple[str, str], str]:
    """The part of cuobjdump's report for each kernel, by architecture and name."""
    return {
        (code.split()[0], kernel.split()[0].rstrip(":")): kernel
        for code in report.split("arch = ")[1:]
        for kernel in re.split(r"Function (?:: )?", code)[1:]
    }


def ptx_kernels(report: str) -> set[tuple[str, str]]:
    """The same keys for PTX, whose architectures have names such as compute_90."""
    return {
        (code.split()[0].replace("sm_", "compute_"), name)
        for code in report.split("arch = ")[1:]
        for name in re.findall(r"\.entry (\w+)", code)
    }


def missing_code(found: Collection[tuple[str, str]], architectures: Collection[str]) -> list[str]:
    """Every kernel but the wgmma kernel must be there for each of these architectures."""
    names = {name for arch, name in found if arch != WGMMA_ARCHITECTURE}
    counts = {arch: sum((arch, name) not in found for name in names) for arch in architectures}
    return [
        f"{arch} lacks {count} of {len(names)} kernels" for arch, count in counts.items() if count
    ]


def main_loops(listing: str, multiply: str) -> Iterator[list[str]]:
    """The opcodes of each loop over K: an innermost loop that both multiplies and synchronises.

    If its products are in a loop of their own, that is taken instead. Loops within it that
    multiply nothing are left out, and so are the NOPs with which sm_120 waits for its slow units.
    Every other instruction counts once, whichever branch it is on.
    """
    code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([\w.]+)([^;]*);", listing)
    opcodes = [opcode for opcode, _ in code]
    # A loop ends in a branch backwards, and an instruction has 16 bytes.
    branches = (
        range(int(operands.split()[-1], 16) // 16, i + 1)
        for i, (opcode, operands) in enumerate(code)
        if opcode.startswith("BRA")
    )
    loops = sorted(filter(None, branches), key=len)
    products, barriers = (
        {i for i, opcode in enumerate(opcodes) if re.match(pattern, opcode)}
        for pattern in (multiply, "BAR|SYNCS")
    )
    taken: set[int] = set()
    for outer in loops:
        if not taken.isdisjoint(outer) or products.isdisjoint(outer) or barriers.isdisjoint(outer):
            continue
        taken.update(outer)
        within = [loop for loop in loops if loop[0] in outer and loop[-1] in outer]
        body = set(next(loop for loop in within if not products.isdisjoint(loop)))
        body.difference_update(*filter(products.isdisjoint, within))
        yield [opcodes[i] for i in sorted(body) if opcodes[i] != "NOP"]


def check(
    family: Family, arch: str, usage: str, listing: str
) -> tuple[dict[str, list[float]], list[str]]:
    """One kernel's figures, and what is wrong with it."""
    used = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", usage)}
    # From sm_90 on, the report includes the KiB that the system reserves.
    static_bytes = used["SHARED"] - (1024 if int(re.sub(r"\D", "", arch)) >= 90 else 0)
    problems = [f"has no {need}" for need in family.needs if need not in listing]
    for what, value, limit in (
        ("registers", used["REG"], family.registers),
        ("bytes of stack", used["STACK"], family.stack_bytes),
        ("static shared bytes", static_bytes, family.static_bytes),
    ):
        if value > limit:
            problems.append(f"has {value} {what}, over {limit}")
    figures: dict[str, list[float]] = {
        "registers": [used["REG"]],
        "bytes of stack": [used["STACK"]],
    }
    for multiply, floor in family.floors.items():
        label = multiply.replace("\\", "")
        loops = list(main_loops(listing, multiply))
        if not loops:
            problems.append(f"has no main loop with {label}")
            continue
        shares = [
            100 * sum(bool(re.match(multiply, x)) for x in loop) / len(loop) for loop in loops
        ]
        figures[f"% {label}"] = shares
        if min(shares) < floor:
            problems.append(f"has a main loop with {min(shares):.1f}% {label}, under {floor}%")
        if max(sum(x.startswith(("LDL", "STL")) for x in loop) for loop in loops) > family.spills:
            problems.append("spills in a main loop")
    return figures, problems


def span(values: list[float]) -> str:
    return "-".join(dict.fromkeys(f"{value:.3g}" for value in (min(values), max(values))))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path, help="the build folder, or an unpacked wheel")
    parser.add_argument(
        "--default-architectures", action="store_true", help="demand the code of a default build"
    )
    args = parser.parse_args()
    (library,) = args.folder.glob("*/cuda.*.so")
    listings = kernels(cuobjdump(library, "-sass"))
    problems, seen = [], collections.Counter[str]()
    if args.default_architectures:
        code = listings.keys() | ptx_kernels(cuobjdump(library, "-ptx"))
        problems += missing_code(code, DEFAULT_ARCHITECTURES)
    table: dict[tuple[str, str], dict[str, list[float]]] = collections.defaultdict(dict)
    for (arch, name), usage in kernels(cuobjdump(library, "-res-usage")).items():
        family = next(family for family in FAMILIES if re.search(family.pattern, name))
        if arch == "sm_75" and not family.runs_on_sm75:
            continue
        seen[family.name] += 1
        family = dataclasses.replace(family, **EXCEPTIONS.get((family.name, arch), {}))
        figures, found = check(family, arch, usage, listings[arch, name])
        problems += [f"{arch} {name[:200]} {problem}" for problem in found]
        for what, values in figures.items():
            table[family.name, arch].setdefault(what, []).extend(values)
    for (name, arch), figures in sorted(table.items()):
        print(f"{name:22}{arch:7}", ", ".join(f"{span(x)} {what}" for what, x in figures.items()))
    if not all(seen[family.name] for family in FAMILIES):
        problems.append(f"some kernels are missing: there are {dict(seen)}")
    print(*problems, sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
