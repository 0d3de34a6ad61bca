"""CPU time and memory of `bitwatch pte diff` on two real 400 MB exports, against hashing both and against `diff_pte`.

Exits 1 if a target is missed. It needs about 5 GB of memory, and 2 GB of temporary space.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bitwatch.probes.pte.spec import EXECUTORCH

from costs import NOT_MAPPED, hashing_seconds, run

MOST_CPU_RATIO = 2
MOST_MEGABYTES = 100
REPEATS = 7

EXPORT = """
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

def save(name, model, partitioners):
    exported = torch.export.export(model, (torch.ones(1, 1024),))
    with open(name, "wb") as file:
        to_edge_transform_and_lower(exported, partitioner=partitioners).to_executorch().write_to_file(file)

def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(layer for _ in range(96) for layer in (torch.nn.Linear(1024, 1024), torch.nn.Tanh())))

save("portable.pte", network(0), [])
save("xnnpack.pte", network(0), [XnnpackPartitioner()])
save("retrained.pte", network(1), [XnnpackPartitioner()])
"""


def with_one_bit_flipped(path: Path) -> Path:
    """The lowest bit of a weight, since constants are aligned and fill all but the start of the file."""
    changed = Path(shutil.copy(path, path.with_stem(f"{path.stem}-changed")))
    with changed.open("r+b") as file:
        file.seek(place := 200 << 20)
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ 1]))
    return changed


def main() -> int:
    python, missed = EXECUTORCH.runtime(EXECUTORCH.side(EXECUTORCH.usual), Path()).command, False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([*python, "-c", EXPORT], cwd=folder, check=True, stderr=subprocess.DEVNULL)
        portable, xnnpack, retrained = (folder / f"{stem}.pte" for stem in ("portable", "xnnpack", "retrained"))
        print(
            f"{xnnpack.stat().st_size / 1e6:.0f} MB a file; least CPU time of {REPEATS} runs, and of one for diff_pte\n"
        )
        print("| Case | SHA-256 of both | bitwatch | Ratio | Memory | `diff_pte` | Its memory |\n" + "|---" * 7 + "|")
        for case, files, changes in (
            ("XNNPACK, the same", [xnnpack, xnnpack], 0),
            ("XNNPACK, one ULP", [xnnpack, with_one_bit_flipped(xnnpack)], 1),
            ("Portable, one ULP", [portable, with_one_bit_flipped(portable)], 1),
            ("XNNPACK, every weight changed", [xnnpack, retrained], 192),
        ):
            command = [sys.executable, "-m", "bitwatch", "pte", "diff", *files, "--json"]
            watched = run(command, folder, NOT_MAPPED)
            if (found := len(json.loads(watched.output)["results"][0]["details"]["changes"])) != changes:
                sys.exit(f"{case}: {found} changes were found, and there are {changes}.")
            rounds = [(hashing_seconds(files), run(command, folder).cpu_seconds) for _ in range(REPEATS)]
            floor, ours = map(min, zip(*rounds, strict=True))
            peer = run([*python, "-m", "executorch.devtools.pte_tool.diff_pte", *files], folder, NOT_MAPPED)
            if not peer.output:
                sys.exit(f"{case}: diff_pte failed.")
            # Measuring the ULPs of every weight is work that hashing does not do, so that case is only reported.
            missed |= ours > MOST_CPU_RATIO * floor and retrained not in files
            missed |= watched.peak_bytes > 1e6 * MOST_MEGABYTES
            print(
                f"| {case} | {floor:.2f} s | {ours:.2f} s | {ours / floor:.2f}x | {watched.peak_bytes / 1e6:.0f} MB "
                f"| {peer.cpu_seconds:.1f} s | {peer.peak_bytes / 1e6:,.0f} MB |",
                flush=True,
            )
    print("\nA target was missed." if missed else "\nEvery target was met.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
