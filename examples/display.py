"""What the training examples draw in a terminal: a progress bar, and a plot of losses."""

import shutil
import sys
from collections.abc import Mapping, Sequence

import numpy as np

_WIDTH, _HEIGHT = 64, 12
_MARKS = ".o"


def show_progress(done: int, total: int, loss: float) -> None:
    if sys.stderr.isatty():
        width = min(40, max(shutil.get_terminal_size().columns - 30, 1))
        bar = ("#" * (width * done // total)).ljust(width, ".")
        print(f"\r[{bar}] {done}/{total}  loss {loss:.3f}", end="", file=sys.stderr, flush=True)


def clear_progress() -> None:
    if sys.stderr.isatty():
        print("\r\033[K", end="", file=sys.stderr, flush=True)


def plot(curves: Mapping[str, Sequence[float]]) -> str:
    """Two curves of one length. Each column shows the means of its steps."""
    steps = len(next(iter(curves.values())))
    means = np.array(
        [
            [part.mean() for part in np.array_split(np.array(x), min(steps, _WIDTH))]
            for x in curves.values()
        ]
    )
    finite = means[np.isfinite(means)]
    top, bottom = (finite.max(), finite.min()) if finite.size else (1, 0)
    levels = np.linspace(top, bottom, _HEIGHT)
    cells = np.full((_HEIGHT, means.shape[1]), " ")
    for mark, curve in zip(_MARKS, means, strict=True):
        for column in np.flatnonzero(np.isfinite(curve)):
            row = abs(levels - curve[column]).argmin()
            cells[row, column] = mark if cells[row, column] == " " else "*"
    lines = [
        f"{level:6.2f} |{''.join(row)}".rstrip() for level, row in zip(levels, cells, strict=True)
    ]
    legend = "   ".join(f"{mark} {name}" for mark, name in zip(_MARKS, curves, strict=True))
    return "\n".join(
        [*lines, f"{'':7}+{'-' * means.shape[1]} step {steps}", f"{'':8}{legend}   * both"]
    )
