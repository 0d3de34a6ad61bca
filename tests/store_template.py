"""Gives a new SQLite database its tables by copying them, since MLflow's and Prefect's migrations take seconds.

Only that step is replaced. bitwatch still decides when a database is made and where, and MLflow still adds the default
experiment, whose artifact location holds a path. Each template is the library's own work, kept from the first time.

MLflow's connections are also spared what changes no result: waiting for the disk, and setting a pragma again.
"""

import functools
import importlib.machinery
import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

FOLDER_SETTING = "TESTS_STORE_TEMPLATES"  # without it, the migrations run


def install():
    """Takes effect when MLflow or Prefect's server is imported, which most tests never do."""
    if any(isinstance(finder, _PatchOnImport) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _PatchOnImport())
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name])


class _PatchOnImport:
    def find_spec(self, name, path, target=None):
        if name not in _PATCHES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            _PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


def _template(library):
    folder = os.environ.get(FOLDER_SETTING)
    return folder and Path(folder, f"{library}-{sys.modules[library].__version__}.db")


def _draft_of(template):
    return template.with_suffix(f".{os.urandom(4).hex()}")


def _patch_mlflow(utils):
    migrate = utils._initialize_tables

    def initialize_tables(engine):
        template = _template("mlflow")
        if not template or engine.name != "sqlite" or utils.sqlalchemy.inspect(engine).get_table_names():
            return migrate(engine)
        if not template.exists():
            draft = _draft_of(template)
            migrate(utils.sqlalchemy.create_engine(f"sqlite:///{draft}"))
            draft.replace(template)
        with closing(sqlite3.connect(template)) as source, closing(engine.raw_connection()) as target:
            source.backup(target.driver_connection)

    utils._initialize_tables = initialize_tables
    utils.sqlalchemy.event.listen(utils.sqlalchemy.Engine, "connect", _skip_waiting_for_the_disk)
    utils._get_managed_session_maker = functools.partial(_with_pragmas_set_once, utils._get_managed_session_maker)
    # It runs every migration's file to learn this, for each store that is opened.
    utils._get_latest_schema_revision = functools.cache(utils._get_latest_schema_revision)


def _skip_waiting_for_the_disk(connection, _):
    """Only a power cut could tell the difference. A killed process loses no more than it otherwise would."""
    if isinstance(connection, sqlite3.Connection):
        connection.execute("pragma synchronous = off")


def _with_pragmas_set_once(managed, sessions, kind):
    """MLflow sets these at each of a night's eighty sessions, though a connection keeps them."""
    from sqlalchemy import event

    def set_pragmas(session, transaction, connection):
        if "has_pragmas" not in connection.info:
            for pragma in ("foreign_keys = on", "busy_timeout = 20000", "case_sensitive_like = true"):
                connection.exec_driver_sql(f"pragma {pragma}")
            connection.info["has_pragmas"] = True

    if kind != "sqlite":
        return managed(sessions, kind)
    event.listen(sessions, "after_begin", set_pragmas)
    return managed(sessions, None)


def _patch_prefect(commands):
    migrate = commands.alembic_upgrade

    def upgrade():
        from prefect.settings import get_current_settings

        url = get_current_settings().server.database.connection_url.get_secret_value()
        template, database = _template("prefect"), Path(url.partition(":///")[2])
        if not template or not url.startswith("sqlite") or database.exists():
            migrate()
        elif template.exists():
            _copy(template, database)
        else:
            migrate()
            draft = _draft_of(template)
            _copy(database, draft)
            draft.replace(template)

    commands.alembic_upgrade = upgrade


def _copy(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


_PATCHES = {"mlflow.store.db.utils": _patch_mlflow, "prefect.server.database.alembic_commands": _patch_prefect}
