"""Running both sides on the same inputs, method by method."""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from bitwatch.probes.cases.stored import StoredTensors
from bitwatch.probes.errors import Failure, UserError, listing, one_line, suggestion
from bitwatch.probes.numerics.compare import overall
from bitwatch.probes.numerics.findings import tensor_findings
from bitwatch.probes.numerics.verdict import Verdict, judge_failure, worst
from bitwatch.probes.pte.reader.flatbuffer import Damaged
from bitwatch.probes.pte.reader.program import Method, Program
from bitwatch.probes.pte.run import feeds
from bitwatch.probes.pte.run.departure import first_departure
from bitwatch.probes.pte.run.etdump import time_by_op
from bitwatch.probes.pte.run.outputs import compare_outputs
from bitwatch.probes.pte.run.session import Entries, Session, Setup, start_session, timed_session
from bitwatch.probes.pte.spec import PteSpec
from bitwatch.probes.result import Comparison, Finding, Status
from bitwatch.probes.runtimes.interpreters import comes_from_pythonpath
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.speed import Pair
from bitwatch.probes.runtimes.timing import time_sides

# What a call writes to its state shows only in the next.
CALLS = 2


@dataclass
class Executed:
    verdict: Verdict = field(default_factory=lambda: Verdict(Status.UNVERIFIED, "No method takes inputs or has ops."))
    facts: dict[str, str] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=lambda: {"feeds": [], "op_time_ms": {}})
    fingerprints: dict[str, str] = field(default_factory=dict)
    attachments: dict[str, Path] = field(default_factory=dict)
    cause: dict[str, JsonValue] = field(default_factory=dict)
    pairs: list[Pair] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)


class Execution:
    """The first method that runs on both sides is also the one that is profiled, timed and followed in an ETRecord."""

    def __init__(
        self, spec: PteSpec, models: Sequence[object], inputs: Path | None, etrecord: Path | None, scratch: Path
    ) -> None:
        """Finds bad input, which should not wait for an environment to be built."""
        self._spec, self._etrecord, self._scratch = spec, etrecord, scratch
        self._programs = [model for model in models if isinstance(model, Program)]
        self._names = self._method_names()
        self._from_file = self._read_inputs(inputs) if inputs else {}
        self._done = Executed()
        self._comparisons: list[Comparison] = []
        self._findings: list[Finding] = []
        self._main: tuple[str, list[Entries]] | None = None
        self._sessions: dict[str, Session | Failure] = {}

    def run(self, setups: tuple[Setup, Setup]) -> Executed:
        self._setups, done = setups, self._done
        verdicts: list[Verdict] = []
        with contextlib.ExitStack() as self._stack:
            for name in self._names:
                progress(f"{self._spec.name}: running {name}")
                try:
                    verdict = self._run_method(name)
                except feeds.DoesNotFit as misfit:
                    verdict = Verdict(Status.UNVERIFIED, f"{one_line(name, 80)} was not run: it {misfit}.")
                if verdict:
                    verdicts.append(verdict)
                    done.not_run.append(name)
            locations = {each.location for each in self._sessions.values() if isinstance(each, Session)}
        if self._comparisons:
            verdicts.append(Verdict(*overall(self._comparisons, "output")))
        done.verdict = verdict = worst(verdicts) if verdicts else done.verdict
        verdict.comparisons = self._comparisons
        verdict.findings += self._findings + tensor_findings(self._comparisons)
        if verdict.status.agrees and self._one_build_by_accident(locations):
            verdict.overrule(
                Status.UNVERIFIED, f"Both interpreters loaded one build, {locations.pop()}. Check PYTHONPATH."
            )
        if self._main and self._spec.timing and verdict.status is not Status.CRASH:
            done.pairs = self._time(*self._main)
        return done

    def _one_build_by_accident(self, locations: set[Path]) -> bool:
        named = {self._spec.runtime_of(setup.role).python for setup in self._setups}
        if len(named) == 1 or len(locations) != 1:
            return False
        return None not in named or comes_from_pythonpath(*locations)

    def _method_names(self) -> list[str]:
        shared = [name for name in self._programs[-1].methods if name in self._programs[0].methods]
        for name in self._spec.methods:
            if name not in shared:
                raise UserError(f'methods: "{one_line(name, 80)}" is not on both sides. {suggestion(name, shared)}')
        names = [name for name in shared if not self._programs[-1].methods[name].is_constant]
        return list(dict.fromkeys(self._spec.methods)) or sorted(names, key=lambda name: name != "forward")

    def _methods(self, name: str) -> list[Method]:
        return [program.methods[name] for program in self._programs]

    def _read_inputs(self, path: Path) -> dict[str, feeds.Feed]:
        """A file need not suit every method, but one that suits none is a mistake."""
        tensors, found, misfits = feeds.read_inputs(path), {}, []
        for name in self._names:
            with contextlib.suppress(feeds.DoesNotFit):  # which `run` reports
                feeds.check_alike(self._methods(name))
                try:
                    found[name] = feeds.from_file(tensors, path, self._methods(name))
                except feeds.DoesNotFit as misfit:
                    misfits.append(f"{one_line(name, 80)} {misfit}")
        if misfits and not any(feed.arrays for feed in found.values()):
            raise UserError(f"{misfits[0]}. Save the method's inputs in their order.")
        return found

    def _run_method(self, name: str) -> Verdict | None:
        """A verdict only where the outputs were not really compared."""
        methods = self._methods(name)
        feeds.check_alike(methods)
        sessions = [self._loaded(setup, name) for setup in self._setups]
        if isinstance(eager := sessions[0], Session) and not eager.has_method and len(self._names) > 1:
            return Verdict(
                Status.UNVERIFIED, f'The eager model has no method "{one_line(name, 80)}". Choose with methods.'
            )
        feed = self._feed(name, sessions[0])
        entries: list[Entries] = [
            feed.entries(method, setup.role, self._scratch, for_eager=not isinstance(setup.model, Program))
            for setup, method in zip(self._setups, (methods[0], methods[-1]), strict=True)
        ]
        self._findings += feed.findings
        old, new = (
            self._outputs(session, methods[-1], given) for session, given in zip(sessions, entries, strict=True)
        )
        if isinstance(old, Failure) or isinstance(new, Failure):
            verdict = judge_failure(old, new, "check the inputs, and that the runtime is as new as the exporter.")
            verdict.reason = f"{one_line(name, 80)}: {verdict.reason}"
            return verdict
        unchecked = self._compare(name, old, new)
        try:
            if self._main is None:
                self._main = name, entries
                self._inspect(name, [each for each in sessions if isinstance(each, Session)])
            for session in (each for each in sessions if isinstance(each, Session)):
                if self._sessions.get(session.setup.role) is session:
                    session.release()
        except Failure as failure:
            del self._sessions[failure.role]
            return Verdict(
                Status.CRASH if failure.role == "candidate" else Status.UNVERIFIED, failure.sentence, failure
            )
        return unchecked

    def _compare(self, name: str, old: list[StoredTensors], new: list[StoredTensors]) -> Verdict | None:
        hashes = [[outputs.sha256() for outputs in side] for side in (old, new)]
        for setup, calls in zip(self._setups, hashes, strict=True):
            self._done.fingerprints[setup.role] = _chained(self._done.fingerprints.get(setup.role), calls[0])
        bridged = self._spec.allow if self._spec.is_eager else ("shape", "precision")
        comparisons, findings = compare_outputs(name, old[0], new[0], self._spec.tolerance, bridged)
        for call in range(1, CALLS) if any(len(set(calls)) > 1 for calls in hashes) else ():
            later, _ = compare_outputs(name, old[call], new[call], self._spec.tolerance, bridged)
            comparisons += [each.model_copy(update={"feed": f"call {call + 1}"}) for each in later]
        self._comparisons += comparisons
        self._findings += findings
        if lost := [each.label for each in comparisons if each.baseline_all_nan and each.candidate_all_nan]:
            return Verdict(Status.UNVERIFIED, f"{listing(lost, 3)}: all NaN on both sides. Name a file of real inputs.")
        return None

    def _loaded(self, setup: Setup, name: str) -> Session | Failure:
        """A process serves every method of its side, unless one of them kills it."""
        if setup.role not in self._sessions:
            try:
                self._sessions[setup.role] = started = self._stack.enter_context(start_session(setup, self._scratch))
                self._done.facts |= started.facts
            except Failure as failure:
                self._sessions[setup.role] = failure
        session = self._sessions[setup.role]
        try:
            if isinstance(session, Session):
                session.load(name)
        except Failure as failure:
            return self._after(failure)
        return session

    def _after(self, failure: Failure) -> Failure:
        if failure.kind == "died":
            del self._sessions[failure.role]
        return failure

    def _feed(self, name: str, baseline: Session | Failure) -> feeds.Feed:
        methods, examples = self._methods(name), baseline.examples if isinstance(baseline, Session) else None
        feed = self._from_file.get(name)
        if feed is None:
            use_examples = examples and (name == "forward" or len(self._names) == 1)
            feed = (
                feeds.from_examples(examples or (), methods[-1])
                if use_examples
                else feeds.generated(methods, self._spec.seed)
            )
            if self._from_file and feed.arrays:
                message = f"The file of inputs does not suit {one_line(name, 80)}, whose inputs are {feed.origin}."
                feed.findings.append(Finding(kind="inputs", message=message))
        if self._spec.channels_last:
            feed.orders = [feeds.CHANNELS_LAST if array.ndim == 4 else None for array in feed.arrays]
            if not any(feed.orders):
                message = f"channels_last did nothing for {one_line(name, 80)}, which has no 4-D input."
                feed.findings.append(Finding(kind="inputs", message=message))
        if isinstance(baseline, Session) and baseline.training:
            message = "The eager model is in training mode. If it has dropout or batch norm, call eval() on it."
            feed.findings.append(Finding(kind="training", message=message))
        self._done.facts["inputs_sha256"] = _chained(self._done.facts.get("inputs_sha256"), feed.sha256)
        shapes = [list(array.shape) for array in feed.arrays]
        self._done.details["feeds"].append({"method": name, "from": feed.origin, "shapes": shapes})
        return feed

    def _outputs(self, session: Session | Failure, method: Method, inputs: Entries) -> list[StoredTensors] | Failure:
        if isinstance(session, Failure):
            return session
        try:
            outputs = []
            for _ in range(CALLS):
                session.feed(inputs)  # each time, since a method may change its inputs
                outputs.append(session.run(method))
            return outputs
        except Failure as failure:
            return self._after(failure)

    def _inspect(self, name: str, sessions: list[Session]) -> None:
        """Neither the profile nor the ETRecord has a say in the verdict."""
        done = self._done
        done.details["method"] = name
        for session in sessions:
            role, program = session.setup.role, session.setup.model
            if not isinstance(program, Program):
                continue
            try:
                done.attachments[f"etdump-{role}.etdp"] = dump = session.profile()
                done.details["op_time_ms"][role] = time_by_op(dump, program.methods[name])
            except (Failure, Damaged) as error:
                done.attachments.pop(f"etdump-{role}.etdp", None)
                why = self._after(error).sentence if isinstance(error, Failure) else f"{error}."
                self._findings.append(Finding(kind="profile", message=f"The {role} has no op profile. {why}"))
            if role == "candidate" and self._etrecord and role in self._sessions:
                try:
                    done.cause = first_departure(session, program.methods[name], self._etrecord, self._spec.tolerance)
                except Failure as failure:
                    done.cause = {"summary": [f"The ETRecord could not be followed. {self._after(failure).sentence}"]}

    def _time(self, name: str, entries: list[Entries]) -> list[Pair]:
        progress(f"{self._spec.name}: timing {name}")
        baseline, candidate = (
            functools.partial(timed_session, setup, name, given, self._scratch)
            for setup, given in zip(self._setups, entries, strict=True)
        )
        return time_sides(baseline, candidate, self._spec, self._done.verdict)


def _chained(earlier: str | None, digest: str) -> str:
    return hashlib.sha256(f"{earlier} {digest}".encode()).hexdigest() if earlier else digest
