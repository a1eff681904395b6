"""The docs' tables of evidence, as Markdown. A table shows each kind of GPU's newest results."""

import re
from collections.abc import Callable, Iterable, Sequence

from scripts.evidence.record import Model, Run, Timing

Hashes = dict[str, str]

_OURS = "jax_gemm"


def _table(heading: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int) -> str:
    """The columns after the first `text_columns` hold numbers."""
    rule = "|" + "---|" * text_columns + "--:|" * (len(heading) - text_columns)
    first, *rest = (f"| {' | '.join(map(str, row))} |" for row in (heading, *rows))
    return "\n".join((first, rule, *rest))


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 99.5 else f"{value:#.3g}"


def _newest(runs: list[Run], has_results: Callable[[Run], object]) -> list[Run]:
    return list({run["gpu"]: run for run in runs if has_results(run)}.values())


def _describe(run: Run, hashes: Hashes) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    is_current = {name: route["sources"] for name, route in run["routes"].items()} == hashes
    date = f", on {run['date']}" if run["date"] else ""
    sources = "the current sources" if is_current else "**an earlier version of jax_gemm**"
    return f"{run['gpu']} (sm_{run['capability']}), with {versions}{date}, and {sources}."


def _route_rows(name: str, runs: list[Run], hashes: Hashes) -> list[list[object]]:
    rows: list[list[object]] = []
    # Every route has a hash, even if nothing was found out about it.
    for run in _newest(runs, lambda run: len(run["routes"].get(name, ())) > 1):
        route = run["routes"][name]
        rows.append(
            [
                name,
                run["gpu"],
                "current" if route["sources"] == hashes[name] else "earlier",
                route.get("known_answers", "not run"),
                route.get("tests_passed", ""),
                len(route["tests_failed"]) if "tests_failed" in route else "",
                len(route.get("timings", ())) or "",
            ]
        )
    return rows or [[name, "none on record", *[""] * 5]]


def _outcomes(run: Run, hashes: Hashes) -> str:
    rows = [(f"step `{name}`", outcome) for name, outcome in run.get("steps", {}).items()]
    if suite := run.get("suite"):
        crashed = len(suite.get("crashed_tests", ()))
        counts = f"{suite['passed']} passed, {suite['failed']} failed"
        rows.append(("the suite", counts + f", {crashed} of them by a crash" * bool(crashed)))
    rows += run.get("checks", {}).items()
    return f"{_describe(run, hashes)}\n\n{_table(('What', 'Outcome'), rows, text_columns=2)}"


def evidence(runs: list[Run], hashes: Hashes) -> str:
    """What has been tested, for docs/gpu-testing.md."""
    heading = ("Route", "GPU", "Sources", "Known answers", "Tests passed", "Failed", "Timings")
    rows = [row for name in hashes for row in _route_rows(name, runs, hashes)]
    outcomes = [_outcomes(run, hashes) for run in _newest(runs, lambda _: True)]
    return "\n\n".join((_table(heading, rows, text_columns=4), *outcomes))


def _speedup(model: Model | None) -> str:
    return f"{model['xla_milliseconds'] / model['milliseconds']:.2f}" if model else ""


def _models(run: Run) -> str:
    heading = (
        *("Step", "jax_gemm, ms", "XLA, ms", "vs XLA", "vs XLA, command buffers off"),
        *("Calls replayed", "jax_gemm, MiB", "XLA, MiB"),
    )
    rows = []
    for name, modes in run.get("models", {}).items():
        on, off = modes.get("on"), modes.get("off")
        times = [_number(on["milliseconds"]), _number(on["xla_milliseconds"])] if on else ["", ""]
        replayed = f"{on['replayed_calls']} of {on['calls']}" if on else ""
        if either := on or off:
            memory = _number(either["mebibytes"]), _number(either["xla_mebibytes"])
            rows.append((name, *times, _speedup(on), _speedup(off), replayed, *memory))
    return _table(heading, rows, text_columns=1) if rows else ""


def _peers(run: Run) -> str:
    cases = run.get("peers", {})
    peers = sorted({peer for times in cases.values() for peer in times} - {_OURS}, key=str.lower)
    rows = []
    for case, times in cases.items():
        others = [times[peer] for peer in peers if peer in times]
        speedup = f"{min(others) / times[_OURS]:.2f}" if others and _OURS in times else ""
        rows.append((case, *(_number(times.get(peer)) for peer in (_OURS, *peers)), speedup))
    return _table(("Case, ms", _OURS, *peers, "vs best"), rows, text_columns=1) if rows else ""


def _with_numbers(name: str) -> list[str | int]:
    """A key that sorts 8 before 16."""
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _routes(run: Run) -> str:
    cases: dict[str, dict[str, Timing]] = {}
    for name, route in run["routes"].items():
        for case, timing in route.get("timings", {}).items():
            cases.setdefault(case, {})[name] = timing
    rows = []
    for case in sorted(cases, key=_with_numbers):
        by_speed = sorted(cases[case].items(), key=lambda pair: -pair[1]["rate"])
        chosen, others = (
            "; ".join(
                f"{name}, {_number(x['rate'])}" for name, x in by_speed if x["is_chosen"] == c
            )
            for c in (True, False)
        )
        rows.append((case, by_speed[0][1]["unit"], chosen, others))
    heading = ("Case", "Unit", "The route that it takes", "Other routes")
    return _table(heading, rows, text_columns=4) if rows else ""


def timings(runs: list[Run], hashes: Hashes) -> str:
    """What has been timed, for docs/performance.md."""
    parts = []
    for run in reversed(runs):
        tables = [table(run) for table in (_models, _peers, _routes) if run in _newest(runs, table)]
        if tables:
            notes = "\n".join(f"- {note}" for note in run.get("notes", ()))
            parts += [_describe(run, hashes), *tables, notes]
    return "\n\n".join(filter(None, parts))
