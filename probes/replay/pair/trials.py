"""Changes to both runs that two equal kernels survive, and that bring out a difference which the simulator hides."""

import dataclasses
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.replay.capture.files import bytes_of
from bitwatch.probes.replay.capture.launch import Launch, type_named
from bitwatch.probes.replay.executor.program import Program
from bitwatch.probes.replay.machine.decoder import Decoder
from bitwatch.probes.replay.machine.flow import Instruction
from bitwatch.probes.replay.machine.lanes import Lanes, Step
from bitwatch.probes.replay.ptx.types import TYPES

_ODD = np.uint64(0x9E37_79B9_7F4A_7C15)
# By the bytes of a float: the bits of an error, and how far up they lie. That is about 2^-10 of f32 and f64, which
# survives rounding to bf16 in a fair share of elements.
_ERRORS = {2: (2, 0), 4: (14, 0), 8: (11, 32)}


def _mixed(state: Array, words: Array) -> Array:
    state = (state ^ words.astype(np.uint64)) * _ODD
    mixed: Array = state ^ state >> np.uint64(29)
    return mixed


def is_approximate(instruction: Instruction) -> bool:
    return instruction.may_be_inexact and not {"approx", "full"}.isdisjoint(instruction.statement.modifiers)


def give_approximations_errors(program: Program) -> None:
    """An instrument. The simulator gives true values, where a GPU has errors that NVIDIA does not publish.

    Here each result gets an error that depends only on the instruction and its operands, as a GPU's does. So two
    kernels still agree if they approximate the same things in the same way, and otherwise hardly ever.
    """
    for segment in program.segments:
        for at, (step, dead, instruction) in enumerate(segment.steps):
            if is_approximate(instruction):
                decoder = Decoder(program.linker, segment.function, instruction.statement)
                segment.steps[at] = _with_error(decoder, instruction, step), dead, instruction


def _with_error(decoder: Decoder, instruction: Instruction, step: Step) -> Step:
    statement, [slot] = instruction.statement, instruction.writes
    kind = next(TYPES[word] for word in statement.modifiers if word in TYPES)
    number = FORMATS[type_named(kind.name) or "float32"]
    readers = [decoder.reader(each, kind) for each in statement.operands[1:]]
    seed = np.full(1, zlib.crc32(" ".join([statement.opcode, *sorted(statement.modifiers)]).encode()), np.uint64)
    count, shift = _ERRORS[number.dtype.itemsize]

    def run(lanes: Lanes) -> None:
        operands = [np.ascontiguousarray(lanes.each(read(lanes))).view(number.unsigned) for read in readers]
        chosen = lanes.each(instruction.guard(lanes)) if instruction.guard else np.ones(lanes.count, bool)
        step(lanes)
        if slot is None:
            return
        state, whole = seed, np.ascontiguousarray(lanes.each(lanes[slot]))
        for each in operands:
            state = _mixed(state, each)
        results = whole.view(number.unsigned)
        # The ISA fixes the results for zeros, infinities and NaN.
        values, firsts = (each.view(number.dtype).astype(np.float64) for each in (results, operands[0]))
        is_open = np.isfinite(values) & np.isfinite(firsts) & (values != 0) & (firsts != 0)
        errors = (state % np.uint64((1 << count) - 1) + np.uint64(1)) << np.uint64(shift)
        errors *= is_open & chosen.repeat(len(results) // lanes.count)
        lanes[slot] = (results + errors.astype(number.unsigned)).view(whole.dtype)

    return run


class Addends:
    """An instrument. It sums a hash of all that float atomics add, which is the same in any order."""

    def __init__(self) -> None:
        self.digest = 0

    def __call__(self, program: Program) -> None:
        for segment in program.segments:
            for at, (step, dead, instruction) in enumerate(segment.steps):
                words = instruction.statement.modifiers
                if instruction.statement.opcode in ("atom", "red") and "add" in words and not instruction.refusal:
                    decoder = Decoder(program.linker, segment.function, instruction.statement)
                    segment.steps[at] = self._counting(decoder, instruction, step), dead, instruction

    def _counting(self, decoder: Decoder, instruction: Instruction, step: Step) -> Step:
        statement = instruction.statement
        kind = next(TYPES[word] for word in statement.modifiers if word in TYPES)
        if kind.kind not in ("float", "packed"):
            return step
        word = FORMATS[type_named(kind.name) or "float32"].unsigned
        sources = decoder.elements(statement.operands[2 if statement.opcode == "atom" else 1])
        readers = [decoder.reader(each, kind) for each in sources]

        def count(lanes: Lanes) -> None:
            for read in readers:
                addends = np.ascontiguousarray(lanes.each(read(lanes))).view(word)
                hashes = _mixed(_mixed(np.zeros(1, np.uint64), addends[addends << 1 != 0]), np.ones(1, word))
                self.digest = (self.digest + int(hashes.sum())) % (1 << 64)

        counted = instruction.guarded(count)

        def run(lanes: Lanes) -> None:
            counted(lanes)
            step(lanes)

        return run


def with_other_contents(launch: Launch, places: Mapping[str, Array], folder: Path) -> Launch:
    """The flagged bytes start with their lowest bit flipped, which leaves ordinary numbers ordinary."""
    allocations = []
    for each in launch.allocations:
        if each.label in places:
            (bytes_of(each.before) ^ places[each.label]).tofile(file := folder / f"alloc-{each.index}.bin")
            each = dataclasses.replace(each, before=file)
        allocations.append(each)
    return dataclasses.replace(launch, allocations=tuple(allocations))
