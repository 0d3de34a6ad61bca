"""A suite's memory in MLflow: a new run with one file each time it is judged, so that a crash leaves the last whole."""

import time

from pydantic import ValidationError

from bitwatch.tracking.alerts.memory import SuiteMemory
from bitwatch.tracking.store.client import WHOLE, Store, StoreError, storable
from bitwatch.tracking.store.records import MEMORY_EXPERIMENT, digest

_FILE, _TAG = "memory.json", "bitwatch.memory_of"


def load_memory(store: Store, suite: str, warnings: list[str]) -> SuiteMemory:
    for run in store.search_named([MEMORY_EXPERIMENT], f"tags.`{_TAG}` = '{digest(suite)}' and {WHOLE}", most=3):
        try:
            return SuiteMemory.model_validate_json(store.read_file(run.info.run_id, _FILE))
        except (StoreError, ValidationError) as error:
            store.all_experiments()  # raises if it is the server that is down, and not the file that is lost
            warnings.append(f"The alerts' memory in run {run.info.run_id} is lost, so an older one is used: {error}")
    return SuiteMemory()


def save_memory(store: Store, suite: str, memory: SuiteMemory) -> None:
    # Runs are found newest first by their start, which must therefore not follow a clock that was set back.
    memory.saved_at_ms = max(memory.saved_at_ms + 1, int(1000 * time.time()))
    experiment = store.experiment(MEMORY_EXPERIMENT)
    with store.failing_clearly():
        run = store.client.create_run(experiment, memory.saved_at_ms, {_TAG: digest(suite)}, storable(suite, 200))
        store.client.log_text(run.info.run_id, memory.model_dump_json(), _FILE)
        store.client.set_terminated(run.info.run_id)
