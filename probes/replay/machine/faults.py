"""The ways in which a launch stops early."""

from dataclasses import dataclass

from bitwatch.probes.replay.capture.launch import Dimensions


class Fault(Exception):
    """What would stop a GPU too. The message continues a sentence that starts with the thread."""

    def __init__(self, thread: int, kind: str, message: str) -> None:
        super().__init__(message)
        self.thread, self.kind = int(thread), kind
        """The thread's place in its batch, and a word for what happened."""


@dataclass(frozen=True)
class Site:
    """One thread at one statement."""

    line: int
    ptx: str
    source: str | None
    block: Dimensions
    thread: Dimensions

    @property
    def place(self) -> str:
        return f"PTX line {self.line}" + (f" ({self.source})" if self.source else "")

    @property
    def who(self) -> str:
        return "block {},{},{}, thread {},{},{}".format(*self.block, *self.thread)

    def stop(self, kind: str, what: str) -> "Stop":
        return Stop(kind, f"{self.place}, {self.who}: {what}", self)


@dataclass
class Stop(Exception):
    kind: str
    """`unsupported`, `step_limit`, or the kind of a Fault."""
    message: str
    site: Site

    @property
    def is_crash(self) -> bool:
        return self.kind not in ("unsupported", "step_limit")

    def __str__(self) -> str:
        return self.message
