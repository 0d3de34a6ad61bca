"""Whether a doubtful value matters. Sound kernels load padding, or shuffle from idle lanes, and throw the value away.

The launch is run again with other bits in just those values. If it then stores the same, they were masked away.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.hazards.report import Load, Overwritten, Pieces, Report, Suspicion
from bitwatch.probes.replay.machine.lanes import Batch
from bitwatch.probes.replay.machine.memory import Part
from bitwatch.probes.replay.machine.monitor import Monitor
from bitwatch.probes.replay.ptx.syntax import Statement
from bitwatch.probes.replay.records import Hazard

Monitors = Callable[[Batch], Monitor]
Constants = Callable[[Statement], bytes]
_THE_OTHER_VALUE, _EACH_IN_TURN, _WHAT_IS_TESTED_FOR = -1, -2, -3
# As floats of any width: NaN, which survives a product with zero; and a large number of each sign, one of which
# survives a maximum or a minimum. As integers: -1, and large ones of each sign.
_FILLS = (0xFF, 0x7B, 0xFB)
_MOST_TRIED_ALONE = 6
_MANY_PIECES = 1 << 16
"""With so many values in doubt at each statement, one run does, in which the threads take the fills in turn."""


class Counting(Monitor):
    """Gives each load a name that is the same in another run of the launch."""

    def __init__(self, batch: Batch) -> None:
        self._first_block, self._turns = int(batch.blocks[0]), Counter[Statement]()

    def next_load(self, statement: Statement) -> Load:
        self._turns[statement] += 1
        return Load(self._first_block, statement, self._turns[statement])


class _Poisoner(Counting):
    def __init__(
        self, batch: Batch, doubts: dict[Load, list[Pieces | Overwritten]], fill: int, constants: Constants
    ) -> None:
        super().__init__(batch)
        self._doubts, self._fill, self._constants = doubts, fill, constants

    def load(self, statement: Statement, part: Part, threads: Array, words: Array) -> Array:
        if not part.region.writable:
            return words
        return self._poisoned(self.next_load(statement), words, part.offsets, threads)

    def shuffle(self, statement: Statement, threads: Array, sources: Array, undefined: Array, values: Array) -> Array:
        return self._poisoned(self.next_load(statement), values[:, None], sources, threads)[:, 0]

    def before_atomic(self, statement: Statement, part: Part, threads: Array, width: int) -> None:
        if (load := self.next_load(statement)) in self._doubts and part.region.writable:
            places = part.offsets[:, None] + np.arange(width)
            part.region.data[places] = self._poisoned(load, part.region.data[places], part.offsets, threads)

    def _poisoned(self, load: Load, words: Array, offsets: Array, threads: Array) -> Array:
        if load not in self._doubts:
            return words
        data = np.broadcast_to(words, (len(threads), words.shape[1])).copy().view(np.uint8)
        fills = self._fills(load.statement, data)
        for doubt in self._doubts[load]:
            if isinstance(doubt, Overwritten):
                self._overwrite(
                    data,
                    data if self._fill == _WHAT_IS_TESTED_FOR else fills,
                    offsets[:, None] + np.arange(data.shape[1]),
                    threads,
                    doubt,
                )
            elif doubt.shape[0] == len(data):
                flags = np.unpackbits(doubt.bits, count=int(np.prod(doubt.shape))).view(bool).reshape(doubt.shape)
                np.copyto(data, fills, where=flags.repeat(data.shape[1] // flags.shape[1], axis=1))
        return data.view(words.dtype)

    def _fills(self, statement: Statement, data: Array) -> Array:
        """It broadcasts to the data."""
        if self._fill == _EACH_IN_TURN:
            return np.tile(np.array(_FILLS, np.uint8), len(data) // len(_FILLS) + 1)[: len(data), None]
        if self._fill == _WHAT_IS_TESTED_FOR and (constant := self._constants(statement)):
            return np.resize(np.frombuffer(constant, np.uint8), data.shape[1])
        return np.full(1, self._fill, np.uint8) if self._fill >= 0 else data

    def _overwrite(self, data: Array, fills: Array, places: Array, threads: Array, doubt: Overwritten) -> None:
        width = doubt.data.shape[1]
        written = (doubt.offsets[:, None] + np.arange(width)).ravel()
        order = np.argsort(written)
        found = order[np.minimum(np.searchsorted(written, places, sorter=order), len(order) - 1)]
        hit = (written[found] == places) & (doubt.writers[found // width] != threads[:, None])
        new = doubt.data.ravel()[found] if self._fill == _THE_OTHER_VALUE else fills
        np.copyto(data, new, where=hit)


def real_hazards(
    report: Report, constants: Constants, changes_outcome: Callable[[Monitors], bool] | None
) -> list[Hazard]:
    """`changes_outcome` runs the launch again. It is None for one that did not finish, which has no outcome."""
    doubtful = [each for each in report.in_order() if not each.is_certain]
    if changes_outcome and doubtful:
        for each in _mattering(doubtful, constants, changes_outcome):
            each.is_certain = True
    return [each.hazard for each in report.in_order() if each.is_certain]


def _mattering(
    doubtful: list[Suspicion], constants: Constants, changes_outcome: Callable[[Monitors], bool]
) -> list[Suspicion]:
    def matter(some: Sequence[Suspicion], fill: int) -> bool:
        doubts = defaultdict[Load, list[Pieces | Overwritten]](list)
        for load, what in (pair for each in some for pair in each.loads.items()):
            doubts[load] += what
        return changes_outcome(lambda batch: _Poisoner(batch, doubts, fill, constants))

    for fill in _fills(doubtful, constants):
        if matter(doubtful, fill):
            alone = [each for each in doubtful[:_MOST_TRIED_ALONE] if len(doubtful) == 1 or matter([each], fill)]
            return alone or doubtful[_MOST_TRIED_ALONE:] or doubtful
    return []


def _fills(doubtful: list[Suspicion], constants: Constants) -> Iterator[int]:
    yield from [_EACH_IN_TURN] if all(each.pieces >= _MANY_PIECES for each in doubtful) else _FILLS
    # Memory that nothing wrote is zero already.
    if any(each.hazard.kind in ("race", "out_of_bounds") for each in doubtful):
        yield 0
    if any(isinstance(one, Overwritten) for each in doubtful for what in each.loads.values() for one in what):
        yield _THE_OTHER_VALUE
    if any(map(constants, {load.statement for each in doubtful for load in each.loads})):
        yield _WHAT_IS_TESTED_FOR
