"""What a launch needs besides its memory, whichever compiler the kernel came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.capture.writer import Argument
from bitwatch.probes.replay.host.arrays import HostMemory

Sizes = int | Sequence[int]


@dataclass
class Call:
    kernel: str
    ptx: str
    grid: Sizes
    block: Sizes
    arguments: list[Argument]
    memory: HostMemory
    arrays: Mapping[int | str, Array]
    """By each way in which `expected` may name them."""
    shared_bytes: int = 0
    cluster: Sizes | None = None
    cooperative: bool = False
    facts: dict[str, str] = field(default_factory=dict)
