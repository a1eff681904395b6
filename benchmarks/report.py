"""The table and the plot of a run."""

import contextlib
import dataclasses
import importlib.metadata
import pathlib
import platform
import re
import subprocess

from benchmarks import gpu
from benchmarks.peers import LIMIT, OURS, PEERS, STOCK, YARDSTICKS
from benchmarks.runtimes import THREADS


@dataclasses.dataclass
class Row:
    """One case. Times are in seconds per call, by peer."""

    case: str
    ranked: list[str]
    best: dict[str, float] = dataclasses.field(default_factory=dict)
    median: dict[str, float] = dataclasses.field(default_factory=dict)
    problems: dict[str, str] = dataclasses.field(default_factory=dict)

    def speedup(self, *peers: str) -> float | None:
        """Our speed as a multiple of that of the fastest of the peers."""
        times = [self.best[peer] for peer in peers if peer in self.best]
        return min(times) / self.best[OURS] if times and OURS in self.best else None


def describe_machine(device: str) -> str:
    if device == "cuda" and gpu.IS_REHEARSAL:
        return "the host double"
    if device == "cuda":
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True).splitlines()[0]
    info = pathlib.Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return f"{model[1] if model else platform.machine()}, {THREADS} cores"


def installed_versions(*names: str) -> dict[str, str]:
    versions = {}
    for name in ("jax_gemm", *names):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _number(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:.0f}" if seconds >= 0.0995 else f"{seconds * 1e3:#.3g}"


def markdown(lines: list[list[str]]) -> str:
    """A table whose first line is its heading, and whose first column names the rows."""
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in widths)]
    return "\n".join(
        f"| {' | '.join([name.ljust(first), *map(str.rjust, cells, widths)])} |"
        for name, *cells in (lines[0], rule, *lines[1:])
    )


def table(rows: list[Row]) -> str:
    """Markdown, with the best times in milliseconds."""
    peers = [OURS, *(p for p in PEERS if p not in (OURS, LIMIT) and any(p in r.best for r in rows))]
    yardsticks = [name for name in YARDSTICKS if any(name in row.best for row in rows)]
    lines = [["Case", *peers, "vs JAX", "vs best", *(f"of {name}" for name in yardsticks)]]
    for row in rows:
        times = [milliseconds(row.best.get(peer)) for peer in peers]
        ratios = (
            _number(row.speedup(STOCK), "{:.2f}"),
            _number(row.speedup(*row.ranked), "{:.2f}"),
            *(_number(row.speedup(name), "{:.0%}") for name in yardsticks),
        )
        lines.append([row.case, *times, *ratios])
    return markdown(lines)


def plot(rows: list[Row], title: str, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.4 + 0.34 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for shift, label in ((-0.2, "stock JAX"), (0.2, "the fastest peer")):
        ratios = [
            row.speedup(*([STOCK] if shift < 0 else row.ranked)) or float("nan") for row in rows
        ]
        places = [i + shift for i in range(len(rows))]
        bars = axes.barh(places, [r - 1 for r in ratios], 0.4, left=1, label=f"over {label}")
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=2, fontsize=7)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.use_sticky_edges = False
    axes.margins(x=0.08, y=0.01)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row.case for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("speed-up of jax_gemm")
    axes.set_title(title, fontsize=10)
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)
