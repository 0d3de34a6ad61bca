"""Making one case from a recipe: its shapes, fresh values or the user's own, and its padding."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bitwatch.probes.cases.case import Case, Random, stream_for
from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.ort.dimensions import Layout, Role, role_of
from bitwatch.probes.ort.generated import WORDS, generate_values, indices_below, words_from
from bitwatch.probes.ort.graph import Graph, Port
from bitwatch.probes.ort.implied import bookkeeping
from bitwatch.probes.ort.model import Hints
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.ort.variants.axes import Axes

Change = Callable[[Array, Port, Random], Array | None]
"""Other values for an input, or None for one to which it does not apply."""
Padding = Literal["left", "right", "by row", "all"]
MOST_ELEMENTS = 1 << 20
"""Or four times the first case's, if that is more."""
MASKS = (Role.MASK, Role.PADDING_MASK)
_DATA = (Role.OTHER, Role.TOKENS, Role.TOKEN_TYPES, Role.WAVEFORM)


@dataclass(frozen=True)
class Recipe:
    """What is None stays as in the first case."""

    name: str
    batch: int | None = None
    length: int | None = None
    past: int | None = None
    uneven: bool = False
    padding: Padding | None = None
    change: Change | None = None


@dataclass(frozen=True)
class Variant:
    case: Case
    layout: Layout


class Maker:
    def __init__(self, axes: Axes, first: Case, baseline: Graph, spec: OrtSpec, hints: Hints, is_given: bool) -> None:
        self.axes, self.is_given = axes, is_given
        self.may_fill_cache = spec.kv_cache != "empty"
        self._first, self._spec, self._hints, self._words = first, spec, hints, (*baseline.words, *WORDS)
        self._layout = axes.layout(None, None, None)
        self._types = {name: port.dtype for name, port in baseline.inputs.items()}
        # Padding that only the candidate's model takes would be bound to change its outputs.
        self._padded = [
            port
            for port in axes.ports
            if role_of(port) in (*MASKS, Role.LENGTH) and port.name in baseline.inputs and port.name not in spec.ranges
        ]

    def make(self, recipe: Recipe) -> Variant | None:
        """None if the recipe would be too large, or has a change or padding that applies to no input."""
        layout = self.axes.layout(recipe.batch, recipe.length, recipe.past, recipe.uneven)
        if layout.elements > max(MOST_ELEMENTS, 4 * self._layout.elements) and not layout.past:
            return None
        # By its name, so that a case stays the same when others are added.
        spec = self._spec.model_copy(update={"seed": zlib.crc32(f"{self._spec.seed} {recipe.name}".encode()) >> 1})
        tensors = {port.name: self._values(port, layout, spec) for port in self.axes.ports}
        changed = self._padding(tensors, layout, recipe.padding) if recipe.padding else {}
        for port in self.axes.ports:
            if recipe.change and role_of(port) in _DATA and port.name not in spec.ranges:
                values = recipe.change(tensors[port.name], port, stream_for(f"{port.name} changed", spec.seed))
                changed |= {} if values is None else {port.name: np.asarray(values)}
        if (recipe.padding or recipe.change) and not changed:
            return None
        return Variant(Case({**self._first.tensors, **tensors, **changed}, name=recipe.name), layout)

    def as_fed(self, case: Case) -> dict[str, Array]:
        """In the baseline's types."""
        with np.errstate(all="ignore"):
            return {
                name: array.astype(FORMATS[self._types[name]].dtype) if self._types[name] in FORMATS else array
                for name, array in case.tensors.items()
                if name in self._types
            }

    def _values(self, port: Port, layout: Layout, spec: OrtSpec) -> Array:
        shape, role, random = layout.shapes[port.name], role_of(port), stream_for(port.name, spec.seed)
        is_derived = role is Role.POSITIONS or bookkeeping(role, layout) is not None
        if self.is_given and not is_derived and self._first.tensors[port.name].size:
            return _resized(self._first.tensors[port.name], shape, spec.seed)
        if port.dtype == "string":
            return words_from(self._words, shape, random)
        if role is Role.OTHER and port.usage.is_index and "int" in port.dtype and port.name not in spec.ranges:
            # A table of unknown size is as long as one of the inputs, more often than not.
            shortest = min((size for each in layout.shapes.values() for size in each if size > 1), default=1)
            return indices_below(port.usage.bound or min(shortest, layout.sequence or 1), port, shape, random)
        return generate_values(port, layout, spec, self._hints)

    def _padding(self, tensors: Mapping[str, Array], layout: Layout, padding: Padding) -> dict[str, Array]:
        padded = {}
        for port in self._padded:
            values, role = np.array(tensors[port.name]), role_of(port)
            if role is Role.LENGTH:
                if padding in ("right", "by row") and values.ndim == 1 and layout.sequence > 1:
                    padded[port.name] = values - _pad_counts(padding, len(values), layout.sequence)
            elif values.ndim and values.shape[-1] > 1 and (port.shape or ())[-1] not in self.axes.batches:
                rows, length = len(values) if values.ndim > 1 else 1, values.shape[-1]
                counts = _pad_counts(padding, rows, length).reshape(-1, *[1] * (values.ndim - 1))
                from_end = np.arange(length) if padding == "left" else np.arange(length)[::-1]
                values[np.broadcast_to(from_end < counts, values.shape)] = role is Role.PADDING_MASK
                padded[port.name] = values
        return padded


def pad_count(length: int) -> int:
    return max(1, length // 4)


def _pad_counts(padding: Padding, rows: int, length: int) -> Array:
    if padding == "by row":  # as a tokenizer pads a batch, to its longest row
        return np.arange(rows) % 4 * length // 4
    return np.full(rows, length if padding == "all" else pad_count(length))


def _resized(values: Array, shape: Sequence[int], shift: int) -> Array:
    """Cut or repeated along each axis. Each row starts at another place, so that no two are alike."""
    resized = values[np.ix_(*(np.arange(new) % old for new, old in zip(shape, values.shape, strict=True)))]
    if len(shape) < 2 or not resized.size or shape[1] < 2:
        return np.asarray(resized)
    return np.stack([np.roll(row, shift + number, axis=0) for number, row in enumerate(resized)])
