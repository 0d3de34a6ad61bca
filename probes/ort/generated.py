"""Values for a model's inputs, when the user gives none."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from bitwatch.probes.cases.case import Case, Random, Values, stream_for
from bitwatch.probes.errors import UserError
from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.ort.dimensions import SAMPLE_RATE, Layout, Role, role_of
from bitwatch.probes.ort.graph import Port
from bitwatch.probes.ort.implied import bookkeeping
from bitwatch.probes.ort.model import Hints
from bitwatch.probes.ort.spec import OrtSpec

MAX_GENERATED_ELEMENTS = 2**28
UNKNOWN_VOCABULARY = 100
WORDS = ("the", "quick", "model", "ran", "twice", "today")


def generate_case(ports: Sequence[Port], layout: Layout, spec: OrtSpec, hints: Hints) -> Case:
    """Values in a wide type of the right kind, which are then narrowed to each side's."""
    if (total := layout.elements) > MAX_GENERATED_ELEMENTS:
        raise UserError(
            f"the inputs would have {total:,} elements, over the limit of {MAX_GENERATED_ELEMENTS:,} for generated "
            "ones. Set smaller dims, or give inputs in a file."
        )
    return Case({port.name: generate_values(port, layout, spec, hints) for port in ports}, name=layout.name)


def generate_values(port: Port, layout: Layout, spec: OrtSpec, hints: Hints) -> Array:
    """Stored series rest on these very values, so those that a model accepts must never change."""
    random, shape, role = stream_for(port.name, spec.seed), layout.shapes[port.name], role_of(port)
    if port.dtype == "string":
        return words_from(WORDS, shape, random)
    is_float = FORMATS[port.dtype].kind == "float"
    if between := spec.ranges.get(port.name):
        return (Values(shape, between) if is_float else _integers(port, *between, shape)).draw(random)
    constants = {Role.FACTOR: 1, Role.SAMPLE_RATE: hints.sample_rate or SAMPLE_RATE}
    if (constant := constants.get(role, bookkeeping(role, layout))) is not None:
        return np.full(shape, constant, FORMATS[port.dtype].dtype)
    if role is Role.POSITIONS and shape:
        return np.broadcast_to(layout.past + np.arange(shape[-1]), shape)
    if role is Role.WAVEFORM:
        return Values(shape, (-0.5, 0.5)).draw(random)
    if is_float:
        return Values(shape).draw(random)
    low, high = _default_range(port, role, hints)
    if port.usage.bound and (high >= port.usage.bound or port.usage.needs_distinct):
        return indices_below(port.usage.bound, port, shape, random)
    return _integers(port, low, high, shape).draw(random)


def words_from(words: Sequence[str], shape: tuple[int, ...], random: Random) -> Array:
    return np.asarray(np.array(words, object)[Values(shape, (0, len(words) - 1), np.int64).draw(random)], object)


def indices_below(bound: int, port: Port, shape: tuple[int, ...], random: Random) -> Array:
    bound, count = min(bound, type_range(port)[1] + 1), math.prod(shape)
    if not port.usage.needs_distinct or not count:
        return _integers(port, 0, bound - 1, shape).draw(random)
    # Where there are more indices than places, each line along the last axis is distinct, as far as it can be.
    return np.resize(random.permutation(min(bound, MAX_GENERATED_ELEMENTS >> 4)), count).reshape(shape)


def _default_range(port: Port, role: Role, hints: Hints) -> tuple[int, int]:
    least, most = type_range(port)
    limits = [limit for limit in (port.usage.index_limit, hints.vocab_size if role is Role.TOKENS else None) if limit]
    if limits:
        return 0, min(most, min(limits) - 1)
    if role in (Role.TOKEN_TYPES, Role.POSITIONS):
        return 0, 0
    if role is Role.TOKENS:
        return 0, UNKNOWN_VOCABULARY - 1
    # Bytes are pixels or quantised values. A wider integer may be a divisor or a count, so it is small and not 0.
    return (least, most) if most < 256 else (1, 7)


def type_range(port: Port) -> tuple[int, int]:
    if port.dtype == "bool":
        return 0, 1
    limits = ml_dtypes.iinfo(FORMATS[port.dtype].dtype)
    return int(limits.min), int(limits.max)


def _integers(port: Port, low: float, high: float, shape: tuple[int, ...]) -> Values:
    least, most = type_range(port)
    first, last = math.ceil(low), math.floor(high)
    if not least <= first <= last <= most:
        raise UserError(f"the range [{low}, {high}] does not fit the input {port.described}. Correct it.")
    return Values(shape, (first, last), np.uint64 if port.dtype == "uint64" else np.int64)
