"""A suite explains an alert once, when it opens."""

import json
import shutil
from pathlib import Path

import pytest

from bitwatch import compare_ort, list_alerts, run_suite
from bitwatch.flows.jobs import LocalExecutor, explain_here
from bitwatch.flows.night import run_night
from bitwatch.flows.suite import load_suite
from bitwatch.tracking.store.client import Store
from bitwatch.tracking.store.records import Night

from support import BAD, CASES, GOOD, PARTS, RECENT, probe_table, save_model, write_suite

pytestmark = pytest.mark.slow
QUICK = "bisect = false"


def assert_stored_with_its_cause(result):
    client = Store().client
    tags = client.get_run(result.run_id).data.tags
    assert (tags["bitwatch.cause.nodes"], tags["bitwatch.cause.optimizers"]) == ("n03, n04", "Pad_Fusion")
    assert tags["bitwatch.cause"].splitlines() == result.cause["summary"]
    files = Path(client.download_artifacts(result.run_id, "", str(Path.cwd())))
    assert json.loads((files / "result.json").read_text())["cause"] == result.cause
    assert (files / "reproducer" / "reproduce.py").exists()


def test_the_cause_reaches_the_alert_and_the_run_and_is_not_sought_again(receiver, home):
    suite = write_suite(probe_table(candidates=[GOOD, BAD]), notify=[receiver.url()], explain=QUICK)
    good, bad = run_suite(suite).results
    assert (good.cause, bad.cause["nodes"]) == ({}, ["n03", "n04"])
    assert_stored_with_its_cause(bad)
    [message] = receiver.messages
    for part in ("n03 (Pad), n04 (MaxPool)", "disabled_optimizers=['Pad_Fusion']", "holds your weights"):
        assert part in message["message"]

    assert [result.cause for result in run_suite(suite).results] == [{}, {}]
    assert len(list((home / "reproducers").iterdir())) == 1
    assert [alert.cause for alert in list_alerts()] == [bad.cause["summary"]]


def test_a_sweep_with_one_cause_is_one_entry_and_a_new_cause_worsens_an_alert(receiver):
    # The Pad is lost from 1.20.0 to 1.31.1. The other fault, which is larger, lasts from 1.21.0 to 1.24.4.
    text = """g (float[1,2,8,8] x) => (float[1,2,8,8] y) <int64[8] pads = {0,0,1,1,0,0,1,1}, float k = {0.1}> {
        a = Cos(x) b = Neg(a) pad = Pad(b, pads) pool = MaxPool<kernel_shape=[3,3]>(pad) slight = Mul(pool, k)
        mean = AveragePool<count_include_pad=1, kernel_shape=[3,3], pads=[0,0,2,2]>(a) y = Add(mean, slight) }"""
    save_model(text, opset=19, ir=9)

    def night(version):
        probe = probe_table(candidates=[f"{version},name=next", "1.24.4"], model="model.onnx", inputs=None)
        return [
            (alert.event, alert.cause_key)
            for alert in run_suite(write_suite(probe, notify=[receiver.url()], explain=QUICK)).alerts
        ]

    assert night("1.22.1") == [("opened", "ort: AveragePool")] * 2
    assert receiver.messages[0]["message"].count("Cause:") == 1
    assert night(BAD) == [("worsened", "ort: Pad_Fusion")]
    assert "It has a new cause" in receiver.messages[1]["message"]
    assert night(BAD) == []


def test_a_one_off_run_is_tracked_with_its_cause():
    [result] = compare_ort(
        CASES / "pad_maxpool/model.onnx", GOOD, [BAD], timing=False, explain=True, track=True
    ).results
    assert_stored_with_its_cause(result)


def test_a_part_of_a_model_is_explained_at_the_release_that_latest_meant():
    probe = probe_table("speech", ["1.17.3"], model=str(PARTS), inputs=None, baseline="latest")
    heads, decoder = run_suite(write_suite(probe, explain=QUICK)).results
    assert (heads.cause, decoder.cause["ops"]) == ({}, ["GroupQueryAttention"])


def test_a_spent_budget_still_sends_the_alert_and_says_so(receiver):
    run_suite(write_suite(probe_table(candidates=[BAD]), notify=[receiver.url()], explain="seconds = 0.001"))
    assert "Time ran out" in receiver.messages[0]["message"]


def test_a_model_that_changed_since_the_cell_ran_is_not_explained_in_its_place():
    shutil.copy(CASES / "pad_maxpool" / "model.onnx", "model.onnx")
    suite = load_suite(write_suite(probe_table(candidates=[BAD], model="model.onnx", inputs=None), explain=QUICK))

    def after_a_new_export(*arguments):
        shutil.copy(CASES / "maxpool_ceil" / "model.onnx", "model.onnx")
        return explain_here(*arguments)

    [alert] = run_night(suite, Night(suite=suite.name), [], LocalExecutor(run_search=after_a_new_export)).alerts
    assert "have changed since the cell ran" in alert.cause[0]


def test_a_search_that_is_cut_off_does_not_cost_the_alert(receiver):
    path = write_suite(probe_table(candidates=[BAD], baseline=RECENT), notify=[receiver.url()], explain=QUICK)

    def interrupted(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_night(load_suite(path), Night(suite="nightly"), [], LocalExecutor(run_search=interrupted))
    assert run_suite(path).alerts == []
    assert [message["title"] for message in receiver.messages] == ["bitwatch: 1 alert opened"]
