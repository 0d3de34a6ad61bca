"""A method's inputs: from a case that the user gave, from an eager model's examples, or generated."""

import hashlib
import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bitwatch.probes.cases.case import Case, Values, generate_case
from bitwatch.probes.cases.stored import StoredTensors, store
from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.numerics.formats import FORMATS, Array, converted, type_name
from bitwatch.probes.pte.diff.op_names import family
from bitwatch.probes.pte.reader.program import Method, Value
from bitwatch.probes.result import Finding

CHANNELS_LAST = (0, 2, 3, 1)
MOST_GENERATED_ELEMENTS = 1 << 28


class DoesNotFit(Exception):
    """Completes a sentence about one method."""


@dataclass
class Feed:
    case: Case
    """One array for each tensor that the method takes, in order."""
    orders: list[tuple[int, ...] | None]
    """In memory. None gives each side the order that it declares."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def sha256(self) -> str:
        digest = hashlib.sha256(repr(self.orders).encode())
        for array in self.case.tensors.values():
            digest.update(repr((type_name(array), array.shape)).encode() + array.tobytes())
        return digest.hexdigest()

    def entries(self, method: Method, role: str, folder: Path, for_eager: bool = False) -> list[dict[str, Any]]:
        """What the child reads. An eager side gets the inputs as they are, in the layout that `method` declares."""
        entries, given = [], iter(zip(self.case.tensors.values(), self.orders, strict=True))
        for number, value in enumerate(method.inputs):
            if value.kind != "tensor":  # the runtime accepts only the value that was traced
                entries.append({"literal": value.literal})
                continue
            array, order = next(given)
            what = f"input {number} of {one_line(method.name, 80)}"
            if not for_eager and not _fits(array, value):
                self.note(f"The {role}'s {what} is {value}, so it got the same values in that form.")
                array = _converted(array, value)
            elif array.dtype == np.float64 and _fits_but_for_width(array, value):
                array = _converted(array, value)
            declared, plain = value.traits.get("dim_order", ()), tuple(range(array.ndim))
            declared = declared if tuple(sorted(declared)) == plain else plain
            order = order if order and len(order) == array.ndim else declared
            if order != declared and not for_eager:
                self.note(
                    f"The {role}'s {what} is declared {_layout(declared)}, and was fed {_layout(order)}. "
                    "ExecuTorch may read it in the declared order, without an error.",
                    "layout",
                )
            entries.append(store(array, folder).entry(str(number)) | {"order": order})
        return entries

    def note(self, message: str, kind: str = "inputs") -> None:
        self.findings.append(Finding(kind=kind, message=message))


def tensor_inputs(method: Method) -> list[Value]:
    return [value for value in method.inputs if value.kind == "tensor"]


def check_alike(methods: Sequence[Method]) -> None:
    inputs = [tensor_inputs(method) for method in methods]
    if len(inputs[0]) != len(inputs[-1]):
        raise DoesNotFit(f"takes {len(inputs[0])} tensors on the baseline and {len(inputs[-1])} on the candidate")
    for value in (value for side in inputs for value in side):
        if value.traits["dtype"] not in FORMATS:
            raise DoesNotFit(f"takes a tensor of type {value.traits['dtype']}, which cannot be fed")


def in_order(case: Case) -> Case:
    """A program's inputs have no names, so order is all: as saved in a .npz, unless the names are numbered."""
    names = list(case.tensors)
    if len({re.sub(r"\d+", "0", name) for name in names}) == 1 or case.origin.lower().endswith(".safetensors"):
        # Case counts, unlike in natural_key: the order decides which input gets which tensor.
        names.sort(key=lambda name: [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)])
    return replace(case, tensors={name: case.tensors[name] for name in names})


def from_case(case: Case, methods: Sequence[Method]) -> Feed:
    """Each input takes the next tensor that suits it, so a file may also hold expected outputs."""
    tensors, path = case.tensors, Path(case.origin)
    waiting, chosen = list(tensors), []
    for number, values in enumerate(zip(*map(tensor_inputs, methods), strict=True)):
        # numpy makes float64 unless told otherwise, so a tensor of the right shape will do if none has the type.
        exact = [name for name in waiting if any(_fits(tensors[name], value) for value in values)]
        near = [name for name in waiting if any(_fits_but_for_width(tensors[name], value) for value in values)]
        if not (suitable := near if near and near[0] == waiting[0] else exact or near):
            held = listing(f"{one_line(key, 40)} {type_name(each)} {list(each.shape)}" for key, each in tensors.items())
            raise DoesNotFit(f"needs {values[-1]} as its tensor input {number}, and {path} has, in order: {held}")
        chosen.append(suitable[0])
        waiting.remove(suitable[0])
    feed = Feed(Case({name: tensors[name] for name in chosen}, path.name), [None] * len(chosen))
    if chosen != list(tensors):
        unused = f", and not {listing(one_line(name, 40) for name in waiting)}" if waiting else ""
        feed.note(f"{one_line(methods[-1].name, 80)} was fed {listing(one_line(name, 40) for name in chosen)}{unused}.")
    return feed


def from_examples(examples: Sequence[dict[str, Any]], method: Method) -> Feed:
    """They keep their layout, since that is how the user's own pipeline would pass them."""
    if len(examples) != len(method.inputs):
        raise DoesNotFit(f"takes {len(method.inputs)} inputs, and the baseline's function gave {len(examples)}")
    given = [each for each, value in zip(examples, method.inputs, strict=True) if value.kind == "tensor"]
    case = Case(dict(StoredTensors.listed(given, Path())), "the baseline's examples")
    return Feed(case, [CHANNELS_LAST if each["channels_last"] else tuple(range(len(each["shape"]))) for each in given])


def generated(methods: Sequence[Method], seed: int) -> Feed:
    wanted, elements = {}, {}
    for number, values in enumerate(zip(*map(tensor_inputs, methods), strict=True)):
        shape = min((value.traits["shape"] for value in values), key=math.prod)
        if math.prod(shape) > MOST_GENERATED_ELEMENTS:
            raise DoesNotFit(f"takes {values[-1]}, over the limit of 2^28 generated elements. Name a file of inputs")
        # The narrower type, so that both sides can hold the very same values.
        element = min((FORMATS[value.traits["dtype"]] for value in values), key=lambda each: each.bits)
        end = 256 if element.dtype == np.uint8 else _table_size(methods[-1], values[-1]) or 2
        wanted[str(number)] = Values(shape) if element.kind == "float" else Values(shape, (0, end - 1), np.int64)
        elements[str(number)] = element
    drawn = generate_case(wanted, seed).tensors
    feed = Feed(Case({name: drawn[name].astype(elements[name].dtype) for name in wanted}), [None] * len(wanted))
    for name in wanted:
        if wanted[name].between == (0, 1) and elements[name].kind != "bool":
            what = f"Tensor input {name} of {one_line(methods[-1].name, 80)}"
            feed.note(f"{what} was fed only 0 and 1. Real inputs would check more.")
    return feed


def _table_size(method: Method, value: Value) -> int | None:
    """The rows of the smallest embedding that the value indexes."""
    lookups = [op for op in method.ops if "embedding" in family(op) and value in (each.root for each in op.values())]
    tables = [next(op.values()) for op in lookups]
    rows = [table.traits["shape"][0] for table in tables if table.root is not value and table.traits.get("shape")]
    return min(rows, default=None)


def _fits(array: Array, value: Value) -> bool:
    return type_name(array) == value.traits["dtype"] and _shape_fits(array, value)


def _fits_but_for_width(array: Array, value: Value) -> bool:
    kinds = [FORMATS[name].kind if name in FORMATS else None for name in (type_name(array), value.traits["dtype"])]
    return kinds[0] == kinds[1] and _shape_fits(array, value)


def _shape_fits(array: Array, value: Value) -> bool:
    bound = value.traits["shape"]
    if value.traits["dynamism"] == "static" or array.ndim != len(bound):
        return bool(array.shape == bound)
    return value.traits["dynamism"] != "dynamic" or all(map(operator.le, array.shape, bound))


def _converted(array: Array, value: Value) -> Array:
    if not _shape_fits(array, value):
        if array.size != math.prod(value.traits["shape"]):
            raise DoesNotFit(f"takes {value} on one side, which the input's shape {list(array.shape)} does not fit")
        array = array.reshape(value.traits["shape"])
    if (cast := converted(array, value.traits["dtype"])) is None:
        raise DoesNotFit(f"takes {value}, which cannot hold the input's {type_name(array)} values")
    return cast


def _layout(order: tuple[int, ...]) -> str:
    names = {CHANNELS_LAST: "channels-last", tuple(sorted(order)): "contiguous"}
    return names.get(order, f"in the order {list(order)}")
