"""The baseline `accepted`, night by night."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from zoo.faults import plant, wrong_scale
from zoo.models import MODELS
from zoo.recipe.samples import sentences

from bitwatch import UserError, accept_alerts, diagnose, list_alerts, run_suite
from bitwatch.tracking.alerts.archive import StoredArchive
from bitwatch.tracking.store.client import StoreError

from support import BAD, CASES, GOOD, RECENT, findings, one_cell, probe_table, save_model, table, write_suite

pytestmark = pytest.mark.slow


def suite(candidates=(RECENT,), more="", **keys):
    probe = table("export", "ort", model="model.onnx", baseline="accepted", candidates=list(candidates), **keys)
    write_suite(probe + more)


def export(gain, path="model.onnx", signature="float[n] x"):
    save_model(f"g ({signature}) => (float[n] y) {{ y = Mul(x, w) }}", path, initializers={"w": np.float32(gain)})


def night(gain=None, **options):
    """Returns the status, the exit code and the events of alerts other than `now_close`."""
    if gain is not None:
        export(gain)
    outcome = night.last = run_suite("suite.toml", **options)
    events = [event.event for event in outcome.alerts if event.kind != "now_close"]
    return outcome.results[0].status, outcome.exit_code, events


def accept():
    accept_alerts([alert.id for alert in list_alerts()])


def set_cases(*numbers):
    shutil.rmtree("cases", ignore_errors=True)
    Path("cases").mkdir()
    for number in numbers:
        np.savez(f"cases/{number}.npz", x=np.float32([1, number]))


def test_the_first_nights_outputs_stand_until_others_are_accepted():
    suite()
    assert night(5, alerts=False) == ("unverified", 3, [])  # a pull request must not set the baseline
    assert night(2) == ("unverified", 3, [])
    assert night.last.results[0].reason == "No output has been accepted yet. Later nights are compared with this one."
    assert night(2) == ("identical", 0, [])
    assert night(3) == ("mismatch", 1, ["opened"])
    assert night(3) == ("mismatch", 1, [])
    assert night(2.9) == ("mismatch", 1, ["worsened"])  # so that an acceptance takes these outputs
    accept()
    assert night(2.9) == ("identical", 0, ["retired"])
    assert night(2) == ("mismatch", 1, ["opened"])
    assert all(check.ok for check in diagnose("suite.toml") if check.subject.startswith("export"))


def test_small_steps_do_not_add_up_unseen():
    suite(more="tolerance = { rtol = 1e-3 }")
    assert [night(1 + step * 6e-4)[0] for step in range(3)] == ["unverified", "close", "mismatch"]


def test_new_inputs_need_an_acceptance_and_cannot_hide_a_change():
    suite(inputs="cases")
    set_cases(2, 3)
    night(2)
    set_cases(3)
    assert night() == ("identical", 0, [])
    set_cases(4, 5)
    assert night(3, alerts=False) == ("mismatch", 1, [])
    assert "accepted 3.npz" in night.last.results[0].reason
    assert night(2) == ("unverified", 3, ["opened"])
    assert "these cases: 4.npz, 5.npz. On 2 of the 2 accepted cases" in night.last.results[0].reason
    accept()
    set_cases(5, 6)
    assert night(2 * (1 + 6e-5)) == ("unverified", 3, ["worsened"])
    accept()
    assert night() == ("close", 0, ["retired"])  # case 5 still has the outputs that were first accepted for it


def test_generated_inputs_are_fed_again_and_each_cell_has_its_own_outputs():
    suite([RECENT, f"{RECENT},model=other.onnx"])
    export(7, "other.onnx")
    night(2)
    export(2, signature="float[batch] x")  # for which one element would be generated, not eight
    night()
    assert [result.status for result in night.last.results] == ["identical", "identical"]
    export(2, signature="float[3] x")
    assert night() == ("unverified", 3, ["opened"])
    assert "no longer takes the accepted inputs" in findings(night.last.results[0], "accepted")


def test_a_night_that_cannot_store_its_outputs_keeps_its_verdict(monkeypatch):
    def refuse(*_):
        raise StoreError("the disk is full.")

    suite()
    night(2)
    monkeypatch.setattr(StoredArchive, "keep", refuse)
    assert night(3)[:2] == ("mismatch", 1)
    assert "the disk is full" in findings(night.last.results[0], "accepted")


def test_an_upgrade_is_explained_against_the_accepted_release():
    write_suite(probe_table(baseline="accepted"))
    night()
    write_suite(probe_table(baseline="accepted", candidates=[f"{BAD},name=next"]), explain="bisect = false")
    assert night() == ("mismatch", 1, ["opened"])
    cause = night.last.results[0].cause
    assert cause["summary"][0] == f"Since the outputs were accepted, ONNX Runtime has gone from {GOOD} to {BAD}."
    assert cause["optimizers"] == ["Pad_Fusion"]


def test_a_quantised_model_passes_an_upgrade_and_fails_with_a_wrong_scale():
    def upgraded(model, release):
        candidates = [f"{release},name=next"]
        write_suite(table("int8", "ort", model=str(model), baseline="accepted", candidates=candidates, inputs="s.txt"))
        night()
        return night.last.results[0]

    model = MODELS["tiny-bert-int8"]
    Path("s.txt").write_text("\n".join(sentences(40)))
    upgraded(model.path, GOOD)
    healthy = upgraded(model.path, RECENT)
    assert (healthy.status, "every layer agrees" in findings(healthy, "rounding")) == ("close", True)
    assert upgraded(plant(wrong_scale, model)[0], RECENT).status == "mismatch"


def test_it_needs_a_suite():
    with pytest.raises(UserError, match=r"only in a suite. For outputs that you have stored, write outputs=PATH"):
        one_cell(CASES / "pad_maxpool/model.onnx", "accepted")
