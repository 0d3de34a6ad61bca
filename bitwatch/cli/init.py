import shlex
from pathlib import Path
from typing import Annotated

import typer


def init(path: Annotated[Path, typer.Argument()] = Path("bitwatch.toml")) -> None:
    """Write a commented suite file to start from."""
    from bitwatch import init_suite

    print(f"Wrote {init_suite(path)}. Name your model in it, then: bitwatch run {shlex.quote(str(path))}")
