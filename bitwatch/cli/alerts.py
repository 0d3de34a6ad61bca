import typer

from bitwatch.cli.options import Json
from bitwatch.cli.terminal import print_json, printable, working

app = typer.Typer(no_args_is_help=True, help="See the state of alerts.", rich_markup_mode=None)


@app.command("list")
def list_open(as_json: Json = False) -> None:
    """List the open alerts of every suite."""
    from bitwatch import list_alerts
    from bitwatch.probes.result import FORMAT

    with working():
        alerts = list_alerts()
    if as_json:
        print_json({"format": FORMAT, "alerts": [alert.model_dump(mode="json") for alert in alerts]})
    else:
        entries = (f"Alert {alert.id} of suite {alert.suite}\n{alert.described}" for alert in alerts)
        print(printable("\n\n".join(entries) or "No alert is open."))
