"""A sweep in a suite, night after night."""

import json
from pathlib import Path

import mlflow
import numpy as np
import pytest
from safetensors.numpy import save_file

from bitwatch import diagnose, run_suite, write_report
from bitwatch.flows.suite import load_suite
from bitwatch.probes.grid.family import FAMILY
from bitwatch.probes.runtimes.settings import sqlite_uri

from grid_support import SHAPE, pretend_card, statuses
from support import write_suite


def suite(**keys):
    table = {"name": "conv", "family": "grid", "shape": SHAPE, "candidates": ["T3x2", "T5x2"]} | keys
    return write_suite("[[probe]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items()))


def night(**faults):
    outcome = run_suite(suite(ttnn=pretend_card(**faults)))
    return outcome, sorted((each.cell, each.kind, each.event) for each in outcome.alerts)


@pytest.mark.slow
def test_a_candidate_that_stops_fitting_alerts_once(home, pretend_clock):
    first, alerts = night()
    assert (statuses(first), alerts) == ({"base": "identical", "T3x2": "identical", "T5x2": "infeasible"}, [])
    run = mlflow.MlflowClient(sqlite_uri(home / "mlflow.db")).get_run(first.results[1].run_id)
    wanted = {"latency_ms": 2, "chain_latency_ms": 1, "peak_l1_bytes": 200_000, "differing": 0, "elements": 3840}
    assert {name: run.data.metrics[name] for name in wanted} == pytest.approx(wanted)
    second, alerts = night(T3x2="too big")
    assert alerts == [("T3x2", "infeasible", "opened")] and "Out of Memory" in second.alerts[0].reason
    assert night(T3x2="too big")[1] == []
    assert night()[1] == [("T3x2", "infeasible", "resolved")]
    assert night(T3x2="differs in a chain")[1] == [("T3x2", "outputs_changed", "opened")]
    assert night()[1] == [("T3x2", "outputs_changed", "resolved")]
    assert night(T5x2="raises")[1] == [("T5x2", "crash", "opened")]
    assert night()[1] == [("T5x2", "crash", "retired")]
    assert night(base="too big")[1] == [(cell, "unverified", "opened") for cell in ("T3x2", "T5x2", "base")]
    assert "T3x2" in Path(write_report(Path("report"))).read_text()


def test_jobs_are_listed_without_hardware_and_weights_travel(tmp_path):
    save_file({"weight": np.ones((8, 64, 3, 3), "f4")}, "net.safetensors")
    [job] = load_suite(suite(candidates="all", ttnn=["0.81.1", "latest"], weights="net.safetensors")).jobs()
    assert (job.pool, job.cells) == ("tenstorrent", ("base", "all", "base@latest", "all@latest"))
    assert FAMILY.files(job.spec, tmp_path) == {"net.safetensors": [tmp_path / "net.safetensors"]}
    assert load_suite(suite(plan="p150")).jobs()[0].pool == "cpu"


@pytest.mark.slow
def test_doctor_finds_a_bad_conv_and_a_missing_simulator(monkeypatch):
    monkeypatch.setenv("TT_METAL_SIMULATOR", "absent.so")
    problems = " ".join(each.message for each in diagnose(suite(groups=5)) if not each.ok)
    assert "must divide" in problems and "absent.so, which does not exist" in problems
