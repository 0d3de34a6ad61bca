"""Alert events in words."""

import re
from collections import Counter
from collections.abc import Sequence

from bitwatch.probes.errors import listing
from bitwatch.probes.runtimes.settings import report_address
from bitwatch.tracking.alerts.events import BAD_NEWS, AlertEvent

MOST_CELLS_NAMED = 40


def title(events: Sequence[AlertEvent]) -> str:
    """Apprise never escapes a title, so it holds nothing that a user or a model named."""
    counts = Counter(event.event for event in events)
    return "bitwatch: " + ", ".join(f"{n} alert{'s' if n > 1 else ''} {event}" for event, n in sorted(counts.items()))


def entries(events: Sequence[AlertEvent]) -> list[str]:
    """One for each group of cells with one cause, and bad news first."""
    groups: dict[object, list[AlertEvent]] = {}
    for event in sorted(events, key=lambda event: event.event not in BAD_NEWS):
        cause = event.cause_key or (event.kind, event.reason, event.since, *event.changes)
        groups.setdefault((event.event, event.night, event.flapping, cause), []).append(event)
    return [_entry(group) for group in groups.values()]


def _entry(group: Sequence[AlertEvent]) -> str:
    first = group[0]
    cells = listing((event.name for event in group), MOST_CELLS_NAMED)
    lines = [f"{first.event.capitalize()}: {first.kind} in {cells} (night {first.night})"]
    lines.append(first.reason if len({event.reason for event in group}) == 1 else f"In the first: {first.reason}")
    if first.flapping:
        lines.append("It is flapping, so this alert now stays open until it has passed for several nights in a row.")
    if first.kind == "unverified" and first.since is not None and not first.changes:
        if first.event == "opened":
            lines.append(f"It was last verified on night {first.since}.")
    elif first.since is not None:
        since = f"since {'the last good run' if first.event == 'opened' else 'its last message'} (night {first.since})"
        changed = f"Changed {since}: {'; '.join(first.changes)}"
        lines.append(changed if first.changes else f"No recorded fact changed {since}.")
    elif first.event == "opened":
        lines.append("This series has no earlier good run.")
    if first.by:
        lines.append(decision_in_words(first))
    run = f"; MLflow run {first.run_id}" if first.run_id else ""
    ids = listing((event.id for event in group), MOST_CELLS_NAMED)
    lines.append(f"{'Alerts' if len(group) > 1 else 'Alert'} {ids}{run}")
    if report := report_address():
        lines.append(f"{report}/{first.page}")
    # The cause is longest, so it comes last, where a service's limit on length costs least.
    if first.cause:
        lines += ["Cause:", *(f"- {sentence}" for sentence in first.cause)]
    return "\n".join(lines)


def decision_in_words(event: AlertEvent) -> str:
    verb = "Muted" if event.until else "Reopened" if event.event == "reopened" else "Accepted"
    when = f" (decided {event.decided_at:%Y-%m-%d %H:%M} UTC)" if event.decided_at else ""
    until = f" until {event.until:%Y-%m-%d %H:%M} UTC" if event.until else ""
    return f"{verb} by {event.by}{until}: {event.why}{when}"


def message_body(events: Sequence[AlertEvent], room: int) -> str:
    body, texts = f"Suite {events[0].suite}", entries(events)
    for shown, entry in enumerate(texts):
        if shown and len(body) + len(entry) + 2 > room:
            return _without_mentions(f"{body}\n\nAnd {len(texts) - shown} more: run `bitwatch alerts list`.")
        body += f"\n\n{entry}"
    return _without_mentions(body)


def _without_mentions(text: str) -> str:
    """A zero-width space keeps an output named @here from calling a whole channel."""
    return re.sub(r"@(?=here|channel|everyone|all\b|room\b)|<(?=[!@#])", "\\g<0>\u200b", text)
