"""Reading the tensor map that a thread names, and the instructions with which a kernel makes one of its own."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.capture.tensor_maps import (
    ATOMS,
    ELEMENT_BITS,
    FILLS,
    INTERLEAVES,
    LAYOUT,
    MAP_BYTES,
    MAX_RANK,
    SIGNATURE,
    SWIZZLES,
    TensorMap,
)
from bitwatch.probes.replay.instructions.memory import SCOPES
from bitwatch.probes.replay.machine.controls import WholeWarp
from bitwatch.probes.replay.machine.decoder import Decoder
from bitwatch.probes.replay.machine.faults import Fault
from bitwatch.probes.replay.machine.inexact import EXACT, either
from bitwatch.probes.replay.machine.lanes import Lanes, Step
from bitwatch.probes.replay.matrix.forms import claim_convergence
from bitwatch.probes.replay.ptx.syntax import Malformed, Statement
from bitwatch.probes.replay.ptx.types import Unsupported

_PIECES = np.arange(0, MAP_BYTES, 32, dtype=np.uint64)
_WORD = np.dtype(np.uint64)
_CHOICES = {
    "rank": MAX_RANK,
    "elemtype": len(ELEMENT_BITS),
    "interleave_layout": len(INTERLEAVES),
    "swizzle_mode": len(SWIZZLES),
    "swizzle_atomicity": len(ATOMS),
    "fill_mode": len(FILLS),
}
_BY_DIMENSION = ("box_dim", "global_dim", "global_stride", "element_stride")


def _load(lanes: Lanes, space: str, threads: Array, addresses: Array) -> tuple[Array, Array]:
    """A row of words for each thread, and a flag for each row."""
    places = (addresses[:, None] + _PIECES).ravel()
    words, flags = lanes.memory.load(space, threads.repeat(len(_PIECES)), places, _WORD, 4)
    flags = flags if flags is EXACT else np.bitwise_or.reduce(flags.reshape(len(threads), -1), axis=1)
    return words.reshape(len(threads), -1), flags


def _store(
    lanes: Lanes, space: str, threads: Array, addresses: Array, maps: Array, flags: Array, by: Statement
) -> None:
    places, words = (addresses[:, None] + _PIECES).ravel(), maps.view(_WORD).reshape(-1, 4)
    flags = flags if flags is EXACT else np.broadcast_to(flags, len(threads)).repeat(len(_PIECES))[:, None]
    lanes.memory.store(space, threads.repeat(len(_PIECES)), places, words, flags, "tensor_map", by)


def _in_own_layout(lanes: Lanes, data: bytes) -> bytes:
    for described in lanes.batch.launch.tensor_maps:
        if described.data == data:
            return described.meaning.encoded()
    if not data.startswith(SIGNATURE):
        raise Unsupported(
            "the capture does not describe this tensor map, whose bytes only the driver understands. "
            'Add a "tensormap" line for it to the manifest'
        )
    return data


@lru_cache(1024)
def _meaning(data: bytes) -> tuple[TensorMap, str | None]:
    record = np.frombuffer(data, LAYOUT)[0]
    if any(record[field] >= count for field, count in _CHOICES.items()):
        raise Unsupported("the bytes of this tensor map have been overwritten")
    meaning = TensorMap.decoded(data)
    return meaning, meaning.problem


def named_maps(lanes: Lanes, addresses: Array) -> Iterator[tuple[TensorMap, Array, Array]]:
    """Each different map, with the rows of the threads that name it and the inexact flags of what it was made from."""
    words, flags = _load(lanes, "generic", lanes.threads, lanes.each(addresses))
    rows: dict[bytes, list[int]] = {}
    for row, each in enumerate(words):
        rows.setdefault(each.tobytes(), []).append(row)
    for data, some in rows.items():
        meaning, problem = _meaning(_in_own_layout(lanes, data))
        if problem:
            raise Unsupported(f"its tensor map is none that a driver would make, as {problem}")
        yield meaning, np.array(some), flags if flags is EXACT else flags[some]


def _replace(decoder: Decoder) -> Step:
    modifiers, statement = decoder.modifiers, decoder.statement
    modifiers.required("tile")
    modifiers.required("b1024")
    field, space = modifiers.required("global_address", *_BY_DIMENSION, *_CHOICES), decoder.space("global", "shared")
    kind = modifiers.type("b64" if field in ("global_address", "global_stride") else "b32")
    place, *ordinal, source = decoder.operands(3 if field in _BY_DIMENSION else 2)
    index = tuple(decoder.whole_number(each) for each in ordinal)
    if index and not 0 <= index[0] < LAYOUT[field].shape[0]:
        raise Malformed(f"a tensor map has no .{field} number {index[0]}")
    if field == "global_stride" and decoder.linker.layout.module.version < (8, 5):
        raise Unsupported("before PTX 8.5 an assembler may count this stride in bytes or in units of 16")
    address, read = decoder.address(place, space), decoder.reader(source, kind)
    limit = _CHOICES.get(field, int(np.iinfo(LAYOUT[field].base).max) + 1)

    def run(lanes: Lanes) -> None:
        addresses, values = lanes.each(address(lanes)), lanes.each(read(lanes))
        if int(values.max()) >= limit:
            problem = f"sets a tensor map's .{field} to {values.max()}"
            raise Fault(lanes.threads[values.argmax()], "tensor_map", problem)
        words, flags = _load(lanes, space, lanes.threads, addresses)
        maps = words.view(LAYOUT)[:, 0]
        for row in np.flatnonzero((maps["signature"] != SIGNATURE) & words.any(axis=1)):
            words[row] = np.frombuffer(_in_own_layout(lanes, words[row].tobytes()), _WORD)
        maps["signature"] = SIGNATURE
        (maps[field][:, index[0]] if index else maps[field])[:] = values
        _store(lanes, space, lanes.threads, addresses, words, either(flags, lanes.inexact), statement)

    return run


def _publish(decoder: Decoder) -> WholeWarp:
    modifiers, statement = decoder.modifiers, decoder.statement
    claim_convergence(modifiers)
    for word in ("global", "shared::cta", "tensormap::generic", "release"):
        modifiers.required(word)
    modifiers.required(*SCOPES)
    to, origin, size = decoder.operands(3)
    if decoder.whole_number(size) != MAP_BYTES:
        raise Malformed(f"a tensor map has {MAP_BYTES} bytes")
    target, source = decoder.address(to, "global"), decoder.address(origin, "shared")

    def step(lanes: Lanes) -> None:
        firsts = lanes.threads[::32]
        words, flags = _load(lanes, "shared", firsts, lanes.each(source(lanes))[::32])
        _store(lanes, "global", firsts, lanes.each(target(lanes))[::32], words, flags, statement)

    return WholeWarp(step)


def tensormap(decoder: Decoder) -> Step | WholeWarp:
    is_copy = decoder.modifiers.required("replace", "cp_fenceproxy") == "cp_fenceproxy"
    return _publish(decoder) if is_copy else _replace(decoder)
