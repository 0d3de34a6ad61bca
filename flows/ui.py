"""Opening the MLflow UI."""

import contextlib
import webbrowser
from collections.abc import Callable

from bitwatch.dashboards.report import redraw_report
from bitwatch.probes.errors import Unavailable, UserError, one_line
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.server import free_port
from bitwatch.probes.runtimes.settings import DEFAULT_UI_PORT, home_folder
from bitwatch.tracking.store.client import Store, store_exists
from bitwatch.tracking.store.ui import mlflow_server, runs_link, ui_address


def open_ui(port: int = DEFAULT_UI_PORT, browser: bool = True, announce: Callable[[str], None] = print) -> None:
    """Open the list of runs. Unless the store is a server already, this serves it on loopback until interrupted."""
    if not store_exists():
        raise UserError(
            f"{home_folder()} has no runs yet. Run `bitwatch run SUITE` or `bitwatch demo`, or set BITWATCH_HOME."
        )
    store, linked_to = Store(), ui_address()
    with contextlib.ExitStack() as stack:
        server = None
        if not store.uri.startswith("http"):
            port = free_port(port)
            progress("starting the MLflow UI; Ctrl-C stops it")
            server = stack.enter_context(mlflow_server(store, port))
        if ui_address() != linked_to:
            redraw_report()
        announce(link := runs_link(store))
        if browser:
            webbrowser.open(link)
        if server:
            server.wait()
            raise Unavailable(f"The MLflow UI stopped. Its log ends: {one_line(server.log_tail()[-400:])}")
