from pathlib import Path
from typing import Annotated

import typer

from bitwatch.cli.options import Json
from bitwatch.cli.terminal import working


def run(
    suite: Path,
    only: Annotated[list[str] | None, typer.Option(metavar="PROBE", help="Run only this probe. Repeatable.")] = None,
    prefect: Annotated[bool, typer.Option("--prefect", help="Run as a Prefect flow, one task a job.")] = False,
    night: Annotated[str | None, typer.Option(metavar="LABEL", help="Name this night. Default: the time.")] = None,
    no_alerts: Annotated[bool, typer.Option("--no-alerts", help="Keep the runs out of every series.")] = False,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the results as JUnit XML.")] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a summary in Markdown.")] = None,
    as_json: Json = False,
) -> None:
    """Run a suite file, log it to MLflow and alert on what is new."""
    from bitwatch import run_suite
    from bitwatch.cli.tables import finish

    with working():
        outcome = run_suite(
            suite, only=only or [], prefect=prefect, night=night, alerts=not no_alerts, junit=junit, markdown=markdown
        )
    finish(outcome, as_json)
