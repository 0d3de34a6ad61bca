"""The kinds of figure that pages share. Plotly reads tags in every label, so all text passes through `plain`."""

import html
import math
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from packaging.version import InvalidVersion, Version

from bitwatch.dashboards.blocks import Figure
from bitwatch.dashboards.theme import LINE_COLOURS, PATTERNS, SYMBOLS

ROW_PIXELS = 26
HOVER = "%{hovertext}<extra></extra>"
_TIME_AS_LABEL = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ")
_AXIS = {"automargin": True, "gridcolor": "#88888830", "zeroline": False, "linecolor": "#88888860"}


@dataclass(frozen=True)
class Point:
    x: Any
    y: Any
    hover: str
    link: str | None


def plain(text: object, most: int = 200) -> str:
    """A long name loses its middle, since names in one list mostly differ at their ends."""
    line = " ".join(str(text).split())
    return html.escape(line if len(line) <= most else f"{line[: most // 2]}…{line[1 - most // 2 :]}", quote=False)


def hover_of(*lines: object, reason: str = "") -> str:
    wrapped = textwrap.wrap(reason[:400], 70, max_lines=4) if reason else []
    return "<br>".join(plain(line, 100) for line in (*lines, *wrapped) if line)


def version_order(version: str) -> tuple[bool, Version, str]:
    try:
        return False, Version(version), version
    except InvalidVersion:  # someone's own build
        return True, Version("0"), version


def figure(data: Iterable[dict[str, Any]], x: Mapping[str, Any], y: Mapping[str, Any], **layout: Any) -> Figure:
    traces = list(data)
    named = sum(trace.get("showlegend", True) and "name" in trace for trace in traces)
    return {
        "data": traces,
        "layout": {
            "height": 300,
            "margin": {"l": 10, "r": 20, "t": 30, "b": 10},
            "font": {"family": "system-ui, sans-serif", "size": 12},  # the page sets its colour, by the theme
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
            "hovermode": "closest",
            "hoverlabel": {"align": "left"},
            "showlegend": named > 0,
            "legend": {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom", "traceorder": "normal"},
            "xaxis": _AXIS | dict(x),
            "yaxis": _AXIS | dict(y),
            **layout,
        },
    }


def axis(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": plain(title), "standoff": 8}, **more}


def axis_from_zero(title: str, values: Iterable[float]) -> dict[str, Any]:
    """A small count gets no ticks between whole numbers."""
    is_small_count = "(count)" in title and max(values, default=0) <= 6
    return axis(title, rangemode="tozero", **({"dtick": 1} if is_small_count else {}))


def labelled_axis(
    title: str, labels: Sequence[str], most: int = 1000, letters: int = 24, **more: Any
) -> dict[str, Any]:
    """Points go by position, as Plotly would read labels as dates or numbers, and merge equal ones."""
    places = list(range(len(labels) - 1, -1, -math.ceil(len(labels) / most)))[::-1] if labels else []
    ticks = {"tickvals": places, "ticktext": [plain(labels[at], letters) for at in places]}
    return axis(title, type="linear", showgrid=False, **ticks) | {"range": [-0.5, len(labels) - 0.5]} | more


def nights_axis(nights: Sequence[str], most: int) -> dict[str, Any]:
    """A night that is named by its time shows only its date, unless that would not tell it from another."""
    dates = [night[:10] if _TIME_AS_LABEL.fullmatch(night) else night for night in nights]
    counts = Counter(dates)
    times = [
        night.replace("T", " ")[:16] if date != night else night for night, date in zip(nights, dates, strict=True)
    ]
    return labelled_axis(
        "Night", [date if counts[date] == 1 else time for date, time in zip(dates, times, strict=True)], most, 20
    )


def rows_axis(labels: Sequence[str], title: str = "") -> dict[str, Any]:
    return labelled_axis(title, labels, len(labels) + 1, 56, range=[len(labels) - 0.5, -0.5], fixedrange=True)


def trace(kind: str, points: Sequence[Point], name: str | None = None, **more: Any) -> dict[str, Any]:
    found = {
        "type": kind,
        "x": [point.x for point in points],
        "y": [point.y for point in points],
        "hovertext": [point.hover for point in points],
        "customdata": [point.link for point in points],
        "hovertemplate": HOVER,
    }
    return found | ({"name": plain(name, 60)} if name else {"showlegend": False}) | more


def line(points: Sequence[Point], name: str | None, number: int = 0, **more: Any) -> dict[str, Any]:
    colour, is_dense = LINE_COLOURS[number % len(LINE_COLOURS)], len(points) > 80
    marker = {"size": 4 if is_dense else 8, "symbol": SYMBOLS[number % len(SYMBOLS)], "color": colour}
    style = {"mode": "lines+markers", "marker": marker, "line": {"color": colour, "width": 1 if is_dense else 2}}
    return trace("scatter", points, name, cliponaxis=False, **style | more)


def bars(points: Sequence[Point], name: str | None, number: int = 0, **more: Any) -> dict[str, Any]:
    pattern = {"shape": PATTERNS[number % len(PATTERNS)], "solidity": 0.25, "fillmode": "overlay", "fgcolor": "#ffffff"}
    marker = {"color": LINE_COLOURS[number % len(LINE_COLOURS)], "pattern": pattern}
    return trace("bar", points, name, marker=marker, **more)


def paired_bars(
    values: Mapping[str, Mapping[str, float]], link: Callable[[str, str], str], title: str, rows: Sequence[str]
) -> Figure | None:
    """A bar for each of `values` in each row. `title` is the quantity, with its unit."""
    traces = []
    for number, (name, by_row) in enumerate(values.items()):
        points = [
            Point(by_row[row], at, hover_of(row, name, f"{title}: {by_row[row]:,.4g}"), link(name, row))
            for at, row in enumerate(rows)
            if row in by_row
        ]
        if points:
            traces.append(bars(points, name, number, orientation="h"))
    height = 110 + len(rows) * max(ROW_PIXELS, 14 * len(traces))
    return (
        figure(traces, axis_from_zero(title, (x for each in traces for x in each["x"])), rows_axis(rows), height=height)
        if traces
        else None
    )


def upright_line(x: float, colour: str, dash: str = "dot") -> dict[str, Any]:
    style = {"color": colour, "dash": dash, "width": 1.5}
    return {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": style, "layer": "below"}


def flag(x: float, text: str, colour: str, leftward: bool = False, height: float = 1) -> dict[str, Any]:
    """A label beside an upright line."""
    place = {"x": x, "yref": "paper", "y": height, "xanchor": "right" if leftward else "left", "yanchor": "top"}
    return {"text": plain(text, 80), "font": {"color": colour}, "showarrow": False, **place}
