"""Seeded input values that a model will accept."""

import math
import zlib

import ml_dtypes
import numpy as np

from bitwatch.probes.errors import UserError
from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.ort.dimensions import SAMPLE_RATE, Layout
from bitwatch.probes.ort.graph import Port
from bitwatch.probes.ort.manifest import Hints
from bitwatch.probes.ort.roles import Role, role_of
from bitwatch.probes.ort.spec import OrtSpec

MAX_GENERATED_ELEMENTS = 2**28
UNKNOWN_VOCABULARY = 100
_WORDS = np.array(["the", "quick", "model", "ran", "twice", "today"], dtype=object)


def generate(ports: list[Port], layout: Layout, spec: OrtSpec, hints: Hints) -> dict[str, Array]:
    """Values in a wide type of the right kind; feeds.py narrows them to each side's."""
    total = sum(math.prod(max(size, 1) for size in shape) for shape in layout.shapes.values())
    if total > MAX_GENERATED_ELEMENTS:
        raise UserError(
            f"the inputs would have {total:,} elements, over the limit of {MAX_GENERATED_ELEMENTS:,} for generated "
            "ones. Set smaller dims, or give inputs in a file."
        )
    return {port.name: np.asarray(_values(port, layout, spec, hints)) for port in ports}


def _values(port: Port, layout: Layout, spec: OrtSpec, hints: Hints) -> Array:
    # RandomState's streams are frozen across numpy releases, and each input has its own, unmoved by the others.
    random = np.random.RandomState([spec.seed, zlib.crc32(port.name.encode())])
    shape, role = layout.shapes[port.name], role_of(port)
    if port.dtype == "string":
        return np.asarray(_WORDS[random.randint(len(_WORDS), size=shape)], dtype=object)
    kind = FORMATS[port.dtype].kind
    if port.name in spec.ranges:
        low, high = spec.ranges[port.name]
        return random.uniform(low, high, shape) if kind == "float" else _integers(random, port, low, high, shape)
    if (constant := _constant(role, layout, hints)) is not None:
        return np.full(shape, constant, FORMATS[port.dtype].dtype)
    if role is Role.POSITIONS and shape:
        return np.broadcast_to(layout.past + np.arange(shape[-1]), shape)
    if role is Role.WAVEFORM:
        return random.uniform(-0.5, 0.5, shape)
    if kind == "float":
        return random.standard_normal(shape)
    return _integers(random, port, *_default_range(port, role, hints), shape)


def _constant(role: Role, layout: Layout, hints: Hints) -> int | None:
    total = layout.past + layout.sequence
    return {
        Role.MASK: 1,
        Role.PADDING_MASK: 0,
        Role.FACTOR: 1,
        Role.USE_CACHE: int(layout.past > 0),
        Role.LENGTH: layout.sequence,
        Role.PAST_LENGTH: layout.past,
        Role.TOTAL_LENGTH: total,
        Role.LAST_POSITION: total - 1,
        Role.SAMPLE_RATE: hints.sample_rate or SAMPLE_RATE,
    }.get(role)


def _default_range(port: Port, role: Role, hints: Hints) -> tuple[int, int]:
    least, most = _type_range(port)
    limits = [limit for limit in (port.usage.index_limit, hints.vocab_size if role is Role.TOKENS else None) if limit]
    if limits:
        return 0, min(most, min(limits) - 1)
    if role in (Role.TOKEN_TYPES, Role.POSITIONS):
        return 0, 0
    if role is Role.TOKENS:
        return 0, UNKNOWN_VOCABULARY - 1
    # Bytes are pixels or quantised values. A wider integer may be a divisor or a count, so it is small and not 0.
    return (least, most) if most < 256 else (1, 7)


def _type_range(port: Port) -> tuple[int, int]:
    if port.dtype == "bool":
        return 0, 1
    limits = ml_dtypes.iinfo(FORMATS[port.dtype].dtype)
    return int(limits.min), int(limits.max)


def _integers(random: np.random.RandomState, port: Port, low: float, high: float, shape: tuple[int, ...]) -> Array:
    least, most = _type_range(port)
    first, last = math.ceil(low), math.floor(high)
    if not least <= first <= last <= most:
        raise UserError(f"the range [{low}, {high}] does not fit the input {port.described}. Correct it.")
    return random.randint(first, last + 1, shape, np.uint64 if port.dtype == "uint64" else np.int64)
