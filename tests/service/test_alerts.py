"""Night after night, with a real store and a receiver on loopback."""

import shutil
from pathlib import Path

import pytest

from bitwatch import Result, Status, list_alerts, run_suite
from bitwatch.probes.result import Finding
from bitwatch.tracking.alerts import judge_night, still_open
from bitwatch.tracking.notify import message_body
from bitwatch.tracking.records import Night

from support import BAD, GOOD, PARTS, RECENT, cli, probe_table, save_model, strict_json, write_suite


def events(outcome):
    return [(alert.probe, alert.kind, alert.event) for alert in outcome.alerts]


@pytest.mark.slow
def test_one_message_when_it_breaks_and_one_when_it_recovers(receiver, monkeypatch, home):
    monkeypatch.setenv("HOOK", receiver.url("s3cr3t-token"))

    def night(label, version):
        probes = (probe_table(name, [f"{version},name=next"]) for name in ("a", "b"))
        return run_suite(write_suite(*probes, notify=["${HOOK}"]), night=label)

    assert events(night("n1", GOOD)) == []
    opened = night("n2", BAD)
    assert events(opened) == [("a", "mismatch", "opened"), ("b", "mismatch", "opened")]
    [message] = receiver.messages
    assert message["title"] == "bitwatch: 2 alerts opened"
    assert message["message"].count(f"last good run (night n1): candidate_version: {GOOD} -> {BAD}\n") == 2
    assert "20 of 432" in message["message"]

    still = night("n3", BAD)
    assert (events(still), still.exit_code) == ([], 1)
    assert events(night("n4", "1.20.7")) == []  # unverified, which is no recovery
    assert events(night("n5", BAD)) == []
    listed = strict_json(cli("alerts", "list", "--json").stdout)["alerts"]
    assert listed == [alert.model_dump() for alert in opened.alerts]

    resolved = night("n6", RECENT)
    assert [(alert.id, alert.event) for alert in resolved.alerts] == [(alert.id, "resolved") for alert in opened.alerts]
    assert f"{BAD} -> {RECENT}" in receiver.messages[1]["message"]
    assert (events(night("n7", RECENT)), len(receiver.messages), list_alerts()) == ([], 2, [])
    assert {alert.id for alert in night("n8", BAD).alerts}.isdisjoint(alert.id for alert in opened.alerts)
    assert "(night n7)" in receiver.messages[2]["message"]
    assert not [file for file in home.rglob("*") if file.is_file() and b"s3cr3t" in file.read_bytes()]


@pytest.mark.slow
def test_a_target_that_missed_a_message_gets_it_later_and_the_other_does_not(receiver):
    suite = write_suite(probe_table(candidates=[BAD]), notify=[receiver.url("up"), receiver.url("t0ken")])
    receiver.failing.add("t0ken")
    done = cli("run", suite)
    assert "notify item 2 was not delivered" in done.stderr
    assert "t0ken" not in done.stdout + done.stderr
    assert "no earlier good run" in receiver.messages[0]["message"]
    receiver.failing.clear()
    write_suite(probe_table(candidates=[BAD]), notify=[receiver.url("t0ken"), receiver.url("up")])
    assert run_suite(suite).warnings == run_suite(suite).warnings == []
    assert [message["path"] for message in receiver.messages] == ["up", "t0ken"]


@pytest.mark.slow
def test_only_a_series_that_left_the_suite_is_retired(receiver):
    shutil.copytree(PARTS, "parts")
    speech = probe_table("speech", ["1.17.3"], model="parts", inputs=None, baseline=RECENT)
    suite = write_suite(probe_table("pad", [BAD]), speech, notify=[receiver.url()])
    assert events(run_suite(suite)) == [("pad", "mismatch", "opened"), ("speech", "crash", "opened")]
    assert "The suspect is GroupQueryAttention" in receiver.messages[0]["message"]
    Path("parts/manifest.json").unlink()
    assert events(run_suite(suite, only=["speech"])) == []
    assert events(run_suite(write_suite(probe_table("pad", [GOOD]), speech))) == [("pad", "mismatch", "retired")]
    assert events(run_suite(write_suite(probe_table("pad", [GOOD])))) == [("speech", "crash", "retired")]
    assert (list_alerts(), len(receiver.messages)) == ([], 1)


@pytest.mark.slow
def test_names_stay_text_in_queries_and_messages(receiver):
    text = 'g (float[2] x) => (float[2] "<!channel> @here") { "<!channel> @here" = %s(x) }'
    save_model(text % "Neg"), save_model(text % "Exp", "other.onnx")
    probe = probe_table('it\'s `50%` "x"', [f"{RECENT},model=other.onnx"], model="model.onnx", inputs=None)
    suite = write_suite(probe, name="a' or '1'='1", notify=[receiver.url()])
    assert [len(run_suite(suite).alerts) for _ in range(2)] == [1, 0]
    [message] = receiver.messages
    assert 'it\'s `50%` "x"' in message["message"]
    assert "@here" not in message["message"]
    assert "<!channel>" not in message["message"]


def replay(*nights):
    """The events of one series, whose nights are each a status and whether it was too slow."""
    history, by_night = [], []
    for status, too_slow in nights:
        result = Result(probe="p", family="ort", cell="c", status=Status(status), reason="", too_slow=too_slow)
        result.facts["max_slowdown"] = "1.2"
        result.findings.append(Finding(kind="slowdown", message="1.5x"))
        tonight = list(judge_night(Night(suite="s"), [result], still_open(history), ()))
        history += tonight
        by_night.append(" ".join(f"{event.kind} {event.event}" for event in tonight))
    return by_night


def test_a_mismatch_that_becomes_a_crash_is_one_alert():
    nights = ("mismatch", None), ("crash", None), ("close", None)
    assert replay(*nights) == ["mismatch opened", "", "mismatch resolved"]


def test_a_slowdown_stays_open_until_a_timing_clears_it():
    nights = ("identical", True), ("identical", None), ("unverified", None), ("mismatch", True), ("mismatch", False)
    assert replay(*nights) == ["slowdown opened", "", "", "mismatch opened", "slowdown resolved"]


def test_a_new_problem_leads_a_message_that_is_too_long():
    results = [Result(probe=f"p{n}", family="ort", cell="c", status=Status.CRASH, reason="x" * 150) for n in range(31)]
    *recovered, new = judge_night(Night(suite="s"), results, [], ())
    body = message_body([*(event.model_copy(update={"event": "resolved"}) for event in recovered), new], room=1900)
    assert body.startswith("Suite s\n\nOpened: crash in p30 / c")
    assert len(body) <= 2000
    assert f"And {30 - body.count('Resolved')} more" in body
