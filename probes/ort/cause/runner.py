"""One side's process, kept alive across the many small models of a search."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from bitwatch.probes.cases.stored import Stored, StoredTensors
from bitwatch.probes.errors import Failure
from bitwatch.probes.ort.later_calls import hunt
from bitwatch.probes.ort.reference import session_for
from bitwatch.probes.ort.session import OrtSession, Setup, Variant
from bitwatch.probes.runtimes.time_limit import OutOfTime

Outcome = StoredTensors | Failure


class Runner:
    """After a death, the next run starts a new process."""

    def __init__(self, setup: Setup, scratch: Path) -> None:
        self.setup, self._scratch = setup, scratch
        self.load_timeout = self.run_timeout = setup.timeout
        self.runs_twice = False
        """For a fault that shows only on a warm call."""
        self.calls = 1
        """More for a fault that only some calls show. The last feed's outcome is then any that is unlike its first."""
        self.last_log = ""
        """Of the latest variant that asked for its passes to be logged."""
        self._stack = contextlib.ExitStack()
        self._session: OrtSession | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restart()

    @property
    def borrowed(self) -> list[str]:
        """For the reference: the nodes that it has had ONNX Runtime run."""
        return list(self._session.borrowed) if self._session else []

    def restart(self) -> None:
        self._session = None
        self._stack.close()

    def run(self, variant: Variant, feeds: Sequence[Mapping[str, Stored]], folder: Path) -> list[Outcome]:
        """One outcome for each feed, with its files somewhere in `folder`."""
        try:
            with self._opened(replace(variant, threaded=self.calls > 1)) as session:
                session.scratch = folder
                return [self._run_feed(session, StoredTensors(feed), feed is feeds[-1]) for feed in feeds]
        except Failure as failure:
            return [failure] * len(feeds)

    def output_types(self, variant: Variant) -> dict[str, tuple[str, list[int | str | None]]]:
        """Empty if the model does not load."""
        with contextlib.suppress(Failure), self._opened(variant) as session:
            return session.output_types()
        return {}

    def _run_feed(self, session: OrtSession, feed: StoredTensors, is_last: bool) -> Outcome:
        try:
            if self.calls > 1 and is_last:
                return hunt(session, feed, self.calls, on_cpu=self.setup.side.provider == "cpu")
            session.feed(feed)
            outputs = session.run()
            if self.runs_twice:
                session.time_calls(1)
        except Failure as failure:
            if failure.kind == "died":
                raise
            return failure
        return outputs

    @contextlib.contextmanager
    def _opened(self, variant: Variant) -> Iterator[OrtSession]:
        try:
            session = self._session = self._session or self._stack.enter_context(session_for(self.setup, self._scratch))
            session.timeout = self.load_timeout
            try:
                session.open(variant)
            finally:
                self.last_log = session.log_since_load() if variant.log_passes else ""
            session.timeout = self.run_timeout
            yield session
            session.release()
        except (Failure, OutOfTime) as stop:
            if not isinstance(stop, Failure) or stop.kind == "died" or self._session is None:
                self.restart()
            raise
