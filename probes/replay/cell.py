"""One launch on the simulator, as a result."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pydantic import JsonValue

from bitwatch.probes.family import Job
from bitwatch.probes.files.local import sha256_of
from bitwatch.probes.numerics.measure import LAST_BIN
from bitwatch.probes.replay.capture.launch import Launch
from bitwatch.probes.replay.judge.cause import cause_of_difference, cause_of_stop
from bitwatch.probes.replay.judge.caveats import simulation_findings, tolerance_findings
from bitwatch.probes.replay.judge.outputs import outputs_of
from bitwatch.probes.replay.judge.verdict import judge_outputs
from bitwatch.probes.replay.simulation import Run
from bitwatch.probes.replay.spec import ReplaySpec
from bitwatch.probes.result import Comparison, Finding, Result, Status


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
