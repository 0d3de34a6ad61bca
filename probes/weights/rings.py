"""Links that would each rather have the next one's candidate, and so can all have their way at once."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.runtimes.time_limit import check_time
from bitwatch.probes.weights import numbering
from bitwatch.probes.weights.tensor import Link

Node = tuple[Any, Any]
"""One aspect of a link's two names."""
Aspect = Callable[[Link], Node]
Edges = Mapping[Node, Sequence[Node]]
"""For each node, those whose candidates it would rather have, the best first."""


def rotate(ring: Sequence[Link]) -> None:
    """Each link takes the candidate of the next."""
    numbering.reassign(ring, [link.candidate for link in (*ring[1:], ring[0])])


def untangle(
    links: Sequence[Link],
    aspect: Aspect,
    wishes: Callable[[Sequence[Node]], Edges],
    moved: Callable[[], None] = lambda: None,
) -> None:
    """Grants wishes for one another's candidates for as long as some form a ring."""
    for _ in links:
        check_time()
        nodes = grouped(sorted(links, key=_numbers_agree), aspect)
        if not (ring := _a_ring(wishes(list(nodes)))):
            return
        groups = sorted(range(len(ring)), key=lambda at: len(nodes[ring[at]]))
        members = [nodes[node] for node in (*ring[groups[0] :], *ring[: groups[0]])]
        for link in list(members[0]):
            chain = [link]
            for group in members[1:]:
                wanted = chain[-1].baseline.label.numbers
                chain.append(next((each for each in group if each.candidate.label.numbers == wanted), group[0]))
                group.remove(chain[-1])
            rotate(chain)
        moved()


def _numbers_agree(link: Link) -> tuple[bool, Iterable[int]]:
    """Where the evidence is even, the blame goes to links whose numbers disagree too."""
    return link.baseline.label.numbers == link.candidate.label.numbers, link.baseline.label.numbers


def _a_ring(edges: Edges) -> list[Node]:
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


class Habit:
    """If q becomes `query` and k becomes `key` elsewhere, they cannot be the other way round here."""

    def __init__(self, aspect: Aspect, witnesses: Sequence[Link]) -> None:
        self._aspect, self._witnesses = aspect, witnesses
        self._count()

    def follow(self, links: Sequence[Link], pool_of: Callable[[Link], Hashable] | None) -> None:
        suspects = [link for link in links if self._is_contested(self._aspect(link))]
        # Lone exceptions to a clear habit are swaps even if they differ in shape or layer.
        untangle(suspects, self._aspect, lambda nodes: self._more_usual(nodes, lone=True), self._count)
        for pool in grouped(suspects, pool_of).values() if pool_of else ():
            untangle(pool, self._aspect, lambda nodes: self._more_usual(nodes, lone=False), self._count)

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
