"""Cells that disappear, suite files that share a name, and homes that move."""

import json
import shutil
from pathlib import Path

import pytest

from bitwatch import UserError, accept_alerts, list_alerts, run_suite, write_report
from bitwatch.flows import suite_name
from bitwatch.flows.suite import load_suite
from bitwatch.tracking.store.client import Store, store_key
from bitwatch.tracking.store.runs import read_result, records_of_night, series_records

from page_support import cell, stored_night, words
from released_store import STORES, unpack
from support import BAD, CASES, ROOT, cli, probe_table, save_model, table, write_suite


def events(outcome):
    return [(alert.cell, alert.kind, alert.event) for alert in outcome.alerts]


@pytest.mark.slow
def test_a_failing_part_whose_file_disappears_is_unverified_until_someone_accepts_that():
    Path("parts").mkdir()
    shutil.copy(CASES / "pad_maxpool" / "model.onnx", "parts/pad.onnx")
    for name in ("a", "b"):
        save_model("g (float[2] x) => (float[2] y) { y = Neg(x) }", f"parts/{name}.onnx")
    suite = write_suite(probe_table(candidates=[BAD], model="parts", inputs=None, variants=0))
    assert events(run_suite(suite)) == [(f"pad/{BAD}", "mismatch", "opened")]
    Path("parts/pad.onnx").unlink()
    assert run_suite(suite, alerts=False).exit_code == 3
    gone = run_suite(suite)
    assert (gone.exit_code, events(gone)) == (3, [(f"pad/{BAD}", "unverified", "opened")])
    assert (run_suite(suite).exit_code, len(list_alerts())) == (3, 2)
    assert "Not fully checked" in words(write_report())
    accept_alerts(gone.alerts[0].id)
    assert (run_suite(suite).exit_code, list_alerts()) == (0, [])


@pytest.mark.slow
def test_a_cell_is_gone_only_from_a_probe_that_ran_in_full_and_was_not_edited():
    def night(*names, **settings):
        cells = [cell(name, "unverified" if name == "unlisted" else "identical", family="grid") for name in names]
        return stored_night("n", [*cells, cell(probe="q")], **{"edited": False, "listed": "pq"} | settings)

    night("T1x1", "T2x2", "unlisted")
    assert night(only=["q"]).exit_code == 0
    assert events(night("T1x1")) == [("T2x2", "unverified", "opened")]
    assert events(night("T1x1", "T2x2")) == [("T2x2", "unverified", "resolved")]
    assert night("T1x1", edited=True).exit_code == 0


@pytest.mark.slow
def test_a_new_patch_release_and_a_models_new_neighbour_leave_no_cell_gone():
    for names in (["1.23.1"], ["1.23.2"], ["a/1.23.2", "b/1.23.2"], ["a/1.23.3", "b/1.23.3"]):
        cells = [cell(name, cell_parts={"part": name[0]} if "/" in name else {"candidate": name}) for name in names]
        assert stored_night("n", cells, edited=False).exit_code == 0


@pytest.mark.slow
def test_a_launch_that_disappears_is_noticed_while_another_capture_cannot_be_read():
    for name in ("collatz", "saxpy"):
        shutil.copytree(ROOT / "tests" / "data" / "captures" / name, name)
    suite = write_suite(table("k", "replay", captures=["saxpy", "absent"]))
    run_suite(suite)
    shutil.rmtree("saxpy")
    Path("collatz").rename("saxpy")
    assert events(run_suite(suite)) == [("saxpy/saxpy#1", "unverified", "opened")]


@pytest.mark.slow
def test_a_second_file_with_a_suites_name_is_refused_before_it_can_retire_anything():
    run_suite(write_suite(probe_table(candidates=[BAD])))
    other = write_suite(probe_table("other"), path="other.toml")
    done = cli("run", other)
    assert done.returncode == 2 and all(each in done.stderr for each in ("suite.toml", 'name = "other"', "--take-over"))
    assert (len(list_alerts()), len(series_records(Store()))) == (1, 1)
    assert run_suite(other, alerts=False).exit_code == cli("run", other, "--take-over").returncode == 0
    with pytest.raises(UserError, match=r"other\.toml"):
        run_suite("suite.toml")


def test_a_file_keeps_its_name_when_it_is_edited_moved_copied_or_checked_out_again(monkeypatch):
    def claim(path, *probes, **keys):
        Path(path).parent.mkdir(exist_ok=True)
        suite = write_suite(*(probe_table(name, **keys) for name in probes), path=path)
        try:
            suite_name.claim_name(Store(), load_suite(suite))
        except UserError:
            return False
        return True

    assert claim("a.toml", "p") and claim("a.toml", "q") and claim("copy/a.toml", "q")
    assert claim("copy/b.toml", "q", seed=1) and claim("copy/a.toml", "q")
    assert not claim("b.toml", "q", seed=1) and not claim("copy/b.toml", "q", candidates=[BAD])
    Path("copy/a.toml").unlink()
    for checkout in ("one", "two", "another project"):
        Path(checkout, ".git").mkdir(parents=True)
    assert claim("one/ci.toml", "r") and claim("two/ci.toml", "r", "s") and not claim("another project/ci.toml", "t")
    shutil.rmtree("two")
    monkeypatch.setattr(suite_name.platform, "node", lambda: "another host")
    assert not claim("c.toml", "t") and claim("c.toml", "s", "t")
    monkeypatch.setattr(suite_name.platform, "node", lambda: "another container")
    assert not claim("c.toml", "u")


def test_a_copy_whose_store_is_named_keeps_to_its_own_files(home, monkeypatch):
    stored_night("n", [cell()])
    copy = shutil.copytree(home, home.with_name("copy"))
    monkeypatch.setenv("BITWATCH_HOME", str(copy))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{copy}/mlflow.db")
    assert series_records(Store())[0].artifacts.startswith(copy.as_uri())


@pytest.mark.slow
@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_a_released_home_opens_whole_somewhere_else(how, monkeypatch):
    expected = unpack(STORES / "release-0.1.0.tar.xz")
    [entry] = Path("home/outbox").glob("*/*/entry.json")
    entry.write_text(json.dumps(json.loads(entry.read_text()) | {"store": store_key()}))  # as if written here
    how("home", moved := Path("restored 100% é").absolute())
    monkeypatch.setenv("BITWATCH_HOME", str(moved))
    store = Store()
    shutil.rmtree("home", ignore_errors=True)
    assert {run_id: read_result(store, run_id).status for run_id in expected["runs"]} == expected["runs"]
    front = write_report()
    assert [page for page in front.parent.rglob("*.html") if "cannot be read" in page.read_text()] == []
    assert len(list(front.parent.glob("reproducers/*.zip"))) == 1
    [cause] = [alert.cause for alert in list_alerts() if alert.probe == "model"]
    assert f"{moved}/reproducers/" in cause[-1]
    assert stored_night("n", [cell()], suite="another").warnings == []
    assert [each.result_id for each in records_of_night(store, "outage")] == [expected["waiting"]]
    assert stored_night("n", [cell()]).warnings == [] and not Path("home").exists()
