"""Giving up on a server that takes a call and never answers. Left to itself, MLflow would wait for minutes."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextvars import ContextVar
from typing import Any, TypeVar

import requests

Value = TypeVar("Value")

QUIET_SECONDS = 3
"""After which the server is asked whether it is still there."""
PING_SECONDS = 5
SMALL_CALL_SECONDS = 10
_LARGE_CALLS = ("search_runs", "log_artifact", "log_artifacts", "download_artifacts", "log_text")

_SILENCES: ContextVar[list[Exception] | None] = ContextVar("silences_of_mlflow", default=None)


@contextlib.contextmanager
def waiting_once() -> Iterator[None]:
    """Within the block, a server that has been given up on is not waited for again until `try_again`."""
    token = _SILENCES.set([])
    try:
        yield
    finally:
        _SILENCES.reset(token)


def try_again() -> None:
    if silences := _SILENCES.get():
        silences.clear()


def answer_of(call: Callable[[], Value], ping: Callable[[], object] | None = None) -> Value:
    """Raises TimeoutError. With a `ping`, the call may take any time, for as long as the server answers that."""
    silences = _SILENCES.get()
    if silences:
        raise silences[0]
    try:
        answer = _started(call)
        if ping is None and not wait([answer], SMALL_CALL_SECONDS).done:
            raise TimeoutError(f"it gave no answer in {SMALL_CALL_SECONDS} s")
        while ping and not wait([answer], QUIET_SECONDS).done:
            sign, end = _started(ping), time.monotonic() + PING_SECONDS
            both: list[Future[Any]] = [answer, sign]
            wait(both, PING_SECONDS, "FIRST_COMPLETED")
            if not answer.done() and (not sign.done() or sign.exception()):
                wait([answer], max(0, end - time.monotonic()))
                if not answer.done():
                    raise TimeoutError(f"it gave no answer in {QUIET_SECONDS + PING_SECONDS} s")
        return answer.result()
    except (TimeoutError, requests.Timeout) as error:
        if silences is not None:
            silences.append(error)
        raise


class TimedClient:
    """An MLflow client whose every call goes through `answer_of`."""

    def __init__(self, client: object, ping: Callable[[], object]) -> None:
        self._client, self._ping = client, ping

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method, ping = getattr(self._client, name), self._ping if name in _LARGE_CALLS else None
        return lambda *arguments, **keywords: answer_of(functools.partial(method, *arguments, **keywords), ping)


def _started(call: Callable[[], Value]) -> Future[Value]:
    """In a thread that, unlike an executor's, does not keep the program from ending."""
    future = Future[Value]()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
