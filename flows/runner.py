"""Running a suite on this machine, with or without Prefect."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import JsonValue

from bitwatch.flows.jobs import explain_here, run_here
from bitwatch.flows.night import check_alert_settings, run_night
from bitwatch.flows.outcome import Outcome
from bitwatch.flows.pull_requests import check_writable, write_junit, write_markdown
from bitwatch.flows.suite import load_suite
from bitwatch.probes.errors import UserError
from bitwatch.probes.family import Archive, Inquiry, Job, JobOutcome, check_name
from bitwatch.probes.result import Result
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.time_limit import time_limit
from bitwatch.tracking.store.records import Night

if TYPE_CHECKING:
    from bitwatch.tracking.store.recorder import Recorder


@dataclass(frozen=True)
class LocalCrew:
    """Runs the jobs one after another."""

    run_job: Callable[[Job[Any], Callable[[Result], None], Archive], JobOutcome] = run_here
    run_search: Callable[[Job[Any], Result, Inquiry], dict[str, JsonValue]] = explain_here

    def run(self, jobs: Sequence[Job[Any]], recorder: "Recorder", deadline: float) -> Iterator[JobOutcome]:
        for number, job in enumerate(jobs, 1):
            progress(f"job {number} of {len(jobs)}: {job.spec.name} ({job.pool})")
            with time_limit(deadline - time.time()):
                done = self.run_job(job, recorder.keep, recorder.archive)
            yield done

    def explain(self, job: Job[Any], result: Result, inquiry: Inquiry) -> dict[str, JsonValue]:
        return self.run_search(job, result, inquiry)

    def sole_judge(self, suite: str) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()


def run_suite(
    suite: str | Path,
    *,
    only: Sequence[str] = (),
    prefect: bool = False,
    night: str | None = None,
    alerts: bool = True,
    junit: str | Path | None = None,
    markdown: str | Path | None = None,
) -> Outcome:
    """Run a suite file, log each cell to MLflow and send the night's alerts.

    With `alerts` off, as for a pull request, the runs are logged but stay out of every series. `junit` and `markdown`
    name files for a summary.
    """
    summaries = {write: Path(path) for write, path in ((write_junit, junit), (write_markdown, markdown)) if path}
    for path in summaries.values():
        check_writable(path)
    loaded, only = load_suite(Path(suite)), [only] if isinstance(only, str) else list(only)
    # Bad input should not wait for a server to start, or a night to end.
    tonight = new_night(loaded.name, night, alerts)
    loaded.jobs(only)
    if alerts:
        check_alert_settings(loaded)
    if prefect:
        from bitwatch.flows.prefect_server import prefect_server

        with prefect_server():
            from bitwatch.flows.prefect_flow import night_flow

            outcome = night_flow(str(loaded.path.absolute()), only, night, alerts)
    else:
        outcome = run_night(loaded, tonight, only, LocalCrew())
    for write, path in summaries.items():
        try:
            write(outcome, loaded.name, path)
        except OSError as error:
            outcome.warnings.append(f"{path} was not written: {error.strerror}.")
    return outcome


def new_night(suite: str, label: str | None, in_series: bool) -> Night:
    night = Night(suite=suite, in_series=in_series)
    try:
        night.label = night.label if label is None else check_name(label)
    except ValueError as error:
        raise UserError(f"--night: {error}") from None
    return night
