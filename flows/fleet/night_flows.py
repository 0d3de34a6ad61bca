"""The scheduled night, and the follow-up that ends it if its own worker could not."""

import contextlib
import math
import time
from typing import Any
from uuid import UUID

from prefect import flow
from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run

from bitwatch.dashboards.report import write_report
from bitwatch.flows.fleet.bundle import PREFIX, open_suite
from bitwatch.flows.fleet.executor import FOLLOW_UP_FLOW, GRACE_SECONDS, FleetExecutor, start_flow
from bitwatch.flows.fleet.prefect_api import NIGHTS, progress_in_run_log, with_alert_urls
from bitwatch.flows.night import deadline_of, judge_alerts, run_night
from bitwatch.flows.suite import Suite
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.retries import with_retries
from bitwatch.probes.runtimes.settings import number_setting
from bitwatch.tracking.alerts.messages import entries
from bitwatch.tracking.store.client import StoreError
from bitwatch.tracking.store.recorder import recording
from bitwatch.tracking.store.records import Night, digest

NIGHT_FLOW = "bitwatch-night"
LEAST_MINUTES_LATE = 10
RETRY_SETTING = "BITWATCH_RETRY_SECONDS"


@flow(name=NIGHT_FLOW, persist_result=False, retries=0)
def scheduled_night(source: str) -> None:
    """Completes whatever the cells' statuses."""
    with progress_in_run_log():
        suite = _with_its_urls(source)
        minutes_late = (time.time() - flow_run.get_scheduled_start_time().timestamp()) / 60
        if minutes_late > max(suite.deadline_minutes, LEAST_MINUTES_LATE):
            # After an outage, every missed night would otherwise run at once.
            progress("This night is skipped: no worker was there to start it before its deadline.")
            return
        night = Night(suite=suite.name)
        # Booked before any work, since this process may be killed at any point.
        after_deadline = deadline_of(suite, night) + 2 * GRACE_SECONDS
        booked = _book_follow_up(source, night, f"bitwatch-night-{night.id}", after_deadline)
        # A pool with no worker holds up the night, but must not hold up the other pools' alerts.
        outcome = run_night(suite, night, [], FleetExecutor(source, lambda: _book_retry(source)))
        for line in (*entries(outcome.alerts), *outcome.warnings):
            progress(line)
        _finish(source, outcome.settled)
        with contextlib.suppress(ObjectNotFound), get_client(sync_client=True) as client:
            if (run := client.read_flow_run(booked)).state and run.state.is_scheduled():
                client.delete_flow_run(booked)


@flow(name=FOLLOW_UP_FLOW, persist_result=False, retries=0)
def follow_up(source: str, night: dict[str, Any] | None) -> None:
    """Marks what `night` left unchecked, then judges and delivers whatever waits. It repeats until that succeeds."""
    with progress_in_run_log():
        executor, settled = FleetExecutor(source), False
        try:
            suite = _with_its_urls(source)
            with recording(Night.model_validate(night) if night else Night(suite=suite.name)) as recorder:
                list(executor.gather(suite.jobs() if night else [], recorder, deadline=0))
                stored = recorder.finish()
            raised = judge_alerts(suite, recorder.store, executor, None)
            for line in (*entries(raised.events), *recorder.warnings, *raised.warnings):
                progress(line)
            settled = stored and raised.all_delivered
        except StoreError as error:
            progress(str(error))
        finally:
            _finish(source, settled)


def _with_its_urls(source: str) -> Suite:
    suite = with_retries(lambda: open_suite(source), StoreError)
    return with_alert_urls(suite) if source.startswith(PREFIX) else suite


def follow_up_now(source: str) -> None:
    _book_follow_up(source, None, f"bitwatch-retry-{digest(source, str(time.time()))}", time.time())


def _book_retry(source: str) -> None:
    """On a fixed grid of times, so that the retries of many nights merge into one."""
    pause = number_setting(RETRY_SETTING, 600)
    at = (math.floor(time.time() / pause) + 1) * pause
    _book_follow_up(source, None, f"bitwatch-retry-{digest(source, str(at))}", at)


def _finish(source: str, settled: bool) -> None:
    if not settled:
        _book_retry(source)
    if not source.startswith(PREFIX):  # `serve` has no other process to draw it
        with contextlib.suppress(StoreError):
            progress(f"report: {write_report()}")


def _book_follow_up(source: str, night: Night | None, key: str, at: float) -> UUID:
    parameters = {"source": source, "night": night and night.model_dump()}
    name = f"after {night.suite} ({night.label})" if night else "alerts that wait"
    return start_flow(f"{FOLLOW_UP_FLOW}/{NIGHTS}", parameters, key, name, at).id
