"""The connection to MLflow: the embedded SQLite store, or the server that MLFLOW_TRACKING_URI names."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast
from urllib.parse import urlsplit

import requests
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities import Run, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.search_utils import SearchUtils

from bitwatch.probes.errors import Unavailable, one_line
from bitwatch.probes.runtimes.progress import silence_loggers
from bitwatch.probes.runtimes.scratch import scratch_folder
from bitwatch.probes.runtimes.settings import home_folder, named_store, sqlite_uri, without_password
from bitwatch.tracking.store.moved import earlier_homes, follow_move
from bitwatch.tracking.store.records import ALERTS_EXPERIMENT, digest
from bitwatch.tracking.store.schema import open_database, sqlite_file
from bitwatch.tracking.store.timeouts import TimedClient, Value, answer_of

MAX_VALUE_LENGTH = 5000  # within the limits for both params and tags
MAX_RUN_NAME_LENGTH = 250
WHOLE = "attributes.status = 'FINISHED'"
HEALTH_SECONDS = 3
_DATABASES = ("postgresql", "mysql", "mssql")

# It prints a traceback, or the whole URI, for errors that it also raises.
silence_loggers("mlflow.store.db.utils")


class StoreError(Unavailable):
    """MLflow is down, damaged or refuses a write."""


def embedded_database() -> Path:
    return home_folder() / "mlflow.db"


def tracking_uri() -> str:
    return named_store() or sqlite_uri(embedded_database())


def is_embedded() -> bool:
    return named_store() is None


def store_key(uri: str | None = None) -> str:
    return digest(without_password(uri or tracking_uri()).rstrip("/"))


def own_store_keys() -> list[str]:
    """With those that the embedded store had before its home was moved."""
    earlier = [sqlite_uri(home / embedded_database().name) for home in earlier_homes()] if is_embedded() else []
    return [store_key(), *map(store_key, earlier)]


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://", "databricks"))


def store_exists() -> bool:
    return bool(os.environ.get("MLFLOW_TRACKING_URI")) or embedded_database().exists()


def storable(text: str, most: int = MAX_VALUE_LENGTH) -> str:
    """PostgreSQL refuses NUL and overlong values that SQLite takes."""
    return text.replace("\0", "").encode(errors="replace").decode()[:most]


def _check_it_answers(uri: str) -> None:
    """MLflow would try again and again with a server or a database that is down. Any answer will do."""
    scheme = urlsplit(uri).scheme.partition("+")[0]
    if scheme in ("http", "https"):
        with contextlib.suppress(requests.exceptions.SSLError):  # MLflow has settings of its own for certificates
            requests.get(f"{uri.rstrip('/')}/health", timeout=HEALTH_SECONDS, allow_redirects=False)
    elif scheme in _DATABASES:
        import sqlalchemy  # slow to import, and no use with a server

        with sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect() as connection:
            connection.exec_driver_sql("select 1")


class Store:
    def __init__(self) -> None:
        self.uri = tracking_uri()
        self._experiments: dict[str, str] = {}
        with self.failing_clearly(), contextlib.ExitStack() as stack:
            database = sqlite_file(self.uri)
            if not database:
                answer_of(lambda: _check_it_answers(self.uri), self._ping, is_large=False)
            if not is_server(self.uri):
                # Processes that create or upgrade one database at the same time crash in its migrations.
                home_folder().mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(home_folder() / "mlflow.lock"))
            if database:
                self.client = open_database(self.uri, database, is_embedded())
                follow_move(database, database == embedded_database().resolve())
            else:
                client = self.waiting_for(lambda: MlflowClient(self.uri, self.uri))
                self.client = cast(MlflowClient, TimedClient(client, self._ping))

    def waiting_for(self, call: Callable[[], Value]) -> Value:
        """For a call to MLflow that does not go through `client`."""
        return call() if self.uri.startswith("sqlite") else answer_of(call, self._ping, is_large=True)

    def _ping(self) -> None:
        if is_server(self.uri):
            MlflowClient(self.uri, self.uri).get_experiment_by_name(ALERTS_EXPERIMENT)
        else:
            _check_it_answers(self.uri)

    @contextlib.contextmanager
    def failing_clearly(self) -> Iterator[None]:
        outer = sys.exception()
        try:
            yield
        except StoreError:
            raise
        except Exception as error:  # MLflow lets through the errors of SQLAlchemy, requests and each artifact store
            # Ctrl-C breaks the connection, and the error of whatever then tidies up takes its place.
            earlier = error.__context__
            while earlier and earlier is not outer:
                if isinstance(earlier, KeyboardInterrupt | SystemExit):
                    raise earlier from None
                earlier = earlier.__context__
            cause = error if isinstance(error, Unavailable) else one_line(error, 300)
            raise StoreError(without_password(f"MLflow at {self.uri} failed: {cause}")) from None

    def has_experiment(self, name: str) -> bool:
        """Whether the name is taken, if only by a deleted experiment."""
        with self.failing_clearly():
            return self.client.get_experiment_by_name(name) is not None

    def find_experiment(self, name: str) -> str | None:
        if name not in self._experiments:
            with self.failing_clearly():
                found = self.client.get_experiment_by_name(name)
            if found is None:
                return None
            if found.lifecycle_stage != "active":
                raise StoreError(
                    f'the MLflow experiment "{name}" is deleted, and keeps its name. '
                    f"Restore it with `mlflow experiments restore -x {found.experiment_id}`, or rename the suite."
                )
            self._experiments[name] = found.experiment_id
        return self._experiments[name]

    def experiment(self, name: str) -> str:
        """The id of the experiment, which is created if need be."""
        if found := self.find_experiment(name):
            return found
        # Left to itself, a direct store writes artifacts to ./mlruns of whichever process logs.
        artifacts = None if is_server(self.uri) else (home_folder() / "artifacts" / digest(name)).as_uri()
        tags = {"mlflow.experimentKind": "custom_model_development"}  # so that the UI shows runs, not traces
        with self.failing_clearly():
            try:
                return self.client.create_experiment(name, artifacts, tags)
            except MlflowException:
                if found := self.find_experiment(name):  # another run was first
                    return found
                raise

    def experiment_tags(self, name: str) -> dict[str, str]:
        with self.failing_clearly():
            found = self.client.get_experiment_by_name(name)
        return dict(found.tags) if found else {}

    def set_experiment_tag(self, name: str, key: str, value: str) -> None:
        with self.failing_clearly():
            self.client.set_experiment_tag(self.experiment(name), key, storable(value))

    @contextlib.contextmanager
    def new_run(self, experiment: str, name: str, tags: dict[str, str], start_ms: int | None = None) -> Iterator[str]:
        """Gives its id. It is finished, and so WHOLE, only if the block ends well."""
        with self.failing_clearly():
            name = storable(name, MAX_RUN_NAME_LENGTH)
            run_id = self.client.create_run(self.experiment(experiment), start_ms, tags, name).info.run_id
            yield run_id
            self.client.set_terminated(run_id)

    def set_tags(self, run_id: str, tags: Mapping[str, str]) -> None:
        with self.failing_clearly():
            self.client.log_batch(run_id, tags=[RunTag(key, storable(value)) for key, value in tags.items()])

    def read_file(self, run_id: str, name: str, artifacts: str | None = None) -> bytes:
        """`artifacts` is the run's artifact URI, which MLflow otherwise takes three queries to find."""
        with self.failing_clearly(), scratch_folder() as folder:
            if artifacts:
                return self.download(f"{artifacts}/{name}", folder).read_bytes()
            return Path(self.client.download_artifacts(run_id, name, str(folder))).read_bytes()

    def repository(self, artifacts: str) -> ArtifactRepository:
        """By a run's artifact URI. From its id, MLflow would first read the whole run."""
        found = get_artifact_repository(artifacts, tracking_uri=self.uri)
        return cast(ArtifactRepository, found if self.uri.startswith("sqlite") else TimedClient(found, self._ping))

    def download(self, uri: str, folder: Path) -> Path:
        with self.failing_clearly():
            return Path(self.waiting_for(lambda: download_artifacts(uri, dst_path=str(folder), tracking_uri=self.uri)))

    def all_experiments(self) -> list[str]:
        return list(self.experiment_names().values())

    def experiment_names(self) -> dict[str, str]:
        """With their ids."""
        ids: dict[str, str] = {}
        token = None
        with self.failing_clearly():
            while True:
                page = self.client.search_experiments(page_token=token)
                ids |= {experiment.name: experiment.experiment_id for experiment in page}
                if not (token := page.token):
                    return ids

    def search_named(self, names: Sequence[str], condition: str, most: int | None = None) -> list[Run]:
        """In those of the named experiments that exist. It creates none."""
        return self.search([found for name in names if (found := self.find_experiment(name))], condition, most)

    def has_exactly(self, count: int, experiments: Sequence[str], condition: str) -> bool:
        """MLflow cannot count, but it can start a page anywhere. A server with page tokens of its own gives False."""
        skipped = max(0, count - 1)
        token = SearchUtils.create_page_token(skipped).decode()
        with self.failing_clearly(), contextlib.suppress(MlflowException):
            page = self.client.search_runs(list(experiments), condition, max_results=2, page_token=token)
            return skipped + len(page) == count
        return False

    def search(
        self, experiments: Sequence[str], condition: str, most: int | None = None, deleted: bool = False
    ) -> list[Run]:
        """Runs, newest first."""
        runs: dict[str, Run] = {}  # a page can repeat a run
        token, view = None, ViewType.DELETED_ONLY if deleted else ViewType.ACTIVE_ONLY
        with self.failing_clearly():
            while experiments:
                page = self.client.search_runs(list(experiments), condition, view, most or 1000, page_token=token)
                runs |= {run.info.run_id: run for run in page}
                if most or not (token := page.token):
                    break
        return list(runs.values())
