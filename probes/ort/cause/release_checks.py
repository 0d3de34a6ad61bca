"""Trying one published release in the candidate's place, on the whole model, by the cell's own rules."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from bitwatch.probes.errors import Failure, Unavailable, UserError, one_line
from bitwatch.probes.ort.cause.cutting_down import Place
from bitwatch.probes.ort.cause.faults import WRONG_NUMBERS, Fault, Judge, error_size, worst
from bitwatch.probes.ort.cause.record import Release
from bitwatch.probes.ort.cause.runner import Runner
from bitwatch.probes.ort.plan import Plan
from bitwatch.probes.ort.runtime import Runtimes
from bitwatch.probes.ort.session import Setup, timed_session
from bitwatch.probes.ort.side_run import SideRun, run_side
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.ort.verdict import judge_cell
from bitwatch.probes.result import Result, Status
from bitwatch.probes.runtimes import speed
from bitwatch.probes.runtimes.timing import time_pairs


def _in_candidates_place(plan: Plan, release: Version, runtimes: Runtimes) -> Setup:
    side = plan.candidate.side.at_release(release)
    try:
        return replace(plan.candidate, side=side, runtime=runtimes.resolve(side))
    except (Unavailable, UserError) as error:
        return replace(plan.candidate, side=side, runtime=Unavailable(str(error)))


class OutputCheck:
    def __init__(
        self,
        plan: Plan,
        spec: OrtSpec,
        judge: Judge,
        runtimes: Runtimes,
        scratch: Path,
        repeats: int,
        cut: Place | None,
    ) -> None:
        """With more than one repeat the candidate's outputs vary, so only its symptom can be recognised."""
        self._plan, self._spec, self._judge, self._runtimes = plan, spec, judge, runtimes
        self._scratch, self._repeats, self._feeds = scratch, repeats, len(plan.feeds.names)
        self._cut = cut
        self._baseline = run_side(plan.baseline, self._feeds, scratch)
        for _ in range(repeats):
            self._candidate = run_side(plan.candidate, self._feeds, scratch)
            if fault := self._fault_of(self._candidate):
                break
        self.fault = fault

    def __call__(self, release: Version) -> Release:
        setup = _in_candidates_place(self._plan, release, self._runtimes)
        for _ in range(self._repeats):
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                found = self._judged(str(release), run_side(setup, self._feeds, Path(folder)))
            if found.state != "good":
                break
        return found

    def _judged(self, version: str, run: SideRun) -> Release:
        verdict = judge_cell(self._baseline, run, self._plan.feeds.names, self._spec)
        reason = one_line(verdict.reason.replace("The candidate", "It"), 300)
        if verdict.status.fails and (fault := self._fault_of(run)):
            same_symptom = self.fault is not None and _family(fault) == _family(self.fault)
            is_ours = same_symptom and self._resembles_candidate(run, fault)
            if same_symptom and not is_ours and self._cut:  # the cut knows one fault from another
                same_symptom = is_ours = self._cut_fails(self._cut, run)
            state = "bad" if is_ours else "bad in another way"
            return Release(version=version, state=state, same_symptom=same_symptom, reason=reason)
        if verdict.status.agrees:
            return Release(version=version, state="good", reason=reason)
        refused = any(isinstance(outcome, Failure) for outcome in self._baseline.outcomes)
        if refused and all(map(self._judge.agree, self._baseline.outcomes, run.outcomes)):
            return Release(
                version=version, state="good", reason="It does not die. The baseline gives nothing to compare."
            )
        return Release(version=version, state="skipped", reason=reason)

    def _fault_of(self, run: SideRun) -> Fault | None:
        pairs = zip(self._baseline.outcomes, run.outcomes, strict=True)
        return worst([fault for pair in pairs for fault in self._judge.faults(*pair)])

    def _cut_fails(self, cut: Place, run: SideRun) -> bool:
        with Runner(run.setup, run.folder) as runner:
            outcome = cut.trial.pieces[1].run(runner, run.folder)
        return any(_family(fault) == _family(cut.fault) for fault in self._judge.faults(cut.trial.baseline, outcome))

    def _resembles_candidate(self, run: SideRun, fault: Fault) -> bool:
        if self.fault is None or self._repeats > 1:
            return True
        if self.fault.is_crash:  # one error may be worded anew in each release
            return fault.signature == self.fault.signature or self._cut is None
        pairs = zip(self._candidate.outcomes, run.outcomes, strict=True)
        apart = [
            error_size(each) for pair in pairs for each in self._judge.compare(*pair) if each.status is Status.MISMATCH
        ]
        return all(size < self.fault.size / 2 for size in apart)


def _family(fault: Fault) -> str:
    return "values" if fault.symptom in WRONG_NUMBERS else fault.symptom


class SpeedCheck:
    def __init__(self, plan: Plan, spec: OrtSpec, result: Result, runtimes: Runtimes, scratch: Path) -> None:
        self._plan, self._spec, self._runtimes, self._scratch = plan, spec, runtimes, scratch
        halfway = math.sqrt(result.timings["latency_ratio"])
        self._limit = spec.max_slowdown if result.too_slow and spec.max_slowdown else halfway

    def __call__(self, release: Version) -> Release:
        setup, feed = _in_candidates_place(self._plan, release, self._runtimes), len(self._plan.feeds.names) - 1
        try:
            pairs = time_pairs(
                lambda: timed_session(self._plan.baseline, feed, self._scratch),
                lambda: timed_session(setup, feed, self._scratch),
                self._spec.timing_pairs,
                self._limit,
            )
        except Failure as failure:
            return Release(version=str(release), state="skipped", reason=one_line(failure.sentence, 300))
        too_slow = speed.is_too_slow(pairs, self._limit)
        return Release(
            version=str(release),
            state="skipped" if too_slow is None else "bad" if too_slow else "good",
            same_symptom=bool(too_slow),
            reason=f"{speed.ratio_in_words(speed.timings(pairs))}, against a limit of {self._limit:.2f}.",
        )
