"""Putting a suite on a fleet's servers."""

from pathlib import Path

from pydantic import BaseModel

from bitwatch.flows.prefect_server import prefect_server, require_fleet_servers
from bitwatch.flows.suite import load_suite
from bitwatch.flows.targets import check_targets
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


def deploy_suite(suite: str | Path, *, now: bool = False, take_over: bool = False) -> Deployed:
    """Upload a suite and its local files, and schedule it. Do it again after any change. `now` also starts a night.

    With `take_over`, it replaces another file that has the suite's name.
    """
    loaded = load_suite(Path(suite))
    check_targets(loaded, for_workers=True)
    require_fleet_servers()
    with prefect_server():
        from bitwatch.flows.fleet import bundle, deployments, night_flows, prefect_api
        from bitwatch.flows.suite_name import claim_name
        from bitwatch.tracking.store.client import Store

        claim_name(store := Store(), loaded, take_over)
        source = bundle.pack(loaded, store)
        prefect_api.save_alert_urls(loaded)
        deployment = deployments.register(loaded, source, loaded.name)
        bundle.note_deployed(store, loaded.name, source)
        if now:
            deployments.start_now(deployment)
        return Deployed(
            suite=loaded.name,
            deployment=f"{night_flows.NIGHT_FLOW}/{prefect_api.prefect_name(loaded.name)}",
            source=source,
            schedule=loaded.schedule,
            timezone=loaded.timezone,
            workers={pool: prefect_api.workers_online(pool) for pool in (prefect_api.NIGHTS, *loaded.pools)},
        )
