"""CPU time and memory of the whole `bitwatch replay` command, against g++ -O2 and the captures' own sizes.

Exits 1 if a target is missed. It needs g++, nvcc, and about 2 GB of temporary space.
"""

import argparse
import json
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bitwatch.probes.replay.capture.corpus import entries_in, find_ptx
from bitwatch.probes.replay.capture.reader import list_launches, read_launch
from bitwatch.probes.replay.capture.writer import Buffer, write_launch
from bitwatch.probes.replay.executor.simulation import Settings, load_module, simulate_launch

from costs import NOT_MAPPED, Cost, run

SAMPLES = Path(__file__).parents[1] / "tests" / "data" / "captures"
THREADS, ROUNDS, MATRIX = 65_536, 4000, 512
AGAINST_THE_HOST, AT_TEN_TIMES, AGAINST_THE_CAPTURE = 6, 11, 1.5
WITH_HAZARDS, MEMORY_WITH_HAZARDS = 3, 2

# The loop of the alu_loop sample, whose every pass is four rounds. Its output is the capture's reference.
HOST = """
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
int main(int, char **argv) {
    uint32_t threads = atoi(argv[1]), rounds = atoi(argv[2]);
    FILE *in = fopen("x.bin", "rb"), *out = fopen("y.bin", "wb");
    for (uint32_t thread = 0; thread < threads; thread++) {
        float x, acc, u;
        if (fread(&x, 4, 1, in) != 1) return 1;
        acc = x;
        for (uint32_t s = thread * 2654435761u + 1, round = 0; round < rounds; round++) {
            s ^= s << 13; s ^= s >> 17; s ^= s << 5;
            uint32_t bits = s >> 9 | 0x3f800000u;
            memcpy(&u, &bits, 4);
            u -= 1.5f;
            acc = fmaf(acc, u, x) + u * u;
        }
        fwrite(&acc, 4, 1, out);
    }
    return fclose(out);
}
"""

Row = tuple[str, str, str, float, float | None]
"""What is measured, the figure, what it is set against, their ratio, and its target."""


def ptx_of(sample: str) -> str:
    return next((SAMPLES / sample / "ptx").iterdir()).read_text()


def replay(capture: Path, *options: str, status: str = "identical", memory: bool = False) -> Cost:
    command = [sys.executable, "-m", "bitwatch", "replay", capture, "--json", *options]
    cost = run(command, Path(), NOT_MAPPED if memory else None)
    if (found := json.loads(cost.output)["results"][0]["status"]) != status:
        sys.exit(f"{capture.name} is {found}, and should be {status}.")
    return cost


def arithmetic(folder: Path, threads: int, repeats: int) -> tuple[float, float]:
    """The least seconds of the host's loop, and of its replay."""
    x, capture = np.random.default_rng(0).standard_normal(threads, np.float32), folder / f"alu-{threads}"
    x.tofile(folder / "x.bin")
    host = [run([folder / "host", threads, ROUNDS], folder).cpu_seconds]
    arguments = [Buffer(x, x), Buffer(np.zeros_like(x), np.fromfile(folder / "y.bin", np.float32))]
    write_launch(capture, "alu_loop", ptx_of("alu_loop"), threads // 256, 256, [*arguments, np.int64(ROUNDS // 4)])
    ours = [replay(capture).cpu_seconds]
    for _ in range(repeats - 1):
        host.append(run([folder / "host", threads, ROUNDS], folder).cpu_seconds)
        ours.append(replay(capture).cpu_seconds)
    return min(host), min(ours)


def arithmetic_rows(folder: Path, repeats: int) -> Iterator[Row]:
    command = ["g++", "-O2", "-ffp-contract=off", "-x", "c++", "-o", folder / "host", "-"]
    subprocess.run(command, input=HOST, text=True, check=True)
    host, ours = arithmetic(folder, THREADS, repeats)
    name = f"{THREADS:,} threads, {ROUNDS:,} rounds"
    yield name, f"{ours:.2f} s", f"g++ -O2, {host:.2f} s", ours / host, AGAINST_THE_HOST
    large = arithmetic(folder, 10 * THREADS, 1)[1]
    yield "Ten times that grid", f"{large:.2f} s", "The row above", large / ours, AT_TEN_TIMES


def matmul_rows(folder: Path, repeats: int) -> Iterator[Row]:
    """Small whole numbers have one right product on every matrix unit, and cost as much as any others."""
    a, b = np.random.default_rng(0).integers(-2, 3, (2, MATRIX, MATRIX)).astype(np.float16)
    c = (a.astype(np.float32) @ b.astype(np.float32)).astype(np.float16)
    arguments = [Buffer(a, a), Buffer(b, b), Buffer(np.zeros_like(c), c), *np.int32([MATRIX] * 3), *np.uint64([0, 0])]
    for architecture, model in ((80, "exact"), (80, "ampere"), (90, "hopper")):
        sample, capture = f"triton_matmul_sm{architecture}", folder / f"matmul-{model}"
        manifest = next((SAMPLES / sample / "replay").glob("*/manifest.txt")).read_text()
        *_, threads, _, _, shared = map(int, manifest.splitlines()[1].split()[1:])
        write_launch(capture, "matmul", ptx_of(sample), (MATRIX // 64,) * 2, threads, arguments, shared)
        seconds = min(replay(capture, "--mma", model).cpu_seconds for _ in range(repeats))
        yield f"Triton matmul, {MATRIX} cubed, sm_{architecture}, `{model}`", f"{seconds:.2f} s", "", 0, None


def memory_rows(folder: Path) -> Iterator[Row]:
    start_up = replay(SAMPLES / "saxpy", memory=True).peak_bytes
    for name, count, size, wrong in (
        ("Memory of a saxpy", 1 << 25, 1 << 26, False),
        ("The same, with every result wrong", 1 << 25, 1 << 26, True),
        ("A small saxpy in a large arena", 1 << 16, 1 << 27, False),
    ):
        before, capture = np.ones(size, np.float32), folder / "saxpy"
        after = before.copy()
        after[count : 2 * count] = 3 + wrong
        arena, scalars = Buffer(before, after), struct.pack("fi", 2, count)
        write_launch(capture, "saxpy", ptx_of("saxpy"), count // 256, 256, [arena, arena.at(4 * count), scalars])
        peak = replay(capture, status="mismatch" if wrong else "identical", memory=True).peak_bytes
        without = replay(
            capture, "--hazards", "off", status="mismatch" if wrong else "identical", memory=True
        ).peak_bytes
        shutil.rmtree(capture)
        captured = 2 * before.nbytes
        against = f"The capture, {captured / 1e6:,.0f} MB"
        yield name, f"{peak / 1e6:,.0f} MB", against, (peak - start_up) / captured, AGAINST_THE_CAPTURE
        yield "", "", f"No hazard checks, {without / 1e6:,.0f} MB", peak / without, MEMORY_WITH_HAZARDS


def hazard_rows(folder: Path, repeats: int) -> Iterator[Row]:
    """The simulation's own time, since start-up would flatter the ratio."""
    source, ptx = Path(__file__).with_name("hazard_kernels.cu"), folder / "kernels.ptx"
    subprocess.run(["nvcc", "-ptx", "-arch=sm_80", source, "-o", ptx], check=True)
    x = np.random.default_rng(0).integers(0, 1000, 1 << 22, np.int32)
    for name in entries_in(ptx.read_text()):
        size, grid, block = (
            (MATRIX, (MATRIX // 16,) * 2, (16, 16)) if "matmul" in name else (x.size, x.size // 256, 256)
        )
        write_launch(folder / name, name, ptx.read_text(), grid, block, [Buffer(x), Buffer(x), np.int32(size)])
    for capture in (*(folder / name for name in entries_in(ptx.read_text())), *sorted(folder.glob("matmul-*"))[1:]):
        launch = read_launch(list_launches(capture)[0])
        module, seconds = load_module(find_ptx(launch, None)), dict[bool, list[float]]({False: [], True: []})
        for checks in [False, True] * repeats:
            started, done = time.process_time(), simulate_launch(launch, module, Settings(hazards=checks))
            seconds[checks].append(time.process_time() - started)
            if done.stop or done.hazards:
                sys.exit(f"{capture.name} is sound, but: {done.stop or done.hazards[0].message}")
        off, on = min(seconds[False]), min(seconds[True])
        yield f"Hazard checks, `{capture.name}`", f"{on:.2f} s", f"Without, {off:.2f} s", on / off, WITH_HAZARDS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats, missed = parser.parse_args().repeats, False
    print("| Case | bitwatch | Against | Ratio | Target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        timed = arithmetic_rows(folder, repeats), matmul_rows(folder, repeats), hazard_rows(folder, min(repeats, 3))
        for rows in (*timed, memory_rows(folder)):
            for name, figure, against, ratio, target in rows:
                missed |= bool(target and ratio > target)
                ratios = f"{ratio:.2f} | {target}" if target else " | none"
                print(f"| {name} | {figure} | {against} | {ratios} |", flush=True)
    print("\nA target was missed." if missed else "\nEvery target was met.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
