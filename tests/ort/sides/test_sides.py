"""How sides are written, `threads`, how often the baseline runs, and folders on the hub."""

import shutil
from pathlib import Path

import pytest

from bitwatch import UserError, compare_ort
from bitwatch.probes.ort.session import OrtSession
from bitwatch.probes.ort.side import Side

from support import PARTS, RECENT, cli, one_cell, save_model

NEG = "g (float[n] x) => (float[n] y) { y = Neg(x) }"


@pytest.fixture
def loads(monkeypatch):
    """The role and the settings of each model that a side's process was told to load."""
    seen, ask = [], OrtSession.ask

    def note(session, doing, action, /, **arguments):
        if action == "load":
            seen.append((session.role, arguments["settings"]))
        return ask(session, doing, action, **arguments)

    monkeypatch.setattr(OrtSession, "ask", note)
    return seen


@pytest.mark.parametrize(
    ("baseline", "candidate", "keys", "message"),
    [
        (RECENT, "accepted", {}, "only the baseline can be accepted"),
        ("Accepted", ">=1.30", {}, "Write latest in place of the range"),
        ("accepted", "outputs=y.npz", {}, "needs a candidate that can be run"),
        ("accepted,provider=cuda", RECENT, {}, "takes no provider"),
        (f"{RECENT},outputs=y.npz", RECENT, {}, "takes no version"),
        ("torch=net.py:build,outputs=y.npz", RECENT, {}, "takes no torch"),
        ("torch=net.py", RECENT, {}, r"as in model.py:build"),
        (RECENT, f"{RECENT},threads=0", {}, "greater than or equal to 1"),
        (RECENT, f"{RECENT},threads=two", {}, "must be a whole number"),
        (RECENT, {"version": RECENT, "threads": 1, "session": {"intra_op_num_threads": 2}}, {}, "Keep one of them"),
        (RECENT, RECENT, {"python": "venv"}, "write python=PATH in the side"),
    ],
)
def test_sides_that_make_no_sense_are_refused(baseline, candidate, keys, message):
    with pytest.raises(UserError, match=message):
        one_cell("model.onnx", baseline, candidate, **keys)


def test_a_table_is_named_as_it_would_be_written():
    tables = {"outputs": "y.npz"}, {"torch": "a.py:b", "python": "venv"}, {"version": RECENT, "threads": 2}
    names = [Side.model_validate(table).cell_name for table in tables]
    assert names == ["outputs=y.npz", "torch=a.py:b,python=venv", f"{RECENT},threads=2"]


def test_threads_reach_the_session_and_the_baseline_runs_once_for_all_candidates(loads):
    save_model(NEG)
    save_model(NEG.replace("Neg", "Abs"), "other.onnx")
    candidates = [f"{RECENT},threads=3", f"{RECENT},model=other.onnx"]
    results = compare_ort("model.onnx", RECENT, candidates, timing=False).results
    assert [result.status for result in results] == ["identical", "mismatch"]
    assert loads == [("baseline", {}), ("candidate", {"intra_op_num_threads": 3}), ("candidate", {})]
    assert results[0].facts["candidate_setup"] == "cpu,threads=3"


@pytest.mark.slow
def test_each_part_of_the_baseline_runs_once_and_one_prefill_serves_all_candidates(loads):
    assert compare_ort(PARTS, RECENT, [RECENT, f"{RECENT},opt=basic"], timing=False).exit_code == 0
    assert [role for role, _ in loads].count("baseline") == 2 + 1


@pytest.mark.slow
def test_a_folder_on_the_hub_with_no_manifest():
    snapshot = Path("hub/models--team--speech/snapshots", "a" * 40)
    for folder in ("onnx", "int4-v1.0", "../../refs"):
        (snapshot / folder).mkdir(parents=True)
    (snapshot / "../../refs/main").write_text("a" * 40)
    for part in ("onnx/encoder.onnx", "onnx/decoder.onnx", "int4-v1.0/model.onnx"):
        shutil.copy(save_model(NEG), snapshot / part)

    def run(address, **variables):
        arguments = "--baseline", RECENT, "--candidate", RECENT, "--no-timing"
        return cli("ort", address, *arguments, **{"HF_HUB_CACHE": "hub", "HF_HUB_OFFLINE": "1"} | variables)

    done = run("hf://team/speech")
    assert (done.returncode, "decoder, encoder agree" in done.stdout) == (0, True), done.stdout + done.stderr
    assert "only the files that are cached" in done.stdout
    assert run("hf://team/speech/int4-v1.0").returncode == 0
    done = run("hf://team/speech/fp16")
    assert (done.returncode, "cannot be listed" in done.stderr) == (2, True)


@pytest.mark.full
def test_a_repository_on_the_real_hub():
    outcome = compare_ort("hf://Xenova/all-MiniLM-L6-v2", RECENT, [RECENT], timing=False)
    assert outcome.exit_code == 0
    assert {"model", "model_quantized"} <= {result.cell_parts["part"] for result in outcome.results}
