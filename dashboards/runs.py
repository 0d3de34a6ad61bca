"""One run, as pages show it: its state, its figures, and where its time went."""

from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime

from bitwatch.dashboards.blocks import Badge, Block, Figure, Heading, Link, Text
from bitwatch.dashboards.figures import Square, hover_of, paired_bars
from bitwatch.dashboards.history import Series
from bitwatch.dashboards.theme import MISSING, STYLES, state_of
from bitwatch.probes.result import Details, Result
from bitwatch.probes.runtimes.speed import ratio_in_words
from bitwatch.tracking.store.records import RunRecord
from bitwatch.tracking.store.ui import run_link

MOST_OPS = 12


def link_to(record: RunRecord) -> str:
    return run_link(record.experiment_id, record.run_id)


def badge_of(record: RunRecord) -> Badge:
    return Badge(state_of(record), link_to(record))


def versions_of(facts: Mapping[str, str]) -> str:
    versions = [facts.get(f"{role}_version") or facts.get(f"{role}_ttnn") for role in ("baseline", "candidate")]
    return " → ".join(dict.fromkeys(filter(None, versions)))


def speed_of(figures: dict[str, float]) -> str:
    if "latency_ms" not in figures:
        return ""
    return f"{figures['latency_ms']:.3g} ms" + (f", {ratio_in_words(figures)}" if "latency_ratio" in figures else "")


def device_of(record: RunRecord) -> str:
    facts = record.facts
    return facts.get("device") or facts.get("cpu" if facts.get("gpu", "none") == "none" else "gpu", "")


def time_in_words(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


def square_of(record: RunRecord, *lines: str, label: str = "") -> Square:
    state = state_of(record)
    reason = record.reason if STYLES[state].is_problem or state == "infeasible" else ""
    hover = hover_of(*lines, f"{record.night}: {state}", versions_of(record.facts), reason=reason)
    return Square(state, hover, link_to(record), label)


def series_heading(series: Series) -> list[Block]:
    """Its name and where it stands, above figures that may come from an earlier night."""
    missing = Text([Badge(MISSING), f" What follows is from night {series.latest.night}."], "warning")
    latest = Text([badge_of(series.latest), f" {series.latest.reason}"])
    heading = Heading(Link(series.name, series.page), 3)
    return [heading, missing, latest] if series.state == MISSING else [heading, latest]


def latest_square(series: Series, label: str = "") -> Square:
    """An old pass must not stand for a night that had no result."""
    if series.state == MISSING:
        return Square(MISSING, hover_of(series.name, f"No result since {series.latest.night}"), link_to(series.latest))
    return square_of(series.latest, series.name, label=label)


def op_times(result: Result, link: str) -> Figure | None:
    times = {side_name(result, role): each for role, each in Details.read(result.details).op_time_ms.items() if each}
    return times_side_by_side(times, dict.fromkeys(times, link))


def times_side_by_side(times: Mapping[str, Mapping[str, float]], links: Mapping[str, str]) -> Figure | None:
    folded, rows = _with_others(times)
    return paired_bars(folded, lambda name, _: links[name], "Time a call (ms)", rows)


def placement(result: Result, link: str) -> Figure | None:
    counts = {
        f"{side_name(result, role)} on {provider.removesuffix('ExecutionProvider')}": ops
        for role, providers in Details.read(result.details).placement.items()
        for provider, ops in providers.items()
    }
    folded, rows = _with_others(counts)
    return paired_bars(folded, lambda *_: link, "Nodes (count)", rows)


def side_name(result: Result, role: str) -> str:
    return f"{role} {result.facts.get(f'{role}_version', '')}".strip()


def _with_others(values: Mapping[str, Mapping[str, float]]) -> tuple[dict[str, dict[str, float]], list[str]]:
    """Each side's largest is always kept: one op that fell back to the CPU is the news, however many others ran."""
    largest: Counter[str] = Counter()
    for by_op in values.values():
        largest |= Counter(by_op)
    firsts = {max(by_op, key=lambda op: by_op[op]) for by_op in values.values() if by_op}
    rows = [op for at, (op, _) in enumerate(largest.most_common()) if at < MOST_OPS or op in firsts]
    folded = {name: {op: value for op, value in by_op.items() if op in rows} for name, by_op in values.items()}
    if len(largest) == len(rows):
        return folded, rows
    others = f"{len(largest) - len(rows)} other op types"
    for name, by_op in values.items():
        folded[name][others] = sum(value for op, value in by_op.items() if op not in rows)
    return folded, [*rows, others]
