"""The side of slowdown_detection.py that runs in the peers' environment, where bitwatch is not installed.

Reads one series a line, as JSON, and answers each with the index of the step up that holds on its last night, or null.
"""

import json
import sys

from asv.step_detect import detect_regressions, detect_steps
from otava.analysis import compute_change_points

LEAST_STEP = 0.03
"""The same as bitwatch's. Every other setting is the peer's default."""


def otava(times: list[float]) -> int | None:
    """Otava lists changes both ways, so take the latest rise that the series is still above."""
    changes, _ = compute_change_points(times, min_magnitude=LEAST_STEP)
    for change in reversed(changes):
        if min(change.stats.mean_2, changes[-1].stats.mean_2) > change.stats.mean_1 * (1 + LEAST_STEP):
            return int(change.index)
    return None


def asv(times: list[float]) -> int | None:
    _, _, regressions = detect_regressions(detect_steps(times), threshold=LEAST_STEP)
    return max(first_slow for _, first_slow, _, _ in regressions) if regressions else None


if __name__ == "__main__":
    detect = {"otava": otava, "asv": asv}[sys.argv[1]]
    for line in sys.stdin:
        print(json.dumps(detect(json.loads(line))), flush=True)
