"""A `stages` probe in a suite: nights, workers and `doctor`."""

import shutil
from pathlib import Path

import pytest

from bitwatch import compare_stages, run_suite
from bitwatch.flows.fleet.bundle import open_suite, pack
from bitwatch.flows.jobs import job_context, run_here
from bitwatch.flows.suite import load_suite
from bitwatch.probes.stages.family import FAMILY
from bitwatch.tracking.store.client import Store
from bitwatch.tracking.store.runs import series_records

from stages_support import dump, write
from support import write_suite

NET = """
    from gains import GAINS
    def new(x):
        for name, gain in zip("abc", GAINS):
            x = x * gain
            yield name, x
"""


def suite(extra=""):
    write(NET, "project/code/net.py")
    dump("project/golden", a=[2, 4], b=[4, 8], c=[8, 16])
    dump("project", x=[1, 2])
    keys = 'baseline = "golden"\ncandidate = "code/net.py:new,name=next"\ninputs = "x.npy"\n'
    return write_suite(f'[[probe]]\nname = "net"\nfamily = "stages"\n{keys}{extra}', path="project/suite.toml")


@pytest.mark.slow
def test_one_alert_names_the_stage_and_a_one_off_can_be_tracked():
    path, events = suite(), []
    for gains in ("2, 2, 2", "2, 3, 2", "2, 3, 2", "2, 2, 2"):
        write(f"GAINS = {gains}", "project/code/gains.py")
        outcome = run_suite(path)
        events.append([(alert.event, alert.cause[:1]) for alert in outcome.alerts])
    assert [len(night) for night in events] == [0, 1, 0, 1]
    assert (events[1][0][0], events[1][0][1][0].startswith("b is the first stage")) == ("opened", True)
    assert (outcome.results[0].cell, outcome.results[0].status) == ("next", "identical")
    assert compare_stages("project/golden", "project/golden", track=True).results[0].run_id


@pytest.mark.slow
def test_code_dumps_and_inputs_reach_a_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("BITWATCH_CACHE", str(tmp_path / "cache"))
    write("GAINS = 2, 2, 5", "project/code/gains.py")
    source = pack(load_suite(suite('send = "code"\npool = "lab"\n')), Store())
    shutil.rmtree("project")
    [job] = open_suite(source, ("net", tmp_path / "worker")).jobs()
    [result] = run_here(job, lambda _: None).results
    assert (result.pool, result.status, result.cause["stage"]) == ("lab", "mismatch", "c")


def test_doctor_loads_each_side_and_runs_none():
    [job] = load_suite(suite()).jobs()

    def checks():
        with job_context() as context:
            return [(check.subject, check.ok) for check in FAMILY.examine(job, context)]

    assert checks() == [("baseline", True), ("candidate", False)]
    write("def new(x): open('ran', 'w')", "project/code/net.py")
    assert checks() == [("baseline", True), ("candidate", True)]
    assert not Path("project/ran").exists()


GAINED = """
    def net(x, seed=7):
        for name in "abc":
            x = x * float(open("gain").read()) + seed
            yield name, x
    def stem(x): return x + 1
"""


def night(keys="", gain=2):
    write(GAINED)
    Path("gain").write_text(str(gain))
    sides = 'baseline = "net.py:net"\ncandidate = "net.py:net"\nshape = [4]\n'
    outcome = run_suite(write_suite(f'[[probe]]\nname = "net"\nfamily = "stages"\n{sides}{keys}'))
    assert outcome.results[0].status == "identical"
    return [(alert.kind, alert.event) for alert in outcome.alerts]


@pytest.mark.slow
def test_a_change_of_keys_is_no_change_of_outputs_and_a_true_change_is_still_seen():
    changes = ["", 'ignore = "a"', 'ignore = "b"', 'only = "b"', "", "seed = 0", "", "isolated = true\nconvert = true"]
    for keys in [*changes, 'prefix = "net.py:stem"', 'ignore = ["a", "b"]']:
        assert night(keys) == [], keys
    assert night('ignore = ["b", "a"]', gain=3) == [("outputs_changed", "opened")]


@pytest.mark.slow
def test_keys_that_leave_the_fingerprints_as_they_are_hide_no_change():
    assert night() == []
    assert night('ignore = "absent"\nisolated = true\nconvert = true', gain=3) == [("outputs_changed", "opened")]


@pytest.mark.slow
def test_a_series_with_ignore_has_the_facts_that_the_release_gave_it():
    assert night('ignore = "a"') == []
    facts = series_records(Store())[0].facts
    assert {key for key in facts if key.endswith("_sha256")} == {"baseline_sha256", "candidate_sha256", "inputs_sha256"}
    assert night('ignore = "a"', gain=3) == [("outputs_changed", "opened")]
