"""Slowdown alerts as users get them, from a series' ratio and its own time together. Exits 1 if a target is missed."""

import statistics
import sys
import zlib
from collections.abc import Iterator

import numpy as np
from slowdown_detection import FIRST_NIGHT, NIGHTS, PATIENCE, TARGET_NOISE, Floats, Noise, print_table

from bitwatch import Result, Status
from bitwatch.tracking.alerts.events import Standing
from bitwatch.tracking.alerts.lifecycle import Judge
from bitwatch.tracking.alerts.memory import SuiteMemory
from bitwatch.tracking.store.records import Night

SEED = 3000
"""It had no part in choosing the constants."""
QUIET_SERIES, STEP_SERIES = 100, 100
MOST_FALSE_ALERTS, LEAST_FOUND = 1, 0.99
# Each with the size of the step in the candidate's time, and in the ratio.
STEPS = {"10%, the candidate": (1.1, 1.1), "10%, both sides": (1.1, 1.0), "5%, the candidate": (1.05, 1.05)}


def alerted_nights(times: Floats, ratios: Floats) -> Iterator[int]:
    judge = Judge(Standing(), SuiteMemory())
    for number, (ms, ratio) in enumerate(zip(times.tolist(), ratios.tolist(), strict=True)):
        timings = {"latency_ms": ms, "latency_ratio": ratio}
        result = Result(probe="p", family="ort", cell="c", status=Status.IDENTICAL, reason="", timings=timings)
        events = judge.judge(Night(suite="s", label=str(number)), result)
        yield from (number for event in events if event.event in ("opened", "worsened"))


def measure(name: str, noise: Noise) -> tuple[float, dict[str, list[int | None]]]:
    """The two figures have noise of their own, which gives the most chances of a false alert."""
    random = np.random.default_rng([SEED, zlib.crc32(name.encode())])

    def series(nights: int) -> list[Floats]:
        return [np.exp(noise(random, nights)) for _ in range(2)]

    def delay(steps: tuple[float, float]) -> int | None:
        onset = int(random.integers(30, 60, endpoint=True))
        figures = series(onset + PATIENCE)
        for figure, step in zip(figures, steps, strict=True):
            figure[onset:] *= step
        return next((night - onset + 1 for night in alerted_nights(*figures) if night >= onset), None)

    false_alerts = sum(len(list(alerted_nights(*series(NIGHTS)))) for _ in range(QUIET_SERIES))
    rate = 1000 * false_alerts / (QUIET_SERIES * (NIGHTS - FIRST_NIGHT + 1))
    return rate, {kind: [delay(steps) for _ in range(STEP_SERIES)] for kind, steps in STEPS.items()}


def share_found(delays: list[int | None]) -> float:
    return statistics.fmean(each is not None for each in delays)


def main() -> int:
    scores = {name: measure(name, noise) for name, noise in TARGET_NOISE.items()}
    rate = statistics.fmean(own for own, _ in scores.values())
    pooled = {kind: [each for _, delays in scores.values() for each in delays[kind]] for kind in STEPS}
    rows = [
        [
            name,
            f"{own:.2f}",
            *(f"{share_found(each):.1%}, {statistics.median(filter(None, each)):g}" for each in delays.values()),
        ]
        for name, (own, delays) in (scores | {"All four": (rate, pooled)}).items()
    ]
    title = "False alerts are per 1,000 series-nights. A step shows the share alerted, and the median nights it took."
    print_table(title, ["Noise", "False alerts", *STEPS], rows)
    missed = [kind for kind, (step, _) in STEPS.items() if step >= 1.1 and share_found(pooled[kind]) < LEAST_FOUND]
    return int(rate >= MOST_FALSE_ALERTS or bool(missed))


if __name__ == "__main__":
    sys.exit(main())
