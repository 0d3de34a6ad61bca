"""The store's runs, sorted into suites, nights and series for the pages to draw."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from bitwatch.dashboards.theme import MISSING, STYLES, state_of
from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.result import TOO_MUCH_MEMORY, Result, Status
from bitwatch.tracking.alerts.events import Alert, AlertEvent, Standing
from bitwatch.tracking.alerts.facts import hardware_of
from bitwatch.tracking.alerts.log import load_memory
from bitwatch.tracking.alerts.rules import FAILURE, SLOWDOWN, UNVERIFIED
from bitwatch.tracking.store.client import Store, StoreError
from bitwatch.tracking.store.records import RunRecord, series_page, short_cell
from bitwatch.tracking.store.runs import read_result


def cell_name(record: RunRecord) -> str:
    return f"{record.probe} / {short_cell(record.cell)}" + ("" if record.pool == "cpu" else f" ({record.pool})")


@dataclass(eq=False)
class Series:
    records: list[RunRecord]
    """Oldest first."""
    nights: Sequence[str]
    """Its suite's."""
    events: Sequence[AlertEvent]
    has_left: bool
    """It is no longer in its suite, so no night misses it."""
    is_judged: bool
    """Alerts have seen its latest result."""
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
    def alerts(self) -> list[Alert]:
        """All that it has had, oldest first."""
        return list(Standing(self.events).alerts.values())

    @property
    def standing_alerts(self) -> list[Alert]:
        return [alert for alert in self.alerts if not alert.closed]

    @property
    def open_alerts(self) -> list[Alert]:
        return [alert for alert in self.alerts if alert.is_open]

    @functools.cached_property
    def problems(self) -> list[str]:
        """The states in which its latest night fails the exit code, less those that are accepted."""
        if self.has_left or self.state == MISSING:
            return [] if self.has_left else [MISSING]
        record, found = self.latest, {}
        if record.status.fails:
            found[record.status.value] = {FAILURE}
        if record.too_slow:
            found["too slow"] = {f"{SLOWDOWN}:{hardware_of(record.facts)}"}
        if record.memory_over_limit:
            found[TOO_MUCH_MEMORY] = set(self.result.memory_over_limit if self.result else [TOO_MUCH_MEMORY])
        if record.status is Status.UNVERIFIED or record.speed_unverified:
            found[UNVERIFIED] = {UNVERIFIED}
        accepted = {alert.news.topic for alert in self.standing_alerts if alert.acceptance and self.is_judged}
        return [state for state, topics in found.items() if not topics <= accepted]

    @property
    def is_accepted(self) -> bool:
        return STYLES[self.state].is_problem and not self.problems and not self.has_left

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
            is_judged = key in memory.series and runs[-1].result_id in memory.series[key].judged
            suite.series.append(Series(runs, suite.nights, alerts.get(key, []), has_left, is_judged, read))
        probes = list(dict.fromkeys(series.latest.probe for series in suite.series))
        suite.series.sort(key=lambda series: probes.index(series.latest.probe))
        suites.append(suite)
    return sorted(suites, key=lambda suite: -suite.finished_at)


def with_distinct_nights(records: Iterable[RunRecord]) -> Iterator[RunRecord]:
    """A label is being used again once a suite's cell comes to it twice. That night is then `Monday (2)`."""
    uses: Counter[str] = Counter()
    seen: dict[str, set[tuple[str, str, str]]] = defaultdict(set)
    for record in records:
        if (name := (record.probe, record.cell, record.pool)) in seen[record.night]:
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
