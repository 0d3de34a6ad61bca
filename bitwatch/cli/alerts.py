from typing import TYPE_CHECKING, Annotated

import typer

from bitwatch.cli.options import Json
from bitwatch.cli.terminal import print_json, printable, working

if TYPE_CHECKING:
    from bitwatch.tracking.alerts.events import AlertEvent

app = typer.Typer(no_args_is_help=True, help="List, accept, mute and reopen alerts.", rich_markup_mode=None)

Ids = Annotated[list[str], typer.Argument(metavar="ID...", help="From `alerts list`. The start of an id will do.")]
Why = Annotated[str | None, typer.Option("--reason", "--why", help="Recorded with the decision.")]
By = Annotated[str | None, typer.Option(help="Who decides. Default: your MLflow user name, or your login.")]


@app.command("list")
def list_open(
    history: Annotated[bool, typer.Option("--all", help="Every event so far, with acceptances and mutes.")] = False,
    as_json: Json = False,
) -> None:
    """List the open alerts of every suite."""
    from bitwatch.tracking.alerts.decisions import list_alerts, still_open

    with working():
        events = list_alerts(history=True)
    _show(events if history else still_open(events), as_json, undelivered=sum(event.undelivered for event in events))


@app.command()
def accept(ids: Ids, why: Why = None, by: By = None, as_json: Json = False) -> None:
    """Make the present state the normal. It passes until its outputs change, or it gets worse."""
    from bitwatch import accept_alerts

    with working():
        events = accept_alerts(ids, why, by)
    _show(events, as_json)


@app.command()
def mute(
    ids: Ids,
    until: Annotated[str, typer.Option(metavar="TIME", help="Such as 2027-01-31, 2027-01-31T08:00 or 3d.")],
    why: Why = None,
    by: By = None,
    as_json: Json = False,
) -> None:
    """Silence alerts for a while. Until then they do not fail the exit code."""
    from bitwatch import mute_alerts

    with working():
        events = mute_alerts(ids, until, why, by)
    _show(events, as_json)


@app.command()
def reopen(ids: Ids, why: Why = None, by: By = None, as_json: Json = False) -> None:
    """Undo an accept or a mute. `alerts list --all` has the ids."""
    from bitwatch import reopen_alerts

    with working():
        events = reopen_alerts(ids, why, by)
    _show(events, as_json)


def _show(events: "list[AlertEvent]", as_json: bool, **counts: int) -> None:
    from bitwatch.probes.result import FORMAT
    from bitwatch.tracking.alerts.messages import entries

    if as_json:
        print_json({"format": FORMAT, "alerts": [event.model_dump(mode="json") for event in events], **counts})
        return
    texts = []
    for event in events:
        waiting = ", not yet delivered" if event.undelivered else ""
        texts.append(f"Suite {event.suite}{waiting}\n{entries([event])[0]}")
    print(printable("\n\n".join(texts) or "No alert is open."))
    if counts.get("undelivered"):
        print(f"\n{counts['undelivered']} events have not been delivered. Try `bitwatch doctor SUITE --send-test`.")
