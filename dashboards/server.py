"""Serving the report, and the comparison of any two nights."""

import base64
import functools
import hmac
import http.server
import io
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import parse_qsl

from bitwatch.dashboards.blocks import NightPicker, Page, Text
from bitwatch.dashboards.pages.compare import comparison_page
from bitwatch.dashboards.pages.front import PATH as FRONT_PAGE
from bitwatch.dashboards.render import render
from bitwatch.dashboards.report import OWN_FILES, Site, report_folder
from bitwatch.dashboards.side_by_side import side_by_side
from bitwatch.probes.errors import UserError
from bitwatch.probes.runtimes.server import LOOPBACK, Listening
from bitwatch.probes.runtimes.settings import number_setting
from bitwatch.tracking.store.client import StoreError

AUTH_SETTING = "BITWATCH_REPORT_AUTH"
PAUSE_SETTING = "BITWATCH_REPORT_SECONDS"
COMPARE = "compare"


def serve_report(
    port: int, host: str = LOOPBACK, out: str | Path | None = None, announce: Callable[[str], None] = print
) -> None:
    """Until interrupted. BITWATCH_REPORT_AUTH, as USER:PASSWORD, is required for any host but loopback."""
    listening, site, pause = (
        Listening.on(host, AUTH_SETTING),
        Site(report_folder(out)),
        number_setting(PAUSE_SETTING, 60),
    )
    try:
        server = http.server.ThreadingHTTPServer((host, port), functools.partial(_Handler, site, listening.login))
    except (OSError, OverflowError) as error:
        raise UserError(f"port {port} of {host} cannot be used: {error}. Choose another.") from None
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        announce(f"http://{host}:{server.server_port}/")
        while True:
            site.keep_current()
            time.sleep(pause)


class _Handler(http.server.SimpleHTTPRequestHandler):
    timeout = 30

    def __init__(self, site: Site, login: str | None, *arguments: Any) -> None:
        self._site, self._login = site, login
        super().__init__(*arguments, directory=str(site.folder))

    def send_head(self) -> BinaryIO | None:
        given = self.headers.get("Authorization", "").encode(errors="replace")
        path, _, query = self.path.removeprefix("/").partition("?")
        body = b""
        if path == "health":
            self.send_response(HTTPStatus.OK)
        elif self._login and not hmac.compare_digest(given, b"Basic " + base64.b64encode(self._login.encode())):
            self.send_response(HTTPStatus.UNAUTHORIZED)
            self.send_header("WWW-Authenticate", 'Basic realm="bitwatch"')
        elif path == COMPARE:
            status, page = _comparison(self._site.nights, dict(parse_qsl(query)))
            body = render(page, self._site.menu).encode(errors="replace")
            self.send_response(status)
            self.send_header("Content-Type", "text/html; charset=utf-8")
        elif OWN_FILES.fullmatch(path or FRONT_PAGE):  # the folder may hold others, which are not ours to publish
            self.path = f"/{path or FRONT_PAGE}"  # or, until that is drawn, it would list the folder
            return super().send_head()
        else:
            self.send_response(HTTPStatus.NOT_FOUND)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return io.BytesIO(body)

    def end_headers(self) -> None:
        self.send_header("Cache-Control", "no-cache")  # or a browser may show last night's pass
        super().end_headers()

    def log_message(self, *_: object) -> None:
        pass


def _comparison(nights: Mapping[str, Sequence[str]], asked: Mapping[str, str]) -> tuple[HTTPStatus, Page]:
    suite = asked.get("suite")
    pickers = [_picker(name, own, asked) for name, own in nights.items()]
    page = Page(COMPARE, "Compare two nights", [*pickers] or [Text("No night has been stored yet.")])
    if "a" not in asked or "b" not in asked:
        return HTTPStatus.OK, page
    try:
        found = comparison_page(side_by_side(asked["a"], asked["b"], suite))
    except (UserError, StoreError) as error:
        status = HTTPStatus.NOT_FOUND if isinstance(error, UserError) else HTTPStatus.SERVICE_UNAVAILABLE
        return status, replace(page, blocks=[Text(str(error), "warning"), *page.blocks])
    own = [picker for picker in pickers if suite in (None, picker.suite)]
    return HTTPStatus.OK, Page(COMPARE, found.title, [*own, *found.blocks])


def _picker(suite: str, nights: Sequence[str], asked: Mapping[str, str]) -> NightPicker:
    # To `compare`, a label that was used again means its latest use.
    names = {night: f"{night} (1)" if f"{night} (2)" in nights else night for night in nights}
    return NightPicker(suite, names, (asked.get("a", names[nights[-2:][0]]), asked.get("b", names[nights[-1]])))
