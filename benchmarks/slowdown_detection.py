"""Replays series night by night, for `find_slowdown`, Apache Otava and asv. Exits 1 if a target is missed."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from packaging.version import Version

from bitwatch.probes.errors import Unavailable
from bitwatch.probes.runtimes.environments import Environment
from bitwatch.tracking.slowdown.detector import find_slowdown

Floats = NDArray[np.float64]
Noise = Callable[[Generator, int], Floats]
"""Logarithms of the times of so many nights."""
Detector = Callable[[list[float]], int | None]
"""The index of the step up that holds on the last night."""

HERE = Path(__file__).resolve().parent
PEERS = Environment("apache-otava", Version("0.8.0"), companions=("asv==0.6.6",))
PEER_NAMES = {"otava": "Apache Otava 0.8.0", "asv": "asv 0.6.6"}
THROUGHPUTS = {"tigerbeetle"}

NIGHTS = 120
FIRST_NIGHT = 8
"""Replay starts here, and earlier nights do not count as series-nights."""
PATIENCE = 14
NEAR = 5
"""A step counts as found only if its index is within so many nights of the truth."""

MOST_FALSE_ALERTS = 2
LEAST_FOUND = {1.05: 0.60, 1.10: 0.95}
MOST_DELAY = 3
MOST_CALL_MS = 2


def correlated(random: Generator, nights: int, correlation: float, deviation: float) -> Floats:
    logs = random.normal(0, deviation, nights)
    for night in range(1, nights):
        logs[night] = correlation * logs[night - 1] + np.sqrt(1 - correlation**2) * logs[night]
    return logs


def normal(deviation: float) -> Noise:
    return lambda random, nights: random.normal(0, deviation, nights)


def sometimes_slower(deviation: float, share: float, least: float, most: float) -> Noise:
    return lambda random, nights: (
        random.normal(0, deviation, nights)
        + np.log1p((random.random(nights) < share) * random.uniform(least, most, nights))
    )


def weekly(days: int, slower: float) -> Noise:
    return lambda random, nights: (
        random.normal(0, 0.02, nights) + np.log1p(slower) * ((np.arange(nights) + random.integers(7)) % 7 < days)
    )


def changing(first: float, then: float) -> Noise:
    return lambda random, nights: random.normal(0, np.where(np.arange(nights) < random.integers(20, 80), first, then))


TARGET_NOISE: dict[str, Noise] = {
    "Lognormal, 2.5%": normal(0.025),
    "The same, 4% of nights +15 to 60%": sometimes_slower(0.025, 0.04, 0.15, 0.60),
    "2%, a quarter of nights +8%": sometimes_slower(0.02, 0.25, 0.08, 0.08),
    "2.5%, AR(1) at 0.6": lambda random, nights: correlated(random, nights, 0.6, 0.025),
}
# A star: this kind or a close relative had a part in choosing the detector's constants. The others had none.
OTHER_NOISE: dict[str, Noise] = {
    "Lognormal, 0.5%": normal(0.005),
    "Lognormal, 5%": normal(0.05),
    "Lognormal, 10% *": normal(0.10),
    "Student's t with 2 degrees, scale 1.5% *": lambda random, nights: 0.015 * random.standard_t(2, nights),
    "Exponential, mean 3%": lambda random, nights: random.exponential(0.03, nights),
    "1%, 10% of nights +10 to 200%": sometimes_slower(0.01, 0.10, 0.10, 2.0),
    "1%, half the nights +15% *": sometimes_slower(0.01, 0.5, 0.15, 0.15),
    "2%, two days a week +10%": weekly(2, 0.10),
    "2%, five days a week +6%": weekly(5, 0.06),
    "2.5%, AR(1) at 0.3": lambda random, nights: correlated(random, nights, 0.3, 0.025),
    "2.5%, AR(1) at 0.85": lambda random, nights: correlated(random, nights, 0.85, 0.025),
    "1% that becomes 5% *": changing(0.01, 0.05),
    "5% that becomes 1%": changing(0.05, 0.01),
}


@dataclass(frozen=True)
class Trial:
    quiet_series: int
    step_series: int
    """For each size of step."""
    history: tuple[int, int] = (30, 60)
    """The least and most nights before a step."""
    nights: int = NIGHTS
    """Of a series with no step. A detector is given only the latest `NIGHTS`."""


FULL, PEER_SIZED, OTHER = Trial(100, 300), Trial(6, 25), Trial(25, 100)
SHORT_HISTORY, MOVING_WINDOW = Trial(100, 200, history=(10, 15), nights=20), Trial(10, 25, (130, 160), nights=360)


@dataclass(frozen=True)
class Score:
    false_alerts: int
    quiet_nights: int
    delays: dict[float, list[int | None]]
    """For each size of step, the slow nights that each series took, with None for a miss."""

    @property
    def false_alert_rate(self) -> float:
        return 1000 * self.false_alerts / self.quiet_nights

    def found(self, step: float) -> float:
        return statistics.fmean(delay is not None for delay in self.delays[step])

    def median_delay(self, step: float) -> float:
        return statistics.median([delay for delay in self.delays[step] if delay is not None] or [float("nan")])

    def cells(self) -> list[str]:
        steps = [f"{self.found(step):.0%}, {self.median_delay(step):g}" for step in LEAST_FOUND]
        return [f"{self.false_alert_rate:.2f}", *steps]


def pooled(scores: Sequence[Score]) -> Score:
    delays = {step: [delay for score in scores for delay in score.delays[step]] for step in LEAST_FOUND}
    return Score(sum(score.false_alerts for score in scores), sum(score.quiet_nights for score in scores), delays)


def bitwatch(times: list[float]) -> int | None:
    slowdown = find_slowdown(times)
    return None if slowdown is None else slowdown.index


@contextmanager
def peer(name: str) -> Iterator[Detector]:
    command = [str(PEERS.python), "-I", str(HERE / "slowdown_peers.py"), name]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables) as process:

        def ask(times: list[float]) -> int | None:
            assert process.stdin and process.stdout
            print(json.dumps(times), file=process.stdin, flush=True)
            answer = process.stdout.readline() or sys.exit(f"{PEER_NAMES[name]} stopped with the error above.")
            index: int | None = json.loads(answer)
            return index

        yield ask


def replay(detect: Detector, times: list[float], first: int) -> Iterator[int | None]:
    """The step's index on each night, from the one that makes `first` nights."""
    for nights in range(first, len(times) + 1):
        dropped = max(0, nights - NIGHTS)
        index = detect(times[dropped:nights])
        yield None if index is None else dropped + index


def alerts(indexes: Iterable[int | None]) -> list[int]:
    return [index for earlier, index in pairwise([None, *indexes]) if earlier is None and index is not None]


def measure(detect: Detector, name: str, noise: Noise, trial: Trial, seed: int) -> Score:
    def generators(step: float, count: int) -> list[Generator]:
        # One for each series, so that a smaller trial gets the first series of a larger one.
        key = zlib.crc32(f"{name} {step}".encode())
        return [np.random.default_rng([seed, key, number]) for number in range(count)]

    def delay(random: Generator, step: float) -> int | None:
        onset = int(random.integers(*trial.history, endpoint=True))
        times = np.exp(noise(random, onset + PATIENCE))
        times[onset:] *= step
        indexes = enumerate(replay(detect, times.tolist(), onset + 1), start=1)
        return next((nights for nights, index in indexes if index is not None and abs(index - onset) <= NEAR), None)

    quiet = [np.exp(noise(random, trial.nights)).tolist() for random in generators(1, trial.quiet_series)]
    return Score(
        sum(len(alerts(replay(detect, times, FIRST_NIGHT))) for times in quiet),
        trial.quiet_series * (trial.nights - FIRST_NIGHT + 1),
        {step: [delay(random, step) for random in generators(step, trial.step_series)] for step in LEAST_FOUND},
    )


def on_target_noise(detect: Detector, trial: Trial, seed: int) -> list[Score]:
    return [measure(detect, name, noise, trial, seed) for name, noise in TARGET_NOISE.items()]


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def print_scores(title: str, subject: str, scores: Iterable[tuple[str, Score]]) -> None:
    header = [subject, "False alerts", "5% step", "10% step"]
    print_table(title, header, ([name, *score.cells()] for name, score in scores))


def sizes(trial: Trial) -> str:
    return f"{trial.quiet_series} series with no step and {trial.step_series} for each step, of each kind"


def report_other_noise(seed: int) -> None:
    scores = [(name, measure(bitwatch, name, noise, OTHER, seed)) for name, noise in OTHER_NOISE.items()]
    print_scores(f"bitwatch on other noise: {sizes(OTHER)}.", "Noise", scores)
    trials = {"A step after 10 to 15 nights": SHORT_HISTORY, f"A moving window of {NIGHTS} nights": MOVING_WINDOW}
    scores = [(name, pooled(on_target_noise(bitwatch, trial, seed))) for name, trial in trials.items()]
    print_scores("bitwatch on other histories, over the first four kinds of noise.", "History", scores)


def report_peers(detectors: dict[str, Detector], seed: int) -> None:
    def row(name: str) -> list[str]:
        scores = on_target_noise(detectors[name], PEER_SIZED, seed)
        return [name, " / ".join(f"{score.false_alert_rate:.1f}" for score in scores), *pooled(scores).cells()]

    title = f"The peers take longer, so all three get only the first {sizes(PEER_SIZED)}."
    print_table(title, ["Detector", "False alerts by kind", "Mean", "5% step", "10% step"], map(row, detectors))


def report_real_series(detectors: dict[str, Detector], folder: Path) -> None:
    def row(path: Path) -> list[str]:
        series = json.loads(path.read_text())
        times = [1 / value if series["name"] in THROUGHPUTS else value for value in series["values"]]
        changes = [
            f"{at} ({statistics.median(times[at : at + 10]) / statistics.median(times[at - 10 : at]) - 1:+.1%})"
            for at in series["change_points"]
        ]
        raised = [alerts(replay(detect, times, FIRST_NIGHT)) for detect in detectors.values()]
        raised.append(alerts(bitwatch(times[:nights]) for nights in range(FIRST_NIGHT, len(times) + 1)))
        listed = [
            f"{len(indexes)}: {', '.join(map(str, sorted(set(indexes))))}" if indexes else "0" for indexes in raised
        ]
        return [series["name"], str(len(times)), ", ".join(changes) or "none", *listed]

    if paths := sorted(folder.glob("*.json")):
        title = f"Real series, in a moving window of {NIGHTS} values: the number of alerts, and their indexes."
        header = ["Series", "Values", "Its project's change points", *detectors, "bitwatch, whole history"]
        print_table(title, header, map(row, paths))
    else:
        print(f"\nReal series skipped: {folder} has none. They belong to other projects and do not come with this one.")


def call_milliseconds(nights: int, steps: int, seed: int) -> float:
    random = np.random.default_rng(seed)
    levels = 1.2 ** (np.arange(nights) * (steps + 1) // nights)
    costs = []
    for _ in range(50 if nights == NIGHTS else 5):
        times = (levels * random.lognormal(0, 0.025, nights)).tolist()
        started = time.thread_time()
        find_slowdown(times)
        costs.append(1000 * (time.thread_time() - started))
    return statistics.median(costs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=Path, default=HERE.parent.parent / "shared" / "data" / "series")
    parser.add_argument("--seed", type=int, default=1000, help="the default had no part in choosing the constants")
    options = parser.parse_args()
    try:
        PEERS.ensure()
    except Unavailable as error:
        sys.exit(f"The peers cannot be installed. {error}")

    print("False alerts are per 1,000 series-nights. A step shows the share found, and the median slow nights it took.")
    scores = on_target_noise(bitwatch, FULL, options.seed)
    total = pooled(scores)
    print_scores(f"bitwatch: {sizes(FULL)}.", "Noise", [*zip(TARGET_NOISE, scores, strict=True), ("All four", total)])
    report_other_noise(options.seed)
    with peer("otava") as otava, peer("asv") as asv:
        detectors = {"bitwatch": bitwatch, PEER_NAMES["otava"]: otava, PEER_NAMES["asv"]: asv}
        report_peers(detectors, options.seed)
        report_real_series(detectors, options.series)
    cases = [(NIGHTS, 0), (NIGHTS, 1), (NIGHTS, 2), (10_000, 0), (10_000, 100)]
    costs = {case: call_milliseconds(*case, options.seed) for case in cases}
    rows = ([f"{nights:,}", str(steps), f"{cost:.1f} ms"] for (nights, steps), cost in costs.items())
    print_table("The median CPU time of a call.", ["Values", "Steps", "Time"], rows)

    targets = {
        f"At most {MOST_FALSE_ALERTS} false alerts": total.false_alert_rate <= MOST_FALSE_ALERTS,
        **{
            f"{least:.0%} of {step - 1:.0%} steps found": total.found(step) >= least
            for step, least in LEAST_FOUND.items()
        },
        f"A median delay of at most {MOST_DELAY} nights for 10% steps": total.median_delay(1.10) <= MOST_DELAY,
        f"At most {MOST_CALL_MS} ms for {NIGHTS} values with no step": costs[NIGHTS, 0] <= MOST_CALL_MS,
    }
    print_table("Targets.", ["Target", "Result"], ([name, "met" if met else "MISSED"] for name, met in targets.items()))
    return int(not all(targets.values()))


if __name__ == "__main__":
    sys.exit(main())
