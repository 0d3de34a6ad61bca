"""Gives a new SQLite store its tables by copying them, since MLflow's migrations take seconds.

Only that step of MLflow is replaced. bitwatch still decides when a store is made and where, and MLflow still adds the
default experiment, whose artifact location holds a path. The template is MLflow's own work, kept from the first time.
"""

import importlib.machinery
import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

FOLDER_SETTING = "TESTS_STORE_TEMPLATES"  # without it, the migrations run
MODULE = "mlflow.store.db.utils"


def install():
    """Takes effect when MLflow is imported, which most tests never do."""
    if MODULE in sys.modules:
        _patch(sys.modules[MODULE])
    else:
        sys.meta_path.insert(0, _PatchOnImport())


class _PatchOnImport:
    def find_spec(self, name, path, target=None):
        if name != MODULE:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            _patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


def _patch(utils):
    migrate = utils._initialize_tables

    def initialize_tables(engine):
        folder = os.environ.get(FOLDER_SETTING)
        if not folder or engine.name != "sqlite" or utils.sqlalchemy.inspect(engine).get_table_names():
            return migrate(engine)
        template = Path(folder, f"mlflow-{sys.modules['mlflow'].__version__}.db")
        if not template.exists():
            draft = template.with_suffix(f".{os.urandom(4).hex()}")
            migrate(utils.sqlalchemy.create_engine(f"sqlite:///{draft}"))
            draft.replace(template)
        with closing(sqlite3.connect(template)) as source, closing(engine.raw_connection()) as target:
            source.backup(target.driver_connection)

    utils._initialize_tables = initialize_tables
