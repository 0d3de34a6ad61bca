"""CPU time and memory of the whole `bitwatch weights` command, against hashing both files in the same run.

Exits 1 if a target is missed. It needs about 1.5 GB of memory and 1 GB of temporary space.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

from costs import hashing_seconds, run

TARGET = 2
WIDTH = 768

Tensors = dict[str, np.ndarray]

# Mapped pages belong to the page cache, which tracemalloc does not count and resident size does.
TRACED = """
import sys, tracemalloc
from bitwatch import compare_weights
tracemalloc.start()
compare_weights(*sys.argv[1:])
print(tracemalloc.get_traced_memory()[1])
"""


def model(layers: int) -> Tensors:
    """With 12 layers, shaped like BERT base."""
    random = np.random.default_rng(0)
    tensors = {"embed.weight": random.standard_normal((30522, WIDTH), np.float32)}
    shapes = {f"attn.{role}_proj": (WIDTH, WIDTH) for role in "qkvo"}
    shapes |= {"mlp.fc1": (4 * WIDTH, WIDTH), "mlp.fc2": (WIDTH, 4 * WIDTH), "norm1": (WIDTH,), "norm2": (WIDTH,)}
    for layer in range(layers):
        for module, shape in shapes.items():
            tensors[f"layers.{layer}.{module}.weight"] = random.standard_normal(shape, np.float32)
            tensors[f"layers.{layer}.{module}.bias"] = np.zeros(shape[0], np.float32)
    return tensors


def renamed(tensors: Tensors) -> Tensors:
    return {name.replace("layers", "blocks").replace("weight", "kernel"): array for name, array in tensors.items()}


def fused(tensors: Tensors) -> Tensors:
    result = dict(tensors)
    for name in (name for name in tensors if "q_proj" in name):
        parts = [result.pop(name.replace("q_proj", f"{role}_proj")) for role in "qkv"]
        result[name.replace("q_proj", "qkv")] = np.concatenate(parts)
    return result


@dataclass(frozen=True)
class Case:
    name: str
    candidate: Tensors
    status: str = "identical"
    has_target: bool = True
    checks_hashes: bool = False


def cases(baseline: Tensors) -> Iterator[Case]:
    yield Case("the same", baseline)
    yield Case("renamed", renamed(baseline))
    yield Case("renamed, both SHA-256s checked", renamed(baseline), checks_hashes=True)
    yield Case("renamed and fused", renamed(fused(baseline)))
    yield Case("renamed and transposed", renamed({name: each.T.copy() for name, each in baseline.items()}))
    changed = {"layers.3.mlp.fc1.weight": np.nextafter(baseline["layers.3.mlp.fc1.weight"], np.float32(9))}
    yield Case("renamed, one tensor changed", renamed(baseline | changed), "mismatch")
    for dtype in map(np.dtype, (ml_dtypes.bfloat16, np.float16)):
        cast = {name: each.astype(dtype) for name, each in baseline.items()}
        yield Case(f"cast to {dtype}", cast, "close", has_target=False)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def command_seconds(arguments: list[Path | str], status: str) -> float:
    cost = run([sys.executable, "-m", "bitwatch", "weights", *arguments, "--json"], Path())
    if (found := json.loads(cost.output)["results"][0]["status"]) != status:
        sys.exit(f"The status is {found}, and should be {status}.")
    return cost.cpu_seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()

    baseline, missed = model(arguments.layers), False
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, "a.safetensors"), Path(folder, "b.safetensors")]
        safetensors.numpy.save_file(baseline, paths[0])
        size = paths[0].stat().st_size / 1e6
        print(f"{len(baseline)} tensors, {size:.0f} MB; least CPU time of {arguments.repeats} runs\n")
        print("| Candidate | SHA-256 of both | bitwatch | Ratio | Target | Memory beyond mapped files |")
        print("|---|---|---|---|---|---|")
        for case in cases(baseline):
            safetensors.numpy.save_file(case.candidate, paths[1])
            hashes = [f"--baseline-sha256={sha256(paths[0])}", f"--candidate-sha256={sha256(paths[1])}"]
            command = [*paths, *hashes * case.checks_hashes]
            rounds = [(hashing_seconds(paths), command_seconds(command, case.status)) for _ in range(arguments.repeats)]
            floor, ours = map(min, zip(*rounds, strict=True))
            memory = int(subprocess.check_output([sys.executable, "-c", TRACED, *paths])) / 1e6
            missed |= case.has_target and ours > TARGET * floor
            target = f"{TARGET}x" if case.has_target else "none"
            figures = f"{floor:.2f} s | {ours:.2f} s | {ours / floor:.2f}x | {target} | {memory:.0f} MB"
            print(f"| {case.name} | {figures} |", flush=True)
    print("\nA target was missed." if missed else "\nEvery target was met.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
