"""The store's runs, sorted into suites, nights and series for the pages to draw."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from bitwatch.dashboards.theme import MISSING, state_of
from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.result import Result
from bitwatch.tracking.alerts.decisions import still_open
from bitwatch.tracking.alerts.events import AlertEvent, Standing
from bitwatch.tracking.alerts.log import load_memory
from bitwatch.tracking.store.client import Store, StoreError
from bitwatch.tracking.store.records import RunRecord, series_page
from bitwatch.tracking.store.runs import read_result


def cell_name(record: RunRecord) -> str:
    return f"{record.probe} / {record.cell}" + ("" if record.pool == "cpu" else f" ({record.pool})")


@dataclass(eq=False)
class Series:
    records: list[RunRecord]
    """Oldest first."""
    nights: Sequence[str]
    """Its suite's."""
    events: Sequence[AlertEvent]
    has_left: bool
    """It is no longer in its suite, so no night misses it."""
    read: Callable[[RunRecord], Result | str]

    @property
    def latest(self) -> RunRecord:
        return self.records[-1]

    @property
    def name(self) -> str:
        return cell_name(self.latest)

    @property
    def page(self) -> str:
        return series_page(self.latest.series)

    @functools.cached_property
    def by_night(self) -> dict[str, RunRecord]:
        return {record.night: record for record in self.records}

    @functools.cached_property
    def states(self) -> list[str | None]:
        """For each of `nights`. None before it began, and after it left."""
        ran = [at for at, night in enumerate(self.nights) if night in self.by_night]
        end = ran[-1] + 1 if self.has_left else len(self.nights)
        return [
            state_of(self.by_night[night]) if night in self.by_night else MISSING if ran[0] < at < end else None
            for at, night in enumerate(self.nights)
        ]

    @property
    def state(self) -> str:
        return MISSING if self.states[-1] == MISSING else state_of(self.latest)

    @functools.cached_property
    def open_alerts(self) -> list[AlertEvent]:
        return still_open(self.events)

    @property
    def acceptances(self) -> list[AlertEvent]:
        """Those that still hold."""
        return [alert.acceptance for alert in Standing(self.events).standing if alert.acceptance]

    @functools.cached_property
    def _result(self) -> Result | str:
        return self.read(self.latest)

    @property
    def result(self) -> Result | None:
        """The whole of the latest, if it can be read."""
        return self._result if isinstance(self._result, Result) else None

    @property
    def read_error(self) -> str | None:
        return self._result if isinstance(self._result, str) else None


@dataclass(eq=False)
class SuiteHistory:
    name: str
    nights: list[str]
    """Oldest first."""
    series: list[Series] = field(default_factory=list)

    @property
    def finished_at(self) -> float:
        return max(series.latest.finished_at for series in self.series)

    def current(self, family: str) -> list[Series]:
        return [series for series in self.series if series.latest.family == family and not series.has_left]


def sort_history(store: Store, records: Sequence[RunRecord], events: Sequence[AlertEvent]) -> list[SuiteHistory]:
    """The suite that ran last comes first."""
    read, alerts = functools.partial(result_or_error, store), grouped(events, lambda event: event.series)
    suites = []
    for name, runs_of_suite in grouped(records, lambda record: record.suite).items():
        own = list(with_distinct_nights(runs_of_suite))
        by_night = grouped(own, lambda record: record.night)
        suite = SuiteHistory(name, sorted(by_night, key=lambda night: _middle_time(by_night[night])))
        memory = load_memory(store, name, [])
        for key, runs in grouped(own, lambda record: record.series).items():
            has_left = key not in memory.series and 1000 * runs[-1].finished_at < memory.saved_at_ms
            has_left = has_left and runs[-1].night != suite.nights[-1]
            suite.series.append(Series(runs, suite.nights, alerts.get(key, []), has_left, read))
        probes = list(dict.fromkeys(series.latest.probe for series in suite.series))
        suite.series.sort(key=lambda series: probes.index(series.latest.probe))
        suites.append(suite)
    return sorted(suites, key=lambda suite: -suite.finished_at)


def with_distinct_nights(records: Iterable[RunRecord]) -> Iterator[RunRecord]:
    """A label is being used again once a suite's cell comes to it twice. That night is then `Monday (2)`."""
    uses: Counter[str] = Counter()
    seen: dict[str, set[str]] = defaultdict(set)
    for record in records:
        if (name := cell_name(record)) in seen[record.night]:
            uses[record.night] += 1
            seen[record.night].clear()
        seen[record.night].add(name)
        yield replace(record, night=f"{record.night} ({uses[record.night] + 1})") if uses[record.night] else record


def result_or_error(store: Store, record: RunRecord) -> Result | str:
    """A lost file costs only the charts that need it."""
    with contextlib.suppress(StoreError):  # the short way fails where the URI had a password in it
        return read_result(store, record.run_id, record.artifacts)
    try:
        return read_result(store, record.run_id)
    except StoreError as error:
        return str(error)


def _middle_time(records: Sequence[RunRecord]) -> float:
    return sorted(record.finished_at for record in records)[len(records) // 2]
