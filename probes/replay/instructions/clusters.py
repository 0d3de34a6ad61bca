"""Reaching the shared memory of a cluster's other blocks."""

import numpy as np

from bitwatch.probes.replay.instructions.mbarriers import completion
from bitwatch.probes.replay.instructions.memory import MEMORY, side_by_side
from bitwatch.probes.replay.machine.controls import Control
from bitwatch.probes.replay.machine.decoder import Builder, Decoder
from bitwatch.probes.replay.machine.inexact import EXACT
from bitwatch.probes.replay.machine.lanes import Lanes, Step
from bitwatch.probes.replay.machine.memory import RANK_SHIFT, in_block, stored_type
from bitwatch.probes.replay.ptx.types import U32, Unsupported


def _map_address(decoder: Decoder) -> Step:
    decoder.space("shared")
    kind, (target, source, rank_operand) = decoder.modifiers.type("u32", "u64"), decoder.operands(3)
    address, rank, write = decoder.reader(source, kind), decoder.reader(rank_operand, U32), decoder.writer(target, kind)

    # A rank past the cluster's last is a fault only if the address is then used.
    return lambda lanes: write(lanes, in_block(address(lanes), np.minimum(rank(lanes), 0xFF)).astype(kind.dtype))


def _rank_of_address(decoder: Decoder) -> Step:
    decoder.space("shared")
    kind, (target, source) = decoder.modifiers.type("u32", "u64"), decoder.operands(2)
    address, write = decoder.reader(source, kind), decoder.writer(target, U32)
    return lambda lanes: write(lanes, (address(lanes) >> RANK_SHIFT & 0xFF).astype(np.uint32))


def _store(decoder: Decoder) -> Step | Control:
    modifiers = decoder.modifiers
    if not modifiers.flag("async"):
        return MEMORY["st"](decoder)
    modifiers.flag("weak")
    modifiers.flag("cluster")
    if not modifiers.flag("mbarrier::complete_tx::bytes") or decoder.space("shared") != "shared":
        raise Unsupported("it is supported only to .shared::cluster, with an mbarrier")
    count, kind = modifiers.vector("v2", "v4"), modifiers.type("b32", "b64", "u32", "u64", "s32", "s64", "f32", "f64")
    place, source, barrier = decoder.operands(3)
    address, complete = decoder.address(place, "shared"), completion(decoder, barrier)
    readers = [decoder.reader(each, kind) for each in decoder.elements(source, count)]

    def run(lanes: Lanes) -> None:
        words = side_by_side([read(lanes) for read in readers], lanes.count).view(kind.storage)
        flags = lanes.inexact if lanes.inexact is EXACT else lanes.inexact[:, None]
        lanes.memory.store("shared", lanes.threads, address(lanes), words, flags, stored_type(kind), decoder.statement)
        complete(lanes, np.full(1, count * kind.size))

    return run


CLUSTERS: dict[str, Builder] = {"mapa": _map_address, "getctarank": _rank_of_address, "st": _store}
