"""The report: a static site that works offline, and is drawn from MLflow alone."""

import contextlib
import itertools
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from bitwatch.dashboards.alerts import download_path, reproducer_run
from bitwatch.dashboards.blocks import Block, Heading, Link, Page
from bitwatch.dashboards.history import SuiteHistory, sort_history
from bitwatch.dashboards.pages import captures, exports, front, grids, ort, stages
from bitwatch.dashboards.pages.series import series_page
from bitwatch.dashboards.render import PLOTLY, plotly_source, render
from bitwatch.probes.errors import UserError
from bitwatch.probes.files.local import write_whole
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.scratch import remove_abandoned, scratch_folder
from bitwatch.probes.runtimes.settings import home_folder
from bitwatch.tracking.alerts.events import Alert, Standing
from bitwatch.tracking.alerts.log import AlertLog
from bitwatch.tracking.store.client import Store, StoreError, store_exists
from bitwatch.tracking.store.history import read_history
from bitwatch.tracking.store.runs import latest_change
from bitwatch.tracking.store.ui import ui_address

_FAMILY_PAGES: dict[str, tuple[str, str, Callable[[SuiteHistory], Iterator[Block]]]] = {
    "ort": ("ort.html", "ONNX Runtime", ort.blocks),
    "pte": ("exports.html", "Exports", exports.blocks),
    "replay": ("captures.html", "Captures", captures.blocks),
    "grid": ("grids.html", "Grids", grids.blocks),
    "stages": ("stages.html", "Stages", stages.blocks),
}
_NAMED = (front.PATH, PLOTLY, *(path for path, _, _ in _FAMILY_PAGES.values()))
OWN_FILES = re.compile(
    "|".join([*map(re.escape, _NAMED), r"series/[0-9a-f]{16}\.html", r"reproducers/[0-9a-f]{32}\.zip"])
)
CACHE = ".bitwatch-runs.json"
_TITLE = re.compile(rb"<title>(bitwatch report|[^<]* bitwatch)</title>")


def report_folder(out: str | Path | None) -> Path:
    return Path(out).absolute() if out else home_folder() / "report"


def write_report(out: str | Path | None = None) -> Path:
    """Write the site into `out`, by default BITWATCH_HOME/report, and return the path of its front page."""
    site = Site(report_folder(out))
    site.draw()
    return site.folder / front.PATH


def redraw_report() -> None:
    """The home's own, if it has been drawn."""
    if (report_folder(None) / front.PATH).exists():
        write_report()


@dataclass
class Site:
    folder: Path
    menu: list[Link] = field(default_factory=list)
    nights: dict[str, list[str]] = field(default_factory=dict)
    """By suite."""
    _drawn_from: object = ()
    _mute_ends: datetime | None = None

    def keep_current(self) -> None:
        """Draws it after each night and each decision, when a mute ends, and when the MLflow UI moves."""
        try:
            source = (latest_change(Store()), ui_address()) if store_exists() else None
            if source != self._drawn_from or (self._mute_ends and self._mute_ends <= datetime.now(UTC)):
                self.draw()
                self._drawn_from = source
        except StoreError as error:
            progress(f"the report stays as it is: {error}")

    def draw(self) -> None:
        try:
            self._draw()
        except OSError as error:
            raise UserError(
                f"the report cannot be written to {self.folder}: {error.strerror}. Name another folder with --out."
            ) from None

    def _draw(self) -> None:
        folder, suites, events, downloads = self.folder, [], [], set[str]()
        (folder / "series").mkdir(parents=True, exist_ok=True)
        if store_exists():
            store = Store()
            events = [logged.event for logged in AlertLog(store).read()]
            suites = sort_history(store, read_history(store, folder / CACHE), events)
            standing = Standing(events).standing
            downloads = _pack_reproducers(store, standing, folder)
            self._mute_ends = min(filter(None, (alert.muted_until for alert in standing)), default=None)
        families = list(_family_pages(suites))
        self.menu = [Link("Overview", front.PATH), *(Link(page.title, page.path) for page in families)]
        self.nights = {suite.name: suite.nights for suite in suites}
        write_whole(folder / PLOTLY, plotly_source())
        written = set(map(download_path, downloads))
        series = (series_page(each, downloads) for suite in suites for each in suite.series)
        # The front page comes last, so that it never links to what is not there yet.
        for page in itertools.chain(series, families, [front.front_page(suites, events, downloads)]):
            _spare_if_foreign(folder / page.path)
            write_whole(folder / page.path, render(page, self.menu))
            written.add(page.path)
        _remove_stale_files(folder, written)


def _pack_reproducers(store: Store, alerts: Iterable[Alert], folder: Path) -> set[str]:
    """Gives the runs whose reproducers are now in the report. One that was too large to store is not."""
    packed = set()
    for run_id in filter(None, (reproducer_run(alert.news) for alert in alerts)):
        if not (archive := folder / download_path(run_id)).exists():
            archive.parent.mkdir(exist_ok=True)
            remove_abandoned(archive.parent)
            with contextlib.suppress(StoreError), scratch_folder(archive.parent) as scratch, store.failing_clearly():
                if store.client.list_artifacts(run_id, "reproducer"):
                    store.client.download_artifacts(run_id, "reproducer", str(scratch))
                    Path(shutil.make_archive(str(scratch / run_id), "zip", scratch, "reproducer")).replace(archive)
        if archive.exists():
            packed.add(run_id)
    return packed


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


def _remove_stale_files(folder: Path, written: set[str]) -> None:
    """One that stayed would go on showing an old pass. The folder may be the user's, so only our own pages go."""
    for file in (*folder.glob("*.html"), *folder.glob("series/*.html"), *folder.glob("reproducers/*.zip")):
        path = file.relative_to(folder).as_posix()
        if path not in written and OWN_FILES.fullmatch(path) and (file.suffix == ".zip" or _is_ours(file)):
            file.unlink(missing_ok=True)
