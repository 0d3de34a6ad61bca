"""A limit on a whole piece of work, which every wait for a child process or a lock inside it obeys."""

import contextlib
import math
import time
from collections.abc import Iterator
from contextvars import ContextVar

_END: ContextVar[float] = ContextVar("end_of_time_limit", default=math.inf)


class OutOfTime(Exception):
    """The limit passed. That says nothing about whatever was being waited for, so it is never a hang."""

    def __str__(self) -> str:
        return "the time allowed for it ran out."


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """An inner limit cannot outlast an outer one."""
    token = _END.set(min(_END.get(), time.monotonic() + seconds))
    try:
        yield
    finally:
        _END.reset(token)


@contextlib.contextmanager
def no_time_limit() -> Iterator[None]:
    """For what must be done even after the limit, such as writing down that it passed."""
    token = _END.set(math.inf)
    try:
        yield
    finally:
        _END.reset(token)


def seconds_left() -> float:
    return max(0.0, _END.get() - time.monotonic())


def check_time() -> None:
    if not seconds_left():
        raise OutOfTime
