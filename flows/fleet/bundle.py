"""A suite and its local files, packed for workers that have no checkout and no shared disk."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from bitwatch.flows.suite import Suite, load_suite, suite_from
from bitwatch.probes.errors import UserError
from bitwatch.probes.family import family_named
from bitwatch.probes.files.local import link_or_copy, locate
from bitwatch.probes.result import FORMAT
from bitwatch.probes.runtimes.scratch import scratch_folder
from bitwatch.probes.runtimes.settings import cache_folder
from bitwatch.tracking.store.client import Store
from bitwatch.tracking.store.files import get_file, mark_used, put_file

PREFIX = "sha256:"
DEPLOYED_TAG = "bitwatch.deployed"
BUNDLE_NAME = "suite.json"
_SECRET_KEYS = ("notify", "heartbeat")


class SentPath(BaseModel):
    """One path that a probe names. Its own paths are relative to the folder that holds all of it."""

    probe: str
    written: str
    entry: str
    files: dict[str, str]
    programs: list[str]


class Bundle(BaseModel):
    format: int = FORMAT
    table: dict[str, Any]
    """The suite, without its alert URLs."""
    parcels: list[SentPath]


def unpacked_folder() -> Path:
    return cache_folder() / "unpacked"


def pack(suite: Suite, store: Store) -> str:
    """Returns the source by which workers ask for it."""
    folder, parcels = suite.path.absolute().parent, []
    for probe in suite.probes:
        try:
            for written, files in family_named(probe.family).files(probe, folder).items():
                parcels.append(_sent_path(store, probe.name, written, locate(written, folder), files))
        except (UserError, OSError) as error:
            raise UserError(
                f'{suite.path}, probe "{probe.name}": {error} For a worker\'s own file, use a ${{VARIABLE}}.'
            ) from None
    alerts = {key: value for key, value in suite.table.get("alerts", {}).items() if key not in _SECRET_KEYS}
    bundle = Bundle(table=suite.table | {"name": suite.name, "alerts": alerts}, parcels=parcels)
    with scratch_folder() as scratch:
        (file := scratch / BUNDLE_NAME).write_text(bundle.model_dump_json(indent=1), encoding="utf-8")
        return PREFIX + put_file(store, file)


def note_deployed(store: Store, suite: str, source: str) -> None:
    """For pruning. A night that is under way still needs the bundle that this one replaces."""
    if earlier := store.experiment_tags(suite).get(DEPLOYED_TAG):
        mark_used(store, earlier.removeprefix(PREFIX))
    store.set_experiment_tag(suite, DEPLOYED_TAG, source)


def open_suite(source: str, unpack: tuple[str, Path] | None = None) -> Suite:
    """`source` is a bundle, or a suite file on this machine. `unpack` names a probe, and a folder for its files."""
    if not source.startswith(PREFIX):
        return load_suite(Path(source))
    bundle = Bundle.model_validate_json(get_file(source.removeprefix(PREFIX)).read_bytes())
    if unpack is None:
        return suite_from(bundle.table, Path("the deployed suite"))
    sent = {}
    for number, parcel in enumerate(each for each in bundle.parcels if each.probe == unpack[0]):
        root = unpack[1] / str(number)
        for name, sha256 in parcel.files.items():
            _place(get_file(sha256), _inside(root, name), name in parcel.programs)
        sent[parcel.written] = _inside(root, parcel.entry)
    return replace(suite_from(bundle.table, unpack[1] / "suite.toml"), sent=sent)


def _sent_path(store: Store, probe: str, written: str, entry: Path, files: list[Path]) -> SentPath:
    paths = {Path(os.path.normpath(file)): file for file in files}
    entry = Path(os.path.normpath(entry))
    root = os.path.commonpath([path.parent for path in (entry, *paths)])
    named = {str(path.relative_to(root)): file for path, file in paths.items()}
    return SentPath(
        probe=probe,
        written=written,
        entry=str(entry.relative_to(root)),
        files={name: put_file(store, file) for name, file in named.items()},
        programs=[name for name, file in named.items() if file.stat().st_mode & 0o100],
    )


def _inside(root: Path, name: str) -> Path:
    if name.startswith("/") or ".." in Path(name).parts:
        raise UserError(f'the deployed suite names a file outside its folder, "{name}". Deploy it again.')
    return root / name


def _place(cached: Path, place: Path, is_program: bool) -> None:
    # A link shares its content with the cache, so it is read-only: a probe's code cannot change the next night's files.
    cached.chmod(0o555 if is_program or cached.stat().st_mode & 0o100 else 0o444)
    link_or_copy(cached, place)
