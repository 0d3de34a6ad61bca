"""Fetching from MLflow, and the versions of registered models that results rest on."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import LoggedModelInput
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.models_artifact_repo import ModelsArtifactRepository
from mlflow.store.artifact.utils.models import get_model_name_and_version

from bitwatch.probes.errors import UserError, markdown_text
from bitwatch.tracking.store.client import Store, StoreError
from bitwatch.tracking.store.records import ModelVersion, model_versions


def fetch_artifact(uri: str, folder: Path, resolved: dict[str, str]) -> Path:
    """`resolved` keeps the version that each `models:/` URI came to, so that an alias cannot move within a job."""
    try:
        store = Store()
        with store.failing_clearly(), contextlib.ExitStack() as stack:
            # For models:/ URIs, MLflow ignores the store that it is passed and reads this variable.
            if not os.environ.get("MLFLOW_TRACKING_URI"):
                os.environ["MLFLOW_TRACKING_URI"] = store.uri
                stack.callback(os.environ.pop, "MLFLOW_TRACKING_URI")
            return store.download(store.waiting_for(lambda: _pinned(uri, resolved)), folder)
    except StoreError as error:
        raise UserError(f"{uri} cannot be fetched. {error} Check the URI and MLFLOW_TRACKING_URI.") from None


def _pinned(uri: str, resolved: dict[str, str]) -> str:
    if not uri.startswith("models:/") or uri.startswith("models://"):  # the latter names another registry
        return uri
    model, path = ModelsArtifactRepository.split_models_uri(uri)
    if model not in resolved:
        name, *version = get_model_name_and_version(MlflowClient(), model)
        if not version:  # the id of a logged model
            return uri
        resolved[model] = f"models:/{name}/{version[0]}"
    return f"{resolved[model]}/{path}".rstrip("/")


def link_models(store: Store, run_id: str, facts: Mapping[str, str]) -> dict[str, str]:
    """Makes each registered model an input of the run. Gives tags to search by, and a description with links."""
    versions = model_versions(facts)
    if ids := {found for each in versions.values() if (found := _logged_model(store, each))}:
        store.client.log_inputs(run_id, models=[LoggedModelInput(each) for each in ids])
    tags, lines = dict[str, str](), []
    for role, each in versions.items():
        tags |= {f"bitwatch.{role}.registered_name": each.name, f"bitwatch.{role}.registered_version": each.version}
        lines.append(f"{role}: [{markdown_text(each.name)}, version {each.version}]({each.page})")
    return tags | {"mlflow.note.content": "\n\n".join(lines)} if lines else {}


def _logged_model(store: Store, model: ModelVersion) -> str | None:
    """None for a version that was registered from plain artifacts, or that has since been deleted."""
    with contextlib.suppress(MlflowException):
        # MLflow's own registry does not keep a version's `model_id`, but its source is models:/ID.
        source = store.client.get_model_version(model.name, model.version).source or ""
        if logged := re.fullmatch("models:/([^/@]+)", source):
            return str(store.client.get_logged_model(logged[1]).model_id)
    return None
