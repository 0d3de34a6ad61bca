"""The search through published releases for where a fault came in, and where it went."""

import itertools
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from bitwatch.probes.errors import Failure, Unavailable, UserError, one_line
from bitwatch.probes.ort.cause.faults import WRONG_NUMBERS, Fault, Judge, worst
from bitwatch.probes.ort.cause.reduction import Place
from bitwatch.probes.ort.cause.runner import Runner
from bitwatch.probes.ort.plan import Plan
from bitwatch.probes.ort.records import Release
from bitwatch.probes.ort.session import Setup, timed_session
from bitwatch.probes.ort.side import Runtimes
from bitwatch.probes.ort.side_run import SideRun, run_side
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.ort.verdict import judge_cell
from bitwatch.probes.result import Result, Status
from bitwatch.probes.runtimes import speed
from bitwatch.probes.runtimes.timing import time_pairs


class History:
    """What is known of each release. A fault may come and go more than once, so no release is inferred from two others.

    `first_bad` and `fixed_in` can be read whenever time runs out: each is None until the releases tried settle it.
    """

    def __init__(self, published: Sequence[Version], baseline: Version, candidate: Version) -> None:
        self._baseline, self._candidate = baseline, candidate
        self._published = [release for release in published if release >= min(baseline, candidate)]
        self.known: dict[Version, Release] = {}

    def search(self, check: Callable[[Version], Release]) -> None:
        while (release := self._next()) is not None:
            self.known[release] = check(release)

    @property
    def releases(self) -> list[Release]:
        return [self.known[release] for release in sorted(self.known)]

    @property
    def first_bad(self) -> Version | None:
        """Where the first stretch of failing releases that holds the candidate's own fault begins, after a good one."""
        between = self._checked(lambda release: self._baseline <= release <= self._candidate)
        stretches = [list(run) for _, run in itertools.groupby(between, key=self._is_good)]
        for before, stretch in itertools.pairwise(stretches):
            if any(self.known[release].state == "bad" for release in stretch):
                first = next(release for release in stretch if self.known[release].same_symptom)
                return None if self._untried(self._baseline, first) or not self._is_good(before[-1]) else first
        return None

    @property
    def fixed_in(self) -> Version | None:
        checked = self._checked(lambda release: release >= self._candidate)
        for before, release in itertools.pairwise(checked):
            if self._is_good(release):
                return None if self._untried(before, release) else release
        return None

    def _next(self) -> Version | None:
        """Every release up to the first bad one, then each minor's last patch, and all around any change."""
        bad = [release for release, found in self.known.items() if found.state == "bad" and release >= self._baseline]
        before_bad = [
            release for release in self._published if self._baseline <= release <= min(bad, default=self._baseline)
        ]
        last_patches = sorted({release.release[:2]: release for release in self._published}.values())
        # The releases after the candidate's come first: whether one is fixed matters more than the way there.
        last_patches.sort(key=lambda release: release <= self._candidate)
        checked = self._checked(lambda _: True)
        changes = [
            pair for pair in itertools.pairwise(checked) if len({self.known[release].state for release in pair}) > 1
        ]
        around_changes = [release for pair in changes for release in self._untried(*pair)]
        # Where a last patch cannot be checked, an earlier one speaks for its minor release.
        stand_ins = [
            earlier
            for earlier, later in itertools.pairwise(self._published)
            if later in self.known and self.known[later].state == "skipped" and earlier.release[:2] == later.release[:2]
        ]
        wanted = (*before_bad, *stand_ins, *last_patches, *around_changes)
        return next((release for release in wanted if release not in self.known), None)

    def _checked(self, wanted: Callable[[Version], bool]) -> list[Version]:
        return sorted(release for release, found in self.known.items() if found.state != "skipped" and wanted(release))

    def _is_good(self, release: Version) -> bool:
        return self.known[release].state == "good"

    def _untried(self, low: Version, high: Version) -> list[Version]:
        return [release for release in self._published if low < release < high and release not in self.known]


def _in_candidates_place(plan: Plan, release: Version, runtimes: Runtimes) -> Setup:
    side = plan.candidate.side.at_release(release)
    try:
        return replace(plan.candidate, side=side, runtime=runtimes.resolve(side))
    except (Unavailable, UserError) as error:
        return replace(plan.candidate, side=side, runtime=Unavailable(str(error)))


@dataclass(frozen=True)
class Tries:
    """What it takes to see the fault."""

    repeats: int
    later_calls: bool


class OutputCheck:
    def __init__(
        self,
        plan: Plan,
        spec: OrtSpec,
        judge: Judge,
        runtimes: Runtimes,
        scratch: Path,
        tries: Tries,
        cut: Place | None,
    ) -> None:
        """With more than one repeat the candidate's outputs vary, so only its symptom can be recognised."""
        self._plan, self._spec, self._judge, self._runtimes = plan, spec, judge, runtimes
        self._scratch, self._repeats, self._effort = scratch, tries.repeats, int(tries.later_calls)
        self._cut = cut
        self._baseline = run_side(plan.baseline, scratch)
        for _ in range(self._repeats):
            self._candidate = run_side(plan.candidate, scratch, effort=self._effort)
            if fault := self._fault_of(self._candidate):
                break
        self.fault = fault

    def __call__(self, release: Version) -> Release:
        setup = _in_candidates_place(self._plan, release, self._runtimes)
        for _ in range(self._repeats):
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                found = self._judged(str(release), run_side(setup, Path(folder), effort=self._effort))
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
        if verdict.status.agrees or verdict.is_vacuous:  # the fault may be in the shape of an empty output
            return Release(version=version, state="good", reason=reason)
        refused = any(isinstance(outcome, Failure) for outcome in self._baseline.outcomes)
        if refused and all(map(self._judge.agree, self._baseline.outcomes, run.outcomes)):
            return Release(
                version=version, state="good", reason="It does not die. The baseline gives nothing to compare."
            )
        return Release(version=version, state="skipped", reason=reason)

    def _fault_of(self, run: SideRun) -> Fault | None:
        pairs = list(zip(self._baseline.outcomes, run.outcomes, strict=True))
        if run.later:
            later = [
                *run.later.overwritten.items(),
                *((each.number, o) for each in run.later.repeats for o in each.others),
            ]
            pairs += [(self._baseline.outcomes[number], outputs) for number, outputs in later]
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
            each.error_size for pair in pairs for each in self._judge.compare(*pair) if each.status is Status.MISMATCH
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
        setup = _in_candidates_place(self._plan, release, self._runtimes)
        try:
            pairs = time_pairs(
                lambda: timed_session(self._plan.baseline, self._scratch),
                lambda: timed_session(setup, self._scratch),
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
