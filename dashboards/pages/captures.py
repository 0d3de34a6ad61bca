"""CUDA captures: each kernel by capture, frame and MMA model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from bitwatch.dashboards.blocks import Block, Chart, Figure, Heading, Legend, chart
from bitwatch.dashboards.figures import Point, axis, bars, figure, hover_of, labelled_axis, status_map
from bitwatch.dashboards.history import Series, SuiteHistory
from bitwatch.dashboards.runs import latest_square, link_to
from bitwatch.dashboards.theme import MISSING
from bitwatch.probes.files.ordering import grouped
from bitwatch.tracking.store.records import RunRecord

_BINS = {**{f"ulp.{distance}": str(distance) for distance in range(9)}, "ulp.above_8": "over 8"}


@dataclass(frozen=True)
class _Place:
    row: str
    column: str
    order: tuple[str, int]


def blocks(suite: SuiteHistory) -> Iterator[Block]:
    for probe, series in grouped(suite.current("replay"), lambda each: each.latest.probe).items():
        placed = sorted(((_place(each), each) for each in series), key=lambda pair: pair[0].order)
        cells = {(place.row, place.column): each for place, each in placed}
        rows, columns = list(dict.fromkeys(row for row, _ in cells)), sorted({column for _, column in cells})
        drawn_as = {place: latest_square(each, _ulps(each.latest)) for place, each in cells.items()}
        squares = [[drawn_as.get((row, column)) for column in columns] for row in rows]
        yield Heading(probe, 3)
        matrix = status_map(rows, labelled_axis("Capture and MMA model", columns, letters=40), squares)
        yield chart("Kernel and frame by capture", matrix, "With the largest difference, where there is one.")
        yield Legend(["identical", "close", "unverified", MISSING, "mismatch", "crash"])
        histograms = {}
        for row in sorted(rows, key=lambda row: not any(_ulps(each.latest) for at, each in placed if at.row == row)):
            runs = {at.column: each.latest for at, each in placed if at.row == row and each.state != MISSING}
            if drawn := ulp_histogram(runs):
                histograms[row] = drawn
        yield Chart("ULP histogram", histograms)


def _place(series: Series) -> _Place:
    record, parts = series.latest, series.latest.cell_parts
    if not parts:  # it stands for a capture whose launches could not be listed
        return _Place("(all launches)", record.cell, ("", 0))
    model = parts.get("model") or ("on a GPU" if record.facts.get("on") == "cuda" else None)
    column = " · ".join(filter(None, (parts.get("capture", record.probe), model)))
    return _Place(f"{parts['kernel']}, frame {parts['frame']}", column, (parts["kernel"], int(parts["frame"])))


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
    x = labelled_axis("Distance from the capture (ULP)", list(_BINS.values()))
    highest = max((count for each in traces for count in each["y"]), default=1)
    # From below 1, or a single element would have a bar of no height.
    y = axis("Elements (count, log scale)", type="log", dtick=1, range=[-0.3, math.log10(2 * highest)])
    return figure(traces, x, y, barmode="overlay") if traces else None
