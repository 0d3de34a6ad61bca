"""One night of a suite, wherever its jobs run: results, then alerts, then the heartbeat."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from pydantic import JsonValue

from bitwatch.dashboards.night import night_page
from bitwatch.flows.outcome import Outcome
from bitwatch.flows.prune import prune_after_night
from bitwatch.flows.suite import Suite
from bitwatch.flows.targets import Heartbeat, targets_of
from bitwatch.probes.family import Inquiry, Job, JobOutcome
from bitwatch.probes.result import Result
from bitwatch.tracking.alerts.lifecycle import Tonight
from bitwatch.tracking.alerts.writer import Alerting, Raised, raise_alerts, waive
from bitwatch.tracking.store.client import Store, StoreError
from bitwatch.tracking.store.recorder import Recorder, recording
from bitwatch.tracking.store.records import Night
from bitwatch.tracking.store.runs import log_cause, log_night_page


class Executor(Protocol):
    """Whoever does a night's work: this process, or a fleet of workers."""

    def run(self, jobs: Sequence[Job[Any]], recorder: Recorder, deadline: float) -> Iterator[JobOutcome]:
        """One outcome a job, in order, the last of them soon after `deadline`, which is a Unix time."""

    def explain(self, job: Job[Any], result: Result, inquiry: Inquiry) -> dict[str, JsonValue]: ...


def run_night(suite: Suite, night: Night, only: Sequence[str], executor: Executor) -> Outcome:
    jobs = suite.jobs(only)
    outcome = Outcome(night=night.label, results=[])
    unlisted = {probe.name for probe in suite.probes} - {job.spec.name for job in jobs}
    complete = set()
    with recording(night) as recorder:
        for job, done in zip(jobs, executor.run(jobs, recorder, deadline_of(suite, night)), strict=True):
            recorder.upload()
            outcome.results += done.results
            outcome.summaries += done.summaries
            if done.complete:
                complete.add(job.key)
            else:
                unlisted.add(job.spec.name)
        stored = recorder.finish()
    outcome.warnings += recorder.warnings
    if not stored:
        if night.in_series:
            outcome.settled = False
            outcome.warnings.append("The night's alerts wait for the next run, since their state is in MLflow.")
        return outcome
    tonight = Tonight(night, outcome.results, suite.probe_hashes, unlisted, complete)
    try:
        if not night.in_series:
            waive(recorder.store, tonight)
            return outcome
        raised = judge_alerts(suite, recorder.store, executor, tonight)
    except (StoreError, OSError) as error:
        outcome.settled = False
        outcome.warnings.append(f"The night's alerts were not all raised, and wait for the next run: {error}")
        return outcome
    outcome.alerts, outcome.settled = raised.events, raised.all_delivered
    outcome.warnings += raised.warnings + _store_summary(recorder.store, night, outcome)
    if suite.alerts.heartbeat and not only:
        withheld = ["The heartbeat was withheld, so that its monitor tells someone of the message that is waiting."]
        outcome.warnings += Heartbeat(suite.alerts.heartbeat).send() if raised.all_delivered else withheld
    if suite.keep_days:
        outcome.warnings += prune_after_night(suite.keep_days, recorder.store, suite.name)
    return outcome


def _store_summary(store: Store, night: Night, outcome: Outcome) -> list[str]:
    try:
        page = night_page(night, store.experiment(night.suite), outcome.results, outcome.summaries, outcome.alerts)
        log_night_page(store, night, outcome.results, page)
    except StoreError as error:
        return [f"The night's summary page was not stored: {error}"]
    return []


def deadline_of(suite: Suite, night: Night) -> float:
    return night.started_at + 60 * suite.deadline_minutes


def judge_alerts(suite: Suite, store: Store, executor: Executor, tonight: Tonight | None) -> Raised:
    warnings = []

    def find_causes(results: list[Result]) -> None:
        for result in _explained(suite, results, executor):
            try:
                log_cause(store, result)
            except StoreError as error:
                warnings.append(f"The cause of {result.probe} / {result.cell} was not stored whole: {error}")

    raised = raise_alerts(store, Alerting(suite.name, targets_of(suite), find_causes, suite.alerts.ignore), tonight)
    raised.warnings += warnings
    return raised


def _explained(suite: Suite, results: Sequence[Result], executor: Executor) -> Iterator[Result]:
    """Each gets an equal share of the time that is left, so that one long search cannot starve the others."""
    settings, jobs = suite.explain, {job.key: job for job in suite.jobs()}
    # A result that arrived late may be of a job that the suite no longer has.
    work = [(jobs[result.job], result) for result in results if result.job in jobs and result.job and settings.seconds]
    end = time.monotonic() + settings.seconds
    for done, (job, result) in enumerate(work):
        share = max(0, end - time.monotonic()) / (len(work) - done)
        result.cause = executor.explain(job, result, Inquiry(bisect=settings.bisect, seconds=share))
        if result.cause:
            yield result
