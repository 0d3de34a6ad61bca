"""The functions behind the one-off commands, which need no suite and load MLflow only with `track`."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitwatch.flows.jobs import job_context
from bitwatch.flows.outcome import Outcome
from bitwatch.probes.cases.arrays import save_arrays
from bitwatch.probes.errors import UserError, one_line
from bitwatch.probes.family import MAX_NAME_LENGTH, Inquiry, explain_result, family_named, run_job
from bitwatch.probes.files.tensors import TensorFile
from bitwatch.probes.keys import parse
from bitwatch.probes.numerics.compare import DEFAULT, compare_named, overall, tensor_findings
from bitwatch.probes.numerics.formats import Array, format_named
from bitwatch.probes.numerics.tolerance import Tolerance
from bitwatch.probes.result import Result
from bitwatch.probes.runtimes.scratch import scratch_folder
from bitwatch.tracking.store.records import ONE_OFF_EXPERIMENT, Night

if TYPE_CHECKING:
    from bitwatch.probes.replay.inspection import Simulation


def diff_files(
    baseline: str | Path,
    candidate: str | Path,
    tolerance: Tolerance = DEFAULT,
    *,
    dtype: str | None = None,
    track: bool = False,
) -> Outcome:
    """Compare two tensor files. `dtype` names the one-byte type of .npy data that numpy saved as raw bytes."""
    started_at = time.time()
    outcome = Outcome(results=[_diff_result(Path(baseline), Path(candidate), tolerance, dtype)])
    outcome.results[0].started_at = started_at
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
    candidates = [candidates] if isinstance(candidates, str) else list(candidates)
    keys = {"model": model, "baseline": baseline, "candidates": candidates, **settings}
    inquiry = Inquiry(explain, bisect, explain_seconds or math.inf) if explain or bisect else None
    return _run_probe("ort", model, keys, track, inquiry)


def compare_pte(baseline: str | Path, candidate: str | Path, *, track: bool = False, **settings: Any) -> Outcome:
    """Name each change between two ExecuTorch programs. `settings` are the other keys of a `pte` probe."""
    return _run_probe("pte", baseline, {"baseline": baseline, "candidate": candidate, **settings}, track)


def compare_weights(baseline: str | Path, candidate: str | Path, *, track: bool = False, **settings: Any) -> Outcome:
    """Whether `candidate` is a faithful conversion of `baseline`. `settings` are a `weights` probe's other keys."""
    return _run_probe("weights", baseline, {"baseline": baseline, "candidate": candidate, **settings}, track)


def replay_capture(
    capture: "str | Path | Simulation",
    kernel: str | None = None,
    frame: int | None = None,
    *,
    track: bool = False,
    **settings: Any,
) -> Outcome:
    """Run a capture's launches again, and compare what they store. `settings` are a `replay` probe's other keys.

    Given what `simulate` returned, it compares that very run.
    """
    chosen = {key: value for key, value in (("kernels", kernel), ("frames", frame)) if value is not None}
    if isinstance(capture, str | Path):
        keys = _joined({"captures": [capture], **chosen}, settings)
        return _run_probe("replay", Path(capture).absolute(), keys, track)
    from bitwatch.probes.replay.inspection import to_compare

    keys, prepared = to_compare(capture, chosen | settings)
    return _run_probe("replay", Path(keys["captures"]).absolute(), keys, track, prepared=prepared)


def compare_kernels(
    capture: str | Path,
    baseline: str | Path,
    candidate: str | Path,
    kernel: str | None = None,
    frame: int | None = None,
    *,
    track: bool = False,
    **settings: Any,
) -> Outcome:
    """Run two kernels on a capture's inputs, and compare their bits. `settings` are a `replay` probe's other keys."""
    return replay_capture(capture, kernel, frame, track=track, baseline=baseline, candidate=candidate, **settings)


def sweep_grid(
    shape: str | Sequence[int], candidates: str | Sequence[str] | None = None, *, track: bool = False, **settings: Any
) -> Outcome:
    """Run one ttnn conv2d, of an N,H,W,C input, on each layout. `settings` are a `grid` probe's other keys."""
    chosen = {} if candidates is None else {"candidates": candidates}
    return _run_probe("grid", "conv2d", {"shape": shape, **chosen, **settings}, track)


def compare_stages(baseline: str | Path, candidate: str | Path, *, track: bool = False, **settings: Any) -> Outcome:
    """Find the first intermediate at which two implementations differ. `settings` are a `stages` probe's other keys."""
    return _run_probe("stages", baseline, {"baseline": baseline, "candidate": candidate, **settings}, track)


def _run_probe(
    family_name: str,
    subject: str | Path,
    keys: Mapping[str, Any],
    track: bool,
    inquiry: Inquiry | None = None,
    prepared: Mapping[Any, Any] | None = None,
) -> Outcome:
    family = family_named(family_name)
    table = {"name": one_line(Path(subject).name, MAX_NAME_LENGTH) or "model", "family": family_name, **keys}
    outcome = Outcome(results=[])
    with contextlib.ExitStack() as stack:
        sent = stack.enter_context(_arrays_as_files(table))
        spec = parse(family.spec, {key: _as_written(value) for key, value in table.items()})
        keep = stack.enter_context(_tracking(outcome, track))
        for job in (replace(each, sent=sent) for each in family.jobs(spec, Path.cwd())):
            with job_context(strict=True) as context:
                context.prepared.update(prepared or {})
                done = run_job(job, context, keep)
                for result in done.results:
                    if inquiry and result.has_a_cause:
                        result.cause = explain_result(job, result, context, inquiry)
                        keep(result)
            outcome.results += done.results
            outcome.summaries += done.summaries
    return outcome


@contextlib.contextmanager
def _arrays_as_files(table: dict[str, Any]) -> Iterator[dict[str, Path]]:
    """Puts a name in place of each dict of arrays in the table's `inputs`, and yields the file that has that name."""
    given = table.get("inputs")
    cases = list(given) if isinstance(given, list | tuple | Iterator) else [given]
    if not any(isinstance(case, Mapping) for case in cases):
        yield {}
        return
    with scratch_folder() as folder:
        files = {}
        for number, case in enumerate(cases):
            if isinstance(case, Mapping):
                cases[number] = name = f"inputs[{number}]"
                files[name] = save_arrays(case, Path(folder, f"{name}.npz"))
        table["inputs"] = cases[0] if isinstance(given, Mapping) else cases
        yield files


def _joined(arguments: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    for key in arguments.keys() & settings.keys():
        raise UserError(f"{key} is given twice: as an argument, and by that name. Keep one of them.")
    return {**arguments, **settings}


def _as_written(value: Any) -> Any:
    """A suite file has only text for a path."""
    if isinstance(value, list | tuple) and any(isinstance(item, Path) for item in value):
        return [_as_written(item) for item in value]
    return str(value) if isinstance(value, Path) else value


@contextlib.contextmanager
def _tracking(outcome: Outcome, track: bool) -> Iterator[Callable[[Result], None]]:
    if not track:
        yield lambda _: None
        return
    from bitwatch.tracking.store.recorder import recording

    with recording(Night(suite=ONE_OFF_EXPERIMENT, in_series=False)) as recorder:
        yield recorder.keep
        recorder.finish()
    outcome.warnings += recorder.warnings


def _diff_result(baseline: Path, candidate: Path, tolerance: Tolerance, untyped: str | None) -> Result:
    if untyped:
        format_named(untyped)
    left, right = TensorFile(baseline, untyped), TensorFile(candidate, untyped)
    sides: tuple[Mapping[str, Array], Mapping[str, Array]] = left, right
    if len(left) == len(right) == 1 and (left.single or right.single):
        name = next(iter(right if left.single and not right.single else left))
        sides = {name: next(iter(left.values()))}, {name: next(iter(right.values()))}
    comparisons = compare_named(*sides, lambda _: tolerance)
    status, reason = overall(comparisons, "tensor")
    return Result(
        probe=baseline.name,
        family="diff",
        cell=candidate.name,
        status=status,
        reason=reason,
        comparisons=comparisons,
        findings=tensor_findings(comparisons),
        facts={"baseline": str(baseline), "candidate": str(candidate)},
    )
