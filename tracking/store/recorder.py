"""Getting results into MLflow by way of the outbox, where they lie from the moment that they are measured.

Each run has a folder there, locked for as long as it lives, and in it a folder for each result.
"""

import contextlib
import functools
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from bitwatch.probes.errors import UserError
from bitwatch.probes.result import FORMAT, Result
from bitwatch.probes.runtimes.settings import home_folder
from bitwatch.tracking.store.client import Store, StoreError, own_store_keys, store_key
from bitwatch.tracking.store.records import Night
from bitwatch.tracking.store.runs import log_result
from bitwatch.tracking.store.timeouts import try_again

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


def waiting_entries() -> list[Path]:
    return [file for folder in (home_folder() / "outbox").glob("*/") for file in Outbox(folder.name).waiting()]


def abandoned_outboxes() -> Iterator[Outbox]:
    """Those of runs that have ended, each held until the next is asked for."""
    for folder in sorted((home_folder() / "outbox").glob("*/")):
        outbox = Outbox(folder.name)
        with contextlib.suppress(Timeout), outbox.held():
            yield outbox


class Recorder:
    """A store that fails never changes a verdict: the results wait in the outbox, and `warnings` says so."""

    def __init__(self, night: Night, outbox: Outbox) -> None:
        self.night = night
        self.warnings: list[str] = []
        self._outbox = outbox
        self._unsent: dict[str, Result] = {}
        self._failed = False

    @functools.cached_property
    def store(self) -> Store:
        return Store()

    def keep(self, result: Result) -> None:
        self._unsent[result.id] = result
        try:
            self._outbox.put(Entry(night=self.night, result=result, store=store_key()))
        except OSError as error:  # the store may be on another disk, so it is still sent
            self.warnings.append(f"The result of {result.probe} / {result.cell} could not be saved on disk: {error}.")

    def upload(self) -> None:
        """After a job. Once the store has failed, later jobs do not wait for it again."""
        if not self._failed:
            try:
                self._send_own()
            except StoreError:
                self._failed = True

    def finish(self) -> bool:
        """Send all that is left, from this night and from earlier ones. Returns whether this night is stored."""
        try_again()
        try:
            self._send_own()
        except StoreError as error:
            self._failed = True
            self.warnings.append(
                f"{str(error).rstrip('.')}. {len(self._outbox.waiting())} of the results wait in "
                f"{self._outbox.folder.parent}, and the next run will upload them."
            )
            return False
        for outbox in abandoned_outboxes():
            for file in outbox.waiting():
                try:
                    if self._belongs_here(entry := Entry.model_validate_json(file.read_bytes())):
                        self._send(outbox, entry, again=True)
                except ValidationError:
                    self.warnings.append(f"{file} is damaged, so it was not uploaded. Mend or remove it.")
                except StoreError as error:
                    self.warnings.append(f"An earlier night still waits in {outbox.folder}: {error}")
                    break
        return True

    def _belongs_here(self, entry: Entry) -> bool:
        """A suite's next night takes its results along to a new address. No other run may lead them astray."""
        is_of_this_suite = self.night.in_series and entry.night.suite == self.night.suite
        return is_of_this_suite or entry.store in (None, *own_store_keys())

    def _send_own(self) -> None:
        for result in list(self._unsent.values()):
            self._send(self._outbox, Entry(night=self.night, result=result), again=self._failed or bool(result.run_id))
            del self._unsent[result.id]

    def _send(self, outbox: Outbox, entry: Entry, again: bool) -> None:
        log_result(self.store, entry.night, entry.result, outbox.artifacts(entry), again)
        outbox.remove(entry)


@contextlib.contextmanager
def recording(night: Night) -> Iterator[Recorder]:
    outbox = Outbox(uuid.uuid4().hex)  # not the night's id, which its jobs on this machine have too
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(outbox.held())
        except OSError as error:
            raise UserError(
                f"{home_folder()} cannot be written: {error}. Set BITWATCH_HOME to another folder."
            ) from None
        yield Recorder(night, outbox)
