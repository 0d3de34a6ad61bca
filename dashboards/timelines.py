"""One series' figures by night, with its version changes, steps and alerts."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bitwatch.dashboards.blocks import Figure
from bitwatch.dashboards.figures import (
    Point,
    axis,
    axis_from_zero,
    figure,
    flag,
    hover_of,
    line,
    nights_axis,
    plain,
    trace,
    upright_line,
)
from bitwatch.dashboards.history import Series
from bitwatch.dashboards.runs import device_of, link_to
from bitwatch.dashboards.theme import GREY, LINE_COLOURS, VERMILION
from bitwatch.probes.files.ordering import grouped
from bitwatch.tracking.alerts.events import BAD_NEWS, AlertEvent
from bitwatch.tracking.alerts.facts import changed_facts, hardware_of
from bitwatch.tracking.alerts.speed_rules import is_worth_an_alert
from bitwatch.tracking.slowdown.detector import find_slowdown
from bitwatch.tracking.store.records import RunRecord, params_of

MOST_FLAGS = 8
_VERSIONS = ("_version", "_ttnn", "_torch", "driver")


class Timeline:
    def __init__(self, series: Series) -> None:
        self.series = series
        lived = [at for at, state in enumerate(series.states) if state]
        self._nights = series.nights[lived[0] : lived[-1] + 1]
        self._places = {night: at for at, night in enumerate(self._nights)}
        self._records = sorted(series.records, key=lambda record: self._places[record.night])
        self._names = {night: plain(night, 60) for night in self._nights}
        self._run_places = {record.run_id: self._places[record.night] for record in self._records}
        self._links = {record.run_id: link_to(record) for record in self._records}

    @functools.cached_property
    def changes(self) -> list[tuple[RunRecord, list[str]]]:
        """A night that could not run knows few facts, which is no change in them."""
        ran = [record for record in self._records if record.status != "unverified"]
        pairs = ((old, new) for old, new in itertools.pairwise(ran) if old.facts != new.facts)
        found = ((new, changed_facts(params_of(old.facts), params_of(new.facts), new.family)) for old, new in pairs)
        return [(record, changes) for record, changes in found if changes]

    def of_metrics(self, title: str, lines: Mapping[str, Callable[[Mapping[str, float]], float]]) -> Figure | None:
        traces = []
        for number, (name, read) in enumerate(lines.items()):
            points = []
            for record in self._records:
                with contextlib.suppress(KeyError):  # it was not measured that night
                    points.append(self._point(record, read(record.metrics), name))
            if points:
                traces.append(line(points, name, number))
        return self._figure(traces, axis_from_zero(title, (y for each in traces for y in each["y"])), of_speed=False)

    def of_times(self, title: str, metric: str, spread: tuple[str, str] | None) -> Figure | None:
        """A line for each kind of hardware, with a band between the two metrics of `spread`."""
        timed = [record for record in self._records if record.metrics.get(metric, 0) > 0]
        by_hardware = grouped(timed, lambda record: hardware_of(record.facts))
        traces, steps = [], []
        for number, records in enumerate(by_hardware.values()):
            where = f" on {device_of(records[0])}" if len(by_hardware) > 1 else ""
            traces += self._band(records, spread, number) if spread else []
            points = [self._point(each, each.metrics[metric], "candidate") for each in records]
            traces.append(line(points, f"candidate{where}", number))
            found = find_slowdown(values := [record.metrics[metric] for record in records])
            if found and is_worth_an_alert(values, found, records[-1].metrics):
                steps.append((self._places[records[found.index].night], f"step of {found.ratio - 1:+.0%}"))
        # The search finds only the step that still holds. Earlier ones are known by their alerts.
        for alerted, event in self._alerts(of_speed=True):
            good = [
                at
                for at, night in enumerate(self._nights[:alerted])
                if event.since in (night, night.rpartition(" (")[0])
            ]
            if good and all(abs(good[-1] + 1 - other) > 2 for other, _ in steps):
                steps.append((good[-1] + 1, "slower"))
        # Or the axis would make noise fill the chart.
        reach = {"autorangeoptions": {"include": [0.9, 1.1]}} if "ratio" in metric else {"rangemode": "tozero"}
        return self._figure(traces, axis(title, **reach), of_speed=True, steps=steps)

    def _alerts(self, of_speed: bool) -> list[tuple[int, AlertEvent]]:
        """Each with its night's place, found by its run, since a label may have been used twice."""
        return [
            (self._run_places[event.run_id], event)
            for event in self.series.events
            if event.event in BAD_NEWS and event.run_id in self._run_places and (event.kind == "slowdown") == of_speed
        ]

    def _point(self, record: RunRecord, value: float, name: str) -> Point:
        shown = f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
        hover = f"{self._names[record.night]}<br>{name}: {shown}"
        return Point(self._places[record.night], value, hover, self._links[record.run_id])

    def _band(self, records: Sequence[RunRecord], spread: tuple[str, str], number: int) -> list[dict[str, Any]]:
        having = [record for record in records if all(key in record.metrics for key in spread)]
        lows, highs = ([record.metrics[key] for record in having] for key in spread)
        places, colour = [self._places[record.night] for record in having], LINE_COLOURS[number % len(LINE_COLOURS)]
        quiet = {"type": "scatter", "hoverinfo": "skip", "showlegend": False}
        if len(having) > 30:
            outline = {"x": places + places[::-1], "y": highs + lows[::-1], "mode": "none"}
            return [quiet | outline | {"fill": "toself", "fillcolor": f"{colour}30"}]
        reach = {"array": [high - low for low, high in zip(lows, highs, strict=True)], "arrayminus": [0] * len(lows)}
        bars = {"symmetric": False, "thickness": 1, "color": colour, **reach}
        return [quiet | {"x": places, "y": lows, "mode": "none", "error_y": bars}] if having else []

    def _figure(
        self,
        traces: list[dict[str, Any]],
        y: dict[str, Any],
        of_speed: bool,
        steps: Sequence[tuple[int, str]] = (),
    ) -> Figure | None:
        """Version changes and alerts have a lane of their own, above the data."""
        if not traces:
            return None
        versions = [
            (record, some)
            for record, changes in self.changes
            if (some := [change for change in changes if change.partition(":")[0].endswith(_VERSIONS)])
        ]
        changed = [
            Point(self._places[record.night], 0, hover_of(record.night, *some), self._links[record.run_id])
            for record, some in versions
        ]
        alerts = [
            Point(
                at,
                1,
                hover_of(f"{event.night}: {event.kind} {event.event}", reason=event.reason),
                self._links.get(event.run_id or ""),
            )
            for at, event in self._alerts(of_speed)
        ]
        for points, name, symbol, colour in (
            (changed, "version changed", "triangle-down", GREY),
            (alerts, "alert", "star", VERMILION),
        ):
            marker = {"symbol": symbol, "color": colour, "size": 10}
            if points:
                traces.append(trace("scatter", points, name, mode="markers", marker=marker, yaxis="y2"))
        middle, ticks = len(self._nights) / 2, 8 if of_speed else 4  # only times are drawn across the page
        shapes = [upright_line(point.x, GREY) for point in changed[-5 * MOST_FLAGS :]]
        shapes += [upright_line(at - 0.5, VERMILION, "dash") for at, _ in steps]
        flags = [flag(at - 0.5, text, VERMILION, at > middle, 0.84) for at, text in steps[:MOST_FLAGS]]
        lane = {"domain": [0.86, 1], "range": [-0.7, 1.7], "visible": False, "fixedrange": True}
        x, has_lane = nights_axis(self._nights, ticks), bool(changed or alerts)
        y |= {"domain": [0, 0.85 if has_lane else 1]}
        return figure(traces, x, y, yaxis2=lane, shapes=shapes, annotations=flags, height=320)
