"""Times as ratios with their intervals. Times from different moments say more of the machine than of the model."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bitwatch.dashboards.blocks import Figure
from bitwatch.dashboards.figures import ROW_PIXELS, Point, axis, figure, hover_of, rows_axis, trace, upright_line
from bitwatch.dashboards.theme import BLUE, GREY, VERMILION
from bitwatch.probes.result import OpTime
from bitwatch.probes.runtimes.speed import LEAST_DIFFERENCE_MS, Verdict, speed_verdict

MOST_OPS = 12
OP_NOISE = 1.15
"""An op's interval comes from one pair of processes, and another pair may differ by about this much."""
_LOOKS = {
    "slower": ("slower", "triangle-right", VERMILION),
    "faster": ("faster", "triangle-left", BLUE),
    "same": ("no different", "circle", GREY),
    "inconclusive": ("within noise", "circle-open", GREY),
}
_TICKS = (0.01, 0.03, 0.1, 0.25, 0.5, 0.67, 0.8, 1, 1.25, 1.5, 2, 4, 10, 30, 100)


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float
    high: float
    baseline_ms: float = math.inf

    @classmethod
    def of(cls, timings: Mapping[str, float]) -> "Ratio | None":
        value, low, high = (timings.get(f"latency_ratio{end}", 0) for end in ("", "_low", "_high"))
        return (
            cls(value, low, high, timings.get("baseline_latency_ms", math.inf)) if min(value, low, high) > 0 else None
        )

    @classmethod
    def of_op(cls, op: OpTime) -> "Ratio | None":
        if not (op.ratio and op.low and op.high):
            return None
        # The profiler's own cost, which differs between releases, comes with each node.
        return cls(op.ratio, op.low / OP_NOISE, op.high * OP_NOISE, op.baseline_ms / max(1, op.nodes))

    @classmethod
    def mean(cls, ratios: Sequence["Ratio"]) -> "Ratio":
        """Geometric. A difference of a few microseconds counts as none, however large its ratio."""
        counted = [(1, 1, 1) if each.is_negligible else (each.value, each.low, each.high) for each in ratios]
        return cls(*map(statistics.geometric_mean, zip(*counted, strict=True)))

    def over(self, other: "Ratio") -> "Ratio":
        """For two that share their baseline."""
        figures = self.value / other.value, self.low / other.high, self.high / other.low
        return Ratio(*figures, other.baseline_ms * other.value)

    @property
    def is_negligible(self) -> bool:
        return abs(self.value - 1) * self.baseline_ms < LEAST_DIFFERENCE_MS

    @property
    def verdict(self) -> Verdict:
        return speed_verdict(self.low, self.high, self.baseline_ms)

    @property
    def in_brief(self) -> str:
        """No figure for what may be noise."""
        if self.verdict == "slower":
            return f"{self.value - 1:.0%} slower" if self.value < 2 else f"{self.value:.1f}x slower"
        if self.verdict == "faster":
            return f"{1 / self.value - 1:.0%} faster" if self.value > 0.5 else f"{1 / self.value:.1f}x faster"
        return _LOOKS[self.verdict][0]

    @property
    def in_figures(self) -> str:
        return f"{self.value:.2f}x ({self.low:.2f} to {self.high:.2f})"

    def __str__(self) -> str:
        return f"{self.in_figures}, {_LOOKS[self.verdict][0]}"


@dataclass(frozen=True)
class RatioRow:
    label: str
    ratio: Ratio
    link: str
    about: str = ""


def ratio_plot(rows: Sequence[RatioRow], title: str = "Time / the baseline's") -> Figure | None:
    if not rows:
        return None
    traces = []
    for verdict, (name, symbol, colour) in _LOOKS.items():
        chosen = [(at, row) for at, row in enumerate(rows) if row.ratio.verdict == verdict]
        points = [Point(row.ratio.value, at, hover_of(row.label, row.ratio, row.about), row.link) for at, row in chosen]
        reach = {
            "array": [row.ratio.high - row.ratio.value for _, row in chosen],
            "arrayminus": [row.ratio.value - row.ratio.low for _, row in chosen],
        }
        bars = {"symmetric": False, "thickness": 1.5, "width": 4, "color": colour, **reach}
        marker = {"symbol": symbol, "color": colour, "size": 10}
        if points:
            traces.append(trace("scatter", points, name, mode="markers", marker=marker, error_x=bars))
    # Never so narrow that noise would fill the width.
    low, high = min(0.8, *(row.ratio.low for row in rows)) / 1.05, max(1.25, *(row.ratio.high for row in rows)) * 1.05
    ticks = [each for each in _TICKS if high / low < 6 or each not in (0.67, 0.8, 1.25, 1.5)]
    x = axis(title, type="log", range=[math.log10(low), math.log10(high)], fixedrange=True)
    x |= {"tickvals": ticks, "ticktext": [f"{each:g}x" for each in ticks], "tickangle": 0}
    y = rows_axis([row.label for row in rows])
    return figure(traces, x, y, height=110 + ROW_PIXELS * len(rows), shapes=[upright_line(1, GREY, "solid")])


def notable_ops(times: Mapping[str, OpTime]) -> list[str]:
    """Those that take longest, of those that both sides ran and that take long enough to be measured."""
    longest = {op: max(each.baseline_ms, each.candidate_ms) for op, each in times.items()}
    least = max(2 * LEAST_DIFFERENCE_MS, sum(longest.values()) / 200)
    return sorted((op for op in times if longest[op] >= least and times[op].ratio), key=lambda op: -longest[op])[
        :MOST_OPS
    ]


def op_rows(times: Mapping[str, OpTime], link: str) -> list[RatioRow]:
    rows = []
    for op in notable_ops(times):
        if ratio := Ratio.of_op(own := times[op]):
            about = f"{own.baseline_ms:.3g} ms, then {own.candidate_ms:.3g} ms"
            rows.append(RatioRow(f"{op}, {own.candidate_ms:.3g} ms", ratio, link, about))
    return rows
