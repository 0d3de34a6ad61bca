"""Timing two sides against each other. docs/timing.md explains the method."""

import contextlib
import random
import statistics
from collections.abc import Callable
from typing import Protocol

from bitwatch.probes.runtimes.host_lock import host_lock
from bitwatch.probes.runtimes.speed import Pair, Samples, is_too_slow

WARM_UP_SECONDS = 0.05
ROUND_SECONDS = 0.01
PAIR_SECONDS = 0.5
LEAST_ROUNDS = 4
MOST_CALLS_A_ROUND = 50
EXTRA_PAIRS = 12


class Timed(Protocol):
    """A fresh process with the workload loaded."""

    load_ms: float

    def time_calls(self, count: int) -> list[float]:
        """Milliseconds for each call, measured inside the process."""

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
