"""The search for the place in the graph where the whole model's fault comes from."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from bitwatch.probes.cases.stored import StoredTensors
from bitwatch.probes.errors import Failure
from bitwatch.probes.numerics.formats import FORMATS
from bitwatch.probes.ort.cause.faults import SAME_BITS, WRONG_NUMBERS, Fault, Judge, worst
from bitwatch.probes.ort.cause.model_graph import Nodes
from bitwatch.probes.ort.cause.reduction import LARGE, SMALL, Place, Reducer, Test
from bitwatch.probes.ort.cause.runner import Outcome
from bitwatch.probes.ort.cause.trials import Trial, Trials

MOST_LEFT_OVER = 0.1
LEAST_JUMP = 30
"""How many times a cut's last node must multiply the error for it to count as a place, and not as build-up."""
SCAN_NODES = 32
WORSE_BY = 3
MOST_WIDENING = 8


class Effects:
    def __init__(self, trials: Trials, judge: Judge, whole: Fault, outcomes: Sequence[Outcome]) -> None:
        """`outcomes` are each side's for the whole model, and `whole` is how they differ."""
        self._trials, self._judge, self.whole = trials, judge, whole
        self._baseline, self._candidate = outcomes
        self._wrong_outputs = {fault.tensor for fault in judge.faults(self._baseline, self._candidate)}
        self._ends: dict[Path, tuple[Outcome, Outcome] | None] = {}

    def matters(self, trial: Trial) -> bool:
        """Whether the cut's difference alone, carried to the end of the model, brings about the whole's symptom."""
        return self._carried_on(trial) is None or self.reach(trial) > 0

    def reach(self, trial: Trial) -> float:
        """The size of the fault that it makes in outputs which really are wrong."""
        ends = self._carried_on(trial)
        sizes = [
            fault.size or math.ulp(0)
            for fault in (self._judge.faults(*ends) if ends else [])
            if (self.whole.symptom != "values" if fault.is_crash else fault.is_like(self.whole))
            and (fault.is_crash or fault.tensor in self._wrong_outputs)
        ]
        return max(sizes, default=0)

    def is_enough(self, trial: Trial, most_left_over: float = MOST_LEFT_OVER) -> bool:
        """Whether the baseline gives nearly the candidate's outputs, once it takes the candidate's results here."""
        ends = self._carried_on(trial)
        if ends is None or isinstance(ends[1], Failure) or isinstance(self._baseline, Failure):
            return False
        allowed = most_left_over * (self.whole.size if math.isfinite(self.whole.size) else 1)
        left_over = self._judge.faults(StoredTensors(self._baseline.files | ends[1].files), self._candidate)
        return all(fault.size <= allowed for fault in left_over)

    def is_real(self, fault: Fault) -> bool:
        """Whether the tensor differs with all that leads up to it in place. Cutting can let a bad fusion fire."""
        graph = self._trials.candidate.graph
        if fault.tensor not in graph.producer:
            return True
        trial = self._trials.run_up_to(fault.tensor)
        found = self._judge.faults(trial.baseline, trial.candidate) if trial else [fault]
        return any(each.symptom != "values" or each.size >= MOST_LEFT_OVER * min(fault.size, 1) for each in found)

    def is_rounding(self, trial: Trial, fault: Fault) -> bool:
        """Whether its error is one step of a quantiser, or what the coarsest float type at its edge would explain."""
        graph = self._trials.candidate.graph
        if isinstance(trial.candidate, Failure) or fault.tensor not in graph.producer:
            return False
        # A quantiser that is wrong by itself is a fault; one that follows other nodes only rounds what they give it.
        if graph.nodes[graph.producer[fault.tensor]].op_type.endswith("QuantizeLinear") and fault.is_off_by_one:
            return len(trial.nodes) > 1
        edge = [*trial.candidate.files.values(), *(each for piece in trial.pieces for each in piece.cut.feed.values())]
        return any(fault.size <= (FORMATS[each.dtype].default_tolerance or 0) for each in edge if each.dtype in FORMATS)

    def _carried_on(self, trial: Trial) -> tuple[Outcome, Outcome] | None:
        if trial.folder not in self._ends:
            self._ends[trial.folder] = self._trials.carried_on(trial)
        return self._ends[trial.folder]


class Locator:
    """`shown` and `origin` hold the best so far, whenever time runs out."""

    def __init__(self, trials: Trials, judge: Judge, effects: Effects) -> None:
        self._trials, self._judge, self._effects, self._whole = trials, judge, effects, effects.whole
        self._model_graph = trials.candidate.graph
        self._reducer = Reducer(trials, self._is_gradual, fresh_process=self._whole.symptom == "signal")
        self.shown: Place | None = None
        """The smallest cut with the whole's symptom."""
        self.origin: Place | None = None
        """A smaller one that starts it, such as the wrong shape behind an error."""
        self.magnifier: frozenset[int] = frozenset()
        """The node that makes a fault of an origin that is only rounding."""
        self.gradual = False

    @property
    def place(self) -> Place | None:
        return self.origin or self.shown

    def locate(self, repeats: int, within: Nodes | None = None) -> None:
        """A second search starts from the first one's result."""
        reducer, effects, within = self._reducer, self._effects, within or self._model_graph.all
        start, reducer.repeats = self.shown.trial.nodes if self.shown else within, repeats
        try:
            found = reducer.smallest(start, self._is_like_whole)
            if (
                found
                and not self._whole.is_crash
                and not self._is_gradual(found)
                and not self._counts(found.trial, found.fault)
            ):
                # It never reaches the outputs, as under a mask, or the cutting made it. Now each cut must prove itself.
                reducer.smallest(
                    within, self._and(lambda trial, fault: effects.matters(trial) and effects.is_real(fault))
                )
        finally:
            self.shown = reducer.best or self.shown
        self._trace_origin()

    def is_only_place(self) -> bool:
        """Where the place is not enough, this moves to a wider one that is, or else to the worst."""
        place = self.place
        assert place
        if not self.gradual and (self._effects.is_enough(place.trial) or self._widen(place)):
            return True
        if worse := self._worse_than(place):
            self.shown = worse
            self._trace_origin()
        return bool(worse and self.place and self._effects.is_enough(self.place.trial))

    def _counts(self, trial: Trial, fault: Fault) -> bool:
        return self._effects.matters(trial) and (self._effects.is_enough(trial) or self._effects.is_real(fault))

    def _is_like_whole(self, trial: Trial) -> Fault | None:
        return worst(
            [each for each in self._judge.faults(trial.baseline, trial.candidate) if each.is_like(self._whole)]
        )

    def _and(self, condition: Callable[[Trial, Fault], bool]) -> Test:
        return lambda trial: fault if (fault := self._is_like_whole(trial)) and condition(trial, fault) else None

    def _trace_origin(self) -> None:
        self.origin, self.magnifier = None, frozenset()
        # By more than rounding, whatever the probe's own tolerance.
        if (found := self._departure(self._judge.by_default)) and self._counts(found.trial, found.fault):
            self.origin = found
        self.gradual = bool(self.place and self._is_gradual(self.place))
        if self.origin or self.gradual or self._whole.is_crash or not self._trials.cut_points.one_model:
            return
        if self.shown and (found := self._departure(SAME_BITS)) and self._effects.is_enough(found.trial):
            self.origin, self.magnifier = found, frozenset([max(self.shown.trial.nodes)])

    def _departure(self, judge: Judge) -> Place | None:
        """The smallest part of the shown cut in which the sides differ at all, by this judge."""

        def departs(trial: Trial) -> Fault | None:
            faults = judge.faults(trial.baseline, trial.candidate)
            return worst([fault for fault in faults if not fault.is_crash or fault.is_like(self._whole)])

        if self.shown is None or len(nodes := self.shown.trial.nodes) <= SMALL:
            return None
        found = self._reducer.smallest(nodes, departs)
        return found if found and len(found.trial.nodes) < len(nodes) else None

    def _widen(self, place: Place) -> bool:
        """Half of a pattern may fuse too, and be wrong in its own way. Then the rest of the graph is sound."""
        graph, cut_points, nodes = self._model_graph, self._trials.cut_points, place.trial.nodes
        rest = self._trials.run(cut_points.with_weights(graph, cut_points.closed(graph.all - graph.constant - nodes)))
        if rest and self._is_like_whole(rest):
            return False
        near = range(min(nodes - graph.constant, default=0) - LARGE // 2, max(nodes) + LARGE // 2)
        found = self._reducer.smallest(
            graph.all.intersection(near), self._and(lambda trial, _: self._effects.is_enough(trial))
        )
        if found is None or len(found.trial.nodes) > len(nodes) + MOST_WIDENING:
            return False
        self.shown, self.origin, self.magnifier = found, None, frozenset()
        return True

    def _worse_than(self, place: Place) -> Place | None:
        """Halving stops at the first place that fails, which may be slight, or mere noise, ahead of a gross fault."""
        effects, found = self._effects, None
        if len(self._model_graph.all) <= SCAN_NODES and not self.gradual:
            least = WORSE_BY * effects.reach(place.trial)
            others = self._model_graph.all - place.trial.nodes
            found = self._reducer.smallest(others, self._and(lambda trial, _: effects.reach(trial) > least))
        elif (sizes := self._scan()) and (size := max(sizes.values())) > WORSE_BY * place.fault.size:
            window = max(sizes, key=sizes.__getitem__)
            found = self._reducer.smallest(window, self._and(lambda _, fault: fault.size >= size / WORSE_BY))
        return (
            found
            if found and not self._is_gradual(found, by_size=True) and self._counts(found.trial, found.fault)
            else None
        )

    def _scan(self) -> dict[frozenset[int], float]:
        """The error that each of many short, overlapping stretches of the graph makes by itself."""
        graph, cut_points = self._model_graph, self._trials.cut_points
        items, sizes = sorted(graph.all - graph.constant), {}
        for start in range(0, len(items), SCAN_NODES // 2):
            nodes = cut_points.with_weights(graph, cut_points.closed(frozenset(items[start : start + SCAN_NODES])))
            if nodes not in sizes and (trial := self._trials.run(nodes)):
                sizes[nodes] = fault.size if (fault := self._is_like_whole(trial)) else 0
                trial.discard()
        return sizes

    def _is_gradual(self, place: Place, by_size: bool = False) -> bool:
        """`by_size` says that the cut was made to reach a size, so that a shorter one may have the symptom too."""
        nodes, size = place.trial.nodes, place.fault.size
        if len(nodes - self._model_graph.constant) <= SMALL or place.fault.symptom not in WRONG_NUMBERS:
            return False
        cut_points = self._trials.cut_points
        last = self._model_graph.producer.get(place.fault.tensor or "", max(nodes))
        inside = set(self._model_graph.writes(nodes))

        def is_edge(name: str) -> bool:
            return name not in inside or cut_points.carries(name)

        # The tensors that the last node reads, or the nearest before them that can be shown.
        tail = self._model_graph.upstream(self._model_graph.nodes[last].output, is_edge)
        before = [name for name in self._model_graph.needs(tail) if name in inside]
        earlier = self._trials.run(self._model_graph.upstream(before, lambda name: name not in inside), before)
        if earlier is None or (not by_size and self._is_like_whole(earlier)):
            return False
        sizes = [each.error_size for each in self._judge.compare(earlier.baseline, earlier.candidate)]
        return LEAST_JUMP * max(sizes, default=0) > size
