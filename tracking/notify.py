"""Writing a night's alerts as one message, and sending it with Apprise."""

import functools
import hashlib
import logging
import re
from collections import Counter
from collections.abc import Sequence

import apprise

from bitwatch.probes.errors import UserError
from bitwatch.probes.settings import expand_variables
from bitwatch.tracking.alerts import AlertEvent

_MARGIN = 100  # characters kept free for the closing line

# Apprise's log lines carry URLs, and its masking leaves the tokens in their paths.
logging.getLogger("apprise").disabled = True


class Target:
    """One entry of a suite's `notify` list. Its URL is a secret, so messages call it by its place in the list."""

    def __init__(self, written: str, place: int, suite: str) -> None:
        self._written, self._suite = written, suite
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

    @functools.cached_property
    def key(self) -> str:
        """What is stored to say that this target got an event. A slow hash, since the URL may hold a password."""
        return hashlib.scrypt(self._written.encode(), salt=self._suite.encode(), n=2**14, r=8, p=1, dklen=6).hex()

    def send(self, events: Sequence[AlertEvent]) -> bool:
        counts = Counter(event.event for event in events)
        # Apprise never escapes a title, so it holds nothing that a user or a model named.
        title = "bitwatch: " + ", ".join(f"{n} alert{'s' * (n > 1)} {event}" for event, n in sorted(counts.items()))
        room = min(service.body_maxlen for service in self._apprise) - len(title) - _MARGIN
        outcome = self._apprise.notify(
            title=title,
            body=message_body(events, room),
            body_format=apprise.NotifyFormat.TEXT,
            notify_type=apprise.NotifyType.FAILURE if counts["opened"] else apprise.NotifyType.SUCCESS,
        )
        return bool(outcome.status == apprise.AppriseResultStatus.SUCCESS)


def message_body(events: Sequence[AlertEvent], room: int) -> str:
    """New problems first, since a service's limit may leave room for only some."""
    ordered = sorted(events, key=lambda event: event.event != "opened")
    body = f"Suite {events[0].suite}"
    for shown, event in enumerate(ordered):
        entry = f"\n\n{event.described}"
        if shown and len(body) + len(entry) > room:
            return _without_mentions(f"{body}\n\nAnd {len(events) - shown} more: run `bitwatch alerts list`.")
        body += entry
    return _without_mentions(body)


def _without_mentions(text: str) -> str:
    """A zero-width space keeps an output named @here from calling a whole channel."""
    return re.sub(r"@(?=here|channel|everyone|all\b|room\b)|<(?=[!@#])", "\\g<0>\u200b", text)
