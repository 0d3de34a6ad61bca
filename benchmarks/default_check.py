"""CPU time of checking all-MiniLM-L6-v2 with no inputs, against the release that ran one case and no later calls.

That release is built from this repository's history. Exits 1 if the target is missed.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bitwatch.probes.files.location import download_from_hub

from costs import run

EARLIER = "00be1ab"
MODEL = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
SIDES = ("--baseline", "1.20.1", "--candidate", "1.32.0")
REPEATS = 5
MOST_RATIO = 2


def earlier_release(folder: Path) -> Path:
    """Its four top-level folders go inside its package, as they do in its wheel."""
    repository = Path(__file__).parents[1]
    archive = subprocess.run(["git", "-C", repository, "archive", EARLIER], capture_output=True, check=True).stdout
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    for name in ("dashboards", "flows", "probes", "tracking"):
        (folder / name).rename(folder / "bitwatch" / name)
    return folder


def main() -> int:
    missed, model = False, download_from_hub(MODEL, findings=[])
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["BITWATCH_HOME"] = str(Path(scratch, "home"))
        folders = earlier_release(Path(scratch, "earlier")), Path(scratch)  # `-m` looks in the working folder first
        for label, options in (("With default settings", []), ("With --no-timing", ["--no-timing"])):
            command = [sys.executable, "-m", "bitwatch", "ort", model, *SIDES, *options]
            costs = [[run(command, folder) for folder in folders] for _ in range(REPEATS + 1)][1:]
            if "cases" in costs[0][0].output or "cases: close" not in costs[0][1].output:
                print(f"The two did not run as meant:\n{costs[0][0].output}\n{costs[0][1].output}")
                return 1
            then, now = (statistics.median(cost.cpu_seconds for cost in side) for side in zip(*costs, strict=True))
            print(f"{label}: {now:.1f} CPU s against {then:.1f}, {now / then:.2f} times (target {MOST_RATIO})")
            missed |= now > MOST_RATIO * then
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
