"""Two runs or nights, as one page that stands alone."""

from collections.abc import Iterator
from pathlib import Path

from bitwatch.dashboards.blocks import Badge, Block, Chart, Heading, Items, Line, Page, Table, Text, chart
from bitwatch.dashboards.figures import paired_bars
from bitwatch.dashboards.render import render
from bitwatch.dashboards.runs import times_side_by_side
from bitwatch.dashboards.side_by_side import RunPair, RunSide, SideBySide, metric_rows, outputs_in_words, side_by_side
from bitwatch.dashboards.theme import MISSING
from bitwatch.probes.errors import UserError
from bitwatch.probes.files.local import write_whole
from bitwatch.probes.runtimes.settings import home_folder

NAME = "compare.html"
MOST_IN_FULL = 20


def compare_runs(a: str, b: str, *, suite: str | None = None, out: str | Path | None = None) -> SideBySide:
    """Each of `a` and `b` is a night's label, or a run's id, its beginning or its link.

    The page goes to `out`: an .html file or a folder, by default BITWATCH_HOME.
    """
    found, path = side_by_side(a, b, suite), Path(out or home_folder()).absolute()
    found.page = path if path.suffix.lower() in (".html", ".htm") else path / NAME
    try:
        found.page.parent.mkdir(parents=True, exist_ok=True)
        write_whole(found.page, render(Page(NAME, f"A: {found.a}, against B: {found.b}", list(_blocks(found)))))
    except OSError as error:
        raise UserError(f"{found.page} cannot be written: {error.strerror}. Name another place with --out.") from None
    return found


def _blocks(found: SideBySide) -> Iterator[Block]:
    yield from (Text(warning, "warning") for warning in found.warnings)
    rows: list[list[Line]] = [
        [
            pair.name,
            *(Badge(side.state, side.link) if side else Badge(MISSING) for side in (pair.a, pair.b)),
            outputs_in_words(pair),
            f"{pair.time_ratio:.2f}x" if pair.time_ratio else "",
            "; ".join(pair.changes),
        ]
        for pair in found.pairs
    ]
    yield Table(("Cell", "A", "B", "Outputs", "Time, B / A", "What changed"), rows)
    if len(found.pairs) > 1:
        yield _times(found.pairs)
    both = [(pair, pair.a, pair.b) for pair in found.pairs if pair.a and pair.b]
    for pair, a, b in both[:MOST_IN_FULL]:
        yield Heading(pair.name)
        for letter, side in (("A", a), ("B", b)):
            yield Text([f"{letter}, night {side.night}: ", Badge(side.state, side.link), f" {side.reason}"])
            yield Items(side.cause)
        times = {_label(letter, side): side for letter, side in (("A", a), ("B", b)) if side.op_time_ms}
        links = {name: side.link for name, side in times.items()}
        yield chart("Time by op", times_side_by_side({name: side.op_time_ms for name, side in times.items()}, links))
        yield Table(("Metric", "A", "B", "B / A"), metric_rows(a, b), folded_as="Metrics" if len(both) > 1 else None)
    if len(both) > MOST_IN_FULL:
        yield Text(f"For any of the other {len(both) - MOST_IN_FULL} cells in full, compare its two runs.", "quiet")


def _label(letter: str, side: RunSide) -> str:
    return f"{letter}: {side.facts.get('candidate_version') or side.night}"


def _times(pairs: list[RunPair]) -> Chart:
    sides = {"A": {pair.name: pair.a for pair in pairs}, "B": {pair.name: pair.b for pair in pairs}}
    timed = {
        letter: {name: side for name, side in by_name.items() if side and "latency_ms" in side.metrics}
        for letter, by_name in sides.items()
    }
    values = {
        letter: {name: side.metrics["latency_ms"] for name, side in some.items()} for letter, some in timed.items()
    }
    rows = list(dict.fromkeys(name for some in timed.values() for name in some))
    return chart("Time", paired_bars(values, lambda letter, name: timed[letter][name].link, "Time (ms)", rows))
