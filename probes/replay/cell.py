"""One launch as a result, on the simulator or on this machine's GPU."""

import dataclasses
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import JsonValue

from bitwatch.probes.errors import Failure, UserError
from bitwatch.probes.family import Job
from bitwatch.probes.files.local import sha256_of
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.numerics.measure import LAST_BIN
from bitwatch.probes.replay.capture.files import bytes_of
from bitwatch.probes.replay.capture.launch import Launch
from bitwatch.probes.replay.capture.manifest import capability_written
from bitwatch.probes.replay.executor.simulation import Run, Settings, load_module, simulate_launch
from bitwatch.probes.replay.instructions.images import channel_type
from bitwatch.probes.replay.judge.cause import cause_of_difference, cause_of_stop
from bitwatch.probes.replay.judge.elements import BYTES, Output, outputs_of, same_bytes
from bitwatch.probes.replay.judge.verdict import judge_outputs, simulation_findings, tolerance_findings
from bitwatch.probes.replay.machine.memory import type_mark
from bitwatch.probes.replay.matrix.units import model_for
from bitwatch.probes.replay.spec import ReplaySpec
from bitwatch.probes.result import Comparison, Finding, Result, Status
from bitwatch.probes.runtimes.time_limit import OutOfTime

if TYPE_CHECKING:
    from bitwatch.probes.replay.cuda.rerun import Rerun


def simulated_result(job: Job[ReplaySpec], cell: str, run: Run) -> Result:
    tolerance = job.spec.tolerance
    if stop := run.stop:
        result = job.result(cell, Status.CRASH if stop.is_crash else Status.UNVERIFIED, stop.message)
        result.cause = cause_of_stop(run, stop)
        if stop.is_crash:
            result.details["failure"] = {"side": "simulator", "signal": None, "stderr_tail": "", "how": stop.kind}
    else:
        judgement = judge_outputs(outputs_of(run), run.is_whole_grid, tolerance)
        verdict = judgement.verdict
        result = job.result(cell, verdict.status, verdict.reason, comparisons=verdict.comparisons)
        result.findings = [*tolerance_findings(run, judgement, tolerance), *verdict.findings]
        if judgement.to_blame:
            result.cause = cause_of_difference(run, judgement, tolerance)
        if job.spec.timing:
            result.timings = {"simulation_ms": 1000 * run.seconds}
    result.findings += simulation_findings(run)
    result.marks = marks_of(result)
    linker, mix = run.program.linker, run.instruction_mix
    result.facts = launch_facts(run.launch, run.program.layout.module.path, job.spec) | {
        "mma": linker.mma,
        "mma_known": str(linker.mma_is_known).lower(),
        "fmad": str(run.fmad).lower(),
        "blocks": "all" if run.is_whole_grid else " ".join(",".join(map(str, each)) for each in job.spec.blocks),
    }
    result.measures = difference_measures(result.comparisons) | _work_measures(run, mix)
    result.details |= {"launch": launch_details(run.launch), "instruction_mix": dict[str, JsonValue](mix)}
    if job.spec.watch:
        result.details["watch"] = [each.model_dump(mode="json") for each in run.watcher.records]
        result.findings += _watch_findings(run)
    return result


def marks_of(result: Result) -> list[str]:
    """Accepting a fault at one statement does not excuse another's."""
    return [result.cause_key] if result.status.fails and result.cause_key else []


def launch_facts(launch: Launch, ptx: Path, spec: ReplaySpec) -> dict[str, str]:
    facts = {
        "kernel": launch.kernel,
        "grid": ",".join(map(str, launch.grid)),
        "block": ",".join(map(str, launch.block)),
        "ptx_sha256": sha256_of(ptx),
        "captured_gpu": launch.gpu,
        "captured_driver": launch.driver,
        "reference": launch.reference,
        "tolerance": str(spec.tolerance or ""),
        "on": spec.on,
    }
    return {key: value for key, value in facts.items() if value}


def launch_details(launch: Launch) -> JsonValue:
    shape: dict[str, JsonValue] = {"grid": list(launch.grid), "block": list(launch.block)}
    return {"folder": str(launch.manifest.parent), "sequence": launch.sequence, "kernel": launch.kernel, **shape}


def difference_measures(comparisons: Sequence[Comparison]) -> dict[str, float]:
    if not comparisons:
        return {}
    bins = map(sum, zip(*(each.ulp_histogram for each in comparisons if each.ulp_histogram), strict=True))
    names = [*map(str, range(LAST_BIN)), f"above_{LAST_BIN - 1}"]
    return {
        "identical": sum(each.elements - each.differing for each in comparisons),
        "nan_mismatches": sum(each.nan_mismatches for each in comparisons),
        **{f"ulp.{name}": count for name, count in zip(names, bins, strict=True)},
    }


def _work_measures(run: Run, mix: dict[str, int]) -> dict[str, float]:
    by_opcode: Counter[str] = Counter()
    for instruction, count in mix.items():
        by_opcode[f"mix.{instruction.partition('.')[0]}"] += count
    # A launch that stopped may have done so at an opcode of any spelling, and its counts compare with no other's.
    return {} if run.stop else {"statements": by_opcode.total(), "blocks": len(run.blocks), **by_opcode}


def _watch_findings(run: Run) -> list[Finding]:
    watcher = run.watcher
    if watcher.left_out:
        message = f"{watcher.left_out:,} more records were left out. Raise --watch-max, or narrow it to "
        return [Finding(kind="watch", message=message + "--blocks and --watch-thread.")]
    return [] if watcher.records else [Finding(kind="watch", message="No watched thread came to a watched line.")]


def gpu_result(job: Job[ReplaySpec], cell: str, launch: Launch, ptx: Path, scratch: Path, python: str | None) -> Result:
    from bitwatch.probes.replay.cuda.rerun import rerun  # which the simulator's start-up can do without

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


def _judged(job: Job[ReplaySpec], cell: str, launch: Launch, ptx: Path, done: "Rerun") -> Result:
    """A GPU does not tell what it stored. Where bytes differ, the simulator says who stores them, and how exactly."""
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


def _simulated(launch: Launch, ptx: Path, done: "Rerun", max_steps: int, findings: list[Finding]) -> Run | None:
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


def _outputs(launch: Launch, done: "Rerun", simulated: dict[str, Array]) -> Iterator[Output]:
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
