"""Running `base`, and then each candidate on each ttnn."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from bitwatch.probes.errors import Failure, Unavailable, UserError
from bitwatch.probes.family import Job
from bitwatch.probes.grid.candidates import BASE, Candidate, expanded
from bitwatch.probes.grid.cell import Baseline, Measured, add_reference, judge_base, judge_candidate, make_result
from bitwatch.probes.grid.conv import Conv
from bitwatch.probes.grid.reference import check_against
from bitwatch.probes.grid.session import Device, Session
from bitwatch.probes.grid.spec import GridSpec
from bitwatch.probes.grid.trial import Trial, run_trial
from bitwatch.probes.numerics.verdict import Verdict
from bitwatch.probes.result import Finding, Result, Status
from bitwatch.probes.runtimes.environments import Runtime
from bitwatch.probes.runtimes.tenstorrent.target import Target

_SETTINGS = {"activation", "dtype", "weights_dtype", "fidelity", "fp32_accumulate", "act_block_h", "double_buffer"}


class Sweep:
    def __init__(self, job: Job[GridSpec], conv: Conv, target: Target, scratch: Path) -> None:
        self.job, self.spec, self.conv, self.target, self.scratch = job, job.spec, conv, target, scratch
        self._fitted = {BASE}
        """On the first ttnn."""
        settings = self.spec.model_dump(include=_SETTINGS)
        geometry = {
            key: ",".join(map(str, v)) if isinstance(v, list) else v for key, v in asdict(conv.geometry).items()
        }
        facts = {**geometry, **settings, "seed": self.spec.seed, "conv": self.spec.conv, "target": target.kind}
        self._facts = {key: str(value) for key, value in facts.items() if value is not None}
        self._facts |= {"conv_sha256": conv.sha256(settings), "tolerance": str(self.spec.tolerance)}

    def results(self, first: Runtime, others: dict[str, Runtime | Unavailable | UserError]) -> Iterator[Result]:
        with self._session(first) as session:
            try:
                device = session.open()
            except Failure as failure:
                raise Unavailable(f"Nothing was checked, since ttnn {failure.message.rstrip('.')}.") from None
            self._facts |= {"baseline_version": device.version, "device": device.name}
            candidates = expanded(self.spec.candidates, device.cores)
            result, baseline = self._base(session, device)
            yield result
            for candidate in candidates[1:]:
                yield self._candidate(session, candidate, self.spec.sides[0], baseline)
        for side, runtime in others.items():
            with contextlib.ExitStack() as stack:
                other = stack.enter_context(self._session(runtime)) if isinstance(runtime, Runtime) else None
                for candidate in candidates:
                    if other:
                        yield self._candidate(other, candidate, side, baseline)
                    else:
                        yield self.job.result(self.spec.cell(candidate.name, side), Status.UNVERIFIED, str(runtime))

    def _session(self, runtime: Runtime) -> Session:
        return Session(self.spec, self.conv, runtime, self.target, self.scratch)

    def _base(self, session: Session, device: Device) -> tuple[Result, Baseline]:
        measured, again, check = self._measure(session, BASE, for_fit=False), None, None
        if (output := measured.direct.output) is not None and not measured.direct.failure:
            again = run_trial(session, BASE, timed=False)
            check = check_against(self.conv, output, self.spec)
        if again and not check:
            problem: str | None = "the right output is all zeros, which proves nothing. Try another conv or activation"
            verdict = Verdict(Status.UNVERIFIED, f"Nothing can be checked, since {problem}.")
        else:
            verdict, problem = judge_base(measured.direct, again, check)
        baseline = Baseline(measured.direct, problem)
        result = make_result(self.job, BASE.name, measured, verdict, baseline, self.target)
        if check:
            add_reference(result, check)
        if self.spec.timing and self.target.kind == "card" and not self.target.gives_times:
            message = "Nothing was timed: a trace needs fast dispatch. Unset TT_METAL_SLOW_DISPATCH_MODE."
            result.findings.append(Finding(kind="timing", message=message))
        result.facts = self._facts | {"candidate_version": device.version}
        return result, baseline

    def _candidate(self, session: Session, candidate: Candidate, side: str | None, baseline: Baseline) -> Result:
        measured = self._measure(session, candidate, for_fit=bool(baseline.problem))
        verdict = judge_candidate(measured, baseline, self.spec.tolerance)
        if side == self.spec.sides[0] and measured.direct.placement:
            self._fitted.add(candidate)
        elif verdict.status is Status.INFEASIBLE and candidate in self._fitted:
            verdict.reason += f" It fits on ttnn {self._facts['baseline_version']}."
            # With no layout asked for, this ttnn cannot run the conv at all.
            verdict.status = Status.CRASH if candidate == BASE else verdict.status
        result = make_result(self.job, self.spec.cell(candidate.name, side), measured, verdict, baseline, self.target)
        result.facts = self._facts | {"candidate_version": session.version}
        return result

    def _measure(self, session: Session, candidate: Candidate, for_fit: bool) -> Measured:
        """`for_fit` where there is nothing to compare with, and it only remains to tell whether it fits."""
        direct, geometry = run_trial(session, candidate, timed=not for_fit), self.conv.geometry
        is_block = candidate.slicing == "none" and (direct.placement or {}).get("sharding") == "block"
        chain: Trial | None = None
        if is_block and geometry.output_shape == geometry.shape and not (for_fit or direct.failure):
            chain = run_trial(session, candidate, chained=True)
        if direct.gaps or (chain and chain.gaps):  # an error may have left something behind
            session.close()
        return Measured(candidate, direct, chain)
