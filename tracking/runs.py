"""Results as MLflow runs: one run a cell, in the suite's experiment."""

import tempfile
from pathlib import Path

from mlflow.entities import Metric, Param, Run, RunTag

from bitwatch.probes.result import FORMAT, Result, Status
from bitwatch.tracking.records import Night, RunRecord, metrics_of
from bitwatch.tracking.store import Store, storable

RESULT_FILE = "result.json"
MAX_RUN_NAME_LENGTH = 250
MAX_REPRODUCER_BYTES = 256 << 20
_SEARCHABLE_CAUSE = ("nodes", "optimizers", "first_bad_version", "fixed_in")
_WHOLE = "attributes.status = 'FINISHED'"


def log_result(store: Store, night: Night, result: Result, artifacts: Path, again: bool) -> None:
    """Store a result with the files in `artifacts`, and set its run_id. `again` says that an earlier try may be there.

    The status tag and the FINISHED state come last, so that a half-written run never reads as a pass.
    """
    experiment, when = store.experiment(night.suite), int(1000 * result.finished_at)
    earlier = store.search([experiment], f"tags.`bitwatch.result` = '{result.id}'", most=1) if again else []
    with store.failing_clearly():
        name = _run_name("uploading", night, result)
        run = earlier[0] if earlier else store.client.create_run(experiment, when, _identity(night, result), name)
        result.run_id = run_id = run.info.run_id
        if run.info.status == "FINISHED":
            return
        store.client.log_batch(
            run_id,
            metrics=[Metric(key, value, when, 0) for key, value in metrics_of(result).items()],
            params=[Param(key, storable(value)) for key, value in result.facts.items()],
        )
        _log_files(store, run_id, result, artifacts)
        # The UI ticks every finished run green, so the name carries the status.
        tags = _verdict(result) | _cause(result) | {"mlflow.runName": _run_name(result.status_in_words, night, result)}
        store.client.log_batch(run_id, tags=[RunTag(key, value) for key, value in tags.items()])
        store.client.set_terminated(run_id, "FINISHED", when)


def log_cause(store: Store, result: Result) -> None:
    """Add a cause to the run of a result that is already stored."""
    if run_id := result.run_id:
        with store.failing_clearly(), tempfile.TemporaryDirectory(prefix="bitwatch-") as folder:
            store.client.log_batch(run_id, tags=[RunTag(key, value) for key, value in _cause(result).items()])
            _log_files(store, run_id, result, Path(folder))


def _log_files(store: Store, run_id: str, result: Result, artifacts: Path) -> None:
    (artifacts / RESULT_FILE).write_text(result.model_dump_json(indent=1), encoding="utf-8")
    store.client.log_artifacts(run_id, str(artifacts))
    if isinstance(folder := result.cause.get("reproducer"), str):
        files = list(Path(folder).glob("*"))
        if files and sum(file.stat().st_size for file in files) <= MAX_REPRODUCER_BYTES:
            store.client.log_artifacts(run_id, folder, "reproducer")


def _cause(result: Result) -> dict[str, str]:
    """The sentences, and apart from them whatever users may want to search by."""
    tags = {"bitwatch.cause": "\n".join(result.cause_in_words)}
    for key in _SEARCHABLE_CAUSE:
        value = result.cause.get(key) or ""
        tags[f"bitwatch.cause.{key}"] = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return {key: storable(value) for key, value in tags.items() if value}


def _run_name(state: str, night: Night, result: Result) -> str:
    return storable(f"{state}: {result.probe} / {result.cell} / {night.label}", MAX_RUN_NAME_LENGTH)


def _identity(night: Night, result: Result) -> dict[str, str]:
    tags = {
        "format": str(FORMAT),
        "result": result.id,
        "suite": night.suite,
        "night": night.label,
        "family": result.family,
        "probe": result.probe,
        "cell": result.cell,
        "pool": result.pool,
        **({"series": night.series_of(result)} if night.in_series else {}),
    }
    return {f"bitwatch.{key}": storable(value) for key, value in tags.items()}


def _verdict(result: Result) -> dict[str, str]:
    tags = {"bitwatch.status": result.status.value, "bitwatch.reason": storable(result.reason)}
    if result.too_slow is not None:
        tags["bitwatch.too_slow"] = str(result.too_slow).lower()
    return tags | {"bitwatch.agrees": str(result.status.agrees).lower()}


def series_records(store: Store) -> list[RunRecord]:
    """Every result of every series, oldest first."""
    runs = store.search(store.all_experiments(), f"tags.`bitwatch.series` != '' and {_WHOLE}")
    once = {run.data.tags["bitwatch.result"]: run for run in runs if "bitwatch.status" in run.data.tags}
    return [_record(run) for run in reversed(once.values())]


def last_good(store: Store, suite: str, series: str, for_speed: bool) -> RunRecord | None:
    """The latest run whose sides agreed, or `for_speed`, that was within its limit."""
    good = "tags.`bitwatch.too_slow` = 'false'" if for_speed else "tags.`bitwatch.agrees` = 'true'"
    condition = f"tags.`bitwatch.series` = '{series}' and {good} and {_WHOLE}"
    return next(map(_record, store.search([store.experiment(suite)], condition, most=1)), None)


def find_record(store: Store, suite: str, run_id: str) -> RunRecord | None:
    """None if the run has been deleted."""
    runs = store.search([store.experiment(suite)], f"attributes.run_id = '{run_id}' and {_WHOLE}", most=1)
    return next(map(_record, runs), None)


def newest_experiment(store: Store) -> str | None:
    runs = store.search(store.all_experiments(), "tags.`bitwatch.status` != ''", most=1)
    return str(runs[0].info.experiment_id) if runs else None


def _record(run: Run) -> RunRecord:
    tags = {key.removeprefix("bitwatch."): value for key, value in run.data.tags.items()}
    return RunRecord(
        run_id=run.info.run_id,
        experiment_id=run.info.experiment_id,
        **{key: tags[key] for key in ("series", "suite", "probe", "cell", "pool", "night", "reason")},
        finished_at=run.info.start_time / 1000,
        status=Status(tags["status"]),
        too_slow=tags.get("too_slow") == "true",
        facts=dict(run.data.params),
        metrics=dict(run.data.metrics),
    )
