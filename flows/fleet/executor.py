"""Sending a night's jobs to their pools, and gathering what the workers store in MLflow."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

import httpx
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterTags
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import PrefectException
from prefect.states import Cancelled, Crashed, Scheduled
from pydantic import JsonValue

from bitwatch.flows.fleet.prefect_api import prefect_name, workers_online
from bitwatch.probes.errors import one_line
from bitwatch.probes.family import Inquiry, Job, JobOutcome, family_named
from bitwatch.probes.result import Result
from bitwatch.probes.runtimes.progress import progress
from bitwatch.tracking.store.client import Store, StoreError
from bitwatch.tracking.store.recorder import Recorder
from bitwatch.tracking.store.records import Night, digest
from bitwatch.tracking.store.runs import read_result, results_of_job

JOB_FLOW, EXPLAIN_FLOW, FOLLOW_UP_FLOW = "bitwatch-job", "bitwatch-explain", "bitwatch-follow-up"
Value = TypeVar("Value")
POLL_SECONDS = 2
GRACE_SECONDS = 15
"""After the deadline, for a live worker to store what it has."""
PICK_UP_SECONDS = 120
_PREFECT_ERRORS = (PrefectException, httpx.HTTPError, OSError)


def start_flow(deployment: str, parameters: dict[str, Any], key: str, name: str, at: float | None = None) -> FlowRun:
    """Starting one `key` twice gives one run."""
    with get_client(sync_client=True) as client:
        return client.create_flow_run_from_deployment(
            client.read_deployment_by_name(deployment).id,
            parameters=parameters,
            state=Scheduled(scheduled_time=datetime.fromtimestamp(at or time.time(), UTC)),
            name=one_line(name, 200),
            tags=[key],
            idempotency_key=key,
        )


def _find_run(key: str) -> FlowRun | None:
    with get_client(sync_client=True) as client:
        runs = client.read_flow_runs(flow_run_filter=FlowRunFilter(tags=FlowRunFilterTags(all_=[key])))
    return runs[0] if runs else None


class FleetExecutor:
    """Until a deadline, it waits out a Prefect or an MLflow that is down."""

    def __init__(self, source: str, when_stalled: Callable[[], object] = lambda: None) -> None:
        """`when_stalled` is called again and again while the night waits for a pool that has no worker."""
        self._source, self._when_stalled = source, when_stalled

    def run(self, jobs: Sequence[Job[Any]], recorder: Recorder, deadline: float) -> Iterator[JobOutcome]:
        night = recorder.night
        for job in jobs:
            parameters = {"source": self._source, "job": job.key, "night": night.model_dump(), "deadline": deadline}
            self._start(JOB_FLOW, job, parameters, _key(night, job), f"{job.spec.name} ({night.label})", deadline)
        return self.gather(jobs, recorder, deadline)

    def gather(self, jobs: Sequence[Job[Any]], recorder: Recorder, deadline: float) -> Iterator[JobOutcome]:
        night = recorder.night
        for job in jobs:
            trouble = _wait(_key(night, job), job.pool, deadline, self._when_stalled)
            try:
                results = _until(deadline, functools.partial(_stored, recorder, job))
            except StoreError as error:
                results, trouble = [], f"Its results could not be read by the night's deadline: {error}"
            if not results and not trouble:
                trouble = (
                    "Its worker finished, but stored nothing here. Give every worker the same MLFLOW_TRACKING_URI."
                )
            for result in job.stand_ins(results, trouble) if trouble else []:
                # If the night is gathered again, they must be the same results.
                result.id, result.finished_at = digest(night.id, job.key, result.cell), night.started_at
                recorder.keep(result)
                results.append(result)
            for result in results:
                progress(f"{result.probe} / {result.cell}: {result.status}")
            complete = not trouble and not any(result.job_stopped for result in results)
            yield JobOutcome(results, family_named(job.spec.family).summarize(results), complete)

    def explain(self, job: Job[Any], result: Result, inquiry: Inquiry) -> dict[str, JsonValue]:
        deadline, key = time.time() + inquiry.seconds + PICK_UP_SECONDS, f"bitwatch-explain-{result.id}"
        parameters = {"source": self._source, "job": job.key, "run_id": result.run_id, "deadline": deadline}
        parameters |= {"bisect": inquiry.bisect, "seconds": inquiry.seconds}
        self._start(EXPLAIN_FLOW, job, parameters, key, f"{result.probe} / {result.cell}", deadline)
        try:
            trouble = _wait(key, job.pool, deadline)
            cause = read_result(Store(), str(result.run_id)).cause
        except StoreError as error:
            trouble, cause = str(error), {}
        if trouble and not cause:
            return {"summary": [f"The search for the cause did not finish. {trouble}"], "cut_short": True}
        return cause

    def _start(
        self, flow: str, job: Job[Any], parameters: dict[str, Any], key: str, name: str, deadline: float
    ) -> None:
        with contextlib.suppress(*_PREFECT_ERRORS):  # waiting for it then says that it never began
            _until(deadline, lambda: start_flow(f"{flow}/{prefect_name(job.pool)}", parameters, key, name))


def _key(night: Night, job: Job[Any]) -> str:
    return f"bitwatch-job-{digest(night.id, job.key)}"


def _stored(recorder: Recorder, job: Job[Any]) -> list[Result]:
    return results_of_job(recorder.store, recorder.night, job.key)


def _until(deadline: float, step: Callable[[], Value]) -> Value:
    while time.time() < deadline:
        with contextlib.suppress(StoreError, *_PREFECT_ERRORS):
            return step()
        time.sleep(POLL_SECONDS)
    return step()


def _wait(key: str, pool: str, deadline: float, when_stalled: Callable[[], object] | None = None) -> str | None:
    """Returns what went wrong, if anything did. Prefect would leave a run Late or Running for ever."""
    next_look = time.time() + PICK_UP_SECONDS
    try:
        while (run := _until(deadline, lambda: _find_run(key))) and run.state and not run.state.is_final():
            never_taken = run.state.is_scheduled()
            if time.time() > deadline + (0 if never_taken else GRACE_SECONDS):
                trouble = (
                    f'No worker of the pool "{pool}" took it by the deadline. Start one: bitwatch worker --pool {pool}'
                    if never_taken
                    else f'A worker of the pool "{pool}" took it, and was killed or too slow for the deadline.'
                )
                with contextlib.suppress(*_PREFECT_ERRORS), get_client(sync_client=True) as client:
                    state = Cancelled if never_taken else Crashed
                    client.set_flow_run_state(run.id, state(message=trouble), force=True)
                return trouble
            if when_stalled and time.time() > next_look:
                next_look = time.time() + PICK_UP_SECONDS
                with contextlib.suppress(*_PREFECT_ERRORS):
                    if not workers_online(pool):
                        when_stalled()
            time.sleep(POLL_SECONDS)
    except _PREFECT_ERRORS as error:
        return f"Prefect could not be asked about it by the deadline: {type(error).__name__}."
    if run is None or run.state is None:
        return f'It was never sent to the pool "{pool}". Deploy the suite again.'
    if run.state.is_completed():
        return None
    return f'Its job in the pool "{pool}" ended as {run.state.name}: {one_line(run.state.message, 500)}'
