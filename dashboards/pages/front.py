"""The front page: what broke, when and why."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

from bitwatch.dashboards.blocks import (
    AlertCard,
    Badge,
    Block,
    Chart,
    Facets,
    Filters,
    Heading,
    Legend,
    Line,
    Link,
    Page,
    Table,
    Text,
)
from bitwatch.dashboards.figures import Square, hover_of, nights_axis, status_map
from bitwatch.dashboards.history import Series, SuiteHistory
from bitwatch.dashboards.night import tally
from bitwatch.dashboards.runs import badge_of, speed_of, square_of, time_in_words, versions_of
from bitwatch.dashboards.theme import MISSING, STYLES, urgency
from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.files.ordering import grouped
from bitwatch.tracking.alerts.decisions import still_open
from bitwatch.tracking.alerts.events import AlertEvent
from bitwatch.tracking.store.ui import run_link

PATH = "index.html"
MOST_NIGHTS, MOST_ROWS = 60, 40


def front_page(suites: Sequence[SuiteHistory], events: Sequence[AlertEvent]) -> Page:
    alerts = still_open(events)
    if not suites and not alerts:
        return Page(PATH, "No nights yet", _getting_started())
    series = {each.latest.series: each for suite in suites for each in suite.series}
    facets = list(map(_facets, series.values()))
    title = f"{len(alerts)} open alert{'s' * (len(alerts) > 1)}" if alerts else "No open alerts"
    blocks: list[Block] = []
    if suites:
        blocks.append(Filters(sorted({each.family for each in facets}), sorted({each.hardware for each in facets})))
    if undelivered := sum(event.undelivered for event in events):
        message = f"Not delivered: {undelivered} of the alert events have yet to reach a notify URL."
        blocks.append(Text(f"{message} `bitwatch doctor SUITE --send-test` shows which.", "warning"))
    alerted = {alert.series for alert in alerts}
    if quiet := sum(each.is_problem and key not in alerted for key, each in zip(series, facets, strict=True)):
        message = f"{quiet} series did not pass on the latest night, with no alert open: accepted, new or missing."
        blocks.append(Text(message, "warning"))
    blocks += _cards(alerts, series)
    for suite in sorted(
        suites, key=lambda suite: -max(urgency(each.state) * (not each.has_left) for each in suite.series)
    ):
        blocks += _suite_blocks(suite)
    return Page(PATH, title, blocks)


def _cards(alerts: Sequence[AlertEvent], series: Mapping[str, Series]) -> Iterator[AlertCard]:
    """One for each cause. Failures come first and muted ones last, and otherwise the newest first."""

    def sameness(alert: AlertEvent) -> object:
        if alert.series not in series or alert.until:
            return alert.id
        return alert.suite, alert.kind, _facets(series[alert.series]), alert.cause_key or alert.reason, *alert.changes

    groups = list(grouped(alerts, sameness).values())
    groups.reverse()
    groups.sort(key=lambda group: (bool(group[0].until), group[0].kind not in ("crash", "mismatch")))
    for first, *others in groups:
        if own := series.get(first.series):
            run = first.run_id and run_link(own.latest.experiment_id, first.run_id)
            yield AlertCard(first, run, _facets(own), alike=others)
        else:  # its runs have been deleted, and with them its page
            yield AlertCard(first, is_here=True)


def _getting_started() -> list[Block]:
    return [
        Text("To see a fault found and explained:"),
        Text("bitwatch demo", "code"),
        Text("To watch your own model, write a suite, run it, and draw this report again:"),
        Text("bitwatch init\nbitwatch run bitwatch.toml\nbitwatch report", "code"),
        Text(
            "If you have run a suite, check BITWATCH_HOME and MLFLOW_TRACKING_URI. Runs made with --no-alerts, and "
            "those of one-off commands, are not shown here.",
            "quiet",
        ),
    ]


def _facets(series: Series) -> Facets:
    is_problem = bool(series.open_alerts) or (STYLES[series.state].is_problem and not series.has_left)
    return Facets(series.latest.family, series.latest.pool, is_problem)


def _suite_blocks(suite: SuiteHistory) -> Iterator[Block]:
    nights = suite.nights[-MOST_NIGHTS:]
    shown = [series for series in suite.series if any(series.states[-MOST_NIGHTS:])]
    groups = [group for probe in grouped(shown, lambda each: each.latest.probe).values() for group in _rows(probe)]
    squares = [[_square(group, at) for at in range(-len(nights), 0)] for group in groups]
    names = [
        first.name if not rest else f"{first.latest.probe} / {len(rest) + 1} quiet cells" for first, *rest in groups
    ]
    figure = status_map(names, nights_axis(nights, 9), squares)
    rows = [asdict(_facets(group[0])) | {"page": group[0].page} for group in groups]
    yield Heading(f"Suite {suite.name}")
    yield Chart("Status by night", {"": figure}, rows=rows)
    yield Legend(list(STYLES))
    yield Heading(f"Latest night: {nights[-1]}", 3)
    yield Text(f"It ended {time_in_words(suite.finished_at)}.", "quiet")
    current = [series for series in suite.series if not series.has_left]
    yield tally([series.state for series in current])
    current.sort(key=lambda series: (-urgency(series.state), not series.open_alerts))
    yield _table(current[:MOST_ROWS], None)
    yield _table(current[MOST_ROWS:], f"The other {len(current) - MOST_ROWS} series, none of them worse")
    yield _table([series for series in suite.series if series.has_left], "Series that have left the suite")


def _rows(probe: Sequence[Series]) -> list[list[Series]]:
    """A wide sweep has hundreds of cells. Those that had no problem on any of the nights share a row."""

    def is_quiet(series: Series) -> bool:
        states = filter(None, series.states[-MOST_NIGHTS:])
        return len(probe) > MOST_ROWS and not series.open_alerts and not any(STYLES[each].is_problem for each in states)

    return list(grouped(probe, lambda series: series.latest.pool if is_quiet(series) else series).values())


def _square(group: Sequence[Series], at: int) -> Square | None:
    """`at` is a place among the suite's nights."""
    night, present = group[0].nights[at], [series for series in group if series.states[at]]
    if not present:
        return None
    if present[0].states[at] == MISSING:
        return Square(MISSING, hover_of(f"{night}: no result"))
    counts = Counter(series.states[at] for series in present)
    summary = [listing(f"{count} {state}" for state, count in counts.items())] if len(group) > 1 else []
    return square_of(present[0].by_night[night], *summary)


def _table(series: Sequence[Series], folded_as: str | None) -> Table:
    rows: list[list[Line]] = []
    for each in series:
        name, record = Link(each.name, each.page), each.latest
        if each.state == MISSING:
            rows.append([name, Badge(MISSING), "", "", f"Its last result is from night {record.night}."])
        else:
            alerts = "".join(f"Open alert: {alert.kind}. " for alert in each.open_alerts if alert.kind != record.status)
            alerts += "".join(f"Its {alert.kind} is accepted, by {alert.by}. " for alert in each.acceptances)
            reason = alerts + one_line(record.reason, 240)
            rows.append([name, badge_of(record), versions_of(record.facts), speed_of(record.metrics), reason])
    return Table(("Series", "Status", "Versions", "Time", "Reason"), rows, list(map(_facets, series)), folded_as)
