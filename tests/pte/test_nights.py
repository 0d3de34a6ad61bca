"""A `pte` probe in a suite: alerts, the last accepted export, workers and doctor."""

import json
import shutil
from pathlib import Path

import pytest

from bitwatch import UserError, accept_alerts, compare_pte, diagnose, list_alerts, run_suite
from bitwatch.flows.fleet.bundle import open_suite, pack
from bitwatch.flows.jobs import run_here
from bitwatch.flows.suite import load_suite
from bitwatch.tracking.store.client import Store

from support import PTE, write_suite

pytestmark = pytest.mark.slow


def pte_table(**keys):
    table = {"name": "export", "family": "pte", "baseline": "accepted", "candidate": "model.pte"} | keys
    return "[[probe]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())


def night(sample, **options):
    """Returns the status, the exit code and the alerts' events."""
    Path("model.pte").unlink(missing_ok=True)
    shutil.copy(PTE / f"{sample}.pte", "model.pte")
    outcome = run_suite("suite.toml", **options)
    return outcome.results[0].status, outcome.exit_code, [event.event for event in outcome.alerts]


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BITWATCH_CACHE", str(tmp_path / "cache"))


def test_the_baseline_is_the_first_export_until_another_is_accepted(receiver):
    write_suite(pte_table(), notify=[receiver.url()], explain="")
    assert night("xnn/swap", alerts=False) == ("unverified", 3, [])  # a pull request must not set the baseline
    assert night("xnn/base") == ("unverified", 3, [])
    assert night("xnn/inline") == ("identical", 0, [])
    assert night("xnn/weight_big") == ("mismatch", 1, ["opened"])
    assert "1 of 576 elements" in receiver.messages[0]["message"]
    assert night("xnn/weight_big") == ("mismatch", 1, [])
    assert night("xnn/swap") == ("mismatch", 1, ["worsened"])
    accept_alerts(list_alerts()[0].id)
    shutil.rmtree("cache")  # as on another worker
    assert night("xnn/base", alerts=False) == ("mismatch", 1, [])
    assert night("xnn/weight_big") == ("mismatch", 1, ["worsened"])  # it was told of, but not what was accepted
    assert night("xnn/swap") == ("identical", 0, ["resolved"])
    assert len(receiver.messages) == 4


def test_the_accepted_export_keeps_its_ptd():
    shutil.copytree(PTE / "port/ptd.d", "data")
    write_suite(pte_table(candidate_data="data"))
    assert [night("port/ptd")[0] for _ in range(2)] == ["unverified", "identical"]
    shutil.copytree(PTE / "port/ptd_weight.d", "data", dirs_exist_ok=True)
    assert night("port/ptd") == ("mismatch", 1, ["opened"])


def test_allowed_changes_raise_no_alert_and_an_acceptance_covers_only_what_was_seen():
    write_suite(pte_table(baseline=str(PTE / "port/leaky01.pte"), allow=["constant"]))
    assert night("port/leaky01") == ("identical", 0, [])
    Path("retrained.pte").write_bytes(
        (whole := (PTE / "port/leaky01.pte").read_bytes())[:-2] + bytes([whole[-2] ^ 1, whole[-1]])
    )
    assert night(Path("retrained").absolute()) == ("close", 0, [])
    assert night("port/leaky02") == ("mismatch", 1, ["opened"])
    accept_alerts(list_alerts()[0].id)
    assert night("port/leaky02") == ("mismatch", 0, [])
    assert night("port/base") == ("mismatch", 1, ["worsened"])


def test_accepted_needs_a_suite():
    with pytest.raises(UserError, match="only in a suite"):
        compare_pte("accepted", PTE / "xnn/base.pte")


def test_a_worker_gets_the_files_and_doctor_reads_them(tmp_path):
    shutil.copytree(PTE / "port", "exports")
    files = {"baseline": "exports/ptd.pte", "candidate": "exports/ptd.pte", "baseline_data": "exports/ptd.d"}
    write_suite(pte_table(**files))
    assert any("--candidate-data" in check.message for check in diagnose("suite.toml") if not check.ok)
    write_suite(pte_table(**files, candidate_data=["exports/ptd_weight.d/_default_external_constant.ptd"]))
    source = pack(load_suite(Path("suite.toml")), Store())
    shutil.rmtree("exports")
    [job] = open_suite(source, ("export", tmp_path / "worker")).jobs()
    assert "c2.weight" in run_here(job, lambda _: None).results[0].reason
