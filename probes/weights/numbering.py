"""A conversion may number layers afresh, but it keeps them in order."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from bitwatch.probes.weights.lookup import grouped
from bitwatch.probes.weights.tensor import Link, Tensor

Order = Callable[[Tensor], Any]
Moves = dict[Link, Tensor]
_MOST_FIELDS = 4


def reassign(links: Sequence[Link], candidates: Sequence[Tensor]) -> None:
    for link, candidate in zip(links, candidates, strict=True):
        link.found_in, link.candidate = link.found_in or link.candidate, candidate


def put_in_order(links: Sequence[Link]) -> None:
    moves: Moves = {}
    families = serial_families(links)
    for family in families:
        moves |= _serial_moves(family)
    serial = {link for family in families for link in family}
    for alike in _by_words([link for link in links if link not in serial]):
        olds, news = ({side.label.numbers for side in sides} for sides in zip(*map(_sides, alike), strict=True))
        # Tensors of different shapes may well be listed in another order, but not under each other's numbers.
        for group in [alike] if olds == news else grouped(alike, lambda link: link.baseline.sizes).values():
            moves |= _numbered_moves(group)
    reassign(list(moves), list(moves.values()))


def serial_families(links: Sequence[Link]) -> list[list[Link]]:
    """Links to names such as `onnx::MatMul_1234`, whose number counts tensors of all kinds and need be in no order."""
    families: list[list[Link]] = []
    for side in (0, 1):
        taken = {link for family in families for link in family}
        unrelated = [
            link
            for link in links
            if not set(link.baseline.label.words) & set(link.candidate.label.words) - {"weight"}
            and len(_sides(link)[side].label.numbers) == 1
            and not _sides(link)[side].whole
            and link not in taken
        ]
        for words, family in grouped(unrelated, lambda link: _sides(link)[side].label.words).items():  # noqa: B023
            kinds = {_sides(link)[1 - side].label.words for link in family}
            if len(kinds) > 1 and not all(words[-1:] == kind[-1:] for kind in kinds):
                families.append(family)
    return families


def _sides(link: Link) -> tuple[Tensor, Tensor]:
    return link.baseline, link.candidate


def _by_words(links: Sequence[Link]) -> list[list[Link]]:
    return list(grouped(links, lambda link: (link.baseline.label.words, link.candidate.label.words)).values())


def _natural(tensor: Tensor) -> Any:
    return tensor.label.order


def _moves(links: Sequence[Link], old_order: Order, new_order: Order) -> Moves:
    """What it takes for both sides to run in the same direction."""
    links = sorted(links, key=lambda link: (old_order(link.baseline), new_order(link.candidate)))
    candidates = sorted((link.candidate for link in links), key=new_order)
    return {link: wanted for link, wanted in zip(links, candidates, strict=True) if wanted is not link.candidate}


def _numbered_moves(links: Sequence[Link]) -> Moves:
    def by_fields(*fields: int) -> Moves:
        return _moves(
            links, lambda old: old.label.numbers, lambda new: [new.label.numbers[at : at + 1] for at in fields]
        )

    fields = range(max(len(link.candidate.label.numbers) for link in links))
    moves = by_fields(*fields)
    # `layer.3.expert.5` may become `expert.5.layer.3`. Two tensors that look so are likelier a swap, unless stacked.
    if len(moves) > 2 or (moves and any(side.whole for side in _sides(links[0]))):
        varying = [at for at in fields if len({link.candidate.label.numbers[at : at + 1] for link in links}) > 1]
        if len(varying) <= _MOST_FIELDS:
            return min((by_fields(*order) for order in itertools.permutations(varying)), key=len)
    return moves


def _serial_moves(family: Sequence[Link]) -> Moves:
    """Serial numbers count only where nearly all of them follow some order of the other side."""
    orders: list[Order] = [_natural, lambda tensor: tensor.known_as, lambda tensor: (tensor.position, tensor.place)]
    in_baseline = len({link.baseline.label.words for link in family}) == 1
    ways = [(_natural, order) if in_baseline else (order, _natural) for order in orders]
    overall = min((_moves(family, *way) for way in ways), key=len)
    if 2 * len(overall) <= len(family) and all(link.candidate.sizes == new.sizes for link, new in overall.items()):
        return overall
    groups = [
        group
        for alike in _by_words(family)
        for group in grouped(alike, lambda link: link.baseline.sizes).values()
        if len(group) > 1
    ]
    by_kind = min(({k: v for group in groups for k, v in _moves(group, *way).items()} for way in ways), key=len)
    return by_kind if 5 * len(by_kind) <= sum(map(len, groups)) else {}
