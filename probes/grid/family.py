"""The `grid` family: one conv2d on each of several layouts, against ttnn's own, and what the sweep recommends."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from bitwatch.probes.errors import Failure, Unavailable, UserError, listing
from bitwatch.probes.family import Check, Context, Family, Job
from bitwatch.probes.files.checkpoints.checkpoint import Checkpoint, local_files
from bitwatch.probes.files.location import Location
from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.grid.candidates import BASE, Candidate, candidate_named, expanded
from bitwatch.probes.grid.cell import Cell, judge_base, judge_candidate, make_result
from bitwatch.probes.grid.conv import Conv, check_against, make_conv
from bitwatch.probes.grid.details import GridCause, GridDetails
from bitwatch.probes.grid.session import ConvSession
from bitwatch.probes.grid.spec import GridSpec
from bitwatch.probes.grid.stored_conv import read_conv
from bitwatch.probes.numerics.verdict import Verdict
from bitwatch.probes.result import Finding, Result, Status, Summary
from bitwatch.probes.runtimes.environments import Runtime
from bitwatch.probes.runtimes.session import Build, one_build_by_accident
from bitwatch.probes.runtimes.tenstorrent.target import TTNN, Target, ttnn_side

GridJob = Job[GridSpec]
_SETTINGS = {"activation", "dtype", "weights_dtype", "fidelity", "fp32_accumulate", "act_block_h", "double_buffer"}


class GridFamily(Family[GridSpec]):
    """A probe is one job, since all its cells need the same `base`. Until a device is open, `all` stands for many."""

    spec, details_type, cause_type = GridSpec, GridDetails, GridCause

    def jobs(self, spec: GridSpec, folder: Path) -> list[GridJob]:
        cells = tuple(spec.cell(name, side) for side in spec.sides for name in spec.candidates)
        return [Job(spec, spec.pool or ("cpu" if spec.plan else "tenstorrent"), cells, folder)]

    def run(self, job: GridJob, context: Context) -> Iterator[Result]:
        conv, target = conv_of(job, context), Target.of(job.spec.plan)
        first = _runtime(job, job.spec.sides[0], target)
        others: dict[str, Runtime | Exception] = {}
        for side in job.spec.runtime[1:]:
            try:
                others[side] = _runtime(job, side, target)
            except (Unavailable, UserError) as error:
                if context.strict and isinstance(error, UserError):
                    raise
                others[side] = error
        with target.turn():
            yield from Sweep(job, conv, target, context.scratch).results(first, others)

    def parts_of_stored(self, cell: str, facts: Mapping[str, str]) -> dict[str, str]:
        name, _, runtime = cell.partition("@")
        try:
            return candidate_named(name).cell_parts(runtime)
        except ValueError:  # `all`, on a night when no device opened
            return Candidate(name).cell_parts(runtime)

    def summarize(self, results: Sequence[Result]) -> list[Summary]:
        for result in results:  # those that only stand for a cell have none
            result.cell_parts = result.cell_parts or self.parts_of_stored(result.cell, result.facts)
        return summaries(results)

    def files(self, spec: GridSpec, folder: Path) -> dict[str, list[Path]]:
        return local_files([spec.weights] if spec.weights else [], folder)

    def examine(self, job: GridJob, context: Context) -> Iterator[Check]:
        target = Target.of(job.spec.plan)
        try:
            yield Check("conv", True, f"Its output is {conv_of(job, context).geometry.output_shape}.")
        except UserError as error:
            yield Check("conv", False, str(error))
        for side in job.spec.sides:
            subject = f"ttnn {side or ''}".strip()
            try:
                target.check_present()
                python = _runtime(job, side, target).command[0]
                yield Check(subject, True, f"It runs on the {target.kind}, in {python}.")
            except (Unavailable, UserError) as error:
                yield Check(subject, False, str(error))


def conv_of(job: GridJob, context: Context) -> Conv:
    if job.spec.weights is None:
        return make_conv(job.spec, None)
    checkpoint = Checkpoint(Location.in_job(job, job.spec.weights), context)
    return make_conv(job.spec, read_conv(checkpoint, job.spec.conv))


def _runtime(job: GridJob, side: str | None, target: Target) -> Runtime:
    choice = ttnn_side(side, for_mock=target.kind == "mock")
    if choice.is_published:
        target.check_present()
    return TTNN.runtime(choice, job.folder)


class Sweep:
    """Runs `base`, and then each candidate on each ttnn."""

    def __init__(self, job: Job[GridSpec], conv: Conv, target: Target, scratch: Path) -> None:
        self.job, self.spec, self.conv, self.target, self.scratch = job, job.spec, conv, target, scratch
        self._fitted = {BASE}
        """On the first ttnn."""
        self._first_build: Build | None = None
        settings = self.spec.model_dump(include=_SETTINGS)
        geometry = {
            key: ",".join(map(str, v)) if isinstance(v, list) else v for key, v in asdict(conv.geometry).items()
        }
        facts = {**geometry, **settings, "seed": self.spec.seed, "conv": self.spec.conv, "target": target.kind}
        self._facts = {key: str(value) for key, value in facts.items() if value is not None}
        self._facts |= {"conv_sha256": conv.sha256(settings), "tolerance": str(self.spec.tolerance)}

    def results(self, first: Runtime, others: Mapping[str, Runtime | Exception]) -> Iterator[Result]:
        with self._session(first) as session:
            try:
                session.open()
            except Failure as failure:
                raise Unavailable(f"Nothing was checked, since ttnn {failure.message.rstrip('.')}.") from None
            self._facts |= {"baseline_version": session.version, "device": str(session.device)}
            candidates, self._first_build = expanded(self.spec.candidates, session.cores), session.build
            base, verdict = self._base(session)
            yield self._result(session, base, verdict, base)
            for candidate in candidates[1:]:
                yield self._candidate(session, candidate, base.side, base)
        for side, runtime in others.items():
            if isinstance(runtime, Exception):
                cells = (self.spec.cell(each.name, side) for each in candidates)
                yield from (self.job.result(cell, Status.UNVERIFIED, str(runtime)) for cell in cells)
                continue
            with self._session(runtime) as other:
                yield from (self._candidate(other, each, side, base) for each in candidates)

    def _session(self, runtime: Runtime) -> contextlib.closing[ConvSession]:
        return contextlib.closing(ConvSession(self.spec, self.conv, runtime, self.target, self.scratch))

    def _base(self, session: ConvSession) -> tuple[Cell, Verdict]:
        base, again = self._measure(session, BASE, self.spec.sides[0], for_fit=False), None
        if base.direct.output is not None and not base.direct.failure:
            again = session.trial(BASE, timed=False)
            base.reference = check_against(self.conv, base.direct.output, self.spec)
        verdict, base.problem = judge_base(base, again)
        if self.spec.timing and self.target.kind == "card" and not self.target.gives_times:
            message = "Nothing was timed: a trace needs fast dispatch. Unset TT_METAL_SLOW_DISPATCH_MODE."
            verdict.findings.append(Finding(kind="timing", message=message))
        return base, verdict

    def _candidate(self, session: ConvSession, candidate: Candidate, side: str | None, base: Cell) -> Result:
        cell = self._measure(session, candidate, side, for_fit=bool(base.problem))
        verdict = judge_candidate(cell.direct, base, self.spec.tolerance)
        if side == base.side and cell.direct.placement:
            self._fitted.add(candidate)
        elif verdict.status is Status.INFEASIBLE and candidate in self._fitted:
            verdict.reason += f" It fits on ttnn {self._facts['baseline_version']}."
            # With no layout asked for, this ttnn cannot run the conv at all.
            verdict.status = Status.CRASH if candidate == BASE else verdict.status
        accident = one_build_by_accident(self._first_build, session.build)
        if accident and verdict.status.severity < Status.UNVERIFIED.severity:  # a plan proves as little
            verdict.overrule(Status.UNVERIFIED, accident)
        return self._result(session, cell, verdict, base)

    def _measure(self, session: ConvSession, candidate: Candidate, side: str | None, for_fit: bool) -> Cell:
        """`for_fit` where there is nothing to compare with, and it only remains to tell whether it fits."""
        direct, geometry, chain = session.trial(candidate, timed=not for_fit), self.conv.geometry, None
        is_block = candidate.slicing == "none" and direct.placement and direct.placement.sharding == "block"
        if is_block and geometry.output_shape == geometry.shape and not (for_fit or direct.failure):
            chain = session.trial(candidate, chained=True)
        if direct.gaps or (chain and chain.gaps):  # an error may have left something behind
            session.close()
        return Cell(candidate, side, direct, chain)

    def _result(self, session: ConvSession, cell: Cell, verdict: Verdict, base: Cell) -> Result:
        result = make_result(self.job, cell, verdict, base, self.target)
        result.facts = self._facts | {"candidate_version": session.version}
        return result


FAMILY = GridFamily()


def summaries(results: Sequence[Result]) -> list[Summary]:
    """One for each ttnn that has something to recommend."""
    by_side, found = grouped(results, lambda each: each.cell_parts.get("runtime")), []
    for some in by_side.values():
        if summary := _fastest(some) or _untimed(some):
            if len(by_side) > 1:
                summary.message = f"On ttnn {some[0].facts.get('candidate_version')}: {summary.message}"
            found.append(summary)
    return found


def _fastest(results: Sequence[Result]) -> Summary | None:
    timed = [each for each in results if each.status is Status.IDENTICAL and "latency_ms" in each.timings]
    if not timed:
        return None
    best = min(timed, key=lambda each: each.timings["latency_ms"])
    message = f"The fastest candidate with the bits of base is {best.cell}: {best.timings['latency_ms']:.3g} ms a call"
    if best.cell != "base" and (ratio := best.timings.get("latency_ratio")):
        message += f", {ratio:.2f} of base's time"
    chains = [
        each for each in timed if "chain_latency_ms" in each.timings and each.measures.get("chain_differing") == 0
    ]
    chain = min(chains, key=lambda each: each.timings["chain_latency_ms"], default=None)
    if chain:
        message += f". As an L1 chain it is {chain.cell}: {chain.timings['chain_latency_ms']:.3g} ms"
    config = GridDetails.read(best.details).config
    return Summary(
        probe=best.probe,
        kind="fastest",
        message=f"{message}. For {best.cell}:\n{config}",
        cells=[best.cell],
        details={"cell": best.cell, "config": config, "chain_cell": chain and chain.cell},
    )


def _untimed(results: Sequence[Result]) -> Summary | None:
    if same := [each.cell for each in results if each.status is Status.IDENTICAL]:
        kind, cells = "identical", same
        message = f"These have the bits of base: {listing(same, 24)}. None was timed, so none is named the fastest."
    elif planned := [each for each in results if each.status is Status.PLANNED]:
        kind, cells = "plan", [each.cell for each in planned]
        tight = sum(any(finding.kind == "stock_card" for finding in each.findings) for each in planned)
        message = f"{len(planned)} of {len(results)} candidates fit the mock device"
        if tight:
            message += f", {tight} of them on more cores than a stock card leaves free"
        message += ". Their bits and times need a card."
    else:
        return None
    return Summary(probe=results[0].probe, kind=kind, message=message, cells=[], details={"cells": list(cells)})
