"""Finding values that are all there, but under each other's names.

Each rule moves links to the candidate's tensor that the names call for. Where the values there differ, it is a swap.
Equal tensors may thus be paired in any way at first, and are put right unseen.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.runtimes.time_limit import check_time
from bitwatch.probes.weights import order
from bitwatch.probes.weights.names import Label, affinity, most_affinity, vocabulary
from bitwatch.probes.weights.tensor import Link

# Tensors of different shapes are seldom swapped, and there are many more of them to resemble by chance.
_CLEAR_GAIN = 2
Node = tuple[Any, Any]
"""One aspect of a link's two names."""
Aspect = Callable[[Link], Node]
Edges = Mapping[Node, Sequence[Node]]
"""For each node, those whose candidates it would rather have, the best first."""


def follow_names(links: Sequence[Link], fixed: Sequence[Link]) -> None:
    """Moves `links`, the surest evidence first. The `fixed` ones only bear witness."""
    everything = [*links, *fixed]
    _follow_same_names(links)
    order.put_parts_in_order(links)
    related = _share_words(everything)
    for pool in grouped(links, _sizes).values():
        _resolve_cycles(pool, _words, lambda nodes: _closer_words(nodes, 1, related))
    _resolve_cycles(links, _words, lambda nodes: _closer_words(nodes, _CLEAR_GAIN, related))
    for aspect, pool_of in _ASPECTS:
        _MajorityVote(aspect, everything).follow(links, pool_of)
    order.put_layers_in_order(links)
    # Where equal tensors went says little about their modules.
    telling = [link for link in everything if not link.baseline.is_uniform]
    _MajorityVote(_blocks, telling).follow(links, None)
    _MajorityVote(_modules, telling).follow(links, lambda link: (_sizes(link), link.leaves))


def unconfirmed(links: Sequence[Link]) -> list[Link]:
    """Those that could have changed places with another of their shape, in every layer, and look no worse."""
    serial = order.with_serial_numbers(links)
    found = list(order.parts_in_unknown_order(links))
    for pool in grouped((link for link in links if not link.baseline.is_uniform), _sizes).values():
        nodes = grouped(pool, _words)
        for node, members in nodes.items():
            # The parts of one cut were judged above.
            cut = [side for side, tensor in enumerate(members[0].sides) if tensor.whole]
            rivals = (other for other in nodes if other != node and not any(other[at] == node[at] for at in cut))
            if (members[0] in serial and len(pool) > 1) or any(_no_worse_crossed(node, other) for other in rivals):
                found += members
    return list(dict.fromkeys(found))


def _no_worse_crossed(one: Node, other: Node) -> bool:
    return affinity(one[0], other[1]) + affinity(other[0], one[1]) >= affinity(*one) + affinity(*other)


def _sizes(link: Link) -> Hashable:
    return link.baseline.sizes


def _words(link: Link) -> Node:
    return link.words


def _roles(link: Link) -> Node:
    """The place of a part in its whole is like one more word."""
    old, new = link.sides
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
_ASPECTS: tuple[tuple[Aspect, Callable[[Link], Hashable]], ...] = (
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
    """Closes cycles of links in which each has the name that the next should have. An open chain is a renumbering."""
    holder = {link.candidate.known_as: link for link in links}
    seen: set[Link] = set()
    for first in links:
        cycle, link = [], holder.get(first.baseline.known_as)
        while link and link not in seen:
            seen.add(link)
            cycle.append(link)
            link = holder.get(link.baseline.known_as)
        if cycle and link is cycle[0]:
            _rotate(cycle)


def _share_words(links: Sequence[Link]) -> bool:
    """Whether at least half of each side's names have a word that the other side uses."""
    olds, news = ([link.words[side] for link in links] for side in (0, 1))
    common = {word for words in olds for word in words} & {word for words in news for word in words}
    return all(2 * sum(not common.isdisjoint(words) for words in side) >= len(side) for side in (olds, news))


def _closer_words(nodes: Sequence[Node], gain: int, related: bool) -> Edges:
    """Among unrelated names, a stray `k` is no reason to move: only a name that has a word in common is."""
    available = vocabulary(new for _, new in nodes)
    least = {node: (affinity(*node) if related else max(affinity(*node), 0)) + gain for node in nodes}
    improvable = [node for node in nodes if least[node] <= most_affinity(node[0], available)]
    ranked = {
        old: sorted(((affinity(old, other[1]), other) for other in improvable), key=lambda pair: -pair[0])
        for old in {old for old, _ in improvable}
    }
    return {node: _at_least(least[node], ranked[node[0]]) for node in improvable}


def _at_least(least: int, ranked: Iterable[tuple[int, Node]]) -> list[Node]:
    return [node for _, node in itertools.takewhile(lambda pair: pair[0] >= least, ranked)]


def _rotate(cycle: Sequence[Link]) -> None:
    """Each link takes the candidate of the next."""
    order.reassign(cycle, [link.candidate for link in (*cycle[1:], cycle[0])])


def _resolve_cycles(
    links: Sequence[Link],
    aspect: Aspect,
    preferences: Callable[[Sequence[Node]], Edges],
    moved: Callable[[], None] = lambda: None,
) -> None:
    """Links that would each rather have the next one's candidate form a cycle, and can all be moved at once."""
    for _ in links:
        check_time()
        nodes = grouped(sorted(links, key=_numbers_agree), aspect)
        if not (cycle := _find_cycle(preferences(list(nodes)))):
            return
        groups = sorted(range(len(cycle)), key=lambda at: len(nodes[cycle[at]]))
        members = [nodes[node] for node in (*cycle[groups[0] :], *cycle[: groups[0]])]
        for link in list(members[0]):
            chain = [link]
            for group in members[1:]:
                wanted = chain[-1].baseline.label.numbers
                chain.append(next((each for each in group if each.candidate.label.numbers == wanted), group[0]))
                group.remove(chain[-1])
            _rotate(chain)
        moved()


def _numbers_agree(link: Link) -> tuple[bool, Iterable[int]]:
    """Where the evidence is even, the blame goes to links whose numbers disagree too."""
    return link.baseline.label.numbers == link.candidate.label.numbers, link.baseline.label.numbers


def _find_cycle(edges: Edges) -> list[Node]:
    alive = dict(edges)
    while dead := [node for node, others in alive.items() if not any(other in alive for other in others)]:
        for node in dead:
            del alive[node]
    path: list[Node] = list(alive)[:1]
    while path:
        following = next(other for other in alive[path[-1]] if other in alive)
        if following in path:
            return path[path.index(following) :]
        path.append(following)
    return []


class _MajorityVote:
    """If q becomes `query` and k becomes `key` elsewhere, they cannot be the other way round here."""

    def __init__(self, aspect: Aspect, witnesses: Sequence[Link]) -> None:
        self._aspect, self._witnesses = aspect, witnesses
        self._count()

    def follow(self, links: Sequence[Link], pool_of: Callable[[Link], Hashable] | None) -> None:
        suspects = [link for link in links if self._is_contested(self._aspect(link))]
        # Lone exceptions to a clear majority are swaps even if they differ in shape or layer.
        _resolve_cycles(suspects, self._aspect, lambda nodes: self._more_usual(nodes, lone=True), self._count)
        for pool in grouped(suspects, pool_of).values() if pool_of else ():
            _resolve_cycles(pool, self._aspect, lambda nodes: self._more_usual(nodes, lone=False), self._count)

    def _count(self) -> None:
        self._votes = Counter(map(self._aspect, self._witnesses))
        self._from = grouped((node for node, _ in self._votes.most_common()), lambda node: node[0])
        self._to = grouped(self._votes, lambda node: node[1])

    def _is_contested(self, node: Node) -> bool:
        own = node in self._votes
        return len(self._from.get(node[0], ())) > own and len(self._to.get(node[1], ())) > own

    def _more_usual(self, nodes: Sequence[Node], lone: bool) -> Edges:
        votes = self._votes
        contested = (node for node in nodes if self._is_contested(node) and not (lone and votes[node] > 1))
        suspects = sorted(contested, key=lambda node: votes[node])
        holders = grouped(suspects, lambda node: node[1])
        return {
            node: [
                holder
                for usual in self._from[node[0]]
                if usual != node and votes[usual] >= max(votes[node], 2 * lone)
                for holder in holders.get(usual[1], ())
                if holder[0] != node[0]
            ]
            for node in suspects
        }
