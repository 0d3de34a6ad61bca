"""One writer of a suite's alerts at a time, whichever hosts its runs are on."""

import contextlib
import random
import threading
import time
from collections.abc import Iterator

from filelock import FileLock

from bitwatch.probes.runtimes.host_lock import host_lock
from bitwatch.probes.runtimes.progress import progress
from bitwatch.tracking.store.client import Store, StoreError, store_key
from bitwatch.tracking.store.records import MEMORY_EXPERIMENT, digest
from bitwatch.tracking.store.schema import sqlite_file

LEASE_SECONDS = 60
POLL_SECONDS = 1
_SUITE, _HOST, _BEAT = "bitwatch.lease_of", "bitwatch.lease_host", "bitwatch.lease_beat"


@contextlib.contextmanager
def suite_lock(store: Store, suite: str) -> Iterator[None]:
    if database := sqlite_file(store.uri):
        with FileLock(database.with_name(f"alerts-{digest(suite)}.lock")):
            yield
    else:
        with host_lock(f"alerts-{digest(store_key(), suite)}", "judging alerts") as host, lease(store, suite, host):
            yield


@contextlib.contextmanager
def lease(store: Store, suite: str, host: str) -> Iterator[None]:
    """MLflow has no locks, so a writer adds a run as its ticket, and goes ahead if it then finds no other.

    Of two writers, at least one must see the other's. The caller holds the lock of its `host`, so another ticket
    from that host is a dead process's.
    """
    rivals = _Rivals(store, suite, host)
    while True:
        if not rivals.alive():
            with _ticket(store, suite, host) as own:
                # Of two that came at once, the one with the greater id stands back.
                while (others := rivals.alive(own)) and own < min(others):
                    time.sleep(POLL_SECONDS)
                if not others:
                    yield
                    return
        time.sleep(random.uniform(0.5, 1.5) * POLL_SECONDS)


@contextlib.contextmanager
def _ticket(store: Store, suite: str, host: str) -> Iterator[str]:
    tags, done = {_SUITE: digest(suite), _HOST: digest(host)}, threading.Event()
    with store.failing_clearly():
        run_id = store.client.create_run(store.experiment(MEMORY_EXPERIMENT), None, tags, "lease").info.run_id

    def beat() -> None:
        while not done.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(StoreError):
                store.set_tags(run_id, {_BEAT: repr(time.time())})

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield run_id
    finally:
        done.set()
        with contextlib.suppress(StoreError), store.failing_clearly():  # it then runs out by itself
            store.client.delete_run(run_id)


class _Rivals:
    """A ticket is dead once its beat has stood still on our own clock, so the hosts' clocks need not agree."""

    def __init__(self, store: Store, suite: str, host: str) -> None:
        self._store, self._suite, self._host = store, digest(suite), digest(host)
        self._first_seen: dict[tuple[str, str | None], float] = {}

    def alive(self, own: str | None = None) -> list[str]:
        found, had_waited = [], bool(self._first_seen)
        for run in self._store.search_named([MEMORY_EXPERIMENT], f"tags.`{_SUITE}` = '{self._suite}'"):
            if (run_id := run.info.run_id) == own:
                continue
            since = self._first_seen.setdefault((run_id, run.data.tags.get(_BEAT)), time.monotonic())
            if run.data.tags.get(_HOST) == self._host or time.monotonic() - since > LEASE_SECONDS:
                with self._store.failing_clearly():
                    self._store.client.delete_run(run_id)
            else:
                found.append(run_id)
        if found and not had_waited:
            progress("waiting for a run on another host to finish judging alerts")
        return found
