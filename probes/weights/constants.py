"""Tensors of one value throughout, such as fresh biases. Any two look alike, so only names can tell them apart."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.weights.names import label_of
from bitwatch.probes.weights.tensor import Link, Tensor


class _Correspondence:
    """What one part of a name, such as its module, becomes on the other side."""

    def __init__(self, part: Callable[[Tensor], Hashable], links: Sequence[Link], unchanged: bool) -> None:
        self._part = part
        self._votes = Counter(map(self.of, links))
        self._from = grouped(self._votes, lambda pair: pair[0])
        olds, news = (Counter(self.of(link)[side] for link in links) for side in (0, 1))
        groups = {pair: votes for pair, votes in self._votes.items() if pair[0] and olds[pair[0]] > 1}
        kept = sum(votes for (old, new), votes in groups.items() if 2 * votes > max(olds[old], news[new]))
        self._is_regular = unchanged or 2 * kept > sum(groups.values())

    def of(self, link: Link) -> tuple[Hashable, Hashable]:
        return self._part(link.baseline), self._part(link.candidate)

    def supports(self, link: Link) -> bool:
        return self._is_regular and all(self.of(link)) and self._votes[self.of(link)] > 1

    def against(self, link: Link) -> int:
        """How many others of its group there are, if they all went to one place, and it alone to another."""
        own = self.of(link)
        pairs = self._from[own[0]]
        alone = self._is_regular and own[0] and self._votes[own] == 1 and len(pairs) == 2
        return sum(self._votes[pair] for pair in pairs if pair != own) if alone else 0


class Constants:
    """Judges the renamed constant tensors by how the rest were renamed."""

    def __init__(self, links: Sequence[Link]) -> None:
        links = [link for link in links if not (link.baseline.whole or link.candidate.whole)]
        telling = [link for link in links if not link.baseline.is_uniform]
        renamed = [link for link in links if link.baseline.known_as != link.candidate.known_as]
        self._unchanged = len(renamed) < len(links) and all(link.baseline.is_uniform for link in renamed)
        self._modules, self._blocks, self._kinds = (
            _Correspondence(part, links, self._unchanged) for part in (_module, _block, _kind)
        )
        self._shown_modules = set(map(self._modules.of, telling))
        self._leaves = Counter(link.leaves for link in links)
        doubted = [link for link in renamed if link.baseline.is_uniform and not link.found_in]
        self.unrelated = [link for link in doubted if self._breaks_scheme(link)]
        """Each is a tensor that was lost and another that was added."""
        self.unconfirmed = [link for link in doubted if not (self._breaks_scheme(link) or self._is_supported(link))]

    def _breaks_scheme(self, link: Link) -> bool:
        if _is_respelt(link) or (self._modules.of(link) in self._shown_modules and self._leaves[link.leaves] > 1):
            return False
        # One other layer is too little to outweigh a module that stays together, such as a fresh norm.
        together = self._modules.supports(link)
        if self._kinds.against(link) > together or self._modules.against(link) or self._blocks.against(link) > 1:
            return True
        similar = not _innermost(link.baseline).isdisjoint(_innermost(link.candidate))
        return self._unchanged and not (self._kinds.supports(link) or (together and similar))

    def _is_supported(self, link: Link) -> bool:
        return _is_respelt(link) or self._modules.supports(link) or self._kinds.supports(link)


def _is_respelt(link: Link) -> bool:
    old, new = link.baseline.label, link.candidate.label
    return bool(old.words) and (old.words, old.numbers) == (new.words, new.numbers)


def _innermost(tensor: Tensor) -> set[str]:
    return set(label_of(label_of(tensor.label.module).leaf).words)


def _module(tensor: Tensor) -> Hashable:
    return tensor.label.module


def _block(tensor: Tensor) -> Hashable:
    return tensor.label.numbers and tensor.label.block


def _kind(tensor: Tensor) -> Hashable:
    """The same for a tensor and its like in every other layer."""
    return tensor.label.words and (tensor.label.words, tensor.array.ndim)
