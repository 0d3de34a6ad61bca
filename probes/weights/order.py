"""A conversion may number layers afresh, but it keeps them in order, and the parts of a fused tensor too."""

import itertools
import string
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.runtimes.time_limit import check_time
from bitwatch.probes.weights.names import Words, label_of
from bitwatch.probes.weights.tensor import Link, Pair, Tensor

_LAYERS = {"layer", "block", "blocks", "blk", "resblocks", "h", "l", "stage", "stages", "expert", "experts"}
_LAYERS |= {"net", "features", "fc", "linear", "dense", "conv", "norm", "bn", "normalization", "up", "down"}
# With less regularity than this, a shuffle is too often one exchange away from it by chance.
_LEAST_REGULARITY = 6
_MOST_SEARCHED = 300
_LOOK_BACK = 40
Order = Callable[[Tensor], Any]
Moves = dict[Link, Tensor]
_MOST_FIELDS = 4
_IN_ORDER = 5  # serial numbers are in order if at most one in this many is not
_SHORT_SERIES, _LONG_SERIES = 5, 20
Parts = dict[Link, Pair]
"""For each link of a cut, the piece of the whole and the tensor that it stands for."""


@dataclass(frozen=True)
class Series:
    """Names such as `t7` or `onnx::MatMul_1234`, whose number counts tensors and need be in no order."""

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


def _series_among(links: Sequence[Link]) -> list[Series]:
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
    words = series.numbered(series.links[0]).label.words
    if _LAYERS.isdisjoint(words) or not any(each.label.numbers for each in named):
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


def _pair_out_of_step(series: Series) -> list[Link]:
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


def reassign(links: Sequence[Link], candidates: Sequence[Tensor]) -> None:
    for link, candidate in zip(links, candidates, strict=True):
        link.found_in, link.candidate = link.found_in or link.candidate, candidate


def put_layers_in_order(links: Sequence[Link]) -> None:
    moves: Moves = {}
    found = _series_among(links)
    for series in found:
        moves |= _serial_moves(series)
    serial = {link for series in found for link in series.links}
    for alike in _by_words([link for link in links if link not in serial]):
        olds, news = ({link.sides[side].label.numbers for link in alike} for side in (0, 1))
        # Tensors of different shapes may well be listed in another order, but not under each other's numbers.
        moves |= _numbered_moves([alike] if olds == news else _by_sizes(alike))
    reassign(list(moves), list(moves.values()))


def _by_words(links: Sequence[Link]) -> list[list[Link]]:
    return list(grouped(links, lambda link: link.words).values())


def _by_sizes(links: Sequence[Link]) -> list[list[Link]]:
    return list(grouped(links, lambda link: link.baseline.sizes).values())


def _natural(tensor: Tensor) -> Any:
    return tensor.label.order


def _moves(links: Sequence[Link], old_order: Order, new_order: Order) -> Moves:
    """What it takes for both sides to run in the same direction."""
    links = sorted(links, key=lambda link: (old_order(link.baseline), new_order(link.candidate)))
    candidates = sorted((link.candidate for link in links), key=new_order)
    return {link: wanted for link, wanted in zip(links, candidates, strict=True) if wanted is not link.candidate}


def _moves_within(groups: Sequence[Sequence[Link]], old_order: Order, new_order: Order) -> Moves:
    return {link: new for group in groups for link, new in _moves(group, old_order, new_order).items()}


def _numbered_moves(groups: Sequence[Sequence[Link]]) -> Moves:
    def by_fields(*fields: int) -> Moves:
        def numbers(tensor: Tensor) -> list[tuple[int, ...]]:
            return [tensor.label.numbers[at : at + 1] for at in fields]

        return _moves_within(groups, lambda tensor: tensor.label.numbers, numbers)

    olds, news = ({link.sides[side].label.numbers for group in groups for link in group} for side in (0, 1))
    fields = range(max(map(len, news)))
    moves = by_fields(*fields)
    # `layer.3.expert.5` may become `expert.5.layer.3`. The same numbers in other places show that it did.
    for order in itertools.permutations(fields) if olds != news and len(fields) <= _MOST_FIELDS else ():
        if olds == {tuple(number for at in order for number in numbers[at : at + 1]) for numbers in news}:
            return by_fields(*order)
    # Without that sign, two tensors that look so are likelier a swap, unless they are stacked.
    varying = [at for at in fields if len({numbers[at : at + 1] for numbers in news}) > 1]
    if (len(moves) > 2 or groups[0][0].whole) and len(varying) <= _MOST_FIELDS:
        return min((by_fields(*order) for order in itertools.permutations(varying)), key=len)
    return moves


def _serial_moves(series: Series) -> Moves:
    """Serial numbers count only where nearly all of them follow some order of the other side."""
    names = [series.named(link).label for link in series.links]
    no_word_recurs = sum(len(set(name.words)) for name in names) == len({w for name in names for w in name.words})
    if no_word_recurs or 2 * len({(name.words, name.numbers) for name in names}) <= len(names):
        return {}  # random names and hashes are in no order
    orders: list[Order] = [_natural, lambda tensor: tensor.known_as, lambda tensor: (tensor.position, tensor.place)]
    ways = [(_natural, order) if series.in_baseline else (order, _natural) for order in orders]
    by_kind = [group for alike in _by_words(series.links) for group in _by_sizes(alike) if len(group) > 1]
    if series.keeps_modules and series.has_one_kind:
        moves = _moves_within(by_kind, _natural, _natural)
        if len({link.candidate.label.numbers for link in _visible(moves)}) == 2:
            return moves
    moves = min((_moves(series.links, *way) for way in ways), key=lambda each: len(_visible(each)))
    if _are_exceptions(_visible(moves), [series.links]) or _is_one_exchange(_visible(moves), series.links):
        return moves
    if pair := _pair_out_of_step(series):
        return {link: other.candidate for link, other in itertools.permutations(pair)}
    moves = min((_moves_within(by_kind, *way) for way in ways), key=lambda each: len(_visible(each)))
    return moves if sum(map(len, by_kind)) >= _LONG_SERIES and _are_exceptions(_visible(moves), by_kind) else {}


def _visible(moves: Moves) -> Moves:
    """Those that are no mere exchange of equal tensors."""

    def signature(tensor: Tensor) -> object:
        return tensor.array.shape, tensor.sample.tobytes() if tensor.is_uniform else tensor

    return {link: new for link, new in moves.items() if signature(link.candidate) != signature(new)}


def _fit(moves: Moves) -> bool:
    return all(link.candidate.sizes == new.sizes for link, new in moves.items())


def _are_exceptions(moves: Moves, groups: Sequence[Sequence[Link]]) -> bool:
    """An exporter that takes q before k does so in every layer."""
    links = [link for group in groups for link in group]
    systematic = any(2 * sum(link in moves for link in alike) > len(alike) for alike in _by_words(links))
    return _IN_ORDER * len(moves) <= len(links) and _fit(moves) and not systematic


def _is_one_exchange(moves: Moves, links: Sequence[Link]) -> bool:
    """In a single layer, q before k is the usual order and not the alphabet's, so it takes a long series to tell."""
    roles = all({"q", "k"} & {*link.baseline.label.words, *link.candidate.label.words} for link in moves)
    return len(moves) == 2 and _fit(moves) and len(links) >= (_LONG_SERIES if roles else _SHORT_SERIES)


def put_parts_in_order(links: Sequence[Link]) -> None:
    """A series that runs through other tensors too does not number the parts of one."""
    serial = with_serial_numbers(links)
    for whole, cut in _cuts(links):
        pieces, parts = zip(*cut.values(), strict=True)
        if wanted := _spelt_order(whole, parts) or (serial.isdisjoint(cut) and _sequence(parts)):
            pairs = zip(sorted(pieces, key=lambda each: each.place), wanted, strict=True)
            partner = {one: other for pair in pairs for one, other in itertools.permutations(pair)}
            reassign(list(cut), [partner[link.baseline] for link in cut])


def parts_in_unknown_order(links: Sequence[Link]) -> Iterator[Link]:
    serial = with_serial_numbers(links)
    for whole, cut in _cuts(links):
        parts = [part for _, part in cut.values()]
        alike = len({(part.label.words, part.sizes) for part in parts}) == 1
        numbered = alike and len({part.label.numbers for part in parts}) == len(parts)
        ordered = _spelt_order(whole, parts) or (serial.isdisjoint(cut) and (numbered or _sequence(parts)))
        if not ordered and not all(part.is_uniform for part in parts):
            yield from cut


def with_serial_numbers(links: Sequence[Link]) -> set[Link]:
    return {link for series in _series_among(links) for link in series.links}


def _cuts(links: Sequence[Link]) -> list[tuple[Tensor, Parts]]:
    cuts: dict[tuple[Tensor, tuple[int, ...]], Parts] = {}
    for link in links:
        for piece, part in itertools.permutations(link.sides):
            if piece.whole:
                cuts.setdefault((piece.whole, piece.place[:-1]), {})[link] = piece, part
    return [(whole, cut) for (whole, _), cut in cuts.items() if len(cut) > 1]


def _spelt_order(whole: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    """A name such as `qkv` or `gate_up` says in which order its parts lie. Unless it says otherwise, q, k, v do so."""
    counts = Counter(word for part in parts for word in set(part.label.words))
    spelt = [word for word in dict.fromkeys((*whole.label.words, *"qkv")) if counts[word] == 1]
    places = {part: [at for at, word in enumerate(spelt) if word in part.label.words] for part in parts}
    return sorted(parts, key=places.__getitem__) if all(len(found) == 1 for found in places.values()) else []


def _sequence(parts: Sequence[Tensor]) -> list[Tensor]:
    """In order, if their names differ only in a count: 0, 1, 2 or 1, 2, 3 or a, b, c."""
    if len({len(part.label.order) for part in parts}) > 1 or all(part.is_uniform for part in parts):
        return []
    parts = sorted(parts, key=lambda part: part.label.order)
    columns = zip(*(part.label.order for part in parts), strict=True)
    varying = [[word.lower() or number for word, number in column] for column in columns if len(set(column)) > 1]
    counts = (range(len(parts)), range(1, len(parts) + 1), string.ascii_lowercase[: len(parts)])
    return parts if any(varying == [list(count)] for count in counts) else []
