"""Asking a runtime's process to do something, and the ways in which that fails."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitwatch.probes.errors import Failure, Unavailable
from bitwatch.probes.runtimes.child import Child, ChildDied

if TYPE_CHECKING:  # the families that build no environment start sooner without it
    from bitwatch.probes.runtimes.environments import Runtime

CHILD_LOOP = Path(__file__).parent / "child_loop.py"


def start_child(
    script: Path,
    role: str,
    runtime: "Runtime | Unavailable",
    variables: Mapping[str, str | None],
    folder: Path | None = None,
) -> tuple["Runtime", Child]:
    """By default it starts where we stand, so that a relative PYTHONPATH or LD_LIBRARY_PATH means what was meant."""
    try:
        if isinstance(runtime, Unavailable):
            raise runtime
        return runtime, Child([*runtime.command, str(CHILD_LOOP), str(script)], folder or Path.cwd(), variables)
    except Unavailable as error:
        raise Failure(role, "unavailable", f"cannot run: {error}") from None


def ask(child: Child, role: str, doing: str, request: Mapping[str, object], timeout: float) -> dict[str, Any]:
    try:
        reply = child.ask(request, timeout)
    except ChildDied as death:
        raise Failure(role, "died", f"{death.what}, while {doing}", death.signal, death.stderr_tail) from None
    if "error" not in reply:
        return reply
    said = _shortened(reply["error"])
    if reply["ours"]:
        raise Failure(role, "unavailable", f"could not be checked: {said}", None, child.log_tail())
    raise Failure(role, "raised", f"raised an error while {doing}: {said}", None, child.log_tail(), reply=reply)


@contextlib.contextmanager
def starting(python: str, remedy: str) -> Iterator[None]:
    """For the first request, which imports the runtime."""
    try:
        yield
    except Failure as failure:
        # A program that merely exits here was no working Python; a signal or a hang is the build's doing.
        if failure.kind == "died" and not failure.message.startswith("exited"):
            raise
        message = f"{failure.message.rstrip('.')}, in {python}. {remedy}"
        raise Failure(failure.role, "unavailable", message, None, failure.stderr_tail) from None


def _shortened(message: str) -> str:
    """Runtimes put C++ signatures in the middle of their messages, and the cause at the end."""
    line = " ".join(message.split())
    return line if len(line) <= 700 else f"{line[:200]} ... {line[-500:]}"
