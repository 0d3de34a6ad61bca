"""What changed in paired tensors, other than their content: shape, type, storage and the like."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.pte.diff.changes import Change, Kind
from bitwatch.probes.pte.diff.operand_changes import TensorPair
from bitwatch.probes.pte.reader.program import Value

_TRAITS: dict[str, tuple[Kind, str]] = {
    "value": ("argument", "kind or value of an argument"),
    "shape": ("shape", "shape"),
    "dynamism": ("dynamism", "dynamism"),
    **dict.fromkeys(("dtype", "staging_dtype", "dq_dtype"), ("precision", "precision")),
    "quantization": ("quantization", "quantization"),
    "storage": ("storage", "storage type"),
    "layout": ("storage", "memory layout"),
    "dim_order": ("storage", "order of dimensions in memory"),
}
# Whether a tensor is at a delegate's edge follows from where the ops run, which is compared by itself.
_NOT_COMPARED = ("external",)


def tensor_changes(method: str, pairs: Sequence[TensorPair]) -> Iterator[Change]:
    """One finding a trait, since a new batch size or precision touches every tensor."""
    found: dict[tuple[Kind, str], dict[Value, tuple[str, str]]] = defaultdict(dict)
    for pair in pairs:
        for trait, before, now in _differing_traits(pair):
            story = f"{_spelt(before)} -> {_spelt(now)}{' in staging' * (trait == 'staging_dtype')}"
            found[_TRAITS.get(trait, ("storage", trait))].setdefault(pair.new.root, (pair.place, story))
    for (kind, what), tensors in found.items():
        places = list(tensors.values())
        count = f" in {len(places):,} tensors" if len(places) > 1 else ""
        if len({story for _, story in places}) == 1:
            text = f"the {what} changed{count}, {places[0][1]}: {listing((place for place, _ in places), 4)}."
        else:
            text = f"the {what} changed{count}: {listing((f'{place} ({story})' for place, story in places), 3)}."
        yield Change(kind, method, text, repr(places))


def placed_differently(pairs: Sequence[TensorPair]) -> int:
    return len({new.root for pair in pairs for old, new in _layers(pair) if old.place != new.place})


def _layers(pair: TensorPair) -> list[tuple[Value, Value]]:
    """A delegate's input or output is described twice: by the delegate, and by the method."""
    if not pair.same_backend:
        return []
    outer = [(pair.old.outer, pair.new.outer)] if pair.old.outer and pair.new.outer else []
    return [(pair.old, pair.new), *outer]


def _differing_traits(pair: TensorPair) -> Iterator[tuple[str, object, object]]:
    before, now = (str(each.traits.get("dtype")) for each in (pair.old, pair.new))
    if not pair.same_backend and before != now and "float" in before and "float" in now:
        yield "dtype", before, now
    for old, new in _layers(pair):
        if (old.kind, old.literal) != (new.kind, new.literal):
            yield "value", str(old), str(new)
        elif old.traits != new.traits:
            for trait in {**old.traits, **new.traits}:
                if trait not in _NOT_COMPARED and old.traits.get(trait) != new.traits.get(trait):
                    yield trait, old.traits.get(trait), new.traits.get(trait)


def _spelt(trait: object) -> str:
    return "the default" if trait is None else str(list(trait)) if isinstance(trait, tuple) else one_line(trait, 120)
