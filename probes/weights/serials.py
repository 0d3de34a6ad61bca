"""Names such as `t7` or `onnx::MatMul_1234`, whose number counts tensors and need be in no order."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.runtimes.time_limit import check_time
from bitwatch.probes.weights.names import Words, label_of
from bitwatch.probes.weights.tensor import Link, Tensor

_LAYERS = {"layer", "block", "blocks", "blk", "resblocks", "h", "l", "stage", "stages", "expert", "experts"}
_LAYERS |= {"net", "features", "fc", "linear", "dense", "conv", "norm", "bn", "normalization", "up", "down"}
# With less regularity than this, a shuffle is too often one exchange away from it by chance.
_LEAST_REGULARITY = 6
_MOST_SEARCHED = 300
_LOOK_BACK = 40


@dataclass(frozen=True)
class Series:
    links: list[Link]
    in_baseline: bool

    def numbered(self, link: Link) -> Tensor:
        return link.baseline if self.in_baseline else link.candidate

    def named(self, link: Link) -> Tensor:
        return link.candidate if self.in_baseline else link.baseline

    @property
    def blocks(self) -> list[list[Link]]:
        """The links that share each number."""
        return list(grouped(self.links, lambda link: self.numbered(link).label.numbers).values())

    @property
    def has_one_kind(self) -> bool:
        return len({_stem(self.named(link)) for link in self.links}) == 1

    @property
    def keeps_modules(self) -> bool:
        """Whether some tensors share a number, and those that do also belong together on the other side."""
        shared = [block for block in self.blocks if len(block) > 1]
        together = sum(len({self.named(link).label.numbers for link in block}) == 1 for block in shared)
        return bool(shared) and (2 * together >= len(shared) or not self.has_one_kind)


def series_among(links: Sequence[Link]) -> list[Series]:
    unrelated = [link for link in links if set(_stem(link.baseline)) & set(_stem(link.candidate)) <= _LAYERS]
    possible = []
    for in_baseline in (False, True):
        numbered = Series(unrelated, in_baseline).numbered
        counted = [link for link in unrelated if len(numbered(link).label.numbers) == 1 and not numbered(link).whole]
        for alike in grouped(counted, lambda link: numbered(link).label.block[:-1]).values():  # noqa: B023
            possible.append(Series(alike, in_baseline))
    found, taken = [], set[Link]()
    for series in sorted(possible, key=lambda each: -len(each.blocks)):
        if (free := [link for link in series.links if link not in taken]) and not _counts_layers(series):
            found.append(Series(free, series.in_baseline))
            taken.update(free)
    return found


def _stem(tensor: Tensor) -> Words:
    """Its words without the last part of its name, which a new name may keep and still say nothing."""
    label = (tensor.whole or tensor).label
    words = label_of(label.module).words if label.module and not label.leaf[-1:].isdigit() else label.words
    return tuple(word for word in words if word not in ("weight", "bias"))


def _counts_layers(series: Series) -> bool:
    """Such numbers mean something, however disordered they are."""
    named = [series.named(link) for link in series.links]
    if all(each.whole for each in named):
        return True
    for block, side in itertools.product(series.blocks, (series.numbered, series.named)):
        if len({_stem(side(link)) for link in block}) > 1 and len(block) > 2:
            return True
    if not any(each.label.numbers for each in named) or _LAYERS.isdisjoint(
        series.numbered(series.links[0]).label.words
    ):
        return False
    one_each = len(series.blocks) == len({each.label.numbers for each in named})
    return series.keeps_modules or (series.has_one_kind and one_each and not _LAYERS.isdisjoint(named[0].label.words))


@dataclass(frozen=True)
class _Place:
    """Where a tensor is in its model."""

    module: Hashable
    leaf: str
    layer: Hashable
    kind: Hashable
    numbers: tuple[int, ...]


def pair_out_of_step(series: Series) -> list[Link]:
    """Two tensors of one shape, but for which the numbers would go through the model layer by layer, each alike."""
    links = [link for link in series.links if not (link.baseline.is_uniform or series.named(link).whole)]
    links.sort(key=lambda link: series.numbered(link).label.order)
    if len(links) > _MOST_SEARCHED or series.keeps_modules:
        return []
    places = [_place(series.named(link)) for link in links]
    repeats = (Counter(each.module for each in places), Counter(each.kind for each in places))
    regularity = sum(len(places) - len(counts) for counts in repeats)
    if regularity < max(_LEAST_REGULARITY, len(places) / 3) or (end := _first_out_of_step(places)) is None:
        return []
    for one in range(end, max(end - _LOOK_BACK, -1), -1):
        check_time()
        for other in range(one + 1, len(links)):
            if links[one].baseline.sizes == links[other].baseline.sizes:
                exchanged = places.copy()
                exchanged[one], exchanged[other] = places[other], places[one]
                if _first_out_of_step(exchanged) is None:
                    return [links[one], links[other]]
    return []


def _place(tensor: Tensor) -> _Place:
    label = tensor.label
    kind = (label.words, label.numbers[1:]) if label.numbers else tensor
    return _Place(label.module or tensor, label.leaf, label.block if label.numbers else tensor, kind, label.numbers)


def _first_out_of_step(places: Iterable[_Place]) -> int | None:
    left: set[tuple[str, Hashable]] = set()
    leaves: set[tuple[str, str]] = set()
    successors: dict[Hashable, Hashable] = {}
    latest: dict[Hashable, tuple[int, ...]] = {}
    for at, (before, place) in enumerate(itertools.pairwise(places), 1):
        latest[before.kind] = before.numbers
        if place.module == before.module:
            leaves.add((before.leaf, place.leaf))
        else:
            left.add(("module", before.module))
        if place.layer != before.layer:
            left.add(("layer", before.layer))
        elif successors.setdefault(before.kind, place.kind) != place.kind:
            return at
        returned = ("module", place.module) in left or ("layer", place.layer) in left
        turned = place.module == before.module and (place.leaf, before.leaf) in leaves
        if returned or turned or place.numbers < latest.get(place.kind, ()):
            return at
    return None
