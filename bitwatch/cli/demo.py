import shlex
import shutil
import sys
from pathlib import Path

import typer

from bitwatch.cli.options import Json
from bitwatch.cli.terminal import print_json, working


def demo(as_json: Json = False) -> None:
    """Watch two nights in which a newer ONNX Runtime breaks a model."""
    from bitwatch import run_demo
    from bitwatch.cli.tables import print_outcome

    with working():
        shown = run_demo()
    status = 0 if shown.showed_the_fault else 3
    if as_json:
        last = shown.nights[-1].model_dump(mode="json")
        print_json(last | shown.model_dump(mode="json") | {"exit_code": status})
    else:
        for night in shown.nights:
            print(f"\n== {night.night} ==")
            print_outcome(night)
        for note in (*shown.notes, *(warning for night in shown.nights for warning in night.warnings)):
            print(note)
        print(f"Suite:     {shown.suite}\nReport:    {shown.report}\nMLflow UI: {shown.ui}")
        print(f"           (start it with `{_program()} ui`)")
    if status:
        typer.echo(
            "error: the demo did not go as it should, with one explained alert on the second night. See above.",
            err=True,
        )
    raise typer.Exit(status)


def _program() -> str:
    """As the user can type it: under make, the virtual environment is not on PATH."""
    program = Path(sys.argv[0])
    return shlex.quote(sys.argv[0]) if program.name == "bitwatch" and not shutil.which("bitwatch") else "bitwatch"
