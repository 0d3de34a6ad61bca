"""A conversion may number layers afresh, but it keeps them in order."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.weights.serials import Series, pair_out_of_step, series_among
from bitwatch.probes.weights.tensor import Link, Tensor

Order = Callable[[Tensor], Any]
Moves = dict[Link, Tensor]
_MOST_FIELDS = 4
_IN_ORDER = 5  # serial numbers are in order if at most one in this many is not
_SHORT_SERIES, _LONG_SERIES = 5, 20


def reassign(links: Sequence[Link], candidates: Sequence[Tensor]) -> None:
    for link, candidate in zip(links, candidates, strict=True):
        link.found_in, link.candidate = link.found_in or link.candidate, candidate


def put_in_order(links: Sequence[Link]) -> None:
    moves: Moves = {}
    found = series_among(links)
    for series in found:
        moves |= _serial_moves(series)
    serial = {link for series in found for link in series.links}
    for alike in _by_words([link for link in links if link not in serial]):
        olds, news = ({side.label.numbers for side in sides} for sides in zip(*map(_sides, alike), strict=True))
        # Tensors of different shapes may well be listed in another order, but not under each other's numbers.
        moves |= _numbered_moves([alike] if olds == news else _by_sizes(alike))
    reassign(list(moves), list(moves.values()))


def _sides(link: Link) -> tuple[Tensor, Tensor]:
    return link.baseline, link.candidate


def _by_words(links: Sequence[Link]) -> list[list[Link]]:
    return list(grouped(links, lambda link: (link.baseline.label.words, link.candidate.label.words)).values())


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

    olds, news = ({_sides(link)[side].label.numbers for group in groups for link in group} for side in (0, 1))
    fields = range(max(map(len, news)))
    moves = by_fields(*fields)
    # `layer.3.expert.5` may become `expert.5.layer.3`. The same numbers in other places show that it did.
    for order in itertools.permutations(fields) if olds != news and len(fields) <= _MOST_FIELDS else ():
        if olds == {tuple(number for at in order for number in numbers[at : at + 1]) for numbers in news}:
            return by_fields(*order)
    # Without that sign, two tensors that look so are likelier a swap, unless they are stacked.
    varying = [at for at in fields if len({numbers[at : at + 1] for numbers in news}) > 1]
    if (len(moves) > 2 or any(side.whole for side in _sides(groups[0][0]))) and len(varying) <= _MOST_FIELDS:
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
        if len({link.candidate.label.numbers for link in _telling(moves)}) == 2:
            return moves
    moves = min((_moves(series.links, *way) for way in ways), key=lambda each: len(_telling(each)))
    if _are_exceptions(_telling(moves), [series.links]) or _is_one_exchange(_telling(moves), series.links):
        return moves
    if pair := pair_out_of_step(series):
        return {link: other.candidate for link, other in itertools.permutations(pair)}
    moves = min((_moves_within(by_kind, *way) for way in ways), key=lambda each: len(_telling(each)))
    return moves if sum(map(len, by_kind)) >= _LONG_SERIES and _are_exceptions(_telling(moves), by_kind) else {}


def _telling(moves: Moves) -> Moves:
    """Those that are no mere exchange of equal tensors."""

    def look(tensor: Tensor) -> object:
        return tensor.array.shape, tensor.sample.tobytes() if tensor.is_uniform else tensor

    return {link: new for link, new in moves.items() if look(link.candidate) != look(new)}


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
