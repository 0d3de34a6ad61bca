"""Timing two sides against each other. docs/timing.md explains the method."""

import contextlib
import fcntl
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from bitwatch.probes.errors import Unavailable
from bitwatch.probes.progress import progress
from bitwatch.probes.runtimes.speed import Pair, Samples, is_too_slow
from bitwatch.probes.runtimes.time_limit import check_time

# One fixed path, so that runs with other users, homes, caches or TMPDIRs still take turns.
HOST_LOCK = "/tmp/bitwatch-timing.lock"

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


@contextlib.contextmanager
def host_lock() -> Iterator[None]:
    """flock works on a file opened for reading, so users can share one that only its maker may write."""
    try:
        with contextlib.suppress(FileExistsError):
            os.close(os.open(HOST_LOCK, os.O_CREAT | os.O_EXCL))
            os.chmod(HOST_LOCK, 0o444)  # noqa: PTH101
        descriptor = os.open(HOST_LOCK, os.O_RDONLY | os.O_NOFOLLOW)
    except OSError as error:
        raise Unavailable(f"the timing lock {HOST_LOCK} cannot be opened: {error.strerror}.") from None
    try:
        if not _take(descriptor):
            progress("waiting for another run on this host to finish timing")
            while not _take(descriptor):
                check_time()
                time.sleep(0.1)
        yield
    finally:
        os.close(descriptor)


def _take(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
