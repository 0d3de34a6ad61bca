"""A capture's files: listing them, and checking them without loading them."""

import functools
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitwatch.probes.errors import UserError
from bitwatch.probes.files.local import read_head
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.replay.capture.layout import DUMP_FILE, LAUNCH_FOLDER, LONGEST_NAME, names_kernel
from bitwatch.probes.replay.capture.manifest import REMEDY, Line
from bitwatch.probes.replay.capture.samplers import Samplers

_CHUNK_BYTES = 1 << 20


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


def check_same(first: Path, second: Path, what: str) -> None:
    if first.samefile(second):
        return
    with first.open("rb") as one, second.open("rb") as other:
        while (chunk := one.read(_CHUNK_BYTES)) == other.read(_CHUNK_BYTES):
            if not chunk:
                return
    raise UserError(f"{first} and {second} differ, though both are {what} after the launch. {REMEDY}")
