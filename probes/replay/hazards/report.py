"""The hazards of one launch, each once for its statements, and the loads that they would give other values to."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.machine.faults import Site
from bitwatch.probes.replay.ptx.syntax import Statement
from bitwatch.probes.replay.records import Hazard, HazardKind, HazardSite

KINDS: tuple[HazardKind, ...] = ("out_of_bounds", "barrier", "race", "uninitialised", "shuffle")
"""Each may bring about those after it, so the first that is found is the cause."""
_MOST_DOUBTED_BYTES = 64 << 20


class Load(NamedTuple):
    """One run of a statement that reads."""

    first_block: int
    """Of its batch."""
    statement: Statement
    turn: int


class Pieces(NamedTuple):
    """Of a load that has a row for each thread, cut into equal pieces: which of those are in doubt."""

    shape: tuple[int, ...]
    bits: Array
    count_set: int

    @classmethod
    def of(cls, flags: Array) -> "Pieces":
        return cls(flags.shape, np.packbits(flags), int(np.count_nonzero(flags)))


class Overwritten(NamedTuple):
    """Bytes that a later store may have reached first, whoever but the storing thread reads them."""

    offsets: Array
    data: Array
    """A row for each offset."""
    writers: Array


@dataclass
class Suspicion:
    hazard: Hazard
    loads: dict[Load, list[Pieces | Overwritten]] = field(default_factory=lambda: defaultdict(list))
    """If there are any, it is a hazard only where their values matter."""
    is_certain: bool = False
    size: int = 0
    pieces: int = 0

    def doubt(self, load: Load, what: Pieces | Overwritten) -> None:
        self.size += sum(each.nbytes for each in what if isinstance(each, np.ndarray)) + 256
        self.pieces += what.count_set if isinstance(what, Pieces) else 0
        if self.size > _MOST_DOUBTED_BYTES:
            self.confirm()
        if not self.is_certain:
            self.loads[load].append(what)

    def confirm(self) -> None:
        self.is_certain = True
        self.loads.clear()


class Report(dict[tuple[HazardKind, frozenset[Statement]], Suspicion]):
    def add(
        self,
        kind: HazardKind,
        statements: frozenset[Statement],
        message: str,
        sites: list[Site],
        place: tuple[str, int] | tuple[None, None] = (None, None),
    ) -> Suspicion:
        if (kind, statements) not in self:
            records = [
                HazardSite(
                    ptx_line=each.line, ptx=each.ptx, source_line=each.source, block=each.block, thread=each.thread
                )
                for each in sites
            ]
            hazard = Hazard(kind=kind, message=message, sites=records, memory=place[0], offset=place[1])
            self[kind, statements] = Suspicion(hazard)
        return self[kind, statements]

    def in_order(self) -> list[Suspicion]:
        return sorted(self.values(), key=lambda each: KINDS.index(each.hazard.kind))


def named(site: Site) -> str:
    return f"{site.who} at {site.place}"
