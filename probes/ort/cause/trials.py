"""Running a cut of the graph on both sides, with the baseline's values at its edge."""

import copy
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bitwatch.probes.cases.stored import Stored, StoredTensors, store
from bitwatch.probes.errors import Failure
from bitwatch.probes.numerics.formats import FORMATS
from bitwatch.probes.ort.cause.cut_points import CutPoints
from bitwatch.probes.ort.cause.model_graph import CutModel, ModelGraph, Nodes, Shape, cut_model
from bitwatch.probes.ort.cause.runner import Outcome, Runner
from bitwatch.probes.ort.session import Variant

# Up to this many nodes, one run that shows every tensor is cheaper than a run for each later cut.
FEW_NODES = 64
CONTAINERS = ("sequence", "map")


@dataclass(frozen=True)
class Subject:
    """One side: its process, its model and the inputs on which the cell failed."""

    runner: Runner
    graph: ModelGraph
    feed: Mapping[str, Stored]


@dataclass(frozen=True)
class Piece:
    """A cut, saved for one side."""

    cut: CutModel
    path: Path
    earlier: Sequence[Mapping[str, Stored]] = ()
    """Its inputs in the calls that must come first."""

    @property
    def feeds(self) -> list[Mapping[str, Stored]]:
        return [*self.earlier, self.cut.feed]

    def run(self, runner: Runner, folder: Path, opt: str | None = None) -> Outcome:
        return self.renamed(runner.run(Variant(self.path, opt), self.feeds, folder)[-1])

    def renamed(self, outcome: Outcome) -> Outcome:
        if isinstance(outcome, Failure):
            return outcome
        return StoredTensors({self.cut.outputs.get(name, name): file for name, file in outcome.files.items()})


@dataclass(frozen=True)
class Trial:
    nodes: Nodes
    """Of the candidate's model."""
    pieces: tuple[Piece, Piece]
    baseline: Outcome
    candidate: Outcome
    folder: Path
    fixed_shapes: bool

    def discard(self) -> None:
        shutil.rmtree(self.folder)
        for piece in self.pieces:
            piece.path.unlink(missing_ok=True)


class Trials:
    def __init__(self, baseline: Subject, candidate: Subject, scratch: Path) -> None:
        self.baseline, self.candidate, self._scratch = baseline, candidate, scratch
        self.cut_points = CutPoints(baseline.runner, baseline.graph, candidate.runner, candidate.graph)
        self.fixed_shapes = self.cut_points.inputs_are_static
        """Whether cuts declare the shapes of their inputs in full, or leave open what the whole model leaves open."""
        self.count = 0
        self._kept = Path(tempfile.mkdtemp(dir=scratch))
        self._values = dict(baseline.feed)
        self.earlier: list[Trials] = []
        """On the cases that a session must have run for this one to fail."""

    def on_case(self, baseline: Mapping[str, Stored], candidate: Mapping[str, Stored]) -> "Trials":
        other = copy.copy(self)
        other.baseline, other.candidate = replace(self.baseline, feed=baseline), replace(self.candidate, feed=candidate)
        other._kept, other._values = Path(tempfile.mkdtemp(dir=self._scratch)), dict(baseline)
        other.earlier, other.count = [], 0
        return other

    def run(self, nodes: Nodes, outputs: Collection[str] | None = None) -> Trial | None:
        """`nodes` must be closed, as `CutPoints.closed` makes them. None if the baseline cannot supply their inputs."""
        graph, outputs = self.candidate.graph, outputs or self.cut_points.outputs_of(nodes)
        own = self.cut_points.baseline_nodes(nodes, outputs)
        needed = [
            *self.baseline.graph.needs(own),
            *(name for name in graph.needs(nodes) if name in graph.producer),
        ]
        if not outputs or not self._compute(needed):
            return None
        earlier = [each for each in self.earlier if each._compute(needed)]
        left = self._piece(self.baseline.graph, own, outputs, self._values)
        left = right = _after(left, [each._values for each in earlier])
        if graph is not self.baseline.graph:
            right = self._piece(graph, nodes, outputs, self._candidates_values(nodes))
            right = _after(right, [each._candidates_values(nodes) for each in earlier])
        self.count += 1
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        expected = self._keep(left.run(self.baseline.runner, folder))
        return Trial(
            nodes, (left, right), expected, right.run(self.candidate.runner, folder), folder, self.fixed_shapes
        )

    def run_up_to(self, name: str) -> Trial | None:
        """All that leads to a tensor, from the model's own inputs as the model declares them."""
        usual, self.fixed_shapes = self.fixed_shapes, False
        try:
            return self.run(self.candidate.graph.upstream([name]), [name])
        finally:
            self.fixed_shapes = usual

    def again(self, trial: Trial) -> Trial:
        return replace(trial, candidate=trial.pieces[1].run(self.candidate.runner, trial.folder))

    def carried_on(self, trial: Trial) -> tuple[Outcome, Outcome] | None:
        """The model's outputs, when the baseline runs the rest of it from each side's results for the cut."""
        if isinstance(trial.baseline, Failure) or isinstance(trial.candidate, Failure):
            return None
        graph = self.baseline.graph
        sides = [
            {
                name: self._in_type(stored, trial.baseline.files.get(name, stored).dtype)
                for name, stored in files.items()
            }
            for files in (trial.baseline.files, trial.candidate.files)
        ]
        after = graph.downstream(sides[0])
        outputs = [name for name in graph.outputs if graph.producer.get(name) in after and name not in sides[0]]
        rest = graph.upstream(
            outputs, lambda name: name in sides[0] or (name in self._values and graph.producer.get(name) not in after)
        )
        rest = self.cut_points.with_weights(graph, rest, keep_out=sides[0].keys())
        ends: list[Outcome] = [StoredTensors({}), StoredTensors({})]
        if outputs:
            ends = self._run_rest(rest, outputs, sides, trial.folder)
        for end, files in zip(ends, sides, strict=True):
            if not isinstance(end, Failure):
                end.files |= {
                    name: file for name, file in files.items() if name in graph.outputs or name not in graph.producer
                }
        return ends[0], ends[1]

    def _run_rest(self, rest: Nodes, outputs: list[str], sides: list[dict[str, Stored]], folder: Path) -> list[Outcome]:
        graph, needs = self.baseline.graph, self.baseline.graph.needs(rest)
        values = {**self._values, **sides[0]}
        reshaped = [name for name in sides[0] if name in sides[1] and sides[0][name].shape != sides[1][name].shape]
        shapes = self._shapes(graph, rest, values) | dict.fromkeys(reshaped)
        frozen = self._frozen(graph, rest) - sides[0].keys()
        cut = cut_model(graph, rest, outputs, values, shapes, frozen, declare_inside=not reshaped)
        piece = self._saved(graph, cut)
        feeds = [cut.feed | {name: file for name, file in files.items() if name in needs} for files in sides]
        # A session's second run draws other random numbers than its first.
        sessions = [[feed] for feed in feeds] if graph.is_random else [feeds]
        return [
            piece.renamed(end)
            for each in sessions
            for end in self.baseline.runner.run(Variant(piece.path), each, folder)
        ]

    def _compute(self, names: Iterable[str]) -> bool:
        """Have the baseline compute whichever of these tensors is not yet known, from those that are."""
        graph = self.baseline.graph
        missing = [name for name in names if name in graph.producer and name not in self._values]
        if not missing:
            return True
        nodes = graph.upstream(missing, self._values.__contains__)
        unknown = [name for name in graph.writes(nodes) if self.cut_points.carries(name) and name not in self._values]
        leaving = [name for name in unknown if len(nodes) <= FEW_NODES or not graph.consumers[name] <= nodes]
        piece = self._piece(graph, nodes, dict.fromkeys([*missing, *leaving]), self._values)
        self._keep(piece.run(self.baseline.runner, self._kept))
        piece.path.unlink()
        return all(name in self._values for name in missing)

    def _keep(self, outcome: Outcome) -> Outcome:
        if not isinstance(outcome, Failure):
            for name, stored in outcome.files.items():
                if name not in self._values and self.cut_points.carries(name):
                    file = stored.file.rename(self._kept / str(len(self._values)))
                    outcome.files[name] = self._values[name] = replace(stored, file=file)
        return outcome

    def _piece(self, graph: ModelGraph, nodes: Nodes, outputs: Collection[str], values: Mapping[str, Stored]) -> Piece:
        return self._saved(
            graph,
            cut_model(graph, nodes, outputs, values, self._shapes(graph, nodes, values), self._frozen(graph, nodes)),
        )

    def _frozen(self, graph: ModelGraph, nodes: Nodes) -> set[str]:
        """What ONNX Runtime would fold into a constant, which is what most fusions need it to be."""
        folded = graph.from_shapes if self.fixed_shapes else graph.constant
        return {name for name in graph.needs(nodes) if graph.producer.get(name) in folded}

    def _shapes(self, graph: ModelGraph, nodes: Nodes, values: Mapping[str, Stored]) -> dict[str, Shape]:
        fed = [name for name in graph.needs(nodes) if name in values and values[name].dtype not in CONTAINERS]
        if self.fixed_shapes:
            return {name: values[name].shape for name in fed}
        return {name: self.cut_points.open_shape(name, values[name].shape) for name in fed if name not in graph.inputs}

    def _saved(self, graph: ModelGraph, cut: CutModel) -> Piece:
        with tempfile.NamedTemporaryFile(dir=graph.folder, suffix=".onnx", delete=False) as file:
            file.write(cut.proto.SerializeToString())
        return Piece(cut, Path(file.name))

    def _candidates_values(self, nodes: Nodes) -> dict[str, Stored]:
        graph = self.candidate.graph
        values = {name: self._as_candidates(name) for name in graph.needs(nodes) if name in graph.producer}
        return {**self.candidate.feed, **values}

    def _as_candidates(self, name: str) -> Stored:
        return self._in_type(self._values[name], self.cut_points.candidate_type(name) or self._values[name].dtype)

    def _in_type(self, stored: Stored, dtype: str) -> Stored:
        if stored.dtype == dtype or dtype not in FORMATS:
            return stored
        with np.errstate(all="ignore"):
            return store(stored.read().astype(FORMATS[dtype].dtype), self._kept)


def _after(piece: Piece, earlier: Iterable[Mapping[str, Stored]]) -> Piece:
    return replace(piece, earlier=[{name: each[name] for name in piece.cut.feed if name in each} for each in earlier])
