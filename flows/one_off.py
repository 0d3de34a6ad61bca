"""The functions behind the one-off commands, which need no suite and load MLflow only with `track`."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bitwatch.flows.jobs import job_context
from bitwatch.flows.outcome import Outcome
from bitwatch.probes.errors import UserError
from bitwatch.probes.family import MAX_NAME_LENGTH, Inquiry, explain_result, family_named, run_job
from bitwatch.probes.numerics.compare import DEFAULT
from bitwatch.probes.numerics.diff import diff_result
from bitwatch.probes.numerics.tolerance import Tolerance
from bitwatch.probes.result import Result
from bitwatch.probes.strict import parse
from bitwatch.tracking.records import Night

EXPERIMENT = "bitwatch-one-off"


def diff_files(
    baseline: str | Path,
    candidate: str | Path,
    tolerance: Tolerance = DEFAULT,
    *,
    dtype: str | None = None,
    track: bool = False,
) -> Outcome:
    """Compare two tensor files. `dtype` names the one-byte type of .npy data that numpy saved as raw bytes."""
    outcome = Outcome(results=[diff_result(Path(baseline), Path(candidate), tolerance, dtype)])
    with _tracking(outcome, track) as keep:
        keep(outcome.results[0])
    return outcome


def compare_ort(
    model: str | Path,
    baseline: str | Mapping[str, Any],
    candidates: Sequence[str | Mapping[str, Any]],
    *,
    track: bool = False,
    explain: bool = False,
    bisect: bool = False,
    explain_seconds: float | None = None,
    **settings: Any,
) -> Outcome:
    """Run a model on a baseline and on each candidate. `settings` are the other keys of an `ort` probe.

    `explain` and `bisect` fill the `cause` of each cell that fails or is slower, within `explain_seconds` for each.
    """
    if explain_seconds is not None and not (explain_seconds > 0 and (explain or bisect)):
        raise UserError("the time limit for a search must be above 0 seconds, and goes with explain or bisect.")
    inquiry = Inquiry(explain, bisect, explain_seconds or math.inf)
    family = family_named("ort")
    table = {
        "name": Path(model).name[:MAX_NAME_LENGTH] or "model",
        "family": "ort",
        "model": model,
        "baseline": baseline,
        "candidates": [candidates] if isinstance(candidates, str) else list(candidates),
        **settings,
    }
    spec = parse(family.spec, {key: str(value) if isinstance(value, Path) else value for key, value in table.items()})
    outcome = Outcome(results=[])
    with _tracking(outcome, track) as keep:
        for job in family.jobs(spec, Path.cwd()):
            with job_context(strict=True) as context:
                done = run_job(job, context, keep)
                for result in done.results:
                    if (explain or bisect) and (result.status.fails or result.slower):
                        result.cause = explain_result(job, result, context, inquiry)
                        keep(result)
            outcome.results += done.results
            outcome.summaries += done.summaries
    return outcome


@contextlib.contextmanager
def _tracking(outcome: Outcome, track: bool) -> Iterator[Callable[[Result], None]]:
    if not track:
        yield lambda _: None
        return
    from bitwatch.tracking.recorder import recording

    with recording(Night(suite=EXPERIMENT, in_series=False)) as recorder:
        yield recorder.keep
        recorder.finish()
    outcome.warnings += recorder.warnings
