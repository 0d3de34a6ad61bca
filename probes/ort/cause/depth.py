"""How error grows with depth, where no single place is at fault."""

import itertools
import math
from collections.abc import Iterator

from bitwatch.probes.ort.cause.faults import Judge
from bitwatch.probes.ort.cause.model_graph import ModelGraph
from bitwatch.probes.ort.cause.trials import Trials
from bitwatch.probes.ort.records import DepthError

MOST_POINTS = 16


def error_by_depth(trials: Trials, judge: Judge, output: str | None) -> Iterator[DepthError]:
    """Each point is a run of the graph up to it, since showing them all in one run would undo fusions."""
    graph = trials.candidate.graph
    ends = [output] if output in graph.producer else list(graph.outputs)
    depths = _depths(graph, sorted(graph.upstream(map(str, ends)) - graph.constant))
    shown = {place: graph.writes([place])[0] for place in depths}
    usable = {
        place: depth
        for place, depth in depths.items()
        if shown[place] in ends or trials.cut_points.carries(shown[place])
    }
    for place in _waists(graph, usable, depths):
        if trial := trials.run_up_to(shown[place]):
            sizes = [each.error_size for each in judge.compare(trial.baseline, trial.candidate)]
            trial.discard()
            if sizes:
                error = max(sizes) if math.isfinite(max(sizes)) else None
                yield DepthError(
                    depth=depths[place], node=graph.name(place), op=graph.nodes[place].op_type, error=error
                )


def _depths(graph: ModelGraph, places: list[int]) -> dict[int, int]:
    """The nodes on a longest path, each with its place on it. Side branches, such as a mask's, say little."""
    depth: dict[int, int] = {}
    parent: dict[int, int | None] = {}
    for place in places:
        before = [graph.producer[name] for name in graph.reads[place] if graph.producer.get(name) in depth]
        parent[place] = deepest = max(before, key=depth.__getitem__, default=None)
        depth[place] = 1 if deepest is None else depth[deepest] + 1
    path, step = [], max(depth, key=depth.__getitem__, default=None)
    while step is not None:
        path.append(step)
        step = parent[step]
    return {place: depth[place] for place in reversed(path)}


def _waists(graph: ModelGraph, usable: dict[int, int], depths: dict[int, int]) -> list[int]:
    """Evenly spread, and each where the fewest tensors pass by, as between two layers."""
    changes = [0] * (len(graph.nodes) + 1)
    for name, place in graph.producer.items():
        if graph.consumers[name] and place not in graph.constant:
            changes[place] += 1
            changes[max(graph.consumers[name])] -= 1
    passing = list(itertools.accumulate(changes))
    stretches = itertools.groupby(usable, key=lambda place: (usable[place] - 1) * MOST_POINTS // len(depths))
    return [min(places, key=lambda place: (passing[place], -place)) for _, places in stretches]
