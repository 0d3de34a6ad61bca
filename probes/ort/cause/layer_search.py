"""The search for nodes in a model that magnifies rounding, where any long cut fails and so proves nothing."""

import math
from collections.abc import Iterator

import numpy as np

from bitwatch.probes.errors import Failure
from bitwatch.probes.numerics.formats import FORMATS, Array, type_name
from bitwatch.probes.ort.cause.faults import Fault, Judge, worst
from bitwatch.probes.ort.cause.model_graph import Nodes
from bitwatch.probes.ort.cause.reduction import Place, Reducer
from bitwatch.probes.ort.cause.trials import Trial, Trials
from bitwatch.probes.ort.rounding.layers import changed_nodes
from bitwatch.probes.ort.rounding.pins import closed_quantisers, quantises
from bitwatch.probes.ort.rounding.second_look import Look, Parting
from bitwatch.probes.ort.rounding.steps import beyond_a_step

WINDOW = 32
GROSS = 0.03
"""A relative error that rounding does not reach across one quantiser."""
LEAST_SHARE = 0.25
"""Of a layer's error. A part of it that makes less may be only rounding."""


class LayerSearch:
    """`place` holds the best so far, whenever time runs out."""

    def __init__(self, trials: Trials, judge: Judge) -> None:
        self._trials, self._judge, self._graph = trials, judge.by_default, trials.candidate.graph
        self._reducer = Reducer(trials, lambda _: False, fresh_process=False)
        self.place: Place | None = None

    def locate(self, look: Look) -> None:
        """Within the first layer that parted. Failing that, a pin may have undone the fault's fusion."""
        if look.partings and self.within(look.partings[0]):
            return
        for nodes in self._windows():
            if (found := self._reduce(nodes, GROSS)) and self._crosses_one_quantiser_at_most(found.trial.nodes):
                self.place = found
                return

    def within(self, parting: Parting) -> Place | None:
        changed = changed_nodes(self._trials.baseline.graph, self._graph, parting.nodes)
        try:
            for nodes in dict.fromkeys([changed, parting.own_nodes, parting.nodes]):
                if nodes and self._reduce(nodes, least=0):
                    return self._reducer.best
        finally:
            self.place = self._reducer.best
        return None

    def _windows(self) -> Iterator[Nodes]:
        places = sorted(self._graph.all - self._graph.constant)
        return (frozenset(places[start : start + WINDOW]) for start in range(0, len(places), WINDOW // 2))

    def _reduce(self, nodes: Nodes, least: float) -> Place | None:
        cut_points = self._trials.cut_points
        nodes = cut_points.with_weights(self._graph, cut_points.closed(nodes))
        if (trial := self._trials.run(nodes)) is None:
            return None
        size = max(self._errors(trial).values(), default=0)
        trial.discard()
        if size <= least:
            return None
        least = max(least, LEAST_SHARE * min(size, 1))
        return self._reducer.smallest(
            nodes, lambda trial: worst([fault for fault, size in self._errors(trial).items() if size >= least])
        )

    def _errors(self, trial: Trial) -> dict[Fault, float]:
        if isinstance(trial.baseline, Failure) or isinstance(trial.candidate, Failure):
            return {}
        errors = {}
        for fault in self._judge.faults(trial.baseline, trial.candidate):
            if fault.symptom != "values" or fault.tensor is None:
                errors[fault] = math.inf
            elif size := _relative_error(trial.baseline[fault.tensor], trial.candidate[fault.tensor]):
                errors[fault] = size
        return errors

    def _crosses_one_quantiser_at_most(self, nodes: Nodes) -> bool:
        graph, inside = self._graph, set(self._graph.writes(nodes))
        quantisers = [graph.nodes[place] for place in nodes - graph.constant if quantises(graph.nodes[place])]
        return sum(node.input[0] in inside for node in quantisers) <= 1 and nodes.isdisjoint(closed_quantisers(graph))


def _relative_error(baseline: Array, candidate: Array) -> float:
    """The RMS of the error over that of the values, which a few flipped steps hardly move."""
    if type_name(baseline) not in FORMATS:
        return math.inf
    left, right = baseline.astype(np.float64), candidate.astype(np.float64)
    if type_name(baseline) in ("int8", "uint8"):
        if beyond_a_step(left, right, 1) is None:
            return 0
        left, right = left - np.median(left), right - np.median(left)
    finite = np.isfinite(left) & np.isfinite(right)
    error, size = (float(np.linalg.norm(each)) for each in (right[finite] - left[finite], left[finite]))
    return error / size if size else math.inf
