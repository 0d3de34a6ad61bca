"""The Prefect server that a flow reports to: the one at PREFECT_API_URL, or an embedded one."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from filelock import FileLock

from bitwatch.probes.errors import Unavailable, UserError, one_line
from bitwatch.probes.progress import progress
from bitwatch.probes.runtimes.server import LOOPBACK, free_port, serving
from bitwatch.probes.settings import home_folder, turn_telemetry_off, without_password


@contextlib.contextmanager
def prefect_server() -> Iterator[None]:
    """Import Prefect only inside this block: it reads its home and its telemetry switch on first import."""
    turn_telemetry_off()
    with contextlib.ExitStack() as stack:
        url = os.environ.get("PREFECT_API_URL") or stack.enter_context(_embedded())
        import prefect.main  # noqa: F401 - sets up Prefect's logging
        from prefect.client.orchestration import get_client
        from prefect.settings import PREFECT_API_URL, temporary_settings

        stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
        with get_client(sync_client=True) as client:
            try:
                client.read_flows(limit=1)
            except Exception as error:  # its HTTP client's errors and its own share no base class
                raise Unavailable(
                    without_password(f"Prefect at {url} cannot be used: {one_line(error, 200)}. ")
                    + "Check PREFECT_API_URL, or unset it to use the embedded server."
                ) from None
        # Prefect's log still goes to its server. On the console it would repeat our progress.
        for handler in logging.getLogger().handlers + logging.getLogger("prefect").handlers:
            if handler.name == "console":
                handler.setLevel(logging.ERROR)
        stack.callback(_send_what_is_queued)
        yield


@contextlib.contextmanager
def _embedded() -> Iterator[str]:
    """Our own child, unlike Prefect's ephemeral server, which would outlive a run that is killed."""
    folder = home_folder() / "prefect"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{folder} cannot be written: {error.strerror}. Set BITWATCH_HOME to another folder.") from None
    with contextlib.ExitStack() as stack:
        if "PREFECT_HOME" not in os.environ:
            os.environ["PREFECT_HOME"] = str(folder)
            stack.callback(os.environ.pop, "PREFECT_HOME")
        progress("starting the embedded Prefect server")
        with FileLock(folder / "start.lock"):  # two servers must not migrate one database at once
            port = free_port()
            url = f"http://{LOOPBACK}:{port}/api"
            command = [
                sys.executable,
                "-m",
                "prefect",
                "server",
                "start",
                f"--host={LOOPBACK}",
                f"--port={port}",
                "--no-ui",
            ]
            variables = {"PREFECT_API_URL": url, "PREFECT_HOME": str(folder)}
            stack.enter_context(serving("The embedded Prefect server", command, folder, variables, port, "/api/health"))
        yield url


def _send_what_is_queued() -> None:
    """Task states and logs travel in the background, and must arrive before the server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=30)
    APILogWorker.drain_all(timeout=30)
