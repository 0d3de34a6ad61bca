"""Any two runs, or nights, side by side."""

import re
from pathlib import Path

from pydantic import BaseModel

from bitwatch.dashboards.history import cell_name, result_or_error, with_distinct_nights
from bitwatch.dashboards.runs import link_to
from bitwatch.dashboards.theme import state_of
from bitwatch.probes.errors import UserError, listing, one_line
from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.result import FORMAT, Details, Result, Status
from bitwatch.probes.runtimes.settings import home_folder
from bitwatch.tracking.alerts.facts import changed_facts
from bitwatch.tracking.store.client import Store, store_exists
from bitwatch.tracking.store.records import RunRecord, params_of
from bitwatch.tracking.store.runs import latest_nights, records_by_id, records_of_night

_RUN = re.compile(r"(?:.*/runs/)?([0-9a-f]{6,32})(?:[/?].*)?")
_USE = re.compile(r"(.+) \(([1-9][0-9]{0,5})\)", re.DOTALL)


class RunSide(BaseModel):
    run_id: str
    link: str
    suite: str
    family: str
    night: str
    name: str
    status: Status
    state: str
    """The status, or `too slow`."""
    reason: str
    facts: dict[str, str]
    metrics: dict[str, float]
    cause: list[str] = []
    op_time_ms: dict[str, float] = {}
    """The candidate's."""
    fingerprint: str | None = None


class RunPair(BaseModel):
    name: str
    a: RunSide | None
    b: RunSide | None
    changes: list[str] = []
    """Of the facts."""
    same_outputs: bool | None = None
    """Whether the two candidates gave the same bits. None where that was not recorded."""

    @property
    def time_ratio(self) -> float | None:
        times = [side.metrics.get("latency_ms") if side else None for side in (self.a, self.b)]
        return times[1] / times[0] if times[0] and times[1] else None

    @property
    def is_news(self) -> bool:
        return not (self.a and self.b) or self.a.state != self.b.state or self.same_outputs is False


class SideBySide(BaseModel):
    format: int = FORMAT
    a: str
    b: str
    pairs: list[RunPair]
    """Those whose status or outputs differ come first."""
    page: Path | None = None
    warnings: list[str] = []


def side_by_side(a: str, b: str, suite: str | None) -> SideBySide:
    if not store_exists():
        raise UserError(f"{home_folder()} has no runs yet. Run a suite, or set BITWATCH_HOME or MLFLOW_TRACKING_URI.")
    store, warnings = Store(), list[str]()
    (a_name, left), (b_name, right) = (_runs_named(store, written, suite) for written in (a, b))
    if a_name.startswith("run") and b_name.startswith("run"):
        pairs: list[tuple[RunRecord | None, RunRecord | None]] = [(left[0], right[0])]
    else:
        olds, news = ({(each.probe, each.cell, each.pool): each for each in side} for side in (left, right))
        # A run against a night means its own cell on that night.
        keys = olds if a_name.startswith("run") else news if b_name.startswith("run") else olds | news
        pairs = [(olds.get(key), news.get(key)) for key in keys]
    paired = [_pair(*(_side(store, each, warnings) if each else None for each in pair)) for pair in pairs]
    return SideBySide(a=a_name, b=b_name, pairs=sorted(paired, key=lambda pair: not pair.is_news), warnings=warnings)


def _runs_named(store: Store, written: str, suite: str | None) -> tuple[str, list[RunRecord]]:
    """A night's label wins, since one such as 20270131 could also begin a run's id."""
    shown = one_line(written, 100)
    label, use, records = written, None, records_of_night(store, written) if written else []
    if not records and (again := _USE.fullmatch(written)):
        label, use, records = again[1], int(again[2]), records_of_night(store, again[1])
    records = [each for each in records if suite in (None, each.suite)]
    if len(suites := {each.suite for each in records}) > 1:
        raise UserError(f'several suites have a night "{shown}". Choose one with --suite: {listing(sorted(suites))}.')
    uses = list(grouped(with_distinct_nights(records), lambda record: record.night).values())
    if chosen := uses[-1:] if use is None else uses[use - 1 : use]:
        return f"night {label} ({use or len(uses)})" if len(uses) > 1 else f"night {label}", chosen[0]
    if (parts := _RUN.fullmatch(written.strip().lower())) and (records := records_by_id(store, parts[1])):
        if len(records) > 1:
            raise UserError(f'several runs have an id that starts with "{shown}". Give more of it.')
        return f"run {records[0].run_id[:8]}", records
    of = f' of the suite "{one_line(suite, 100)}"' if suite else ""
    raise UserError(
        f'"{shown}" is neither a night{of} nor the id of a cell\'s run. '
        f"The latest nights are: {listing(latest_nights(store), 6)}."
    )


def _side(store: Store, record: RunRecord, warnings: list[str]) -> RunSide:
    side = RunSide(
        **{key: getattr(record, key) for key in ("run_id", "suite", "night", "status", "reason", "facts", "metrics")},
        family=record.family,
        link=link_to(record),
        name=cell_name(record),
        state=state_of(record),
    )
    if isinstance(result := result_or_error(store, record), Result):
        side.cause, side.fingerprint = result.cause_in_words, result.fingerprints.get("candidate")
        side.facts |= result.facts
        side.op_time_ms = Details.read(result.details).op_time_ms.get("candidate", {})
    else:
        warnings.append(result)
    return side


def _pair(a: RunSide | None, b: RunSide | None) -> RunPair:
    pair = RunPair(name=" and ".join(dict.fromkeys(side.name for side in (a, b) if side)), a=a, b=b)
    if a and b:
        # A cell that could not run knows few facts, which is no change in them.
        known = a.facts.keys() & b.facts.keys() if Status.UNVERIFIED in (a.status, b.status) else a.facts | b.facts
        old, new = ({key: side.facts[key] for key in side.facts if key in known} for side in (a, b))
        pair.changes = changed_facts(params_of(old), params_of(new), b.family)
        pair.same_outputs = a.fingerprint == b.fingerprint if a.fingerprint and b.fingerprint else None
    return pair


def outputs_in_words(pair: RunPair) -> str:
    return {True: "the same bits", False: "other bits", None: ""}[pair.same_outputs]


def metric_rows(a: RunSide, b: RunSide) -> list[list[str]]:
    """Each metric's name, its two values, and B over A."""
    rows = []
    for name in sorted(a.metrics.keys() | b.metrics.keys(), key=lambda name: ("." in name, name)):
        old, new = a.metrics.get(name), b.metrics.get(name)
        ratio = f"{new / old:.3g}x" if old and new is not None and new != old else ""
        rows.append([name, _number(old), _number(new), ratio])
    return rows


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"
