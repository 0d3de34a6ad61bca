"""Writing a night's alerts as one message, and sending it with Apprise."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

import apprise

from bitwatch.probes.errors import UserError
from bitwatch.probes.settings import expand_variables
from bitwatch.tracking.alerts import AlertEvent

MOST_ENTRIES = 30

# Apprise's log lines carry URLs, and its masking leaves the tokens in their paths.
logging.getLogger("apprise").disabled = True


class Target:
    """One entry of a suite's `notify` list. Its URL is a secret, so it goes by its place in the list."""

    def __init__(self, written: str, place: int) -> None:
        self.name = f"notify item {place + 1}"
        self._apprise = apprise.Apprise()
        try:
            url = expand_variables(written).strip()
        except UserError as error:
            raise UserError(f"{self.name}: {error} To run without alerts, pass --no-alerts.") from None
        if not self._apprise.add(url):
            raise UserError(f"{self.name} is not an Apprise URL. Write one such as slack://TOKEN or json://HOST/PATH.")
        for service in self._apprise:
            # A service refuses a message over its limit, every night anew.
            if service.overflow_mode == apprise.OverflowMode.UPSTREAM:
                service.overflow_mode = apprise.OverflowMode.TRUNCATE

    def send(self, events: Sequence[AlertEvent]) -> bool:
        counts = Counter(event.event for event in events)
        # Apprise never escapes a title, so it holds nothing that a user or a model named.
        title = "bitwatch: " + ", ".join(f"{n} alert{'s' * (n > 1)} {event}" for event, n in sorted(counts.items()))
        outcome = self._apprise.notify(
            title=title,
            body=_without_mentions(message_body(events)),
            body_format=apprise.NotifyFormat.TEXT,
            notify_type=apprise.NotifyType.FAILURE if counts["opened"] else apprise.NotifyType.SUCCESS,
        )
        return bool(outcome.status == apprise.AppriseResultStatus.SUCCESS)


def message_body(events: Sequence[AlertEvent]) -> str:
    entries = [event.described for event in events[:MOST_ENTRIES]]
    if len(events) > MOST_ENTRIES:
        entries.append(f"And {len(events) - MOST_ENTRIES} more: run `bitwatch alerts list`.")
    return "\n\n".join([f"Suite {events[0].suite}", *entries])


def _without_mentions(text: str) -> str:
    """A zero-width space keeps an output named @here from calling a whole channel."""
    return re.sub(r"@(?=here|channel|everyone|all\b|room\b)|<(?=[!@#])", "\\g<0>\u200b", text)
