"""Times whole models beside llama.cpp and ONNX Runtime, with their quality and memory.

docs/whole-models.md describes the method.
"""

import argparse
import dataclasses
import json
import os
import pathlib
import re
import subprocess
import sys

from benchmarks import report
from benchmarks.whole import chains, contest, encoders, language_models, llama_cpp, tables

Case = language_models.LanguageCase | encoders.EncoderCase | chains.ChainCase
CASES: list[Case] = [*language_models.CASES, *encoders.CASES, chains.ChainCase()]
QUICK_CASES, QUICK_ROUNDS = "SmolLM2|MiniLM|chains", 3


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.whole", description=__doc__.splitlines()[0]
    )
    parser.add_argument("filter", nargs="?", help="run the cases whose names match this regex")
    parser.add_argument(
        "--only", default="", help="run the contenders whose names match this regex"
    )
    parser.add_argument("--rounds", type=int, help="turns per contender, by default 3 to 15")
    parser.add_argument(
        "--quick", action="store_true", help="take three turns, and leave out the large model"
    )
    parser.add_argument(
        "--all-settings", action="store_true", help="also try llama.cpp's usually slower settings"
    )
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("build/benchmarks"))
    parser.add_argument(
        "--cache",
        type=pathlib.Path,
        default=pathlib.Path("build/benchmarks/cache"),
        help="the folder for llama.cpp, 5 GB of model files, and JAX's compilations",
    )
    return parser


def _measure(
    case: Case, options: contest.Options, only: str, rounds: int | None
) -> contest.Outcome:
    print(f"{case.name}...", file=sys.stderr, flush=True)
    planned = case.contest(options)
    starters = {name: x for name, x in planned.starters.items() if re.search(only, name)}
    outcome = contest.hold(contest.Contest(starters, planned.judge, rounds or planned.rounds))
    print(tables.details(case.name, outcome), file=sys.stderr)
    for name, problem in outcome.problems.items():
        print(f"  {name} is left out: {problem}", file=sys.stderr)
    return outcome


def _write_report(outcomes: dict[str, contest.Outcome], folder: pathlib.Path) -> None:
    machine = report.describe_machine("cpu")
    versions = report.installed_versions("jax", "flax", "onnxruntime")
    versions["llama-cpp-python"] = llama_cpp.VERSION
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    text = f"Medians; bold misses its target. {machine}; {software}\n\n{tables.summary(outcomes)}\n"
    print(text)
    folder.mkdir(parents=True, exist_ok=True)
    cases = {name: dataclasses.asdict(outcome) for name, outcome in outcomes.items()}
    record = {"machine": machine, "versions": versions, "cases": cases}
    (folder / "whole.json").write_text(json.dumps(record, indent=1))
    (folder / "whole.md").write_text(text)
    print(f"Wrote {folder / 'whole'}.*")


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    pattern = args.filter or (QUICK_CASES if args.quick else "")
    rounds = QUICK_ROUNDS if args.quick and args.rounds is None else args.rounds
    chosen = [case for case in CASES if re.search(pattern, case.name)]
    if not chosen or (rounds is not None and rounds < 1):
        names = "\n  ".join(case.name for case in CASES)
        parser.error(f"give at least one round, and a filter that matches one of:\n  {names}")

    options = contest.Options(args.cache.resolve(), args.all_settings)
    options.cache.mkdir(parents=True, exist_ok=True)
    # The contenders' processes inherit these.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(options.cache / "jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ["JAX_PLATFORMS"] = "cpu"
    if any(isinstance(case, language_models.LanguageCase) for case in chosen):
        try:
            llama_cpp.build(options.cache)
        except (OSError, subprocess.CalledProcessError) as error:
            parser.exit(1, f"Cannot build llama.cpp, which needs CMake and a compiler: {error}\n")
    try:
        outcomes = {case.name: _measure(case, options, args.only, rounds) for case in chosen}
    except ImportError as error:
        parser.exit(1, f'{error}. Run: pip install ".[examples,peers]"\n')
    _write_report(outcomes, args.out)
    return int(any(outcome.problems for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
