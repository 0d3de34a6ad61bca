"""Instructions that the scheduler must see: those that send threads elsewhere, or make them wait."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.machine.lanes import Lanes, Reader, Step, Writer
from bitwatch.probes.replay.ptx.syntax import Function


class Poll(enum.IntEnum):
    """Whom a loop around an instruction may be waiting for."""

    NOBODY = 0
    BLOCK = 1
    GRID = 2

    @classmethod
    def of(cls, space: str) -> "Poll":
        return {"shared": cls.BLOCK, "global": cls.GRID, "generic": cls.GRID}.get(space, cls.NOBODY)


@dataclass(frozen=True)
class Jump:
    targets: tuple[int, ...]
    """Indexes of statements."""
    choice: Reader | None = None


@dataclass(frozen=True)
class Place:
    """A register or a parameter, as a row of bytes a thread, with inexact flags for each byte."""

    size: int
    get: Callable[[Lanes], tuple[Array, Array]]
    put: Callable[[Lanes, Array, Array], None]


@dataclass(frozen=True)
class Call:
    callee: Function | Reader
    arguments: tuple[Place, ...]
    results: tuple[Place, ...]


@dataclass(frozen=True)
class Leave:
    whole_thread: bool


@dataclass(frozen=True)
class Barrier:
    number: Reader
    thread_count: Reader | None
    waits: bool = True
    reduction: str | None = None
    vote: Reader | None = None
    result: Writer | None = None


@dataclass(frozen=True)
class ClusterWait:
    """Until all threads of the cluster have arrived as often as this one."""


@dataclass(frozen=True)
class WholeWarp:
    """A step that needs all 32 threads of each warp at this very statement."""

    step: Step


@dataclass(frozen=True)
class Exchange:
    """Threads named by a mask meet, even from different statements, so long as these have the same `kind`.

    `compute` gets the threads, their masks, inexact flags and inputs, and returns their flags and outputs.
    """

    kind: str
    members: Reader
    inputs: tuple[Reader, ...]
    compute: Callable[..., Sequence[Array]]
    outputs: tuple[Writer, ...]
    shuffles: bool = False
    """Whether the results end with the thread that each one reads from."""


Control = Jump | Call | Leave | Barrier | ClusterWait | WholeWarp | Exchange
