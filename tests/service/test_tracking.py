"""Real ONNX Runtime releases into a real MLflow store."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bitwatch import compare_ort, diff_files, list_alerts, run_suite
from bitwatch.probes.runtimes.server import free_port, serving
from bitwatch.tracking.runs import series_records
from bitwatch.tracking.store import Store

from support import (
    BAD,
    CASES,
    COMMAND,
    ENDLESS,
    GOOD,
    RECENT,
    cli,
    probe_table,
    save_model,
    strict_json,
    wait_for,
    write_suite,
)

pytestmark = pytest.mark.slow


def runs_of(name="nightly"):
    store = Store()
    return store.search([store.experiment(name)], "")


def test_a_cell_is_one_run_with_its_params_metrics_tags_and_artifacts():
    [result] = run_suite(write_suite(probe_table(candidates=[BAD], timing=True)), night="n1").results
    [run] = runs_of()
    assert (run.info.run_id, run.info.status) == (result.run_id, "FINISHED")
    assert run.info.run_name == f"mismatch: pad / {BAD} / n1"
    assert "mlflow.parentRunId" not in run.data.tags
    assert (run.data.tags["bitwatch.status"], run.data.tags["bitwatch.night"]) == ("mismatch", "n1")
    assert run.data.tags["bitwatch.series"]
    params = run.data.params
    assert (params["baseline"], params["candidate_version"], params["seed"]) == (GOOD, BAD, "0")
    assert "Build Info" in params["candidate_build_info"]
    assert "CPUExecutionProvider" in params["baseline_available_providers"]
    assert {"model_sha256", "machine", "cpu", "gpu", "driver"} < set(params)
    assert (run.data.metrics["elements"], run.data.metrics["differing"]) == (432, 20)
    stable = "bits_flipped max_ulp max_abs_error min_cosine nonfinite_mismatches latency_ms latency_p90_ms"
    assert {*stable.split(), "baseline_latency_ms", "latency_ratio", "load_ms", "peak_memory_mb"} < set(
        run.data.metrics
    )
    folder = Path(Store().client.download_artifacts(run.info.run_id, "", "."))
    assert strict_json((folder / "result.json").read_text()) == result.model_dump(mode="json")
    for role in ("baseline", "candidate"):
        assert any(event["cat"] == "Node" for event in json.loads((folder / f"profile-{role}.json").read_text()))


def test_one_probes_failure_does_not_stop_the_others():
    Path("cut.onnx").write_bytes(b"\x08")
    probes = probe_table("cut", model="cut.onnx"), probe_table("mixed", ["1.20.7", GOOD]), probe_table("bad", [BAD])
    done = cli("run", write_suite(*probes))
    assert done.returncode == 1
    table = [line.split()[:3] for line in done.stdout.strip().splitlines()[-4:]]
    assert table == [
        ["cut", "next", "unverified"],
        ["mixed", "1.20.7", "unverified"],
        ["mixed", GOOD, "identical"],
        ["bad", BAD, "mismatch"],
    ]
    assert "job 3 of 3" in done.stderr
    assert len(runs_of()) == 4
    assert all(not run.data.metrics for run in runs_of() if run.data.tags["bitwatch.status"] == "unverified")
    assert run_suite("suite.toml", only=["mixed"]).exit_code == 3


def test_pull_requests_and_one_off_commands_stay_out_of_every_series():
    outcome = run_suite(write_suite(probe_table(candidates=[BAD]), notify=["${UNSET}"]), alerts=False)
    assert (outcome.exit_code, outcome.alerts, list_alerts()) == (1, [], [])
    np.save("a.npy", [1.0])
    tracked = [
        compare_ort(CASES / "pad_maxpool" / "model.onnx", GOOD, [GOOD], timing=False, track=True),
        diff_files("a.npy", "a.npy", track=True),
    ]
    assert {run.info.run_id for run in runs_of("bitwatch-one-off")} == {each.results[0].run_id for each in tracked}
    assert len(runs_of()) == 1
    assert series_records(Store()) == []


def test_two_runs_on_a_new_store_both_land_with_one_alert(receiver):
    suite = write_suite(probe_table(candidates=[BAD]), notify=[receiver.url()])
    runs = [subprocess.Popen([*COMMAND, "run", suite, "--json"], stdout=subprocess.PIPE) for _ in range(2)]
    documents = [json.loads(run.communicate()[0]) for run in runs]
    assert [document["warnings"] for document in documents] == [[], []]
    assert (len(runs_of()), len(receiver.messages)) == (2, 1)


def test_a_result_survives_a_killed_run(home):
    save_model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    save_model("g (float[2] x) => (float[2] y) { y = Exp(x) }", "exp.onnx")
    sides = [f"{RECENT},model=exp.onnx", f"{RECENT},model={save_model(ENDLESS, 'endless.onnx')}"]
    suite = write_suite(probe_table(candidates=sides, model="model.onnx", inputs=None))
    with subprocess.Popen([*COMMAND, "run", suite, "--night", "killed"]) as run:
        wait_for(lambda: list(home.glob("outbox/*/*/entry.json")))
        run_suite(write_suite(probe_table(), path="other.toml"), night="beside")
        assert [record.night for record in series_records(Store())] == ["beside"]
        run.kill()
    run_suite("other.toml", night="after")
    assert [(r.night, r.status) for r in series_records(Store())] == [
        ("killed", "mismatch"),
        ("beside", "identical"),
        ("after", "identical"),
    ]
    assert not list((home / "outbox").iterdir())


def test_a_half_written_run_is_no_pass_and_is_completed_once(home):
    home.mkdir()
    (home / "artifacts").write_text("in the way")
    outcome = run_suite(write_suite(probe_table()), night="n1")
    assert "wait in" in outcome.warnings[0]
    assert [run.data.tags.get("bitwatch.status") for run in runs_of()] == [None]
    assert series_records(Store()) == []
    (home / "artifacts").unlink()
    assert run_suite("suite.toml", night="n2").warnings == []
    assert [record.night for record in series_records(Store())] == ["n1", "n2"]
    assert len(runs_of()) == 2


def test_a_deleted_experiment_is_named_with_its_remedy():
    store = Store()
    store.client.delete_experiment(store.experiment("nightly"))
    outcome = run_suite(write_suite(probe_table(candidates=[BAD])))
    assert outcome.exit_code == 1
    assert "mlflow experiments restore" in outcome.warnings[0]


def test_a_server_that_is_down_and_then_back(tmp_path, monkeypatch, receiver):
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:hunter2@127.0.0.1:{port}")
    suite = write_suite(probe_table(candidates=[BAD]), notify=[receiver.url()])
    done = cli("run", suite, "--night", "n1")
    assert done.returncode == 1
    assert "the next run will upload" in done.stderr
    assert "hunter2" not in done.stdout + done.stderr

    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        f"--port={port}",
        "--workers=1",
        "--backend-store-uri=sqlite:///s.db",
    ]
    with serving("MLflow", command, tmp_path, {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}, port, "/health"):
        assert run_suite(suite, night="n2").warnings == []
        assert [record.night for record in series_records(Store())] == ["n1", "n2"]
    assert len(receiver.messages) == 1
    assert len(list(tmp_path.glob("mlartifacts/**/profile-candidate.json"))) == 2
    assert not (Path(os.environ["BITWATCH_HOME"]) / "mlflow.db").exists()
