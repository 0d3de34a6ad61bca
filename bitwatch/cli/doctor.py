import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from bitwatch.cli.options import Json
from bitwatch.cli.terminal import print_json, printable, working


def doctor(
    suite: Annotated[
        Path | None, typer.Argument(help="Also check its files, runtimes, pools and alert targets.")
    ] = None,
    send_test: Annotated[bool, typer.Option("--send-test", help="Send each alert target a message.")] = False,
    as_json: Json = False,
) -> None:
    """Check hardware, runtimes, servers and alert targets. Exits 3 if any has a problem."""
    from bitwatch import diagnose
    from bitwatch.probes.result import FORMAT

    with working():
        checks = diagnose(suite, send_test=send_test)
    status = 0 if all(check.ok for check in checks) else 3
    if as_json:
        print_json({"format": FORMAT, "checks": [dataclasses.asdict(check) for check in checks], "exit_code": status})
    else:
        print(
            printable("\n".join(f"{'ok' if each.ok else 'PROBLEM':8}{each.subject}: {each.message}" for each in checks))
        )
    raise typer.Exit(status)
