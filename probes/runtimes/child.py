"""Child processes that have a deadline and cannot outlive their parent."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bitwatch.probes.errors import Unavailable
from bitwatch.probes.runtimes.settings import child_environment
from bitwatch.probes.runtimes.time_limit import check_time, seconds_left

REPLY_MARK = b"@bitwatch "
LOG_TAIL_BYTES = 4000

# Leads the child's process group and holds a pipe from us. When the pipe closes, as it does even if we are
# killed outright, it kills the group: the child, whatever the child started, and itself.
_WATCHDOG = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"]
_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class ChildDied(Exception):
    """The child ended, or was ended at its deadline, before it answered."""

    what: str
    """A phrase such as "was killed by SIGSEGV"."""
    signal: str | None
    stderr_tail: str


class Child:
    """A process that lives for the length of a `with` block.

    `ask` sends it a line of JSON and waits for a line that starts with REPLY_MARK. Its standard error, and with
    `log_stdout` its standard output, go to a file, so that it can never block on a full pipe. With `show_log` both go
    to our own standard error instead, for one that runs for months. A variable that is None is not inherited.
    """

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        variables: Mapping[str, str | None] | None = None,
        log_stdout: bool = False,
        show_log: bool = False,
    ) -> None:
        self._output = b""
        environment = {**child_environment(), **(variables or {})}
        with contextlib.ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile("a+b"))
            self._watchdog = stack.enter_context(
                subprocess.Popen(
                    _WATCHDOG,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    process_group=0,
                )
            )
            try:
                process = subprocess.Popen(
                    command,
                    bufsize=0,
                    cwd=folder,
                    env={name: value for name, value in environment.items() if value is not None},
                    stdin=subprocess.PIPE,
                    stdout=2 if show_log else self._log if log_stdout else subprocess.PIPE,
                    stderr=2 if show_log else self._log,
                    process_group=self._watchdog.pid,
                )
            except OSError as error:
                raise Unavailable(f"{command[0]} cannot be started: {error.strerror}.") from None
            self._process = stack.enter_context(process)
            stack.callback(self._send, signal.SIGKILL)
            self._cleanup = stack.pop_all()
        # When memory runs out, the kernel should take the child, whose death is a result, and not us.
        with contextlib.suppress(OSError):
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def log_tail(self) -> str:
        return self.log_from(max(0, self.log_size() - LOG_TAIL_BYTES))

    def log_size(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def log_from(self, start: int) -> str:
        text = os.pread(self._log.fileno(), self.log_size() - start, start).decode(errors="replace")
        return _COLOUR_CODES.sub("", text).replace("\0", "").strip()

    def ask(self, request: Mapping[str, object], timeout: float) -> dict[str, Any]:
        deadline = _deadline(timeout)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # reading, below, tells how it died
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        while True:
            # Whatever else reaches standard output, such as a start-up banner, is passed over.
            reply, newline, rest = self._output.partition(REPLY_MARK)[2].partition(b"\n")
            if newline:
                self._output = rest
                answer: dict[str, Any] = json.loads(reply)
                return answer
            if not self._read_more(deadline):
                raise self._death(deadline, timeout)

    def finish(self, timeout: float, text: str = "") -> tuple[int, str]:
        """Give it `text` as its whole input and wait for its end. Returns its exit status and output."""
        deadline = _deadline(timeout)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as stdin:
            stdin.write(text.encode())
        while self._read_more(deadline):
            pass
        try:
            return self._process.wait(max(0, deadline - time.monotonic())), self._output.decode(errors="replace")
        except subprocess.TimeoutExpired:
            raise self._death(deadline, timeout) from None

    def wait(self) -> int:
        return self._process.wait()

    def ask_to_stop(self) -> None:
        self._send(signal.SIGTERM)

    def stop(self, grace: float) -> None:
        """Ask it to end, for a server that has something to save. Leaving the block kills what remains."""
        self.ask_to_stop()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)

    def _read_more(self, deadline: float) -> bool:
        assert self._process.stdout
        pipe = select.poll()
        pipe.register(self._process.stdout, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0:
            # A grandchild can hold the pipe open after the child has died, so its end is not the only sign.
            was_running = self.running
            if pipe.poll(1000 * min(left, 0.25)):
                data = os.read(self._process.stdout.fileno(), 1 << 16)
                self._output += data
                return bool(data)
            if not was_running:
                break
        return False

    def _death(self, deadline: float, timeout: float) -> ChildDied:
        try:
            status = self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self._send(signal.SIGKILL)
            check_time()
            return ChildDied(f"hung: it timed out after {timeout:g} s and was killed", None, self.log_tail())
        # A wrapper script reports its child's signal as 128 plus the number.
        number = -status if status < 0 else status - 128
        if number not in set(signal.Signals):
            return ChildDied(f"exited with status {status}", None, self.log_tail())
        name = signal.Signals(number).name
        hint = ", which usually means that it ran out of memory" if number == signal.SIGKILL else ""
        return ChildDied(f"was killed by {name}{hint}", name, self.log_tail())

    def _send(self, number: signal.Signals) -> None:
        # The watchdog is not reaped before the block ends, so its id cannot have passed to another group.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._watchdog.pid, number)
        if number == signal.SIGKILL:
            self._process.kill()  # it may have left the group


def _deadline(timeout: float) -> float:
    check_time()
    wait = min(timeout, seconds_left())
    return time.monotonic() + wait
