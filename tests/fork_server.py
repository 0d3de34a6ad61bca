"""Runs the command in a fork of a process that has done its imports, which are most of what a short command costs.

Each command is still a process of its own, with its own variables, folder, output and exit status. The server never
runs one itself, so nothing is left over from one to the next.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

import quiet_threads
import store_template
import warm_servers
import warm_sessions

# The loader, the interpreter or a preloaded module reads these once. A command that changes one starts afresh.
READ_AT_START = ("LD_", "PYTHON", "LANG", "LC_", "TZ", "MLFLOW_LOGGING_LEVEL")
# These read their settings on import, or start threads, so they and whatever imports them are left to each command.
NOT_PRELOADED = ("prefect", "huggingface_hub", "onnxruntime", "torch", "triton", "ttnn", "cuda", "executorch")
# MLflow imports these when a store is first opened.
STORE_MODULES = (
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.store.model_registry.sqlalchemy_store",
    "sqlalchemy.dialects.sqlite",
)
QUICK_SERVERS = {"PYTHONPATH": str(Path(__file__).parent)}  # see sitecustomize.py
IMPORT_PREFECT = {"--prefect", "demo", "deploy", "doctor"}
FIRST_VARIABLES = dict(os.environ)
_starting = threading.Lock()


def run(command, variables):
    """As subprocess.run(command, capture_output=True, text=True, env=variables), for `python -m bitwatch ...`."""
    if _read_at_start(variables) != _read_at_start(FIRST_VARIABLES):
        return subprocess.run(command, capture_output=True, text=True, env=variables)
    if variables.get("PYTHONPATH") == QUICK_SERVERS["PYTHONPATH"] and IMPORT_PREFECT & set(command):
        forked = [*warm_servers.PYTHON, *command[1:]]
        done = subprocess.run(forked, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=variables)
        return subprocess.CompletedProcess(command, done.returncode, done.stdout, done.stderr)
    with _starting:
        server = _server()
    ours, theirs = socket.socketpair()
    with ours, ours.makefile() as replies, tempfile.TemporaryDirectory(prefix="command-") as folder:
        request = {"arguments": command[3:], "variables": dict(variables), "cwd": str(Path.cwd())}
        Path(folder, "request").write_text(json.dumps(request))
        with theirs:
            socket.send_fds(server, [os.fsencode(folder).ljust(1024)], [theirs.fileno()])
        pid = int(replies.readline())
        try:
            status = int(replies.readline())
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            raise
        printed = [Path(folder, name).read_text() for name in ("stdout", "stderr")]
    return subprocess.CompletedProcess(command, status, *printed)


def _read_at_start(variables):
    chosen = {name: value for name, value in variables.items() if name.startswith(READ_AT_START)}
    chosen.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")  # as importing bitwatch.tracking does
    chosen.pop("PYTHONDONTWRITEBYTECODE", None)
    if chosen.get("PYTHONPATH") == QUICK_SERVERS["PYTHONPATH"]:  # a fork already has what that gives
        del chosen["PYTHONPATH"]
    return chosen


@functools.cache
def _server():
    ours, theirs = socket.socketpair()
    variables = FIRST_VARIABLES | {"OPENBLAS_NUM_THREADS": "1"}  # a fork keeps no thread but its own
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, __file__], stdin=theirs, stdout=subprocess.DEVNULL, env=variables, cwd="/"
        )
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def preload():
    """Returns the variables that the imports set."""
    before = set(os.environ)
    sys.modules.update(dict.fromkeys(NOT_PRELOADED))
    gc.disable()
    quiet_threads.install()
    store_template.install()
    warm_sessions.install()
    import bitwatch.tracking  # its settings for MLflow come before MLflow

    names = [module.name for module in pkgutil.walk_packages(bitwatch.__path__, "bitwatch.", lambda name: None)]
    for name in (*names, *STORE_MODULES):
        if not {"__main__", "child"} & set(name.split(".")):
            with contextlib.suppress(Exception):  # a command that needs it will say what is wrong
                importlib.import_module(name)
    with contextlib.suppress(Exception):
        _fill_caches()
    for name in NOT_PRELOADED:
        del sys.modules[name]
    gc.freeze()
    gc.enable()
    return {name: os.environ[name] for name in set(os.environ) - before}


def _fill_caches():
    """What every command, or each that tracks a run, sends an alert or draws a page, would work out again."""
    import apprise
    import sqlalchemy.orm
    import typer.main
    from mlflow.store.db.utils import _get_latest_schema_revision

    from bitwatch.cli import app
    from bitwatch.dashboards.render import _template
    from bitwatch.probes.family import family_named

    typer.main.get_command = functools.cache(typer.main.get_command)
    typer.main.get_command(app)
    for name in ("grid", "ort", "pte", "replay", "stages", "weights"):
        family_named(name)
    sqlalchemy.orm.configure_mappers()
    _get_latest_schema_revision()
    apprise.Apprise().add("json://127.0.0.1")  # this loads its services, and sends nothing
    for name in ("page.css", "page.js"):
        _template().environment.get_template(name)


def _serve():
    defaults = preload()
    requests = socket.socket(fileno=0)
    while True:
        message, descriptors, *_ = socket.recv_fds(requests, 1024, 1)
        with contextlib.suppress(ChildProcessError):  # waited for, their CPU time counts as the tests'
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not message:  # the tests have ended
            os._exit(0)
        [reply] = descriptors
        if os.fork() == 0:
            try:
                _supervise(Path(os.fsdecode(message.rstrip())), reply, defaults)
            finally:
                os._exit(0)
        os.close(reply)


def _supervise(folder, reply, defaults):
    pid = os.fork()
    if pid == 0:
        os.close(reply)
        os._exit(_run_command(folder, defaults))
    os.write(reply, b"%d\n" % pid)
    os.write(reply, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _run_command(folder, defaults):
    request = json.loads((folder / "request").read_text())
    for descriptor, path, mode in (
        (0, Path(os.devnull), "r"),
        (1, folder / "stdout", "a"),
        (2, folder / "stderr", "a"),
    ):
        with path.open(mode) as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(defaults | request["variables"])
    os.chdir(request["cwd"])
    sys.path[0] = request["cwd"]  # as `python -m` has it
    sys.argv[1:] = request["arguments"]
    tempfile.tempdir = None
    importlib.invalidate_caches()
    status = 0
    try:
        runpy.run_module("bitwatch", run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        status = stop.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    # What the interpreter does on its way out, short of taking every module apart.
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return status


if __name__ == "__main__":
    _serve()
