"""The account of two checkpoints, in which every tensor of either has its entry."""

from collections.abc import Sequence
from dataclasses import dataclass

from bitwatch.probes.errors import listing
from bitwatch.probes.result import Status
from bitwatch.probes.runtimes.time_limit import check_time
from bitwatch.probes.weights.cuts import Cut
from bitwatch.probes.weights.judging import Entry, judge_link, judge_misnamed, judge_single
from bitwatch.probes.weights.leftovers import Leftovers
from bitwatch.probes.weights.matching import Matching
from bitwatch.probes.weights.patterns import Renames, expect_names
from bitwatch.probes.weights.tensor import Link, Tensor


@dataclass(frozen=True)
class Account:
    entries: list[Entry]
    unconfirmed: list[Link]


def draw_up(baseline: Sequence[Tensor], candidate: Sequence[Tensor], renames: Renames, tied: Sequence[str]) -> Account:
    expect_names(baseline, candidate, renames)
    matching = Matching(baseline, candidate, renames)
    leftovers = Leftovers(matching, tied)
    entries: list[Entry] = []
    parts: dict[Tensor, list[Entry]] = {cut.whole: [] for cut in matching.cuts}
    for link in matching.links:
        check_time()
        entry, whole = (
            judge_link(link, leftovers.copies.get(link.candidate)),
            link.baseline.whole or link.candidate.whole,
        )
        if entry.status.agrees and (stated := renames.broken_by(link)):
            entry = judge_misnamed(link, stated)
        (parts[whole] if whole and entry.status.agrees else entries).append(entry)
    entries += [_joined(cut, parts[cut.whole]) for cut in matching.cuts if parts[cut.whole]]
    names = {each.name for each in candidate}
    for tensor, single in leftovers.singles.items():
        promised = single.in_baseline and renames.singles_out(tensor) and tensor.known_as not in names
        entries.append(judge_single(single, tensor.known_as if promised else None))
    entries.sort(key=lambda entry: (not entry.baseline, (entry.baseline or entry.candidate)[0].position))
    _check_complete(entries, baseline, candidate)
    failed = {tensor for entry in entries if entry.status.fails for tensor in entry.baseline}
    return Account(entries, [link for link in matching.unconfirmed if link.baseline not in failed])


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


def _check_complete(entries: Sequence[Entry], baseline: Sequence[Tensor], candidate: Sequence[Tensor]) -> None:
    """A fault in the matching must not become a pass, so each element is counted again."""
    uncounted = {tensor: tensor.array.size for tensor in (*baseline, *candidate)}
    unseen = set(uncounted)
    for tensor in (each for entry in entries for each in (*entry.baseline, *entry.candidate)):
        uncounted[tensor.whole or tensor] -= tensor.array.size
        unseen.discard(tensor.whole or tensor)
    if wrong := [tensor.name for tensor, count in uncounted.items() if count or tensor in unseen]:
        raise AssertionError(f"the account does not balance for {listing(wrong, 3)}")


def worst_status(entries: Sequence[Entry]) -> Status:
    """Agreement on no element at all is no pass."""
    worst = max((entry.status for entry in entries), key=lambda status: status.severity, default=Status.UNVERIFIED)
    compared = any(comparison.elements for entry in entries for comparison in entry.comparisons)
    return worst if worst.fails or compared else Status.UNVERIFIED
