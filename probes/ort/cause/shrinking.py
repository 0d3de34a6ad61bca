"""Making the failing case smaller, row by row and then in length, for as long as the same nodes fail."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from bitwatch.probes.cases.stored import Stored, store
from bitwatch.probes.ort.cause.faults import Judge, worst
from bitwatch.probes.ort.cause.reduction import Place
from bitwatch.probes.ort.cause.trials import Trials
from bitwatch.probes.ort.dimensions import DEFAULT_SIZE, Layout, role_of
from bitwatch.probes.ort.implied import bookkeeping
from bitwatch.probes.ort.variants.axes import Axes, layout_of
from bitwatch.probes.ort.variants.maker import MASKS

MOST_ROWS_TRIED = 4


def smaller_cases(trials: Trials, place: Place, judge: Judge, scratch: Path) -> Iterator[tuple[Trials, Place]]:
    """Each is smaller than the one before."""
    shrinker = _Shrinker(trials, place, judge, scratch)
    if shrinker.axes:
        yield from shrinker.fewer_rows(shrinker.axes)
        yield from shrinker.shorter(shrinker.axes)


class _Shrinker:
    def __init__(self, trials: Trials, place: Place, judge: Judge, scratch: Path) -> None:
        self._trials, self._place, self._judge, self._scratch = trials, place, judge, scratch
        model, feed = trials.baseline.runner.setup.model, trials.baseline.feed
        self._ports = [port for name, port in model.graph.inputs.items() if name in feed and not port.items]
        self._layout = layout_of({name: each.shape for name, each in feed.items()}, self._ports)
        self._batch: int | None = None
        self.axes = None if trials.earlier else Axes(self._ports, self._layout, (), model.hints)

    def fewer_rows(self, axes: Axes) -> Iterator[tuple[Trials, Place]]:
        """One row if any will do, or else as few of the first as will."""
        rows = max(map(axes.size_of, axes.batches), default=1)
        fault = self._place.fault
        for row in range(min(rows, MOST_ROWS_TRIED)) if rows > 1 else ():
            if self._fails(axes.layout(1, None, None), first_row=row):
                self._batch = 1
                yield self._trials, self._place
                return
        too_few = 1
        while too_few < rows - 1 and fault.symptom != "hang":
            middle = (too_few + rows) // 2
            if self._fails(axes.layout(middle, None, None)):
                self._batch = rows = middle
                yield self._trials, self._place
            else:
                too_few = middle

    def shorter(self, axes: Axes) -> Iterator[tuple[Trials, Place]]:
        length, too_short = min(map(axes.size_of, axes.lengths), default=0), 0
        if length <= DEFAULT_SIZE or self._layout.past or self._place.fault.symptom == "hang":
            return
        while too_short < length - 1:
            middle = (too_short + length) // 2
            layout = axes.layout(self._batch, middle, None)
            if self._fails(layout) or self._fails(layout, from_end=True):
                length = middle
                yield self._trials, self._place
            else:
                too_short = middle

    def _fails(self, layout: Layout, first_row: int = 0, from_end: bool = False) -> bool:
        """If so, it becomes the case to go on from."""
        sides = self._trials.baseline, self._trials.candidate
        trials = self._trials.on_case(*(self._cropped(side.feed, layout, first_row, from_end) for side in sides))
        trial = self._place.trial
        trials.fixed_shapes = trial.fixed_shapes
        found = trials.run(trial.nodes, list(trial.pieces[1].cut.outputs.values()))
        faults = self._judge.faults(found.baseline, found.candidate) if found else []
        if found and (fault := worst([each for each in faults if each.is_like(self._place.fault)])):
            self._trials, self._place = trials, Place(found, fault)
        return self._trials is trials

    def _cropped(self, feed: Mapping[str, Stored], layout: Layout, first_row: int, from_end: bool) -> dict[str, Stored]:
        cropped = dict(feed)
        for port in (port for port in self._ports if port.name in feed):
            values, role = feed[port.name].read(), role_of(port)
            starts = [
                min(first_row, old - new) if first_row else old - new if from_end else 0
                for old, new in zip(values.shape, layout.shapes[port.name], strict=True)
            ]
            window = tuple(
                slice(max(0, at), at + size) for at, size in zip(starts, layout.shapes[port.name], strict=True)
            )
            values = np.asarray(values[window])
            if role not in MASKS and (most := bookkeeping(role, layout)) is not None:
                values = np.asarray(np.minimum(values, most), values.dtype)
            cropped[port.name] = store(values, self._scratch)
        return cropped
