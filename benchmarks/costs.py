"""What a command costs, and the floor of hashing its files."""

import hashlib
import os
import resource
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

# Lines of /proc/PID/smaps_rollup: all pages, with those that processes share counted once; and those of no file.
SHARED_ONCE, NOT_MAPPED = "Pss", "Anonymous"


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    peak_bytes: int
    output: str


def run(command: Sequence[object], folder: Path, watch_memory: str | None = None) -> Cost:
    """The CPU time of the command and of all that it started. `watch_memory` is SHARED_ONCE or NOT_MAPPED."""
    before, peak = resource.getrusage(resource.RUSAGE_CHILDREN), 0
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(
            list(map(str, command)), cwd=folder, env=variables, stdout=output, stderr=subprocess.DEVNULL
        ) as process:
            while watch_memory and process.poll() is None:
                peak = max(peak, tree_memory(process.pid, watch_memory))
                time.sleep(0.01)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        output.seek(0)
        return Cost(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak, output.read())


def tree_memory(pid: int, measure: str) -> int:
    try:
        own = Path(f"/proc/{pid}/smaps_rollup").read_text().partition(f"\n{measure}:")[2].split()[0]
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except (OSError, IndexError):
        return 0
    return 1024 * int(own) + sum(tree_memory(int(child), measure) for child in children)


def hashing_seconds(paths: Iterable[Path]) -> float:
    start = time.process_time()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")
    return time.process_time() - start
