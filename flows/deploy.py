"""Putting a suite on a fleet's servers."""

from pathlib import Path

from pydantic import BaseModel

from bitwatch.flows.night import targets_of
from bitwatch.flows.prefect_server import prefect_server, require_fleet_servers
from bitwatch.flows.suite import Suite, load_suite
from bitwatch.probes.errors import UserError
from bitwatch.probes.result import FORMAT


class Deployed(BaseModel):
    format: int = FORMAT
    suite: str
    deployment: str
    """Prefect's name for it."""
    source: str
    schedule: str | None
    timezone: str
    workers: dict[str, int]
    """How many are online in each pool that it needs."""


def deploy_suite(suite: str | Path, *, now: bool = False) -> Deployed:
    """Upload a suite and its local files, and schedule it. Do it again after any change. `now` also starts a night."""
    loaded = load_suite(Path(suite))
    _check_literal_urls(loaded)
    require_fleet_servers()
    with prefect_server():
        from bitwatch.flows.fleet import bundle, deployments, night_flows, pools, secrets
        from bitwatch.tracking.store.client import Store

        source = bundle.pack(loaded, Store())
        secrets.save_alert_urls(loaded)
        deployment = deployments.register(loaded, source, loaded.name)
        if now:
            deployments.start_now(deployment)
        return Deployed(
            suite=loaded.name,
            deployment=f"{night_flows.NIGHT_FLOW}/{pools.prefect_name(loaded.name)}",
            source=source,
            schedule=loaded.schedule,
            timezone=loaded.timezone,
            workers={pool: deployments.workers_online(pool) for pool in (pools.NIGHTS, *loaded.pools)},
        )


def _check_literal_urls(suite: Suite) -> None:
    """Those with a variable can be checked only where it is set, on a worker."""
    for written, target in zip(dict.fromkeys(suite.alerts.notify), targets_of(suite), strict=True):
        try:
            if "${" not in written:
                target.check()
        except UserError as error:
            raise UserError(f"{suite.path}, [alerts]: {target.name}: {error}") from None
