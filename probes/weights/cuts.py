"""Finding that a tensor of one side is several tensors of the other, laid end to end along an axis."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from bitwatch.probes.weights.names import is_weight_and_bias
from bitwatch.probes.weights.scheme import Scheme
from bitwatch.probes.weights.tensor import Link, Lookup, Tensor

_NEW_AXIS = 0  # as an extent: the part lacks the axis, and fills one place on it


@dataclass(frozen=True)
class Cut:
    whole: Tensor
    axes: tuple[int, ...]
    """One, or two where each slice of the first is cut again along the second."""
    links: list[Link]
    gaps: list[Tensor]
    """The parts whose values the other side lacks."""


@dataclass(frozen=True)
class _Step:
    link: Link
    start: int
    extent: int

    @property
    def end(self) -> int:
        return self.start + max(self.extent, 1)


class Cutter:
    """Cuts the tensors of one side into the `free` tensors of the other."""

    def __init__(self, lookup: Lookup, free: Collection[Tensor], scheme: Scheme, cuts_baseline: bool) -> None:
        self._lookup, self._free, self._scheme, self._cuts_baseline = lookup, free, scheme, cuts_baseline
        self._extents: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for sizes in {each.sizes for each in free if each.array.size and not each.whole}:
            self._extents[sizes].add(_NEW_AXIS)
            for axis, extent in enumerate(sizes):
                self._extents[sizes[:axis] + sizes[axis + 1 :]].add(extent)

    def exactly(self, whole: Tensor) -> Cut | None:
        for axis in _axes(whole):
            if steps := self._tile(whole, axis, set()):
                return Cut(whole, (axis,), [step.link for step in steps], [])
        return self._twice(whole)

    def partly(self, whole: Tensor) -> Cut | None:
        """For a cut that has a fault in it: the parts that can be found from either end, and what lies between."""
        for axis in _axes(whole):
            steps: list[_Step] = []
            start, end, used = 0, whole.array.shape[axis], set[Tensor]()
            while step := next(self._steps(whole, axis, start, end, len(steps), used), None):
                steps.append(step)
                used.add(self._part(step.link))
                start = step.end
            while step := next(self._steps(whole, axis, start, end, len(steps), used, backwards=True), None):
                steps.append(step)
                used.add(self._part(step.link))
                end = step.start
            if any(not part.is_uniform for part in used) and (cut := self._with_gaps(whole, axis, steps, start, end)):
                return cut
        return None

    def _with_gaps(self, whole: Tensor, axis: int, steps: list[_Step], start: int, end: int) -> Cut | None:
        extent = steps[0].extent if (end - start) % max(steps[0].extent, 1) == 0 else end - start
        gaps = {at: _piece(whole, axis, at, extent, 0) for at in range(start, end, max(extent, 1))}
        part = self._part(steps[0].link)
        if len(steps) == 1:  # one part, with nothing to fill the rest, is a tensor that was padded or cropped
            shapes = {gap.sizes for gap in gaps.values()}
            if part.known_as == whole.known_as or not any(e.sizes in shapes for e in self._free if e is not part):
                return None
        pieces = gaps | {step.start: self._own(step.link) for step in steps}
        for number, at in enumerate(sorted(pieces)):
            pieces[at].place = (number,)
        links = [step.link for step in sorted(steps, key=lambda step: step.start)]
        return Cut(whole, (axis,), links, list(gaps.values()))

    def _twice(self, whole: Tensor) -> Cut | None:
        """A stack of fused tensors, as a mixture of experts has."""
        if whole.array.ndim < 2 or whole.array.shape[0] < 2:
            return None
        for axis in _axes(_piece(whole, 0, 0, _NEW_AXIS, 0)):
            links: list[Link] = []
            used: set[Tensor] = set()
            for number in range(whole.array.shape[0]):
                if not (steps := self._tile(_piece(whole, 0, number, _NEW_AXIS, number), axis, used)):
                    break
                links += [step.link for step in steps]
            else:
                return Cut(whole, (0, axis + 1), links, [])
        return None

    def _tile(self, whole: Tensor, axis: int, used: set[Tensor]) -> list[_Step]:
        """A search with backtracking, since runs of zeros can be divided in many ways."""
        size, dead_ends = whole.array.shape[axis], set[int]()
        steps: list[_Step] = []
        choices = [self._steps(whole, axis, 0, size, 0, used)]
        while choices:
            step = next((each for each in choices[-1] if each.end not in dead_ends and self._fits(each, steps)), None)
            if step is None:
                choices.pop()
                if steps:
                    dead_ends.add(steps[-1].end)
                    used.remove(self._part(steps.pop().link))
                continue
            steps.append(step)
            used.add(self._part(step.link))
            if step.end == size:
                return steps
            choices.append(self._steps(whole, axis, step.end, size, len(steps), used))
        return []

    def _fits(self, step: _Step, before: list[_Step]) -> bool:
        """Zeros fit anywhere, so their name must end as their neighbour's does, or a lost bias could hide in them."""
        if not before:
            return True
        part, neighbour = self._part(step.link), self._part(before[-1].link)
        if not (part.is_uniform or neighbour.is_uniform):
            return True
        one, other = part.label, neighbour.label
        return one.words[-1:] == other.words[-1:] or one.words[:-1] == other.words[:-1]

    def _steps(
        self, whole: Tensor, axis: int, start: int, end: int, number: int, used: set[Tensor], backwards: bool = False
    ) -> Iterator[_Step]:
        """The parts that could come next between `start` and `end`, the likeliest first."""
        shape, steps = whole.array.shape, []
        for extent in sorted(self._extents.get(tuple(sorted(shape[:axis] + shape[axis + 1 :])), ())):
            if extent < shape[axis] and max(extent, 1) <= end - start:
                at = end - max(extent, 1) if backwards else start
                links = self._lookup.links_to(_piece(whole, axis, at, extent, number))
                free = (link for link in links if self._part(link) in self._free and self._part(link) not in used)
                steps += [_Step(link, at, extent) for link in free if _may_hold(whole, self._part(link))]
        steps.sort(key=lambda step: self._part(step.link).label.order)
        steps.sort(key=lambda step: self._likelihood(step.link), reverse=True)
        return iter(steps)

    def _likelihood(self, link: Link) -> tuple[int, ...]:
        return not self._part(link).is_uniform, *self._scheme.evidence(link.baseline, link.candidate)

    def _part(self, link: Link) -> Tensor:
        return link.candidate if self._cuts_baseline else link.baseline

    def _own(self, link: Link) -> Tensor:
        return link.baseline if self._cuts_baseline else link.candidate


def _may_hold(whole: Tensor, part: Tensor) -> bool:
    """A matrix that was zeroed is no stack of biases that were lost."""
    if not part.is_uniform:
        return True
    one, other = whole.label.words, part.label.words
    stacked = whole.is_uniform and part.array.ndim < whole.array.ndim
    return not is_weight_and_bias(one, other) and not (stacked and set(one).isdisjoint(other))


def _axes(whole: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(whole.array.shape) if size > 1 and whole.array.size]


def _piece(whole: Tensor, axis: int, start: int, extent: int, number: int) -> Tensor:
    span, written = (slice(start, start + extent), f"{start}:{start + extent}") if extent else (start, str(start))
    array = whole.array[(*[slice(None)] * axis, span, ...)]
    name, root = f"{whole.name}[{':, ' * axis}{written}]", whole.whole or whole
    return Tensor(name, array, position=whole.position, whole=root, place=(*whole.place, number))
