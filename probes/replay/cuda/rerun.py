"""Running a captured launch again, on this machine's GPU and driver, which may put its memory at other addresses."""

import contextlib
import dataclasses
import importlib.metadata
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from packaging.version import Version

from bitwatch.probes.errors import Failure, Unavailable
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.capture.corpus import read_ptx
from bitwatch.probes.replay.capture.launch import Allocation, Image, Launch
from bitwatch.probes.replay.cuda.module_text import for_driver
from bitwatch.probes.result import Finding
from bitwatch.probes.runtimes.child import Child
from bitwatch.probes.runtimes.environments import Environment
from bitwatch.probes.runtimes.host_lock import host_lock
from bitwatch.probes.runtimes.interpreters import named_interpreter
from bitwatch.probes.runtimes.rpc import CHILD_LOOP, ask

SCRIPT = Path(__file__).parent / "child" / "serve_launch.py"
PACKAGE = "cuda-bindings"
RELEASES = {12: Version("12.9.4"), 13: Version("13.0.3")}
"""By the driver's CUDA version. A driver serves bindings of its own major version, or of an earlier one."""

MAY_HOLD_ADDRESSES = (None, "uint64", "int64", "uint8", "int8")
_CHUNK_WORDS = 1 << 20


@dataclass(frozen=True)
class Rerun:
    allocations: dict[int, Path]
    """By index: the file of its bytes after the launch."""
    surfaces: dict[int, Path]
    """By argument offset. A surface starts at zero."""
    facts: dict[str, str]
    kernel_ms: list[float]
    findings: list[Finding]


def rerun(
    launch: Launch, ptx: Path, scratch: Path, python: str | None = None, timeout: float = 600, timing: bool = True
) -> Rerun:
    """Raises Unavailable where this machine cannot run it, and Failure for a fault or a hang."""
    module = for_driver(read_ptx(ptx), fmad=launch.fmad is not False)
    with start_session(python, timeout) as session:
        facts = session.ask("starting CUDA", "hello")["facts"]
        scratch.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="rerun-", dir=scratch)).absolute()
        (folder / "module.ptx").write_bytes(module)
        results = {each.index: folder / f"alloc-{each.index}.bin" for each in launch.allocations}
        images = {(each.kind, each.handle): each for each in launch.images}
        placed = session.ask(
            "loading the launch",
            "load",
            ptx=str(folder / "module.ptx"),
            kernel=launch.kernel,
            allocations=[_allocation_entry(each, results[each.index]) for each in launch.allocations],
            images=[_image_entry(each, folder) for each in images.values()],
        )
        addresses = dict(zip(results, placed["addresses"], strict=True))
        moved = [each for each in launch.allocations if addresses[each.index] != each.base]
        check_movable(launch, moved)
        handles = dict(zip(images, placed["handles"], strict=True))
        by_offset = {each.offset: handles[each.kind, each.handle] for each in launch.images}
        session.ask(
            "running the kernel",
            "run",
            shape=[*launch.grid, *launch.block],
            shared_bytes=launch.shared_bytes,
            arguments=rebound_arguments(launch, addresses, by_offset).hex(),
        )
        findings, kernel_ms = list(_assumptions(launch, moved)), []
        if timing:
            with host_lock():
                repeats = session.ask("running the kernel again", "repeat")
            kernel_ms = repeats["ms"]
            if not repeats["repeatable"]:
                message = "Two runs on this GPU gave different bytes from the same memory: a race, or float atomics."
                findings.append(Finding(kind="nondeterministic", message=message))
    surfaces = {each.offset: _surface_file(each, folder) for each in launch.images if each.kind == "surface"}
    return Rerun(results, surfaces, facts, kernel_ms, findings)


def _allocation_entry(allocation: Allocation, result: Path) -> dict[str, object]:
    place = {"base": allocation.base, "size": allocation.size, "symbol": allocation.symbol}
    return {**place, "before": str(allocation.before), "result": str(result)}


def _image_entry(image: Image, folder: Path) -> dict[str, object]:
    if image.channels == 3:
        raise Unavailable(f"{image.label} has 3 channels, and a CUDA array has 1, 2 or 4. Replay it on the CPU.")
    files = {"file": str(image.file), "size": image.file.stat().st_size, "result": str(_surface_file(image, folder))}
    return dataclasses.asdict(image) | files


def _surface_file(image: Image, folder: Path) -> Path:
    return folder / f"surface-{image.handle:x}.bin"


def _assumptions(launch: Launch, moved: Sequence[Allocation]) -> Iterator[Finding]:
    if count := sum(not allocation.symbol for allocation in moved):
        message = f"The driver gave {count} of the allocations other addresses, with the same alignment."
        yield Finding(kind="relocated", message=message)
    for image in launch.images:
        if image.kind == "texture" and image.bilinear is None:
            yield Finding(
                kind="sampler", message=f"run.log has no sampler for {image.label}, so it is read as nearest."
            )


class Session:
    def __init__(self, child: Child, timeout: float) -> None:
        self._child, self._timeout = child, timeout

    def ask(self, doing: str, action: str, **arguments: object) -> dict[str, Any]:
        """Raises Unavailable, or a Failure that is the kernel's or the driver's doing."""
        try:
            return ask(self._child, "rerun", doing, {"action": action, **arguments}, self._timeout)
        except Failure as failure:
            if failure.kind != "unavailable" and action not in ("survey", "hello"):
                raise
            raise Unavailable(
                f"{failure.message.removeprefix('could not be checked: ').rstrip('.')}."
                if failure.kind == "unavailable"
                else failure.sentence
            ) from None


@contextlib.contextmanager
def start_session(python: str | None, timeout: float) -> Iterator[Session]:
    command: tuple[str, ...] = (named_interpreter(python, Path.cwd()) if python else sys.executable,)
    with _child(command) as child:
        session = Session(child, timeout)
        major = session.ask("looking for a GPU", "survey")["driver"] // 1000
        if python or _installed_serves(major):
            yield session
            return
    environment = Environment(PACKAGE, RELEASES[min(major, max(RELEASES))])
    environment.ensure()
    with _child(environment.runtime.command) as child:
        yield Session(child, timeout)


def _child(command: tuple[str, ...]) -> Child:
    return Child([*command, str(CHILD_LOOP), str(SCRIPT)], Path.cwd())


def _installed_serves(major: int) -> bool:
    try:
        return Version(importlib.metadata.version(PACKAGE)).major <= major
    except importlib.metadata.PackageNotFoundError:
        return False


def rebound_arguments(launch: Launch, addresses: Mapping[int, int], handles: Mapping[int, int]) -> bytes:
    """`addresses` are by allocation, and `handles` by offset."""
    values = {pointer.offset: addresses[pointer.allocation] + pointer.delta for pointer in launch.pointers}
    return _with_words(launch.arguments, values | dict(handles))


def check_movable(launch: Launch, moved: Sequence[Allocation]) -> None:
    """An address that the manifest does not list cannot be told from a number, so it is not changed but refused."""
    if not moved:
        return
    moved = sorted(moved, key=lambda allocation: allocation.base)
    starts = np.array([allocation.base for allocation in moved], np.uint64)
    ends = starts + np.array([allocation.size for allocation in moved], np.uint64)
    for place, first_byte, words in _unlisted_words(launch):
        near = np.flatnonzero((words >= starts[0]) & (words <= ends[-1]))
        which = np.searchsorted(starts, words[near], "right") - 1
        for hit in np.flatnonzero(words[near] <= ends[which])[:1]:
            raise Unavailable(
                f"the driver did not grant the captured address of {moved[which[hit]].label}, and {place} holds "
                f"what looks like a pointer into it at byte {first_byte + 8 * near[hit]}. Replay it on the CPU."
            )


def _unlisted_words(launch: Launch) -> Iterator[tuple[Path, int, Array]]:
    listed = [pointer.offset for pointer in launch.pointers] + [image.offset for image in launch.images]
    rest = _with_words(launch.arguments, dict.fromkeys(listed, 0))
    yield launch.manifest.with_name("args.bin"), 0, np.frombuffer(rest, "<u8", len(rest) // 8)
    for allocation in launch.allocations:
        if allocation.dtype in MAY_HOLD_ADDRESSES:
            # An address that the kernel stored would differ too.
            for file in filter(None, (allocation.before, allocation.after)):
                for start in range(-allocation.base % 8, allocation.size - 7, 8 * _CHUNK_WORDS):
                    count = min(_CHUNK_WORDS, (allocation.size - start) // 8)
                    yield file, start, np.fromfile(file, "<u8", count, offset=start)


def _with_words(arguments: bytes, values: Mapping[int, int]) -> bytes:
    packed = bytearray(arguments)
    for offset, value in values.items():
        packed[offset : offset + 8] = value.to_bytes(8, "little")
    return bytes(packed)
