"""Results on disk from the moment they are measured until MLflow has them.

Each run has a folder, locked for as long as it lives, and in it a folder for each result.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel

from bitwatch.probes.result import FORMAT, Result
from bitwatch.probes.runtimes.settings import home_folder
from bitwatch.tracking.store.records import Night

_ENTRY = "entry.json"


class Entry(BaseModel):
    format: int = FORMAT
    night: Night
    result: Result
    store: str | None = None
    """A hash of the address that it was meant for."""


class Outbox:
    """One run's folder."""

    def __init__(self, name: str) -> None:
        self.folder = home_folder() / "outbox" / name

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Raises Timeout if a live run holds it. A folder with nothing left to send is removed afterwards."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        lock = self.folder.with_suffix(".lock")
        with FileLock(lock, blocking=False):
            try:
                yield
            finally:
                if not self.waiting():
                    shutil.rmtree(self.folder, ignore_errors=True)
                    lock.unlink(missing_ok=True)

    def put(self, entry: Entry) -> None:
        folder = self.folder / entry.result.id
        self.artifacts(entry).mkdir(parents=True, exist_ok=True)
        # The entry appears whole or not at all.
        with (folder / "partial").open("w", encoding="utf-8") as stream:
            stream.write(entry.model_dump_json())
            stream.flush()
            os.fsync(stream.fileno())
        (folder / "partial").replace(folder / _ENTRY)
        # These come second: on a disk that is nearly full, the verdict matters more than its profiles.
        for name, file in entry.result.attachments.items():
            shutil.copyfile(file, folder / "partial")
            (folder / "partial").replace(self.artifacts(entry) / name)

    def artifacts(self, entry: Entry) -> Path:
        return self.folder / entry.result.id / "artifacts"

    def waiting(self) -> list[Path]:
        return sorted(self.folder.glob(f"*/{_ENTRY}"))

    def remove(self, entry: Entry) -> None:
        (self.folder / entry.result.id / _ENTRY).unlink(missing_ok=True)
        shutil.rmtree(self.folder / entry.result.id, ignore_errors=True)


def waiting_results() -> int:
    return sum(len(Outbox(folder.name).waiting()) for folder in (home_folder() / "outbox").glob("*/"))


def abandoned_outboxes() -> Iterator[Outbox]:
    """Those of runs that have ended, each held until the next is asked for."""
    for folder in sorted((home_folder() / "outbox").glob("*/")):
        outbox = Outbox(folder.name)
        with contextlib.suppress(Timeout), outbox.held():
            yield outbox
