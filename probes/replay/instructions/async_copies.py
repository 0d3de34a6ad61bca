"""Asynchronous copies. The bytes arrive at once, which a kernel that waits for them as it must cannot tell."""

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.instructions.bulk_copies import Reduction, bulk_copy
from bitwatch.probes.replay.instructions.mbarriers import arrival_of_copies
from bitwatch.probes.replay.instructions.memory import operands_less_hints
from bitwatch.probes.replay.instructions.tensor_copies import tensor_load, tensor_prefetch, tensor_store
from bitwatch.probes.replay.machine.decoder import Builder, Decoder
from bitwatch.probes.replay.machine.faults import Fault
from bitwatch.probes.replay.machine.inexact import EXACT, either
from bitwatch.probes.replay.machine.lanes import Lanes, Reader, Step
from bitwatch.probes.replay.ptx.syntax import Malformed
from bitwatch.probes.replay.ptx.types import PRED, U32, Unsupported

_BYTE, _WORD = np.dtype(np.uint8), np.dtype(np.uint32)


def _copy(decoder: Decoder) -> Step:
    modifiers = decoder.modifiers
    modifiers.required("async")
    if modifiers.flag("mbarrier"):
        return arrival_of_copies(decoder)
    is_bulk = modifiers.flag("bulk")
    if word := modifiers.optional("commit_group", "wait_group", "wait_all"):
        if is_bulk and word == "wait_group":
            modifiers.flag("read")
        for each in decoder.operands(int(word == "wait_group")):
            decoder.whole_number(each)
        return lambda _: None
    if is_bulk:
        return _bulk_copy(decoder, Reduction(decoder) if modifiers.flag("reduce") else None)
    if not {"ca", "cg"} & set(modifiers.left) or decoder.space("shared") != "shared" or not modifiers.flag("global"):
        raise Unsupported("only the .ca and .cg copies from global to shared memory are supported")
    to, origin, size_operand, *rest = operands_less_hints(decoder, 3, 4)
    if (size := decoder.whole_number(size_operand)) not in (4, 8, 16):
        raise Malformed(f"cp.async copies 4, 8 or 16 bytes, not {size}")
    target, source, statement = decoder.address(to, "shared"), decoder.address(origin, "global"), decoder.statement
    if rest and (register := decoder.register(rest[0])) and register.type is PRED:
        ignored = decoder.reader(rest[0], PRED)
        wanted: Reader = lambda lanes: np.where(ignored(lanes), 0, size)  # noqa: E731
    else:
        wanted = decoder.reader(rest[0] if rest else size_operand, U32)

    def run(lanes: Lanes) -> None:
        words, flags = _padded_with_zeros(lanes, lanes.each(source(lanes)), lanes.each(wanted(lanes)), size)
        flags = either(flags, lanes.inexact if lanes.inexact is EXACT else lanes.inexact[:, None])
        lanes.memory.store("shared", lanes.threads, target(lanes), words, flags, "uint32", statement)

    return run


def _padded_with_zeros(lanes: Lanes, addresses: Array, wanted: Array, size: int) -> tuple[Array, Array]:
    """Bytes that are not wanted are not read, and may lie out of bounds."""
    memory, threads = lanes.memory, lanes.threads
    if (whole := wanted == size).all():
        return memory.load("global", threads, addresses, _WORD, size // 4)
    if (beyond := wanted > size).any():
        raise Fault(threads[beyond.argmax()], "out_of_bounds", f"asks for {wanted[beyond.argmax()]} of {size} bytes")
    if (astray := (wanted > 0) & (addresses % np.uint64(size) != 0)).any():
        row = astray.argmax()
        raise Fault(threads[row], "misaligned", f"reads {size} bytes at the misaligned address {addresses[row]:#x}")
    data, flags = np.zeros((lanes.count, size), _BYTE), np.zeros((lanes.count, size // 4), _BYTE)
    if whole.any():
        data.view(_WORD)[whole], flags[whole] = memory.load(
            "global", threads[whole], addresses[whole], _WORD, size // 4
        )
    for byte in range(int(wanted[~whole].max())):
        rows = ~whole & (wanted > byte)
        values, more = memory.load("global", threads[rows], addresses[rows] + np.uint64(byte), _BYTE)
        data[rows, byte] = values[:, 0]
        flags[rows, byte // 4] |= more.ravel()
    return data.view(_WORD), flags if flags.any() else EXACT


def _bulk_copy(decoder: Decoder, reduction: Reduction | None) -> Step:
    modifiers = decoder.modifiers
    has_map = modifiers.flag("tensor")
    if modifiers.flag("prefetch"):
        modifiers.required("L2")
        modifiers.required("global")
        return tensor_prefetch(decoder) if has_map else _prefetch(decoder)
    spaces = decoder.space("shared", "global"), decoder.space("shared", "global")
    modifiers.required("mbarrier::complete_tx::bytes" if spaces[0] == "shared" else "bulk_group")
    if has_map and spaces == ("shared", "global") and not reduction:
        return tensor_load(decoder)
    if has_map and spaces == ("global", "shared"):
        return tensor_store(decoder, reduction)
    if has_map or "generic" in spaces:
        raise Unsupported("a bulk copy between these spaces is not supported")
    return bulk_copy(decoder, spaces, reduction)


def _prefetch(decoder: Decoder) -> Step:
    operands_less_hints(decoder, 2)
    return lambda _: None


ASYNC_COPIES: dict[str, Builder] = {"cp": _copy}
