"""Alerts, with their causes and what people decided, as pages show them."""

import re
from collections.abc import Collection, Iterator, Sequence

from bitwatch.dashboards.blocks import AlertCard, Block, Items, Line, Link, Note, Piece
from bitwatch.dashboards.history import Series
from bitwatch.probes.errors import one_line
from bitwatch.tracking.alerts.events import Alert, AlertEvent
from bitwatch.tracking.store.ui import run_page

_REPRODUCER = re.compile(r"(.*?: )(/.*/reproducers/[\w.-]*-[0-9a-f]{8})(.*)")


def reproducer_run(news: AlertEvent) -> str | None:
    """The run that has its reproducer, if its search wrote one."""
    run_id = news.explained_in or news.run_id or ""
    return run_id if re.fullmatch("[0-9a-f]{32}", run_id) and any(map(_REPRODUCER.fullmatch, news.cause)) else None


def download_path(run_id: str) -> str:
    return f"reproducers/{run_id}.zip"


def _beyond(reason: str, cause: Sequence[str]) -> list[str]:
    """The sentences that the reason has not already said."""
    return [sentence for sentence in cause if sentence not in reason]


def cause_lines(cause: Sequence[str], reason: str, reproducer: Link | None) -> list[Line]:
    """With a link in place of the reproducer's path, which is on another machine for most readers."""
    lines: list[Line] = []
    for sentence in _beyond(reason, cause):
        parts = _REPRODUCER.fullmatch(sentence)
        lines.append([parts[1], reproducer, parts[3]] if parts and reproducer else sentence)
    return lines


def reproducer_in_mlflow(experiment_id: str, run_id: str) -> Link:
    return Link("in MLflow", run_page(experiment_id, f"{run_id}/artifacts/reproducer"))


def decisions_of(alert: Alert) -> list[Note]:
    """Those that hold."""
    return list(map(decision_note, filter(None, (alert.acceptance, alert.mute if alert.is_muted else None))))


def decision_note(event: AlertEvent) -> Note:
    when = f" on {event.decided_at:%Y-%m-%d}" if event.decided_at else ""
    until = f", until {event.until:%Y-%m-%d %H:%M} UTC" if event.until else ""
    return Note(f"{event.event.capitalize()} by {event.by}{when}{until}: {event.why}", event.until)


def alert_card(alert: Alert, series: Series | None, downloads: Collection[str]) -> AlertCard:
    """With no series, its runs have been deleted. `downloads` are the runs whose reproducers the report holds."""
    news, run_id = alert.news, reproducer_run(alert.news)
    reproducer = Link("download", download_path(run_id)) if run_id and run_id in downloads else None
    return AlertCard(
        news,
        cause_lines(news.cause, news.reason, reproducer),
        decisions_of(alert),
        "over" if alert.closed else "accepted" if alert.acceptance else "open",
        run_page(series.latest.experiment_id, news.run_id) if series and news.run_id else None,
        is_here=series is None,
    )


def gist_of(alert: Alert) -> str:
    """In a line: the start of its cause if it has one, and else its reason."""
    news = alert.news
    cause = [each for each in _beyond(news.reason, news.cause) if not _REPRODUCER.fullmatch(each)]
    return one_line(" ".join(cause[:2]) or news.reason, 170)


def alerts_in_brief(series: Sequence[Series]) -> Iterator[Block]:
    """For a family's page."""
    lines: list[Line] = []
    for alert in (alert for each in series for alert in each.standing_alerts):
        state = "Accepted" if alert.acceptance else "Open"
        pieces: list[Piece] = [f"{state}: ", Link(f"{alert.news.kind} in {alert.news.name}", alert.news.page)]
        lines.append([*pieces, f". {gist_of(alert)}", *decisions_of(alert)])
    if lines:
        yield Items(lines, f"Alerts and decisions ({len(lines)})" if len(lines) > 6 else None)
