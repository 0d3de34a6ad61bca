"""Files that travel to workers as MLflow artifacts, each stored once, under its SHA-256."""

import tempfile
from pathlib import Path

from bitwatch.probes.files.local import link_or_copy, sha256_of
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.settings import cache_folder
from bitwatch.tracking.store.client import WHOLE, Store, StoreError
from bitwatch.tracking.store.records import FILES_EXPERIMENT

_TAG = "bitwatch.sha256"
_NAME = "content"  # not the file's own, which the artifact proxy may mangle


def put_file(store: Store, path: Path) -> str:
    sha256 = sha256_of(path)
    if not _runs_with(store, sha256):
        progress(f"uploading {path.name}")
        with (
            tempfile.TemporaryDirectory(prefix="bitwatch-") as folder,
            store.new_run(FILES_EXPERIMENT, path.name, {_TAG: sha256}) as run_id,
        ):
            link_or_copy(path, Path(folder, _NAME))
            store.client.log_artifact(run_id, str(Path(folder, _NAME)))
    return sha256


def get_file(sha256: str) -> Path:
    """From this machine's cache, so that MLflow is asked only the first time."""
    cached = cache_folder() / "files" / sha256
    if cached.exists():
        return cached
    cached.parent.mkdir(parents=True, exist_ok=True)
    store = Store()
    for run_id in _runs_with(store, sha256):
        with store.failing_clearly(), tempfile.TemporaryDirectory(dir=cached.parent) as folder:
            file = Path(store.client.download_artifacts(run_id, _NAME, folder))
            if sha256_of(file) == sha256:
                return file.replace(cached)
    raise StoreError(
        f"the file {sha256[:12]} is missing or damaged in the MLflow experiment {FILES_EXPERIMENT}. Check that this "
        "worker has the fleet's MLFLOW_TRACKING_URI; or else delete that file's run, and deploy the suite again."
    )


def _runs_with(store: Store, sha256: str) -> list[str]:
    runs = store.search_named([FILES_EXPERIMENT], f"tags.`{_TAG}` = '{sha256}' and {WHOLE}")
    return [run.info.run_id for run in runs]
