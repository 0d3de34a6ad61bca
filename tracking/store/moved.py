"""Opening a home that has been moved, copied or restored elsewhere. MLflow records artifacts by absolute path."""

import contextlib
import sqlite3
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.settings import home_folder
from bitwatch.tracking.store.records import digest
from bitwatch.tracking.store.schema import BUSY_SECONDS

_EARLIER_HOMES = "earlier-homes.txt"
_URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def earlier_homes() -> list[Path]:
    with contextlib.suppress(FileNotFoundError):
        return list(map(_path_of, (home_folder() / _EARLIER_HOMES).read_text(encoding="utf-8").split()))
    return []


def follow_move(database: Path, is_embedded: bool) -> None:
    """Several homes may share a store that lies in none of them, so that follows only a home which has gone."""
    home = home_folder()
    with contextlib.closing(sqlite3.connect(database, BUSY_SECONDS)) as connection:
        moved = set()
        for name, location in connection.execute("select name, artifact_location from experiments").fetchall():
            earlier, found, folder = (location or "").rpartition("/artifacts/")
            if found and folder == digest(name) and earlier.startswith("file:") and earlier != home.as_uri():
                has_come_here = not _path_of(location).exists() and (home / "artifacts" / folder).exists()
                if has_come_here or (is_embedded and _path_of(earlier).resolve() != home.resolve()):
                    moved.add(earlier)
        for earlier in moved:
            with (home / _EARLIER_HOMES).open("a", encoding="utf-8") as file:
                print(earlier, file=file)
            with connection:
                _rewrite(connection, earlier, home)
            progress(f"the store was in {_path_of(earlier)}, and now finds its files in {home}")


def _rewrite(connection: sqlite3.Connection, earlier: str, home: Path) -> None:
    uris = {"old": f"{earlier}/artifacts/", "new": f"{home.as_uri()}/artifacts/"}
    for table, column in _URI_COLUMNS:
        connection.execute(
            f"update {table} set {column} = :new || substr({column}, length(:old) + 1) where instr({column}, :old) = 1",
            uris,
        )
    connection.execute(
        "update tags set value = replace(value, ?, ?) where key in ('bitwatch.cause', 'bitwatch.alert.cause')",
        [f" {folder / 'reproducers'}/".encode(errors="replace").decode() for folder in (_path_of(earlier), home)],
    )


def _path_of(uri: str) -> Path:
    return Path(url2pathname(urlsplit(uri).path))
