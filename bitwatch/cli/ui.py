from typing import Annotated

import typer

from bitwatch.probes.runtimes.settings import DEFAULT_UI_PORT


def ui(
    port: Annotated[int, typer.Option(help="The port on 127.0.0.1.")] = DEFAULT_UI_PORT,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
) -> None:
    """Open the MLflow UI on the list of runs."""
    from bitwatch import open_ui

    open_ui(port, browser=not no_browser, announce=typer.echo)
