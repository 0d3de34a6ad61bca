"""What changed in paired ops' arguments: their literals, order and sources, and their tensors' traits."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.pte.diff.alignment import Pairs
from bitwatch.probes.pte.diff.changes import Change, Kind
from bitwatch.probes.pte.diff.dataflow import Dataflow, Operand, Source
from bitwatch.probes.pte.diff.op_names import PREPARING, bare_name, coefficients, family
from bitwatch.probes.pte.reader.program import JUMP, Op, Value

Operands = dict[str, Operand]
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


@dataclass(frozen=True)
class TensorPair:
    """One tensor, before and after."""

    method: str
    place: str
    old: Value
    new: Value
    same_backend: bool = True
    """Backends lay tensors out in their own ways, so across two of them only the content can be compared."""
    op: Op | None = None


class OperandComparison:
    """Fills `changes`, and `tensors` with what is left to compare."""

    def __init__(self, old: Dataflow, new: Dataflow, pairs: Pairs) -> None:
        self._name = new.method.name
        self.changes: list[Change] = []
        self.tensors: list[TensorPair] = []
        self._partners: dict[Value, Value] = {}
        self._partners_back: dict[Value, Value] = {}
        self._origins = _origins(old, pairs) | _origins(new, {op: op for op in pairs.values()})
        self._paired = {*pairs, *pairs.values()}
        self._pairs, self._flows, self._operands = pairs, (old, new), old.operands | new.operands
        self._readers = {
            each.source.op: op for op, side in new.operands.items() for each in side.values() if each.source
        }
        if len(old.method.inputs) == len(new.method.inputs):
            self._partners.update(zip(old.method.inputs, new.method.inputs, strict=True))
            self._partners_back.update(zip(new.method.inputs, old.method.inputs, strict=True))
        for left in old.method.ops:
            if right := pairs.get(left):
                self._compare_op(left, right, old.operands[left], new.operands[right])
        if old.results.keys() == new.results.keys():
            self._compare_operands(None, old.results, new.results, True)
        else:
            self._compare_kept_results(old.results, new.results)

    def _note(self, kind: Kind, text: str, content: object = "") -> None:
        self.changes.append(Change(kind, self._name, text, repr(content)))

    def _compare_op(self, left: Op, right: Op, old: Operands, new: Operands) -> None:
        same = (left.name, left.backend) == (right.name, right.backend)
        if same and left.name == JUMP:
            lands_alike = self._lands_alike(left, right)
            if lands_alike and self._origins:  # an op that is added to a branch or a loop lengthens the jump over it
                old, new = ({"condition": side["condition"]} for side in (old, new))
            elif not lands_alike and old["distance"].content == new["distance"].content:
                self._note("wiring", f"{right} jumps over other ops than it did.")
        if same and len(left.outputs) != len(right.outputs):
            self._note("op", f"{right} had {len(left.outputs)} outputs, and has {len(right.outputs)}.")
        if same or (bare_name(left.name) == bare_name(right.name) and left.inputs.keys() == right.inputs.keys()):
            self._compare_operands(right, old, new, same)
        else:
            self._compare_loosely(right, old, new)
            scalars = coefficients(left), coefficients(right)
            if None not in scalars and scalars[0] != scalars[1]:
                self._note("argument", f"the scalar arguments of {right} changed: {scalars[0]} -> {scalars[1]}.")
        for number, (before, now) in enumerate(zip(left.outputs, right.outputs, strict=False)):
            place = f"output {number} of {right}" if len(right.outputs) > 1 else f"the output of {right}"
            self.tensors.append(TensorPair(self._name, place, before, now, same))
            if same:
                self._check_same_variable(before, now, place)

    def _lands_alike(self, left: Op, right: Op) -> bool:
        def passed_over(flow: Dataflow, jump: Op) -> set[Op]:
            start, end = sorted((jump.instruction + 1, jump.instruction + jump.inputs["distance"].literal))
            return {op for op in flow.method.ops if op in self._paired and start <= op.instruction < end}

        return {self._pairs[op] for op in passed_over(self._flows[0], left)} == passed_over(self._flows[1], right)

    def _compare_operands(self, op: Op | None, old: Operands, new: Operands, same_backend: bool) -> None:
        if old.keys() != new.keys():
            before, now = (listing(map(str, side.values()), 16) for side in (old, new))
            self._note("wiring", f"the arguments of {op} changed: ({before}) -> ({now}).")
            self._compare_loosely(op, old, new)
            return
        tokens = [{name: self._token(each) for name, each in side.items()} for side in (old, new)]
        moved = [name for name in old if tokens[0][name] != tokens[1][name] and not old[name].is_literal]
        if any(old[name].source for name in moved) and len({_bag(side, moved) for side in tokens}) == 1:
            now = "; ".join(f"{'argument' if op else 'output'} {name} is now {new[name]}" for name in moved[:6])
            what = f"operand order of {op}" if op else "order of the outputs"
            self._note("operand_order", f"the {what} changed: {now}.")
            by_token = {tokens[1][name]: new[name] for name in moved}
            new = new | {name: by_token[tokens[0][name]] for name in moved}
        for name in old:
            self._compare_operand(op, name, old[name], new[name], same_backend)

    def _compare_operand(self, op: Op | None, name: str, old: Operand, new: Operand, same_backend: bool) -> None:
        place = _place(op, name)
        if old.is_literal and new.is_literal:
            values = [[leaf.literal for leaf in each.value.leaves()] for each in (old, new)]
            forms = [(each.content, [part.kind for part in (each.value, *each.value.items)]) for each in (old, new)]
            # Backends disagree on whether a 1 is 1.0, and on whether one size is a list.
            if forms[0] != forms[1] and (same_backend or values[0] != values[1]):
                self._note("argument", f"the scalar {place} changed: {old} -> {new}.", new.content)
            for before, now in zip(old.value.leaves(), new.value.leaves(), strict=False):
                if self._flows[0].is_written(before) or self._flows[1].is_written(now):  # such as a loop's counter
                    self._check_same_variable(before, now, place)
        elif not self._from_same_place(old, new):
            self._note("wiring", f"{place} was {self._of_baseline(old)}, and is now {new}.", new.content)
        elif old.source is None or self._is_direct(old, new):
            # A permute, a prepack or a cast only prepares a constant for the op that computes with it.
            if op and op in self._readers and len(op.outputs) == 1 and family(op) in PREPARING and not new.source:
                op = self._readers[op]
                place += f", which feeds {op}"
            self.tensors.append(TensorPair(self._name, place, old.value, new.value, same_backend, op))
            if old.source is None and not old.content and all(old.value.traits["shape"]):
                self._check_same_variable(old.value, new.value, place)
            elif self._must_be_same_variable(old, new):
                self._check_same_variable(old.value, new.value, place, "other")

    def _must_be_same_variable(self, old: Operand, new: Operand) -> bool:
        """True of state, and of what an op wrote, unless another shape has brought a view or made one needless."""
        if not (old.source and new.source):
            return bool(old.value.root.traits.get("mutable") and new.value.root.traits.get("mutable"))
        bases = self._flows[0].written_at(old.source), self._flows[1].written_at(new.source)
        return all(
            before.root.traits.get("shape") == now.root.traits.get("shape")
            for before, now in (bases, (old.value, new.value))
        )

    def _compare_kept_results(self, old: Operands, new: Operands) -> None:
        """That outputs came or went is reported by itself, and says nothing of the others."""
        gained = len(new) >= len(old)
        others = iter((new if gained else old).values())
        for name, kept in (old if gained else new).items():
            pairs = ((kept, other) if gained else (other, kept) for other in others)
            if pair := next((pair for pair in pairs if self._from_same_place(*pair)), None):
                self._compare_operand(None, name, *pair, True)
            else:
                ours, theirs = ("baseline", "candidate") if gained else ("candidate", "baseline")
                self._note("wiring", f"the {ours}'s output {name}, from {kept}, has no place among the {theirs}'s.")
                return

    def _compare_loosely(self, op: Op | None, old: Operands, new: Operands) -> None:
        """For ops whose arguments do not correspond: the same sources, and the same constants, in any place."""
        flows = [{origin for each in side.values() for origin in self._reaching(each)} for side in (old, new)]
        if all(flows) and not flows[0] & flows[1]:
            now = listing(each for each in new.values() if each.source)
            self._note("wiring", f"{op} reads other values, and is now fed by {now}.")
        orders = [[reach for each in side.values() if (reach := self._reaching(each))] for side in (old, new)]
        if op and family(op) != "linear" and orders[0] != orders[1] and Counter(orders[0]) == Counter(orders[1]):
            now = listing(each for each in new.values() if each.source)
            self._note("operand_order", f"the operand order of {op} changed, and is now {now}.")
        fixed = [self._constants_behind(side) for side in (old, new)]
        shared = {each.content for each in fixed[0]} & {each.content for each in fixed[1]}
        fixed = [[each for each in side if each.content not in shared] for side in fixed]
        if len(fixed[0]) == len(fixed[1]):
            for left, right in zip(*(sorted(side, key=_element_count) for side in fixed), strict=True):
                self.tensors.append(TensorPair(self._name, f"an argument of {op}", left.value, right.value, False, op))
        else:
            text = f"the constants of {op} do not correspond: ({listing(fixed[0])}) -> ({listing(fixed[1])})."
            self._note("constant", text, [each.content for each in fixed[1]])

    def _constants_behind(self, operands: Operands) -> list[Operand]:
        """Also those that reach it through an op which only prepares them, as a permute does a linear layer's."""
        found = list(operands.values())
        for op in (each.source.op for each in operands.values() if each.source and not self._reaching(each)):
            found += self._operands[op].values() if op else ()
        return [each for each in found if each.content and each.value.kind == "tensor"]

    def _from_same_place(self, old: Operand, new: Operand) -> bool:
        """An op that only one side has is reported by itself, so it is looked through."""
        if old.source and new.source and self._is_direct(old, new):
            return self._reaching(old) == self._reaching(new)
        if not old.source and not new.source:
            return old.is_literal == new.is_literal and bool(old.content) == bool(new.content)
        origins = self._reaching(old), self._reaching(new)
        if not old.source or not new.source:  # such as a constant that is now prepared by an op
            return not any(origins)
        return bool(origins[0] & origins[1]) or not all(origins)

    def _is_direct(self, *operands: Operand) -> bool:
        return all(each.source and (each.source.op is None or each.source.op in self._paired) for each in operands)

    def _reaching(self, operand: Operand) -> frozenset[Source]:
        """In the candidate's terms."""
        if (source := operand.source) is None:
            return frozenset()
        if source.op in self._origins:
            return self._origins[source.op]
        return frozenset([Source(source.op and self._pairs.get(source.op, source.op), source.number)])

    def _of_baseline(self, operand: Operand) -> str:
        if not (operand.source and operand.source.op):
            return str(operand)
        partner = self._pairs.get(operand.source.op)
        return str(Source(partner, operand.source.number)) if partner else f"the baseline's {operand}"

    def _token(self, operand: Operand) -> Hashable:
        return self._reaching(operand) or operand.content

    def _check_same_variable(self, old: Value, new: Value, place: str, kind: Kind = "wiring") -> None:
        """State, and whatever a branch writes, has no one source, but must be shared among ops as it was."""
        there, back = self._partners.setdefault(old.root, new.root), self._partners_back.setdefault(new.root, old.root)
        if there is not new.root or back is not old.root:
            self._note(kind, f"{place} is no longer the same buffer as in the ops that shared it.")


def _origins(flow: Dataflow, partners: Pairs) -> dict[Op | None, frozenset[Source]]:
    """For each op with no partner, the nearest paired ops and inputs that feed it."""
    origins: dict[Op | None, frozenset[Source]] = {}
    for op, operands in flow.operands.items():
        if op not in partners:
            sources = [each.source for each in operands.values() if each.source]
            paired = [Source(each.op and partners[each.op], each.number) for each in sources if each.op not in origins]
            origins[op] = frozenset(paired).union(*(origins[each.op] for each in sources if each.op in origins))
    return origins


def _element_count(operand: Operand) -> int:
    return math.prod(operand.value.traits["shape"])


def _bag(tokens: dict[str, Hashable], names: list[str]) -> frozenset[tuple[Hashable, int]]:
    return frozenset(Counter(tokens[name] for name in names).items())


def _place(op: Op | None, name: str) -> str:
    return f"argument {name} of {op}" if op else f"output {name}"


def tensor_changes(method: str, pairs: Sequence[TensorPair]) -> Iterator[Change]:
    """One finding a trait, since a new batch size or precision touches every tensor."""
    found: dict[tuple[Kind, str], dict[Value, tuple[str, str]]] = defaultdict(dict)
    for pair in pairs:
        for trait, before, now in _differing_traits(pair):
            story = f"{_spelt(before)} -> {_spelt(now)}{' in staging' if trait == 'staging_dtype' else ''}"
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
