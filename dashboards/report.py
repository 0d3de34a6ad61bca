"""The HTML report, which works offline and is drawn from MLflow alone."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import jinja2
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from bitwatch.dashboards.figures import LOOKS, state_of, status_by_night, timings_by_version
from bitwatch.probes.errors import UserError
from bitwatch.probes.runtimes.speed import ratio_in_words
from bitwatch.probes.settings import home_folder
from bitwatch.tracking.decisions import list_alerts, still_open
from bitwatch.tracking.records import RunRecord
from bitwatch.tracking.runs import series_records
from bitwatch.tracking.store import Store, store_exists
from bitwatch.tracking.ui import run_link

# Plotly's toolbar otherwise offers to upload a chart to its cloud.
_PLOT_SETTINGS = {"displaylogo": False, "showSendToCloud": False, "responsive": True}


@dataclass(frozen=True)
class _SuiteSection:
    name: str
    status_map: str
    last_night: list[RunRecord]
    timings: dict[str, str]


def report_folder(out: str | Path | None) -> Path:
    return Path(out).absolute() if out else home_folder() / "report"


def write_report(out: str | Path | None = None) -> Path:
    """Write index.html and plotly.js into `out`, by default BITWATCH_HOME/report, and return the page's path."""
    by_suite: dict[str, list[RunRecord]] = defaultdict(list)
    for record in series_records(Store()) if store_exists() else []:
        by_suite[record.suite].append(record)
    newest_first = sorted(by_suite.items(), key=lambda suite: -suite[1][-1].finished_at)
    events = list_alerts(history=True)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("bitwatch.dashboards"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = templates.get_template("report.html").render(
        drawn_at=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        alerts=still_open(events),
        undelivered=sum(event.undelivered for event in events),
        suites=[_section(name, records) for name, records in newest_first],
        looks=LOOKS,
        state_of=state_of,
        run_link=run_link,
        ratio_in_words=ratio_in_words,
    )
    folder = report_folder(out)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in (("plotly.min.js", get_plotlyjs()), ("index.html", page)):
            # Someone may be reading the page, or serving it, while it is refreshed.
            (partial := folder / f".{name}.{os.getpid()}").write_text(text, encoding="utf-8")
            partial.replace(folder / name)
    except OSError as error:
        raise UserError(
            f"the report cannot be written to {folder}: {error.strerror}. Name another folder with --out."
        ) from None
    return folder / "index.html"


def _section(name: str, records: Sequence[RunRecord]) -> _SuiteSection:
    probes = dict.fromkeys(record.probe for record in records)
    timings = {probe: timings_by_version([record for record in records if record.probe == probe]) for probe in probes}
    last_night = {record.series: record for record in records if record.night == records[-1].night}
    return _SuiteSection(
        name,
        _embedded(status_by_night(records)),
        sorted(last_night.values(), key=lambda record: -record.status.severity),
        {probe: _embedded(figure) for probe, figure in timings.items() if figure},
    )


def _embedded(figure: go.Figure) -> str:
    return str(figure.to_html(full_html=False, include_plotlyjs=False, config=_PLOT_SETTINGS))
