"""Bringing the embedded database up to the schema of a newer MLflow, which refuses to open it until then."""

import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

from bitwatch.probes.errors import Unavailable, one_line
from bitwatch.probes.runtimes.child import Child
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.settings import sqlite_uri

UPGRADE_SECONDS = 3600


def upgrade_schema(database: Path) -> None:
    """MLflow's migrations are no transaction, so they run on a copy. The database as it was stays beside it."""
    work, backup = database.with_suffix(".upgrading"), database.with_suffix(f".before-{time.strftime('%Y%m%d-%H%M%S')}")
    progress(f"upgrading {database} for this release of MLflow")
    try:
        _copy(database, work)
        command = [sys.executable, "-m", "mlflow", "db", "upgrade", sqlite_uri(work)]
        with Child(command, database.parent) as child:
            if child.finish(UPGRADE_SECONDS)[0]:
                said = one_line(child.log_tail().rpartition("\n")[2], 150)
                raise Unavailable(f"its schema cannot be upgraded. If a newer MLflow wrote it, install that. {said}")
        _copy(database, backup)
        _copy(work, database)
    finally:
        work.unlink(missing_ok=True)
    progress(f"its earlier state is in {backup}")


def _copy(source: Path, target: Path) -> None:
    """SQLite's own way, which is whole or nothing and minds whoever else has either open."""
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)
