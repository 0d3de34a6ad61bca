"""Adding a launch, with its arguments and memory, to a capture."""

import contextlib
import dataclasses
import hashlib
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from bitwatch.probes.errors import UserError, one_line
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.capture.files import names_in
from bitwatch.probes.replay.capture.launch import LONGEST_NAME, TYPE_WORDS, cluster_problem, shape_problem, type_named
from bitwatch.probes.replay.capture.tensor_maps import MAP_ALIGNMENT, TensorMap

FIRST_BASE = 0x7F00_0000_0000
_GAP = 1 << 21
_NUMBERED = re.compile(r"(?:replay|launch|\.unfinished)-([0-9]{1,18})\b")


@dataclass(eq=False)
class Buffer:
    """An allocation. As an argument, it is a pointer to its start."""

    before: Array | bytes | bytearray
    after: Array | bytes | bytearray | None = None
    dtype: str | None = None
    """By default that of `before`, if it is an array."""
    base: int | None = None
    """By default the writer picks an address."""
    symbol: str | None = None

    def at(self, delta: int) -> "BufferPointer":
        return BufferPointer(self, delta)

    def mapped(self, tensor_map: TensorMap, delta: int = 0) -> "MappedBuffer":
        return MappedBuffer(self, delta, tensor_map)

    @property
    def type_name(self) -> str | None:
        if self.dtype is None:
            return type_named(self.before.dtype.name) if isinstance(self.before, np.ndarray) else None
        if not (name := type_named(self.dtype)):
            raise UserError(f'"{self.dtype}" is not a type that a capture can hold.')
        return name


@dataclass(frozen=True)
class BufferPointer:
    """A pointer `delta` bytes into a buffer."""

    buffer: Buffer
    delta: int


@dataclass(frozen=True)
class MappedBuffer(BufferPointer):
    """A tensor map, passed by value, of a tensor that starts there. The writer gives the map its address."""

    tensor_map: TensorMap
    data: bytes | None = None
    """The 128 bytes that a driver made of it."""


@dataclass(eq=False)
class Picture:
    """A texture, or a surface after the launch: rows of texels of float16, float32, uint8 or int8 channels."""

    kind: Literal["texture", "surface"]
    texels: Array
    bilinear: bool = False

    @property
    def shape_and_format(self) -> str:
        formats = {"float16": 16, "float32": 32, "uint8": 1, "int8": 200}
        if self.texels.ndim != 3 or self.texels.dtype.name not in formats:
            raise UserError(f"a {self.kind} is an array of height, width and channels, of {', '.join(formats)}.")
        height, width, channels = self.texels.shape
        return f"{width}x{height}x{channels}-fmt{formats[self.texels.dtype.name]}"


Argument = Buffer | BufferPointer | Picture | np.generic | bytes
"""A numpy scalar lies at its natural alignment. Bytes follow the previous argument with no padding."""


def raw_bytes(data: Array | bytes | bytearray) -> Array:
    if isinstance(data, bytes | bytearray):
        return np.frombuffer(data, np.uint8)
    little = data.astype(data.dtype.newbyteorder("<")) if data.dtype.byteorder == ">" else data
    return np.ascontiguousarray(little).reshape(-1).view(np.uint8)


def write_launch(
    capture: Path,
    kernel: str,
    ptx: str,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    arguments: Sequence[Argument],
    shared_bytes: int = 0,
    others: Sequence[Buffer] = (),
    facts: Mapping[str, str] | None = None,
    cluster: int | Sequence[int] | None = None,
    cooperative: bool = False,
) -> Path:
    """Returns the launch's folder, which appears only once everything else is written.

    `others` are allocations that no argument points to, such as module variables. `facts` are further manifest lines.
    """
    sizes = (*three_sizes(grid), *three_sizes(block))
    if problem := shape_problem(sizes[:3], sizes[3:], shared_bytes):
        raise UserError(f"{kernel} cannot be captured: {problem}.")
    facts = dict(facts or {})
    if cluster is not None:
        if problem := cluster_problem(sizes[:3], three_sizes(cluster)):
            raise UserError(f"{kernel} cannot be captured: {problem}.")
        facts["cluster"] = " ".join(map(str, three_sizes(cluster)))
    if cooperative:
        facts["cooperative"] = "true"
    if not re.fullmatch(r"[\w$%]+", kernel, re.ASCII):
        raise UserError(f'"{one_line(kernel, 120)}" is not the name of a PTX entry.')
    given = [argument.at(0) if isinstance(argument, Buffer) else argument for argument in arguments]
    bases = _bases([*(argument.buffer for argument in given if isinstance(argument, BufferPointer)), *others])
    try:
        with _unfinished(capture, kernel[:LONGEST_NAME]) as draft:
            packed, lines = draft.write_arguments(kernel, given, bases, _map_alignment(kernel, ptx))
            lines = [*draft.write_memory(bases, len(packed)), *lines]
            lines += [
                f"ptx {draft.write_ptx(ptx)}",
                *(f"{key} {one_line(text)}" for key, text in facts.items()),
            ]
            head = [f"kernel {kernel}", f"launch {' '.join(map(str, sizes))} {shared_bytes}", f"args {len(packed)}"]
            (draft.folder / "manifest.txt").write_text("\n".join([*head, *lines, ""]), encoding="utf-8")
            return draft.folder.rename(draft.folder.with_name(f"replay-{draft.sequence:06}-{draft.name}"))
    except OSError as error:
        raise UserError(f"{capture} cannot be written: {error}. Check the path and the free space.") from None


def three_sizes(sizes: int | Sequence[int]) -> tuple[int, int, int]:
    given = np.atleast_1d(sizes)
    if given.dtype.kind not in "iu" or given.ndim != 1 or not 1 <= len(given) <= 3:
        raise UserError(f"{one_line(repr(sizes), 80)} is not a grid or a block. Give one to three whole numbers.")
    x, y, z = (*map(int, given), 1, 1)[:3]
    return x, y, z


def _map_alignment(kernel: str, ptx: str) -> int:
    """Compilers differ in how they align a parameter of 128 bytes."""
    declared = re.search(rf"\.entry\s+{re.escape(kernel)}\s*\([^)]*?\.align\s+128\s+\.b8\s+[^\s\[]+\[128\]", ptx)
    return 128 if declared else MAP_ALIGNMENT


def _bases(buffers: Sequence[Buffer]) -> dict[Buffer, int]:
    free = max([FIRST_BASE, *(each.base + raw_bytes(each.before).size + _GAP for each in buffers if each.base)])
    bases = {}
    for buffer in dict.fromkeys(buffers):
        bases[buffer] = buffer.base or free + -free % _GAP
        if not buffer.base:
            free = bases[buffer] + raw_bytes(buffer.before).size + _GAP
    return bases


class _Draft:
    def __init__(self, capture: Path, folder: Path, sequence: int, name: str) -> None:
        self.capture, self.folder, self.sequence, self.name = capture, folder, sequence, name
        self.dumps: list[Path] = []
        self._first_pointers: dict[Buffer, tuple[int, int]] = {}

    def write_arguments(
        self, kernel: str, arguments: Sequence[Argument], bases: Mapping[Buffer, int], map_alignment: int
    ) -> tuple[bytes, list[str]]:
        packed, lines, log = b"", [], ""
        indexes = {buffer: index for index, buffer in enumerate(bases)}
        handles: dict[Picture, int] = {}
        for argument in arguments:
            if not isinstance(argument, Argument):
                raise UserError(
                    f"a {type(argument).__name__} is no argument. Use a Buffer, or a scalar such as np.int32."
                )
            alignment = 1 if isinstance(argument, bytes) else argument.nbytes if isinstance(argument, np.generic) else 8
            packed += bytes(-len(packed) % (map_alignment if isinstance(argument, MappedBuffer) else alignment))
            offset = len(packed)
            if isinstance(argument, MappedBuffer):
                meaning = dataclasses.replace(argument.tensor_map, address=bases[argument.buffer] + argument.delta)
                if meaning.problem:
                    raise UserError(f"{kernel} is given a tensor map that no driver makes: {meaning.problem}.")
                packed += argument.data or meaning.encoded()
                lines.append(
                    f"tensormap args {offset} {indexes[argument.buffer]} {argument.delta} {meaning.settings()}"
                )
            elif isinstance(argument, BufferPointer):
                packed += (bases[argument.buffer] + argument.delta).to_bytes(8, "little")
                lines.append(f"pointer {offset} {indexes[argument.buffer]} {argument.delta}")
                self._first_pointers.setdefault(argument.buffer, (offset, argument.delta))
            elif isinstance(argument, Picture):
                handle = handles.setdefault(argument, len(handles) + 1)
                packed += handle.to_bytes(8, "little")
                lines.append(f"{argument.kind} {offset}")
                raw_bytes(argument.texels).tofile(self._dump(offset, f"{argument.kind}-{argument.shape_and_format}"))
                if argument.kind == "texture":
                    log += f"cuTexObjectCreate filter={int(argument.bilinear)} object={handle:#x}\n"
            elif not isinstance(argument, Buffer):
                packed += argument if isinstance(argument, bytes) else np.asarray(argument).tobytes()
        (self.folder / "args.bin").write_bytes(packed)
        if log:
            (self.capture / "run").mkdir(exist_ok=True)
            with (self.capture / "run" / "run.log").open("a", encoding="utf-8") as file:
                file.write(f"\n{log}launch[{self.sequence}] {kernel}\n")
        return packed, lines

    def write_memory(self, bases: Mapping[Buffer, int], argument_bytes: int) -> list[str]:
        lines = []
        for index, (buffer, base) in enumerate(bases.items()):
            before = raw_bytes(buffer.before)
            before.tofile(self.folder / f"alloc-{index}.bin")
            lines.append(f"alloc {index} {base:#x} {before.size}")
            if name := buffer.type_name:
                lines.append(f"dtype {index} {TYPE_WORDS.get(name, name)}")
            if buffer.symbol:
                lines.append(f"symbol {buffer.symbol} {index}")
            if buffer.after is not None:
                if (after := raw_bytes(buffer.after)).size != before.size:
                    raise UserError(
                        f"allocation {index} has {before.size} bytes before the launch, {after.size} after."
                    )
                # The name needs an offset. Where no argument points here, it is the first that is none's.
                offset, delta = self._first_pointers.get(buffer, (argument_bytes, 0))
                after.tofile(self._dump(offset, f"buffer-base{base:#x}+{delta:#x}-fmt-1"))
        return lines

    def write_ptx(self, ptx: str) -> str:
        data = ptx.encode(errors="replace")
        file = self.capture / "ptx" / f"{self.name}-{hashlib.sha256(data).hexdigest()[:12]}.ptx"
        if not (file.exists() and file.read_bytes() == data):
            (self.folder / "ptx").write_bytes(data)
            (self.folder / "ptx").replace(file)
        return file.name

    def _dump(self, offset: int, what: str) -> Path:
        self.dumps.append(self.capture / "dump" / f"launch-{self.sequence:03}-{self.name}-arg{offset:03}-{what}.bin")
        return self.dumps[-1]


@contextlib.contextmanager
def _unfinished(capture: Path, name: str) -> Iterator[_Draft]:
    """A hidden folder holds the launch's number against other writers, and after a kill against later launches."""
    for part in ("replay", "dump", "ptx"):
        (capture / part).mkdir(parents=True, exist_ok=True)
    while True:
        sequence = max([0, *_numbers_in(capture / "replay"), *_numbers_in(capture / "dump")]) + 1
        folder = capture / "replay" / f".unfinished-{sequence:06}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            if not any(each.startswith(f"replay-{sequence:06}-") for each in names_in(folder.parent)):
                break
            folder.rmdir()  # another writer finished this number meanwhile
    draft = _Draft(capture, folder, sequence, name)
    try:
        yield draft
    except BaseException:
        # Only on failure: once the folder is renamed, one of its old name is another writer's.
        if folder.exists():
            for file in draft.dumps:
                file.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
        raise


def _numbers_in(folder: Path) -> list[int]:
    return [int(found[1]) for name in names_in(folder) if (found := _NUMBERED.match(name))]
