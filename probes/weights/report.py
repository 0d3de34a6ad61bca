"""An account as a verdict, its details and a few findings, however many tensors it has."""

import glob
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from bitwatch.probes.errors import listing
from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.numerics.formats import Array, type_name
from bitwatch.probes.numerics.verdict import Verdict, proves_nothing
from bitwatch.probes.result import Details, Finding, Record, Status
from bitwatch.probes.weights import values
from bitwatch.probes.weights.account import Account, is_graph_constant
from bitwatch.probes.weights.entries import Entry, looks_quantized
from bitwatch.probes.weights.names import shared_length
from bitwatch.probes.weights.renames import matches
from bitwatch.probes.weights.tensor import Link, Tensor

_FAULTS = ("changed", "swapped", "dropped", "duplicated", "added", "reshaped", "retyped", "misoriented", "misnamed")
_REGROUPINGS = ("stacked", "fused", "split", "tied")
_KINDS = (*_FAULTS, "same", "renamed", "transposed", *_REGROUPINGS, "cast")
_MOST_TOLD = 10
_MOST_LISTED = 6
_MOST_PATTERNS = 4


class TensorDetails(Record):
    """One tensor, or one fusion."""

    kinds: list[str] = []
    status: Status = Status.UNVERIFIED
    baseline: list[str] = []
    candidate: list[str] = []
    note: str = ""


class WeightsDetails(Details):
    """What was left out is listed by side."""

    counts: dict[str, int] = {}
    tensors: list[TensorDetails] = []
    ignored: dict[str, list[str]] = {}
    graph_constants: dict[str, list[str]] = {}
    not_tensors: dict[str, list[str]] = {}
    unconfirmed: list[tuple[str, str]] = []


def details(account: Account) -> WeightsDetails:
    return WeightsDetails(
        counts=_counts(account.entries),
        tensors=[
            TensorDetails(
                kinds=e.kinds, status=e.status, baseline=_names(e.baseline), candidate=_names(e.candidate), note=e.note
            )
            for e in account.entries
        ],
        ignored={role: _names(side) for role, side in account.ignored.items()},
        graph_constants={role: _names(side) for role, side in account.graph_constants.items()},
        not_tensors={role: side.others for role, side in account.sides.items()},
        unconfirmed=[(link.baseline.name, link.candidate.name) for link in account.unconfirmed],
    )


def _names(tensors: Iterable[Tensor]) -> list[str]:
    return [each.name for each in tensors]


def _counts(entries: Sequence[Entry]) -> dict[str, int]:
    found = Counter(kind for entry in entries for kind in entry.kinds)
    return {kind: found[kind] for kind in _KINDS if found[kind]}


def judge(account: Account, told: WeightsDetails) -> Verdict:
    comparisons = [comparison for entry in account.entries for comparison in entry.comparisons]
    counts = {kind: f"{count:,} {kind}" for kind, count in told.counts.items()}
    if account.faults:
        faults, names = listing(counts[kind] for kind in _FAULTS if kind in counts), map(_subject, account.faults)
        verdict = Verdict(Status.MISMATCH, f"The candidate is no faithful conversion: {faults} ({listing(names, 3)}).")
    elif comparisons:
        status = Status.CLOSE if "cast" in counts else Status.IDENTICAL
        verdict = Verdict(status, f"Every tensor is accounted for: {listing(counts.values())}.")
    else:
        reason = "Nothing was compared: neither side has a tensor that has elements and is not ignored."
        verdict = Verdict(Status.UNVERIFIED, reason)
    verdict.comparisons = comparisons
    _check_numbers(account, verdict)
    verdict.findings += [*_changes(account), *_remedies(account), *_left_out(told), *_unused_patterns(account)]
    return verdict


def _check_numbers(account: Account, verdict: Verdict) -> None:
    """Counters, indices and masks outlast the weights of a model that diverged, so their agreement is no evidence."""
    measured = [pair for each in account.entries for pair in zip(each.links, each.comparisons, strict=False)]
    floats = [each for link, each in measured if _is_float_weight(link.baseline.array)]
    spoilt = [each for each in floats if each.baseline_nonfinite]
    filled = sum(each.elements > 0 for each in floats)
    mostly = 2 * len(spoilt) > filled
    # Beside floats that are all empty, integers may be the weights.
    only_integers = not filled and (not floats or any(_is_integer_weight(link.baseline) for link, _ in measured))
    evidence = verdict.comparisons if only_integers else floats
    verdict.withhold_pass(proves_nothing(evidence, "weight", main=spoilt if mostly else ()))
    if spoilt:
        names = listing((each.name for each in spoilt), _MOST_LISTED)
        message = f"{_tensors(len(spoilt))} with only NaN or infinity, in the baseline too: {names}."
        verdict.findings.append(Finding(kind="not_finite", message=message))


def _is_float_weight(array: Array) -> bool:
    """An attention mask is stored as minus infinity."""
    if not values.is_float(array.dtype):
        return array.dtype.kind == "c"
    return not (array.size and float(array.flat[0]) == -math.inf and values.is_uniform(array))


def _is_integer_weight(tensor: Tensor) -> bool:
    is_other = values.is_float(tensor.array.dtype) or tensor.array.dtype.kind == "b"
    return not (is_other or tensor.is_uniform or is_graph_constant(tensor))


def mark(entry: Entry) -> str:
    """With the values' hashes, so that accepting one change of a tensor does not excuse the next."""
    hashes = [each.digest[:12] for each in entry.tensors if entry.candidate]
    return " ".join([entry.kinds[0], " -> ".join(_names(entry.tensors)), *hashes])


def cause(entries: Sequence[Entry]) -> list[str]:
    by_kind = grouped(entries, lambda entry: entry.kinds[0])
    return [
        f"{kind.capitalize()}: {listing(map(_subject, by_kind[kind]), _MOST_LISTED)}."
        for kind in _FAULTS
        if kind in by_kind
    ]


def _changes(account: Account) -> list[Finding]:
    def of_kind(kind: str) -> list[Entry]:
        return [entry for entry in account.entries if kind in entry.kinds]

    messages = {
        **{kind: _one_by_one([[entry] for entry in of_kind(kind)]) for kind in _FAULTS},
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
    return *entry.kinds, *(tensor.label.words for tensor in entry.tensors)


def _tensors(count: int) -> str:
    return "1 tensor" if count == 1 else f"{count:,} tensors"


def _one_by_one(groups: Sequence[Sequence[Entry]]) -> Iterator[str]:
    for first, *alike in groups[:_MOST_TOLD]:
        yield f"{first.note} Likewise {listing(map(_subject, alike), 2)}." if alike else first.note
    if rest := [entry for group in groups[_MOST_TOLD:] for entry in group]:
        yield f"Also {listing(map(_subject, rest), 2 * _MOST_TOLD)}. The JSON's details tell of each."


def _renamed(entries: Sequence[Entry]) -> Iterator[str]:
    def change(entry: Entry) -> tuple[str, str]:
        old, new = (side[0].name.split(".") for side in (entry.baseline, entry.candidate))
        kept = shared_length(old[::-1], new[::-1])
        return ".".join(old[: len(old) - kept]), ".".join(new[: len(new) - kept])

    # One example of each way of renaming comes before a second of any.
    ways = sorted(grouped(entries, change).values(), key=len, reverse=True)
    in_turn = [way[turn] for turn in range(_MOST_LISTED) for way in ways if turn < len(way)][:_MOST_LISTED]
    if entries:
        examples = ", ".join(f"{entry.baseline[0].name} -> {entry.candidate[0].name}" for entry in in_turn)
        more = len(entries) - len(in_turn)
        yield f"{_tensors(len(entries))}: {examples}{f' and {more:,} more' if more else ''}."


def _transposed(entries: Sequence[Entry]) -> Iterator[str]:
    links = [link for entry in entries for link in entry.links if values.is_transposed(link.axes or ())]
    for axes, alike in grouped(links, lambda link: link.axes).items():
        square = sum(link.baseline.array.shape == link.candidate.array.shape for link in alike)
        warning = f" The shape of {square:,} of them is as it was, so a loader cannot tell: check that it expects this."
        names = listing((link.baseline.name for link in alike), _MOST_LISTED)
        yield f"{_tensors(len(alike))}, by axes {list(axes or ())}: {names}.{warning if square else ''}"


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
        kinds = grouped(links, lambda link: link.words)
        examples = listing((f"{link.baseline.name} -> {link.candidate.name}" for link, *_ in kinds.values()), 4)
        yield (
            f"For {_tensors(len(links))}, the names do not show which of several of one shape belongs where, so "
            f"a swap could go unseen. Check these, or state them with rename: {examples}."
        )


def _left_out(told: WeightsDetails) -> Iterator[Finding]:
    for kind, sides, why in (
        ("ignored", told.ignored, "as asked"),
        ("graph_constants", told.graph_constants, "being shapes, indices or scalars of the graph"),
        ("not_tensors", told.not_tensors, "being no tensors"),
    ):
        for role, names in sides.items():
            if names:
                yield Finding(kind=kind, message=f"Left out of the {role}, {why}: {listing(names, _MOST_LISTED)}.")


def _unused_patterns(account: Account) -> Iterator[Finding]:
    tensors = [each for side in account.stored.values() for each in side]
    unused = {
        key: [
            pattern for pattern in getattr(account.spec, key) if not any(matches([pattern], each) for each in tensors)
        ]
        for key in ("ignore", "tied", "transposed")
    }
    for key, patterns in (unused | {"rename": account.renames.unused}).items():
        for pattern in patterns:
            yield Finding(kind="unused_pattern", message=f'The {key} pattern "{pattern}" matches no tensor.')


def _remedies(account: Account) -> Iterator[Finding]:
    """What to do about faults that may well be meant."""
    faults = account.faults
    if account.two_graphs and faults and all(is_graph_constant(t.whole or t) for each in faults for t in each.tensors):
        yield Finding(
            kind="graphs_differ",
            message="Only the graphs' shapes, indices and scalars differ, as they do between exporters. To see if that "
            "matters, compare outputs: bitwatch ort BASELINE --baseline latest --candidate latest,model=CANDIDATE",
        )
        return
    pairs = [entry.tensors for entry in faults if entry.kinds == ["changed"]]
    if any(len(pair) == 2 and looks_quantized(*pair) for pair in pairs):
        yield Finding(
            kind="quantized",
            message="Quantized weights are never a faithful conversion. To see what quantizing costs, compare the "
            "outputs of two ONNX models: bitwatch ort FLOAT --baseline latest --candidate latest,model=QUANTIZED",
        )
    dropped = [entry.baseline[0] for entry in faults if entry.kinds == ["dropped"]]
    if patterns := _patterns_for(dropped, account.compared):
        quoted = listing(f'"{pattern}"' for pattern in patterns)
        yield Finding(kind="ignorable", message=f"If the candidate is meant to lack what was dropped, ignore {quoted}.")


def _patterns_for(dropped: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[str]:
    """A few that match those and no other tensor, or none."""
    left, others = list(dropped), set(tensors) - set(dropped)
    patterns: list[str] = []
    while left and len(patterns) < _MOST_PATTERNS:
        fitting = (
            pattern
            for pattern in _widest_first(left[0].name)
            if matches([pattern], left[0])
            and not left[0].whole
            and not any(matches([pattern], each) for each in others)
        )
        if (found := next(fitting, None)) is None:
            return []
        patterns.append(found)
        left = [each for each in left if not matches([found], each)]
    return [] if left else patterns


def _widest_first(name: str) -> Iterator[str]:
    in_every_layer = re.sub(r"(?<=\.)[0-9]+(?=\.)", "*", glob.escape(name))
    for text in (in_every_layer, glob.escape(name)):
        yield from (f"{text[: dot.end()]}*" for dot in re.finditer(r"(?<!\*)\.", text))
        yield text
