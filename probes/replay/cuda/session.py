"""The child process that holds the GPU, and the interpreter in which it runs."""

import contextlib
import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.version import Version

from bitwatch.probes.errors import Failure, Unavailable
from bitwatch.probes.runtimes.child import Child
from bitwatch.probes.runtimes.environments import Environment
from bitwatch.probes.runtimes.interpreters import named_interpreter
from bitwatch.probes.runtimes.rpc import CHILD_LOOP, ask

SCRIPT = Path(__file__).parent / "child" / "serve_launch.py"
PACKAGE = "cuda-bindings"
RELEASES = {12: Version("12.9.4"), 13: Version("13.0.3")}
"""By the driver's CUDA version. A driver serves bindings of its own major version, or of an earlier one."""


class Session:
    def __init__(self, child: Child, timeout: float) -> None:
        self._child, self._timeout = child, timeout

    def ask(self, doing: str, action: str, **arguments: object) -> dict[str, Any]:
        """Raises Unavailable, or a Failure that is the kernel's or the driver's doing."""
        try:
            return ask(self._child, "rerun", doing, {"action": action, **arguments}, self._timeout)
        except Failure as failure:
            if failure.kind != "unavailable" and action not in ("survey", "hello"):
                raise
            raise Unavailable(
                f"{failure.message.removeprefix('could not be checked: ').rstrip('.')}."
                if failure.kind == "unavailable"
                else failure.sentence
            ) from None


@contextlib.contextmanager
def start_session(python: str | None, timeout: float) -> Iterator[Session]:
    command: tuple[str, ...] = (named_interpreter(python, Path.cwd()) if python else sys.executable,)
    with _child(command) as child:
        session = Session(child, timeout)
        major = session.ask("looking for a GPU", "survey")["driver"] // 1000
        if python or _installed_serves(major):
            yield session
            return
    environment = Environment(PACKAGE, RELEASES[min(major, max(RELEASES))])
    environment.ensure()
    with _child(environment.runtime.command) as child:
        yield Session(child, timeout)


def _child(command: tuple[str, ...]) -> Child:
    return Child([*command, str(CHILD_LOOP), str(SCRIPT)], Path.cwd())


def _installed_serves(major: int) -> bool:
    try:
        return Version(importlib.metadata.version(PACKAGE)).major <= major
    except importlib.metadata.PackageNotFoundError:
        return False
