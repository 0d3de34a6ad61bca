"""The report: a static site that works offline and is drawn from MLflow alone, and a server that keeps it current."""

import base64
import functools
import hmac
import http.server
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from bitwatch.dashboards.blocks import Block, Heading, Link, Page
from bitwatch.dashboards.history import SuiteHistory, sort_history
from bitwatch.dashboards.pages import captures, exports, front, grids, ort, stages
from bitwatch.dashboards.pages.series import series_page
from bitwatch.dashboards.render import PLOTLY, plotly_source, render
from bitwatch.probes.errors import UserError
from bitwatch.probes.files.local import write_whole
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.server import LOOPBACK
from bitwatch.probes.runtimes.settings import home_folder, number_setting
from bitwatch.tracking.alerts.log import AlertLog
from bitwatch.tracking.store.client import Store, StoreError, store_exists
from bitwatch.tracking.store.history import read_history
from bitwatch.tracking.store.runs import latest_change

AUTH_SETTING = "BITWATCH_REPORT_AUTH"


_FAMILY_PAGES: dict[str, tuple[str, str, Callable[[SuiteHistory], Iterator[Block]]]] = {
    "ort": ("ort.html", "ONNX Runtime versions", ort.blocks),
    "pte": ("exports.html", "Exports", exports.blocks),
    "replay": ("captures.html", "Captures", captures.blocks),
    "grid": ("grids.html", "Grids", grids.blocks),
    "stages": ("stages.html", "Stages", stages.blocks),
}
_NAMED = (front.PATH, PLOTLY, *(path for path, _, _ in _FAMILY_PAGES.values()))
OWN_FILES = re.compile("|".join([*map(re.escape, _NAMED), r"series/[0-9a-f]{16}\.html"]))
CACHE = ".bitwatch-runs.json"
_TITLE = re.compile(rb"<title>(bitwatch report|[^<]* bitwatch)</title>")


def report_folder(out: str | Path | None) -> Path:
    return Path(out).absolute() if out else home_folder() / "report"


def write_report(out: str | Path | None = None) -> Path:
    """Write the site into `out`, by default BITWATCH_HOME/report, and return the path of its front page."""
    folder = report_folder(out)
    try:
        (folder / "series").mkdir(parents=True, exist_ok=True)
        suites, events = [], []
        if store_exists():
            store = Store()
            events = [logged.event for logged in AlertLog(store).read()]
            suites = sort_history(store, read_history(store, folder / CACHE), events)
        families = list(_family_pages(suites))
        menu = [Link("Overview", front.PATH), *(Link(page.title, page.path) for page in families)]
        write_whole(folder / PLOTLY, plotly_source())
        written = set()
        # The front page comes last, so that it never links to what is not there yet.
        for page in (*_series_pages(suites), *families, front.front_page(suites, events)):
            _spare_if_foreign(folder / page.path)
            write_whole(folder / page.path, render(page, menu))
            written.add(page.path)
        _remove_stale_pages(folder, written)
    except OSError as error:
        raise UserError(
            f"the report cannot be written to {folder}: {error.strerror}. Name another folder with --out."
        ) from None
    return folder / front.PATH


def _series_pages(suites: Sequence[SuiteHistory]) -> Iterator[Page]:
    return (series_page(series) for suite in suites for series in suite.series)


def _family_pages(suites: Sequence[SuiteHistory]) -> Iterator[Page]:
    for family, (path, title, blocks_of) in _FAMILY_PAGES.items():
        having = [suite for suite in suites if suite.current(family)]
        if blocks := [block for suite in having for block in (Heading(f"Suite {suite.name}"), *blocks_of(suite))]:
            yield Page(path, title, blocks)


def _is_ours(file: Path) -> bool:
    with file.open("rb") as opened:
        return bool(_TITLE.search(opened.read(1 << 14)))


def _spare_if_foreign(file: Path) -> None:
    if file.is_file() and not _is_ours(file):
        kept = file.rename(file.with_name(f"{file.name}.before-{time.strftime('%Y%m%d-%H%M%S')}"))
        progress(f"{file} was no page of bitwatch's, and is now {kept.name}")


def _remove_stale_pages(folder: Path, written: set[str]) -> None:
    """One that stayed would go on showing an old pass. The folder may be the user's, so only our own pages go."""
    for file in (*folder.glob("*.html"), *folder.glob("series/*.html")):
        path = file.relative_to(folder).as_posix()
        if path not in written and OWN_FILES.fullmatch(path) and _is_ours(file):
            file.unlink(missing_ok=True)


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
