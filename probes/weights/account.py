"""The account of two checkpoints, in which every tensor of either has its entry or a reason to be left out."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bitwatch.probes.errors import listing
from bitwatch.probes.files.checkpoints.checkpoint import Checkpoint
from bitwatch.probes.runtimes.time_limit import check_time
from bitwatch.probes.weights import conventions
from bitwatch.probes.weights.cuts import Cut
from bitwatch.probes.weights.entries import Entry, judge_broken_rename, judge_exception, judge_link, judge_unpaired
from bitwatch.probes.weights.matching import Matching
from bitwatch.probes.weights.renames import Renames, expect_names, matches
from bitwatch.probes.weights.spec import WeightsSpec
from bitwatch.probes.weights.tensor import Tensor
from bitwatch.probes.weights.unmatched import Unmatched

Sides = Mapping[str, Checkpoint]
"""The baseline and then the candidate, by those words."""
_MOST_ELEMENTS = 8  # of a graph's shapes and scalars
_MADE_UP = re.compile(r"(val|scalar_tensor(_default)?)(_[0-9]+)*")  # as torch.onnx names the scalars of an expression


class Account:
    def __init__(self, sides: Sides, spec: WeightsSpec) -> None:
        self.sides, self.spec, self.renames = sides, spec, Renames(spec.rename)
        self.two_graphs = all(side.is_graph for side in sides.values())
        self.stored = {
            role: [Tensor(**vars(each), position=at) for at, each in enumerate(side.tensors)]
            for role, side in sides.items()
        }
        self.ignored = self._select(lambda each: matches(spec.ignore, each))
        # Only another graph could have the shapes and scalars in a graph's nodes too.
        weights = {each.name for side in self.stored.values() for each in side if not each.in_node}
        self.graph_constants = self._select(
            lambda each: not self.two_graphs and _is_small_in_node(each) and each.name not in weights
        )
        left_out = {each for side in (*self.ignored.values(), *self.graph_constants.values()) for each in side}
        baseline, candidate = self._select(lambda each: each not in left_out).values()
        self.compared = [*baseline, *candidate]

        expect_names(baseline, candidate, self.renames)
        matching = Matching(baseline, candidate, self.renames)
        entries = self._judge(matching)
        _check_complete(entries, self.compared)
        failed = {tensor for entry in entries if entry.status.fails for tensor in entry.baseline}
        self.unconfirmed = [link for link in matching.unconfirmed if link.baseline not in failed]
        self.entries = self._without_graph_constants(entries)
        self.faults = [entry for entry in self.entries if entry.status.fails]

    def _select(self, wanted: Callable[[Tensor], bool]) -> dict[str, list[Tensor]]:
        return {role: list(filter(wanted, side)) for role, side in self.stored.items()}

    def _judge(self, matching: Matching) -> list[Entry]:
        unmatched = Unmatched(matching, self.spec.tied)
        entries: list[Entry] = []
        parts: dict[Tensor, list[Entry]] = {cut.whole: [] for cut in matching.cuts}
        in_place = [link for link in matching.links if link.axes is not None and not link.found_in]
        misnamed = dict(conventions.misnamed(in_place, self.renames))
        free = [link for link in in_place if not any(matches(self.spec.transposed, t.whole or t) for t in link.sides)]
        misoriented = dict(conventions.misoriented(free, self.renames))
        for link in matching.links:
            check_time()
            entry = judge_link(link, unmatched.copies.get(link.candidate))
            if entry.status.agrees and (stated := self.renames.broken_by(link)):
                entry = judge_broken_rename(link, stated)
            elif entry.status.agrees and link in misoriented:
                entry = judge_exception(link, entry, "misoriented", misoriented[link], "list it as transposed")
            elif entry.status.agrees and link in misnamed:
                entry = judge_exception(link, entry, "misnamed", misnamed[link], "state it with rename")
            (parts[link.whole] if link.whole and entry.status.agrees else entries).append(entry)
        entries += [_joined(cut, parts[cut.whole]) for cut in matching.cuts if parts[cut.whole]]
        names = {each.name for each in matching.candidate.tensors}
        for tensor, unpaired in unmatched.unpaired.items():
            promised = unpaired.in_baseline and self.renames.singles_out(tensor) and tensor.known_as not in names
            entries.append(judge_unpaired(unpaired, tensor.known_as if promised else None))
        return sorted(entries, key=lambda entry: (not entry.baseline, entry.tensors[0].position))

    def _without_graph_constants(self, entries: list[Entry]) -> list[Entry]:
        """Leaves out the shapes, indices and scalars among a graph's initializers that have proved no weight."""
        kept = []
        for entry in entries:
            role, tensor = "baseline" if entry.baseline else "candidate", entry.tensors[0]
            alone = entry.status.fails and not (entry.baseline and entry.candidate) and not tensor.whole
            in_the_graph = self.sides[role].is_graph and not self.two_graphs
            if alone and in_the_graph and tensor.known_as == tensor.name and _is_no_weight(tensor):
                self.graph_constants[role].append(tensor)
            else:
                kept.append(entry)
        return kept


def is_graph_constant(tensor: Tensor) -> bool:
    return _is_small_in_node(tensor) or _is_no_weight(tensor)


def _is_small_in_node(tensor: Tensor) -> bool:
    return tensor.in_node and tensor.array.size <= _MOST_ELEMENTS


def _is_no_weight(tensor: Tensor) -> bool:
    array = tensor.array
    is_small = array.size <= _MOST_ELEMENTS
    if array.dtype.name in ("int32", "int64"):
        return is_small or np.array_equal(array.ravel(), np.arange(array.size))
    return is_small and bool(_MADE_UP.fullmatch(tensor.name))


def _joined(cut: Cut, entries: list[Entry]) -> Entry:
    """One entry for the parts of a cut that are faithful."""
    whole, is_split = cut.whole, entries[0].baseline[0].whole is cut.whole
    sides = [(e.baseline[0], e.candidate[0]) if is_split else (e.candidate[0], e.baseline[0]) for e in entries]
    sides.sort(key=lambda pair: pair[0].place)
    pieces, parts = [piece for piece, _ in sides], [part for _, part in sides]
    one_each = len(cut.axes) > 1 or all(
        each.array.size * whole.array.shape[cut.axes[0]] == whole.array.size for each in pieces
    )
    kind = "split" if is_split else "stacked" if one_each else "fused"
    changes = [each for each in ("transposed", "cast") if any(each in entry.kinds for entry in entries)]
    where = f"along axis {' and then axis '.join(map(str, cut.axes))}"
    complete = len(entries) == len(cut.links) + len(cut.gaps)
    names = listing((part.name for part in parts), 8)
    note = f"{whole.name} is {kind} {where}{'' if complete else ', in part,'} {'into' if is_split else 'from'} {names}"
    note += ", in that order" + "".join(f", and {each}" for each in changes) + "."
    wholes = [whole] if complete else pieces
    return Entry(
        [kind, *changes],
        max((entry.status for entry in entries), key=lambda status: status.severity),
        wholes if is_split else parts,
        parts if is_split else wholes,
        note,
        [comparison for entry in entries for comparison in entry.comparisons],
        [link for entry in entries for link in entry.links],
        sum(entry.flushed for entry in entries),
    )


def _check_complete(entries: Sequence[Entry], tensors: Sequence[Tensor]) -> None:
    """A fault in the matching must not become a pass, so each element is counted again."""
    uncounted = {tensor: tensor.array.size for tensor in tensors}
    unseen = set(uncounted)
    for tensor in (each for entry in entries for each in entry.tensors):
        uncounted[tensor.whole or tensor] -= tensor.array.size
        unseen.discard(tensor.whole or tensor)
    if wrong := [tensor.name for tensor, count in uncounted.items() if count or tensor in unseen]:
        raise AssertionError(f"the account does not balance for {listing(wrong, 3)}")
