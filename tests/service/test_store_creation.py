"""A store is made whole or not at all, and a half-made one is repaired unless that would lose something."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy
from mlflow.store.db.utils import _upgrade_db
from mlflow.store.tracking.dbmodels.initial_models import Base

from bitwatch import Unavailable, diagnose
from bitwatch.flows.prefect_server import embedded_prefect
from bitwatch.probes.runtimes import server
from bitwatch.probes.runtimes.settings import sqlite_uri
from bitwatch.tracking.store.client import Store, StoreError

import store_template
import warm_servers
from fork_server import QUICK_SERVERS

pytestmark = pytest.mark.slow

# Runs `bitwatch diff --track` in a home for each trial. Its signal comes after the first statement that starts so.
INTERRUPTED = """
import json, os, resource, signal, sys, sqlalchemy, bitwatch.cli, bitwatch.flows.one_off
import bitwatch.tracking.store.recorder, mlflow.store.tracking.sqlalchemy_workspace_store
def start(home, how, at):
    if pid := os.fork():
        return pid
    def interrupt(connection, cursor, statement, *_):
        if at and statement.strip().startswith(at[0]):
            at.clear()
            os.kill(os.getpid(), signal.Signals[how])
    if how == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (at.pop(),) * 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sqlalchemy.event.listen(sqlalchemy.Engine, "after_cursor_execute", interrupt)
    os.environ["BITWATCH_HOME"], sys.argv[1:] = home, ["diff", "a.npy", "a.npy", "--track"]
    os.dup2(2, 1)
    bitwatch.cli.main()
pids = [start(*trial) for trial in json.loads(sys.argv[1])]
print([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids])
"""


def tracked_diffs(*trials):
    np.save("a.npy", [1.0])
    variables = os.environ | QUICK_SERVERS | {store_template.FOLDER_SETTING: ""}  # so that the migrations run
    command = [*warm_servers.PYTHON, "-c", INTERRUPTED, json.dumps(trials)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout), done.stderr


def execute(database, statement):
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(statement).fetchall()


def takes_a_run():
    store = Store()
    run = store.client.create_run(store.experiment("new"))
    return [each.info.run_id for each in store.search_named(["new"], "")] == [run.info.run_id]


def test_an_interrupted_first_run_ends_and_leaves_no_store(monkeypatch):
    trials = [
        ("first table", "SIGKILL", ["CREATE TABLE"]),
        ("copied table", "SIGKILL", ["INSERT INTO _alembic_tmp"]),
        ("last step", "SIGKILL", ["INSERT INTO experiments"]),
        ("ctrl-c", "SIGINT", ["INSERT INTO _alembic_tmp"]),
        ("stopped", "SIGTERM", ["INSERT INTO _alembic_tmp"]),
        ("no room", "full", [100_000]),
    ]
    statuses, said = tracked_diffs(*trials)
    assert statuses == [-signal.SIGKILL] * 3 + [130, 143, 0]
    assert "it cannot be made" in said and "disk is not full" in said
    for home, how, _ in trials:
        assert not Path(home, "mlflow.db").exists()
        assert bool(list(Path(home).glob("*.draft"))) == (how == "SIGKILL")
        monkeypatch.setenv("BITWATCH_HOME", home)
        assert takes_a_run() and not list(Path(home).glob("*.draft"))


def test_homes_that_name_one_new_file_all_get_their_runs_into_it(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///new/shared.db")
    assert tracked_diffs(*[(home, None, []) for home in "abc"])[0] == [0, 0, 0]
    assert execute("new/shared.db", "select status from runs") == [("FINISHED",)] * 3


def test_ctrl_c_is_not_lost_behind_an_error_of_the_tidying():
    store = Store()
    with pytest.raises(KeyboardInterrupt), store.failing_clearly():
        try:
            raise KeyboardInterrupt
        finally:
            store.client.get_run("none")


@pytest.fixture(scope="module")
def half_made(tmp_path_factory):
    """Folders with what a kill would have left at moments of MLflow's own making, in place, of a store."""
    root, moments = tmp_path_factory.mktemp("half"), {}
    (live := root / "live").mkdir()
    engine = sqlalchemy.create_engine(sqlite_uri(live / "mlflow.db"))
    starts = {
        "one table": "CREATE TABLE",
        "no version": "CREATE TABLE alembic_version",
        "stray copy": "CREATE TABLE _alembic_tmp",
        "journal": "ALTER TABLE _alembic_tmp",
        "half a migration": "CREATE TABLE trace_info",
        "seeded": "INSERT INTO workspaces",
    }

    @sqlalchemy.event.listens_for(engine, "after_cursor_execute")
    def keep(connection, cursor, statement, *_):
        for name, start in starts.items():
            if name not in moments and statement.strip().startswith(start):
                moments[name] = shutil.copytree(live, root / name)

    Base.metadata.create_all(engine)
    _upgrade_db(engine)
    (root / "empty").mkdir()
    (root / "empty" / "mlflow.db").touch()
    assert moments.keys() == starts.keys() and (moments["journal"] / "mlflow.db-journal").exists()
    return moments | {"empty": root / "empty", "no default experiment": live}


def test_a_half_made_store_that_holds_nothing_is_made_again(half_made, monkeypatch):
    for name, folder in half_made.items():
        monkeypatch.setenv("BITWATCH_HOME", str(shutil.copytree(folder, Path(name))))
        assert takes_a_run(), name
    shutil.copytree(half_made["stray copy"], "named")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///named/mlflow.db")
    assert takes_a_run()


def test_a_journal_whose_store_was_deleted_does_not_spoil_the_next(home):
    home.mkdir()
    with closing(sqlite3.connect("old.db")) as old:
        # More than the cache holds, so that the journal is one that the next reader must apply.
        old.executescript("create table t (x); pragma cache_size = 1; begin; insert into t values (zeroblob(999999))")
        shutil.copy("old.db-journal", home / "mlflow.db-journal")
    assert takes_a_run() and execute(home / "mlflow.db", "pragma integrity_check") == [("ok",)]


@pytest.mark.parametrize(
    ("table", "statement"),
    [
        ("runs", "insert into runs (run_uuid, experiment_id) values ('r', 0)"),
        ("notes", "create table notes (text)"),
    ],
)
@pytest.mark.usefixtures("quick_servers")
def test_a_half_made_store_that_holds_something_is_left_as_it_is(half_made, home, table, statement):
    shutil.copytree(half_made["half a migration"], home)
    execute(database := home / "mlflow.db", statement)
    before = database.read_bytes()
    with pytest.raises(StoreError, match=f'already exists.*half-made.*"{table}" holds data.*move it away'):
        Store()
    assert database.read_bytes() == before


def test_doctor_names_a_half_made_or_damaged_store_and_blames_no_server(half_made, home):
    shutil.copytree(half_made["stray copy"], home)
    [check] = [each for each in diagnose() if each.subject == "MLflow"]
    assert check.ok and "half-made" in check.message
    (home / "mlflow.db").write_text("not a database " * 100)
    [check] = [each for each in diagnose() if each.subject == "MLflow"]
    assert not check.ok and "damaged" in check.message and "running" not in check.message
    assert (home / "mlflow.db").read_text() == "not a database " * 100


@pytest.mark.usefixtures("quick_servers")
def test_prefect_starts_after_its_first_start_was_cut_short(tmp_path, monkeypatch):
    folder, answers = tmp_path / "prefect", server._answers

    def ctrl_c_once_it_has_begun(*arguments):
        if (folder / "prefect.db").exists():
            raise KeyboardInterrupt
        return answers(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(server, "_answers", ctrl_c_once_it_has_begun)
        with pytest.raises(KeyboardInterrupt), embedded_prefect(folder):
            pass
    # As a migration leaves it that has committed its changes, and not yet its version.
    execute(folder / "prefect.db", "create table if not exists flow (id)")
    execute(folder / "prefect.db", "drop table if exists alembic_version")
    with embedded_prefect(folder):
        execute(folder / "prefect.db", "create table served (id)")
    monkeypatch.setattr(server, "START_SECONDS", 0)
    with pytest.raises(Unavailable, match="did not start"), embedded_prefect(folder):
        pass
    assert execute(folder / "prefect.db", "select * from served") == []
