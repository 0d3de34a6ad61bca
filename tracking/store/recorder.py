"""Getting a night's results into MLflow, by way of the outbox."""

import contextlib
import functools
import uuid
from collections.abc import Iterator

from pydantic import ValidationError

from bitwatch.probes.errors import UserError
from bitwatch.probes.result import Result
from bitwatch.probes.runtimes.settings import home_folder
from bitwatch.tracking.alerts.archive import StoredArchive
from bitwatch.tracking.store.client import Store, StoreError, store_key
from bitwatch.tracking.store.outbox import Entry, Outbox, abandoned_outboxes
from bitwatch.tracking.store.records import Night
from bitwatch.tracking.store.runs import log_result


@contextlib.contextmanager
def recording(night: Night) -> Iterator["Recorder"]:
    outbox = Outbox(uuid.uuid4().hex)  # not the night's id, which its jobs on this machine have too
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(outbox.held())
        except OSError as error:
            raise UserError(
                f"{home_folder()} cannot be written: {error}. Set BITWATCH_HOME to another folder."
            ) from None
        yield Recorder(night, outbox)


class Recorder:
    """A store that fails never changes a verdict: the results wait in the outbox, and `warnings` says so."""

    def __init__(self, night: Night, outbox: Outbox) -> None:
        self.night = night
        self.archive = StoredArchive(night)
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
        return entry.store in (None, store_key()) or (self.night.in_series and entry.night.suite == self.night.suite)

    def _send_own(self) -> None:
        for result in list(self._unsent.values()):
            self._send(self._outbox, Entry(night=self.night, result=result), again=self._failed or bool(result.run_id))
            del self._unsent[result.id]

    def _send(self, outbox: Outbox, entry: Entry, again: bool) -> None:
        log_result(self.store, entry.night, entry.result, outbox.artifacts(entry), again)
        outbox.remove(entry)
