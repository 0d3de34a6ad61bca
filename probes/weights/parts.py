"""The order in which the parts of a fused or split tensor should lie, where their names say so."""

import itertools
import string
from collections import Counter
from collections.abc import Iterator, Sequence

from bitwatch.probes.weights import numbering
from bitwatch.probes.weights.serials import series_among
from bitwatch.probes.weights.tensor import Link, Tensor

Parts = dict[Link, tuple[Tensor, Tensor]]
"""For each link, the piece of the whole and the tensor that it stands for."""


def follow_order(links: Sequence[Link]) -> None:
    serial = _serial(links)
    for whole, cut in _cuts(links):
        pieces, parts = zip(*cut.values(), strict=True)
        if wanted := _spelt_order(whole, parts) or (serial.isdisjoint(cut) and _sequence(parts)):
            pairs = zip(sorted(pieces, key=lambda each: each.place), wanted, strict=True)
            partner = {one: other for pair in pairs for one, other in itertools.permutations(pair)}
            numbering.reassign(list(cut), [partner[link.baseline] for link in cut])


def in_unknown_order(links: Sequence[Link]) -> Iterator[Link]:
    serial = _serial(links)
    for whole, cut in _cuts(links):
        parts = [part for _, part in cut.values()]
        alike = len({(part.label.words, part.sizes) for part in parts}) == 1
        numbered = alike and len({part.label.numbers for part in parts}) == len(parts)
        ordered = _spelt_order(whole, parts) or (serial.isdisjoint(cut) and (numbered or _sequence(parts)))
        if not ordered and not all(part.is_uniform for part in parts):
            yield from cut


def _serial(links: Sequence[Link]) -> set[Link]:
    """A series that runs through other tensors too does not number the parts of one."""
    return {link for series in series_among(links) for link in series.links}


def _cuts(links: Sequence[Link]) -> list[tuple[Tensor, Parts]]:
    cuts: dict[tuple[Tensor, tuple[int, ...]], Parts] = {}
    for link in links:
        for piece, part in itertools.permutations((link.baseline, link.candidate)):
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
