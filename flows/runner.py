"""One night of a suite. The Prefect flow and the plain run both go through `run_night`."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from bitwatch.flows.jobs import explain_here, run_here
from bitwatch.flows.outcome import Outcome
from bitwatch.flows.suite import Explaining, Suite, load_suite
from bitwatch.probes.errors import UserError
from bitwatch.probes.family import Inquiry, Job, JobOutcome, check_name
from bitwatch.probes.progress import progress
from bitwatch.probes.result import Result
from bitwatch.tracking.notify import Target
from bitwatch.tracking.records import Night

Dispatch = Callable[[Job[Any], Callable[[Result], None]], JobOutcome]
Explain = Callable[[Job[Any], Result, Inquiry], dict[str, JsonValue]]


def run_suite(
    suite: str | Path, *, only: Sequence[str] = (), prefect: bool = False, night: str | None = None, alerts: bool = True
) -> Outcome:
    """Run a suite file, log each cell to MLflow and send the night's alerts.

    With `alerts` off, as for a pull request, the runs are logged but stay out of every series.
    """
    loaded, only = load_suite(Path(suite)), [only] if isinstance(only, str) else list(only)
    if not prefect:
        return run_night(loaded, only, night, alerts)
    _prepare(loaded, only, night, alerts)  # bad input should not wait for a server to start
    from bitwatch.flows.prefect_server import prefect_server

    with prefect_server():
        from bitwatch.flows.prefect_flow import night_flow

        return night_flow(str(loaded.path.absolute()), only, night, alerts)


def run_night(
    suite: Suite,
    only: Sequence[str],
    label: str | None,
    alerts: bool,
    dispatch: Dispatch = run_here,
    explain: Explain = explain_here,
) -> Outcome:
    night, jobs, targets = _prepare(suite, only, label, alerts)
    # Imported only now, so that a mistake in the suite is reported without the wait for MLflow.
    from bitwatch.tracking.alerting import raise_alerts
    from bitwatch.tracking.recorder import recording
    from bitwatch.tracking.runs import log_cause
    from bitwatch.tracking.store import StoreError

    outcome = Outcome(night=night.label, results=[])
    unlisted = {probe.name for probe in suite.probes} - {job.spec.name for job in jobs}
    job_of: dict[str, Job[Any]] = {}
    with recording(night) as recorder:
        for number, job in enumerate(jobs, 1):
            progress(f"job {number} of {len(jobs)}: {job.spec.name} ({job.pool})")
            done = dispatch(job, recorder.keep)
            recorder.upload()
            outcome.results += done.results
            job_of |= {result.id: job for result in done.results}
            outcome.summaries += done.summaries
            if not done.complete:
                unlisted.add(job.spec.name)
        stored = recorder.finish()
    outcome.warnings += recorder.warnings

    def find_causes(failed: list[Result]) -> None:
        for result in _explained(failed, job_of, suite.explain, explain):
            try:
                log_cause(recorder.store, result)
            except StoreError as error:
                outcome.warnings.append(f"The cause of {result.probe} / {result.cell} was not stored whole: {error}")

    if alerts and not stored:
        outcome.warnings.append("No alert was raised or resolved, since alert state is kept in MLflow.")
    elif alerts:
        try:
            outcome.alerts, undelivered = raise_alerts(
                recorder.store, night, outcome.results, unlisted, targets, find_causes
            )
            outcome.warnings += undelivered
        except StoreError as error:
            outcome.warnings.append(f"The night's alerts were not all raised: {error}")
    return outcome


def _explained(
    results: Sequence[Result], job_of: Mapping[str, Job[Any]], settings: Explaining, explain: Explain
) -> Iterator[Result]:
    """Each gets an equal share of the time that is left, so that one long search cannot starve the others."""
    end = time.monotonic() + settings.seconds
    for done, result in enumerate(results if settings.seconds else []):
        share = max(0, end - time.monotonic()) / (len(results) - done)
        result.cause = explain(job_of[result.id], result, Inquiry(bisect=settings.bisect, seconds=share))
        yield result


def _prepare(
    suite: Suite, only: Sequence[str], label: str | None, alerts: bool
) -> tuple[Night, list[Job[Any]], list[Target]]:
    night = Night(suite=suite.name, in_series=alerts)
    try:
        night.label = night.label if label is None else check_name(label)
    except ValueError as error:
        raise UserError(f"--night: {error}") from None
    try:
        targets = [Target(url, place, suite.name) for place, url in enumerate(suite.notify)] if alerts else []
    except UserError as error:
        raise UserError(f"{suite.path}, [alerts]: {error}") from None
    return night, suite.jobs(only), targets
