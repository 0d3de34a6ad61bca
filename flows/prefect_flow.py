"""A night as a Prefect flow, with one task a job."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE

from bitwatch.flows.jobs import run_here
from bitwatch.flows.outcome import Outcome
from bitwatch.flows.runner import run_night
from bitwatch.flows.suite import load_suite
from bitwatch.probes.family import Job, JobOutcome
from bitwatch.probes.result import Result


# A cached result would be a pass for a check that did not run.
@task(name="job", cache_policy=NO_CACHE, persist_result=False, retries=0)
def job_task(work: Callable[[], JobOutcome]) -> JobOutcome:
    done = work()
    for result in done.results:
        level = logging.WARNING if result.exit_code else logging.INFO
        get_run_logger().log(level, "%s: %s. %s", result.cell, result.status, result.reason)
    return done


def _as_task(job: Job[Any], keep: Callable[[Result], None]) -> JobOutcome:
    # Prefect reads a run's name as a format string.
    name = f"{job.spec.name} ({job.pool})".replace("{", "{{").replace("}", "}}")
    return job_task.with_options(task_run_name=name)(lambda: run_here(job, keep))


@flow(name="bitwatch-night", persist_result=False, retries=0)
def night_flow(suite: str, only: list[str], night: str | None, alerts: bool) -> Outcome:
    """Completes whatever the cells' statuses. It takes the suite's path, so that no alert URL becomes a parameter."""
    return run_night(load_suite(Path(suite)), only, night, alerts, _as_task)
