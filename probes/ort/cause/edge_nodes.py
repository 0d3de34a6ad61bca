"""Naming the nodes at which the sides differ on an edge case, which a finding does without being asked."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bitwatch.probes.ort.cause.faults import Judge, judge_for
from bitwatch.probes.ort.cause.places import PlaceSearch, Site
from bitwatch.probes.ort.cause.recurrence import recur
from bitwatch.probes.ort.cause.runner import Runner
from bitwatch.probes.ort.plan import Plan
from bitwatch.probes.ort.records import FaultPlace, OrtCause, OrtDetails
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.ort.variants.judging import EDGE_CASE, edge_findings
from bitwatch.probes.result import EdgeCase, Result, as_json
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.time_limit import OutOfTime, time_limit

SECONDS = 20


def name_edge_nodes(result: Result, plan: Plan, spec: OrtSpec, scratch: Path) -> None:
    progress(f"{result.probe} / {result.cell}: finding the nodes that differ on edge cases")
    cases, setups = OrtDetails.read(result.details).edge_cases, (plan.baseline, plan.candidate)
    search = _Search(judge_for(spec, result), scratch)
    left, right = (Runner(setup, scratch) for setup in setups)
    with left, right, contextlib.suppress(OutOfTime), time_limit(SECONDS):
        for case in cases:
            number = plan.feeds.names.index(case.name)
            left.setup, right.setup = (replace(setup, cases=[setup.cases[number]], added={}) for setup in setups)
            if place := search.place_of(case, [left, right]):
                case.nodes, case.ops = place.nodes, place.ops
    result.details |= as_json(OrtDetails(edge_cases=cases))
    result.findings = [*(each for each in result.findings if each.kind != EDGE_CASE), *edge_findings(cases)]


class _Search:
    def __init__(self, judge: Judge, scratch: Path) -> None:
        self._judge, self._scratch = judge, scratch
        self._known: list[tuple[Site, FaultPlace]] = []

    def place_of(self, case: EdgeCase, runners: Sequence[Runner]) -> FaultPlace | None:
        for site, place in self._known:  # one node often fails on several cases, and one cut is quick to try
            trial = site.trials.on_case(*(each.setup.cases[0].files for each in runners)).run(site.exhibit.trial.nodes)
            if trial and self._judge.faults(trial.baseline, trial.candidate):
                return place
        whole = recur(runners, case.reason, None, self._judge, self._scratch)
        if whole.fault is None:
            return None
        two_models = len({each.setup.model.sha256 for each in runners}) > 1
        cause = OrtCause(symptom=whole.fault.symptom, two_models=two_models)
        search = PlaceSearch(whole, self._judge, cause, self._scratch)
        search.find_first()
        if not (search.sites and (outer := search.sites[0]).nodes):
            return None
        search.look_inside()
        self._known.append((outer, search.sites[0].record))
        return search.sites[0].record
