"""Puts the tables of evidence into the docs. `python -m scripts.evidence.pages` rewrites them."""

import pathlib

from scripts.evidence import record, sources, tables

_BEGIN = "<!-- Generated from gpu-evidence.json by `python -m scripts.evidence.pages`. -->\n"
_END = "\n<!-- End of the generated part. -->"

_PAGES = {"docs/gpu-testing.md": tables.evidence, "docs/performance.md": tables.timings}


def rendered(runs: list[record.Run]) -> dict[pathlib.Path, str]:
    """What each page should say, given these runs and the current sources."""
    hashes, pages = sources.hashes(), {}
    for name, table in _PAGES.items():
        path = sources.ROOT / name
        before, _, rest = path.read_text("utf-8").partition(_BEGIN)
        _, end, after = rest.partition(_END)
        if not end:
            raise ValueError(f"{name} lacks the lines {_BEGIN.strip()} and {_END.strip()}")
        pages[path] = f"{before}{_BEGIN}\n{table(runs, hashes)}\n{_END}{after}"
    return pages


def rewrite() -> None:
    for path, text in rendered(record.load()).items():
        record.write_atomically(path, text)


if __name__ == "__main__":
    rewrite()
