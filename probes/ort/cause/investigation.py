"""The steps from a failing cell to its cause, each within a share of the time."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from bitwatch.probes.errors import Failure, Unavailable
from bitwatch.probes.family import Inquiry, reproducer_folder
from bitwatch.probes.ort.cause.faults import CRASHES, WRONG_NUMBERS, Judge, behaves_alike, worst
from bitwatch.probes.ort.cause.layer_search import LayerSearch
from bitwatch.probes.ort.cause.locate import Effects, Locator, error_by_depth
from bitwatch.probes.ort.cause.model_graph import ModelGraph, Nodes
from bitwatch.probes.ort.cause.oracles import ROLES, Oracles, side_that_looks_wrong
from bitwatch.probes.ort.cause.recurrence import FRESH_RUNS, Recurrence, recur
from bitwatch.probes.ort.cause.reduction import SMALL, Place
from bitwatch.probes.ort.cause.releases import History, OutputCheck, SpeedCheck
from bitwatch.probes.ort.cause.reproducer import run_reproducer, write_bug_report, write_reproducer
from bitwatch.probes.ort.cause.runner import Runner
from bitwatch.probes.ort.cause.trials import Subject, Trials
from bitwatch.probes.ort.cause.wording import findings_in_words
from bitwatch.probes.ort.cause.workarounds import Workarounds
from bitwatch.probes.ort.plan import Plan
from bitwatch.probes.ort.records import OrtCause, OrtDetails, Release, Role
from bitwatch.probes.ort.rounding.pins import which_round_coarsely
from bitwatch.probes.ort.rounding.review import in_words
from bitwatch.probes.ort.rounding.second_look import Files, Look, SecondLook
from bitwatch.probes.ort.session import Variant
from bitwatch.probes.ort.side import OLDEST_RELEASE, PROVIDERS, Runtimes
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.result import UNNAMED_CASE, Result
from bitwatch.probes.runtimes.packages import list_releases
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.time_limit import OutOfTime, no_time_limit, seconds_left, time_limit

REPEATS_IF_UNSTEADY = 5


class Investigation:
    def __init__(self, plan: Plan, spec: OrtSpec, result: Result, runtimes: Runtimes, scratch: Path) -> None:
        self._plan, self._spec, self._result, self._runtimes, self._scratch = plan, spec, result, runtimes, scratch
        self._judge = Judge(spec.tolerance_for, any(finding.kind == "tf32" for finding in result.findings))
        self._versions = [result.facts.get(f"{role}_version", "unknown") for role in ROLES]
        self._runners = [Runner(setup, scratch) for setup in (plan.baseline, plan.candidate)]
        self._cause = OrtCause(two_models=plan.baseline.model.sha256 != plan.candidate.model.sha256)
        self._exhibit: Place | None = None
        self._notes: list[str] = []
        self._script_outputs: list[str] = []

    def run(self, inquiry: Inquiry) -> OrtCause:
        cause, start = self._cause, time.monotonic()
        with time_limit(inquiry.seconds):
            if not self._result.status.fails:
                cause.symptom = "slower"
            elif inquiry.explain:
                with self._runners[0], self._runners[1]:
                    self._explain(reproducer_folder(self._result))
            if inquiry.bisect:
                with self._step("releases", "trying other releases"):
                    self._bisect()
        cause.slower_ops = OrtDetails.read(self._result.details).slower_ops
        if cause.symptom == "slower":
            cause.nodes = [node for each in cause.slower_ops for node in each.nodes]
        cause.nondeterministic |= "candidate" in cause.unsteady
        cause.seconds = round(time.monotonic() - start, 1)
        cause.summary = self._notes + findings_in_words(cause)
        if cause.reproducer:
            sides = [self._plan.baseline.side, self._plan.candidate.side]
            write_bug_report(Path(cause.reproducer), cause, sides, self._versions, self._script_outputs)
        return cause.completed()

    @property
    def _repeats(self) -> int:
        return REPEATS_IF_UNSTEADY if self._cause.unsteady else 1

    @contextlib.contextmanager
    def _step(self, name: str, doing: str, share: float = 1) -> Iterator[None]:
        """A step that runs out of its share leaves what it has found, and the rest of the time, to the next."""
        progress(f"{self._result.probe} / {self._result.cell}: {doing}")
        try:
            with time_limit(share * seconds_left()):
                yield
        except OutOfTime:
            self._cause.unfinished.append(name)
        else:
            self._cause.finished.append(name)

    def _explain(self, folder: Path) -> None:
        cause, whole, trials, look = self._cause, None, None, None
        with self._step("nodes", "cutting the graph down", 0.6):
            whole = self._recur()
            cause.unsteady = whole.unsteady
            if whole.fault is None:
                cause.nondeterministic = whole.unsteady != ["baseline"]
                self._notes.append(f"It is nondeterministic: it did not happen again in {FRESH_RUNS + 1} more runs.")
                return
            cause.symptom = whole.fault.symptom
            look, graphs = self._look(whole)
            trials = self._trials(whole, graphs)
            if look:
                self._search_layers(look, trials)
            else:
                self._search_graph(whole, trials)
        exhibit = self._exhibit
        if whole is None or trials is None or whole.fault is None:
            cause.unfinished += ["opinions", "optimizers", "reproducer"]
            return
        if exhibit:
            with self._step("opinions", "asking for third opinions", 0.3):
                for opinion in Oracles(exhibit.trial, self._judge, self._runners, self._runtimes).ask(self._versions):
                    cause.opinions.append(opinion)
        cause.looks_wrong = side_that_looks_wrong(cause)
        # With no node at fault in such a model, a pass that "cured" it would only be one that rounds otherwise.
        if exhibit or not look:
            with self._step("optimizers", "disabling optimiser passes", 0.5):
                cases = {setup.role: setup.cases for setup in (self._plan.baseline, self._plan.candidate)}
                cut = exhibit.trial if exhibit else None
                cures = Workarounds(whole, cut, self._judge, self._repeats, self._scratch, cases, self._is_coarse)
                cures.find(cause, {role: self._model_name(role) for role in ROLES})
        if exhibit:
            with self._step("reproducer", "writing the reproducer", 0.5):
                self._reproduce(exhibit, folder)
        if cause.symptom in WRONG_NUMBERS and (cause.builds_up or (cause.only_place is False and not look)):
            with self._step("depth", "measuring error by depth", 0.5):
                for point in error_by_depth(trials, self._judge, whole.fault.tensor):
                    cause.error_by_depth.append(point)

    @functools.cached_property
    def _is_coarse(self) -> set[bool]:
        return which_round_coarsely(self._plan.baseline.model, self._plan.candidate.model)

    def _recur(self) -> Recurrence:
        """On the worst case alone, unless the fault needs the calls before it."""
        names = [name or UNNAMED_CASE for name in self._plan.feeds.names]
        rows = OrtDetails.read(self._result.details).cases
        if len(names) > 1 and rows and rows[0].name in names:
            setups, at = [runner.setup for runner in self._runners], names.index(rows[0].name)
            for runner, setup in zip(self._runners, setups, strict=True):
                runner.setup = replace(setup, cases=[setup.cases[at]])
            own = {"comparisons": [each for each in self._result.comparisons if each.case == rows[0].name]}
            if (whole := recur(self._runners, self._result.model_copy(update=own), self._judge, self._scratch)).fault:
                return whole
            for runner, setup in zip(self._runners, setups, strict=True):
                runner.setup = setup
        return recur(self._runners, self._result, self._judge, self._scratch)

    def _look(self, whole: Recurrence) -> tuple[Look | None, Sequence[ModelGraph]]:
        """The second look, where rounding could be taken for the fault; and the graphs to search."""
        sides = whole.baseline, whole.candidate
        setups, graphs = [side.runner.setup for side in sides], [side.graph for side in sides]
        feeds = [setup.cases[whole.feed].files for setup in setups]
        outputs = [outcome for side in sides if not isinstance(outcome := side.outcomes[whole.feed], Failure)]
        with SecondLook(setups, self._scratch, graphs, tf32=self._judge.tf32) as looks:
            opened = looks.graphs_for(feeds)
            may_be_rounding = self._cause.symptom == "values" and not whole.unsteady and all(self._is_coarse)
            if may_be_rounding and self._judge.by_default.faults(*outputs):
                look = looks.at(feeds, outputs)
                if not look.adds_nothing:
                    return look, opened
        # The fault may lie in the If itself.
        return None, opened if list(opened) != graphs and self._fails_alike(whole, opened, feeds) else graphs

    def _fails_alike(self, whole: Recurrence, graphs: Sequence[ModelGraph], feeds: Sequence[Files]) -> bool:
        left, right = (
            runner.run(Variant(graph.path), [feed], self._scratch)[0]
            for runner, graph, feed in zip(self._runners, graphs, feeds, strict=True)
        )
        return any(whole.fault and fault.is_like(whole.fault) for fault in self._judge.faults(left, right))

    def _search_layers(self, look: Look, trials: Trials) -> None:
        cause, search = self._cause, LayerSearch(trials, self._judge)
        if look.is_rounding:
            cause.builds_up = True
            self._notes.append("It is only rounding, which the probe's own tolerance does not allow.")
            return
        try:
            search.locate(look)
        finally:
            cause.cuts_tried, self._exhibit = trials.count, search.place
            self._name_nodes(trials, search.place.trial.nodes if search.place else frozenset())
        if search.place is None:
            self._notes += [
                in_words(look),
                "No short cut of the graph shows more than rounding, so no nodes are named.",
            ]
        elif look.partings:
            cause.only_place = len(look.partings) == 1

    def _search_graph(self, whole: Recurrence, trials: Trials) -> None:
        effects = Effects(trials, whole, self._judge)
        locator = Locator(trials, self._judge, effects)
        try:
            self._locate(locator, trials, effects)
        finally:
            self._exhibit = self._note_place(locator, trials)

    def _name_nodes(self, trials: Trials, nodes: Nodes) -> None:
        graph = trials.candidate.graph
        self._cause.nodes = [graph.name(node) for node in sorted(nodes)]
        self._cause.ops = [graph.nodes[node].op_type for node in sorted(nodes)]

    def _trials(self, whole: Recurrence, graphs: Sequence[ModelGraph]) -> Trials:
        left, right = (
            Subject(runner, graph, runner.setup.cases[whole.feed].files)
            for runner, graph in zip(self._runners, graphs, strict=True)
        )
        self._cause.graph_nodes = len(right.graph.nodes)
        if self._cause.two_models:
            inner = right.graph.producer.keys() - right.graph.outputs.keys()
            self._judge = replace(self._judge, any_float_type=inner)
        return Trials(left, right, self._scratch)

    def _locate(self, locator: Locator, trials: Trials, effects: Effects) -> None:
        cause = self._cause
        locator.locate(self._repeats)
        if locator.shown is None or (place := locator.place) is None:
            self._notes.append("No cut of the graph fails in the same way, so no nodes can be named.")
            return
        # A small cut is cheap to run again, and this process's memory is no longer clean.
        first = locator.shown.trial
        if not cause.unsteady and not all(
            behaves_alike(first.candidate, trials.again(first).candidate)
            for _ in range(1 if place.fault.is_crash else 3)
        ):
            cause.unsteady = ["candidate"]
            locator.locate(self._repeats)
        # A random op draws by its place in the graph, so the rest of a cut model cannot repeat the whole one's outputs.
        if cause.symptom not in CRASHES and not cause.unsteady and not trials.candidate.graph.is_random:
            cause.only_place = locator.is_only_place()
        place = locator.place or place
        cause.builds_up = locator.gradual or (
            cause.only_place is False and effects.is_rounding(place.trial, place.fault)
        )

    def _note_place(self, locator: Locator, trials: Trials) -> Place | None:
        """Returns the smallest cut that shows the cell's own symptom, by the cell's own tolerance."""
        cause, graph, place = self._cause, trials.candidate.graph, locator.place
        cause.cuts_tried = trials.count
        if place is None:
            return None
        if cause.two_models and place.trial.nodes == graph.all and len(graph.all) > SMALL:
            self._notes.append("No nodes can be named: two models are cut at the tensor names that they share.")
        elif not cause.builds_up:
            self._name_nodes(trials, place.trial.nodes | locator.magnifier)
        faults = self._judge.faults(place.trial.baseline, place.trial.candidate)
        if not locator.magnifier and (fault := worst([fault for fault in faults if fault.symptom == cause.symptom])):
            return Place(place.trial, fault)
        cause.shown_by_more_nodes = place is not locator.shown
        return locator.shown

    def _reproduce(self, exhibit: Place, folder: Path) -> None:
        try:
            write_reproducer(folder, exhibit, self._runners, self._versions)
        except OSError as error:
            self._notes.append(f"The reproducer could not be written: {error}.")
            return
        self._cause.reproducer = str(folder)
        with no_time_limit():  # without the outputs that this run saves, the folder is of no use
            baseline_passes, said = run_reproducer(folder, self._runners[0])
        for _ in range(self._repeats):
            candidate_passes, output = run_reproducer(folder, self._runners[1])
            if not candidate_passes:
                break
        self._script_outputs = [said, output]
        self._cause.reproducer_confirmed = baseline_passes is True and candidate_passes is False

    def _model_name(self, role: Role) -> str:
        setup = getattr(self._plan, role)
        written = str(setup.side.model or self._spec.model)
        return (
            written
            if written.lower().endswith(".onnx") and "://" not in written and ":/" not in written
            else setup.model.path.name
        )

    def _bisect(self) -> None:
        plan, cause = self._plan, self._cause
        try:
            baseline, candidate = (Version(Version(version).public) for version in self._versions)
        except InvalidVersion:
            self._notes.append("No other release was tried, since a side did not report its version.")
            return
        if plan.candidate.side.provider not in PROVIDERS:
            self._notes.append(f"No other release was tried: no known package has {plan.candidate.side.provider}.")
            return
        package, oldest = (
            plan.candidate.side.execution_provider.package,
            max(OLDEST_RELEASE, min(baseline, candidate)),
        )
        try:
            history = History(list_releases(package, SpecifierSet(f">={oldest}")), baseline, candidate)
        except Unavailable as error:
            self._notes.append(f"No other release was tried, since they cannot be listed: {error}")
            return
        check: OutputCheck | SpeedCheck
        if self._result.status.fails:
            check = OutputCheck(
                plan, self._spec, self._judge, self._runtimes, self._scratch, self._repeats, self._exhibit
            )
            if check.fault is None:
                self._notes.append("No other release was tried, since the candidate did not fail again.")
                return
            cause.symptom = cause.symptom or check.fault.symptom
        else:
            check = SpeedCheck(plan, self._spec, self._result, self._runtimes, self._scratch)
        history.known[candidate] = Release(
            version=str(candidate), state="bad", same_symptom=True, reason="The candidate."
        )
        try:
            history.search(check)
        finally:
            cause.releases = history.releases
            cause.first_bad_version = str(history.first_bad) if history.first_bad else None
            cause.fixed_in = str(history.fixed_in) if history.fixed_in else None
