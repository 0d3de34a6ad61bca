"""A machine's workers: one of Prefect's for each pool, kept running."""

import contextlib
import os
import platform
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Self

from bitwatch.flows.launch import module_arguments
from bitwatch.flows.prefect_server import prefect_server, require_fleet_servers
from bitwatch.probes.errors import UserError
from bitwatch.probes.family import check_name
from bitwatch.probes.runtimes.child import Child
from bitwatch.probes.runtimes.machine import hardware_pools
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.retries import TRIES_SETTING
from bitwatch.probes.runtimes.scratch import remove_abandoned, scratch_folder
from bitwatch.probes.runtimes.settings import home_folder

DEVICE_SETTING = "BITWATCH_DEVICE"
PYTHON_SETTING = "BITWATCH_WORKER_PYTHON"
MOST_NIGHTS_AT_ONCE = 8
STOP_SECONDS = 3
# Users' own settings go before these.
_DEFAULTS = {TRIES_SETTING: "4", "PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_WORKER_PREFETCH_SECONDS": "2"}


class Workers:
    """Use it inside `prefect_server`."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = {name: os.environ.get(name) or value for name, value in _DEFAULTS.items()} | dict(variables)
        self._variables[PYTHON_SETTING] = sys.executable
        self._children: dict[str, Child] = {}
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        # Prefect makes a temporary folder for each run, and a kill leaves it behind.
        remove_abandoned()
        self._variables["TMPDIR"] = str(self._stack.enter_context(scratch_folder()))
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack as stack:
            for child in self._children.values():
                stack.enter_context(child).ask_to_stop()
            # Time for Prefect to hear that their runs ended. An idle worker may ignore the request.
            end = time.monotonic() + STOP_SECONDS
            while any(child.running for child in self._children.values()) and time.monotonic() < end:
                time.sleep(0.1)

    def keep_running(self, pools: Sequence[str], nights: bool) -> bool:
        """Start what is missing, and return whether nothing was. Prefect's worker gives up on a server that is down."""
        from bitwatch.flows.fleet.prefect_api import NIGHTS, prefect_name

        running = {pool for pool, child in self._children.items() if child.running}
        wanted = [*pools, NIGHTS] if nights else pools
        missing = [pool for pool in wanted if pool not in running]
        for pool in missing:
            if child := self._children.get(pool):
                progress(f'the worker of the pool "{pool}" stopped, and is started again')
                child.__exit__()
            limit = MOST_NIGHTS_AT_ONCE if pool == NIGHTS else 1
            options = [f"--pool={prefect_name(pool)}", "--type=process", f"--limit={limit}", "--install-policy=never"]
            home_folder().mkdir(parents=True, exist_ok=True)
            command = [sys.executable, *module_arguments("prefect", "worker", "start", *options)]
            self._children[pool] = Child(command, home_folder(), self._variables, show_log=True)
        return not missing


def run_worker(pools: Sequence[str] = (), *, device: str | None = None, nights: bool | None = None) -> None:
    """Take jobs until interrupted, by default from the pools that this machine's hardware matches.

    Workers with one `device`, by default the host's name, take turns. `nights` says whether it also runs the flows that
    gather results and send alerts, which by default it does if it is in the pool `cpu`.
    """
    try:
        pools = [check_name(pool) for pool in dict.fromkeys([pools] if isinstance(pools, str) else pools)]
    except ValueError as error:
        raise UserError(f"--pool: {error}") from None
    pools, device = pools or hardware_pools(), device or os.environ.get(DEVICE_SETTING) or platform.node()
    nights = "cpu" in pools if nights is None else nights
    require_fleet_servers()
    with prefect_server(), Workers({DEVICE_SETTING: device}) as workers:
        from bitwatch.flows.fleet.prefect_api import NIGHTS, create_pools

        create_pools([*pools, NIGHTS])
        progress(f"joining the pools {', '.join(pools)}{', and running nights' if nights else ''}; Ctrl-C stops it")
        while True:
            if workers.keep_running(pools, nights):
                with contextlib.suppress(OSError):
                    (home_folder() / "worker-alive").touch()  # for a container's health check
            time.sleep(5)
