"""The one writer of alerts: judge what is new under the suite's lock, record the events, and deliver them."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from filelock import FileLock

from bitwatch.probes.result import Result
from bitwatch.probes.runtimes.host_lock import host_lock
from bitwatch.probes.runtimes.settings import home_folder
from bitwatch.tracking.alerts.events import AlertEvent, Standing
from bitwatch.tracking.alerts.lifecycle import Judge
from bitwatch.tracking.alerts.log import AlertLog, LoggedEvent, load_memory, save_memory
from bitwatch.tracking.alerts.notify import Target
from bitwatch.tracking.alerts.rules import FAILURE, SLOWDOWN
from bitwatch.tracking.store.client import Store, is_server, store_key
from bitwatch.tracking.store.records import Night, digest
from bitwatch.tracking.store.runs import mark_judged, unjudged_results


@dataclass(frozen=True)
class Alerting:
    """What a suite asks of its alerts."""

    suite: str
    targets: Sequence[Target]
    explain: Callable[[list[Result]], None]
    """Fills in the causes of results."""
    ignored: Collection[str] = ()


@dataclass(frozen=True)
class Tonight:
    night: Night
    results: Sequence[Result]
    unlisted_probes: Collection[str]


@dataclass
class Raised:
    events: list[AlertEvent] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    all_delivered: bool = True


def raise_alerts(store: Store, alerting: Alerting, tonight: Tonight | None) -> Raised:
    """Judges tonight's results, and before them any that reached the store late or whose run was killed."""
    with _lock(store, alerting.suite):
        return _Writer(store, alerting).run(tonight)


def waive(store: Store, night: Night, results: Sequence[Result]) -> None:
    """For a run that stays out of the series: note what is accepted or muted there, and write nothing."""
    if failing := [result for result in results if result.exit_code]:
        standing = Standing(logged.event for logged in AlertLog(store).read(night.suite))
        judge = Judge(standing, load_memory(store, night.suite, []))
        for result in failing:
            result.waived = judge.waivers(night, result)


def _lock(store: Store, suite: str) -> contextlib.AbstractContextManager[object]:
    if is_server(store.uri):  # runs that share a server need not share a home
        return host_lock(f"alerts-{digest(store_key(), suite)}", "judging alerts")
    return FileLock(home_folder() / f"alerts-{digest(suite)}.lock")


class _Writer:
    """The order of its writes is what makes a crash safe: events, memory, marks, causes, messages."""

    def __init__(self, store: Store, alerting: Alerting) -> None:
        self._store, self._alerting, self._log, self._raised = store, alerting, AlertLog(store), Raised()
        self._history = self._log.read(alerting.suite)
        self._standing = Standing(logged.event for logged in self._history)
        self._memory = load_memory(store, alerting.suite, self._raised.warnings)
        self._judge = Judge(self._standing, self._memory, alerting.ignored)
        self._to_explain: list[tuple[LoggedEvent, Result]] = []

    def run(self, tonight: Tonight | None) -> Raised:
        store, suite, judge = self._store, self._alerting.suite, self._judge
        own = {result.id: result for result in tonight.results} if tonight else {}
        marked, late = unjudged_results(store, suite, own.keys(), self._raised.warnings)
        for night, result in late:
            self._record(list(judge.judge(night, result, late=True)), result)
        if tonight:
            for result in tonight.results:
                self._record(list(judge.judge(tonight.night, result)), result)
            self._record(list(judge.close_night(tonight.night, tonight.results, tonight.unlisted_probes)), None)
        if tonight or late:
            save_memory(store, suite, self._memory)
        mark_judged(store, marked)

        self._find_causes()
        if tonight:
            for result in tonight.results:
                result.waived = judge.waivers(tonight.night, result)
        waiting = [logged for logged in self._history if logged.pending]
        failures = _deliver(self._log, waiting, self._alerting.targets)
        self._raised.warnings += failures
        self._raised.all_delivered = not failures
        return self._raised

    def _record(self, events: Sequence[AlertEvent], result: Result | None) -> None:
        for event in events:
            # Recorded before it is sent: a crash in between repeats a message, and never loses one.
            silent = event.event == "retired" or self._standing.alerts[event.id].is_muted
            number = self._history[-1].number + 1 if self._history else 0
            logged = self._log.append(event, number, pending=bool(self._alerting.targets) and not silent)
            self._history.append(logged)
            self._raised.events.append(event)
            has_cause = result and (event.topic == FAILURE or (event.kind == SLOWDOWN and result.slower))
            if result and has_cause and event.event in ("opened", "worsened"):
                self._to_explain.append((logged, result))

    def _find_causes(self) -> None:
        suspects = self._judge.may_have_new_cause
        results = [*(result for _, result in self._to_explain), *(result for _, _, result in suspects)]
        self._alerting.explain(list({result.id: result for result in results}.values()))
        for alert, night, result in suspects:
            if event := self._judge.on_new_cause(alert, night, result):
                self._record([event], result)
        for logged, result in self._to_explain:
            if result.cause:
                logged.event.cause, logged.event.cause_key = result.cause_in_words, result.cause_key
                self._log.note_cause(logged)


def _deliver(log: AlertLog, waiting: Sequence[LoggedEvent], targets: Sequence[Target]) -> list[str]:
    """One message to each target, with all that it has yet to get. Returns a warning for each that failed."""
    sent_to = {logged.entry_id: logged.sent_to for logged in waiting}
    warnings = []
    for target in targets:
        missed = [logged for logged in waiting if target.key not in logged.sent_to]
        if missed and (trouble := target.send([logged.event for logged in missed])):
            warnings.append(f"The alert message to {target.name} was not delivered: {trouble}. It will be sent again.")
        else:
            sent_to |= {logged.entry_id: sent_to[logged.entry_id] | {target.key} for logged in missed}
    for logged in waiting:
        logged.event.undelivered = any(target.key not in sent_to[logged.entry_id] for target in targets)
        log.note_delivery(logged, sent_to[logged.entry_id], logged.event.undelivered)
    return warnings
