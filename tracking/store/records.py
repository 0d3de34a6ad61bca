"""Nights, series, and results as they come back from the store."""

import functools
import hashlib
import json
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel, Field

from bitwatch.probes.family import Family, family_named
from bitwatch.probes.result import Result, Status
from bitwatch.probes.runtimes import memory

OWN_EXPERIMENTS = ("bitwatch-alerts", "bitwatch-files", "bitwatch-memory", "bitwatch-nights", "bitwatch-one-off")
ALERTS_EXPERIMENT, FILES_EXPERIMENT, MEMORY_EXPERIMENT, NIGHTS_EXPERIMENT, ONE_OFF_EXPERIMENT = OWN_EXPERIMENTS
MOST_BUILD_INFO = 100
_MODEL_VERSION = re.compile(r"models:/(.+)/([0-9]+)")


@functools.lru_cache(1024)
def digest(*names: str) -> str:
    """MLflow's search cannot escape quotes, so whatever users name is looked up by a hash."""
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]


@functools.cache  # finding a family takes milliseconds, and a report reads thousands of runs
def installed_family(name: str) -> Family[Any] | None:
    try:
        return family_named(name)
    except Exception:  # its runs must open even after it has been removed, or no longer imports
        return None


def series_page(series: str) -> str:
    """Its path in the report. Anyone who can write to MLflow can set the tag, so it is not trusted as a file's name."""
    return f"series/{series if re.fullmatch('[0-9a-f]{16}', series) else digest(series)}.html"


def short_cell(cell: str) -> str:
    """For showing. A capture's cell is named by its whole path, which stays, since the series is known by it."""
    folders, _, launch = cell.rpartition("/")
    if not re.fullmatch(r".+#\d+( \[\w+\])?", launch) or "/" not in folders:
        return cell
    return f"…/{folders.rpartition('/')[2]}/{launch}"


class Night(BaseModel):
    """One run of a suite."""

    suite: str
    label: str = Field(default_factory=lambda: f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}")
    in_series: bool = True
    """False for pull requests and one-off commands, whose runs no alert or report may count."""
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    started_at: float = Field(default_factory=time.time)

    def series_of(self, result: Result) -> str:
        return digest(self.suite, result.probe, result.cell, result.pool)


@dataclass(frozen=True)
class RunRecord:
    """A stored result, as far as MLflow's search returns it. The whole is its result.json."""

    run_id: str
    experiment_id: str
    artifacts: str
    """Their URI."""
    result_id: str
    series: str
    """Empty outside any series."""
    suite: str
    family: str
    probe: str
    cell: str
    cell_parts: dict[str, str]
    pool: str
    night: str
    finished_at: float
    status: Status
    reason: str
    too_slow: bool
    speed_unverified: bool
    facts: dict[str, str]
    """Its params."""
    metrics: dict[str, float]
    memory_over_limit: bool = False


@dataclass(frozen=True)
class ModelVersion:
    """In MLflow's model registry."""

    name: str
    version: str

    @property
    def page(self) -> str:
        """From the address of the UI."""
        return f"#/models/{quote(self.name, safe='')}/versions/{self.version}"


def model_versions(facts: Mapping[str, str]) -> dict[str, ModelVersion]:
    """By the fact that names each, such as `model` or `candidate`."""
    return {
        key.removesuffix("_resolved"): ModelVersion(*parts.groups())
        for key, value in facts.items()
        if key.endswith("_resolved") and (parts := _MODEL_VERSION.fullmatch(value))
    }


def params_of(facts: Mapping[str, str]) -> dict[str, str]:
    """The facts, with build info short enough for MLflow's compare view. Earlier runs have it in full."""
    return {key: _shortened(value) if key.endswith("_build_info") else value for key, value in facts.items()}


def _shortened(text: str) -> str:
    """Its first items, and a hash that still tells apart two builds which differ only in a later compiler flag."""
    if len(text) <= MOST_BUILD_INFO:
        return text
    ending = f" ... {digest(text)[:8]}"
    start = text[: MOST_BUILD_INFO - len(ending)]
    return (start.rpartition(", ")[0] or start) + ending


def metrics_of(result: Result) -> dict[str, float]:
    """The timings, and the totals and extremes over all compared tensors. What was not measured is left out."""
    metrics = result.measures | result.timings
    metrics |= {name: result.memory[kind].size for kind, name in memory.METRICS.items() if kind in result.memory}
    for name, field, combine in (
        ("elements", "elements", sum),
        ("differing", "differing", sum),
        ("bits_flipped", "bits_flipped", sum),
        ("nonfinite_mismatches", "nonfinite_mismatches", sum),
        ("max_ulp", "max_ulp", max),
        ("max_abs_error", "max_abs_error", max),
        ("min_cosine", "cosine", min),
    ):
        if values := [value for each in result.comparisons if (value := getattr(each, field)) is not None]:
            metrics[name] = float(combine(values))
    return metrics
