"""The report: a static site that works offline and is drawn from MLflow alone."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bitwatch.dashboards.blocks import Block, Heading, Link, Page
from bitwatch.dashboards.history import SuiteHistory, sort_history
from bitwatch.dashboards.pages import captures, exports, front, grids, ort, stages
from bitwatch.dashboards.pages.series import series_page
from bitwatch.dashboards.render import PLOTLY, plotly_source, render
from bitwatch.probes.errors import UserError
from bitwatch.probes.files.local import write_whole
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.settings import home_folder
from bitwatch.tracking.alerts.log import AlertLog
from bitwatch.tracking.store.client import Store, store_exists
from bitwatch.tracking.store.history import read_history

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
