"""ONNX Runtime: each model by release and provider."""

from collections.abc import Iterator, Sequence

from bitwatch.dashboards.blocks import Block, Chart, Charts, Figure, Heading, Legend, Link, Text, chart
from bitwatch.dashboards.evaluation import worst_few
from bitwatch.dashboards.figures import (
    Point,
    Square,
    axis,
    figure,
    hover_of,
    labelled_axis,
    line,
    paired_bars,
    status_map,
    version_order,
)
from bitwatch.dashboards.history import Series, SuiteHistory
from bitwatch.dashboards.runs import (
    badge_of,
    device_of,
    latest_square,
    link_to,
    op_times,
    placement,
    side_name,
    speed_of,
    square_of,
)
from bitwatch.dashboards.theme import MISSING, state_of, urgency
from bitwatch.probes.cases.effect import effect_in_words
from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.ort.records import OrtDetails
from bitwatch.probes.result import TOO_MUCH_MEMORY, Result
from bitwatch.tracking.store.records import RunRecord

_RELEASE = "ONNX Runtime release"


def blocks(suite: SuiteHistory) -> Iterator[Block]:
    everything = [record for series in suite.series for record in series.records if record.family == "ort"]
    records = sorted(everything, key=lambda record: record.finished_at)
    if matrix := _matrix(records, [each for each in suite.current("ort") if each.state == MISSING]):
        note = (
            "The latest result of each release as a candidate, with its time against the baseline's where it was timed."
        )
        yield chart("Model and provider by release", matrix, note)
        yield Legend(["identical", "close", "too slow", TOO_MUCH_MEMORY, "unverified", MISSING, "mismatch", "crash"])
    by_probe = grouped(records, lambda record: record.probe)
    for probe, series in grouped(suite.current("ort"), lambda each: each.latest.probe).items():
        results = {each.latest.cell: (each.result, link_to(each.latest)) for each in series if each.result}
        times = {cell: drawn for cell, given in results.items() if (drawn := op_times(*given))}
        places = {cell: drawn for cell, given in results.items() if (drawn := placement(*given))}
        sizes = {cell: drawn for cell, given in results.items() if (drawn := time_by_size(*given))}
        note = "Medians, with a bar up to the 90th percentile. Points may come from different nights."
        charts = [
            chart("Time by release", timings_by_version(by_probe[probe]), note),
            Chart("Time by size", sizes, "Medians, from the latest night."),
            Chart("Time by op", times, "From the latest night's profiles."),
            Chart("Op placement", places, "The nodes that ran, after optimisation."),
        ]
        worst = [block for each in series for block in _worst(each)]
        if worst or any(each.figures for each in charts):
            yield Heading(probe, 3)
            yield from worst
            yield Charts(charts)


def _worst(series: Series) -> Iterator[Block]:
    if series.result and series.state != MISSING and (table := worst_few(series.result)):
        effect = " ".join(effect_in_words(series.result)) or series.result.reason
        yield Text([Link(series.latest.cell, series.page), " ", badge_of(series.latest), f" {effect}"])
        yield table


def _row(record: RunRecord) -> str:
    setup = record.facts.get("candidate_setup", "")
    pool = record.pool if record.pool not in ("cpu", setup.partition(",")[0]) else None
    return " · ".join(filter(None, (record.probe, record.facts.get("part"), setup, pool)))


def _rank(record: RunRecord) -> tuple[int, int]:
    return urgency(state_of(record)), record.status.severity


def _matrix(records: Sequence[RunRecord], missing: Sequence[Series]) -> Figure | None:
    """A cell that failed before it learnt its release has a column too, or the row would show only older passes."""
    latest: dict[tuple[str, str], RunRecord] = {}
    newest = {record.series: record for record in records}
    for record in records:
        if (version := record.facts.get("candidate_version")) or newest[record.series] is record:
            key = _row(record), version or "unknown"
            rival = latest.get(key)
            if not (rival and rival.night == record.night and _rank(rival) > _rank(record)):
                latest[key] = record
    if not latest:
        return None
    rows, versions = sorted({row for row, _ in latest}), sorted({each for _, each in latest}, key=version_order)

    def square(row: str, record: RunRecord | None) -> Square | None:
        if record is None:
            return None
        ratio = record.metrics.get("latency_ratio")
        return square_of(record, row, speed_of(record.metrics), label=f"{ratio:.2f}x" if ratio else "")

    squares = [[square(row, latest.get((row, version))) for version in versions] for row in rows]
    if absent := {_row(each.latest): latest_square(each) for each in missing}:
        versions.append("latest night")
        squares = [[*drawn, absent.get(row)] for row, drawn in zip(rows, squares, strict=True)]
    return status_map(rows, labelled_axis(_RELEASE, versions), squares)


def time_by_size(result: Result, link: str) -> Figure | None:
    """For a sweep. Each size is labelled with its ratio, which the bars of a small size are too short to show."""
    timed = {
        f"{feed.name} ({feed.latency_ratio:.2f}x)": (feed.baseline_latency_ms, feed.latency_ms)
        for feed in OrtDetails.read(result.details).feeds
        if feed.latency_ms and feed.baseline_latency_ms and feed.latency_ratio
    }
    times = {
        side_name(result, role): {size: pair[at] for size, pair in timed.items()}
        for at, role in enumerate(("baseline", "candidate"))
    }
    return paired_bars(times, lambda *_: link, "Time a call (ms)", list(timed))


def timings_by_version(records: Sequence[RunRecord]) -> Figure | None:
    """The latest timing of each release, a line for each set-up. `records` are one probe's, oldest first."""
    lines: dict[str, dict[str, tuple[float, float, RunRecord]]] = {}
    devices = {device_of(record) for record in records if "latency_ms" in record.metrics}
    for record in records:
        for role, prefix in (("baseline", "baseline_"), ("candidate", "")):
            version, median = record.facts.get(f"{role}_version"), record.metrics.get(f"{prefix}latency_ms")
            if version and median:
                # Times from other hardware do not belong on one line.
                parts = (
                    record.facts.get("part"),
                    record.facts.get(f"{role}_setup"),
                    len(devices) > 1 and device_of(record),
                )
                p90 = record.metrics.get(f"{prefix}latency_p90_ms", median)
                lines.setdefault(", ".join(part for part in parts if part), {})[version] = median, p90, record
    versions = sorted({version for points in lines.values() for version in points}, key=version_order)
    traces = []
    for number, (name, timed) in enumerate(lines.items()):
        ordered = [(at, version, *timed[version]) for at, version in enumerate(versions) if version in timed]
        points = [
            Point(at, median, hover_of(version, f"median {median:.3g} ms, p90 {p90:.3g} ms", run.night), link_to(run))
            for at, version, median, p90, run in ordered
        ]
        reach = {"array": [p90 - median for *_, median, p90, _ in ordered], "arrayminus": [0] * len(ordered)}
        traces.append(line(points, name, number, error_y={"symmetric": False, "thickness": 1, **reach}))
    y = axis("Time (ms)", rangemode="tozero")
    return figure(traces, labelled_axis(_RELEASE, versions), y) if traces else None
