"""Running a suite on this machine, with or without Prefect."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from bitwatch.flows.jobs import LocalExecutor
from bitwatch.flows.outcome import Outcome
from bitwatch.flows.pull_requests import check_writable, write_junit, write_markdown
from bitwatch.flows.suite import load_suite
from bitwatch.flows.targets import check_targets


def run_suite(
    suite: str | Path,
    *,
    only: Sequence[str] = (),
    prefect: bool = False,
    night: str | None = None,
    alerts: bool = True,
    junit: str | Path | None = None,
    markdown: str | Path | None = None,
    take_over: bool = False,
) -> Outcome:
    """Run a suite file, log each cell to MLflow and send the night's alerts.

    With `alerts` off, as for a pull request, the runs are logged but stay out of every series. `junit` and `markdown`
    name files for a summary. With `take_over`, it replaces another file that has the suite's name.
    """
    summaries = {write: Path(path) for write, path in ((write_junit, junit), (write_markdown, markdown)) if path}
    for path in summaries.values():
        check_writable(path)
    loaded, only = load_suite(Path(suite)), [only] if isinstance(only, str) else list(only)
    # Bad input should not wait for MLflow's import, a server to start, or a night to end.
    tonight = loaded.new_night(night, alerts)
    loaded.jobs(only)
    if alerts:
        check_targets(loaded, " To run without alerts, pass --no-alerts.")
    from bitwatch.flows.night import run_night
    from bitwatch.flows.suite_name import claim_name
    from bitwatch.tracking.store.client import Store, StoreError
    from bitwatch.tracking.store.timeouts import waiting_once

    with waiting_once():
        if alerts:
            with contextlib.suppress(StoreError):  # the night goes on without it, and warns
                claim_name(Store(), loaded, take_over)
        if prefect:
            from bitwatch.flows.prefect_server import prefect_server

            with prefect_server():
                from bitwatch.flows.prefect_flow import night_flow

                outcome = night_flow(str(loaded.path.absolute()), only, night, alerts)
        else:
            outcome = run_night(loaded, tonight, only, LocalExecutor())
    for write, path in summaries.items():
        try:
            write(outcome, loaded.name, path)
        except OSError as error:
            outcome.warnings.append(f"{path} was not written: {error.strerror}.")
    return outcome
