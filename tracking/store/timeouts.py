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
_LARGE_CALLS = ("search_runs", "log_artifact", "log_artifacts", "download_artifacts", "delete_artifacts", "log_text")

_SILENCES: ContextVar[list[Exception] | None] = ContextVar("silences_of_mlflow", default=None)


@contextlib.contextmanager
def waiting_once() -> Iterator[None]:
    """Within the block, a server that has been given up on is not waited for until it is back, or until `try_again`."""
    token = _SILENCES.set([])
    try:
        yield
    finally:
        try_again()
        _SILENCES.reset(token)


def try_again() -> None:
    if silences := _SILENCES.get():
        silences.clear()


def answer_of(call: Callable[[], Value], ping: Callable[[], object], is_large: bool) -> Value:
    """Raises TimeoutError. A large call may take any time, for as long as the server answers `ping`."""
    silences = _SILENCES.get()
    for earlier in list(silences or ()):
        raise earlier
    try:
        answer = _started(call)
        if is_large:
            _wait_while_it_answers(answer, ping)
        elif not wait([answer], SMALL_CALL_SECONDS).done:
            raise TimeoutError(f"it gave no answer in {SMALL_CALL_SECONDS} s")
        return answer.result()
    except (TimeoutError, requests.Timeout) as error:
        if silences is not None:
            silences.append(error)
            threading.Thread(target=_end_when_it_answers, args=(silences, ping), daemon=True).start()
        raise


def _wait_while_it_answers(answer: Future[Any], ping: Callable[[], object]) -> None:
    while not wait([answer], QUIET_SECONDS).done:
        sign, end = _started(ping), time.monotonic() + PING_SECONDS
        wait([answer, sign], PING_SECONDS, "FIRST_COMPLETED")
        has_answered = sign.done() and not sign.exception()
        if not has_answered and not wait([answer], max(0, end - time.monotonic())).done:
            raise TimeoutError(f"it gave no answer in {QUIET_SECONDS + PING_SECONDS} s")


def _end_when_it_answers(silences: list[Exception], ping: Callable[[], object]) -> None:
    """Or one slow moment would cost every later job its stored models and baselines."""
    while silences:
        try:
            ping()
            silences.clear()
        except Exception:  # any of MLflow's, or of a database's
            time.sleep(PING_SECONDS)


class TimedClient:
    """An MLflow client, or artifact repository, whose every call goes through `answer_of`."""

    def __init__(self, client: object, ping: Callable[[], object]) -> None:
        self._client, self._ping = client, ping

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            method = functools.partial(getattr(self._client, name), *arguments, **keywords)
            return answer_of(method, self._ping, name in _LARGE_CALLS)

        return call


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
