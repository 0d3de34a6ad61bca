"""Alert state in MLflow, in experiments apart from the results: the events, and each suite's memory."""

import json
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from mlflow.entities import Run
from pydantic import ValidationError

from bitwatch.probes.result import FORMAT
from bitwatch.tracking.alerts.events import AlertEvent
from bitwatch.tracking.alerts.memory import SuiteMemory
from bitwatch.tracking.alerts.rules import FAILURE
from bitwatch.tracking.store.client import WHOLE, Store, StoreError, storable
from bitwatch.tracking.store.records import ALERTS_EXPERIMENT, MEMORY_EXPERIMENT, digest

_PREFIX = "bitwatch.alert."
_LISTS = ("changes", "cause")
MEMORIES_KEPT = 3
_MEMORY_FILE, _MEMORY_TAG = "memory.json", "bitwatch.memory_of"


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
    searches: int = 0
    """How many searches for its cause have begun, as long as none has ended."""


class AlertLog:
    """One run an event, only ever appended."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def read(self, suite: str | None = None) -> list[LoggedEvent]:
        """One suite's events, or all, oldest first."""
        condition = f"tags.`{_PREFIX}suite_key` = '{digest(suite)}'" if suite else f"tags.`{_PREFIX}id` != ''"
        runs = self._store.search_named([ALERTS_EXPERIMENT], condition)
        # People append without the lock, so two events can share a number. The search gives the later one first.
        return sorted(map(_logged, reversed(runs)), key=lambda logged: logged.number)

    def append(self, event: AlertEvent, number: int, pending: bool, searches: int = 0) -> LoggedEvent:
        fields = event.model_dump(mode="json", exclude_none=True, exclude={"undelivered", "page"}) | {
            **{key: "\n".join(getattr(event, key)) for key in _LISTS},
            "format": FORMAT,
            "number": number,
            "searches": searches,
            "suite_key": digest(event.suite),
            "delivery": _delivery(frozenset(), pending),
        }
        tags = {_PREFIX + key: storable(str(value)) for key, value in fields.items()}
        name = f"{event.event} {event.kind}: {event.probe} / {event.cell}"
        # The whole event goes in with the run's creation, which is one transaction.
        with self._store.new_run(ALERTS_EXPERIMENT, name, tags) as entry_id:
            return LoggedEvent(event, number, entry_id, pending, searches=searches)

    def note_search(self, logged: LoggedEvent, searches: int) -> None:
        event = logged.event
        tags = {"cause": "\n".join(event.cause), "cause_key": event.cause_key, "explained_in": event.explained_in}
        tags["searches"] = str(searches)
        self._store.set_tags(logged.entry_id, {_PREFIX + key: value for key, value in tags.items() if value})

    def note_delivery(self, logged: LoggedEvent, sent_to: frozenset[str], pending: bool) -> None:
        self._store.set_tags(logged.entry_id, {f"{_PREFIX}delivery": _delivery(sent_to, pending)})


def _delivery(sent_to: frozenset[str], pending: bool) -> str:
    return json.dumps({"pending": pending, "sent_to": sorted(sent_to)})


def _logged(run: Run) -> LoggedEvent:
    fields = {key.removeprefix(_PREFIX): value for key, value in run.data.tags.items()}
    event = AlertEvent.model_validate(fields | {key: fields.get(key, "").splitlines() for key in _LISTS})
    delivery = json.loads(fields["delivery"])
    event.undelivered = delivery["pending"]
    # Release 0.1.0 recorded neither of these.
    if event.by and not event.decided_at:
        event.decided_at = datetime.fromtimestamp(run.info.start_time // 1000, UTC)
    searches = int(fields.get("searches", event.topic == FAILURE and not event.cause))
    sent_to = frozenset(delivery["sent_to"])
    return LoggedEvent(event, int(fields["number"]), run.info.run_id, delivery["pending"], sent_to, searches)


def memory_runs(store: Store, suite: str, most: int | None = None) -> list[Run]:
    return store.search_named([MEMORY_EXPERIMENT], f"tags.`{_MEMORY_TAG}` = '{digest(suite)}' and {WHOLE}", most)


def load_memory(store: Store, suite: str, warnings: list[str]) -> SuiteMemory:
    for run in memory_runs(store, suite, MEMORIES_KEPT):
        try:
            return SuiteMemory.model_validate_json(
                store.read_file(run.info.run_id, _MEMORY_FILE, run.info.artifact_uri)
            )
        except (StoreError, ValidationError) as error:
            store.all_experiments()  # raises if it is the server that is down, and not the file that is lost
            warnings.append(f"The alerts' memory in run {run.info.run_id} is lost, so an older one is used: {error}")
    return SuiteMemory()


def save_memory(store: Store, suite: str, memory: SuiteMemory) -> None:
    """A new run each time, so that a crash leaves the last one whole."""
    # Runs are found newest first by their start, which must therefore not follow a clock that was set back.
    memory.saved_at_ms = max(memory.saved_at_ms + 1, int(1000 * time.time()))
    with store.new_run(MEMORY_EXPERIMENT, suite, {_MEMORY_TAG: digest(suite)}, memory.saved_at_ms) as run_id:
        store.client.log_text(run_id, memory.model_dump_json(), _MEMORY_FILE)
