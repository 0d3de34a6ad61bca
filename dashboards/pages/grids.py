"""Tenstorrent sweeps: a map of the cores, and DRAM against an L1 chain."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bitwatch.dashboards.alerts import alerts_in_brief
from bitwatch.dashboards.blocks import Block, Chart, Charts, Figure, Heading, Line, Link, Table, Text, chart
from bitwatch.dashboards.figures import Point, axis, bars, figure, hover_of, rows_axis, trace
from bitwatch.dashboards.history import Series, SuiteHistory
from bitwatch.dashboards.night import tally
from bitwatch.dashboards.runs import link_to, status_of
from bitwatch.dashboards.theme import MISSING, STYLES, urgency
from bitwatch.probes.errors import one_line
from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.grid.details import GridDetails
from bitwatch.probes.runtimes.tenstorrent.placement import sizes_in_words

MOST_BARS = 24
MOST_SPREAD = 4
"""The few smallest grids are many times slower, and would leave all the others one shade."""
_MARKS = "≠ changes bits, ≈ within tolerance, / does not fit, ! crashes, ? unverified, ∅ missing, → came out elsewhere."
_SHADES = [[0, "rgba(86,180,233,0.08)"], [1, "rgba(43,140,201,0.75)"]]


@dataclass(frozen=True)
class _Quantity:
    metric: str
    title: str
    scale: float = 1

    def of(self, series: Series, prefix: str = "") -> float | None:
        value = None if series.state == MISSING else series.latest.metrics.get(prefix + self.metric)
        return value and value * self.scale

    def text(self, series: Series, prefix: str = "") -> str:
        value = self.of(series, prefix)
        return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


_TIME, _L1 = _Quantity("latency_ms", "Time a call (ms)"), _Quantity("peak_l1_bytes", "Peak L1 a core (KiB)", 1 / 1024)


def blocks(suite: SuiteHistory) -> Iterator[Block]:
    sweeps = grouped(suite.current("grid"), lambda each: (each.latest.probe, each.latest.cell_parts.get("runtime")))
    for (probe, side), sweep in sweeps.items():
        quantity = _TIME if any(map(_TIME.of, sweep)) else _L1
        scale = _scale([each for (name, _), some in sweeps.items() if name == probe for each in some], quantity)
        facts = max((each.latest for each in sweep), key=lambda run: ("target" in run.facts, run.finished_at)).facts
        yield Heading(f"{probe} on ttnn {side}" if side else probe, 3)
        if "shape" in facts:
            conv = f"Input {facts['shape']}, kernel {facts.get('kernel')}, {facts.get('out_channels')} channels out."
            yield Text(f"{conv} ttnn {facts.get('candidate_version')} on {facts.get('device')}.", "quiet")
        if facts.get("target") == "mock":
            planned = "Only planned, on the mock device: no bits were compared and nothing was timed."
            yield Text(f"{planned} † takes more cores than a stock card leaves free.", "warning")
        yield tally([each.state for each in sweep])
        yield from _fastest(sweep)
        yield from alerts_in_brief(sweep)
        note = f"One scale for all maps, from {scale[0]:.3g} (faint) to {scale[1]:.3g} or more. {_MARKS}"
        maps = [
            chart(f"{quantity.title}, {way}", _core_map(sweep, way, quantity, scale), note)
            for way in ("transposed", "row major")
        ]
        yield Charts([*maps, _against_chain(sweep, quantity)])
        yield _table(sweep)


def _scale(cells: Sequence[Series], quantity: _Quantity) -> tuple[float, float]:
    known = [value for each in cells if "orientation" in each.latest.cell_parts and (value := quantity.of(each))]
    least = min(known, default=1)
    # At least this wide, or noise would take every shade.
    return least, max(1.25 * least, min(max(known, default=1), MOST_SPREAD * least))


def _fastest(sweep: Sequence[Series]) -> Iterator[Block]:
    if same := [each for each in sweep if each.state == "identical" and _TIME.of(each)]:
        best = min(same, key=lambda each: _TIME.of(each) or 0)
        yield Text(["Fastest with the bits of base: ", Link(best.latest.cell, best.page), f", {_TIME.text(best)} ms."])
        if best.result and (config := GridDetails.read(best.result.details).config):
            yield Text(config, "code", "Its config")


def _mark(series: Series) -> str:
    findings = series.result.findings if series.result else []
    if series.state == "planned" and any(each.kind == "stock_card" for each in findings):
        return "†"
    return "" if series.state in ("identical", "planned") else STYLES[series.state].mark


def _chain_differs(series: Series) -> bool:
    return bool(series.latest.metrics.get("chain_differing"))


def _asked_for(series: Series) -> tuple[int, int]:
    return int(series.latest.cell_parts["cores_x"]), int(series.latest.cell_parts["cores_y"])


def _came_out(series: Series) -> tuple[int, int]:
    """ttnn may use fewer cores than it is asked to."""
    grid = GridDetails.read(series.result.details).grid if series.result and series.state != MISSING else None
    return (grid[0], grid[1]) if grid else _asked_for(series)


def _core_map(sweep: Sequence[Series], way: str, quantity: _Quantity, scale: tuple[float, float]) -> Figure | None:
    """A figure stands at the grid that came out. The place that was asked for points there."""
    chosen = [each for each in sweep if each.latest.cell_parts.get("orientation") == way]
    if not chosen:
        return None
    cells = {
        place: max(alike, key=lambda each: (_asked_for(each) == place, urgency(each.state)))
        for place, alike in grouped(chosen, _came_out).items()
    }
    shown = {_asked_for(each): each for each in chosen} | cells
    across, down = (list(range(min(sides), max(sides) + 1)) for sides in zip(*shown, strict=True))
    values = [[quantity.of(cells[x, y]) if (x, y) in cells else None for x in across] for y in down]
    shading = {"type": "heatmap", "x": across, "y": down, "z": values, "colorscale": _SHADES, "showscale": False}
    points, labels = [], []
    for place, each in shown.items():
        came_out = _came_out(each)
        grid = sizes_in_words(came_out)
        moved = f"It came out on {grid}." if came_out != _asked_for(each) else ""
        figure_text = quantity.text(each) and f"{quantity.title}: {quantity.text(each)}"
        reason = each.latest.reason if each.state not in ("identical", "planned", MISSING) else ""
        points.append(
            Point(*place, hover_of(each.name, each.state, moved, figure_text, reason=reason), link_to(each.latest))
        )
        labels.append("<br>".join(filter(None, (_mark(each), quantity.text(each) if place in cells else f"→{grid}"))))
    outlines = [
        {"type": "rect", "x0": x - 0.45, "x1": x + 0.45, "y0": y - 0.45, "y1": y + 0.45, "layer": "above"}
        | {"line": {"color": STYLES[each.state].colour, "width": 2.5}}
        for (x, y), each in shown.items()
        if STYLES[each.state].is_problem
    ]
    sides = [
        axis(f"Cores in {name}", dtick=1, showgrid=False, range=[some[0] - 0.5, some[-1] + 0.5], fixedrange=True)
        for name, some in (("x", across), ("y", down))
    ]
    text = trace("scatter", points, mode="text", text=labels, textfont={"size": 11})
    traces = [shading | {"zmin": scale[0], "zmax": scale[1], "hoverinfo": "skip", "xgap": 2, "ygap": 2}, text]
    meta = {"width": 120 + 70 * max(3, len(across)), "columns": len(across)}
    return figure(traces, sides[0], sides[1], shapes=outlines, height=90 + 36 * len(down), meta=meta)


def _against_chain(sweep: Sequence[Series], quantity: _Quantity) -> Chart:
    fitting = sorted(filter(quantity.of, sweep), key=lambda each: quantity.of(each) or 0)
    shown = fitting[:MOST_BARS] + [
        each for each in fitting[MOST_BARS:] if each.latest.cell_parts["candidate"] == "base"
    ]
    traces = []
    for number, (name, prefix) in enumerate((("DRAM to DRAM", ""), ("L1 chain", "chain_"))):
        having = [(at, each) for at, each in enumerate(shown) if quantity.of(each, prefix)]
        points = [
            Point(
                quantity.of(each, prefix),
                at,
                hover_of(each.latest.cell, name, f"{quantity.title}: {quantity.text(each, prefix)}"),
                link_to(each.latest),
            )
            for at, each in having
        ]
        marks = [_mark(each) or ("≠" if prefix and _chain_differs(each) else "") for _, each in having]
        traces += [
            bars(points, name, number, orientation="h", text=marks, textposition="outside", constraintext="none")
        ]
    rows = rows_axis([each.latest.cell for each in shown])
    drawn = figure([each for each in traces if each["x"]], axis(quantity.title), rows, height=110 + 28 * len(shown))
    note = f"The lowest {MOST_BARS} of {len(fitting)}, and base. " if len(fitting) > len(shown) else ""
    return chart("DRAM against an L1 chain", drawn if shown else None, f"{note}≠ changes bits.")


def _table(sweep: Sequence[Series]) -> Table:
    rows: list[list[Line]] = [
        [
            [Link(each.latest.cell, each.page), " †" if _mark(each) == "†" else ""],
            status_of(each),
            sizes_in_words(_came_out(each)) if "orientation" in each.latest.cell_parts else "",
            _TIME.text(each),
            _TIME.text(each, "chain_") + (" ≠ other bits" if _chain_differs(each) else ""),
            _L1.text(each),
            "" if each.state == MISSING else one_line(each.latest.reason, 200),
        ]
        for each in sorted(sweep, key=lambda each: -urgency(each.state))
    ]
    headings = ("Candidate", "Status", "Grid", "DRAM (ms)", "Chain (ms)", "L1 (KiB)", "Reason")
    return Table(headings, rows, folded_as=f"All {len(rows)} candidates" if len(rows) > 12 else None)
