"""Times jax_gemm beside its peers, in one interleaved run, with every result checked first.

Each peer lives in a process of its own. For each case, all of them prepare it and return their
results, and a peer whose result is wrong is left out. The others then take short turns, so that a
change in the machine's load falls on all alike. The report gives each peer's best time.
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import os
import pathlib
import re
import statistics
import sys

from benchmarks import cases, gpu, grouped_cases, packed_cases, report
from benchmarks.peers import DISTRIBUTIONS, OURS, PEERS, STOCK, YARDSTICKS, ranked
from benchmarks.worker import Worker
from scripts.evidence import journal

TURN_SECONDS = 0.04

# A peer this many times slower than the fastest sits out the later rounds.
HOPELESS = 4
FULL_ROUNDS = 2


def checked_peers(
    case: cases.Case, device: str, workers: dict[str, Worker], row: report.Row
) -> list[str]:
    """Prepares the case, and names the peers whose results are right."""
    results = {}
    for name, worker in workers.items():
        found = worker.prepare(case)
        if isinstance(found, str):
            row.problems[name] = found
        elif found is not None:
            results[name] = found
    # NumPy has no GPT-2, and would take minutes over a GPU's case. Another peer stands in for it.
    if case.kind == "gpt2" or device == "cuda":
        wanted = next((results[name] for name in row.ranked if name in results), [])
    else:
        wanted = cases.expected(case)
    for name, found in results.items():
        if name not in YARDSTICKS and not cases.is_correct(case, found, wanted):
            row.problems[name] = "wrong result"
    return [name for name in results if name not in row.problems]


def measure(case: cases.Case, device: str, workers: dict[str, Worker], rounds: int) -> report.Row:
    row = report.Row(case.name, ranked(case))
    times: dict[str, list[float]] = {name: [] for name in checked_peers(case, device, workers, row)}
    playing = list(times)
    for done in range(1, rounds + 1):
        for name in playing:
            turn = workers[name].time(TURN_SECONDS)
            if isinstance(turn, str):
                row.problems[name] = turn
                del times[name]
            else:
                times[name] += turn
        playing = [name for name in playing if name in times]
        if done == FULL_ROUNDS and playing:
            fastest = min(min(times[name]) for name in playing)
            playing = [n for n in playing if n == OURS or min(times[n]) < HOPELESS * fastest]
        playing = playing[1:] + playing[:1]
    for name, seconds in times.items():
        row.best[name] = min(seconds) / case.calls
        row.median[name] = statistics.median(seconds) / case.calls
    return row


def measure_all(chosen: list[cases.Case], device: str, rounds: int) -> list[report.Row]:
    # Some systems pin OpenBLAS to an older, slower kernel.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    # Seven processes share a GPU, and none gives memory back.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_MEM_FRACTION="0.2")
    rows = []
    with contextlib.ExitStack() as stack:
        workers = {n: stack.enter_context(contextlib.closing(Worker(n, device))) for n in PEERS}
        for i, case in enumerate(chosen, 1):
            print(f"[{i}/{len(chosen)}] {case.name}: ", end="", file=sys.stderr, flush=True)
            rows.append(measure(case, device, workers, rounds))
            speedup = rows[-1].speedup(*rows[-1].ranked)
            print(f"{speedup:.2f}x the best peer" if speedup else "not measured", file=sys.stderr)
            for name, problem in rows[-1].problems.items():
                print(f"  {name} is left out: {problem}", file=sys.stderr)
            best = {name: 1e3 * x for name, x in rows[-1].best.items() if name not in YARDSTICKS}
            journal.add("peers", case=case.name, milliseconds=best)
    return rows


def write_report(
    chosen: list[cases.Case], rows: list[report.Row], device: str, folder: pathlib.Path
) -> None:
    """Prints the tables, and writes them to `folder` with the raw times and a plot."""
    machine, versions = report.describe_machine(device), report.installed_versions(*DISTRIBUTIONS)
    heading = f"{machine}; {', '.join(f'{name} {v}' for name, v in versions.items())}"
    kinds = itertools.groupby(zip(chosen, rows, strict=True), lambda pair: type(pair[0]))
    tables = "\n\n".join(report.table([row for _, row in pairs]) for _, pairs in kinds)
    text = f"Best times in ms. {heading}\n\n{tables}\n"
    print(text)

    folder.mkdir(parents=True, exist_ok=True)
    stem = folder / device
    record = {"machine": machine, "versions": versions, "rows": list(map(dataclasses.asdict, rows))}
    stem.with_suffix(".json").write_text(json.dumps(record, indent=1))
    stem.with_suffix(".md").write_text(text)
    try:
        report.plot(rows, f"{machine}, jax {versions['jax']}", stem.with_suffix(".png"))
    except ImportError:
        print('For a plot, run: pip install ".[bench]"')
    print(f"Wrote {stem}.*")


def gpu_cases() -> list[cases.Case]:
    """A rehearsal takes one small case of each kind and dtype."""
    every_case = [*cases.GPU, *grouped_cases.GPU]
    if not gpu.IS_REHEARSAL:
        return every_case
    return list({(case.kind, case.dtype): case.shrunk() for case in every_case}.values())


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__.splitlines()[0]
    )
    parser.add_argument(
        "filter", nargs="?", default="", help="run the cases whose names match this regex"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=20, help="turns per peer and case")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("build/benchmarks"))
    args = parser.parse_args()
    every_case = (
        gpu_cases()
        if args.device == "cuda"
        else [*cases.CPU, *grouped_cases.CPU, *packed_cases.CPU]
    )
    chosen = [case for case in every_case if re.search(args.filter, case.name)]
    if not chosen or args.rounds < 1:
        names = "\n  ".join(case.name for case in every_case)
        parser.error(f"give at least one round, and a filter that matches one of:\n  {names}")

    rows = measure_all(chosen, args.device, args.rounds)
    write_report(chosen, rows, args.device, args.out)
    # A problem that stock JAX has too, such as a model that cannot be fetched, is not ours.
    return int(any(OURS in row.problems and STOCK not in row.problems for row in rows))


if __name__ == "__main__":
    sys.exit(main())
