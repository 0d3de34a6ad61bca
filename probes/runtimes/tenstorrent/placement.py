"""Where a tensor lives, as `child/device.py` reports it."""

from collections.abc import Sequence

from bitwatch.probes.result import Record


class Placement(Record):
    memory: str | None = None
    sharding: str | None = None
    shard_shape: list[int] | None = None
    grid: list[int] | None = None
    cores: int | None = None
    orientation: str | None = None

    @property
    def shards_in_words(self) -> str:
        return f"{self.shard_shape} on {sizes_in_words(self.grid)}, {str(self.orientation).replace('_', ' ')}"

    @property
    def in_words(self) -> str:
        return f"{self.memory} {self.sharding} shards {self.shards_in_words}" if self.grid else str(self.memory)


def sizes_in_words(sizes: Sequence[int] | None) -> str:
    return "x".join(map(str, sizes or ()))
