"""The files that a series compares against when its baseline is whatever was last accepted."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitwatch.probes.family import Job
from bitwatch.tracking.alerts.events import accepted_news
from bitwatch.tracking.alerts.log import AlertLog
from bitwatch.tracking.alerts.rules import FAILURE, UNVERIFIED
from bitwatch.tracking.store.client import Store
from bitwatch.tracking.store.files import get_file, put_file
from bitwatch.tracking.store.records import Night, digest
from bitwatch.tracking.store.runs import first_kept, read_result


class StoredArchive:
    def __init__(self, night: Night) -> None:
        self._night = night

    @functools.cached_property
    def _store(self) -> Store:
        return Store()

    def keep(self, files: Mapping[str, Path]) -> dict[str, str]:
        return {name: put_file(self._store, file) for name, file in files.items()} if self._night.in_series else {}

    def last_accepted(self, job: Job[Any], cell: str) -> dict[str, Path] | None:
        """Accepting an alert accepts the files of the result that it last told of, and no later ones."""
        series = digest(self._night.suite, job.spec.name, cell, job.pool)
        accepted = accepted_news(logged.event for logged in AlertLog(self._store).read(self._night.suite))
        # A result is unverified, and has files, when it has new inputs for which nothing is accepted.
        run_ids = [news.run_id for news in accepted if news.series == series and news.topic in (FAILURE, UNVERIFIED)]
        for run_id in filter(None, [*reversed(run_ids), first_kept(self._store, self._night.suite, series)]):
            if kept := read_result(self._store, run_id).kept_files:
                return {name: get_file(sha256) for name, sha256 in kept.items()}
        return None
