"""Files that travel to workers as MLflow artifacts, each stored once, under its SHA-256."""

import time
from pathlib import Path

from mlflow.entities import Run

from bitwatch.probes.files.local import link_or_copy, sha256_of
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.scratch import note_use, remove_abandoned, scratch_folder
from bitwatch.probes.runtimes.settings import cache_folder
from bitwatch.tracking.store.client import WHOLE, Store, StoreError
from bitwatch.tracking.store.records import FILES_EXPERIMENT

HASH_TAG, _USED_TAG = "bitwatch.sha256", "bitwatch.used_at"
CONTENT = "content"  # not the file's own, which the artifact proxy may mangle


def cached_files() -> Path:
    return cache_folder() / "files"


def put_file(store: Store, path: Path) -> str:
    sha256 = sha256_of(path)
    if not mark_used(store, sha256):
        progress(f"uploading {path.name}")
        with (
            scratch_folder() as folder,
            store.new_run(FILES_EXPERIMENT, path.name, {HASH_TAG: sha256}) as run_id,
        ):
            link_or_copy(path, Path(folder, CONTENT))
            store.client.log_artifact(run_id, str(Path(folder, CONTENT)))
    return sha256


def mark_used(store: Store, sha256: str) -> bool:
    """For pruning. Returns whether the store has the file."""
    run_ids = _runs_with(store, sha256)
    for run_id in run_ids:
        store.set_tags(run_id, {_USED_TAG: repr(time.time())})
    return bool(run_ids)


def used_at(run: Run) -> float:
    return float(run.data.tags.get(_USED_TAG, run.info.end_time / 1000))


def is_unused(store: Store, run_id: str, since: float) -> bool:
    with store.failing_clearly():
        return used_at(store.client.get_run(run_id)) < since


def get_file(sha256: str) -> Path:
    """From this machine's cache, so that MLflow is asked only the first time."""
    cached = cached_files() / sha256
    if cached.exists():
        note_use(cached)
        return cached
    cached.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(cached.parent)
    store = Store()
    for run_id in _runs_with(store, sha256):
        with store.failing_clearly(), scratch_folder(cached.parent) as folder:
            file = Path(store.client.download_artifacts(run_id, CONTENT, str(folder)))
            if sha256_of(file) == sha256:
                return file.replace(cached)
    raise StoreError(
        f"the file {sha256[:12]} is missing or damaged in the MLflow experiment {FILES_EXPERIMENT}. Check that this "
        "worker has the fleet's MLFLOW_TRACKING_URI; or else delete that file's run, and deploy the suite again."
    )


def _runs_with(store: Store, sha256: str) -> list[str]:
    runs = store.search_named([FILES_EXPERIMENT], f"tags.`{HASH_TAG}` = '{sha256}' and {WHOLE}")
    return [run.info.run_id for run in runs]
