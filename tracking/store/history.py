"""Every series' runs, with a file that remembers them, since MLflow gives only some 400 runs a second."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import from_json, to_json

from bitwatch.probes.files.local import write_whole
from bitwatch.probes.result import Status
from bitwatch.tracking.store.client import Store, store_key
from bitwatch.tracking.store.records import RunRecord, digest
from bitwatch.tracking.store.runs import IN_A_SERIES, once_each, record_of

OVERLAP_SECONDS = 24 * 3600
"""Runs this recent are read again, since the jobs of one night reach the store in any order."""
TRUSTED_SECONDS = 7 * 24 * 3600
"""After this, all is read again, for whatever has been edited by hand."""
_LAYOUT = digest(*RunRecord.__annotations__)


@dataclass
class _Cache:
    read_whole_at: float
    records: dict[str, RunRecord]


def read_history(store: Store, cache: Path) -> list[RunRecord]:
    """As `series_records`. The cache is only ever a short cut: if the store has other runs than it, all are read."""
    experiments, now = store.all_experiments(), time.time()
    known = _load(cache)
    if known is None or not 0 <= now - known.read_whole_at < TRUSTED_SECONDS or not _update(store, experiments, known):
        known = _Cache(now, _search(store, experiments, IN_A_SERIES))
    _save(cache, known)
    return once_each(known.records.values())


def _search(store: Store, experiments: list[str], condition: str) -> dict[str, RunRecord]:
    return {run.info.run_id: record_of(run) for run in store.search(experiments, condition)}


def _update(store: Store, experiments: list[str], known: _Cache) -> bool:
    """Whether it is now whole. A run that was uploaded late, restored or purged shows in the count."""
    now = time.time()
    newest = max((each.finished_at for each in known.records.values() if each.finished_at <= now), default=0)
    since_ms = int(1000 * max(0, newest - OVERLAP_SECONDS))
    deleted = {run.info.run_id for run in store.search(experiments, IN_A_SERIES, deleted=True)}
    older = {
        run_id: each
        for run_id, each in known.records.items()
        if round(1000 * each.finished_at) < since_ms and run_id not in deleted and each.experiment_id in experiments
    }
    known.records = older | _search(store, experiments, f"{IN_A_SERIES} and attributes.end_time >= {since_ms}")
    return store.has_exactly(len(older), experiments, f"{IN_A_SERIES} and attributes.end_time < {since_ms}")


def _load(cache: Path) -> _Cache | None:
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
        saved = from_json(cache.read_bytes())
        if saved["of"] == [_LAYOUT, store_key()]:
            records = [
                RunRecord(**row | {"facts": saved["facts"][row["facts"]], "status": Status(row["status"])})
                for row in saved["records"]
            ]
            return _Cache(float(saved["read_whole_at"]), {each.run_id: each for each in records})
    return None


def _save(cache: Path, known: _Cache) -> None:
    """A series' facts seldom change, so each set is written once."""
    places: dict[tuple[tuple[str, str], ...], int] = {}
    rows = [
        vars(each) | {"facts": places.setdefault(tuple(each.facts.items()), len(places))}
        for each in known.records.values()
    ]
    saved = {"of": [_LAYOUT, store_key()], "read_whole_at": known.read_whole_at, "facts": list(map(dict, places))}
    write_whole(cache, to_json(saved | {"records": rows}).decode())
