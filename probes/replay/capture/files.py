"""A capture's files: listing them, checking them without loading them, and the samplers in its run.log."""

import bisect
import functools
import json
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitwatch.probes.errors import UserError
from bitwatch.probes.files.local import read_head
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.capture.launch import DUMP_FILE, LAUNCH_FOLDER, LONGEST_NAME, names_kernel
from bitwatch.probes.replay.capture.manifest import REMEDY, Line

_FILTER = re.compile(r"\sfilter=(-?[0-9]{1,18})")
_OBJECT = re.compile(r"\sobject=0x([0-9a-f]{1,16})", re.IGNORECASE)
_LAUNCH = re.compile(r"launch\[([0-9]{1,18})\]\s+([\w$%]+)")
_LONGEST_LINE = 1 << 16

_CHUNK_BYTES = 1 << 20


class Samplers:
    """Reads the log as a stream: that of a long run is larger than its captures."""

    def __init__(self, log: Path) -> None:
        self._created: dict[int, list[tuple[int, bool]]] = defaultdict(list)
        self._launched: dict[tuple[int, str], int] = {}
        try:
            with log.open("rb") as raw:
                encoding = json.detect_encoding(raw.read(4))
            with log.open(encoding=encoding, errors="replace") as file:
                for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), "")):
                    self._note(number, line)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise UserError(f"{log} cannot be read: {error.strerror}. Check its permissions.") from None

    def _note(self, number: int, line: str) -> None:
        if "cuTexObjectCreate" in line:
            if (mode := _FILTER.search(line)) and (handle := _OBJECT.search(line, mode.end())):
                self._created[int(handle[1], 16)].append((number, int(mode[1]) == 1))
        elif launch := _LAUNCH.search(line):
            self._launched.setdefault((int(launch[1]), launch[2]), number)

    def is_bilinear(self, sequence: int, kernel: str, handle: int) -> bool | None:
        created = self._created.get(handle, [])
        if (launched := self._launched.get((sequence, kernel))) is None:
            # Handles are reused, so without the launch's line only a handle that never changed tells.
            filters = {bilinear for _, bilinear in created}
            return filters.pop() if len(filters) == 1 else None
        earlier = bisect.bisect_left(created, (launched, False))
        return created[earlier - 1][1] if earlier else None


@dataclass(frozen=True)
class Dump:
    file: Path
    parts: dict[str, str]
    """The groups of DUMP_FILE."""

    @property
    def offset(self) -> int:
        return int(self.parts["offset"])


class CaptureFiles:
    """What all launches of a capture share, read once and only if one needs it."""

    def __init__(self, root: Path, replay: Path) -> None:
        self.root, self.replay = root, replay

    @functools.cached_property
    def samplers(self) -> Samplers:
        return Samplers(self.root / "run" / "run.log")

    @functools.cached_property
    def _dump_names(self) -> dict[tuple[int, str], list[re.Match[str]]]:
        found = defaultdict(list)
        for name in names_in(self.root / "dump"):
            if parts := DUMP_FILE.fullmatch(name):
                found[int(parts["sequence"]), parts["kernel"][:LONGEST_NAME]].append(parts)
        return found

    @functools.cached_property
    def orphans(self) -> dict[tuple[int, str], Path]:
        """By sequence number and kernel, an image of each launch that has no folder in replay/."""
        folders = filter(None, map(LAUNCH_FOLDER.fullmatch, names_in(self.replay)))
        held = {(int(parts[1]), parts[2][:LONGEST_NAME]) for parts in folders}
        return {key: self.root / "dump" / names[0][0] for key, names in self._dump_names.items() if key not in held}

    def dumps(self, sequence: int, kernel: str) -> list[Dump]:
        names = self._dump_names.get((sequence, kernel[:LONGEST_NAME]), [])
        return [
            Dump(self.root / "dump" / parts[0], parts.groupdict(""))
            for parts in names
            if names_kernel(parts["kernel"], kernel)
        ]


def names_in(folder: Path) -> list[str]:
    """Nothing, if there is no such folder."""
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208 - a Path for each of thousands of names is slow
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UserError(f"{folder} cannot be listed: {error.strerror}. Check its permissions.") from None


def check_size(file: Path, size: int, line: Line) -> None:
    """`line` is the one that calls for the file."""
    place = f"line {line.number} of {line.file}"
    if not os.path.isfile(file):  # noqa: PTH113 - Path.is_file raises on a name that is too long
        raise UserError(f"{file} is missing, though {place} calls for it. {REMEDY}")
    if found := file.stat().st_size:
        read_head(file, 32)  # for its errors: no permission, or a Git LFS pointer
    if found != size:
        cut = " It is cut short." if found < size else ""
        raise UserError(f"{file} has {found} bytes, but {place} calls for {size}.{cut} {REMEDY}")


def bytes_of(file: Path) -> Array:
    """Writing to them leaves the file alone. Only a large file is mapped, since each mapping holds a file open."""
    if file.stat().st_size < _CHUNK_BYTES:
        return np.fromfile(file, np.uint8)
    return np.asarray(np.memmap(file, np.uint8, "c"))


def same_bytes(first: Path, second: Path) -> bool:
    with first.open("rb") as one, second.open("rb") as other:
        while (chunk := one.read(_CHUNK_BYTES)) == other.read(_CHUNK_BYTES):
            if not chunk:
                return True
    return False


def check_same(first: Path, second: Path, what: str) -> None:
    if not (first.samefile(second) or same_bytes(first, second)):
        raise UserError(f"{first} and {second} differ, though both are {what} after the launch. {REMEDY}")
