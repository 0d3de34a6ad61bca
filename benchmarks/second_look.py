"""CPU time of the second look, against that of the check which it follows.

The check alone is the same command with a tolerance of its own, which no second look may overrule. Exits 1 if the
target is missed, or if a model needed no second look.
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from costs import Cost, run

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from zoo.models import MODELS

NAMES = ("minilm-int8", "minilm-qdq", "minilm-int4-level4", "minilm-float16", "smollm2-genai-int4")
BASELINE, CANDIDATE = "1.19.2", "1.32.0"
TEXT = (
    "A last bit that changes before a quantiser may become a whole step after it, and the next layer makes more. " * 6
)
REPEATS = 3
MOST_RATIO = 3


def check(model: Path, folder: Path, *more: str) -> Cost:
    sides = ["--baseline", BASELINE, "--candidate", CANDIDATE]
    command = [sys.executable, "-m", "bitwatch", "ort", model, *sides, "--inputs", "text.txt", "--no-timing", "--json"]
    return run([*command, *more], folder)


def main() -> int:
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["BITWATCH_HOME"] = str(folder / "home")
        (folder / "text.txt").write_text(TEXT)
        for name in sys.argv[1:] or NAMES:
            model = MODELS[name].path
            [result] = json.loads(check(model, folder).output)["results"]  # installs both releases
            if not any(finding["kind"] == "rounding" for finding in result["findings"]):
                print(f"{name}: no second look excused it, so there is nothing to measure. {result['reason']}")
                missed = True
                continue
            pairs = [(check(model, folder, "--atol", "1e-9"), check(model, folder)) for _ in range(REPEATS)]
            alone, both = (statistics.median(cost.cpu_seconds for cost in costs) for costs in zip(*pairs, strict=True))
            ratio = (both - alone) / alone
            print(f"{name}: check {alone:.1f} CPU s, second look {both - alone:.1f}: {ratio:.2f} (target {MOST_RATIO})")
            missed |= ratio > MOST_RATIO
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
