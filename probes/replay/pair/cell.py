"""Two kernels on one launch's inputs, as a result."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from bitwatch.probes.errors import UserError, one_line, tried_once
from bitwatch.probes.family import Context
from bitwatch.probes.files.local import sha256_of
from bitwatch.probes.files.location import fetcher
from bitwatch.probes.numerics.verdict import Verdict
from bitwatch.probes.replay.capture.launch import Capability, Launch
from bitwatch.probes.replay.cell import ReplayJob, result_of_run
from bitwatch.probes.replay.compilers.nvcc import is_cuda_source
from bitwatch.probes.replay.executor.simulation import Run, load_module
from bitwatch.probes.replay.judge.blocks import block_results
from bitwatch.probes.replay.judge.cause import cause_of_stop
from bitwatch.probes.replay.judge.hazards import apply_hazards, excuse_unknowns
from bitwatch.probes.replay.judge.verdict import simulation_findings
from bitwatch.probes.replay.matrix.units import model_for, nearest_model
from bitwatch.probes.replay.pair.outputs import Round
from bitwatch.probes.replay.pair.side import Side
from bitwatch.probes.replay.pair.verdict import answer_for
from bitwatch.probes.replay.pair.version import (
    Version,
    check_parameters,
    fitted,
    launch_of_capture,
    may_need_more_shared_memory,
    ptx_of,
)
from bitwatch.probes.replay.records import HazardMode, ReplayCause, ReplayDetails
from bitwatch.probes.result import FailureDetails, Finding, Result, Status

MOST_SHARED_BYTES = 227 << 10
"""That any GPU gives a block."""


class Pair:
    """A job's two sides. Each is fetched, compiled and parsed once, however many launches there are."""

    def __init__(self, job: ReplayJob, context: Context, has_several_kernels: bool) -> None:
        self.job, self._has_several_kernels = job, has_several_kernels
        self._source = tried_once(fetcher(job, context))
        self._ptx: Callable[[tuple[Side, Capability | None]], Path] = tried_once(
            lambda key: ptx_of(key[0], self._source(key[0].source), key[1])
        )
        self._module = functools.lru_cache(8)(load_module)

    def versions(self, launch: Launch, frame: int) -> list[Version]:
        versions = [self._version(role, side, launch, frame) for role, side in self.job.spec.sides.items()]
        if not any(self._source(each.side.source).is_dir() for each in versions):
            check_parameters(versions)
        return versions

    def _version(self, role: str, side: Side, launch: Launch, frame: int) -> Version:
        if self._has_several_kernels and side.kernel:
            raise UserError(f"the {role} names one kernel, and the capture has several. Choose one with KERNEL.")
        side = replace(side, kernel=launch.kernel) if self._has_several_kernels else side
        if (source := self._source(side.source)).is_dir():
            own, ptx = launch_of_capture(role, side, source, launch, frame)
            return fitted(
                role, replace(side, kernel=None, shared=side.shared or own.shared_bytes), own, self._module(ptx)
            )
        return fitted(role, side, launch, self._module(self._ptx((replace(side, kernel=None), launch.capability))))

    def result(self, cell: str, launch: Launch, frame: int, model: str | None) -> Result:
        spec, findings = self.job.spec, list[Finding]()
        versions = self.versions(launch, frame)
        unit = model or model_for(launch.capability) or _assumed_model(launch, versions)
        started = [self._started(each, unit, findings) for each in versions]
        both = Round(started[0][0], started[1][0], started[0][1], started[1][1])
        details = ReplayDetails()
        verdict, cause = _stopped(both, details) or (None, ReplayCause())
        if verdict is None and spec.hazards == "fail" and (both.left.hazards or both.right.hazards):
            verdict = both.judged(spec.tolerance).verdict  # which the hazard overrules
        elif verdict is None:
            answer = answer_for(both, spec.tolerance)
            verdict, cause = answer.verdict, answer.cause
            if spec.by_block:
                details.blocks = block_results(both.right, answer.judgement)
        cause = _with_hazards(verdict, both, spec.hazards) or cause
        if excuse_unknowns(verdict, both.right) or (
            not both.right.state.unknowns and excuse_unknowns(verdict, both.left)
        ):
            details.failure = None
        verdict.findings += [*findings, *_of_both(both), *self._assumptions(both, launch, model)]
        result = result_of_run(self.job, cell, both.right, verdict, details, cause)
        result.facts["kernel"] = launch.kernel
        for version in both.versions:
            result.facts |= _facts(version)
            if is_cuda_source(Path(version.side.source)):
                result.attachments[f"{version.role}.ptx"] = version.module.path
        for key in ("ptx_sha256", "reference", "grid", "block"):  # each side has its own
            result.facts.pop(key, None)
        return result

    def _started(self, version: Version, model: str, findings: list[Finding]) -> tuple[Version, Run]:
        spec, launch = self.job.spec, version.launch
        # ptxas fuses unless it is told not to, and two kernels that agree only unfused would differ on a GPU.
        fmad = next(each for each in (version.side.fmad, spec.fmad, launch.fmad, True) if each is not None)
        version = replace(version, settings=spec.settings(launch, model)).changed(fmad=fmad)
        version = version if version.role == "candidate" else version.changed(watch=())
        run = version.run()
        if run.stop and "bytes of shared memory" in run.stop.message and may_need_more_shared_memory(version):
            version = replace(version, launch=replace(launch, shared_bytes=MOST_SHARED_BYTES))
            message = (
                f"The {version.role} needs more than the capture's {launch.shared_bytes:,} bytes of dynamic shared "
                f"memory, and was given {MOST_SHARED_BYTES:,}. To check its bounds, add ,shared=N."
            )
            findings.append(Finding(kind="shared", message=message))
            run = version.run()
        return version, run

    def _assumptions(self, both: Round, launch: Launch, model: str | None) -> Iterator[Finding]:
        runs = both.left, both.right
        is_told = self.job.spec.fmad is not None or all(
            (each.side.fmad, each.launch.fmad) != (None, None) for each in both.versions
        )
        if not is_told and any(each.program.fusable for each in runs):
            message = (
                "Multiplies were fused with adds, as ptxas does by default. If yours is told not to, give --no-fmad."
            )
            yield Finding(kind="fmad", message=message)
        opcodes = {each.statement.opcode for run in runs for each in run.program.instructions}
        if opcodes & {"mma", "wmma", "wgmma", "tcgen05"} and not (model or model_for(launch.capability)):
            message = (
                f"The capture names no known GPU, so both sides ran on the {both.right.program.linker.mma} matrix unit."
            )
            yield Finding(kind="mma", message=f"{message} Other units may part them: --mma names one or several.")


def _assumed_model(launch: Launch, versions: Sequence[Version]) -> str:
    """Not `exact`, on which sums in another order agree, as they do on no GPU."""
    known = [launch.capability, *(each.target for each in versions)]
    return nearest_model(max(filter(None, known), default=(8, 0)))


def _stopped(both: Round, details: ReplayDetails) -> tuple[Verdict, ReplayCause] | None:
    """Only the candidate's crash is a failure. The baseline's leaves nothing to compare with."""
    stops = [(role, run, run.stop) for role, run in (("candidate", both.right), ("baseline", both.left)) if run.stop]
    if not stops:
        return None
    (role, run, stop), *others = stops
    is_crash = stop.is_crash and role == "candidate"
    verdict = Verdict(Status.CRASH if is_crash else Status.UNVERIFIED, f"The {role} stops at {stop.message}")
    verdict.findings = [
        Finding(kind="baseline_failed", message=f"The baseline stops at {each}") for _, _, each in others
    ]
    if stop.is_crash:
        details.failure = FailureDetails(side=role, how=stop.kind)
    cause = cause_of_stop(run, stop)
    cause.side = role
    return verdict, cause


def _with_hazards(verdict: Verdict, both: Round, mode: HazardMode) -> ReplayCause | None:
    """The candidate's is a crash. With one, the baseline's bits are no standard, so the candidate is unverified."""
    cause = apply_hazards(verdict, both.right, mode, "In the candidate: ")
    if verdict.status is Status.CRASH:
        apply_hazards(verdict, both.left, mode, "In the baseline: ")
        return cause and cause.model_copy(update={"side": "candidate"})
    if cause := apply_hazards(verdict, both.left, mode, "In the baseline: "):
        verdict.status, cause.side = Status.UNVERIFIED, "baseline"
        verdict.reason += " To compare with it all the same, give --hazards warn."
    return cause


def _of_both(both: Round) -> Iterator[Finding]:
    """The candidate's findings come with its result. Here are those that the baseline has besides."""
    shared = list(simulation_findings(both.right))
    for each in simulation_findings(both.left):
        if each not in shared:
            yield Finding(kind=each.kind, message=f"In the baseline: {each.message}")


def _facts(version: Version) -> dict[str, str]:
    role, launch = version.role, version.launch
    return {
        role: one_line(version.side.written, 500),
        f"{role}_kernel": launch.kernel,
        f"{role}_ptx_sha256": sha256_of(version.module.path),
        f"{role}_grid": ",".join(map(str, launch.grid)),
        f"{role}_block": ",".join(map(str, launch.block)),
    }
