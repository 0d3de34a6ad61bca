"""One launch on this machine's GPU, as a result."""

import dataclasses
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bitwatch.probes.errors import Failure, UserError
from bitwatch.probes.family import Job
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.capture.files import bytes_of
from bitwatch.probes.replay.capture.gpus import capability_written
from bitwatch.probes.replay.capture.launch import Launch
from bitwatch.probes.replay.cell import difference_measures, launch_details, launch_facts, marks_of
from bitwatch.probes.replay.cuda.rerun import Rerun, rerun
from bitwatch.probes.replay.instructions.images import channel_type
from bitwatch.probes.replay.judge.cause import cause_of_difference
from bitwatch.probes.replay.judge.caveats import tolerance_findings
from bitwatch.probes.replay.judge.elements import BYTES, same_bytes
from bitwatch.probes.replay.judge.outputs import Output, outputs_of
from bitwatch.probes.replay.judge.verdict import judge_outputs
from bitwatch.probes.replay.machine.regions import type_mark
from bitwatch.probes.replay.matrix.units import model_for
from bitwatch.probes.replay.simulation import Run, Settings, load_module, simulate_launch
from bitwatch.probes.replay.spec import ReplaySpec
from bitwatch.probes.result import Finding, Result, Status
from bitwatch.probes.runtimes.time_limit import OutOfTime


def gpu_result(job: Job[ReplaySpec], cell: str, launch: Launch, ptx: Path, scratch: Path, python: str | None) -> Result:
    spec = job.spec
    try:
        done = rerun(launch, ptx, scratch, python, spec.timeout, spec.timing)
    except Failure as failure:
        result = job.result(cell, Status.CRASH, failure.sentence, details={"failure": failure.details})
    else:
        result = _judged(job, cell, launch, ptx, done)
        result.facts = {f"rerun_{key}": value for key, value in done.facts.items()}
        if times := done.kernel_ms:
            result.timings = {"latency_ms": statistics.median(times), "latency_p90_ms": float(np.quantile(times, 0.9))}
    result.facts |= launch_facts(launch, ptx, spec)
    result.details["launch"], result.marks = launch_details(launch), marks_of(result)
    return result


def _judged(job: Job[ReplaySpec], cell: str, launch: Launch, ptx: Path, done: Rerun) -> Result:
    """A GPU does not tell what it stored. Where bytes differ, the simulator says who stores them, with what doubt."""
    tolerance, findings, run = job.spec.tolerance, list(done.findings), None
    judgement = judge_outputs(list(_outputs(launch, done, {})), True, tolerance)
    if any(part.comparison.differing for part in judgement.parts):
        run = _simulated(launch, ptx, done, job.spec.max_steps, findings)
    if run:
        marks = {each.label: each.marks for each in outputs_of(run) if each.marks is not None}
        judgement = judge_outputs(list(_outputs(launch, done, marks)), True, tolerance)
        findings += tolerance_findings(run, judgement, tolerance)
    verdict = judgement.verdict
    result = job.result(cell, verdict.status, verdict.reason, comparisons=verdict.comparisons)
    # Without the simulator the types are no store's, but plain bytes.
    result.findings = findings + [each for each in verdict.findings if run or each.kind != "dtype"]
    result.measures = difference_measures(verdict.comparisons)
    if run and judgement.to_blame:
        result.cause = cause_of_difference(run, judgement, tolerance, on_gpu=True)
    return result


def _simulated(launch: Launch, ptx: Path, done: Rerun, max_steps: int, findings: list[Finding]) -> Run | None:
    # Only on a GPU like the captured one are a matrix unit's bits bound to be the same.
    if model_for(launch.capability) != model_for(capability_written(done.facts["capability"])):
        launch = dataclasses.replace(launch, capability=None)
    try:
        run = simulate_launch(launch, load_module(ptx), Settings(max_steps=max_steps))
        if not (obstacle := run.stop and str(run.stop)):
            return run
    except (UserError, OutOfTime) as error:
        obstacle = str(error)
    message = f"The simulator cannot tell which stores differ, or whether they may: {obstacle}"
    findings.append(Finding(kind="no_cause", message=message))
    return None


def _outputs(launch: Launch, done: Rerun, simulated: dict[str, Array]) -> Iterator[Output]:
    """Each allocation that either launch changed counts as stored in full."""
    for each in sorted(launch.allocations, key=lambda each: each.index):
        file = done.allocations[each.index]
        changed = not all(same_bytes(each.before, image) for image in (file, each.after) if image)
        marks = _marks(each.size, simulated.get(each.label)) if changed else None
        yield Output(each.label, bytes_of(file), marks, each.after, each.before, each.dtype, each.base)
    for image in {each.handle: each for each in reversed(launch.images) if each.kind == "surface"}.values():
        actual, stored = bytes_of(done.surfaces[image.offset]), simulated.get(image.label)
        # What neither launch stored is zero here, and in the capture whatever it held before.
        marks = _marks(len(actual), stored)
        if simulated:
            marks = marks * ((actual != 0) if stored is None else (actual != 0) | (stored != 0))
        yield Output(image.label, actual, marks, image.file, dtype=channel_type(image).name)


def _marks(size: int, simulated: Array | None) -> Array:
    plain = np.broadcast_to(np.uint8(type_mark(BYTES)), size)
    return plain if simulated is None else np.where(simulated, simulated, plain)
