from pathlib import Path
from typing import Annotated

import typer

from bitwatch.cli.options import Json
from bitwatch.cli.terminal import print_json, working


def report(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: BITWATCH_HOME/report.")] = None,
    as_json: Json = False,
) -> None:
    """Draw status by night and timings by version as an HTML page."""
    from bitwatch import write_report
    from bitwatch.probes.result import FORMAT

    with working():
        page = write_report(out)
    if as_json:
        print_json({"format": FORMAT, "report": str(page)})
    else:
        print(page)
