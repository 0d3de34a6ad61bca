"""Released under this name, since `timed_cell.time_sides` takes a Verdict. It lives in `numerics.verdict`."""

from bitwatch.probes.numerics.verdict import Verdict, judge_failure, worst

__all__ = ["Verdict", "judge_failure", "worst"]
