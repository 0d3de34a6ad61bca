"""Finding values that are all there, but under each other's names.

Each rule moves links to the candidate's tensor that the names call for. Where the values there differ, it is a swap.
Equal tensors may thus be paired in any way at first, and are put right unseen.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence

from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.weights import numbering, parts
from bitwatch.probes.weights.names import Label, Words, affinity, most_affinity, vocabulary
from bitwatch.probes.weights.rings import Aspect, Edges, Habit, Node, rotate, untangle
from bitwatch.probes.weights.serials import series_among
from bitwatch.probes.weights.tensor import Link

# Tensors of different shapes are seldom swapped, and there are many more of them to resemble by chance.
_CLEAR_GAIN = 2


def follow_names(links: Sequence[Link], fixed: Sequence[Link]) -> None:
    """Moves `links`, the surest evidence first. The `fixed` ones only bear witness."""
    everything = [*links, *fixed]
    _follow_same_names(links)
    parts.follow_order(links)
    related = _share_words(everything)
    for pool in grouped(links, _sizes).values():
        untangle(pool, _words, lambda nodes: _closer_words(nodes, 1, related))
    untangle(links, _words, lambda nodes: _closer_words(nodes, _CLEAR_GAIN, related))
    for aspect, pool_of in _HABITS:
        Habit(aspect, everything).follow(links, pool_of)
    numbering.put_in_order(links)
    # Where equal tensors went says little about their modules.
    telling = [link for link in everything if not link.baseline.is_uniform]
    Habit(_blocks, telling).follow(links, None)
    Habit(_modules, telling).follow(links, lambda link: (_sizes(link), link.leaves))


def beyond_names(links: Sequence[Link]) -> list[Link]:
    """Those that could have changed places with another of their shape, in every layer, and look no worse."""
    doubtful = {link for series in series_among(links) for link in series.links}
    found = list(parts.in_unknown_order(links))
    for pool in grouped((link for link in links if not link.baseline.is_uniform), _sizes).values():
        nodes = grouped(pool, _words)
        for node, members in nodes.items():
            # The parts of one cut were judged above.
            cut = [side for side, tensor in enumerate((members[0].baseline, members[0].candidate)) if tensor.whole]
            rivals = (other for other in nodes if other != node and not any(other[at] == node[at] for at in cut))
            if (members[0] in doubtful and len(pool) > 1) or any(_no_worse_crossed(node, other) for other in rivals):
                found += members
    return list(dict.fromkeys(found))


def _no_worse_crossed(one: Node, other: Node) -> bool:
    return affinity(one[0], other[1]) + affinity(other[0], one[1]) >= affinity(*one) + affinity(*other)


def _sizes(link: Link) -> Hashable:
    return link.baseline.sizes


def _words(link: Link) -> tuple[Words, Words]:
    return link.baseline.label.words, link.candidate.label.words


def _roles(link: Link) -> Node:
    """The place of a part in its whole is like one more word."""
    old, new = link.baseline, link.candidate
    return (old.label.words, old.place[-1:]), (new.label.words, new.place[-1:])


def _blocks(link: Link) -> Node:
    return link.baseline.label.block, link.candidate.label.block


def _modules(link: Link) -> Node:
    return link.baseline.label.module, link.candidate.label.module


def _numbered(label: Label) -> Hashable:
    """For `w1` and `w3`, whose last number is their role."""
    return label.words, label.numbers[-1:]


def _layer(label: Label) -> Hashable:
    return label.words, label.numbers[:-1]


# What should correspond in the same way throughout, each with what two links must share to be taken for each other.
_HABITS: tuple[tuple[Aspect, Callable[[Link], Hashable]], ...] = (
    (_roles, _sizes),
    (
        lambda link: (_numbered(link.baseline.label), link.candidate.label.words),
        lambda link: (_sizes(link), _layer(link.baseline.label)),
    ),
    (
        lambda link: (link.baseline.label.words, _numbered(link.candidate.label)),
        lambda link: (_sizes(link), _layer(link.candidate.label)),
    ),
    (lambda link: link.leaves, lambda link: (_sizes(link), _modules(link))),
)


def _follow_same_names(links: Sequence[Link]) -> None:
    """Closes rings of links in which each has the name that the next should have. An open chain is a renumbering."""
    holder = {link.candidate.known_as: link for link in links}
    seen: set[Link] = set()
    for first in links:
        ring, link = [], holder.get(first.baseline.known_as)
        while link and link not in seen:
            seen.add(link)
            ring.append(link)
            link = holder.get(link.baseline.known_as)
        if ring and link is ring[0]:
            rotate(ring)


def _share_words(links: Sequence[Link]) -> bool:
    """Whether at least half of each side's names have a word that the other side uses."""
    olds, news = ([_words(link)[side] for link in links] for side in (0, 1))
    common = {word for words in olds for word in words} & {word for words in news for word in words}
    return all(2 * sum(not common.isdisjoint(words) for words in side) >= len(side) for side in (olds, news))


def _closer_words(nodes: Sequence[Node], gain: int, related: bool) -> Edges:
    """Among unrelated names, a stray `k` is no reason to move: only a name that has a word in common is."""
    available = vocabulary(new for _, new in nodes)
    least = {node: (affinity(*node) if related else max(affinity(*node), 0)) + gain for node in nodes}
    restless = [node for node in nodes if least[node] <= most_affinity(node[0], available)]
    ranked = {
        old: sorted(((affinity(old, other[1]), other) for other in restless), key=lambda pair: -pair[0])
        for old in {old for old, _ in restless}
    }
    return {node: _at_least(least[node], ranked[node[0]]) for node in restless}


def _at_least(least: int, ranked: Iterable[tuple[int, Node]]) -> list[Node]:
    return [node for _, node in itertools.takewhile(lambda pair: pair[0] >= least, ranked)]
