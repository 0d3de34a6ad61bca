"""A seeded year of nights on a real store, with faults that come and go, kills, outages and slow targets."""

import contextlib
import itertools
import random
import re
from collections import Counter

import mlflow
import pytest

from bitwatch import accept_alerts, compare_tensors, list_alerts
from bitwatch.flows import night as nights
from bitwatch.flows.jobs import LocalExecutor
from bitwatch.flows.suite import load_suite
from bitwatch.probes.family import JobOutcome
from bitwatch.tracking.alerts import notify
from bitwatch.tracking.alerts.lifecycle import CALM_NIGHTS
from bitwatch.tracking.store.client import Store
from bitwatch.tracking.store.records import Night
from bitwatch.tracking.store.runs import series_records

from page_support import cell
from support import probe_table, write_suite

SEED, NIGHTS, CELLS, TARGETS = 0, 365, "ab", ("chat", "mail")
WRITES = ("create_run", "log_batch", "log_text", "set_terminated", "delete_tag")
TROUBLES = {None: 70, "kill": 12, "outage": 5, "outage part-way": 5, "refusal": 4, "slow answer": 4}


class Killed(BaseException):
    pass


def faults_of(chance):
    """For each night, the kind of fault and the night on which it began, or None."""
    faults = []
    while len(faults) < NIGHTS - 20:
        faults += [None] * chance.randint(CALM_NIGHTS + 1, 12)
        for kind in chance.choice([["mismatch"], ["crash"], ["unverified"], ["mismatch", "crash"]]):
            faults += [(kind, len(faults))] * chance.randint(1, 5)
    return (faults + [None] * NIGHTS)[:NIGHTS]


@contextlib.contextmanager
def store_that_fails(trouble, chance, receiver):
    """A kill comes just after a write.

    Nothing fails between a message and its receipt, where bitwatch would rather repeat it than lose it.
    """
    writes, last, told = itertools.count(), chance.randrange(26), len(receiver.messages)

    def failing(write):
        def call(*arguments, **keywords):
            number = next(writes)
            if trouble == "outage" or (
                trouble == "outage part-way" and number >= last and told == len(receiver.messages)
            ):
                raise ConnectionError("it is down")
            done = write(*arguments, **keywords)
            if trouble == "kill" and number >= last and told == len(receiver.messages):
                raise Killed
            return done

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in WRITES:
            patch.setattr(mlflow.MlflowClient, name, failing(getattr(mlflow.MlflowClient, name)))
        yield


@pytest.mark.slow
def test_each_new_problem_alerts_exactly_once(receiver, monkeypatch):
    monkeypatch.setattr(notify, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(nights, "_store_summary", lambda *_: [])
    chance = random.Random(SEED)
    faults = {name: faults_of(chance) for name in CELLS}
    suite = load_suite(write_suite(probe_table("p"), notify=[*map(receiver.url, TARGETS)]))
    troubles = [*chance.choices(list(TROUBLES), list(TROUBLES.values()), k=NIGHTS - 1), None]

    def job(_, keep, archive):
        results = []
        for name in CELLS:
            kind, since = faults[name][number] or ("identical", None)
            wrong = [compare_tensors([1.0], [2.0])] if kind == "mismatch" else []
            results.append(result := cell(name, kind, comparisons=wrong))
            result.reason += f" Cell {name}, since {since}."
            keep(result)
        return JobOutcome(results, [], True)

    for number, trouble in enumerate(troubles):
        receiver.failing = {chance.choice(TARGETS)} if trouble == "refusal" else set()
        receiver.seconds_to_answer = {chance.choice(TARGETS): 0.1} if trouble == "slow answer" else {}
        with store_that_fails(trouble, chance, receiver):
            nights.run_night(suite, Night(suite="nightly", label=str(number)), [], LocalExecutor(job))
        if number % 30 == 0:
            accept_alerts([alert.id for alert in list_alerts()])

    began = {(name, *fault) for name in CELLS for fault in faults[name] if fault}
    assert len(began) > 40 and min(Counter(troubles).values()) > 5
    for target in TARGETS:
        said = "\n".join(each["message"] for each in receiver.messages if each["path"] == target)
        told = re.findall(r"(?:Opened|Worsened): (\w+) in .*\n.* Cell (\w), since (\d+)", said)
        assert sorted((name, kind, int(since)) for kind, name, since in told) == sorted(began)
    assert list_alerts() == [] and len(series_records(Store())) == NIGHTS * len(CELLS)
