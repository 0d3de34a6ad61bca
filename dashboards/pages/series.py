"""A page for each series."""

import itertools
import operator
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from bitwatch.dashboards.alerts import alert_card
from bitwatch.dashboards.blocks import (
    Badge,
    Block,
    Chart,
    Charts,
    Heading,
    Items,
    Line,
    Link,
    Page,
    Strip,
    Table,
    Text,
    chart,
)
from bitwatch.dashboards.evaluation import evaluation_blocks
from bitwatch.dashboards.history import Series
from bitwatch.dashboards.pages.captures import ulp_histogram
from bitwatch.dashboards.pages.ort import time_by_size
from bitwatch.dashboards.pages.stages import error_by_depth
from bitwatch.dashboards.runs import (
    badge_of,
    link_to,
    op_times,
    placement,
    speed_of,
    status_of,
    strip_of,
    time_in_words,
    versions_of,
)
from bitwatch.dashboards.theme import MISSING
from bitwatch.dashboards.timelines import Timeline
from bitwatch.probes.errors import one_line
from bitwatch.tracking.store.records import model_versions

MOST_ROWS, MOST_FINDINGS, MOST_NIGHTS, MOST_PAST_ALERTS = 30, 20, 64, 10


def series_page(series: Series, downloads: Collection[str]) -> Page:
    timeline, record = Timeline(series), series.latest
    about = f"Suite {record.suite}, family {record.family}, pool {record.pool}. Runs: {len(series.records):,}."
    blocks: list[Block] = [Text(f"{about} It has left the suite." if series.has_left else about, "quiet")]
    if series.state == MISSING:
        blocks.append(Text([Badge(MISSING), f" It has no result for night {series.nights[-1]}."], "warning"))
    cards = [replace(alert_card(alert, series, downloads), is_here=True) for alert in series.alerts]
    blocks += [card for card in cards if card.state != "over"]
    history, latest = _history(timeline), _latest(series)
    # What happened to the user's own texts and cases matters more than the charts.
    if series.result and series.result.details.get("dataset") and record.metrics.get("cases", 0) > 1:
        blocks += [*latest, *history, Heading(f"More on night {record.night}")]
    else:
        blocks += [*history, *latest]
    blocks += _profiles(series)
    if past := [card for card in reversed(cards) if card.state == "over"][:MOST_PAST_ALERTS]:
        blocks += [Heading("Past alerts"), *past]
    blocks += _tables(series, timeline)
    return Page(series.page, series.name, blocks)


def _history(timeline: Timeline) -> Iterator[Block]:
    yield Heading("By night")
    yield Strip(list(itertools.dropwhile(operator.not_, strip_of(timeline.series, MOST_NIGHTS).squares)))
    ratio = timeline.of_times("Time / the baseline's", "latency_ratio", ("latency_ratio_low", "latency_ratio_high"))
    yield chart("Time against the baseline", ratio, "With its 90% interval. A noisy machine cancels out here.")
    times = timeline.of_times("Time (ms)", "latency_ms", ("latency_ms", "latency_p90_ms"))
    yield chart("Time a call", times, "The candidate's median, up to its 90th percentile. The machine's load moves it.")
    compared = [record.metrics["differing"] for record in timeline.series.records if "differing" in record.metrics]
    if any(compared):
        differing = timeline.of_metrics("Elements (count)", {"differing": lambda of: of["differing"]})
        largest = timeline.of_metrics("Error (absolute)", {"largest error": lambda of: of["max_abs_error"]})
        yield Charts([chart("Elements that differ", differing), chart("Largest difference", largest)])
    elif compared:
        yield Text(f"No element differed in any run that compared outputs, of which there are {len(compared):,}.")
    yield from _evaluation_history(timeline)
    yield chart("L1", timeline.of_metrics("Peak L1 a core (KiB)", {"L1": lambda of: of["peak_l1_bytes"] / 1024}))


def _evaluation_history(timeline: Timeline) -> Iterator[Block]:
    def drawn(title: str, unit: str, names: Mapping[str, str]) -> Chart:
        return chart(title, timeline.of_metrics(unit, {name: operator.itemgetter(key) for key, name in names.items()}))

    charts, counts = [], {"cases_failed": "cases that fail", "texts_changed": "texts that changed"}
    measured = [record.metrics for record in timeline.series.records]
    if any(each.get("cases", 0) > 1 and any(map(each.get, counts)) for each in measured):
        charts.append(drawn("Cases", "Cases (count)", counts))
    if any("texts_changed" in each for each in measured):
        agreement = timeline.of_metrics("Tokens (%)", {"top-1 agreement": lambda of: 100 * of["top1_agreement"]})
        first = timeline.of_times("Time (ms)", "ttft_ms", None)
        ratio = timeline.of_times("Time / the baseline's", "ttft_ratio", ("ttft_ratio_low", "ttft_ratio_high"))
        charts += [
            drawn("KL divergence", "KL (nats)", {"kl_mean": "mean", "kl_p99": "99th percentile"}),
            chart("Top-1 agreement", agreement),
            chart("Time to first token", first),
            chart("First token against the baseline", ratio),
            drawn("Tokens a second", "Speed (tokens/s)", {"tokens_per_s": "candidate"}),
        ]
    if charts:
        yield Charts(charts)


def _latest(series: Series) -> Iterator[Block]:
    record = series.latest
    yield Heading(f"Latest run: night {record.night}")
    yield Text([*([badge_of(record)] if series.state == MISSING else status_of(series)), f" {record.reason}"])
    for role, model in model_versions(record.facts).items():
        yield Text([f"Registered {role}: ", Link(f"{model.name}, version {model.version}", model.page)])
    if (result := series.result) is None:
        yield Text(f"Its particulars cannot be read: {series.read_error}", "warning")
        return
    said = {sentence for alert in series.alerts for sentence in alert.news.cause}
    findings = [f"{each.kind}: {one_line(each.message, 600)}" for each in result.findings if each.kind != "cases"]
    if len(findings) > MOST_FINDINGS:
        findings[MOST_FINDINGS:] = [f"And {len(findings) - MOST_FINDINGS} more, in the run's result.json."]
    yield Items([*(each for each in result.cause_in_words if each not in said), *findings])
    yield from evaluation_blocks(result)


def _profiles(series: Series) -> Iterator[Block]:
    if (result := series.result) is None:
        return
    record, link = series.latest, link_to(series.latest)
    if record.family == "ort":
        yield chart("Time by size", time_by_size(result, link))
    if record.family == "stages":
        yield error_by_depth(result, link)
    histogram = chart("ULP histogram", ulp_histogram({record.night: record}))
    yield Charts([op_times(result, link), chart("Op placement", placement(result, link)), histogram])
    yield Table(("Fact", "Value"), sorted((record.facts | result.facts).items()), folded_as="What it ran with")


def _tables(series: Series, timeline: Timeline) -> Iterator[Block]:
    if series.events:
        yield Heading("Alert events")
        events = [
            [
                f"{each.decided_at:%Y-%m-%d %H:%M} UTC" if each.decided_at else f"night {each.night}",
                each.id,
                f"{each.kind} {each.event}",
                f"{each.by}: {each.why}" if each.by else each.reason,
            ]
            for each in reversed(series.events)
        ]
        yield Table(("When", "Alert", "Event", "Why"), events)
    if timeline.changes:
        yield Heading("What changed")
        changes: list[list[Line]] = [[run.night, badge_of(run), "; ".join(each)] for run, each in timeline.changes]
        yield Table(("Night", "Status", "Since the night before"), changes[::-1][:MOST_ROWS])
    runs: list[list[Line]] = [
        [
            run.night,
            badge_of(run),
            time_in_words(run.finished_at),
            versions_of(run.facts),
            speed_of(run.metrics),
            run.run_id,
        ]
        for run in series.records[::-1][:MOST_ROWS]
    ]
    table = Table(("Night", "Status", "Ended", "Versions", "Time", "Run, for bitwatch compare"), runs)
    yield replace(table, folded_as=f"The latest {len(runs)} runs")
