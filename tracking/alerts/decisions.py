"""What people do with alerts: list, accept, mute and reopen them."""

import getpass
import os
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from bitwatch.probes.errors import UserError, listing, one_line
from bitwatch.tracking.alerts.events import Alert, AlertEvent, EventKind, Standing
from bitwatch.tracking.alerts.log import AlertLog
from bitwatch.tracking.store.client import Store, store_exists

_SPAN = re.compile(r"(\d{1,4}(?:\.\d+)?)\s*([mhdw])")
_MINUTES = {"m": 1, "h": 60, "d": 24 * 60, "w": 7 * 24 * 60}


def list_alerts(history: bool = False) -> list[AlertEvent]:
    """The open alerts of every suite, each as the event that opened or last worsened it, with its mute if it has one.

    With `history`, every event of every alert instead, oldest first within a suite.
    """
    events = [logged.event for logged in AlertLog(Store()).read()] if store_exists() else []
    return events if history else still_open(events)


def still_open(events: Sequence[AlertEvent]) -> list[AlertEvent]:
    def with_its_mute(alert: Alert) -> AlertEvent:
        mute = alert.mute.model_dump(include={"by", "why", "decided_at", "until"}) if alert.mute else {}
        return alert.news.model_copy(update=mute if alert.is_muted else {})

    return [with_its_mute(alert) for alert in Standing(events).standing if alert.is_open]


def accept_alerts(ids: str | Sequence[str], why: str | None = None, by: str | None = None) -> list[AlertEvent]:
    """Make these alerts' present state the normal. One opens again if its outputs change, or it worsens."""
    return _decide("accepted", ids, why, by, None)


def mute_alerts(
    ids: str | Sequence[str], until: str | datetime, why: str | None = None, by: str | None = None
) -> list[AlertEvent]:
    """Silence these alerts until a time (local unless it has a zone), or for a span such as `3d`."""
    return _decide("muted", ids, why, by, _end_of_mute(until))


def reopen_alerts(ids: str | Sequence[str], why: str | None = None, by: str | None = None) -> list[AlertEvent]:
    """Undo the acceptance or the mute of these alerts, with any baseline that the acceptance replaced."""
    return _decide("reopened", ids, why, by, None)


def _decide(
    kind: EventKind, ids: str | Sequence[str], why: str | None, by: str | None, until: datetime | None
) -> list[AlertEvent]:
    log = AlertLog(Store()) if store_exists() else None
    history = log.read() if log else []
    standing = Standing(each.event for each in history)
    state = "accepted or muted" if kind == "reopened" else "open"
    choices = {
        name: alert.news
        for name, alert in standing.alerts.items()
        if (standing.can_reopen(alert) if kind == "reopened" else alert.is_open)
    }
    chosen = {}
    for given in [ids] if isinstance(ids, str) else ids:
        matches = [name for name in choices if given and name.startswith(given)]
        if len(matches) != 1:
            how_many = f"several {state} alerts have" if matches else f"no {state} alert has"
            raise UserError(
                f'{how_many} an id that starts with "{one_line(given, 40)}". {state.capitalize()}: {listing(choices)}.'
            )
        chosen[matches[0]] = choices[matches[0]]
    decision = {
        "by": one_line(by or _user(), 200),
        "why": one_line(why or "No reason was given.", 1000),
        "decided_at": datetime.now(UTC).replace(microsecond=0),
        "until": until,
    }
    events = [news.followed_by(kind, **decision) for news in chosen.values()]
    for event in events:
        assert log
        log.append(event, 1 + max(each.number for each in history if each.event.suite == event.suite), pending=False)
    return events


def _end_of_mute(until: str | datetime) -> datetime:
    now = datetime.now(UTC)
    if isinstance(until, str) and (span := _SPAN.fullmatch(until.strip().lower())):
        until = now + timedelta(minutes=float(span[1]) * _MINUTES[span[2]])
    try:
        end = (datetime.fromisoformat(until.strip()) if isinstance(until, str) else until).astimezone(UTC)
    except (ValueError, OverflowError):
        raise UserError(
            f'"{one_line(until, 60)}" is not a time. Write 2027-01-31, 2027-01-31T08:00+01:00, or a span such as 3d.'
        ) from None
    if end <= now:
        raise UserError(f"{end:%Y-%m-%d %H:%M} UTC has passed, so nothing would be muted. Name a later time.")
    return end


def _user() -> str:
    try:
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"user {os.getuid()}"
