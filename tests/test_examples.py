"""The two suites in examples/ that have every family."""

from importlib.metadata import entry_points

import pytest

from bitwatch.flows.fleet.bundle import open_suite, pack
from bitwatch.flows.jobs import run_here
from bitwatch.flows.suite import load_suite
from bitwatch.tracking.store.client import Store

from support import ROOT, cli, strict_json

CPU, FLEET = ROOT / "examples" / "cpu.toml", ROOT / "examples" / "fleet.toml"
FAMILIES = {family.name for family in entry_points(group="bitwatch.probes")}


@pytest.mark.slow
def test_the_cpu_suite_passes_with_every_family():
    done = cli("run", CPU, "--json")
    outcome = strict_json(done.stdout)
    assert (done.returncode, outcome["alerts"]) == (0, [])
    assert {(result["family"], result["status"]) for result in outcome["results"]} == {
        *((family, "identical") for family in FAMILIES - {"grid", "stages"}),
        ("grid", "planned"),
        ("stages", "close"),
    }
    assert all(result["run_id"] for result in outcome["results"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("probe", "passing", "failing"),
    [
        ("upgrade", '["1.32.0"]', '["1.31.1"]'),
        ("re-export", "again.pte", "swap.pte"),
        ("conversion", "converted.safetensors", "swapped.safetensors"),
        ("rewrite", 'tolerance = "default"', ""),
    ],
)
def test_the_edits_that_its_comments_suggest_show_a_mismatch(probe, passing, failing, tmp_path):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    (edited := tmp_path / "examples" / "cpu.toml").parent.mkdir()
    (edited.parent / "attention").symlink_to(CPU.parent / "attention")
    edited.write_text(CPU.read_text().replace(passing, failing))
    [job] = load_suite(edited).jobs([probe])
    assert [result.status for result in run_here(job, lambda _: None).results] == ["mismatch"]


def test_each_job_of_the_fleet_goes_to_its_hardware():
    pools = {(job.spec.family, job.pool) for job in load_suite(FLEET).jobs()}
    assert {family for family, _ in pools} == FAMILIES
    assert pools == {
        *(("ort", pool) for pool in ("cpu", "cuda", "jetson")),
        *((family, "cpu") for family in ("pte", "weights")),
        ("replay", "cuda"),
        *((family, "tenstorrent") for family in ("grid", "stages")),
    }


@pytest.mark.slow
def test_the_fleets_local_files_reach_a_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("BITWATCH_CACHE", str(tmp_path / "cache"))
    source = pack(load_suite(FLEET), Store())
    for probe, file in (("l1-resident", "bottlenecks.py"), ("kernels on tonight's driver", "*.ptx")):
        sent = open_suite(source, (probe, tmp_path / probe)).sent
        assert [found for path in sent.values() for found in path.rglob(file)]
