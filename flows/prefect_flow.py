"""A night as a Prefect flow, with one task a job and one for each search for a cause."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from pydantic import JsonValue

from bitwatch.flows.jobs import LocalExecutor, explain_here, run_here
from bitwatch.flows.night import run_night
from bitwatch.flows.outcome import Outcome
from bitwatch.flows.suite import load_suite
from bitwatch.probes.family import Archive, Inquiry, Job, JobOutcome
from bitwatch.probes.result import Result


# A cached result would be a pass for a check that did not run.
@task(name="job", cache_policy=NO_CACHE, persist_result=False, retries=0)
def job_task(work: Callable[[], JobOutcome]) -> JobOutcome:
    done = work()
    for result in done.results:
        level = logging.WARNING if result.exit_code else logging.INFO
        get_run_logger().log(level, "%s: %s. %s", result.cell, result.status, result.reason)
    return done


@task(name="explain", cache_policy=NO_CACHE, persist_result=False, retries=0)
def explain_task(work: Callable[[], dict[str, JsonValue]]) -> dict[str, JsonValue]:
    return work()


def _run_as_task(job: Job[Any], keep: Callable[[Result], None], archive: Archive) -> JobOutcome:
    named = job_task.with_options(task_run_name=_as_written(f"{job.spec.name} ({job.pool})"))
    return named(lambda: run_here(job, keep, archive))


def _explain_as_task(job: Job[Any], result: Result, inquiry: Inquiry) -> dict[str, JsonValue]:
    named = explain_task.with_options(task_run_name=_as_written(f"explain {result.probe} / {result.cell}"))
    return named(lambda: explain_here(job, result, inquiry))


def _as_written(name: str) -> str:
    """Prefect reads a run's name as a format string."""
    return name.replace("{", "{{").replace("}", "}}")


@flow(name="bitwatch-night", persist_result=False, retries=0)
def night_flow(suite: str, only: list[str], night: str | None, alerts: bool) -> Outcome:
    """Completes whatever the cells' statuses. It takes the suite's path, so that no alert URL becomes a parameter."""
    loaded = load_suite(Path(suite))
    return run_night(loaded, loaded.new_night(night, alerts), only, LocalExecutor(_run_as_task, _explain_as_task))
