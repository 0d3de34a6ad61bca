"""Running both sides on the same inputs, method by method."""

import contextlib
import functools
import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path

from bitwatch.probes.cases.stored import StoredTensors
from bitwatch.probes.errors import Failure, UserError, one_line, suggestion
from bitwatch.probes.numerics.compare import compare_as, compare_named
from bitwatch.probes.numerics.formats import FORMATS, Array, common_type, type_name
from bitwatch.probes.numerics.verdict import ToleranceKeys, Verdict, judge, judge_failure, matches, proves_nothing
from bitwatch.probes.pte.details import ListedFeed, PteCause, PteDetails
from bitwatch.probes.pte.reader.flatbuffer import Damaged
from bitwatch.probes.pte.reader.program import Method, Program
from bitwatch.probes.pte.run import feeds
from bitwatch.probes.pte.run.etdump import first_departure, time_by_op
from bitwatch.probes.pte.run.session import Eager, Entries, PteSession
from bitwatch.probes.pte.sides import Sides
from bitwatch.probes.result import Comparison, Finding, Result, Status
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.session import Build, one_build_by_accident
from bitwatch.probes.runtimes.speed import Pair
from bitwatch.probes.runtimes.timing import add_timings, time_sides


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
        self._from_file = self._read_inputs(sides.fetch(self._spec.inputs)) if self._spec.inputs else {}
        details.feeds, details.op_time_ms = [], {}
        self.not_run: list[str] = []
        self.departure = PteCause()
        self._facts, self._fingerprints, self._attachments = dict[str, str](), dict[str, str](), dict[str, Path]()
        self._comparisons, self._findings, self._pairs = list[Comparison](), list[Finding](), list[Pair]()
        self._timed: dict[str, tuple[str, Entries]] = {}
        self._builds: dict[str, Build | None] = {}
        self._sessions: dict[str, PteSession | Failure] = {}

    def run(self) -> Verdict:
        self._starters = {role: self._sides.starter(role, model) for role, model in self._models.items()}
        obstacles = []
        with contextlib.ExitStack() as self._stack:
            for name in self._names:
                progress(f"{self._spec.name}: running {name}")
                try:
                    obstacle = self._run_method(name)
                except feeds.DoesNotFit as misfit:
                    obstacle = Verdict(Status.UNVERIFIED, f"{one_line(name, 80)} was not run: it {misfit}.")
                if obstacle:
                    obstacles.append(obstacle)
                    self.not_run.append(name)
        if not self._names:
            return Verdict(Status.UNVERIFIED, "No method takes inputs or has ops.")
        verdict = judge(self._comparisons, "output", self._comparisons, obstacles)
        verdict.findings += self._findings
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
        if misfits and not any(feed.case.tensors for feed in found.values()):
            raise UserError(f"{misfits[0]}. Save the method's inputs in their order.")
        return found

    def _run_method(self, name: str) -> Verdict | None:
        """A verdict only where the outputs were not really compared."""
        methods = self._methods(name)
        feeds.check_alike(methods)
        sessions = {role: self._loaded(role, name) for role in self._models}
        baseline = sessions["baseline"] if isinstance(sessions["baseline"], PteSession) else None
        if baseline and not baseline.has_method and len(self._names) > 1:
            reason = f'The eager model has no method "{one_line(name, 80)}". Choose with methods.'
            return Verdict(Status.UNVERIFIED, reason)
        feed = self._feed(name, baseline)
        inputs = {
            role: feed.entries(method, role, self._sides.context.scratch, isinstance(self._models[role], Eager))
            for role, method in (("baseline", methods[0]), ("candidate", methods[-1]))
        }
        self._findings += feed.findings
        old, new = (self._outputs(session, methods[-1], inputs[role]) for role, session in sessions.items())
        if isinstance(old, Failure) or isinstance(new, Failure):
            verdict = judge_failure(old, new, "check the inputs, and that the runtime is as new as the exporter.")
            verdict.reason = f"{one_line(name, 80)}: {verdict.reason}"
            return verdict
        unchecked = self._compare(name, old, new)
        if not self._timed:
            self._timed = {role: (name, entries) for role, entries in inputs.items()}
            self._inspect(name)
        try:
            for session in self._living():
                session.ask("releasing the program", "release")
        except Failure as failure:
            del self._sessions[failure.role]
            status = Status.CRASH if failure.role == "candidate" else Status.UNVERIFIED
            return Verdict(status, failure.sentence, failure)
        return Verdict(Status.UNVERIFIED, unchecked) if unchecked else None

    def _compare(self, name: str, old: list[StoredTensors], new: list[StoredTensors]) -> str | None:
        """Returns why this method's outputs prove nothing, whatever those of the others do."""
        hashes = [[outputs.sha256() for outputs in side] for side in (old, new)]
        for role, calls in zip(self._models, hashes, strict=True):
            self._fingerprints[role] = _chained(self._fingerprints.get(role), calls[0])
        bridged = self._spec.allow if self._spec.is_eager else ("shape", "precision")
        comparisons, findings = compare_outputs(name, old[0], new[0], self._spec, bridged)
        if any(first != second for first, second in hashes):
            later, _ = compare_outputs(name, old[1], new[1], self._spec, bridged)
            comparisons += [each.model_copy(update={"feed": "call 2"}) for each in later]
        self._comparisons += comparisons
        self._findings += findings
        return proves_nothing(comparisons, "output", comparisons)

    def _loaded(self, role: str, name: str) -> PteSession | Failure:
        """A process serves every method of its side, unless one of them kills it."""
        if role not in self._sessions:
            try:
                self._sessions[role] = started = self._stack.enter_context(self._starters[role]())
                self._facts |= started.facts
                self._builds[role] = started.build
            except Failure as failure:
                self._sessions[role] = failure
        session = self._sessions[role]
        try:
            if isinstance(session, PteSession):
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

    def _feed(self, name: str, baseline: PteSession | None) -> feeds.Feed:
        methods, feed = self._methods(name), self._from_file.get(name)
        if feed is None:
            if baseline and baseline.examples and (name == "forward" or len(self._names) == 1):
                feed = feeds.from_examples(baseline.examples, methods[-1])
            else:
                feed = feeds.generated(methods, self._spec.seed)
            if self._from_file and feed.case.tensors:
                feed.note(
                    f"The file of inputs does not suit {one_line(name, 80)}, whose inputs are {feed.case.origin}."
                )
        shapes = list(feed.case.shapes.values())
        if self._spec.channels_last:
            feed.orders = [feeds.CHANNELS_LAST if len(shape) == 4 else None for shape in shapes]
            if not any(feed.orders):
                feed.note(f"channels_last did nothing for {one_line(name, 80)}, which has no 4-D input.")
        if baseline and baseline.training:
            message = "The eager model is in training mode. If it has dropout or batch norm, call eval() on it."
            feed.note(message, "training")
        self._facts["inputs_sha256"] = _chained(self._facts.get("inputs_sha256"), feed.sha256)
        self._details.feeds.append(ListedFeed(method=name, origin=feed.case.origin, shapes=shapes))
        return feed

    def _outputs(self, session: PteSession | Failure, method: Method, inputs: Entries) -> list[StoredTensors] | Failure:
        """Of two calls, since what one writes to its state shows only in the next."""
        try:
            return session if isinstance(session, Failure) else [session.call(method, inputs) for _ in range(2)]
        except Failure as failure:
            return self._after(failure)

    def _inspect(self, name: str) -> None:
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
            if role == "candidate" and self._etrecord and role in self._sessions:
                try:
                    self.departure = first_departure(session, method, self._etrecord, self._spec.tolerance)
                except Failure as failure:
                    self.departure.summary = [f"The ETRecord could not be followed. {self._after(failure).sentence}"]


def _chained(earlier: str | None, digest: str) -> str:
    return hashlib.sha256(f"{earlier} {digest}".encode()).hexdigest() if earlier else digest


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
