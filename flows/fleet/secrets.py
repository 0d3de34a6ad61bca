"""A deployed suite's alert URLs, which Prefect keeps encrypted, since MLflow and flow parameters are not."""

from dataclasses import replace

from prefect.blocks.system import Secret

from bitwatch.flows.suite import Suite
from bitwatch.tracking.store.records import digest


def save_alert_urls(suite: Suite) -> None:
    """As they are written: a ${VARIABLE} is left for the worker."""
    urls = suite.alerts.model_dump(include={"notify", "heartbeat"})
    Secret(value=urls).save(_name(suite), overwrite=True, _sync=True)  # type: ignore[call-arg]


def with_alert_urls(suite: Suite) -> Suite:
    urls = Secret.load(_name(suite), _sync=True).get()  # type: ignore[call-arg,union-attr]
    return replace(suite, alerts=suite.alerts.model_copy(update=urls))


def _name(suite: Suite) -> str:
    return f"bitwatch-alerts-{digest(suite.name)}"
