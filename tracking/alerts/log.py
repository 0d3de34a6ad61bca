"""Alert state in MLflow: one run an event, only ever appended, in an experiment apart from the results."""

import json
from dataclasses import dataclass

from mlflow.entities import Run

from bitwatch.probes.result import FORMAT
from bitwatch.tracking.alerts.events import AlertEvent
from bitwatch.tracking.store.client import Store, storable
from bitwatch.tracking.store.records import ALERTS_EXPERIMENT, digest
from bitwatch.tracking.store.runs import MAX_RUN_NAME_LENGTH

_PREFIX = "bitwatch.alert."
_LISTS = ("changes", "cause")


@dataclass(frozen=True)
class LoggedEvent:
    event: AlertEvent
    number: int
    """Its place among the suite's events, which does not depend on any clock."""
    entry_id: str
    pending: bool
    """Whether any target has yet to get it."""
    sent_to: frozenset[str] = frozenset()
    """The keys of the targets that have."""


class AlertLog:
    def __init__(self, store: Store) -> None:
        self._store = store

    def read(self, suite: str | None = None) -> list[LoggedEvent]:
        """One suite's events, or all, oldest first."""
        condition = f"tags.`{_PREFIX}suite_key` = '{digest(suite)}'" if suite else f"tags.`{_PREFIX}id` != ''"
        runs = self._store.search_named([ALERTS_EXPERIMENT], condition)
        # People append without the lock, so two events can share a number. The search gives the later one first.
        return sorted(map(_logged, reversed(runs)), key=lambda logged: logged.number)

    def append(self, event: AlertEvent, number: int, pending: bool) -> LoggedEvent:
        fields = event.model_dump(mode="json", exclude_none=True, exclude={"undelivered", "page"}) | {
            **{key: "\n".join(getattr(event, key)) for key in _LISTS},
            "format": FORMAT,
            "number": number,
            "suite_key": digest(event.suite),
            "delivery": _delivery(frozenset(), pending),
        }
        tags = {_PREFIX + key: storable(str(value)) for key, value in fields.items()}
        name = storable(f"{event.event} {event.kind}: {event.probe} / {event.cell}", MAX_RUN_NAME_LENGTH)
        experiment = self._store.experiment(ALERTS_EXPERIMENT)
        with self._store.failing_clearly():
            # The whole event goes in with the run's creation, which is one transaction.
            entry_id = self._store.client.create_run(experiment, tags=tags, run_name=name).info.run_id
            self._store.client.set_terminated(entry_id)
        return LoggedEvent(event, number, entry_id, pending)

    def note_cause(self, logged: LoggedEvent) -> None:
        with self._store.failing_clearly():
            self._store.client.set_tag(logged.entry_id, f"{_PREFIX}cause", storable("\n".join(logged.event.cause)))
            if logged.event.cause_key:
                self._store.client.set_tag(logged.entry_id, f"{_PREFIX}cause_key", storable(logged.event.cause_key))

    def note_delivery(self, logged: LoggedEvent, sent_to: frozenset[str], pending: bool) -> None:
        with self._store.failing_clearly():
            self._store.client.set_tag(logged.entry_id, f"{_PREFIX}delivery", _delivery(sent_to, pending))


def _delivery(sent_to: frozenset[str], pending: bool) -> str:
    return json.dumps({"pending": pending, "sent_to": sorted(sent_to)})


def _logged(run: Run) -> LoggedEvent:
    fields = {key.removeprefix(_PREFIX): value for key, value in run.data.tags.items()}
    event = AlertEvent.model_validate(fields | {key: fields.get(key, "").splitlines() for key in _LISTS})
    delivery = json.loads(fields["delivery"])
    event.undelivered = delivery["pending"]
    return LoggedEvent(
        event, int(fields["number"]), run.info.run_id, delivery["pending"], frozenset(delivery["sent_to"])
    )
