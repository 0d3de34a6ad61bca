from typing import Annotated

import typer

from bitwatch.cli.terminal import until_stopped


def worker(
    pool: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Join this pool, in place of those detected. Repeatable.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Workers with one name take turns. Default: the host's.")
    ] = None,
    nights: Annotated[
        bool | None,
        typer.Option("--nights/--no-nights", help="Also gather results and send alerts. Default: in the pool cpu."),
    ] = None,
) -> None:
    """Take a fleet's jobs from the pools that match this machine's hardware."""
    from bitwatch import run_worker

    with until_stopped():
        run_worker(pool or [], device=device, nights=nights)
