"""Registering a suite's schedule, and the flows that its pools run."""

import shlex
from typing import Any
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import (
    FlowFilter,
    FlowFilterName,
    FlowRunFilter,
    FlowRunFilterState,
    FlowRunFilterStateType,
)
from prefect.client.schemas.objects import StateType
from prefect.deployments.runner import RunnerDeployment
from prefect.schedules import Cron
from prefect.states import Crashed, Scheduled
from prefect.types.entrypoint import EntrypointType

from bitwatch.flows.fleet.executor import EXPLAIN_FLOW, FOLLOW_UP_FLOW, JOB_FLOW
from bitwatch.flows.fleet.job_flows import explain_flow, job_flow
from bitwatch.flows.fleet.night_flows import follow_up, scheduled_night
from bitwatch.flows.fleet.prefect_api import NIGHTS, create_pools, prefect_name
from bitwatch.flows.launch import module_arguments
from bitwatch.flows.suite import Suite
from bitwatch.flows.worker import PYTHON_SETTING

# With its default command, Prefect starts a run in a session of its own, where it would outlive its worker.
_COMMAND = shlex.join(
    ["sh", "-c", f'exec "${{{PYTHON_SETTING}:-python}}" "$@"', "sh", *module_arguments("prefect.engine")]
)


def register(suite: Suite, source: str, name: str) -> UUID:
    """Doing it again replaces the schedule and the source, and adds nothing."""
    pools = suite.pools
    create_pools([NIGHTS, *pools])
    for pool in pools:
        for flow in (job_flow, explain_flow):
            _apply(flow, pool, pool)
    _apply(follow_up, NIGHTS, NIGHTS)
    schedules = [Cron(suite.schedule, timezone=suite.timezone, slug="bitwatch")] if suite.schedule else []
    deployment = _apply(scheduled_night, name, NIGHTS, parameters={"source": source}, schedules=schedules)
    if not schedules:  # an empty list leaves the old schedule in place
        with get_client(sync_client=True) as client:
            for schedule in client.read_deployment_schedules(deployment):
                client.delete_deployment_schedule(deployment, schedule.id)
    return deployment


def start_now(deployment: UUID) -> None:
    with get_client(sync_client=True) as client:
        client.create_flow_run_from_deployment(deployment)


def end_stopped_nights() -> bool:
    """For a server whose every worker has been stopped: what they left is ended now, and not at its deadline.

    Returns whether there was any such night.
    """
    unfinished = FlowRunFilterStateType(any_=[StateType.SCHEDULED, StateType.PENDING, StateType.RUNNING])
    runs = FlowRunFilter(state=FlowRunFilterState(type=unfinished))
    with get_client(sync_client=True) as client:
        jobs, follow_ups = (
            client.read_flow_runs(flow_filter=FlowFilter(name=FlowFilterName(any_=names)), flow_run_filter=runs)
            for names in ([JOB_FLOW, EXPLAIN_FLOW], [FOLLOW_UP_FLOW])
        )
        for run in jobs:
            client.set_flow_run_state(run.id, Crashed(message="`bitwatch serve` was stopped."), force=True)
        for run in follow_ups:
            client.set_flow_run_state(run.id, Scheduled(), force=True)
    return bool(follow_ups)


def _apply(flow: Flow[..., None], name: str, pool: str, **settings: Any) -> UUID:
    # By module, so that a worker needs bitwatch installed and nothing else.
    deployment = RunnerDeployment.from_flow(
        flow,
        prefect_name(name),
        work_pool_name=prefect_name(pool),
        entrypoint_type=EntrypointType.MODULE_PATH,
        job_variables={"command": _COMMAND},
        **settings,
    )
    return deployment.apply(_sync=True)  # type: ignore[call-arg,return-value]
