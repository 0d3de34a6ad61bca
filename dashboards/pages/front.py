"""The front page: whether to ship, and if not, what broke, when and why."""

import itertools
import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from bitwatch.dashboards.alerts import alert_card, decisions_of, gist_of
from bitwatch.dashboards.blocks import (
    AlertCard,
    Answer,
    Badge,
    Block,
    Facets,
    Filters,
    Heading,
    Legend,
    Line,
    Link,
    Note,
    Page,
    Piece,
    SeriesList,
    SeriesRow,
    Square,
    Strip,
    Table,
    Text,
)
from bitwatch.dashboards.history import Series, SuiteHistory
from bitwatch.dashboards.night import tally
from bitwatch.dashboards.runs import speed_of, status_of, strip_of, time_in_words, versions_of
from bitwatch.dashboards.theme import MISSING, STYLES, urgency
from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.files.ordering import grouped
from bitwatch.tracking.alerts.events import Alert, AlertEvent, Standing
from bitwatch.tracking.alerts.rules import FAILURE, UNVERIFIED

PATH = "index.html"
MOST_NIGHTS, MOST_ROWS, MOST_REASONS = 31, 40, 3
LEAST_HOURS_TO_GO_STALE = 48
# From best to worst, each with its tone.
READY, WITH_CARE, UNKNOWN, BLOCKED = _ANSWERS = ("Ready to ship", "Ship with care", "Not fully checked", "Do not ship")
_TONES = {READY: "good", WITH_CARE: "care", UNKNOWN: "care", BLOCKED: "bad"}
_UNCHECKED = (MISSING, UNVERIFIED)


def front_page(suites: Sequence[SuiteHistory], events: Sequence[AlertEvent], downloads: Collection[str]) -> Page:
    standing = Standing(events).standing
    if not suites and not standing:
        return Page(PATH, "No nights yet", _getting_started())
    series = {each.latest.series: each for suite in suites for each in suite.series}
    verdicts = {suite: _verdict(suite) for suite in suites}
    ordered = sorted(suites, key=lambda suite: -_ANSWERS.index(verdicts[suite]))
    blocks: list[Block] = [_answer(suite, verdicts[suite], len(suites)) for suite in ordered]
    if undelivered := sum(event.undelivered for event in events):
        message = f"Not delivered: {undelivered} of the alert events have yet to reach a notify URL."
        blocks.append(Text(f"{message} `bitwatch doctor SUITE --send-test` shows which.", "warning"))
    if facets := list(map(_facets, series.values())):
        blocks.append(Filters(sorted({each.family for each in facets}), sorted({each.hardware for each in facets})))
    if alerts := [alert for alert in standing if alert.is_open]:
        blocks += [Heading(_counted(len(alerts), "open alert")), *_cards(alerts, series, downloads)]
    for suite in ordered:
        blocks += _suite_blocks(suite)
    if accepted := [alert for alert in standing if not alert.is_open]:
        blocks += [Heading(_counted(len(accepted), "accepted alert")), *_cards(accepted, series, downloads)]
    worst = verdicts[ordered[0]] if ordered else UNKNOWN
    # An alert whose runs have been deleted is in no suite's answer.
    has_stray = any(alert.news.series not in series for alert in alerts)
    return Page(PATH, UNKNOWN if has_stray and worst != BLOCKED else worst, blocks)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _verdict(suite: SuiteHistory) -> str:
    """A mute stops the messages, and does not make a model right."""
    problems = {state for series in suite.series for state in series.problems}
    if problems:
        return UNKNOWN if problems <= set(_UNCHECKED) else BLOCKED
    if not any(each.latest.status.agrees or each.is_accepted for each in suite.series if not each.has_left):
        return UNKNOWN
    return WITH_CARE if any(series.open_alerts for series in suite.series) else READY


def _answer(suite: SuiteHistory, verdict: str, suites: int) -> Answer:
    current = [series for series in suite.series if not series.has_left]
    failing = sum(any(state not in _UNCHECKED for state in each.problems) for each in current)
    counts = {
        "failing": failing,
        "not checked": sum(bool(each.problems) for each in current) - failing,
        "with an open alert": sum(bool(each.open_alerts) and not each.problems for each in current),
        "accepted": sum(each.is_accepted and not each.open_alerts for each in current),
        "infeasible": sum(each.state == "infeasible" and not each.open_alerts for each in current),
        "only planned": sum(each.state == "planned" and not each.open_alerts for each in current),
    }
    said = ", ".join(f"{count:,} {words}" for words, count in counts.items() if count)
    headline = f"{_counted(len(current), 'check')}: {said or 'all passing'}"
    troubled = sorted((each for each in current if each.problems or each.open_alerts), key=_rank)
    groups = list(grouped(troubled, _why).items())
    most = MOST_REASONS if suites < 3 else 1
    reasons = [_reason(why, alike) for why, alike in groups[:most]]
    if rest := sum(len(alike) for _, alike in groups[most:]):
        reasons.append(Note(f"And {rest:,} more, below."))
    note = f"Suite {suite.name}, night {suite.nights[-1]}, which ended {time_in_words(suite.finished_at)}."
    headline = f"{suite.name}: {verdict.lower()}. {headline}." if suites > 1 else f"{headline}."
    return Answer(headline, _TONES[verdict], reasons, note, _stale_at(suite))


def _rank(series: Series) -> tuple[int, bool]:
    """Failures come before what was not checked."""
    ranks = (1 if state in _UNCHECKED else 1 + urgency(state) for state in series.problems)
    return -max(ranks, default=0), not series.open_alerts


def _why(series: Series) -> str:
    if series.state == MISSING:
        return f"It has had no result since night {series.latest.night}."
    alerts = sorted(series.open_alerts, key=lambda alert: alert.news.topic != FAILURE)
    is_of_the_alert = alerts and (alerts[0].news.topic != FAILURE or series.problems != [UNVERIFIED])
    return gist_of(alerts[0]) if is_of_the_alert else one_line(series.latest.reason, 170)


def _reason(why: str, alike: Sequence[Series]) -> Line:
    first = alike[0]
    status: list[Piece] = [Badge(first.problems[0])] if first.problems else [f"{first.open_alerts[0].news.kind} in"]
    others = f" and {len(alike) - 1:,} more" if len(alike) > 1 else ""
    mutes = [note for alert in first.open_alerts for note in decisions_of(alert)]
    return [*status, " ", Link(first.name, first.page), f"{others}: {why}", *mutes]


def _stale_at(suite: SuiteHistory) -> datetime:
    """Once two nights in a row are overdue, by the suite's own rhythm."""
    longest = max(suite.series, key=lambda series: len(series.records)).records[-10:]
    gaps = [later.finished_at - earlier.finished_at for earlier, later in itertools.pairwise(longest)]
    patience = max(3600 * LEAST_HOURS_TO_GO_STALE, 2 * statistics.median(gaps or [0]))
    return datetime.fromtimestamp(suite.finished_at + patience, UTC)


def _cards(alerts: Sequence[Alert], series: Mapping[str, Series], downloads: Collection[str]) -> Iterator[AlertCard]:
    """One for each cause. Failures come first and muted ones last, and otherwise the newest first."""

    def sameness(alert: Alert) -> object:
        if (news := alert.news).series not in series:
            return news.id
        cause = news.cause_key or news.reason
        return news.suite, news.kind, _facets(series[news.series]), cause, *news.changes, *decisions_of(alert)

    groups = list(grouped(alerts, sameness).values())
    groups.reverse()
    groups.sort(key=lambda group: (group[0].is_muted, group[0].news.topic != FAILURE))
    for first, *others in groups:
        own = series.get(first.news.series)
        card = alert_card(first, own, downloads)
        yield replace(card, facets=_facets(own) if own else None, alike=[each.news for each in others])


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
    return Facets(series.latest.family, series.latest.pool, bool(series.open_alerts or series.problems))


def _suite_blocks(suite: SuiteHistory) -> Iterator[Block]:
    current = sorted((series for series in suite.series if not series.has_left), key=_rank)
    by_probe = Counter(series.latest.probe for series in current)

    def row_key(series: Series) -> object:
        """A wide sweep has hundreds of cells. Those that had no problem on any of the nights share a row."""
        had_a_problem = any(STYLES[each].is_problem for each in series.states[-MOST_NIGHTS:] if each)
        is_quiet = by_probe[series.latest.probe] > MOST_ROWS and not series.open_alerts and not had_a_problem
        return (series.latest.probe, series.latest.pool) if is_quiet else series

    groups = list(grouped(current, row_key).values())
    yield Heading(f"Suite {suite.name}")
    yield tally([series.state for series in current])
    yield Text("Each square is a night, and the latest is on the right.", "quiet")
    yield SeriesList([_row(group[0]) if len(group) == 1 else _shared_row(group) for group in groups])
    yield Legend([state for state in STYLES if any(state in each.states[-MOST_NIGHTS:] for each in current)])
    quiet = [series for group in groups if len(group) > 1 for series in group]
    rows: list[list[Line]] = [
        [Link(each.name, each.page), status_of(each), speed_of(each.latest.metrics)] for each in quiet
    ]
    yield Table(("Series", "Status", "Time"), rows, f"The {len(rows):,} quiet cells")
    yield SeriesList([_row(series) for series in suite.series if series.has_left], "Series that have left the suite")


def _row(series: Series) -> SeriesRow:
    record = series.latest
    if series.has_left or series.state == MISSING:
        about = [f"Its last result is from night {record.night}."]
    else:
        about = [" · ".join(filter(None, (versions_of(record.facts), speed_of(record.metrics))))]
        about += [f"Open alert: {each.news.kind}." for each in series.open_alerts if each.news.kind != record.status]
        about += [one_line(record.reason, 160)] if STYLES[series.state].is_problem else []
    notes = [Note(each) for each in about if each]
    status = [] if series.has_left else status_of(series)
    return SeriesRow(Link(series.name, series.page), status, notes, strip_of(series, MOST_NIGHTS), _facets(series))


def _shared_row(group: Sequence[Series]) -> SeriesRow:
    def square(at: int) -> Square | None:
        if not (counts := Counter(state for series in group if (state := series.states[at]))):
            return None
        summary = listing(f"{count} {state}" for state, count in counts.items())
        return Square(counts.most_common(1)[0][0], f"{group[0].nights[at]}: {summary}")

    strip = Strip([square(at) for at in range(-min(MOST_NIGHTS, len(group[0].nights)), 0)])
    name = f"{group[0].latest.probe} / {len(group):,} quiet cells"
    return SeriesRow(name, tally([series.state for series in group]).text, [], strip, _facets(group[0]), len(group))
