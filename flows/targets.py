"""Where a night's news goes: the suite's `notify` URLs, and its heartbeat."""

import contextlib
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

from bitwatch.flows.suite import Suite
from bitwatch.probes.errors import UserError
from bitwatch.probes.runtimes.settings import expand_variables
from bitwatch.tracking.alerts.notify import ANSWER_SECONDS, PAUSES, Target


@dataclass(frozen=True)
class Heartbeat:
    """A request after each night, for a monitor that raises the alarm when none comes."""

    written: str
    name = "heartbeat"

    def check(self) -> str:
        """The URL with its variables filled in. It is a secret, so no message repeats it."""
        url = expand_variables(self.written).strip()
        with contextlib.suppress(ValueError):
            if urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname:
                return url
        raise UserError("it is not an http:// or https:// URL. Write the one that your monitor gave you.")

    def send(self) -> list[str]:
        """Returns a warning if it fails."""
        import requests

        try:
            url = self.check()
        except UserError as error:
            return [f"The heartbeat was not sent: {error}"]
        for pause in PAUSES:
            time.sleep(pause)
            try:
                response = requests.get(url, timeout=ANSWER_SECONDS)
                if response.ok:
                    return []
                trouble = f"its server answered {response.status_code}"
            except requests.Timeout:
                return [f"The heartbeat got no answer in {ANSWER_SECONDS} s."]
            except requests.RequestException as error:
                trouble = type(error).__name__
        return [f"The heartbeat was not sent: {trouble}."]


def targets_of(suite: Suite) -> list[Target]:
    urls = suite.alerts.notify
    return [Target(url, urls.index(url), suite.name) for url in dict.fromkeys(urls)]


def check_targets(suite: Suite, advice: str = "", for_workers: bool = False) -> None:
    """A URL with a variable that is meant for workers can be checked only there."""
    heartbeats = [] if suite.alerts.heartbeat is None else [Heartbeat(suite.alerts.heartbeat)]
    targets: list[Target | Heartbeat] = [*targets_of(suite), *([] if for_workers else heartbeats)]
    for target in targets:
        try:
            if not (for_workers and "${" in target.written):
                target.check()
        except UserError as error:
            raise UserError(f"{suite.path}, [alerts]: {target.name}: {error}{advice}") from None
