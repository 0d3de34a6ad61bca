"""What `find_slowdown` reports, night by night. benchmarks/slowdown_detection.py measures the rates on more series."""

import json
import math
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pytest

from bitwatch.probes.errors import UserError
from bitwatch.tracking.slowdown.detector import Slowdown, find_slowdown

from support import ROOT

REAL_SERIES = ROOT.parent / "shared" / "data" / "series"


def series(*stretches, noise=0.0, seed=0):
    """Each stretch is a level and its number of nights."""
    levels = np.repeat(*zip(*stretches, strict=True))
    return (levels * np.random.default_rng(seed).lognormal(0, noise, len(levels))).tolist()


def indexes(times, first=1):
    """The step's index, or None, on each night from the one that makes `first` nights."""
    return [(step := find_slowdown(times[:nights])) and step.index for nights in range(first, len(times) + 1)]


def alerts(times):
    return [index for earlier, index in pairwise(indexes(times)) if earlier is None and index is not None]


def lognormal(random, nights):
    return random.lognormal(0, 0.025, nights)


def with_outliers(random, nights):
    return lognormal(random, nights) * (1 + (random.random(nights) < 0.04) * random.uniform(0.15, 0.6, nights))


def two_modes(random, nights):
    return random.lognormal(0, 0.02, nights) * np.where(random.random(nights) < 0.25, 1.08, 1)


def correlated(random, nights):
    return np.exp(np.convolve(random.normal(0, 0.02, nights + 29), 0.6 ** np.arange(30), "valid"))


NOISES = [lognormal, with_outliers, two_modes, correlated]


@pytest.mark.slow
def test_false_alerts_are_rare():
    random = np.random.default_rng(0)
    quiet = [noise(random, 100).tolist() for noise in NOISES for _ in range(10)]
    assert sum(len(alerts(times)) for times in quiet) <= 2 * len(quiet) * 100 / 1000


@pytest.mark.slow
@pytest.mark.parametrize(("step", "least_found", "most_delay"), [(1.10, 0.95, 3), (1.05, 0.60, 8)])
def test_steps_are_found_soon(step, least_found, most_delay):
    random, delays = np.random.default_rng(1), []
    for noise in NOISES * 30:
        times = (noise(random, 64) * np.repeat([1, step], [50, 14])).tolist()
        seen = (
            nights - 50 for nights in range(51, 65) if (s := find_slowdown(times[:nights])) and abs(s.index - 50) < 6
        )
        delays.append(next(seen, None))
    found = [delay for delay in delays if delay]
    assert len(found) >= least_found * len(delays)
    assert np.median(found) <= most_delay


@pytest.mark.parametrize("seed", range(5))
def test_a_gross_step_needs_little_history_and_three_nights(seed):
    assert indexes(series((1, 5), (2, 3), noise=0.02, seed=seed)) == [None] * 7 + [5]


@pytest.mark.slow
def test_a_step_holds_with_one_index_for_as_long_as_the_series_is_slow():
    times = series((10, 40), (11.5, 170), noise=0.025)
    assert set(indexes(times, first=43)) == {40}
    step = find_slowdown(times)
    assert (step.before, step.after, step.ratio) == pytest.approx((10, 11.5, 1.15), rel=0.015)


def test_a_step_is_not_forgotten_in_a_long_series():
    assert find_slowdown(series((1, 300), (1.2, 9700), noise=0.01)).index == 300


@pytest.mark.parametrize("slow_nights", [3, 6, 30, 90])
def test_a_step_ends_when_the_series_is_back(slow_nights):
    times = series((1, 30), (1.3, slow_nights), (1, 25), noise=0.015)
    seen = indexes(times, first=30 + slow_nights)
    assert seen[:3] == [30] * 3
    assert set(seen[4:]) == {None}


@pytest.mark.parametrize(
    ("stretches", "index", "before", "after"),
    [
        pytest.param([(1, 30), (1.2, 20), (1.4, 5)], 50, 1.2, 1.4, id="a second step"),
        pytest.param([(1, 30), (1.2, 4), (1.6, 4)], 34, 1.2, 1.6, id="a second step at once"),
        pytest.param([(1, 30), (1.2, 20), (1.4, 20), (1.2, 10)], 30, 1, 1.2, id="a second step undone"),
        pytest.param([(1, 30), (1.5, 20), (1.2, 10)], 30, 1, 1.2, id="partly undone"),
        pytest.param([(1, 30), (1.2, 20), (1, 20), (1.2, 5)], 70, 1, 1.2, id="slow again"),
        pytest.param([(1, 30), (0.7, 20), (1, 5)], 50, 0.7, 1, id="a speed-up lost"),
        pytest.param([(1, 30), (1.2, 20), (0.9, 2)], 30, 1, 1.2, id="two fast nights"),
        pytest.param([(5, 2), (1, 20), (1.2, 5)], 22, 1, 1.2, id="a cold start"),
    ],
)
def test_the_latest_step_that_holds(stretches, index, before, after):
    step = find_slowdown(series(*stretches, noise=0.01))
    assert step.index == index
    assert (step.before, step.after, step.ratio) == pytest.approx((before, after, after / before), rel=0.02)


@pytest.mark.parametrize(
    "stretches",
    [
        pytest.param([(1, 30), (0.7, 30)], id="a speed-up"),
        pytest.param([(1, 30), (0.7, 4), (1, 20)], id="a short dip"),
        pytest.param([(1, 30), (100, 1), (1, 10)], id="one outlier"),
        pytest.param([(1, 30), (1.15, 2), (1, 10)], id="two mild outliers"),
        pytest.param([(1, 5), (100, 2), (1, 20)], id="two early outliers"),
        pytest.param([(1, 5), (1.1, 2)] * 8, id="slow weekends"),
        pytest.param([(1, 30), (1.015, 40)], id="too small to matter"),
    ],
)
@pytest.mark.parametrize("noise", [0, 0.005])
def test_what_is_no_slowdown_on_any_night(stretches, noise):
    assert set(indexes(series(*stretches, noise=noise))) == {None}


def test_drift_is_reported_once_it_adds_up():
    times = np.array(series((1, 150), noise=0.01)) * 1.0006 ** np.arange(150)
    assert find_slowdown(times[:30]) is None
    assert 1.02 < find_slowdown(times).ratio < 1.0006**150
    assert find_slowdown(times[::-1]) is None


def test_a_coarse_clock():
    ticks = np.round(series((10.3, 80), (12.3, 5), noise=0.025)).tolist()
    assert set(ticks[:80]) == {10, 11}
    assert alerts(ticks) == [80]


@pytest.mark.parametrize("values", [[], [1], [1, 2], [1, 1, 1, 9, 9, 9], [3] * 200, [None] * 20, [math.nan] * 20])
def test_empty_short_and_constant_series(values):
    assert find_slowdown(values) is None


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_the_unit_does_not_matter(scale):
    times = np.array(series((1, 30), (1.1, 10), noise=0.02))
    plain, scaled = find_slowdown(times), find_slowdown(times * scale)
    assert scaled.index == plain.index == 30
    assert (scaled.ratio, scaled.before / scale) == pytest.approx((plain.ratio, plain.before))


@pytest.mark.parametrize(
    "container", [list, tuple, iter, np.array, np.float32, lambda times: (Decimal(time) for time in times)]
)
def test_any_sequence_of_numbers(container):
    assert find_slowdown(container([10] * 10 + [15] * 3)) == Slowdown(index=10, ratio=1.5, before=10, after=15)


def test_nights_that_were_not_timed_keep_their_places():
    times = [None, *[1.0] * 10, math.nan, None, 2.0, None, 2.0, 2.0, math.nan]
    assert find_slowdown(times) == Slowdown(index=13, ratio=2, before=1, after=2)
    assert find_slowdown(times[:-2]) is None


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (0, "zero"),
        (-2.5, "negative"),
        (math.inf, "infinite"),
        (-math.inf, "infinite"),
        (10**400, "infinite"),
        *[(entry, "not a number") for entry in ("1.5", True, 1j, [1.0])],
    ],
    ids=lambda value: repr(value)[:16],
)
def test_a_bad_value_is_named(entry, cause):
    with pytest.raises(UserError, match=rf"values\[2\] is {cause}"):
        find_slowdown([1.0, None, entry])


@pytest.mark.parametrize("values", [None, 1.5, "123", b"123", {1.0, 2.0}, {1: 2.0}])
def test_what_is_no_sequence_is_refused(values):
    with pytest.raises(UserError, match=f"sequence of times.*not {type(values).__name__}"):
        find_slowdown(values)


def real_series(name):
    path = REAL_SERIES / f"{name}.json"
    if not path.exists():
        pytest.skip(f"{path} is absent: the series belongs to another project")
    return json.loads(path.read_text())["values"]


def test_tigerbeetle_lost_throughput_and_won_it_back():
    times = [1 / throughput for throughput in real_series("tigerbeetle")]
    assert indexes(times[:70]) == [None] * 17 + [15] * 53  # the drop at 10 lasted one night
    assert find_slowdown(times[:80]) is None


@pytest.mark.slow
def test_mozilla_series_with_two_modes_has_no_step():
    assert alerts(real_series("mozilla_runs5")) == []


def test_mozilla_series_that_grew_and_shrank():
    values = real_series("mozilla_tp5rss")
    assert find_slowdown(values[:1178]).index == 1167
    assert find_slowdown(values) is None
