"""Instructions that pass values between the threads of a warp."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.machine.controls import Exchange
from bitwatch.probes.replay.machine.decoder import Builder, Decoder
from bitwatch.probes.replay.machine.inexact import EXACT
from bitwatch.probes.replay.machine.lanes import Lanes, Step, lane_bits, mask_groups
from bitwatch.probes.replay.ptx.syntax import SINK, Operand, Pair
from bitwatch.probes.replay.ptx.types import B32, F32, PRED, PtxType, Unsupported

_CANONICAL_NAN = 0x7FFF_FFFF
_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _exchange(
    decoder: Decoder, inputs: Sequence[PtxType], results: Sequence[PtxType], compute: Callable[..., Sequence[Array]]
) -> Exchange:
    """The operands are the results, as `d` or `d|p`, then the inputs, then the mask.

    The old forms of shfl and vote have neither .sync nor a mask, and take the threads that happen to be there.
    """
    has_mask = decoder.modifiers.flag("sync")
    if not has_mask and decoder.statement.opcode not in ("shfl", "vote"):
        raise Unsupported("it is supported only with .sync")
    decoder.modifiers.finish()
    target, *sources = decoder.operands(1 + len(inputs) + has_mask)
    members = decoder.reader(sources.pop(), B32) if has_mask else _present
    paired = isinstance(target, Pair) and len(results) == 2
    targets: list[Operand] = [target.first, target.second] if paired and isinstance(target, Pair) else [target, SINK]
    return Exchange(
        ".".join([decoder.statement.opcode, *sorted(decoder.statement.modifiers)]),
        members,
        tuple(decoder.reader(*pair) for pair in zip(sources, inputs, strict=True)),
        compute,
        tuple(decoder.writer(*pair) for pair in zip(targets, results, strict=False)),
    )


def _present(lanes: Lanes) -> Array:
    return lane_bits(lanes.threads >> 5, lanes.threads)


def _across(group: Array, combine: np.ufunc, values: Array) -> Array:
    order = np.argsort(group, kind="stable")
    starts = np.flatnonzero(np.diff(group[order], prepend=-1))
    combined: Array = combine.reduceat(values[order], starts, dtype=values.dtype)[group]
    return combined


def _pooled(group: Array, inexact: Array) -> Array:
    return inexact if len(inexact) == 1 else _across(group, np.bitwise_or, inexact)


def _shuffle(decoder: Decoder) -> Exchange:
    mode = decoder.modifiers.required("up", "down", "bfly", "idx")

    def compute(threads: Array, _: Array, inexact: Array, values: Array, b: Array, c: Array) -> Sequence[Array]:
        lane, step, c = threads.astype(np.int32) & 31, b.view(np.int32) & 31, c.view(np.int32)
        segment = c >> 8 & 31
        edge = lane & segment | c & 31 & ~segment
        if mode == "idx":
            source = lane & segment | step & ~segment
        else:
            source = lane - step if mode == "up" else lane + step if mode == "down" else lane ^ step
        inside = source >= edge if mode == "up" else source <= edge
        wanted = threads + np.where(inside, source - lane, 0)

        def moved(each: Array) -> Array:
            # What a thread that takes no part gives is undefined. Here it is zero.
            spread = np.zeros((threads[-1] | 31) + 1, each.dtype)
            spread[threads] = each
            return spread.take(wanted)

        return inexact if len(inexact) == 1 else moved(inexact), moved(values), inside, wanted

    return replace(_exchange(decoder, [decoder.modifiers.type("b32")] * 3, [B32, PRED], compute), shuffles=True)


def _vote(decoder: Decoder) -> Exchange:
    mode = decoder.modifiers.required("all", "any", "uni", "ballot")

    def compute(threads: Array, members: Array, _: Array, votes: Array) -> Sequence[Array]:
        group, present = mask_groups(threads, members)
        ayes, voters = lane_bits(group, threads, votes) & members, present & members
        outcomes = {"all": ayes == voters, "any": ayes != 0, "uni": (ayes == voters) | (ayes == 0), "ballot": ayes}
        return EXACT, outcomes[mode]  # like a branch, a vote that went the other way is no small difference

    return _exchange(decoder, [PRED], [decoder.modifiers.type("b32" if mode == "ballot" else "pred")], compute)


def _match(decoder: Decoder) -> Exchange:
    mode = decoder.modifiers.required("any", "all")

    def compute(threads: Array, members: Array, _: Array, values: Array) -> Sequence[Array]:
        group, present = mask_groups(threads, members)
        ranks = np.unique(values, return_inverse=True)[1]
        alike = lane_bits(np.unique(group * len(threads) + ranks, return_inverse=True)[1], threads) & members
        agreed = alike == present & members
        return (EXACT, alike) if mode == "any" else (EXACT, alike * agreed, agreed)

    return _exchange(decoder, [decoder.modifiers.type("b32", "b64")], [B32, PRED][: 1 + (mode == "all")], compute)


def _reduce(decoder: Decoder) -> Exchange:
    word = decoder.modifiers.required(*_REDUCTIONS)
    if word in ("min", "max") and decoder.modifiers.flag("f32"):
        return _extreme_float(decoder, word)
    kind = decoder.modifiers.type(*(("u32", "s32") if word in ("add", "min", "max") else ("b32",)))

    def compute(threads: Array, members: Array, inexact: Array, values: Array) -> Sequence[Array]:
        group = mask_groups(threads, members)[0]
        return _pooled(group, inexact), _across(group, _REDUCTIONS[word], values)

    return _exchange(decoder, [kind], [kind], compute)


def _extreme_float(decoder: Decoder, word: str) -> Exchange:
    """On integers that sort as the floats do, -0 before +0. A NaN gets the one that always wins, or always loses."""
    magnitudes, nan_wins = decoder.modifiers.flag("abs"), decoder.modifiers.flag("NaN")
    nan_key = np.int32(_CANONICAL_NAN if nan_wins == (word == "max") else ~_CANONICAL_NAN)

    def flipped(bits: Array) -> Array:
        result: Array = bits ^ (bits >> 31 & _CANONICAL_NAN)
        return result

    def compute(threads: Array, members: Array, inexact: Array, values: Array) -> Sequence[Array]:
        group, bits = mask_groups(threads, members)[0], values.view(np.int32)
        keys = np.where(np.isnan(values), nan_key, bits & _CANONICAL_NAN if magnitudes else flipped(bits))
        found = _across(group, _REDUCTIONS[word], keys)
        return _pooled(group, inexact), np.where(found == nan_key, _CANONICAL_NAN, flipped(found)).view(np.float32)

    return _exchange(decoder, [F32], [F32], compute)


def _elect(decoder: Decoder) -> Exchange:
    def compute(threads: Array, members: Array, _: Array) -> Sequence[Array]:
        leader = _across(mask_groups(threads, members)[0], np.minimum, threads)
        return EXACT, (leader & 31).astype(np.uint32), leader == threads

    return _exchange(decoder, [], [B32, PRED], compute)


def _active_mask(decoder: Decoder) -> Step:
    kind = decoder.modifiers.type("b32")
    write = decoder.writer(decoder.operands(1)[0], kind)
    return lambda lanes: write(lanes, _present(lanes))


WARP: dict[str, Builder] = {
    "activemask": _active_mask,
    "elect": _elect,
    "match": _match,
    "redux": _reduce,
    "shfl": _shuffle,
    "vote": _vote,
}
