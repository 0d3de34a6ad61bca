"""Two runs or nights, as one page that stands alone."""

from collections.abc import Iterator
from pathlib import Path

from bitwatch.dashboards.alerts import cause_lines
from bitwatch.dashboards.blocks import Badge, Block, Heading, Items, Line, Link, Note, Page, Table, Text, chart
from bitwatch.dashboards.ratios import RatioRow, ratio_plot
from bitwatch.dashboards.render import render
from bitwatch.dashboards.side_by_side import (
    RunPair,
    RunSide,
    SideBySide,
    metric_rows,
    op_ratios,
    outputs_in_words,
    side_by_side,
)
from bitwatch.dashboards.theme import MISSING
from bitwatch.probes.errors import UserError
from bitwatch.probes.files.local import write_whole
from bitwatch.probes.runtimes.settings import home_folder

NAME = "compare.html"
MOST_IN_FULL = 20
_AXIS = "Time, B / A"
_PAIRED = "Each run was timed in turns with its baseline, so the machine's load on either night cancels out."


def compare_runs(a: str, b: str, *, suite: str | None = None, out: str | Path | None = None) -> SideBySide:
    """Each of `a` and `b` is a night's label, or a run's id, its beginning or its link.

    The page goes to `out`: an .html file or a folder, by default BITWATCH_HOME.
    """
    found, path = side_by_side(a, b, suite), Path(out or home_folder()).absolute()
    found.page = path if path.suffix.lower() in (".html", ".htm") else path / NAME
    try:
        found.page.parent.mkdir(parents=True, exist_ok=True)
        write_whole(found.page, render(comparison_page(found)))
    except OSError as error:
        raise UserError(f"{found.page} cannot be written: {error.strerror}. Name another place with --out.") from None
    return found


def comparison_page(found: SideBySide) -> Page:
    return Page(NAME, f"A: {found.a}, against B: {found.b}", list(_blocks(found)))


def _blocks(found: SideBySide) -> Iterator[Block]:
    yield from (Text(warning, "warning") for warning in found.warnings)
    rows: list[list[Line]] = [
        [
            pair.name,
            _status(pair, pair.a),
            _status(pair, pair.b),
            outputs_in_words(pair),
            _speed(pair),
            "; ".join(pair.changes),
        ]
        for pair in found.pairs
    ]
    yield Table(("Cell", "A", "B", "Outputs", "Time, B / A", "What changed"), rows)
    times = [RatioRow(pair.name, pair.speed, pair.b.link) for pair in found.pairs if pair.speed and pair.b]
    yield chart("Time", ratio_plot(times, _AXIS), _PAIRED)
    is_alone = len(found.pairs) == 1
    in_full = [pair for pair in found.pairs if is_alone or pair.is_news or pair.changes or _has_trouble(pair)]
    for pair in in_full[:MOST_IN_FULL]:
        yield Heading(pair.name)
        for letter, side in (("A", pair.a), ("B", pair.b)):
            if side:
                yield Text([f"{letter}, night {side.night}: ", Badge(side.state, side.link), f" {side.reason}"])
                reproducer = Link("in MLflow", side.reproducer) if side.reproducer else None
                yield Items(cause_lines(side.cause, side.reason, reproducer))
        if pair.a and pair.b:
            ops = [RatioRow(op, ratio, pair.b.link) for op, ratio in op_ratios(pair).items()]
            yield chart("Time by op", ratio_plot(ops, _AXIS))
            yield Table(("Metric", "A", "B", "B / A"), metric_rows(pair.a, pair.b), None if is_alone else "Metrics")
    if (others := len(found.pairs) - len(in_full[:MOST_IN_FULL])) > 0:
        yield Text(f"For any of the other {others:,} cells in full, compare its two runs.", "quiet")


def _has_trouble(pair: RunPair) -> bool:
    return bool(pair.b and pair.b.status.fails) or bool(pair.speed and pair.speed.verdict in ("slower", "faster"))


def _status(pair: RunPair, side: RunSide | None) -> Line:
    if side:
        return Badge(side.state, side.link)
    return pair.state_in_words(side) if pair.b else Badge(MISSING)


def _speed(pair: RunPair) -> Line:
    return [pair.speed.in_brief, Note(pair.speed.in_figures)] if pair.speed else pair.speed_in_words
