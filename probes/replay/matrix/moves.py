"""ldmatrix, stmatrix and movmatrix, which move small matrices whose rows are 16 bytes long."""

from functools import cache

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.machine.controls import WholeWarp
from bitwatch.probes.replay.machine.decoder import Decoder
from bitwatch.probes.replay.machine.inexact import EXACT, either
from bitwatch.probes.replay.machine.lanes import Lanes
from bitwatch.probes.replay.machine.memory import WINDOWS
from bitwatch.probes.replay.matrix.forms import Fragment, accumulator, claim_convergence, multiplicand
from bitwatch.probes.replay.matrix.product import FragmentReader, FragmentWriter, Matrices, condensed
from bitwatch.probes.replay.ptx.syntax import Operand
from bitwatch.probes.replay.ptx.types import Modifiers, Unsupported


@cache
def _stack(shape: str, transposed: bool, count: int) -> Fragment:
    """So many matrices, one below the other, with their rows as they lie in memory."""
    one = {"m8n8": accumulator(8, 8, 16), "m16n8": accumulator(16, 8, 8), "m16n16": multiplicand(16, 16, 8)}[shape]
    one = one.transposed() if transposed else one
    places = np.concatenate([one.places + index * one.places.size for index in range(count)])
    return Fragment((count * one.shape[0], one.shape[1]), one.bits, places)


def _claim_stack(modifiers: Modifiers, shape_of_bytes: str) -> Fragment:
    claim_convergence(modifiers)
    shape, transposed = modifiers.required("m8n8", shape_of_bytes), modifiers.flag("trans")
    modifiers.required("b16" if shape == "m8n8" else "b8")
    count = modifiers.required("x1", "x2") if shape == "m16n16" else modifiers.required("x1", "x2", "x4")
    if shape != "m8n8" and not transposed:
        raise Unsupported(f"the shape .{shape} needs .trans")
    return _stack(shape, transposed, int(count[1]))


class _Rows:
    """The first lanes of a warp give an address each. Those of the other lanes are never looked at."""

    def __init__(self, decoder: Decoder, operand: Operand, fragment: Fragment) -> None:
        space = decoder.space("shared")
        self._address, self._inexact = decoder.address(operand, space), decoder.flags_reader(operand)
        self._window = np.uint64(WINDOWS["shared"] if space == "generic" else 0)
        self._count = fragment.shape[0]

    def locate(self, lanes: Lanes) -> tuple[Array, Array, Array]:
        """The threads, their shared addresses, and a column of the inexact flags of those."""

        def used(values: Array) -> Array:
            return lanes.each(values).reshape(-1, 32)[:, : self._count].ravel()

        flags = self._inexact(lanes)
        flags = flags if flags is EXACT else used(flags)[:, None]
        return used(lanes.threads), used(self._address(lanes)) - self._window, flags


def ldmatrix(decoder: Decoder) -> WholeWarp:
    fragment = _claim_stack(decoder.modifiers, "m16n16")
    target, address = decoder.operands(2)
    write, rows = FragmentWriter(decoder, target, fragment), _Rows(decoder, address, fragment)
    word, shape = np.dtype(f"u{fragment.bits // 8}"), (-1, *fragment.shape)

    def step(lanes: Lanes) -> None:
        threads, addresses, flags = rows.locate(lanes)
        bits, found = lanes.memory.load("shared", threads, addresses, word, fragment.shape[1])
        flags = condensed(either(flags, found))
        flags = flags if flags.ndim == 1 else np.broadcast_to(flags, bits.shape).reshape(shape)
        write(lanes, Matrices(bits.reshape(shape), flags))

    return WholeWarp(step)


def stmatrix(decoder: Decoder) -> WholeWarp:
    fragment = _claim_stack(decoder.modifiers, "m16n8")
    address, source = decoder.operands(2)
    read, rows = FragmentReader(decoder, source, fragment), _Rows(decoder, address, fragment)
    type_name, statement = f"uint{fragment.bits}", decoder.statement

    def step(lanes: Lanes) -> None:
        (threads, addresses, flags), (bits, held) = rows.locate(lanes), read(lanes)
        flags = either(flags, held if held.ndim == 1 else held.reshape(len(threads), -1))
        lanes.memory.store("shared", threads, addresses, bits.reshape(len(threads), -1), flags, type_name, statement)

    return WholeWarp(step)


def movmatrix(decoder: Decoder) -> WholeWarp:
    claim_convergence(decoder.modifiers)
    for word in ("m8n8", "trans", "b16"):
        decoder.modifiers.required(word)
    target, source = decoder.operands(2)
    read = FragmentReader(decoder, source, _stack("m8n8", False, 1))
    write = FragmentWriter(decoder, target, _stack("m8n8", True, 1))
    return WholeWarp(lambda lanes: write(lanes, read(lanes)))
