"""The method, on clocks that the tests set."""

import contextlib
import itertools
import random
import subprocess
import sys

import pytest

from bitwatch.probes.runtimes import speed, timing


class Scripted:
    load_ms = 5.0

    def __init__(self, role, cost, log):
        self.role, self.cost, self.log = role, cost, log

    def time_calls(self, count):
        first = self not in self.log
        self.log.append(self)
        return [1000.0 if first else self.cost(len(self.log))] * count

    def peak_memory_mb(self):
        return 40.0


def timed(ratios, limit=None, drift=lambda _: 1):
    log, ratios = [], itertools.cycle(ratios)

    def start(role, cost):
        return contextlib.nullcontext(Scripted(role, lambda turn: cost * drift(turn), log))

    return timing.time_pairs(lambda: start("b", 2.0), lambda: start("c", 2.0 * next(ratios)), 5, limit), log


def test_figures_leave_out_the_warm_up_and_come_from_fresh_processes():
    pairs, log = timed([1.5, 1.4, 1.6, 1.5, 1.5])
    assert len(set(log)) == 10
    assert speed.timings(pairs) == pytest.approx(
        {"latency_ratio": 1.5, "latency_ratio_low": 1.4, "latency_ratio_high": 1.6}
        | {"latency_ms": 3, "latency_p90_ms": 3, "load_ms": 5, "peak_memory_mb": 40}
        | {"baseline_latency_ms": 2, "baseline_latency_p90_ms": 2, "baseline_load_ms": 5, "baseline_peak_memory_mb": 40}
    )


def test_a_machine_that_changes_speed_slows_both_sides_alike():
    pairs, _ = timed([1], drift=lambda turn: 1 + turn // 17 % 2)
    assert [pair.ratio for pair in pairs] == [1] * 5


@pytest.mark.parametrize(
    ("ratios", "too_slow", "count"),
    [([1.5], True, 5), ([1.0], False, 5), ([1.0] + [1.5] * 20, True, 8), ([1.0, 1.5], None, 17)],
)
def test_pairs_are_added_while_the_limit_is_undecided(ratios, too_slow, count):
    pairs, _ = timed(ratios, limit=1.2)
    assert (speed.is_too_slow(pairs, 1.2), len(pairs)) == (too_slow, count)


@pytest.mark.parametrize("count", [5, 8, 13, 17])
def test_the_interval_covers_the_median_as_often_as_it_claims(count):
    rng = random.Random(count)
    intervals = [speed.median_interval([rng.lognormvariate(0, 1) for _ in range(count)]) for _ in range(4000)]
    assert 0.89 < sum(low <= 1 <= high for low, high in intervals) / 4000 < 0.97


def test_verdicts():
    intervals = [(1.1, 1.4), (0.5, 0.9), (0.97, 1.04), (0.8, 1.3)]
    assert [speed.speed_verdict(*ends) for ends in intervals] == ["slower", "faster", "same", "inconclusive"]


def test_a_run_with_another_home_and_cache_waits_its_turn(tmp_path):
    code = """
import logging
from bitwatch.probes.runtimes.host_lock import host_lock
logging.basicConfig(level='INFO')
with host_lock(): print('timing')"""
    elsewhere = dict.fromkeys(("BITWATCH_HOME", "BITWATCH_CACHE", "TMPDIR", "HOME"), str(tmp_path))
    with timing.host_lock():
        other = subprocess.Popen([sys.executable, "-c", code], env=elsewhere, stdout=-1, stderr=-1, text=True)
        assert "waiting for another run" in other.stderr.readline()
        assert other.poll() is None
    assert other.communicate()[0] == "timing\n"
