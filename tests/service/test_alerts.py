"""Night after night, with a real store and a receiver on loopback."""

import getpass
import shutil
from pathlib import Path

import pytest

from bitwatch import list_alerts, run_suite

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
    assert "Opened: mismatch in a / next, b / next (night n2)" in message["message"]
    assert message["message"].count(f"last good run (night n1): candidate_version: {GOOD} -> {BAD}\n") == 1
    assert "20 of 432" in message["message"]

    still = night("n3", BAD)
    assert (events(still), still.exit_code) == ([], 1)
    assert events(night("n4", "1.20.7")) == [(name, "unverified", "opened") for name in "ab"]  # which is no recovery
    assert events(night("n5", BAD)) == [(name, "unverified", "resolved") for name in "ab"]
    del receiver.messages[1:]
    listed = strict_json(cli("alerts", "list", "--json").stdout)["alerts"]
    assert listed == [alert.model_dump() for alert in opened.alerts]

    resolved = night("n6", RECENT)
    assert [(alert.id, alert.event) for alert in resolved.alerts] == [(alert.id, "resolved") for alert in opened.alerts]
    assert f"{BAD} -> {RECENT}" in receiver.messages[1]["message"]
    assert (events(night("n7", RECENT)), len(receiver.messages), list_alerts()) == ([], 2, [])
    assert [(alert.id, alert.flapping) for alert in night("n8", BAD).alerts] == [
        (alert.id, True) for alert in opened.alerts
    ]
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
    assert "1 events have not been delivered" in cli("alerts", "list").stdout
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
    Path("parts/manifest.json").write_text("{")
    assert events(run_suite(suite, only=["speech"])) == [("speech", "unverified", "opened")]
    assert events(run_suite(write_suite(probe_table("pad", [GOOD]), speech))) == [("pad", "mismatch", "retired")]
    last = run_suite(write_suite(probe_table("pad", [GOOD]), notify=[receiver.url()]))
    assert events(last) == [("speech", "crash", "retired"), ("speech", "unverified", "retired")]
    assert (list_alerts(), len(receiver.messages)) == ([], 2)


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


@pytest.mark.slow
def test_accept_and_mute_record_who_and_why_and_stop_failing_the_exit_code(receiver):
    def night(scale, **options):
        for name in ("a", "b"):
            save_model(f"g (float[2] x) => (float[2] y) <float k = {{{scale}}}> {{ y = Mul(x, k) }}", f"{name}.onnx")
        probes = [probe_table(name, [f"{RECENT},model={name}.onnx"], model="model.onnx", inputs=None) for name in "ab"]
        outcome = run_suite(write_suite(*probes, notify=[receiver.url()]), **options)
        return [result.exit_code for result in outcome.results], [event[2] for event in events(outcome)]

    save_model("g (float[2] x) => (float[2] y) { y = Identity(x) }")
    assert night(1.1) == ([1, 1], ["opened", "opened"])
    first, second = list_alerts()
    assert (
        cli(
            "alerts", "accept", first.id[:8], "--reason", "the new export is right", "--by", "the model team"
        ).returncode
        == 0
    )
    assert cli("alerts", "mute", second.id, "--until", "3d", "--reason", "reported upstream").returncode == 0
    assert night(1.1) == night(1.1, alerts=False) == ([0, 0], [])
    assert night(9, alerts=False) == ([1, 0], [])
    [listed] = strict_json(cli("alerts", "list", "--json").stdout)["alerts"]
    assert (listed["id"], listed["why"], listed["by"]) == (second.id, "reported upstream", getpass.getuser())
    assert "Accepted by the model team: the new export is right" in cli("alerts", "list", "--all").stdout

    assert night(9) == ([1, 0], ["worsened", "worsened"])
    assert [message["title"] for message in receiver.messages] == [
        "bitwatch: 2 alerts opened",
        "bitwatch: 1 alert worsened",
    ]
    for arguments, message in (
        (["accept", "zz"], "no open alert"),
        (["mute", second.id, "--until", "2020-01-01"], "has passed"),
        (["mute", second.id, "--until", "soon"], "is not a time"),
    ):
        done = cli("alerts", *arguments)
        assert (done.returncode, message in done.stderr) == (2, True)


@pytest.mark.slow
def test_two_sides_that_move_to_one_wrong_release_agree_and_alert(receiver):
    def night(version):
        probe = probe_table(candidates=[f"{version},name=next"], baseline=version)
        heartbeat = f'heartbeat = "http://127.0.0.1:{receiver.server_port}/alive"'
        return run_suite(write_suite(probe, notify=[receiver.url()], alerts=heartbeat))

    assert events(night(GOOD)) == []
    changed = night(BAD)
    assert (changed.exit_code, events(changed)) == (0, [("pad", "outputs_changed", "opened")])
    assert f"baseline_version: {GOOD} -> {BAD}" in receiver.messages[0]["message"]
    run_suite("suite.toml", alerts=False)
    assert receiver.pings == ["alive", "alive"]


@pytest.mark.slow
def test_an_op_that_newly_falls_back_from_a_real_provider_alerts():
    def night(model):
        return run_suite(
            write_suite(
                probe_table(candidates=["1.24.1,provider=openvino"], model=str(model), inputs=None, baseline="1.24.1")
            )
        )

    assert events(night(save_model("g (float[2] x) => (float[2] y) { y = Neg(x) }"))) == []
    [alert] = [alert for alert in night(PARTS / "llm_decoder.onnx").alerts if alert.kind == "fallback"]
    assert "GroupQueryAttention on the candidate" in alert.reason
