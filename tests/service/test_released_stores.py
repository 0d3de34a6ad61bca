"""What a release stored must open whole in every later one. These fixtures are never rewritten."""

import json
import sqlite3
from contextlib import closing

import pytest
import sqlalchemy
from alembic import command
from alembic.script import ScriptDirectory
from mlflow.store.db.utils import _get_alembic_config
from mlflow.store.tracking.dbmodels.initial_models import Base

from bitwatch import Result, compare_runs, list_alerts, run_suite, write_report
from bitwatch.probes.result import FORMAT
from bitwatch.probes.runtimes.settings import sqlite_uri
from bitwatch.tracking.store.client import Store, StoreError
from bitwatch.tracking.store.runs import RESULT_FILE, read_result, records_of_night, series_records

from page_support import cell, stored_night
from released_json import assert_types_lose_nothing
from released_store import STORES, on_the_same_machine, probes_that_break, unpack, whole_suite
from support import cli, write_suite

pytestmark = pytest.mark.slow


def holds(now, then):
    """Later releases may add fields."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def opened_whole(name):
    expected, store = unpack(STORES / f"{name}.tar.xz"), Store()
    records = series_records(store)
    assert {each.run_id: each.status for each in records} == expected["runs"]
    assert {each.family for each in records} == {"ort", "pte", "weights", "replay", "grid", "stages"}
    for run_id in expected["runs"]:
        written = json.loads(store.read_file(run_id, RESULT_FILE))
        assert written.pop("format") == 1 and holds(read_result(store, run_id).model_dump(mode="json"), written)
        assert_types_lose_nothing(written)
    return expected, store


def test_the_latest_format_has_its_store():
    assert FORMAT == 1, "add a home of the new format with tests/released_store.py, and a test of it here"


def test_a_released_store_opens_whole_and_its_next_night_carries_on():
    expected, store = opened_whole("format-1")
    ids = expected["alerts"]
    assert {each.id: each.why for each in list_alerts()} == {ids["model"]: None, ids["network"]: "It is known."}
    front = write_report()
    assert "mismatch in model / next" in front.read_text() and len(list(front.parent.glob("*.html"))) == 6
    assert sum(pair.is_news for pair in compare_runs("one", "two").pairs) == 4

    tonight = run_suite(write_suite(*probes_that_break(is_bad=True)), night="three")
    assert tonight.warnings == [] and [(each.probe, each.event) for each in tonight.alerts] == [("export", "retired")]
    assert {each.probe for each in tonight.results if each.exit_code} == {"model"}
    assert [each.result_id for each in records_of_night(store, "never uploaded")] == [expected["waiting"]]


def test_a_released_home_raises_no_false_alert_and_remembers_its_timings():
    expected, store = opened_whole("release-0.1.0")
    ids = expected["alerts"]
    listed = {each.id: each.why for each in list_alerts()}
    assert listed == {ids["model"]: None, ids["card"]: None, ids["network"]: "It is known."}
    front = write_report()
    assert "mismatch in model / next" in front.read_text() and "Disabling Pad_Fusion" in front.read_text()
    assert len(list(front.parent.glob("*.html"))) == 6
    assert [page for page in front.parent.rglob("*.html") if "cannot be read" in page.read_text()] == []
    news = {pair.name.partition(" / ")[0] for pair in compare_runs("good", "bad").pairs if pair.is_news}
    assert news == {"model", "export", "kernel", "network"}
    before = {(each.probe, each.cell): read_result(store, each.run_id) for each in records_of_night(store, "bad")}

    with on_the_same_machine():
        tonight = run_suite(whole_suite(is_bad=True), night="next")
    assert tonight.warnings == [] and [(each.probe, each.event) for each in tonight.alerts] == [("export", "retired")]
    assert {each.probe for each in tonight.results if each.exit_code} == {"model", "card"}
    assert [each.result_id for each in records_of_night(store, "outage")] == [expected["waiting"]]
    # A changed fact is no alert, but it starts a series' outputs afresh, and is blamed for the next one.
    after = {(each.probe, each.cell): each for each in tonight.results}
    assert after.keys() == before.keys()
    for key in sorted(key for key in before if key[0] != "export"):  # its baseline is now the accepted export
        assert remembered(after[key]) == remembered(before[key]), key

    # Three slow nights are a step only against the nights that the release timed.
    timed = after["card", "T3x2"]
    slower = timed.model_dump(exclude={"id", "run_id", "finished_at"})
    slower["timings"] = {name: 2 * value for name, value in timed.timings.items()}
    nights = [stored_night(f"slow {n}", [Result(**slower)], listed=["card"]) for n in range(3)]
    [alert] = [each for night in nights for each in night.alerts if each.event == "opened"]
    assert (alert.kind, alert.since) == ("slowdown", "next")


def remembered(result):
    """What one night is set against the next by, less the versions of this environment's own packages."""
    facts = {key: value for key, value in result.facts.items() if not key.endswith(("_python", "_numpy"))}
    return {"status": result.status, "marks": result.marks, "fingerprints": result.fingerprints, **facts}


def test_a_result_of_a_later_format_is_not_misread():
    [result] = stored_night("n", [cell(format=FORMAT + 1)]).results
    with pytest.raises(StoreError, match="Upgrade bitwatch"):
        read_result(Store(), result.run_id)


@pytest.mark.usefixtures("quick_servers")
def test_a_database_of_an_older_mlflow_is_upgraded_and_one_of_a_newer_is_left_alone(home):
    def execute(file, statement):
        with closing(sqlite3.connect(file)) as database, database:
            return database.execute(statement).fetchall()

    home.mkdir()
    uri = sqlite_uri(database := home / "mlflow.db")
    Base.metadata.create_all(sqlalchemy.create_engine(uri))
    config = _get_alembic_config(uri)
    older = list(ScriptDirectory.from_config(config).walk_revisions())[1].revision
    command.upgrade(config, older)
    execute(database, "insert into experiments (name, lifecycle_stage) values ('kept', 'active')")
    assert cli("alerts", "list").returncode == 0
    [backup] = home.glob("mlflow.before-*")
    assert (
        execute(backup, "select * from alembic_version")
        == [(older,)]
        != execute(database, "select * from alembic_version")
    )
    assert ("kept",) in execute(database, "select name from experiments")

    execute(database, "update alembic_version set version_num = 'ffffffffffff'")
    before, done = database.read_bytes(), cli("alerts", "list")
    assert done.returncode == 3 and "newer MLflow" in done.stderr
    assert database.read_bytes() == before and {each.name for each in home.glob("mlflow.*")} <= {
        "mlflow.db",
        "mlflow.lock",
        backup.name,
    }
