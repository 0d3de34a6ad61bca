"""CPU time and memory of tensor comparison, against np.array_equal and Polygraphy in the same run.

Exits 1 if a target is missed. It needs about 6 GB of memory, most of it for Polygraphy.
"""

import argparse
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from polygraphy.comparator import IterationResult, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

from bitwatch import compare_tensors

MAX_EXTRA_MB = 64


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def extra_megabytes(work: Callable[[], object]) -> float:
    """The peak of what `work` allocates. numpy reports its buffers to tracemalloc."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def cases(baseline: np.ndarray) -> Iterator[tuple[str, np.ndarray, int]]:
    """Each case's name, candidate and target ratio."""
    random = np.random.default_rng(1)
    yield "identical", baseline.copy(), 2
    steps = random.integers(1, 13, baseline.size, dtype=np.uint32)
    yield "all differ by 1 to 12 ULP", (baseline.view(np.uint32) + steps).view(np.float32), 15
    # The slowest path: signs flip, every histogram bin fills, and relative errors need the full tolerance test.
    noise = random.standard_normal(baseline.size, np.float32) * np.float32(3e-6)
    yield "all differ, rounding noise", np.nextafter(baseline + noise, np.copysign(np.float32(9), noise)), 15
    yield "all differ, unrelated values", random.standard_normal(baseline.size, np.float32), 15


def polygraphy(baseline: np.ndarray, candidate: np.ndarray) -> object:
    return SimpleCompareFunc()(IterationResult({"y": baseline}), IterationResult({"y": candidate}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=128_000_000)
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument("--skip-polygraphy", action="store_true", help="it takes most of the time")
    arguments = parser.parse_args()
    G_LOGGER.module_severity = G_LOGGER.CRITICAL

    baseline = np.random.default_rng(0).standard_normal(arguments.elements, np.float32)
    print(f"{baseline.size:,} float32 elements; least CPU time of {arguments.repeats} runs (Polygraphy: 1)\n")
    print("| Case | array_equal | bitwatch | Ratio | Target | Extra memory | Polygraphy |")
    print("|---|---|---|---|---|---|---|")
    missed = False
    for name, candidate, target in cases(baseline):
        floor = partial(np.array_equal, baseline.view(np.uint32), candidate.view(np.uint32))
        ours, peer = partial(compare_tensors, baseline, candidate), partial(polygraphy, baseline, candidate)
        rounds = [(cpu_seconds(floor), cpu_seconds(ours)) for _ in range(arguments.repeats)]
        floor_time, our_time = map(min, zip(*rounds, strict=True))
        memory = extra_megabytes(ours)
        missed |= our_time > target * floor_time or memory >= MAX_EXTRA_MB
        peer_ratio = "not run" if arguments.skip_polygraphy else f"{cpu_seconds(peer) / floor_time:.0f}x"
        print(
            f"| {name} | {floor_time:.3f} s | {our_time:.3f} s | {our_time / floor_time:.1f}x | {target}x "
            f"| {memory:.1f} MB | {peer_ratio} |",
            flush=True,
        )
    print("\nA target was missed." if missed else "\nEvery target was met.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
