"""In a side's process: calling a model over and over, and holding on to what it gave."""

from __future__ import annotations

import json
import zlib
from typing import Any, Callable, List, Optional, Tuple

from bitwatch.probes.runtimes.child_loop import write_tensor

Tensors = List[Tuple[str, Any, Optional[str]]]
"""Each output's name, its array, and its type if numpy lacks that."""
MOST_HELD_BYTES, MOST_HELD_CASES = 32 << 20, 32
MOST_WRITTEN = 3


def written(tensors: Tensors, folder: str) -> list[dict[str, Any]]:
    return [write_tensor(name, array, folder, dtype) for name, array, dtype in tensors]


def checksum(tensors: Tensors) -> int:
    total = 0
    for name, array, _ in tensors:
        data = json.dumps(array.ravel().tolist()).encode() if array.dtype.hasobject else array.tobytes()
        total = zlib.crc32(data, zlib.crc32(f"{name}{array.shape}".encode(), total))
    return total


class Held:
    """The first case's outputs, and the latest that fit."""

    def __init__(self, watch: bool) -> None:
        self._watch = watch
        self._held: list[tuple[int, Tensors, int]] = []
        self._changed: dict[int, Tensors] = {}

    def add(self, number: int, tensors: Tensors) -> None:
        self._held.append((number, tensors, checksum(tensors) if self._watch else 0))
        while len(self._held) > 2 and (len(self._held) > MOST_HELD_CASES or self._bytes() > MOST_HELD_BYTES):
            self._check(*self._held.pop(1))

    def changed(self) -> dict[int, Tensors]:
        for each in self._held:
            self._check(*each)
        return self._changed

    def _bytes(self) -> int:
        return sum(array.nbytes for _, tensors, _ in self._held for _, array, _ in tensors)

    def _check(self, number: int, tensors: Tensors, before: int) -> None:
        if self._watch and len(self._changed) < MOST_WRITTEN and checksum(tensors) != before:
            self._changed[number] = [(name, array.copy(), dtype) for name, array, dtype in tensors]


def repeat(
    prepare: Callable[[], Callable[[], Any]],
    named: Callable[[Any], Tensors],
    count: int,
    folder: str,
    known: list[int],
    callers: int,
    hunting: bool,
) -> list[dict[str, Any]]:
    """Each distinct outcome, with its count. The first few that are not `known` by their checksums are written.

    While `hunting`, it stops at the second, and scribbles over each output, so that a buffer which the next call gets
    back and does not fill stands out.
    """
    outcomes: dict[int, dict[str, Any]] = {}

    def one_call(_: int) -> None:
        if hunting and len(outcomes) > 1:
            return
        call = prepare()  # it holds the inputs, into which an output may point
        tensors = named(call())
        key = checksum(tensors)
        outcome = outcomes.setdefault(key, {"checksum": key, "count": 0})
        outcome["count"] += 1
        if outcome["count"] == 1 and key not in known and len({*known, *outcomes}) <= MOST_WRITTEN + 1:
            outcome["outputs"] = written(tensors, folder)
        for _name, array, _type in tensors if hunting else ():
            if array.dtype.kind in "fiu" and array.flags.writeable:
                array[...] = 77

    if callers == 1:
        list(map(one_call, range(count)))
    else:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(callers) as pool:
            list(pool.map(one_call, range(count)))
    return list(outcomes.values())
