"""One run, as pages show it."""

from collections.abc import Mapping
from datetime import UTC, datetime

from bitwatch.dashboards.blocks import Badge, Block, Heading, Link, Text
from bitwatch.dashboards.figures import Square, hover_of
from bitwatch.dashboards.history import Series
from bitwatch.dashboards.looks import LOOKS, MISSING, state_of
from bitwatch.probes.runtimes.speed import ratio_in_words
from bitwatch.tracking.store.records import RunRecord
from bitwatch.tracking.store.ui import run_link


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
    reason = record.reason if LOOKS[state].is_problem or state == "infeasible" else ""
    hover = hover_of(*lines, f"{record.night}: {state}", versions_of(record.facts), reason=reason)
    return Square(state, hover, link_to(record), label)


def series_heading(series: Series) -> list[Block]:
    """Its name and where it stands, above figures that may come from an earlier night."""
    missing = Text([Badge(MISSING), f" What follows is from night {series.latest.night}."], "warning")
    latest = Text([badge_of(series.latest), f" {series.latest.reason}"])
    return [Heading(Link(series.name, series.page), 3), *[missing] * (series.state == MISSING), latest]


def latest_square(series: Series, label: str = "") -> Square:
    """An old pass must not stand for a night that had no result."""
    if series.state == MISSING:
        return Square(MISSING, hover_of(series.name, f"No result since {series.latest.night}"), link_to(series.latest))
    return square_of(series.latest, series.name, label=label)
