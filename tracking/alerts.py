"""When an alert opens and closes, as pure functions of a night's results and the events so far."""

import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal

from pydantic import BaseModel

from bitwatch.probes.errors import one_line
from bitwatch.probes.result import Result
from bitwatch.tracking.records import Night

SLOWDOWN = "slowdown"
_FINDINGS_THAT_EXPLAIN = ("parts_verdict", "all_zero", "all_nan", "nonfinite")


class AlertEvent(BaseModel):
    """One step in an alert's life. `id` is the same in all of its steps."""

    id: str
    kind: str
    """`mismatch` or `crash`, whichever opened it, or `slowdown`."""
    event: Literal["opened", "resolved", "retired"]
    suite: str
    series: str
    probe: str
    cell: str
    night: str
    reason: str
    since: str | None = None
    """The night that `changes` is measured from: the last good one, or on recovery the one that opened the alert."""
    changes: list[str] = []
    cause: list[str] = []
    """Sentences from the search that ran when the alert opened."""
    run_id: str | None = None

    @property
    def described(self) -> str:
        lines = [
            f"{self.event.capitalize()}: {self.kind} in {self.probe} / {self.cell} (night {self.night})",
            self.reason,
        ]
        if self.since is not None:
            since = f"since {'the last good run' if self.event == 'opened' else 'it opened'} (night {self.since})"
            lines.append(
                f"Changed {since}: {'; '.join(self.changes)}" if self.changes else f"No recorded fact changed {since}."
            )
        elif self.event == "opened":
            lines.append("This series has no earlier good run.")
        # The cause is longest, so it comes last, where a service's limit on length costs least.
        cause = ["Cause:", *(f"- {sentence}" for sentence in self.cause)] if self.cause else []
        return "\n".join([*lines, *([f"MLflow run {self.run_id}"] if self.run_id else []), *cause])


def still_open(events: Iterable[AlertEvent]) -> list[AlertEvent]:
    """The opening event of each alert that has not closed. `events` are oldest first."""
    return [event for event in {event.id: event for event in events}.values() if event.event == "opened"]


def judge_night(
    night: Night, results: Sequence[Result], open_alerts: Sequence[AlertEvent], unlisted_probes: Collection[str]
) -> Iterator[AlertEvent]:
    """The night's events. `unlisted_probes` are in the suite but did not run in full, so they retire nothing."""
    by_series = {night.series_of(result): result for result in results}
    for alert in open_alerts:
        result = by_series.get(alert.series)
        closing: dict[str, object] = {
            "night": night.label,
            "since": None,
            "changes": [],
            "cause": [],
            "run_id": result and result.run_id,
        }
        if result is None:
            if alert.probe not in unlisted_probes:
                yield alert.model_copy(
                    update={**closing, "event": "retired", "reason": "It is no longer in the suite."}
                )
        elif alert.kind == SLOWDOWN and result.status.agrees and "max_slowdown" not in result.facts:
            yield alert.model_copy(update={**closing, "event": "retired", "reason": "It no longer has a max_slowdown."})
        # Only a check that ran and passed resolves an alert: an unverified night leaves it open.
        elif (result.too_slow is False) if alert.kind == SLOWDOWN else result.status.agrees:
            reason = "It is within max_slowdown again." if alert.kind == SLOWDOWN else _explained(result)
            yield alert.model_copy(update={**closing, "event": "resolved", "reason": reason})

    # A mismatch that turns into a crash is the same problem, so both count as one kind here.
    known = {(alert.series, alert.kind == SLOWDOWN) for alert in open_alerts}
    for series, result in by_series.items():
        if result.status.fails and (series, False) not in known:
            yield _opened(night, result, result.status.value, _explained(result))
        if result.too_slow and (series, True) not in known:
            yield _opened(night, result, SLOWDOWN, _said(result, [SLOWDOWN]))


def _explained(result: Result) -> str:
    return f"{result.reason} {_said(result, _FINDINGS_THAT_EXPLAIN)}".strip()


def _said(result: Result, kinds: Collection[str]) -> str:
    return " ".join(finding.message for finding in result.findings if finding.kind in kinds)


def _opened(night: Night, result: Result, kind: str, reason: str) -> AlertEvent:
    return AlertEvent(
        id=uuid.uuid4().hex[:12],
        kind=kind,
        event="opened",
        suite=night.suite,
        series=night.series_of(result),
        probe=result.probe,
        cell=result.cell,
        night=night.label,
        reason=one_line(reason, 1200),
        run_id=result.run_id,
    )


def changed_facts(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    changed = [key for key in sorted(before.keys() | after.keys()) if before.get(key) != after.get(key)]
    for role in ("baseline", "candidate"):
        # These go with a new version, and would bury it.
        if f"{role}_version" in changed:
            implied = {f"{role}_build_info", f"{role}_available_providers"}
            if (
                len({facts.get(role, "").removeprefix(facts.get(f"{role}_version", "")) for facts in (before, after)})
                == 1
            ):
                implied.add(role)
            changed = [key for key in changed if key not in implied]
    return [f"{key}: {_brief(key, before)} -> {_brief(key, after)}" for key in changed]


def _brief(key: str, facts: Mapping[str, str]) -> str:
    value = facts.get(key, "unknown")
    return value[:12] if key.endswith("sha256") else one_line(value, 100)
