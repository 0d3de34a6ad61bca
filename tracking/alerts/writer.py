"""The one writer of alerts: judge what is new under the suite's lock, record the events, and deliver them."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from bitwatch.probes.result import Cause, Result
from bitwatch.tracking.alerts.acceptance import kept_values
from bitwatch.tracking.alerts.events import AlertEvent, Standing
from bitwatch.tracking.alerts.lifecycle import Judge, Tonight
from bitwatch.tracking.alerts.lock import suite_lock
from bitwatch.tracking.alerts.log import AlertLog, LoggedEvent, load_memory, save_memory
from bitwatch.tracking.alerts.notify import Target
from bitwatch.tracking.alerts.rules import FAILURE, SLOWDOWN
from bitwatch.tracking.store.client import Store, StoreError
from bitwatch.tracking.store.records import Night
from bitwatch.tracking.store.runs import has_unjudged, log_result, mark_judged, read_result, unjudged_results

SEARCHES_BEFORE_SENDING = 2
"""A search that is killed every time must not hold its message back for ever."""

Search = tuple[LoggedEvent, Result]


@dataclass(frozen=True)
class Alerting:
    """What a suite asks of its alerts."""

    suite: str
    targets: Sequence[Target]
    explain: Callable[[list[Result]], None]
    """Fills in the causes of results."""
    ignored: Collection[str] = ()


@dataclass
class Raised:
    events: list[AlertEvent] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    all_delivered: bool = True


def raise_alerts(store: Store, alerting: Alerting, tonight: Tonight | None) -> Raised:
    """Judges tonight's results, and before them any that reached the store late or whose run was killed."""
    with suite_lock(store, alerting.suite):
        return _Writer(store, alerting).run(tonight)


def waive(store: Store, tonight: Tonight) -> None:
    """For a run that stays out of the series: note what is gone, accepted or muted there, and change none of it."""
    night = tonight.night
    standing = Standing(logged.event for logged in AlertLog(store).read(night.suite))
    judge = Judge(standing, load_memory(store, night.suite, []), kept=functools.partial(kept_values, store))
    _add_gone_cells(store, judge, tonight)
    for result in tonight.results:
        result.waived = judge.waivers(night, result)


def has_work_waiting(store: Store, suite: str) -> bool:
    """Whether a run that was cut short has left a result to judge or a message to send."""
    return has_unjudged(store, suite) or any(logged.pending for logged in AlertLog(store).read(suite))


def _add_gone_cells(store: Store, judge: Judge, tonight: Tonight) -> list[str]:
    """Gives their runs."""
    gone = judge.gone(tonight)
    tonight.results.extend(gone)
    for result in gone:
        log_result(store, tonight.night, result, None, again=False)
    return [str(result.run_id) for result in gone]


class _Writer:
    """The order of its writes is what makes a crash safe: events, memory, marks, causes, messages."""

    def __init__(self, store: Store, alerting: Alerting) -> None:
        self._store, self._alerting, self._log, self._raised = store, alerting, AlertLog(store), Raised()
        self._history = self._log.read(alerting.suite)
        self._standing = Standing(logged.event for logged in self._history)
        self._memory = load_memory(store, alerting.suite, self._raised.warnings)
        kept = functools.lru_cache(4)(functools.partial(kept_values, store))
        self._judge = Judge(self._standing, self._memory, alerting.ignored, kept)
        self._to_explain: list[Search] = []

    def run(self, tonight: Tonight | None) -> Raised:
        cut_short = [logged for logged in self._history if logged.searches]
        self._judge_all(tonight)
        again = [search for logged in cut_short if (search := self._taken_up(logged, tonight))]
        self._find_causes([search for search in again if search[0].searches < SEARCHES_BEFORE_SENDING])
        failures = _deliver(self._log, [logged for logged in self._history if logged.pending], self._alerting.targets)
        self._raised.warnings += failures
        self._raised.all_delivered = not failures
        self._find_causes([search for search in again if search[0].searches >= SEARCHES_BEFORE_SENDING])
        if tonight:
            for result in tonight.results:
                result.waived = self._judge.waivers(tonight.night, result)
        return self._raised

    def _judge_all(self, tonight: Tonight | None) -> None:
        store, suite, judge = self._store, self._alerting.suite, self._judge
        own = {result.id for result in tonight.results} if tonight else set()
        marked, late = unjudged_results(store, suite, own, self._raised.warnings)
        for night, result in self._not_yet_told(late):
            self._record(list(judge.judge(night, result, late=True)), result)
        if tonight:
            marked += _add_gone_cells(store, judge, tonight)
            for result in tonight.results:
                self._record(list(judge.judge(tonight.night, result)), result)
            self._record(list(judge.close_night(tonight.night, tonight.results, tonight.unlisted_probes)), None)
            judge.note_probes(tonight)
        if tonight or late:
            save_memory(store, suite, self._memory)
        mark_judged(store, marked)

    def _not_yet_told(self, late: Sequence[tuple[Night, Result]]) -> list[tuple[Night, Result]]:
        """A run that was killed may have recorded events and lost its memory of them.

        Judged again, a result from before its series' last event would undo that event.
        """
        told = {logged.event.result_id for logged in self._history}
        last = {night.series_of(result): at for at, (night, result) in enumerate(late) if result.id in told}
        return [
            (night, result) for at, (night, result) in enumerate(late) if at >= last.get(night.series_of(result), 0)
        ]

    def _record(self, events: Sequence[AlertEvent], result: Result | None) -> None:
        for event in events:
            # Recorded before it is sent: a crash in between repeats a message, and never loses one.
            silent = event.event == "retired" or self._standing.alerts[event.id].is_muted
            has_cause = result and (event.topic == FAILURE or (event.kind == SLOWDOWN and result.slower))
            searches = int(bool(has_cause) and event.event in ("opened", "worsened"))
            number = self._history[-1].number + 1 if self._history else 0
            logged = self._log.append(event, number, bool(self._alerting.targets) and not silent, searches)
            self._history.append(logged)
            self._raised.events.append(event)
            if result and searches:
                self._to_explain.append((logged, result))

    def _taken_up(self, logged: LoggedEvent, tonight: Tonight | None) -> Search | None:
        """On tonight's result if there is one, since the search runs on the files as they are now."""
        event, alert = logged.event, self._standing.alerts.get(logged.event.id)
        if alert is None or alert.closed or alert.news is not event:
            return None
        by_series = {tonight.night.series_of(each): each for each in tonight.results} if tonight else {}
        try:
            result = by_series.get(event.series) or read_result(self._store, str(event.run_id))
        except StoreError:  # its run has been deleted
            return None
        return (logged, result) if (result.status.fails if event.topic == FAILURE else result.slower) else None

    def _find_causes(self, again: Sequence[Search]) -> None:
        """Of the events that have been recorded since the last call, and of those that are searched `again`."""
        for logged, result in again:
            self._log.note_search(logged, logged.searches + 1)
            self._to_explain.append((replace(logged, searches=logged.searches + 1), result))
        suspects, self._judge.may_have_new_cause = self._judge.may_have_new_cause, []
        results = [*(result for _, result in self._to_explain), *(result for _, _, result in suspects)]
        if results:
            self._alerting.explain(list({result.id: result for result in results}.values()))
        for alert, night, result in suspects:
            if event := self._judge.on_new_cause(alert, night, result):
                self._record([event], result)
        for logged, result in self._to_explain:
            if result.cause:
                event = logged.event
                event.cause, event.cause_key = result.cause_in_words, result.cause_key
                event.explained_in = None if result.run_id == event.run_id else result.run_id
            self._log.note_search(logged, logged.searches if Cause.read(result.cause).cut_short else 0)
        self._to_explain = []


def _deliver(log: AlertLog, waiting: Sequence[LoggedEvent], targets: Sequence[Target]) -> list[str]:
    """One message to each target, with all that it has yet to get. Returns a warning for each that failed."""
    sent_to = {logged.entry_id: logged.sent_to for logged in waiting}
    warnings = []

    def note(logged: LoggedEvent) -> None:
        logged.event.undelivered = any(target.key not in sent_to[logged.entry_id] for target in targets)
        log.note_delivery(logged, sent_to[logged.entry_id], logged.event.undelivered)

    for target in targets:
        missed = [logged for logged in waiting if target.key not in logged.sent_to]
        if missed and (trouble := target.send([logged.event for logged in missed])):
            warnings.append(f"The alert message to {target.name} was not delivered: {trouble}. It will be sent again.")
            continue
        for logged in missed:  # at once, since the next target may take a minute
            sent_to[logged.entry_id] |= {target.key}
            note(logged)
    for logged in waiting:
        if sent_to[logged.entry_id] == logged.sent_to:  # its last target may have left the suite
            note(logged)
    return warnings
