"""An account as a few findings, however many tensors it has."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence

from bitwatch.probes.errors import listing
from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.numerics.formats import type_name
from bitwatch.probes.result import Finding, Status
from bitwatch.probes.weights import values
from bitwatch.probes.weights.account import Account
from bitwatch.probes.weights.judging import Entry
from bitwatch.probes.weights.tensor import Link

FAULTS = ("changed", "swapped", "dropped", "duplicated", "added", "reshaped", "retyped")
_REGROUPINGS = ("stacked", "fused", "split", "tied")
_KINDS = (*FAULTS, "same", "renamed", "transposed", *_REGROUPINGS, "cast")
MOST_TOLD = 10
_MOST_LISTED = 6


def counts(entries: Sequence[Entry]) -> dict[str, int]:
    found = Counter(kind for entry in entries for kind in entry.kinds)
    return {kind: found[kind] for kind in _KINDS if found[kind]}


def reason(entries: Sequence[Entry], status: Status) -> str:
    found = counts(entries)
    if status is Status.UNVERIFIED:
        return "Nothing was compared: neither side has a tensor that has elements and is not ignored."
    if status.agrees:
        return f"Every tensor is accounted for: {listing(f'{count:,} {kind}' for kind, count in found.items())}."
    faults = listing(f"{found[kind]:,} {kind}" for kind in FAULTS if kind in found)
    names = listing((_subject(entry) for entry in entries if entry.status.fails), 3)
    return f"The candidate is no faithful conversion: {faults} ({names})."


def cause(entries: Sequence[Entry]) -> list[str]:
    by_kind = grouped(entries, lambda entry: entry.kinds[0])
    return [
        f"{kind.capitalize()}: {listing(map(_subject, by_kind[kind]), _MOST_LISTED)}."
        for kind in FAULTS
        if kind in by_kind
    ]


def findings(account: Account) -> list[Finding]:
    def of_kind(kind: str) -> list[Entry]:
        return [entry for entry in account.entries if kind in entry.kinds]

    messages = {
        **{kind: _one_by_one([[entry] for entry in of_kind(kind)]) for kind in FAULTS},
        "renamed": _renamed(of_kind("renamed")),
        "transposed": _transposed(of_kind("transposed")),
        **{kind: _one_by_one(list(grouped(of_kind(kind), _pattern).values())) for kind in _REGROUPINGS},
        "cast": _cast(of_kind("cast")),
        "unconfirmed": _unconfirmed(account.unconfirmed),
    }
    return [Finding(kind=kind, message=message) for kind, each in messages.items() for message in each]


def _subject(entry: Entry) -> str:
    return (entry.candidate if len(entry.baseline) != 1 else entry.baseline)[0].name


def _pattern(entry: Entry) -> tuple[object, ...]:
    return *entry.kinds, *(tensor.label.words for tensor in (*entry.baseline, *entry.candidate))


def _tensors(count: int) -> str:
    return f"{count:,} tensor{'s' * (count != 1)}"


def _one_by_one(groups: Sequence[Sequence[Entry]]) -> Iterator[str]:
    for first, *alike in groups[:MOST_TOLD]:
        yield first.note + f" Likewise {listing(map(_subject, alike), 2)}." * bool(alike)
    if rest := [entry for group in groups[MOST_TOLD:] for entry in group]:
        yield f"Also {listing(map(_subject, rest), 2 * MOST_TOLD)}. The JSON's details tell of each."


def _renamed(entries: Sequence[Entry]) -> Iterator[str]:
    def change(entry: Entry) -> tuple[str, str]:
        old, new = (side[0].name.split(".") for side in (entry.baseline, entry.candidate))
        kept = len(os.path.commonprefix([old[::-1], new[::-1]]))  # noqa: RUF071 - these are no paths
        return ".".join(old[: len(old) - kept]), ".".join(new[: len(new) - kept])

    # One example of each way of renaming comes before a second of any.
    ways = sorted(grouped(entries, change).values(), key=len, reverse=True)
    in_turn = [way[turn] for turn in range(_MOST_LISTED) for way in ways if turn < len(way)][:_MOST_LISTED]
    if entries:
        examples = ", ".join(f"{entry.baseline[0].name} -> {entry.candidate[0].name}" for entry in in_turn)
        more = len(entries) - len(in_turn)
        yield f"{_tensors(len(entries))}: {examples}{f' and {more:,} more' * bool(more)}."


def _transposed(entries: Sequence[Entry]) -> Iterator[str]:
    links = [link for entry in entries for link in entry.links if values.is_transposed(link.axes or ())]
    for axes, alike in grouped(links, lambda link: link.axes).items():
        square = sum(link.baseline.array.shape == link.candidate.array.shape for link in alike)
        warning = f" The shape of {square:,} of them is as it was, so a loader cannot tell: check that it expects this."
        yield f"{_tensors(len(alike))}, by axes {list(axes or ())}: {_names(alike)}.{warning * bool(square)}"


def _cast(entries: Sequence[Entry]) -> Iterator[str]:
    def types(entry: Entry) -> tuple[str, str]:
        link = next(link for link in entry.links if link.baseline.array.dtype != link.candidate.array.dtype)
        return type_name(link.baseline.array), type_name(link.candidate.array)

    for (old, new), alike in grouped(entries, types).items():
        largest = max(comparison.max_abs_error or 0 for entry in alike for comparison in entry.comparisons)
        effect = f"Rounding moved a value by up to {largest:.3g}" if largest else "Every value is kept"
        effect += f", and made {flushed:,} of them zero" if (flushed := sum(each.flushed for each in alike)) else ""
        yield f"{_tensors(len(alike))}, from {old} to {new}: {listing(map(_subject, alike), _MOST_LISTED)}. {effect}."


def _unconfirmed(links: Sequence[Link]) -> Iterator[str]:
    if links:
        kinds = grouped(links, lambda link: (link.baseline.label.words, link.candidate.label.words))
        examples = listing((f"{link.baseline.name} -> {link.candidate.name}" for link, *_ in kinds.values()), 4)
        yield (
            f"For {_tensors(len(links))}, the names do not show which of several of one shape belongs where, so "
            f"a swap could go unseen. Check these, or state them with rename: {examples}."
        )


def _names(links: Sequence[Link]) -> str:
    return listing((link.baseline.name for link in links), _MOST_LISTED)
