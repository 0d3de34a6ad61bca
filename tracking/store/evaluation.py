"""A result's input cases as a dataset of its run, and how each fared as tables for MLflow's evaluation view."""

import json
from collections.abc import Sequence
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from mlflow import entities
from mlflow.exceptions import MlflowException
from mlflow.utils.mlflow_tags import MLFLOW_DATASET_CONTEXT, MLFLOW_LOGGED_ARTIFACTS
from mlflow.utils.validation import MAX_DATASET_NAME_SIZE

from bitwatch.probes.cases.effect import has_changed, worst_texts_first
from bitwatch.probes.errors import listing
from bitwatch.probes.result import Dataset, Details
from bitwatch.tracking.store.client import Store, storable

CASES_FILE, TEXTS_FILE = "cases.json", "texts.json"
_DIGEST_LENGTH = 8  # as MLflow's own, which its UI shows whole

Row = dict[str, object]


def log_dataset(store: Store, run_id: str, dataset: Dataset) -> None:
    """MLflow knows a dataset by its name and digest, and gives it to a run only once."""
    source = dataset.sources[0] if dataset.sources else ""
    name = listing((PurePosixPath(each).name or each for each in dataset.sources), most=3)
    columns = [{"name": name, "type": kind} for name, kind in dataset.inputs.items()]
    entity = entities.Dataset(
        name=storable(name, MAX_DATASET_NAME_SIZE),
        digest=dataset.sha256[:_DIGEST_LENGTH],
        source_type=urlsplit(source).scheme if ":/" in source else "local",
        source=json.dumps({"uri": source}),
        schema=json.dumps({"mlflow_colspec": columns}),
        profile=json.dumps({"num_rows": dataset.cases, "sources": dataset.sources, "sha256": dataset.sha256}),
    )
    inputs = [entities.DatasetInput(entity, [entities.InputTag(MLFLOW_DATASET_CONTEXT, "eval")])]
    try:
        store.client.log_inputs(run_id, inputs)
    except MlflowException:  # of two workers that bring a new dataset at once, one is refused
        store.client.log_inputs(run_id, inputs)


def log_tables(store: Store, run_id: str, details: Details) -> dict[str, str]:
    """Gives the tag that lists them. MLflow's own `log_table` would add every row again on a second try."""
    # The view opens the first table, with a row for each value of its first column, and shows the second.
    tables = {name: rows for name, rows in ((TEXTS_FILE, _texts(details)), (CASES_FILE, _cases(details))) if rows}
    for name, rows in tables.items():
        store.client.log_text(run_id, _as_table(rows), name)
    listed = [{"path": name, "type": "table"} for name in tables]
    return {MLFLOW_LOGGED_ARTIFACTS: json.dumps(listed)} if listed else {}


def _as_table(rows: Sequence[Row]) -> str:
    return json.dumps({"columns": list(rows[0]), "data": [list(row.values()) for row in rows]})


def _cases(details: Details) -> list[Row]:
    """A column named `output` is the one that the view would show first, so none is."""
    has_text = any(case.text is not None for case in details.cases)
    return [
        {
            "case": case.name,
            "status": case.status.value,
            **({"text": case.text} if has_text else {}),
            "reason": case.reason,
            "worst_output": case.output,
            "outputs_failed": case.outputs_failed,
            "max_abs_error": case.max_abs_error,
            "cosine": case.cosine,
        }
        for case in details.cases
    ]


def _texts(details: Details) -> list[Row]:
    return [
        {
            "prompt": pair.prompt,
            "candidate": pair.candidate,
            "baseline": pair.baseline,
            "changed": has_changed(pair),
            "parts_at": pair.parts_at,
            "near_tie": pair.near_tie,
            "kl_mean": pair.kl_mean,
            "top1_agreement": pair.top1_agreement,
            "case": pair.case,
        }
        for pair in worst_texts_first(details.texts)
    ]
