"""The commands that draw pages."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bitwatch.cli.options import Json
from bitwatch.cli.terminal import print_json, printable, until_stopped, working


def report(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: BITWATCH_HOME/report.")] = None,
    port: Annotated[int | None, typer.Option(help="Serve it, with a comparison of any two nights.")] = None,
    host: Annotated[str, typer.Option(help="With --port. Any other needs BITWATCH_REPORT_AUTH.")] = "127.0.0.1",
    as_json: Json = False,
) -> None:
    """Draw alerts, status by night and each family's dashboard, as a site that works offline."""
    from bitwatch import serve_report, write_report
    from bitwatch.probes.result import FORMAT

    if port is not None:
        with until_stopped():
            serve_report(port, host, out, typer.echo)
        return
    with working():
        page = write_report(out)
    gc.freeze()  # or the interpreter looks through a year's records for garbage as it ends
    if as_json:
        print_json({"format": FORMAT, "report": str(page)})
    else:
        print(page)


if TYPE_CHECKING:
    from bitwatch.dashboards.side_by_side import SideBySide

_HELP = "A night's label; or a run's id, its beginning or its link."


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=_HELP)],
    b: Annotated[str, typer.Argument(metavar="B", help=_HELP)],
    suite: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose nights, if several suites have them.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="An .html file or a folder. Default: BITWATCH_HOME.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Set two runs or nights side by side, here and as a page. It judges nothing, so it exits 0."""
    from bitwatch import compare_runs

    with working():
        found = compare_runs(a, b, suite=suite, out=out)
    if as_json:
        print_json(found.model_dump(mode="json"))
    else:
        _show(found)
    for warning in found.warnings:
        typer.echo(f"warning: {printable(warning)}", err=True)


def _show(found: "SideBySide") -> None:
    from bitwatch.dashboards.side_by_side import metric_rows, op_ratios, outputs_in_words

    print(printable(f"A: {found.a}\nB: {found.b}"))
    for pair in found.pairs:
        lines = [f"  changed: {change}" for change in pair.changes]
        if pair.is_news or len(found.pairs) == 1:
            for letter, side in (("A", pair.a), ("B", pair.b)):
                lines += [f"  {letter}: {side.reason}", *(f"     {each}" for each in side.cause)] if side else []
        if lines:
            print(printable("\n".join([f"\n{pair.name}", *lines])))
    if len(found.pairs) == 1 and (old := found.pairs[0].a) and (new := found.pairs[0].b):
        _table(["Metric", "A", "B", "B / A"], metric_rows(old, new))
        _table(["Op", "Time, B / A"], [[op, str(ratio)] for op, ratio in op_ratios(found.pairs[0]).items()])
    rows = [
        [
            pair.name,
            *(pair.state_in_words(side) for side in (pair.a, pair.b)),
            outputs_in_words(pair),
            pair.speed_in_words,
        ]
        for pair in found.pairs
    ]
    _table(["Cell", "A", "B", "Outputs", "Time, B / A"], rows)
    print(printable(f"Page: {found.page}"))


def _table(headings: list[str], rows: list[list[str]]) -> None:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    from bitwatch.cli.tables import print_table

    table = Table(box=box.SIMPLE_HEAD)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if rows:
        print_table(table)
