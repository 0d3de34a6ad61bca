"""The Prefect server that a flow reports to: the one at PREFECT_API_URL, or an embedded one."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from bitwatch.flows.launch import module_arguments
from bitwatch.probes.errors import Unavailable, UserError, one_line
from bitwatch.probes.runtimes.child import Child
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.server import ON_LOOPBACK, Listening, free_port, serving
from bitwatch.probes.runtimes.settings import home_folder, turn_telemetry_off, without_password


@contextlib.contextmanager
def prefect_server(url: str | None = None, login: str | None = None) -> Iterator[None]:
    """Import Prefect only inside this block: it reads its home and its telemetry switch on first import."""
    turn_telemetry_off()
    with contextlib.ExitStack() as stack:
        url = url or os.environ.get("PREFECT_API_URL")
        if not url:
            url, _ = stack.enter_context(embedded_prefect(home_folder() / "prefect"))
        import prefect.main  # noqa: F401 - sets up Prefect's logging
        from prefect.client.orchestration import get_client
        from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

        stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
        if login:
            stack.enter_context(temporary_settings({PREFECT_API_AUTH_STRING: login}))
        with get_client(sync_client=True) as client:
            try:
                client.read_flows(limit=1)
            except Exception as error:  # its HTTP client's errors and its own share no base class
                raise Unavailable(
                    without_password(f"Prefect at {url} cannot be used: {one_line(error, 200)}. ")
                    + "Check that it is running, and check PREFECT_API_URL and PREFECT_API_AUTH_STRING."
                ) from None
        # Prefect's log still goes to its server. On the console it would repeat our progress.
        for handler in logging.getLogger().handlers + logging.getLogger("prefect").handlers:
            if handler.name == "console":
                handler.setLevel(logging.ERROR)
        stack.callback(_send_what_is_queued)
        yield


def require_fleet_servers() -> None:
    if missing := [name for name in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI") if not os.environ.get(name)]:
        raise UserError(
            f"a fleet needs {' and '.join(missing)} to name its servers. For one machine, use `bitwatch serve`."
        )


@contextlib.contextmanager
def embedded_prefect(
    folder: Path, port: int = 0, ui: bool = False, listening: Listening = ON_LOOPBACK
) -> Iterator[tuple[str, Child]]:
    """Our own child, unlike Prefect's ephemeral server, which would outlive a run that is killed. Gives its URL."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{folder} cannot be written: {error.strerror}. Set BITWATCH_HOME to another folder.") from None
    with contextlib.ExitStack() as stack:
        if "PREFECT_HOME" not in os.environ:
            os.environ["PREFECT_HOME"] = str(folder)
            stack.callback(os.environ.pop, "PREFECT_HOME")
        progress("starting the embedded Prefect server")
        with _starting_in(folder):
            port = port or free_port()
            url = f"http://{listening.own_host}:{port}/api"
            options = [f"--host={listening.host}", f"--port={port}", "--ui" if ui else "--no-ui"]
            variables = {
                "PREFECT_API_URL": url,
                "PREFECT_HOME": str(folder),
                "PREFECT_SERVER_UI_API_URL": "/api",
                "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
                # Kept in memory, a lease would be forgotten at a restart, and its slot never freed.
                "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
            }
            if listening.login:
                variables["PREFECT_SERVER_API_AUTH_STRING"] = listening.login
            if not ui:  # a night uses no block, and the catalogue takes a sixth of a first start
                variables["PREFECT_API_BLOCKS_REGISTER_ON_START"] = "false"
            command = [sys.executable, *module_arguments("prefect", "server", "start", *options)]
            server = stack.enter_context(
                serving(
                    "The embedded Prefect server", command, folder, variables, port, "/api/health", listening.own_host
                )
            )
        yield url, server


@contextlib.contextmanager
def _starting_in(folder: Path) -> Iterator[None]:
    """Some of Prefect's migrations cannot run again once cut short, so a database that never served is thrown away."""
    database, unfinished = folder / "prefect.db", folder / "first-start"
    with FileLock(folder / "start.lock"):  # two servers must not migrate one database at once
        if unfinished.exists() or not database.exists():
            unfinished.touch()
            # The memo says what has been registered in the database.
            for file in [*folder.glob(f"{database.name}*"), *folder.glob("memo_store.toml")]:
                file.unlink()
        try:
            yield
        except Unavailable as error:
            if unfinished.exists():
                raise
            remedy = f"If its database is at fault, remove {folder}. No result or alert is kept there."
            raise Unavailable(f"{error} {remedy}") from None
        unfinished.unlink(missing_ok=True)


def _send_what_is_queued() -> None:
    """Task states and logs travel in the background, and must arrive before the server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=30)
    APILogWorker.drain_all(timeout=30)
