"""A `replay` probe in a suite."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from bitwatch import accept_alerts, diagnose, run_suite, write_report
from bitwatch.flows.fleet.bundle import open_suite, pack
from bitwatch.flows.jobs import run_here
from bitwatch.flows.suite import load_suite
from bitwatch.probes.replay.family import FAMILY
from bitwatch.tracking.store.client import Store
from bitwatch.tracking.store.runs import series_records

from replay_results import capture, counting, output, replayed
from replay_support import after_image, flip, sample
from support import findings, write_suite


def suite_of(**keys):
    table = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    return write_suite(f'[[probe]]\nname = "kernels"\nfamily = "replay"\n{table}')


def results_of(suite):
    return [result for job in suite.jobs() for result in run_here(job, lambda _: None).results]


def statuses(**keys):
    return {each.cell: each.status for each in results_of(load_suite(suite_of(**keys)))}


def test_cells_are_captures_by_launches_by_models():
    for folder in ("old", "new"):
        for name in ("fill", "other", "fill"):
            counting(grid=2, folder=folder, name=name)
    found = statuses(captures=["old", "new/"], kernels=["fill"], frames=[2], blocks=[[1, 0]], mma=["exact", "ada"])
    assert list(found) == [f"{folder}/fill#2 [{model}]" for folder in ("old", "new") for model in ("exact", "ada")]
    assert set(found.values()) == {"identical"}


def test_a_cell_has_its_parts_and_a_stored_name_gives_the_same():
    for name in ("fill", "other", "fill"):
        counting(folder="runs/a#1", name=name)
    suite = load_suite(suite_of(captures=["runs/a#1/", "absent#2"], kernels="fill", frames=2, mma="ada"))
    found, absent = results_of(suite)
    assert found.cell_parts == {"capture": "runs/a#1", "kernel": "fill", "frame": "2", "model": "ada"}
    alone = replayed("runs/a#1", "other")
    assert (alone.cell_parts, absent.cell_parts) == ({"kernel": "other", "frame": "1"}, {})
    for result in (found, alone, absent):
        assert FAMILY.parts_of_stored(result.cell, result.facts) == result.cell_parts


def test_jobs_are_listed_without_files_or_hardware():
    assert [job.pool for job in load_suite(suite_of(captures=["a", "b"], on="cuda")).jobs()] == ["cuda", "cuda"]
    assert [job.pool for job in load_suite(suite_of(captures="a")).jobs()] == ["cpu"]


def test_a_kernel_must_be_in_some_capture_and_a_capture_have_some_kernel():
    captures = [sample("saxpy").name, sample("collatz").name]
    both = results_of(load_suite(suite_of(captures=captures, kernels=["saxpy", "collatz"])))
    assert [each.status for each in both] == ["identical", "identical"] and "collatz" in findings(both[0], "absent")
    assert statuses(captures=captures, kernels=["saxpy"]) == {"saxpy/saxpy#1": "identical", "collatz": "unverified"}
    assert statuses(captures="saxpy", kernels=["saxpy", "typo"]) == {
        "saxpy/saxpy#1": "identical",
        "saxpy": "unverified",
    }
    assert statuses(captures="saxpy", frames=[1, 2]) == {"saxpy": "unverified"}


def test_one_bad_launch_or_capture_stops_no_other():
    capture("mov.u32 %r1 i;", output(np.zeros(32, "u4")), name="broken")
    found = statuses(captures=[counting().name, "absent"])
    assert found == {"capture/broken#1": "unverified", "capture/k#1": "identical", "absent": "unverified"}


def test_the_doctor_reads_the_captures():
    shutil.rmtree(sample("collatz") / "ptx")
    checks = diagnose(suite_of(captures=[sample("saxpy").name, "collatz"]))
    found = {each.subject.rpartition(" ")[2]: each.ok for each in checks}
    assert (found["saxpy"], found["collatz"]) == (True, False)


@pytest.mark.slow
def test_nights_store_figures_and_alert_once_with_the_cause():
    folder, suite = sample("collatz"), suite_of(captures=["collatz"])
    assert run_suite(suite).exit_code == 0
    flip(after_image(folder, 8), 0, 1)
    [alert] = run_suite(suite).alerts
    assert (alert.kind, alert.event) == ("mismatch", "opened") and "PTX line" in alert.cause[0]
    again = run_suite(suite)
    assert (again.exit_code, again.alerts) == (1, [])
    shutil.move(folder, "away")
    assert [each.event for each in run_suite(suite).alerts if each.kind == "mismatch"] == []
    flip(after_image(Path(shutil.move("away", folder)), 8), 0, 1)
    assert [each.event for each in run_suite(suite).alerts if each.kind == "mismatch"] == ["resolved"]

    good, bad, *_ = series_records(Store())
    assert (good.cell, good.facts["kernel"], len(good.facts["ptx_sha256"])) == ("collatz/collatz#1", "collatz", 64)
    figures = ("elements", "identical", "differing", "max_ulp", "ulp.0", "ulp.2", "mix.st", "blocks")
    assert [bad.metrics[name] for name in figures] == [128, 127, 1, 2, 127, 1, 128, 2]
    assert good.metrics["statements"] == sum(value for name, value in good.metrics.items() if name.startswith("mix."))
    assert good.metrics["simulation_ms"] > 0
    assert "collatz#1" in write_report().read_text()


@pytest.mark.slow
def test_an_accepted_mismatch_does_not_excuse_another_line():
    body, counts = "st.global.u32 [out_i], i;\nst.global.u32 [out_i+128], i;", np.tile(np.arange(32, dtype="u4"), 2)
    image, suite = after_image(capture(body, output(counts)), 0), suite_of(captures="capture")
    flip(image, 128)
    [alert] = run_suite(suite).alerts
    accept_alerts([alert.id], why="known")
    assert run_suite(suite).exit_code == 0
    flip(image, 0)
    assert run_suite(suite).exit_code == 1


@pytest.mark.slow
@pytest.mark.parametrize("written", ["saxpy", "saxpy/replay", "saxpy/replay/LAUNCH"])
def test_a_worker_gets_the_capture_and_the_corpus(tmp_path, written):
    folder = sample("saxpy")
    shutil.move(folder / "ptx", "corpus")
    [launch] = (folder / "replay").iterdir()
    written = written.replace("LAUNCH", launch.name)
    source = pack(load_suite(suite_of(captures=written, corpus="corpus")), Store())
    for each in (folder, "corpus"):
        shutil.rmtree(each)
    [result] = results_of(open_suite(source, ("kernels", tmp_path / "worker")))
    assert result.status == "identical", result.reason
