"""CUDA captures: each launch by MMA model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from bitwatch.dashboards.alerts import alerts_in_brief
from bitwatch.dashboards.blocks import Block, Chart, Figure, Heading, Line, Note, Table, Text
from bitwatch.dashboards.figures import Point, axis, bars, figure, hover_of, labelled_axis
from bitwatch.dashboards.history import Series, SuiteHistory
from bitwatch.dashboards.night import tally
from bitwatch.dashboards.runs import link_to, status_of
from bitwatch.dashboards.theme import MISSING, STYLES, urgency
from bitwatch.probes.errors import one_line
from bitwatch.probes.files.ordering import grouped
from bitwatch.tracking.store.records import RunRecord

MOST_ROWS = 30
_BINS = {**{f"ulp.{distance}": str(distance) for distance in range(9)}, "ulp.above_8": "over 8"}


def blocks(suite: SuiteHistory) -> Iterator[Block]:
    for probe, series in grouped(suite.current("replay"), lambda each: each.latest.probe).items():
        models = list(dict.fromkeys(_model(each.latest) for each in series))
        launches = sorted(grouped(series, _launch).items(), key=lambda pair: (-urgency(_worst(pair[1]).state), pair[0]))
        captures = _short_names({capture for (capture, _, _), _ in launches})
        rows, histograms = list[list[Line]](), {}
        for (capture, kernel, frame), cells in launches:
            name, worst = f"{kernel}, frame {frame}" if kernel else "All launches", _worst(cells)
            by_model = {_model(each.latest): each for each in cells}
            reason = one_line(worst.latest.reason) if STYLES[worst.state].is_problem and worst.state != MISSING else ""
            rows.append([[name, Note(captures[capture])], *(_result(by_model.get(each)) for each in models), reason])
            if drawn := ulp_histogram(
                {model: each.latest for model, each in by_model.items() if each.state != MISSING}
            ):
                histograms[f"{name} ({captures[capture]})"] = drawn
        yield Heading(probe, 3)
        if "baseline" in (facts := series[0].latest.facts):
            yield Text(f"{facts.get('candidate')} against {facts['baseline']}", "quiet")
        yield tally([each.state for each in series])
        headings = ("Launch", *models, "Reason")
        yield Table(headings, rows[:MOST_ROWS])
        yield Table(headings, rows[MOST_ROWS:], f"The other {len(rows) - MOST_ROWS:,} launches, none of them worse")
        yield from alerts_in_brief(series)
        yield Chart("ULP histogram", histograms)


def _launch(series: Series) -> tuple[str, str, int]:
    """Its capture, kernel and frame. One with no kernel stands for a capture whose launches could not be listed."""
    record, parts = series.latest, series.latest.cell_parts
    if "kernel" not in parts:
        return record.cell, "", 0
    return parts.get("capture", record.probe), parts["kernel"], int(parts["frame"])


def _model(record: RunRecord) -> str:
    return record.cell_parts.get("model") or ("On a GPU" if record.facts.get("on") == "cuda" else "Result")


def _short_names(captures: set[str]) -> dict[str, str]:
    """The last part of each path, where that is enough to tell it from the others."""
    by_name = grouped(captures, lambda capture: PurePosixPath(capture).name)
    return {
        capture: name if name and len(alike) == 1 else capture for name, alike in by_name.items() for capture in alike
    }


def _worst(cells: Sequence[Series]) -> Series:
    return max(cells, key=lambda each: urgency(each.state))


def _result(series: Series | None) -> Line:
    if series is None:
        return ""
    largest = "" if series.state == MISSING else _ulps(series.latest)
    return [*status_of(series, series.page), *([Note(f"up to {largest}")] if largest else [])]


def _ulps(record: RunRecord) -> str:
    largest = record.metrics.get("max_ulp")
    return f"{largest:,.0f} ULP" if largest and largest < 1e5 else f"{largest:.0e} ULP" if largest else ""


def ulp_histogram(runs: Mapping[str, RunRecord]) -> Figure | None:
    traces, share = [], 0.8 / max(1, len(runs))
    for number, (name, record) in enumerate(runs.items()):
        points = [
            Point(at, count, hover_of(name, f"{count:,.0f} elements at {label} ULP"), link_to(record))
            for at, (metric, label) in enumerate(_BINS.items())
            if (count := record.metrics.get(metric))
        ]
        if points:
            traces.append(bars(points, name, number, width=share, offset=number * share - 0.4))
    standard = "baseline" if any("baseline" in each.facts for each in runs.values()) else "capture"
    x = labelled_axis(f"Distance from the {standard} (ULP)", list(_BINS.values()))
    highest = max((count for each in traces for count in each["y"]), default=1)
    # From below 1, or a single element would have a bar of no height.
    y = axis("Elements (count, log scale)", type="log", dtick=1, range=[-0.3, math.log10(2 * highest)])
    return figure(traces, x, y, barmode="overlay") if traces else None
