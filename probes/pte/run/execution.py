"""Running both sides on the same inputs, case by case and method by method."""

import contextlib
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bitwatch.probes.cases.stored import StoredTensors, chained
from bitwatch.probes.errors import Failure, UserError, one_line, suggestion
from bitwatch.probes.files.flatbuffer import Damaged
from bitwatch.probes.numerics.compare import compare_as, compare_named
from bitwatch.probes.numerics.formats import FORMATS, Array, common_type, type_name
from bitwatch.probes.numerics.verdict import (
    Tally,
    ToleranceKeys,
    Verdict,
    judge,
    judge_failure,
    matches,
    proves_nothing,
)
from bitwatch.probes.pte.details import ListedFeed, PteCause, PteDetails
from bitwatch.probes.pte.diff.dataflow import Dataflow
from bitwatch.probes.pte.reader.program import Method, Program
from bitwatch.probes.pte.run import feeds
from bitwatch.probes.pte.run.cases import Cases, MethodsCase
from bitwatch.probes.pte.run.etdump import first_departure, time_by_op
from bitwatch.probes.pte.run.session import Eager, Entries, PteSession
from bitwatch.probes.pte.sides import Sides
from bitwatch.probes.result import Comparison, Finding, Result, Status
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.session import Build, one_build_by_accident
from bitwatch.probes.runtimes.speed import Pair
from bitwatch.probes.runtimes.timing import add_timings, time_sides

MOST_FINDINGS = 100


@dataclass
class _CaseRun:
    name: str | None
    comparisons: list[Comparison] = field(default_factory=list)
    obstacles: list[Verdict] = field(default_factory=list)
    fed: dict[str, Entries] = field(default_factory=dict)
    """What the candidate got, by method."""


class Execution:
    """The first method that runs on both sides is also the one that is profiled, timed and followed in an ETRecord."""

    def __init__(self, sides: Sides, old: Program | Eager, new: Program, details: PteDetails) -> None:
        """Finds bad input, which should not wait for an environment to be built. Running fills `details`."""
        self._sides, self._spec, self._details = sides, sides.spec, details
        self._models = {"baseline": old, "candidate": new}
        self._programs = [model for model in (old, new) if isinstance(model, Program)]
        self._etrecord = sides.etrecord()
        self._names = self._method_names()
        self._check_output_names()
        self._given = sides.evaluation_set()
        self._cases = Cases(self._given, {name: self._methods(name) for name in self._names})
        if self._cases.dataset:
            details.dataset = self._cases.dataset
        details.feeds, details.op_time_ms = [], {}
        self.not_run: list[str] = []
        self.departure = PteCause()
        self._facts, self._fingerprints, self._attachments = dict[str, str](), dict[str, str](), dict[str, Path]()
        self._findings, self._pairs = list[Finding](), list[Pair]()
        self._timed: dict[str, tuple[str, Entries]] = {}
        self._builds: dict[str, Build | None] = {}
        self._sessions: dict[str, PteSession | Failure] = {}
        self._stays_loaded = False
        self._dead: str | None = None
        """The role of a side that has died."""
        self._only_empty: dict[str, str | None] = {}
        """By method: why it proves nothing, for as long as every case has given only empty outputs."""

    def run(self) -> Verdict:
        self._starters = {role: self._sides.starter(role, model) for role, model in self._models.items()}
        if not self._names:
            return Verdict(Status.UNVERIFIED, "No method takes inputs or has ops.")
        with contextlib.ExitStack() as self._stack:
            verdict = self._run_cases() if len(self._cases) > 1 else self._run_alone()
        findings = [*verdict.findings, *self._findings, *(self._given.findings if self._given else [])]
        verdict.findings = list({(each.kind, each.message): each for each in findings}.values())
        named = [self._spec.side_of(role).python for role in self._models]
        verdict.withhold_pass(one_build_by_accident(self._builds.get("baseline"), self._builds.get("candidate"), named))
        if self._timed and self._spec.timing and verdict.status is not Status.CRASH:
            progress(f"{self._spec.name}: timing {self._details.method}")
            old, new = (functools.partial(start, self._timed[role]) for role, start in self._starters.items())
            self._pairs = time_sides(old, new, self._spec, verdict)
        return verdict

    def add_to(self, result: Result) -> None:
        result.facts |= self._facts
        result.fingerprints, result.attachments = self._fingerprints, self._attachments
        add_timings(result, self._pairs, self._spec.max_slowdown)
        if self.departure.summary:
            result.findings.append(Finding(kind="etrecord", message=" ".join(self.departure.summary)))

    def _method_names(self) -> list[str]:
        shared = [name for name in self._programs[-1].methods if name in self._programs[0].methods]
        for name in self._spec.methods:
            if name not in shared:
                raise UserError(f'methods: "{one_line(name, 80)}" is not on both sides. {suggestion(name, shared)}')
        names = [name for name in shared if not self._programs[-1].methods[name].is_constant]
        return list(dict.fromkeys(self._spec.methods)) or sorted(names, key=lambda name: name != "forward")

    def _check_output_names(self) -> None:
        outputs = [
            f"{one_line(name, 80)}[{number}]"
            for name in self._names
            for number in range(sum(len(value.leaves()) for value in self._programs[-1].methods[name].outputs))
        ]
        for key in self._spec.output_tolerance:
            if not any(matches(output, key) or output.rpartition("[")[0] == key for output in outputs):
                raise UserError(
                    f'output_tolerance: there is no output "{one_line(key, 80)}". {suggestion(key, outputs)}'
                )

    def _methods(self, name: str) -> list[Method]:
        return [program.methods[name] for program in self._programs]

    def _run_alone(self) -> Verdict:
        [case], tally = self._cases, Tally()
        done = self._run_case(case, is_last=True)
        verdict = judge(done.comparisons, "output", done.comparisons, done.obstacles)
        tally.add_judged(case.name, verdict)
        return tally.count_into(verdict) if self._given else verdict

    def _run_cases(self) -> Verdict:
        tally, worst = Tally(), _CaseRun(None)
        for number, case in enumerate(self._cases, 1):
            if self._dead:  # one that hangs might do so on every case
                tally.add_unchecked(case.name, f"The {self._dead} died on another case.")
                continue
            done = self._run_case(case, is_last=number == len(self._cases))
            if done.obstacles:
                tally.add_obstacle(case.name, judge(done.comparisons, "output", done.comparisons, done.obstacles))
            else:
                tally.add(case.name, done.comparisons, [each for each in done.comparisons if each.elements])
            worst = done if tally.worst.name == case.name else worst
        if (method := self._details.method) in worst.fed and method and self._etrecord and not self._dead:
            self._follow_etrecord(method, worst.fed[method])
        verdict = tally.verdict()
        verdict.withhold_pass(next(filter(None, self._only_empty.values()), None))
        return verdict

    def _run_case(self, case: MethodsCase, is_last: bool) -> _CaseRun:
        done = _CaseRun(case.name)
        for name, feed in case.feeds.items():
            progress(f"{self._spec.name}: running {name}" + (f" on {case.name}" if case.name else ""))
            try:
                obstacle = self._run_method(name, feed, done, is_last)
            except feeds.DoesNotFit as misfit:
                obstacle = Verdict(Status.UNVERIFIED, f"{one_line(name, 80)} was not run: it {misfit}.")
            if obstacle:
                obstacle.reason = f"With {case.name}: {obstacle.reason}" if case.name else obstacle.reason
                done.obstacles.append(obstacle)
                self.not_run += [name] if name not in self.not_run else []
        return done

    def _run_method(self, name: str, given: feeds.Feed | None, done: _CaseRun, is_last: bool) -> Verdict | None:
        """A verdict only where the outputs were not really compared."""
        methods = self._methods(name)
        feeds.check_alike(methods)
        sessions = {role: self._loaded(role, name) for role in self._models}
        self._stays_loaded = False
        baseline = sessions["baseline"] if isinstance(sessions["baseline"], PteSession) else None
        if baseline and not baseline.has_method and len(self._names) > 1:
            reason = f'The eager model has no method "{one_line(name, 80)}". Choose with methods.'
            return Verdict(Status.UNVERIFIED, reason)
        feed = self._feed(name, given, baseline)
        inputs = {
            role: feed.entries(method, role, self._sides.context.scratch, isinstance(self._models[role], Eager))
            for role, method in (("baseline", methods[0]), ("candidate", methods[-1]))
        }
        self._note(feed.findings)
        old, new = (self._outputs(session, methods[-1], inputs[role]) for role, session in sessions.items())
        if isinstance(old, Failure) or isinstance(new, Failure):
            verdict = judge_failure(old, new, "check the inputs, and that the runtime is as new as the exporter.")
            verdict.reason = f"{one_line(name, 80)}: {verdict.reason}"
            deaths = (each.role for each in (old, new) if isinstance(each, Failure) and each.kind == "died")
            self._dead = next(deaths, self._dead)
            return verdict
        done.fed[name] = inputs["candidate"]
        unchecked, repeats = self._compare(name, old, new, done)
        if not self._timed:
            self._timed = {role: (name, entries) for role, entries in inputs.items()}
            self._profile(name)
            if len(self._cases) == 1:
                self._follow_etrecord(name)
        # Loading can take longer than a call, but what a method keeps from one case must not reach the next.
        self._stays_loaded = not is_last and repeats and self._is_one_stateless_method
        try:
            for session in () if self._stays_loaded else self._living():
                session.ask("releasing the program", "release")
        except Failure as failure:
            del self._sessions[failure.role]
            self._dead = failure.role
            status = Status.CRASH if failure.role == "candidate" else Status.UNVERIFIED
            return Verdict(status, failure.sentence, failure)
        return Verdict(Status.UNVERIFIED, unchecked) if unchecked else None

    @functools.cached_property
    def _is_one_stateless_method(self) -> bool:
        return len(self._names) == 1 and not any(Dataflow(each).state() for each in self._methods(self._names[0]))

    def _compare(
        self, name: str, old: list[StoredTensors], new: list[StoredTensors], done: _CaseRun
    ) -> tuple[str | None, bool]:
        """Why this method's outputs prove nothing, whatever the others' do, and whether its two calls gave the same."""
        hashes = [[outputs.sha256() for outputs in side] for side in (old, new)]
        for role, calls in zip(self._models, hashes, strict=True):
            self._fingerprints[role] = chained(self._fingerprints.get(role), calls[0])
        bridged = self._spec.allow if self._spec.is_eager else ("shape", "precision")
        first, findings = compare_outputs(name, old[0], new[0], self._spec, bridged)
        comparisons = [each.model_copy(update={"feed": done.name}) for each in first]
        if not (repeats := all(first == second for first, second in hashes)):
            later, _ = compare_outputs(name, old[1], new[1], self._spec, bridged)
            label = f"{done.name}, call 2" if done.name else "call 2"
            comparisons += [each.model_copy(update={"feed": label}) for each in later]
        for stored in (each for outputs in (*old, *new) for each in outputs.files.values()):
            stored.file.unlink()
        done.comparisons += comparisons
        self._note(findings)
        unchecked = proves_nothing(comparisons, "output", comparisons)
        # Empty outputs are a fair answer to one case of several, such as a picture with nothing in it to detect.
        if len(self._cases) > 1 and not any(each.elements for each in comparisons):
            self._only_empty.setdefault(name, unchecked)
            return None, repeats
        self._only_empty[name] = None
        return unchecked, repeats

    def _note(self, findings: list[Finding]) -> None:
        """Many cases may each have a finding of their own, such as one that gives a shape."""
        for finding in findings:
            if finding not in self._findings and len(self._findings) < MOST_FINDINGS:
                self._findings.append(finding)

    def _loaded(self, role: str, name: str) -> PteSession | Failure:
        """A process serves every method of its side, unless one of them kills it."""
        if not (was_running := role in self._sessions):
            try:
                self._sessions[role] = started = self._stack.enter_context(self._starters[role]())
                self._facts |= started.facts
                self._builds[role] = started.build
            except Failure as failure:
                self._sessions[role] = failure
        session = self._sessions[role]
        try:
            if isinstance(session, PteSession) and not (self._stays_loaded and was_running):
                session.load(name)
        except Failure as failure:
            return self._after(failure)
        return session

    def _living(self) -> list[PteSession]:
        return [session for role in self._models if isinstance(session := self._sessions.get(role), PteSession)]

    def _after(self, failure: Failure) -> Failure:
        if failure.kind == "died":
            del self._sessions[failure.role]
        return failure

    def _feed(self, name: str, feed: feeds.Feed | None, baseline: PteSession | None) -> feeds.Feed:
        methods = self._methods(name)
        if feed is None:
            if baseline and baseline.examples and (name == "forward" or len(self._names) == 1):
                feed = feeds.from_examples(baseline.examples, methods[-1])
            else:
                feed = feeds.generated(methods, self._spec.seed)
            if self._given and feed.case.tensors:
                unsuited = "The file of inputs does not suit" if len(self._cases) == 1 else "No case suits"
                feed.note(f"{unsuited} {one_line(name, 80)}, whose inputs are {feed.case.origin}.")
        shapes = list(feed.case.shapes.values())
        if self._spec.channels_last:
            feed.orders = [feeds.CHANNELS_LAST if len(shape) == 4 else None for shape in shapes]
            if not any(feed.orders):
                feed.note(f"channels_last did nothing for {one_line(name, 80)}, which has no 4-D input.")
        if baseline and baseline.training:
            message = "The eager model is in training mode. If it has dropout or batch norm, call eval() on it."
            feed.note(message, "training")
        self._facts["inputs_sha256"] = chained(self._facts.get("inputs_sha256"), feed.sha256)
        if all(each.method != name for each in self._details.feeds):
            self._details.feeds.append(ListedFeed(method=name, origin=feed.case.origin, shapes=shapes))
        return feed

    def _outputs(self, session: PteSession | Failure, method: Method, inputs: Entries) -> list[StoredTensors] | Failure:
        """Of two calls, since what one writes to its state shows only in the next."""
        try:
            return session if isinstance(session, Failure) else [session.call(method, inputs) for _ in range(2)]
        except Failure as failure:
            return self._after(failure)

    def _profile(self, name: str) -> None:
        """Neither the profile nor the ETRecord has a say in the verdict."""
        self._details.method = name
        for session in self._living():
            if not isinstance(session.model, Program):
                continue
            role, method, dump = session.role, session.model.methods[name], session.new_folder() / "etdump.etdp"
            try:
                session.ask("profiling the method", "profile", path=str(dump))
                self._details.op_time_ms[role] = time_by_op(dump, method)
                self._attachments[f"etdump-{role}.etdp"] = dump
            except (Failure, Damaged) as error:
                why = self._after(error).sentence if isinstance(error, Failure) else f"{error}."
                self._findings.append(Finding(kind="profile", message=f"The {role} has no op profile. {why}"))

    def _follow_etrecord(self, name: str, inputs: Entries | None = None) -> None:
        """On `inputs`, or else on those that the candidate was last fed."""
        if not (self._etrecord and isinstance(session := self._sessions.get("candidate"), PteSession)):
            return
        try:
            if inputs is not None:
                session.load(name)
                session.feed(inputs)
            self.departure = first_departure(session, self._methods(name)[-1], self._etrecord, self._spec.tolerance)
        except Failure as failure:
            self.departure.summary = [f"The ETRecord could not be followed. {self._after(failure).sentence}"]


def compare_outputs(
    method: str, old: Mapping[str, Array], new: Mapping[str, Array], keys: ToleranceKeys, bridged: Collection[str]
) -> tuple[list[Comparison], list[Finding]]:
    """Across the kinds of change in `bridged`, which are judged elsewhere, the values are still compared."""
    comparisons, findings = [], []
    for number in dict.fromkeys([*old, *new]):
        name = f"{one_line(method, 80)}[{number}]"
        sides = [{name: side[number]} if number in side else {} for side in (old, new)]
        common = None
        if all(sides):
            left, right = sides[0][name], sides[1][name]
            was = f"{type_name(left)} {list(left.shape)}", f"{type_name(right)} {list(right.shape)}"
            if "shape" in bridged and left.squeeze().shape == right.squeeze().shape:
                right = sides[1][name] = right.reshape(left.shape)
            if "precision" in bridged and left.dtype != right.dtype and _have_default_tolerance(left, right):
                common = common_type(left, right)
            if was[0] != was[1] and left.shape == right.shape and (common or left.dtype == right.dtype):
                message = f"{name} is {was[0]} on the baseline and {was[1]} on the candidate. Its values were compared."
                findings.append(Finding(kind="outputs", message=message))
        if common:
            comparisons.append(compare_as(common, name, left, right, keys.tolerance_for(name)))
        else:
            comparisons += compare_named(sides[0], sides[1], keys.tolerance_for)
    return comparisons, findings


def _have_default_tolerance(*arrays: Array) -> bool:
    return all((number := FORMATS.get(type_name(each))) and number.default_tolerance for each in arrays)
