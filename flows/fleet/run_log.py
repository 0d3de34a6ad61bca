"""Progress, in the log of the Prefect flow run that is under way."""

import contextlib
import logging
from collections.abc import Iterator

from prefect import get_run_logger

from bitwatch.probes.runtimes.progress import LOGGER


class _ToRun(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._log = get_run_logger()

    def emit(self, record: logging.LogRecord) -> None:
        self._log.info("%s", record.getMessage())


@contextlib.contextmanager
def progress_in_run_log() -> Iterator[None]:
    before = LOGGER.handlers, LOGGER.propagate
    LOGGER.handlers, LOGGER.propagate = [_ToRun()], False
    LOGGER.setLevel(logging.INFO)
    try:
        yield
    finally:
        LOGGER.handlers, LOGGER.propagate = before
