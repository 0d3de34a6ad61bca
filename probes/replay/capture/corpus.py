"""Finding the PTX that a launch ran."""

import functools
import os
import re
from pathlib import Path

from bitwatch.probes.errors import UserError, listing, one_line
from bitwatch.probes.files.local import read_text
from bitwatch.probes.replay.capture.launch import Launch

MAX_PTX_BYTES = 64 << 20

_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_ENTRY = re.compile(r"\.(extern\s+\.)?entry\s+([\w$%]+)")


def read_ptx(path: Path) -> str:
    """A module dumped from memory ends in NUL, and comments quote source in any encoding."""
    return read_text(path, MAX_PTX_BYTES, errors="replace").rstrip("\0\n") + "\n"


def code_of(ptx: str) -> str:
    """The text without its comments and strings."""
    return _STRING_OR_COMMENT.sub(" ", ptx)


def entries_in(ptx: str) -> list[str]:
    return list(dict.fromkeys(name for external, name in _ENTRY.findall(code_of(ptx)) if not external))


def find_ptx(launch: Launch, corpus: Path | None) -> Path:
    """The one file that declares the kernel: in the corpus, a folder or a file, or else in the capture's ptx/."""
    place = corpus or launch.manifest.parents[2] / "ptx"
    remedy = "Check the corpus." if corpus else "Put it there, or name the folder that has it with --corpus."
    missing = f'{launch.manifest}, line 1: the PTX of "{one_line(launch.kernel, 200)}" is missing'
    if launch.ptx and not corpus:
        place /= launch.ptx.replace("\\", "/").rpartition("/")[2]
    if not os.path.exists(place):  # noqa: PTH110 - Path.exists raises on a name that is too long
        raise UserError(f"{missing}: there is no {place}. {remedy}")
    files = ptx_files(place)
    entries, unreadable = {}, []
    for file in files:
        try:
            status = file.stat()
            entries[file] = _entries_of(file.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        except (UserError, OSError) as error:
            unreadable.append(f" {error}")
    declaring = [file for file, names in entries.items() if launch.kernel in names]
    declaring = [file for file in declaring if file.name == launch.ptx] or declaring
    if len(declaring) > 1:
        raise UserError(
            f'{len(declaring)} files declare "{one_line(launch.kernel, 200)}": {listing(declaring, 6)}. '
            "Keep the one that ran, or name it with --corpus."
        )
    if not declaring:
        seen = (f"{file} has {one_line(listing(sorted(names), 4), 200)}" for file, names in entries.items())
        why = f"no file declares that .entry ({listing(seen, 4)})" if entries else f"{place} has no readable .ptx file"
        raise UserError(f"{missing}: {why}.{''.join(unreadable[:2])} {remedy}")
    return declaring[0]


def ptx_files(place: Path) -> list[Path]:
    if not place.is_dir():
        return [place]
    # macOS leaves a "._" twin beside each file that it copies, and an editor may keep copies in a hidden folder.
    found: list[Path] = []
    for folder, below, names in os.walk(place):
        below[:] = [name for name in below if name[0] != "."]
        found += (Path(folder, name) for name in names if name.lower().endswith(".ptx") and name[0] != ".")
    return sorted(found)


@functools.lru_cache(maxsize=1 << 16)
def _entries_of(file: Path, *_version: int) -> frozenset[str]:
    return frozenset(entries_in(read_ptx(file)))
