"""Progress goes to the `bitwatch` logger, which the command line shows on standard error."""

import logging

LOGGER = logging.getLogger("bitwatch")


def progress(message: str) -> None:
    LOGGER.info("%s", message)
