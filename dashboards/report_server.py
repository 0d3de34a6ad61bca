"""Serving the report, and redrawing it as nights come in."""

import base64
import functools
import hmac
import http.server
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from bitwatch.dashboards.report import OWN_FILES, report_folder, write_report
from bitwatch.probes.errors import UserError
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.server import LOOPBACK
from bitwatch.probes.runtimes.settings import number_setting
from bitwatch.tracking.store.client import Store, StoreError, store_exists
from bitwatch.tracking.store.runs import latest_change

AUTH_SETTING = "BITWATCH_REPORT_AUTH"


class _Handler(http.server.SimpleHTTPRequestHandler):
    timeout = 30

    def send_head(self) -> BinaryIO | None:
        wanted = os.environ.get(AUTH_SETTING, "").encode()
        given = self.headers.get("Authorization", "").encode(errors="replace")
        if self.path == "/health":
            self.send_response(200)
        elif wanted and not hmac.compare_digest(given, b"Basic " + base64.b64encode(wanted)):
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="bitwatch"')
        # The folder may hold other files, which are not ours to publish.
        elif not OWN_FILES.fullmatch(self.path.partition("?")[0].removeprefix("/") or "index.html"):
            self.send_response(404)
        else:
            return super().send_head()
        self.send_header("Content-Length", "0")
        self.end_headers()
        return None

    def log_message(self, *_: object) -> None:
        pass


def serve_report(
    port: int, host: str = LOOPBACK, out: str | Path | None = None, announce: Callable[[str], None] = print
) -> None:
    """Until interrupted. BITWATCH_REPORT_AUTH, as USER:PASSWORD, is required for any host but loopback."""
    user, _, password = os.environ.get(AUTH_SETTING, "").partition(":")
    if not (user and password) and (host != LOOPBACK or os.environ.get(AUTH_SETTING)):
        raise UserError(f"the report needs a password to be served on {host}. Set {AUTH_SETTING} to USER:PASSWORD.")
    folder, pause = report_folder(out), number_setting("BITWATCH_REPORT_SECONDS", 60)
    try:
        server = http.server.ThreadingHTTPServer((host, port), functools.partial(_Handler, directory=str(folder)))
    except (OSError, OverflowError) as error:
        raise UserError(f"port {port} of {host} cannot be used: {error}. Choose another.") from None
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        announce(f"http://{host}:{server.server_port}/")
        drawn: object = ()
        while True:
            try:
                if (change := latest_change(Store()) if store_exists() else None) != drawn:
                    write_report(folder)
                    drawn = change
            except StoreError as error:
                progress(f"the report stays as it is: {error}")
            time.sleep(pause)
