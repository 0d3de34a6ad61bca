"""The one writer of alerts: judge a night under the suite's lock, record the events, and deliver them."""

from collections.abc import Callable, Collection, Sequence

from filelock import FileLock

from bitwatch.probes.result import Result
from bitwatch.probes.settings import home_folder
from bitwatch.tracking.alert_log import AlertLog, LoggedEvent
from bitwatch.tracking.alerts import SLOWDOWN, AlertEvent, changed_facts, judge_night, still_open
from bitwatch.tracking.notify import Target
from bitwatch.tracking.records import Night, digest
from bitwatch.tracking.runs import find_record, last_good
from bitwatch.tracking.store import Store, storable, store_exists


def raise_alerts(
    store: Store,
    night: Night,
    results: Sequence[Result],
    unlisted_probes: Collection[str],
    targets: Sequence[Target],
    explain: Callable[[list[Result]], None],
) -> tuple[list[AlertEvent], list[str]]:
    """Returns the night's events, and a warning for each target that could not be reached.

    `explain` gets the results that opened an alert, and fills in their causes.
    """
    log = AlertLog(store)
    by_series = {night.series_of(result): result for result in results}
    with FileLock(home_folder() / f"alerts-{digest(night.suite)}.lock"):
        history = log.read(night.suite)
        open_alerts = {alert.id: alert for alert in still_open(logged.event for logged in history)}
        events = list(judge_night(night, results, list(open_alerts.values()), unlisted_probes))
        for event in events:
            if event.event != "retired":
                _add_changes(store, event, open_alerts.get(event.id), by_series[event.series])
            # Recorded before it is sent: a crash in between repeats a message, and never loses one.
            pending = bool(targets) and event.event != "retired"
            history.append(log.append(event, history[-1].number + 1 if history else 0, pending))
        # Recorded before it is explained, too: a search that is cut off costs the cause, and never the alert.
        opened = [logged for logged in history[len(history) - len(events) :] if logged.event.event == "opened"]
        explain(list({logged.event.series: by_series[logged.event.series] for logged in opened}.values()))
        for logged in opened:
            logged.event.cause = by_series[logged.event.series].cause_in_words
            log.note_cause(logged)
        return events, _deliver(log, [logged for logged in history if logged.pending], targets)


def _add_changes(store: Store, event: AlertEvent, opening: AlertEvent | None, result: Result) -> None:
    if opening is None:
        earlier = last_good(store, event.suite, event.series, for_speed=event.kind == SLOWDOWN)
    else:
        earlier = find_record(store, event.suite, opening.run_id) if opening.run_id else None
    if earlier:
        event.since = earlier.night
        event.changes = changed_facts(earlier.facts, {key: storable(value) for key, value in result.facts.items()})


def _deliver(log: AlertLog, waiting: Sequence[LoggedEvent], targets: Sequence[Target]) -> list[str]:
    """One message to each target, with tonight's events and any that it missed before."""
    if not waiting or not targets:
        return []
    reached, warnings = set(), []
    for target in targets:
        events = [logged.event for logged in waiting if target.key not in logged.sent_to]
        if events and target.send(events):
            reached.add(target.key)
        elif events:
            warnings.append(f"The alert message to {target.name} was not delivered. The next run sends it again.")
    for logged in waiting:
        sent_to = logged.sent_to | reached
        log.note_delivery(logged, sent_to, pending=any(target.key not in sent_to for target in targets))
    return warnings


def list_alerts() -> list[AlertEvent]:
    """The open alerts of every suite, each as the event that opened it."""
    return still_open(logged.event for logged in AlertLog(Store()).read()) if store_exists() else []
