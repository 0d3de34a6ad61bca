"""Giving every tensor of either side its place: values decide where they can, and names where values repeat."""

from collections.abc import Callable, Iterable, Sequence

from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.runtimes.time_limit import check_time
from bitwatch.probes.weights import swaps, values
from bitwatch.probes.weights.cuts import Cut, Cutter
from bitwatch.probes.weights.renames import Renames
from bitwatch.probes.weights.scheme import ConstantTensors, Scheme
from bitwatch.probes.weights.tensor import Link, Lookup, Tensor, Twins, twins_among


class Side:
    def __init__(self, tensors: Sequence[Tensor], is_baseline: bool) -> None:
        self.tensors, self.is_baseline = tensors, is_baseline
        self.free = dict.fromkeys(tensors)
        """Those without a place yet, in order."""
        self.lookup = Lookup(tensors, is_baseline)
        by_name = grouped(tensors, lambda each: each.known_as)
        self.named = {name: alike[0] for name, alike in by_name.items() if len(alike) == 1}


class Matching:
    """Links the tensors whose values are on both sides. What stays free is for `unmatched` to explain."""

    def __init__(self, baseline: Sequence[Tensor], candidate: Sequence[Tensor], renames: Renames) -> None:
        self.baseline, self.candidate = Side(baseline, True), Side(candidate, False)
        self.scheme, self._renames = Scheme(), renames
        self.links: list[Link] = []
        self.cuts: list[Cut] = []
        self.unconfirmed: list[Link] = []
        """Renamed, with nothing in the names to show that each is in the right place."""
        self.unrelated: set[Tensor] = set()
        """Constant tensors that equal one on the other side, which by its name is another."""
        self._link_namesakes()
        if self.baseline.free or self.candidate.free:
            self._link_by_values()
            self._check_names()

    def add(self, link: Link) -> None:
        self.links.append(link)
        self.baseline.free.pop(link.baseline, None)
        self.candidate.free.pop(link.candidate, None)

    def _link_namesakes(self) -> None:
        for old in list(self.baseline.free):
            check_time()
            new = self.candidate.named.get(old.known_as)
            if new in self.candidate.free and new and (axes := values.relation(old.array, new.array)) is not None:
                self.add(Link(old, new, axes))

    def _link_by_values(self) -> None:
        found = [(twins, self._free_links_to(twins[0])) for twins in twins_among(self.candidate.free)]
        claims = grouped((link for _, links in found for link in links), lambda link: link.baseline)
        repeats = []
        for twins, links in found:
            if len(twins) == len(links) == 1 and len(claims[links[0].baseline]) == 1 and not twins[0].is_uniform:
                self.add(links[0])
            elif links:
                repeats.append((twins, links))
        self._learn(self.links)
        # Fused weights go first, since they show where the equal biases beside them belong.
        spoken_for = {*claims, *(twin for twins, _ in repeats for twin in twins)}
        self._cut(Cutter.exactly, lambda whole: whole not in spoken_for and not whole.is_uniform)
        zeroed = self._zeroed(spoken_for)
        repeats = [
            ([twin for twin in twins if twin not in zeroed], [link for link in links if link.baseline not in zeroed])
            for twins, links in repeats
        ]
        for insist, same_type in ((False, False), (True, True), (True, False)):
            for twins, links in repeats:
                self._link_repeats(twins, links, insist, same_type)
        self._cut(Cutter.exactly, lambda whole: whole not in zeroed)
        self._cut(Cutter.partly, lambda whole: not whole.is_uniform)

    def _zeroed(self, spoken_for: set[Tensor]) -> set[Tensor]:
        """Zeros that stand, by their names, for values which the other side lacks, and so not for other zeros."""

        def suspects(side: Side, uniform: bool) -> list[Tensor]:
            return [each for each in side.free if each.is_uniform == uniform and (uniform or each not in spoken_for)]

        found = set()
        for uniform in (False, True):
            olds, news = suspects(self.baseline, uniform), suspects(self.candidate, not uniform)
            found |= {each for pair in self.scheme.namesakes(olds, news) for each in pair}
        return found

    def _free_links_to(self, new: Tensor) -> list[Link]:
        return [link for link in self.baseline.lookup.links_to(new) if link.baseline in self.baseline.free]

    def _learn(self, links: Iterable[Link]) -> None:
        for link in links:
            if not link.baseline.is_uniform:
                self.scheme.learn(link.baseline, link.candidate)

    def _link_repeats(self, twins: Twins, links: Sequence[Link], insist: bool, same_type: bool) -> None:
        axes = {
            link.baseline: link.axes
            for link in links
            if link.baseline in self.baseline.free
            and not (same_type and link.baseline.array.dtype != link.candidate.array.dtype)
        }
        free = [each for each in twins if each in self.candidate.free]
        for old, new in self.scheme.pair_up(list(axes), free, insist):
            self.add(Link(old, new, axes[old]))

    def _cut(self, how: Callable[[Cutter, Tensor], Cut | None], wanted: Callable[[Tensor], bool]) -> None:
        cutters = {
            side: Cutter(other.lookup, other.free, self.scheme, side.is_baseline)
            for side, other in ((self.baseline, self.candidate), (self.candidate, self.baseline))
            if other.free
        }
        wholes = [(whole, side) for side in cutters for whole in side.free if not whole.whole]
        for whole, side in sorted(wholes, key=lambda pair: -pair[0].array.size):
            if whole in side.free and wanted(whole) and (cut := how(cutters[side], whole)):
                self.cuts.append(cut)
                del side.free[whole]
                side.free |= dict.fromkeys(cut.gaps)
                for link in cut.links:
                    self.add(link)
                self._learn(cut.links)

    def _check_names(self) -> None:
        renamed = {link for link in self.links if not self._renames.is_as_named(link)}
        if not renamed:
            return
        # Equal tensors can have the same name on both sides by chance, as when layers are numbered afresh.
        movable = {
            link: None
            for link in self.links
            if link in renamed or (link.baseline.is_uniform and not self._renames.states(link.baseline))
        }
        swaps.follow_names(list(movable), [link for link in self.links if link not in movable])
        for link in movable:
            if link.found_in not in (None, link.candidate):
                link.axes = values.relation(link.baseline.array, link.candidate.array)
            if link.axes is not None:
                link.found_in = None
        self._mark_taken_names()
        self.unconfirmed = swaps.unconfirmed([link for link in movable if link in renamed and not link.found_in])
        self._part_unrelated_constants()

    def _part_unrelated_constants(self) -> None:
        if unrelated := ConstantTensors(self.links).unrelated:
            # One wrong pair can have pushed others out of their places, which the sound pairs now show.
            self._unlink(unrelated)
            scheme = Scheme()
            for link in self.links:
                scheme.learn(link.baseline, link.candidate)
            olds, news = [link.baseline for link in unrelated], [link.candidate for link in unrelated]
            for old, new in scheme.namesakes(olds, news):
                if (axes := values.relation(old.array, new.array)) is not None:
                    self.add(Link(old, new, axes))
            self.unrelated = {*olds, *news}
        constants = ConstantTensors(self.links)
        self._unlink(constants.unrelated)
        self.unrelated |= {each for link in constants.unrelated for each in link.sides}
        self.unconfirmed += constants.unconfirmed

    def _unlink(self, links: Sequence[Link]) -> None:
        for link in links:
            self.links.remove(link)
            self.baseline.free[link.baseline] = self.candidate.free[link.candidate] = None

    def _mark_taken_names(self) -> None:
        """A name of the baseline that now holds another tensor is wrong, unless the layers were numbered afresh."""
        link_of = {link.baseline: link for link in self.links}
        owners = {
            link: owner
            for link in self.links
            if (owner := self.baseline.named.get(link.candidate.known_as))
            and owner not in (link.baseline, link.baseline.whole)
            and not link.found_in
        }
        for link, owner in owners.items():
            moved_on = owner not in link_of or link_of[owner].candidate.label.words == owner.label.words
            renumbered = link.baseline.label.words == owner.label.words and (moved_on or len(owners) > 1)
            if not renumbered and values.relation(owner.array, link.candidate.array) is None:
                link.found_in = link.candidate
