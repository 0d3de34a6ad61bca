"""Released under this name, for authors of families. It lives in `runtimes.timing`."""

from bitwatch.probes.runtimes.timing import TimingKeys, add_timings, time_sides

__all__ = ["TimingKeys", "add_timings", "time_sides"]
