"""Results as MLflow runs: one run a cell, in the suite's experiment, and one for each night's summary."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from mlflow.entities import Metric, Param, Run
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from pydantic import JsonValue, ValidationError

from bitwatch.probes.errors import one_line
from bitwatch.probes.family import reproducer_folder
from bitwatch.probes.result import FORMAT, Cause, Details, Result, Status
from bitwatch.probes.runtimes.scratch import scratch_folder
from bitwatch.probes.runtimes.settings import without_password
from bitwatch.tracking.store.client import MAX_RUN_NAME_LENGTH, WHOLE, Store, StoreError, storable
from bitwatch.tracking.store.evaluation import log_dataset, log_tables
from bitwatch.tracking.store.records import (
    ALERTS_EXPERIMENT,
    MEMORY_EXPERIMENT,
    NIGHTS_EXPERIMENT,
    Night,
    RunRecord,
    digest,
    installed_family,
    metrics_of,
    params_of,
)
from bitwatch.tracking.store.registry import link_models

RESULT_FILE = "result.json"
MAX_REPRODUCER_BYTES = 256 << 20
_CELL_PART = "bitwatch.cell."
_KEY = re.compile(r"\w{1,100}", re.ASCII)  # MLflow refuses a whole run over one odd key
_FIRST_KEPT = "bitwatch.first_kept"
FIRST_KEPT = f"tags.`{_FIRST_KEPT}` = 'true' and {WHOLE}"
_UNJUDGED = "bitwatch.unjudged"
UNJUDGED = f"tags.`{_UNJUDGED}` != '' and {WHOLE}"
_WITH_A_VERDICT = f"tags.`bitwatch.status` != '' and {WHOLE}"
IN_A_SERIES = f"tags.`bitwatch.series` != '' and {_WITH_A_VERDICT}"
SUMMARY_FILE, SUMMARY_TAG = "summary.html", "bitwatch.summary_of"


def log_result(store: Store, night: Night, result: Result, artifacts: Path | None, again: bool) -> None:
    """Store a result with the files in `artifacts`, and set its run_id. `again` says that an earlier try may be there.

    The status tag and the FINISHED state come last, so that a half-written run never reads as a pass.
    """
    experiment, when = store.experiment(night.suite), int(1000 * result.finished_at)
    earlier = store.search([experiment], f"tags.`bitwatch.result` = '{result.id}'", most=1) if again else []
    with store.failing_clearly():
        name = _run_name("uploading", night, result)
        start = min(when, int(1000 * (result.started_at or result.finished_at)))  # a clock can be set back
        run = earlier[0] if earlier else store.client.create_run(experiment, start, _identity(night, result), name)
        result.run_id = run_id = run.info.run_id
        if run.info.status == "FINISHED":
            _log_files(
                store.repository(run.info.artifact_uri), result, artifacts
            )  # a verdict across cells may have added a finding
            return
        # MLflow refuses to change a param, and an earlier release may have begun the run with its own form of one.
        params = {key: value for key, value in params_of(result.facts).items() if key not in run.data.params}
        store.client.log_batch(
            run_id,
            metrics=[Metric(key, value, when, 0) for key, value in metrics_of(result).items()],
            params=[Param(key, storable(value)) for key, value in params.items()],
        )
        _log_files(store.repository(run.info.artifact_uri), result, artifacts)
        details = Details.read(result.details)
        if details.dataset:
            log_dataset(store, run_id, details.dataset)
        tags = log_tables(store, run_id, details) | link_models(store, run_id, result.facts)
        # The UI ticks every finished run green, so the name carries the status.
        tags["mlflow.runName"] = _run_name(result.status_in_words, night, result)
        store.set_tags(run_id, tags | _verdict(result) | _cause(result))
        store.client.set_terminated(run_id, "FINISHED", when)


def log_cause(store: Store, result: Result) -> None:
    """Add a cause to the run of a result that is already stored."""
    if run_id := result.run_id:
        with store.failing_clearly():
            store.set_tags(run_id, _cause(result))
            _log_files(store.repository(store.client.get_run(run_id).info.artifact_uri), result, None)


def log_night_page(store: Store, night: Night, results: Sequence[Result], page: str) -> None:
    """A run with one HTML artifact, apart from the runs that are cells. A night gathered again replaces its page."""
    experiment, when = store.experiment(NIGHTS_EXPERIMENT), int(1000 * night.started_at)
    earlier = store.search([experiment], f"tags.`{SUMMARY_TAG}` = '{night.id}'", most=1)
    tags = {SUMMARY_TAG: night.id, "bitwatch.format": str(FORMAT)}
    name = storable(f"{night.suite} / {night.label}", MAX_RUN_NAME_LENGTH)
    counts = Counter(result.status.value for result in results)
    with store.failing_clearly():
        run_id = (earlier[0] if earlier else store.client.create_run(experiment, when, tags, name)).info.run_id
        store.client.log_batch(run_id, [Metric(f"cells.{status}", count, when, 0) for status, count in counts.items()])
        store.client.log_text(run_id, page, SUMMARY_FILE)
        store.client.set_terminated(run_id)


def _log_files(repository: ArtifactRepository, result: Result, artifacts: Path | None) -> None:
    with scratch_folder() as scratch:
        (scratch / RESULT_FILE).write_text(result.model_dump_json(indent=1), encoding="utf-8")
        repository.log_artifact(str(scratch / RESULT_FILE))
    if artifacts and any(artifacts.glob("*")):
        repository.log_artifacts(str(artifacts))
    if folder := Cause.read(result.cause).reproducer:
        files = list(Path(folder).glob("*"))
        if files and sum(file.stat().st_size for file in files) <= MAX_REPRODUCER_BYTES:
            repository.log_artifacts(folder, "reproducer")


def _cause(result: Result) -> dict[str, str]:
    """The sentences, and to search by, each of the family's own fields that is a text, a number or a list of them."""
    tags = {"bitwatch.cause": "\n".join(result.cause_in_words)}
    for key, value in result.cause.items():
        items = value if isinstance(value, list) else [value]
        is_plain = all(isinstance(item, str | int | float) for item in items)
        if is_plain and key not in Cause.model_fields and _KEY.fullmatch(key):
            tags[f"bitwatch.cause.{key}"] = ", ".join(map(str, items))
    return {key: value for key, value in tags.items() if value}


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
        "job": digest(night.id, result.job or ""),
        **({"series": night.series_of(result), "unjudged": repr(night.started_at)} if night.in_series else {}),
    }
    parts = {_CELL_PART + key: storable(value) for key, value in result.cell_parts.items() if _KEY.fullmatch(key)}
    return {f"bitwatch.{key}": storable(value) for key, value in tags.items()} | parts


def _verdict(result: Result) -> dict[str, str]:
    tags = {"bitwatch.status": result.status.value, "bitwatch.reason": result.reason}
    if result.kept_files and not result.status.fails:
        tags[_FIRST_KEPT] = "true"
    if result.too_slow is not None:
        tags["bitwatch.too_slow"] = str(result.too_slow).lower()
    if result.speed_unverified:
        tags["bitwatch.speed_unverified"] = "true"
    if result.memory_over_limit:
        tags["bitwatch.memory_over_limit"] = "true"
    return tags | {"bitwatch.agrees": str(result.status.agrees).lower()}


def series_records(store: Store) -> list[RunRecord]:
    """Every result of every series, oldest first."""
    return once_each(map(record_of, store.search(store.all_experiments(), IN_A_SERIES)))


def once_each(records: Iterable[RunRecord]) -> list[RunRecord]:
    """Oldest first. An upload that was tried again may have made a second run of one result."""
    ordered = sorted(records, key=lambda record: (record.finished_at, record.probe, record.cell, record.run_id))
    return list({record.result_id: record for record in ordered}.values())


def records_of_night(store: Store, label: str) -> list[RunRecord]:
    """Of every suite, and outside any series too. A search cannot escape quotes, so it only narrows them down."""
    pattern = re.sub(r"[^A-Za-z0-9]+", "%", label)
    runs = store.search(store.all_experiments(), f"tags.`bitwatch.night` LIKE '{pattern}' and {_WITH_A_VERDICT}")
    return [record for record in once_each(map(record_of, runs)) if record.night == label]


def records_by_id(store: Store, start: str) -> list[RunRecord]:
    """`start` is hexadecimal."""
    runs = store.search(store.all_experiments(), f"attributes.run_id LIKE '{start}%' and {_WITH_A_VERDICT}", most=2)
    return list(map(record_of, runs))


def latest_nights(store: Store) -> list[str]:
    runs = store.search(store.all_experiments(), _WITH_A_VERDICT, most=500)
    return list(dict.fromkeys(record_of(run).night for run in runs))


def results_of_job(store: Store, night: Night, job: str) -> list[Result]:
    """What a worker has stored so far, oldest first."""
    runs = store.search([store.experiment(night.suite)], f"tags.`bitwatch.job` = '{digest(night.id, job)}' and {WHOLE}")
    once = {run.data.tags["bitwatch.result"]: run.info for run in reversed(runs)}
    return [read_result(store, run.run_id, run.artifact_uri) for run in once.values()]


def first_kept(store: Store, suite: str, series: str) -> str | None:
    """The run whose files became the series' baseline because it had none."""
    runs = store.search_named([suite], f"tags.`bitwatch.series` = '{series}' and {FIRST_KEPT}")
    return str(runs[-1].info.run_id) if runs else None


def read_result(store: Store, run_id: str, artifacts: str | None = None) -> Result:
    try:
        result = Result.model_validate_json(store.read_file(run_id, RESULT_FILE, artifacts))
    except ValidationError as error:
        raise StoreError(f"{RESULT_FILE} of the MLflow run {run_id} is damaged: {one_line(error, 200)}") from None
    if result.format > FORMAT:
        raise StoreError(f"the MLflow run {run_id} has format {result.format}, of a later release. Upgrade bitwatch.")
    # The home may have moved since.
    if (folder := Cause.read(result.cause).reproducer) and (here := reproducer_folder(result)).is_dir():
        summary: list[JsonValue] = [each.replace(folder, str(here)) for each in Cause.read(result.cause).summary]
        result.cause |= {"reproducer": str(here), "summary": summary}
    result.cell_parts = result.cell_parts or _parts_of_stored(result.family, result.cell, result.facts)
    return result


def has_unjudged(store: Store, suite: str) -> bool:
    return bool(store.search_named([suite], UNJUDGED, most=1))


def unjudged_results(
    store: Store, suite: str, at_hand: Collection[str], warnings: list[str]
) -> tuple[list[str], list[tuple[Night, Result]]]:
    """The runs that alerts have yet to take into account, and their results, less those `at_hand`, by night."""
    run_ids, found = [], []
    for run in store.search([store.experiment(suite)], UNJUDGED):
        tags = run.data.tags
        try:
            if tags["bitwatch.result"] not in at_hand:
                night = Night(suite=suite, label=tags["bitwatch.night"], started_at=float(tags[_UNJUDGED]))
                found.append((night, read_result(store, run.info.run_id, run.info.artifact_uri)))
            run_ids.append(run.info.run_id)
        except StoreError as error:
            warnings.append(f"The MLflow run {run.info.run_id} cannot be judged. Restore or delete it. {error}")
    return run_ids, sorted(found, key=lambda pair: (pair[0].started_at, pair[1].finished_at))


def mark_judged(store: Store, run_ids: Iterable[str]) -> None:
    with store.failing_clearly():
        for run_id in run_ids:
            store.client.delete_tag(run_id, _UNJUDGED)


def latest_change(store: Store) -> list[object]:
    """Differs after each night, and whenever an alert's event is added, explained or delivered."""
    runs = store.search_named([MEMORY_EXPERIMENT, ALERTS_EXPERIMENT], WHOLE, most=50)
    return [(run.info.run_id, run.data.tags) for run in runs]


def newest_experiment(store: Store) -> str | None:
    runs = store.search(store.all_experiments(), "tags.`bitwatch.status` != ''", most=1)
    return str(runs[0].info.experiment_id) if runs else None


def record_of(run: Run) -> RunRecord:
    """A status that a later release wrote, and that this one does not know, is no pass."""
    tags = {key.removeprefix("bitwatch."): value for key, value in run.data.tags.items()}
    parts = {key.removeprefix(_CELL_PART): value for key, value in run.data.tags.items() if key.startswith(_CELL_PART)}
    return RunRecord(
        run_id=run.info.run_id,
        experiment_id=run.info.experiment_id,
        artifacts=without_password(run.info.artifact_uri),
        result_id=tags.get("result", run.info.run_id),
        **{key: tags.get(key, "") for key in ("series", "suite", "family", "probe", "cell", "pool", "night", "reason")},
        cell_parts=parts or _parts_of_stored(tags.get("family", ""), tags.get("cell", ""), run.data.params),
        finished_at=run.info.end_time / 1000,
        status=Status(tags["status"]) if tags["status"] in set(Status) else Status.UNVERIFIED,
        too_slow=tags.get("too_slow") == "true",
        speed_unverified=tags.get("speed_unverified") == "true",
        memory_over_limit=tags.get("memory_over_limit") == "true",
        facts=dict(run.data.params),
        metrics={key: value for key, value in run.data.metrics.items() if math.isfinite(value)},
    )


def _parts_of_stored(family: str, cell: str, facts: Mapping[str, str]) -> dict[str, str]:
    installed = installed_family(family)
    return installed.parts_of_stored(cell, facts) if installed else {}
