"""Keeps the files that take long to make from one run to the next."""

import hashlib
import os
import pathlib
from collections.abc import Callable

import numpy as np

from benchmarks.cases import Array


def kept(path: pathlib.Path, write: Callable[[pathlib.Path], object]) -> pathlib.Path:
    """Writes the file unless it exists. A run that is cut short leaves none under that name."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"unfinished-{os.getpid()}-{path.name}")
        write(unfinished)
        unfinished.replace(path)
    return path


def kept_results(stem: pathlib.Path, inputs: list[Array], compute: Callable[[], Array]) -> Array:
    """Other inputs get another file."""
    digest = hashlib.sha256(b"".join(x.tobytes() for x in inputs)).hexdigest()[:12]
    file = kept(stem.with_name(f"{stem.name}-{digest}.npy"), lambda path: np.save(path, compute()))
    return np.asarray(np.load(file))
