"""Trying a step of set-up again: a download or an install. A check itself is never repeated."""

import time
from collections.abc import Callable
from typing import TypeVar

from bitwatch.probes.errors import one_line
from bitwatch.probes.runtimes.progress import progress
from bitwatch.probes.runtimes.settings import number_setting
from bitwatch.probes.runtimes.time_limit import seconds_left

Value = TypeVar("Value")
TRIES_SETTING = "BITWATCH_SETUP_TRIES"
FIRST_PAUSE_SECONDS = 2


def with_retries(step: Callable[[], Value], failure: type[Exception], final: type[Exception] | tuple[()] = ()) -> Value:
    """Each pause is four times the last. `final` is a kind of failure that another try cannot mend."""
    for attempt in range(int(number_setting(TRIES_SETTING, 1)) - 1):
        try:
            return step()
        except failure as error:
            pause = FIRST_PAUSE_SECONDS * 4**attempt
            if isinstance(error, final) or pause >= seconds_left():
                raise
            progress(f"trying again in {pause} s: {one_line(error, 200)}")
            time.sleep(pause)
    return step()
