"""Each alert arrives once, with its cause, through slow targets, killed searches and rival hosts."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bitwatch import list_alerts
from bitwatch.flows.jobs import LocalExecutor
from bitwatch.flows.night import run_night
from bitwatch.flows.suite import load_suite
from bitwatch.probes.family import JobOutcome
from bitwatch.tracking.alerts import lock, notify
from bitwatch.tracking.store.client import Store
from bitwatch.tracking.store.records import Night

from page_support import cell, stored_night
from support import probe_table, write_suite


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_target_that_answers_after_six_seconds_gets_its_message_once(receiver):
    receiver.seconds_to_answer["hook"] = 6
    outcomes = [stored_night(label, [cell(status="crash")], notify=[receiver.url()]) for label in "ab"]
    assert ([each.warnings for each in outcomes], len(receiver.messages)) == ([[], []], 1)


def test_a_target_that_never_answers_is_tried_once_a_run_and_withholds_the_heartbeat(receiver, monkeypatch):
    def night():
        heartbeat = f'heartbeat = "http://127.0.0.1:{receiver.server_port}/alive"'
        return stored_night("n", [cell(status="crash")], notify=[receiver.url()], alerts=heartbeat)

    monkeypatch.setattr(notify, "ANSWER_SECONDS", 0.2)
    receiver.seconds_to_answer["hook"] = 5
    said = " ".join(night().warnings)
    assert "no answer in 0.2 s" in said and "heartbeat was withheld" in said
    assert (len(receiver.messages), receiver.pings, list_alerts()[0].undelivered) == (1, [], True)
    monkeypatch.setattr(notify, "ANSWER_SECONDS", 60)
    receiver.seconds_to_answer.clear()
    assert (night().warnings, receiver.pings) == ([], ["alive"])


@pytest.mark.parametrize(("kills", "is_in_the_message"), [(1, True), (3, False)])
def test_the_next_night_takes_up_a_search_that_was_killed(kills, is_in_the_message, receiver):
    searches = []

    def job(job, keep, _):
        keep(result := cell(status="crash", job=job.key))
        return JobOutcome([result], [], True)

    def search(*_):
        searches.append(len(receiver.messages))
        if len(searches) <= kills:
            raise Killed
        return {"summary": ["It shows in the node n7."]}

    suite = load_suite(write_suite(probe_table("p"), notify=[receiver.url()], explain=""))
    for _ in range(kills + 2):
        with contextlib.suppress(Killed):
            run_night(suite, Night(suite="nightly"), [], LocalExecutor(job, search))
    [message], [alert] = receiver.messages, list_alerts()
    assert (alert.cause, "node n7" in message["message"]) == (["It shows in the node n7."], is_in_the_message)
    assert searches == [0, 0, 1, 1][: kills + 1]


@pytest.mark.slow
def test_hosts_that_share_only_the_store_take_turns(monkeypatch):
    monkeypatch.setattr(lock, "POLL_SECONDS", 0.02)
    store, inside, most, together = Store(), [], [], threading.Barrier(4)
    store.experiment(lock.MEMORY_EXPERIMENT)

    def judge(host):
        for _ in range(3):
            together.wait()
            with lock.lease(store, "nightly", host):
                inside.append(host)
                time.sleep(0.05)
                most.append(len(inside))
                inside.remove(host)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(judge, "abcd"))
    assert most == [1] * 12


@pytest.mark.slow
def test_a_lease_outlasts_its_term_while_its_holder_lives_and_ends_when_that_dies(monkeypatch):
    monkeypatch.setattr(lock, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 2)
    store = Store()

    def take(host):
        with lock.lease(store, "nightly", host):
            return True

    with ThreadPoolExecutor() as pool:
        with lock.lease(store, "nightly", "a"):
            waiting = pool.submit(take, "b")
            time.sleep(3)
            assert not waiting.done()
        assert waiting.result()
    for host, term in (("b", 0.2), ("a", 3600)):
        monkeypatch.setattr(lock, "LEASE_SECONDS", term)
        with monkeypatch.context() as dying:
            dying.setattr(store.client, "delete_run", lambda _: None)
            take("a")
        assert take(host)
