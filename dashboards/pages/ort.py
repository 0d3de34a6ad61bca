"""ONNX Runtime: which release to move to, and each model by release."""

from collections.abc import Iterator, Mapping, Sequence

from bitwatch.dashboards.alerts import alerts_in_brief
from bitwatch.dashboards.blocks import Block, Chart, Charts, Figure, Heading, Line, Link, Note, Table, Text
from bitwatch.dashboards.evaluation import worst_few
from bitwatch.dashboards.figures import version_order
from bitwatch.dashboards.history import Series, SuiteHistory
from bitwatch.dashboards.pages.releases import baseline_of, model_of, rank, release_blocks, release_of, setup_of
from bitwatch.dashboards.ratios import Ratio, RatioRow, ratio_plot
from bitwatch.dashboards.runs import badge_of, device_of, link_to, op_times, placement, status_of
from bitwatch.dashboards.theme import MISSING
from bitwatch.probes.cases.effect import effect_in_words
from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.ort.records import OrtDetails
from bitwatch.probes.result import Result
from bitwatch.tracking.store.records import RunRecord

MOST_EARLIER = 200


def blocks(suite: SuiteHistory) -> Iterator[Block]:
    current = suite.current("ort")
    yield from release_blocks(current)
    yield from alerts_in_brief(current)
    yield Heading("Each model by release", 3)
    yield Text(f"On night {suite.nights[-1]}. A status leads to its series.", "quiet")
    yield _matrix(current)
    yield _earlier(suite, current)
    for probe, series in grouped(current, lambda each: each.latest.probe).items():
        results = {
            each.latest.cell: (each.result, link_to(each.latest))
            for each in sorted(series, key=rank, reverse=True)
            if each.result and each.state != MISSING
        }
        sizes = {cell: drawn for cell, given in results.items() if (drawn := time_by_size(*given))}
        places = {cell: drawn for cell, given in results.items() if (drawn := placement(*given))}
        charts = [
            time_by_release(series),
            Chart("Time by size", sizes),
            *_joined({cell: op_times(*given) for cell, given in results.items()}),
            Chart("Op placement", places, "The nodes that ran, after optimisation."),
        ]
        worst = [block for each in series for block in _worst(each)]
        if worst or any(each.figures for each in charts):
            yield Heading(probe, 3)
            yield from worst
            yield Charts(charts)


def _joined(charts: Mapping[str, Chart]) -> Iterator[Chart]:
    """One chart for each title, in which the reader picks a cell."""
    drawn = [(cell, each) for cell, each in charts.items() if each.figures]
    for title, alike in grouped(drawn, lambda pair: pair[1].title).items():
        notes = {cell: each.note for cell, each in alike}
        yield Chart(title, {cell: each.figures[""] for cell, each in alike}, notes=notes)


def _worst(series: Series) -> Iterator[Block]:
    if series.result and series.state != MISSING and (table := worst_few(series.result)):
        effect = " ".join(effect_in_words(series.result)) or series.result.reason
        yield Text([Link(series.latest.cell, series.page), " ", *status_of(series), f" {effect}"])
        yield table


def _row(record: RunRecord) -> tuple[str, str]:
    """Cells with another baseline, or another export, answer another question."""
    export = f"as {record.cell_parts.get('candidate', record.cell)}" if "candidate_model_sha256" in record.facts else ""
    return model_of(record), ", ".join(filter(None, (setup_of(record), export, f"against {baseline_of(record)}")))


def _matrix(current: Sequence[Series]) -> Table:
    def place(cells: Sequence[Series]) -> Line:
        if not cells:
            return ""
        worst = max(cells, key=rank)
        ratio = Ratio.of(worst.latest.metrics) if worst.state != MISSING else None
        return [*status_of(worst, worst.page), *([Note(ratio.in_brief)] if ratio else [])]

    versions = sorted({release_of(each.latest) for each in current}, key=version_order)
    rows: list[list[Line]] = []
    for (model, about), cells in sorted(grouped(current, lambda each: _row(each.latest)).items()):
        by_release = grouped(cells, lambda each: release_of(each.latest))
        rows.append([[model, Note(about)], *(place(by_release.get(version, ())) for version in versions)])
    return Table(("Model", *versions), rows)


def _earlier(suite: SuiteHistory, current: Sequence[Series]) -> Table:
    """The last word on each release that is no longer checked. The model may have changed since."""
    shown = {(_row(each.latest), release_of(each.latest)) for each in current}
    last = {
        (_row(record), release_of(record)): (record, series)
        for series in suite.series
        for record in _last_of_each_release(series)
        if record.family == "ort"
    }
    old = sorted((pair for key, pair in last.items() if key not in shown), key=lambda pair: -pair[0].finished_at)
    rows: list[list[Line]] = [
        [[Link(model_of(run), series.page), Note(_row(run)[1])], release_of(run), run.night, badge_of(run)]
        for run, series in old[:MOST_EARLIER]
    ]
    return Table(("Model", "Release", "Last checked", "Status then"), rows, "Releases that are no longer checked")


def _last_of_each_release(series: Series) -> list[RunRecord]:
    facts = ("baseline_version", "candidate_version")
    known = (record for record in series.records if "candidate_version" in record.facts)
    return list({tuple(map(record.facts.get, facts)): record for record in known}.values())


def time_by_size(result: Result, link: str) -> Figure | None:
    """For a sweep."""
    rows = []
    for feed in OrtDetails.read(result.details).feeds:
        if ratio := Ratio.of(feed.model_dump(exclude={"name", "shapes"}, exclude_none=True)):
            rows.append(RatioRow(f"{feed.name}, {feed.latency_ms:.3g} ms", ratio, link))
    return ratio_plot(rows)


def time_by_release(probe: Sequence[Series]) -> Chart:
    """An earlier night's ratio is drawn only if it was against today's baseline, model, inputs and hardware."""

    def conditions(record: RunRecord) -> tuple[object, ...]:
        hashes = (record.facts.get(f"{each}_sha256") for each in ("model", "inputs"))
        return _row(record), device_of(record), *hashes

    runs = [(record, series) for series in probe for record in _last_of_each_release(series)]
    timed = {
        (conditions(record), release_of(record)): (record, ratio, record is series.latest and series.state != MISSING)
        for record, series in sorted(runs, key=lambda pair: pair[0].finished_at)
        if conditions(record) == conditions(series.latest) and (ratio := Ratio.of(record.metrics))
    }
    figures = {}
    for (model, about), alike in grouped(timed.values(), lambda each: _row(each[0])).items():
        alike.sort(key=lambda each: version_order(release_of(each[0])))
        rows = [
            RatioRow(release_of(run) + ("" if is_current else " (earlier)"), ratio, link_to(run), f"Night {run.night}")
            for run, ratio, is_current in alike
        ]
        if drawn := ratio_plot(rows):
            figures[", ".join(filter(None, (model.partition(" · ")[2], about)))] = drawn
    note = "Each was timed in turns with the baseline. Bars are 90% intervals, and under 5 µs is no difference."
    return Chart("Time by release", figures, note)
