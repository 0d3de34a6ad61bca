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

from bitwatch import compare_runs, list_alerts, run_suite, write_report
from bitwatch.probes.result import FORMAT
from bitwatch.probes.runtimes.settings import sqlite_uri
from bitwatch.tracking.store.client import Store, StoreError
from bitwatch.tracking.store.runs import RESULT_FILE, read_result, records_of_night, series_records

from page_support import cell, stored_night
from released_store import STORES, lay_out, unpack
from support import cli

pytestmark = pytest.mark.slow


def holds(now, then):
    """Later releases may add fields."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_released_store_opens_whole_and_its_next_night_carries_on(number):
    expected, store = unpack(STORES / f"format-{number}.tar.xz"), Store()
    records = series_records(store)
    assert {each.run_id: each.status for each in records} == expected["runs"]
    assert {each.family for each in records} == {"ort", "pte", "weights", "replay", "grid", "stages"}
    for run_id in expected["runs"]:
        written = json.loads(store.read_file(run_id, RESULT_FILE))
        assert written.pop("format") == number and holds(read_result(store, run_id).model_dump(mode="json"), written)
    ids = expected["alerts"]
    assert {each.id: each.why for each in list_alerts()} == {ids["model"]: None, ids["network"]: "It is known."}
    front = write_report()
    assert "mismatch in model / next" in front.read_text() and len(list(front.parent.glob("*.html"))) == 6
    assert sum(pair.is_news for pair in compare_runs("one", "two").pairs) == 4

    tonight = run_suite(lay_out(is_bad=True), night="three")
    assert tonight.warnings == [] and [(each.probe, each.event) for each in tonight.alerts] == [("export", "retired")]
    assert {each.probe for each in tonight.results if each.exit_code} == {"model"}
    assert [each.result_id for each in records_of_night(store, "never uploaded")] == [expected["waiting"]]


def test_a_result_of_a_later_format_is_not_misread():
    [result] = stored_night("n", [cell(format=FORMAT + 1)]).results
    with pytest.raises(StoreError, match="Upgrade bitwatch"):
        read_result(Store(), result.run_id)


@pytest.mark.full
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
