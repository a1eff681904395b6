"""The Markdown tables of a run. A figure that misses its target is in bold."""

from benchmarks.report import markdown, milliseconds
from benchmarks.whole import chains, encoders, language_models
from benchmarks.whole.contest import OURS, Outcome, Score
from benchmarks.whole.encoding import SHAPES


def _marked(text: str, is_met: bool) -> str:
    return text if is_met else f"**{text}**"


def _ratio(ratio: float, target: float) -> str:
    return _marked(f"{ratio:.2f}", ratio >= target)


def _rate(score: Score, phase: str) -> str:
    rate = 1 / score.seconds(phase)
    return f"{rate:.0f}" if rate >= 99.95 else f"{rate:.1f}"


def _megabytes(*sizes: int) -> str:
    return " / ".join(f"{size / 1e6:.0f}" if size else "?" for size in sizes)


def _fastest_peer(outcome: Outcome, phase: str) -> Score | None:
    peers = (score for name, score in outcome.scores.items() if not name.startswith(OURS))
    return min(peers, key=lambda score: score.seconds(phase), default=None)


def _table(heading: list[str], rows: list[list[str]]) -> str:
    return markdown([heading, *rows]) if rows else ""


def details(name: str, outcome: Outcome) -> str:
    """Every contender of one case, with its times in milliseconds."""
    phases = list({phase: None for score in outcome.scores.values() for phase in score.turns[0]})
    rows = []
    for contender, score in outcome.scores.items():
        times = (milliseconds(score.seconds(phase)) for phase in phases)
        memory = _megabytes(score.resident, score.peak)
        rows.append([contender, *times, f"{score.quality:.5g}", memory])
    return _table([name, *(f"{x}, ms" for x in phases), "quality", "resident / peak, MB"], rows)


def language(outcomes: dict[str, Outcome]) -> str:
    """Each phase has llama.cpp's fastest settings, and the KL and memory are those of decode's."""
    rows = []
    for case in language_models.CASES:
        outcome, weights = outcomes.get(case.name, Outcome()), case.weights
        ours, peer = outcome.scores.get(OURS), _fastest_peer(outcome, "decode")
        if ours is None or peer is None:
            continue
        row = [f"{case.name} / {weights.layers}"]
        for phase, target in case.targets.items():
            best = _fastest_peer(outcome, phase) or peer
            row.append(f"{_rate(ours, phase)} / {_rate(best, phase)}")
            row.append(_ratio(best.seconds(phase) / ours.seconds(phase), target))
        most = weights.divergence_target
        is_met = most is None or ours.quality <= most * peer.quality
        row.append(_marked(f"{ours.quality:.2g} / {peer.quality:.2g}", is_met))
        rows.append([*row, _megabytes(ours.resident, peer.resident)])
    heading = ["jax_gemm / llama.cpp", "decode, tokens/s", "ratio", "prefill, tokens/s", "ratio"]
    return _table([*heading, "KL, nats", "resident, MB"], rows)


def unrolled(outcomes: dict[str, Outcome]) -> str:
    """The same models without `scan`, against llama.cpp and against the scanned ones."""
    rows = []
    for case in language_models.CASES:
        outcome = outcomes.get(case.name, Outcome())
        ours, scanned = outcome.scores.get(language_models.UNROLLED), outcome.scores.get(OURS)
        if ours is None or scanned is None:
            continue
        row = [case.name]
        for phase, target in case.targets.items():
            peer, seconds = _fastest_peer(outcome, phase), ours.seconds(phase)
            row.append(_rate(ours, phase))
            row.append("" if peer is None else _ratio(peer.seconds(phase) / seconds, target))
            row.append(_ratio(seconds / scanned.seconds(phase), language_models.SCAN_TARGET))
        rows.append(row)
    ratios = ["vs llama.cpp", "`scan` vs this"]
    return _table(["Unrolled", "decode, tokens/s", *ratios, "prefill, tokens/s", *ratios], rows)


def encoder(outcomes: dict[str, Outcome]) -> str:
    rows = []
    for case in encoders.CASES:
        outcome = outcomes.get(case.name, Outcome())
        forms = {OURS: "" if case.int8 else ", `accelerate`", encoders.PACKED: ", packed"}
        for name, form in forms.items():
            ours, peer = outcome.scores.get(name), _fastest_peer(outcome, "1 x 128")
            if ours is None or peer is None:
                continue
            row = [case.name + form]
            for shape in SHAPES:
                mine, best = (
                    x.seconds(shape) for x in (ours, _fastest_peer(outcome, shape) or peer)
                )
                row.append(f"{milliseconds(mine)} / {milliseconds(best)}")
                row.append(_ratio(best / mine, encoders.SPEED_TARGET))
            is_met = ours.quality >= encoders.COSINE_TARGET
            row.append(_marked(f"{ours.quality:.4f} / {peer.quality:.4f}", is_met))
            rows.append([*row, _megabytes(ours.resident, peer.resident)])
    times = [title for shape in SHAPES for title in (f"{shape}, ms", "ratio")]
    return _table(["jax_gemm / ONNX Runtime", *times, "lowest cosine", "resident, MB"], rows)


def chain(outcomes: dict[str, Outcome]) -> str:
    scores = outcomes.get(chains.ChainCase.name, Outcome()).scores
    if scores.keys() != chains.WIDTHS.keys():
        return ""
    rows, rates = [], []
    for name, width in chains.WIDTHS.items():
        seconds, depth = scores[name].seconds("row"), chains.depth(width)
        rates.append(depth * width**2 / seconds / 1e9)
        rows.append([name, str(depth), f"{seconds / depth * 1e6:.1f}", f"{rates[-1]:.1f}"])
    for row, rate in zip(rows, rates, strict=True):
        row.append(_marked(f"{rate / rates[-1]:.0%}", rate >= chains.TARGET * rates[-1]))
    return _table(["Layers of int8", "layers", "µs each", "GB/s", "of the widest"], rows)


def summary(outcomes: dict[str, Outcome]) -> str:
    """Has a row wherever both sides ran."""
    return "\n\n".join(
        filter(None, (table(outcomes) for table in (language, unrolled, encoder, chain)))
    )
