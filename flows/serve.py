"""The whole service on one machine."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from bitwatch.flows.prefect_server import embedded_prefect, prefect_server
from bitwatch.flows.suite import Suite, load_suite, read_toml
from bitwatch.flows.targets import check_targets
from bitwatch.flows.worker import Workers
from bitwatch.probes.errors import Unavailable, UserError, one_line
from bitwatch.probes.runtimes.child import Child
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.server import LOOPBACK, Listening, free_port
from bitwatch.probes.runtimes.settings import DEFAULT_PREFECT_PORT, DEFAULT_UI_PORT, home_folder, number_setting
from bitwatch.tracking.store.records import digest

if TYPE_CHECKING:
    from bitwatch.tracking.store.client import Store

AUTH_SETTING = "BITWATCH_SERVE_AUTH"
_DEPLOYMENT = "served"


def serve_suite(
    suite: str | Path,
    *,
    mlflow_port: int = DEFAULT_UI_PORT,
    prefect_port: int = DEFAULT_PREFECT_PORT,
    host: str = LOOPBACK,
    now: bool = False,
    announce: Callable[[str], None] = print,
) -> None:
    """Run a suite on its schedule until interrupted. Each night reads the file and its models afresh.

    BITWATCH_SERVE_AUTH, as USER:PASSWORD, guards both servers, and is required for any host but loopback.
    """
    path = Path(suite).absolute()
    loaded, listening = _scheduled(path), Listening.on(host, AUTH_SETTING)
    if mlflow_port and mlflow_port == prefect_port:
        raise UserError(f"MLflow and Prefect cannot both have port {mlflow_port}. Choose another for one.")
    # A Prefect database of its own, so that no schedule outlives the command that made it.
    folder = home_folder() / "prefect" / f"serve-{digest(str(path))}"
    with contextlib.ExitStack() as stack:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(folder / "serve.lock", blocking=False))
        except Timeout:
            raise UserError(f"{path} is being served already. Stop that command first.") from None
        prefect_port = free_port(prefect_port, "--prefect-port", host)
        from bitwatch.dashboards.report import Site, report_folder
        from bitwatch.dashboards.server import PAUSE_SETTING
        from bitwatch.flows.suite_name import claim_name
        from bitwatch.tracking.store.client import Store
        from bitwatch.tracking.store.ui import check_login, mlflow_server, ui_address

        # Workers write to the store itself, as `run` does. The server would put artifacts where only it writes.
        store, servers = Store(), dict[str, Child]()
        claim_name(store, loaded)
        if not store.uri.startswith("http"):
            check_login(listening, AUTH_SETTING)
            mlflow_port = free_port(mlflow_port, "--mlflow-port", host)
            progress("starting MLflow")
            servers["MLflow"] = stack.enter_context(mlflow_server(store, mlflow_port, listening))
        url, servers["Prefect"] = stack.enter_context(embedded_prefect(folder, prefect_port, True, listening))
        stack.enter_context(prefect_server(url, listening.login))
        from bitwatch.flows.fleet.deployments import register, start_now

        deployment = register(loaded, str(path), _DEPLOYMENT)
        _take_up_what_was_left(store, loaded)
        if now:
            start_now(deployment)
        variables = {"PREFECT_API_URL": url, "PREFECT_HOME": str(folder)}
        if listening.login:
            variables["PREFECT_API_AUTH_STRING"] = listening.login
        workers = stack.enter_context(Workers(variables))
        site, pause = Site(report_folder(None)), number_setting(PAUSE_SETTING, 60)
        site.keep_current()
        drawn_at = time.monotonic()
        announce(
            f'Serving {loaded.name} on "{loaded.schedule}" ({loaded.timezone}). Ctrl-C stops it.\n'
            f"MLflow:  {ui_address()}\nPrefect: http://{listening.public_host}:{prefect_port}\n"
            f"Report:  {site.folder / 'index.html'}"
        )
        for current in _as_it_changes(path, loaded):
            if current is not loaded:
                loaded = current
                register(loaded, str(path), _DEPLOYMENT)
            if time.monotonic() > drawn_at + pause:  # a night draws it too, but a decision does not
                site.keep_current()
                drawn_at = time.monotonic()
            # Every pool, since a cell that this machine cannot check should say so at once, and not at the deadline.
            workers.keep_running(loaded.pools, nights=True)
            for name, server in servers.items():
                if not server.running:
                    raise Unavailable(f"{name} stopped. Its log ends: {one_line(server.log_tail()[-400:])}")


def _take_up_what_was_left(store: "Store", suite: Suite) -> None:
    """What a stopped night had already measured alerts now, and not at that night's deadline."""
    from bitwatch.flows.fleet.deployments import end_stopped_nights
    from bitwatch.flows.fleet.night_flows import follow_up_now
    from bitwatch.tracking.alerts.writer import has_work_waiting
    from bitwatch.tracking.store.recorder import waiting_entries

    if not end_stopped_nights() and (waiting_entries() or has_work_waiting(store, suite.name)):
        follow_up_now(str(suite.path))


def _scheduled(path: Path) -> Suite:
    suite = load_suite(path)
    if suite.schedule is None:
        raise UserError(f'{path} has no schedule. Add a cron line above its tables, such as schedule = "0 2 * * *".')
    check_targets(suite)
    return suite


def _as_it_changes(path: Path, suite: Suite) -> Iterator[Suite]:
    """The suite every few seconds: the same object, until its file has been edited into another valid one."""
    complaint = None
    while True:
        yield suite
        time.sleep(2)
        try:
            if read_toml(path) != suite.table:
                suite = _scheduled(path)
                progress(f"{path} has changed, and is scheduled anew")
            complaint = None
        except UserError as error:
            if complaint != str(error):
                progress(f"error: {error} No night will run until it is mended.")
            complaint = str(error)
