"""An acceptance covers the outputs that were accepted, and what is within tolerance of them."""

import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from bitwatch import UserError, accept_alerts, list_alerts, mute_alerts, reopen_alerts, run_suite
from bitwatch.probes.numerics import mismatched
from bitwatch.probes.numerics.compare import compare_tensors, is_within
from bitwatch.probes.numerics.tolerance import Tolerance
from bitwatch.probes.result import Result, Status

from support import PTE, RECENT, cli, probe_table, save_model, table, write_suite

pytestmark = pytest.mark.slow

VALUES = np.linspace(1, 2, 1000, dtype="f4")
IDS = np.arange(1000)
WORDS = np.array([f"word {n}" for n in range(100)], object)
_TYPES = {"float32": "float", "float64": "double", "int64": "int64", "object": "string"}


def model_giving(path, values, name="y"):
    kind = f"{_TYPES[values.dtype.name]}[{','.join(map(str, values.shape))}]"
    save_model(f"g (float[1] x) => ({kind} {name}) {{ {name} = Identity(k) }}", path, initializers={"k": values})


def night(*candidate, **options):
    model_giving("candidate.onnx", *candidate)
    probe = probe_table(
        "p", [f"{RECENT},model=candidate.onnx"], model="model.onnx", inputs=None, baseline=RECENT, variants=0
    )
    outcome = run_suite(write_suite(probe), **options)
    assert outcome.warnings == []
    return outcome.exit_code, [alert.event for alert in outcome.alerts]


def one_changed(values, to):
    return np.concatenate([np.array([to], values.dtype), values[1:]])


@pytest.mark.parametrize(
    ("baseline", "accepted", "covered", "garbage"),
    [
        (VALUES, (VALUES, "z"), (VALUES * np.float32(1.000001), "z"), (VALUES * np.nan, "z")),
        (VALUES, (VALUES.astype("f8"),), (VALUES.astype("f8") + 1e-13,), (-VALUES.astype("f8"),)),
        (VALUES, (VALUES.reshape(10, 100),), (VALUES.reshape(10, 100),), (VALUES[::-1].reshape(10, 100),)),
        (WORDS, (one_changed(WORDS, "wrong"),), (one_changed(WORDS, "wrong"),), (one_changed(WORDS, "other"),)),
        (IDS, (one_changed(IDS, 900),), (one_changed(IDS, 900),), (IDS + 1,)),
        (VALUES, (VALUES + 1,), (VALUES + np.float32(1.000001),), (one_changed(VALUES + 1, 1.99),)),
    ],
    ids=["renamed", "retyped", "reshaped", "a string", "an id", "one value"],
)
def test_other_outputs_open_it_again(baseline, accepted, covered, garbage):
    model_giving("model.onnx", baseline)
    assert night(*accepted) == (1, ["opened"])
    accept_alerts(list_alerts()[0].id)
    assert night(*covered) == (0, [])
    assert night(*garbage, alerts=False) == (1, [])
    assert night(*garbage) == (1, ["worsened"])


def test_small_changes_do_not_add_up_and_lost_values_cover_only_the_same_bits(home):
    model_giving("model.onnx", VALUES)
    night(VALUES + 1)
    accept_alerts(list_alerts()[0].id)
    assert night(VALUES + np.float32(1.0001)) == (0, [])
    assert night(VALUES + np.float32(1.0008)) == (1, ["worsened"])
    accept_alerts(list_alerts()[0].id)
    for file in home.rglob(mismatched.ARCHIVE):
        file.write_bytes(file.read_bytes()[:-50])
    assert night(VALUES + np.float32(1.0008)) == (0, [])
    assert night(VALUES + np.float32(1.000801)) == (1, ["worsened"])


def test_outputs_are_kept_up_to_a_limit_in_any_type_and_layout(monkeypatch):
    monkeypatch.setattr(mismatched, "MOST_BYTES", 4500)
    half = VALUES.astype(ml_dtypes.float8_e5m2)
    tensors = [half, VALUES.reshape(10, 100).T.astype(">f4"), np.float32(3), np.zeros((0, 2)), IDS, VALUES[:5] * 1j]
    with mismatched.keeping(keeper := mismatched.Keeper(Path("kept"))):
        comparisons = [
            compare_tensors(np.zeros(7), each, Tolerance(max_ulp=1) if each is half else Tolerance())
            for each in tensors
        ]
        assert compare_tensors(IDS, IDS + 5, Tolerance(atol=1)).kept.tolerance == {"atol": 1}
    result = Result(probe="p", family="f", cell="c", status=Status.MISMATCH, reason="", comparisons=comparisons)
    keeper.attach_to(result)
    kept = np.load(result.attachments[mismatched.ARCHIVE])
    assert [each.kept.sha256 in kept for each in comparisons] == [True, False, True, True, False, True]
    assert is_within(comparisons[0].kept, kept[comparisons[0].kept.sha256].view(half.dtype), half)


def test_a_case_that_is_not_the_worst_is_covered_only_as_it_was():
    def stages(second):
        Path("net.py").write_text(
            f"def old(x):\n    yield 'y', x\ndef new(x):\n    yield 'y', x + 100 if x[0] > 5 else {second}\n"
        )
        return run_suite(
            write_suite(table("p", "stages", baseline="net.py:old", candidate="net.py:new", inputs="cases"))
        )

    Path("cases").mkdir()
    np.savez("cases/a", x=VALUES + 10), np.savez("cases/b", x=VALUES)
    accept_alerts(stages("x + 0.01").alerts[0].id)
    assert [stages(second).exit_code for second in ("x + 0.01", "x[::-1] * 0.5")] == [0, 1]


def test_reopen_undoes_an_accept_or_a_mute():
    model_giving("model.onnx", VALUES)
    night(VALUES + 1)
    [alert] = list_alerts()
    with pytest.raises(UserError, match="no accepted or muted alert"):
        reopen_alerts(alert.id)
    accept_alerts(alert.id)
    assert night(VALUES + 1) == (0, [])
    assert (
        "Reopened by a user: by mistake"
        in cli("alerts", "reopen", alert.id[:6], "--why=by mistake", "--by=a user").stdout
    )
    assert (night(VALUES + 1), [each.id for each in list_alerts()]) == ((1, []), [alert.id])
    mute_alerts(alert.id, "3d")
    reopen_alerts(alert.id)
    assert (night(VALUES + 1), list_alerts()[0].until) == ((1, []), None)


def test_reopening_an_accepted_export_brings_back_the_baseline_before_it():
    def export(name):
        shutil.copy(PTE / "xnn" / name, "export.pte")
        return run_suite(write_suite(table("export", "pte", baseline="accepted", candidate="export.pte")))

    export("base.pte")
    [alert] = export("erf.pte").alerts
    accept_alerts(alert.id)
    assert [each.event for each in export("erf.pte").alerts] == ["retired"]
    reopen_alerts(alert.id)
    assert (export("erf.pte").exit_code, [each.id for each in list_alerts()]) == (1, [alert.id])
    assert [each.event for each in export("base.pte").alerts] == ["resolved"]
