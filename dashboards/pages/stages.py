"""Stages: error by depth."""

import math
from collections.abc import Callable, Iterator

from bitwatch.dashboards.alerts import alerts_in_brief, gist_of
from bitwatch.dashboards.blocks import Block, Chart, Figure, Items
from bitwatch.dashboards.figures import Point, axis, figure, flag, hover_of, labelled_axis, trace, upright_line
from bitwatch.dashboards.history import SuiteHistory
from bitwatch.dashboards.runs import link_to, series_heading
from bitwatch.dashboards.theme import BLUE, GREY, VERMILION
from bitwatch.probes.result import Comparison, Result, Status
from bitwatch.probes.stages.details import StagesCause

_MEASURES: dict[str, Callable[[Comparison], float | None]] = {
    "Largest error (absolute)": lambda each: each.max_abs_error,
    "Elements that differ (%)": lambda each: 100 * each.differing / max(1, each.elements),
    "Largest error (ULP)": lambda each: each.max_ulp,
}
# Each kind of point has its own symbol and colour.
_KINDS = {
    "same bits": ("circle-open", BLUE),
    "within tolerance": ("circle", BLUE),
    "differs": ("diamond", VERMILION),
    "cannot be measured": ("x", GREY),
}


def blocks(suite: SuiteHistory) -> Iterator[Block]:
    for series in suite.current("stages"):
        yield from series_heading(series)
        yield from alerts_in_brief([series])
        if series.result:
            said = " ".join([series.latest.reason, *map(gist_of, series.standing_alerts)])
            yield Items([each for each in series.result.cause_in_words if each not in said])
            yield error_by_depth(series.result, link_to(series.latest))


def error_by_depth(result: Result, link: str) -> Chart:
    figures = {title: _figure(result, link, title) for title in _MEASURES} if result.comparisons else {}
    return Chart("Error by depth", figures)


def _figure(result: Result, link: str, title: str) -> Figure:
    """On a log scale, with zero on a row of its own below all else, and what has no size on one above."""
    stages = result.comparisons
    values = [_MEASURES[title](each) for each in stages]
    powers = [math.log10(value) for value in values if value] or [0]
    low, high = math.floor(min(powers)), math.ceil(max(powers))
    step = max(1, math.ceil((high - low) / 6))
    zero, beyond = low - step, high + step
    points: dict[str, list[Point]] = {kind: [] for kind in _KINDS}
    for at, (each, value) in enumerate(zip(stages, values, strict=True)):
        kind = _kind(each, value)
        height = beyond if kind == "cannot be measured" else math.log10(value) if value else zero
        points[kind].append(Point(at, height, hover_of(each.label, each.status, reason=each.reason), link))
    path = sorted((point for some in points.values() for point in some), key=lambda point: point.x)
    traces = [trace("scatter", path, mode="lines", line={"color": GREY, "width": 1})]
    traces += [
        trace("scatter", points[kind], kind, mode="markers", marker={"symbol": symbol, "color": colour, "size": 8})
        for kind, (symbol, colour) in _KINDS.items()
        if points[kind]
    ]
    ticks = {zero: "0", **{power: f"{10.0**power:g}" for power in range(low, high + 1, step)}}
    ticks |= {beyond: "n/a"} if points["cannot be measured"] else {}
    y = axis(title, tickvals=list(ticks), ticktext=list(ticks.values()), range=[zero - step / 2, beyond + step])
    x = labelled_axis(
        "Stage, in order", [each.label for each in stages], 40, 28, tickangle=-45 if len(stages) > 6 else 0
    )
    cause = StagesCause.read(result.cause)
    first = next((at for at, each in enumerate(stages) if each.name == cause.stage), None)
    if first is None:
        return figure(traces, x, y, height=380)
    label = flag(first, f"first departure: {stages[first].name}", VERMILION, leftward=first >= len(stages) / 2)
    return figure(traces, x, y, height=380, shapes=[upright_line(first, VERMILION, "dash")], annotations=[label])


def _kind(stage: Comparison, value: float | None) -> str:
    if stage.status is Status.IDENTICAL:
        return "same bits"
    if value is None or stage.max_abs_error is None or stage.nonfinite_mismatches or stage.status is Status.UNVERIFIED:
        return "cannot be measured"
    return "within tolerance" if stage.status is Status.CLOSE else "differs"
