"""Listing and removing what runs have stored."""

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow.entities import Run
from mlflow.utils.mlflow_tags import MLFLOW_LOGGED_ARTIFACTS

from bitwatch.tracking.store.client import WHOLE, Store
from bitwatch.tracking.store.runs import RESULT_FILE

_PRUNED = "bitwatch.pruned"


@dataclass(frozen=True)
class Artifacts:
    store: Store
    run_id: str
    name: str
    tags: dict[str, str]
    uri: str

    @classmethod
    def of(cls, store: Store, run: Run) -> "Artifacts":
        return cls(store, run.info.run_id, run.info.run_name, run.data.tags, run.info.artifact_uri)

    def sizes(self, folder: str | None = None) -> dict[str, int]:
        """In bytes, of each file or folder at the top."""
        with self.store.failing_clearly():
            listed = self.store.repository(self.uri).list_artifacts(folder)
        return {
            each.path: sum(self.sizes(each.path).values()) if each.is_dir else each.file_size or 0 for each in listed
        }

    def remove_all_but_the_result(self) -> None:
        sizes = self.sizes()
        for name in sizes.keys() - {RESULT_FILE}:
            self._remove(name)
        if sizes:  # or they are on another host's disk, and its turn is still to come
            tables = {MLFLOW_LOGGED_ARTIFACTS: "[]"} if MLFLOW_LOGGED_ARTIFACTS in self.tags else {}
            self.store.set_tags(self.run_id, tables | {_PRUNED: "true"})

    def remove_with_the_run(self) -> None:
        """The run goes first, so that a kill in between leaves none whose file is missing."""
        names = self.sizes()
        with self.store.failing_clearly():
            self.store.client.delete_run(self.run_id)
        for name in names:
            self._remove(name)

    def _remove(self, name: str) -> None:
        with self.store.failing_clearly():
            self.store.repository(self.uri).delete_artifacts(name)


def unpruned_cells(store: Store, experiments: list[str], before: float) -> Iterator[Artifacts]:
    """Of the runs that ended before that time, and that alerts have seen."""
    tags = f"tags.`bitwatch.result` != '' and tags.`{_PRUNED}` IS NULL and tags.`bitwatch.unjudged` IS NULL"
    return ended_before(store, experiments, tags, before)


def ended_before(store: Store, experiments: list[str], condition: str, before: float) -> Iterator[Artifacts]:
    runs = store.search(experiments, f"{condition} and {WHOLE} and attributes.end_time < {int(1000 * before)}")
    return (Artifacts.of(store, run) for run in runs)
