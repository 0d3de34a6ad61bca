"""When an alert opens, worsens and closes. Nothing here reads or writes the store."""

import operator
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bitwatch.probes.errors import one_line
from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.result import Result, Status, Waiver
from bitwatch.tracking.alerts import acceptance, rules, speed_rules
from bitwatch.tracking.alerts.events import Alert, AlertEvent, EventKind, Standing
from bitwatch.tracking.alerts.facts import changed_facts, hardware_of
from bitwatch.tracking.alerts.memory import Cell, HardwareMemory, Problem, Seen, SeriesMemory, SuiteMemory, TopicMemory
from bitwatch.tracking.alerts.rules import FAILURE, OUTPUTS_CHANGED, SLOWDOWN, UNVERIFIED, Answer, Clear
from bitwatch.tracking.store.records import Night, digest, installed_family

CALM_NIGHTS = 5
"""A series that fails again sooner is flapping, and must then pass this many nights in a row to be resolved."""
NIGHTS_TO_FORGET_HARDWARE = 60
_IDS_KEPT = 20
GONE = (
    "This cell is gone, although its probe has not changed. Restore the file that it came from, "
    "or accept its alert to retire it."
)


@dataclass(frozen=True)
class Tonight:
    night: Night
    results: list[Result]
    """Judging adds one for each cell that is gone."""
    probes: Mapping[str, str]
    """A hash of each table in the suite, by its probe's name."""
    unlisted_probes: Collection[str]
    complete_jobs: Collection[str]


class Judge:
    """Each event that it yields is already applied to `standing`."""

    def __init__(
        self,
        standing: Standing,
        memory: SuiteMemory,
        ignored: Collection[str] = (),
        kept: acceptance.KeptValues = lambda _: {},
    ) -> None:
        self._standing, self._memory, self._ignored, self._kept = standing, memory, ignored, kept
        self.may_have_new_cause: list[tuple[Alert, Night, Result]] = []
        """Failures no worse than before, whose outputs and facts have both changed since their cause was sought."""

    def judge(self, night: Night, result: Result, late: bool = False) -> Iterator[AlertEvent]:
        """Once a later night has verified its series, a result clears nothing, and a `late` one says nothing at all."""
        series = night.series_of(result)
        memory = self._memory.series.setdefault(series, SeriesMemory(probe=result.probe, pool=result.pool))
        # A time in the future is a clock's mistake, and must not silence the nights until then.
        overtaken = night.started_at < (memory.verified_at or 0) <= time.time()
        if result.id in memory.judged or (late and overtaken):
            return
        memory.judged, memory.nights = [*memory.judged, result.id][-_IDS_KEPT:], memory.nights + 1
        self._apply_decisions(series, memory)
        new_cases = memory.new_cases(result)
        memory.added_cases |= new_cases
        if result.status is not Status.UNVERIFIED or (result.cell_parts and not result.job_stopped):
            memory.cell = Cell(name=result.cell, family=result.family, parts=result.cell_parts, job=result.job)
        for topic, answer in self._answers(night, result, memory, new_cases).items():
            if topic.partition(":")[0] in self._ignored:
                answer = Clear("This kind of alert is turned off.", moot=True)
            state = memory.topics.setdefault(topic, TopicMemory())
            if isinstance(answer, Problem):
                yield from self._on_problem(night, result, topic, state, answer, new_cases)
            elif answer and not overtaken:
                yield from self._on_clear(night, result, topic, state, answer)
        if result.status is not Status.UNVERIFIED and not overtaken:
            memory.verified_at = night.started_at

    def gone(self, tonight: Tonight) -> list[Result]:
        """A result for each cell that a job no longer has, although it ran in full and its probe has not changed."""
        present, found = {tonight.night.series_of(result) for result in tonight.results}, []
        by_probe = grouped(tonight.results, lambda result: result.probe)
        for series, memory in self._memory.series.items():
            if (cell := memory.cell) is None or series in present or memory.probe not in tonight.probes:
                continue
            was_listed = memory.probe not in tonight.unlisted_probes or cell.job in tonight.complete_jobs
            if not was_listed or tonight.probes[memory.probe] != self._memory.probes.get(memory.probe):
                continue
            alert, family = self._alert_on(series, UNVERIFIED), installed_family(cell.family)
            is_meant = alert and alert.acceptance and alert.news.reason == GONE
            if not is_meant and not (family and family.is_replaced(cell.parts, by_probe.get(memory.probe, []))):
                same = {"probe": memory.probe, "pool": memory.pool, "family": cell.family, "job": cell.job}
                fields = {"cell": cell.name, "cell_parts": cell.parts, "status": UNVERIFIED, "reason": GONE}
                found.append(Result.model_validate(same | fields))
        return found

    def note_probes(self, tonight: Tonight) -> None:
        """A cell that an edited probe lacks has left the suite, even if that is certain only on a later night."""
        present = {tonight.night.series_of(result) for result in tonight.results}
        edited = {name for name, table in tonight.probes.items() if self._memory.probes.get(name) != table}
        for series, memory in self._memory.series.items():
            if memory.probe in edited and series not in present:
                memory.cell = None
        self._memory.probes = dict(tonight.probes)

    def close_night(
        self, night: Night, results: Sequence[Result], unlisted_probes: Collection[str]
    ) -> Iterator[AlertEvent]:
        """`unlisted_probes` are in the suite but did not run in full, so their other series may still exist."""

        def follow(news: AlertEvent, kind: EventKind, **fields: object) -> AlertEvent:
            return self._applied(news.followed_by(kind, night=night.label, **fields))

        present = {night.series_of(result) for result in results}
        jobs = {(result.probe, result.pool) for result in results}
        for alert in self._standing.standing:
            news, memory = alert.news, self._memory.series.get(alert.news.series)
            if news.series not in present and news.probe not in unlisted_probes:
                # It stood for a job that could not list its cells, and now has.
                is_back = memory and memory.stands_for_job and (news.probe, memory.pool) in jobs
                if is_back and news.topic == UNVERIFIED:
                    yield follow(news, "resolved" if alert.is_open else "retired", reason="Its job runs again.")
                else:
                    yield follow(news, "retired", reason="It is no longer in the suite.")
            elif memory and ":" in news.topic and news.topic.partition(":")[2] not in memory.hardware:
                yield follow(news, "retired", reason="Its hardware is no longer used.")
            elif alert.is_open and alert.mute and not alert.is_muted:
                yield follow(news, "unmuted", cause=news.cause, run_id=news.run_id)
        self._memory.series = {
            series: memory
            for series, memory in self._memory.series.items()
            if series in present or memory.probe in unlisted_probes
        }

    def on_new_cause(self, alert: Alert, night: Night, result: Result) -> AlertEvent | None:
        keys = alert.news.cause_key, result.cause_key
        if alert.closed or not all(keys) or keys[0] == keys[1]:
            return None
        reason = f"It has a new cause. {result.reason}"
        announced = self._memory.series[alert.news.series].topics[FAILURE].announced
        event = _event(night, result, FAILURE, "worsened", alert.news.id, result.status.value, reason, announced)
        return self._applied(event)

    def waivers(self, night: Night, result: Result) -> list[Waiver]:
        """The acceptances and mutes that keep a result from failing the exit code."""
        series, waivers = night.series_of(result), []
        memory = self._memory.series.get(series) or SeriesMemory(probe=result.probe, pool=result.pool)
        self._apply_decisions(series, memory)
        new_cases = memory.new_cases(result)
        problems = {
            FAILURE: rules.failure(result, memory.topics.get(FAILURE, TopicMemory()).known, new_cases),
            UNVERIFIED: rules.not_verified(result),
            f"{SLOWDOWN}:{hardware_of(result.facts)}": speed_rules.over_limit(result),
            **{kind: rules.memory_use(result, kind) for kind in result.memory_over_limit},
        }
        for topic, problem in problems.items():
            if not isinstance(problem, Problem) or (alert := self._alert_on(series, topic)) is None:
                continue
            state = memory.topics.get(topic, TopicMemory())
            is_no_worse = state.known and not problem.is_worse_than(state.known)
            has_other_outputs = self._has_other_outputs(alert, state, result, new_cases)
            accepted = alert.acceptance if is_no_worse and not has_other_outputs else None
            if decision := accepted or (alert.mute if alert.is_muted else None):
                waivers.append(
                    Waiver(alert=decision.id, kind=problem.kind, how=decision.event, by=decision.by, why=decision.why)
                )
        return waivers

    def _answers(self, night: Night, result: Result, memory: SeriesMemory, new_cases: set[str]) -> dict[str, Answer]:
        memory.stands_for_job = result.job_stopped and memory.verified_at is None
        job = [each for each in self._memory.series.values() if (each.probe, each.pool) == (result.probe, result.pool)]
        was_verified = any(each.verified_at for each in (job if result.job_stopped else [memory]))
        answers = {
            FAILURE: rules.failure(result, memory.topics.get(FAILURE, TopicMemory()).known, new_cases),
            UNVERIFIED: rules.unverified(result, memory, was_verified),
            rules.NOW_CLOSE: rules.now_close(result, memory, new_cases),
            rules.FALLBACK: rules.fallback(result, memory),
            **{kind: rules.memory_use(result, kind) for kind in result.memory},
        }
        if result.fits is not None:
            answers[rules.INFEASIBLE] = rules.infeasible(result, memory)
        if result.status is not Status.UNVERIFIED:
            name = hardware_of(result.facts)
            hardware = memory.hardware.setdefault(name, HardwareMemory())
            hardware.last_night = memory.nights
            memory.hardware = {
                key: each
                for key, each in memory.hardware.items()
                if memory.nights - each.last_night < NIGHTS_TO_FORGET_HARDWARE
            }
            known = memory.topics.get(f"{SLOWDOWN}:{name}", TopicMemory()).known
            answers[f"{OUTPUTS_CHANGED}:{name}"] = rules.outputs_changed(result, hardware, night.label)
            answers[f"{SLOWDOWN}:{name}"] = speed_rules.slowdown(result, hardware, night.label, known)
        return answers

    def _apply_decisions(self, series: str, memory: SeriesMemory) -> None:
        """People only append their event. What it means for the memory is worked out here, by the one writer."""
        for topic, state in memory.topics.items():
            if (alert := self._alert_on(series, topic)) is None:
                continue
            kind, _, name = topic.partition(":")
            reopenings = sum(each.reopenings for each in self._standing.on(series, topic))
            if reopenings > state.reopenings and state.accepted_at == alert.news.result_id:
                _undo_acceptance(kind, state, memory.hardware.get(name))
            state.reopenings = reopenings
            if alert.acceptance and state.accepted_at != alert.news.result_id:
                state.accepted_at = alert.news.result_id
                _accept(kind, state, memory.hardware.get(name))

    def _has_other_outputs(self, alert: Alert, state: TopicMemory, result: Result, new_cases: set[str]) -> bool:
        """Than those that were accepted, if any were."""
        if alert.news.topic != FAILURE or alert.acceptance is None:
            return False
        return not acceptance.covers(state, result, new_cases, self._kept)

    def _on_problem(
        self, night: Night, result: Result, topic: str, state: TopicMemory, problem: Problem, new_cases: set[str]
    ) -> Iterator[AlertEvent]:
        series = night.series_of(result)
        earlier, alert = self._standing.on(series, topic), self._alert_on(series, topic)
        explained = result.fingerprints.get("candidate", result.reason), digest(*result.facts.values())
        # If what was accepted has been forgotten, the acceptance cannot be known to cover this.
        is_worse = problem.is_worse_than(state.known) if state.known else alert and alert.acceptance
        event, reason = None, problem.reason
        if alert and not is_worse and self._has_other_outputs(alert, state, result, new_cases):
            is_worse, reason = True, f"Its outputs are no longer those that were accepted. {reason}"
        if alert is None and earlier and earlier[-1].news.result_id == result.id:
            return  # its alert has come and gone, and only the memory of judging it was lost
        if alert is None:
            state.flapping = bool(earlier) and earlier[-1].recovered and state.good_nights < CALM_NIGHTS
            # Two writers that do not share a lock still come to the same id.
            alert_id = earlier[-1].news.id if state.flapping else digest(series, topic, str(len(earlier)))[:12]
            event = _event(night, result, topic, "opened", alert_id, problem.kind, reason, state.last_good)
        elif is_worse and alert.news.result_id != result.id:
            alert_id = alert.news.id
            event = _event(night, result, topic, "worsened", alert_id, problem.kind, reason, state.announced)
        elif topic == FAILURE and state.explained and all(map(operator.ne, state.explained, explained)):
            self.may_have_new_cause.append((alert, night, result))
            state.explained = explained
        if event or state.known is None or (alert and alert.news.result_id == result.id):
            state.known = problem.on_top_of(state.known) if alert and state.known else problem
            state.announced, state.explained = Seen(night=night.label, facts=result.facts), explained
        state.known.limits = problem.limits | state.known.limits  # those of cases that are new tonight
        state.latest, state.good_nights = problem, 0
        state.latest_outputs = acceptance.outputs_of(result) if topic == FAILURE else None
        if event:
            event.flapping = state.flapping
            if problem.since:
                event.since, event.changes = problem.since, problem.changes
            yield self._applied(event)

    def _on_clear(
        self, night: Night, result: Result, topic: str, state: TopicMemory, clear: Clear
    ) -> Iterator[AlertEvent]:
        state.good_nights, state.last_good = state.good_nights + 1, Seen(night=night.label, facts=result.facts)
        alert = self._alert_on(night.series_of(result), topic)
        if alert and (clear.moot or not state.flapping or state.good_nights >= CALM_NIGHTS):
            news = alert.news
            ending: EventKind = "retired" if clear.moot or not alert.is_open else "resolved"
            yield self._applied(_event(night, result, topic, ending, news.id, news.kind, clear.reason, state.announced))
            state.known = state.latest = state.announced = state.latest_outputs = None
            state.flapping, state.accepted_outputs = False, {}

    def _alert_on(self, series: str, topic: str) -> Alert | None:
        return next((alert for alert in self._standing.on(series, topic) if not alert.closed), None)

    def _applied(self, event: AlertEvent) -> AlertEvent:
        self._standing.apply(event)
        return event


def _accept(kind: str, state: TopicMemory, hardware: HardwareMemory | None) -> None:
    state.known = state.latest or state.known
    if outputs := state.latest_outputs:
        state.accepted_outputs[outputs.hardware] = outputs
    if hardware:
        state.before_acceptance = hardware.model_copy(deep=True)
        if kind == OUTPUTS_CHANGED:
            hardware.outputs = hardware.latest_outputs
        elif kind == SLOWDOWN:
            speed_rules.accept_speed(hardware)


def _undo_acceptance(kind: str, state: TopicMemory, hardware: HardwareMemory | None) -> None:
    if hardware and (before := state.before_acceptance):
        if kind == OUTPUTS_CHANGED and hardware.inputs == before.inputs:
            hardware.outputs, hardware.reference = before.outputs, before.reference
        elif kind == SLOWDOWN:
            speed_rules.undo_acceptance(hardware, before)
    state.accepted_at, state.before_acceptance, state.accepted_outputs = None, None, {}


def _event(
    night: Night,
    result: Result,
    topic: str,
    event: EventKind,
    alert_id: str,
    kind: str,
    reason: str,
    since: Seen | None,
) -> AlertEvent:
    # A result that stands in for one that never came has no facts, which is no change in them.
    before = since.facts if since and not result.job_stopped else result.facts
    if result.status is Status.UNVERIFIED:  # what it never got to learn has not changed
        before = {key: value for key, value in before.items() if key in result.facts}
    return AlertEvent(
        id=alert_id,
        kind=kind,
        event=event,
        suite=night.suite,
        series=night.series_of(result),
        topic=topic,
        probe=result.probe,
        cell=result.cell,
        night=night.label,
        reason=one_line(reason, 1200),
        since=since and since.night,
        changes=changed_facts(before, result.facts, result.family),
        run_id=result.run_id,
        result_id=result.id,
    )
