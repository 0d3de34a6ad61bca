"""Starts a side's process as a fork of one that has imported its runtime, which is most of what a short session costs.

Each is still a process of its own, in the side's real interpreter, with its own variables, folder, process group and
exit status. A server never holds a session, so nothing is left over from one to the next. Only the interpreters that
bitwatch itself chooses are forked: a side with python= starts afresh, unless `wrapper_text` wrote it. All do under
`support.COMMAND`.

Run as a script, this file is a server, and needs only the standard library.
"""

import contextlib
import fcntl
import gc
import hashlib
import json
import os
import pkgutil
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import types
from pathlib import Path

FOLDER_SETTING = "TESTS_WARM_SESSIONS"  # without it, every session starts afresh
# The loader, the interpreter or a runtime reads these once, so each set of their values has a server of its own.
READ_AT_START = ("LD_", "PYTHON", "LANG", "LC_", "TZ", "OMP_", "OPENBLAS_", "MKL_", "ORT_", "CUDA_", "VK_")
# A test that sets one of these is about how an interpreter starts, or looks in /proc for the processes with its MARK.
NEVER_FORKED = ("PYTHONPATH", "PYTHONHOME", "PYTHONSTARTUP", "LD_PRELOAD", "MARK")
WRAPPER_MARK = "# warm_sessions.py forks this, with "
STANDARD_MODULES = (
    "concurrent.futures.thread",
    "ctypes",
    "email.parser",
    "faulthandler",
    "importlib.metadata",
    "inspect",
    "resource",
)


def allow_servers():
    """Returns what ends them. They end too if this process dies, since they read a pipe that it holds."""
    from bitwatch.probes.runtimes.settings import cache_folder

    stack = contextlib.ExitStack()
    if FOLDER_SETTING not in os.environ:  # xdist's workers share their controller's
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="warm-"))  # a socket's path must be short
        os.mkfifo(f"{folder}/alive")
        stack.callback(os.close, os.open(f"{folder}/alive", os.O_RDWR))
        Path(folder, "variables").write_text(json.dumps(dict(os.environ)))
        Path(folder, "cache").symlink_to(cache_folder())
        os.environ[FOLDER_SETTING] = folder
    return stack.close


def install():
    from bitwatch.probes.runtimes import child

    child.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": _popen})


def _popen(command, **options):
    variables = dict(options.get("env", {}))
    if variables.get("PYTHONPATH") == str(Path(__file__).parent):  # for sitecustomize.py, which a side does not need
        del variables["PYTHONPATH"]
    folder = variables.get(FOLDER_SETTING)
    if folder and not any(name in variables for name in NEVER_FORKED):
        start = 2 if command[1:2] == ["-I"] else 1
        python, arguments = command[:start], command[start:]
        if (given := _variables_of_wrapper(Path(command[0]))) is not None:
            python, variables = [sys.executable, *python[1:]], variables | given
        if modules := _modules_for(python, arguments, Path(folder, "cache").readlink()):
            return PipedFork(
                server(Path(folder), python, modules, variables), arguments, **options | {"env": variables}
            )
    return subprocess.Popen(command, **options)


def wrapper_text(variables):
    """For a script that is this Python with more variables. As a side's python=, it is forked too."""
    assignments = (f"{name}={value}" for name, value in variables.items())
    return f'{WRAPPER_MARK}{json.dumps(variables)}\nexec {shlex.join(["env", *assignments, sys.executable])} "$@"'


def _variables_of_wrapper(program):
    with contextlib.suppress(OSError), program.open(errors="replace") as script:
        if script.readline(20) == "#!/bin/sh\n" and (line := script.readline()).startswith(WRAPPER_MARK):
            return json.loads(line.removeprefix(WRAPPER_MARK))
    return None


def _modules_for(python, arguments, cache):
    """What that script will import in that interpreter, or None if it is to start afresh."""
    names = [Path(each).name for each in arguments[:2]]
    script = names[-1] if names[:1] == ["child_loop.py"] else names[0] if names else None
    environment = Path(python[0]).parent.parent
    label = environment.name if environment.parent == cache / "environments" else ""
    if (
        script in ("serve_session.py", "serve_generation.py", "reproduce.py")
        and label.startswith("onnxruntime-1")
        and "-I" in python
    ):
        return ["numpy", "onnxruntime"]
    if script == "serve_program.py" and label.startswith("executorch-") and "-I" in python:
        return ["torch"]
    if script == "serve_reference.py" and python[0] == sys.executable:
        return ["onnx.reference", "onnx.reference.ops"]
    if script in ("serve_side.py", "serve_conv.py") and python[0] == sys.executable:
        return ["numpy.random"]
    if script in ("serve_side.py", "serve_module.py") and label.startswith("requirements-"):
        return ["numpy.random", *(["torch"] if any(environment.glob("lib/*/site-packages/torch")) else [])]
    return None


def server(folder, python, modules, variables):
    """Its address. Each of `modules` is a name to import, or `name:function` to call as well."""
    # A fork can join a process group only within its own session of the terminal.
    read_at_start = {name: value for name, value in sorted(variables.items()) if name.startswith(READ_AT_START)}
    address = folder / hashlib.sha256(repr((python, modules, read_at_start, os.getsid(0))).encode()).hexdigest()[:12]
    with (folder / "variables").open() as first:
        fcntl.flock(first, fcntl.LOCK_EX)
        if not address.exists():
            others = {name: value for name, value in json.load(first).items() if not name.startswith(READ_AT_START)}
            draft = address.with_suffix(f".{os.getpid()}")  # a test may kill this process at any point
            with socket.create_server(str(draft), family=socket.AF_UNIX) as listener:
                # Through a shell, so that it is no child of the command that happened to need it first.
                subprocess.run(
                    ["/bin/sh", "-c", '"$@" &', "sh", *python, __file__, str(folder), str(listener.fileno()), *modules],
                    env=others | read_at_start | {FOLDER_SETTING: str(folder)},
                    cwd="/",
                    pass_fds=[listener.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    process_group=0,
                    check=True,
                )
            draft.replace(address)
    return address


class Fork:
    """`descriptors` become its standard input, output and error."""

    def __init__(self, address, arguments, descriptors, cwd, variables, group):
        self.returncode = None
        self._server = socket.socket(socket.AF_UNIX)
        self._server.connect(str(address))
        socket.send_fds(self._server, [b"."], descriptors)
        request = {"arguments": arguments, "cwd": str(Path(cwd).absolute()), "variables": variables, "group": group}
        self._server.sendall(json.dumps(request).encode() + b"\n")
        self.pid = self._number()

    def _number(self):
        sent = self._server.recv(4, socket.MSG_WAITALL)
        assert sent, f"The server of warm sessions has ended. Its log is in ${FOLDER_SETTING}."
        return int.from_bytes(sent, "big", signed=True)

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            ending = select.poll()
            ending.register(self._server, select.POLLIN)
            if not ending.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired("a fork", timeout)
            self.returncode = self._number()
        return self.returncode

    def status(self):
        """Once it has ended, as a shell gives it."""
        return self.wait() if self.wait() >= 0 else 128 - self.wait()

    def kill(self):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


class PipedFork(Fork):
    """As much of subprocess.Popen as `Child` uses."""

    def __init__(self, address, arguments, *, bufsize, cwd, env, stdin, stdout, stderr, process_group):
        assert (bufsize, stdin, stdout) == (0, subprocess.PIPE, subprocess.PIPE)
        (their_input, our_input), (our_output, their_output) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(our_input, "wb", 0), os.fdopen(our_output, "rb", 0)
        super().__init__(address, arguments, [their_input, their_output, stderr.fileno()], cwd, env, process_group)
        os.close(their_input)
        os.close(their_output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._server:
            self.stdin.close()
            self.stdout.close()
            self.wait()


def _serve(folder, listener, modules):
    """Returns only in a fork, with its request."""
    alive = os.open(folder / "alive", os.O_RDONLY | os.O_NONBLOCK)
    with (folder / "log").open("a") as log:
        os.dup2(log.fileno(), 2)
    gc.disable()
    for name in (*STANDARD_MODULES, *modules):
        found = pkgutil.resolve_name(name)
        if ":" in name:
            found()
    _compile_scripts()
    gc.freeze()
    deaths, on_death = os.pipe()
    os.set_blocking(on_death, False)
    signal.set_wakeup_fd(on_death)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    clients = {}
    # A pipe that has lost its writer before it was opened never wakes `select`, so its file's absence counts too.
    while alive not in (ready := select.select([alive, deaths, listener], [], [], 5)[0]) and folder.exists():
        if deaths in ready:
            os.read(deaths, 1 << 16)
            while clients and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with clients.pop(ended[0]) as client:
                    _send(client, os.waitstatus_to_exitcode(ended[1]))
        if listener in ready:
            client = listener.accept()[0]
            descriptors = socket.recv_fds(client, 1, 3)[1]
            with client.makefile() as lines:
                line = lines.readline()
            if line.endswith("\n") and (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return _become(json.loads(line), client, descriptors, [listener, *clients.values()])
            for descriptor in descriptors:
                os.close(descriptor)
            if line.endswith("\n"):
                clients[pid] = client
    os._exit(0)


def _compile_scripts():
    """`runpy` keeps no bytecode, so every fork would compile a side's scripts again."""
    package, read = Path(__file__).parents[1] / "bitwatch", runpy._get_code_from_file
    files = [*package.glob("probes/runtimes/child_*.py"), *package.glob("probes/*/child/*.py")]
    compiled = {str(file): compile(file.read_bytes(), str(file), "exec") for file in files}

    def code_from_file(*arguments):
        if (code := compiled.get(arguments[-1])) is None:
            return read(*arguments)
        return code if len(arguments) == 1 else (code, arguments[-1])  # as older Pythons have it

    runpy._get_code_from_file = code_from_file


def _send(client, number):
    with contextlib.suppress(OSError):  # a test may have killed it
        client.sendall(number.to_bytes(4, "big", signed=True))


def _become(request, client, descriptors, others):
    try:
        os.setpgid(0, request["group"])
        client.sendall(os.getpid().to_bytes(4, "big"))
    except OSError:  # whoever asked has been killed, so nobody would end this fork
        os._exit(1)
    for each in (client, *others):
        each.close()
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # A shell has its background jobs ignore these.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(request["variables"])
    os.chdir(request["cwd"])
    tempfile.tempdir = None
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)  # the server's was not a pipe
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", 1, closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    if not sys.flags.isolated:
        sys.path[0] = str(Path(request["arguments"][0]).parent)
    gc.enable()
    return request["arguments"]


if __name__ == "__main__":
    sys.argv[:] = _serve(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])), sys.argv[3:])
    runpy.run_path(sys.argv[0], run_name="__main__")
