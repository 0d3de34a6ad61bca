"""Temporary folders that a later run removes if their own was killed."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

PREFIX = "bitwatch-"
HELD = ".held"


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """By default in TMPDIR. It holds one file of its own, which is locked for as long as this process lives."""
    temporary = tempfile.TemporaryDirectory(prefix=PREFIX, dir=parent, ignore_cleanup_errors=True)
    folder = Path(temporary.name)
    with (folder / f"{HELD}.new").open("wb") as held, temporary:
        fcntl.flock(held, fcntl.LOCK_EX)
        Path(held.name).rename(folder / HELD)  # only now, or another run could find it free
        yield folder


def abandoned_folders(parent: Path | None = None) -> Iterator[Path]:
    """This user's scratch folders whose process has ended."""
    for file in Path(parent or tempfile.gettempdir()).glob(f"{PREFIX}*/{HELD}"):
        with contextlib.suppress(OSError), file.open("r+b") as held:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not file.parent.is_symlink() and file.parent.stat().st_uid == os.getuid():
                yield file.parent


def remove_abandoned(parent: Path | None = None) -> None:
    for folder in abandoned_folders(parent):
        shutil.rmtree(folder, ignore_errors=True)


def note_use(file: Path) -> None:
    """Pruning goes by the time of a cached file. The cache may be read-only, or another user's."""
    with contextlib.suppress(OSError):
        os.utime(file)
