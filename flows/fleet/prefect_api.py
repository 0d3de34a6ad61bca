"""What a fleet keeps in Prefect besides its flows: work pools, leases, secrets and logs."""

import contextlib
import functools
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from prefect import get_run_logger
from prefect.blocks.system import Secret
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.concurrency.asyncio import ConcurrencySlotAcquisitionError
from prefect.concurrency.sync import concurrency
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound, PrefectHTTPStatusError
from prefect.workers.process import ProcessWorker

from bitwatch.flows.suite import Suite
from bitwatch.probes.runtimes.progress import LOGGER
from bitwatch.probes.runtimes.retries import with_retries
from bitwatch.tracking.store.records import digest

NIGHTS = "bitwatch-nights"
"""The pool of the flows that wait for jobs. In a job's own pool, one would hold the place that its job needs."""
LEASE_SECONDS = 60


def prefect_name(name: str) -> str:
    """The name itself where Prefect takes it, or else a stand-in that no other name has."""
    if re.fullmatch(r"[A-Za-z0-9][\w.-]{0,80}", name, re.ASCII) and not name.lower().startswith("prefect"):
        return name
    return f"x-{re.sub(r'[^A-Za-z0-9]+', '-', name)[:40].strip('-')}-{digest(name)[:8]}"


def create_pools(pools: Iterable[str]) -> None:
    template = ProcessWorker.get_default_base_job_template()
    with get_client(sync_client=True) as client:
        for pool in pools:
            with contextlib.suppress(ObjectAlreadyExists):
                client.create_work_pool(
                    WorkPoolCreate(name=prefect_name(pool), type="process", base_job_template=template)
                )


def workers_online(pool: str) -> int:
    """Prefect calls a worker online for about a minute and a half after it has died."""
    with get_client(sync_client=True) as client:
        try:
            return sum(worker.status == "ONLINE" for worker in client.read_workers_for_work_pool(prefect_name(pool)))
        except (ObjectNotFound, PrefectHTTPStatusError):
            return 0


@contextlib.contextmanager
def lease(kind: str, name: str, seconds: float | None = None) -> Iterator[None]:
    """One holder at a time. Unlike a pool's limit, it frees itself when its holder is killed. Raises TimeoutError."""
    limit = f"bitwatch-{kind}-{prefect_name(name)}"
    with get_client(sync_client=True) as client, contextlib.suppress(ObjectAlreadyExists, PrefectHTTPStatusError):
        client.upsert_global_concurrency_limit_by_name(limit, 1)  # if this lost a race, the limit is there
    # Work that is under way goes on if Prefect goes down, since its results reach MLflow without it.
    slot = functools.partial(
        concurrency,
        limit,
        timeout_seconds=seconds,
        lease_duration=LEASE_SECONDS,
        strict=True,
        raise_on_lease_renewal_failure=False,
    )
    with contextlib.ExitStack() as stack:
        # On SQLite, Prefect refuses a request that any other write overtakes, which on a busy machine is most of them.
        with_retries(lambda: stack.enter_context(slot()), ConcurrencySlotAcquisitionError)
        yield


def save_alert_urls(suite: Suite) -> None:
    """Prefect encrypts them, as it does no flow parameter, nor MLflow a file. A ${VARIABLE} is left for the worker."""
    urls = suite.alerts.model_dump(include={"notify", "heartbeat"})
    Secret(value=urls).save(_secret_name(suite), overwrite=True, _sync=True)  # type: ignore[call-arg]


def with_alert_urls(suite: Suite) -> Suite:
    urls = Secret.load(_secret_name(suite), _sync=True).get()  # type: ignore[call-arg,union-attr]
    return replace(suite, alerts=suite.alerts.model_copy(update=urls))


def _secret_name(suite: Suite) -> str:
    return f"bitwatch-alerts-{digest(suite.name)}"


class _ToRun(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._log = get_run_logger()

    def emit(self, record: logging.LogRecord) -> None:
        self._log.info("%s", record.getMessage())


@contextlib.contextmanager
def progress_in_run_log() -> Iterator[None]:
    """In the log of the flow run that is under way."""
    before = LOGGER.handlers, LOGGER.propagate
    LOGGER.handlers, LOGGER.propagate = [_ToRun()], False
    LOGGER.setLevel(logging.INFO)
    try:
        yield
    finally:
        LOGGER.handlers, LOGGER.propagate = before
