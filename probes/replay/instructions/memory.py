"""Loads and stores, moves, address conversions, alloca, and the hints and fences that have no effect here.

A function that asks for local memory at run time has a fixed room for it in its frame. Hints and fences change only how
fast a GPU runs, or when one thread sees another's stores.
"""

import re

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.machine.controls import Poll
from bitwatch.probes.replay.machine.decoder import STACK_TOP, Builder, Decoder
from bitwatch.probes.replay.machine.inexact import EXACT
from bitwatch.probes.replay.machine.lanes import Lanes, Reader, Step
from bitwatch.probes.replay.machine.layout import ALLOCA_BYTES
from bitwatch.probes.replay.machine.memory import WINDOW_SHIFT, WINDOWS, stored_type
from bitwatch.probes.replay.ptx.syntax import Brackets, Malformed, Name, Operand
from bitwatch.probes.replay.ptx.types import B64, PRED, TYPES, U64, PtxType, Unsupported

_STORABLE = "b8 b16 b32 b64 b128 u8 u16 u32 u64 s8 s16 s32 s64 f16 f16x2 bf16 bf16x2 f32 f64".split()
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
SCOPES = ("cta", "cluster", "gpu", "sys")

_MOVABLE = "pred b8 b16 b32 b64 b128 u8 u16 u32 u64 s8 s16 s32 s64 f16 f16x2 f32 f64".split()

_FENCE = (
    "cta|cluster|gpu|gl|sys|sc|acq_rel|acquire|release|proxy|alias|async|async::generic|global|mbarrier_init"
    "|(sync_restrict::)?shared::(cta|cluster)|tensormap::generic"
)
_PREFETCH = "global|local|param|const|tensormap|L1|L2|L2::evict_(last|normal)"


def operands_less_hints(decoder: Decoder, *counts: int) -> tuple[Operand, ...]:
    """Claim what only steers caches. There are none here, so every access sees the latest store."""
    modifiers = decoder.modifiers
    modifiers.optional("ca", "cg", "cs", "lu", "cv", "wb", "wt")
    modifiers.optional("L2::64B", "L2::128B", "L2::256B")
    for level in ("L1", "L2"):
        modifiers.optional(*(f"{level}::{each}" for each in _EVICTIONS))
    if not modifiers.flag("L2::cache_hint"):
        return decoder.operands(*counts)
    *operands, policy = decoder.operands(*(count + 1 for count in counts))
    decoder.reader(policy, B64)
    return tuple(operands)


def _form(decoder: Decoder, *spaces: str) -> tuple[str, PtxType, int]:
    modifiers = decoder.modifiers
    is_fresh = modifiers.optional("volatile", "relaxed", "acquire", "release") or {"cg", "cv"} & set(modifiers.left)
    modifiers.flag("weak")
    modifiers.flag("mmio")
    modifiers.optional(*SCOPES)
    space, count, kind = decoder.space(*spaces), modifiers.vector("v2", "v4", "v8"), modifiers.type(*_STORABLE)
    if is_fresh and decoder.statement.opcode != "st":
        decoder.polls = Poll.of(space)
    if count * kind.size > 32:
        raise Unsupported("an access of more than 32 bytes is not supported")
    return space, kind, count


def _addressed(decoder: Decoder, operand: Operand, space: str) -> tuple[str, Reader]:
    address = decoder.address(operand, space)
    if space == "param" and isinstance(name := operand.items[0] if isinstance(operand, Brackets) else operand, Name):
        variable = decoder.variable(name)
        if variable and variable.space == "param":
            return decoder.linker.layout.space_of(variable), address
        if not (decoder.function.is_entry or "param::entry" in decoder.statement.modifiers):
            return "local", address
    return space, address


def _load(decoder: Decoder) -> Step:
    space, kind, count = _form(decoder, "global", "shared", "local", "const", "param")
    decoder.modifiers.flag("nc")
    target, place = operands_less_hints(decoder, 2)
    space, address = _addressed(decoder, place, space)
    writers = [decoder.writer(each, kind) for each in decoder.elements(target, count)]
    halves = 2 if kind.bits > 64 else 1
    word = np.dtype(f"u{kind.size // halves}")

    def run(lanes: Lanes) -> None:
        words, flags = lanes.memory.load(space, lanes.threads, address(lanes), word, count * halves)
        columns = words.view(kind.storage).T
        for write, values in zip(writers, columns if count == 1 else columns.copy(), strict=True):
            write(lanes, values)
        if flags is not EXACT:
            flags = flags if halves == 1 else flags[:, ::2] | flags[:, 1::2]
            lanes.inexact = np.bitwise_or(flags.T, lanes.inexact, order="C")

    return run


def _store(decoder: Decoder) -> Step:
    space, kind, count = _form(decoder, "global", "shared", "local", "param")
    place, source = operands_less_hints(decoder, 2)
    space, address = _addressed(decoder, place, space)
    sources = decoder.elements(source, count)
    readers = [decoder.reader(each, kind) for each in sources]
    flag_readers = [decoder.flags_reader(Brackets((place, each))) for each in sources]
    halves = 2 if kind.bits > 64 else 1
    word, type_name, statement = np.dtype(f"u{kind.size // halves}"), stored_type(kind), decoder.statement

    def run(lanes: Lanes) -> None:
        words, flags = side_by_side([read(lanes) for read in readers], lanes.count).view(word), EXACT
        if lanes.inexact is not EXACT:
            flags = side_by_side([read(lanes) for read in flag_readers]).repeat(halves, axis=1)
        lanes.memory.store(space, lanes.threads, address(lanes), words, flags, type_name, statement)

    return run


def _mov(decoder: Decoder) -> Step:
    if decoder.modifiers.flag("v8"):
        raise Malformed("mov has no .v8")
    vector, kind = decoder.modifiers.optional("v2", "v4"), decoder.modifiers.type(*_MOVABLE)
    targets, sources = (decoder.elements(each, int(vector[1]) if vector else None) for each in decoder.operands(2))
    if len(targets) == len(sources) == 1:
        read, write = decoder.reader(sources[0], kind), decoder.writer(targets[0], kind)
        return lambda lanes: write(lanes, read(lanes))
    pieces = 1 if vector else len(targets) * len(sources)
    if not vector and (1 not in (len(targets), len(sources)) or pieces not in (2, 4) or kind.bits < 8 * pieces):
        raise Malformed(f"mov.{kind.name} cannot turn {len(sources)} elements into {len(targets)}")
    piece = kind if vector else TYPES[f"b{kind.bits // pieces}"]
    readers = [decoder.reader(each, piece if len(sources) > 1 else kind) for each in sources]
    writers = [decoder.writer(each, piece if len(targets) > 1 else kind) for each in targets]

    def run(lanes: Lanes) -> None:
        values = [read(lanes) for read in readers]
        if len(writers) == 1:
            values = [side_by_side(values).view(kind.storage)[:, 0]]
        elif len(readers) == 1:
            values = list(np.ascontiguousarray(values[0]).view(piece.storage).reshape(-1, pieces).T.copy())
        for write, each in zip(writers, values, strict=True):
            write(lanes, each)

    return run


def side_by_side(columns: list[Array], rows: int = 1) -> Array:
    table = np.empty((max(rows, *map(len, columns)), len(columns)), columns[0].dtype)
    for index, column in enumerate(columns):
        table[:, index] = column
    return table


def _cvta(decoder: Decoder) -> Step:
    from_generic = decoder.modifiers.flag("to")
    space, kind = decoder.space("global", "shared", "local", "const", "param"), decoder.modifiers.type("u32", "u64")
    if space == "generic" or (space in WINDOWS and kind is not U64):
        raise Unsupported("it needs a state space, and 64 bits for a shared or local address")
    target, source = decoder.operands(2)
    read, write = decoder.reader(source, kind), decoder.writer(target, kind)
    if space not in WINDOWS:
        return lambda lanes: write(lanes, read(lanes))
    shift = np.uint64(-WINDOWS[space] % (1 << 64) if from_generic else WINDOWS[space])
    return lambda lanes: write(lanes, read(lanes) + shift)


def _isspacep(decoder: Decoder) -> Step:
    space = decoder.space("global", "shared", "local")
    if space == "generic":
        raise Unsupported("it is supported only for .global, .shared and .local")
    target, source = decoder.operands(2)
    read, write = decoder.reader(source, U64), decoder.writer(target, PRED)
    window = WINDOWS.get(space, 0) >> WINDOW_SHIFT
    return lambda lanes: write(lanes, read(lanes) >> np.uint64(WINDOW_SHIFT) == window)


def _allocas_start(decoder: Decoder, lanes: Lanes) -> int:
    layout = decoder.linker.layout
    return layout.frame_start(lanes.depth) + layout.alloca_starts[decoder.function]


def start_allocas(decoder: Decoder) -> Step:
    """What such a function starts with."""
    write = decoder.writer(STACK_TOP, U64)
    return lambda lanes: write(lanes, np.full(1, _allocas_start(decoder, lanes), np.uint64))


def _alloca(decoder: Decoder) -> Step:
    kind, (target, size_operand, *rest) = decoder.modifiers.type("u32", "u64"), decoder.operands(2, 3)
    if (alignment := decoder.whole_number(rest[0]) if rest else 8).bit_count() != 1 or not 0 < alignment <= 1 << 23:
        raise Malformed(f"an alignment of {alignment} is not a power of two up to 8 MiB")
    size, top = decoder.reader(size_operand, kind), decoder.reader(STACK_TOP, U64)
    write, set_top = decoder.writer(target, kind), decoder.writer(STACK_TOP, U64)

    def run(lanes: Lanes) -> None:
        starts, sizes = (top(lanes) + (alignment - 1)) // alignment * alignment, size(lanes)
        if sizes.max() > ALLOCA_BYTES or (starts + sizes).max() > _allocas_start(decoder, lanes) + ALLOCA_BYTES:
            raise Unsupported(f"one call of a function may take no more than {ALLOCA_BYTES >> 10} KiB in this way")
        write(lanes, starts.astype(kind.dtype))
        set_top(lanes, starts + sizes)

    return run


def _save(decoder: Decoder) -> Step:
    kind = decoder.modifiers.type("u32", "u64")
    top, write = decoder.reader(STACK_TOP, kind), decoder.writer(decoder.operands(1)[0], kind)
    return lambda lanes: write(lanes, top(lanes))


def _restore(decoder: Decoder) -> Step:
    kind = decoder.modifiers.type("u32", "u64")
    saved, set_top = decoder.reader(decoder.operands(1)[0], kind), decoder.writer(STACK_TOP, kind)
    return lambda lanes: set_top(lanes, saved(lanes))


def _without_effect(modifiers: str, *operand_counts: int, polls: Poll = Poll.NOBODY) -> Builder:
    def build(decoder: Decoder) -> Step:
        _claim(decoder, modifiers)
        decoder.modifiers.finish()
        decoder.operands(*operand_counts)
        decoder.polls = polls
        return lambda _: None

    return build


def _claim(decoder: Decoder, pattern: str) -> None:
    decoder.modifiers.left = [word for word in decoder.modifiers.left if not re.fullmatch(pattern, word)]


def _create_policy(decoder: Decoder) -> Step:
    """A policy is opaque, and only ever handed to a cache."""
    _claim(decoder, "fractional|range|cvt|global|L2|L2::evict_(last|normal|first|unchanged)|b64")
    write, policy = decoder.writer(decoder.operands(1, 2, 4)[0], B64), np.zeros(1, np.uint64)
    return lambda lanes: write(lanes, policy)


MEMORY: dict[str, Builder] = {
    "ld": _load,
    "ldu": _load,
    "st": _store,
    "mov": _mov,
    "cvta": _cvta,
    "isspacep": _isspacep,
    "alloca": _alloca,
    "stacksave": _save,
    "stackrestore": _restore,
    # A fence in a loop makes its plain loads read memory afresh, so such a loop may be waiting.
    "applypriority": _without_effect(_PREFETCH, 2),
    "createpolicy": _create_policy,
    "fence": _without_effect(_FENCE, 0, 2, polls=Poll.GRID),
    "griddepcontrol": _without_effect("launch_dependents|wait", 0),
    "membar": _without_effect(_FENCE, 0, polls=Poll.GRID),
    "nanosleep": _without_effect("u32", 1, polls=Poll.BLOCK),
    "pmevent": _without_effect("mask", 1),
    "prefetch": _without_effect(_PREFETCH, 1),
    "prefetchu": _without_effect("L1", 1),
    "setmaxnreg": _without_effect("inc|dec|sync|aligned|u32", 1),
}
