"""What a worker runs on its device: one job, or one search for a cause."""

import contextlib
import os
import platform
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prefect import flow

from bitwatch.flows.fleet.bundle import open_suite, unpacked_folder
from bitwatch.flows.fleet.executor import EXPLAIN_FLOW, JOB_FLOW
from bitwatch.flows.fleet.prefect_api import lease, progress_in_run_log
from bitwatch.flows.jobs import explain_here, run_here
from bitwatch.flows.launch import end_start_up
from bitwatch.flows.prune import prune_after_night
from bitwatch.flows.suite import Suite
from bitwatch.flows.worker import DEVICE_SETTING
from bitwatch.probes.errors import Unavailable
from bitwatch.probes.family import Inquiry, Job
from bitwatch.probes.result import Result
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.retries import with_retries
from bitwatch.probes.runtimes.scratch import remove_abandoned, scratch_folder
from bitwatch.probes.runtimes.time_limit import time_limit
from bitwatch.tracking.alerts.archive import StoredArchive
from bitwatch.tracking.store.client import Store, StoreError
from bitwatch.tracking.store.recorder import recording
from bitwatch.tracking.store.records import Night
from bitwatch.tracking.store.runs import log_cause, read_result


# Prefect's own retries stay off: they would run a mismatch again. Only steps of set-up are retried.
@flow(name=JOB_FLOW, persist_result=False, retries=0)
def job_flow(source: str, job: str, night: dict[str, Any], deadline: float) -> None:
    """Completes if every result is in MLflow, whatever its status."""
    with _job_on_this_device(source, job, deadline) as ready, recording(Night.model_validate(night)) as recorder:

        def keep(result: Result) -> None:
            recorder.keep(result)
            recorder.upload()  # at once, since this worker may not live to finish the job

        def finish() -> None:
            if not recorder.finish():
                raise StoreError(recorder.warnings[-1])

        run_here(ready, keep, StoredArchive(recorder.night))
        with_retries(finish, StoreError)
        if days := open_suite(source).keep_days:
            for warning in prune_after_night(days, recorder.store, None):
                progress(warning)


@flow(name=EXPLAIN_FLOW, persist_result=False, retries=0)
def explain_flow(source: str, job: str, run_id: str, bisect: bool, seconds: float, deadline: float) -> None:
    with _job_on_this_device(source, job, deadline) as ready:
        store = with_retries(Store, StoreError)
        result = read_result(store, run_id)
        result.cause = explain_here(ready, result, Inquiry(bisect=bisect, seconds=seconds))
        with_retries(lambda: log_cause(store, result), StoreError)


@contextlib.contextmanager
def _job_on_this_device(source: str, key: str, deadline: float) -> Iterator[Job[Any]]:
    if (seconds := deadline - time.time()) <= 0:
        raise Unavailable("the deadline had passed when a worker took it.")
    end_start_up()
    # Beside the cached files, so that they can be linked and need not be copied.
    (unpacked := unpacked_folder()).mkdir(parents=True, exist_ok=True)
    remove_abandoned(unpacked)
    with progress_in_run_log(), time_limit(seconds), scratch_folder(unpacked) as folder:
        probe = _job_in(with_retries(lambda: open_suite(source), StoreError), key).spec.name
        suite = with_retries(lambda: open_suite(source, (probe, Path(tempfile.mkdtemp(dir=folder)))), StoreError)
        with lease("device", os.environ.get(DEVICE_SETTING) or platform.node(), max(1, deadline - time.time())):
            yield _job_in(suite, key)


def _job_in(suite: Suite, key: str) -> Job[Any]:
    if job := next((job for job in suite.jobs() if job.key == key), None):
        return job
    raise Unavailable("the suite was changed during the night, and no longer has this job.")
