"""The MLflow UI: its links, and a server for the embedded store."""

import contextlib
import functools
import os
import sys
import webbrowser
from collections.abc import Callable

from bitwatch.probes.errors import Unavailable, UserError, one_line
from bitwatch.probes.runtimes.child import Child
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.server import LOOPBACK, free_port, serving
from bitwatch.probes.runtimes.settings import DEFAULT_UI_PORT, home_folder, without_password
from bitwatch.tracking.store.client import Store, store_exists
from bitwatch.tracking.store.records import ModelVersion
from bitwatch.tracking.store.runs import newest_experiment

LINKS_SETTING = "BITWATCH_MLFLOW_URL"


def ui_address(port: int = DEFAULT_UI_PORT) -> str:
    return _address(os.environ.get(LINKS_SETTING) or os.environ.get("MLFLOW_TRACKING_URI", ""), port)


@functools.cache  # a report asks for every point
def _address(uri: str, port: int) -> str:
    return without_password(uri).rstrip("/") if uri.startswith("http") else f"http://{LOOPBACK}:{port}"


def runs_link(store: Store, port: int = DEFAULT_UI_PORT) -> str:
    """The list of runs of the suite that ran last. The UI's front page shows none."""
    experiment = newest_experiment(store)
    page = f"experiments/{experiment}/runs" if experiment else "experiments"
    return f"{ui_address(port)}/#/{page}?workflowType=machine_learning"


def run_link(experiment_id: str, run_id: str) -> str:
    return f"{ui_address()}/#/experiments/{experiment_id}/runs/{run_id}?workflowType=machine_learning"


def model_link(model: ModelVersion) -> str:
    return f"{ui_address()}/{model.page}"


def mlflow_server(store: Store, port: int) -> contextlib.AbstractContextManager[Child]:
    command = [sys.executable, "-m", "mlflow", "server", f"--host={LOOPBACK}", f"--port={port}", "--workers=1"]
    variables = {"MLFLOW_BACKEND_STORE_URI": store.uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    return serving("The MLflow UI", command, home_folder(), variables, port, "/health")


def open_ui(port: int = DEFAULT_UI_PORT, browser: bool = True, announce: Callable[[str], None] = print) -> None:
    """Open the list of runs. Unless the store is a server already, this serves it on loopback until interrupted."""
    if not store_exists():
        raise UserError(
            f"{home_folder()} has no runs yet. Run `bitwatch run SUITE` or `bitwatch demo`, or set BITWATCH_HOME."
        )
    store = Store()
    with contextlib.ExitStack() as stack:
        server = None
        if not store.uri.startswith("http"):
            port = free_port(port)
            progress("starting the MLflow UI; Ctrl-C stops it")
            server = stack.enter_context(mlflow_server(store, port))
        link = runs_link(store, port)
        announce(link)
        if browser:
            webbrowser.open(link)
        if server:
            server.wait()
            raise Unavailable(f"The MLflow UI stopped. Its log ends: {one_line(server.log_tail()[-400:])}")
