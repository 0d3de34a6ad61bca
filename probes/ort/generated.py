"""Values for a model's inputs, when the user gives none."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from bitwatch.probes.cases.case import Case, Values, stream_for
from bitwatch.probes.errors import UserError
from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.ort.dimensions import SAMPLE_RATE, Layout, Role, covers_cache, main_input, role_of
from bitwatch.probes.ort.graph import Port
from bitwatch.probes.ort.implied import bookkeeping
from bitwatch.probes.ort.model import Hints
from bitwatch.probes.ort.spec import OrtSpec

MAX_GENERATED_ELEMENTS = 2**28
UNKNOWN_VOCABULARY = 100
_WORDS = np.array(["the", "quick", "model", "ran", "twice", "today"], dtype=object)


def generate_case(ports: Sequence[Port], layout: Layout, spec: OrtSpec, hints: Hints) -> Case:
    """Values in a wide type of the right kind, which are then narrowed to each side's."""
    total = sum(math.prod(max(size, 1) for size in shape) for shape in layout.shapes.values())
    if total > MAX_GENERATED_ELEMENTS:
        raise UserError(
            f"the inputs would have {total:,} elements, over the limit of {MAX_GENERATED_ELEMENTS:,} for generated "
            "ones. Set smaller dims, or give inputs in a file."
        )
    return Case({port.name: _values(port, layout, spec, hints) for port in ports}, name=layout.name)


def padded(case: Case, ports: Sequence[Port], layout: Layout) -> Case | None:
    """The case with a quarter of its tokens masked out, without which a mask that is ignored would change nothing.

    They are the last of an encoder's, and the first of a decoder's cache, so that no row is left with nothing to see.
    """
    main = main_input(ports)
    masks = [port.name for port in ports if covers_cache(port, main) and len(port.shape or ()) == 2]
    has_cache = any(role_of(port) is Role.CACHE for port in ports)
    count = (layout.past if has_cache else layout.sequence) // 4
    if not (masks and count and main and role_of(main) is Role.TOKENS):
        return None
    mask = np.array(case.tensors[masks[0]])
    mask[:, slice(count) if has_cache else slice(-count, None)] = 0
    return Case({**case.tensors, masks[0]: mask}, name="padded cache" if has_cache else "padded")


def _values(port: Port, layout: Layout, spec: OrtSpec, hints: Hints) -> Array:
    random, shape, role = stream_for(port.name, spec.seed), layout.shapes[port.name], role_of(port)
    if port.dtype == "string":
        return np.asarray(_WORDS[Values(shape, (0, len(_WORDS) - 1), np.int64).draw(random)], dtype=object)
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
    return (Values(shape) if is_float else _integers(port, *_default_range(port, role, hints), shape)).draw(random)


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


def _integers(port: Port, low: float, high: float, shape: tuple[int, ...]) -> Values:
    least, most = _type_range(port)
    first, last = math.ceil(low), math.floor(high)
    if not least <= first <= last <= most:
        raise UserError(f"the range [{low}, {high}] does not fit the input {port.described}. Correct it.")
    return Values(shape, (first, last), np.uint64 if port.dtype == "uint64" else np.int64)
