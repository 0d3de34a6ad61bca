"""Making, repairing and upgrading an SQLite store.

MLflow's migrations are no transaction, and one that is cut short can never be run again. So they run only on a draft,
which takes the store's place once it is whole.
"""

import contextlib
import shutil
import sqlite3
import sys
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from bitwatch.probes.errors import Unavailable, one_line
from bitwatch.probes.runtimes.child import Child
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.settings import sqlite_uri

UPGRADE_SECONDS = 3600
BUSY_SECONDS = 30
# The rows that MLflow itself puts into a new store.
_SEEDED = {"alembic_version": "true", "experiments": "name = 'Default'", "workspaces": "name = 'default'"}
_WAY_OUT = "It is left as it is. Restore it from a backup, or move it away to start a new store."


@dataclass(frozen=True)
class Contents:
    finished: bool = False
    """MLflow once made it to the end. Its last step is to add the default experiment."""
    has_every_table: bool = False
    user_table: str | None = None
    """A table that holds something of the user's, if any does."""

    @property
    def needs_making(self) -> bool:
        return not self.finished and not self.user_table


def sqlite_file(uri: str) -> Path | None:
    """None for any other kind of store."""
    if not uri.startswith("sqlite"):
        return None
    from sqlalchemy import make_url

    name = make_url(uri).database
    return Path(name).resolve() if name and not name.startswith((":memory:", "file:")) else None


def is_half_made(uri: str) -> bool:
    """Whether it is a file that holds nothing, and that opening it will make again."""
    database = sqlite_file(uri)
    with contextlib.suppress(Unavailable):  # opening it will say why
        return database is not None and database.exists() and read_contents(database).needs_making
    return False


def open_database(uri: str, database: Path, embedded: bool) -> MlflowClient:
    """Only the embedded store is upgraded, since another may be shared with an older MLflow."""
    contents = read_contents(database)
    if contents.needs_making:
        database.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(database.with_name(f".{database.name}.lock")):  # several homes may name one file
            if read_contents(database).needs_making:
                create_database(database)
        contents = read_contents(database)
    # Where a table is missing, MLflow would run its migrations in place.
    if contents.has_every_table or not embedded:
        try:
            return MlflowClient(uri, uri)
        except MlflowException as error:
            if not embedded or "out-of-date database schema" not in str(error):
                raise
    if contents.user_table:
        _upgrade(database, contents.user_table)
    else:
        create_database(database)
    return MlflowClient(uri, uri)


def read_contents(database: Path) -> Contents:
    # Slow to import, and no use with a server. Only from here does it know every table.
    from mlflow.store.db.utils import Base  # type: ignore[attr-defined]

    if not database.exists():
        return Contents()
    try:
        # Reading rolls back the journal that a killed writer left.
        with contextlib.closing(sqlite3.connect(database, BUSY_SECONDS)) as connection:
            listed = connection.execute("select name from sqlite_master where type in ('table', 'view')")
            tables = {name for (name,) in listed if not name.startswith("sqlite_")}

            def has_row(table: str, condition: str = "true") -> bool:
                query = f"select 1 from {table} where {condition} limit 1"
                return table in tables and connection.execute(query).fetchone() is not None

            def is_users(table: str) -> bool:
                name = table.removeprefix("_alembic_tmp_")  # a migration's copy of a table
                is_mlflows = name in Base.metadata.tables or name in _SEEDED
                return not is_mlflows or has_row(table, f"not ({_SEEDED.get(name, 'false')})")

            return Contents(
                finished=has_row("alembic_version") and has_row("experiments"),
                has_every_table=tables >= Base.metadata.tables.keys(),
                user_table=next(filter(is_users, ["runs", *sorted(tables)]), None),
            )
    except sqlite3.OperationalError as error:
        raise Unavailable(f"it cannot be read: {error}. Check its permissions and its disk.") from None
    except sqlite3.DatabaseError as error:
        raise Unavailable(f"it is damaged: {error}. {_WAY_OUT}") from None


def create_database(database: Path) -> None:
    """Make an empty store, in place of one that holds nothing if that is there."""
    try:
        with _draft_of(database) as draft:
            # In a thread, where Ctrl-C never lands: Alembic's tidying would turn it into an error of the database.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(MlflowClient, sqlite_uri(draft), sqlite_uri(draft)).result()
            if database.exists():
                _copy(draft, database)
                progress(f"{database} was half-made or out of date, and held no run, so it has been made again")
                return
            # SQLite would apply to the new file what was left beside a deleted one.
            for ending in ("-journal", "-wal", "-shm"):
                Path(f"{database}{ending}").unlink(missing_ok=True)
            draft.replace(database)
    except Exception as error:  # the system's, SQLite's, SQLAlchemy's or MLflow's
        cause = one_line(str(error).partition("\n")[0], 150).rstrip(".")
        raise Unavailable(f"it cannot be made: {cause}. Check that its disk is not full or read-only.") from None


def _upgrade(database: Path, user_table: str) -> None:
    """The database as it was stays beside it."""
    backup = database.with_suffix(f".before-{time.strftime('%Y%m%d-%H%M%S')}")
    progress(f"upgrading {database} for this release of MLflow")
    with _draft_of(database) as draft:
        _copy(database, draft)
        with Child([sys.executable, "-m", "mlflow", "db", "upgrade", sqlite_uri(draft)], database.parent) as child:
            if child.finish(UPGRADE_SECONDS)[0]:
                errors = [line for line in child.log_tail().splitlines() if "Error" in line]
                raise Unavailable(
                    f"its schema cannot be upgraded ({one_line(errors[-1] if errors else 'no reason given', 150)}). "
                    "If a newer MLflow wrote it, install that. If not, it is half-made or damaged, and cannot be made "
                    f'again, since its table "{one_line(user_table, 60)}" holds data. {_WAY_OUT}'
                )
        _copy(database, backup)
        _copy(draft, database)
    progress(f"its earlier state is in {backup}")


@contextlib.contextmanager
def _draft_of(database: Path) -> Iterator[Path]:
    """What a killed attempt left in the folder goes with it."""
    folder = database.with_name(f".{database.name}.draft")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder / uuid.uuid4().hex  # MLflow remembers each name as a store that it has made
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _copy(source: Path, target: Path) -> None:
    """SQLite's own way, which is whole or nothing and minds whoever else has either open."""
    with contextlib.closing(sqlite3.connect(source)) as old, contextlib.closing(sqlite3.connect(target)) as new:
        old.backup(new)
