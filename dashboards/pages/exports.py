"""ExecuTorch exports: ops, constants, delegation and size, night after night."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping

from bitwatch.dashboards.alerts import alerts_in_brief
from bitwatch.dashboards.blocks import Block, Charts, Line, Table, chart
from bitwatch.dashboards.history import Series, SuiteHistory
from bitwatch.dashboards.runs import badge_of, series_heading
from bitwatch.dashboards.timelines import Timeline
from bitwatch.probes.errors import one_line
from bitwatch.probes.pte.details import Counts
from bitwatch.tracking.store.records import RunRecord

MOST_CHANGES = 20
_CHARTS: dict[str, tuple[str, dict[str, Callable[[Counts], float]]]] = {
    "Ops": ("Ops (count)", {"all": lambda of: of.ops, "not delegated": lambda of: of.ops - of.delegated_ops}),
    "Constants": (
        "Constants (count)",
        {"all": lambda of: of.constants, "not in the baseline": lambda of: of.constants - of.constants_in_other},
    ),
    "Delegation": ("Delegate calls (count)", {"delegate calls": lambda of: of.delegate_calls}),
    "Size": (
        "Size (MB)",
        {
            "files": lambda of: of.file_bytes / 1e6,
            "constants": lambda of: of.constant_bytes / 1e6,
            "planned memory": lambda of: of.planned_bytes / 1e6,
        },
    ),
}


def blocks(suite: SuiteHistory) -> Iterator[Block]:
    for series in suite.current("pte"):
        yield from series_heading(series)
        yield from alerts_in_brief([series])
        yield _charts(series)
        yield _changes(series)


def _charts(series: Series) -> Charts:
    timeline, charts = Timeline(series), []
    for name, (title, lines) in _CHARTS.items():
        readers = {label: functools.partial(_read, line) for label, line in lines.items()}
        charts.append(chart(name, timeline.of_metrics(title, readers)))
    return Charts(charts)


def _read(line: Callable[[Counts], float], metrics: Mapping[str, float]) -> float:
    """A night that read no program raises KeyError, and so has no point."""
    return line(Counts(**{name: int(metrics[name]) for name in Counts.model_fields}))


def _changes(series: Series) -> Table:
    """The first night, and each that brought another program on either side, or another status."""

    def programs(record: RunRecord) -> list[str]:
        return [record.facts.get(f"{role}_program_sha256", "")[:12] for role in ("baseline", "candidate")]

    firsts = [next(same) for _, same in itertools.groupby(series.records, lambda run: (programs(run), run.status))]
    rows: list[list[Line]] = [[run.night, *programs(run), badge_of(run), one_line(run.reason)] for run in firsts]
    return Table(("Since night", "Baseline", "Candidate", "Status", "Reason"), rows[::-1][:MOST_CHANGES])
