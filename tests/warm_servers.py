"""Runs Prefect's and MLflow's programs as forks of a process that has imported both, which takes seconds.

Under the fixture `quick_servers`, sitecustomize.py hands such a program over, whoever starts it: a server, a worker
or a flow run. The process that was started only waits, and ends as its fork does. The fork has its variables, folder,
files and process group. bitwatch signals these programs by their group, which reaches both.
"""

import atexit
import functools
import gc
import importlib
import importlib.machinery
import os
import runpy
import signal
import sys
from pathlib import Path

import warm_sessions

PYTHON = [sys.executable, __file__]
"""In place of `python`, for code that imports MLflow or Prefect. Only a signal to its group reaches it."""
PROGRAMS = ("prefect", "prefect.engine", "mlflow", "uvicorn")
# Not `mlflow.server`, which makes its application from the variables as it is imported.
PRELOADED = (
    "mlflow.cli",
    "flask",
    "uvicorn",
    "prefect.main",
    "prefect.cli.server",
    "prefect.cli.worker",
    "prefect.flow_engine",
    "prefect.deployments.runner",
    "prefect.workers.process",
    "prefect.server.api.server",
)


def is_wanted(arguments):
    """`arguments` follow `python`. The programs come as a script, after -m, or after the text that launch.py gives."""
    position = {"-m": 1, "-c": 2}.get(arguments[0], 0) if arguments else 0
    return any(Path(name).name in PROGRAMS for name in arguments[position : position + 1])


def hand_over(arguments):
    """Never returns."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    folder, variables = Path(os.environ[warm_sessions.FOLDER_SETTING]), dict(os.environ)
    server = warm_sessions.server(folder, [sys.executable], ["warm_servers:preload"], variables)
    fork = warm_sessions.Fork(server, [__file__, "--forked", *arguments], (0, 1, 2), ".", variables, os.getpgid(0))
    os._exit(fork.status())


def preload():
    import ssl

    import certifi

    import fork_server

    os.environ["PREFECT_HOME"] = f"{os.environ[warm_sessions.FOLDER_SETTING]}/prefect"
    fork_server.preload()
    for name in PRELOADED:
        importlib.import_module(name)
    # Each client of Prefect's would load these certificates again, though the tests' servers are plain HTTP.
    ssl.create_default_context = functools.cache(ssl.create_default_context)
    ssl.create_default_context(cafile=certifi.where())
    sys.meta_path.insert(0, _PrefectOnImport())


class _PrefectOnImport:
    """Hides Prefect until a fork imports it, and has it read its settings then, as a real import would."""

    def __init__(self):
        self._modules = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "prefect"}

    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name == "prefect" else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        del self._modules["prefect.engine"]  # it is run as a program
        sys.modules.update(self._modules)
        self._modules["prefect.context"].refresh_global_settings_context()


def _run_as_python(first, *rest):
    atexit.register(gc.freeze)
    gc.set_threshold(500_000)
    importlib.invalidate_caches()
    if first == "-m":
        sys.argv[:] = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv[:] = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv[:] = [first, *rest]
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "--forked":
        _run_as_python(*sys.argv[2:])
    else:
        hand_over(sys.argv[1:])
