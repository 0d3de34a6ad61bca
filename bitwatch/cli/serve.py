from pathlib import Path
from typing import Annotated

import typer

from bitwatch.cli.options import Now
from bitwatch.cli.terminal import printable, until_stopped
from bitwatch.probes.runtimes.settings import DEFAULT_PREFECT_PORT, DEFAULT_UI_PORT


def serve(
    suite: Path,
    mlflow_port: Annotated[int, typer.Option(help="On 127.0.0.1.")] = DEFAULT_UI_PORT,
    prefect_port: Annotated[int, typer.Option(help="On 127.0.0.1.")] = DEFAULT_PREFECT_PORT,
    now: Now = False,
) -> None:
    """Start MLflow, Prefect and a worker, and run a suite on its schedule."""
    from bitwatch import serve_suite

    with until_stopped():
        serve_suite(
            suite,
            mlflow_port=mlflow_port,
            prefect_port=prefect_port,
            now=now,
            announce=lambda text: typer.echo(printable(text)),
        )
