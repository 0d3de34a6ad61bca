"""How far the two sides have drifted apart at each depth of the graph."""

import itertools
import math
from collections.abc import Iterator

from bitwatch.probes.ort.cause.anatomy import Anatomy
from bitwatch.probes.ort.cause.faults import Judge, error_size
from bitwatch.probes.ort.cause.record import DepthError
from bitwatch.probes.ort.cause.trials import Trials

MOST_POINTS = 16


def error_by_depth(trials: Trials, judge: Judge, output: str | None) -> Iterator[DepthError]:
    """Each point is a run of the graph up to it, since showing them all in one run would undo fusions."""
    anatomy = trials.candidate.anatomy
    ends = [output] if output in anatomy.producer else list(anatomy.outputs)
    depths = _depths(anatomy, sorted(anatomy.upstream(map(str, ends)) - anatomy.constant))
    shown = {place: anatomy.writes([place])[0] for place in depths}
    usable = {
        place: depth for place, depth in depths.items() if shown[place] in ends or trials.seams.carries(shown[place])
    }
    for place in _waists(anatomy, usable, depths):
        if trial := trials.run_up_to(shown[place]):
            sizes = [error_size(each) for each in judge.compare(trial.baseline, trial.candidate)]
            trial.discard()
            if sizes:
                error = max(sizes) if math.isfinite(max(sizes)) else None
                yield DepthError(
                    depth=depths[place], node=anatomy.name(place), op=anatomy.nodes[place].op_type, error=error
                )


def _depths(anatomy: Anatomy, places: list[int]) -> dict[int, int]:
    """The nodes on a longest path, each with its place on it. Side branches, such as a mask's, say little."""
    depth: dict[int, int] = {}
    parent: dict[int, int | None] = {}
    for place in places:
        before = [anatomy.producer[name] for name in anatomy.reads[place] if anatomy.producer.get(name) in depth]
        parent[place] = deepest = max(before, key=depth.__getitem__, default=None)
        depth[place] = 1 if deepest is None else depth[deepest] + 1
    path, step = [], max(depth, key=depth.__getitem__, default=None)
    while step is not None:
        path.append(step)
        step = parent[step]
    return {place: depth[place] for place in reversed(path)}


def _waists(anatomy: Anatomy, usable: dict[int, int], depths: dict[int, int]) -> list[int]:
    """Evenly spread, and each where the fewest tensors pass by, as between two layers."""
    changes = [0] * (len(anatomy.nodes) + 1)
    for name, place in anatomy.producer.items():
        if anatomy.consumers[name] and place not in anatomy.constant:
            changes[place] += 1
            changes[max(anatomy.consumers[name])] -= 1
    passing = list(itertools.accumulate(changes))
    stretches = itertools.groupby(usable, key=lambda place: (usable[place] - 1) * MOST_POINTS // len(depths))
    return [min(places, key=lambda place: (passing[place], -place)) for _, places in stretches]
