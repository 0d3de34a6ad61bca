"""Released under this name, for authors of families. It lives in `runtimes.timing`."""

from bitwatch.probes.numerics.verdict import Verdict
from bitwatch.probes.runtimes.timing import Starter, TimingKeys, add_timings, time_pairs, time_sides

__all__ = ["Starter", "TimingKeys", "Verdict", "add_timings", "time_pairs", "time_sides"]
