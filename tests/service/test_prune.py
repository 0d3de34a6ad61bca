"""Pruning takes what is old, and never what an alert or an accepted baseline needs."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bitwatch import UserError, accept_alerts, prune, run_suite, write_report
from bitwatch.flows import prune as pruning
from bitwatch.flows.fleet import bundle
from bitwatch.flows.jobs import job_context
from bitwatch.flows.suite import load_suite
from bitwatch.probes.family import reproducer_folder
from bitwatch.probes.runtimes.environments import READY, environments_folder
from bitwatch.probes.runtimes.scratch import scratch_folder
from bitwatch.tracking.store.client import Store
from bitwatch.tracking.store.files import cached_files
from bitwatch.tracking.store.runs import series_records

from page_support import cell, stored_night
from support import PTE, cli, strict_json, table, write_suite

DAY = 86_400


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("BITWATCH_CACHE", str(tmp_path / "cache"))
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", None)


def aged(file, days):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("content")
    for each in (file, file.parent):
        os.utime(each, (time.time() - days * DAY,) * 2)
    return file


def night(label, days, statuses, **settings):
    Path("profile.json").write_text(label)
    fields = {"finished_at": time.time() - days * DAY, "attachments": {"profile.json": Path("profile.json")}}
    cells = [cell(name, status, facts={"candidate_version": "1.5.0"}, **fields) for name, status in statuses.items()]
    for each in cells:
        aged(reproducer_folder(each) / "model.onnx", days)
    outcome = stored_night(label, cells, **settings)
    assert outcome.warnings == []
    return outcome


def files_of(home):
    return {file for file in home.parent.rglob("*") if file.is_file() and file.suffix != ".lock"}


@pytest.mark.slow
def test_a_dry_run_lists_what_prune_then_takes(home):
    night("first", 200, {"open": "crash", "accepted": "identical", "sound": "crash"})
    [accepted, _] = night("second", 150, {"open": "crash", "accepted": "crash", "sound": "identical"}).alerts
    accept_alerts(accepted.id)
    night("third", 100, {"open": "crash", "accepted": "crash", "sound": "identical"})
    night("fourth", 95, {"open": "crash", "accepted": "crash", "sound": "identical"})
    for release, days in (("1.4.0", 100), ("1.5.0", 100), ("1.6.0", 1)):
        aged(environments_folder() / f"onnxruntime-{release}-0123abcd" / READY, days)
        (environments_folder() / f"onnxruntime-{release}-0123abcd.lock").touch()
    aged(cached_files() / ("0" * 64), 100), aged(cached_files() / ("1" * 64), 1)

    before, listed = files_of(home), cli("prune", "--dry-run").stdout
    planned = strict_json(cli("prune", "--dry-run", "--json").stdout)
    assert files_of(home) == before and "Would remove" in listed and "onnxruntime-1.4.0-" in listed
    assert prune().model_dump(mode="json")["removed"] == planned["removed"]
    has_profile = {
        (each.night, each.cell) for each in series_records(Store()) if list(home.rglob(f"{each.run_id}/*/profile.json"))
    }
    latest = {("fourth", name) for name in ("open", "accepted", "sound")}
    assert has_profile == {("first", "open"), ("second", "accepted"), *latest}
    assert len(list(home.glob("reproducers/*"))) == len(has_profile)
    assert sorted(each.name[12:17] for each in environments_folder().glob("*/")) == ["1.5.0", "1.6.0"]
    assert [each.name for each in cached_files().iterdir()] == ["1" * 64]
    assert prune().removed == [] and len(series_records(Store())) == 12
    assert not [page for page in write_report().parent.rglob("*.html") if "cannot be read" in page.read_text()]

    assert {each.kind for each in prune(keep_days=0).removed} >= {"alert memory", "night summaries"}
    after = night("fifth", 0, {"open": "crash", "accepted": "crash", "sound": "identical"})
    assert (after.alerts, [each.exit_code for each in after.results]) == ([], [1, 0, 0])


def test_someones_own_files_in_the_home_or_the_cache_stay(home):
    night("n", 0, {"c": "identical"})
    places = [
        cached_files() / "thesis.pdf",
        environments_folder() / "mine-20240101" / "f",
        home / "reproducers/notes/f",
    ]
    own = [aged(each, 400) for each in places]
    assert prune().removed == [] and all(file.exists() for file in own)


def test_a_suites_key_prunes_its_own_runs_after_each_night(home):
    for suite in ("other", "nightly"):
        night("old", 40, {"c": "identical"}, suite=suite)
        night("new", 20, {"c": "identical"}, suite=suite)
    night("tonight", 0, {"c": "identical"}, top="keep_days = 30")
    assert sorted(file.read_text() for file in home.rglob("profile.json")) == ["new", "new", "old", "tonight"]
    with pytest.raises(UserError, match="from 0 to"):
        prune(keep_days=float("nan"))


@pytest.mark.slow
def test_accepted_exports_and_the_deployed_suite_outlive_any_pruning(monkeypatch):
    def export(name):
        shutil.copy(PTE / "xnn" / name, "export.pte")
        return run_suite(write_suite(table("export", "pte", baseline="accepted", candidate="export.pte")))

    def deployed(name):
        probe = table("p", "pte", baseline=str(PTE / "vk" / name), candidate=str(PTE / "vk" / name))
        source = bundle.pack(load_suite(write_suite(probe, name="fleet", path="fleet.toml")), Store())
        bundle.note_deployed(Store(), "fleet", source)
        return source

    monkeypatch.setattr(pruning, "LEAST_DAYS_UNUSED", 0)
    export("base.pte"), export("swap.pte"), export("base.pte")
    accept_alerts(export("erf.pte").alerts[0].id)
    deployed("weight_1ulp.pte")
    source = deployed("base.pte")
    removed = sorted(each.name for each in prune(keep_days=0).removed if each.kind == "stored files")
    assert removed == ["export.pte", "suite.json", "weight_1ulp.pte"] and not list(cached_files().iterdir())
    assert export("erf.pte").exit_code == 0
    assert bundle.open_suite(source, ("p", Path("unpacked"))).sent


def test_the_next_job_removes_what_a_killed_one_left_and_nothing_else():
    code = "import os\nfrom bitwatch.flows.jobs import job_context\nwith job_context(): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    [left] = Path("tmp").absolute().iterdir()
    (own := left.with_name("bitwatch-checkout")).mkdir()
    assert [each.name for each in prune(dry_run=True).removed] == [str(left)]
    with scratch_folder() as live, job_context() as context:
        assert set(left.parent.iterdir()) == {own, live, context.scratch}
    assert list(left.parent.iterdir()) == [own]
