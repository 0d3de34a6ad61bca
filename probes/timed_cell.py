"""Timing a cell: its keys, and what the timings add to its result."""

import dataclasses
from typing import Self

from pydantic import Field, model_validator

from bitwatch.probes.errors import Unavailable
from bitwatch.probes.result import Finding, Result, Status
from bitwatch.probes.runtimes import speed
from bitwatch.probes.runtimes.asking import Failure
from bitwatch.probes.runtimes.time_limit import OutOfTime
from bitwatch.probes.runtimes.timing import Starter, time_pairs
from bitwatch.probes.strict import Strict
from bitwatch.probes.verdict import Verdict


class TimingKeys(Strict):
    timing: bool = True
    timing_pairs: int = Field(default=speed.LEAST_PAIRS, ge=speed.LEAST_PAIRS, le=100)
    max_slowdown: float | None = Field(default=None, gt=0)
    timeout: float = Field(default=600, gt=0, le=86_400)

    @model_validator(mode="after")
    def _limit_can_be_checked(self) -> Self:
        if self.max_slowdown and not self.timing:
            raise ValueError("max_slowdown cannot be checked with timing off. Remove one of the two.")
        return self


def time_sides(baseline: Starter, candidate: Starter, keys: TimingKeys, verdict: Verdict) -> list[speed.Pair]:
    """A timing that fails gives no pairs, and may overrule the verdict."""
    try:
        return time_pairs(baseline, candidate, keys.timing_pairs, keys.max_slowdown)
    except (Failure, Unavailable, OutOfTime) as error:
        failure = error if isinstance(error, Failure) else None
        reason = f"Timing failed: {failure.sentence if failure else error}"
        if failure and failure.role == "candidate" and failure.kind != "unavailable":
            verdict.overrule(Status.CRASH, reason, failure)
        elif verdict.status.agrees and (keys.max_slowdown or (failure and failure.role == "baseline")):
            verdict.overrule(Status.UNVERIFIED, reason, failure)
        else:
            verdict.findings.append(Finding(kind="timing", message=reason))
        return []


def add_timings(result: Result, pairs: list[speed.Pair], limit: float | None) -> None:
    result.timings = figures = speed.timings(pairs)
    result.details["timing"] = {
        "verdict": speed.speed_verdict(figures["latency_ratio_low"], figures["latency_ratio_high"]),
        "pairs": [dataclasses.asdict(pair) for pair in pairs],
    }
    if limit:
        result.too_slow = speed.is_too_slow(pairs, limit)
        measured = f"The candidate's time against the baseline's is {speed.ratio_in_words(figures)}"
        if result.too_slow:
            result.findings.append(Finding(kind="slowdown", message=f"{measured}: over max_slowdown = {limit:g}."))
        elif result.too_slow is None:
            message = f"{measured}: {len(pairs)} pairs left max_slowdown = {limit:g} inconclusive."
            result.findings.append(Finding(kind="timing", message=f"{message} Try a quieter machine."))
