"""Timing a cell: its keys, the method, and what the timings add to its result.

docs/timing.md explains the method.
"""

import contextlib
import dataclasses
import random
import statistics
import time
from collections.abc import Callable
from typing import Protocol, Self

from pydantic import Field, model_validator

from bitwatch.probes.errors import Failure, Unavailable
from bitwatch.probes.keys import Strict
from bitwatch.probes.numerics.verdict import Verdict
from bitwatch.probes.result import Finding, Result, Status, TimingDetails, as_json
from bitwatch.probes.runtimes import speed
from bitwatch.probes.runtimes.host_lock import host_lock
from bitwatch.probes.runtimes.speed import Pair, Samples, is_too_slow
from bitwatch.probes.runtimes.time_limit import OutOfTime

WARM_UP_SECONDS = 0.05
ROUND_SECONDS = 0.01
PAIR_SECONDS = 0.5
LEAST_ROUNDS = 4
MOST_CALLS_A_ROUND = 50
EXTRA_PAIRS = 12
ALONE_SECONDS = 1.0
LEAST_ROUNDS_ALONE = 3


class Timed(Protocol):
    """A fresh process with the workload loaded."""

    load_ms: float

    def time_calls(self, count: int) -> list[float]:
        """Milliseconds for each call, by the process's clock or its device's."""

    def peak_memory_mb(self) -> float: ...


Starter = Callable[[], contextlib.AbstractContextManager[Timed]]


def time_pairs(baseline: Starter, candidate: Starter, count: int, limit: float | None) -> list[Pair]:
    """Time `count` fresh pairs of processes, and more for as long as they leave `limit` undecided."""
    order = random.Random(0)
    pairs: list[Pair] = []
    with host_lock():
        while len(pairs) < count or (limit and is_too_slow(pairs, limit) is None and len(pairs) < count + EXTRA_PAIRS):
            # Whichever starts first finds colder caches, so they take turns.
            step = -1 if len(pairs) % 2 else 1
            with contextlib.ExitStack() as stack:
                sides = [stack.enter_context(start()) for start in (baseline, candidate)[::step]][::step]
                pairs.append(_time_pair(sides, order))
    return pairs


def time_alone(side: Timed, calls: int = 1, most_rounds: int = 30) -> list[float]:
    """For a warm side on a device that serves one process at a time, and so has no other side to take turns with."""
    rounds: list[list[float]] = []
    with host_lock():
        end = time.monotonic() + ALONE_SECONDS
        while len(rounds) < LEAST_ROUNDS_ALONE or (len(rounds) < most_rounds and time.monotonic() < end):
            rounds.append(side.time_calls(calls))
    return [call for each in rounds for call in each]


def _time_pair(sides: list[Timed], order: random.Random) -> Pair:
    slowest_ms = max(_warm_up(side) for side in sides)
    calls = max(1, min(MOST_CALLS_A_ROUND, int(1000 * ROUND_SECONDS / slowest_ms)))
    rounds = max(LEAST_ROUNDS, int(1000 * PAIR_SECONDS / max(2 * calls * slowest_ms, 2000 * ROUND_SECONDS)))
    times: list[list[list[float]]] = [[], []]
    for _ in range(rounds):
        for index in order.sample(range(2), 2):
            times[index].append(sides[index].time_calls(calls))
    return Pair(*(Samples(side.load_ms, side.peak_memory_mb(), ms) for side, ms in zip(sides, times, strict=True)))


def _warm_up(side: Timed) -> float:
    """Returns a first estimate of one call. The very first is left out of it: it may compile kernels."""
    side.time_calls(1)
    times = side.time_calls(1)
    while sum(times) < 1000 * WARM_UP_SECONDS and len(times) < 100:
        times += side.time_calls(len(times))
    return max(statistics.median(times), 1e-6)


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
    """With no pairs, as after a timing that failed, it adds nothing."""
    if not pairs:
        return
    result.timings = figures = speed.timings(pairs)
    verdict = speed.speed_verdict(figures["latency_ratio_low"], figures["latency_ratio_high"])
    result.details["timing"] = as_json(TimingDetails(verdict=verdict, pairs=[*map(dataclasses.asdict, pairs)]))
    if limit:
        result.too_slow = speed.is_too_slow(pairs, limit)
        measured = f"The candidate's time against the baseline's is {speed.ratio_in_words(figures)}"
        if result.too_slow:
            result.findings.append(Finding(kind="slowdown", message=f"{measured}: over max_slowdown = {limit:g}."))
        elif result.too_slow is None:
            result.speed_unverified = True
            message = f"{measured}: {len(pairs)} pairs left max_slowdown = {limit:g} inconclusive."
            result.findings.append(Finding(kind="timing", message=f"{message} Try a quieter machine."))
