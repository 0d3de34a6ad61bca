"""A cell over its evaluation set. Each case is judged alone, and the result is that of the worst."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitwatch.probes.cases.case import Case
from bitwatch.probes.cases.sets import EvaluationSet, sources_in_words
from bitwatch.probes.cases.stored import StoredTensors, chained
from bitwatch.probes.errors import UserError
from bitwatch.probes.family import Context, Job
from bitwatch.probes.files.location import Location
from bitwatch.probes.numerics.verdict import Tally, Verdict
from bitwatch.probes.result import Result, Status, as_json
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.stages.cell import run_case
from bitwatch.probes.stages.inputs import Inputs
from bitwatch.probes.stages.interpreter import Interpreter
from bitwatch.probes.stages.session import Setup, SideSession
from bitwatch.probes.stages.sources import Dumps, find_source
from bitwatch.probes.stages.spec import StagesSpec
from bitwatch.probes.stages.trace import Trace


class Cell:
    def __init__(self, job: Job[StagesSpec], context: Context) -> None:
        """Finds bad input before anything runs."""
        self._job, self._scratch, spec = job, context.scratch, job.spec
        self._given = EvaluationSet({each: Location.in_job(job, each).fetch(context) for each in spec.inputs or ()})
        self._count = sum(1 for _ in self._cases())
        first = self._inputs(next(self._cases()), context.scratch)
        self.setups = {
            role: Setup(role, side, find_source(side, job, context), Interpreter(side, job), job, first, self._scratch)
            for role, side in spec.sides.items()
        }
        for role, setup in self.setups.items():
            if self._count > 1 and isinstance(setup.source, Dumps):
                raise UserError(
                    f"the {role} is dumps, which are of one case, and inputs has {self._count:,}. Name only that case."
                )

    def run(self) -> Result:
        if not self._job.spec.inputs:
            return run_case(self.setups)[0]
        standby: dict[str, SideSession] = {}
        try:
            return self._run_cases(standby if self._count > 1 else None)
        finally:
            for session in standby.values():
                session.close()

    def _run_cases(self, standby: dict[str, SideSession] | None) -> Result:
        tally, totals, stop = Tally(), _Totals(), None
        for number, case in enumerate(self._cases(), 1):
            with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder:
                inputs = self._inputs(case, Path(folder))
                totals.add_inputs(inputs.stored)
                if stop:
                    tally.add_unchecked(case.name, stop)
                    continue
                if self._count > 1:
                    progress(f"case {number:,} of {self._count:,}: {case.name}")
                shared: dict[str, Any] = {"inputs": inputs, "scratch": Path(folder), "standby": standby}
                result, traces = run_case({role: replace(each, **shared) for role, each in self.setups.items()})
            stop = self._why_to_stop(traces)
            totals.add(result)
            _name_after(case.name, result)
            tally.add_judged(case.name, Verdict(result.status, result.reason, comparisons=result.comparisons))
            if number == 1 or tally.worst.name == case.name:
                worst = result
        return self._summed_up(worst, tally.count_into(Verdict(worst.status, worst.reason)), totals)

    def _why_to_stop(self, traces: list[Trace]) -> str | None:
        """A side that hangs, or cannot start, would do so for every case. One that raises may only dislike this one."""
        first = traces[:1] if self._job.spec.prefix else traces
        if self._count > 1 and not any(each.took_inputs or each.failure for each in first):
            who = "the prefix takes no" if self._job.spec.prefix else "neither side takes an"
            raise UserError(f"{who} input, so the cases would go unchecked. Add a parameter for it, or remove inputs.")
        for trace in traces:
            if trace.failure and trace.failure.kind != "raised":
                how = "died" if trace.failure.kind == "died" else "could not run"
                return f"The {trace.role} {how} on another case."
        return None

    def _cases(self) -> Iterator[Case]:
        if not self._given.paths:
            yield self._job.spec.case(Path)
        written = {str(path): written for written, path in self._given.paths.items()}
        for case in self._given.of_numbers():
            tensors = dict(zip(map(str, range(len(case.tensors))), case.tensors.values(), strict=True))
            origin = written.get(case.origin, case.origin)
            yield Inputs.checked(replace(case, origin=origin, tensors=tensors if case.is_unnamed else case.tensors))

    def _inputs(self, case: Case, folder: Path) -> Inputs:
        inputs = Inputs(folder, self._job.spec.seed or 0)
        inputs.adopt(case)
        return inputs

    def _summed_up(self, result: Result, verdict: Verdict, totals: "_Totals") -> Result:
        result.reason = verdict.reason
        result.measures |= verdict.measures
        result.findings += [*verdict.worst_cases, *self._given.findings]
        result.details["dataset"] = as_json(self._given.dataset(totals.given_sha256, self._count, totals.types))
        if verdict.cases:
            result.details["cases"] = [as_json(row) for row in verdict.cases]
            if not self._job.spec.prefix:
                result.facts["inputs"] = sources_in_words(self._job.spec.inputs)
        if self._count > 1:
            result.facts["inputs_sha256"] = totals.fed_sha256
            result.fingerprints = totals.fingerprints
            if result.status.fails:  # accepting the worst case must not excuse what later happens in another
                rows = (f"{row.name} is {row.status}" for row in verdict.cases if not row.status.agrees)
                result.marks = list(dict.fromkeys([*totals.marks, *rows]))
        return result


class _Totals:
    """What must cover every case, and not the worst alone."""

    def __init__(self) -> None:
        self.given_sha256 = self.fed_sha256 = ""
        """They differ where a prefix stands between the cases and the sides."""
        self.types: dict[str, str] = {}
        self.fingerprints: dict[str, str] = {}
        self.marks: dict[str, None] = {}

    def add_inputs(self, given: StoredTensors) -> None:
        self.given_sha256 = chained(self.given_sha256, given.sha256())
        self.types = self.types or {name: each.dtype for name, each in given.files.items()}

    def add(self, result: Result) -> None:
        """A side has a fingerprint only if it has one for every case."""
        earlier = self.fingerprints if self.fed_sha256 else dict.fromkeys(result.fingerprints, "")
        self.fingerprints = {
            role: chained(earlier[role], each) for role, each in result.fingerprints.items() if role in earlier
        }
        self.fed_sha256 = chained(self.fed_sha256, result.facts.get("inputs_sha256", "none"))
        wrong = (f"{each.name} differs" for each in result.comparisons if each.status is Status.MISMATCH)
        self.marks |= dict.fromkeys([*result.marks, *wrong])


def _name_after(case: str | None, result: Result) -> None:
    if case:
        result.reason = f"With {case}: {result.reason}"
        result.comparisons = [each.model_copy(update={"feed": case}) for each in result.comparisons]
