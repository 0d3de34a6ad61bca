"""Constants whose bytes changed: swapped with others, cast to another precision, or altered."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.numerics.chunks import CHUNK, Scratch, bit_chunks, distances
from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.numerics.measure import measure
from bitwatch.probes.pte.details import Gap
from bitwatch.probes.pte.diff.changes import Change, Kind
from bitwatch.probes.pte.diff.op_names import family
from bitwatch.probes.pte.diff.operand_changes import TensorPair
from bitwatch.probes.pte.reader.program import DATA, Constant, byte_count

_HELD_AS = {"qint8": "int8", "qcint8": "int8", "quint8": "uint8", "qint32": "int32", "qcint32": "int32"}
_HALVES = ("float16", "bfloat16")
_FILTER_LAYOUTS = ((1, 0), (0, 2, 3, 1), (1, 2, 3, 0))
MOST_SHOWN_ELEMENTS = 4


@dataclass(frozen=True)
class _Changed:
    old: Constant
    new: Constant
    role: str
    kind: Kind
    uses: list[TensorPair]

    @property
    def method(self) -> str:
        return self.uses[0].method

    @property
    def place(self) -> str:
        others = len({(use.method, use.place) for use in self.uses}) - 1
        return self.uses[0].place + (f" and {others} more use{'s' if others > 1 else ''}" if others else "")

    @property
    def digests(self) -> tuple[str, str]:
        return self.old.blob.digest, self.new.blob.digest


def constant_changes(pairs: Sequence[TensorPair], constant_methods: set[str]) -> Iterator[Change]:
    """Over all methods at once, since two of them may have exchanged their weights."""
    changed: dict[object, _Changed] = {}
    for pair in pairs:
        old, new = pair.old.held, pair.new.held
        if (DATA in old) != (DATA in new):
            text = f"{pair.place} {'no longer has' if DATA in old else 'now has'} stored data."
            yield Change("constant", pair.method, text, repr([each.identity for each in new.values()]))
        schemes = pair.old.traits.get("quantization"), pair.new.traits.get("quantization")
        if ("scales" in old) != ("scales" in new) and schemes[0] == schemes[1]:
            text = f"{pair.place} {'no longer has' if 'scales' in old else 'now has'} scales."
            yield Change("quantization", pair.method, text, repr([each.identity for each in new.values()]))
        for role in old.keys() & new.keys():
            before, now = old[role], new[role]
            # The shape of its data is compared as the tensor's. That of its scales is nowhere else.
            differs = before.blob.digest != now.blob.digest if role == DATA else before.identity != now.identity
            if differs and before.blob.data is not None and now.blob.data is not None:
                # Each kind of use is a change of its own, or allowing one would allow the others.
                kind = _kind_of(pair, role, constant_methods)
                key = before.identity, now.identity, kind
                changed.setdefault(key, _Changed(before, now, role, kind, [])).uses.append(pair)
    cycles = _cycles([each for each in changed.values() if each.role == DATA])
    yield from map(_swapped, cycles)
    in_cycles = {id(each) for cycle in cycles for each in cycle}
    had = {each.old.blob.digest: each for each in changed.values()}
    scratch = Scratch()
    casts: dict[tuple[str, str], list[_Changed]] = defaultdict(list)
    for each in (each for each in changed.values() if id(each) not in in_cycles):
        if precision := _cast_to(each):
            casts[each.method, precision].append(each)
        elif not _only_laid_out_otherwise(each):
            yield _altered(each, had.get(each.new.blob.digest), scratch)
    for (method, precision), cast in casts.items():
        text = f"{len(cast)} constants are the baseline's, cast to {precision}: {listing((c.place for c in cast), 3)}."
        yield Change("precision", method, text, repr([each.digests for each in cast]))


def _cycles(changed: list[_Changed]) -> list[list[_Changed]]:
    """Places that hold each other's former bytes. Each holds those of the next, and the last those of the first."""
    had = {each.old.blob.digest: each for each in changed}
    cycles, seen = [], set()
    for start in changed:
        trail, at = [], had.get(start.old.blob.digest)
        while at and id(at) not in seen:
            seen.add(id(at))
            trail.append(at)
            at = had.get(at.new.blob.digest)
        if looped := [number for number, each in enumerate(trail) if each is at]:
            cycles.append(trail[looped[0] :])
    return [cycle for cycle in cycles if len(cycle) > 1]


def _swapped(cycle: list[_Changed]) -> Change:
    one_method = len({each.method for each in cycle}) == 1
    places = [each.place if one_method else f"{each.place} in {one_line(each.method, 80)}" for each in cycle]
    where = f"between {places[0]} and {places[1]}" if len(cycle) == 2 else f"in a ring, among {listing(places, 6)}"
    text = f"{'constants' if one_method else 'Constants'} ({cycle[0].new}) were swapped {where}."
    return Change("swapped", cycle[0].method if one_method else None, text, repr([each.digests for each in cycle]))


def _altered(each: _Changed, former: _Changed | None, scratch: Scratch) -> Change:
    noun = "scalar" if each.kind == "argument" else "constant" if each.role == DATA else "scales"
    subject = f"the {noun} {each.new} at {each.place}"
    old, new, measured = elements(each.old), elements(each.new), None
    if not each.uses[0].same_backend and (each.old.dtype, each.old.shape) != (each.new.dtype, each.new.shape):
        text = f"{subject} was {each.old}, in another backend's layout, so its values cannot be compared."
    elif old.shape != new.shape:
        text = f"{subject} changed, from {each.old}."
    elif old.dtype != new.dtype:
        text = f"{subject} was {each.old}, and is no faithful cast of it."
    else:
        measured = measure_gap(old, new, scratch)
        unit = "elements" if old.shape == each.old.shape else "bytes"
        text = f"{subject} changed: {measured.differing:,} of {measured.elements:,} {unit}"
        if unit == "elements" and measured.differing > measured.nonfinite_mismatches:
            size = f" ULP ({measured.max_abs_error:.3g})" if "float" in each.new.dtype else ""
            text += f", by up to {measured.max_ulp:,}{size}" + (f" at {measured.worst_index}" if old.size > 1 else "")
        if measured.nonfinite_mismatches:
            text += f"; {measured.nonfinite_mismatches:,} in being NaN or infinite"
        text += "." if few_elements(each.new) is None else f"; {few_elements(each.old)} -> {few_elements(each.new)}."
    also: tuple[Kind, ...] = ("nonfinite",) if _count_nonfinite(new, measured) > _count_nonfinite(old, measured) else ()
    if also and not measured:
        text += " More of them are NaN or infinite."
    if former and former is not each:
        text += f" It now has the bytes that {former.place} had."
    return Change(each.kind, each.method, text, repr(each.digests), also, measured)


def _kind_of(use: TensorPair, role: str, constant_methods: set[str]) -> Kind:
    if use.method in constant_methods:
        return "constant_method"
    if role != DATA:
        return "quantization"
    # The exporter makes a tensor of the 0.25 in `x * 0.25`. A layer with one output has a weight of that size too.
    in_layer = use.op and (family(use.op) in ("linear", "convolution", "prelu") or "norm" in family(use.op))
    return "argument" if math.prod(use.new.held[DATA].shape) == 1 and not in_layer else "constant"


def _count_nonfinite(array: Array, measured: Gap | None) -> int:
    if "float" not in array.dtype.name or (measured and not measured.nonfinite_mismatches):
        return 0
    flat = array.reshape(-1)
    with np.errstate(all="ignore"):
        return sum(int(np.count_nonzero(~np.isfinite(flat[at : at + CHUNK]))) for at in range(0, flat.size, CHUNK))


def elements(constant: Constant) -> Array:
    """Its bytes, where its type is packed or unknown. The axes are in the order of memory."""
    data = np.frombuffer(constant.blob.data or b"", np.uint8)
    number = FORMATS.get(_HELD_AS.get(constant.dtype, constant.dtype))
    if number is None or data.size != byte_count(constant.dtype, constant.shape) or len(constant.shape) > 32:
        return data
    return data.view(number.dtype).reshape(constant.shape if data.size else 0)


def few_elements(constant: Constant) -> object:
    """As a number or nested lists, where they are few enough to show. The exporter turns many scalars into tensors."""
    array = elements(constant)
    return array.tolist() if array.shape == constant.shape and array.size <= MOST_SHOWN_ELEMENTS else None


def _only_laid_out_otherwise(each: _Changed) -> bool:
    """As an op that moved to or from a delegate may have its filter, which the finding about the move covers."""
    if any(use.same_backend for use in each.uses):
        return False
    old, new = elements(each.old), elements(each.new)
    return old.dtype == new.dtype and any(
        len(axes) == source.ndim
        and (moved := source.transpose(axes)).shape == target.shape
        and moved.tobytes() == target.tobytes()
        for axes in _FILTER_LAYOUTS
        for source, target in ((old, new), (new, old))
    )


def _cast_to(each: _Changed) -> str | None:
    """XNNPACK keeps a half-precision model's filters as float32, so the type alone does not show a cast."""
    if each.old.shape != each.new.shape or not all("float" in side.dtype for side in (each.old, each.new)):
        return None
    old, new = elements(each.old), elements(each.new)
    if old.shape != new.shape or old.shape != each.old.shape:
        return None
    through = (each.new.dtype,) if old.dtype != new.dtype else _HALVES if each.new.dtype == "float32" else ()
    cast = next((name for name in through if _is_cast(old.reshape(-1), new.reshape(-1), name)), None)
    return cast if cast and _count_nonfinite(new, None) <= _count_nonfinite(old, None) else None


def _is_cast(old: Array, new: Array, through: str) -> bool:
    with np.errstate(all="ignore"):
        return all(
            old[at : at + size].astype(FORMATS[through].dtype).astype(new.dtype).tobytes()
            == new[at : at + size].tobytes()
            for at, size in [(0, 64), *((at, CHUNK) for at in range(0, old.size, CHUNK))]
        )


def measure_gap(old: Array, new: Array, scratch: Scratch) -> Gap:
    """Of two arrays with one type and shape. The scratch is the caller's, since fresh pages cost more than the sums."""
    if old.dtype == np.float32 and (gap := _finite_gap(old, new, scratch)):
        return gap
    full = measure(old, new, FORMATS[old.dtype.name]).differences
    return Gap(**{name: getattr(full, name) or 0 for name in Gap.model_fields} | {"worst_index": full.worst_index})


def _finite_gap(old: Array, new: Array, scratch: Scratch) -> Gap | None:
    """A retrained model changes every constant, so this measures only what a finding says."""
    number, start, worst = FORMATS["float32"], 0, None
    gap = Gap(elements=old.size, differing=0, max_ulp=0, max_abs_error=0, worst_index=None, nonfinite_mismatches=0)
    for left, right in zip(bit_chunks(old, number), bit_chunks(new, number), strict=True):
        scratch.resize(left.size)
        flipped = np.bitwise_xor(left, right, out=scratch.get("flipped", left.dtype))
        if differing := int(np.count_nonzero(flipped)):
            errors = scratch.get("errors", np.float32)
            with np.errstate(all="ignore"):
                np.abs(np.subtract(right.view(np.float32), left.view(np.float32), out=errors), out=errors)
            if not math.isfinite(largest := float(errors.max())):
                return None
            if worst is None or largest > gap.max_abs_error:
                gap.max_abs_error, worst = largest, start + int((errors if largest else flipped).argmax())
            gap.differing += differing
            gap.max_ulp = max(gap.max_ulp, int(distances(left, right, flipped, number, scratch).max()))
        start += left.size
    gap.worst_index = None if worst is None else [int(index) for index in np.unravel_index(worst, old.shape)]
    return gap
