"""A request after each night, for a monitor that raises the alarm when none comes."""

import time
from urllib.parse import urlsplit

from bitwatch.probes.errors import UserError
from bitwatch.probes.runtimes.settings import expand_variables

_PAUSES = (0, 1, 3)  # seconds before each try
_SECONDS = 10


def check_heartbeat(written: str | None) -> str | None:
    """The URL with its variables filled in. It is a secret, so no message repeats it."""
    if written is None:
        return None
    url = expand_variables(written).strip()
    try:
        if urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname:
            return url
    except ValueError:
        pass
    raise UserError("it is not an http:// or https:// URL. Write the one that your monitor gave you.")


def send_heartbeat(written: str | None) -> list[str]:
    """Returns a warning if it fails."""
    import requests

    try:
        url = check_heartbeat(written)
    except UserError as error:
        return [f"The heartbeat was not sent: {error}"]
    if url is None:
        return []
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            response = requests.get(url, timeout=_SECONDS)
            if response.ok:
                return []
            trouble = f"its server answered {response.status_code}"
        except requests.RequestException as error:
            trouble = type(error).__name__
    return [f"The heartbeat was not sent: {trouble}."]
